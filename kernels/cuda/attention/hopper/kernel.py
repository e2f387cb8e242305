"""Computes prefill attention on Hopper GPUs, with the method of FlashAttention 3.

`prefill.py` leaves the tensor cores idle during the softmax. This kernel is written in Gluon,
Triton's lower-level language, in which a matmul can run in the background and warps can have
different jobs. One producer warp copies KV tiles into shared memory (see `ring.py`). Two
consumer warpgroups each take half of a query tile. Each starts the scores of one KV tile together
with the previous tile's product with its values, so the tensor cores have work while the other
consumer computes its softmax.

Triton's interpreter cannot run Gluon, so only a GPU tests this file's results.
"""

import math

import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from headrace.kernels.cuda.attention.hopper import work
from headrace.kernels.cuda.attention.hopper.ring import STAGES, describe, produce
from headrace.kernels.cuda.attention.hopper.softmax import (
    ROWS,
    as_left_operand,
    mma_layout,
    rescale,
    scale_rows,
    softmax_step,
)
from headrace.kernels.cuda.attention.hopper.work import BLOCK_M, count_turns, find_item
from headrace.kernels.cuda.attention.paging import MIN_SCORE, add_sinks
from headrace.kernels.cuda.launching import gpu, launch_early, wait_for_inputs
from headrace.kernels.cuda.rings import SHARED_LAYOUT, new_barriers, wait_until_full
from headrace.kernels.state import LayerCache

# Each thread of a warpgroup moves 16 bytes at a time between global and shared memory.
_COPY_LAYOUT = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))


def supports(cache: LayerCache, window: int | None) -> bool:
    """Returns whether this kernel can take the place of `prefill.py` for these layers."""
    keys = cache.keys
    fits = keys.itemsize == 2 and keys.shape[3] in (64, 128, 256)
    return gpu().is_hopper and fits and not (window or cache.rope_dim)


@gluon.jit
def _start_scores(q_tile, ring, n):
    """Starts `q @ k.T` for KV tile `n`."""
    keys, _, k_full, _, _, _ = ring
    BLOCK_N: gl.constexpr = keys.shape[1]
    wait_until_full(k_full, n)
    unused = gl.zeros([ROWS, BLOCK_N], gl.float32, mma_layout(BLOCK_N))
    k = keys.index(n % STAGES).permute((1, 0))
    return warpgroup_mma(q_tile, k, unused, use_acc=False, is_async=True)


@gluon.jit
def _start_values(p, acc, ring, n):
    """Starts `acc += p @ v` for KV tile `n`."""
    _, values, _, v_full, _, _ = ring
    wait_until_full(v_full, n)
    return warpgroup_mma(p, values.index(n % STAGES), acc, is_async=True)


@gluon.jit
def _advance(state, q_tile, ring, n, qk_scale, tile_start, q_positions, MASKED: gl.constexpr):
    """Computes the softmax of KV tile `n`, and adds tile `n - 1` to `acc`."""
    acc, last_p, m_i, l_i = state
    _, _, _, _, k_free, v_free = ring
    last_p = as_left_operand(last_p, acc, q_tile.dtype)
    scores = _start_scores(q_tile, ring, n)
    acc = _start_values(last_p, acc, ring, n - 1)
    scores = warpgroup_mma_wait(1, deps=[scores])
    mbarrier.arrive(k_free.index(n % STAGES))
    p, m_i, l_i, alpha = softmax_step(scores, m_i, l_i, qk_scale, tile_start, q_positions, MASKED)
    acc, last_p = warpgroup_mma_wait(0, deps=[acc, last_p])
    mbarrier.arrive(v_free.index((n - 1) % STAGES))
    return rescale(acc, alpha), p, m_i, l_i


