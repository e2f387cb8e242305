"""Counts and logs the requests that the frontend refuses, over HTTP and over ZeroMQ.

No client can make the metric or the log grow without bound. The reasons are a fixed list, each
reason gets only a few lines in a minute, and a client's text is cut short and escaped.
"""

import asyncio
import logging
from collections import Counter

from headrace.errors import InvalidRequestError, OverloadedError, ServerUnavailableError

logger = logging.getLogger(__name__)

# Each is an error's `code`. An invalid request with any other code, or none, counts as the first.
REASONS = (
    "invalid_request",
    "context_length_exceeded",
    "model_not_found",
    "unsupported_task",
    "response_not_found",
    "previous_response_not_found",
    "item_not_found",
    "route_not_found",
    "method_not_allowed",
    "request_too_large",
    "request_timeout",
    "reply_too_large",
    "malformed_http",
    "invalid_api_key",
    "cors_not_allowed",
    "queue_full",
    "unavailable",
)
LINES_PER_WINDOW = 5  # For each reason, so that a flood of one kind does not hide another.
WINDOW_SECONDS = 60
_MAX_CHARACTERS = 300


class Refusals:
    """The refusals of one frontend since it started."""

    def __init__(self) -> None:
        self.counts = dict.fromkeys(REASONS, 0)
        self._in_window: Counter[str] = Counter()

    def record(self, error: Exception, request: str) -> None:
        """Counts and logs an error, unless it is a failure of a request that had been accepted.

        `request` says what was asked and by whom, as in "GET /status from 127.0.0.1".
        """
        if isinstance(error, InvalidRequestError):
            reason = error.code if error.code in REASONS else REASONS[0]
        elif isinstance(error, ServerUnavailableError):
            reason = "queue_full" if isinstance(error, OverloadedError) else "unavailable"
        else:
            return
        self.counts[reason] += 1
        self._in_window[reason] += 1
        if self._in_window[reason] == 1:
            asyncio.get_running_loop().call_later(WINDOW_SECONDS, self._end_window, reason)
        if self._in_window[reason] <= LINES_PER_WINDOW:
            logger.warning("refused %s (%s): %s", request, reason, loggable(str(error)))

    def _end_window(self, reason: str) -> None:
        unlogged = self._in_window.pop(reason) - LINES_PER_WINDOW
        if unlogged > 0:
            logger.warning("refused %d more (%s) in %d s", unlogged, reason, WINDOW_SECONDS)


def loggable(text: str) -> str:
    """Returns the start of a client's text, with line breaks and control characters escaped."""
    shown = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text[:_MAX_CHARACTERS])
    return shown + "..." * (len(text) > _MAX_CHARACTERS)
