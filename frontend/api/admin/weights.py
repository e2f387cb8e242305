"""Handles the routes through which trainers update the weights, as vLLM and SGLang spell them.

The routes exist only with `--enable-control-routes`. Each takes the model's name as `?model=`.
"""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta, Struct
from starlette.routing import Route

from headrace.errors import InvalidRequestError
from headrace.frontend.api.endpoint import Endpoint, HttpRequest
from headrace.frontend.api.fields import read_fields, require
from headrace.frontend.api.replies import Reply, json_reply, openai_error
from headrace.frontend.limits.offload import offload
from headrace.frontend.served_models import ServedModels
from headrace.frontend.weight_updates import Options, WeightUpdates
from headrace.ipc.weight_messages import (
    BROADCAST_SECONDS,
    Backend,
    Group,
    Port,
    Seconds,
    Size,
    TensorInfo,
    Text,
)

Json = dict[str, Any]
S = TypeVar("S", bound=Struct)

_WAYS_IN = (
    "save the weights to a folder and POST it to /update_weights or /update_weights_from_disk, "
    "broadcast them through /init_weights_update_group, or call Client.update_weights"
)
_VLLM_GROUP = "sets up NCCL through vLLM's StatelessProcessGroup, whose handshake is pickled"
# Each of these belongs to a transfer that would have the server unpickle what a client sends.
_PICKLED = {
    "/init_broadcaster": f"prime-rl's NCCL transfer {_VLLM_GROUP}",
    "/init_communicator/": f"TRL's server mode {_VLLM_GROUP}",
    "/update_named_param/": f"TRL's server mode {_VLLM_GROUP}",
    "/init_weight_transfer_engine": f"vLLM's transfer pickles IPC handles, or {_VLLM_GROUP}",
    "/start_weight_update": "vLLM's transfer has a pickled handshake",
    "/finish_weight_update": "vLLM's transfer has a pickled handshake",
    "/update_weights_from_tensor": "SGLang's transfer on a shared GPU sends pickled tensors",
    "/update_weights_from_ipc": "SGLang's checkpoint engine sends pickled IPC handles",
}


class _Update(Struct, kw_only=True):
    """The fields that all updates take."""

    weight_version: Text | int | None = None
    flush_cache: bool | None = None
    abort_all_requests: bool = False

    @property
    def options(self) -> Options:
        version = None if self.weight_version is None else str(self.weight_version)
        keep_cache = None if self.flush_cache is None else not self.flush_cache
        return Options(version, keep_cache, self.abort_all_requests)


class _WeightDir(_Update):
    weight_dir: Text | None = None
    update_info: Any = None


class _FromDisk(_Update):
    model_path: Text
    load_format: str = "auto"


class _ReloadArguments(Struct, forbid_unknown_fields=True):
    weights_path: Text | None = None
    is_checkpoint_format: bool = True


class _Rpc(Struct):
    method: str
    args: list[Any] = []
    kwargs: Json = {}
    timeout: float | None = None


class _GroupName(Struct, kw_only=True):
    group_name: Text = "weight_update_group"


class _Join(_GroupName):
    master_address: Text
    master_port: Port
    rank_offset: Size
    world_size: Size
    backend: Backend = "nccl"
    timeout: Seconds = BROADCAST_SECONDS


class _Bucket(_Update):
    names: Annotated[list[Text], Meta(min_length=1)]
    dtypes: list[Text]
    shapes: list[tuple[Size, ...]]
    group_name: Text = "weight_update_group"


def weight_routes(models: ServedModels) -> list[Route]:
    def route(
        path: str,
        handler: Callable[[WeightUpdates, bytes], Awaitable[Json]],
        methods: tuple[str, ...] = ("POST",),
    ) -> Route:
        async def handle(request: HttpRequest) -> Reply:
            weights = models.choose(request.query.get("model")).weights
            assert weights is not None
            return json_reply(await handler(weights, request.body))

        handlers = dict.fromkeys(methods, handle)
        return Route(path, Endpoint(handlers, _update_error, intake=models.intake))

    return [
        route("/update_weights", _update_weights),
        route("/update_weights_from_disk", _update_from_disk),
        route("/collective_rpc", _collective_rpc),
        route("/init_weights_update_group", _join),
        route("/update_weights_from_distributed", _receive),
        route("/destroy_weights_update_group", _leave),
        route("/get_weight_version", _get_version, ("GET", "POST")),
        route("/get_world_size", _get_world_size, ("GET",)),
        *(route(path, partial(_refuse, reason)) for path, reason in _PICKLED.items()),
    ]