@gluon.jit
def _attend_item(q_tile, ring, n, qk_scale, start, end, first_position, q_positions):
    """Attends to the KV from `start` to `end`, which begins at tile number `n` of the ring.

    Returns the output, its log-sum-exp in base 2, and the number of the next KV tile.
    """
    keys, _, _, _, k_free, v_free = ring
    BLOCK_N: gl.constexpr = keys.shape[1]
    HEAD_DIM: gl.constexpr = keys.shape[2]
    # Queries stay in registers if there is room, which spares shared memory's bandwidth.
    q = q_tile.load(gl.DotOperandLayout(0, mma_layout(BLOCK_N), 2)) if HEAD_DIM <= 128 else q_tile
    scores = warpgroup_mma_wait(0, deps=[_start_scores(q, ring, n)])
    mbarrier.arrive(k_free.index(n % STAGES))
    m_i = gl.full([ROWS], MIN_SCORE, gl.float32, q_positions.type.layout)
    p, m_i, l_i, _ = softmax_step(
        scores, m_i, gl.zeros_like(m_i), qk_scale, start, q_positions, True
    )
    state = gl.zeros([ROWS, HEAD_DIM], gl.float32, mma_layout(HEAD_DIM)), p, m_i, l_i

    # Every query sees the tiles before `full_end` whole. The rest are on the causal diagonal.
    full_end = gl.maximum(gl.minimum(first_position + 1, end) // BLOCK_N * BLOCK_N, start + BLOCK_N)
    for tile_start in range(start + BLOCK_N, full_end, BLOCK_N):
        n += 1
        state = _advance(state, q, ring, n, qk_scale, tile_start, q_positions, False)
    for tile_start in range(full_end, end, BLOCK_N):
        n += 1
        state = _advance(state, q, ring, n, qk_scale, tile_start, q_positions, True)

    acc, p, m_i, l_i = state
    p = as_left_operand(p, acc, q_tile.dtype)
    acc, p = warpgroup_mma_wait(0, deps=[_start_values(p, acc, ring, n), p])
    mbarrier.arrive(v_free.index(n % STAGES))
    l_i = gl.where(l_i == 0, 1.0, l_i)  # A query that lies before this split has seen nothing.
    return scale_rows(acc, 1 / l_i), m_i + gl.log2(l_i), n + 1


@gluon.jit
def _consume(
    tensors,  # `q`, `out`, `partial_outputs` and `partial_lse`
    sinks,
    q_stride,
    qk_scale,
    counts,
    tiles,
    ring,
    q_tile,  # [ROWS, HEAD_DIM] in shared memory: holds the queries, and then their output
    FIRST_ROW: gl.constexpr,  # of this consumer's half of each query tile
    KV_HEADS: gl.constexpr,
    QUERIES_PER_KV: gl.constexpr,
):
    """Computes one half of the query tile of each of this program's items."""
    q, out, partial_outputs, partial_lse = tensors
    HEAD_DIM: gl.constexpr = q_tile.shape[1]
    SCORE_ROWS: gl.constexpr = gl.SliceLayout(1, mma_layout(ring[0].shape[1]))
    dim = gl.arange(0, HEAD_DIM, gl.SliceLayout(0, _COPY_LAYOUT))[None, :]
    n = 0
    for turn in range(count_turns(counts, KV_HEADS)):
        item, kv_head, start, end, tile = find_item(counts, tiles, turn, KV_HEADS)
        _, first_token, first_query, num_queries, context_len, kv_end, split_len = tile
        if start < end:
            first_query += FIRST_ROW
            query = first_query + gl.arange(0, ROWS, gl.SliceLayout(1, _COPY_LAYOUT))[:, None]
            token = (first_token + query // QUERIES_PER_KV).to(gl.int64)
            column = (kv_head * QUERIES_PER_KV + query % QUERIES_PER_KV) * HEAD_DIM + dim
            q_tile.store(gl.load(q + token * q_stride + column, query < num_queries, 0.0))
            fence_async_shared()
            tl.debug_barrier()

            row = gl.arange(0, ROWS, SCORE_ROWS)
            first_position = context_len + first_query // QUERIES_PER_KV
            q_positions = context_len + (first_query + row) // QUERIES_PER_KV
            output, lse, n = _attend_item(
                q_tile, ring, n, qk_scale, start, end, first_position, q_positions
            )

            if kv_end > split_len:
                first_partial = item * BLOCK_M + FIRST_ROW
                gl.store(partial_lse + first_partial + row, lse)
                out_row = gl.arange(0, ROWS, gl.SliceLayout(1, output.type.layout))[:, None]
                out_dim = gl.arange(0, HEAD_DIM, gl.SliceLayout(0, output.type.layout))[None, :]
                partial_ptrs = partial_outputs + (first_partial + out_row) * HEAD_DIM + out_dim
                gl.store(partial_ptrs, output, first_query + out_row < num_queries)
            else:
                if sinks is not None:
                    head = kv_head * QUERIES_PER_KV + (first_query + row) % QUERIES_PER_KV
                    # The output is normalized, so its denominator is 1 at the maximum `lse`.
                    output = scale_rows(output, 1 / add_sinks(1.0, lse, gl.load(sinks + head)))
                q_tile.store(output.to(q_tile.dtype))
                out_ptrs = out + token * (KV_HEADS * QUERIES_PER_KV * HEAD_DIM) + column
                gl.store(out_ptrs, q_tile.load(_COPY_LAYOUT), query < num_queries)


@gluon.jit(do_not_specialize=["table_stride"])
def _hopper_prefill(
    q,  # [tokens, heads, HEAD_DIM]
    k_cache,  # [blocks, KV_HEADS, BLOCK_SIZE, HEAD_DIM], with this step's keys already stored
    v_cache,  # as `k_cache`
    k_boxes,  # This and the next describe the same caches to TMA.
    v_boxes,
    sinks,  # [heads], or None
    out,  # [tokens, heads, HEAD_DIM]
    partial_outputs,  # This and the next come from `work.new_partials`.
    partial_lse,
    block_table,  # [rows, table_stride]
    counts,  # This and the next are from `work.Plan`.
    tiles,
    q_stride,
    table_stride,
    qk_scale,  # log2(e) / sqrt(HEAD_DIM)
    KV_HEADS: gl.constexpr,
    QUERIES_PER_KV: gl.constexpr,  # query heads per KV head
    HEAD_DIM: gl.constexpr,
    BLOCK_N: gl.constexpr,  # KV positions per tile
    USE_PDL: gl.constexpr,
):
    """Writes each item's output, or its partial result if its tile has several splits.

    The grid is (SMs,). One program takes one item in each turn, until none are left.
    """
    dtype: gl.constexpr = q.dtype.element_ty
    first_q = gl.allocate_shared_memory(dtype, [ROWS, HEAD_DIM], SHARED_LAYOUT)
    second_q = gl.allocate_shared_memory(dtype, [ROWS, HEAD_DIM], SHARED_LAYOUT)
    keys = gl.allocate_shared_memory(dtype, [STAGES, BLOCK_N, HEAD_DIM], SHARED_LAYOUT)
    values = gl.allocate_shared_memory(dtype, [STAGES, BLOCK_N, HEAD_DIM], SHARED_LAYOUT)
    # The producer arrives at a "full" barrier, and each of the two consumers at "free".
    k_full, v_full = new_barriers(STAGES, 1), new_barriers(STAGES, 1)
    ring = keys, values, k_full, v_full, new_barriers(STAGES, 2), new_barriers(STAGES, 2)
    tensors = q, out, partial_outputs, partial_lse
    wait_for_inputs(USE_PDL)
    gl.warp_specialize(
        [
            (_consume, (tensors, sinks, q_stride, qk_scale, counts, tiles, ring, first_q, 0,
                        KV_HEADS, QUERIES_PER_KV)),
            (_consume, (tensors, sinks, q_stride, qk_scale, counts, tiles, ring, second_q, ROWS,
                        KV_HEADS, QUERIES_PER_KV)),
            (produce, ((k_cache, v_cache, k_boxes, v_boxes), block_table, table_stride, counts,
                        tiles, ring, KV_HEADS, QUERIES_PER_KV)),
        ],
        [4, 1],  # the warps of the second and third job
        [232, 40],  # their registers per thread; the first job gets the 232 that are left
    )  # fmt: skip


def attend(
    q: Tensor,
    cache: LayerCache,
    out: Tensor,
    block_table: Tensor,
    plan: work.Plan,
    sinks: Tensor | None,
) -> None:
    """Writes to `out` the attention of the prefills in `plan`."""
    _, num_heads, head_dim = q.shape
    kv_heads = cache.keys.shape[1]
    partials = work.new_partials(plan, q)
    qk_scale = math.log2(math.e) / math.sqrt(head_dim)
    block_n = 128 if head_dim <= 128 else 64
    launch_early(
        _hopper_prefill, (gpu().num_sms,), q, cache.keys, cache.values, describe(cache.keys),
        describe(cache.values), sinks, out, *partials, block_table, plan.counts, plan.tiles,
        q.stride(0), block_table.stride(0), qk_scale, kv_heads, num_heads // kv_heads, head_dim,
        block_n, num_warps=4, maxnreg=168,
    )  # fmt: skip
    work.merge_splits(plan, partials, sinks, out, kv_heads)
