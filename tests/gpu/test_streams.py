"""Running two chains of kernels side by side, inside CUDA graphs, changes no bit of a result."""

import random

import pytest

from headrace.ipc.payloads import Sampling
from headrace.kernels.cuda import streams
from headrace.kernels.cuda.delta import plan
from tests.support.engine import Engine
from tests.support.families import VOCAB, family_checkpoint


@pytest.mark.parametrize("name", ["qwen3_5_moe", "gemma4_moe"])
def test_two_streams_give_what_one_does(name, tmp_path, monkeypatch):
    folder, rng = family_checkpoint(tmp_path, name), random.Random(0)
    # There are more prompts than slots, so many steps have both decodes and prefills.
    prompts = [rng.choices(range(3, VOCAB), k=rng.randint(5, 200)) for _ in range(40)]
    sampling = Sampling(max_tokens=60, logprobs=1)

    def logprobs():
        outputs = Engine(folder, dtype="bfloat16").run(prompts, sampling)
        return [[(each.token_ids, each.logprobs) for each in request] for request in outputs]

    side_by_side = logprobs()
    for module in streams, plan:
        monkeypatch.setattr(module, "run_branches", lambda main, side: (main(), side()))
    assert logprobs() == side_by_side
