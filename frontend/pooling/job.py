"""Defines `PoolingJob`, a validated call to a pooling model with its tokenized prompts."""

from array import array
from typing import Literal

from msgspec import Struct

from headrace.ipc.payloads import Pooling
from headrace.pooling import PoolingParams


class Prompt(Struct, frozen=True, gc=False):
    """What the engine gets for one text or pair."""

    tokens: "array[int]"
    """Lists for a whole corpus would stall the event loop when they are collected or freed."""
    pooling: Pooling


class PoolingJob(Struct, frozen=True, kw_only=True):
    """One call. It yields `count` rows of `width` numbers, one for each input."""

    prompts: list[Prompt]
    params: PoolingParams
    count: int
    width: int
    cosine: Literal["with_first", "in_pairs"] | None = None
    """If this is set, the prompts are embedded, and each row is the cosine of two embeddings.

    Those are the first prompt's and each later one's, or those of each two prompts in turn.
    """

    def tokens_of(self, index: int) -> list[int]:
        """Returns the tokens behind a row. A cosine has the query's and the document's."""
        if self.cosine is None:
            return self.prompts[index].tokens.tolist()
        query, document = (
            (0, index + 1) if self.cosine == "with_first" else (2 * index, 2 * index + 1)
        )
        return (self.prompts[query].tokens + self.prompts[document].tokens).tolist()

    def usage(self) -> dict[str, int]:
        """Returns the `usage` field of a reply."""
        tokens = sum(len(prompt.tokens) for prompt in self.prompts)
        return {"prompt_tokens": tokens, "total_tokens": tokens}
