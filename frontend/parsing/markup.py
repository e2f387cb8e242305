"""Parses the markup in a chat reply, which is its think block and its tool calls.

`ChatPlanner` describes what a reply may contain as a `Markup`, and each `ParsedChoice` runs a
`MarkupParser` over its text. The stages run in this order:

    detokenized text ──► ThinkSplitter ──► CallParser ──► stop strings (Answer) ──► text
"""

from collections.abc import Callable, Mapping
from typing import Protocol

from msgspec import Struct

from headrace.frontend.parsing.answer import Answer
from headrace.frontend.parsing.call_parser import CallParser, CallPlan
from headrace.frontend.parsing.think_splitter import SKIPPED, ThinkSplitter
from headrace.frontend.parsing.think_tags import ThinkTags
from headrace.frontend.parsing.unclosed_calls import UnclosedCalls
from headrace.frontend.text.stops import StopStrings
from headrace.results import Completion


class Splitter(Protocol):
    """The stage that takes the reasoning out of a reply. `ThinkSplitter` describes the methods."""

    @property
    def push(self) -> Callable[[str], str]: ...

    def flush(self, truncated: bool) -> str: ...

    def take(self) -> tuple[str, int]: ...


class Markup(Struct, frozen=True, kw_only=True):
    """The markup that one request's replies may contain."""

    think: ThinkTags | None = None
    """The tags of the think block, or None if the reply cannot have one."""
    opened: bool = False
    """Whether the prompt has opened the think block."""
    new_splitter: Callable[[], Splitter] | None = None
    """Makes the first stage, for a format that has its own in place of think tags."""
    calls: CallPlan | None = None
    """How to parse tool calls, or None if the reply cannot call a tool."""
    special_texts: Mapping[int, str] = {}
    """What the parser sees for each skipped special token, by id: a tag's text, or `SKIPPED`."""
    hidden: tuple[str, ...] = ()
    """The tags in `special_texts`. They are dropped wherever they do not act as markup."""


class MarkupParser:
    """Parses one choice's text into reasoning, answer text and tool calls."""

    def __init__(self, markup: Markup, stops: StopStrings | None) -> None:
        plan, hidden = markup.calls, markup.hidden
        # Without a grammar to forbid a second call, the answer has to end after the first.
        single_call = plan is not None and not (plan.toolset.parallel or plan.enforced)
        self.answer = Answer(stops, hidden, plan is not None, single_call)
        self._call_parser = None if plan is None else CallParser(plan, self.answer)
        self._push_answer = self._call_parser.push if self._call_parser else self.answer.add_text
        self._splitter = None if markup.new_splitter is None else markup.new_splitter()
        if markup.think is not None:
            # No grammar applies in a think block, so an enforced reply cannot call from there.
            may_call = plan is not None and not (plan.enforced or plan.only_at_start)
            calls = UnclosedCalls(plan) if plan is not None and may_call else None
            self._splitter = ThinkSplitter(markup.think, markup.opened, hidden, calls)

    def push(self, text: str) -> None:
        """Parses the text of one more token."""
        if self._splitter is not None:
            text = self._splitter.push(text)
        if text:
            self._push_answer(text.replace(SKIPPED, ""))

    def finish(self, rest: str, truncated: bool) -> None:
        """Parses the last text, `rest`. `truncated` says that the model did not end the reply."""
        if rest:
            self.push(rest)
        if self._splitter is not None:
            self._push_answer(self._splitter.flush(truncated))
        if self._call_parser is not None:
            self._call_parser.finish(truncated)
        self.answer.finish()

    def fill(self, piece: Completion) -> None:
        """Adds to `piece` the text, calls and reasoning that are new since the last call."""
        piece.text += self.answer.take_text()
        if self._call_parser is not None:
            piece.tool_calls = self.answer.take_calls()
        if self._splitter is not None:
            piece.reasoning, piece.reasoning_tokens = self._splitter.take()
