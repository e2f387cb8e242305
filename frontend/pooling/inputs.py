"""Checks the inputs of a call to a pooling model, and divides them into slices for the tokenizer.

Every error names the request's field and the index of the input at fault.
"""

import asyncio
from collections.abc import AsyncIterator, Sequence
from typing import NamedTuple

from headrace.errors import InvalidRequestError
from headrace.frontend.chat.attachments import ATTACHMENTS
from headrace.frontend.inputs.ranges import check_token_ids
from headrace.frontend.text.tokenizer import MAX_TEXT_BYTES, text_bytes
from headrace.params import Chat
from headrace.pooling import PoolingInput

MAX_INPUTS = 2**18
# A slice is a few milliseconds of work for the tokenizer's threads, and less for the event loop.
_SLICE_INPUTS = 256
_SLICE_LENGTH = 2**17  # In characters or token ids.


class Inputs(NamedTuple):
    """A call's texts, token lists or chats, and the name of the field that they came in."""

    field: str
    items: Sequence[PoolingInput]

    def error(self, index: int, problem: str, code: str | None = None) -> InvalidRequestError:
        """Returns the error that says of one input that it, for example, "is empty"."""
        return InvalidRequestError(f"{self.name(index)} {problem}", self.field, code)

    def name(self, index: int) -> str:
        return f"{self.field} at index {index}"

    def check_count(self) -> None:
        if not self.items:
            raise InvalidRequestError(f"{self.field} must not be empty", self.field)
        if len(self.items) > MAX_INPUTS:
            message = f"{self.field} may hold at most {MAX_INPUTS} items"
            raise InvalidRequestError(message, self.field)

    def check(self, index: int, token_count: int) -> None:
        """Refuses an input that is empty, that cannot be tokenized, or that has an unknown id."""
        item = self.items[index]
        if not item:
            raise self.error(index, "is empty")
        if isinstance(item, str):
            self.check_size(index, item)
        elif isinstance(item, list):
            self.check_ids(index, item, token_count)
        elif kind := _attachment_in(item):
            raise self.error(index, f"has a part of type {kind!r}; this model takes only text")

    def check_size(self, index: int, text: str) -> None:
        """Refuses an input whose text, or what a template made of it, is too long to tokenize."""
        if len(text) > MAX_TEXT_BYTES // 4 and text_bytes(text) > MAX_TEXT_BYTES:
            problem = f"is too long: at most {MAX_TEXT_BYTES} bytes of text are tokenized"
            raise self.error(index, problem)

    def check_ids(self, index: int, tokens: list[int], token_count: int) -> None:
        try:
            check_token_ids(self.name(index), tokens, token_count)
        except InvalidRequestError as error:
            raise InvalidRequestError(str(error), self.field) from None

    async def slices(self, token_count: int, added: int = 0) -> AsyncIterator[range]:
        """Yields the indexes of checked inputs, a slice at a time, and lets other tasks run.

        Each input will grow by `added` characters. A long one gets a slice of its own.
        """
        start = length = 0
        for index, item in enumerate(self.items):
            size = _SLICE_LENGTH if isinstance(item, Chat) else len(item) + added
            if index > start and (length + size > _SLICE_LENGTH or index - start == _SLICE_INPUTS):
                yield range(start, index)
                await asyncio.sleep(0)
                start, length = index, 0
            self.check(index, token_count)
            length += size
        yield range(start, len(self.items))


def _attachment_in(chat: Chat) -> str | None:
    """Returns the type of a chat's first part that is not text."""
    contents = (message.get("content") for message in chat.messages)
    parts = (part for content in contents if isinstance(content, list) for part in content)
    kinds = (str(part.get("type")) for part in parts if isinstance(part, dict))
    return next((kind for kind in kinds if kind in ATTACHMENTS), None)
