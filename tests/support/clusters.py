"""A cluster of a test's own, with a client and its counters."""

from contextlib import contextmanager

import httpx

from headrace import Client, launch


@contextmanager
def served(folder, **flags):
    """Yields a client and a function that reads /status."""
    flags = {"dtype": "float32", "kv_cache_tokens": 16384} | flags
    with launch(str(folder), **flags) as cluster, Client(cluster.socket) as client:

        def status():
            return httpx.get(f"{cluster.url}/status").json()

        yield client, status
