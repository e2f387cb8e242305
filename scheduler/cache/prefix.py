"""Hashes requests' blocks for the prefix cache, and tracks the prefixes that are being computed.

A block's hash is chained from the hash before it, so it covers all that the block's KV depends on:
the cache salt, the LoRA adapter, and every token, picture or prompt embedding up to its end.
"""

from array import array
from hashlib import sha256

import msgspec

from headrace.config.limits import BLOCK_SIZE
from headrace.ipc.payloads import Embeds, Span, spans_between
from headrace.scheduler.request import Request


def hash_blocks(request: Request, count: int) -> list[bytes]:
    """Extends the request's hashes to at least `count` blocks, and returns all of them."""
    hashes, spans = request.hashes, request.spans
    block_hash = hashes[-1] if hashes else _root_hash(request)
    for start in range(len(hashes) * BLOCK_SIZE, count * BLOCK_SIZE, BLOCK_SIZE):
        end = start + BLOCK_SIZE
        hasher = sha256(block_hash + array("i", request.tokens[start:end]).tobytes())
        if spans:
            hasher.update(_span_contents(spans, start, end))
        block_hash = hasher.digest()
        hashes.append(block_hash)
    return hashes


def reusable_hashes(request: Request) -> list[bytes]:
    """Returns the hashes of the blocks that the request may take from the prefix cache.

    Its last token must always be computed, to get logits. Prompt logprobs need all its tokens.
    """
    hashes = hash_blocks(request, len(request.tokens) // BLOCK_SIZE)
    return [] if request.score_prompt else hashes[: (len(request.tokens) - 1) // BLOCK_SIZE]


def _span_contents(spans: list[Span], start: int, end: int) -> bytes:
    """Returns what the spans add to the hash of the block from `start` to `end`.

    Each of a picture's embeddings depends on all of it, so its digest goes into the block where it
    begins. Prompt embeddings count token by token, so that two prompts can share a part of them.
    """
    contents: list[object] = []
    for span in spans_between(spans, start, end):
        if isinstance(span.data, Embeds):
            data, token_bytes = memoryview(span.data.data), len(span.data.data) // span.length
            contents += span.data.dtype, data[start * token_bytes : end * token_bytes]
        elif span.start >= start:
            contents += span.start, span.digest
    return msgspec.msgpack.encode(contents) if contents else b""


def _root_hash(request: Request) -> bytes:
    """Returns the hash from which the chain of the request's blocks starts."""
    settings = msgspec.msgpack.encode([request.cache_salt, request.adapter])
    # It is hashed twice, so that no choice of salt makes the root equal to some block's hash.
    return sha256(sha256(settings).digest()).digest()


class PendingPrefixes:
    """The blocks that running prefills are about to publish, and the requests that wait for them.

    With this, a burst of requests that share a prefix computes it only once. A prefill resolves
    each block that it has registered, when it publishes the block or when it leaves without doing
    so. Either way, the requests that waited go back to the queue.
    """

    def __init__(self) -> None:
        self._producers: dict[bytes, Request] = {}  # By block hash, as are the waiters.
        self._waiters: dict[bytes, list[Request]] = {}

    def register(self, request: Request) -> None:
        """Records the full blocks that a request, which has just been admitted, will compute."""
        self._producers.update(
            dict.fromkeys(request.hashes[request.kv_length // BLOCK_SIZE :], request)
        )

    def park(self, request: Request, missing: list[bytes]) -> bool:
        """Holds the request back for the last pending block in `missing`, and says if it did."""
        for block_hash in reversed(missing):
            producer = self._producers.get(block_hash)
            # A producer with a worse priority may get no tokens for as long as better requests
            # keep arriving, so the request does not wait for one.
            if producer is not None and producer.priority <= request.priority:
                self._waiters.setdefault(block_hash, []).append(request)
                return True
        return False

    def resolve(self, request: Request, hashes: list[bytes]) -> list[Request]:
        """Unregisters the request's blocks among `hashes`, and returns the requests that waited."""
        woken: list[Request] = []
        for block_hash in hashes:
            if self._producers.get(block_hash) is request:
                del self._producers[block_hash]
                woken += self._waiters.pop(block_hash, ())
        return woken
