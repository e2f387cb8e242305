"""The entry point of the launcher process that `launch` starts. `cluster.py` is the other side.

The host is the program that called `launch`. It sends a `ServerConfig` as one line of JSON, and is
answered with the final configuration or an error message. The server stops when the host is gone.
"""

import logging
import os
import select
import signal
import socket
import sys
import threading
from contextlib import suppress

import msgspec

from headrace.config.addresses import http_url
from headrace.config.server_config import ServerConfig
from headrace.errors import StartupError
from headrace.ipc.process import configure_logging
from headrace.launcher.server import serve

logger = logging.getLogger("headrace.launcher.hosted")  # Here `__name__` is "__main__".

_POLL_SECONDS = 0.5


def main(host_pid: int) -> None:
    configure_logging("launcher")
    # The periodic stats line is off by default, as it would break up the host's progress bars.
    os.environ["HEADRACE_LOG_STATS_INTERVAL"] = os.environ.get("HEADRACE_LOG_STATS_INTERVAL") or "0"
    # Until `serve` installs its own handler, SIGINT ends this process without a traceback.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    link = socket.socket(fileno=sys.stdin.fileno())
    if not (line := sys.stdin.buffer.readline()):
        return
    threading.Thread(target=_stop_with_host, args=(link, host_pid), daemon=True).start()
    serving = False

    def answer(message: ServerConfig | str) -> None:
        with suppress(ConnectionError):
            link.sendall(msgspec.json.encode(message) + b"\n")

    def on_ready(config: ServerConfig, *_: object) -> None:
        nonlocal serving
        serving = True
        logger.info("serving on %s and %s", http_url(config), config.socket)
        answer(config)

    try:
        serve(msgspec.json.decode(line, type=ServerConfig), on_ready, use_default_socket=False)
    except StartupError as error:
        if serving:
            logger.error("the server has stopped: %s", error)
        else:
            answer(str(error))
        sys.exit(1)


def _stop_with_host(link: socket.socket, host_pid: int) -> None:
    """Waits until the host closes the link or dies, and then interrupts the main thread."""
    # Watching the link alone is not enough, because a process that the host forked keeps it open.
    while os.getppid() == host_pid:
        closed, _, _ = select.select([link], [], [], _POLL_SECONDS)
        if closed:
            break
    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)


if __name__ == "__main__":
    main(int(sys.argv[1]))
