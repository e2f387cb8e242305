"""Handles POST /v1/load_lora_adapter and POST /v1/unload_lora_adapter, with vLLM's fields.

The routes exist only with `--allow-runtime-lora-updating`.
"""

from typing import Annotated

from msgspec import Meta, Struct
from starlette.responses import PlainTextResponse

from headrace.frontend.api.fields import decoders_for, read_fields, require
from headrace.frontend.api.replies import Reply
from headrace.frontend.input_processor import InputProcessor
from headrace.frontend.limits.offload import offload

_Text = Annotated[str, Meta(min_length=1, max_length=4096)]


class UnloadRequest(Struct):
    """The body of /v1/unload_lora_adapter."""

    lora_name: _Text


class LoadRequest(UnloadRequest):
    """The body of /v1/load_lora_adapter. `load_inplace` replaces an adapter of the same name."""

    lora_path: _Text
    load_inplace: bool = False


async def load_adapter(processor: InputProcessor, body: bytes) -> Reply:
    values = await offload(read_fields, body, decoders_for(LoadRequest), {})
    require(values, "lora_name", "lora_path")
    request = LoadRequest(**values)
    await processor.catalog.load(request.lora_name, request.lora_path, request.load_inplace)
    return PlainTextResponse(f"Loaded {request.lora_name}.\n")


async def unload_adapter(processor: InputProcessor, body: bytes) -> Reply:
    values = await offload(read_fields, body, decoders_for(UnloadRequest), {})
    require(values, "lora_name")
    processor.catalog.unload(values["lora_name"])
    return PlainTextResponse(f"Unloaded {values['lora_name']}.\n")
