"""Holds the checks on two replicas that the local tests and the Ray scenario share."""

import os
import random
import signal
import time
from concurrent.futures import ThreadPoolExecutor

from headrace import Client, SamplingParams
from tests.support.checkpoints import SHORT_VOCAB
from tests.support.http import get

FLAGS = {"data_parallel_size": 2, "kv_cache_tokens": 32768, "device": "cpu", "deterministic": True}
LONG = SamplingParams(max_tokens=1500, ignore_eos=True, seed=0)


def status_of(cluster, condition=lambda status: True):
    """Polls `/status` until it meets the condition, and returns it."""
    deadline = time.monotonic() + 200
    while True:
        reply = get(f"{cluster.url}/status", timeout=30)
        if reply.is_success and condition(reply.json()):
            return reply.json()
        assert time.monotonic() < deadline, reply.text
        time.sleep(0.02)


def all_ready(status):
    return all(replica["ready"] for replica in status["replicas"])


def pid_of(status, replica, role):
    return next(p["pid"] for p in status["replicas"][replica]["processes"] if p["role"] == role)


def assert_conversations_stay_and_load_is_even(cluster):
    """Checks that each turn finds its history in the prefix cache, and that the load is even."""

    def converse(seed):
        rng, history = random.Random(seed), []
        for _ in range(4):
            known = len(history) - 17
            history += rng.choices(range(SHORT_VOCAB), k=70)
            [done] = client.generate([history], SamplingParams(max_tokens=20, ignore_eos=True))
            assert done.cached_tokens > known - 16
            history += done.token_ids

    with Client(cluster.socket) as client, ThreadPoolExecutor(5) as pool:
        list(pool.map(converse, range(20)))
        client.generate([[*range(200), n] for n in range(100)], SamplingParams(ignore_eos=True))
    first, second = (replica["generated_tokens"] for replica in status_of(cluster)["replicas"])
    assert 2 / 3 < first / second < 3 / 2


def assert_no_token_is_lost(cluster, replica, cause_failure):
    """Checks that streams are unchanged when `cause_failure(status)` takes a replica down.

    The replica's worker is frozen first, so that some streams are sure to be open on that replica.
    """
    with Client(cluster.socket, timeout=60) as client:
        prompts = [[n] for n in range(6)]
        expected = [done.token_ids for done in client.generate(prompts, LONG)]
        before = status_of(cluster, all_ready)
        streams = [client.stream(prompt, LONG) for prompt in prompts]
        firsts = [next(stream) for stream in streams]
        os.kill(pid_of(before, replica, "worker"), signal.SIGSTOP)
        assert status_of(cluster)["replicas"][replica]["running"]
        cause_failure(before)
        for first, stream, tokens in zip(firsts, streams, expected, strict=True):
            assert [token for piece in (first, *stream) for token in piece.token_ids] == tokens
            assert get(f"{cluster.url}/health").is_success
    status_of(cluster, all_ready)
