"""Under --deterministic, in bfloat16, a request always has the same result, bit for bit."""

import random

import pytest
from msgspec.structs import replace

from headrace import SamplingParams
from tests.support.adapters import KINDS, make_adapter
from tests.support.checkpoints import SHORT_VOCAB, seeded_checkpoint, short_vocab_checkpoint
from tests.support.engine import Engine
from tests.support.families import short_vocab_family
from tests.support.oracle import DEVICE, PASSAGE
from tests.support.sampling import prolonged, random_params

ON_GPU = DEVICE == "cuda"
PROBE = SamplingParams(max_tokens=24, seed=1, top_p=0.9, ignore_eos=True, logprobs=2)
FLAGS = {
    "dtype": "bfloat16",
    "deterministic": True,
    "max_num_seqs": 256,
    "max_num_batched_tokens": None,  # The device's default.
}


def runs_among_traffic(engine, prompt, probe, count, adapters=(None,), longest=200):
    """Returns at least `count` completions of one request, made in batches with random others.

    Some runs reuse the prefix of an earlier one, and their priorities vary, so some are preempted.
    """
    rng, results = random.Random(0), []
    while len(results) < count:
        prompts, params = [], []
        for _ in range(rng.choice([1, 2, 5, 40])):
            salt, priority = rng.choice([None, str(rng.random())]), rng.randint(-1, 2)
            if rng.random() < 0.6:
                prompts.append(prompt)
                params.append(replace(probe, cache_salt=salt, priority=priority))
            else:
                prompts.append(rng.choices(range(SHORT_VOCAB), k=rng.randint(1, longest)))
                other = random_params(rng)
                params.append(replace(other, adapter=rng.choice(adapters), prompt_logprobs=None))
        if not results:  # Together these outgrow the smallest cache, however the rest is timed.
            prompts += [[5], [6], [7]]
            params += [prolonged(SamplingParams(seed=0))] * 3
        completions = zip(engine.generate(prompts, params), prompts, strict=True)
        results += [done for done, asked in completions if asked is prompt]
    return results


def assert_scored_alike(engine, done, probe):
    """Checks that a reply gets the same logprobs when it is scored as part of a prompt."""
    scoring = SamplingParams(max_tokens=0, prompt_logprobs=2, adapter=probe.adapter)
    [scored] = engine.generate([done.prompt_token_ids + done.token_ids], scoring)
    assert scored.prompt_logprobs[done.prompt_tokens :] == done.logprobs


@pytest.mark.slow
def test_two_hundred_runs_among_random_traffic_give_one_result(smol_shaped_model):
    engine = Engine(smol_shaped_model, kv_cache_tokens=4096 if ON_GPU else 208, **FLAGS)
    probe = replace(PROBE, max_tokens=150 if ON_GPU else 6)
    prompt = engine.tokenize(PASSAGE * 5)[: None if ON_GPU else 30]
    results = runs_among_traffic(engine, prompt, probe, 200, longest=2000 if ON_GPU else 20)
    assert engine.stats().preemptions > 0
    assert engine.stats().cached_tokens > 0
    assert_scored_alike(engine, results[0], probe)
    assert all(done.logprobs == results[0].logprobs for done in results)


@pytest.mark.slow
def test_chunks_windows_adapters_and_drafts_change_no_bit(tmp_path):
    shape = {"hidden_size": 256, "intermediate_size": 1100, "head_dim": 128}
    windows = {"use_sliding_window": True, "sliding_window": 70, "max_window_layers": 1}
    make_checkpoint = seeded_checkpoint if ON_GPU else short_vocab_checkpoint
    folder = make_checkpoint(tmp_path / "model", "qwen3", **shape, **windows)
    adapters = {"all": make_adapter(folder, tmp_path / "all", **KINDS["all"])}
    few = replace(PROBE, max_tokens=90, allowed_token_ids=[7, 8, 9], frequency_penalty=0.2)
    prompt, by_adapter = list(range(150)), {None: [], "all": []}
    for flags in (
        {"threads": 1},
        {"max_num_batched_tokens": 37, "speculative": "ngram", "num_speculative_tokens": 4},
    ):
        engine = Engine(folder, kv_cache_tokens=1024, lora_modules=adapters, **FLAGS | flags)
        for name, results in by_adapter.items():
            probe = replace(few, adapter=name)
            results += runs_among_traffic(engine, prompt, probe, 12, list(by_adapter))
            assert_scored_alike(engine, results[-1], probe)
    assert engine.stats().accepted_tokens > 0
    assert by_adapter[None][0].logprobs != by_adapter["all"][0].logprobs
    for results in by_adapter.values():
        assert all(done.logprobs == results[0].logprobs for done in results)


def test_recurrent_state_has_the_same_bits_wherever_a_prompt_is_cut(tmp_path):
    heads = {"linear_key_head_dim": 128, "linear_value_head_dim": 128} if ON_GPU else {}
    folder = short_vocab_family(tmp_path, "qwen3_5_moe", **heads)
    probe = replace(PROBE, max_tokens=50, allowed_token_ids=[7, 8, 9], frequency_penalty=0.2)
    prompt, results = list(range(150)), []
    for flags in (
        {"threads": 1, "max_num_seqs": 16},
        {"max_num_batched_tokens": 37, "speculative": "ngram", "num_speculative_tokens": 6},
    ):
        engine = Engine(folder, kv_cache_tokens=272, **FLAGS | flags)
        results += runs_among_traffic(engine, prompt, probe, 8)
        assert_scored_alike(engine, results[-1], probe)
        assert engine.stats().preemptions > 0 and engine.stats().cached_tokens > 0
    assert engine.stats().accepted_tokens > 0
    assert all(done.logprobs == results[0].logprobs for done in results)
