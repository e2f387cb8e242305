"""Reserves a server's HTTP port, client socket and private folder, before any slow work starts.

An address or folder that a live process uses is never taken over, while one that a killed server
left behind is removed. What a function reserves is released when the `stack` passed to it closes.
"""

import errno
import fcntl
import ipaddress
import logging
import os
import shutil
import socket
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from headrace.config.addresses import default_socket, socket_address, user_folder
from headrace.errors import StartupError

logger = logging.getLogger(__name__)
T = TypeVar("T")

# How long to retry an address in use, which a server that was just killed may still hold.
_RETRY_SECONDS = 1.0


def bind_http(
    stack: ExitStack, host: str, port: int, has_api_key: bool = False
) -> list[socket.socket]:
    """Listens on every address of `host`, and warns if that opens the server to the network."""
    try:
        listeners = _retry_while_in_use(lambda: _listen(host, port))
    except (OSError, UnicodeError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise StartupError(f"port {port} on {host} is in use; choose another --port") from None
        raise StartupError(f"cannot listen on --host {host} --port {port}: {error}") from None
    for listener in listeners:
        stack.enter_context(listener)
    local_only = all(_is_loopback(listener.getsockname()[0]) for listener in listeners)
    if not (has_api_key or local_only):
        logger.warning(
            "warning: --host %s lets other machines use this server, with no --api-key", host
        )
    return listeners


def make_private_folder(stack: ExitStack, num_models: int = 1) -> Path:
    """Creates a folder of mode 0700 for one server's sockets, and removes those of dead servers.

    A server holds a lock on its folder for as long as it runs, so an unlocked folder is stale.
    """
    try:
        user_folder().mkdir(mode=0o700, exist_ok=True)
        parent = user_folder()  # Checked again, since another user may have made it meanwhile.
        with _locked(parent):
            for other in parent.glob("cluster-*"):
                with suppress(OSError), _locked(other, fcntl.LOCK_NB):
                    shutil.rmtree(other)
            folder = Path(tempfile.mkdtemp(prefix="cluster-", dir=parent))
            stack.enter_context(_locked(folder))
            stack.callback(shutil.rmtree, folder, ignore_errors=True)
        # This raises if the longest path is too long.
        socket_address(model_folder(folder, num_models - 1) / "report.sock")
    except (OSError, ValueError) as error:
        raise StartupError(f"no place for sockets (see HEADRACE_TMPDIR): {error}") from None
    return folder


def model_folder(private_folder: Path, index: int) -> Path:
    """Returns the folder for the sockets of the server's model number `index`."""
    return private_folder / f"model{index}" if index else private_folder


def claim_socket(stack: ExitStack, address: str) -> str:
    """Checks that a child can bind a ZeroMQ address, and returns the address to bind.

    An ipc path is held until then. A TCP port is only probed, and port 0 becomes a free port.
    """
    try:
        if address.startswith("tcp://"):
            return _retry_while_in_use(lambda: _probe_tcp(address))
        _retry_while_in_use(lambda: _hold_path(stack, Path(address.removeprefix("ipc://"))))
    except (OSError, UnicodeError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise StartupError(f"{address} is in use; choose another --socket") from None
        raise StartupError(f"cannot listen on --socket {address}: {error}") from None
    return address


def claim_default_socket(stack: ExitStack) -> str | None:
    """Claims the socket that `Client()` looks for, or returns None if another server has it."""
    try:
        return claim_socket(stack, default_socket())
    except StartupError:
        logger.info("%s is taken, so this server gets a socket of its own", default_socket())
        return None


def _listen(host: str, port: int) -> list[socket.socket]:
    """Returns a listening socket for each address of `host` that this machine has, on one port."""
    found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    listeners: list[socket.socket] = []
    last_error = OSError("it has no address")
    with ExitStack() as opened:
        for family, address in dict.fromkeys((entry[0], entry[4][0]) for entry in found):
            try:
                listener = socket.create_server((address, port), family=family, backlog=2048)
            except OSError as error:
                if error.errno not in (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT):
                    raise
                last_error = error  # For example, localhost lists ::1 even where IPv6 is off.
                continue
            listeners.append(opened.enter_context(listener))
            port = listener.getsockname()[1]  # With port 0, the first address picks for all.
        if not listeners:
            raise last_error
        opened.pop_all()
    return listeners


def _probe_tcp(address: str) -> str:
    """Binds the address for a moment, and returns it with a numeric host and the real port."""
    host, _, port = address.removeprefix("tcp://").rpartition(":")
    host = socket.gethostbyname("0.0.0.0" if host == "*" else host)
    with socket.create_server((host, int(port))) as probe:
        return f"tcp://{host}:{probe.getsockname()[1]}"


def _hold_path(stack: ExitStack, path: Path) -> None:
    """Listens at an ipc path until the frontend's own socket replaces this one.

    ZeroMQ's bind would unlink whatever is at the path. Listening there first both checks that the
    path is free, and shows other servers that it is taken.
    """
    if os.path.lexists(path) and not path.is_socket():
        raise StartupError(f"--socket {path} is an existing file, not a socket")
    with _locked(user_folder()):
        _remove_if_stale(path)
        holder = socket.create_server(str(path), family=socket.AF_UNIX)
    stack.callback(_release_path, holder, path)


def _release_path(holder: socket.socket, path: Path) -> None:
    holder.close()
    with suppress(OSError), _locked(user_folder()):
        _remove_if_stale(path)


def _remove_if_stale(path: Path) -> None:
    """Removes a socket file on which no process is listening."""
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        if path.is_socket() and probe.connect_ex(str(path)) == errno.ECONNREFUSED:
            path.unlink()


def _retry_while_in_use(claim: Callable[[], T]) -> T:
    deadline = time.monotonic() + _RETRY_SECONDS
    while True:
        try:
            return claim()
        except OSError as error:
            if error.errno != errno.EADDRINUSE or time.monotonic() > deadline:
                raise
        time.sleep(0.05)


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


@contextmanager
def _locked(folder: Path, flags: int = 0) -> Iterator[None]:
    """Holds an exclusive lock on a folder. The kernel releases it if this process dies."""
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | flags)
        yield
    finally:
        os.close(descriptor)
