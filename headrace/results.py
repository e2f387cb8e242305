"""What a caller gets back."""

from typing import Literal

from msgspec import Struct

FinishReason = Literal["stop", "length", "abort"]


class Logprobs(Struct, array_like=True, gc=False):
    """One position: its token, and the likeliest tokens there, best first."""

    token_id: int
    logprob: float
    rank: int
    """One more than the number of strictly likelier tokens."""
    top_token_ids: list[int]
    top_logprobs: list[float]


class Completion(Struct, omit_defaults=True, gc=False):
    """One choice of a request, or in a stream the piece that follows the pieces before it."""

    index: int
    """The prompt's position times `n`, plus the choice's."""
    text: str
    token_ids: list[int]
    finish_reason: FinishReason | None = None
    """In a stream, set on a choice's last piece."""
    stop_reason: str | int | None = None
    """The stop string or the entry of `stop_token_ids` that ended the choice."""
    logprobs: list[Logprobs] | None = None
    """One entry for each of `token_ids`."""

    # In a stream, these come with a choice's first piece.
    prompt_token_ids: list[int] | None = None
    """None for prompt embeddings."""
    prompt_tokens: int = 0
    cached_tokens: int = 0
    prompt_logprobs: list[Logprobs | None] | None = None
    """One entry for each prompt token; the first is None."""
