"""The requests that could be admitted, best rank first. One that is done never comes out."""

import heapq
from collections.abc import Iterable

from headrace.scheduler.request import Request


class WaitingQueue:
    def __init__(self) -> None:
        self._heap: list[tuple[tuple[int, int], Request]] = []

    def __len__(self) -> int:
        """Aborted requests count until they reach the front or are swept."""
        return len(self._heap)

    def extend(self, requests: Iterable[Request]) -> None:
        for request in requests:
            heapq.heappush(self._heap, (request.rank, request))

    def peek(self) -> Request | None:
        heap = self._heap
        while heap and heap[0][1].done:
            heapq.heappop(heap)
        return heap[0][1] if heap else None

    def pop(self) -> None:
        """Remove the request that `peek` has just returned."""
        heapq.heappop(self._heap)

    def sweep(self) -> None:
        """Drop aborted requests, which under steady load might never reach the front."""
        self._heap = [entry for entry in self._heap if not entry[1].done]
        heapq.heapify(self._heap)
