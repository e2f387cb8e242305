"""Gemma 4's assistant and DFlash give transformers' logits, and change no token or logprob."""

import random
from functools import partial

import pytest
import torch
from msgspec.structs import replace
from safetensors.torch import save
from transformers import CONFIG_MAPPING

from headrace import PromptEmbeds, SamplingParams, StartupError
from headrace.checkpoint.heads.table import read_head_config
from headrace.checkpoint.model_config import read_model_config
from headrace.config.server_config import ServerConfig
from headrace.ipc.payloads import Sampling
from headrace.launcher.compatibility import check_draft_model
from tests.support.adapters import KINDS, make_adapter
from tests.support.block_heads import (
    FULL,
    SLIDING,
    DFlashOracle,
    assistant_checkpoint,
    assistant_logits,
    dflash_checkpoint,
    gemma_target,
    watch_blocks,
)
from tests.support.checkpoints import copy_model, short_vocab_checkpoint
from tests.support.clusters import assert_same
from tests.support.engine import Engine
from tests.support.families import CRAMPED, VOCAB, family_checkpoint
from tests.support.oracle import PASSAGE, load_oracle, real_prompts
from tests.support.quantized import quantized_checkpoint
from tests.support.sampling import in_waves, prolonged, random_params
from tests.support.threaded_ranks import two_rank_engine

# A head samples with the request's own noise. When that decides most tokens, even a seeded head is
# often right, and often wrong.
HOT = Sampling(max_tokens=24, temperature=4.0, seed=5)
WRITERS = {"assistant": assistant_checkpoint, "dflash": dflash_checkpoint}


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    return gemma_target(tmp_path_factory.mktemp("gemma"))


@pytest.fixture(scope="module")
def heads(gemma, tmp_path_factory):
    return {kind: write(tmp_path_factory.mktemp(kind), gemma) for kind, write in WRITERS.items()}


def check_against(expected_logits, target, head):
    """Checks the drafts of requests that are chunked, batched, preempted and prefix-cached."""
    engine = Engine(target, speculative=head, num_speculative_tokens=4, **CRAMPED)
    seen, rng = watch_blocks(engine), random.Random(0)

    def check(count):
        for tokens, drafts, logits in seen[:: len(seen) // count | 1]:
            expected = expected_logits(tokens, drafts).cpu()
            torch.testing.assert_close(logits, expected, atol=2e-3, rtol=0)

    prompts = [rng.choices(range(VOCAB), k=length) for length in (131, 1, 16, 50)]
    engine.run(prompts, replace(HOT, max_tokens=70))
    assert engine.stats().preemptions > 0 and len({len(drafts) for _, drafts, _ in seen}) > 1
    check(12)

    [outputs] = engine.run(prompts[:1], HOT)
    next_turn = prompts[0] + [token for output in outputs for token in output.token_ids] + [7]
    seen.clear()
    [outputs] = engine.run([next_turn], HOT)
    assert outputs[0].cached_tokens >= 128
    assert len(seen[0][0]) == len(next_turn) + 1, "the first decode had no drafts"
    check(3)
    stats = engine.stats()
    assert 0.1 * stats.draft_tokens < stats.accepted_tokens < 0.9 * stats.draft_tokens


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("gemma4", {"use_ordered_embeddings": True, "num_centroids": 8}),
        ("gemma4_unified", {"tie_word_embeddings": False}),
    ],
)
def test_the_assistant(family, settings, tmp_path):
    target = family_checkpoint(tmp_path / "target", family)
    head = assistant_checkpoint(tmp_path / "head", target, **settings)
    assistant = load_oracle(head)
    assistant.config.use_ordered_embeddings = False  # The worker scores every token.
    check_against(partial(assistant_logits, assistant, load_oracle(target)), target, head)


