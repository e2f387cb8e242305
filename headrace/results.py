"""Defines what a caller gets back: completions, with their logprobs and tool calls."""

from collections.abc import Iterator
from typing import Any, Literal

from msgspec import Struct

FinishReason = Literal["stop", "length", "tool_calls", "abort"]


class Logprobs(Struct, array_like=True, gc=False):
    """The logprob of the token at one position, and the likeliest tokens there, best first."""

    token_id: int
    logprob: float
    rank: int
    """The token's rank, from 1: one more than the number of strictly likelier tokens."""
    top_token_ids: list[int]
    top_logprobs: list[float]

    def ranked(self, top: int | None = None) -> Iterator[tuple[int, float, int]]:
        """Yields (id, logprob, rank) for the token, and then for the others among the `top`."""
        yield self.token_id, self.logprob, self.rank
        rank, previous = 0, None
        likeliest = zip(self.top_token_ids[:top], self.top_logprobs, strict=False)
        for position, (token, value) in enumerate(likeliest, 1):
            if value != previous:  # Tied tokens share a rank.
                rank, previous = position, value
            if token != self.token_id:
                yield token, value, rank


class ToolCall(Struct, gc=False):
    """A tool call that the model made. In a stream, only its first piece has `id` and `name`."""

    index: int
    """The call's position among the reply's tool calls."""
    id: str | None
    name: str | None
    arguments: str
    """A JSON object, as text; in a stream, the next part of that text."""


class WeightVersionSpan(Struct, gc=False):
    """Says which version of the weights sampled a choice's tokens from `start` up to `end`."""

    version: str
    start: int
    end: int


class Completion(Struct, omit_defaults=True, gc=False):
    """The output for one choice of a request. In a stream, it is the next piece of that output."""

    index: int
    """Which choice this is: the prompt's index times `n`, plus the choice's index."""
    text: str
    token_ids: list[int]
    finish_reason: FinishReason | None = None
    """Why the choice ended. In a stream, only a choice's last piece has it."""
    stop_reason: str | int | None = None
    """The stop string or the entry of `stop_token_ids` that ended the choice."""
    logprobs: list[Logprobs] | None = None
    """One entry for each of `token_ids`."""

    # In a stream, the next four fields come with a choice's first piece.
    prompt_token_ids: list[int] | None = None
    """The prompt's tokens, or None if the prompt was given as embeddings."""
    prompt_tokens: int = 0
    cached_tokens: int = 0
    """How many of the prompt's tokens came from the prefix cache."""
    prompt_logprobs: list[Logprobs | None] | None = None
    """One entry for each prompt token; the first is None."""

    # In a reply to a `Chat`, the reasoning and the tool calls are parsed out of `text`.
    reasoning: str = ""
    reasoning_tokens: int = 0
    """How many of `token_ids` lie between the think tags."""
    tool_calls: tuple[ToolCall, ...] = ()

    weight_versions: tuple[WeightVersionSpan, ...] = ()
    """The versions of the weights that wrote the choice, in order, if the server can be updated.

    In a stream, only a choice's last piece has them.
    """

    @property
    def message(self) -> dict[str, Any]:
        """A complete reply as an assistant message, ready to append to the conversation."""
        message: dict[str, Any] = {"role": "assistant", "content": self.text}
        if self.reasoning:
            message["reasoning"] = self.reasoning
        if self.tool_calls:
            message["tool_calls"] = [
                {
                    "id": call.id,
                    "type": "function",
                    "function": {"name": call.name, "arguments": call.arguments},
                }
                for call in self.tool_calls
            ]
        return message
