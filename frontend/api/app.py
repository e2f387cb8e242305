"""Builds the ASGI application: the table of HTTP routes, behind the access checks and the logs."""

from functools import partial

from starlette.responses import RedirectResponse
from starlette.routing import Match, Route, Router
from starlette.types import ASGIApp, Receive, Scope, Send

from headrace.errors import InvalidRequestError
from headrace.frontend.api.admin.adapters import adapter_routes
from headrace.frontend.api.admin.control import control_routes
from headrace.frontend.api.admin.operations import operation_routes
from headrace.frontend.api.admin.tokens import detokenize, tokenize, tokenizer_info
from headrace.frontend.api.admin.weights import weight_routes
from headrace.frontend.api.anthropic.messages import anthropic_error, count_tokens, create_message
from headrace.frontend.api.auth import CrossOrigin, require_api_key
from headrace.frontend.api.endpoint import (
    REQUEST_ID,
    Endpoint,
    HttpRequest,
    ModelEndpoint,
    ModelHandler,
)
from headrace.frontend.api.openai.chat_completions import create_chat_completion
from headrace.frontend.api.openai.completions import create_completion
from headrace.frontend.api.pooling.routes import pooling_routes
from headrace.frontend.api.replies import ErrorReply, Reply, openai_error
from headrace.frontend.api.request_log import log_access, record_refusals
from headrace.frontend.api.responses.routes import response_routes
from headrace.frontend.api.responses.shared_store import SharedStore
from headrace.frontend.api.rollouts.routes import rollout_routes
from headrace.frontend.refusals import Refusals
from headrace.frontend.served_models import ANY_TASK, GENERATE, ServedModels, Tasks
from headrace.ipc.launcher_messages import ProcessConfig


def build_app(
    process_config: ProcessConfig, models: ServedModels, store: SharedStore, refusals: Refusals
) -> ASGIApp:
    config = process_config.config

    def post_route(
        path: str, handler: ModelHandler, tasks: Tasks, anthropic: bool = False
    ) -> Route:
        error_format = anthropic_error if anthropic else openai_error
        id_headers = (REQUEST_ID, b"request-id") if anthropic else (REQUEST_ID,)
        return Route(path, ModelEndpoint(models, tasks, handler, error_format, id_headers))

    async def describe_tokenizer(request: HttpRequest) -> Reply:
        return await tokenizer_info(models.choose(request.query.get("model")))

    routes = [
        post_route("/v1/completions", create_completion, GENERATE),
        post_route("/v1/chat/completions", create_chat_completion, GENERATE),
        *response_routes(models, store),
        post_route("/v1/messages", create_message, GENERATE, anthropic=True),
        post_route("/v1/messages/count_tokens", count_tokens, GENERATE, anthropic=True),
        *rollout_routes(models),
        *pooling_routes(models),
        post_route("/tokenize", tokenize, ANY_TASK),
        post_route("/detokenize", detokenize, ANY_TASK),
        Route("/tokenizer_info", Endpoint({"GET": describe_tokenizer})),
        *operation_routes(process_config, models, refusals),
        *adapter_routes(models),
    ]
    if config.enable_control_routes:
        routes += [*control_routes(models), *weight_routes(models)]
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
