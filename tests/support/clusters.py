"""A cluster of a test's own, with a client and its counters."""

from contextlib import contextmanager

import httpx
import pytest

from headrace import Client, launch


@contextmanager
def served(folder, **flags):
    """Yields a client and a function that reads /status."""
    flags = {"dtype": "float32", "kv_cache_tokens": 16384} | flags
    with launch(str(folder), **flags) as cluster, Client(cluster.socket) as client:

        def status():
            return httpx.get(f"{cluster.url}/status").json()

        yield client, status


def assert_same(completions, expected):
    for done, plain in zip(completions, expected, strict=True):
        assert (done.token_ids, done.text) == (plain.token_ids, plain.text)
        assert (done.finish_reason, done.stop_reason) == (plain.finish_reason, plain.stop_reason)
        for field in ("logprobs", "prompt_logprobs"):
            ours, theirs = (
                [
                    value
                    for x in getattr(each, field) or ()
                    if x
                    for value in (x.logprob, *x.top_logprobs)
                ]
                for each in (done, plain)
            )
            assert ours == pytest.approx(theirs, abs=1e-3)
