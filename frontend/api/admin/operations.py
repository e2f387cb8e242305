"""Handles the GET routes that describe the server: /health, /status, /metrics and the like.

/health, /status, /metrics and /v1/models give 503 until the engine is ready, so a readiness probe
may use any of them. /live gives 200 for as long as the frontend runs, since the launcher ends the
whole server if the engine cannot recover.
"""

import time

from starlette.responses import Response
from starlette.routing import Route

from headrace.errors import InvalidRequestError
from headrace.frontend.api.admin.console import console_routes
from headrace.frontend.api.admin.status import (
    describe_health,
    describe_name,
    describe_status,
    gather_stats,
)
from headrace.frontend.api.endpoint import Endpoint, HttpRequest
from headrace.frontend.api.replies import json_reply
from headrace.frontend.input_processor import InputProcessor
from headrace.frontend.refusals import Refusals
from headrace.frontend.served_models import ServedModels
from headrace.ipc.launcher_messages import ProcessConfig
from headrace.version import VERSION


def operation_routes(
    process_config: ProcessConfig, served: ServedModels, refusals: Refusals
) -> list[Route]:
    """Returns those routes, with /version and the web console's files."""
    started = int(time.time())

    def asked_about(request: HttpRequest) -> list[InputProcessor]:
        return served.select(request.query.get("model") if len(served) > 1 else None)

    async def health(request: HttpRequest) -> Response:
        try:
            processors = asked_about(request)
        except InvalidRequestError as error:  # This route needs no key, so it must list no names.
            raise InvalidRequestError("there is no such model", error.param, error.code) from None
        return json_reply(describe_health(processors))

    async def live(_: HttpRequest) -> Response:
        return json_reply({"status": "ok"})

    async def models(request: HttpRequest) -> Response:
        if name := request.path_params.get("name"):
            return json_reply(describe_name(served.choose(name), name, started))
        cards = [
            describe_name(processor, name, started)
            for processor in served
            for name in (*processor.catalog.base_names, *processor.catalog.entries)
        ]
        return json_reply({"object": "list", "data": cards})

    async def status(request: HttpRequest) -> Response:
        return json_reply(await describe_status(process_config, asked_about(request)))

    async def metrics(_: HttpRequest) -> Response:
        # Imported by the first scrape, to keep prometheus-client out of start-up.
        from headrace.frontend.engine.metrics import CONTENT_TYPE, ModelNumbers, Scrape

        frontend = process_config.rank if len(process_config.peer_pids) > 1 else None
        numbers = []
        for processor, stats in zip(served, await gather_stats(list(served)), strict=True):
            name, engine = processor.catalog.base, processor.engine
            if isinstance(stats, Exception):
                stats = [None for _ in engine.replicas]
            numbers.append(
                ModelNumbers(
                    name, stats, engine.replicas, engine.request_stats, engine.pausing, frontend
                )
            )
        return Response(Scrape(numbers, refusals.counts).render(), media_type=CONTENT_TYPE)

    async def version(_: HttpRequest) -> Response:
        return json_reply({"version": VERSION})

    return [
        Route("/v1/models", Endpoint({"GET": models})),
        Route("/v1/models/{name:path}", Endpoint({"GET": models})),
        Route("/live", Endpoint({"GET": live})),
        Route("/liveness", Endpoint({"GET": live})),  # prime-rl's name.
        Route("/health", Endpoint({"GET": health})),
        Route("/health_generate", Endpoint({"GET": health})),  # SGLang's name.
        Route("/status", Endpoint({"GET": status})),
        Route("/metrics", Endpoint({"GET": metrics})),
        Route("/version", Endpoint({"GET": version})),
        *console_routes(),
    ]
