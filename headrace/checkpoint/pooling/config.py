"""Defines what `ModelConfig` holds of a pooling model and of an encoder.

A text's result is made in this order: the model's final hidden states are pooled into one vector,
which goes through the head, is cut to any `dimensions`, and then goes through the activation.
"""

from typing import Literal

from msgspec import Struct

Task = Literal["embed", "classify"]
Mode = Literal["cls", "lasttoken", "max", "mean", "mean_sqrt_len_tokens", "weightedmean"]
"""These are the pooling modes, under the names that sentence-transformers gives them."""


class Dense(Struct, frozen=True):
    """One layer of a pooling model's head: `norm(activation(linear(x)))`."""

    module: str
    out_features: int
    biased: bool = True
    activation: Literal["identity", "gelu", "relu", "tanh"] = "identity"
    norm: str | None = None
    """This names the LayerNorm, if the layer has one."""
    folder: str | None = None
    """If this is set, the weights are not the model's own, but in this subfolder."""


class PoolingConfig(Struct, frozen=True, kw_only=True):
    """Says how a pooling model makes its result, and how its texts are prepared."""

    task: Task
    """A classifier whose `size` is one gives a score, so it can also rerank."""
    size: int
    """The result has this many numbers: an embedding's dimensions, or one for each label."""
    mode: Mode
    include_prompt: bool = True
    """If this is false, the tokens of a prompt from `prompts` are left out of the pooling."""
    head: tuple[Dense, ...] = ()
    from_tokens: tuple[int, ...] = ()
    """If there are any, the head is a language model's own, and gives these tokens' logits.

    With two tokens and a `size` of one, the score is the second's logit minus the first's.
    """
    logit_mean: float = 0.0
    logit_sigma: float = 1.0
    """A classifier's logits become `(logits - logit_mean) / logit_sigma` before the activation."""
    activation: Literal["identity", "normalize", "sigmoid", "softmax"]
    """An embedding's activation is always "normalize", which scales it to a length of one."""
    use_activation: bool = True
    """This applies to a request that does not say."""
    dimensions: int | None = None
    """An embedding is cut to this size, for a request that does not say."""
    matryoshka_dimensions: tuple[int, ...] = ()
    """If config.json lists the sizes to which an embedding may be cut, these are they."""
    labels: tuple[str, ...] = ()
    prompts: dict[str, str] = {}
    """These are the prefixes for texts, by name, such as "query" and "document"."""
    default_prompt_name: str | None = None
    lower_case: bool = False
    """Whether texts are put in lower case before they are tokenized."""
    trailing_pad: int | None = None
    """A decoder that classifies reads a text's last token that is not this one."""
    max_length: int | None = None
    """In a model that also generates, this is the context of the texts that are pooled."""


class EncoderLayer(Struct, frozen=True):
    """Describes the attention of one layer of an encoder."""

    reach: int | None = None
    """A token attends to this many tokens on each side of it. None means to the whole text."""
    rope_theta: float | None = None


class EncoderConfig(Struct, frozen=True, kw_only=True):
    """Describes an encoder, whose tokens attend both ways. It has no KV cache."""

    kind: Literal["bert", "modernbert"]
    """BERT's layers norm their outputs. ModernBERT's norm their inputs, and have gated MLPs."""
    heads: int
    intermediate_size: int
    layers: tuple[EncoderLayer, ...]
    positions: int = 0
    """The table of position embeddings has this many entries. With RoPE there is none."""
    pad_token_id: int | None = None
    """RoBERTa gives this token the position of its id, and counts the others from the next."""
    token_types: int = 0
    """With two or more, the second text of a pair has a token type of its own."""
    norm_bias: bool = True
