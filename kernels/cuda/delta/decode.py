"""Runs the gated delta rule (see `heads.py`) for decodes, one token of each row.

A decode is bound by reading and writing the recurrent state, so most decodes do not write it. Each
saves its small update as pending instead. A decode whose position is a multiple of PENDING applies
the pending updates as it reads the state, and writes the state back. The others read the old state,
and add what the pending updates contribute to `k @ S` and `q @ S`.

A lone decode is bound by latency instead. Its programs hold a whole state in registers, and bring
it up to date while the kernels before them still run.
"""

import triton
import triton.language as tl

from headrace.kernels.cuda.delta.heads import (
    IS_MAMBA,
    PENDING,
    LayerArguments,
    apply_update,
    key_dims,
    load_gates,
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
from headrace.kernels.cuda.launching import launch_early, wait_for_inputs
from headrace.kernels.state import Batch

# A program holds this many elements of a state at a time, so that four programs fit on an SM.
_BLOCK_ELEMENTS = 32 * 128


@triton.jit
def _read_state(
    states,
    row,
    head,
    q_ptr,
    k_ptr,
    pending,  # a decay and deltas from `_load_pending`, to apply first and store; or None
    SHAPE: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    """Returns `q @ S` and `k @ S` for one head's stored state, read BLOCK_K keys at a time."""
    # Each warp keeps its own sums until the end.
    WARPS: tl.constexpr = 4
    PADDED_VALUE_DIM: tl.constexpr = SHAPE[5]
    v_dim = value_dims(SHAPE)[None, :]
    q_sums = tl.zeros((WARPS, PADDED_VALUE_DIM), tl.float32)
    k_sums = tl.zeros((WARPS, PADDED_VALUE_DIM), tl.float32)
    if pending is not None:
        decay, deltas = pending
        index, delta_rows = tl.arange(0, PENDING)[:, None], ()
        for i in tl.static_range(PENDING):
            delta_rows += (tl.sum(tl.where(index == i, deltas, 0.0), 0, keep_dims=True),)
    for start in range(0, SHAPE[4], BLOCK_K):
        k_dim = start + tl.arange(0, BLOCK_K)[:, None]
        state_ptrs, mask = state_pointers(states, row, head, k_dim, v_dim, SHAPE)
        state = tl.load(state_ptrs, mask, other=0.0, eviction_policy="evict_first")
        q = tl.load(q_ptr + k_dim, k_dim < SHAPE[2], other=0.0).to(tl.float32)
        k = tl.load(k_ptr + k_dim, k_dim < SHAPE[2], other=0.0).to(tl.float32)
        if pending is not None:
            state *= decay
            for i in tl.static_range(PENDING):
                key_ptr = pending_pointers(states, row, head, i, SHAPE)[0]
                state += tl.load(key_ptr + k_dim, k_dim < SHAPE[2], other=0.0) * delta_rows[i]
            tl.store(state_ptrs, state, mask)
        q_sums += tl.sum(tl.reshape(state * q, (BLOCK_K // WARPS, WARPS, PADDED_VALUE_DIM)), 0)
        k_sums += tl.sum(tl.reshape(state * k, (BLOCK_K // WARPS, WARPS, PADDED_VALUE_DIM)), 0)
    return tl.sum(q_sums, 0), tl.sum(k_sums, 0)


@triton.jit
def _load_pending(states, row, head, num_pending, SHAPE: tl.constexpr):
    """Returns the first `num_pending` updates, for S = `decay * stored + keys.T @ deltas`."""
    index = tl.arange(0, PENDING)[:, None]
    is_pending = index < num_pending
    k_dim, v_dim = key_dims(SHAPE)[None, :], value_dims(SHAPE)[None, :]
    k_ptrs, delta_ptrs, _ = pending_pointers(states, row, head, index, SHAPE)
    keys = tl.load(k_ptrs + k_dim, is_pending & (k_dim < SHAPE[2]), other=0.0)
    deltas = tl.load(delta_ptrs + v_dim, is_pending & (v_dim < SHAPE[3]), other=0.0)
    # Each update has decayed by the updates after it, and the stored state by all of them.
    log_decay, later_log_decays = 0.0, tl.zeros(index.shape, tl.float32)
    for i in tl.static_range(PENDING):
        step = tl.load(pending_pointers(states, row, head, i, SHAPE)[2], i < num_pending, 0.0)
        log_decay += step
        later_log_decays += tl.where(index < i, step, 0.0)
    return tl.exp(log_decay), keys, deltas * tl.exp(later_log_decays)


@triton.jit
def _load_current_state(states, row, head, num_pending, SHAPE: tl.constexpr):
    """Returns one head's whole state with its pending updates, and stores it if that is due."""
    k_dim, v_dim = key_dims(SHAPE), value_dims(SHAPE)
    state_ptrs, mask = state_pointers(states, row, head, k_dim[:, None], v_dim[None, :], SHAPE)
    state = tl.load(state_ptrs, mask, other=0.0)
    for i in tl.static_range(PENDING):
        update = pending_pointers(states, row, head, i, SHAPE)[0]
        k, delta, decay = load_update(update, k_dim, v_dim, i < num_pending, SHAPE)
        state = apply_update(state * decay, k, delta)
    if num_pending == PENDING:  # No other kernel of the step touches this state.
        tl.store(state_ptrs, state, mask)
    return state


@triton.jit
def _add_pairs(a1, a2, b1, b2):
    return a1 + b1, a2 + b2


@triton.jit
def _delta_decode(
    qkv,  # `LayerArguments` describes the arguments down to SHAPE.
    z,
    ba,
    layer,
    states,
    out,
    SHAPE: tl.constexpr,
    slot_rows,  # [slots]: each slot's row
    positions,  # [tokens]
    num_decodes,  # [1]
    BLOCK_K: tl.constexpr,  # rows of the state that are in registers at once, or None for all
    USE_PDL: tl.constexpr,
):
    """Advances each decode's recurrent state by one token, and writes that token's output.

    The grid is (value heads, programs per head). One program takes one head of one decode, and then
    moves on by the grid's size until no decode is left. Decodes come first in a batch, so a
    decode's token has the same index as its slot.
    """
    head = tl.program_id(0)
    k_dim, v_dim = key_dims(SHAPE), value_dims(SHAPE)
    head_weights = load_head_weights(layer, head, SHAPE)
    # Hoisting addresses out of the loop would cost registers, and so programs per SM.
    for slot in tl.range(
        tl.program_id(1), tl.load(num_decodes), tl.num_programs(1), disable_licm=True
    ):
        row = tl.load(slot_rows + slot)
        num_pending = (tl.load(positions + slot) + PENDING - 1) % PENDING + 1
        if BLOCK_K is None:
            state = _load_current_state(states, row, head, num_pending, SHAPE)
        else:
            decay, keys, deltas = _load_pending(states, row, head, num_pending, SHAPE)
        # A lone decode's loads must not queue behind those of the next matmul's weights.
        wait_for_inputs(USE_PDL, WAIT_FIRST=BLOCK_K is None)

        unmasked = slot >= 0
        q, k = load_qk(qkv, slot, head, unmasked, SHAPE)
        v = load_v(qkv, slot, head, v_dim, unmasked, SHAPE)
        if not SHAPE[IS_MAMBA]:
            gate = load_z(z, slot, head, unmasked, SHAPE)
        beta, log_decay = load_gates(ba, slot, head, head_weights, unmasked, SHAPE)
        q, k = q.to(tl.float32), k.to(tl.float32)
        q_ptr, k_ptr = qk_pointers(qkv, slot, head, SHAPE)
        if BLOCK_K is None:
            q_s, k_s = tl.reduce((state * q[:, None], state * k[:, None]), 0, _add_pairs)
        elif num_pending == PENDING:
            q_s, k_s = _read_state(states, row, head, q_ptr, k_ptr, (decay, deltas), SHAPE, BLOCK_K)
        else:
            q_s, k_s = _read_state(states, row, head, q_ptr, k_ptr, None, SHAPE, BLOCK_K)
            q_s = decay * q_s + tl.sum(tl.sum(keys * q, 1)[:, None] * deltas, 0)
            k_s = decay * k_s + tl.sum(tl.sum(keys * k, 1)[:, None] * deltas, 0)

        delta = beta * (v if SHAPE[IS_MAMBA] else v - tl.exp(log_decay) * k_s)
        output = tl.exp(log_decay) * q_s + tl.sum(q * k) * delta
        if SHAPE[IS_MAMBA]:
            store_mamba_output(output[None, :], v, out, slot, head, head_weights, unmasked, SHAPE)
        else:
            store_output(output[None, :], gate, out, slot, head, head_weights, unmasked, SHAPE)
        tl.debug_barrier()  # Every thread must have read the old update before it is replaced.
        index = num_pending % PENDING
        key_ptr, delta_ptr, decay_ptr = pending_pointers(states, row, head, index, SHAPE)
        tl.store(key_ptr + k_dim, k, k_dim < SHAPE[2])
        tl.store(delta_ptr + v_dim, delta, v_dim < SHAPE[3])
        tl.store(decay_ptr, log_decay)
    wait_for_inputs(USE_PDL)  # for the programs that had no decode


def advance_decodes(arguments: LayerArguments, batch: Batch, programs_per_head: int) -> None:
    """Runs the step's decodes through one layer."""
    _, value_heads, _, _, padded_key_dim, padded_value_dim, _ = arguments.shape
    block_k = min(padded_key_dim, _BLOCK_ELEMENTS // padded_value_dim)
    is_lone = len(batch.positions) == 1
    options = {"num_warps": 8} if is_lone else {"maxnreg": 128}
    launch_early(
        _delta_decode, (value_heads, programs_per_head), *arguments, batch.order.rows,
        batch.positions, batch.order.decodes, None if is_lone else block_k, **options,
    )  # fmt: skip
