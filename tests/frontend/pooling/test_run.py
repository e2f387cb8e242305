"""A call gives its rows in order, keeps only a window in the engine, and leaves nothing behind."""

import asyncio
import random
from array import array

import numpy as np
import pytest

from headrace.errors import GenerationError
from headrace.frontend.pooling.job import PoolingJob, Prompt
from headrace.frontend.pooling.run import PoolingRun
from headrace.ipc.payloads import Pooling
from headrace.pooling import PoolingParams
from tests.frontend.pooling.in_process import FakeEngine, made_up

SIZE, WINDOW, LONGEST = 512, 400, 20


def start(count, cosine=None):
    """Returns a held engine, and a run of so many prompts that nothing reads yet."""
    prompts = [Prompt(array("I", [i] * (i % LONGEST + 1)), Pooling()) for i in range(count)]
    job = PoolingJob(prompts=prompts, params=PoolingParams(), count=0, width=0, cosine=cosine)
    engine = FakeEngine(SIZE)
    engine.holds = True
    return engine, PoolingRun(engine, job, WINDOW)


async def read_all(run):
    with run:
        rows = []
        while not run.done:
            rows.append(await run.read())
    return np.concatenate(rows)


async def settle():
    for _ in range(5):
        await asyncio.sleep(0)


@pytest.mark.parametrize("cosine", [None, "with_first", "in_pairs"])
@pytest.mark.parametrize("seed", range(6))
def test_rows_come_in_order_whatever_the_order_of_the_answers(seed, cosine):
    rng = random.Random(seed)
    engine, run = start(2 * rng.choice([1, 2, 150]), cosine)

    async def play():
        reader = asyncio.create_task(read_all(run))
        for _ in range(10_000):
            await asyncio.sleep(0)
            assert sum(len(each.prompt) for each, _ in engine.open.values()) < WINDOW + LONGEST
            for id in rng.sample(list(engine.open), min(len(engine.open), rng.choice([0, 1, 99]))):
                engine.answer(id)
            if reader.done():
                return reader.result()

    rows = asyncio.run(play())
    expected = np.stack([made_up(request.prompt, SIZE) for request in engine.submitted])
    if cosine:
        unit = expected / np.linalg.norm(expected, axis=1, keepdims=True)
        products = unit[:1] * unit[1:] if cosine == "with_first" else unit[::2] * unit[1::2]
        expected = products.sum(axis=1, keepdims=True)
    assert [request.prompt[0] for request in engine.submitted] == list(range(len(engine.submitted)))
    np.testing.assert_allclose(rows, expected, atol=1e-6)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"finish_reason": "error", "pooled": None, "error": "it crashed"}, "it crashed"),
        ({"finish_reason": "abort", "pooled": None}, "aborted"),
    ],
)
def test_one_failed_prompt_fails_the_call_and_aborts_the_others(fields, words):
    engine, run = start(500)

    async def play():
        reader = asyncio.create_task(read_all(run))
        await settle()
        engine.answer(0, **fields)
        await reader

    with pytest.raises(GenerationError, match=words):
        asyncio.run(play())
    assert engine.open == {} and 1 < len(engine.submitted) < 100


def test_a_reader_that_is_cancelled_aborts_its_prompts():
    engine, run = start(500)

    async def play():
        reader = asyncio.create_task(read_all(run))
        await settle()
        assert engine.open
        reader.cancel()
        await settle()

    asyncio.run(play())
    assert engine.open == {}
