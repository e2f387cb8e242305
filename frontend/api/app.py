"""Builds the ASGI application: the table of HTTP routes, behind the access checks and the logs."""

from collections.abc import Awaitable, Callable
from functools import partial

from starlette.responses import RedirectResponse
from starlette.routing import Match, Route, Router
from starlette.types import ASGIApp, Receive, Scope, Send

from headrace.errors import InvalidRequestError
from headrace.frontend.api.admin.adapters import load_adapter, unload_adapter
from headrace.frontend.api.admin.operations import operation_routes
from headrace.frontend.api.admin.tokens import detokenize, tokenize, tokenizer_info
from headrace.frontend.api.anthropic.messages import anthropic_error, count_tokens, create_message
from headrace.frontend.api.auth import CrossOrigin, require_api_key
from headrace.frontend.api.endpoint import REQUEST_ID, Endpoint
from headrace.frontend.api.openai.chat_completions import create_chat_completion
from headrace.frontend.api.openai.completions import create_completion
from headrace.frontend.api.replies import ErrorReply, Reply, openai_error
from headrace.frontend.api.request_log import log_access, record_refusals
from headrace.frontend.api.responses.routes import response_routes
from headrace.frontend.api.responses.shared_store import SharedStore
from headrace.frontend.input_processor import InputProcessor
from headrace.frontend.refusals import Refusals
from headrace.ipc.launcher_messages import ProcessConfig

_Handler = Callable[[InputProcessor, bytes], Awaitable[Reply]]


def build_app(
    process_config: ProcessConfig, processor: InputProcessor, store: SharedStore, refusals: Refusals
) -> ASGIApp:
    config = process_config.config

    def post_route(path: str, handler: _Handler, anthropic: bool = False) -> Route:
        error_format = anthropic_error if anthropic else openai_error
        id_headers = (REQUEST_ID, b"request-id") if anthropic else (REQUEST_ID,)
        handlers = {"POST": lambda request: handler(processor, request.body)}
        return Route(path, Endpoint(handlers, error_format, id_headers, processor.intake))

    routes = [
        post_route("/v1/completions", create_completion),
        post_route("/v1/chat/completions", create_chat_completion),
        *response_routes(processor, store),
        post_route("/v1/messages", create_message, anthropic=True),
        post_route("/v1/messages/count_tokens", count_tokens, anthropic=True),
        post_route("/tokenize", tokenize),
        post_route("/detokenize", detokenize),
        Route("/tokenizer_info", Endpoint({"GET": lambda _: tokenizer_info(processor)})),
        *operation_routes(process_config, processor, refusals),
    ]
    if config.allow_runtime_lora_updating:
        routes.append(post_route("/v1/load_lora_adapter", load_adapter))
        routes.append(post_route("/v1/unload_lora_adapter", unload_adapter))
    # A bare router: Starlette's application would wrap each streamed chunk in its middleware.
    app: ASGIApp = Router(routes, redirect_slashes=False, default=partial(_no_route, routes))
    if config.api_keys:
        app = require_api_key(app, config.api_keys)
    if config.allowed_origins:
        app = CrossOrigin(app, config)
    app = record_refusals(app, refusals)
    if config.access_log:
        unlogged = (config.disable_access_log_for_endpoints or "").split(",")
        app = log_access(app, {path.strip() for path in unlogged})
    return app


async def _no_route(routes: list[Route], scope: Scope, receive: Receive, send: Send) -> None:
    """Redirects a route's path that ends in a slash, and refuses any other path.

    The redirect names no host. Starlette's own would trust the request's Host header.
    """
    trimmed = {**scope, "path": scope["path"].rstrip("/")}
    if scope["raw_path"].endswith(b"/") and any(
        route.matches(trimmed)[0] != Match.NONE for route in routes
    ):
        parts = scope["raw_path"].rstrip(b"/"), scope["query_string"]
        location = b"?".join(filter(None, parts)).decode("latin-1")
        await RedirectResponse(location)(scope, receive, send)
        return
    error = InvalidRequestError(f"there is no route {scope['path']}", code="route_not_found")
    await ErrorReply(error)(scope, receive, send)
