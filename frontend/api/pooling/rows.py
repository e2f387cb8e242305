"""Writes a pooling job's rows as JSON, a slice at a time, while the engine works on the next."""

import time
from collections.abc import AsyncGenerator, Callable
from typing import Any

from headrace.frontend.api.replies import Reply, random_id
from headrace.frontend.api.whole_reply import ReplyBody, WholeReply
from headrace.frontend.input_processor import InputProcessor
from headrace.frontend.pooling.job import PoolingJob
from headrace.frontend.pooling.run import Rows

Describe = Callable[[int, Rows], list[Any]]
"""Returns the reply's items for some rows, given the index of the first."""

ADVICE = "send fewer inputs at a time"


async def read_items(
    processor: InputProcessor, job: PoolingJob, describe: Describe
) -> AsyncGenerator[list[Any], None]:
    """Runs a job, and yields the reply's items in slices."""
    with processor.pooling.start(job) as run:
        index = 0
        while not run.done:
            rows = await run.read()
            yield describe(index, rows)
            index += len(rows)


def list_reply(
    processor: InputProcessor, job: PoolingJob, id_prefix: str, model: str, describe: Describe
) -> Reply:
    """Returns the reply in OpenAI's form of a list, with an item for each row."""

    async def write(body: ReplyBody) -> object:
        return {
            "id": random_id(id_prefix),
            "object": "list",
            "created": int(time.time()),
            "model": model,
            "data": await body.items(read_items(processor, job, describe), least_bytes(job)),
            "usage": job.usage(),
        }

    return WholeReply(processor, write, advice=ADVICE)


def least_bytes(job: PoolingJob) -> int:
    """Returns a size that the job's rows exceed in any encoding."""
    return 4 * job.count * job.width
