"""Keeps a picture's pixels from crossing the socket to a scheduler more than once.

The frontend and the scheduler each have a `PixelTable` for a connection. Both ends pass the spans
of every `Submit` through theirs, in the same order, so both always drop the same pictures, and the
frontend knows what the scheduler holds without asking.
"""

from msgspec.structs import replace

from headrace.byte_cache import ByteCache
from headrace.ipc.payloads import Embeds, Pixels, Span

MAX_BYTES = 512 << 20
_MAX_OVERHEAD = 1.1  # The most bytes of a message that stay in memory for each byte of pixels.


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
            self._pictures.put(span.digest, True, len(span.data.data))
        return span

    def restore(self, span: Span) -> Span:
        """Returns a received span as it was before `strip`."""
        if isinstance(span.data, Embeds):
            return span
        if span.data is not None:
            own = _detached(span.data)
            self._pictures.put(span.digest, own, len(own.data))
            return replace(span, data=own)
        pixels = self._pictures.get(span.digest)
        assert isinstance(pixels, Pixels)
        return replace(span, data=pixels)


def _detached(pixels: Pixels) -> Pixels:
    """Copies a picture out of its message, unless the message holds little else."""
    message_bytes = memoryview(pixels.data.obj).nbytes
    if message_bytes <= len(pixels.data) * _MAX_OVERHEAD:
        return pixels
    return replace(pixels, data=memoryview(bytes(pixels.data)))
