"""Tests how Harmony replies are parsed, and what the worker's masks let the model write."""

import json
import random

import jsonschema
import pytest

from headrace import Chat, StructuredOutputs
from headrace.errors import InvalidRequestError
from headrace.frontend.formats.harmony.channels import MAX_HEADER
from headrace.frontend.formats.harmony.tags import MARKS, Tag
from headrace.frontend.parsing.toolset import MAX_TOOLS
from tests.frontend.pipeline import HELLO, parse, parse_with_every_cut
from tests.frontend.walker import Walker
from tests.support.templates import BELL, tool

NEXT = "<|end|><|start|>assistant"
ANALYSIS, COMMENTARY, FINAL = (
    f"<|channel|>{name}<|message|>" for name in ("analysis", "commentary", "final")
)
THOUGHT = f"{ANALYSIS}Hm.{NEXT}"
CALL_HEADERS = [
    "<|channel|>commentary to=functions.note <|constrain|>json<|message|>",
    "<|channel|>commentary to=functions.note<|constrain|>json<|message|>",
    "<|channel|>commentary to=functions.note<|message|>",
    " to=functions.note<|channel|>commentary json<|message|>",
]
ARGUMENTS = '{"text":"é"}'
NOTE = tool("note", text={"type": "string", "maxLength": 5})
STRICT = [tool("note", True, text={"type": "string", "maxLength": 5}), tool("note_all", True)]
SCHEMAS = {each["function"]["name"]: each["function"]["parameters"] for each in STRICT}
NUMBER = StructuredOutputs(json={"type": "integer", "minimum": 1, "maximum": 9})
PHRASES = [*Tag, *CALL_HEADERS, NEXT, ANALYSIS, COMMENTARY, FINAL, "analysis", "to=", *' \n"{}é']
PHRASES += [header.replace("note", "note_all") for header in CALL_HEADERS]


def marked(text):
    """Returns the text as the parser sees it if each tag is a token."""
    for tag, mark in MARKS.items():
        text = text.replace(tag, mark)
    return text


@pytest.fixture(scope="module")
def model(harmony):
    """Plays the model, with a liking for Harmony's tags and headers."""
    walker = Walker(harmony)
    phrases = [*map(harmony.encode, PHRASES)]
    walker._encoded = lambda _: phrases
    return walker


@pytest.mark.parametrize(
    "header",
    [
        *CALL_HEADERS,
        "<|channel|>analysis to=functions.note code<|message|>",
        "<|channel|>commentary to=functions.note<|channel|>commentary<|message|>",
        "<|channel|>commentary to=assistant<|channel|>commentary to=note<|message|>",
        "<|channel|>commentary to=functions.note ",
    ],
)
def test_a_call_is_a_message_with_a_recipient(harmony, header):
    job = harmony.job(None, Chat(HELLO, tools=[NOTE]))
    reply = marked(f"{THOUGHT}{COMMENTARY}Wait.{NEXT}{header}{ARGUMENTS}")
    assert parse_with_every_cut(job, reply) == ("Hm.", "Wait.", [("note", ARGUMENTS)])
    assert parse_with_every_cut(job, marked(header)) == ("", "", [("note", "{}")])


@pytest.mark.parametrize(
    ("reply", "reasoning", "text"),
    [
        (f"{THOUGHT}{FINAL} Yes \n", "Hm.", " Yes \n"),
        (f"{THOUGHT}{THOUGHT}{COMMENTARY}A{NEXT}{FINAL}B<|return|>", "Hm.\n\nHm.", "A\n\nB"),
        ("<|channel|>final <|constrain|>json<|message|>{}", "", "{}"),
        (f"{ANALYSIS}Hm.{FINAL}Yes", "Hm.", "Yes"),
        (f"{THOUGHT}<|channel|>final Yes", "Hm.", "Yes"),
        (f"<|channel|>analysis We see{NEXT}<|channel|>??<|message|>Yes", "We see", "Yes"),
        ("<|channel|>analysis to=python code<|message|>1 + 1", "1 + 1", ""),
        ("to", "", "to"),
        (" toast", "", " toast"),
    ],
)
def test_messages_go_by_their_channel(harmony, reply, reasoning, text):
    job = harmony.job(None, Chat(HELLO))
    assert parse_with_every_cut(job, marked(reply)) == (reasoning, text, [])


