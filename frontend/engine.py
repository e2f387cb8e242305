"""The link to the scheduler. It mints request ids and routes each output to its listener.

A listener hears nothing after its request has finished, failed or been aborted. Every request
passes through here, so this is also where each is timed and counted, once.
"""

import asyncio
import itertools
import time
from collections import deque
from typing import Protocol

import msgspec
import zmq

from headrace.errors import HeadraceError, ServerUnavailableError
from headrace.frontend.channel import Channel
from headrace.frontend.holdings import Holdings
from headrace.frontend.tally import Ending, Tally, Timeline
from headrace.process import make_lossless
from headrace.protocol import (
    Abort,
    Adapter,
    AskStats,
    EngineInfo,
    FromScheduler,
    Hello,
    Output,
    Outputs,
    Stats,
    Submit,
    ToScheduler,
)

STATS_TIMEOUT_SECONDS = 5


class Listener(Protocol):
    def receive(self, output: Output) -> None: ...

    def fail(self, error: HeadraceError) -> None: ...


class Engine:
    def __init__(self, context: zmq.Context[zmq.Socket[bytes]], address: str) -> None:
        self.started = asyncio.Event()
        self.tally = Tally()
        self.adapters = Holdings(self._send)
        self._info: EngineInfo | None = None
        self._outage: str | None = None
        self._ids = itertools.count(1)
        self._open: dict[int, tuple[Listener, Timeline, Submit]] = {}
        self._delivering: int | None = None  # The request whose listener is being called.
        self._last_step = time.monotonic()  # When tokens last arrived.
        self._asked: deque[asyncio.Future[Stats]] = deque()
        self._encoder = msgspec.msgpack.Encoder()
        self._decoder = msgspec.msgpack.Decoder(FromScheduler)
        self._socket = context.socket(zmq.DEALER)
        make_lossless(self._socket)
        self._socket.connect(address)
        self._channel = Channel(self._socket, self._receive)
        self._send(Hello())

    @property
    def ready(self) -> bool:
        return self._info is not None and self._outage is None

    @property
    def info(self) -> EngineInfo:
        """Raises `ServerUnavailableError` unless the engine can serve."""
        if self._info is None or self._outage is not None:
            raise ServerUnavailableError(self._outage or "the model is still loading")
        return self._info

    def mint_id(self) -> int:
        return next(self._ids)

    def submit(self, request: Submit, listener: Listener, adapter: Adapter | None = None) -> None:
        if self._outage is not None:
            raise ServerUnavailableError(self._outage)
        if adapter is not None:
            self.adapters.hold(adapter)
        self._send(request)
        self._open[request.id] = listener, Timeline(len(request.prompt), time.monotonic()), request

    def abort(self, ids: list[int]) -> None:
        """A listener that aborts a request while receiving its output has met a stop string."""
        live = []
        for id in ids:
            if (entry := self._open.pop(id, None)) is not None:
                live.append(entry[2])
                ending: Ending = "stop" if id == self._delivering else "abort"
                self.tally.end(entry[1], ending, time.monotonic())
        if live:
            self._send(Abort([request.id for request in live]))
        for request in live:  # Only now, or the scheduler might admit one with no adapter.
            if request.adapter is not None:
                self.adapters.release(request.adapter)

    async def stats(self) -> Stats:
        answer: asyncio.Future[Stats] = asyncio.get_running_loop().create_future()
        self._asked.append(answer)
        self._send(AskStats())
        try:
            return await asyncio.wait_for(answer, STATS_TIMEOUT_SECONDS)
        except TimeoutError:
            raise ServerUnavailableError("the scheduler does not answer") from None

    def fail_all(self, reason: str) -> None:
        """Fail every open request, and refuse new ones."""
        self._outage = reason
        for listener in {listener for listener, *_ in self._open.values()}:
            listener.fail(ServerUnavailableError(reason))

    def close(self) -> None:
        self._channel.close()

    def _send(self, message: ToScheduler) -> None:
        self._channel.send(self._encoder.encode(message))

    def _receive(self) -> None:
        message = self._decoder.decode(self._socket.recv())
        if isinstance(message, Outputs):
            self._deliver(message.outputs)
        elif isinstance(message, Stats):
            if not (answer := self._asked.popleft()).done():
                answer.set_result(message)
        else:
            self._info = message
            self.started.set()

    def _deliver(self, outputs: list[Output]) -> None:
        """This loop runs for every token. Most gaps in a step are alike, and are counted as one."""
        entries, tally, now = self._open, self.tally, time.monotonic()
        previous, tokens, alike = self._last_step, 0, 0
        for output in outputs:
            # An aborted request's last outputs may already be on their way.
            if (entry := entries.get(output.id)) is None:
                continue
            listener, timeline, request = entry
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
            elif output.finish_reason is None and timeline.admitted is None:
                tally.admit(timeline, now)
            if output.finish_reason is not None:
                del entries[output.id]
                tally.end(timeline, output.finish_reason, now)
                if request.adapter is not None:
                    self.adapters.release(request.adapter)
            self._delivering = output.id
            listener.receive(output)
        self._delivering = None
        if tokens:
            self._last_step = now
            tally.tokens += tokens
            tally.gap_seconds.observe(now - previous, alike)
