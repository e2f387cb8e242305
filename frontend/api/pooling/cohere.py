"""Handles POST /v1/embed and POST /v2/embed, which are Cohere's routes for embeddings."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from headrace.frontend.api.fields import renaming_fields, require
from headrace.frontend.api.pooling.fields import body_decoders, read_body
from headrace.frontend.api.pooling.rows import ADVICE, least_bytes, read_items
from headrace.frontend.api.pooling.vectors import Encoding, encode_vectors
from headrace.frontend.api.replies import Reply, random_id
from headrace.frontend.api.whole_reply import ReplyBody, WholeReply
from headrace.frontend.input_processor import InputProcessor
from headrace.frontend.pooling.inputs import Inputs


class _Embed(Struct):
    texts: list[str]
    embedding_types: Annotated[list[Encoding], Meta(max_length=1)] = []
    output_dimension: int | None = None
    max_tokens: int | None = None
    truncate: Literal["NONE", "START", "END"] = "END"
    """Unlike the other routes, Cohere's cuts a long text unless it is told not to."""


_EMBED = body_decoders(_Embed)
_NAMES = {"dimensions": "output_dimension", "truncate_prompt_tokens": "max_tokens"}


async def cohere_embed(processor: InputProcessor, body: bytes, is_v2: bool = False) -> Reply:
    _, params, values = await read_body(processor, body, _EMBED)
    require(values, "texts")
    request = _Embed(**values)
    if request.output_dimension is not None:
        params.dimensions = request.output_dimension
    if request.max_tokens is not None:
        params.truncate_prompt_tokens = request.max_tokens
    elif request.truncate != "NONE" and params.truncate_prompt_tokens is None:
        params.truncate_prompt_tokens = -1
    if request.truncate == "START":
        params.truncation_side = "left"
    with renaming_fields(_NAMES):
        job = await processor.pooling.prepare("embed", params, Inputs("texts", request.texts))
    encoding: Encoding = request.embedding_types[0] if request.embedding_types else "float"
    by_type = bool(request.embedding_types) or is_v2

    async def write(body: ReplyBody) -> object:
        items = read_items(processor, job, lambda _, rows: encode_vectors(rows, encoding))
        vectors = await body.items(items, least_bytes(job))
        return {
            "id": random_id("embd-"),
            "response_type": "embeddings_by_type" if by_type else "embeddings_floats",
            "embeddings": {encoding: vectors} if by_type else vectors,
            "texts": request.texts,
            "meta": {"billed_units": {"input_tokens": job.usage()["prompt_tokens"]}},
        }

    return WholeReply(processor, write, advice=ADVICE)
