"""The link to the scheduler. It mints request ids and routes each output to its listener.

A listener hears nothing after its request has finished, failed or been aborted.
"""

import asyncio
import itertools
from collections import deque
from typing import Protocol

import msgspec
import zmq

from headrace.errors import HeadraceError, ServerUnavailableError
from headrace.frontend.channel import Channel
from headrace.process import make_lossless
from headrace.protocol import (
    Abort,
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
        self._info: EngineInfo | None = None
        self._outage: str | None = None
        self._ids = itertools.count(1)
        self._listeners: dict[int, Listener] = {}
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

    def submit(self, request: Submit, listener: Listener) -> None:
        if self._outage is not None:
            raise ServerUnavailableError(self._outage)
        self._send(request)
        self._listeners[request.id] = listener

    def abort(self, ids: list[int]) -> None:
        if live := [id for id in ids if self._listeners.pop(id, None) is not None]:
            self._send(Abort(live))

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
        for listener in set(self._listeners.values()):
            listener.fail(ServerUnavailableError(reason))

    def close(self) -> None:
        self._channel.close()

    def _send(self, message: ToScheduler) -> None:
        self._channel.send(self._encoder.encode(message))

    def _receive(self) -> None:
        message = self._decoder.decode(self._socket.recv())
        if isinstance(message, Outputs):
            listeners = self._listeners
            for output in message.outputs:
                # An aborted request's last outputs may already be on their way.
                if (listener := listeners.get(output.id)) is not None:
                    if output.finish_reason is not None:
                        del listeners[output.id]
                    listener.receive(output)
        elif isinstance(message, Stats):
            if not (answer := self._asked.popleft()).done():
                answer.set_result(message)
        else:
            self._info = message
            self.started.set()
