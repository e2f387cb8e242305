"""The route table."""

from functools import partial

from starlette.routing import Route, Router
from starlette.types import ASGIApp, Receive, Scope, Send

from headrace.errors import InvalidRequestError
from headrace.frontend.api.chat_completions import complete_chat
from headrace.frontend.api.completions import complete
from headrace.frontend.api.endpoint import Endpoint
from headrace.frontend.api.operations import operation_routes
from headrace.frontend.api.replies import error_reply
from headrace.frontend.intake import Intake
from headrace.protocol import Assignment


def build_app(assignment: Assignment, model_name: str, intake: Intake) -> ASGIApp:
    routes = [
        Route("/v1/completions", Endpoint("POST", partial(complete, intake, model_name))),
        Route("/v1/chat/completions", Endpoint("POST", partial(complete_chat, intake, model_name))),
        *operation_routes(assignment, model_name, intake.engine),
    ]
    # A bare router: Starlette's application would wrap each streamed chunk in its middleware.
    return Router(routes, default=_not_found)


async def _not_found(scope: Scope, receive: Receive, send: Send) -> None:
    error = InvalidRequestError(f"there is no route {scope['path']}", code="route_not_found")
    await error_reply(error)(scope, receive, send)