def test_a_header_without_an_end_is_not_held_for_ever(harmony):
    words = "x" * MAX_HEADER
    job = harmony.job(None, Chat(HELLO))
    assert parse(job, marked(f"<|channel|>final {words}"), truncated=True) == ("", words, [])


def test_no_markup_shows_wherever_a_reply_is_cut_short(harmony):
    job = harmony.job(None, Chat(HELLO, tools=[NOTE]))
    reply = marked(f"{THOUGHT}{COMMENTARY}Wait.{NEXT}{CALL_HEADERS[0]}{ARGUMENTS}")
    for length in range(len(reply)):
        reasoning, text, calls = parse(job, [reply[:length]], truncated=True)
        assert "Hm.".startswith(reasoning)
        assert "Wait.".startswith(text)
        assert all(name == "note" and ARGUMENTS.startswith(part) for name, part in calls)


@pytest.mark.parametrize("fields", [{}, {"tools": [NOTE]}])
def test_any_cutting_of_any_reply_parses_alike(harmony, fields):
    job = harmony.job(None, Chat(HELLO, **fields), stop=["é\n"])
    phrases = [*map(marked, PHRASES), "Hm", "t", "x" * (MAX_HEADER - 30)]
    seen = set()
    for seed in range(600):
        rng = random.Random(seed)
        reply, truncated = "".join(rng.choices(phrases, k=rng.randint(1, 16))), rng.random() < 0.3
        whole = parse(job, [reply], truncated)
        cuts = sorted(rng.choices(range(len(reply) + 1), k=rng.randint(1, 30)))
        pieces = [reply[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
        assert parse(job, pieces, truncated) == whole, seed
        json.dumps(whole, ensure_ascii=False).encode()  # A mark would fail to encode.
        seen |= {index for index, part in enumerate(whole) if part}
    assert seen == ({0, 1, 2} if fields else {0, 1})


@pytest.mark.parametrize("skip", [True, False])
def test_only_tokens_are_tags_and_only_reasoning_is_counted(harmony, skip):
    job = harmony.job(None, Chat(HELLO), skip_special_tokens=skip, stop=["Hm", "!"])
    spelt = [token for char in "<|end|>" for token in harmony.encode(char)]
    thought = [*harmony.encode("Hm 🦜"), *spelt]
    ending = harmony.encode(f"{NEXT}{FINAL}A<|startoftext|>B!C")
    reply = harmony.complete(job, [*harmony.encode(ANALYSIS), *thought, *ending])
    assert (reply.reasoning, reply.reasoning_tokens) == ("Hm 🦜<|end|>", len(thought))
    assert (reply.text, reply.stop_reason) == ("AB" if skip else "A<|startoftext|>B", "!")


def test_a_call_ends_the_reply_and_the_end_of_a_message_does_not(harmony):
    sampling = harmony.job(None, Chat(HELLO, tools=[NOTE])).sampling
    assert sorted(sampling.stop_token_ids) == harmony.encode("<|return|><|call|>")
    assert (sampling.grammar, sampling.thinking) == (None, None)


@pytest.mark.parametrize("thought", ["", THOUGHT])
@pytest.mark.parametrize("header", CALL_HEADERS)
def test_the_grammar_allows_the_headers_that_the_model_writes(model, thought, header):
    job = model.pipeline.job(None, Chat(HELLO, tools=STRICT))
    assert model.accepts(job, thought + header + ARGUMENTS)
    assert model.accepts(job, f"{thought}{COMMENTARY}Wait.{NEXT}{header}{ARGUMENTS}")
    assert model.accepts(job, f"{thought}{FINAL}Yes")
    assert not model.accepts(job, thought + header + "{}")
    assert not model.accepts(job, thought + header.replace("note", "other") + ARGUMENTS)


def allowed(mode):
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": [tool("note")]}}


@pytest.mark.parametrize(
    ("choice", "constraint", "expected"),
    [
        ("auto", None, {"note", "note_all", None}),
        ("auto", NUMBER, {"note", "note_all", None}),
        ("required", None, {"note", "note_all"}),
        (tool("note_all"), None, {"note_all"}),
        (allowed("auto"), None, {"note", None}),
        (allowed("required"), None, {"note"}),
        ("none", None, {None}),
        ("none", NUMBER, {None}),
    ],
)
def test_random_replies_keep_to_the_tool_choice_and_schemas(model, choice, constraint, expected):
    chat = Chat(HELLO, tools=STRICT, tool_choice=choice)
    replies = model.replies(model.pipeline.job(None, chat, structured_outputs=constraint), 50)
    assert {reply.tool_calls[0].name if reply.tool_calls else None for reply in replies} == expected
    assert {bool(reply.reasoning) for reply in replies} == {True, False}
    for reply in replies:
        if reply.tool_calls:
            [call] = reply.tool_calls
            jsonschema.validate(json.loads(call.arguments), SCHEMAS[call.name])
            assert reply.finish_reason == "tool_calls"
            assert not reply.text or (None in expected and constraint is None)
        elif constraint is not None:
            assert json.loads(reply.text) in range(1, 10)


@pytest.mark.parametrize("budget", [0, 3])
@pytest.mark.parametrize("tools", [None, [NOTE, BELL]])
def test_a_budget_bounds_all_the_reasoning(model, budget, tools):
    job = model.pipeline.job(None, Chat(HELLO, tools=tools), thinking_token_budget=budget)
    replies = model.replies(job, 30, ANALYSIS)
    assert max(reply.reasoning_tokens for reply in replies) == budget
    assert any(reply.text for reply in replies)
    assert any(reply.tool_calls for reply in replies) == bool(tools)


@pytest.mark.parametrize("start", ["It is ", "It ends in <|start|>assistant"])
def test_a_continued_answer_is_text_and_can_be_constrained(model, start):
    harmony, messages = model.pipeline, [*HELLO, {"role": "assistant", "content": start}]
    fields = {"continue_final_message": True, "add_generation_prompt": False}
    job = harmony.job(None, Chat(messages, **fields))
    assert parse_with_every_cut(job, " to=4") == ("", " to=4", [])
    job = harmony.job(None, Chat(messages, **fields), structured_outputs=NUMBER)
    assert {int(reply.text) for reply in model.replies(job)} <= set(range(1, 10))
    with pytest.raises(InvalidRequestError, match="tool_choice cannot require a call"):
        harmony.job(None, Chat(messages, tools=STRICT, tool_choice="required", **fields))


@pytest.mark.parametrize(
    ("spec", "good", "bad"),
    [
        ({"regex": "[a-z ]*"}, ["", " json", "final"], "A"),
        ({"choice": ["a", "a b"]}, ["a", "a b"], "a "),
        ({"grammar": 'start: "a"+\n%ignore " "'}, ["a a"], "b"),
        ({"json_object": True}, ['{"a": 1}'], "1"),
    ],
)
def test_every_kind_of_constraint_applies_to_the_final_channel(model, spec, good, bad):
    job = model.pipeline.job(None, Chat(HELLO), structured_outputs=StructuredOutputs(**spec))
    for header in FINAL, f"{THOUGHT}<|channel|>final <|constrain|>json<|message|>":
        assert all(model.accepts(job, header + text) for text in good)
        assert not model.accepts(job, header + bad)
    assert not model.accepts(job, good[-1])


def test_the_most_tools_stay_within_the_grammars_limits(model):
    tools = [tool(f"tool{index}") for index in range(MAX_TOOLS)]
    job = model.pipeline.job(None, Chat(HELLO, tools=tools, tool_choice="required"))
    assert model.accepts(job, THOUGHT + CALL_HEADERS[0].replace("note", "tool1000") + "{}")
