"""Carries a client's calls to the frontend over ZeroMQ, and routes the replies back.

A call is one request and its replies. Every call ends in its last reply or an error; none hangs.

One I/O thread owns the socket, and callers only queue actions for that thread. So any thread, event
loop or finalizer may call, Ctrl-C cannot leave the socket half used, and a caller that reads
slowly neither stalls other calls nor makes the server look dead.
"""

import itertools
import os
import socket
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue
from typing import TypeVar

import msgspec
import zmq

from headrace.config.addresses import default_socket, socket_address
from headrace.config.server_config import KEY_VARIABLE
from headrace.errors import (
    ControlError,
    GenerationError,
    HeadraceError,
    InvalidRequestError,
    ServerUnavailableError,
)
from headrace.ipc.client_messages import (
    AdapterCall,
    Cancel,
    Describe,
    Detokenize,
    Failure,
    Generate,
    PauseCall,
    Pieces,
    Ping,
    Pool,
    PooledRows,
    ToClient,
    ToFrontend,
    Tokenize,
    WeightCall,
)
from headrace.ipc.curve import secure_client

Request = Generate | WeightCall | Pool | Tokenize | Detokenize | Describe | PauseCall | AdapterCall
Reply = ToClient | HeadraceError
ReplyCallback = Callable[[Reply], None]
R = TypeVar("R")

DEFAULT_TIMEOUT = 8.0  # Seconds of silence after which a connected server counts as gone.
_CONNECT_SECONDS = 2.0  # How long to wait for a server that has not accepted the connection.
_TICK_SECONDS = 0.5  # The time between pings while any call is open.
_LINGER_MS = 200  # How long a closed socket may keep trying to send its last aborts.
_MONITORED_EVENTS = zmq.EVENT_CONNECTED | zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED


class Connection:
    """The thread-safe interface through which a client starts and cancels calls.

    It connects at the first call, and reconnects at the first call after the server has gone.
    """

    def __init__(
        self, address: str | os.PathLike[str] | None, timeout: float, api_key: str | None
    ) -> None:
        if not timeout > 0:
            raise ValueError(f"timeout must be above zero, not {timeout}")
        self.address = default_socket() if address is None else socket_address(address)
        key = None
        if self.address.startswith("tcp://") and not (key := api_key or os.getenv(KEY_VARIABLE)):
            raise ValueError(f"{self.address} needs the server's key, as api_key or {KEY_VARIABLE}")
        self._pid = os.getpid()
        self._call_ids = itertools.count(1)
        self._lock = threading.RLock()  # Reentrant: a finalizer may cancel while it is held.
        self._closed = False
        self._io_loop = _IoLoop(self.address, timeout, key)
        self._thread = threading.Thread(
            target=self._io_loop.run, name="headrace-client", daemon=True
        )
        self._thread.start()

    def start_call(self, request: Request, deliver: ReplyCallback) -> int:
        """Sends a request and returns its call id. The I/O thread passes replies to `deliver`."""
        if os.getpid() != self._pid:
            raise HeadraceError("a client does not survive a fork; make one in each process")
        with self._lock:
            request.call = next(self._call_ids)
            if not self._submit(lambda: self._io_loop.start_call(request, deliver)):
                raise HeadraceError("the client is closed")
        return request.call

    def cancel(self, call_id: int | None = None) -> None:
        """Aborts one generation, or all of them for None. Their last pieces are still delivered."""
        self._submit(lambda: self._io_loop.cancel(call_id))

    def close(self) -> None:
        """Aborts the open calls, fails them with an error, and stops the I/O thread."""
        was_open = self._submit(self._io_loop.stop, last=True)
        # Garbage collection can run this method on the I/O thread, which cannot join itself.
        if was_open and threading.current_thread() != self._thread:
            self._thread.join(1)  # Lets the aborts be sent before the program ends.

    def _submit(self, action: Callable[[], None], last: bool = False) -> bool:
        """Queues an action for the I/O thread. Returns False if closed, or in a forked child."""
        if os.getpid() != self._pid:
            return False
        with self._lock:
            if self._closed:
                return False
            self._io_loop.actions.put(action)
            # Sending fails only if wake-ups are already pending, or the thread has just stopped.
            with suppress(OSError):
                self._io_loop.wakeup_writer.send(b"\0")
            if last:
                self._closed = True
                self._io_loop.wakeup_writer.close()
        return True


