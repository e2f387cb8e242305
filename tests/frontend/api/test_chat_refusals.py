"""Tests that bad input to a chat API gets a 4xx that names its field, and submits nothing."""

import json
import random
from concurrent.futures import wait

import pytest

from headrace.ipc.scheduler_messages import Output, Submit
from tests.frontend.chat_bodies import CHAT, CUSTOM, FLAT, MESSAGES, PLAIN, RESPONSES
from tests.frontend.pipeline import EOS, HELLO
from tests.support.templates import BELL, LAMP, tool

DEEP = json.loads("[" * 200 + "]" * 200)
LONG = [{"role": "user", "content": "cat " * 2000}]
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
BODIES = PLAIN | {"/tokenize": {"messages": HELLO}, "/detokenize": {"tokens": [1]}}
THINK_ON = {"reasoning_effort": "low"}
USE = {"type": "tool_use", "id": "a", "name": "f", "input": {}}
ADDITION = {"type": "tool_addition", "tool": {"type": "tool_reference", "name": "ls"}}
CALLED = [*HELLO, {"role": "assistant", "tool_calls": [{"function": {"name": "f"}}]}]
TRUNCATED = {"truncate_prompt_tokens": -1}
CONTINUED = {"continue_final_message": True, "add_generation_prompt": False}


def function(**fields):
    return {"type": "function", "function": fields}


def turn(role, content, **fields):
    return [{"role": role, "content": content, **fields}]


