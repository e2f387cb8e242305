"""Runs a Gated DeltaNet's short causal convolution, fused with SiLU and the L2 norm of q and k.

Mamba-2's convolution has a bias, and no L2 norm.

A prefill's tokens are cut into chunks that run in parallel. Only a slot's first chunk reads and
writes its row's conv state, so no two programs race for it. For `scan.py`, one kernel convolves
tokens of every kind and only reads the conv state, which `shift_conv_state` advances afterwards.
"""

import math

import triton
import triton.language as tl
from torch import Tensor

from headrace.kernels.cuda.delta.heads import (
    IS_MAMBA,
    LayerArguments,
    load_gates,
    load_head_weights,
)
from headrace.kernels.cuda.launching import launch_dependents, launch_early, wait_for_inputs
from headrace.kernels.state import Batch, DeltaNetState, MambaWeights, RecurrentWeights

# Each prefill may end in a partly filled chunk. A grid has programs for this many such chunks. If
# there are more, some programs take several chunks in turn.
SPARE_CHUNKS = 8
_CONVOLVED_TOKENS = 8  # per program of `_convolve_tokens`
_MAX_HEAD_CHANNELS = 128  # per program, where the heads are made up


@triton.jit
def find_chunk(
    chunk, chunk_ends, query_lens, slot_ends, PADDED_SLOTS: tl.constexpr, CHUNK_SIZE: tl.constexpr
):
    """Locates one of the step's chunks, given the running count of chunks by slot.

    Returns the chunk's slot, that slot's first token in the batch, the slot's query length, and the
    chunk's offset within the slot.
    """
    slot = tl.sum((tl.load(chunk_ends + tl.arange(0, PADDED_SLOTS)) <= chunk).to(tl.int32))
    query_len = tl.load(query_lens + slot)
    offset = (tl.cdiv(query_len, CHUNK_SIZE) - (tl.load(chunk_ends + slot) - chunk)) * CHUNK_SIZE
    return slot, (tl.load(slot_ends + slot) - query_len).to(tl.int64), query_len, offset


@triton.jit
def _head_channels(
    head,  # counted through the heads of q, then k, then v
    KEY_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
):
    """Returns a head's channels, [1, BLOCK_D], and the mask that leaves out the padding."""
    dim = tl.arange(0, BLOCK_D)[None, :]
    value_head = tl.maximum(head - 2 * KEY_HEADS, 0)
    channel = (head - value_head) * KEY_DIM + value_head * VALUE_DIM + dim
    mask = dim < tl.where(head < 2 * KEY_HEADS, KEY_DIM, VALUE_DIM)
    if KEY_DIM == BLOCK_D and VALUE_DIM == BLOCK_D:
        # These are the same values, in a form that lets Triton vectorize the loads.
        channel = head * BLOCK_D + dim
        mask = dim < BLOCK_D
    return channel, mask


@triton.jit
def _start_sums(conv_bias, channel, mask, TOKENS: tl.constexpr):
    """Returns the bias of a head's channels, or zeros if it is None, as [TOKENS, BLOCK_D]."""
    sums = tl.zeros((TOKENS, channel.shape[1]), tl.float32)
    if conv_bias is not None:
        sums += tl.load(conv_bias + channel, mask, other=0.0)
    return sums


@triton.jit
def _activate(x, head, KEY_HEADS: tl.constexpr, KEY_DIM: tl.constexpr):
    """Applies SiLU to [tokens, BLOCK_D], L2-normalizes q and k, and divides q by sqrt(KEY_DIM)."""
    x *= tl.sigmoid(x)
    if head < 2 * KEY_HEADS:
        inv_norm = tl.rsqrt(tl.sum(x * x, 1) + 1e-6)[:, None]
        x *= inv_norm * tl.where(head < KEY_HEADS, KEY_DIM**-0.5, 1.0)
    return x


