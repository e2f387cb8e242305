"""Runs work that grows with a request on a thread, unless the request is small.

Python code on a thread shares the GIL, so the event loop waits a millisecond for it and not until
it ends. Each model has only two such threads, as each one more would lengthen that wait. One is
kept for requests that are not large, so that they never queue behind those that are.
"""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import ContextVar
from typing import TypeVar

SMALL_BYTES = 16 << 10
LARGE_BYTES = 1 << 20
SWITCH_SECONDS = 0.001  # How long a thread keeps the GIL once another wants it.

request_bytes = ContextVar("request_bytes", default=0)
"""The size of the request that the current task prepares. `Intake.preparing` sets it."""

Result = TypeVar("Result")


class Threads:
    """One model's two threads, each of which starts when it is first needed."""

    def __init__(self) -> None:
        self.medium = ThreadPoolExecutor(1, "medium-requests")
        self.large = ThreadPoolExecutor(1, "large-requests")


request_threads = ContextVar("request_threads", default=Threads())  # noqa: B039
"""The threads of the model that the current task works for. `Intake.preparing` sets them."""


async def offload(call: Callable[..., Result], *args: object, size: int | None = None) -> Result:
    """Returns `call(*args)`, which runs on a thread unless `size` is small.

    `size` is how many bytes of JSON would take as long to parse as the call takes. It defaults to
    the size of the current request.
    """
    size = request_bytes.get() if size is None else size
    if size <= SMALL_BYTES:
        return call(*args)
    threads = request_threads.get()
    return await run_on(threads.large if size > LARGE_BYTES else threads.medium, call, *args)


async def run_on(threads: ThreadPoolExecutor, call: Callable[..., Result], *args: object) -> Result:
    """Returns `call(*args)`, which runs on one of these threads.

    If the caller is cancelled, a call that has not begun never does. One that has begun is waited
    for, so that it never runs beside the caller's clean-up, or outside the caller's budget.
    """
    work = threads.submit(call, *args)
    try:
        return await asyncio.wrap_future(work)
    except asyncio.CancelledError:
        if not work.cancel():
            with suppress(Exception):
                await asyncio.wrap_future(work)
        raise
    finally:
        del work  # It holds any error, whose traceback holds this frame and so the request.
