"""Declares the fused ops that models and the sampler are written against.

Each backend is a module that satisfies `Ops`: `reference` in plain torch, `cuda` in Triton and
`cpu` in numba. The reference backend defines what each op means, and the others are tested against
it. `state.py` describes the tensors that ops take. A backend may return activations in float32
even when the model is 16-bit.

A GPU op never reads a device value on the host, so every op can be captured in a CUDA graph.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Protocol, TypeVar

import torch
from torch import Tensor

from headrace.kernels.state import (
    Activation,
    Batch,
    DeltaNetState,
    EncoderActivation,
    Experts,
    GroupedWeights,
    GroupFormat,
    LatentWeights,
    LayerCache,
    LayerNorm,
    Linear,
    LoraWeights,
    Norm,
    QueryScale,
    RecurrentWeights,
    RowAdapters,
    RowState,
    SlotOrder,
    WeightFormat,
)

Main = TypeVar("Main")
Side = TypeVar("Side")

# A `plan_*` op does once per step the work that all layers share, and returns one of these
# functions for each layer to call.


class AttentionFn(Protocol):
    def __call__(self, q: Tensor, cache: LayerCache, sinks: Tensor | None = None) -> Tensor:
        """Runs one layer's attention.

        It takes queries [tokens, heads, head_dim] and returns [tokens, heads * value_dim]. Scores
        are scaled by 1 / sqrt(head_dim). The step's own keys and values must already be in `cache`.
        A latent cache goes with no window and no sinks.

        `sinks` [heads] is float32. A head's sink is one more score in each of its softmaxes, which
        is not scaled and whose value is zero.
        """


class OneTokenFn(Protocol):
    def __call__(
        self,
        qkv: Tensor,
        norms: tuple[Norm, ...],
        cos_sin: Tensor,
        batch: Batch,
        block_table: Tensor,
        cache: LayerCache,
        window: int | None,
        sinks: Tensor | None,
    ) -> Tensor:
        """Runs `rope_and_store` and then attention, for a batch of one token.

        The head size is a power of two, from 16 up.
        """


class OneLatentFn(Protocol):
    def __call__(
        self,
        q: Tensor,
        kv: Tensor,
        norm: Norm,
        weights: LatentWeights,
        cos_sin: Tensor,
        batch: Batch,
        block_table: Tensor,
        cache: LayerCache,
    ) -> Tensor:
        """Does all from `store_latents` to `expand_values`, in a step of one token without LoRA."""


LoraFn = Callable[..., Tensor]
"""`apply_lora(x, out, linear, gated)` adds each token's LoRA adapter to the result of a matmul.

`x` [tokens, in_features] is the matmul's input. `out` [tokens, out_features] is its result before
any gating, and may be overwritten. The function returns the adapted result, after SwiGLU if
`gated`. A model passes it to the matmul ops, and calls it itself only on the result of `logits`.
`linear` fuses at most four modules. A step's calls share counters on the device, so only one branch
of `in_parallel` may make them.
"""

TwoWayFn = Callable[[Tensor, Tensor, Tensor, int | None], Tensor]
"""`attend(q, k, v, reach)` runs one layer's attention in an encoder.

It takes three tensors [tokens, heads, head_dim], of which the first two have the same strides, and
returns [tokens, heads * head_dim]. A token attends to the tokens of its slot that are at most
`reach` away on either side, or to all of them if that is None. Scores are scaled as usual.
"""

AverageFn = Callable[[Tensor], Tensor]
"""`average(x)` returns the mean of every tensor-parallel rank's `x`, and may overwrite `x`."""

MoeFn = Callable[[Tensor, Tensor, Experts], Tensor]
"""`moe(x, scores, experts)` runs one mixture-of-experts layer.

It takes `x` [tokens, hidden_size] and the router's logits [tokens, experts] without their bias, and
returns [tokens, hidden_size]: for each token, the weighted sum of the outputs of its top-k experts.
"""