def _update_error(error: Exception) -> tuple[int, Json]:
    """Adds the fields that SGLang's clients read to an error."""
    status, body = openai_error(error)
    return status, {"success": False, "message": body["error"]["message"]} | body


async def _read(body: bytes, struct: type[S], **neutral: object) -> S:
    """Decodes a body. It is not strict, because some trainers send a port as a string."""
    fields = msgspec.structs.fields(struct)
    decoders = {field.name: msgspec.json.Decoder(field.type, strict=False) for field in fields}
    decoders["model"] = msgspec.json.Decoder()
    values = await offload(read_fields, body or b"{}", decoders, neutral)
    if "model" in values:  # To ignore it would update the first model.
        raise InvalidRequestError("model belongs in the query, as ?model=", "model")
    require(values, *(field.name for field in fields if field.required))
    return struct(**values)


def _updated(weights: WeightUpdates) -> Json:
    message = weights.problem or "the weights are updated"
    return {"success": True, "status": "ok", "message": message, "weight_version": weights.version}


async def _update_weights(weights: WeightUpdates, body: bytes) -> Json:
    request = await _read(body, _WeightDir)
    if request.update_info is not None:
        return await _refuse(_PICKLED["/start_weight_update"], weights, body)
    if request.weight_dir is None:
        raise InvalidRequestError("weight_dir is required", "weight_dir")
    await weights.from_folder(request.weight_dir, request.options)
    return _updated(weights)


async def _update_from_disk(weights: WeightUpdates, body: bytes) -> Json:
    request = await _read(body, _FromDisk, keep_pause=False)
    if request.load_format not in ("auto", "safetensors"):
        raise InvalidRequestError("load_format must be auto or safetensors", "load_format")
    await weights.from_folder(request.model_path, request.options)
    return _updated(weights) | {"num_paused_requests": 0}


async def _collective_rpc(weights: WeightUpdates, body: bytes) -> Json:
    request = await _read(body, _Rpc)
    if request.method != "reload_weights":
        message = f"the only method is reload_weights, and {request.method!r} is not supported"
        raise InvalidRequestError(message, "method")
    try:
        arguments = msgspec.convert(request.kwargs, _ReloadArguments)
    except msgspec.ValidationError as error:
        raise InvalidRequestError(f"kwargs is not valid: {error}", "kwargs") from None
    if request.args or not arguments.is_checkpoint_format:
        raise InvalidRequestError("reload_weights takes only weights_path, in kwargs", "args")
    await weights.from_folder(arguments.weights_path, Options())
    return _updated(weights) | {"results": [None] * weights.workers}


async def _join(weights: WeightUpdates, body: bytes) -> Json:
    request = await _read(body, _Join)
    group = Group(
        name=request.group_name, host=request.master_address, port=request.master_port,
        world_size=request.world_size, rank_offset=request.rank_offset, backend=request.backend,
        timeout=request.timeout,
    )  # fmt: skip
    await weights.join(group)
    return {"success": True, "message": f"joined {group.name}"}


async def _receive(weights: WeightUpdates, body: bytes) -> Json:
    request = await _read(body, _Bucket, load_format=None)
    if not len(request.names) == len(request.dtypes) == len(request.shapes):
        raise InvalidRequestError("names, dtypes and shapes must have the same length", "names")
    dtypes = (dtype.removeprefix("torch.") for dtype in request.dtypes)
    tensors = list(map(TensorInfo, request.names, dtypes, request.shapes))
    await weights.from_bucket(request.group_name, tensors, request.options)
    return _updated(weights)


async def _leave(weights: WeightUpdates, body: bytes) -> Json:
    request = await _read(body, _GroupName)
    await weights.leave(request.group_name)
    return {"success": True, "message": f"left {request.group_name}"}


async def _get_version(weights: WeightUpdates, _: bytes) -> Json:
    return {"weight_version": weights.version, "problem": weights.problem}


async def _get_world_size(weights: WeightUpdates, _: bytes) -> Json:
    return {"world_size": weights.workers}


async def _refuse(reason: str, _: WeightUpdates, body: bytes) -> Json:
    raise InvalidRequestError(f"{reason}, and Headrace unpickles nothing. Instead, {_WAYS_IN}")
