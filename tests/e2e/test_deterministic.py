"""Under --deterministic, in bfloat16, a request has one result, bit for bit."""

import random

from msgspec.structs import replace

from headrace import SamplingParams
from tests.support.adapters import KINDS, make_adapter
from tests.support.checkpoints import seeded_checkpoint, smol_folder
from tests.support.clusters import served
from tests.support.controls import random_controls
from tests.support.oracle import DEVICE, PASSAGE

ON_GPU = DEVICE == "cuda"
PROBE = SamplingParams(max_tokens=24, seed=1, top_p=0.9, ignore_eos=True, logprobs=2)


def runs_among_traffic(client, prompt, probe, count, adapters=(None,), longest=200):
    """Some share a prefix with earlier runs, some are scored, and some are preempted first."""
    rng, results = random.Random(0), []
    while len(results) < count:
        prompts, params = [], []
        for _ in range(rng.choice([1, 2, 5, 40])):
            salt, priority = rng.choice([None, str(rng.random())]), rng.randint(-1, 2)
            ours = rng.random() < 0.6
            prompts.append(prompt if ours else rng.choices(range(49152), k=rng.randint(1, longest)))
            other = replace(
                random_controls(rng), adapter=rng.choice(adapters), prompt_logprobs=None
            )
            params.append(replace(probe, cache_salt=salt, priority=priority) if ours else other)
        done = client.generate(prompts, params)
        results += [each for each, given in zip(done, prompts, strict=True) if given is prompt]
    return results


def assert_scored_alike(client, done, probe):
    scoring = SamplingParams(max_tokens=0, prompt_logprobs=2, adapter=probe.adapter)
    [scored] = client.generate([done.prompt_token_ids + done.token_ids], scoring)
    assert scored.prompt_logprobs[done.prompt_tokens :] == done.logprobs


def test_two_hundred_runs_among_random_traffic_give_one_result():
    flags = {"dtype": "bfloat16", "deterministic": True, "kv_cache_tokens": 4096 if ON_GPU else 208}
    probe = replace(PROBE, max_tokens=150 if ON_GPU else 6)
    with served(smol_folder(), **flags) as (client, status):
        prompt = client.tokenize(PASSAGE * 5)[: None if ON_GPU else 30]
        results = runs_among_traffic(client, prompt, probe, 200, longest=2000 if ON_GPU else 20)
        assert status()["preemptions"] > 0
        assert status()["cached_tokens"] > 0
        assert_scored_alike(client, results[0], probe)
    assert all(done.logprobs == results[0].logprobs for done in results)


def test_chunks_windows_adapters_and_drafts_change_no_bit(tmp_path):
    shape = {"hidden_size": 256, "intermediate_size": 1100, "head_dim": 128}
    windows = {"use_sliding_window": True, "sliding_window": 70, "max_window_layers": 1}
    folder = seeded_checkpoint(tmp_path / "model", "qwen3", **shape, **windows)
    adapters = {"all": make_adapter(folder, tmp_path / "all", **KINDS["all"])}
    flags = {"dtype": "bfloat16", "deterministic": True, "lora_modules": adapters}
    few = replace(PROBE, max_tokens=90, allowed_token_ids=[7, 8, 9], frequency_penalty=0.2)
    prompt, seen = list(range(150)), {None: [], "all": []}
    for more in (
        {"threads": 1},
        {"max_num_batched_tokens": 37, "speculative": "ngram", "num_speculative_tokens": 4},
    ):
        with served(folder, kv_cache_tokens=1024, **flags | more) as (client, status):
            for name, results in seen.items():
                probe = replace(few, adapter=name)
                results += runs_among_traffic(client, prompt, probe, 12, list(seen))
                assert_scored_alike(client, results[-1], probe)
            accepted = status()["accepted_tokens"]
    assert accepted > 0 and seen[None][0].logprobs != seen["all"][0].logprobs
    for results in seen.values():
        assert all(done.logprobs == results[0].logprobs for done in results)
