"""Handles POST /score and POST /rerank, which both score documents against queries."""

import asyncio
from collections.abc import AsyncGenerator
from typing import Any

import numpy as np
from msgspec import Struct

from headrace.frontend.api.fields import require
from headrace.frontend.api.pooling.fields import body_decoders, one_of, read_body
from headrace.frontend.api.pooling.rows import ADVICE, list_reply
from headrace.frontend.api.replies import Reply, random_id
from headrace.frontend.api.whole_reply import ReplyBody, WholeReply
from headrace.frontend.input_processor import InputProcessor
from headrace.frontend.inputs.ranges import check_range
from headrace.frontend.limits.offload import offload
from headrace.frontend.pooling.inputs import Inputs
from headrace.frontend.pooling.job import PoolingJob
from headrace.frontend.pooling.run import Rows

_RESULTS_IN_SLICE = 128


class _Score(Struct):
    """The body of /score, in which each side has several names."""

    text_1: str | list[str]
    data_1: str | list[str]
    queries: str | list[str]
    text_2: str | list[str]
    data_2: str | list[str]
    documents: str | list[str]
    items: str | list[str]


class _Rerank(Struct):
    query: str
    documents: str | list[str | dict[str, Any]]
    top_n: int
    return_documents: bool


_SCORE = body_decoders(_Score)
_RERANK = body_decoders(_Rerank)


async def score(processor: InputProcessor, body: bytes) -> Reply:
    model, params, values = await read_body(processor, body, _SCORE)
    queries = _inputs(values, one_of(values, "text_1", "data_1", "queries"))
    documents = _inputs(values, one_of(values, "text_2", "data_2", "documents", "items"))
    job = await processor.pooling.prepare("score", params, documents, queries)

    def describe(start: int, rows: Rows) -> list[object]:
        return [
            {"index": index, "object": "score", "score": value}
            for index, [value] in enumerate(rows.tolist(), start)
        ]

    return list_reply(processor, job, "score-", model, describe)


async def rerank(processor: InputProcessor, body: bytes) -> Reply:
    model, params, values = await read_body(processor, body, _RERANK)
    require(values, "query", "documents")
    check_range("top_n", top_n := values.get("top_n", 0), (0, float("inf")))
    documents = await offload(_texts_of, _inputs(values, "documents"))
    job = await processor.pooling.prepare("rerank", params, documents, _inputs(values, "query"))
    shown = documents if values.get("return_documents", True) else None

    async def write(body: ReplyBody) -> object:
        return {
            "id": random_id("rerank-"),
            "model": model,
            "results": await body.items(_best_first(processor, job, top_n, shown)),
            "usage": job.usage(),
        }

    return WholeReply(processor, write, advice=ADVICE)


def _inputs(values: dict[str, Any], field: str) -> Inputs:
    value = values[field]
    return Inputs(field, [value] if isinstance(value, str) else value)


def _texts_of(documents: Inputs) -> Inputs:
    """Replaces each document that is an object, as Cohere's may be, by its `text`."""
    items: Any = documents.items
    texts = [item.get("text") if isinstance(item, dict) else item for item in items]
    for index, text in enumerate(texts):
        if not isinstance(text, str):
            raise documents.error(index, "must be a text, or an object with a text")
    return Inputs(documents.field, texts)  # type: ignore[arg-type]


async def _best_first(
    processor: InputProcessor, job: PoolingJob, top_n: int, shown: Inputs | None
) -> AsyncGenerator[list[Any], None]:
    """Runs the job, and yields its results in slices. Equal scores keep the documents' order."""
    parts = []
    with processor.pooling.start(job) as run:
        while not run.done:
            parts.append(await run.read())
    scores = np.concatenate(parts)
    order = np.argsort(-scores[:, 0], kind="stable")[: min(top_n, job.count) or None]
    for start in range(0, len(order), _RESULTS_IN_SLICE):
        indexes = order[start : start + _RESULTS_IN_SLICE]
        yield [
            {"index": index, "relevance_score": value}
            | ({"document": {"text": shown.items[index]}} if shown else {})
            for index, [value] in zip(indexes.tolist(), scores[indexes].tolist(), strict=True)
        ]
        await asyncio.sleep(0)
