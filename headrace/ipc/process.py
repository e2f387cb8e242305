"""Holds what all child processes share: start-up, logging, reports and socket options.

No child outlives the launcher. The launcher writes a `ProcessConfig` to the child's standard input
and keeps that pipe open, so the end of the pipe means that the launcher is gone, however it died.
"""

import ctypes
import logging
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable

import msgspec
import zmq

from headrace.errors import StartupError
from headrace.ipc.launcher_messages import ChildFailed, ProcessConfig, ToLauncher
from headrace.ipc.scheduler_messages import Role

_PR_SET_PDEATHSIG = 1  # From <linux/prctl.h>: sets the signal to get when the parent dies.


def run_child(role: Role, main: Callable[[ProcessConfig], None]) -> None:
    """Reads this process's configuration, runs `main`, and reports any failure to the launcher.

    `main` should do the slow imports itself, so that the process exits with the launcher even while
    they run.
    """
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The launcher decides when to stop.
    if sys.platform == "linux":
        # The thread below cannot run while this process is frozen or the GIL is held.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    line = sys.stdin.buffer.readline()
    if not line.endswith(b"\n"):
        sys.exit(1)
    process_config = msgspec.json.decode(line, type=ProcessConfig)
    threading.Thread(target=_exit_with_launcher, daemon=True).start()
    configure_logging(role, "" if role == "frontend" else process_config.label)
    try:
        main(process_config)
        return
    except StartupError as error:
        message = str(error)
    except Exception as error:
        traceback.print_exc()
        message = f"the {role} failed with {type(error).__name__}: {error}"
    failed = ChildFailed(role, process_config.replica, process_config.restarts, message)
    report(process_config.report_address, failed)
    sys.exit(1)


def configure_logging(role: Role, model: str = "") -> None:
    """Sends Headrace's log to standard error, with the time, role and any model on each line."""
    source = f"{role} of {model.replace('%', '%%')}" if model else role
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter(f"%(asctime)s {source}: %(message)s", "%H:%M:%S"))
    logger = logging.getLogger("headrace")
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False


def report(address: str, message: ToLauncher) -> None:
    """Sends one message to the launcher, and blocks until it is sent or two seconds have passed."""
    with zmq.Context() as context, context.socket(zmq.PUSH) as socket:
        socket.linger = 2000
        socket.connect(address)
        socket.send(msgspec.msgpack.encode(message))


def make_lossless(socket: zmq.Socket) -> None:  # type: ignore[type-arg]
    """Sets up a socket between the server's own processes so that it never drops a message.

    By default a ROUTER silently drops what it cannot queue or route. With these options queues have
    no limit, and sending to a peer that is gone raises. Closing discards whatever is still unsent.
    """
    socket.sndhwm = socket.rcvhwm = socket.linger = 0
    if socket.type == zmq.ROUTER:
        socket.router_mandatory = 1


def keep_alive(socket: zmq.Socket[bytes]) -> None:
    """Turns on heartbeats, so that a TCP peer whose machine is lost is dropped after 10 seconds."""
    socket.heartbeat_ivl = 1000
    socket.heartbeat_timeout = 10_000


def watch_disconnects(socket: zmq.Socket[bytes]) -> zmq.Socket[bytes]:
    """Returns a monitor socket that gets an event each time a peer of `socket` disconnects.

    By the time of the event, all that the peer sent has arrived at `socket`.
    """
    address = f"inproc://disconnects-{time.monotonic_ns()}"
    return socket.get_monitor_socket(zmq.EVENT_DISCONNECTED, address)


def _exit_with_launcher() -> None:
    """Waits for standard input to end, and then exits at once."""
    while os.read(sys.stdin.fileno(), 4096):
        pass
    os._exit(1)
