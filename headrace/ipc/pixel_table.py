"""Keeps a picture's pixels from crossing the socket to a scheduler more than once.

The frontend and the scheduler each have a `PixelTable` for a connection. Both ends pass the spans
of every `Submit` through theirs, in the same order, so both always drop the same pictures, and the
frontend knows what the scheduler holds without asking.
"""

from msgspec.structs import replace

from headrace.byte_cache import ByteCache
from headrace.ipc.payloads import Embeds, Pixels, Span

MAX_BYTES = 512 << 20
# Each picture counts this much more, because a small frame keeps ZeroMQ's whole receive buffer.
OVERHEAD_BYTES = 16 << 10


class PixelTable:
    """The pictures that were sent most recently on one connection, by digest."""

    def __init__(self, max_bytes: int = MAX_BYTES) -> None:
        # The sender needs to know only which pictures the receiver has, so its values are True.
        self._pictures: ByteCache[bytes, Pixels | bool] = ByteCache(max_bytes)

    def strip(self, span: Span) -> Span:
        """Returns the span to send, which has no pixels if the receiver has them already."""
        if isinstance(span.data, Pixels):
            if self._pictures.get(span.digest):
                return replace(span, data=None)
            self._pictures.put(span.digest, True, len(span.data.data) + OVERHEAD_BYTES)
        return span

    def restore(self, span: Span) -> Span:
        """Returns a received span as it was before `strip`."""
        if isinstance(span.data, Embeds):
            return span
        if span.data is not None:
            self._pictures.put(span.digest, span.data, len(span.data.data) + OVERHEAD_BYTES)
            return span
        pixels = self._pictures.get(span.digest)
        assert isinstance(pixels, Pixels)
        return replace(span, data=pixels)
