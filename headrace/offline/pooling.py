"""Runs the batches of `LLM.embed`, `LLM.classify` and `LLM.score`, in calls of a bounded size."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

from msgspec.structs import asdict

from headrace.client.sync_client import Client
from headrace.errors import InvalidRequestError
from headrace.offline.batches import shift_index
from headrace.offline.inputs import Input, for_each_prompt, read_prompts
from headrace.pooling import PoolingParams, PoolingTask

CALL_INPUTS = 4096


def read_pairs(queries: Any, documents: Any) -> tuple[Sequence[str], list[Input]]:
    """Returns a query for each document, and the documents."""
    texts, inputs = [each.prompt for each in read_prompts(queries)], read_prompts(documents)
    if len(texts) == 1:
        texts *= len(inputs)
    return for_each_prompt(texts, len(inputs), "queries"), inputs


def pool_rows(
    client: Client,
    task: PoolingTask,
    inputs: list[Input],
    queries: Sequence[str] | None,
    params: list[PoolingParams],
) -> Iterator[tuple[list[float], list[int]]]:
    """Yields each input's numbers and token ids. Neighbours with equal parameters share a call."""
    for (_, shared), run in groupby(range(len(inputs)), lambda i: (i // CALL_INPUTS, params[i])):
        indexes = list(run)
        cut = slice(indexes[0], indexes[-1] + 1)
        prompts = [each.prompt for each in inputs[cut]]
        try:
            pooled = client.pool(
                task, prompts, queries and queries[cut], return_token_ids=True, **asdict(shared)
            )
        except InvalidRequestError as error:
            raise shift_index(error, cut.start) from None
        yield from zip(pooled.values.tolist(), pooled.prompt_token_ids or (), strict=True)
