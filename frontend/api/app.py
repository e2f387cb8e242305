"""The route table, and the routes that describe the server. None gives 200 before it can serve."""

import os
import time
from functools import partial

from msgspec.structs import asdict
from starlette.routing import Route, Router
from starlette.types import ASGIApp, Receive, Scope, Send

from headrace.errors import InvalidRequestError
from headrace.frontend.api.completions import complete
from headrace.frontend.api.endpoint import Endpoint
from headrace.frontend.api.replies import error_reply, json_reply
from headrace.frontend.intake import Intake
from headrace.protocol import Assignment, Process


def build_app(assignment: Assignment, model_name: str, intake: Intake) -> ASGIApp:
    engine, started = intake.engine, int(time.time())

    async def health(_: bytes) -> ASGIApp:
        return json_reply({"status": "ok", "device": engine.info.device})

    async def models(_: bytes) -> ASGIApp:
        model = {
            "id": model_name,
            "object": "model",
            "created": started,
            "owned_by": "headrace",
            "root": assignment.config.model,
            "max_model_len": engine.info.max_model_len,
        }
        return json_reply({"object": "list", "data": [model]})

    async def status(_: bytes) -> ASGIApp:
        info = engine.info
        ours = [Process("launcher", os.getppid()), Process("frontend", os.getpid())]
        return json_reply(
            {
                "model": model_name,
                "socket": assignment.client_address,
                "logprobs_mode": assignment.config.logprobs_mode,
                **asdict(info),
                "processes": ours + info.processes,
                **asdict(await engine.stats()),
            }
        )

    routes = [
        Route("/v1/completions", Endpoint("POST", partial(complete, intake, model_name))),
        Route("/v1/models", Endpoint("GET", models)),
        Route("/health", Endpoint("GET", health)),
        Route("/status", Endpoint("GET", status)),
    ]
    # A bare router: Starlette's application would wrap each streamed chunk in its middleware.
    return Router(routes, default=_not_found)


async def _not_found(scope: Scope, receive: Receive, send: Send) -> None:
    error = InvalidRequestError(f"there is no route {scope['path']}", code="route_not_found")
    await error_reply(error)(scope, receive, send)
