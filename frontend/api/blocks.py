"""A reply as a row of blocks, as the Responses and Messages APIs have it. One is open at a time."""

from collections.abc import Iterator
from typing import Literal

from msgspec import Struct

from headrace.results import Completion, ToolCall

Kind = Literal["reasoning", "text", "call"]


class Part(Struct, gc=False):
    kind: Kind
    text: str
    """For a call, its arguments."""
    call: ToolCall | None = None
    """Set if a call begins here."""

    def continues(self, open_block: Kind | None) -> bool:
        return self.kind == open_block and self.call is None


def parts_of(piece: Completion) -> Iterator[Part]:
    calls = piece.tool_calls
    if calls and calls[0].id is None:  # The rest of the open call came before any text.
        yield Part("call", calls[0].arguments)
        calls = calls[1:]
    if piece.reasoning:
        yield Part("reasoning", piece.reasoning)
    if piece.text:
        yield Part("text", piece.text)
    for call in calls:
        yield Part("call", call.arguments, call)