def test_the_assistant_split_between_two_ranks(tmp_path):
    """The ranks split the sliding layers' KV heads, and each has a copy of the full layers' one."""
    target = family_checkpoint(tmp_path / "target", "gemma4_unified")
    head = assistant_checkpoint(tmp_path / "head", target)
    with two_rank_engine(target, speculative=head, num_speculative_tokens=3) as engine:
        seen = watch_blocks(engine)
        engine.run([list(range(30)), [400]], replace(HOT, max_tokens=10))
    assistant, oracle = load_oracle(head), load_oracle(target)
    assert len(seen) > 4
    for tokens, drafts, logits in seen:
        expected = assistant_logits(assistant, oracle, tokens, drafts).cpu()
        torch.testing.assert_close(logits, expected, atol=2e-3, rtol=0)


@pytest.mark.skipif(DFlashOracle.MODEL_TYPE not in CONFIG_MAPPING, reason="transformers is too old")
@pytest.mark.parametrize(
    ("family", "outputs", "speculators", "settings"),
    [
        ("qwen3_5", (0, 2), False, {}),
        ("gemma4", (1, 2, 3), False, {"layer_types": [SLIDING, FULL], "sliding_window": 24}),
        ("gemma4", (1,), True, {"sample_from_anchor": True}),
    ],
)
def test_dflash(family, outputs, speculators, settings, tmp_path):
    target = family_checkpoint(tmp_path / "target", family)
    head = dflash_checkpoint(tmp_path / "head", target, outputs, speculators, **settings)
    windows = settings.get("sliding_window"), None
    oracle = DFlashOracle(head, outputs, windows, "sample_from_anchor" in settings)
    check_against(partial(oracle.logits, load_oracle(target)), target, head)


@pytest.fixture(scope="module")
def mixed(gemma, tmp_path_factory):
    """Random requests, the flags to serve them with, and their completions without drafts."""
    adapter = make_adapter(gemma, tmp_path_factory.mktemp("pet"), strength=0.1, **KINDS["down"])
    rng, prompts = random.Random(2), real_prompts(8) + [PASSAGE[:130]] * 12
    params = [replace(random_params(rng), max_tokens=40) for _ in prompts]
    params[:8] = map(prolonged, params[:8])
    params = [
        replace(each, temperature=20 * each.temperature, adapter=rng.choice([None, "pet"]))
        for each in params
    ]
    prompts[-1] = PromptEmbeds(save({"embeds": torch.randn(32, 64)}))
    params[-1] = SamplingParams(max_tokens=20, seed=1)
    flags = {"kv_cache_tokens": 448, "max_num_batched_tokens": 48, "lora_modules": {"pet": adapter}}
    return prompts, params, flags, in_waves(Engine(gemma, **flags), prompts, params)


@pytest.mark.parametrize("kind", WRITERS)
def test_replies_are_the_same_under_any_sampling_grammar_or_adapter(kind, gemma, heads, mixed):
    prompts, params, flags, expected = mixed
    engine = Engine(gemma, speculative=heads[kind], num_speculative_tokens=3, **flags)
    assert_same(in_waves(engine, prompts, params), expected)
    stats = engine.stats()
    assert stats.preemptions > 0 and stats.cached_tokens > 0
    assert 30 < stats.accepted_tokens < stats.draft_tokens


@pytest.mark.parametrize("kind", WRITERS)
def test_a_quantized_target_and_the_end_of_the_context(kind, gemma, heads, tmp_path):
    target = quantized_checkpoint(gemma, tmp_path, "awq")[0]
    prompts = [list(range(length)) for length in (3, 90, 95)]
    params = [SamplingParams(max_tokens=96 - len(each), temperature=4, seed=1) for each in prompts]
    flags = {"max_model_len": 96, "kv_cache_tokens": 192, "kv_cache_dtype": "fp8"}
    engine = Engine(target, speculative=heads[kind], num_speculative_tokens=15, **flags)
    assert_same(engine.generate(prompts, params), Engine(target, **flags).generate(prompts, params))
    assert engine.stats().accepted_tokens > 10


