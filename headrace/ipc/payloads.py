"""Defines the request data that travels from the frontend, through the scheduler, to the worker."""

from bisect import bisect_left, bisect_right
from operator import attrgetter

from msgspec import Struct

from headrace.config.server_config import Dtype


class Thinking(Struct, frozen=True, kw_only=True):
    """Describes the think block that may begin a reply. A grammar constrains only what follows it.

    The worker uses this to follow the block token by token. The tables `openers`, `closers` and
    `overruns` are indexed by how many bytes of the tag in question the reply so far ends with.
    """

    start: bytes
    """This is the opening tag, or is empty if the prompt has already opened the block."""
    end: bytes
    """This is the closing tag."""
    gap: bytes
    """This text is forced after the closing tag, if a grammar follows or the budget ran out."""
    tag_tokens: dict[int, bytes]
    """This maps each tag that is a special token to its text, by token id."""
    budget: int | None = None
    """After this many tokens inside the block, the worker forces the closing tag."""
    openers: list[list[int]]
    """Each entry lists the tokens that continue the opening tag."""
    closers: list[int]
    """Each entry is the token to force next, to write the closing tag and then the gap."""
    overruns: list[list[int]]
    """Each entry lists the tokens that would close the block and also begin the answer.

    Under a grammar they are forbidden, because that part of the answer would escape it.
    """


class Sampling(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A request's sampling parameters, validated by the frontend and with all defaults applied."""

    max_tokens: int
    """The prompt and this many tokens fit the context. It is zero only to score a prompt."""
    seed: int = 0
    """The seed fits a signed 64-bit integer."""
    temperature: float = 0.0
    top_k: int = 0
    """Zero means no limit."""
    top_p: float = 1.0
    min_p: float = 0.0
    stop_token_ids: tuple[int, ...] = ()
    """These are all the ids that end the request, the model's EOS ids included."""
    min_tokens: int = 0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: dict[int, float] | None = None
    allowed_token_ids: list[int] | None = None
    bad_words: list[list[int]] | None = None
    """Each entry is a sequence of token ids that the output must not contain."""
    grammar: str | None = None
    """The grammar is in llguidance's format, and the frontend has checked that it compiles."""
    thinking: Thinking | None = None
    logprobs: int | None = None
    """Each output token reports its logprob and this many top logprobs. None reports nothing."""
    prompt_logprobs: int | None = None
    """This does for the prompt's tokens what `logprobs` does for the output's."""


class Pooling(Struct, frozen=True, array_like=True, gc=False):
    """Asks a pooling model for a prompt's embedding or scores. The frontend has validated it."""

    dimensions: int | None = None
    """An embedding is cut to this many numbers. This and the next default to the model's own."""
    use_activation: bool | None = None
    """Whether an embedding is normalized, or a classifier's logits go through its activation."""
    second_text: int | None = None
    """In a pair, the tokens from this index on have token type 1, if the model has such a type."""
    skip: int = 0
    """This many leading tokens are attended to, but not pooled. The last token always is."""


class Embeds(Struct, frozen=True, tag=True):
    """A prompt given as embeddings. The token ids of such a prompt are all -1."""

    dtype: Dtype
    data: bytes
    """These are the bytes of a row-major matrix of shape [tokens, hidden_size]."""


class Pixels(Struct, frozen=True, tag=True, weakref=True):
    """A picture for the vision tower: a whole image or one of its tiles."""

    height: int
    width: int
    data: memoryview
    """These are RGB bytes of shape [height, width, 3]. The worker normalizes them."""
    data_size: tuple[int, int] | None = None
    """If `data` has this height and width instead, the worker resizes it, bicubically."""


class Span(Struct, frozen=True, array_like=True):
    """A stretch of a prompt whose embeddings do not come from the embedding table.

    In a picture's span, the tower's outputs go in order to the tokens that are the model's image
    token. Any others, such as one that ends each row, are ordinary tokens.
    """

    start: int
    length: int
    digest: bytes
    """Two spans have the same digest only if they have the same data."""
    data: Embeds | Pixels | None
    """This is None in a message whose receiver has the picture already, or does not need it."""
    columns: int = 0
    """A picture is this many image tokens wide."""

    @property
    def end(self) -> int:
        return self.start + self.length


def spans_between(spans: list[Span], start: int, end: int) -> list[Span]:
    """Returns those of a prompt's spans that overlap the positions from `start` to `end`."""
    first = bisect_right(spans, start, key=attrgetter("end"))
    return spans[first : bisect_left(spans, end, key=attrgetter("start"))]


class LoraMatrix(Struct, frozen=True):
    """One of a LoRA module's two matrices, as row-major bytes."""

    dtype: Dtype
    data: memoryview


class LoraModule(Struct, frozen=True):
    """An adapter's update to one projection, which adds `scale * lora_b @ lora_a` to its weight."""

    name: str
    """This is the projection's name, such as "model.layers.0.self_attn.q_proj".

    Routers and experts have the names that `moe_module` gives them.
    """
    rank: int
    scale: float
    lora_a: LoraMatrix
    """Its shape is [rank, in_features]."""
    lora_b: LoraMatrix
    """Its shape is [out_features, rank]."""
    first_expert: int = 0
    """For experts, both matrices have a leading dimension: the experts from this one on."""


class Adapter(Struct, tag=True, frozen=True):
    """From a frontend to each scheduler, before any request that uses it: a LoRA adapter.

    The scheduler passes it on to the worker, which keeps it until `DropAdapter` comes.
    """

    digest: str
    """This hash of the modules is the name by which other messages refer to the adapter."""
    modules: list[LoraModule]
    changes_tower: bool = False
    """Whether it also has weights for the vision tower, which are not among `modules`."""


class DropAdapter(Struct, tag=True):
    """From a frontend to each scheduler, and on to the worker: frees an adapter.

    It is sent only after every request that uses the adapter has ended or been aborted.
    """

    digest: str
