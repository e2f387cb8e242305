"""Holds one frontend's memory budgets, and the lock that prepares large requests one at a time.

A body counts against its budget from before it is read until its request has been prepared, and a
whole reply from its first choice until its last byte is sent.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext

from headrace.frontend.limits.budget import Budget
from headrace.frontend.limits.offload import LARGE_BYTES, request_bytes
from headrace.frontend.limits.sizes import BODY

BODY_BUDGET_BYTES = 2 * BODY.size
KEPT_BODY_BYTES = 64 << 20  # The part of that which large bodies cannot reserve.
REPLY_BUDGET_BYTES = 256 << 20
TRANSFER_SECONDS = 60  # For a body to get room, for it to arrive, and for a reply's next read.


class Intake:
    """The budgets and the lock that requests wait for, over HTTP and ZeroMQ alike."""

    def __init__(self) -> None:
        self.bodies = Budget(BODY_BUDGET_BYTES, KEPT_BODY_BYTES)
        self.replies = Budget(REPLY_BUDGET_BYTES)
        self._turn = asyncio.Lock()

    @asynccontextmanager
    async def preparing(self, size: int) -> AsyncIterator[None]:
        """Tells `offload` the size of the request that the block decodes, checks and tokenizes.

        Large requests take turns, because one can take ten times its size once it is decoded. A
        nested block can raise the size, for a request that refers to stored input.
        """
        outer = request_bytes.get()
        async with self._turn if size > LARGE_BYTES >= outer else nullcontext():
            token = request_bytes.set(max(size, outer))
            try:
                yield
            finally:
                request_bytes.reset(token)
