"""Connects a worker's sockets to its scheduler. ZeroMQ reconnects them to any next one."""

import threading

import msgspec
import zmq

from headrace.ipc.curve import secure_client
from headrace.ipc.launcher_messages import ProcessConfig
from headrace.ipc.process import keep_alive, make_lossless
from headrace.ipc.worker_messages import FromWorker


def connect(socket: zmq.Socket[bytes], process_config: ProcessConfig) -> None:
    make_lossless(socket)
    if process_config.step_key:
        secure_client(socket, process_config.step_key)
        keep_alive(socket)
    socket.connect(process_config.step_addresses[process_config.replica])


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
