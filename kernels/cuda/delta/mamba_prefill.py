"""Runs Mamba-2's recurrence (see `heads.py`) for prefills, a chunk of tokens at a time.

No delta depends on the state, so there is no system to solve first, and one kernel does the work of
the three in `prefill.py`. It leaves the rows as they do.
"""

import triton
import triton.language as tl

from headrace.kernels.cuda.delta.heads import (
    LayerArguments,
    clear_pending,
    key_dims,
    load_head_weights,
    load_qk,
    load_v,
    softplus,
    state_pointers,
)
from headrace.kernels.cuda.delta.prefill import choose_chunk_size, tile_prefills
from headrace.kernels.cuda.launching import launch_early, wait_for_inputs
from headrace.kernels.state import Batch


@triton.jit
def _advance_chunk(state, q, k, v, dt, decay_rate, CHUNK_SIZE: tl.constexpr):
    """Returns `q @ S` for a chunk's tokens, [value dims, tokens], and the state after the chunk.

    `state` is [value dims, key dims], `q` and `k` are [tokens, key dims], `v` is [value dims,
    tokens] and `dt` is [tokens]. With value dimensions first, the state stays in registers.
    """
    t = tl.arange(0, CHUNK_SIZE)
    log_decay = tl.cumsum(decay_rate * dt, 0)  # since the chunk's start
    chunk_log_decay = tl.min(log_decay)  # No decay is above one, so this is the last.
    # Entry [j, i] is how much of token j's v is in token i's output.
    between = log_decay[None, :] - log_decay[:, None]
    scores = tl.dot(k, tl.trans(q), input_precision="ieee") * dt[:, None]
    scores *= tl.exp(tl.where(t[:, None] <= t[None, :], between, float("-inf")))
    output = tl.dot(state.to(k.dtype), tl.trans(q), input_precision="ieee")
    output *= tl.exp(log_decay)[None, :]
    output = tl.dot(v, scores.to(k.dtype), output, input_precision="ieee")
    # Decay the state and each delta to the chunk's end, and add them up.
    deltas = (v * (dt * tl.exp(chunk_log_decay - log_decay))[None, :]).to(k.dtype)
    return output, tl.dot(deltas, k, state * tl.exp(chunk_log_decay), input_precision="ieee")


@triton.jit
def _mamba_prefill(
    qkv,  # `LayerArguments` describes the arguments down to SHAPE, and `_delta_prefill` the rest.
    ba,
    layer,
    states,
    out,
    SHAPE: tl.constexpr,
    slot_rows,
    query_lens,
    slot_ends,
    positions,
    num_decodes,
    num_slots,
    CHUNK_SIZE: tl.constexpr,
    BLOCK_V: tl.constexpr,
    USE_PDL: tl.constexpr,
):
    """Advances each prefill's recurrent state chunk by chunk, and writes the tokens' outputs.

    The grid is (tiles of value dimensions, value heads, parallel prefills). One program takes its
    part of one head through a whole prefill, and then moves on by the grid's size until no prefill
    is left.
    """
    VALUE_DIM: tl.constexpr = SHAPE[3]
    head, v_dim = tl.program_id(1), tl.program_id(0) * BLOCK_V + tl.arange(0, BLOCK_V)
    decay_rate, dt_bias, skip, _ = load_head_weights(layer, head, SHAPE)
    a_ptr, a_stride = ba[0] + head, ba[1]
    t = tl.arange(0, CHUNK_SIZE)
    slot, num_tokens = tl.load(num_decodes) + tl.program_id(2), tl.load(slot_ends + num_slots - 1)
    wait_for_inputs(USE_PDL)
    while slot < num_slots:
        query_len, end = tl.load(query_lens + slot), tl.load(slot_ends + slot).to(tl.int64)
        if query_len > 0:
            row, first = tl.load(slot_rows + slot), end - query_len
            state_ptrs, state_mask = state_pointers(
                states, row, head, key_dims(SHAPE)[None, :], v_dim[:, None], SHAPE
            )
            state = tl.where(tl.load(positions + first) > 0, tl.load(state_ptrs, state_mask, 0), 0)
            a = tl.load(a_ptr + (first + t) * a_stride, t < query_len, other=0.0)
            for offset in range(0, query_len, CHUNK_SIZE):
                token, mask = first + offset + t, offset + t < query_len
                dt = tl.where(mask, softplus(a.to(tl.float32) + dt_bias), 0.0)
                # Triton prefetches only the matmuls' operands, so this is loaded a chunk ahead.
                is_next = offset + t + CHUNK_SIZE < query_len
                a = tl.load(a_ptr + (token + CHUNK_SIZE) * a_stride, is_next, other=0.0)
                q, k = load_qk(qkv, token[:, None], head, mask[:, None], SHAPE)
                v = tl.trans(load_v(qkv, token[:, None], head, v_dim, mask[:, None], SHAPE))
                output, state = _advance_chunk(state, q, k, v, dt, decay_rate, CHUNK_SIZE)
                out_ptrs = out + (token[None, :] * SHAPE[1] + head) * VALUE_DIM + v_dim[:, None]
                tl.store(out_ptrs, output + skip * v, mask[None, :] & (v_dim < VALUE_DIM)[:, None])
            tl.store(state_ptrs, state, state_mask)
            if tl.program_id(0) == 0:
                clear_pending(states, row, head, SHAPE)
        # After the batch's last token, only padding slots are left.
        slot = tl.where(end < num_tokens, slot + tl.num_programs(2), num_slots)


def advance_mamba_prefills(arguments: LayerArguments, batch: Batch) -> None:
    """Runs the step's prefills through one layer."""
    qkv, _, ba, layer, states, out, shape = arguments
    order, chunk_size = batch.order, choose_chunk_size(qkv.dtype)
    grid, block_v = tile_prefills(arguments)
    launch_early(
        _mamba_prefill, grid, qkv, ba, layer, states, out, shape, order.rows, order.query_lens,
        batch.slot_ends, batch.positions, order.decodes, len(order.rows), chunk_size, block_v,
        num_stages=2 if chunk_size == 64 else 1,
    )  # fmt: skip
