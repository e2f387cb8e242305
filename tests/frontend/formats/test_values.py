"""Tests the formats that do not write JSON: how they read a value, and what they allow."""

import json
import os

import jsonschema
import pytest

from headrace import Chat
from tests.frontend.pipeline import HELLO, parse, parse_with_every_cut
from tests.support.templates import FORMATS, tool

SEEDS = int(os.environ.get("HEADRACE_TEST_SEEDS", "4"))
STRING, NULL = {"type": "string"}, {"type": "null"}
DEFINITIONS = {
    "text": STRING,
    "tree": {
        "type": "object",
        "properties": {
            "below": {"type": "array", "items": {"$ref": "#/$defs/tree"}, "maxItems": 2}
        },
        "additionalProperties": False,
    },
}


def job_for(pipeline, format, choice="auto", strict=None, **properties):
    declared = tool("f", strict, **properties)
    declared["function"]["parameters"]["$defs"] = DEFINITIONS
    return pipeline.job(FORMATS[format], Chat(HELLO, tools=[declared], tool_choice=choice))


def xml(value):
    parameter = f"<parameter=x>\n{value}\n</parameter>"
    return f"<tool_call>\n<function=f>\n{parameter}\n</function>\n</tool_call>"


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"$ref": "#/$defs/text"}, "123", "123"),
        ({"oneOf": [STRING]}, "123", "123"),
        ({"allOf": [STRING]}, "123", "123"),
        ({"enum": ["123"]}, "123", "123"),
        ({"const": "123"}, "123", "123"),
        (STRING | {"minLength": 1}, '"a"', '"a"'),
        (STRING | {"minLength": 1}, "a", "a"),
        (STRING | {"format": "uri"}, "https://example.com/a?b", "https://example.com/a?b"),
        (STRING | {"nullable": True, "maxLength": 9}, "None", None),
        ({"anyOf": [STRING, NULL]}, "null\nand void", "null\nand void"),
        ({"type": "boolean"}, "True", True),
        ({"type": ["integer", "null"]}, "None", None),
        ({"type": ["integer", "string"]}, "12", 12),
        ({"type": ["integer", "string"]}, "12 Main St", "12 Main St"),
        ({"type": ["array", "string"]}, '["a"]', ["a"]),
    ],
)
def test_an_unquoted_value_is_read_and_allowed_by_its_schema(tagged_walker, schema, text, value):
    for choice in ("auto", "required"):
        job = job_for(tagged_walker.pipeline, "xml", choice, x=schema)
        assert parse(job, xml(text))[2] == [("f", json.dumps({"x": value}))]
    assert tagged_walker.accepts(job, xml(text))


@pytest.mark.parametrize(
    ("schema", "text"),
    [
        ({"const": True}, "False"),
        (STRING | {"minLength": 30}, "a\n</parameter>\n<parameter=y>\nlong enough"),
        ({"anyOf": [STRING, {"type": "integer", "minimum": 100}]}, "12"),
        ({"anyOf": [STRING, {"const": False}]}, "True"),
        ({"oneOf": [{"required": ["id"]}, {"required": ["url"]}]}, "True"),
        ({"oneOf": [{"type": ["object", "null"], "required": [key]} for key in "ab"]}, "null"),
    ],
)
def test_an_unquoted_value_that_would_be_read_as_invalid_is_not_allowed(
    tagged_walker, schema, text
):
    job = job_for(tagged_walker.pipeline, "xml", "required", x=schema)
    assert not tagged_walker.accepts(job, xml(text))


@pytest.mark.parametrize(
    ("format", "reply", "arguments"),
    [
        ("xml", xml("a").removeprefix("<tool_call>\n"), {"x": "a"}),
        ("xml", xml("a").replace("</parameter>\n", ""), {"x": "a"}),
        ("xml", "<function=f>\n<parameter=x>\na\n</function>", {"x": "a"}),
        ("xml", xml("a\n<parameter=y>\n1"), {"x": "a", "y": 1}),
        ("xml", xml("a\n<parameter=z>\n</function>"), {"x": "a\n<parameter=z>\n</function>"}),
        ("gemma", '<|tool_call>call:f{ x: a , <|"|>y<|"|>:[1,<tool_call|>', {"x": "a", "y": [1]}),
        ("gemma", "<|tool_call>call:f{y:None}<tool_call|>", {"y": None}),
        (
            "pythonic",
            "[f(x='\\x41\\ud83e\\udd9c\\q', y=(1, 2,),\n),]",
            {"x": "A🦜\\q", "y": [1, 2]},
        ),
    ],
)
def test_an_irregular_call_is_still_valid_json(spelt, format, reply, arguments):
    job = job_for(spelt, format, x=STRING, y={})
    _, text, [(_, written)] = parse_with_every_cut(job, reply)
    assert (text, json.loads(written)) == ("", arguments)


