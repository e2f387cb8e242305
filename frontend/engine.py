"""The engine as the frontend sees it. It mints request ids and routes each output to its listener.

A listener hears nothing after its request has finished, failed or been aborted, and nothing of a
worker or scheduler being replaced. Every request passes through here, so this is also where each
is timed and counted, once.
"""

import asyncio
import itertools
import logging
import time
from collections import deque

import zmq

from headrace.errors import OverloadedError, ServerUnavailableError
from headrace.flags import spell
from headrace.frontend.holdings import Holdings
from headrace.frontend.link import Link
from headrace.frontend.recovery import CONVICTED_AT, Listener, Open, Recovery, convict
from headrace.frontend.tally import Ending, Tally, Timeline
from headrace.protocol import (
    Abort,
    Adapter,
    AskStats,
    EngineInfo,
    FromScheduler,
    Interrupted,
    Output,
    Outputs,
    Stats,
    Submit,
    ToScheduler,
)

logger = logging.getLogger(__name__)

STATS_TIMEOUT_SECONDS = 5


class Engine:
    def __init__(self, context: zmq.Context[zmq.Socket[bytes]], address: str, most: int) -> None:
        """Calls are refused while `most` requests are open."""
        self.came_up = asyncio.Event()
        """Set each time that a scheduler answers."""
        self.heard = 0
        """How many messages have come."""
        self.tally = Tally()
        self.adapters = Holdings(self._send)
        self.connected = False
        self._most = most
        self._info: EngineInfo | None = None
        self._closed: str | None = None  # Why no call is admitted any more.
        self._failed = False
        self._ids = itertools.count(1)
        self._open: dict[int, Open] = {}
        self._recovery = Recovery(self._open)
        self._delivering: int | None = None  # The request whose listener is being called.
        self._last_step = time.monotonic()  # When tokens last arrived.
        self._asked: deque[asyncio.Future[Stats]] = deque()
        self._link = Link(context, address, self._receive, self._lose)

    @property
    def ready(self) -> bool:
        return self.connected and self._closed is None

    @property
    def busy(self) -> bool:
        return bool(self._open)

    @property
    def info(self) -> EngineInfo:
        """It stays known while a process is being replaced."""
        if self._info is None or self._failed:
            raise self._outage()
        return self._info

    def require_ready(self) -> None:
        if not self.ready:
            raise self._outage()

    def require_room(self) -> None:
        """For a new call. One that comes during a recovery only waits."""
        if self._closed is not None:
            raise self._outage()
        if len(self._open) >= self._most:
            raise OverloadedError(
                f"the queue is full: {spell('max_queued_requests')} is {self._most}; try again"
            )

    def mint_id(self) -> int:
        return next(self._ids)

    def submit(self, request: Submit, listener: Listener, adapter: Adapter | None = None) -> None:
        if self._failed:
            raise self._outage()
        if adapter is not None:
            self.adapters.hold(adapter)
        entry = Open(request, listener, Timeline(len(request.prompt), time.monotonic()))
        self._open[request.id] = entry
        if self._recovery.over:
            self._send(entry.submission())

    def abort(self, ids: list[int]) -> None:
        """A listener that aborts a request while receiving its output has met a stop string."""
        live = [self._open[id] for id in ids if id in self._open]
        if live:  # First, or the scheduler might admit one whose adapter has been dropped.
            self._send(Abort([entry.request.id for entry in live]))
            for entry in live:
                stopped = entry.request.id == self._delivering
                self._end(entry, "stop" if stopped else "abort", time.monotonic())
            self._recover()

    async def stats(self) -> Stats:
        if self._failed or not self.connected:
            raise self._outage()
        answer: asyncio.Future[Stats] = asyncio.get_running_loop().create_future()
        self._asked.append(answer)
        self._send(AskStats())
        try:
            return await asyncio.wait_for(answer, STATS_TIMEOUT_SECONDS)
        except TimeoutError:
            raise ServerUnavailableError("the scheduler does not answer") from None

    def stop_admitting(self, reason: str) -> None:
        self._closed = reason

    def fail_all(self, reason: str) -> None:
        """Fail every open request, and refuse new ones."""
        self._closed, self._failed = reason, True
        for listener in {entry.listener for entry in self._open.values()}:
            listener.fail(ServerUnavailableError(reason))

    def close(self) -> None:
        self._link.close()

    def _outage(self) -> ServerUnavailableError:
        loading = "the engine is restarting" if self._info else "the model is still loading"
        return ServerUnavailableError(self._closed or loading)

    def _send(self, message: ToScheduler) -> None:
        if self.connected:  # Otherwise the next scheduler is told all that still matters.
            self._link.send(message)

    def _receive(self, message: FromScheduler) -> None:
        self.heard += 1
        if isinstance(message, Outputs):
            self._deliver(message.outputs)
        elif isinstance(message, Stats):
            if not (answer := self._asked.popleft()).done():
                answer.set_result(message)
        elif isinstance(message, Interrupted):
            self.connected = False
            self._blame(message.suspects)
        else:
            self._info, self.connected, self._recovery = message, True, Recovery(self._open)
            for adapter in self.adapters.held.values():
                self._send(adapter)
            self.came_up.set()
        self._recover()

    def _lose(self) -> None:
        self.connected = False
        while self._asked:
            if not (answer := self._asked.popleft()).done():
                answer.set_exception(self._outage())

    def _recover(self) -> None:
        if self.connected and not self._recovery.over:
            for request in self._recovery.due():
                self._send(request)

    def _blame(self, ids: list[int]) -> None:
        if guilty := convict([self._open[id] for id in ids if id in self._open]):
            logger.error("failing a request that the worker has died on %d times", CONVICTED_AT)
            reason = f"the worker crashed {CONVICTED_AT} times on this request"
            self._deliver(
                [Output(guilty.request.id, len(guilty.output), [], "error", error=reason)]
            )

    def _end(self, entry: Open, ending: Ending, now: float) -> None:
        del self._open[entry.request.id]
        self.tally.end(entry.timeline, ending, now)
        if entry.request.adapter is not None:
            self.adapters.release(entry.request.adapter)

    def _deliver(self, outputs: list[Output]) -> None:
        """This loop runs for every token. Most gaps in a step are alike, and are counted as one."""
        entries, tally, now = self._open, self.tally, time.monotonic()
        previous, tokens, alike = self._last_step, 0, 0
        for output in outputs:
            # An aborted request's last outputs may already be on their way.
            if (entry := entries.get(output.id)) is None:
                continue
            timeline = entry.timeline
            if count := len(output.token_ids):
                if timeline.last_token is previous:
                    alike += 1
                elif timeline.last_token is None:
                    tally.first_token(timeline, now)
                else:
                    tally.gap_seconds.observe(now - timeline.last_token)
                timeline.last_token = now
                timeline.tokens += count
                tokens += count
                entry.output += output.token_ids
            elif output.finish_reason is None and timeline.admitted is None:
                tally.admit(timeline, now)
            if output.finish_reason is not None:
                self._end(entry, output.finish_reason, now)
            self._delivering = output.id
            entry.listener.receive(output)
        self._delivering = None
        if tokens:
            self._last_step = now
            tally.tokens += tokens
            tally.gap_seconds.observe(now - previous, alike)
