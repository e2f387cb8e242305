"""Gemma 4's assistant and DFlash in a cluster of two ranks, one of which is killed."""

import os
import signal

import pytest

from headrace import SamplingParams, StructuredOutputs
from tests.support.block_heads import assistant_checkpoint, dflash_checkpoint, gemma_target
from tests.support.clusters import assert_same, served
from tests.support.engine import Engine

FLAGS = {"kv_cache_tokens": 1024, "max_num_seqs": 4, "max_num_batched_tokens": 32}
TWO_RANKS = {"tensor_parallel_size": 2, "distributed_backend": "gloo"}
HOT = {"max_tokens": 100, "temperature": 3, "seed": 2, "logprobs": 1}
PROMPT = "one two " * 20


@pytest.mark.parametrize("write_head", [assistant_checkpoint, dflash_checkpoint])
def test_two_ranks_give_the_same_replies_and_survive_a_kill(write_head, tmp_path):
    model = gemma_target(tmp_path / "model")
    drafting = {"speculative": write_head(tmp_path / "head", model), "num_speculative_tokens": 2}
    long = SamplingParams(ignore_eos=True, **HOT)
    params = [long, SamplingParams(structured_outputs=StructuredOutputs(regex="[a-z ]+"), **HOT)]
    expected = Engine(model, **FLAGS).generate([PROMPT] * 2, params)
    with served(model, **FLAGS | TWO_RANKS | drafting) as (client, status):
        assert_same(client.generate([PROMPT] * 2, params), expected)
        assert status()["accepted_tokens"] > 10

        workers = [each["pid"] for each in status()["processes"] if each["role"] == "worker"]
        stream = client.stream(PROMPT, long)
        first = next(stream)
        os.kill(workers[-1], signal.SIGKILL)
        tokens = [token for piece in (first, *stream) for token in piece.token_ids]
        assert tokens == expected[0].token_ids
        assert status()["worker_restarts"] == 1