@pytest.mark.parametrize(
    ("format", "reply"),
    [
        ("xml", "Write <function=name> first."),
        ("xml", "Write <function=f> first."),
        ("glm", "Use <tool_call> tags, then </tool_call>."),
        ("minimax", "A <minimax:tool_call> block"),
        ("gemma", "<|tool_call>call: me"),
        ("pythonic", "[print(1), f()]"),
        ("pythonic", "[f, g]"),
    ],
)
def test_text_that_only_looks_like_a_call_stays_text(spelt, format, reply):
    assert parse_with_every_cut(job_for(spelt, format), reply) == ("", reply, [])


def test_deep_nesting_does_not_exhaust_the_stack(spelt):
    nested = "[" * 5000 + "]" * 5000
    reply = f"<|tool_call>call:f{{y:{nested}}}<tool_call|>"
    assert parse(job_for(spelt, "gemma"), [reply])[2] == [("f", f'{{"y": {nested}}}')]


def test_a_strict_call_without_its_first_tag_is_still_enforced(tagged_walker):
    job = job_for(tagged_walker.pipeline, "xml", strict=True, x={"enum": ["a"]})
    assert tagged_walker.accepts(job, xml("a").removeprefix("<tool_call>\n"))
    assert not tagged_walker.accepts(job, xml("b").removeprefix("<tool_call>\n"))


def pythonic_job(walker, parameters):
    tools = [{"type": "function", "function": {"name": "f", "parameters": parameters}}]
    return walker.pipeline.job(
        FORMATS["pythonic"], Chat(HELLO, tools=tools, tool_choice="required")
    )


def test_an_unquoted_pythonic_value_ends_before_an_undeclared_key(spelt_walker):
    job = pythonic_job(spelt_walker, {"additionalProperties": {"type": ["string", "null"]}})
    reply = '[f(a=None, b=x, c="y")]'
    assert spelt_walker.accepts(job, reply)
    assert parse_with_every_cut(job, reply)[2] == [("f", '{"a": null, "b": "x", "c": "y"}')]


@pytest.mark.parametrize(
    ("other_branch", "valid", "misread"),
    [
        ({"properties": {"x": {"const": 1}}}, 'x="2"', "x=2"),
        ({"additionalProperties": {"const": 1}}, "y=1", "x=1"),
        (False, "x=2", "x=\x1d"),
    ],
)
def test_a_pythonic_value_that_would_be_misread_is_not_allowed(
    spelt_walker, other_branch, valid, misread
):
    branch = {"properties": {"x": {"enum": ["2", "\x1d"]}}}
    job = pythonic_job(spelt_walker, {"anyOf": [branch, other_branch]})
    assert spelt_walker.accepts(job, f"[f({valid})]")
    assert not spelt_walker.accepts(job, f"[f({misread})]")


WALKED = {
    "type": "object",
    "$defs": DEFINITIONS,
    "properties": {
        "code": STRING | {"pattern": "^[0-9]{2}\n?$"},
        "mixed": {"anyOf": [{"enum": ["12", "None", "a'", True]}, {"const": 7}, NULL]},
        "tree": {"$ref": "#/$defs/tree"},
        "pair": {"type": "array", "prefixItems": [NULL, STRING], "items": False, "minItems": 1},
        "counts": {"type": "object", "additionalProperties": {"enum": [1, 2]}},
        "free": STRING,
    },
    "anyOf": [{"required": ["code", "tree"]}, {"required": ["mixed", "pair"]}],
}


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("choice", ["required", "auto"])
def test_whatever_the_grammar_allows_is_a_valid_call(request, format, choice):
    walker = request.getfixturevalue("spelt_walker" if choice == "auto" else "tagged_walker")
    tools = [{"type": "function", "function": {"name": "f", "parameters": WALKED, "strict": True}}]
    job = walker.pipeline.job(FORMATS[format], Chat(HELLO, tools=tools, tool_choice=choice))
    call_format, start = job.markup.calls.format, ""
    if choice == "auto":
        text = "" if call_format.untagged_start else "So."
        start = call_format.text_header + text + call_format.tags[0]
    replies = walker.replies(job, SEEDS, start)
    for reply in replies:
        assert reply.tool_calls
        assert choice == "auto" or not reply.text
        for call in reply.tool_calls:
            jsonschema.Draft202012Validator(WALKED).validate(json.loads(call.arguments))
