"""Draft heads give the logits that transformers' layers do, and change no token or logprob."""

import random

import pytest
import torch
from msgspec.structs import replace
from safetensors.torch import load_file, save

from headrace import PromptEmbeds, SamplingParams, StartupError
from headrace.ipc.payloads import Sampling
from tests.support.adapters import KINDS, make_adapter
from tests.support.checkpoints import copy_model, short_vocab_checkpoint
from tests.support.clusters import assert_same
from tests.support.engine import Engine
from tests.support.families import CRAMPED, FAMILIES, VOCAB, family_checkpoint
from tests.support.fp8 import in_fp8
from tests.support.heads import Eagle3, Mtp, NextLayerMtp, assert_drafts_agree, watch_drafts
from tests.support.oracle import COUNTING, DEVICE, PASSAGE, real_prompts
from tests.support.quantized import quantized_checkpoint, save_copy
from tests.support.sampling import in_waves, prolonged, random_params

# A head samples with the request's own noise. When that decides most tokens, even a seeded head is
# often right, and often wrong.
HOT = Sampling(max_tokens=24, temperature=4.0, seed=5)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return short_vocab_checkpoint(tmp_path_factory.mktemp("llama"), num_hidden_layers=6)


@pytest.fixture(scope="module")
def eagle3(llama, tmp_path_factory):
    return Eagle3(llama).save(tmp_path_factory.mktemp("eagle3"))


def check_against(head, folder, speculative, **flags):
    """Checks the drafts of requests that are chunked, batched, preempted and prefix-cached."""
    engine = Engine(folder, speculative=speculative, num_speculative_tokens=3, **CRAMPED | flags)
    seen, rng = watch_drafts(engine), random.Random(0)
    prompts = [rng.choices(range(VOCAB), k=length) for length in (131, 1, 16, 50)]
    engine.run(prompts, replace(HOT, max_tokens=70))
    assert engine.stats().preemptions > 0
    assert_drafts_agree(seen, head)

    first_turn = rng.choices(range(VOCAB), k=140)
    [outputs] = engine.run([first_turn], HOT)
    next_turn = first_turn + [token for output in outputs for token in output.token_ids] + [7]
    seen.clear()
    [outputs] = engine.run([next_turn], HOT)
    assert outputs[0].cached_tokens >= 128
    assert len(seen[0][0]) == len(next_turn) + 1, "the first decode had no drafts"
    assert_drafts_agree(seen, head, count=4)
    stats = engine.stats()
    assert 0.15 * stats.draft_tokens < stats.accepted_tokens < 0.9 * stats.draft_tokens


def test_eagle3_in_its_original_layout(llama, eagle3):
    check_against(Eagle3(llama), llama, eagle3)


@pytest.mark.parametrize(
    ("family", "taps", "switches"),
    [
        ("gemma4", [0, 3, 4], {"norm_before_residual": True, "norm_before_fc": True}),
        ("granite", [0, 1], {"norm_before_residual": False}),
        (
            "qwen3_moe",
            [1, 2],
            {"norm_before_residual": False, "fc_norm": True, "norm_output": True},
        ),
    ],
)
def test_eagle3_in_the_layout_of_speculators(family, taps, switches, tmp_path):
    target = family_checkpoint(tmp_path / "target", family)
    head = Eagle3(target, taps, own_embedding=True, qwen3="qwen3" in family, **switches)
    check_against(head, target, head.save(tmp_path / "head", speculators=True))


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_5_moe", "qwen3_next"])
def test_mtp(family, tmp_path):
    head = Mtp(family_checkpoint(tmp_path / "target", family))
    check_against(head, head.save(tmp_path / "with_head"), "mtp")


@pytest.mark.parametrize("family", ["glm4_moe", "glm4_moe_lite"])
def test_mtp_that_is_stored_as_one_more_layer(family, tmp_path):
    target = family_checkpoint(tmp_path / "target", family)
    with pytest.raises(StartupError, match=r"needs the tensors model\.layers\.2\.\*"):
        Engine(target, speculative="mtp")
    head = NextLayerMtp(target)
    check_against(head, head.save(tmp_path / "with_head"), "mtp")


@pytest.mark.skipif(DEVICE == "cuda", reason="a GPU's kernels for quantized weights need 16 bits")
@pytest.mark.parametrize("form", ["awq", "fp8 blocks"])
def test_mtp_in_a_quantized_checkpoint(form, tmp_path):
    """The head's projections are quantized as the model's are, and its `fc` is not."""
    sizes = {"hidden_size": 128, "intermediate_size": 128, "initializer_range": 0.1}
    base = Mtp(family_checkpoint(tmp_path / "base", "qwen3_5", **sizes)).save(tmp_path / "head")
    if form == "awq":
        folder, twin = quantized_checkpoint(base, tmp_path, form)
    else:
        folder, twin = in_fp8(base, tmp_path, [128, 128])
    head, tensors = Mtp(twin), load_file(twin / "model.safetensors")
    head.load_state_dict({name: tensors[f"mtp.{name}"] for name in head.state_dict()})
    check_against(head, folder, "mtp")


