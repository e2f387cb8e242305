"""Adapters on hybrids and on experts agree with PEFT, among other adapters and the base model."""

import random

import pytest
import torch

from headrace import SamplingParams
from headrace.worker.startup import build
from tests.support.adapters import adapted_oracle, make_adapter
from tests.support.engine import Engine
from tests.support.families import CRAMPED, VOCAB, family_checkpoint
from tests.support.fp8 import in_fp8
from tests.support.oracle import DEVICE, assert_completion_agrees

ON_HYBRIDS = {
    "all": {"r": 5, "lora_alpha": 10, "target_modules": "all-linear"},
    "some": {
        "r": 2,
        "target_modules": ["q_proj", "in_proj_a", "in_proj_z", "up_proj"],
        "rank_pattern": {"in_proj_a": 18},
        "layers_to_transform": [1, 2],
    },
}


def make_all(base, folder, kinds):
    return {
        name: make_adapter(base, folder / name, seed, strength=0.3, **options)
        for seed, (name, options) in enumerate(kinds.items())
    }


def mixed_trial(engine, names):
    """Runs each adapter's requests together: chunked, preempted, and then with prefix hits.

    Returns pairs of an adapter's name and a completion.
    """
    rng, names = random.Random(0), [*names, None] * 2
    fields = {"seed": 0, "logprobs": 2, "ignore_eos": True}
    prompts = [rng.choices(range(3, VOCAB), k=length) for length in (90, 3, 33, 64, 9, 20, 5, 40)]
    params = [SamplingParams(adapter=name, max_tokens=50, **fields) for name in names]
    results = list(zip(names, engine.generate(prompts[: len(names)], params), strict=True))
    assert engine.stats().preemptions > 0
    for name in names[-3:]:  # One prompt for all, so a hit on another adapter's state would show.
        short = SamplingParams(adapter=name, max_tokens=2, **fields)
        [first] = engine.generate([prompts[3] + prompts[4]], short)
        [second] = engine.generate([first.prompt_token_ids + first.token_ids + [5, 6]], short)
        assert second.cached_tokens == 64
        results += [(name, first), (name, second)]
    return results


def assert_agree(results, base, adapters):
    oracles = {name: adapted_oracle(base, adapters.get(name)) for name in dict(results)}
    for name, done in results:
        assert_completion_agrees(done, oracles[name])


@pytest.mark.parametrize("name", ["qwen3_5", "qwen3_5_moe"])
def test_adapters_on_a_hybrid_match_peft(name, tmp_path):
    base = family_checkpoint(tmp_path / "base", name)
    adapters = make_all(base, tmp_path, ON_HYBRIDS)
    engine = Engine(base, lora_modules=adapters, **CRAMPED)
    assert_agree(mixed_trial(engine, adapters), base, adapters)
