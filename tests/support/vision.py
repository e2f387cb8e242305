"""Small seeded vision models, prompts with pictures for them, and transformers' results on those.

The oracle's inputs come from transformers' own image processors, so they also check how the worker
normalizes a picture and cuts it into patches.
"""

import json
import random
from dataclasses import dataclass, field
from hashlib import sha256

import torch
import transformers
from transformers import AutoConfig, AutoModelForImageTextToText
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

from headrace.ipc.payloads import Pixels, Sampling, Span
from tests.support.checkpoints import SMALL, save_seeded
from tests.support.families import FAMILIES, SPARSE, VOCAB
from tests.support.image_files import resized
from tests.support.oracle import DEVICE

IMAGE_TOKEN = VOCAB - 1
_LINE_BREAK = VOCAB - 2  # Mistral 3 ends each row of image tokens with another token.

_TOWER = {"hidden_size": 32, "intermediate_size": 48, "patch_size": 4, "initializer_range": 0.2}
_QWEN = _TOWER | {"depth": 3, "num_heads": 2, "out_hidden_size": 64, "num_position_embeddings": 64}
_DEEPSTACK = _QWEN | {"deepstack_visual_indexes": [0, 2]}
_VIT = _TOWER | {"num_hidden_layers": 2, "num_attention_heads": 2}
_GEMMA4 = _VIT | {"num_key_value_heads": 2, "head_dim": 16, "pooling_kernel_size": 2}
_GEMMA4 |= {"position_embedding_size": 64}
_UNIFIED = {"mm_embed_dim": 32, "output_proj_dims": 32, "patch_size": 4, "pooling_kernel_size": 2}
TWO_WAY = {"use_bidirectional_attention": "vision"}


def _mrope(*section, **more):
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": list(section)}
    return {"rope_parameters": rope | more}


_HYBRID_ROPE = _mrope(4, 2, 2, partial_rotary_factor=0.5)
_VL = {"num_hidden_layers": 3} | _mrope(4, 2, 2)
_CLIPPED = {"use_clipped_linears": True, "standardize": True}
# For each family: its model_type, its text model's settings, its tower's, and the whole model's.
# In all of them, an image token covers 8 by 8 pixels.
VISION_FAMILIES = {
    "qwen3_5": ("qwen3_5", FAMILIES["qwen3_5"][1] | _HYBRID_ROPE, _QWEN, {}),
    "qwen3_5_moe": ("qwen3_5_moe", FAMILIES["qwen3_5_moe"][1] | _HYBRID_ROPE, _QWEN, {}),
    "qwen3_vl": ("qwen3_vl", _VL, _DEEPSTACK, {}),
    "qwen3_vl_moe": ("qwen3_vl_moe", _VL | SPARSE, _DEEPSTACK, {}),
    "gemma3": (
        "gemma3",
        FAMILIES["gemma3"][1] | {"final_logit_softcapping": None},
        _VIT | {"image_size": 48, "vision_use_head": False},
        {"mm_tokens_per_image": 36},
    ),
    "gemma4": ("gemma4", FAMILIES["gemma4"][1] | {"pad_token_id": 7}, _GEMMA4 | _CLIPPED, {}),
    "gemma4_moe": ("gemma4", FAMILIES["gemma4_moe"][1] | TWO_WAY, _GEMMA4, {}),
    # As in the published model, a picture fits in the window. transformers has two masks otherwise.
    "gemma4_unified": (
        "gemma4_unified",
        FAMILIES["gemma4_unified"][1] | {"sliding_window": 50},
        _UNIFIED,
        {},
    ),
    "smolvlm": ("smolvlm", {"model_type": "llama"}, _VIT | {"image_size": 48}, {"pad_token_id": 0}),
    "mistral3": ("mistral3", {"model_type": "mistral"}, _VIT | {"image_size": 128}, {}),
}
_NORMALIZED = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.2, 0.3, 0.25]}
_QWEN_PROCESSOR = {"patch_size": 4, "size": {"shortest_edge": 64, "longest_edge": 64 * 70}}
_GEMMA4_PROCESSOR = {"patch_size": 4, "pooling_kernel_size": 2, "max_soft_tokens": 70}
# By the start of `model_type`: the image processor's class and settings.
_PROCESSORS = {
    "qwen": (transformers.Qwen2VLImageProcessorPil, _NORMALIZED | _QWEN_PROCESSOR),
    "gemma3": (transformers.Gemma3ImageProcessorPil, _NORMALIZED),
    "gemma4": (transformers.Gemma4ImageProcessorPil, _GEMMA4_PROCESSOR),
    "smolvlm": (Idefics3ImageProcessorPil, _NORMALIZED),
    "mistral3": (
        transformers.PixtralImageProcessorPil,
        _NORMALIZED | {"patch_size": 8, "size": {"longest_edge": 96}},
    ),
}


def _processor_of(model_type):
    return next(value for start, value in _PROCESSORS.items() if model_type.startswith(start))


