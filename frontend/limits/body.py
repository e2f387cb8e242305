"""Reads an HTTP request's body, within its limits, its share of memory and its deadline."""

import asyncio
import io

from starlette.types import Receive

from headrace.errors import InvalidRequestError, OverloadedError
from headrace.frontend.limits.budget import Budget, Share
from headrace.frontend.limits.intake import KEPT_BODY_BYTES, TRANSFER_SECONDS
from headrace.frontend.limits.offload import LARGE_BYTES, SMALL_BYTES
from headrace.frontend.limits.sizes import BODY, JsonCounter

_NO_ROOM = "other requests' bodies leave no room for this one; try again"


async def read_body(receive: Receive, declared: int, share: Share) -> bytes | None:
    """Returns the body, or None if the client left. `declared` is its length, or 0 if unknown.

    A large body stays in the socket until there is room for all of it, so no two bodies wait for
    each other's room. Any other takes room as it comes and never waits, so that lengths which are
    only declared cannot keep it out. A small body needs no room: any connection buffers as much.
    """
    BODY.check(declared)
    if declared > LARGE_BYTES:
        try:
            await asyncio.wait_for(share.reserve(declared), TRANSFER_SECONDS)
        except TimeoutError:
            raise OverloadedError(_NO_ROOM) from None
    body, counter = io.BytesIO(), JsonCounter()
    try:
        async with asyncio.timeout(TRANSFER_SECONDS):
            while (message := await receive())["type"] == "http.request":
                counter.add(data := message.get("body", b""))
                if counter.size > max(share.size, SMALL_BYTES):
                    share.resize(counter.size)
                    if share.size > share.budget.free:
                        raise OverloadedError(_NO_ROOM)
                body.write(data)
                if not message.get("more_body"):
                    return body.getvalue()
                await asyncio.sleep(0)  # `receive` does not wait if more has already come.
    except TimeoutError:
        reason = f"the body did not arrive within {TRANSFER_SECONDS} s"
        raise InvalidRequestError(reason, code="request_timeout") from None
    return None


def hand_over(share: Share, budget: Budget) -> None:
    """Moves a body that has been read to its model's budget, or refuses it if that is full.

    Bodies that wait for one model then take no room from those that arrive for another.
    """
    if share.budget is not budget and (size := share.size):
        if size + KEPT_BODY_BYTES * (size > LARGE_BYTES) > budget.free:
            raise OverloadedError(_NO_ROOM)
        share.resize(0)
        share.budget = budget
        share.resize(size)