@pytest.mark.parametrize("kind", ["eagle3", "mtp"])
def test_deterministic_replies_in_16_bits_keep_every_bit_on_a_hybrid(kind, tmp_path):
    folder = Mtp(family_checkpoint(tmp_path / "base", "qwen3_5")).save(tmp_path / "model")
    head = "mtp" if kind == "mtp" else Eagle3(folder, [0, 1, 2]).save(tmp_path / "head")
    flags = CRAMPED | {"dtype": "bfloat16", "deterministic": True}
    engine = Engine(folder, speculative=head, num_speculative_tokens=3, **flags)
    prompts = [list(range(length)) for length in (1, 40, 150)]
    drafted, plain = (
        [
            [entry for output in each for entry in output.logprobs]
            for each in run(prompts, replace(HOT, logprobs=2))
        ]
        for run in (engine.run, Engine(folder, **flags).run)
    )
    assert drafted == plain
    assert engine.stats().accepted_tokens > 15


@pytest.mark.parametrize("kind", ["eagle3", "mtp"])
def test_replies_are_the_same_under_any_sampling_grammar_or_adapter(kind, llama, eagle3, tmp_path):
    folder, speculative = llama, eagle3
    if kind == "mtp":
        model_type, settings = FAMILIES["qwen3_5"]
        base = short_vocab_checkpoint(tmp_path / "target", model_type, **settings)
        folder, speculative = Mtp(base).save(tmp_path / "with_head"), "mtp"
    adapter = make_adapter(folder, tmp_path / "pet", strength=0.1, **KINDS["down"])
    rng, prompts = random.Random(2), real_prompts(6) + [PASSAGE, COUNTING[:140]] * 7
    params = [random_params(rng) for _ in prompts]
    params[:6] = map(prolonged, params[:6])
    params = [replace(each, adapter=rng.choice([None, "pet"]), cache_salt=None) for each in params]
    params[::2] = (replace(each, temperature=9, top_k=0, min_p=0) for each in params[::2])
    prompts[-1] = PromptEmbeds(save({"embeds": torch.randn(32, 64)}))
    params[-1] = SamplingParams(max_tokens=20, seed=1)
    flags = {"kv_cache_tokens": 448, "max_num_batched_tokens": 48, "lora_modules": {"pet": adapter}}
    engine = Engine(folder, speculative=speculative, num_speculative_tokens=3, **flags)
    expected = in_waves(Engine(folder, **flags), prompts, params)
    assert_same(in_waves(engine, prompts, params), expected)
    stats = engine.stats()
    assert stats.preemptions > 0 and stats.cached_tokens > 0
    assert 30 < stats.accepted_tokens < stats.draft_tokens


def test_a_window_and_the_end_of_the_context(tmp_path):
    shape = {"sliding_window": 21, "max_position_embeddings": 96}
    target = short_vocab_checkpoint(tmp_path / "target", "mistral", **shape)
    head = Eagle3(target, [0, 1, 2]).save(tmp_path / "head")
    prompts = [list(range(length)) for length in (3, 90, 96)]
    params = [SamplingParams(max_tokens=96 - len(each), temperature=4, seed=1) for each in prompts]
    engine = Engine(target, speculative=head, num_speculative_tokens=15, kv_cache_tokens=192)
    assert_same(engine.generate(prompts, params), Engine(target).generate(prompts, params))
    assert engine.stats().accepted_tokens > 10


def test_the_number_of_drafts_follows_their_acceptance(llama, eagle3):
    engine = Engine(llama, speculative=eagle3)
    speculation = engine.runner.speculation
    assert speculation.drafter.seconds(1, 2) > 0, "the head was not timed"
    speculation.step_seconds = [1 + 0.05 * tokens for tokens in range(129)]
    speculation.drafter.seconds = lambda rows, depth: 0.1 * depth
    engine.run([[5, 6]], replace(HOT, max_tokens=100, temperature=50.0))
    lucky = engine.stats()
    engine.run([[5, 6]], replace(HOT, max_tokens=100, temperature=0.0))
    unlucky = engine.stats()
    assert lucky.draft_tokens > 2 * lucky.steps
    assert unlucky.draft_tokens - lucky.draft_tokens < 0.6 * (unlucky.steps - lucky.steps)


def test_a_checkpoints_own_head_is_off_unless_asked_for(llama):
    assert Engine(llama, speculative="none").runner.speculation is None


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"hidden_size": 128}, "trained for a hidden size of 128, and the model's is 64"),
        ({"vocab_size": 1000}, "trained for a vocabulary of 1000 tokens"),
        ({"eagle_aux_hidden_state_layer_ids": [2, 16, 29]}, "the model has 6"),
        ({"eagle_config": {"use_aux_hidden_state": False}}, "use_aux_hidden_state"),
        ({"num_hidden_layers": 2}, "num_hidden_layers"),
        ({"intermediate_size": "large"}, "config.json is not valid"),
        ({"speculators_model_type": "medusa"}, "'medusa' is not supported"),
        ({"draft_vocab_size": 3000}, "but config.json implies"),
    ],
)
def test_a_head_that_does_not_fit_is_refused(settings, message, llama, eagle3, tmp_path):
    with pytest.raises(StartupError, match=message):
        Engine(llama, speculative=copy_model(eagle3, tmp_path, config=settings))


def test_missing_and_wrong_tensors_are_named(llama, eagle3, tmp_path):
    tensors = load_file(eagle3 / "model.safetensors")
    d2t = tensors.pop("d2t")
    for name, changed in (("lacks", tensors), ("leads outside", tensors | {"d2t": d2t + 9})):
        with pytest.raises(StartupError, match=name):
            Engine(llama, speculative=save_copy(eagle3, tmp_path / name, changed))
    with pytest.raises(StartupError, match="has an MTP head, and this llama has none"):
        Engine(llama, speculative="mtp")
    with pytest.raises(StartupError, match=r"needs the tensors mtp\.\*"):
        Engine(family_checkpoint(tmp_path / "headless", "qwen3_5"), speculative="mtp")
