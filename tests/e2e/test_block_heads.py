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
HOT = {"max_tokens": 60, "temperature": 3, "seed": 2, "logprobs": 1}
REGEX = StructuredOutputs(regex="[a-z ]{300}")


@pytest.mark.parametrize("write_head", [assistant_checkpoint, dflash_checkpoint])
def test_two_ranks_draft_as_one_does_and_survive_a_kill(write_head, tmp_path):
    model = gemma_target(tmp_path / "model")
    drafting = {"speculative": write_head(tmp_path / "head", model), "num_speculative_tokens": 3}
    prompt, long = "one two " * 20, SamplingParams(ignore_eos=True, **HOT)
    params = [long, SamplingParams(structured_outputs=REGEX, **HOT)]
    expected = Engine(model, **FLAGS).generate([prompt] * 2, params)
    one_rank = Engine(model, **FLAGS | drafting)
    one_rank.generate([prompt], long)
    with served(model, **FLAGS | TWO_RANKS | drafting) as (client, status):
        client.generate([prompt], long)
        # A head that was split wrongly would change no reply, but it would make other drafts.
        assert status()["accepted_tokens"] == one_rank.stats().accepted_tokens > 5
        assert_same(client.generate([prompt] * 2, params), expected)

        workers = [each["pid"] for each in status()["processes"] if each["role"] == "worker"]
        stream = client.stream(prompt, long)
        first = next(stream)
        os.kill(workers[-1], signal.SIGKILL)
        tokens = [token for piece in (first, *stream) for token in piece.token_ids]
        assert tokens == expected[0].token_ids
        assert status()["worker_restarts"] == 1
