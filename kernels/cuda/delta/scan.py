"""Runs the gated delta rule (see `heads.py`) token by token, with the state in registers.

A run is the tokens that one row has in a step: a decode with its drafts, or a prefill. The state is
read once for a run. Speculation scans the decodes, and `--deterministic` scans the prefills too.

Every update reaches the state through `apply_update`, whether at once, as a pending update or as a
committed draft. The state's bits therefore do not depend on how a sequence was cut into steps.
Between steps a row is as `decode.py` and `prefill.py` would leave it, so the kernels can alternate.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from headrace.kernels.cuda.delta.convolution import convolve_tokens, shift_conv_state
from headrace.kernels.cuda.delta.heads import (
    IS_MAMBA,
    PENDING,
    LayerArguments,
    apply_update,
    clear_pending,
    draft_pointer,
    key_dims,
    load_head_weights,
    load_qk,
    load_update,
    load_v,
    load_z,
    pending_pointers,
    qk_pointers,
    state_pointers,
    store_mamba_output,
    store_output,
    value_dims,
)
from headrace.kernels.cuda.launching import launch, launch_early, wait_for_inputs
from headrace.kernels.state import Batch, DeltaNetState, RecurrentWeights

# A program is one warp, so its sums need no shared memory. These are its value dimensions and its
# most registers. Decodes read memory faster in wide tiles, and a prefill needs many narrow ones.
DECODE_TILE, PREFILL_TILE = (32, 255), (16, 168)
_MAX_PARALLEL_RUNS = 32  # Any more wait their turn, since launching idle programs takes time too.
_FINISHED_TOKENS = 8  # per program of `_finish_tokens`


class Runs(NamedTuple):
    """The runs that a step scans. They start at the batch's first token, and leave no gaps."""

    bounds: Tensor  # [slots + 1]: run i has the tokens from bounds[i] up to bounds[i + 1]
    num_runs: Tensor  # [1]
    num_tokens: Tensor  # [1]


@triton.jit
def _find_runs(
    slot_rows,  # [num_slots]
    query_lens,  # [num_slots]
    slot_ends,  # [num_slots]: where each slot's tokens end in the batch
    num_decodes,  # [1], to leave the prefills out; or None
    bounds,  # This and the next two are the outputs; see `Runs`.
    num_runs,
    num_tokens,
    num_slots,
    PADDED_SLOTS: tl.constexpr,
):
    """Joins each row's slots into a run. One program handles all slots."""
    slot = tl.arange(0, PADDED_SLOTS)
    mask = slot < num_slots
    if num_decodes is not None:
        mask &= slot < tl.load(num_decodes)
    query_len = tl.load(query_lens + slot, mask, other=0)
    previous_row = tl.load(slot_rows + slot - 1, mask & (slot > 0), other=0)
    starts_run = (query_len > 0) & (tl.load(slot_rows + slot, mask, other=0) != previous_row)
    first_token = tl.load(slot_ends + slot, mask, other=0) - query_len
    tl.store(bounds + tl.cumsum(starts_run.to(tl.int32), 0) - 1, first_token, starts_run)
    count, end = tl.sum(starts_run.to(tl.int32)), tl.sum(query_len)
    tl.store(bounds + count, end)
    tl.store(num_runs, count)
    tl.store(num_tokens, end)


@triton.jit
def _load_token(qkv, gates, token, head, k_dim, v_dim, exists, SHAPE: tl.constexpr):
    """Returns one head's q, k, v, beta and log decay for a token, or zeros unless it `exists`."""
    q_ptr, k_ptr = qk_pointers(qkv, token, head, SHAPE)
    k_mask = k_dim < tl.where(exists, SHAPE[2], 0)
    gate_ptr = gates + (token * SHAPE[1] + head) * 2
    return (
        tl.load(q_ptr + k_dim, k_mask, other=0.0),
        tl.load(k_ptr + k_dim, k_mask, other=0.0),
        load_v(qkv, token, head, v_dim, exists, SHAPE),
        tl.load(gate_ptr, exists, other=0.0),
        tl.load(gate_ptr + 1, exists, other=0.0),
    )


