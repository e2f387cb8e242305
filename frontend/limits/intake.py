"""Holds one model's memory budgets, and the lock that prepares large requests one at a time.

A body counts against its budget from before it is read until its request has been prepared, and a
whole reply from its first choice until its last byte is sent.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from headrace.errors import InvalidRequestError
from headrace.frontend.limits.budget import Budget
from headrace.frontend.limits.offload import LARGE_BYTES, Threads, request_bytes, request_threads
from headrace.frontend.limits.sizes import BODY

BODY_BUDGET_BYTES = 2 * BODY.size
KEPT_BODY_BYTES = 64 << 20  # The part of that which large bodies cannot reserve.
REPLY_BUDGET_BYTES = 256 << 20
MAX_PICTURE_BYTES = 2 << 30  # For the resized images of one request.
PICTURE_BUDGET_BYTES = 2 * MAX_PICTURE_BYTES  # For those of all open requests, beside the cache.
TRANSFER_SECONDS = 60  # For a body to get room, for it to arrive, and for a reply's next read.


@dataclass(slots=True)
class _Preparation:
    """One request inside `Intake.preparing`."""

    size: int
    """The bytes that may take ten times as much memory once they are decoded."""
    own_bytes: int
    """Those of them that came in the request itself."""
    has_turn: bool = False


_preparation: ContextVar[_Preparation | None] = ContextVar("preparation", default=None)


class Intake:
    """The budgets and the lock that requests wait for, over HTTP and ZeroMQ alike."""

    def __init__(self) -> None:
        self.bodies = Budget(BODY_BUDGET_BYTES, KEPT_BODY_BYTES)
        self.replies = Budget(REPLY_BUDGET_BYTES)
        self._turn = asyncio.Lock()
        self._threads = Threads()

    @asynccontextmanager
    async def preparing(self, size: int) -> AsyncIterator[None]:
        """Tells `offload` the size of the request that the block decodes, checks and tokenizes.

        Large requests take turns, because one can take ten times its size once it is decoded. A
        nested block can raise the size, for a request that refers to stored input.
        """
        outer = _preparation.get()
        request = outer or _Preparation(size, size)
        request.size = max(request.size, size)
        takes_turn = request.size > LARGE_BYTES and not request.has_turn
        if takes_turn:
            await self._turn.acquire()
            request.has_turn = True
        request_threads.set(self._threads)  # They stay set, since they also write the reply.
        tokens = _preparation.set(request), request_bytes.set(request.size)
        try:
            yield
        finally:
            _preparation.reset(tokens[0])
            request_bytes.reset(tokens[1])
            if takes_turn:
                self._end_turn(request)

    def discount(self, size: int) -> None:
        """Says that this many bytes of the current request are images, which have their own limits.

        A request that only its images made large then lets the next have its turn.
        """
        if (request := _preparation.get()) is not None:
            size = min(size, request.own_bytes)
            request.own_bytes -= size
            request.size -= size
            request_bytes.set(request.size)
            if request.size <= LARGE_BYTES:
                self._end_turn(request)

    def _end_turn(self, request: _Preparation) -> None:
        if request.has_turn:
            request.has_turn = False
            self._turn.release()


def check_picture_bytes(size: int) -> None:
    """Refuses a request whose pictures take this many bytes, if that is too many."""
    if size > MAX_PICTURE_BYTES:
        raise InvalidRequestError(
            f"the images of one request may take {MAX_PICTURE_BYTES >> 20} MiB once they are "
            "resized; send fewer at a time",
            "messages",
        )
