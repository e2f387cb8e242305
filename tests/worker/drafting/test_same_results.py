"""Drafts change no token and no logprob, whatever else a request asks for."""

import functools
import random

import pytest
import torch
from msgspec.structs import replace
from safetensors.torch import save

from headrace import Chat, PromptEmbeds, SamplingParams, StructuredOutputs
from tests.support.adapters import make_adapters, perturbed
from tests.support.checkpoints import seeded_checkpoint
from tests.support.clusters import assert_same
from tests.support.engine import Engine
from tests.support.families import family_checkpoint
from tests.support.oracle import (
    COUNTING,
    PASSAGE,
    assert_completion_agrees,
    load_oracle,
    real_prompts,
)
from tests.support.sampling import in_waves, prolonged, random_params
from tests.support.templates import MAY_THINK, THINK


@pytest.fixture(scope="module")
def mixed(quick_model, tmp_path_factory):
    """Random requests, the flags to serve them with, and their completions without drafts."""
    rng = random.Random(1)
    adapters = make_adapters(quick_model, tmp_path_factory.mktemp("adapters"), strength=0.1)
    prompts = real_prompts(8) + [PASSAGE[:130] * 2 + PASSAGE[:19], COUNTING[:140]] * 8
    params = [
        replace(
            random_params(rng),
            adapter=rng.choice([None, None, *adapters]),
            stop=rng.choice([None, None, "pond to", "mill"]),
            stop_token_ids=rng.choice([None, [30]]),
        )
        for _ in prompts
    ]
    params[:8] = (
        replace(prolonged(each), adapter=None, stop_token_ids=None) for each in params[:8]
    )
    flags = {"kv_cache_tokens": 448, "max_num_batched_tokens": 48, "max_num_seqs": 48}
    flags["lora_modules"] = adapters
    return prompts, params, flags, in_waves(Engine(quick_model, **flags), prompts, params)


@pytest.mark.parametrize("kind", ["ngram", "model"])
def test_random_mixes_of_sampling_grammars_and_adapters(quick_model, mixed, kind, tmp_path):
    prompts, params, flags, expected = mixed
    speculative = "ngram" if kind == "ngram" else perturbed(quick_model, tmp_path)
    engine = Engine(
        quick_model, speculative=speculative, num_speculative_tokens=3, max_loras=2, **flags
    )
    assert_same(in_waves(engine, prompts, params), expected)
    stats = engine.stats()
    print(f"{stats.accepted_tokens} of {stats.draft_tokens} drafts were accepted")
    assert stats.preemptions > 0
    assert 30 < stats.accepted_tokens < stats.draft_tokens


@pytest.fixture(scope="module")
def windowed(tmp_path_factory):
    shape = {"sliding_window": 21, "vocab_size": 49216, "max_position_embeddings": 256}
    return seeded_checkpoint(tmp_path_factory.mktemp("windowed"), "mistral", **shape)


def run_edge_cases(folder, template, **flags):
    """Returns the engine, and its completions of requests that are awkward to draft for."""
    few = {"allowed_token_ids": [300, 301, 302], "seed": 1, "logprobs": 1}
    chat, digits = Chat([{"role": "user", "content": "Hi"}]), StructuredOutputs(regex="(12){9,40}")
    torch.manual_seed(0)
    requests = [
        (list(range(56)), SamplingParams(max_tokens=200, frequency_penalty=0.1, **few)),
        (list(range(250)), SamplingParams(max_tokens=6, **few)),
        (PromptEmbeds(save({"embeds": torch.randn(30, 64)})), SamplingParams(max_tokens=60, **few)),
        (
            chat,
            SamplingParams(max_tokens=90, thinking_token_budget=30, seed=2, logit_bias={300: 20}),
        ),
        (chat, SamplingParams(thinking_token_budget=5, structured_outputs=digits, seed=3)),
    ]
    flags |= {"chat_template": template, "default_chat_template_kwargs": {"enable_thinking": True}}
    engine = Engine(folder, kv_cache_tokens=320, max_num_batched_tokens=512, **flags)
    prompts, params = zip(*requests, strict=True)
    return engine, engine.generate(list(prompts), list(params))


@functools.cache
def edge_cases_without_drafts(folder, template):
    return run_edge_cases(folder, template)[1]


@pytest.mark.parametrize("kind", ["ngram", "itself", "larger vocabulary", "smaller vocabulary"])
@pytest.mark.slow
def test_windows_embeddings_thinking_and_the_end_of_the_context(windowed, kind, tmp_path):
    speculative = {"ngram": "ngram", "itself": windowed}.get(kind) or seeded_checkpoint(
        tmp_path, vocab_size=49280 if kind == "larger vocabulary" else 49152
    )
    template = THINK if kind == "ngram" else MAY_THINK
    expected = edge_cases_without_drafts(windowed, template)
    engine, completions = run_edge_cases(
        windowed, template, speculative=speculative, num_speculative_tokens=5
    )
    assert_same(completions, expected)
    engine.generate([[5, 6]], SamplingParams(max_tokens=200, seed=4, repetition_penalty=1.3))
    stats = engine.stats()
    assert stats.accepted_tokens > (0.5 * stats.draft_tokens if kind == "itself" else 20)


def test_gemma_with_experts_as_a_draft_model(tmp_path):
    folder = family_checkpoint(tmp_path / "model", "gemma4_moe", vocab_size=49152)
    flags = {"speculative": perturbed(folder, tmp_path / "draft", 0.003), "max_num_seqs": 4}
    engine = Engine(folder, max_num_batched_tokens=48, num_speculative_tokens=3, **flags)
    greedy = SamplingParams(temperature=0, max_tokens=60, logprobs=2, ignore_eos=True)
    assert_completion_agrees(engine.generate([PASSAGE], greedy)[0], load_oracle(folder))
    assert engine.stats().accepted_tokens > 0


def test_the_transformers_fallback_drafts_by_its_measured_costs(tmp_path):
    folder = family_checkpoint(tmp_path, "olmo", vocab_size=49152)
    engine = Engine(folder, speculative="ngram")
    assert engine.runner.speculation.step_seconds, "the steps were not timed"
    few = SamplingParams(max_tokens=40, seed=0, logprobs=2, allowed_token_ids=[7, 8])
    assert_completion_agrees(engine.generate([PASSAGE], few)[0], load_oracle(folder))