@pytest.mark.parametrize(
    ("path", "fields", "expected_text"),
    [
        (CHAT, {"messages": None}, "required"),
        (CHAT, {"messages": []}, "empty"),
        (CHAT, {"messages": turn("usr", "Hi")}, "'usr'"),
        (CHAT, {"messages": turn("user", [IMAGE])}, "only text"),
        (CHAT, {"messages": turn("user", "Hi", tool_calls=[function(name="f")])}, "assistant"),
        (CHAT, {"messages": turn("assistant", None, tool_calls=[{"id": "a"}])}, "function"),
        (CHAT, {"messages": turn("assistant", "", function_call={})}, "function_call"),
        (CHAT, {"messages": LONG}, "This model's maximum context length is 1024 tokens"),
        (CHAT, {"messages": LONG}, "prompt is too long"),
        (CHAT, {"max_completion_tokens": 2000, **TRUNCATED}, "lower max_completion_tokens"),
        (CHAT, {"max_completion_tokens": -2}, "max_completion_tokens must"),
        (CHAT, {"top_logprobs": 60000, "logprobs": True}, "between"),
        (CHAT, {"top_logprobs": 2}, "logprobs"),
        (CHAT, {"logprobs": 3}, "bool"),
        (CHAT, {"min_tokens": 3, "allowed_token_ids": [EOS]}, "cannot be reached"),
        (CHAT, {"min_tokens": 3, "max_tokens": 2}, "exceed"),
        (CHAT, {"tool_choice": "required", "tools": []}, "at least one"),
        (CHAT, {"tool_choice": function(name="other"), "tools": [LAMP]}, "'other'"),
        (CHAT, {"tool_choice": "any", "tools": [LAMP]}, "'any'"),
        (CHAT, {"tool_choice": {"type": "custom"}, "tools": [LAMP]}, "'custom'"),
        (CHAT, {"tools": [LAMP, LAMP]}, "repeats"),
        (CHAT, {"tools": [{"type": "custom"}]}, "'custom'"),
        (CHAT, {"tools": [function(name='a"b')]}, "name"),
        (CHAT, {"tools": [function(name="f", parameters={"type": "array"})]}, "object"),
        (CHAT, {"tools": [function(name="f", input_schema={"type": "object"})]}, "input_schema"),
        (CHAT, {"tools": [tool("f", a={"const": DEEP})]}, "nested"),
        (CHAT, {"tools": [tool("f", strict=True, a={"not": {"type": "null"}})]}, "'not'"),
        (CHAT, {"functions": [{"name": "f"}], "tools": [LAMP]}, "combined"),
        (CHAT, {"functions": [{"name": "a b"}]}, "functions[0] must have a name"),
        (CHAT, {"function_call": {"name": "g"}, "functions": [{"name": "f"}]}, "'g'"),
        (CHAT, {"function_call": "none", "tools": [LAMP]}, "combined"),
        (CHAT, {"text": {"format": {"type": "json_object"}}}, "not supported"),
        (CHAT, {"previous_response_id": "resp_1"}, "not supported"),
        (CHAT, {"moderation": {"model": "a"}}, "not supported"),
        (CHAT, {"stop_regex": "a"}, "not supported"),
        (RESPONSES, {"output_config": {"effort": "low"}}, "not supported"),
        (RESPONSES, {"reasoning": {"enabled": False}}, "reasoning.enabled"),
        (RESPONSES, {"text": {"format": {"type": "json_object", "json_schema": LAMP}}}, "schema"),
        (MESSAGES, {"include_reasoning": False}, "not supported"),
        (CHAT, {"safe_prompt": True}, "unless it is false"),
        (CHAT, {"grammar": 'root ::= "a"'}, "not supported"),
        (CHAT, {"guided_choice": ["a"], "guided_regex": "a"}, "combined"),
        (CHAT, {"structured_outputs": {"regex": "a", "whitespace_pattern": " "}}, "whitespace"),
        (CHAT, {"response_format": {"type": "text", "schema": {}}}, "schema"),
        (CHAT, {"tools": [{"type": "web_search"}]}, "web_search"),
        (MESSAGES, {"enable_thinking": False}, "not supported"),
        (MESSAGES, {"messages": turn("user", [{}] * 70_000)}, "at most 65536"),
        (MESSAGES, {"guided_choice": ["a"]}, "not supported"),
        (MESSAGES, {"tools": [{"type": "web_search_20250305", "name": "s"}]}, "web_search"),
        (MESSAGES, {"messages": [*HELLO, *turn("system", [ADDITION])]}, "'ls'"),
        (CHAT, {"modalities": ["audio"]}, "not supported"),
        (CHAT, {"messages": [{"role": "user", "content": "Hi", "images": ["AA=="]}]}, "image_url"),
        (CHAT, {"echo": True}, "not supported"),
        (CHAT, {"reasoning_effort": "huge"}, "'huge'"),
        (CHAT, {"thinking_token_budget": -1}, "between"),
        (CHAT, {"allowed_token_ids": [5], **THINK_ON}, "end the model's thinking"),
        (CHAT, {"bad_words": ["think"], **THINK_ON}, "end the model's thinking"),
        (CHAT, {"chat_template_kwargs": {"tokenize": True}}, "tokenize"),
        (RESPONSES, {"previous_response_id": "resp_1"}, "not stored"),
        (RESPONSES, {"conversation": "conv_1"}, "not supported"),
        (RESPONSES, {"background": True}, "not supported"),
        (RESPONSES, {"truncation": "auto"}, "not supported"),
        (RESPONSES, {"input": []}, "empty"),
        (RESPONSES, {"input": LONG}, "maximum context length"),
        (RESPONSES, {"input": [{"type": "item_reference", "id": "a"}]}, "item_reference"),
        (RESPONSES, {"input": turn("user", [{"type": "input_image"}])}, "input_image"),
        (RESPONSES, {"max_output_tokens": -2}, "max_output_tokens must"),
        (RESPONSES, {"top_logprobs": 60000}, "top_logprobs must"),
        (RESPONSES, {"tools": [{"type": "web_search"}]}, "web_search"),
        (RESPONSES, {"tools": [*FLAT, {"type": "unknown"}]}, "unknown"),
        (
            RESPONSES,
            {
                "text": {
                    "format": {
                        "type": "json_schema",
                        "strict": True,
                        "schema": {"not": {"type": "null"}},
                    }
                }
            },
            "'not'",
        ),
        (RESPONSES, {"n": 2}, "not supported"),
        (MESSAGES, {"max_tokens": None}, "required"),
        (MESSAGES, {"max_tokens": -2}, "at least"),
        (MESSAGES, {"messages": turn("user", [{"type": "image"}])}, "image"),
        (MESSAGES, {"messages": turn("user", [{"type": "thinking", "thinking": ""}])}, "thinking"),
        (MESSAGES, {"stop_sequences": [""]}, "empty"),
        (MESSAGES, {"thinking": {"type": "enabled", "budget_tokens": -1}}, "budget_tokens"),
        (MESSAGES, {"tools": [{"type": "bash_20250124", "name": "bash"}]}, "bash_20250124"),
        (MESSAGES, {"tool_choice": {"type": "tool"}, "tools": CUSTOM}, "name"),
        (MESSAGES, {"context_management": {"edits": [{"type": "compact"}]}}, "not supported"),
        (MESSAGES, {"thread": {"type": "create"}}, "stores nothing"),
        (MESSAGES, {"truncate_prompt_tokens": 5}, "not supported"),
        (MESSAGES, {"messages": [*HELLO, *turn("assistant", [USE])]}, "cannot be continued"),
        (CHAT, {"messages": CALLED, **CONTINUED}, "cannot be continued"),
        ("/tokenize", {"prompt": None, "messages": None}, "required"),
        ("/tokenize", {"messages": HELLO, "prompt": "a"}, "combined"),
        ("/detokenize", {"tokens": [49152]}, "tokens holds"),
        *(
            (path, fields, "chat_template")
            for path in (*PLAIN, "/tokenize")
            for fields in (
                {"chat_template": "hello"},
                {"chat_template_kwargs": {"chat_template": "hello"}},
            )
        ),
    ],
)
def test_refusals(thinker, path, fields, expected_text):
    stream = {"stream": True} if path in PLAIN else {}
    with thinker.http.stream("POST", path, json=BODIES[path] | stream | fields) as reply:
        assert reply.status_code == 400  # An accepted request's stream would never end.
        reply.read()
    error, field = reply.json()["error"], next(iter(fields))
    assert error["type"] == "invalid_request_error"
    assert expected_text in error["message"]
    if path == MESSAGES:
        assert (reply.json()["type"], field in error["message"]) == ("error", True)
    else:
        assert error["param"] == field


