"""Turns a request's structured output into the grammar text that llguidance compiles.

The server calls `build_grammar`, which runs `compile_grammar` in a helper process. That
test-compiles each grammar, and checks that some first byte is allowed. A bad constraint is
therefore refused before the reply begins, and not when the worker compiles it.
"""

import json
import re
from typing import Any

from llguidance import regex_to_lark
from msgspec.structs import asdict

from headrace.errors import InvalidRequestError
from headrace.frontend.structured import helpers
from headrace.frontend.structured.compile_check import find_problem, join_grammars
from headrace.frontend.structured.gbnf import convert_gbnf, is_gbnf
from headrace.frontend.structured.helpers import Grammar
from headrace.frontend.structured.regex import escape_class_operators
from headrace.frontend.structured.schema_rules import SchemaRules
from headrace.params import StructuredOutputs

KINDS = ("json", "json_object", "regex", "choice", "grammar")
# llguidance compiles rules and bracketed groups recursively. A chain of 3,500 overflows the
# stack and crashes the process.
MAX_RULES_AND_GROUPS = 2000

# The parts of a Lark grammar that `_check_lark` looks at. Comments, strings and regexes are matched
# too, so that their contents are skipped.
_LARK_TOKEN = re.compile(
    r"""(?:\#|//)[^\n]* | "(?:\\.|[^"\\\n])*"? | /(?:\\.|[^/\\])+/?
    | (?P<json>%json\s*)
    | (?P<nesting>[:(\[])
    | (?P<refused>%llguidance | <[^<>\s]+> | \b(?:max_tokens|temperature|stop)(?=\s*=))""",
    re.VERBOSE,
)


async def build_grammar(spec: StructuredOutputs, param: str, *, strict: bool = True) -> Grammar:
    """Returns what `compile_grammar` does, within the helpers' limits and from their cache."""
    return await helpers.pool.build(param, _compile_fields, asdict(spec), param, strict)


def _compile_fields(fields: dict[str, Any], param: str, strict: bool) -> Grammar:
    return compile_grammar(StructuredOutputs(**fields), param, strict=strict)


def compile_grammar(spec: StructuredOutputs, param: str, *, strict: bool = True) -> Grammar:
    """Returns the grammar for a structured output, with no limit on the work that this takes.

    A constraint that cannot be enforced raises `InvalidRequestError`, naming the field `param`.
    Unless `strict`, a JSON schema's keywords that cannot be enforced are left out instead.
    """
    try:
        return _compile(*_kind_and_text(spec), strict)
    except RecursionError:
        raise InvalidRequestError(f"{param}: the schema is nested too deeply", param) from None
    except ValueError as error:
        raise InvalidRequestError(f"{param}: {error}", param) from None


def _kind_and_text(spec: StructuredOutputs) -> tuple[str, str]:
    """Returns the kind of constraint and its text."""
    kinds = [kind for kind in KINDS if getattr(spec, kind) is not None]
    if spec.json_object is False:
        kinds.remove("json_object")
    if len(kinds) != 1:
        found = " and ".join(kinds) or "none"
        raise ValueError(f"set exactly one of {', '.join(KINDS)}; found {found}")
    [kind] = kinds
    value = getattr(spec, kind)
    if kind == "json_object":
        return "json", '{"type": "object"}'
    if isinstance(value, str):
        return kind, value
    try:
        return kind, json.dumps(value)
    except TypeError as error:
        raise ValueError(f"the schema is not JSON: {error}") from None


def _compile(kind: str, text: str, strict: bool) -> Grammar:
    """Builds and test-compiles a grammar. Raises `ValueError` if it cannot be used."""
    body: dict[str, Any]
    unenforced: tuple[str, ...] = ()
    if kind == "json":
        schema, end = _read_schema(text, len(text) - len(text.lstrip()))
        if text[end:].strip():
            raise ValueError("the schema is not valid JSON: more text follows it")
        rules = SchemaRules(schema, strict=strict)
        body, unenforced = {"json_schema": rules.rewritten()}, rules.unenforced
    elif kind == "regex":
        # The option "d" makes \d match ASCII digits only. Lark cannot write an empty regex.
        regex = regex_to_lark(escape_class_operators(text), "d") or "()"
        body = {"lark_grammar": f"start: /{regex}/"}
    elif kind == "choice":
        body = {"lark_grammar": _choice_grammar(json.loads(text))}
    else:
        text = text.removeprefix("\ufeff")
        body = {"lark_grammar": _check_lark(convert_gbnf(text) if is_gbnf(text) else text)}
    grammar = join_grammars([body])
    if problem := find_problem(grammar):
        raise ValueError(f"the {'schema' if kind == 'json' else kind} cannot be used: {problem}")
    return Grammar(grammar, unenforced)


def _read_schema(text: str, start: int) -> tuple[Any, int]:
    """Parses the schema at `text[start:]`. Returns it, and the index of its end."""
    decoder = json.JSONDecoder(object_pairs_hook=_unique_keys, parse_constant=_refuse_constant)
    try:
        return decoder.raw_decode(text, start)
    except json.JSONDecodeError as error:
        raise ValueError(f"the schema is not valid JSON: {error}") from None


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Builds a JSON object. Refuses a repeated key, where `json` would keep the last value."""
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"the schema has the key {key!r} twice in one object")
        found[key] = value
    return found


def _refuse_constant(name: str) -> None:
    """Refuses NaN and Infinity, which `json` would accept."""
    raise ValueError(f"the schema is not valid JSON: it holds {name}")


def _choice_grammar(choices: list[str]) -> str:
    if not choices:
        raise ValueError("choice needs at least one string")
    # The choices form one terminal, because many alternatives in a rule exceed the parser's limits.
    return "start: CHOICE\nCHOICE: " + " | ".join(map(json.dumps, dict.fromkeys(choices)))


def _check_lark(text: str) -> str:
    """Returns a user's Lark grammar with its `%json` schemas rewritten like any other schema.

    Refuses a grammar that is too large, or that uses a feature which token masks cannot enforce.
    """
    parts = []
    copied = 0  # The text before this index is already in `parts`.
    position = rules_and_groups = 0
    while token := _LARK_TOKEN.search(text, position):
        position = token.end()
        if token["nesting"]:
            rules_and_groups += 1
        if rules_and_groups > MAX_RULES_AND_GROUPS:
            raise ValueError(f"the grammar has more than {MAX_RULES_AND_GROUPS} rules and groups")
        if token["refused"]:
            raise ValueError(f"{token['refused']} is not supported in a grammar")
        if token["json"]:
            schema, position = _read_schema(text, position)
            parts += [text[copied : token.start()], SchemaRules(schema, strict=True).json()]
            copied = position
    return "".join(parts) + text[copied:]
