"""Sends each picture's bytes in a ZeroMQ frame of its own, after the frame of its message.

A screenshot is 6 MB. Inside its message, it would be copied once more at each hop while the first
token waits, and one remembered picture would keep the whole message in memory.
"""

from collections.abc import Callable, Sequence
from typing import TypeVar

import msgspec
import zmq
from msgspec import Struct
from msgspec.structs import replace

from headrace.ipc.payloads import Pixels, Span
from headrace.ipc.scheduler_messages import Submit
from headrace.ipc.worker_messages import Step

Message = TypeVar("Message", bound=Struct)

_SPANS_FIELDS: dict[type, str] = {Submit: "spans", Step: "pictures"}
_SNDMORE = int(zmq.SNDMORE)  # Arithmetic on pyzmq's enums costs as much as a send.


def encode_frames(message: Struct) -> list[bytes | memoryview]:
    """Returns the message's frame, in which its pictures are empty, and then their frames."""
    pictures: list[memoryview] = []

    def take(data: memoryview) -> memoryview:
        pictures.append(data)
        return memoryview(b"")

    emptied = _replace_bytes(message, take)
    return [msgspec.msgpack.encode(emptied), *pictures]


def send_frames(
    socket: zmq.Socket[bytes], frames: Sequence[bytes | memoryview], flags: int = 0
) -> None:
    """Does the work of pyzmq's `send_multipart`, which is too slow to call for every step."""
    for frame in frames[:-1]:
        socket.send(frame, flags | _SNDMORE, copy=False)  # pyzmq still copies a small frame.
    socket.send(frames[-1], flags, copy=False)


def receive_message(socket: zmq.Socket[bytes], decode: Callable[[memoryview], Message]) -> Message:
    """Reads the frames that `encode_frames` made, and returns their message."""

    def fill(_: memoryview) -> memoryview:
        assert socket.rcvmore, "a picture has no frame"
        return socket.recv(copy=False).buffer

    return _replace_bytes(decode(socket.recv(copy=False).buffer), fill)


def _replace_bytes(message: Message, change: Callable[[memoryview], memoryview]) -> Message:
    """Returns the message with `change` applied to each of its pictures' bytes, in order."""
    field = _SPANS_FIELDS.get(type(message))
    if not field or not getattr(message, field):
        return message
    spans: list[Span] = [
        replace(span, data=replace(span.data, data=change(span.data.data)))
        if isinstance(span.data, Pixels)
        else span
        for span in getattr(message, field)
    ]
    return replace(message, **{field: spans})