@triton.jit
def _convolve_decodes(
    x,  # `_convolve_prefills` describes the arguments that have no comment here.
    conv_weight,
    conv_bias,
    conv_state,
    out,
    slot_rows,
    num_decodes,  # [1]
    x_stride,
    state_stride,
    KEY_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    CHANNELS: tl.constexpr,
    CONV_SIZE: tl.constexpr,
    BLOCK_D: tl.constexpr,
    USE_PDL: tl.constexpr,
):
    """Writes the decodes' q, k and v. All but the newest input is read before the wait.

    The grid is (heads of q, k and v, programs per head). One program takes one head of one decode,
    and then moves on by the grid's size until no decode is left.
    """
    launch_dependents(USE_PDL)  # The next kernel loads its state beside this one's loads.
    head, slot = tl.program_id(0), tl.program_id(1).to(tl.int64)
    channel, mask = _head_channels(head, KEY_HEADS, KEY_DIM, VALUE_DIM, BLOCK_D)
    while slot < tl.load(num_decodes):
        state_ptrs = conv_state + tl.load(slot_rows + slot).to(tl.int64) * state_stride + channel
        inputs = ()
        acc = _start_sums(conv_bias, channel, mask, 1)
        for i in tl.static_range(CONV_SIZE - 1):
            inputs += (tl.load(state_ptrs + i * CHANNELS, mask, other=0.0),)
            acc += inputs[i] * tl.load(conv_weight + i * CHANNELS + channel, mask, other=0.0)
        newest_weight = tl.load(conv_weight + (CONV_SIZE - 1) * CHANNELS + channel, mask, other=0.0)
        wait_for_inputs(USE_PDL)

        inputs += (tl.load(x + slot * x_stride + channel, mask, other=0.0).to(tl.float32),)
        acc += inputs[CONV_SIZE - 1] * newest_weight
        tl.store(out + slot * CHANNELS + channel, _activate(acc, head, KEY_HEADS, KEY_DIM), mask)
        tl.debug_barrier()  # Every thread must have read the old state before it is replaced.
        for i in tl.static_range(CONV_SIZE - 1):
            tl.store(state_ptrs + i * CHANNELS, inputs[i + 1], mask)
        slot += tl.num_programs(1)
    wait_for_inputs(USE_PDL)  # for the programs that had no decode


@triton.jit
def _load_inputs(
    x_ptrs,  # [1, BLOCK_D]: one head's channels of the slot's first token
    state_ptrs,  # [1, BLOCK_D]: the same channels at the start of the row's conv state
    t,  # [tokens, 1]: offsets from the slot's first token
    query_len,
    x_stride,
    has_state,  # 1, or 0 at the start of a sequence
    mask,  # [1, BLOCK_D]
    CONV_SIZE: tl.constexpr,
    CHANNELS,
):
    """Loads a slot's inputs at `t`. A negative `t` reads the conv state, or zero if it has none."""
    new = tl.load(x_ptrs + t.to(tl.int64) * x_stride, mask & (t >= 0) & (t < query_len), other=0.0)
    old = tl.load(state_ptrs + (t + CONV_SIZE - 1) * CHANNELS, mask & (t * has_state < 0), 0.0)
    return new.to(tl.float32) + old


