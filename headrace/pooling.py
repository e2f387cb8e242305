"""Defines what a caller sends to a pooling model, and what it gets back.

A pooling model turns each text into an embedding or into scores. docs/embeddings.md explains these
types. They only carry values, which the frontend validates.
"""

from typing import TYPE_CHECKING, Literal

from msgspec import Struct

from headrace.params import Chat

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

PoolingTask = Literal["embed", "classify", "score", "rerank"]
PoolingInput = str | list[int] | Chat

MODEL_TASKS: dict[PoolingTask, tuple[str, ...]] = {
    "embed": ("embed",),
    "classify": ("classify",),
    "score": ("score", "embed"),
    "rerank": ("score", "embed"),
}
"""The served models' tasks that fit each call, best first. An embedder scores by cosine."""


class PoolingParams(Struct, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    """The parameters of a call to a pooling model. None selects the model's default."""

    dimensions: int | None = None
    use_activation: bool | None = None
    """Whether embeddings are normalized, or logits become probabilities."""
    prompt_name: str | None = None
    """The name of one of the model's prompts, which is put before each text."""
    input_type: str | None = None
    """What the texts are for, such as "query". It selects a prompt, if the model has one for it."""
    instruction: str | None = None
    """What a reranker with a template is to judge."""
    add_special_tokens: bool | None = None
    """By default, they are added to a text, but not to token ids or to what a template writes."""
    truncate_prompt_tokens: int | None = None
    """A longer input is cut to this many tokens, or with -1 to the most that the model takes."""
    truncation_side: Literal["left", "right"] | None = None
    max_tokens_per_query: int | None = None
    max_tokens_per_doc: int | None = None
    priority: int = 0
    cache_salt: str | None = None


class Pooled(Struct):
    """The results of one call, in the order of its inputs."""

    values: "NDArray[np.float32]"
    """One row for each input: its embedding, its labels' probabilities, or its one score."""
    prompt_tokens: list[int]
    prompt_token_ids: list[list[int]] | None
    """Each input's tokens, if they were asked for."""
    labels: tuple[str, ...]
    """A classifier's name for each column of `values`."""


class Ranked(Struct):
    """One document of a reranked list."""

    index: int
    """The document's position in the list that was sent."""
    score: float
    document: str


class Classification(Struct):
    """The likeliest label for one text, and the probability of each of the model's labels."""

    label: str
    probs: list[float]