def test_a_completion_has_no_thinking_to_bound(thinker):
    reply = thinker.http.post("/v1/completions", json={"prompt": "a", "thinking_token_budget": 1})
    assert reply.json()["error"]["param"] == "thinking_token_budget"


def test_anthropics_errors_keep_their_shape(thinker):
    def refusal(**fields):
        reply = thinker.http.post(f"{MESSAGES}?beta=true", json=PLAIN[MESSAGES] | fields)
        return reply.status_code, reply.json()["error"]

    status, error = refusal(model="other")
    assert (status, error["type"]) == (404, "not_found_error")
    assert refusal(messages=LONG)[1]["message"].startswith("prompt is too long")
    reply = thinker.http.get(MESSAGES)
    assert (reply.status_code, reply.json()["type"]) == (405, "error")


CALL = {"name": "set_lamp", "arguments": "{}"}
TEXT = [{"type": "text", "text": "a"}]
DEFINED = {"type": "tool_definition", "definition": {"name": "f", "input_schema": {}}}
FULL_BODIES = {
    CHAT: {
        "messages": [
            *turn("system", TEXT),
            *turn("assistant", None, reasoning="a", tool_calls=[{"id": "a", "function": CALL}]),
            *turn("tool", "a", tool_call_id="a"),
            *turn("assistant", [{"type": "thinking", "thinking": TEXT}], function_call=CALL),
            *turn("function", [{"type": "image_url"}], name="set_lamp"),
        ],
        "tools": [LAMP, BELL],
        "tool_choice": {
            "type": "allowed_tools",
            "allowed_tools": {"mode": "auto", "tools": [LAMP]},
        },
        "response_format": {"type": "json_object"},
        "chat_template_kwargs": {"enable_thinking": True},
        "thinking_token_budget": 3,
    },
    RESPONSES: {
        "input": [
            *turn("user", TEXT, type="message"),
            {"type": "reasoning", "summary": TEXT},
            {"type": "function_call", "call_id": "a", **CALL},
            {"type": "function_call_output", "call_id": "a", "output": "a"},
        ],
        "tools": FLAT,
        "tool_choice": {"type": "allowed_tools", "mode": "required", "tools": FLAT},
        "text": {"format": {"type": "json_schema", "schema": {"type": "string"}}},
        "metadata": {"a": "a"},
    },
    MESSAGES: {
        "system": TEXT,
        "messages": [
            *turn("assistant", [{"type": "tool_use", "id": "a", "name": "f", "input": {"a": 1}}]),
            *turn("user", [{"type": "tool_result", "tool_use_id": "a", "content": TEXT}]),
            *turn("user", [{"type": "document", "source": {"type": "content", "content": TEXT}}]),
            *turn("system", [{"type": "tool_addition", "tool": DEFINED}]),
            *turn("assistant", "a"),
        ],
        "tools": [CUSTOM[1] | {"input_examples": [{"text": "a"}]}],
        "tool_choice": {"type": "tool", "name": "say"},
        "thinking": {"type": "enabled", "budget_tokens": 3},
        "context_management": {"edits": [{"keep": "all"}]},
        "max_tokens": 9,
    },
}
ODD_VALUES = [None, True, -1, 10**30, 1.5, "", "a", "\0", [], [[]], [None], {}, {"type": []}, DEEP]


def json_paths(value, path=()):
    """Yields the keys and indexes that lead to each value nested in a dict or a list."""
    children = value if isinstance(value, dict) else range(len(value))
    for key in children:
        yield (*path, key)
        if isinstance(value[key], dict | list):
            yield from json_paths(value[key], (*path, key))


@pytest.mark.parametrize("path", FULL_BODIES)
@pytest.mark.parametrize("server", ["frontend", "thinker"])
def test_no_odd_value_anywhere_gives_a_500(request, background, server, path):
    frontend, rng, statuses = request.getfixturevalue(server), random.Random(0), set()
    for *parents, key in json_paths(FULL_BODIES[path]):
        for odd in rng.sample(ODD_VALUES, 5):
            holder = body = json.loads(json.dumps(FULL_BODIES[path]))
            for parent in parents:
                holder = holder[parent]
            holder[key] = odd
            reply = background(frontend.http.post, path, json=body)
            while not wait([reply], 0.001).done:
                if frontend.pending():
                    frontend.emit(Output(frontend.expect(Submit).id, 0, [EOS], "stop"))
            assert reply.result().status_code in (200, 400), (body, reply.result().text)
            statuses.add(reply.result().status_code)
    assert statuses == {200, 400}
