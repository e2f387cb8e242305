"""Handles the GET routes that describe the server: /health, /status, /metrics and the like.

/health, /status, /metrics and /v1/models give 503 until the engine is ready, so a readiness probe
may use any of them. /live gives 200 for as long as the frontend runs, since the launcher ends the
whole server if the engine cannot recover.
"""

import os
import time
from functools import reduce
from itertools import chain
from operator import add

from starlette.responses import Response
from starlette.routing import Route

from headrace.frontend.api.admin.console import console_routes
from headrace.frontend.api.endpoint import Endpoint, HttpRequest
from headrace.frontend.api.replies import json_reply
from headrace.frontend.input_processor import InputProcessor
from headrace.frontend.refusals import Refusals
from headrace.ipc.launcher_messages import ProcessConfig
from headrace.ipc.scheduler_messages import Process, Stats
from headrace.version import VERSION

# What /status copies from `EngineInfo`, and from each replica's own `Stats`.
_ENGINE_FIELDS = "device", "dtype", "max_model_len", "kv_cache_tokens"
_REPLICA_FIELDS = "running", "waiting", "prompt_tokens", "cached_tokens", "generated_tokens"


def operation_routes(
    process_config: ProcessConfig, processor: InputProcessor, refusals: Refusals
) -> list[Route]:
    """Returns those routes, with /version and the web console's files."""
    started = int(time.time())
    catalog, engine = processor.catalog, processor.engine
    model_name = catalog.base
    max_images = process_config.config.max_images if processor.images else 0

    async def health(_: HttpRequest) -> Response:
        engine.require_ready()
        return json_reply({"status": "ok", "device": engine.info.device})

    async def live(_: HttpRequest) -> Response:
        return json_reply({"status": "ok"})

    def card(name: str) -> dict[str, object]:
        """Describes the model under one of its names, or an adapter."""
        base = {
            "id": name,
            "object": "model",
            "created": started,
            "owned_by": "headrace",
            "root": process_config.config.model,
            "max_model_len": engine.info.max_model_len,
        }
        if name in catalog.base_names:
            return base
        catalog.find(name, "model")  # Refuses an unknown name.
        return base | {"root": catalog.entries[name].source, "parent": model_name}

    async def models(request: HttpRequest) -> Response:
        if name := request.path_params.get("name"):
            return json_reply(card(name))
        cards = [card(name) for name in (*catalog.base_names, *catalog.entries)]
        return json_reply({"object": "list", "data": cards})

    async def status(_: HttpRequest) -> Response:
        info = engine.info
        stats = await engine.stats()
        frontends = [Process("frontend", pid) for pid in process_config.peer_pids or [os.getpid()]]
        # Adding sums the counts, and concatenates the lists of slots.
        totals = {
            name: reduce(add, (getattr(each, name) for each in stats if each))
            for name in Stats.__struct_fields__
        }
        processes = [
            replica.info.processes if each and replica.info else []
            for replica, each in zip(engine.replicas, stats, strict=True)
        ]
        replicas = [
            {"ready": bool(each), "processes": own_processes}
            | {name: getattr(each, name, 0) for name in _REPLICA_FIELDS}
            for each, own_processes in zip(stats, processes, strict=True)
        ]
        return json_reply(
            {
                "model": model_name,
                "socket": process_config.client_address,
                "logprobs_mode": process_config.config.logprobs_mode,
                "max_images": max_images,
                **{name: getattr(info, name) for name in _ENGINE_FIELDS},
                "processes": [Process("launcher", os.getppid()), *frontends, *chain(*processes)],
                "replicas": replicas,
                **totals,
            }
        )

    async def metrics(_: HttpRequest) -> Response:
        # Imported by the first scrape, to keep prometheus-client out of start-up.
        from headrace.frontend.engine.metrics import CONTENT_TYPE, Scrape

        frontend = process_config.rank if len(process_config.peer_pids) > 1 else None
        stats = await engine.stats()
        scrape = Scrape(
            model_name, stats, engine.replicas, engine.request_stats, refusals.counts, frontend
        )
        return Response(scrape.render(), media_type=CONTENT_TYPE)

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
