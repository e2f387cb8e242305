"""Decides when the worker's vision tower runs, and which of its outputs the worker keeps.

A picture is encoded in the step that first needs one of its embeddings, so one that lies inside a
prefix hit never reaches the worker. The worker keeps each output until a step evicts it. A request
holds on to its pixels, so an evicted picture is simply encoded again.
"""

import math
from collections import OrderedDict

from headrace.ipc.payloads import Pixels, Span, spans_between
from headrace.ipc.worker_messages import TowerLimits
from headrace.scheduler.request import Request


class PicturePlanner:
    """Mirrors the worker's cache of tower outputs, and fits prefill chunks to their pictures.

    For each step, the planner calls `fit` and `take` for every chunk, and then `finish_step`.
    """

    def __init__(self, limits: TowerLimits) -> None:
        self._limits = limits
        self._cached: OrderedDict[bytes, int] = OrderedDict()  # Lengths, least recently used first.
        self._cached_tokens = 0
        self._in_use: dict[bytes, int] = {}  # The same for the pictures that this step reads.
        self._to_encode: list[Span] = []
        self._to_evict: list[bytes] = []

    def clear(self) -> None:
        """Has the next step evict all outputs, before it encodes any picture."""
        self._to_evict += self._cached
        self._cached.clear()
        self._cached_tokens = 0

    def fit(self, request: Request, start: int, wanted: int, budget: int, *, first: bool) -> int:
        """Returns how many of the `wanted` tokens from `start` on a chunk can have. It may be 0.

        The tower's work comes out of the `budget`. So that no picture is too large ever to run, a
        step can always encode one, and its `first` chunk can always hold one two-way span.
        """
        end = start + min(wanted, budget)
        room = self._limits.cache_tokens - sum(self._in_use.values())
        may_overrun = not self._to_encode
        for span in _pictures(request, start, end):
            before = max(span.start - start, 0)
            if start + before >= end:
                break
            room -= 0 if span.digest in self._in_use else span.length
            if room < 0:
                return before
            if span.digest not in self._cached:
                budget -= self._cost(span)
                if budget <= before and not may_overrun:
                    return before
                may_overrun = False
                # The chunk that encodes a picture takes at least one of its tokens.
                end = min(end, start + max(budget, before + 1))
            if self._limits.two_way and end < span.end:
                whole = span.end - start
                return whole if first and not before and whole <= wanted else before
        return end - start

    def take(self, request: Request, start: int, query_len: int) -> int:
        """Adds the pictures of a chunk to the step, and returns what the tower's work costs."""
        cost = 0
        for span in _pictures(request, start, start + query_len):
            if span.digest not in self._cached:
                self._to_encode.append(span)
                self._cached[span.digest] = span.length
                self._cached_tokens += span.length
                cost += self._cost(span)
            self._cached.move_to_end(span.digest)
            self._in_use[span.digest] = span.length
        return cost

    def finish_step(self) -> tuple[list[bytes], list[Span]]:
        """Returns the digests of the outputs that the step evicts, and the pictures it encodes."""
        evicted, self._to_evict = self._to_evict, []
        while self._cached_tokens > self._limits.cache_tokens:  # Those in use fit, and come last.
            digest, length = self._cached.popitem(last=False)
            self._cached_tokens -= length
            evicted.append(digest)
        to_encode, self._to_encode = self._to_encode, []
        self._in_use.clear()
        return evicted, to_encode

    def _cost(self, span: Span) -> int:
        return math.ceil(span.length * self._limits.token_cost)


def _pictures(request: Request, start: int, end: int) -> list[Span]:
    spans = spans_between(request.spans, start, end)
    return [span for span in spans if isinstance(span.data, Pixels)]
