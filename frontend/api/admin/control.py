"""Handles vLLM's and SGLang's routes that pause the server, empty its caches and put it to sleep.

The routes exist only with `--enable-control-routes`. Each applies to the model that `?model=`
names, or else to all. vLLM's take their arguments from the query, and SGLang's from a JSON body. An
argument in the wrong place is refused, because its default could abort requests or free memory.
"""

from collections.abc import Awaitable, Callable
from typing import Any, Literal, TypeVar, get_args

import msgspec
from msgspec import Struct
from starlette.routing import Route

from headrace.errors import InvalidRequestError
from headrace.frontend.api.endpoint import Endpoint, HttpRequest
from headrace.frontend.api.fields import decoders_for, read_fields
from headrace.frontend.api.replies import Reply, json_reply
from headrace.frontend.engine.pausing import Pausing, on_all, require_sleep_mode
from headrace.frontend.limits.offload import offload
from headrace.frontend.served_models import ServedModels
from headrace.ipc.client_messages import PauseMode, SleepLevel, WakeTag

_Handler = Callable[[list[Pausing], HttpRequest], Awaitable[object]]
_SUCCESS = {"success": True}
S = TypeVar("S", bound=Struct)


class _PauseBody(Struct):
    """The body of /pause_generation. "retract" recomputes the requests, and "in_place" does not."""

    mode: Literal["abort", "retract", "in_place"] = "abort"


class _AbortBody(Struct):
    """The body of /abort_request, or with `request_ids` that of /abort_requests."""

    abort_all: bool = False
    rid: str = ""
    request_ids: list[str] = []


class _MemoryBody(Struct):
    """The body of /release_memory_occupation and /resume_memory_occupation."""

    tags: list[Literal["weights", "kv_cache", "cuda_graph"]] = []


def control_routes(models: ServedModels) -> list[Route]:
    def route(path: str, handler: _Handler, methods: tuple[str, ...] = ("POST",)) -> Route:
        async def handle(request: HttpRequest) -> Reply:
            if handler in (_sleep, _release_memory):
                require_sleep_mode(models.first.config)
            with_workers = handler in (_sleep, _wake_up, _release_memory, _resume_memory)
            engines = models.to_pause(request.query.get("model"), with_workers)
            return json_reply(await handler(engines, request))

        return Route(path, Endpoint(dict.fromkeys(methods, handle), intake=models.intake))

    return [
        route("/pause", _pause),
        route("/resume", _resume),
        route("/is_paused", _is_paused, ("GET",)),
        route("/abort_requests", _abort_requests),
        route("/reset_prefix_cache", _reset_cache),
        route("/reset_encoder_cache", _reset_cache),
        route("/reset_mm_cache", _reset_cache),
        route("/sleep", _sleep),
        route("/wake_up", _wake_up),
        route("/is_sleeping", _is_sleeping, ("GET",)),
        route("/pause_generation", _pause_generation),
        route("/continue_generation", _resume),
        route("/abort_request", _abort_request),
        route("/flush_cache", _reset_cache, ("GET", "POST")),
        route("/release_memory_occupation", _release_memory),
        route("/resume_memory_occupation", _resume_memory),
    ]


async def _pause(engines: list[Pausing], request: HttpRequest) -> object:
    await _read_body(request, Struct, "mode", "clear_cache", "wait_for_inflight_requests")
    older_wait = _query(request, "wait_for_inflight_requests", bool, False)
    mode = _query(request, "mode", PauseMode, "wait" if older_wait else "abort")
    clear_cache = _query(request, "clear_cache", bool, True)
    await on_all(engine.pause(mode, clear_cache) for engine in engines)
    return {"status": "paused"}


async def _resume(engines: list[Pausing], request: HttpRequest) -> object:
    await _read_body(request, Struct)
    await on_all(engine.resume() for engine in engines)
    return {"status": "sleeping" if _any_asleep(engines) else "resumed"}


async def _is_paused(engines: list[Pausing], _: HttpRequest) -> object:
    return {"is_paused": any(engine.state != "running" for engine in engines)}


async def _reset_cache(engines: list[Pausing], request: HttpRequest) -> object:
    await _read_body(request, Struct, "reset_running_requests")
    recompute = _query(request, "reset_running_requests", bool, False)
    await on_all(engine.reset_cache(recompute) for engine in engines)
    return _SUCCESS