def test_dflash_on_a_target_that_keeps_only_a_window(tmp_path):
    target = short_vocab_checkpoint(tmp_path / "target", "mistral", sliding_window=21)
    head = dflash_checkpoint(tmp_path / "head", target)
    params = SamplingParams(max_tokens=150, temperature=4, seed=1, ignore_eos=True)
    engine = Engine(target, speculative=head, num_speculative_tokens=15, kv_cache_tokens=128)
    seen = watch_blocks(engine)
    assert_same(engine.generate([[5]], params), Engine(target).generate([[5]], params))
    assert max(len(drafts) for _, drafts, _ in seen) == 5, "a block has 6 tokens"
    assert engine.stats().accepted_tokens > 10


def test_the_policy_knows_that_a_block_takes_one_pass(gemma, heads):
    drafter = Engine(gemma, speculative=heads["dflash"]).runner.drafter
    assert drafter.seconds(1, 1) > 0, "the head was not timed"
    drafter.pass_seconds = [100 + tokens for tokens in range(33)]
    assert [drafter.seconds(*each) for each in [(1, 1), (2, 5), (9, 5)]] == [102, 112, 132]


@pytest.mark.parametrize(
    ("settings", "windows", "causal"),
    [
        ({}, [None, None], [False, False]),
        ({"is_causal": True}, [None, None], [True, True]),
        ({"layer_types": [FULL, SLIDING], "causal": False}, [None, 9], [False, False]),
        ({"use_swa": True, "swa_window_size": 7}, [7, 7], [False, False]),
    ],
)
def test_which_dflash_layers_slide_and_are_causal(
    settings, windows, causal, gemma, heads, tmp_path
):
    head = copy_model(heads["dflash"], tmp_path, config=settings | {"sliding_window": 9})
    layers = read_head_config(head, read_model_config(gemma)).layers
    assert [layer.attention.window for layer in layers] == windows
    assert [layer.attention.causal for layer in layers] == causal


@pytest.mark.parametrize(
    ("kind", "settings", "message"),
    [
        ("assistant", {"backbone_hidden_size": 96}, "trained for a hidden size of 96"),
        ("assistant", {"text_config": None}, "config.json is not valid"),
        ("assistant", {"text_config": {"enable_moe_block": True}}, "enable_moe_block"),
        ("dflash", {"dflash_config": {"target_layer_ids": [0]}}, "lacks 'mask_token_id'"),
        ("dflash", {"dflash_config": {"mask_token_id": 9999}}, "9999 is not in the vocabulary"),
        ("dflash", {"aux_hidden_state_layer_ids": [1, 5]}, "the model has 4"),
        ("dflash", {"layer_types": [SLIDING, FULL]}, "need a sliding_window"),
        ("dflash", {"conv_kernel_size": 4}, "conv_kernel_size is not supported"),
    ],
)
def test_a_head_that_does_not_fit_is_refused(kind, settings, message, gemma, heads, tmp_path):
    with pytest.raises(StartupError, match=message):
        Engine(gemma, speculative=copy_model(heads[kind], tmp_path, config=settings))


def test_an_assistant_needs_its_targets_cache_and_enough_heads(gemma, heads, tmp_path):
    with pytest.raises(StartupError, match="for Gemma 4, and the model is gemma3_text"):
        Engine(family_checkpoint(tmp_path / "older", "gemma3"), speculative=heads["assistant"])
    with pytest.raises(StartupError, match="sliding attention's keys of size 16, and the model"):
        Engine(gemma_target(tmp_path / "wider", head_dim=32), speculative=heads["assistant"])
    head = read_head_config(heads["assistant"], read_model_config(gemma))
    with pytest.raises(StartupError, match="is 4, but the draft head's 2 heads"):
        check_draft_model(ServerConfig(tensor_parallel_size=4), head)
