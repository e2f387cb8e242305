"""Reads the fields that all the pooling routes' bodies share."""

from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec import Struct

from headrace.errors import InvalidRequestError
from headrace.frontend.api.fields import Decoders, decoders_for, pop_struct, read_fields
from headrace.frontend.input_processor import InputProcessor
from headrace.frontend.inputs.unknown_fields import PROMPT_FIELDS
from headrace.frontend.limits.offload import offload
from headrace.pooling import PoolingParams


class _Common(Struct):
    model: str | None = None
    user: str | None = None
    # These are the names that `use_activation` had in earlier releases of vLLM.
    normalize: bool | None = None
    activation: bool | None = None


_COMMON = {**decoders_for(PoolingParams), **decoders_for(_Common)}
_UNSUPPORTED: Mapping[str, object] = {
    **PROMPT_FIELDS,
    **dict.fromkeys(("chat_template_kwargs", "messages", "mm_processor_kwargs", "stream")),
    "embed_dtype": "float32",
    # Those of Cohere, Jina and Voyage.
    **dict.fromkeys(("images", "inputs", "late_chunking", "normalized", "task")),
    **dict.fromkeys(("output_dimension", "relevant_spans")),
    "embedding_type": "float",
    "max_chunks_per_doc": 1,
    "output_dtype": "float",
    "rank_fields": ["text"],
}


def body_decoders(*structs: type[Struct]) -> Decoders:
    """Returns the decoders for the shared fields and for those of the structs."""
    decoders: dict[str, msgspec.json.Decoder[Any]] = dict(_COMMON)
    for struct in structs:
        decoders |= decoders_for(struct)
    return decoders


async def read_body(
    processor: InputProcessor, body: bytes, decoders: Decoders
) -> tuple[str, PoolingParams, dict[str, Any]]:
    """Returns the model's name for the reply, the parameters, and the route's own fields."""
    values = await offload(read_fields, body, decoders, {}, _UNSUPPORTED)
    common, params = pop_struct(values, _Common), pop_struct(values, PoolingParams)
    switches = {params.use_activation, common.normalize, common.activation} - {None}
    if len(switches) > 1:
        message = "use_activation, normalize and activation are one setting, and must agree"
        raise InvalidRequestError(message, "use_activation")
    params.use_activation = next(iter(switches), None)
    return processor.catalog.choose(common.model), params, values


def one_of(values: Mapping[str, object], *names: str) -> str:
    """Returns which of these fields, which are alternatives, the body has."""
    given = [name for name in names if name in values]
    if not given:
        raise InvalidRequestError(f"{' or '.join(names)} is required", names[0])
    if len(given) > 1:
        raise InvalidRequestError(f"{given[1]} cannot be combined with {given[0]}", given[1])
    return given[0]
