"""Tests that the worker's masks and the frontend's parsers agree, on random constrained replies.

Whatever the masks allow must parse as the expected reasoning, text and valid tool calls.
"""

import json

import jsonschema
import pytest

from headrace import Chat, InvalidRequestError, StructuredOutputs
from headrace.frontend.parsing.toolset import MAX_TOOLS
from tests.frontend.pipeline import EOS, HELLO
from tests.support.templates import BELL, CHANNELS, FORMATS, LAMP, MAY_THINK, THINK, TOOLS, tool

NOTE = tool(
    "note",
    strict=True,
    required=["text", "mood", "code", "size", "place"],
    text={"type": "string"},
    author={"anyOf": [{"type": "string"}, {"type": "null"}]},
    mood={"type": "string", "enum": ["1", "glad", "glad\nand more", "", "/(ở|🦜\\"]},
    code={"type": "string", "pattern": "^[0-9]{2}$"},
    size={"type": "integer", "minimum": 1, "maximum": 9},
    place={"$ref": "#/$defs/place"},
)
NOTE["function"]["parameters"]["$defs"] = {
    "place": {"type": "array", "items": {"type": "string", "maxLength": 20}, "maxItems": 2}
}
NOTE_ALL = tool("note_all", strict=True)
VALIDATORS = {
    each["function"]["name"]: jsonschema.Draft202012Validator(each["function"]["parameters"])
    for each in (LAMP, BELL, NOTE, NOTE_ALL)
}
# The formats that stand for the others of their kind in the longer tests.
KINDS = ["hermes", "xml", "llama", "mistral_list", "mistral"]


def validated_call_names(replies):
    """Validates every call against its tool's schema, and returns the names that were called."""
    calls = [call for reply in replies for call in reply.tool_calls]
    for call in calls:
        VALIDATORS[call.name].validate(json.loads(call.arguments))
    return {call.name for call in calls}


@pytest.mark.parametrize("format", KINDS)
def test_required_calls_validate(walker, format):
    chat = Chat(HELLO, tools=[LAMP, NOTE, NOTE_ALL], tool_choice="required")
    replies = walker.replies(walker.pipeline.job(FORMATS[format], chat), 16)
    assert {(reply.text, reply.finish_reason) for reply in replies} == {("", "tool_calls")}
    assert len(validated_call_names(replies)) > 1
    assert max(len(reply.tool_calls) for reply in replies) > 1


@pytest.mark.parametrize("format", KINDS)
def test_a_named_tool_is_called_once(walker, format):
    chat = Chat(HELLO, tools=[LAMP, NOTE], tool_choice=tool("note"))
    replies = walker.replies(walker.pipeline.job(FORMATS[format], chat))
    assert validated_call_names(replies) == {"note"}
    assert {(reply.text, len(reply.tool_calls)) for reply in replies} == {("", 1)}


@pytest.mark.parametrize("parallel", [True, False])
@pytest.mark.parametrize("format", KINDS)
@pytest.mark.slow
def test_strict_calls_validate_when_the_model_may_choose(walker, format, parallel):
    chat = Chat(HELLO, tools=[NOTE, NOTE_ALL], parallel_tool_calls=parallel)
    replies = walker.replies(walker.pipeline.job(FORMATS[format], chat), 80)
    assert validated_call_names(replies)
    assert any(reply.text and not reply.tool_calls for reply in replies)
    assert parallel or max(len(reply.tool_calls) for reply in replies) == 1


@pytest.mark.parametrize("format", KINDS)
def test_a_reply_either_calls_or_fits_its_schema(walker, format):
    chat, schema = Chat(HELLO, tools=[NOTE_ALL]), {"type": "string"}
    job = walker.pipeline.job(
        FORMATS[format], chat, structured_outputs=StructuredOutputs(json=schema)
    )
    replies = walker.replies(job, 20)
    assert validated_call_names(replies) == {"note_all"}
    assert {type(json.loads(reply.text)) for reply in replies if not reply.tool_calls} == {str}


def test_tools_are_strict_where_possible_if_the_template_lacks_them(walker):
    job = walker.pipeline.job(None, Chat(HELLO, tools=[LAMP, BELL]))
    assert validated_call_names(walker.replies(job, 20)) == {"set_lamp", "ring_bell"}
    job = walker.pipeline.job(None, Chat(HELLO, tools=[tool("odd", a={"not": {"type": "null"}})]))
    assert {call.name for reply in walker.replies(job, 20) for call in reply.tool_calls} == {"odd"}


def test_allowed_tools_narrow_the_calls(walker):
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [BELL]}}
    job = walker.pipeline.job(TOOLS, Chat(HELLO, tools=[LAMP, BELL], tool_choice=choice))
    assert validated_call_names(walker.replies(job)) == {"ring_bell"}


def test_hundreds_of_tools_are_enforced(walker):
    tools = [tool(f"tool{i}", size={"type": "integer", "maximum": i}) for i in range(300)]
    chat = Chat(HELLO, tools=tools, tool_choice="required", parallel_tool_calls=False)
    for reply in walker.replies(walker.pipeline.job(TOOLS, chat), 2):
        [call] = reply.tool_calls
        assert json.loads(call.arguments)["size"] <= int(call.name.removeprefix("tool"))


