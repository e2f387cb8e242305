"""Runs a ZeroMQ socket on the asyncio event loop, without a future or a task for each message.

The socket's file descriptor is edge-triggered: it signals a change once, and any call on the socket
can consume that signal. So every use of the socket is followed by a drain, which reads until no
message is left.
"""

import asyncio
from collections.abc import Callable

import zmq

from headrace.ipc.frames import send_frames

_BURST = 64  # After reading this many messages, a drain lets the loop's other work run.
# These are plain integers, since arithmetic on pyzmq's enums costs as much as a send.
_EVENTS, _POLLIN, _NOBLOCK = int(zmq.EVENTS), int(zmq.POLLIN), int(zmq.NOBLOCK)


class Channel:
    """Calls back for each message that a socket receives, and sends without blocking."""

    def __init__(self, socket: zmq.Socket[bytes], receive: Callable[[], None]) -> None:
        """`receive` is called once for each waiting message, and must read it from the socket."""
        self._socket = socket
        self._receive = receive
        self._loop = asyncio.get_running_loop()
        self._drain_due = False
        self._loop.add_reader(socket.fileno(), self._drain)
        self._drain_soon()

    def send(self, *frames: bytes | memoryview) -> None:
        """Sends one message. On a ROUTER, its first frame names the peer.

        A ROUTER raises `zmq.ZMQError` if that peer is gone or its queue is full.
        """
        self._drain_soon()
        send_frames(self._socket, frames, _NOBLOCK)

    def close(self) -> None:
        self._loop.remove_reader(self._socket.fileno())
        self._socket.close()

    def _drain_soon(self) -> None:
        if not self._drain_due:
            self._drain_due = True
            self._loop.call_soon(self._drain)

    def _drain(self) -> None:
        """Reads waiting messages, and schedules itself again if it stops before the last one.

        That happens after a full burst, and when `receive` raises. `receive` may close the socket.
        """
        self._drain_due = False
        emptied = False
        try:
            for _ in range(_BURST):
                emptied = self._socket.closed or not self._readable()
                if emptied:
                    break
                self._receive()
        finally:
            if not emptied:
                self._drain_soon()

    def _readable(self) -> bool:
        return bool(int(self._socket.get(_EVENTS)) & _POLLIN)
