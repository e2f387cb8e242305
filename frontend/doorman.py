"""Lets a TCP client in only if it has the API key. CURVE alone would admit any key pair."""

import hmac

import zmq
from zmq.utils import z85

from headrace.curve import derive_keys
from headrace.frontend.channel import Channel


class Doorman:
    def __init__(self, guarded: zmq.Socket[bytes], api_key: str) -> None:
        """Make it before `guarded` binds. It answers ZeroMQ's authentication protocol, ZAP."""
        own, clients = derive_keys(api_key)
        self._expected = z85.decode(clients.public)
        self._socket = guarded.context.socket(zmq.REP)
        self._socket.linger = 0
        self._socket.bind("inproc://zeromq.zap.01")
        self._channel = Channel(self._socket, self._answer)
        guarded.curve_server, guarded.curve_secretkey = True, own.secret

    def close(self) -> None:
        self._channel.close()

    def _answer(self) -> None:
        version, number, *_, key = self._socket.recv_multipart()
        status = b"200" if hmac.compare_digest(key, self._expected) else b"400"
        self._socket.send_multipart([version, number, status, b"", b"", b""])