class _IoLoop:
    """The loop of the I/O thread, which owns the ZeroMQ socket and the table of open calls.

    Other threads only put functions on `actions`, and write to `wakeup_writer` to end the poll.
    """

    def __init__(self, address: str, timeout: float, key: str | None) -> None:
        self.actions: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self.wakeup_writer, self._wakeup_reader = socket.socketpair()
        self.wakeup_writer.setblocking(False)
        self._address = address
        self._timeout = timeout
        self._key = key
        self._context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
        self._decoder: msgspec.msgpack.Decoder[ToClient] = msgspec.msgpack.Decoder(ToClient)
        self._poller = zmq.Poller()
        self._poller.register(self._wakeup_reader.fileno(), zmq.POLLIN)
        self._dealer: zmq.Socket[bytes] | None = None
        self._monitor: zmq.Socket[bytes] | None = None  # Reports the dealer's connection events.
        self._calls: dict[int, ReplyCallback] = {}
        self._running = True
        self._connected = False
        self._handshake_succeeded = False
        self._silent_ticks = 0
        self._next_tick = 0.0

    def run(self) -> None:
        """Delivers replies, runs queued actions and pings the server, until `stop`."""
        while self._running:
            ready = dict(self._poller.poll(self._poll_timeout_ms()))
            try:
                self._receive()
                if self._monitor in ready:
                    self._handle_monitor_event()
                if self._wakeup_reader.fileno() in ready:
                    self._wakeup_reader.recv(4096)
                while not self.actions.empty():
                    self.actions.get()()
                if self._calls and time.monotonic() >= self._next_tick:
                    self._tick()
            except (zmq.ZMQError, msgspec.DecodeError) as error:
                self._disconnect(ServerUnavailableError, f"cannot talk to {self._address}: {error}")
        self._wakeup_reader.close()
        self._context.term()

    def start_call(self, request: Request, deliver: ReplyCallback) -> None:
        if not self._calls:
            self._silent_ticks = 0
            self._next_tick = time.monotonic() + _TICK_SECONDS
        self._calls[request.call] = deliver
        if self._dealer is None:
            self._connect()
        self._send(request)

    def cancel(self, call_id: int | None) -> None:
        if call_id is None:
            for open_id in self._calls:
                self._send(Cancel(open_id))
        elif call_id in self._calls:
            self._send(Cancel(call_id))

    def stop(self) -> None:
        self._running = False
        self._disconnect(HeadraceError, "the client was closed")

    def _poll_timeout_ms(self) -> int | None:
        """Returns the time until the next ping, rounded up, or None while no call is open."""
        if not self._calls:
            return None
        return int(max(0, self._next_tick - time.monotonic()) * 1000) + 1

    def _connect(self) -> None:
        self._dealer = self._context.socket(zmq.DEALER)
        self._dealer.sndhwm = self._dealer.rcvhwm = 0  # No limit on queued messages.
        if self._key:
            secure_client(self._dealer, self._key)
        self._monitor = self._dealer.get_monitor_socket(
            _MONITORED_EVENTS, f"inproc://monitor-{time.monotonic_ns()}"
        )
        self._poller.register(self._dealer, zmq.POLLIN)
        self._poller.register(self._monitor, zmq.POLLIN)
        self._dealer.connect(self._address)

    def _send(self, message: ToFrontend) -> None:
        if self._dealer is not None:
            self._dealer.send(msgspec.msgpack.encode(message), zmq.NOBLOCK)

    def _receive(self) -> None:
        """Delivers the replies that have arrived, but stops early for a queued action.

        Otherwise a fast stream could keep its own abort waiting.
        """
        while self._dealer is not None and self._dealer.poll(0):
            self._dispatch(self._decoder.decode(self._dealer.recv()))
            if not self.actions.empty():
                return

    def _dispatch(self, reply: ToClient) -> None:
        """Passes a reply to its call's callback. A failure that names no call fails them all."""
        self._silent_ticks = 0
        if reply.call is None:
            assert isinstance(reply, Failure)
            self._disconnect(type(_to_exception(reply)), reply.message)
        elif deliver := self._calls.get(reply.call):
            if not isinstance(reply, Pieces | PooledRows) or reply.done:
                del self._calls[reply.call]
            deliver(_to_exception(reply) if isinstance(reply, Failure) else reply)

    def _handle_monitor_event(self) -> None:
        """Handles one connection event. A disconnection fails every open call."""
        if self._monitor is None:
            return
        event, _ = self._monitor.recv_multipart()  # pyzmq's parser for these imports asyncio.
        event_type = int.from_bytes(event[:2], sys.byteorder)
        if event_type != zmq.EVENT_DISCONNECTED:
            self._connected = True
            self._handshake_succeeded = event_type == zmq.EVENT_HANDSHAKE_SUCCEEDED
            return
        # Replies sent before the disconnection still count.
        while self._dealer is not None and self._dealer.poll(0):
            self._dispatch(self._decoder.decode(self._dealer.recv()))
        # ZeroMQ would reconnect, and a restarted server would answer pings but never these calls.
        key_refused = self._key and not self._handshake_succeeded
        reason = "refused the API key" if key_refused else "went away"
        self._connected = False
        self._disconnect(ServerUnavailableError, f"the server at {self._address} {reason}")

    def _tick(self) -> None:
        """Pings the server, or fails every open call if the server has been silent too long.

        Silence is counted in ticks and not by the clock, so that a pause of this process is not
        blamed on the server.
        """
        self._next_tick = time.monotonic() + _TICK_SECONDS
        silence = self._silent_ticks * _TICK_SECONDS
        self._silent_ticks += 1
        if not self._connected and silence >= min(self._timeout, _CONNECT_SECONDS):
            message = f"no server is listening at {self._address}; start one with `headrace serve`"
            self._disconnect(ServerUnavailableError, message)
        elif silence >= self._timeout:
            message = f"the server at {self._address} has not answered for {silence:g} s"
            self._disconnect(ServerUnavailableError, message)
        else:
            self._send(Ping(0))

    def _disconnect(self, error_type: type[HeadraceError], message: str) -> None:
        """Fails every open call, and closes the socket.

        If the socket stayed open, a later server would receive the requests still queued on it.
        """
        if self._dealer is not None and self._monitor is not None:
            with suppress(zmq.ZMQError):
                self.cancel(None)
            self._dealer.disable_monitor()
            for zmq_socket in (self._monitor, self._dealer):
                self._poller.unregister(zmq_socket)
                zmq_socket.close(linger=_LINGER_MS if self._connected and self._calls else 0)
        self._dealer = self._monitor = None
        self._connected = False
        calls, self._calls = self._calls, {}
        for deliver in calls.values():
            deliver(error_type(message))


def expect(reply: Reply, reply_type: type[R]) -> R:
    """Returns a reply of the expected type. Raises the reply if it is an error."""
    if isinstance(reply, HeadraceError):
        raise reply
    if not isinstance(reply, reply_type):
        raise HeadraceError(
            f"the server sent {type(reply).__name__} in place of {reply_type.__name__}"
        )
    return reply


def _to_exception(failure: Failure) -> HeadraceError:
    if failure.kind == "invalid":
        return InvalidRequestError(failure.message, failure.param, failure.code)
    if failure.kind == "generation":
        return GenerationError(failure.message)
    if failure.kind == "control":
        return ControlError(failure.message)
    return ServerUnavailableError(failure.message)
