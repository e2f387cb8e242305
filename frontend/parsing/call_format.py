"""Defines the interface of a tool-call format. The formats themselves are in `frontend/formats/`.

A format parses calls from a reply, writes calls into a prompt, and gives the Lark rules that
constrain them. Whatever its rules allow, its parser must read as calls.
"""

import json
import re
from abc import ABC, abstractmethod
from typing import Any

from msgspec import Struct

from headrace.frontend.chat.messages import Message
from headrace.frontend.parsing.answer import Answer
from headrace.frontend.parsing.call_rules import CallRules
from headrace.frontend.parsing.cursor import Cursor, Parser
from headrace.frontend.parsing.toolset import TOOL_NAME, Tool, Toolset
from headrace.frontend.structured.schema_rules import SchemaRules

Call = tuple[str, dict[str, Any]]
"""A tool's name and its arguments."""
ANY_ARGUMENTS = {"type": "object"}
"""The schema that a grammar gives a tool whose own schema is not to be enforced."""

_NAME_CHARACTERS = re.compile(r"[\w.:/-]*")


class ParseState(Struct):
    """What a format's parser works on: the text to read, and the answer that receives the calls."""

    cursor: Cursor
    answer: Answer
    tools: dict[str, Tool]
    """The tools that the reply may call, by name."""
    enforced: bool
    """Whether the reply is generated under the format's grammar."""
    untagged: bool = False
    """Whether the block being parsed lacks its tag, and so is more likely to be plain text."""

    def read_name(self) -> Parser[str]:
        """Consumes any whitespace, and then returns the characters that could be a tool's name."""
        yield from self.cursor.skip_space()
        return (yield from self.cursor.span(_NAME_CHARACTERS))

    def may_call(self, name: str) -> bool:
        """Returns whether `name` begins a call. Without a tag, it must name one of the tools."""
        return name in self.tools if self.untagged else bool(TOOL_NAME.fullmatch(name))

    def begin_call(self, name: str) -> None:
        """Starts a call. The text consumed so far can no longer turn out to be plain text."""
        self.cursor.recorded = None
        self.answer.begin_call(name)

    def end_call(self) -> None:
        """Ends the call, and records the text that follows in case it is not another call."""
        self.cursor.recorded = []
        self.answer.end_call()


class CallFormat(ABC):
    """One way of writing tool calls. Calls come in blocks, each of which begins with `tags[0]`."""

    tags: tuple[str, ...]
    """Every tag that the format uses, and any part of one that may be a special token."""
    block_separator: str | None = None
    """The Lark expression for what is between two blocks, or None if one holds all the calls."""
    untagged_start = ""
    """If set, a block begins with this character, needs no tag, and can only begin the answer."""
    inner_start = ""
    """If set, this tag comes just before a call's name, and begins a block that lacks `tags[0]`."""
    text_header = ""
    """If set, the prompt ends with `tags[0]`, and a reply that begins with text has this first."""

    @abstractmethod
    def parse(self, state: ParseState) -> Parser[bool]:
        """Parses a block after its tag. Returns False if the recorded text is not a call."""

    @abstractmethod
    def write(self, calls: list[Call]) -> str:
        """Returns the calls as the model would write them."""

    @abstractmethod
    def call_rule(self, name: str, schema: SchemaRules, rules: CallRules) -> str:
        """Returns a Lark expression for one call of the tool `name`, whose arguments fit `schema`.

        A keyword that the format cannot enforce goes to `schema.leave_out`. A schema that the
        format cannot write at all raises `ValueError`.
        """

    @abstractmethod
    def block_rule(self, rules: CallRules, parallel: bool) -> str:
        """Returns a Lark expression for what follows `tags[0]`, which uses the rule `call`.

        `parallel` allows several calls in one reply.
        """

    def start_rule(self, toolset: Toolset, has_answer: bool, rules: CallRules) -> str | None:
        """Returns a Lark expression for the whole answer, or None if that is text and blocks.

        It may use the rule `block`, the terminal `TEXT` and, if `has_answer`, `@answer`.
        """
        return None

    def adapt_history(self, messages: list[Message]) -> list[Message]:
        """Returns the messages with earlier calls in the form that the format's templates need."""
        return messages


def to_json(value: object) -> str:
    """Returns `value` as JSON, with non-ASCII characters unescaped, as models write it."""
    return json.dumps(value, ensure_ascii=False)
