"""Runs the gated delta rule (see `heads.py`) for prefills, a chunk of tokens at a time.

Within a chunk, each token's delta depends on the earlier ones through a triangular system.
`_solve_chunks` solves those systems for all chunks in parallel, so that only `_delta_prefill`'s
pass over the state is sequential. `_gate_outputs` then applies the norm and the gate.

A prefill leaves its row with no pending updates, and assumes that it had none: a row's prefill
never follows its decodes.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from headrace.kernels.cuda.delta.convolution import SPARE_CHUNKS, find_chunk
from headrace.kernels.cuda.delta.heads import (
    LayerArguments,
    clear_pending,
    key_dims,
    load_gates,
    load_head_weights,
    load_qk,
    load_v,
    load_z,
    state_pointers,
    store_output,
    value_dims,
)
from headrace.kernels.cuda.launching import gpu, launch_early, wait_for_inputs
from headrace.kernels.state import Batch

# The grid of `_delta_prefill` has programs for a prefill per 128 tokens, from two up to this many.
# Any more prefills wait their turn, since launching idle programs takes time too.
_MAX_PARALLEL_PREFILLS = 8
_GATED_TOKENS = 32  # per program of `_gate_outputs`


@triton.jit
def _solve_chunks(
    qkv,  # `LayerArguments` describes the arguments down to `layer`, and SHAPE.
    ba,
    layer,
    chunk_matrices,  # [tokens, value_heads, 2, CHUNK_SIZE], output: the two matrices below
    log_decays,  # [tokens, value_heads], output: the log of the decay since the chunk's start
    query_lens,  # [slots]
    slot_ends,  # [slots]: where each slot's tokens end in the batch
    chunk_ends,  # [PADDED_SLOTS]: the running count of the prefills' chunks
    SHAPE: tl.constexpr,
    PADDED_SLOTS: tl.constexpr,
    CHUNK_SIZE: tl.constexpr,  # tokens per chunk
    LOG2_CHUNK_SIZE: tl.constexpr,
    PRECISION: tl.constexpr,  # of the matmuls that invert the system
    USE_PDL: tl.constexpr,
):
    """Computes two [CHUNK_SIZE, CHUNK_SIZE] matrices for each chunk. Neither needs the state.

    Let D[i, j] be the decay from token j to token i, or zero if j > i. Let A be the part of
    `beta[:, None] * (k @ k.T) * D` below the diagonal. The first matrix is `inverse(I + A) * beta`,
    which turns the errors of the chunk's initial state into deltas. The second is `(q @ k.T) * D`,
    which turns the deltas into their part of the outputs.

    The grid is (value heads, programs per head). One program takes one head of one chunk, and then
    moves on by the grid's size until no chunk is left.
    """
    VALUE_HEADS: tl.constexpr = SHAPE[1]
    head, chunk = tl.program_id(0), tl.program_id(1)
    t = tl.arange(0, CHUNK_SIZE)
    i, j = t[:, None], t[None, :]
    head_weights = load_head_weights(layer, head, SHAPE)
    wait_for_inputs(USE_PDL)
    while chunk < tl.load(chunk_ends + PADDED_SLOTS - 1):
        _, first_token, query_len, offset = find_chunk(
            chunk, chunk_ends, query_lens, slot_ends, PADDED_SLOTS, CHUNK_SIZE
        )
        token = first_token + offset + t
        mask = offset + t < query_len
        q, k = load_qk(qkv, token[:, None], head, mask[:, None], SHAPE)
        beta, log_decay = load_gates(ba, token, head, head_weights, mask, SHAPE)
        log_decay = tl.cumsum(log_decay, 0)
        decay = tl.exp(tl.where(i >= j, log_decay[:, None] - log_decay[None, :], float("-inf")))
        system = tl.dot(k, tl.trans(k), input_precision="ieee") * decay * beta[:, None]
        # Invert the 2 x 2 blocks on the diagonal, then join pairs of inverted blocks, level by
        # level. The highest bit of i ^ j is the level at which an entry joins. A series in the
        # powers of A would lose precision to cancellation.
        level_bits = tl.where(i > j, i ^ j, 0)
        inverse = tl.where(i == j, 1.0, tl.where(level_bits == 1, -system, 0.0))
        for level in range(1, LOG2_CHUNK_SIZE):
            off_diagonal = tl.where(level_bits >> level == 1, system, 0.0)
            joined = tl.dot(inverse, off_diagonal, input_precision=PRECISION)
            inverse -= tl.dot(joined, inverse, input_precision=PRECISION)
        index = token * VALUE_HEADS + head
        matrix_ptrs = chunk_matrices + index[:, None] * (2 * CHUNK_SIZE) + j
        tl.store(matrix_ptrs, inverse * beta[None, :], mask[:, None])
        score_ptrs = matrix_ptrs + CHUNK_SIZE
        tl.store(score_ptrs, tl.dot(q, tl.trans(k), input_precision="ieee") * decay, mask[:, None])
        tl.store(log_decays + index, log_decay, mask)
        chunk += tl.num_programs(1)


@triton.jit
def _delta_prefill(
    qkv,  # `LayerArguments` describes the arguments that have no comment here.
    chunk_matrices,  # [tokens, value_heads, 2, CHUNK_SIZE], from `_solve_chunks`
    log_decays,  # [tokens, value_heads], from `_solve_chunks`
    states,
    out,
    slot_rows,  # [num_slots]: each slot's row
    query_lens,  # [num_slots]
    slot_ends,  # [num_slots]: where each slot's tokens end in the batch
    positions,  # [tokens]
    num_decodes,  # [1]: the prefills' slots come after this many
    num_slots,
    SHAPE: tl.constexpr,
    CHUNK_SIZE: tl.constexpr,  # tokens per chunk
    BLOCK_V: tl.constexpr,  # value dimensions per program
    USE_PDL: tl.constexpr,
):
    """Advances each prefill's recurrent state chunk by chunk, and writes `q @ S` to `out`.

    The grid is (tiles of value dimensions, value heads, parallel prefills). One program takes its
    part of one head through a whole prefill, and then moves on by the grid's size until no prefill
    is left. It holds everything transposed, with value dimensions first. Each result is then the
    left operand of the next matmul, which can stay in registers.
    """
    VALUE_HEADS: tl.constexpr = SHAPE[1]
    VALUE_DIM: tl.constexpr = SHAPE[3]
    v_dim = tl.program_id(0) * BLOCK_V + tl.arange(0, BLOCK_V)
    head = tl.program_id(1)
    slot = tl.load(num_decodes) + tl.program_id(2)
    t = tl.arange(0, CHUNK_SIZE)
    num_tokens = tl.load(slot_ends + num_slots - 1)
    wait_for_inputs(USE_PDL)
    while slot < num_slots:
        query_len = tl.load(query_lens + slot)
        end = tl.load(slot_ends + slot).to(tl.int64)
        if query_len > 0:
            row, first_token = tl.load(slot_rows + slot), end - query_len
            state_ptrs, state_mask = state_pointers(
                states, row, head, key_dims(SHAPE)[None, :], v_dim[:, None], SHAPE
            )
            state = tl.zeros(state_ptrs.shape, tl.float32)
            if tl.load(positions + first_token) > 0:
                state = tl.load(state_ptrs, state_mask, other=0.0)
            for offset in range(0, query_len, CHUNK_SIZE):
                token = first_token + offset + t
                mask = offset + t < query_len
                q, k = load_qk(qkv, token[:, None], head, mask[:, None], SHAPE)
                v = tl.trans(load_v(qkv, token[:, None], head, v_dim, mask[:, None], SHAPE))
                index = token * VALUE_HEADS + head
                log_decay = tl.load(log_decays + index, mask, 0.0)[None, :]
                chunk_log_decay = tl.min(log_decay)  # No decay is above one, so this is the last.
                matrix_ptrs = chunk_matrices + index[:, None] * (2 * CHUNK_SIZE) + t[None, :]
                solution = tl.trans(tl.load(matrix_ptrs, mask[:, None], 0.0))
                scores = tl.trans(tl.load(matrix_ptrs + CHUNK_SIZE, mask[:, None], 0.0))

                # The errors are measured against the state at the chunk's start.
                initial, decay = state.to(k.dtype), tl.exp(log_decay)
                errors = v - decay * tl.dot(initial, tl.trans(k), input_precision="ieee")
                deltas = tl.dot(errors.to(k.dtype), solution, input_precision="ieee")

                output = decay * tl.dot(initial, tl.trans(q), input_precision="ieee")
                output = tl.dot(deltas.to(k.dtype), scores, output, input_precision="ieee")
                out_ptrs = out + index[None, :] * VALUE_DIM + v_dim[:, None]
                tl.store(out_ptrs, output, mask[None, :] & (v_dim < VALUE_DIM)[:, None])

                # Decay the state and each delta to the chunk's end, and add them up.
                deltas = (deltas * tl.exp(chunk_log_decay - log_decay)).to(k.dtype)
                state = tl.dot(deltas, k, state * tl.exp(chunk_log_decay), input_precision="ieee")
            tl.store(state_ptrs, state, state_mask)
            if tl.program_id(0) == 0:
                clear_pending(states, row, head, SHAPE)
        # After the batch's last token, only padding slots are left.
        slot = tl.where(end < num_tokens, slot + tl.num_programs(2), num_slots)


@triton.jit
def _gate_outputs(
    z,  # `LayerArguments` describes the arguments down to SHAPE.
    layer,
    out,
    SHAPE: tl.constexpr,
    slot_ends,  # [num_slots]: where each slot's tokens end in the batch
    num_decodes,  # [1]: the prefills' tokens come after this many
    num_slots,
    BLOCK_T: tl.constexpr,  # tokens per program
    USE_PDL: tl.constexpr,
):
    """Norms and gates the prefills' `out` in place. The grid is (value heads, tiles of tokens)."""
    VALUE_HEADS: tl.constexpr = SHAPE[1]
    VALUE_DIM: tl.constexpr = SHAPE[3]
    head = tl.program_id(0)
    token = tl.program_id(1).to(tl.int64) * BLOCK_T + tl.arange(0, BLOCK_T)[:, None]
    mask = (token >= tl.load(num_decodes)) & (token < tl.load(slot_ends + num_slots - 1))
    v_dim = value_dims(SHAPE)[None, :]
    head_weights = load_head_weights(layer, head, SHAPE)
    wait_for_inputs(USE_PDL)
    out_ptrs = out + (token * VALUE_HEADS + head) * VALUE_DIM + v_dim
    output = tl.load(out_ptrs, mask & (v_dim < VALUE_DIM), other=0.0).to(tl.float32)
    gate = load_z(z, token, head, mask, SHAPE)
    store_output(output, gate, out, token, head, head_weights, mask, SHAPE)


