"""Converts the `system` and `messages` of Anthropic's API into OpenAI-style chat messages."""

import re
from itertools import groupby
from typing import Literal, NamedTuple

from msgspec import Struct

from headrace.errors import InvalidRequestError
from headrace.frontend.api.anthropic.content_blocks import (
    Block,
    Content,
    Document,
    Image,
    Json,
    Text,
    Thinking,
    ToolChange,
    ToolResult,
    ToolUse,
    as_content,
    as_text,
    read_blocks,
)
from headrace.frontend.chat.attachments import Readable
from headrace.frontend.chat.messages import Message, join_text
from headrace.frontend.inputs.unknown_fields import check_length
from headrace.params import ReasoningEffort

# Claude Code starts its system prompt with this line. The line changes so often that it would
# defeat the prefix cache, so it is removed.
_BILLING_HEADER = re.compile(r"\Ax-anthropic-billing-header:[^\n]*\n*")


class _TurnConfig(Struct):
    """A system turn's `output_config`."""

    effort: ReasoningEffort | None = None


class Turn(Struct):
    """One entry of `messages`."""

    role: Literal["user", "assistant", "system"]
    content: str | list[Json] = []
    clear_at: Literal["next_user_message", "never"] = "never"
    output_config: _TurnConfig | None = None


class Conversation(NamedTuple):
    """The chat messages, and what else the turns say about the request."""

    messages: list[Message]
    tool_changes: list[ToolChange]
    effort: ReasoningEffort | None
    """The latest effort that a turn set."""
    attachment: str | None
    """The type of a block that the model cannot read, if the last turn is a user's and has one."""


def read_conversation(
    system: str | list[Text], turns: list[Turn], readable: Readable
) -> Conversation:
    """Reads the system prompt and the turns.

    A system message among the turns keeps its position, so that the turns before it stay cached.
    """
    block_lists = [turn.content for turn in turns if isinstance(turn.content, list)]
    check_length("messages.content", sum(map(len, block_lists)))
    last_user = max((i for i, turn in enumerate(turns) if turn.role == "user"), default=-1)
    shown: list[tuple[str, list[Block]]] = []
    changes, effort = [], None
    for index, turn in enumerate(turns):
        blocks = read_blocks(turn.content, f"messages[{index}].content")
        changes += [block for block in blocks if isinstance(block, ToolChange)]
        blocks = [block for block in blocks if not isinstance(block, ToolChange)]
        effort = (turn.output_config and turn.output_config.effort) or effort
        cleared = turn.clear_at == "next_user_message" and index < last_user
        if turn.role != "system" or (blocks and not cleared):
            shown.append((turn.role, blocks))
    if not shown:
        raise InvalidRequestError("messages must not be empty", "messages")
    prompt = _BILLING_HEADER.sub("", as_text(system))
    messages: list[Message] = [{"role": "system", "content": prompt}] if prompt else []
    # This API treats consecutive turns of one role as a single turn.
    for role, run in groupby(shown, lambda turn: turn[0]):
        messages += _read_turn(role, [block for _, blocks in run for block in blocks], readable)
    return Conversation(messages, changes, effort, _attachment(*shown[-1], readable))


def _attachment(role: str, blocks: list[Block], readable: Readable) -> str | None:
    for block in blocks if role == "user" else ():
        if isinstance(block, Image) and not readable.images:
            return "image"
        if isinstance(block, Document) and not block.readable:
            return "document"
    return None


def _read_turn(role: str, blocks: list[Block], readable: Readable) -> list[Message]:
    """Converts one turn: each tool result becomes a "tool" message, and the rest one message."""
    contents, thoughts, calls, results = [], [], [], []
    for block in blocks:
        if isinstance(block, Content):
            contents.append(block)
        elif role != ("user" if isinstance(block, ToolResult) else "assistant"):
            raise InvalidRequestError(
                f"messages has a {_type_of(block)} block in a turn of the role {role}", "messages"
            )
        elif isinstance(block, ToolResult):
            content = as_content(block.content, readable)
            if block.is_error or block.status == "failed":
                content = f"Error: {content}" if isinstance(content, str) else ["Error:", *content]
            results.append({"role": "tool", "tool_call_id": block.tool_use_id, "content": content})
        elif isinstance(block, ToolUse):
            function = {"name": block.name, "arguments": block.input}
            calls.append({"id": block.id, "function": function})
        elif isinstance(block, Thinking):
            thoughts.append(block.thinking)
    if results and not contents:
        return results
    message: Message = {
        "role": role,
        "content": as_content(contents, readable),
        "tool_calls": calls,
    }
    return [*results, message | {"reasoning": join_text(*thoughts, by="\n") or None}]


def _type_of(block: Block) -> str:
    return str(block.__struct_config__.tag)
