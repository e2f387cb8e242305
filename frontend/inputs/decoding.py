"""Holds the checks for decoding untrusted requests, over HTTP and ZeroMQ alike.

A failed check raises an `InvalidRequestError`, which names the field at fault where that is known.
"""

import re
from typing import Any

import msgspec

from headrace.errors import InvalidRequestError
from headrace.frontend.inputs.unknown_fields import known_fields
from headrace.surrogates import replace_half_surrogates

MAX_DEPTH = 100  # Far below the nesting at which recursive encoders and templates would fail.
# What a msgspec decoder may raise. Invalid UTF-8, deep nesting and out-of-range timestamps do not
# raise its own `DecodeError`.
UNDECODABLE = (msgspec.DecodeError, ValueError, RecursionError, OverflowError)

_LIST_INDEX = re.compile(r"\[\d+\]")
_UNKNOWN_FIELD = re.compile(r"unknown field `([^`]*)`")
_FIELD_PATH = re.compile(r"`\$(?:\.params\[\d+\])?\.(\w+)")


def decode_json(text: bytes, kind: Any) -> Any:
    """Decodes JSON as the type `kind`, and reads half of a surrogate pair as U+FFFD."""
    try:
        return msgspec.json.decode(text, type=kind)
    except msgspec.DecodeError:
        return msgspec.json.decode(replace_half_surrogates(text), type=kind)


def convert(value: object, kind: Any, path: str) -> Any:
    """Converts a part of a request to the type `kind`. `path` locates it, as in `tools[2]`.

    Nulls and unknown fields are first removed by `known_fields`.
    """
    try:
        return msgspec.convert(known_fields(value, kind, _LIST_INDEX.sub("", path)), kind)
    except msgspec.ValidationError as error:
        reason = str(error).replace("`$", f"`{path}")
        field = re.split(r"[.\[]", path)[0]
        raise InvalidRequestError(f"{path} is not valid: {reason}", field) from None


def check_json(value: object, field: str) -> None:
    """Refuses a free-form value that JSON cannot represent, or that is nested too deeply.

    A ZeroMQ request is msgpack, which can also hold bytes and keys that are not strings.
    """
    level = [value]
    for _ in range(MAX_DEPTH):
        next_level: list[object] = []
        for each in level:
            if isinstance(each, dict) and all(isinstance(key, str) for key in each):
                next_level += each.values()
            elif isinstance(each, list):
                next_level += each
            elif not (each is None or isinstance(each, str | int | float)):
                raise InvalidRequestError(f"{field} holds {each!r:.80}, which is not JSON", field)
        if not next_level:
            return
        level = next_level
    raise InvalidRequestError(f"{field} is nested more than {MAX_DEPTH} deep", field)


def field_in(message: str) -> str | None:
    """Returns the request field that a msgspec error's message is about, if it names one."""
    match = _UNKNOWN_FIELD.search(message) or _FIELD_PATH.search(message)
    return match[1] if match else None
