"""Defines the device tensors that ops read and write, and the constants that backends share.

Unless a comment says otherwise, request state is int32 or float32. Row 0 and KV block 0 belong to
no request. Padding points at them, so an op can treat padding like any other token.
"""

from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

# What the `sample` op writes instead of a token when it fails.
NAN_LOGITS = -1  # A logit is NaN or +inf.
NO_TOKEN_LEFT = -2  # Every logit is -inf.
# What `append_tokens` writes over a token that was sampled after a wrong draft.
REJECTED = -3

# Each LoRA matrix starts at a multiple of this many elements in `LoraWeights.weights`.
LORA_UNIT = 16
# N-gram drafting compares at most this many tokens.
LONGEST_MATCH = 32
# This is added to the sum that normalizes routing weights, since sigmoids may all round to zero.
MIN_WEIGHT_SUM = 1e-20

# A recurrent layer may put off this many tokens' updates of its recurrent state.
MAX_PENDING_UPDATES = 4
# After its key and its delta, an update has the log of its decay, padded to 16 bytes.
PENDING_UPDATE_EXTRA = 4

FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0
SCALE_COLUMNS = 128

WeightFormat = Literal["int8", "fp8", "fp8_blocks", "fp8_tiles"]
"""How weights are stored in the 8-bit formats that are not a `GroupFormat`.

"int8" and "fp8" have one scale for each output channel. "fp8_blocks" has one for every
SCALE_COLUMNS input features of each output channel. "fp8_tiles" has one for each square of
SCALE_COLUMNS channels by SCALE_COLUMNS features, as block-scaled checkpoints do. It is the faster
of the two, but only fits a matrix whose channels have kept their places in those squares.
"""

FP4_VALUES = tuple(sign * size for sign in (1.0, -1.0) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6))
GROUP_SIZES = (16, 32, 64, 128)


@dataclass(frozen=True)
class GroupFormat:
    """Weights as codes, with a scale for each group of a channel's adjacent input features.

    "int4", "int8"   (code - zero point) * scale, where the scale may be negative
    "nvfp4"          FP4_VALUES[code] * scale * the channel's factor
    "mxfp4"          FP4_VALUES[code] * 2 ** (scale - 127)
    """

    codes: Literal["int4", "int8", "nvfp4", "mxfp4"]
    group_size: int  # in a `Linear`, one of GROUP_SIZES that divides its in_features
    # FP8 for "nvfp4" and uint8 for "mxfp4". For integers it is float16, bfloat16 or float32,
    # whatever the model's type.
    scale_dtype: torch.dtype
    zero_points: bool = False  # Without them, integers have the zero point 8 or 128.
    reordered: bool = False  # whether the matrix has a `Linear.order`

    @property
    def bits(self) -> int:
        return 8 if self.codes == "int8" else 4


@dataclass(frozen=True)
class GroupedWeights:
    """Some output channels of a matrix, in the one layout that every backend loads from."""

    format: GroupFormat
    codes: Tensor  # [channels, in_features], uint8: a whole byte for each code
    scales: Tensor  # [channels, groups]
    zero_points: Tensor | None = None  # [channels, groups], uint8
    factors: Tensor | None = None  # [channels], float32; only for "nvfp4"


Activation = Literal["silu", "gelu", "sigmoid", "relu2"]
"""The activation of a gate. "gelu" is the tanh approximation.

"relu2" is the squared ReLU of an MLP that has no gate projection. Its up projection is its own
gate, so on a gate it acts as ReLU: relu(up) * up.
"""


EncoderActivation = Literal["identity", "gelu", "geglu"]
"""What follows a matmul in an encoder. "geglu" is GELU of the first half times the second half.

Here GELU is the exact one, with erf.
"""


