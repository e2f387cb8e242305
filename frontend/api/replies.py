"""JSON replies, and errors in OpenAI's shape. Every failure leaves the server through here."""

import logging
import random
from collections.abc import Callable
from typing import Any, Protocol

import msgspec
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from headrace.errors import (
    GenerationError,
    ImpossibleRequestError,
    InvalidRequestError,
    OverloadedError,
    ServerUnavailableError,
)

logger = logging.getLogger(__name__)

ErrorShape = Callable[[Exception], tuple[int, dict[str, Any]]]

_STATUS_BY_CODE = {
    "invalid_api_key": 401,
    "model_not_found": 404,
    "route_not_found": 404,
    "method_not_allowed": 405,
    "request_too_large": 413,
}


class Reply(Protocol):
    """An ASGI response whose headers can be added to until it is sent."""

    raw_headers: list[tuple[bytes, bytes]]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None: ...


def json_reply(content: object, status: int = 200) -> Response:
    return Response(msgspec.json.encode(content), status, media_type="application/json")


def random_id(prefix: str) -> str:
    return f"{prefix}{random.getrandbits(96):024x}"


def describe(error: Exception) -> tuple[int, dict[str, Any]]:
    """The status and the body that stand for an error."""
    message, param, code = str(error), None, None
    if isinstance(error, InvalidRequestError):
        status, param, code = _STATUS_BY_CODE.get(error.code or "", 400), error.param, error.code
    elif isinstance(error, OverloadedError):
        status, code = 429, "queue_full"
    elif isinstance(error, ServerUnavailableError):
        status, code = 503, "unavailable"
    elif isinstance(error, GenerationError):
        status, code = (
            400 if isinstance(error, ImpossibleRequestError) else 500,
            "generation_failed",
        )
    else:
        logger.error("a request failed unexpectedly", exc_info=error)
        status, message = 500, f"internal error: {error!r}"
    kind = "server_error" if status >= 500 else "invalid_request_error"
    if status == 429:
        kind = "rate_limit_error"
    return status, {"error": {"message": message, "type": kind, "param": param, "code": code}}


def error_reply(error: Exception, shape: ErrorShape = describe) -> Response:
    status, body = shape(error)
    reply = json_reply(body, status)
    if status in (429, 503):
        reply.headers["retry-after"] = "1"
    if status == 500:
        reply.headers["x-should-retry"] = "false"  # Or OpenAI's client runs it twice more.
    return reply
