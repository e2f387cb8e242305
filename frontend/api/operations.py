"""The routes that describe the server. None that a probe reads gives 200 before it can serve."""

import os
import time

from msgspec.structs import asdict
from starlette.responses import Response
from starlette.routing import Route

from headrace.frontend.api.console import console_routes
from headrace.frontend.api.endpoint import Endpoint
from headrace.frontend.api.replies import json_reply
from headrace.frontend.catalog import Catalog
from headrace.frontend.engine import Engine
from headrace.protocol import Assignment, Process
from headrace.version import VERSION


def operation_routes(assignment: Assignment, catalog: Catalog, engine: Engine) -> list[Route]:
    started, model_name = int(time.time()), catalog.base

    async def health(_: bytes) -> Response:
        engine.require_ready()
        return json_reply({"status": "ok", "device": engine.info.device})

    async def models(_: bytes) -> Response:
        model = {
            "id": model_name,
            "object": "model",
            "created": started,
            "owned_by": "headrace",
            "root": assignment.config.model,
            "max_model_len": engine.info.max_model_len,
        }
        adapters = [
            model | {"id": name, "root": entry.source, "parent": model_name}
            for name, entry in catalog.entries.items()
        ]
        return json_reply({"object": "list", "data": [model, *adapters]})

    async def status(_: bytes) -> Response:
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

    async def metrics(_: bytes) -> Response:
        # Imported by the first scrape, to keep prometheus-client out of start-up.
        from headrace.frontend.metrics import CONTENT_TYPE, Scrape

        scrape = Scrape(model_name, engine.info, await engine.stats(), engine.tally)
        return Response(scrape.render(), media_type=CONTENT_TYPE)

    async def version(_: bytes) -> Response:
        return json_reply({"version": VERSION})

    return [
        Route("/v1/models", Endpoint("GET", models)),
        Route("/health", Endpoint("GET", health)),
        Route("/status", Endpoint("GET", status)),
        Route("/metrics", Endpoint("GET", metrics)),
        Route("/version", Endpoint("GET", version)),
        *console_routes(),
    ]
