"""Latent attention goes with quantized weights, the FP8 cache, drafts and ranks."""

import pytest
import torch

from headrace import StartupError
from headrace.checkpoint.model_config import read_model_config
from headrace.ipc.payloads import Sampling
from headrace.kernels.state import FP8
from tests.support.checkpoints import copy_model
from tests.support.engine import Engine
from tests.support.families import CRAMPED, family_checkpoint, mean_error, trial
from tests.support.fp8 import in_fp8
from tests.support.oracle import DEVICE, assert_logprobs_agree, load_oracle, logprobs_of
from tests.support.quantized import FORMATS, quantized_checkpoint
from tests.support.threaded_ranks import two_rank_engine

PROMPT = list(range(3, 70))
SCORING = Sampling(max_tokens=3, logprobs=3, prompt_logprobs=3)
# Sizes that quantized groups divide.
GROUPED = {"hidden_size": 128, "intermediate_size": 128, "moe_intermediate_size": 64}
GROUPED |= {"kv_lora_rank": 64, "q_lora_rank": 64, "v_head_dim": 32, "initializer_range": 0.1}
on_a_cpu = pytest.mark.skipif(DEVICE == "cuda", reason="it compares quantized weights in float32")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return family_checkpoint(tmp_path_factory.mktemp("latent"), "glm4_moe_lite")


def scores(engine):
    """Returns the tokens of one request, and the logprobs of all but the first."""
    [outputs] = engine.run([PROMPT], SCORING)
    sampled = [entry for output in outputs for entry in output.logprobs]
    return PROMPT + [entry.token_id for entry in sampled], outputs[0].prompt_logprobs + sampled


def test_a_token_takes_only_its_latent_vector_and_rotary_key(folder):
    cache = Engine(folder).runner.forward.cache
    block_bytes = [pool[:, :, 0].nbytes for pool in cache.pools]
    assert block_bytes == [2 * 16 * (40 + 8) * 4]  # layers, tokens, numbers and their bytes


def test_two_ranks_match_transformers(folder):
    oracle = load_oracle(folder)
    with two_rank_engine(folder, **CRAMPED) as engine:
        for tokens, reported in trial(engine):
            assert_logprobs_agree(reported, logprobs_of(oracle, tokens[:-1], len(reported)))


@on_a_cpu
@pytest.mark.parametrize("form", ["awq", "fp8 blocks"])
def test_a_quantized_checkpoint_gives_what_its_numbers_do(form, tmp_path):
    base = family_checkpoint(tmp_path / "base", "glm4_moe_lite", **GROUPED)
    if form == "awq":
        quantized, twin = quantized_checkpoint(base, tmp_path, form, _with_mqa=FORMATS[form][0])
    else:
        quantized, twin = in_fp8(base, tmp_path, [128, 128])
    tokens, reported = scores(Engine(quantized))
    assert_logprobs_agree(reported, logprobs_of(load_oracle(twin), tokens[:-1], len(reported)))


def test_the_fp8_cache_costs_no_more_than_its_rounding(tmp_path):
    folder = family_checkpoint(tmp_path, "deepseek_v3", initializer_range=0.08)
    results = [scores(Engine(folder, dtype="bfloat16", kv_cache_dtype="fp8"))]
    oracle, rival = load_oracle(folder), load_oracle(folder, torch.bfloat16)
    for layer in rival.model.layers:
        layer.self_attn.kv_a_layernorm.register_forward_hook(
            lambda _, __, latents: latents.to(FP8).to(latents.dtype)
        )
    baseline = mean_error(results, oracle, rival)
    assert 0.5 * baseline < mean_error(results, oracle) < 1.5 * baseline


def test_chunks_and_drafts_change_no_bit_in_deterministic_mode(folder):
    flags = CRAMPED | {"dtype": "bfloat16", "deterministic": True}
    chunked = {"max_num_batched_tokens": 37}
    drafting = Engine(folder, **flags | chunked, speculative=folder, num_speculative_tokens=3)
    sampling = Sampling(max_tokens=20, logprobs=2, seed=1)
    drafted, plain = (
        [
            [entry for output in outputs for entry in output.logprobs]
            for outputs in engine.run([PROMPT * 2, PROMPT[:3]], sampling)
        ]
        for engine in (drafting, Engine(folder, **flags))
    )
    assert drafted == plain and drafting.stats().accepted_tokens > 0


@pytest.mark.parametrize(
    "settings",
    [
        {"attention_bias": True},
        {"moe_layer_freq": 2},
        {"qk_rope_head_dim": 0},
        {"mlp_layer_types": ["sparse", "dense"]},
    ],
)
def test_a_setting_that_is_not_applied_is_refused(folder, settings, tmp_path):
    with pytest.raises(StartupError, match=next(iter(settings))):
        read_model_config(copy_model(folder, tmp_path, config=settings))
