"""Computes prefill attention on Hopper GPUs, with the method of FlashAttention 3.

`prefill.py` leaves the tensor cores idle during the softmax. This kernel is written in Gluon,
Triton's lower-level language, in which a matmul can run in the background and warps can have
different jobs. One producer warpgroup copies KV tiles into a ring of buffers in shared memory. Two
consumer warpgroups each take half of a query tile, and compute the softmax of one KV tile while the
tensor cores multiply the previous one by its values.

Each buffer has two barriers: "full" completes when its copy has landed, and "free" when both
consumers have finished with it. All three warpgroups count KV tiles alike, so tile number `n` is in
buffer `n % _STAGES`, and the barriers' phase is the parity of `n // _STAGES`.

Triton's interpreter cannot run Gluon, so only a GPU tests this file's results.
"""

import math

import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from headrace.kernels.cuda.attention import hopper_plan
from headrace.kernels.cuda.attention.hopper_plan import BLOCK_M, load_tile
from headrace.kernels.cuda.attention.paging import BLOCK_SIZE, MIN_SCORE, add_sinks, kv_offset
from headrace.kernels.cuda.launching import gpu, launch_early, wait_for_inputs
from headrace.kernels.state import LayerCache

_STAGES = gl.constexpr(2)
_ROWS = gl.constexpr(64)  # queries per consumer
# Each thread of a warpgroup moves 16 bytes at a time between global and shared memory.
_COPY_LAYOUT = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))
# Triton 3.6 has only the second name, and Triton 3.9 only the first.
_async_load = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared


def supports(cache: LayerCache, window: int | None) -> bool:
    """Returns whether this kernel can take the place of `prefill.py` for these layers."""
    keys = cache.keys
    fits = keys.itemsize == 2 and keys.shape[3] in (64, 128, 256)
    return gpu().is_hopper and fits and not (window or cache.rope_dim)


@gluon.constexpr_function
def _mma_layout(columns):
    """Returns the register layout of a warpgroup matmul's result, [_ROWS, columns]."""
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 16])