@pytest.mark.parametrize("format", KINDS)
def test_long_lists_stay_within_the_parsers_limits(walker, format):
    options = [f"v{i}" for i in range(5000)]
    for tools in (
        [tool(f"tool{i}") for i in range(MAX_TOOLS)],
        [tool("pick", one={"type": "string", "enum": options})],
    ):
        chat = Chat(HELLO, tools=tools, tool_choice="required", parallel_tool_calls=False)
        for reply in walker.replies(walker.pipeline.job(FORMATS[format], chat), 2):
            assert set(json.loads(reply.tool_calls[0].arguments).values()) <= set(options)


THINKERS = [
    (THINK, "auto"),
    (MAY_THINK, "auto"),
    (FORMATS["mistral"], "mistral"),
    (CHANNELS, "auto"),
]
THINKING = Chat(HELLO, chat_template_kwargs={"enable_thinking": True})


@pytest.mark.parametrize("budget", [None, 0, 5])
@pytest.mark.parametrize(
    ("template", "parser"), THINKERS, ids=["opened", "unopened", "mistral", "gemma"]
)
def test_a_grammar_constrains_exactly_the_answer(walker, template, parser, budget):
    answers = ["\n up", "<thin", "[TH", '"down"']
    constraint = StructuredOutputs(choice=answers)
    job = walker.pipeline.job(
        template, THINKING, parser, structured_outputs=constraint, thinking_token_budget=budget
    )
    replies = walker.replies(job, 40)
    assert {reply.text for reply in replies} <= set(answers)
    assert any(reply.reasoning for reply in replies) == (budget != 0)
    if budget is not None:
        assert max(reply.reasoning_tokens for reply in replies) == budget


@pytest.mark.parametrize("template", [THINK, MAY_THINK], ids=["opened", "unopened"])
def test_a_required_call_waits_for_the_thinking(walker, template):
    chat = Chat(HELLO, tools=[LAMP], tool_choice="required", reasoning_effort="high")
    replies = walker.replies(walker.pipeline.job(template, chat), 20)
    assert validated_call_names(replies) == {"set_lamp"}
    assert {(reply.text, reply.finish_reason) for reply in replies} == {("", "tool_calls")}
    assert any(reply.reasoning for reply in replies)


@pytest.mark.parametrize("thought", ["one two three", "one two<", "a 🦜"])
def test_a_budget_closes_the_block_and_leaves_the_answer_free(walker, thought):
    pipeline = walker.pipeline
    tokens = pipeline.encode(thought)[:3]
    job = pipeline.job(THINK, THINKING, thinking_token_budget=3)
    assert walker.allowed(job, tokens[:2]).all()
    while (allowed := walker.allowed(job, tokens)).sum() == 1:
        tokens.append(int(allowed.argmax()))
    assert allowed.all()
    assert b"".join(map(pipeline.vocabulary.bytes_of, tokens)).endswith(b"</think>\n\n")
    reply = pipeline.complete(job, [*tokens, *pipeline.encode("Yes"), EOS])
    assert (reply.text, reply.reasoning[:1]) == ("Yes", thought[0])
    assert 2 <= reply.reasoning_tokens <= 3


def odd(parameters, strict=None):
    function = {"name": "odd", "parameters": parameters, "strict": strict}
    return [LAMP, {"type": "function", "function": function}]


@pytest.mark.parametrize(
    ("format", "parameters", "reason"),
    [
        ("hermes", {"properties": {"a": False}, "required": ["a"]}, "cannot be enforced"),
        ("xml", {"properties": {"a": False}, "required": ["a"]}, "cannot be enforced"),
        ("gemma", {"properties": {"a": False}, "required": ["a"]}, "cannot be enforced"),
        ("xml", {"properties": {"a>b": {}}}, "'a>b'"),
        ("pythonic", {"properties": {"a b": {}}}, "'a b'"),
    ],
)
def test_a_schema_that_cannot_be_written_is_refused_by_name(spelt, format, parameters, reason):
    assert spelt.job(FORMATS[format], Chat(HELLO, tools=odd(parameters))).sampling.grammar is None
    with pytest.raises(InvalidRequestError, match=f"(?s)(?=.*'odd').*{reason}") as refused:
        spelt.job(FORMATS[format], Chat(HELLO, tools=odd(parameters), tool_choice="required"))
    assert refused.value.param == "tools"


@pytest.mark.parametrize(
    ("format", "parameters", "pointer"),
    [
        ("hermes", {"properties": {"a": {"not": {"type": "null"}}}}, "/properties/a/not"),
        ("hermes", {"properties": {"a": {"pattern": "[a-"}}}, "/properties/a/pattern"),
        ("xml", {"properties": 3}, "/properties"),
        ("xml", {"maxProperties": 1}, "/maxProperties"),
        ("gemma", {"properties": {"a": {"const": [1]}}}, "/properties/a/const"),
    ],
)
def test_an_unenforced_keyword_is_refused_if_strict_and_else_named(
    spelt, format, parameters, pointer
):
    job = spelt.job(FORMATS[format], Chat(HELLO, tools=odd(parameters), tool_choice="required"))
    assert job.markup.calls.unenforced == (f"odd#{pointer}",)
    with pytest.raises(InvalidRequestError, match=f"'odd'.*'{pointer.split('/')[-1]}'") as refused:
        spelt.job(FORMATS[format], Chat(HELLO, tools=odd(parameters, strict=True)))
    assert refused.value.param == "tools"
