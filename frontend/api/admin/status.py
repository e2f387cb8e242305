"""Describes the served models for /health, /status and /v1/models.

Once start-up is over, a model that is down makes a route fail only if it was asked about by name,
or if every model is down.
"""

import asyncio
import os
from functools import reduce
from itertools import chain
from operator import add
from typing import Any

from headrace.errors import ServerUnavailableError
from headrace.frontend.input_processor import InputProcessor
from headrace.ipc.launcher_messages import ProcessConfig
from headrace.ipc.scheduler_messages import Process, Stats

# What /status copies from `EngineInfo`, and from each replica's own `Stats`.
_ENGINE_FIELDS = "device", "dtype", "max_model_len", "kv_cache_tokens"
_REPLICA_FIELDS = "running", "waiting", "prompt_tokens", "cached_tokens", "generated_tokens"

Json = dict[str, Any]
Gathered = list[Stats | None] | ServerUnavailableError
"""One model's stats by replica, or why none of its replicas gave any."""


def describe_health(processors: list[InputProcessor]) -> Json:
    """Returns the body of /health, or raises if a model is loading or none is ready."""
    if len(processors) == 1 or not any(each.engine.ready for each in processors):
        processors[0].engine.require_ready()
    devices = [each.engine.info.device for each in processors]  # This raises during start-up.
    health: Json = {"status": "ok", "device": devices[0]}
    if processors[0].config.controllable:
        health["state"] = processors[0].engine.pausing.state
    if len(processors) > 1 and not processors[0].config.api_keys:  # The route needs no key.
        health["models"] = {each.catalog.base: each.engine.ready for each in processors}
    return health


def describe_name(processor: InputProcessor, name: str, created: int) -> Json:
    """Returns the entry of /v1/models for one of a model's names, or for one of its adapters."""
    catalog = processor.catalog
    card = {
        "id": name,
        "object": "model",
        "created": created,
        "owned_by": "headrace",
        "root": processor.config.model,
        "max_model_len": processor.engine.info.max_model_len,
        "tasks": processor.tasks,
    }
    if name in catalog.base_names:
        return card
    return card | {"root": catalog.entries[name].source, "parent": catalog.base}


async def gather_stats(processors: list[InputProcessor]) -> list[Gathered]:
    """Asks all the models' schedulers at once. Raises if a model is loading or none answers."""

    async def ask(processor: InputProcessor) -> Gathered:
        try:
            return await processor.engine.stats()
        except ServerUnavailableError as error:
            return error

    for each in processors:
        _ = each.engine.info
    answers = await asyncio.gather(*map(ask, processors))
    errors = [each for each in answers if isinstance(each, ServerUnavailableError)]
    if len(errors) == len(answers):
        raise errors[0]
    return answers


async def describe_status(process_config: ProcessConfig, processors: list[InputProcessor]) -> Json:
    """Returns the body of /status: the first model's fields, and with several models each one's."""
    answers = await gather_stats(processors)
    models = [
        _model_status(process_config, *each) for each in zip(processors, answers, strict=True)
    ]
    return models[0] if len(models) == 1 else models[0] | {"models": models}


def _model_status(
    process_config: ProcessConfig, processor: InputProcessor, answer: Gathered
) -> Json:
    config, engine = processor.config, processor.engine
    stats: list[Stats | None] = [None] * len(engine.replicas)
    totals: Json
    if isinstance(answer, ServerUnavailableError):
        totals = dict.fromkeys(Stats.__struct_fields__, 0) | {"slots": [], "error": str(answer)}
    else:
        stats = answer
        # Adding sums the counts, and concatenates the lists of slots.
        totals = {
            name: reduce(add, (getattr(each, name) for each in stats if each))
            for name in Stats.__struct_fields__
        }
    frontends = [Process("frontend", pid) for pid in process_config.peer_pids or [os.getpid()]]
    processes = [
        replica.info.processes if each and replica.info else []
        for replica, each in zip(engine.replicas, stats, strict=True)
    ]
    replicas = [
        {"ready": bool(each), "processes": own_processes}
        | {name: getattr(each, name, 0) for name in _REPLICA_FIELDS}
        for each, own_processes in zip(stats, processes, strict=True)
    ]
    return {
        "model": processor.catalog.base,
        "tasks": processor.tasks,
        "state": engine.pausing.state,
        "paused_because": list(engine.control.holds.values()),
        "socket": process_config.client_address,
        "logprobs_mode": config.logprobs_mode,
        "max_images": config.max_images if processor.images else 0,
        **{name: getattr(engine.info, name) for name in _ENGINE_FIELDS},
        "processes": [Process("launcher", os.getppid()), *frontends, *chain(*processes)],
        "replicas": replicas,
        **totals,
    }