@gluon.jit
def _find_item(counts, tiles, turn, KV_HEADS: gl.constexpr):
    """Returns this program's item in a turn: its index, KV head, KV range and tile's description.

    Items are sorted from long to short, so every other turn deals them out backwards. The range is
    empty if there is no such item, or if its tile has fewer splits.
    """
    num_splits = gl.load(counts + 1)
    num_items = gl.load(counts) * num_splits * KV_HEADS
    seat = gl.where(turn % 2 == 0, gl.program_id(0), gl.num_programs(0) - 1 - gl.program_id(0))
    item = turn * gl.num_programs(0) + seat
    # Reorder the items so that half of the programs read the same KV head at once, and share it in
    # L2. The items after the last whole round of heads keep their order.
    run = gl.num_programs(0) // 2
    in_run = item < num_items // (run * KV_HEADS) * (run * KV_HEADS)
    tile_and_split = item // (run * KV_HEADS) * run + item % run
    item = gl.where(in_run, tile_and_split * KV_HEADS + item // run % KV_HEADS, item)
    tile = load_tile(tiles, gl.minimum(item, num_items - 1) // (num_splits * KV_HEADS))
    _, _, _, _, _, kv_end, split_len = tile
    start = item // KV_HEADS % num_splits * split_len
    end = gl.where(item < num_items, gl.minimum(start + split_len, kv_end), 0)
    return item, item % KV_HEADS, start, end, tile


@gluon.jit
def _count_turns(counts, KV_HEADS: gl.constexpr):
    """Returns the most items that any program takes."""
    return gl.cdiv(gl.load(counts) * gl.load(counts + 1) * KV_HEADS, gl.num_programs(0))


@gluon.jit
def _produce(
    k_cache, v_cache, block_table, table_stride, counts, tiles, ring, KV_HEADS: gl.constexpr
):
    """Copies the KV of this program's items into the ring, as fast as its buffers come free."""
    keys, values, k_full, v_full, k_free, v_free = ring
    BLOCK_N: gl.constexpr = keys.shape[1]
    HEAD_DIM: gl.constexpr = keys.shape[2]
    dim = gl.arange(0, HEAD_DIM, gl.SliceLayout(0, _COPY_LAYOUT))[None, :]
    n = 0
    for turn in range(_count_turns(counts, KV_HEADS)):
        _, kv_head, start, end, tile = _find_item(counts, tiles, turn, KV_HEADS)
        row_blocks = block_table + tile[0].to(gl.int64) * table_stride
        for tile_start in range(start, end, BLOCK_N):
            position = tile_start + gl.arange(0, BLOCK_N, gl.SliceLayout(1, _COPY_LAYOUT))
            block = gl.load(row_blocks + position // BLOCK_SIZE, position < end, 0)
            offsets = kv_offset(block, kv_head, position, KV_HEADS, HEAD_DIM)[:, None] + dim
            # A masked copy writes zeros. The cache may hold NaN there, which a zero weight would
            # not cancel.
            mask = (position < end)[:, None]
            # In the first lap, this is the phase before the first, which counts as complete.
            stage, last_phase = n % _STAGES, (n // _STAGES + 1) % 2
            mbarrier.wait(k_free.index(stage), last_phase)
            _async_load(keys.index(stage), k_cache + offsets, mask)
            async_copy.mbarrier_arrive(k_full.index(stage), increment_count=False)
            mbarrier.wait(v_free.index(stage), last_phase)
            _async_load(values.index(stage), v_cache + offsets, mask)
            async_copy.mbarrier_arrive(v_full.index(stage), increment_count=False)
            n += 1


@gluon.jit
def _wait_until_full(barriers, n):
    mbarrier.wait(barriers.index(n % _STAGES), n // _STAGES % 2)


@gluon.jit
def _start_scores(q_tile, ring, n):
    """Starts `q @ k.T` for KV tile `n`."""
    keys, _, k_full, _, _, _ = ring
    BLOCK_N: gl.constexpr = keys.shape[1]
    _wait_until_full(k_full, n)
    unused = gl.zeros([_ROWS, BLOCK_N], gl.float32, _mma_layout(BLOCK_N))
    k = keys.index(n % _STAGES).permute((1, 0))
    return warpgroup_mma(q_tile, k, unused, use_acc=False, is_async=True)


@gluon.jit
def _start_values(p, acc, ring, n):
    """Starts `acc += p @ v` for KV tile `n`."""
    _, values, _, v_full, _, _ = ring
    _wait_until_full(v_full, n)
    return warpgroup_mma(p, values.index(n % _STAGES), acc, is_async=True)


@gluon.jit
def _softmax(scores, m_i, l_i, qk_scale, tile_start, q_positions, MASKED: gl.constexpr):
    """Takes one step of the online softmax. Returns `p`, `m_i`, `l_i` and the factor for `acc`."""
    if MASKED:
        position = tile_start + gl.arange(0, scores.shape[1], gl.SliceLayout(0, scores.type.layout))
        scores = gl.where(position[None, :] <= q_positions[:, None], scores, float("-inf"))
    m_new = gl.maximum(m_i, gl.max(scores, 1) * qk_scale)
    p = gl.exp2(scores * qk_scale - m_new[:, None])
    alpha = gl.exp2(m_i - m_new)
    return p, m_new, l_i * alpha + gl.sum(p, 1), alpha


@gluon.jit
def _scale_rows(acc, factors):
    return acc * gl.convert_layout(factors, gl.SliceLayout(1, acc.type.layout))[:, None]


@gluon.jit
def _as_left_operand(p, acc, dtype: gl.constexpr):
    """Rounds `p` to the cache's type, ready to be multiplied into `acc`. No data moves."""
    return gl.convert_layout(p.to(dtype), gl.DotOperandLayout(0, acc.type.layout, 2))


@gluon.jit
def _advance(state, q_tile, ring, n, qk_scale, tile_start, q_positions, MASKED: gl.constexpr):
    """Computes the softmax of KV tile `n`, while the tensor cores add tile `n - 1` to `acc`."""
    acc, last_p, m_i, l_i = state
    _, _, _, _, k_free, v_free = ring
    scores = _start_scores(q_tile, ring, n)
    acc = _start_values(last_p, acc, ring, n - 1)
    scores = warpgroup_mma_wait(1, deps=[scores])
    mbarrier.arrive(k_free.index(n % _STAGES))
    p, m_i, l_i, alpha = _softmax(scores, m_i, l_i, qk_scale, tile_start, q_positions, MASKED)
    acc, last_p = warpgroup_mma_wait(0, deps=[acc, last_p])
    mbarrier.arrive(v_free.index((n - 1) % _STAGES))
    return _scale_rows(acc, alpha), _as_left_operand(p, acc, q_tile.dtype), m_i, l_i


@gluon.jit
def _attend_item(q_tile, ring, n, qk_scale, start, end, first_position, q_positions):
    """Attends to the KV from `start` to `end`, which begins at tile number `n` of the ring.

    Returns the output, its log-sum-exp in base 2, and the number of the next KV tile.
    """
    keys, _, _, _, k_free, v_free = ring
    BLOCK_N: gl.constexpr = keys.shape[1]
    HEAD_DIM: gl.constexpr = keys.shape[2]
    # Queries stay in registers if there is room, which spares shared memory's bandwidth.
    q = q_tile.load(gl.DotOperandLayout(0, _mma_layout(BLOCK_N), 2)) if HEAD_DIM <= 128 else q_tile
    scores = warpgroup_mma_wait(0, deps=[_start_scores(q, ring, n)])
    mbarrier.arrive(k_free.index(n % _STAGES))
    m_i = gl.full([_ROWS], MIN_SCORE, gl.float32, q_positions.type.layout)
    p, m_i, l_i, _ = _softmax(scores, m_i, gl.zeros_like(m_i), qk_scale, start, q_positions, True)
    acc = gl.zeros([_ROWS, HEAD_DIM], gl.float32, _mma_layout(HEAD_DIM))
    state = acc, _as_left_operand(p, acc, q_tile.dtype), m_i, l_i

    # Every query sees the tiles before `full_end` whole. The rest are on the causal diagonal.
    full_end = gl.maximum(gl.minimum(first_position + 1, end) // BLOCK_N * BLOCK_N, start + BLOCK_N)
    for tile_start in range(start + BLOCK_N, full_end, BLOCK_N):
        n += 1
        state = _advance(state, q, ring, n, qk_scale, tile_start, q_positions, False)
    for tile_start in range(full_end, end, BLOCK_N):
        n += 1
        state = _advance(state, q, ring, n, qk_scale, tile_start, q_positions, True)

    acc, p, m_i, l_i = state
    acc, p = warpgroup_mma_wait(0, deps=[_start_values(p, acc, ring, n), p])
    mbarrier.arrive(v_free.index(n % _STAGES))
    l_i = gl.where(l_i == 0, 1.0, l_i)  # A query that lies before this split has seen nothing.
    return _scale_rows(acc, 1 / l_i), m_i + gl.log2(l_i), n + 1


@gluon.jit
def _consume(
    tensors,  # `q`, `out`, `partial_outputs` and `partial_lse`
    sinks,
    q_stride,
    qk_scale,
    counts,
    tiles,
    ring,
    q_tile,  # [_ROWS, HEAD_DIM] in shared memory: holds the queries, and then their output
    FIRST_ROW: gl.constexpr,  # of this consumer's half of each query tile
    KV_HEADS: gl.constexpr,
    QUERIES_PER_KV: gl.constexpr,
):
    """Computes one half of the query tile of each of this program's items."""
    q, out, partial_outputs, partial_lse = tensors
    HEAD_DIM: gl.constexpr = q_tile.shape[1]
    SCORE_ROWS: gl.constexpr = gl.SliceLayout(1, _mma_layout(ring[0].shape[1]))
    dim = gl.arange(0, HEAD_DIM, gl.SliceLayout(0, _COPY_LAYOUT))[None, :]
    n = 0
    for turn in range(_count_turns(counts, KV_HEADS)):
        item, kv_head, start, end, tile = _find_item(counts, tiles, turn, KV_HEADS)
        _, first_token, first_query, num_queries, context_len, kv_end, split_len = tile
        if start < end:
            first_query += FIRST_ROW
            query = first_query + gl.arange(0, _ROWS, gl.SliceLayout(1, _COPY_LAYOUT))[:, None]
            token = (first_token + query // QUERIES_PER_KV).to(gl.int64)
            column = (kv_head * QUERIES_PER_KV + query % QUERIES_PER_KV) * HEAD_DIM + dim
            q_tile.store(gl.load(q + token * q_stride + column, query < num_queries, 0.0))
            fence_async_shared()
            tl.debug_barrier()

            row = gl.arange(0, _ROWS, SCORE_ROWS)
            first_position = context_len + first_query // QUERIES_PER_KV
            q_positions = context_len + (first_query + row) // QUERIES_PER_KV
            output, lse, n = _attend_item(
                q_tile, ring, n, qk_scale, start, end, first_position, q_positions
            )

            if kv_end > split_len:
                first_partial = item * BLOCK_M + FIRST_ROW
                gl.store(partial_lse + first_partial + row, lse)
                out_row = gl.arange(0, _ROWS, gl.SliceLayout(1, output.type.layout))[:, None]
                out_dim = gl.arange(0, HEAD_DIM, gl.SliceLayout(0, output.type.layout))[None, :]
                partial_ptrs = partial_outputs + (first_partial + out_row) * HEAD_DIM + out_dim
                gl.store(partial_ptrs, output, first_query + out_row < num_queries)
            else:
                if sinks is not None:
                    head = kv_head * QUERIES_PER_KV + (first_query + row) % QUERIES_PER_KV
                    # The output is normalized, so its denominator is 1 at the maximum `lse`.
                    output = _scale_rows(output, 1 / add_sinks(1.0, lse, gl.load(sinks + head)))
                q_tile.store(output.to(q_tile.dtype))
                out_ptrs = out + token * (KV_HEADS * QUERIES_PER_KV * HEAD_DIM) + column
                gl.store(out_ptrs, q_tile.load(_COPY_LAYOUT), query < num_queries)


@gluon.jit
def _new_barriers(ARRIVALS: gl.constexpr):
    """Returns a barrier for each buffer of the ring, which completes after this many arrivals."""
    barriers = gl.allocate_shared_memory(gl.int64, [_STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(_STAGES):
        mbarrier.init(barriers.index(stage), count=ARRIVALS)
    return barriers


@gluon.jit(do_not_specialize=["table_stride"])
def _hopper_prefill(
    q,  # [tokens, heads, HEAD_DIM]
    k_cache,  # [blocks, KV_HEADS, BLOCK_SIZE, HEAD_DIM], with this step's keys already stored
    v_cache,  # as `k_cache`
    sinks,  # [heads], or None
    out,  # [tokens, heads, HEAD_DIM]
    partial_outputs,  # This and the next come from `hopper_plan.new_partials`.
    partial_lse,
    block_table,  # [rows, table_stride]
    counts,  # This and the next are from `hopper_plan.Plan`.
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
    layout: gl.constexpr = gl.NVMMASharedLayout(128, 16, rank=2)
    first_q = gl.allocate_shared_memory(dtype, [_ROWS, HEAD_DIM], layout)
    second_q = gl.allocate_shared_memory(dtype, [_ROWS, HEAD_DIM], layout)
    keys = gl.allocate_shared_memory(dtype, [_STAGES, BLOCK_N, HEAD_DIM], layout)
    values = gl.allocate_shared_memory(dtype, [_STAGES, BLOCK_N, HEAD_DIM], layout)
    # Each of the producer's 128 threads arrives at a "full" barrier, and each consumer at "free".
    ring = keys, values, _new_barriers(128), _new_barriers(128), _new_barriers(2), _new_barriers(2)
    tensors = q, out, partial_outputs, partial_lse
    wait_for_inputs(USE_PDL)
    gl.warp_specialize(
        [
            (_consume, (tensors, sinks, q_stride, qk_scale, counts, tiles, ring, first_q, 0,
                        KV_HEADS, QUERIES_PER_KV)),
            (_consume, (tensors, sinks, q_stride, qk_scale, counts, tiles, ring, second_q, _ROWS,
                        KV_HEADS, QUERIES_PER_KV)),
            (_produce, (k_cache, v_cache, block_table, table_stride, counts, tiles, ring,
                        KV_HEADS)),
        ],
        [4, 4],  # the warps of the second and third job
        [232, 40],  # their registers per thread; the first job gets the 232 that are left
    )  # fmt: skip


def attend(
    q: Tensor,
    cache: LayerCache,
    out: Tensor,
    block_table: Tensor,
    plan: hopper_plan.Plan,
    sinks: Tensor | None,
) -> None:
    """Writes to `out` the attention of the prefills in `plan`."""
    _, num_heads, head_dim = q.shape
    kv_heads = cache.keys.shape[1]
    partials = hopper_plan.new_partials(plan, q)
    qk_scale = math.log2(math.e) / math.sqrt(head_dim)
    block_n = 128 if head_dim <= 128 else 64
    launch_early(
        _hopper_prefill, (gpu().num_sms,), q, cache.keys, cache.values, sinks, out, *partials,
        block_table, plan.counts, plan.tiles, q.stride(0), block_table.stride(0), qk_scale,
        kv_heads, num_heads // kv_heads, head_dim, block_n, num_warps=4, maxnreg=168,
    )  # fmt: skip
    hopper_plan.merge_splits(plan, partials, sinks, out, kv_heads)
