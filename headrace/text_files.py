"""Reads text as people save it. It is read rightly, or it is reported: nothing is guessed at.

A line that cannot be read is a fault of that line alone. Only a file whose encoding is in doubt is
refused whole.
"""

import codecs
import re
from dataclasses import dataclass

from headrace.errors import InvalidRequestError

# UTF-32's little-endian mark begins with UTF-16's, so it goes first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32-le"),
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
    (codecs.BOM_UTF8, "utf-8"),
)
# Not `str.splitlines`, which also cuts at U+2028 and others that can be part of a prompt.
_LINE_END = re.compile(r"\r?\r?\n|\r")
# Escape is let through, since logs are full of it.
_NOT_TEXT = re.compile(r"[\x00-\x08\x0e-\x1a\x1c-\x1f\ud800-\udfff]")
_NARROW_ENDING = re.compile(rb"[ -~]{2}\r?\n\Z")


@dataclass(frozen=True, slots=True)
class Line:
    number: int
    text: str
    fault: str | None = None


def read_lines(data: bytes, name: str, advice: str, encoding: str | None = None) -> list[Line]:
    """Every line, blank ones too. A byte order mark overrules `encoding`.

    `advice` tells the user what to do about text in another encoding.
    """
    marked = next((codec for mark, codec in _MARKS if data.startswith(mark)), None)
    if (codec := marked or encoding or _unmarked_encoding(data)) is None:
        raise InvalidRequestError(f"{name} holds NUL bytes; if it is text at all, {advice}")
    texts = _LINE_END.split(data.decode(codec, "replace"))
    # Bytes that do not decode are where two ways of replacing them differ.
    spelled = _LINE_END.split(data.decode(codec, "backslashreplace"))
    lines = []
    for number, (text, twin) in enumerate(zip(texts, spelled, strict=True), 1):
        fault = None
        if text != twin:
            fault = f"the line is not valid {codec.upper()}" + ("" if marked else f"; {advice}")
        elif control := _NOT_TEXT.search(text):
            fault = f"the line holds U+{ord(control[0]):04X}, which is not text"
        # Joining files leaves the mark of each at the start of a line.
        lines.append(Line(number, text.lstrip("\ufeff"), fault))
    if codec == "utf-16-le" and _NARROW_ENDING.search(data[-4:]):
        # `echo more >> file` on what PowerShell wrote. It would decode, as Chinese.
        fault = "the file is UTF-16, but from here on it is not"
        lines[-1] = Line(len(lines), lines[-1].text, fault)
    return lines


def _unmarked_encoding(data: bytes) -> str | None:
    """UTF-8 has no NULs. A wide encoding is taken only where most characters prove it."""
    if b"\0" not in data:
        return "utf-8"
    for _, codec in _MARKS[:-1]:
        try:
            text = data.decode(codec)
        except UnicodeDecodeError:
            continue
        mostly_ascii = 2 * len(text.encode("ascii", "ignore")) > len(text)
        # A line end that this codec does not see may belong to a part in UTF-8.
        if mostly_ascii and "\0" not in text and text.count("\n") == data.count(b"\n"):
            return codec
    return None
