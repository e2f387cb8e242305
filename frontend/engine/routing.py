"""Chooses a replica for each request: the likeliest to have its prefix cached, if not too busy.

The router never asks the schedulers what they have cached. It guesses from the prompts that it has
sent to each, and remembers no more blocks than that replica's KV cache holds.
"""

from collections import OrderedDict
from collections.abc import Iterator, Mapping
from itertools import takewhile

from headrace.config.limits import BLOCK_SIZE
from headrace.ipc.scheduler_messages import Submit

# A replica is too busy if its load exceeds the idlest one's by this ratio plus this many requests.
SLACK_RATIO = 0.25
SLACK_REQUESTS = 4
# A shorter prefix hit is ignored, since most chat templates start every prompt with the same text.
MIN_HIT_BLOCKS = 4


class Router:
    """Prefix-aware load balancing over the replicas, which are numbered from zero."""

    def __init__(self, replicas: int) -> None:
        # By replica: the hashes of the blocks sent there, least recently used first.
        self._prefixes: list[OrderedDict[int, None]] = [OrderedDict() for _ in range(replicas)]
        self._capacity = [0] * replicas  # In blocks.
        self._routed_counts = [0] * replicas

    def reset(self, replica: int, kv_cache_tokens: int) -> None:
        """Records that a replica has started with an empty KV cache of this size."""
        self._prefixes[replica].clear()
        self._capacity[replica] = kv_cache_tokens // BLOCK_SIZE

    def forget_prefixes(self) -> None:
        """Records that every replica's prefix cache has been emptied."""
        for prefixes in self._prefixes:
            prefixes.clear()

    def choose(self, request: Submit, loads: Mapping[int, int]) -> int:
        """Returns the replica for a request, and remembers that its prompt goes there.

        `loads` maps each candidate to its number of open requests. The longest prefix hit wins,
        then the lowest load, then the fewest requests so far.
        """
        hashes = list(_block_hashes(request))
        max_load = min(loads.values()) * (1 + SLACK_RATIO) + SLACK_REQUESTS

        def cost(replica: int) -> tuple[int, int, int]:
            hit = sum(1 for _ in takewhile(self._prefixes[replica].__contains__, hashes))
            if hit < MIN_HIT_BLOCKS:
                hit = 0
            return -hit, loads[replica], self._routed_counts[replica]

        chosen = min((replica for replica, load in loads.items() if load <= max_load), key=cost)
        self._routed_counts[chosen] += 1
        prefixes = self._prefixes[chosen]
        # In reverse, so that a prompt's end is evicted before its start, as in the prefix cache.
        for block_hash in reversed(hashes):
            prefixes[block_hash] = None
            prefixes.move_to_end(block_hash)
        while len(prefixes) > self._capacity[chosen]:
            prefixes.popitem(last=False)
        return chosen


def _block_hashes(request: Submit) -> Iterator[int]:
    """Yields a hash for each full block of the prompt, which also covers all that precedes it.

    A collision only misroutes a request, so Python's `hash` is enough.
    """
    state = hash((request.cache_salt, request.adapter))
    digests = {span.start // BLOCK_SIZE: span.digest for span in request.spans}
    for start in range(0, len(request.prompt) - BLOCK_SIZE + 1, BLOCK_SIZE):
        digest = digests.get(start // BLOCK_SIZE)
        state = hash((state, digest, *request.prompt[start : start + BLOCK_SIZE]))
        yield state