@dataclass(frozen=True)
class RowState:
    """The running requests' state. Each tensor is [rows] unless its comment gives a shape."""

    # The prompt and the output so far; -1 where the prompt came as embeddings.
    tokens: Tensor  # [rows, max_model_len]
    kv_length: Tensor  # how many tokens have their KV computed, the running step's included
    block_tables: tuple[Tensor, ...]  # for each cache group, [rows, blocks]
    lora_index: Tensor  # which of `LoraWeights`' adapters the row uses; 0 for the base model

    temperature: Tensor  # zero for greedy
    top_k: Tensor  # zero for no limit
    top_p: Tensor
    min_p: Tensor
    seed: Tensor  # [rows, 2]: the low 32 bits, then the high

    frequency_penalty: Tensor
    presence_penalty: Tensor
    repetition_penalty: Tensor
    # Token counts for the penalties, indexed by position like `tokens`. The position at which a
    # token first occurs holds twice its count in the output, plus one if it is in the prompt.
    # Other positions hold zero. Only rows that have a penalty keep their counts up to date.
    counts: Tensor  # [rows, max_model_len]

    restricted: Tensor  # whether `allowed` applies
    allowed: Tensor  # [rows, vocab / 32]: a bit for each token, lowest bit first
    bias_count: Tensor  # how many entries of the next two are in use
    bias_tokens: Tensor  # [rows, MAX_LOGIT_BIAS], distinct
    bias_values: Tensor  # [rows, MAX_LOGIT_BIAS]

    # A ban is a token sequence whose last token may not follow the others. The first `stop_count`
    # bans are stop tokens, and hold only while the row has fewer than `min_length` tokens.
    ban_count: Tensor
    stop_count: Tensor
    min_length: Tensor
    ban_bounds: Tensor  # [rows, MAX_BANS + 1]: ban i is ban_tokens[bounds[i]:bounds[i + 1]]
    ban_tokens: Tensor  # [rows, MAX_BAN_TOKENS]

    # How many top logprobs to report with each token, or -1 to report no logprobs at all.
    logprobs: Tensor  # for sampled tokens
    prompt_logprobs: Tensor  # for prompt tokens


@dataclass(frozen=True)
class SlotOrder:
    """The step's slots: decodes first, then prefills, then padding with row 0 and query_len 0.

    Under speculative decoding, each draft is one more decode slot of its row, right after the slot
    of the token before it. Drafts are stored in the row's history after its newest token, and a
    slot's depth is how far after that token its own lies.
    """

    rows: Tensor  # [slots]
    query_lens: Tensor  # [slots]: how many tokens each slot computes in this step
    decodes: Tensor  # [1]: how many slots are decodes
    depths: Tensor | None = None  # [slots]; None without speculation


@dataclass(frozen=True)
class Batch:
    """The step's tokens, slot after slot, padded with token 0 at position 0 of row 0."""

    order: SlotOrder
    has_prefills: bool
    slot_ends: Tensor  # [slots]: the cumulative sum of the query lengths
    token_ids: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    token_rows: Tensor  # [tokens]: the row that each token belongs to
    # Only a model that takes images has the rest, and they are zero in a prompt without any.
    rope_offsets: Tensor | None = None  # [tokens]: added to the position, to index the RoPE table
    lookahead: Tensor | None = None  # [tokens]: how many later tokens of its slot it attends to


@dataclass(frozen=True)
class LayerCache:
    """One layer's paged KV cache, in the model's type or in FP8.

    Positions that a request has not written may hold anything, even NaN.

    Latent attention has one KV head, whose key is the latent vector and then the rotary key. Its
    value is the latent vector, so `values` is a view of the first columns of `keys`.
    """

    keys: Tensor  # [blocks, kv_heads, BLOCK_SIZE, head_dim]
    values: Tensor  # [blocks, kv_heads, BLOCK_SIZE, value_dim]: head_dim, unless it is latent

    @property
    def rope_dim(self) -> int:
        """The size of latent attention's rotary key. It is zero for any other attention."""
        return self.keys.shape[3] - self.values.shape[3]


@dataclass(frozen=True)
class DeltaNetState:
    """The state that one Gated DeltaNet or Mamba-2 layer keeps for each row.

    A token at position 0 starts from zeros instead of reading the state, so a reused row needs no
    clearing. The rows' three tensors have the same stride from row to row.

    A backend may keep a decode's update in `pending_updates` instead of writing it to the recurrent
    state. A row must then have no prefill after a decode, unless that prefill starts at position 0
    or from a snapshot.

    A draft leaves its row's state alone. What it would change is kept under its slot until the
    step's `commit_drafts`, so the memory for drafts does not grow with the number of rows.
    """

    conv_state: Tensor  # [rows, conv_size - 1, channels]: the latest inputs, oldest first
    recurrent_state: Tensor  # [rows, value_heads, key_dim, value_dim]
    # [rows, value_heads, MAX_PENDING_UPDATES, key_dim + value_dim + PENDING_UPDATE_EXTRA]
    pending_updates: Tensor
    # These two have the same stride from slot to slot, and are None without speculation.
    draft_inputs: Tensor | None = None  # [slots, channels]: each draft's input to the convolution
    draft_updates: Tensor | None = None  # [slots, value_heads, as many as a pending update]

    def layer(self, index: int) -> "DeltaNetState":
        """Returns one layer's state, out of a stack of all layers along a first dimension."""
        tensors: list[Any] = [None if part is None else part[index] for part in vars(self).values()]
        return DeltaNetState(*tensors)