@triton.jit
def _convolve_prefills(
    x,  # [tokens, CHANNELS]: the heads of q, then those of k, then those of v
    conv_weight,  # [CONV_SIZE, CHANNELS]
    conv_bias,  # [CHANNELS], or None
    conv_state,  # [rows, CONV_SIZE - 1, CHANNELS]: each row's last inputs, updated in place
    out,  # [tokens, CHANNELS]
    slot_rows,  # [slots]: each slot's row
    query_lens,  # [slots]
    slot_ends,  # [slots]: where each slot's tokens end in the batch
    positions,  # [tokens]
    chunk_ends,  # [PADDED_SLOTS]: the running count of chunks
    x_stride,
    state_stride,
    KEY_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    CHANNELS: tl.constexpr,
    CONV_SIZE: tl.constexpr,
    PADDED_CONV_SIZE: tl.constexpr,
    BLOCK_D: tl.constexpr,  # the larger of KEY_DIM and VALUE_DIM, padded
    PADDED_SLOTS: tl.constexpr,
    CHUNK_SIZE: tl.constexpr,  # tokens per chunk
    USE_PDL: tl.constexpr,
):
    """Writes the prefills' q, k and v.

    The grid is (heads of q, k and v, programs per head). One program takes one head of one chunk,
    and then moves on by the grid's size until no chunk is left.
    """
    head, chunk = tl.program_id(0), tl.program_id(1)
    channel, mask = _head_channels(head, KEY_HEADS, KEY_DIM, VALUE_DIM, BLOCK_D)
    wait_for_inputs(USE_PDL)

    while chunk < tl.load(chunk_ends + PADDED_SLOTS - 1):
        slot, first_token, query_len, offset = find_chunk(
            chunk, chunk_ends, query_lens, slot_ends, PADDED_SLOTS, CHUNK_SIZE
        )
        has_state = tl.minimum(tl.load(positions + first_token), 1)
        t = tl.arange(0, CHUNK_SIZE)[:, None]
        x_ptrs = x + first_token * x_stride + channel
        state_ptrs = conv_state + tl.load(slot_rows + slot).to(tl.int64) * state_stride + channel
        acc = _start_sums(conv_bias, channel, mask, CHUNK_SIZE)
        for i in tl.static_range(CONV_SIZE):
            shifted_t = offset + t + (i + 1 - CONV_SIZE)
            inputs = _load_inputs(
                x_ptrs, state_ptrs, shifted_t, query_len, x_stride, has_state, mask,
                CONV_SIZE, CHANNELS,
            )  # fmt: skip
            acc += inputs * tl.load(conv_weight + i * CHANNELS + channel, mask, other=0.0)
        out_ptrs = out + (first_token + offset + t) * CHANNELS + channel
        tl.store(
            out_ptrs, _activate(acc, head, KEY_HEADS, KEY_DIM), mask & (offset + t < query_len)
        )
        if offset == 0:
            # The slot's last CONV_SIZE - 1 inputs become the new conv state.
            state_index = tl.arange(0, PADDED_CONV_SIZE)[:, None]
            last_t = state_index + (query_len + 1 - CONV_SIZE)
            new_state = _load_inputs(
                x_ptrs, state_ptrs, last_t, query_len, x_stride, has_state, mask,
                CONV_SIZE, CHANNELS,
            )  # fmt: skip
            tl.debug_barrier()  # Every thread must have read the old state before it is replaced.
            tl.store(
                state_ptrs + state_index * CHANNELS, new_state, mask & (state_index < CONV_SIZE - 1)
            )
        chunk += tl.num_programs(1)


