"""Builds JSON replies, and maps exceptions to HTTP statuses and error bodies.

Every route's errors pass through `openai_error`, from which Anthropic's format is derived too. An
exception therefore has the same status in every API.
"""

import logging
import random
import string
from collections.abc import Callable
from copy import copy
from typing import Any, Protocol
from urllib.parse import quote

import msgspec
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from headrace.errors import (
    ControlError,
    GenerationError,
    HeadraceError,
    ImpossibleRequestError,
    InvalidRequestError,
    OverloadedError,
    ServerUnavailableError,
)

logger = logging.getLogger(__name__)

ErrorFormat = Callable[[Exception], tuple[int, dict[str, Any]]]
"""Maps an exception to an HTTP status and one API's JSON body."""

SENT_ERROR = "headrace.error"
"""The key under which an `ErrorReply` leaves its error in the ASGI scope, for the log."""

_STATUS_BY_CODE = {
    "invalid_api_key": 401,
    "model_not_found": 404,
    "response_not_found": 404,
    "route_not_found": 404,
    "method_not_allowed": 405,
    "request_timeout": 408,
    "request_too_large": 413,
}

# Proxies refuse a reply with large headers: nginx allows 4 KiB for all of them.
MAX_HEADER_VALUE = 1024
MAX_MESSAGE = 8192  # Characters of an error, which may quote a request.
_PLAIN_IN_HEADERS = " " + string.punctuation.replace("%", "")


class Reply(Protocol):
    """An ASGI response whose headers can be added to until it is sent."""

    raw_headers: list[tuple[bytes, bytes]]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None: ...


def json_reply(content: object, status: int = 200) -> Response:
    return Response(msgspec.json.encode(content), status, media_type="application/json")


def with_header(reply: Reply, name: str, text: str) -> Reply:
    """Adds a header to a plain or streamed reply, and returns the reply. No text adds no header.

    The text may come from a user. Anything but printable ASCII is percent-encoded, and a value
    that is too long is cut and ends in "...".
    """
    value = quote(text.strip(" "), _PLAIN_IN_HEADERS, errors="replace")
    if len(value) > MAX_HEADER_VALUE:
        value = value[: MAX_HEADER_VALUE - 3] + "..."
    if value:
        reply.raw_headers.append((name.encode(), value.encode()))
    return reply


def random_id(prefix: str) -> str:
    """Returns the prefix followed by 24 random hex digits."""
    return f"{prefix}{random.getrandbits(96):024x}"


def shortened(message: str) -> str:
    """Returns an error's message, without its middle if it is very long."""
    half = MAX_MESSAGE // 2
    return message if len(message) <= MAX_MESSAGE else f"{message[:half]}...{message[3 - half :]}"


def openai_error(error: Exception) -> tuple[int, dict[str, Any]]:
    """Returns an error's HTTP status and its body in OpenAI's format. Logs an unexpected error."""
    message, param, code = shortened(str(error)), None, None
    if isinstance(error, InvalidRequestError):
        status = _STATUS_BY_CODE.get(error.code or "", 400)
        param, code = error.param, error.code
    elif isinstance(error, OverloadedError):
        status, code = 429, "queue_full"
    elif isinstance(error, ServerUnavailableError):
        status, code = 503, "unavailable"
    elif isinstance(error, ControlError):
        status, code = 500, "control_failed"
    elif isinstance(error, GenerationError):
        status = 400 if isinstance(error, ImpossibleRequestError) else 500
        code = "generation_failed"
    else:
        logger.error("a request failed unexpectedly", exc_info=error)
        status, message = 500, f"internal error: {error!r}"
    error_type = "server_error" if status >= 500 else "invalid_request_error"
    if status == 429:
        error_type = "rate_limit_error"
    return status, {"error": {"message": message, "type": error_type, "param": param, "code": code}}


class ErrorReply(Response):
    """The reply for an error, with headers that tell the client whether to retry."""

    media_type = "application/json"

    def __init__(self, error: Exception, error_format: ErrorFormat = openai_error) -> None:
        status, body = error_format(error)
        super().__init__(msgspec.json.encode(body), status)
        # A copy has no traceback, whose frames would keep the request's body in a reference cycle.
        self._error = copy(error) if isinstance(error, HeadraceError) else None
        if status in (429, 503):
            self.headers["retry-after"] = "1"
        if status == 500:
            self.headers["x-should-retry"] = "false"  # OpenAI's client would otherwise retry twice.

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope[SENT_ERROR] = self._error
        await super().__call__(scope, receive, send)
