"""Tests a whole turn of gpt-oss, with a tool call, on each chat API and in the client library."""

import anthropic
import openai
import pytest

from headrace import Client
from tests.frontend.chat_bodies import CUSTOM, FLAT, SAY
from tests.frontend.pipeline import HELLO
from tests.frontend.scripted import ScriptedFrontend

pytestmark = pytest.mark.slow

NEXT = "<|end|><|start|>assistant"
ARGUMENTS = '{"text":"Hi"}'
LEAD = f"<|channel|>analysis<|message|>Hm.{NEXT}<|channel|>commentary<|message|>Wait.{NEXT}"
CALL = (
    f"{LEAD}<|channel|>commentary to=functions.say <|constrain|>json<|message|>{ARGUMENTS}<|call|>"
)
ANSWER = f"<|channel|>analysis<|message|>So.{NEXT}<|channel|>final<|message|>Done.<|return|>"
RESULT = "<|end|> said"
HISTORY = (
    f"<|start|>user<|message|>Hello{NEXT}{LEAD} to=functions.say<|channel|>commentary json"
    f"<|message|>{ARGUMENTS}<|call|><|start|>functions.say to=assistant<|channel|>commentary"
    f"<|message|>{RESULT}{NEXT}"
)


@pytest.fixture(scope="module")
def server(harmony_model):
    flags = {"tool_call_parser": "openai", "reasoning_parser": "openai_gptoss"}
    with ScriptedFrontend(harmony_model, **flags) as frontend:
        yield frontend.become_ready(2048)
        assert "Traceback" not in frontend.log.read_text()


@pytest.fixture
def play(server, harmony, background):
    """Makes a call while the model writes `reply`. An answer's prompt must hold the history."""

    def run(reply, call):
        result = background(call)
        tokens = server.replay(harmony.encode(reply)).prompt
        prompt = "".join(harmony.vocabulary.texts[token] for token in tokens)
        assert "\nReasoning: low\n" in prompt
        assert "type say = (_: {\ntext: string,\n}) => any;" in prompt
        if reply == ANSWER:
            assert prompt.endswith(HISTORY)
            assert tokens.count(*harmony.encode("<|end|>")) == prompt.count("<|end|>") - 1
        return result.result()

    return run


@pytest.fixture(scope="module")
def sdk(server):
    with openai.OpenAI(base_url=f"http://127.0.0.1:{server.port}/v1", api_key="key") as client:
        yield client


def streamed(stream, method):
    with stream as events:
        return getattr(events, method)()


def test_chat_completions(play, sdk):
    api = sdk.chat.completions
    fields = {"model": "scripted", "tools": [SAY], "reasoning_effort": "low"}
    first = play(CALL, lambda: api.create(messages=HELLO, **fields))
    message, [call] = first.choices[0].message, first.choices[0].message.tool_calls
    assert (message.reasoning, message.content) == ("Hm.", "Wait.")
    assert (call.function.arguments, first.choices[0].finish_reason) == (ARGUMENTS, "tool_calls")
    assert first.usage.completion_tokens_details.reasoning_tokens == 3
    messages = [*HELLO, message, {"role": "tool", "tool_call_id": call.id, "content": RESULT}]
    chunks = play(ANSWER, lambda: list(api.create(messages=messages, stream=True, **fields)))
    deltas = [chunk.choices[0].delta for chunk in chunks]
    assert "".join(getattr(delta, "reasoning", "") for delta in deltas) == "So."
    assert "".join(delta.content or "" for delta in deltas) == "Done."
    assert chunks[-1].choices[0].finish_reason == "stop"


def test_responses(play, sdk):
    fields = {"model": "scripted", "tools": FLAT, "reasoning": {"effort": "low"}}
    stream = sdk.responses.stream(input="Hello", **fields)
    first = play(CALL, lambda: streamed(stream, "get_final_response"))
    thought, _, call = first.output
    assert (thought.content[0].text, first.output_text) == ("Hm.", "Wait.")
    assert (call.name, call.arguments) == ("say", ARGUMENTS)
    fields["input"] = [{"type": "function_call_output", "call_id": call.call_id, "output": RESULT}]
    second = play(ANSWER, lambda: sdk.responses.create(previous_response_id=first.id, **fields))
    assert (second.output_text, second.usage.output_tokens_details.reasoning_tokens) == ("Done.", 3)


def test_messages(play, server):
    fields = {"model": "scripted", "tools": CUSTOM, "max_tokens": 99}
    fields["output_config"] = {"effort": "low"}
    with anthropic.Anthropic(base_url=f"http://127.0.0.1:{server.port}", api_key="key") as client:
        stream = client.messages.stream(messages=HELLO, **fields)
        first = play(CALL, lambda: streamed(stream, "get_final_message"))
        thought, text, call = first.content
        assert (thought.thinking, text.text, call.input) == ("Hm.", "Wait.", {"text": "Hi"})
        result = {"type": "tool_result", "tool_use_id": call.id, "content": RESULT}
        messages = [*HELLO, {"role": "assistant", "content": first.content}]
        messages.append({"role": "user", "content": [result]})
        second = play(ANSWER, lambda: client.messages.create(messages=messages, **fields))
    assert second.content[1].text == "Done."
    assert (first.stop_reason, second.stop_reason) == ("tool_use", "end_turn")


def test_the_client_library(play, server):
    with Client(server.address) as client:
        reply = play(CALL, lambda: client.chat(HELLO, tools=[SAY], reasoning_effort="low"))
    assert (reply.reasoning, reply.reasoning_tokens, reply.text) == ("Hm.", 3, "Wait.")
    assert [(call.name, call.arguments) for call in reply.tool_calls] == [("say", ARGUMENTS)]