@dataclass(frozen=True)
class Norm:
    """The parameters of an RMSNorm."""

    weight: Tensor  # [size]
    eps: float
    model_dtype: torch.dtype | None = None  # set if the weight is more precise than the model

    @property
    def dtype(self) -> torch.dtype:
        """The type of the model's activations."""
        return self.model_dtype or self.weight.dtype

    @classmethod
    def identity(cls, size: int, dtype: torch.dtype, device: torch.device) -> "Norm":
        """Returns a norm that changes nothing, so that a sublayer without one can use fused ops.

        In `x * weight / sqrt(mean(x**2) + eps)`, the mean vanishes beside an `eps` of 2**60, and a
        weight of 2**30 cancels the root. Both are powers of two, so nothing is rounded. A kernel
        must keep `x * weight` in float32, as it must for any float32 weight.
        """
        return cls(torch.full((size,), 2.0**30, device=device), 2.0**60, dtype)


@dataclass(frozen=True)
class LayerNorm:
    """The parameters of a LayerNorm, which only encoders and vision towers have."""

    weight: Tensor  # [size], float32, or on a GPU any floating-point type
    bias: Tensor  # likewise
    eps: float
    dtype: torch.dtype  # the type of the model's activations


class QueryScale(NamedTuple):
    """Multiplies a token's queries by `factor * (1 + growth * log(1 + position // period))`."""

    factor: float = 1.0
    growth: float = 0.0
    period: int = 1


@dataclass(frozen=True)
class Linear:
    """A weight matrix with its bias and scales, or a stack of them along a first dimension."""

    weight: Tensor  # [out_features, in_features], unless the backend packs it
    bias: Tensor | None = None  # [out_features]
    scales: Tensor | None = None  # what quantized weights are multiplied by; see `WeightFormat`
    # A matrix may fuse several of the checkpoint's modules, such as q_proj, k_proj and v_proj, each
    # of which has its own LoRA weights.
    first_module: int = 0  # the first one's index in `LoraWeights.table`; the others follow it
    output_sizes: tuple[int, ...] = ()  # each one's out_features
    format: WeightFormat | GroupFormat | None = None  # None if the weights are not quantized
    shape: tuple[int, ...] = ()  # [out_features, in_features], however the backend packs them
    # The rest is for a `GroupFormat`. The backend chooses the layout of the first two.
    zero_points: Tensor | None = None
    factors: Tensor | None = None
    # [in_features], int32. If it is set, the matrix multiplies `x[:, order]`, although LoRA still
    # takes `x`. An index may occur twice, so in_features may be more than the width of `x`.
    order: Tensor | None = None

    @property
    def grouped(self) -> GroupFormat | None:
        """The format, if the matrix came from `new_grouped`."""
        return self.format if isinstance(self.format, GroupFormat) else None

    def member(self, index: int) -> "Linear":
        """Returns a view of one matrix of a stack."""
        tensors: dict[str, Any] = {
            name: value[index] for name, value in vars(self).items() if isinstance(value, Tensor)
        }
        return replace(self, shape=self.shape[1:], **tensors)

    def joined(self) -> "Linear":
        """Returns a view of a grouped stack as one tall matrix, for `load_grouped` to fill.

        This needs a layout with a row for each output channel, which the CPU backend's is not.
        """
        tensors: dict[str, Any] = {
            name: value.view(-1, *value.shape[2:])
            for name, value in vars(self).items()
            if isinstance(value, Tensor)
        }
        matrices, channels, in_features = self.shape
        return replace(self, shape=(matrices * channels, in_features), **tensors)


class ClampedSwiglu(NamedTuple):
    """The variant of SwiGLU that gpt-oss's experts apply.

    gate, up = min(gate, limit), clamp(up, -limit, limit)
    result = gate * sigmoid(alpha * gate) * (up + 1)
    """

    limit: float
    alpha: float


