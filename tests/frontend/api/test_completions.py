"""Tests /v1/completions, /v1/models and /status against a scripted scheduler."""

import base64
import json
import math
import os
import socket

import numpy as np
import pytest
from safetensors.numpy import save

from headrace.ipc.scheduler_messages import Abort, Output, Submit
from headrace.results import Logprobs
from tests.frontend.scripted import STATS, events, strict_json

CAT, DOG, EOS = 2644, 2767, 2
ROUTE = "/v1/completions"


@pytest.fixture
def post(frontend, background):
    """A function that starts a completion in the background, and returns the reply's future."""
    return lambda **body: background(frontend.http.post, ROUTE, json={"prompt": [CAT]} | body)


def test_a_whole_reply_is_in_prompt_order_and_counts_each_prompt_once(frontend, post):
    reply = post(prompt=["The river runs", [DOG]], n=2, return_token_ids=True, model="scripted")
    ids = [frontend.expect(Submit).id for _ in range(4)]
    for index, id in reversed(list(enumerate(ids))):
        frontend.emit(Output(id, 0, [CAT] * (index + 1), "length", cached_tokens=2 * (index < 2)))
    body = reply.result().json()
    assert (body["object"], body["model"]) == ("text_completion", "scripted")
    assert [choice["text"] for choice in body["choices"]] == [" cat" * n for n in (1, 2, 3, 4)]
    assert body["choices"][2] == {
        "index": 2,
        "text": " cat cat cat",
        "logprobs": None,
        "finish_reason": "length",
        "token_ids": [CAT] * 3,
        "prompt_token_ids": [DOG],
    }
    assert body["usage"] == {
        "prompt_tokens": 4,
        "completion_tokens": 10,
        "total_tokens": 14,
        "prompt_tokens_details": {"cached_tokens": 2},
    }


def test_each_token_is_a_chunk_even_without_text(frontend):
    options = {"include_usage": "true", "continuous_usage_stats": True}
    body = {"prompt": [CAT], "stream": True, "stop": "cats", "stream_options": options}
    with frontend.http.stream("POST", ROUTE, json=body) as reply:
        assert reply.headers["content-type"].startswith("text/event-stream")
        id, lines = frontend.expect(Submit).id, filter(None, reply.iter_lines())
        frontend.emit(Output(id, 0, []))
        for offset, (token, text, reason) in enumerate(
            [(CAT, " ", None), (1, "", None), (DOG, "cat dog", None), (EOS, "", "stop")]
        ):
            frontend.emit(Output(id, offset, [token], reason))
            chunk = json.loads(next(lines).removeprefix("data: "))
            choice = {"index": 0, "text": text, "logprobs": None, "finish_reason": reason}
            assert chunk["choices"] == [choice]
            assert chunk["usage"]["completion_tokens"] == offset + 1
        usage, done = lines
    assert json.loads(usage.removeprefix("data: ")) == chunk | {"choices": []}
    assert done == "data: [DONE]"


@pytest.mark.parametrize("stream", [False, True])
def test_echoed_logprobs_cover_the_prompt_and_a_final_eos(frontend, post, stream):
    reply = post(prompt=[CAT, DOG], echo=True, logprobs=1, prompt_logprobs=3, stream=stream)
    request = frontend.answer(
        [EOS],
        "stop",
        logprobs=[Logprobs(EOS, -0.1, 1, [EOS], [-0.1])],
        prompt_logprobs=[Logprobs(DOG, -math.inf, 4, [CAT, 30, 28], [-1.0, -1.0, -1e9])],
    )
    assert request.sampling.prompt_logprobs == 3
    text = reply.result().text
    (body,) = events(text) if stream else [strict_json(text)]
    (choice,) = body["choices"]
    assert choice["text"] == " cat dog"
    assert choice["logprobs"] == {
        "tokens": [" cat", " dog", "<|im_end|>"],
        "token_logprobs": [None, -9999, -0.1],
        "top_logprobs": [None, {" cat": -1, " dog": -9999}, {"<|im_end|>": -0.1}],
        "text_offset": [0, 4, 8],
    }
    assert choice["prompt_logprobs"] == [
        None,
        {
            "2767": {"logprob": -9999, "rank": 4, "decoded_token": " dog"},
            "2644": {"logprob": -1, "rank": 1, "decoded_token": " cat"},
            "30": {"logprob": -1, "rank": 1, "decoded_token": "."},
            "28": {"logprob": -9999, "rank": 3, "decoded_token": ","},
        },
    ]


def test_logprobs_zero_means_the_sampled_token(frontend, post):
    reply = post(logprobs=0, top_k=0, return_tokens_as_token_ids=True)
    frontend.answer([CAT, DOG], logprobs=[Logprobs(t, -2.0, 3, [], []) for t in (CAT, DOG)])
    assert reply.result().json()["choices"][0]["logprobs"] == {
        "tokens": ["token_id:2644", "token_id:2767"],
        "token_logprobs": [-2, -2],
        "top_logprobs": [{"token_id:2644": -2}, {"token_id:2767": -2}],
        "text_offset": [0, 4],
    }