async def _sleep(engines: list[Pausing], request: HttpRequest) -> object:
    await _read_body(request, Struct, "level", "mode")
    level = _query(request, "level", SleepLevel, 1)
    mode = _query(request, "mode", PauseMode, "abort")
    await on_all(engine.sleep(level, mode) for engine in engines)
    return {"status": "sleeping", "level": level}


async def _wake_up(engines: list[Pausing], request: HttpRequest) -> object:
    await _read_body(request, Struct, "tags")
    tags = [_convert(tag, "tags", WakeTag) for tag in request.query.getlist("tags")]
    await on_all(engine.wake(tags or get_args(WakeTag)) for engine in engines)
    return {"status": "sleeping" if _any_asleep(engines) else "awake", "tags": tags or None}


async def _is_sleeping(engines: list[Pausing], _: HttpRequest) -> object:
    return {"is_sleeping": _any_asleep(engines)}


async def _pause_generation(engines: list[Pausing], request: HttpRequest) -> object:
    mode = (await _read_body(request, _PauseBody)).mode
    own_mode: PauseMode = "abort" if mode == "abort" else "keep"
    clear_cache = mode != "in_place"
    await on_all(engine.pause(own_mode, clear_cache, may_refuse=False) for engine in engines)
    return {"status": "paused"}


async def _abort_request(engines: list[Pausing], request: HttpRequest) -> object:
    if not (await _read_body(request, _AbortBody)).abort_all:
        raise _by_id_error("rid", "abort_all must be true")
    return await _abort_all(engines)


async def _abort_requests(engines: list[Pausing], request: HttpRequest) -> object:
    body = await _read_body(request, _AbortBody)
    if body.request_ids or body.rid:
        field = "request_ids" if body.request_ids else "rid"
        raise _by_id_error(field, f"{field} must be empty")
    return await _abort_all(engines)


async def _abort_all(engines: list[Pausing]) -> object:
    for engine in engines:
        engine.abort_all()
    return {"status": "aborted"}


async def _release_memory(engines: list[Pausing], request: HttpRequest) -> object:
    tags = await _memory_tags(request)
    await on_all(engine.release(tags) for engine in engines)
    return _SUCCESS


async def _resume_memory(engines: list[Pausing], request: HttpRequest) -> object:
    tags = await _memory_tags(request)
    await on_all(engine.wake(tags, resume=False) for engine in engines)
    return _SUCCESS


async def _memory_tags(request: HttpRequest) -> list[WakeTag]:
    """Returns the tags in the body, or all. The graphs' memory is never freed."""
    tags = (await _read_body(request, _MemoryBody)).tags
    return [tag for tag in get_args(WakeTag) if tag in tags or not tags]


def _any_asleep(engines: list[Pausing]) -> bool:
    return any(engine.state == "sleeping" for engine in engines)


def _by_id_error(field: str, advice: str) -> InvalidRequestError:
    message = f"{advice}; to abort a single request, close its connection"
    return InvalidRequestError(message, field)


async def _read_body(request: HttpRequest, struct: type[S], *in_query: str) -> S:
    """Returns the body, which may be empty. `in_query` names the route's other arguments."""
    for name in struct.__struct_fields__:
        if name in request.query:
            raise InvalidRequestError(f"{name} belongs in the JSON body", name)
    misplaced = dict.fromkeys((*in_query, "model"), msgspec.json.Decoder())
    decoders = {**decoders_for(struct), **misplaced}
    values = await offload(read_fields, request.body or b"{}", decoders, {})
    for name in misplaced:
        if name in values:
            raise InvalidRequestError(f"{name} belongs in the query, as ?{name}=", name)
    return struct(**values)


def _query(request: HttpRequest, name: str, kind: Any, default: object) -> Any:
    text = request.query.get(name)
    return default if text is None else _convert(text, name, kind)


def _convert(text: str, name: str, kind: Any) -> Any:
    try:
        return msgspec.convert(text, kind, strict=False)
    except msgspec.ValidationError:
        choices = ", ".join(map(str, get_args(kind) or ("true", "false")))
        raise InvalidRequestError(f"{name} must be one of {choices}", name) from None
