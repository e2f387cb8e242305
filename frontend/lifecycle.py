"""What the frontend tells the launcher: that the engine is up, or that the scheduler hangs."""

import asyncio
from contextlib import suppress

from headrace.errors import ServerUnavailableError
from headrace.frontend.engine import Engine
from headrace.process import report
from headrace.protocol import Failed, Serving

_QUIET_SECONDS = 5
# Tries are counted, not seconds, so that a pause of this process is not held against another.
_UNANSWERED = 3


async def announce(engine: Engine, address: str) -> None:
    while await engine.came_up.wait():
        engine.came_up.clear()
        with suppress(ServerUnavailableError):
            await asyncio.to_thread(report, address, Serving(engine.info))


async def watch_scheduler(engine: Engine, address: str) -> None:
    """A scheduler answers at once even during the longest step, so silence is no proof; ask it."""
    misses = 0
    while True:
        heard = engine.heard
        await asyncio.sleep(_QUIET_SECONDS)
        if engine.busy and engine.heard == heard:
            with suppress(ServerUnavailableError):
                await engine.stats()
        misses = misses + 1 if engine.ready and engine.busy and engine.heard == heard else 0
        if misses == _UNANSWERED:
            pid = next(each.pid for each in engine.info.processes if each.role == "scheduler")
            message = f"the scheduler (pid {pid}) does not answer"
            await asyncio.to_thread(report, address, Failed(pid, message))
