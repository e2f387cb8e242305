"""`headrace batch`: a file of requests in, a file of results out."""

from enum import StrEnum

import msgspec

from headrace.errors import HeadraceError

# msgspec lets invalid UTF-8 and deep nesting raise errors of their own.
UNDECODABLE = (msgspec.DecodeError, ValueError, RecursionError)


class Format(StrEnum):
    openai = "openai"
    prompts = "prompts"


class BatchError(HeadraceError):
    """The batch as a whole cannot go on. No result that was saved is lost."""
