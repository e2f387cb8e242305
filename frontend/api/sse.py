"""A generation as server-sent events. The stream always ends in its last events or in an error."""

from collections.abc import Callable, Sequence

import msgspec
from starlette.types import Receive, Scope, Send

from headrace.frontend.api.replies import describe
from headrace.frontend.intake import Intake
from headrace.frontend.job import Job
from headrace.results import Completion

DONE = b"data: [DONE]\n\n"
_HEADERS = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
)


def event(content: object) -> bytes:
    return b"data: %b\n\n" % msgspec.json.encode(content)


class EventStream:
    """An ASGI response. It starts the jobs itself, so that none can run without a reader."""

    def __init__(
        self,
        intake: Intake,
        jobs: Sequence[Job],
        piece_events: Callable[[Completion], bytes],
        last_events: Callable[[], bytes],
    ) -> None:
        self._intake = intake
        self._jobs = jobs
        self._piece_events = piece_events
        self._last_events = last_events

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": _HEADERS})
        try:
            with self._intake.start(self._jobs, stream=True) as generation:
                while True:
                    body = b"".join(map(self._piece_events, await generation.read()))
                    if generation.done:
                        break
                    # This waits while the socket is full, and meanwhile tokens merge.
                    await send({"type": "http.response.body", "body": body, "more_body": True})
            body += self._last_events()
        except Exception as error:
            body = event(describe(error)[1]) + DONE
        await send({"type": "http.response.body", "body": body})
