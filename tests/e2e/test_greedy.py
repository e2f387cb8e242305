"""In float32, greedy output through the client is transformers', however it was scheduled."""

import random

import pytest
import torch

from headrace import SamplingParams
from tests.support.checkpoints import seeded_checkpoint, smol_folder
from tests.support.clusters import served
from tests.support.oracle import DEVICE, load_oracle, real_prompts, shortfalls

PROMPTS = real_prompts(32)
GREEDY = SamplingParams(temperature=0, max_tokens=20, ignore_eos=True)


@pytest.fixture(scope="module")
def expected():
    """By transformers' own generation loop."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(smol_folder(), padding_side="left")
    inputs = tokenizer(PROMPTS, padding=True, return_tensors="pt").to(DEVICE)
    with torch.inference_mode():
        tokens = load_oracle(smol_folder()).generate(
            **inputs, do_sample=False, max_new_tokens=20, eos_token_id=None
        )
    return tokens[:, -20:].tolist()


def tokens_of(completions):
    return [done.token_ids for done in completions]


def test_alone_together_and_on_prefix_hits(expected):
    with served(smol_folder()) as (client, status):
        for index in (0, 1, 29):
            assert tokens_of(client.generate([PROMPTS[index]], GREEDY)) == [expected[index]]
        assert tokens_of(client.generate(PROMPTS, GREEDY)) == expected
        again = client.generate(PROMPTS, GREEDY)
        assert tokens_of(again) == expected
        assert all(done.cached_tokens == (done.prompt_tokens - 1) // 16 * 16 for done in again)
        assert max(done.cached_tokens for done in again) >= 64
        assert status()["preemptions"] == 0


def test_in_small_prefill_chunks(expected):
    with served(smol_folder(), max_num_batched_tokens=23) as (client, _):
        assert tokens_of(client.generate(PROMPTS, GREEDY)) == expected


def test_with_preemption(expected):
    with served(smol_folder(), kv_cache_tokens=512) as (client, status):
        assert tokens_of(client.generate(PROMPTS, GREEDY)) == expected
        assert status()["preemptions"] > 0


def test_windows_with_chunks_hits_and_preemption(tmp_path):
    windowed = {"use_sliding_window": True, "sliding_window": 24, "max_window_layers": 1}
    folder, rng = seeded_checkpoint(tmp_path, "qwen3", **windowed), random.Random(0)
    shared = rng.choices(range(49152), k=100)
    prompts = [[*shared[: rng.randint(0, 100)], rng.randrange(49152)] for _ in range(24)]
    params = SamplingParams(temperature=0, max_tokens=60, ignore_eos=True)
    with served(folder, kv_cache_tokens=400, max_num_batched_tokens=40) as (client, status):
        completions = client.generate(prompts, params)
        assert status()["preemptions"] > 0 and status()["cached_tokens"] > 0
    oracle = load_oracle(folder)
    for prompt, done in zip(prompts, completions, strict=True):
        assert not shortfalls(oracle, prompt, done.token_ids).any()
