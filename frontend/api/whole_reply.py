"""Makes and sends a JSON reply that is not streamed, and that may be large.

Each choice is encoded as soon as it finishes, and counts against the budget that all such replies
share. Nothing is sent until the last has finished, so any failure still gets its own status.
"""

import asyncio
import logging
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator, Sequence
from contextlib import aclosing
from typing import Any

import msgspec
from starlette.types import Receive, Scope, Send

from headrace.errors import InvalidRequestError, OverloadedError
from headrace.frontend.api.replies import ErrorFormat, ErrorReply, openai_error
from headrace.frontend.input_processor import InputProcessor
from headrace.frontend.inputs.job import Job
from headrace.frontend.limits.budget import Share
from headrace.frontend.limits.intake import TRANSFER_SECONDS
from headrace.frontend.limits.offload import LARGE_BYTES
from headrace.frontend.outputs.pieces import write_pieces
from headrace.results import Completion

logger = logging.getLogger(__name__)

_CHUNK_BYTES = 1 << 18
_CHOICES = b"\0"  # Marks the place of the choices. JSON never holds this byte.
_ADVICE = "stream it, or ask for fewer choices or logprobs"


class ReplyBody:
    """The encoded parts of one reply. Its `share` of the budget is their size."""

    def __init__(self, processor: InputProcessor, share: Share, advice: str) -> None:
        self._processor = processor
        self._share = share
        self._advice = advice
        self._choices: dict[int, bytes] = {}
        self._head = self._tail = b""

    async def choices(self, jobs: Sequence[Job], write: Callable[[Completion], object]) -> Any:
        """Runs the jobs, and returns what stands for the list of their choices in the reply."""

        def encode(pieces: list[Completion]) -> dict[int, bytes]:
            # The copy drops the unused part of the encoder's buffer.
            return {
                piece.index: b"," * bool(piece.index)
                + memoryview(msgspec.json.encode(write(piece)))
                for piece in pieces
            }

        self._check_size(sum(len(job.echo) * job.params.n for job in jobs))  # Known in advance.
        with self._processor.start(jobs, stream=False) as generation:
            while not generation.done:
                encoded = await write_pieces(encode, await generation.read())
                self._choices |= encoded
                self._count(sum(map(len, encoded.values())))
        return msgspec.Raw(b"[%b]" % _CHOICES)

    async def items(self, slices: AsyncGenerator[list[Any], None], least_bytes: int = 0) -> Any:
        """Does what `choices` does, for a list whose items come in order, in slices of one or more.

        If even `least_bytes` would not fit, the reply is refused before the first slice is made.
        """
        self._check_size(least_bytes)
        async with aclosing(slices):
            async for items in slices:
                part = b"," * bool(self._choices) + memoryview(msgspec.json.encode(items))[1:-1]
                self._choices[len(self._choices)] = part
                self._count(len(part))
        return msgspec.Raw(b"[%b]" % _CHOICES)

    def finish(self, content: object) -> None:
        """Encodes the reply around its choices, if it has any."""
        self._head, _, self._tail = msgspec.json.encode(content).partition(_CHOICES)
        self._count(len(self._head) + len(self._tail))

    def chunks(self) -> Iterator[bytes]:
        """Yields the reply in parts that are worth a write each, and forgets each as it goes."""
        chunk = bytearray()
        for part in self._parts():
            for start in range(0, len(part), _CHUNK_BYTES):
                if len(chunk) >= _CHUNK_BYTES:
                    yield bytes(chunk)
                    chunk.clear()
                chunk += part[start : start + _CHUNK_BYTES]
        yield bytes(chunk)

    def clear(self) -> None:
        self._choices.clear()

    def _parts(self) -> Iterator[bytes]:
        yield self._head
        yield from map(self._choices.pop, range(len(self._choices)))
        yield self._tail

    def _count(self, size: int) -> None:
        """Adds to the reply's size. If the budget has run out, only a large reply fails."""
        share = self._share
        self._check_size(share.size + size)
        share.resize(share.size + size)
        if share.budget.free < 0 and share.size > LARGE_BYTES:
            message = f"other replies leave no room for this one; try again, {self._advice}"
            raise OverloadedError(message)

    def _check_size(self, size: int) -> None:
        """Refuses a reply that would not fit even if it had the whole budget."""
        if size > (limit := self._share.budget.size):
            message = f"the reply would exceed {limit >> 20} MiB; {self._advice}"
            raise InvalidRequestError(message, code="reply_too_large")


class WholeReply:
    """An ASGI response. It calls `write` only when it is sent, so the request's body is gone."""

    def __init__(
        self,
        processor: InputProcessor,
        write: Callable[[ReplyBody], Awaitable[object]],
        error_format: ErrorFormat = openai_error,
        advice: str = _ADVICE,
    ) -> None:
        """`write` returns the reply's content. `advice` says how to ask for a smaller one."""
        self.raw_headers: list[tuple[bytes, bytes]] = []
        self._processor = processor
        self._write = write
        self._advice = advice
        self._error_format = error_format

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with Share(self._processor.intake.replies) as share:
            body = ReplyBody(self._processor, share, self._advice)
            try:
                body.finish(await self._write(body))
            except Exception as error:
                refusal = ErrorReply(error, self._error_format)
            else:
                await self._send(body, share.size, scope, send)
                return
            finally:
                body.clear()  # A traceback may keep the body for long after its share is gone.
        refusal.raw_headers += self.raw_headers
        await refusal(scope, receive, send)

    async def _send(self, body: ReplyBody, size: int, scope: Scope, send: Send) -> None:
        headers = [(b"content-length", b"%d" % size), (b"content-type", b"application/json")]
        left, cause = size, "its client left"
        try:
            async with asyncio.timeout(TRANSFER_SECONDS) as deadline:
                headers += self.raw_headers
                await send({"type": "http.response.start", "status": 200, "headers": headers})
                for chunk in body.chunks():
                    more = len(chunk) < left
                    await send({"type": "http.response.body", "body": chunk, "more_body": more})
                    left -= len(chunk)
                    if more:
                        deadline.reschedule(asyncio.get_running_loop().time() + TRANSFER_SECONDS)
                        await asyncio.sleep(0)  # `send` waits only while the socket is full.
        except TimeoutError:
            cause = f"its client stopped reading for {TRANSFER_SECONDS} s"
        finally:
            if left:
                cut = f"{size - left} of {size} bytes"
                logger.warning("a reply to %s was cut after %s: %s", scope["path"], cut, cause)