@triton.jit
def _convolve_tokens(
    x,  # `_convolve_prefills` and `LayerArguments` describe the arguments that have no comment.
    conv_weight,
    conv_bias,
    conv_state,
    drafts,  # `DeltaNetState.draft_inputs` and its stride from slot to slot; or None
    ba,
    layer,
    out,
    gates,  # [tokens, value_heads, 2], output: beta and the log of the decay
    token_rows,  # [tokens]
    positions,
    depths,  # [slots], or None
    num_decodes,  # [1]
    num_tokens,  # [1]: how many of the batch's tokens to convolve
    x_stride,
    state_stride,
    SHAPE: tl.constexpr,
    CONV_SIZE: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_T: tl.constexpr,  # tokens per program
    USE_PDL: tl.constexpr,
):
    """Writes the tokens' q, k, v and gates, and keeps the drafts' inputs for `commit.py`.

    The grid is (heads of q, k and v, tiles of tokens).
    """
    KEY_HEADS: tl.constexpr = SHAPE[0]
    CHANNELS: tl.constexpr = 2 * SHAPE[0] * SHAPE[2] + SHAPE[1] * SHAPE[3]
    head = tl.program_id(0)
    token = tl.program_id(1).to(tl.int64) * BLOCK_T + tl.arange(0, BLOCK_T)[:, None]
    exists = token < tl.load(num_tokens)
    channel, channel_mask = _head_channels(head, KEY_HEADS, SHAPE[2], SHAPE[3], BLOCK_D)
    mask = exists & channel_mask
    row = tl.load(token_rows + token, exists, other=0)
    position = tl.load(positions + token, exists, other=0)
    # This many of the inputs before a token are in the batch, and the others in the conv state.
    in_batch = tl.zeros(token.shape, tl.int32)
    for back in tl.static_range(1, CONV_SIZE):
        earlier_row = tl.load(token_rows + token - back, exists & (token >= back), other=-1)
        in_batch += (earlier_row == row).to(tl.int32)
    state_ptrs = conv_state + row.to(tl.int64) * state_stride + channel
    wait_for_inputs(USE_PDL)

    acc = _start_sums(conv_bias, channel, channel_mask, BLOCK_T)
    for i in tl.static_range(CONV_SIZE):
        distance = CONV_SIZE - 1 - i
        is_new = in_batch >= distance
        new = tl.load(x + (token - distance) * x_stride + channel, mask & is_new, other=0.0)
        is_old = ~is_new & (position >= distance)
        old = tl.load(state_ptrs + (i + in_batch) * CHANNELS, mask & is_old, other=0.0)
        inputs = tl.where(is_new, new.to(tl.float32), old)
        acc += inputs * tl.load(conv_weight + i * CHANNELS + channel, channel_mask, other=0.0)
    NORMED_HEADS: tl.constexpr = 0 if SHAPE[IS_MAMBA] else KEY_HEADS
    tl.store(out + token * CHANNELS + channel, _activate(acc, head, NORMED_HEADS, SHAPE[2]), mask)
    if drafts is not None:  # `inputs` are now the tokens' own.
        is_draft = tl.load(depths + token, token < tl.load(num_decodes), other=0) > 0
        tl.store(drafts[0] + token * drafts[1] + channel, inputs, mask & is_draft)
    if head >= 2 * KEY_HEADS:
        value_head = head - 2 * KEY_HEADS
        head_weights = load_head_weights(layer, value_head, SHAPE)
        beta, log_decay = load_gates(ba, token, value_head, head_weights, exists, SHAPE)
        gate_ptrs = gates + (token * SHAPE[1] + value_head) * 2
        tl.store(gate_ptrs, beta, exists)
        tl.store(gate_ptrs + 1, log_decay, exists)


@triton.jit
def shift_conv_state(
    x_ptr,  # the first of the new inputs
    x_stride,
    count,  # how many new inputs there are
    state_ptr,  # one row's conv state
    has_state,  # 1, or 0 at the start of a sequence
    tile,  # which BLOCK_C channels to shift
    SHAPE: tl.constexpr,
    CONV_SIZE: tl.constexpr,
    BLOCK_C: tl.constexpr,
):
    """Appends inputs to some channels of a conv state, which keeps the last CONV_SIZE - 1."""
    CHANNELS: tl.constexpr = 2 * SHAPE[0] * SHAPE[2] + SHAPE[1] * SHAPE[3]
    channel = tile * BLOCK_C + tl.arange(0, BLOCK_C)
    mask, kept = channel < CHANNELS, ()
    for i in tl.static_range(CONV_SIZE - 1):
        t = count + tl.full((1,), i + 1 - CONV_SIZE, tl.int32)
        inputs = _load_inputs(
            x_ptr + channel, state_ptr + channel, t, count, x_stride, has_state, mask,
            CONV_SIZE, CHANNELS,
        )  # fmt: skip
        kept += (inputs,)
    tl.debug_barrier()  # Every thread must have read the old state before it is replaced.
    for i in tl.static_range(CONV_SIZE - 1):
        tl.store(state_ptr + i * CHANNELS + channel, kept[i], mask)


