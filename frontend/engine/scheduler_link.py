"""Connects the frontend to one replica's scheduler, and reconnects whenever it disconnects.

Each connection uses a new socket. ZeroMQ would otherwise deliver the messages still queued for one
scheduler to the next, which knows nothing of their requests.
"""

from collections.abc import Callable

import msgspec
import zmq

from headrace.frontend.engine.channel import Channel
from headrace.ipc.frames import encode_frames
from headrace.ipc.process import make_lossless, watch_disconnects
from headrace.ipc.scheduler_messages import FromScheduler, Hello, ToScheduler


class SchedulerLink:
    """Sends and receives a scheduler's messages on the event loop. `Replica` owns one."""

    def __init__(
        self,
        context: zmq.Context[zmq.Socket[bytes]],
        address: str,
        on_message: Callable[[FromScheduler], None],
        on_disconnect: Callable[[], None],
    ) -> None:
        """Connects and sends `Hello`.

        After a disconnect, `on_disconnect` is called once all received messages are delivered.
        """
        self._context = context
        self._address = address
        self._on_message = on_message
        self._on_disconnect = on_disconnect
        self._decode = msgspec.msgpack.Decoder(FromScheduler).decode
        self._connect()

    def send(self, message: ToScheduler) -> None:
        self._channel.send(*encode_frames(message))

    def close(self) -> None:
        self._socket.disable_monitor()
        self._disconnects.close()
        self._channel.close()

    def _connect(self) -> None:
        self._socket = self._context.socket(zmq.DEALER)
        make_lossless(self._socket)
        self._disconnects = Channel(watch_disconnects(self._socket), self._reconnect)
        self._socket.connect(self._address)
        self._channel = Channel(self._socket, self._read)
        self.send(Hello())

    def _read(self) -> None:
        self._on_message(self._decode(self._socket.recv()))

    def _reconnect(self) -> None:
        # Delivers the messages that arrived before the disconnect, such as `Interrupted`.
        while self._socket.poll(0):
            self._read()
        self.close()
        self._connect()
        self._on_disconnect()
