"""Defines the results of `LLM`, with the attribute names of vLLM's, and makes them.

They are plain dataclasses, so they can be pickled, and do not keep a server alive.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from headrace.offline.adapters import LoRARequest
from headrace.results import Completion, FinishReason, Logprobs, WeightVersionSpan

Output = TypeVar("Output")


@dataclass(slots=True)
class Logprob:
    """One candidate for a position."""

    logprob: float
    rank: int
    decoded_token: str


@dataclass
class CompletionOutput:
    """One of a prompt's `n` replies."""

    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None
    logprobs: list[dict[int, Logprob]] | None
    """For each token, its candidates by token id. The sampled token comes first."""
    finish_reason: FinishReason | None
    stop_reason: str | int | None
    weight_versions: list[WeightVersionSpan]

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclass
class RequestOutput:
    """The result for one prompt of `generate` or `chat`."""

    request_id: str
    prompt: str | None
    prompt_token_ids: list[int] | None
    prompt_logprobs: list[dict[int, Logprob] | None] | None
    outputs: list[CompletionOutput]
    num_cached_tokens: int
    lora_request: LoRARequest | None = None
    finished: bool = True
    metrics: None = None


@dataclass
class EmbeddingOutput:
    embedding: list[float]

    @property
    def hidden_size(self) -> int:
        return len(self.embedding)


@dataclass
class ClassificationOutput:
    probs: list[float]

    @property
    def num_classes(self) -> int:
        return len(self.probs)


@dataclass
class ScoringOutput:
    score: float


@dataclass
class PoolingRequestOutput(Generic[Output]):
    """The result for one prompt of `embed` or `classify`, or for one pair of `score`."""

    request_id: str
    outputs: Output
    prompt_token_ids: list[int]
    finished: bool = True


def completion_output(
    index: int, done: Completion, detokenize: bool, token_names: Sequence[str]
) -> CompletionOutput:
    entries = done.logprobs
    return CompletionOutput(
        index,
        done.text if detokenize else "",
        done.token_ids,
        None if entries is None else sum(entry.logprob for entry in entries),
        None if entries is None else [candidates(entry, token_names) for entry in entries],
        done.finish_reason,
        done.stop_reason,
        list(done.weight_versions),
    )


def candidates(entry: Logprobs, token_names: Sequence[str]) -> dict[int, Logprob]:
    return {id: Logprob(value, rank, token_names[id]) for id, value, rank in entry.ranked()}
