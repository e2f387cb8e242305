"""`Client` and `AsyncClient` work against the shared SmolLM2 cluster."""

import asyncio
import dataclasses
import json
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import numpy as np
import pytest

from headrace import AsyncClient, Chat, InvalidRequestError, SamplingParams, StructuredOutputs
from tests.support.http import get

RIVER = [504, 4626, 7313]  # "The river runs"
GREEDY = SamplingParams(max_tokens=4, temperature=0)
LONG = SamplingParams(max_tokens=2000, ignore_eos=True)
MESSAGES = [{"role": "user", "content": "Hello"}]


def forced(token, count=2, **extra):
    return SamplingParams(allowed_token_ids=[token], max_tokens=count, **extra)


def settle(cluster):
    """Returns the server's status once it has nothing left to do."""
    while (status := get(f"{cluster.url}/status").json())["running"] or status["waiting"]:
        time.sleep(0.02)
    return status


def test_every_form_of_a_prompt_gives_the_same_reply(client):
    [alone] = client.generate("The river runs", GREEDY)
    assert (len(alone.token_ids), alone.finish_reason) == (4, "length")
    assert alone.prompt_token_ids == RIVER
    assert alone.text == client.detokenize(alone.token_ids)
    batch = client.generate([RIVER, tuple(RIVER), np.array(RIVER)], GREEDY)
    assert [(done.index, done.text) for done in batch] == [(i, alone.text) for i in range(3)]


def test_each_prompt_can_have_its_own_params(client):
    batch = client.generate(["a", "b"], [forced(2644, 3, n=2), forced(2767, 1)])
    assert [done.text for done in batch] == [" cat cat cat", " cat cat cat", " dog"]


def test_streams_interleave_and_add_up(client):
    first, second = client.stream(RIVER, GREEDY), client.stream("a", forced(2767))
    assert "".join(piece.text for piece in second) == " dog dog"
    pieces = list(first)
    assert "".join(piece.text for piece in pieces) == client.generate(RIVER, GREEDY)[0].text
    assert [piece.finish_reason for piece in pieces] == [None] * (len(pieces) - 1) + ["length"]


def test_chat_is_generate_on_the_rendered_template(client):
    prompt = client.tokenize(Chat(MESSAGES))
    assert client.detokenize(prompt).endswith("Hello<|im_end|>\n<|im_start|>assistant\n")
    assert client.chat(MESSAGES, GREEDY).token_ids == client.generate(prompt, GREEDY)[0].token_ids


def test_tokenize_and_detokenize(client):
    assert client.tokenize("The river runs", add_special_tokens=False) == RIVER
    assert client.tokenize("The river runs", truncate_prompt_tokens=2) == RIVER[1:]
    assert client.detokenize(np.array([2644, 2])) == " cat<|im_end|>"
    assert client.detokenize((2644, 2), skip_special_tokens=True) == " cat"


def test_a_dataclass_constrains_the_reply(client):
    @dataclasses.dataclass
    class Pet:
        kind: Literal["cat"]

    params = SamplingParams(structured_outputs=StructuredOutputs(json=Pet), temperature=0)
    assert json.loads(client.chat(MESSAGES, params).text)["kind"] == "cat"


@pytest.mark.parametrize(
    ("prompt", "params", "field"),
    [
        ("", GREEDY, "prompt"),
        ([49152], GREEDY, "prompt"),
        ("a", SamplingParams(top_p=1.5), "top_p"),
        ("a", SamplingParams(seed=10**30), "seed"),
    ],
)
def test_a_refusal_names_its_field_and_spares_other_calls(client, prompt, params, field):
    bystander = client.stream("a", forced(2644))
    with pytest.raises(InvalidRequestError, match=field) as caught:
        client.generate(prompt, params)
    assert caught.value.param == field
    assert "".join(piece.text for piece in bystander) == " cat cat"


def test_an_overlong_prompt_carries_its_code(client):
    with pytest.raises(InvalidRequestError, match="2048") as caught:
        client.generate([2644] * 3000)
    assert caught.value.code == "context_length_exceeded"


def test_aborting_stops_the_engine(client, cluster):
    before = settle(cluster)
    for _ in client.stream("a", LONG):
        break
    stream = client.stream("b", LONG)
    next(stream)
    stream.abort()
    assert list(stream)[-1].finish_reason == "abort"
    assert settle(cluster)["generated_tokens"] - before["generated_tokens"] < LONG.max_tokens


def test_another_thread_can_abort_generate(client, cluster):
    settle(cluster)
    with ThreadPoolExecutor(1) as pool:
        batch = pool.submit(client.generate, ["a", "b"], LONG)
        while not get(f"{cluster.url}/status").json()["running"]:
            time.sleep(0.02)
        client.abort()
    assert [done.finish_reason for done in batch.result()] == ["abort", "abort"]


def test_threads_share_a_client(client):
    def ask(token):
        assert [client.tokenize([token, turn]) for turn in range(20)] == [
            [token, turn] for turn in range(20)
        ]
        return client.generate("a", forced(token))[0].token_ids

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(ask, range(100, 116))) == [[token] * 2 for token in range(100, 116)]


def test_the_async_client_matches_and_outlives_a_loop(client, cluster):
    async def collect(stream):
        return "".join([piece.text async for piece in stream])

    async def ask(caller):
        with pytest.raises(InvalidRequestError, match="top_p"):
            await caller.generate("a", SamplingParams(top_p=2))
        return await asyncio.gather(
            caller.generate([RIVER, "a"], [GREEDY, forced(2644)]),
            collect(caller.stream("a", forced(2767))),
            caller.chat(MESSAGES, GREEDY),
            caller.detokenize(RIVER),
        )

    caller = AsyncClient(cluster.socket)
    batch, streamed, reply, text = asyncio.run(ask(caller))
    assert [done.text for done in batch] == [client.generate(RIVER, GREEDY)[0].text, " cat cat"]
    assert (streamed, text) == (" dog dog", "The river runs")
    assert reply.text == client.chat(MESSAGES, GREEDY).text
    assert asyncio.run(caller.tokenize("The river runs")) == RIVER
    asyncio.run(caller.close())