def vision_checkpoint(folder, name, tower_settings=None, **more):
    """Saves a family with its tower and its image processor. `more` is for the text model."""
    model_type, text, tower, outer = VISION_FAMILIES[name]
    text = SMALL | {"vocab_size": VOCAB} | text | more
    torch.manual_seed(0)
    token = "image_token_index" if model_type in ("gemma3", "mistral3") else "image_token_id"
    outer = outer | {token: IMAGE_TOKEN, "initializer_range": 0.2}
    config = AutoConfig.for_model(
        model_type, text_config=text, vision_config=tower | (tower_settings or {}), **outer
    )
    model = AutoModelForImageTextToText.from_config(config)
    for key, tensor in model.state_dict().items():  # These start as constants.
        if key.endswith(("projection_weight", "embedding_table", "pos_embedding", "std_bias")):
            tensor.normal_(0, 0.3)
        elif key.endswith(("put_min", "put_max")):
            tensor.fill_(-2 if key.endswith("min") else 2.5)
    processor = _processor_of(model_type)[1]
    save_seeded(model, folder)
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    return folder


@dataclass
class Prompt:
    tokens: list[int] = field(default_factory=list)
    spans: list[Span] = field(default_factory=list)


class Prompts:
    """Makes random text and pictures for one family, and joins them into prompts."""

    def __init__(self, name):
        self._rng, self._name = random.Random(0), name

    def text(self, length):
        return self._rng.choices(range(3, _LINE_BREAK), k=length)

    def picture(self, rows, columns, data_size=None):
        """Returns a picture of this many image tokens, or of 6 by 6 if the family has one size."""
        if self._name in ("gemma3", "smolvlm"):
            rows = columns = 6
        height, width = data_size or (8 * rows, 8 * columns)
        return Pixels(8 * rows, 8 * columns, self._rng.randbytes(height * width * 3), data_size)

    def join(self, *parts):
        """Each part is a picture, a list of tokens, a prompt, or a length of new text."""
        prompt = Prompt()
        for part in parts:
            if isinstance(part, Prompt):
                assert not prompt.tokens
                prompt = Prompt(part.tokens[:], part.spans[:])
            elif isinstance(part, Pixels):
                rows, columns = part.height // 8, part.width // 8
                tokens = [IMAGE_TOKEN] * (rows * columns)
                if self._name == "mistral3":
                    tokens = (([IMAGE_TOKEN] * columns + [_LINE_BREAK]) * rows)[:-1]
                digest = sha256(part.data).digest()
                prompt.spans.append(Span(len(prompt.tokens), len(tokens), digest, part, columns))
                prompt.tokens += tokens
            else:
                prompt.tokens += self.text(part) if isinstance(part, int) else part
        return prompt


def generate(engine, prompts, adapter=None, **fields):
    """Returns each prompt's outputs. No reply has an image token, which transformers refuses."""
    fields = {"temperature": 1.0, "logprobs": 3, "logit_bias": {IMAGE_TOKEN: -100.0}} | fields
    tokens, spans = [each.tokens for each in prompts], [each.spans for each in prompts]
    return engine.run(tokens, Sampling(**fields), spans, adapter)


def load_vision_oracle(folder):
    model = AutoModelForImageTextToText.from_pretrained(
        folder, dtype=torch.float32, experts_implementation="eager"
    )
    return model.to(DEVICE).eval()


@torch.inference_mode()
def vision_logprobs(oracle, tokens, spans):
    """Returns [tokens, vocab] logprobs, where entry i is the distribution of token i + 1."""
    model_type, ids = oracle.config.model_type, torch.tensor([tokens])
    inputs = {"input_ids": ids}
    if spans:
        inputs |= image_inputs(model_type, [span.data for span in spans])
        if model_type not in ("smolvlm", "mistral3"):
            name = "token_type_ids" if model_type == "gemma3" else "mm_token_type_ids"
            inputs[name] = (ids == IMAGE_TOKEN).int()
    inputs = {name: torch.as_tensor(value).to(DEVICE) for name, value in inputs.items()}
    return oracle(**inputs, use_cache=False).logits[0].float().log_softmax(-1).cpu()


def image_inputs(model_type, pictures):
    """Returns what the family's image processor makes of pictures, which keep their sizes."""
    processor_class, settings = _processor_of(model_type)
    images = list(map(resized, pictures))
    options = {"do_resize": False}
    if model_type == "gemma4_unified":  # Its own processor needs torchvision, and never pools.
        settings = settings | {"patch_size": 8, "pooling_kernel_size": 1}
    if model_type == "smolvlm":
        images, size = [images], {"longest_edge": 48}
        options = {"do_image_splitting": False, "size": size, "max_image_size": size}
    processor = processor_class(**settings)
    inputs = processor(images, return_tensors="pt", **options)
    return {name: each for name, each in inputs.items() if name.startswith(("pixel", "image"))}
