"""The device tensors that ops read and write. Integers are int32 and reals float32.

Row 0 and block 0 belong to no request. Padding points at them, so no op tests for it.
"""

from dataclasses import dataclass

from torch import Tensor

# What `draw` returns in place of a token.
NAN_LOGITS = -1
NO_TOKEN_LEFT = -2
# What `append_tokens` puts in place of one that was drawn after a wrong draft.
REJECTED = -3

FACTOR_UNIT = 16
LONGEST_MATCH = 32


@dataclass(frozen=True)
class Rows:
    """Each request's state. The first dimension of every tensor is the row."""

    tokens: Tensor  # [rows, max_model_len]; -1 where the prompt came as embeddings
    kv_length: Tensor  # tokens whose KV is computed, the running step's included
    block_tables: tuple[Tensor, ...]  # for each cache group, [rows, blocks]
    place: Tensor  # where its adapter lies; 0 for the base model

    temperature: Tensor  # zero for greedy
    top_k: Tensor  # zero for no limit
    top_p: Tensor
    min_p: Tensor
    seed: Tensor  # [rows, 2]: the low word, then the high

    frequency_penalty: Tensor
    presence_penalty: Tensor
    repetition_penalty: Tensor
    # Where a token first occurs: twice its uses in the output, plus one if it is in the prompt.
    # Zero at other positions. Kept only in rows that have a penalty.
    counts: Tensor  # [rows, max_model_len]

    restricted: Tensor  # whether `allowed` applies
    allowed: Tensor  # [rows, vocab / 32]: a bit for each token, lowest bit first
    bias_count: Tensor
    bias_tokens: Tensor  # [rows, MAX_LOGIT_BIAS], distinct
    bias_values: Tensor  # [rows, MAX_LOGIT_BIAS]

    # A ban is a sequence whose last token may not follow the others. The first `stop_count`
    # bans hold only while the row has fewer than `min_length` tokens.
    ban_count: Tensor
    stop_count: Tensor
    min_length: Tensor
    ban_bounds: Tensor  # [rows, MAX_BANS + 1]: ban i is ban_tokens[bounds[i]:bounds[i + 1]]
    ban_tokens: Tensor  # [rows, MAX_BAN_TOKENS]

    logprobs: Tensor  # how many top tokens to report for a draw; -1 for no report at all
    prompt_logprobs: Tensor  # the same for a prompt token


@dataclass(frozen=True)
class Order:
    """The step's slots, decodes first, padded with row 0 and width 0.

    A draft is one more decode slot of its row, right after the one before it. Drafts lie in the
    row's history, after its newest token, and a slot's depth is how far after.
    """

    rows: Tensor  # [slots]
    widths: Tensor  # [slots]
    decodes: Tensor  # [1]
    depths: Tensor | None = None  # [slots]; None without speculation


@dataclass(frozen=True)
class Batch:
    """The step's tokens, slot after slot, padded with token 0 at position 0 of row 0."""

    order: Order
    has_prefills: bool
    slot_ends: Tensor  # [slots]: where each slot's tokens end
    token_ids: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    token_rows: Tensor  # [tokens]


@dataclass(frozen=True)
class LayerCache:
    """One layer's KV blocks. Cells that a request has not written may hold anything, even NaN."""

    keys: Tensor  # [blocks, kv_heads, BLOCK_SIZE, head_dim]
    values: Tensor


@dataclass(frozen=True)
class Norm:
    weight: Tensor  # [width]
    eps: float


@dataclass(frozen=True)
class Linear:
    weight: Tensor  # [outputs, inputs], unless the back end packs it
    bias: Tensor | None = None
    scales: Tensor | None = None  # [outputs]: what each line of the weight is multiplied by
    # The modules that are stacked in it: the first one's number, and each one's outputs.
    first_module: int = 0
    heights: tuple[int, ...] = ()


@dataclass(frozen=True)
class Adapters:
    """A module's two factors are [rank, inputs] and, already scaled, [rank, outputs]."""

    weights: Tensor  # [places, elements], from place 1 on
    # For each module, its rank and where each factor starts, in FACTOR_UNITs. Zero in place 0.
    table: Tensor  # [1 + places, modules, 3]
    max_rank: int
