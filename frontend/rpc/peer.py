"""Keeps one ZeroMQ client's open calls, and the replies that its socket has had no room for.

Sending never blocks and never drops a reply silently. A client that is gone, or that has left too
much unread, loses its calls, and no other client is affected.
"""

import asyncio
from collections import deque
from collections.abc import Callable

import msgspec
import zmq

from headrace.frontend.engine.channel import Channel
from headrace.frontend.outputs.generation import Generation
from headrace.frontend.pooling.run import PoolingRun
from headrace.ipc.client_messages import Failure, Pieces, ToClient

MAX_UNSENT_BYTES = 64 << 20
PROBE_SECONDS = 0.5  # How often to check that a client with a running generation is still there.
RETRY_SECONDS = 0.02  # A ROUTER cannot signal that one peer has room again, so sends are retried.
_FRAME_OVERHEAD = 64  # Roughly what Python needs to hold a frame, however short.


class Call:
    """An open call and the task that serves it. `generates` says whether it uses the engine."""

    def __init__(self, task: asyncio.Task[None], generates: bool) -> None:
        self.task = task
        self.generates = generates
        self.generation: Generation | PoolingRun | None = None
        """Set once a `Generate` or a `Pool` call has been validated and started."""
        self.cancelled = False
        """Records a `Cancel`, which may arrive before there is a generation to cancel."""


class Peer:
    """One client, which the ROUTER socket knows by its `identity` frame."""

    def __init__(self, channel: Channel, identity: bytes, on_idle: Callable[[], object]) -> None:
        """`on_idle` is called once the client has neither open calls nor unsent replies."""
        self.calls: dict[int, Call] = {}
        """By the number that the client gave each call."""
        self.caught_up = asyncio.Event()
        """Set while no reply is waiting for room in the socket."""
        self.caught_up.set()
        self._channel = channel
        self._identity = identity
        self._on_idle = on_idle
        self._unsent: deque[bytes] = deque()
        self._unsent_bytes = 0
        self._loop = asyncio.get_running_loop()
        self._timer = self._loop.call_later(PROBE_SECONDS, self._tick)

    def send(self, message: ToClient) -> None:
        """Sends or queues a reply. If too much is queued already, fails all calls instead."""
        frame = msgspec.msgpack.encode(message)
        if self._unsent_bytes > MAX_UNSENT_BYTES:
            # A failure with no call number also covers the replies that are thrown away here.
            reason = "the client left too many replies unread, so its calls were aborted"
            calls = [*self.calls, None]
            self.drop()
            for call in calls:
                self._queue(msgspec.msgpack.encode(Failure(call, "unavailable", reason)))
        elif self._unsent or not self._try_send(frame):
            self._queue(frame)

    def drop(self) -> None:
        """Cancels the client's calls, and discards its unsent replies."""
        for call in self.calls.values():
            call.task.cancel()
        self.calls.clear()
        self._unsent.clear()
        self._unsent_bytes = 0

    def close(self) -> None:
        self.drop()
        self._timer.cancel()

    def _try_send(self, frame: bytes) -> bool:
        """Returns False if the frame has to wait for room. A client that is gone is dropped."""
        try:
            self._channel.send(self._identity, frame)
        except zmq.Again:
            return False
        except zmq.ZMQError as error:
            if error.errno != zmq.EHOSTUNREACH:
                raise
            self.drop()
        return True

    def _queue(self, frame: bytes) -> None:
        self._unsent.append(frame)
        self._unsent_bytes += len(frame) + _FRAME_OVERHEAD
        if self.caught_up.is_set():
            self.caught_up.clear()
            self._schedule_tick(RETRY_SECONDS)

    def _tick(self) -> None:
        """Retries the unsent replies or probes the client, then sets the timer again if needed."""
        if not self._unsent:
            self._probe()
        while self._unsent and self._try_send(self._unsent[0]):
            if self._unsent:  # `_try_send` clears the queue if the client is gone.
                self._unsent_bytes -= len(self._unsent.popleft()) + _FRAME_OVERHEAD
        if self._unsent:
            self._schedule_tick(RETRY_SECONDS)
            return
        self.caught_up.set()
        if self.calls:
            self._schedule_tick(PROBE_SECONDS)
        else:
            self._on_idle()

    def _probe(self) -> None:
        """Sends an empty `Pieces`, because only a failed send shows that a client is gone."""
        number = next((number for number, call in self.calls.items() if call.generates), None)
        if number is not None:
            self._try_send(msgspec.msgpack.encode(Pieces(number, [], False)))

    def _schedule_tick(self, seconds: float) -> None:
        self._timer.cancel()
        self._timer = self._loop.call_later(seconds, self._tick)