def test_nulls_bookkeeping_and_neutral_values_are_accepted(frontend, post):
    nulls = dict.fromkeys(["model", "n", "stop", "echo", "logprobs", "stream_options", "tools"])
    neutral = {"best_of": 1, "suffix": "", "response_format": {"type": "text"}, "length_penalty": 1}
    reply = post(user="u", metadata={"a": 1}, logit_bias={"30": -5}, **nulls, **neutral)
    assert frontend.answer([CAT]).sampling.logit_bias == {30: -5}
    assert reply.result().status_code == 200


def test_embeddings_come_in_base64(frontend, post):
    rows = np.ones((3, 576), np.float16)
    reply = post(prompt="", prompt_embeds=base64.b64encode(save({"x": rows})).decode())
    assert frontend.answer([CAT]).spans[0].data.data == rows.tobytes()
    assert reply.result().json()["usage"]["prompt_tokens"] == 3


@pytest.mark.parametrize(
    ("members", "param"),
    [
        ('"prompt": null', "prompt"),
        ('"prompt": []', "prompt"),
        ('"prompt": [1, "a"]', "prompt"),
        ('"prompt": [true]', "prompt"),
        ('"prompt": [1000000000000000000000000000000]', "prompt"),
        ('"seed": 1000000000000000000000000000000', "seed"),
        ('"temperature": 1e999', "temperature"),
        ('"top_k": 0.5', "top_k"),
        ('"logprobs": true', "logprobs"),
        ('"logprobs": -1, "echo": true', "logprobs"),
        ('"logprobs": 1, "echo": true, "prompt_logprobs": -1', "prompt_logprobs"),
        ('"logit_bias": {"cat": 1}', "logit_bias"),
        ('"best_of": 3', "best_of"),
        ('"suffix": "end"', "suffix"),
        ('"use_beam_search": true', "use_beam_search"),
        ('"stream_options": {"include_usage": []}', "stream_options"),
        ('"prompt_embeds": "AAAA"', "prompt_embeds"),
        ('"prompt": null, "prompt_embeds": "?"', "prompt_embeds"),
        ('"structured_outputs": {"ebnf": "a"}', "structured_outputs"),
        ('"response_format": {"type": "json_schema"}', "response_format"),
        (
            '"response_format": {"type": "json_object"}, "structured_outputs": {"regex": "a"}',
            "response_format",
        ),
    ],
)
def test_bad_fields_get_a_400_before_any_stream(frontend, members, param):
    reply = frontend.http.post(ROUTE, content=f'{{"stream": true, "prompt": "Hi", {members}}}')
    error = reply.json()["error"]
    assert (reply.status_code, error["type"], error["param"]) == (
        400,
        "invalid_request_error",
        param,
    )
    assert param in error["message"]


@pytest.mark.parametrize(
    "body",
    [b"", b"[]", b"{", b'{"\xff": 1}', b'{"top_p": NaN}', b'{"user":' + b"[" * 100_000],
    ids=range(6),
)
def test_a_body_that_is_no_json_object_gets_a_400(frontend, body):
    reply = frontend.http.post(ROUTE, content=body)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, None)


def test_unknown_models_routes_and_methods(frontend, post):
    replies = [post(model="other").result(), frontend.http.get("/v2"), frontend.http.get(ROUTE)]
    assert [(reply.status_code, reply.json()["error"]["code"]) for reply in replies] == [
        (404, "model_not_found"),
        (404, "route_not_found"),
        (405, "method_not_allowed"),
    ]


@pytest.mark.parametrize("stream", [False, True])
def test_a_failure_after_the_first_token_is_reported(frontend, post, stream):
    pending = post(stream=stream)
    id = frontend.expect(Submit).id
    frontend.emit(Output(id, 0, [CAT]), Output(id, 1, [], "error", error="NaN logits"))
    reply = pending.result()
    if stream:
        chunk, body = events(reply.text)
        assert chunk["choices"][0]["text"] == " cat"
    else:
        assert (reply.status_code, reply.headers["x-should-retry"]) == (500, "false")
        body = reply.json()
    assert body["error"]["message"] == "NaN logits"


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("begun", [False, True])
def test_a_disconnect_aborts_every_choice(frontend, stream, begun):
    body = json.dumps({"prompt": "Hi", "n": 4, "stream": stream})
    with socket.create_connection(("127.0.0.1", frontend.port)) as connection:
        head = f"POST {ROUTE} HTTP/1.1\r\nhost: test\r\ncontent-length: {len(body)}\r\n\r\n"
        connection.sendall((head + body).encode())
        ids = [frontend.expect(Submit).id for _ in range(4)]
        if begun:
            frontend.emit(Output(ids[0], 0, [CAT]))
    assert frontend.receive() == Abort(ids)


def test_models_and_status(frontend):
    (model,) = frontend.http.get("/v1/models").json()["data"]
    assert (model["id"], model["root"], model["max_model_len"]) == ("scripted", "scripted", 256)
    status = frontend.get_with_stats("/status").json()
    expected = {"socket": frontend.address, "device": "cpu", "logprobs_mode": "raw_logprobs"}
    assert status.items() >= (STATS | expected).items()
    assert {each["role"]: each["pid"] for each in status["processes"]} == {
        "launcher": os.getpid(),
        "frontend": frontend.process.pid,
        "scheduler": 11,
        "worker": 12,
    }
