"""Streams a generation to an HTTP client as server-sent events.

Each API supplies the functions that write its own events. While the client is connected, a stream
always ends with its API's final events or with an error event.
"""

from collections.abc import Callable, Sequence
from typing import Any

import msgspec
from starlette.types import Receive, Scope, Send

from headrace.frontend.api.replies import openai_error
from headrace.frontend.input_processor import InputProcessor
from headrace.frontend.inputs.job import Job
from headrace.frontend.outputs.pieces import write_pieces
from headrace.results import Completion

DONE = b"data: [DONE]\n\n"
# A silent stream gets SSE comments, because some clients give up after 10 s without data, and a
# request can wait in the queue for longer than that.
HEARTBEAT_SECONDS = 2.0
_HEARTBEAT = b": waiting\n\n"
_HEADERS = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # Tells nginx not to buffer the stream.
)


def event(content: object) -> bytes:
    """Encodes an unnamed event, as completions and chat completions use."""
    return b"data: %b\n\n" % msgspec.json.encode(content)


def named_event(content: dict[str, Any]) -> bytes:
    """Encodes an event that is named by its "type", as the Responses and Messages APIs use."""
    return b"event: %b\ndata: %b\n\n" % (content["type"].encode(), msgspec.json.encode(content))


def _error_events(error: Exception) -> bytes:
    return event(openai_error(error)[1]) + DONE


class EventStream:
    """A streaming ASGI response. It starts the jobs itself, so that none runs without a reader."""

    def __init__(
        self,
        processor: InputProcessor,
        jobs: Sequence[Job],
        piece_events: Callable[[Completion], bytes],
        last_events: Callable[[], bytes],
        error_events: Callable[[Exception], bytes] = _error_events,
        first_events: bytes = b"",
    ) -> None:
        """The callables return encoded events.

        `first_events` is sent before the jobs start, and `piece_events` is called for each piece.
        The stream ends with `last_events`, or with `error_events` if anything fails.
        """
        self.raw_headers = list(_HEADERS)
        self._processor = processor
        self._jobs = jobs
        self._piece_events = piece_events
        self._last_events = last_events
        self._error_events = error_events
        self._first_events = first_events

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        if body := self._first_events:
            await send({"type": "http.response.body", "body": body, "more_body": True})
        sampling = self._jobs[0].sampling  # The jobs of one HTTP request share their parameters.
        has_logprobs = sampling.logprobs is not None or sampling.prompt_logprobs is not None
        try:
            with self._processor.start(self._jobs, stream=True) as generation:
                generation.heartbeat(HEARTBEAT_SECONDS)
                while True:
                    pieces = await generation.read()
                    if has_logprobs:
                        body = await write_pieces(self._events, pieces)
                    else:  # This is what that would do, at less cost for every token.
                        body = b"".join(map(self._piece_events, pieces))
                    if generation.done:
                        break
                    body = body or _HEARTBEAT
                    # This waits while the socket is full. Meanwhile, tokens merge into one piece.
                    await send({"type": "http.response.body", "body": body, "more_body": True})
            body += self._last_events()
        except Exception as error:
            body = self._error_events(error)
        await send({"type": "http.response.body", "body": body})

    def _events(self, pieces: list[Completion]) -> bytes:
        return b"".join(map(self._piece_events, pieces))
