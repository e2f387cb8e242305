"""What both sockets share in reading untrusted bytes: the size limit, and naming the bad field."""

import re

import msgspec

from headrace.errors import InvalidRequestError

MAX_REQUEST_BYTES = 256 << 20
# msgspec lets invalid UTF-8, deep nesting and absurd timestamps raise errors of their own.
UNDECODABLE = (msgspec.DecodeError, ValueError, RecursionError, OverflowError)

_UNKNOWN = re.compile(r"unknown field `([^`]*)`")
_PATH = re.compile(r"`\$(?:\.params\[\d+\])?\.(\w+)")


def too_large() -> InvalidRequestError:
    return InvalidRequestError(
        f"a request must not exceed {MAX_REQUEST_BYTES >> 20} MiB", code="request_too_large"
    )


def field_in(error: Exception) -> str | None:
    """The field that a msgspec error is about, if it says."""
    match = _UNKNOWN.search(str(error)) or _PATH.search(str(error))
    return match[1] if match else None
