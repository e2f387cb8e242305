"""Builds the Lark grammar that constrains a reply's tool calls to the tools that it may call.

The format gives the rules for a call and for a block of calls. This module adds the start rule,
which says where calls may appear. The grammar allows only what `CallParser` reads back as the same
calls and text.
"""

import json
from collections.abc import Mapping
from contextlib import suppress

from headrace.errors import InvalidRequestError
from headrace.frontend.parsing.call_format import ANY_ARGUMENTS, CallFormat
from headrace.frontend.parsing.call_rules import CallRules, escape_regex
from headrace.frontend.parsing.toolset import Tool, Toolset
from headrace.frontend.structured.compile_check import find_problem, join_grammars
from headrace.frontend.structured.helpers import Grammar
from headrace.frontend.structured.schema_rules import ANY_TEXT, SchemaRules


def build_call_grammar(
    call_format: CallFormat,
    toolset: Toolset,
    answer_grammar: str | None,
    control_tokens: Mapping[str, int],
    *,
    all_schemas: bool,
) -> Grammar:
    """Returns the grammar for a reply with tools, with no limit on the work that this takes.

    `answer_grammar` is the request's structured output, which applies to a reply that calls
    nothing. `control_tokens` maps the tokens that llguidance never matches as text to their ids.
    Without `all_schemas`, a tool that is not strict takes any arguments. Raises
    `InvalidRequestError` if the tools cannot be enforced.
    """
    answer_grammar = None if toolset.required else answer_grammar
    subgrammars = []
    if answer_grammar is not None:
        subgrammars.append(json.loads(answer_grammar)["grammars"][0] | {"name": "answer"})

    def build(tools: list[Tool], lenient: bool) -> tuple[Grammar, str]:
        """Returns the grammar for these tools, and the reason if it does not compile."""
        rules = CallRules(call_format.tags)
        start = _start_rule(call_format, toolset, answer_grammar is not None, rules)
        block = call_format.block_rule(rules, toolset.parallel)
        calls, unenforced = [], []
        for tool in tools:
            root = tool.schema if tool.strict or all_schemas else ANY_ARGUMENTS
            call, pointers = _call_rule(call_format, tool, root, lenient, rules)
            calls.append(call)
            unenforced += [tool.name + pointer for pointer in pointers]
        lines = [f"start: {start}", f"block: {block}", f"TEXT: {ANY_TEXT}"]
        lines.append("call: " + "\n | ".join(calls or ['""']))

        def text(tokens: Mapping[str, int]) -> str:
            lark = "\n".join(lines + rules.render(tokens))
            return join_grammars([{"lark_grammar": lark}, *subgrammars])

        # The check uses a byte tokenizer, which lacks the model's tokens, so its tags are text.
        return Grammar(text(control_tokens), tuple(unenforced)), find_problem(text({}))

    tools = list(toolset.callable.values())
    lenient = all_schemas and not all(tool.strict for tool in tools)
    if lenient:
        # Most schemas can be enforced in full, and leniency test-compiles each one separately.
        with suppress(InvalidRequestError):
            grammar, problem = build(tools, lenient=False)
            if not problem:
                return grammar
    grammar, problem = build(tools, lenient)
    if not problem:
        return grammar
    # Try each tool alone, so that the error can name the one at fault.
    for tool in tools:
        if tool_problem := build([tool], lenient)[1]:
            raise _unenforceable(tool, tool_problem)
    raise InvalidRequestError(f"tools cannot be enforced together: {problem}", "tools")


def _start_rule(
    call_format: CallFormat, toolset: Toolset, has_answer: bool, rules: CallRules
) -> str:
    """Returns the expression that says how calls and text may be mixed."""
    if own_rule := call_format.start_rule(toolset, has_answer, rules):
        return own_rule
    start_tag, header = call_format.tags[0], rules.literal(call_format.text_header)
    tag = rules.literal(start_tag)
    calls = "block" if header else f"{tag}? block" if call_format.untagged_start else f"{tag} block"
    if toolset.parallel and call_format.block_separator is not None:
        calls += f" ({call_format.block_separator} {tag} block)*"
    if toolset.required:
        # Many templates have line breaks around the calls, and a model is at its best with them.
        return rf'/\n{{1,3}}/? {calls} "\n"?'
    if has_answer:
        return f"{calls} | {header} @answer"
    if call_format.untagged_start:
        # A text reply must not begin as a call does.
        starts = f"{escape_regex(call_format.untagged_start)}|{escape_regex(start_tag)}"
        return f"{calls} | " + rules.terminal(rf"TEXT & ~/\s*({starts})(?s:.*)/")
    text_and_calls = f"{rules.text_then(start_tag)} block"
    if call_format.inner_start:
        text_and_calls += f" | {rules.text_then(call_format.inner_start)} call"
    mixed = f"({text_and_calls})* TEXT" if toolset.parallel else f"({text_and_calls} | TEXT)"
    return f"{calls} | {header} {mixed}" if header else mixed


def _call_rule(
    call_format: CallFormat, tool: Tool, root: object, lenient: bool, rules: CallRules
) -> tuple[str, tuple[str, ...]]:
    """Returns the rule for a tool with the schema `root`, and the keywords that it leaves out."""
    try:
        schema = SchemaRules(root, strict=bool(tool.strict) or not lenient)
        return call_format.call_rule(tool.name, schema, rules), schema.unenforced
    except RecursionError:
        raise _unenforceable(tool, "the schema is nested too deeply") from None
    except ValueError as error:
        raise _unenforceable(tool, str(error)) from None


def _unenforceable(tool: Tool, reason: str) -> InvalidRequestError:
    message = f"tools: the parameters of {tool.name!r} cannot be enforced: {reason}"
    return InvalidRequestError(message, "tools")