@dataclass(frozen=True)
class Experts:
    """The experts of one mixture-of-experts layer. Each is an MLP.

    With the activation "relu2", `gate_up` holds only the up projection.

    Either stack may have a bias, [experts, out_features]. That of `down` is part of an expert's
    output, so the routing weight multiplies it too.
    """

    gate_up: Linear  # [experts, 2 * intermediate_size, hidden_size], the gate's channels first
    down: Linear  # [experts, hidden_size, intermediate_size]
    top_k: int  # how many experts each token is routed to
    normalized: bool  # whether a token's top-k routing weights are rescaled to add up to one
    activation: Activation = "silu"
    gains: Tensor | None = None  # [experts]: a factor for each expert's routing weight
    router_bias: Tensor | None = None  # [experts], float32: added to the router's logits
    clamped: ClampedSwiglu | None = None  # If it is set, it takes the place of `activation`.
    # [experts], float32. If it is set, the routing weights are the logits' sigmoids instead of
    # their softmax, and the top-k experts are those for which the sigmoid plus this is highest.
    choice_bias: Tensor | None = None
    # The number of equal groups of adjacent experts, and how many of them a token chooses within.
    # A group's score is its best expert's, or with `choice_bias` the sum of its best two.
    groups: tuple[int, int] | None = None
    # Under expert parallelism, the stacks and the adapters have only these of the router's experts.
    # A token's other experts then add nothing to its result.
    held: range | None = None


@dataclass(frozen=True)
class DeltaNetWeights:
    """The weights of a Gated DeltaNet layer, other than its input and output projections."""

    conv_weight: Tensor  # [conv_size, channels]
    # For each token, the recurrent state is multiplied by exp(decay_rate * softplus(a + dt_bias)).
    decay_rates: Tensor  # [value_heads], negative
    dt_bias: Tensor  # [value_heads]
    norm: Norm  # over each head's output


@dataclass(frozen=True)
class MambaWeights:
    """The weights of a Mamba-2 layer, other than its projections and its norm.

    Mamba-2 is a Gated DeltaNet without the delta rule's correction. Its C, B and x are q, k and v,
    its groups are key heads, and its state size is key_dim.
    """

    conv_weight: Tensor  # [conv_size, channels]
    conv_bias: Tensor  # [channels]
    # A token's time step is dt = softplus(a + dt_bias). The state is multiplied by
    # exp(decay_rate * dt), and then gains outer(k, dt * v).
    decay_rates: Tensor  # [value_heads], negative
    dt_bias: Tensor  # [value_heads]
    skip: Tensor  # [value_heads]: the paper's D. This many times v is added to the output.


RecurrentWeights = DeltaNetWeights | MambaWeights


@dataclass(frozen=True)
class LatentWeights:
    """What makes each head's key and value from a latent vector: the two parts of `kv_b_proj`.

    The matrices are plain tensors in the model's type, in every backend.
    """

    keys: Tensor  # [heads, nope_dim, rank]: gives the part of a key that is not rotated
    values: Tensor  # [heads, value_dim, rank]
    scale: float  # what the absorbed queries are multiplied by
    first_module: int = 0  # the index of `keys` in `LoraWeights.table`; `values` follows it


@dataclass(frozen=True)
class LoraWeights:
    """The LoRA adapters that are on the device, by LoRA index. Index 0 is the base model.

    For each module that it adapts, an adapter has `lora_a` [rank, in_features] and `lora_b`
    [rank, out_features]. `lora_b` is already scaled, so the adapter adds `x @ lora_a.T @ lora_b`.
    For a stack of experts, both have a leading dimension for the experts, which all have one rank.
    """

    weights: Tensor  # [max_loras, elements]: LoRA index i's matrices are all in weights[i - 1]
    # For each LoRA index and module: the rank, then where `lora_a` and `lora_b` start, in units of
    # LORA_UNIT elements. Rank zero means no adapter, which is what index 0 has for every module.
    table: Tensor  # [1 + max_loras, modules, 3]
    max_rank: int
    on_experts: bool = False  # whether there is room for adapters on experts and routers


class RowAdapters(NamedTuple):
    """The adapters on the device, and which of them each row uses."""

    indices: Tensor  # [rows]: `RowState.lora_index`
    adapters: LoraWeights
