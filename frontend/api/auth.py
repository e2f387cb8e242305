"""Decides who may use the HTTP routes: checks the API key, and applies the rules for web pages.

The key is checked before the router, so a new route needs it unless it is added to `OPEN_PATHS`.
"""

import hmac
from itertools import product, starmap

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from headrace.config.flag_specs import option_name
from headrace.config.server_config import ServerConfig
from headrace.errors import InvalidRequestError
from headrace.frontend.api.admin.console import FILES
from headrace.frontend.api.anthropic.messages import anthropic_error
from headrace.frontend.api.replies import ErrorReply, openai_error

OPEN_PATHS = frozenset({"/health", "/health_generate", "/live", "/liveness", *FILES})
# The reply headers that a page may read. Browsers ignore "*" when a request has credentials.
_EXPOSED_HEADERS = ("*", "x-request-id", "request-id", "retry-after", "x-should-retry")


def require_api_key(app: ASGIApp, api_keys: list[str]) -> ASGIApp:
    """Wraps an app so that a request without a valid key gets a 401, in its API's error format."""
    keys = [key.encode() for key in api_keys]

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        offered = (_key_in(name, value) for name, value in scope["headers"])
        matches = starmap(hmac.compare_digest, product(filter(None, offered), keys))
        if scope["path"] in OPEN_PATHS or any(matches):
            await app(scope, receive, send)
            return
        error = InvalidRequestError(
            "the API key is missing or wrong; send it as a bearer token or as x-api-key",
            code="invalid_api_key",
        )
        error_format = anthropic_error if scope["path"].startswith("/v1/messages") else openai_error
        refusal = ErrorReply(error, error_format)
        refusal.headers["www-authenticate"] = "Bearer"
        await refusal(scope, receive, send)

    return guarded


class CrossOrigin(CORSMiddleware):
    """Starlette's CORS, set up from the flags. A refused preflight gets an ordinary error.

    It must wrap the check of the key, because a browser sends its preflights without one.
    """

    def __init__(self, app: ASGIApp, config: ServerConfig) -> None:
        super().__init__(
            app,
            allow_origins=config.allowed_origins,
            allow_methods=config.allowed_methods,
            allow_headers=config.allowed_headers,
            allow_credentials=config.allow_credentials,
            expose_headers=_EXPOSED_HEADERS,
        )

    def preflight_response(self, request_headers: Headers) -> Response:
        reply = super().preflight_response(request_headers)
        if reply.status_code == 200:
            return reply
        flags = map(option_name, ("allowed_origins", "allowed_methods", "allowed_headers"))
        message = (
            f"{bytes(reply.body).decode()} for a page at {request_headers['origin']}; "
            f"see {', '.join(flags)}"
        )
        return ErrorReply(InvalidRequestError(message, code="cors_not_allowed"))


def _key_in(name: bytes, value: bytes) -> bytes:
    """Returns the key in a bearer `authorization` or an `x-api-key` header, or else nothing."""
    if name == b"authorization" and value[:7].lower() == b"bearer ":
        return value[7:].strip()
    return value if name == b"x-api-key" else b""
