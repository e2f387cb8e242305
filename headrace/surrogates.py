"""Repairs JSON that holds half of a UTF-16 surrogate pair, which msgspec refuses to decode.

JavaScript writes such JSON whenever a program cuts a string inside an emoji.
"""

import re

_HIGH, _LOW = rb"\\u[dD][89abAB][0-9a-fA-F]{2}", rb"\\u[dD][c-fC-F][0-9a-fA-F]{2}"
_HALF_PAIR = re.compile(rb"%b(?!%b)|%b(?<!%b%b)" % (_HIGH, _LOW, _LOW, _HIGH, _LOW))
# A part of the JSON that ends inside no escape and no pair. Repairing one part at a time lets other
# threads have the GIL in between.
_PART = re.compile(
    rb"(?:[^\\]{1,256}|%b%b|\\u[0-9a-fA-F]{4}|\\.?){1,1024}" % (_HIGH, _LOW), re.DOTALL
)


def replace_half_surrogates(json: bytes) -> bytes:
    """Returns the JSON with U+FFFD for each half that stands alone, or unchanged if none does."""
    return b"".join(_repair(part[0]) for part in _PART.finditer(json))


def _repair(json: bytes) -> bytes:
    # With escaped backslashes spelt another way, every backslash that is left begins an escape.
    repaired, halves = _HALF_PAIR.subn(rb"\\ufffd", json.replace(b"\\\\", rb"\u005c"))
    return repaired if halves else json