def choose_chunk_size(dtype: torch.dtype) -> int:
    """Returns the tokens per chunk of a prefill: fewer in float32 or with little shared memory."""
    if dtype.itemsize > 2:
        return 16
    return 64 if gpu().has_large_shared_memory else 32


def tile_prefills(arguments: LayerArguments) -> tuple[tuple[int, int, int], int]:
    """Returns the grid and BLOCK_V of a kernel that takes prefills through the state."""
    _, value_heads, _, _, _, padded_value_dim, _ = arguments.shape
    block_v = min(padded_value_dim, 64)
    parallel_prefills = min(max(len(arguments.qkv) // 128, 2), _MAX_PARALLEL_PREFILLS)
    return (padded_value_dim // block_v, value_heads, parallel_prefills), block_v


def advance_prefills(arguments: LayerArguments, batch: Batch, chunk_ends: Tensor) -> None:
    """Runs the step's prefills through one layer. `chunk_ends` counts their chunks by slot."""
    qkv, z, ba, layer, states, out, shape = arguments
    order, num_tokens, chunk_size = batch.order, len(qkv), choose_chunk_size(qkv.dtype)
    _, value_heads, *_ = shape
    chunk_matrices = qkv.new_empty(num_tokens, value_heads, 2, chunk_size)
    log_decays = qkv.new_empty(num_tokens, value_heads, dtype=torch.float32)
    launch_early(
        _solve_chunks, (value_heads, num_tokens // chunk_size + SPARE_CHUNKS), qkv, ba, layer,
        chunk_matrices, log_decays, order.query_lens, batch.slot_ends, chunk_ends, shape,
        len(chunk_ends), chunk_size, chunk_size.bit_length() - 1,
        "ieee" if qkv.itemsize > 2 else "tf32",
    )  # fmt: skip
    grid, block_v = tile_prefills(arguments)
    launch_early(
        _delta_prefill, grid, qkv, chunk_matrices, log_decays, states, out, order.rows,
        order.query_lens, batch.slot_ends, batch.positions, order.decodes, len(order.rows), shape,
        chunk_size, block_v, num_stages=3 if chunk_size == 64 else 1,
    )  # fmt: skip
    launch_early(
        _gate_outputs, (value_heads, triton.cdiv(num_tokens, _GATED_TOKENS)), z, layer, out, shape,
        batch.slot_ends, order.decodes, len(order.rows), _GATED_TOKENS,
    )  # fmt: skip
