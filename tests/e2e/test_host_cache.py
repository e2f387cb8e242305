"""Conversations come back from host memory on a real server of two ranks, also after a restart."""

import random
import time

import psutil

from headrace import SamplingParams
from tests.support.checkpoints import short_vocab_checkpoint
from tests.support.clusters import served

PARAMS = SamplingParams(max_tokens=4, seed=0, logprobs=1)
FLAGS = {"kv_cache_tokens": 512, "max_num_batched_tokens": 64, "max_num_seqs": 2, "device": "cpu"}


def test_hits_from_the_host_of_two_ranks_before_and_after_a_new_scheduler(tmp_path):
    rng = random.Random(0)
    prompts = [rng.choices(range(3, 500), k=130) for _ in range(8)]
    flags = FLAGS | {"tensor_parallel_size": 2, "kv_offloading_size": 0.05, "deterministic": True}
    with served(short_vocab_checkpoint(tmp_path), **flags) as (client, status):

        def take_turns():
            return [client.generate([prompt], PARAMS)[0] for prompt in prompts]

        expected = [each.logprobs for each in take_turns()]
        for restarts in (0, 1):
            if restarts:
                [pid] = [
                    each["pid"] for each in status()["processes"] if each["role"] == "scheduler"
                ]
                psutil.Process(pid).kill()
                time.sleep(0.1)
                take_turns()
            loaded = status()["host_cached_tokens"]
            assert [each.logprobs for each in take_turns()] == expected
            after = status()
            assert after["host_cached_tokens"] - loaded >= 3 * 128
            assert 0 < after["host_bytes_used"] <= after["host_bytes_total"] <= 0.05 * 2**30
            assert (after["scheduler_restarts"], after["worker_restarts"]) == (restarts, 0)