DeltaNetFn = Callable[[Tensor, Tensor, RecurrentWeights, DeltaNetState], Tensor]
"""`delta_net(qkvz, ba, weights, state)` runs one Gated DeltaNet layer, without its projections.

`qkvz` [tokens, channels + value_heads * value_dim] holds each token's q, k and v, which are the
convolution's channels, and then its output gate z. `ba` [tokens, 2 * value_heads] holds b, which
sets the update's strength, and then a, which sets the decay. The function advances `state` in place
and returns [tokens, value_heads * value_dim].

With `MambaWeights` it runs a Mamba-2 layer. `qkvz` then has no z and `ba` has no b, and the result
is still to go through `gated_norm`.

A draft sees the drafts before it, which must be in the same batch, but does not advance its row's
state until `commit_drafts`. No depth may be negative.
"""


class Ops(Protocol):
    """The functions that a backend's module provides."""

    def compiling(self) -> AbstractContextManager[None]:
        """Returns a context in which ops may only compile their kernels, in parallel.

        The results of ops called in the context are garbage.
        """

    def in_parallel(
        self, num_tokens: int, main: Callable[[], Main], side: Callable[[], Side]
    ) -> tuple[Main, Side]:
        """Returns the results of `main` and `side`, whose ops the backend may run at the same time.

        Neither may write a tensor that the other uses, or communicate with other ranks. Only one
        of them may call a given plan's function, since a plan owns scratch memory. `side` should
        be the shorter one, and `num_tokens` is the number of tokens that they work on.
        """

    # Weight matrices

    def new_linear(
        self,
        shape: tuple[int, ...],
        dtype: torch.dtype,
        device: torch.device,
        biased: bool = False,
        storage: WeightFormat | None = None,
    ) -> Linear:
        """Allocates a weight matrix in this backend's layout, for `load_channels` to fill.

        `shape` is [out_features, in_features], with a leading dimension for a stack of experts.
        `storage` is the quantized format; without one, the weights are of type `dtype`.
        """

    def load_channels(
        self,
        linear: Linear,
        first: int,
        lines: Tensor,
        gated: bool = False,
        scales: Tensor | None = None,
    ) -> None:
        """Copies `lines` [channels, in_features] into the output channels from `first` on.

        If the weights are already quantized as the matrix stores them, `scales` [channels, blocks]
        comes with them. Otherwise a quantized matrix quantizes them here. A matrix that is loaded
        as `gated` may be laid out differently, and can only be used by `norm_gated_linear`.
        """

    def new_grouped(
        self,
        shape: tuple[int, ...],
        dtype: torch.dtype,
        device: torch.device,
        biased: bool,
        storage: GroupFormat,
    ) -> Linear | None:
        """Like `new_linear`, allocates a matrix in a grouped format, for `load_grouped` to fill.

        Every op that multiplies takes such a matrix, but `embed` does not. The caller sets its
        `order`. A backend that has no kernel for this format and shape returns None, and the
        caller then dequantizes the weights into a matrix from `new_linear`.
        """

    def load_grouped(
        self, linear: Linear, first: int, lines: GroupedWeights, gated: bool = False
    ) -> None:
        """Like `load_channels`, repacks `lines` into the output channels from `first` on.

        `lines` has the matrix's format and device. Several threads may load one matrix at once,
        each with its own channels, which may start and end anywhere.
        """

    # Inputs

    def apply_writes(self, arena: Tensor, writes: Tensor) -> None:
        """Sets `arena[index] = value` for each pair in `writes`, an int64 tensor [n, 2].

        `arena` is the flat int32 buffer that holds every row's state. The indices must be distinct.
        `writes` may be in pinned host memory.
        """

    def prepare_inputs(
        self, rows: RowState, order: SlotOrder, tokens: int, has_prefills: bool
    ) -> Batch:
        """Gathers the step's tokens from their rows into a `Batch`, padded to `tokens` tokens.

        Each slot takes its row's next `query_len` tokens, and advances `rows.kv_length` past them.
        A slot whose depth is not zero advances nothing; its token lies `depth` positions after the
        one that a slot of depth zero takes.
        """

    def embed(
        self,
        token_ids: Tensor,
        table: Linear,
        out: Tensor,
        scale: float = 1.0,
        default_id: int = -1,
    ) -> None:
        """Writes the embeddings of `token_ids` [tokens], times `scale`, to `out`.

        `table` is [vocab, hidden_size] and `out` is [tokens, hidden_size]. An id of -1 stands for
        `default_id`. If that is -1 too, `out` keeps what it holds, which is how prompt embeddings
        and pictures get through.
        """

    # Layers. An op that takes `x` and `residual`, both [tokens, hidden_size], first adds them, and
    # returns the sum as the new residual. It may overwrite both. If `residual` is None, the sum is
    # `x` itself. In these ops, `rms_norm` and `add`, `x` may be partial sums from `linear`.

    def add_rms_norm(self, x: Tensor, residual: Tensor | None, norm: Norm, out: Tensor) -> Tensor:
        """Writes the RMSNorm of `x + residual` to `out`, and returns the new residual.

        `out` [tokens, hidden_size] may be `x`, or `residual` if the new residual is not needed.
        """

    def normed_sum(self, x: Tensor, residual: Tensor | None, norm: Norm) -> tuple[Tensor, Tensor]:
        """Returns the RMSNorm of `x + residual`, ready for a matmul, and the new residual.

        This is `add_rms_norm` with an output tensor that the backend chooses.
        """

    def rms_norm(self, x: Tensor, norm: Norm) -> Tensor:
        """Returns the RMSNorm of `x` [tokens, size], and leaves `x` unchanged."""

    def gated_norm(
        self, x: Tensor, gates: Tensor, norm: Norm, groups: int, variances: Tensor | None = None
    ) -> Tensor:
        """Returns the RMSNorm of `x * silu(gates)` [tokens, size], and may overwrite `x`.

        Each of `groups` equal runs of channels is normed alone. `norm` has a float32 weight [size].
        The float32 `variances` [tokens, groups] receives each group's mean square plus eps.
        """

    def add(self, x: Tensor, y: Tensor, factor: Tensor | None = None) -> Tensor:
        """Returns `x + y` [tokens, size], times `factor` [1] if there is one."""

    def copy_sum(
        self, x: Tensor, y: Tensor | None, out: Tensor, factor: Tensor | None = None
    ) -> None:
        """Writes `x + y`, or `x` alone, to `out` [tokens, size], times any `factor` [1].

        `x` may be partial sums from `linear`. `x` and `out` may be columns of wider tensors.
        """

    def gate(
        self, gates: Tensor, values: Tensor, activation: Activation, dtype: torch.dtype
    ) -> Tensor:
        """Returns `activation(gates) * values`, ready for a matmul in a model of type `dtype`.

        `values` and the result are [tokens, size]. `gates` is [tokens, size] or [tokens, 1].
        """

    def plan_lora(self, batch: Batch, lora_indices: Tensor, adapters: LoraWeights) -> LoraFn:
        """Returns the step's `apply_lora`, with which the matmul ops apply each token's adapter.

        `lora_indices` [rows] gives each row's LoRA index, which is 0 for the base model.
        """

    def linear(self, x: Tensor, linear: Linear, apply_lora: LoraFn | None = None) -> Tensor:
        """Returns `x @ weight.T + bias` [tokens, out_features] for `x` [tokens, in_features].

        A backend that splits the matmul along `in_features` may instead return the partial sums
        [parts, tokens, out_features]. The norms and `add` accept those as their `x`.
        """

    def norm_linear(
        self,
        x: Tensor,
        residual: Tensor | None,
        norm: Norm,
        linear: Linear,
        apply_lora: LoraFn | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Applies RMSNorm and then `linear` to `x + residual`.

        Returns the result [tokens, out_features], never as partial sums, and the new residual.
        """

    def norm_linear_pair(
        self,
        x: Tensor,
        residual: Tensor | None,
        norm: Norm,
        linear: Linear,
        small: Linear,
        apply_lora: LoraFn | None = None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Runs `norm_linear`, and multiplies the same normed input by `small` as `logits` does.

        Returns both results and the new residual. `small` has few channels and is not quantized.
        """

    def norm_gated_linear(
        self,
        x: Tensor,
        residual: Tensor | None,
        norm: Norm,
        linear: Linear,
        apply_lora: LoraFn | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Runs `norm_linear` and then SwiGLU: SiLU of the first half times the second half.

        Returns the result [tokens, out_features / 2] and the new residual.
        """

    def joint_qk_norm(
        self, qkv: Tensor, q_norm: Norm, k_norm: Norm, average: AverageFn | None
    ) -> None:
        """Norms in place each token's queries, over all heads at once, and then likewise its keys.

        In `qkv` [tokens, size], they are the first columns, as many as their norms have weights. If
        other ranks hold some of the heads, `average` gets the mean squares, float32 [tokens, 2].
        """

    def rope_and_store(
        self,
        qkv: Tensor,
        norms: tuple[Norm, ...] | None,
        cos_sin: Tensor,
        batch: Batch,
        block_table: Tensor,
        cache: LayerCache | None,
        scale: QueryScale | None = None,
    ) -> Tensor:
        """Norms and rotates the queries and keys, and writes the keys and values to `cache`.

        Returns the queries [tokens, heads, head_dim], multiplied by any `scale`.

        `qkv` is [tokens, (heads + 2 * kv_heads) * head_dim], and may be overwritten. If `cache` is
        None, `qkv` holds only queries and nothing is stored. `cos_sin` [positions, head_dim] holds
        each position's cosines and then its sines. `block_table` is [rows, blocks]. Any
        `batch.rope_offsets` move a token's entry in `cos_sin`, but not its place in the cache.

        `norms`, if any, are the per-head RMSNorms of the queries and the keys. If there is a third,
        the values are normed too; its weight must be all ones.
        """

    def plan_attention(
        self,
        batch: Batch,
        block_table: Tensor,
        window: int | None,
        heads: int,
        cache: LayerCache,
        cap: float | None = None,
    ) -> AttentionFn:
        """Returns the step's causal attention function for the layers of one cache group.

        `block_table` is the group's, [rows, blocks]. With a sliding `window`, a token attends to
        that many positions, its own included. `heads` counts the query heads, and `cache` is any
        one layer's cache: all of the group's have the same shape and type.

        With `batch.lookahead`, a prefill's token also attends to that many tokens after it. With a
        `cap`, which latent attention cannot have, each score becomes `cap * tanh(score / cap)`.
        """

    @property
    def attend_one_token(self) -> OneTokenFn | None:
        """The fused function, or None if the backend has nothing faster than the two ops."""

    # Latent attention runs in its absorbed form: the queries are taken into the space of the latent
    # vectors, `plan_attention`'s function attends to those, and its result is taken out again.
    # With `lora`, each token's adapter for `kv_b_proj` is applied on both ways.

    def store_latents(
        self,
        kv: Tensor,
        norm: Norm,
        cos_sin: Tensor,
        batch: Batch,
        block_table: Tensor,
        cache: LayerCache,
    ) -> None:
        """Norms each token's latent vector, rotates its rotary key, and writes both to `cache`.

        `kv` is float32 [tokens, rank + rope_dim], and `cos_sin` is [positions, rope_dim].
        """

    def absorb_queries(
        self,
        q: Tensor,
        weights: LatentWeights,
        cos_sin: Tensor,
        batch: Batch,
        lora: RowAdapters | None = None,
    ) -> Tensor:
        """Returns queries for a latent cache, [tokens, heads, rank + rope_dim], times their scale.

        `q` is [tokens, heads * (nope_dim + rope_dim)]. The first part of each head is multiplied by
        `weights.keys`, and the second is rotated.
        """

    def expand_values(
        self, x: Tensor, weights: LatentWeights, batch: Batch, lora: RowAdapters | None = None
    ) -> Tensor:
        """Takes attention's result [tokens, heads * rank] to [tokens, heads * value_dim]."""

    @property
    def attend_one_latent(self) -> OneLatentFn | None:
        """The fused function, or None if the backend has nothing faster than the separate ops."""

    def plan_experts(self, batch: Batch, count: int, lora: RowAdapters | None = None) -> MoeFn:
        """Returns the step's mixture-of-experts function, for layers of `count` experts each.

        Among experts with equal scores, the one with the lowest index is chosen. With `lora`, each
        token's adapter is applied to its experts' gate, up and down projections.
        """

    def plan_delta(self, batch: Batch, dtype: torch.dtype) -> DeltaNetFn:
        """Returns the step's Gated DeltaNet or Mamba-2 function, for a model of type `dtype`."""

    # Encoders. In their batches each slot holds one whole text, and its row is its own index.

    def add_layer_norm(
        self, x: Tensor, residual: Tensor | None, norm: LayerNorm, keep_sum: bool = False
    ) -> tuple[Tensor, Tensor]:
        """Returns the LayerNorm of `x + residual`, ready for a matmul, and the new residual.

        With `keep_sum` that is the sum, and otherwise it is the norm's result too. `x` may be
        partial sums from `linear`.
        """

    def activated_linear(self, x: Tensor, linear: Linear, activation: EncoderActivation) -> Tensor:
        """Returns the activation of `x @ weight.T + bias`, never as partial sums."""

    def plan_two_way(self, batch: Batch, head_dim: int, dtype: torch.dtype) -> TwoWayFn:
        """Returns the step's attention function, for an encoder of type `dtype`."""

    def select(self, hidden: Tensor, sources: Tensor) -> Tensor:
        """Returns `hidden[sources]` for `hidden` [tokens, hidden_size] and `sources` [samples]."""

    def store_states(self, x: Tensor, batch: Batch, kv_length: Tensor | None, out: Tensor) -> None:
        """Copies tokens' vectors from `x` [tokens, size] to their rows of `out` [rows, size].

        With `kv_length` [rows], a row takes its token at position `kv_length - 1`, if the batch has
        that token. Without it, every token is copied, so a row must have no more than one.
        """

    def logits(self, hidden: Tensor, head: Linear) -> Tensor:
        """Returns `hidden @ weight.T` [tokens, out_features] in float32.

        `head` is a matrix such as the LM head or a router, which has no bias.
        """

    def spread_logits(self, logits: Tensor, columns: Tensor) -> Tensor:
        """Returns `logits[:, columns]` for int32 `columns` [vocab], with -inf where a column is -1.

        It takes logits over a draft head's smaller vocabulary to those over the target's.
        """

    def cap_logits(self, logits: Tensor, cap: float) -> None:
        """Soft-caps `logits` in place: each becomes `cap * tanh(logit / cap)`."""

    # Sampling. A sample is one vector of logits from which a token is sampled. `logits` is float32
    # [samples, vocab], and `sample_rows` [samples] gives each sample's row in `rows`.
    #
    # Under speculative decoding a row has several consecutive samples, and `depths` [samples]
    # numbers them from zero. A sample at depth d treats its row's first d drafts as output.
    # If `depths` is None, every depth is zero.

    def copy_logits(self, logits: Tensor, rows: RowState, sample_rows: Tensor) -> Tensor:
        """Returns a copy of `logits`, from which to report logprobs after `logits` has changed.

        Only the samples whose rows ask for logprobs are copied. The rest is uninitialized.
        """

    def ban_padding(self, logits: Tensor, token_count: int) -> None:
        """Sets the logits from `token_count` on to -inf: the tokenizer has no such ids."""

    def mask_logits(
        self,
        logits: Tensor,
        rows: RowState,
        sample_rows: Tensor,
        masks: Tensor,
        sample_masks: Tensor,
    ) -> None:
        """Sets to -inf the logits of tokens that a row's `allowed` or a grammar's mask excludes.

        `masks` [masks, vocab / 32] holds bitmasks laid out as `rows.allowed` is. `sample_masks`
        [samples] gives each sample's index into `masks`, or -1 if it has no mask.
        """

    def bias_and_ban(
        self, logits: Tensor, rows: RowState, sample_rows: Tensor, depths: Tensor | None = None
    ) -> None:
        """Adds each row's logit biases in place, and sets its banned tokens' logits to -inf."""

    def penalize(
        self, logits: Tensor, rows: RowState, sample_rows: Tensor, depths: Tensor | None = None
    ) -> None:
        """Applies the repetition penalty in place, then the frequency and presence penalties."""

    def find_cutoffs(self, logits: Tensor, rows: RowState, sample_rows: Tensor) -> Tensor:
        """Returns a threshold for each sample, [samples], that applies min-p, top-k and top-p.

        A token passes those filters, in that order, exactly if its logit is at least the threshold.
        Tokens that tie at the threshold therefore all pass.
        """

    def sample(
        self,
        logits: Tensor,
        cutoffs: Tensor,
        rows: RowState,
        sample_rows: Tensor,
        out: Tensor,
        depths: Tensor | None = None,
    ) -> None:
        """Samples a token among the logits that reach `cutoffs` [samples], into `out` [samples].

        It uses the Gumbel-max trick, with noise that depends only on the row's seed, the position
        and the token id. At temperature zero it takes the largest logit. A sample that fails gets
        NAN_LOGITS or NO_TOKEN_LEFT instead of a token.
        """

    def append_tokens(
        self, tokens: Tensor, rows: RowState, sample_rows: Tensor, depths: Tensor | None = None
    ) -> None:
        """Appends the sampled `tokens` [samples] to their rows' histories and penalty counts.

        A sample that failed appends token 0. A sample at a depth above zero is accepted only if
        every draft before it equals the token sampled in its place. It then advances `kv_length`;
        otherwise its entry in `tokens` is overwritten with REJECTED.
        """

    def commit_drafts(
        self,
        tokens: Tensor,
        rows: RowState,
        sample_rows: Tensor,
        depths: Tensor,
        layers: DeltaNetState,
    ) -> None:
        """Advances the rows' recurrent state past the drafts that `append_tokens` has accepted.

        It takes that op's arguments as the op left them, and a draft's sample has the index of its
        slot. `layers` is a stack of every layer's state, along a first dimension.
        """

    def store_drafts(
        self, tokens: Tensor, rows: RowState, sample_rows: Tensor, depths: Tensor
    ) -> None:
        """Writes a draft model's `tokens` [samples] to their rows' histories as the next drafts.

        Each goes to position `kv_length + depth`. A sample that failed writes token 0.
        """

    def match_ngrams(
        self, rows: RowState, sample_rows: Tensor, depths: Tensor, out: Tensor
    ) -> None:
        """Finds an earlier copy of each row's last few tokens, and drafts what followed it.

        It runs after `append_tokens`, for the samples at depth zero. The longest match wins, with
        lengths counted up to LONGEST_MATCH, and the latest wins a tie. `out` [samples] gets the
        match's length. MAX_DRAFTS drafts are written after the newest token whatever that length
        is, or as many as the row has room for.
        """

    def logprobs(
        self,
        logits: Tensor,
        tokens: Tensor,
        sample_rows: Tensor,
        wanted: Tensor,
        token_count: int,
        out: Tensor,
        processing: tuple[Tensor, Tensor] | None = None,
    ) -> None:
        """Writes the logprobs of `tokens` [samples], and of the likeliest tokens, to `out`.

        `wanted` [rows] says how many top tokens each row reports; at -1 its samples are skipped.
        `out` is int32 [samples, 1 + MAX_LOGPROBS, 2], with logprobs stored as their float32 bits.
        Entry 0 is the token's rank, from 1, and its logprob. The next `wanted[row]` entries are the
        ids and logprobs of the likeliest tokens below `token_count`, with id -1 once no possible
        token is left.

        To report the distribution that was sampled from instead of the raw one, pass `processing`:
        the temperatures [rows] and the cutoffs [samples].
        """