def _bias(weights: RecurrentWeights) -> Tensor | None:
    return weights.conv_bias if isinstance(weights, MambaWeights) else None


def _convolved_heads(weights: RecurrentWeights, arguments: LayerArguments) -> tuple[int, ...]:
    """Returns the number of heads of q, k and v, and KEY_HEADS, KEY_DIM, VALUE_DIM and BLOCK_D."""
    if isinstance(weights, MambaWeights):
        # No head is normed, so all channels can pass as heads of v, of a size with no padding.
        channels = len(weights.conv_bias)
        size = math.gcd(channels, _MAX_HEAD_CHANNELS)
        return channels // size, 0, size, size, size
    key_heads, value_heads, key_dim, value_dim, *padded_dims, _ = arguments.shape
    return 2 * key_heads + value_heads, key_heads, key_dim, value_dim, max(padded_dims)


def convolve_decodes(
    x: Tensor,
    weights: RecurrentWeights,
    conv_state: Tensor,
    arguments: LayerArguments,
    batch: Batch,
    programs_per_head: int,
) -> None:
    """Writes the decodes' part of `arguments.qkv`."""
    conv_size, channels = weights.conv_weight.shape
    heads, *head_sizes, block_d = _convolved_heads(weights, arguments)
    launch_early(
        _convolve_decodes, (heads, programs_per_head), x, weights.conv_weight, _bias(weights),
        conv_state, arguments.qkv, batch.order.rows, batch.order.decodes, x.stride(0),
        conv_state.stride(0), *head_sizes, channels, conv_size, block_d, num_warps=1,
    )  # fmt: skip


def convolve_prefills(
    x: Tensor,
    weights: RecurrentWeights,
    conv_state: Tensor,
    arguments: LayerArguments,
    batch: Batch,
    chunk_ends: Tensor,
    chunk_size: int,
) -> None:
    """Writes the prefills' part of `arguments.qkv`. `chunk_ends` counts their chunks by slot."""
    conv_size, channels = weights.conv_weight.shape
    heads, *head_sizes, block_d = _convolved_heads(weights, arguments)
    # With shorter chunks, a slot's second chunk would need the conv state too.
    assert chunk_size >= conv_size - 1
    grid = heads, len(x) // chunk_size + SPARE_CHUNKS
    launch_early(
        _convolve_prefills, grid, x, weights.conv_weight, _bias(weights), conv_state, arguments.qkv,
        batch.order.rows, batch.order.query_lens, batch.slot_ends, batch.positions, chunk_ends,
        x.stride(0), conv_state.stride(0), *head_sizes, channels, conv_size,
        triton.next_power_of_2(conv_size), block_d, len(chunk_ends), chunk_size, num_warps=8,
    )  # fmt: skip


def convolve_tokens(
    x: Tensor,
    weights: RecurrentWeights,
    state: DeltaNetState,
    arguments: LayerArguments,
    batch: Batch,
    num_tokens: Tensor,
    gates: Tensor,
) -> None:
    """Writes `arguments.qkv` and `gates` for the batch's first `num_tokens` [1] tokens."""
    key_heads, value_heads, _, _, *padded_dims, _ = arguments.shape
    inputs, order = state.draft_inputs, batch.order
    launch_early(
        _convolve_tokens, (2 * key_heads + value_heads, triton.cdiv(len(x), _CONVOLVED_TOKENS)), x,
        weights.conv_weight, _bias(weights), state.conv_state,
        None if inputs is None else (inputs, inputs.stride(0)), arguments.ba, arguments.layer,
        arguments.qkv, gates, batch.token_rows, batch.positions, order.depths, order.decodes,
        num_tokens, x.stride(0), state.conv_state.stride(0), arguments.shape,
        len(weights.conv_weight), max(padded_dims), _CONVOLVED_TOKENS,
    )  # fmt: skip
