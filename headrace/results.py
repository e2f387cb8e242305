"""What a caller gets back."""

from typing import Any, Literal

from msgspec import Struct

FinishReason = Literal["stop", "length", "tool_calls", "abort"]


class Logprobs(Struct, array_like=True, gc=False):
    """One position: its token, and the likeliest tokens there, best first."""

    token_id: int
    logprob: float
    rank: int
    """One more than the number of strictly likelier tokens."""
    top_token_ids: list[int]
    top_logprobs: list[float]


class ToolCall(Struct, gc=False):
    """A call that the model asks for. In a stream, `id` and `name` come with its first piece."""

    index: int
    """Its position among the reply's calls."""
    id: str | None
    name: str | None
    arguments: str
    """A JSON object, as text; in a stream, the next part of that text."""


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

    # A reply to a `Chat` has these taken out of its `text`.
    reasoning: str = ""
    reasoning_tokens: int = 0
    """How many of `token_ids` lie between the think tags."""
    tool_calls: tuple[ToolCall, ...] = ()

    @property
    def message(self) -> dict[str, Any]:
        """A whole reply as the assistant's message, to append to the conversation."""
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
