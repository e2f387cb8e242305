"""Handles the routes that load and unload LoRA adapters, with vLLM's fields.

The routes under /v1 are vLLM's, and answer in text. Those without it are the ones that prime-rl and
SGLang's trainers call: they answer in JSON, and a load replaces any adapter of the same name.
"""

from typing import Annotated

from msgspec import Meta, Struct
from starlette.responses import PlainTextResponse
from starlette.routing import Route

from headrace.frontend.api.endpoint import REQUEST_ID, Endpoint, Handler, HttpRequest
from headrace.frontend.api.fields import decoders_for, read_fields, require
from headrace.frontend.api.replies import Reply, json_reply
from headrace.frontend.limits.offload import offload
from headrace.frontend.served_models import ServedModels

_Text = Annotated[str, Meta(min_length=1, max_length=4096)]


class UnloadRequest(Struct, kw_only=True):
    """The body of /v1/unload_lora_adapter. `model` picks one of several base models."""

    lora_name: _Text
    model: str | None = None


class LoadRequest(UnloadRequest, kw_only=True):
    """The body of /v1/load_lora_adapter. `load_inplace` replaces an adapter of the same name."""

    lora_path: _Text
    load_inplace: bool = False


def adapter_routes(models: ServedModels) -> list[Route]:
    """Returns the routes, or none unless some model has `--allow-runtime-lora-updating`."""

    async def load(request: HttpRequest) -> Reply:
        values = await offload(read_fields, request.body, decoders_for(LoadRequest), {})
        require(values, "lora_name", "lora_path")
        values.setdefault("load_inplace", not _is_vllms(request))
        body = LoadRequest(**values)
        catalog = models.for_adapter(body.lora_name, body.model).catalog
        await catalog.load(body.lora_name, body.lora_path, body.load_inplace)
        return _reply(request, f"Loaded {body.lora_name}.")

    async def unload(request: HttpRequest) -> Reply:
        values = await offload(read_fields, request.body, decoders_for(UnloadRequest), {})
        require(values, "lora_name")
        body = UnloadRequest(**values)
        models.for_adapter(body.lora_name, body.model).catalog.unload(body.lora_name)
        return _reply(request, f"Unloaded {body.lora_name}.")

    def route(path: str, handler: Handler) -> Route:
        endpoint = Endpoint({"POST": handler}, id_headers=(REQUEST_ID,), intake=models.intake)
        return Route(path, endpoint)

    if not any(each.config.allow_runtime_lora_updating for each in models):
        return []
    return [
        route(f"{prefix}/{verb}_lora_adapter", handler)
        for prefix in ("/v1", "")
        for verb, handler in (("load", load), ("unload", unload))
    ]


def _is_vllms(request: HttpRequest) -> bool:
    return bool(request.scope["path"].startswith("/v1/"))


def _reply(request: HttpRequest, message: str) -> Reply:
    if _is_vllms(request):
        return PlainTextResponse(f"{message}\n")
    return json_reply({"success": True, "message": message})
