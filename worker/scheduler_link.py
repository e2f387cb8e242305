"""Connects a worker's sockets to its scheduler. ZeroMQ reconnects them to any next one."""

import threading
from collections.abc import Callable, Iterable, Iterator

import msgspec
import zmq

from headrace.ipc.curve import secure_client
from headrace.ipc.frames import receive_message
from headrace.ipc.launcher_messages import ProcessConfig
from headrace.ipc.process import keep_alive, make_lossless, watch_disconnects
from headrace.ipc.worker_messages import FromWorker, StepResult, ToWorker, WorkerReady


def connect(socket: zmq.Socket[bytes], process_config: ProcessConfig) -> None:
    make_lossless(socket)
    if process_config.step_key:
        secure_client(socket, process_config.step_key)
        keep_alive(socket)
    socket.connect(process_config.step_addresses[process_config.replica])


class StepLink:
    """The socket through which rank 0 hears its scheduler, and returns the steps' results."""

    def __init__(
        self, context: zmq.Context[zmq.Socket[bytes]], process_config: ProcessConfig
    ) -> None:
        self._socket = context.socket(zmq.DEALER)
        self._disconnects = watch_disconnects(self._socket)
        connect(self._socket, process_config)
        self._encode = msgspec.msgpack.Encoder().encode

    def messages(self, ready: WorkerReady, reset: Callable[[], None]) -> Iterator[ToWorker]:
        """Yields the messages of one scheduler after another. Each is greeted after a `reset`."""
        decode = msgspec.msgpack.Decoder(ToWorker).decode
        sockets = [(self._socket, int(zmq.POLLIN)), (self._disconnects, int(zmq.POLLIN))]
        while True:
            for socket in (self._disconnects, self._socket):
                while socket.poll(0):
                    socket.recv_multipart()
            reset()
            self._socket.send(self._encode(ready))
            # The disconnects are listed last, so they win over steps that the old scheduler left.
            while zmq.zmq_poll(sockets)[-1][0] is self._socket:
                yield receive_message(self._socket, decode)

    def send_all(self, results: Iterable[StepResult]) -> None:
        for result in results:
            self._socket.send(self._encode(result))


class Answers:
    """The socket through which a rank's other threads answer. A lock makes it thread-safe."""

    def __init__(
        self, context: zmq.Context[zmq.Socket[bytes]], process_config: ProcessConfig
    ) -> None:
        self._socket, self._lock = context.socket(zmq.DEALER), threading.Lock()
        connect(self._socket, process_config)

    def send(self, message: FromWorker) -> None:
        with self._lock:
            self._socket.send(msgspec.msgpack.encode(message))
