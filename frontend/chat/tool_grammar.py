"""Has a helper process build the grammar that enforces a chat's tools."""

from collections.abc import Mapping

import msgspec

from headrace.frontend.formats.table import FORMATS
from headrace.frontend.parsing.call_format import CallFormat
from headrace.frontend.parsing.call_grammar import build_call_grammar
from headrace.frontend.parsing.toolset import Toolset
from headrace.frontend.structured import helpers
from headrace.frontend.structured.helpers import Grammar


async def build_tool_grammar(
    call_format: CallFormat,
    toolset: Toolset,
    answer_grammar: str | None,
    control_tokens: Mapping[str, int],
    *,
    all_schemas: bool,
) -> Grammar:
    """Returns what `build_call_grammar` does, within the helpers' limits and from their cache."""
    # Formats of one class have the same grammar.
    format_index = [type(entry.format) for entry in FORMATS].index(type(call_format))
    toolset_json = msgspec.json.encode(msgspec.structs.replace(toolset, offered=[]))
    tag_tokens = {tag: control_tokens[tag] for tag in call_format.tags if tag in control_tokens}
    return await helpers.pool.build(
        "tools", _build, format_index, toolset_json, answer_grammar, tag_tokens, all_schemas
    )


def _build(
    format_index: int,
    toolset_json: bytes,
    answer_grammar: str | None,
    control_tokens: dict[str, int],
    all_schemas: bool,
) -> Grammar:
    call_format = FORMATS[format_index].format
    toolset = msgspec.json.decode(toolset_json, type=Toolset)
    return build_call_grammar(
        call_format, toolset, answer_grammar, control_tokens, all_schemas=all_schemas
    )
