"""Provides `launch`, which starts a server from a Python program and returns its `Cluster`.

The launcher runs as a subprocess (`hosted.py`), so the caller's threads, signal handlers and
`__main__` are left alone. Its standard input is a socket: a configuration goes in, and one answer
comes back. The launcher stops when that socket closes, so a server never outlives its program.
"""

import atexit
import os
import signal
import socket
import subprocess
from contextlib import suppress
from typing import Any, Self

import msgspec

from headrace.bootstrap import python_command
from headrace.config.addresses import http_url
from headrace.config.flags import parse_flags
from headrace.config.server_config import DEFAULT_MODEL, ServerConfig
from headrace.errors import StartupError


class Cluster:
    """A running server. It stops on `close`, at the end of a `with`, or when this program ends."""

    socket: str
    """The address for `Client` and `AsyncClient`."""
    url: str
    """The root of the HTTP API, such as http://127.0.0.1:8000."""
    pid: int
    """The launcher's process id."""

    def __init__(self, config: ServerConfig) -> None:
        self._link, launcher_end = socket.socketpair()
        # Both ends must block, even if the program has called `socket.setdefaulttimeout`.
        self._link.settimeout(None)
        with launcher_end:
            launcher_end.settimeout(None)
            command = [*python_command("headrace.launcher.hosted"), str(os.getpid())]
            # With the launcher in its own session, Ctrl-C in a REPL does not stop the server.
            self._launcher = subprocess.Popen(
                command, stdin=launcher_end.fileno(), start_new_session=True
            )
        self.pid = self._launcher.pid
        atexit.register(self.close)
        try:
            config = self._start(config)
        except BaseException:
            self.close()
            raise
        assert config.socket is not None
        self.socket, self.url = config.socket, http_url(config)

    def close(self) -> None:
        """Stops the server at once, and waits until its processes are gone."""
        self._link.close()
        # On SIGTERM, a server that is up would first let its open requests finish.
        is_up = hasattr(self, "url")
        self._launcher.send_signal(signal.SIGINT if is_up else signal.SIGTERM)
        self._launcher.wait()
        atexit.unregister(self.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Cluster(url={self.url!r}, socket={self.socket!r})"

    def _start(self, config: ServerConfig) -> ServerConfig:
        """Waits until the server is up, and returns `config` with its port and socket filled in."""
        line = b""
        with suppress(ConnectionError), self._link.makefile("rb") as answers:
            self._link.sendall(msgspec.json.encode(config) + b"\n")
            line = answers.readline()
        if not line:
            status = self._launcher.wait()
            raise StartupError(f"the launcher exited with status {status} before it was ready")
        answer: ServerConfig | str = msgspec.json.decode(line, type=ServerConfig | str)
        if isinstance(answer, str):
            raise StartupError(answer)
        return answer


def launch(
    model: str | os.PathLike[str] = DEFAULT_MODEL, *others: str | os.PathLike[str], **flags: Any
) -> Cluster:
    """Starts a server and returns once it answers, or raises StartupError with the cause.

    The flags are those of `headrace serve`, such as `max_model_len=2048`. Unless they say
    otherwise, the server takes a free port and a private socket. To serve several models, name
    them all, or give `models` a list with a dict of flags for each.
    """
    named: dict[str, Any] = {"model": model}
    if flags.get("models") is None and others:
        flags["models"], named = [model, *others], {}
    elif flags.get("models") is not None and model == DEFAULT_MODEL and not others:
        named = {}
    return Cluster(parse_flags(named | {"port": 0} | flags))
