"""Queues the requests that are ready to be admitted, by priority and then by arrival.

An aborted request is not searched for. It stays in the heap, marked as done, but `peek` never
returns it.
"""

import heapq
from collections.abc import Iterable

from headrace.scheduler.request import Request


class WaitingQueue:
    """A min-heap of requests on `priority_key`."""

    def __init__(self) -> None:
        self._heap: list[tuple[tuple[int, int, int], Request]] = []

    def __len__(self) -> int:
        """Counts aborted requests too, until they reach the front or `drop_done` is called."""
        return len(self._heap)

    def extend(self, requests: Iterable[Request]) -> None:
        for request in requests:
            heapq.heappush(self._heap, (request.priority_key, request))

    def peek(self) -> Request | None:
        """Returns the next request to admit, or None if there is none."""
        heap = self._heap
        while heap and heap[0][1].done:
            heapq.heappop(heap)
        return heap[0][1] if heap else None

    def pop(self) -> None:
        """Removes the request that `peek` has just returned."""
        heapq.heappop(self._heap)

    def drop_done(self) -> None:
        """Removes the aborted requests, which under steady load might never reach the front."""
        self._heap = [entry for entry in self._heap if not entry[1].done]
        heapq.heapify(self._heap)
