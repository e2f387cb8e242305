"""Each family's token ids and pixels equal those of transformers' own processor."""

import json
import sys
from functools import partial
from importlib import import_module

import numpy as np
import pytest
import tokenizers
import transformers as hf
from tokenizers import decoders, models, pre_tokenizers
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

from headrace.checkpoint.vision_config import VisionConfig, describe_vision
from headrace.config.server_config import ServerConfig
from headrace.errors import InvalidRequestError, StartupError
from headrace.frontend.text.tokenizer import Tokenizer
from headrace.params import Chat
from tests.support.image_files import image_part, noise, pictures

# These processors import a function from a module that needs torchvision. Its Pillow twin has it.
with pytest.MonkeyPatch.context() as patch:
    for _name in "gemma4", "pixtral":
        _module = f"transformers.models.{_name}.image_processing_"
        patch.setitem(sys.modules, _module + _name, import_module(f"{_module}pil_{_name}"))
    from transformers.models.gemma4.processing_gemma4 import Gemma4Processor
    from transformers.models.pixtral.processing_pixtral import PixtralProcessor

# Like the real ones, this template trims each text, and has a line break just before the content.
PARTS = (
    "{% for part in m.content %}{% if part.type == 'image' %}{{ '@' if m.role == 'user' }}"
    "{% else %}{{ part.text | trim }}{% endif %}{% endfor %}"
)
STRING_OR_PARTS = "{% if m.content is string %}{{ m.content }}{% else %}" + PARTS + "{% endif %}"
IMAGE, IMAGE_ID = "<image>", 258
GEMMA_TOKENS = {"boi_token": "<boi>", "eoi_token": "<eoi>", "image_token": IMAGE}
AUDIO_TOKENS = {"boa_token": "<boa>", "eoa_token": "<eoa>", "audio_token": "<audio>"}
# For each family: its classes, its template's image, its named tokens, and its settings.
FAMILIES = {
    "qwen3_vl": (
        hf.Qwen3VLProcessor,
        hf.Qwen2VLImageProcessorPil,
        f"<|vision_start|>{IMAGE}<|vision_end|>",
        {"image_token": IMAGE},
        {"vision_config": {"patch_size": 4}},
        {"patch_size": 4, "size": {"shortest_edge": 256, "longest_edge": 4096}},
    ),
    "gemma3": (
        hf.Gemma3Processor,
        hf.Gemma3ImageProcessorPil,
        "<boi>",
        GEMMA_TOKENS,
        {"vision_config": {"image_size": 32}, "mm_tokens_per_image": 16},
        {"size": {"height": 32, "width": 32}},
    ),
    "gemma4": (
        Gemma4Processor,
        hf.Gemma4ImageProcessorPil,
        IMAGE,
        GEMMA_TOKENS | AUDIO_TOKENS,
        {"vision_config": {"patch_size": 2}},
        {"patch_size": 2, "max_soft_tokens": 140},
    ),
    "idefics3": (
        hf.Idefics3Processor,
        Idefics3ImageProcessorPil,
        IMAGE,
        {},
        {"vision_config": {"image_size": 32, "patch_size": 4}},
        {"size": {"longest_edge": 96}, "max_image_size": {"longest_edge": 32}},
    ),
    "mistral3": (
        partial(PixtralProcessor, patch_size=4, spatial_merge_size=2, image_token=IMAGE),
        hf.PixtralImageProcessorPil,
        IMAGE,
        {"break_token": "[IMG_BREAK]", "end_token": "[IMG_END]"},
        {"vision_config": {"patch_size": 4}},
        {"patch_size": 4, "size": {"longest_edge": 96}},
    ),
}
SHAPES = [(64, 64), (131, 47), (29, 90), (1, 1), (3, 3), (3, 40), (45, 1)]


def write_tokenizer(folder, template, named):
    """Saves a tokenizer of bytes, in which line breaks merge as they do in Gemma's."""
    alphabet = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "ĊĊ", "ĊĊĊ"]
    bpe = models.BPE({text: id for id, text in enumerate(alphabet)}, [("Ċ", "Ċ"), ("ĊĊ", "Ċ")])
    backend = tokenizers.Tokenizer(bpe)
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    others = ["<fake_token_around_image>", "<|vision_start|>", "<|vision_end|>", "<pad>"]
    backend.add_special_tokens([IMAGE, *others, *named.values()])
    hf.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="<pad>", extra_special_tokens=named or None
    ).save_pretrained(folder)
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": template}))
    return Tokenizer(folder, 0, ServerConfig())


