"""Starts a cluster for one test, and compares completions from different servers.

A cluster takes seconds to start. Where sockets and processes do not matter, use `Engine` instead.
"""

import os
from contextlib import contextmanager

import pytest

from headrace import Client, launch
from tests.support.http import get
from tests.support.paths import ROOT


@contextmanager
def served(folder, **flags):
    """Launches a cluster, and yields a client and a function that reads /status."""
    flags = {"dtype": "float32", "kv_cache_tokens": 16384} | flags
    with launch(str(folder), **flags) as cluster, Client(cluster.socket) as client:

        def status():
            return get(f"{cluster.url}/status").json()

        yield client, status


def run_in_new_processes(source, folder, monkeypatch):
    """Makes Python run `source` at the start of each process, after the tests' usual set-up."""
    usual = (ROOT / "tests/support/site/sitecustomize.py").read_text()
    (folder / "sitecustomize.py").write_text(usual + source)
    monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)


def assert_same(completions, expected):
    """Checks that tokens, text and endings are equal, and that logprobs differ only by rounding."""
    for done, plain in zip(completions, expected, strict=True):
        assert (done.token_ids, done.text) == (plain.token_ids, plain.text)
        assert (done.finish_reason, done.stop_reason) == (plain.finish_reason, plain.stop_reason)
        for field in ("logprobs", "prompt_logprobs"):
            got, wanted = _values(getattr(done, field)), _values(getattr(plain, field))
            assert got == pytest.approx(wanted, abs=1e-3)


def _values(entries):
    """Flattens logprobs. The list may be None, as is the entry for a prompt's first token."""
    present = filter(None, entries or ())
    return [value for entry in present for value in (entry.logprob, *entry.top_logprobs)]
