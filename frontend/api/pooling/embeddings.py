"""Handles POST /v1/embeddings and POST /classify, which both take texts, token ids or messages."""

from typing import Any, Literal

import msgspec
from msgspec import Struct

from headrace.errors import InvalidRequestError
from headrace.frontend.api.fields import pop_struct
from headrace.frontend.api.pooling.fields import body_decoders, one_of, read_body
from headrace.frontend.api.pooling.rows import list_reply
from headrace.frontend.api.pooling.vectors import Encoding, encode_vectors
from headrace.frontend.api.replies import Reply
from headrace.frontend.input_processor import InputProcessor
from headrace.frontend.limits.offload import offload
from headrace.frontend.pooling.inputs import Inputs
from headrace.frontend.pooling.run import Rows
from headrace.params import Chat


class _Input(Struct):
    input: str | list[str | int | list[int]]
    messages: list[dict[str, Any]]
    add_generation_prompt: bool
    continue_final_message: bool
    chat_template_kwargs: dict[str, Any]
    tools: list[dict[str, Any]]


class _Format(Struct):
    encoding_format: Encoding = "float"
    endianness: Literal["native", "little"] = "native"


_EMBEDDINGS = body_decoders(_Input, _Format)
_CLASSIFY = body_decoders(_Input)


async def create_embeddings(processor: InputProcessor, body: bytes) -> Reply:
    model, params, values = await read_body(processor, body, _EMBEDDINGS)
    encoding = pop_struct(values, _Format).encoding_format
    inputs = await offload(_read_inputs, values)
    if params.add_special_tokens is None:
        await offload(_check_own_ids, processor, inputs)
    job = await processor.pooling.prepare("embed", params, inputs)

    def describe(start: int, rows: Rows) -> list[object]:
        return [
            {"index": index, "object": "embedding", "embedding": vector}
            for index, vector in enumerate(encode_vectors(rows, encoding), start)
        ]

    return list_reply(processor, job, "embd-", model, describe)


async def classify(processor: InputProcessor, body: bytes) -> Reply:
    model, params, values = await read_body(processor, body, _CLASSIFY)
    job = await processor.pooling.prepare("classify", params, await offload(_read_inputs, values))
    labels = processor.pooling.labels

    def describe(start: int, rows: Rows) -> list[object]:
        results = zip(rows.argmax(axis=1).tolist(), rows.tolist(), strict=True)
        return [
            {"index": index, "label": labels[best], "probs": probs, "num_classes": len(probs)}
            for index, (best, probs) in enumerate(results, start)
        ]

    return list_reply(processor, job, "classify-", model, describe)


def _read_inputs(values: dict[str, Any]) -> Inputs:
    """Returns `messages` as one chat, or what `input` holds. A flat list of ids is one input."""
    if one_of(values, "input", "messages") == "messages":
        values.setdefault("add_generation_prompt", False)
        return Inputs("messages", [Chat(**values)])
    items = values.pop("input")
    for name in filter(values.get, values):
        raise InvalidRequestError(
            f"{name} is for messages, and cannot be combined with input", name
        )
    kind: Any = list[str | list[int]]
    if isinstance(items, str) or (items and isinstance(items[0], int)):
        items = [items]
    try:
        return Inputs("input", msgspec.convert(items, kind))
    except msgspec.ValidationError:
        message = "input must be a text, a list of token ids, or a list of those"
        raise InvalidRequestError(message, "input") from None


def _check_own_ids(processor: InputProcessor, inputs: Inputs) -> None:
    """Refuses token ids that plainly come from another tokenizer than the model's.

    By default, LangChain sends the ids of OpenAI's tokenizer, which would embed as nonsense.
    """
    for index, item in enumerate(inputs.items):
        if item and isinstance(item, list) and processor.pooling.lacks_special_tokens(item):
            raise inputs.error(
                index,
                "has token ids without the special tokens that this model's tokenizer adds. If "
                "they are another tokenizer's, send text: in LangChain's OpenAIEmbeddings, set "
                "check_embedding_ctx_length=False. Otherwise set add_special_tokens to true, or "
                "to false to have the ids read as they are",
            )