@pytest.fixture
def family(preparer, tmp_path, monkeypatch):
    """Returns a `Preparer` for a family, and transformers' processor."""
    # Without torchvision there can be no video processor, which the processor would insist on.
    monkeypatch.setattr(hf.ProcessorMixin, "check_argument_for_proper_class", lambda *_: None)

    def make(name, content=STRING_OR_PARTS, **kwargs):
        processor_class, image_class, image, named, config, settings = FAMILIES[name]
        template = "{% for m in messages %}{{ m.role + '\n' }}" + content + "|{% endfor %}"
        tokenizer = write_tokenizer(tmp_path, template := template.replace("@", image), named)
        ids = dict.fromkeys(("image_token_id", "image_token_index"), IMAGE_ID)
        config = config | ids | {"model_type": name, "text_config": {}}
        vision = VisionConfig(**describe_vision(config, settings, kwargs))
        unused = {"feature_extractor": None, "video_processor": None} if name == "gemma4" else {}
        theirs = processor_class(
            image_processor=image_class(**settings | kwargs),
            tokenizer=hf.AutoTokenizer.from_pretrained(tmp_path),
            chat_template=template,
            **unused,
        )
        theirs.image_seq_len = 16
        theirs.full_image_sequence = f"\n\n<boi>{IMAGE * 16}<eoi>\n\n"
        return preparer(tokenizer, vision=vision, mm_processor_kwargs=kwargs), theirs

    return make


def conversation(parts):
    def text(words):
        return {"type": "text", "text": words}

    return [
        {"role": "user", "content": [parts[0], text(" What is it? ")]},
        {"role": "assistant", "content": [text("Noise.")]},
        {"role": "user", "content": [text("And\n"), *parts[1:3], text("or"), *parts[3:]]},
    ]


def their_inputs(processor, messages, images, **kwargs):
    text = processor.apply_chat_template(messages, add_generation_prompt=True)
    return processor(text=text, images=[images], **kwargs)


@pytest.mark.parametrize(
    ("name", "kwargs"),
    [
        *((name, {}) for name in FAMILIES),
        ("qwen3_vl", {"min_pixels": 64, "max_pixels": 2048}),
        ("gemma3", {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 16}),
        ("gemma4", {"max_soft_tokens": 70}),
        ("mistral3", {"size": {"longest_edge": 64}}),
        ("idefics3", {"do_image_splitting": False}),
        ("idefics3", {"size": {"longest_edge": 32}}),
    ],
)
@pytest.mark.parametrize("per_request", [False, True])
def test_tokens_and_pixels_equal_those_of_transformers(family, name, kwargs, per_request):
    ours, _ = family(name, **({} if per_request else kwargs))
    _, theirs = family(name, **kwargs)
    images = [noise(*shape, seed) for seed, shape in enumerate(SHAPES)]
    messages = conversation(list(map(image_part, images)))
    job = ours(Chat(messages, mm_processor_kwargs=kwargs if per_request else None))
    called_with = kwargs if name == "gemma3" else {}  # Its processor has defaults of its own.
    placed = conversation([{"type": "image"}] * len(images))
    expected = their_inputs(theirs, placed, images, **called_with)

    assert job.prompt == list(expected["input_ids"][0])
    covered = [index for span in job.spans for index in range(span.start, span.end)]
    inside = {IMAGE_ID, theirs.tokenizer.get_vocab().get("[IMG_BREAK]")}
    assert covered == [index for index, token in enumerate(job.prompt) if token in inside]
    assert len({span.digest for span in job.spans}) == len(job.spans)
    # The pictures need no more resizing, so this only normalizes them and cuts them into patches.
    splitting = {"gemma3": "do_pan_and_scan", "idefics3": "do_image_splitting"}
    whole = {"do_resize": False, splitting.get(name, "do_resize"): False}
    pixels = theirs.image_processor(pictures(job), **whole)["pixel_values"]
    np.testing.assert_array_equal(np.ravel(pixels), np.ravel(expected["pixel_values"]))


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("role", ["system", "assistant", "tool"])
def test_an_image_that_the_template_would_drop_is_written_into_the_text(family, name, role):
    ours, _ = family(name)
    question, part = {"role": "user", "content": "Look"}, image_part(noise())
    job = ours(Chat([question, {"role": role, "content": [part]}, question]))
    asked = ours([part])
    assert pictures(job) == pictures(asked)
    assert [token for token in job.prompt if token >= IMAGE_ID] == [
        token for token in asked.prompt if token >= IMAGE_ID
    ]


@pytest.mark.parametrize("name", FAMILIES)
def test_image_tokens_that_a_user_types_take_no_images_place(family, name):
    ours, theirs = family(name)
    typed, part = f"{IMAGE}<boi>{IMAGE}", image_part(noise())
    tool = {"type": "function", "function": {"name": "f", "description": typed}}
    job = ours(Chat([{"role": "user", "content": [typed, part, typed]}], tools=[tool]))
    plain = ours([part])
    assert theirs.tokenizer.decode(job.prompt).count(typed) == 3
    shifts = {span.start - other.start for span, other in zip(job.spans, plain.spans, strict=True)}
    [shift] = shifts
    image = slice(plain.spans[0].start, plain.spans[-1].end)
    assert job.prompt[shift:][image] == plain.prompt[image]
    assert theirs.tokenizer.decode(job.prompt[: job.spans[0].start]).count(typed) == 2


