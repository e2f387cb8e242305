"""Resubmits open requests after a restart, and finds the request that crashes the worker, if any.

The frontend keeps each request's output so far, so that a new scheduler can resume the request.
Each request also counts the worker crashes that happened while it was in a step; the count resets
once the request makes progress. Requests with two crashes are resubmitted one at a time while all
others wait. A request that crashes the worker again therefore has the highest count, is the first
to run alone after the next restart, and is failed when it crashes the worker alone.
"""

import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Protocol

import msgspec
from msgspec.structs import replace

from headrace.errors import HeadraceError
from headrace.frontend.engine.request_stats import Timeline
from headrace.ipc.scheduler_messages import Output, Submit

CRASHES_TO_ISOLATE = 2
CRASHES_TO_FAIL = 3
BLOCKLIST_SECONDS = 600
# This many new tokens reset a crash count: more than the steps in flight could have sampled.
PROGRESS_TOKENS = 4


class Listener(Protocol):
    """The receiver of a request's outputs. `Generation` implements it."""

    def receive(self, output: Output) -> None: ...

    def fail(self, error: HeadraceError) -> None: ...

    def cancel(self) -> None: ...


@dataclass(slots=True)
class OpenRequest:
    """An unfinished request, with everything that is needed to submit it again."""

    request: Submit
    listener: Listener
    timeline: Timeline
    output: list[int] = field(default_factory=list)
    """The tokens that have been passed to the listener."""
    replica: int = 0
    sent: bool = False
    """Whether the request has been sent since its replica last came up."""
    _crashes: int = 0
    _output_len_at_crash: int = 0

    @property
    def crashes(self) -> int:
        """The number of worker crashes that the request was in since it last made progress."""
        progressed = len(self.output) >= self._output_len_at_crash + PROGRESS_TOKENS
        return 0 if progressed else self._crashes

    def count_crash(self) -> None:
        self._crashes = self.crashes + 1
        self._output_len_at_crash = len(self.output)

    def submission(self, max_model_len: int) -> Submit:
        """Marks the request as sent, and returns its message for a replica with this context.

        A restarted worker may have a smaller context than the one that the request was accepted
        for. `max_tokens` is then lowered to fit, so the reply ends with "length" at the new limit,
        or at once if the output so far has reached it. The scheduler still refuses a request that
        has no output and no room for a first token.
        """
        self.sent = True
        request = self.request
        room = max(max_model_len - len(request.prompt), 1)  # Zero would only score the prompt.
        if request.sampling.max_tokens > room:
            request = replace(request, sampling=replace(request.sampling, max_tokens=room))
        return replace(request, output=self.output) if self.output else request


def record_crash(suspects: list[OpenRequest]) -> OpenRequest | None:
    """Counts a crash against the requests that the worker was running.

    Returns the request to fail, if it was running alone and has reached `CRASHES_TO_FAIL`.
    """
    for entry in suspects:
        entry.count_crash()
    if len(suspects) == 1 and suspects[0].crashes >= CRASHES_TO_FAIL:
        return suspects[0]
    return None


class CrashBlocklist:
    """Remembers for `BLOCKLIST_SECONDS` the requests that were failed for crashing the worker.

    Without it, a client that retried such a request would use up the server's allowed restarts.
    """

    def __init__(self) -> None:
        self._expiry: dict[int, float] = {}  # By fingerprint.

    def add(self, request: Submit) -> None:
        self._expiry[_fingerprint(request)] = time.monotonic() + BLOCKLIST_SECONDS

    def __contains__(self, request: Submit) -> bool:
        if not self._expiry:
            return False
        self._expiry = {key: end for key, end in self._expiry.items() if end > time.monotonic()}
        return _fingerprint(request) in self._expiry


def _fingerprint(request: Submit) -> int:
    """Hashes a request without its id and seed, which differ from one retry to the next."""
    return hash(
        msgspec.msgpack.encode(replace(request, id=0, sampling=replace(request.sampling, seed=0)))
    )


class Recovery:
    """Decides the order in which a replica's open requests go to its new scheduler."""

    def __init__(self, requests: dict[int, OpenRequest]) -> None:
        """`requests` is the replica's own table, in order of arrival, and keeps changing."""
        self.over = False
        """Whether the isolated requests are dealt with, so that any request may be sent."""
        self._requests = requests
        for entry in requests.values():
            entry.sent = False
        isolated = [entry for entry in requests.values() if entry.crashes >= CRASHES_TO_ISOLATE]
        isolated.sort(key=lambda entry: (-entry.crashes, len(entry.output)))
        self._isolated = deque(isolated)

    def due(self, max_model_len: int) -> Iterator[Submit]:
        """Yields what may be submitted now: the next isolated request, or else all the others.

        An isolated request runs alone until it ends or makes progress.
        """
        while self._isolated:
            first = self._isolated[0]
            if first.crashes and first.request.id in self._requests:
                if not first.sent:
                    yield first.submission(max_model_len)
                return
            self._isolated.popleft()
        self.over = True
        for entry in self._requests.values():
            if not entry.sent:
                yield entry.submission(max_model_len)