@triton.jit
def _delta_scan(
    qkv,  # `LayerArguments` describes the arguments that have no comment here.
    gates,  # [tokens, value_heads, 2]: beta and the log of the decay
    states,
    drafts,  # `DeltaNetState.draft_updates` and its stride from slot to slot; or None
    out,
    x,  # [tokens, channels]: the convolution's inputs
    x_stride,
    conv_state,  # [rows, CONV_SIZE - 1, channels]
    bounds,  # from `Runs`
    num_runs,  # from `Runs`
    token_rows,  # [tokens]
    positions,  # [tokens]
    depths,  # [slots], or None
    num_decodes,  # [1]
    SHAPE: tl.constexpr,
    CONV_SIZE: tl.constexpr,
    BLOCK_V: tl.constexpr,  # value dimensions per program
    BLOCK_C: tl.constexpr,  # channels of the conv state per program
    USE_PDL: tl.constexpr,
):
    """Writes `q @ S` to `out`, and advances the rows' state past the tokens that are not drafts.

    The grid is (tiles of value dimensions, value heads, parallel runs). One program takes its part
    of one head through a whole run, and then moves on by the grid's size until no run is left.

    Of a decode's update it stores only the delta. The head's other programs may still be reading
    the pending key and decay that the update replaces, so `_finish_tokens` stores those.
    """
    KEY_DIM: tl.constexpr = SHAPE[2]
    VALUE_DIM: tl.constexpr = SHAPE[3]
    tile, head, run = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    # Loaded as a column, k would impose its layout on the state, whose sums then cost far more.
    k_dim, v_dim = key_dims(SHAPE), tile * BLOCK_V + tl.arange(0, BLOCK_V)
    # Prefills are the last runs, and by far the longest, so they start first.
    run = tl.load(num_runs) - 1 - run
    while run >= 0:
        first, end = tl.load(bounds + run).to(tl.int64), tl.load(bounds + run + 1).to(tl.int64)
        row, position = tl.load(token_rows + first), tl.load(positions + first)
        is_decode = first < tl.load(num_decodes)
        first_draft = tl.where(is_decode, first + 1, end)
        if depths is not None:  # A draft model's run may consist of drafts alone.
            first_draft -= (tl.load(depths + first, is_decode, other=0) > 0).to(tl.int64)

        state_ptrs, state_mask = state_pointers(
            states, row, head, k_dim[:, None], v_dim[None, :], SHAPE
        )
        state = tl.where(position > 0, tl.load(state_ptrs, state_mask, other=0.0), 0.0)
        num_pending = tl.where(is_decode, (position + PENDING - 1) % PENDING + 1, 0)
        updates = ()
        for i in tl.static_range(PENDING):
            update = pending_pointers(states, row, head, i, SHAPE)[0]
            updates += (load_update(update, k_dim, v_dim, i < num_pending, SHAPE),)
        for i in tl.static_range(PENDING):
            if i < num_pending:
                state = apply_update(state * updates[i][2], updates[i][0], updates[i][1])
        wait_for_inputs(USE_PDL)
        if (num_pending == PENDING) & (first < first_draft):
            tl.store(state_ptrs, state, state_mask)
        tl.debug_barrier()  # Every thread must have read the old update before it is replaced.

        own_update = pending_pointers(states, row, head, position % PENDING, SHAPE)[0]
        inputs = _load_token(qkv, gates, first, head, k_dim, v_dim, first < end, SHAPE)
        for token in range(first, end):
            q, k, v, beta, log_decay = inputs
            # The next token's inputs travel while this one is computed.
            inputs = _load_token(qkv, gates, token + 1, head, k_dim, v_dim, token + 1 < end, SHAPE)
            state *= tl.exp(log_decay)
            if not SHAPE[IS_MAMBA]:
                v = v - tl.sum(state * k.to(tl.float32)[:, None], 0)
            delta = beta * v
            state = apply_update(state, k.to(tl.float32), delta)
            output = tl.sum(state * q.to(tl.float32)[:, None], 0)
            tl.store(out + (token * SHAPE[1] + head) * VALUE_DIM + v_dim, output, v_dim < VALUE_DIM)
            if is_decode:
                update = own_update
                if drafts is not None:
                    as_draft = draft_pointer(drafts, token, head, SHAPE)
                    update = tl.where(token < first_draft, own_update, as_draft)
                tl.store(update + KEY_DIM + v_dim, delta, v_dim < VALUE_DIM)
        if not is_decode:
            tl.store(state_ptrs, state, state_mask)
            if tile == 0:
                clear_pending(states, row, head, SHAPE)

        shift_conv_state(
            x + first * x_stride, x_stride, first_draft - first,
            conv_state + row.to(tl.int64) * states[2], tl.minimum(position, 1),
            head * tl.num_programs(0) + tile, SHAPE, CONV_SIZE, BLOCK_C,
        )  # fmt: skip
        run -= tl.num_programs(2)
    wait_for_inputs(USE_PDL)  # for the programs that had no run


