"""Tests what a real frontend does with oversized and costly requests."""

import http.client
import json
import socket
from contextlib import ExitStack, closing

import pytest

from headrace.frontend.api.headers import MAX_PIPELINED
from headrace.frontend.limits.sizes import BODY
from headrace.ipc.client_messages import Cancel, Detokenize, Generate
from headrace.ipc.scheduler_messages import Abort, Submit
from headrace.params import SamplingParams
from tests.frontend.scripted import events
from tests.support.http import read_reply

pytestmark = pytest.mark.slow

COMPLETIONS = "/v1/completions"


def connect(frontend):
    return socket.create_connection(("127.0.0.1", frontend.port), timeout=60)


@pytest.mark.parametrize(
    ("path", "start", "unit", "count", "words"),
    [
        (COMPLETIONS, b'{"prompt":[', b"5,", BODY.values, b"values, such as token ids"),
        ("/detokenize", b'{"tokens":[', b"5,", BODY.values, b"values, such as token ids"),
        ("/v1/messages", b"{", b'"k":0,', BODY.objects, b"strings, keys"),
    ],
)
def test_too_many_values_are_refused_before_the_body_ends(
    frontend, path, start, unit, count, words
):
    with connect(frontend) as connection:
        head = b"POST %b HTTP/1.1\r\ncontent-length: %d\r\n\r\n" % (path.encode(), BODY.size)
        connection.sendall(head + start + unit * (count + 1))
        status, error = read_reply(connection)
    assert status == 413 and words in error


def test_bodies_that_are_only_declared_do_not_keep_out_an_ordinary_one(frontend):
    with ExitStack() as stack:
        for shift in sorted([*range(13)] * 3):
            head = b"POST /tokenize HTTP/1.1\r\ncontent-length: %d\r\n\r\n" % (BODY.size >> shift)
            stack.enter_context(connect(frontend)).sendall(head)
        reply = frontend.http.post("/tokenize", json={"prompt": "cat " * 6000}, timeout=30)
        assert reply.json()["count"] >= 6000


def test_too_many_ids_are_refused_on_the_client_socket(frontend):
    ids = [5] * (BODY.values + 1)
    with frontend.dial() as raw:
        for message in Detokenize(300, ids), Generate(301, [ids], [SamplingParams()], False):
            raw.send(message)
            failure = raw.receive()
            assert (failure.call, failure.code) == (message.call, "request_too_large")


def test_a_cancel_does_not_overtake_its_large_call(frontend):
    with frontend.dial() as raw:
        raw.send(Generate(7, [[5] * 2_000_000], [SamplingParams(truncate_prompt_tokens=3)], False))
        raw.send(Cancel(7))
        assert [piece.finish_reason for piece in raw.receive().pieces] == ["abort"]
    request = frontend.expect(Submit)
    assert frontend.receive() == Abort([request.id])


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_an_echo_too_large_to_hold_is_refused_before_it_runs(frontend, max_tokens):
    body = {"prompt": ["-" * 64 * 200] * 27, "n": 4096, "echo": True, "max_tokens": max_tokens}
    reply = frontend.http.post(COMPLETIONS, json=body)
    assert (reply.status_code, reply.json()["error"]["code"]) == (400, "reply_too_large")
    assert "x-request-id" in reply.headers and not frontend.pending(100)


def test_many_choices_come_whole_and_in_order_or_streamed(frontend):
    prompts = [f"prompt {number}" for number in range(1500)]
    body = {"prompt": prompts, "n": 2, "echo": True, "max_tokens": 0}
    expected = [(index, prompts[index // 2]) for index in range(3000)]
    whole = frontend.http.post(COMPLETIONS, json=body).json()["choices"]
    chunks = events(frontend.http.post(COMPLETIONS, json=body | {"stream": True}).text)
    for choices in whole, [chunk["choices"][0] for chunk in chunks]:
        assert [(choice["index"], choice["text"]) for choice in choices] == expected


def test_choices_stop_being_started_when_their_client_leaves(frontend):
    with closing(http.client.HTTPConnection("127.0.0.1", frontend.port)) as connection:
        connection.request("POST", COMPLETIONS, json.dumps({"prompt": [[5]] * 8, "n": 4096}))
        ids = [frontend.expect(Submit).id]
    while isinstance(message := frontend.receive(), Submit):
        ids.append(message.id)
    assert message == Abort(ids)
    assert not frontend.pending(100)


def test_500_tools_and_a_text_full_of_json_are_served(frontend):
    tools = [{"type": "function", "function": {"name": f"tool_{n}"}} for n in range(500)]
    messages = [{"role": "user", "content": "Hi", "unused": '[{"a",' * BODY.objects}]
    reply = frontend.http.post("/tokenize", json={"messages": messages, "tools": tools})
    assert "tool_499" in frontend.http.post("/detokenize", json=reply.json()).json()["prompt"]


def test_a_million_token_ids_are_served(frontend):
    ids = [5] * 999_997 + [6, 7, 8]
    body = {"prompt": ids, "truncate_prompt_tokens": 3, "max_tokens": 0, "return_token_ids": True}
    [choice] = frontend.http.post(COMPLETIONS, json=body).json()["choices"]
    assert choice["prompt_token_ids"] == [6, 7, 8]


def test_an_error_does_not_quote_a_whole_request(frontend):
    reply = frontend.http.post("/tokenize", json={"messages": [{"role": "r" * 100_000}]})
    assert reply.status_code == 400 and len(reply.text) < 10_000 and "the roles are" in reply.text


def test_endless_pipelining_closes_the_connection(frontend):
    with connect(frontend) as connection, connection.makefile("rb") as reader:
        connection.sendall(b"GET /live HTTP/1.1\r\n\r\n" * 2 * MAX_PIPELINED)
        assert reader.read().endswith(b"requests are pipelined.")
