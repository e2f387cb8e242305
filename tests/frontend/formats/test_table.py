"""Tests that each format is detected, and that it reads and allows what its templates write."""

import json
from typing import get_args

import pytest

from headrace import Chat, StructuredOutputs
from headrace.config.reply_formats import ReasoningParser, ToolCallParser
from headrace.frontend.formats import table
from headrace.frontend.parsing.think_tags import TAGS_BY_PARSER
from tests.frontend.pipeline import EOS, HELLO, parse_with_every_cut
from tests.support.harmony import HARMONY
from tests.support.templates import BELL, FORMATS, TOOLS, tool

STRING = {"type": "string"}
TRIP = tool(
    "plan.trip-2",
    required=["city", "days", "stops"],
    city=STRING,
    zip={"type": "string", "pattern": "^[0-9]+$"},
    days={"type": "integer"},
    by_train={"type": "boolean"},
    stops={"type": "array", "items": STRING},
    Limits={"type": "object", "properties": {"cost": {"type": "number"}, "a b": {}}},
    note={"anyOf": [STRING, {"type": "null"}]},
)
ARGUMENTS = {
    "city": 'São "Paulo",\n<b> \\ ',
    "zip": "123",
    "days": 3,
    "by_train": True,
    "stops": ["it's", "b, c"],
    "Limits": {"cost": -1.5, "a b": [{"c": None}, False]},
    "note": None,
}


def history(calls):
    """Returns a conversation in which the assistant has made these calls, and got their results."""
    made = [
        {"id": f"call_{index}", "function": {"name": name, "arguments": json.dumps(arguments)}}
        for index, (name, arguments) in enumerate(calls)
    ]
    results = [{"role": "tool", "tool_call_id": call["id"], "content": "done"} for call in made]
    return [*HELLO, {"role": "assistant", "tool_calls": made}, *results]


def test_the_flags_offer_exactly_the_names_in_the_tables():
    names = {name for entry in table.FORMATS for name in entry.names}
    assert set(get_args(ToolCallParser)) == {"auto", *names}
    assert set(get_args(ReasoningParser)) == {"auto", "none", "openai_gptoss", *TAGS_BY_PARSER}


def test_each_template_has_a_format_of_its_own_and_each_format_a_template():
    found = [type(table.find_format("auto", source)) for source in (*FORMATS.values(), HARMONY)]
    assert sorted(map(str, found)) == sorted({str(type(each.format)) for each in table.FORMATS})
    assert table.find_format("auto", "{{ messages }}") is None


@pytest.mark.parametrize(
    ("parser", "source", "expected"),
    [
        ("qwen3_coder", TOOLS, "QwenXml"),
        ("mistral", TOOLS, "MistralList"),
        ("mistral", FORMATS["mistral"], "Mistral"),
    ],
    ids=["other", "default", "variant"],
)
def test_the_flag_overrides_the_template(spelt, parser, source, expected):
    assert type(spelt.template(source, tool_call_parser=parser).call_format).__name__ == expected


@pytest.mark.parametrize("format", FORMATS)
def test_what_a_template_writes_parses_back_and_fits_the_grammar(walker, format):
    pipeline, source, tools = walker.pipeline, FORMATS[format], [TRIP, BELL]
    calls = [("plan.trip-2", ARGUMENTS), ("ring_bell", {})][: 1 if format == "llama" else 2]
    template = pipeline.template(source)
    prompt = template.render(Chat(HELLO, tools=tools))
    rendered = template.render(Chat(history(calls), tools=tools))
    assert rendered.startswith(prompt)
    text = rendered.removeprefix(prompt).partition("<|im_end|>")[0]
    for choice in ("auto", "required"):
        job = pipeline.job(source, Chat(HELLO, tools=tools, tool_choice=choice))
        reply = pipeline.complete(job, [*pipeline.encode(text), EOS])
        assert [(call.name, json.loads(call.arguments)) for call in reply.tool_calls] == calls
        assert (reply.text, reply.finish_reason) == ("", "tool_calls")
    assert walker.accepts(job, text)
    assert walker.accepts(job, template.call_format.write(calls))
    assert not walker.accepts(job, text.replace("123", "12a"))


def test_glm_may_have_line_breaks(tagged_walker):
    text = "\n<tool_call>f\n<arg_key>a</arg_key>\n<arg_value>1</arg_value>\n</tool_call>" * 2
    chat = Chat(HELLO, tools=[tool("f", a=STRING)], tool_choice="required")
    job = tagged_walker.pipeline.job(FORMATS["glm"], chat)
    assert tagged_walker.accepts(job, text)
    assert parse_with_every_cut(job, text)[2] == [("f", '{"a": "1"}')] * 2


def test_a_pythonic_string_may_lack_its_quotes(spelt_walker):
    chat = Chat(HELLO, tools=[tool("f", a=STRING, b=STRING)], tool_choice="required")
    job = spelt_walker.pipeline.job(FORMATS["pythonic"], chat)
    assert spelt_walker.accepts(job, "[f(a=New York, b=12)]")
    calls = parse_with_every_cut(job, "[f(a=Rome, Italy, b=12)]")[2]
    assert calls == [("f", '{"a": "Rome, Italy", "b": "12"}')]


@pytest.mark.parametrize(("counter", "last"), [("", 2), ("{# loop.index0 #}", 0)])
def test_kimis_history_has_its_own_ids(spelt, counter, last):
    ids = "{% for m in messages %}{{ m.tool_call_id }} {% endfor %}"
    messages = history([("f", {}), ("g", {})]) + history([("f", {})])
    prompt = spelt.template(counter + ids + FORMATS["kimi"]).render(Chat(messages))
    assert prompt.split()[:3] == ["functions.f:0", "functions.g:1", f"functions.f:{last}"]


@pytest.mark.parametrize(
    "fields", [{}, {"tools": [BELL]}, {"tools": [BELL], "tool_choice": "none"}]
)
def test_functionarys_text_loses_its_header(spelt, fields):
    job = spelt.job(FORMATS["functionary"], Chat(HELLO, **fields))
    assert parse_with_every_cut(job, "all\nTry\n>>> print\n{1}") == ("", "Try\n>>> print\n{1}", [])
    assert parse_with_every_cut(job, "also") == ("", "also", [])


def test_functionarys_structured_answer_has_the_header_too(spelt_walker):
    job = spelt_walker.pipeline.job(
        FORMATS["functionary"],
        Chat(HELLO, tools=[BELL]),
        structured_outputs=StructuredOutputs(choice=["yes"]),
    )
    assert spelt_walker.accepts(job, "all\nyes")
    assert parse_with_every_cut(job, "all\nyes") == ("", "yes", [])