@triton.jit
def _finish_tokens(
    qkv,  # `LayerArguments` and `_delta_scan` describe the arguments.
    gates,
    z,
    layer,
    states,
    drafts,
    out,
    num_tokens,  # from `Runs`
    token_rows,
    positions,
    depths,
    num_decodes,
    SHAPE: tl.constexpr,
    BLOCK_T: tl.constexpr,  # tokens per program
    USE_PDL: tl.constexpr,
):
    """Completes `out` in place, and stores the key and the decay of each decode's update.

    The grid is (value heads, tiles of tokens).
    """
    VALUE_HEADS: tl.constexpr = SHAPE[1]
    KEY_DIM: tl.constexpr = SHAPE[2]
    VALUE_DIM: tl.constexpr = SHAPE[3]
    head = tl.program_id(0)
    token = tl.program_id(1).to(tl.int64) * BLOCK_T + tl.arange(0, BLOCK_T)[:, None]
    mask, is_decode = token < tl.load(num_tokens), token < tl.load(num_decodes)
    k_dim, v_dim = key_dims(SHAPE)[None, :], value_dims(SHAPE)[None, :]
    head_weights = load_head_weights(layer, head, SHAPE)
    row = tl.load(token_rows + token, is_decode, other=0)
    index = tl.load(positions + token, is_decode, other=0) % PENDING
    update = pending_pointers(states, row, head, index, SHAPE)[0]
    if drafts is not None:
        is_draft = tl.load(depths + token, is_decode, other=0) > 0
        update = tl.where(is_draft, draft_pointer(drafts, token, head, SHAPE), update)
    wait_for_inputs(USE_PDL)

    out_ptrs = out + (token * VALUE_HEADS + head) * VALUE_DIM + v_dim
    output = tl.load(out_ptrs, mask & (v_dim < VALUE_DIM), other=0.0).to(tl.float32)
    if SHAPE[IS_MAMBA]:
        v = load_v(qkv, token, head, v_dim, mask, SHAPE)
    else:
        gate = load_z(z, token, head, mask, SHAPE)
    k = load_qk(qkv, token, head, is_decode, SHAPE)[1]
    log_decay = tl.load(gates + (token * VALUE_HEADS + head) * 2 + 1, is_decode, other=0.0)
    if SHAPE[IS_MAMBA]:
        store_mamba_output(output, v, out, token, head, head_weights, mask, SHAPE)
    else:
        store_output(output, gate, out, token, head, head_weights, mask, SHAPE)
    tl.store(update + k_dim, k.to(tl.float32), is_decode & (k_dim < KEY_DIM))
    tl.store(update + KEY_DIM + VALUE_DIM, log_decay, is_decode)


def find_runs(batch: Batch, with_prefills: bool) -> Runs:
    """Finds the runs of the step's decodes, and `with_prefills` those of its prefills too."""
    order, num_slots = batch.order, len(batch.order.rows)
    runs = Runs(*(order.rows.new_empty(size) for size in (num_slots + 1, 1, 1)))
    launch(
        _find_runs, (1,), order.rows, order.query_lens, batch.slot_ends,
        None if with_prefills else order.decodes, *runs, num_slots,
        triton.next_power_of_2(num_slots),
    )  # fmt: skip
    return runs


def scan(
    x: Tensor,
    weights: RecurrentWeights,
    state: DeltaNetState,
    arguments: LayerArguments,
    batch: Batch,
    runs: Runs,
    tile: tuple[int, int],
) -> None:
    """Takes the runs through one layer, from the convolution's inputs `x` to `arguments.out`."""
    qkv, z, _, layer, states, out, shape = arguments
    _, value_heads, _, value_dim, *_ = shape
    conv_size, channels = weights.conv_weight.shape
    gates = x.new_empty(len(x), value_heads, 2, dtype=torch.float32)
    convolve_tokens(x, weights, state, arguments, batch, runs.num_tokens, gates)

    updates = state.draft_updates
    drafts = None if updates is None else (updates, updates.stride(0))
    tokens = batch.token_rows, batch.positions, batch.order.depths, batch.order.decodes
    block_v, registers = tile
    tiles = triton.cdiv(value_dim, block_v)
    block_c = triton.next_power_of_2(triton.cdiv(channels, tiles * value_heads))
    launch_early(
        _delta_scan, (tiles, value_heads, min(len(x), _MAX_PARALLEL_RUNS)), qkv, gates, states,
        drafts, out, x, x.stride(0), state.conv_state, runs.bounds, runs.num_runs, *tokens, shape,
        conv_size, block_v, block_c, num_warps=1, maxnreg=registers,
    )  # fmt: skip
    launch_early(
        _finish_tokens, (value_heads, triton.cdiv(len(x), _FINISHED_TOKENS)), qkv, gates, z, layer,
        states, drafts, out, runs.num_tokens, *tokens, shape, _FINISHED_TOKENS,
    )  # fmt: skip