@pytest.mark.parametrize("escaped", [r"\u003cimage\u003e", r"\u003Cimage\u003E"])
def test_an_image_token_may_be_escaped_in_a_calls_arguments(family, escaped):
    """The JSON libraries of Go, Java and .NET write angle brackets like this."""
    ours, theirs = family("qwen3_vl")

    def prompt(spelling):
        call = {"id": "a", "function": {"name": "f", "arguments": f'{{"text": "{spelling}"}}'}}
        question = {"role": "user", "content": [image_part(noise()), escaped]}
        return ours(Chat([question, {"role": "assistant", "tool_calls": [call]}])).prompt

    assert prompt(escaped) == prompt(IMAGE)
    assert escaped in theirs.tokenizer.decode(prompt(escaped))


@pytest.mark.parametrize("content", [PARTS, "{{ m.content }}", "{{ '' + m.content }}"])
def test_a_template_may_take_only_parts_or_only_strings(family, content):
    messages = [{"role": "system", "content": "Be brief"}, {"role": "user", "content": "Hello"}]
    shown = [*messages, {"role": "user", "content": ["Look", image_part(noise())]}]
    ours, usual = family("qwen3_vl", content)[0], family("qwen3_vl")[0]
    for chat in Chat(messages), Chat(shown):
        assert ours(chat).prompt == usual(chat).prompt


def test_a_template_that_leaves_an_image_out_is_named(family):
    ours, _ = family("gemma4", "{{ m.content if loop.last }}")
    messages = [{"role": "user", "content": content} for content in ([image_part(noise())], "Hi")]
    with pytest.raises(InvalidRequestError, match="wrote <image> 0 times for 1 images"):
        ours(Chat(messages))


@pytest.mark.parametrize(
    ("name", "shape", "kwargs", "message"),
    [
        ("qwen3_vl", (300, 1), None, "image 1 of 1 cannot be resized .* aspect ratio"),
        ("qwen3_vl", (8, 8), {"min_pixels": 2**40}, "raise that with --mm-processor-kwargs"),
        ("qwen3_vl", (8, 8), {"image_mean": 0}, "cannot set 'image_mean'; this model takes size"),
        ("qwen3_vl", (8, 8), {"max_pixels": "big"}, "mm_processor_kwargs is not valid"),
        ("qwen3_vl", (8, 8), {"size": {"height": 8}}, "cannot set 'height' in size"),
        ("gemma4", (8, 8), {"max_soft_tokens": 280}, "this server allows 140"),
        ("idefics3", (8, 8), {"size": {"longest_edge": 10**6}}, "size.longest_edge"),
    ],
)
def test_what_cannot_be_resized_is_refused(family, name, shape, kwargs, message):
    messages = [{"role": "user", "content": [image_part(noise(*shape))]}]
    with pytest.raises(InvalidRequestError, match=message):
        family(name)[0](Chat(messages, mm_processor_kwargs=kwargs))


@pytest.mark.parametrize(
    "stored",
    [
        {"size": {"shortest_edge": 256, "longest_edge": 4096}},
        {"min_pixels": 256, "max_pixels": 4096},
    ],
)
@pytest.mark.parametrize(
    ("kwargs", "expected"),
    [
        ({"size": {"longest_edge": 1024}}, (256, 1024)),
        ({"size": {"shortest_edge": 64}}, (64, 4096)),
        ({"size": {"shortest_edge": 64}, "max_pixels": 1024}, (64, 1024)),
    ],
)
def test_the_flag_replaces_just_those_of_qwens_bounds_that_it_names(stored, kwargs, expected):
    config = {"model_type": "qwen3_vl", "text_config": {}, "vision_config": {"patch_size": 4}}
    size = describe_vision(config, stored, kwargs)["processor"]["size"]
    assert (size["shortest_edge"], size["longest_edge"]) == expected


def test_an_unknown_setting_stops_the_server(family):
    with pytest.raises(StartupError, match="--mm-processor-kwargs cannot set 'max_pixel'"):
        family("qwen3_vl", max_pixel=1)


def test_a_tokenizer_without_the_image_token_serves_text(preparer, tmp_path, caplog):
    ours = preparer(write_tokenizer(tmp_path, "{{ messages[0].content }}", {}))
    assert "the tokenizer has no image_token" in caplog.text
    assert len(ours("Hi").prompt) == 2
    with pytest.raises(InvalidRequestError, match="takes only text"):
        ours([image_part(noise())])
