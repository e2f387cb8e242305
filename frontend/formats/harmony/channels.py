"""Sorts the messages of a Harmony reply into reasoning, text and tool calls, as they stream.

The model sometimes garbles a header, or leaves out a tag, so nothing here is an error: a header is
searched for its channel and its recipient, and whatever has no place is text. The result is the
same however the reply is cut into pieces.
"""

import re
from enum import Enum, auto

from headrace.frontend.formats.harmony.tags import MARKS, STOP_TAGS, Tag
from headrace.frontend.parsing.toolset import TOOL_NAME
from headrace.frontend.text.vocabulary import REPLACEMENT

MAX_HEADER = 512  # Characters. A longer header is a message that lacks its <|message|>.
SEPARATOR = "\n\n"  # Between the messages of the reasoning, and between those of the text.

_MARKS = "".join(MARKS.values())
_MARK = re.compile(f"([{_MARKS}])")
_ENDS = {MARKS[tag] for tag in (Tag.END, *STOP_TAGS)}
_ANALYSIS = re.compile(rf"{MARKS[Tag.CHANNEL]}\s*analysis")
_RECIPIENT = re.compile(
    rf"to=(?!(?:assistant|user|all)(?![\w.:/-]))(?:functions\.)?({TOOL_NAME.pattern})"
)
_HEADER_WORDS = re.compile(
    rf"(?:[\s{_MARKS}]|(?:assistant|analysis|commentary|final|json)\b|to={TOOL_NAME.pattern})*"
)


class _Part(Enum):
    """What the reply's next text belongs to."""

    BETWEEN = auto()
    """No message is open. What is held is white space, and perhaps the start of "to="."""
    HEADER = auto()
    REASONING = auto()
    TEXT = auto()
    CALL = auto()


class ChannelSplitter:
    """Collects one reply's reasoning, and passes its answer on, as `ThinkSplitter` does.

    A call is passed on for `Harmony.parse`, as the marks and texts CALL name MESSAGE arguments END.
    """

    def __init__(self, may_call: bool, continued: bool) -> None:
        """`continued` says that the prompt ends inside a message on the final channel."""
        self._may_call = may_call
        self._part = _Part.TEXT if continued else _Part.BETWEEN
        self._header = ""
        self._separator = ""  # What precedes the open message's first text.
        self._begun: set[_Part] = set()  # The parts that already have text.
        self._answer: list[str] = []
        self._reasoning: list[str] = []
        self._token_count = 0

    def push(self, text: str) -> str:
        """Takes one token's text, and returns the answer text that the token releases."""
        # A leading U+FFFD stands for broken bytes of the previous token.
        if self._part is _Part.REASONING and not _MARK.match(text.removeprefix(REPLACEMENT)):
            self._token_count += 1
        for index, piece in enumerate(_MARK.split(text)):
            if index % 2:
                self._add_mark(piece)
            elif piece:
                self._add_text(piece)
        return self._take_answer()

    def flush(self, truncated: bool) -> str:
        """Returns the answer text that the reply's end releases. A header cut short is dropped."""
        if not truncated:
            self._end_message()
        return self._take_answer()

    def take(self) -> tuple[str, int]:
        """Returns the reasoning since the last call, and the number of tokens in it."""
        taken = "".join(self._reasoning), self._token_count
        self._reasoning, self._token_count = [], 0
        return taken

    def _take_answer(self) -> str:
        pieces, self._answer = self._answer, []
        return "".join(pieces)

    def _add_mark(self, mark: str) -> None:
        in_header = self._part in (_Part.BETWEEN, _Part.HEADER)
        if mark in _ENDS:
            self._end_message()
        elif mark == MARKS[Tag.MESSAGE]:
            if in_header:
                self._begin_message("")
        else:
            if not in_header or mark == MARKS[Tag.START]:
                self._end_message()
            self._part = _Part.HEADER
            self._add_text(mark)

    def _add_text(self, text: str) -> None:
        if self._part in (_Part.BETWEEN, _Part.HEADER):
            room = MAX_HEADER - len(self._header)
            self._header += text[:room]
            if self._part is _Part.BETWEEN and self._header.lstrip().startswith("to="):
                self._part = _Part.HEADER
            is_text = self._part is _Part.BETWEEN and not "to=".startswith(self._header.lstrip())
            if is_text or len(text) >= room:
                self._abandon_header()
                self._add_text(text[room:])
        elif text:
            output = self._reasoning if self._part is _Part.REASONING else self._answer
            output.append(self._separator + text)
            self._separator = ""
            self._begun.add(self._part)

    def _begin_message(self, text: str) -> None:
        """Opens the message that the header describes, with this as its first text."""
        header, self._header = self._header, ""
        if self._may_call and (recipient := _RECIPIENT.search(header)):
            self._part, self._separator = _Part.CALL, ""
            self._answer.append(MARKS[Tag.CALL] + recipient[1] + MARKS[Tag.MESSAGE])
        else:
            self._part = _Part.REASONING if _ANALYSIS.search(header) else _Part.TEXT
            self._separator = SEPARATOR if self._part in self._begun else ""
        self._add_text(text)

    def _abandon_header(self) -> None:
        """Opens a message that has no <|message|>. Its text is what follows the header's words."""
        words = _HEADER_WORDS.match(self._header) if self._part is _Part.HEADER else None
        length = words.end() if words else 0
        self._header, text = self._header[:length], self._header[length:]
        self._begin_message(_MARK.sub("", text))

    def _end_message(self) -> None:
        if self._header.strip():
            self._abandon_header()
        if self._part is _Part.CALL:
            self._answer.append(MARKS[Tag.END])
        self._part, self._header = _Part.BETWEEN, ""
