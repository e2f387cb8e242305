"""Counts the values in a request without decoding it, and refuses one that has too many.

A decoder holds the GIL until it returns, so no thread can hide it from the event loop. Its time and
memory grow with the number of values, which is why they are counted first.
"""

import re
from typing import NamedTuple

from headrace.errors import InvalidRequestError


class Limits(NamedTuple):
    """How large a request may be."""

    size: int
    """In bytes."""
    values: int
    objects: int
    """Strings, keys, arrays and objects, each of which costs several times as much as a number."""

    def check(self, size: int, values: int = 0, objects: int = 0) -> None:
        if size > self.size:
            excess = f"{self.size >> 20} MiB"
        elif values > self.values:
            excess = f"{self.values} values, such as token ids"
        elif objects > self.objects:
            excess = f"{self.objects} strings, keys, arrays and objects"
        else:
            return
        raise InvalidRequestError(f"a request must not exceed {excess}", code="request_too_large")


BODY = Limits(128 << 20, 4_200_000, 400_000)
"""For an HTTP body, which is decoded in one call."""
FRAME = Limits(256 << 20, 2**26, 2**22)
"""For a ZeroMQ message, whose prompts and parameters are decoded one by one."""
FRAME_PART = BODY._replace(size=FRAME.size)
"""For each of those."""

_SLICE = 1 << 16  # Bytes of JSON that are counted at once.
# A run of msgpack's nil, booleans and numbers. The bound lets the GIL go between matches.
_SCALARS = re.compile(
    rb"(?:[\x00-\x7f\xc0-\xc3\xe0-\xff]|[\xcd\xd1]..|[\xca\xce\xd2]....|[\xcc\xd0].|[\xcb\xcf\xd3].{8})"
    rb"{1,4096}",
    re.DOTALL,
)
# For each msgpack type whose length follows its first byte: how many bytes that length has.
_LENGTH_BYTES = {
    **dict.fromkeys(b"\xc4\xc7\xd9", 1),
    **dict.fromkeys(b"\xc5\xc8\xda\xdc\xde", 2),
    **dict.fromkeys(b"\xc6\xc9\xdb\xdd\xdf", 4),
}


class JsonCounter:
    """Counts the values of JSON that arrives in pieces, which may be cut anywhere."""

    def __init__(self) -> None:
        self.size = 0
        self.values = 0
        """The commas outside strings. Every value but the first of an array or object has one."""
        self.objects = 0
        self._in_string = 0  # 1 if the last piece ended inside a string.
        self._backslash = b""  # Held back from the end of the last piece, whose escape it begins.

    def add(self, data: bytes) -> None:
        """Counts the next piece, and refuses the request if it is now beyond `BODY`."""
        self.size += len(data)
        for start in range(0, len(data), _SLICE):
            self._count(self._backslash + data[start : start + _SLICE])
            BODY.check(self.size, self.values, self.objects)

    def _count(self, text: bytes) -> None:
        if self._in_string and b'"' not in text and b"\\" not in text:  # Such as an image.
            self._backslash = b""
            return
        text = text.replace(b"\\\\", b"")
        self._backslash = b"\\" if text.endswith(b"\\") else b""
        parts = text.replace(b'\\"', b"").split(b'"')
        outside = b"".join(parts[self._in_string :: 2])
        strings_closed, self._in_string = divmod(len(parts) - 1 + self._in_string, 2)
        self.values += outside.count(b",")
        self.objects += strings_closed + outside.count(b"[") + outside.count(b"{")


def check_msgpack(data: memoryview, limits: Limits) -> None:
    """Refuses msgpack that is beyond the limits. Malformed data is left for the decoder to refuse.

    An array or a map declares its length, so a long one is refused at its first bytes.
    """
    limits.check(len(data))
    if len(data) <= limits.objects:  # Every value takes a byte at least.
        return
    position = values = objects = 0
    while position < len(data):
        if scalars := _SCALARS.match(data, position):
            position = scalars.end()
            continue
        kind = data[position]
        start = position + 1
        position = start + _LENGTH_BYTES.get(kind, 0)
        if kind < 0xC0:  # The length of a short map, array or string is in its first byte.
            length = kind & (0x0F if kind < 0xA0 else 0x1F)
        else:
            length = int.from_bytes(data[start:position])
        if kind < 0xA0 or kind >= 0xDC:  # A map or an array, whose members come next.
            FRAME_PART.check(0, length)  # No part of any message may hold a longer one.
            values += length
        elif 0xD4 <= kind <= 0xD8:  # An extension of a fixed length, after its type.
            position += 1 + (1 << (kind - 0xD4))
        else:  # A string, bytes, or any other extension.
            position += length + (0xC7 <= kind <= 0xC9)
        objects += 1
        limits.check(0, values, objects)
