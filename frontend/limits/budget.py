"""Shares a fixed amount of memory among the requests that are open at once."""

import asyncio
import heapq
import itertools
from typing import Self


class Budget:
    """A number of bytes, of which each request holds a `Share`."""

    def __init__(self, size: int, kept: int = 0) -> None:
        """The last `kept` bytes are never reserved, and so stay for shares that are resized."""
        self.size = size
        self.free = size
        self._kept = kept
        self._waiting: list[tuple[int, int, Share, asyncio.Future[None]]] = []
        self._arrivals = itertools.count()

    def enqueue(self, share: "Share", size: int) -> asyncio.Future[None]:
        """Returns a future that is done once an empty share has been given `size` bytes."""
        granted = asyncio.get_running_loop().create_future()
        heapq.heappush(self._waiting, (size, next(self._arrivals), share, granted))
        self.grant()
        return granted

    def grant(self) -> None:
        """Gives the waiting shares their bytes, the smallest first, as far as there is room."""
        while self._waiting and self._waiting[0][0] + self._kept <= self.free:
            size, _, share, granted = heapq.heappop(self._waiting)
            if not granted.cancelled():
                self.free -= size
                share.size = size
                granted.set_result(None)


class Share:
    """One request's part of a budget. Use it in a `with` block, whose exit gives it back."""

    def __init__(self, budget: Budget) -> None:
        self.budget = budget
        self.size = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.resize(0)

    async def reserve(self, size: int) -> None:
        """Waits until this share, which must be empty, holds `size` bytes."""
        await self.budget.enqueue(self, size)

    def resize(self, size: int) -> None:
        """Sets what this share holds without waiting, which may overdraw the budget."""
        self.budget.free += self.size - size
        self.size = size
        self.budget.grant()
