"""Copies KV tiles into a ring of buffers in shared memory, for the consumers in `hopper.py`.

The tensor memory accelerator (TMA) does the copying. Under sustained load, which holds the GPU at
its power limit, that is faster than the threads' own copies.

Each buffer has two barriers: "full" completes when its copy has landed, and "free" when both
consumers have finished with it. All three jobs count KV tiles alike, so tile number `n` is in
buffer `n % STAGES`, and the barriers' phase is the parity of `n // STAGES`.
"""

import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    fence_async_shared,
    mbarrier,
    tma,
)
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from headrace.kernels.cuda.attention.hopper_plan import count_turns, find_item
from headrace.kernels.cuda.attention.paging import BLOCK_SIZE

STAGES = gl.constexpr(2)
# Triton 3.6 has only the second name of each, and Triton 3.9 only the first.
_async_load = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared
_tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
SHARED_LAYOUT = gl.constexpr(gl.NVMMASharedLayout(128, 16, rank=2))
# One TMA copy moves a box: this many dimensions of one KV head of one block.
_BOX_WIDTH = gl.constexpr(64)
_PRODUCER_LAYOUT = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [1, 1], [1, 0]))


def describe(cache: Tensor) -> TensorDescriptor:
    """Describes keys or values to TMA, as one row for each position of each head of each block."""
    box = [BLOCK_SIZE.value, _BOX_WIDTH.value]
    return TensorDescriptor.from_tensor(cache.view(-1, cache.shape[3]), box, SHARED_LAYOUT.value)


@gluon.jit
def new_barriers(ARRIVALS: gl.constexpr):
    """Returns a barrier for each buffer of the ring, which completes after this many arrivals."""
    barriers = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(barriers.index(stage), count=ARRIVALS)
    return barriers


@gluon.jit
def _copy_tile(cache, first_rows, num_positions, buffers, full, free, n):
    """Copies the keys or the values of KV tile `n`, once its buffer is free.

    `cache` is a TMA descriptor and a pointer, and `first_rows` has each block's first row in it.
    Only the first `num_positions` of the tile belong to the sequence.
    """
    descriptor, pointer = cache
    BLOCK_N: gl.constexpr = buffers.shape[1]
    HEAD_DIM: gl.constexpr = buffers.shape[2]
    buffer, full = buffers.index(n % STAGES), full.index(n % STAGES)
    # In the first lap, this is the phase before the first, which counts as complete.
    mbarrier.wait(free.index(n % STAGES), (n // STAGES + 1) % 2)
    if num_positions >= BLOCK_N:
        mbarrier.expect(full, BLOCK_N * HEAD_DIM * 2)
        for i in gl.static_range(BLOCK_N // BLOCK_SIZE):
            block = buffer.slice(i * BLOCK_SIZE, BLOCK_SIZE)
            for dim in gl.static_range(0, HEAD_DIM, _BOX_WIDTH):
                _tma_load(descriptor, [first_rows[i], dim], full, block.slice(dim, _BOX_WIDTH, 1))
    else:
        # The cache may hold NaN after the sequence's end, which a zero weight would not cancel.
        # TMA has no masks, but a masked copy writes zeros.
        row = gl.arange(0, BLOCK_SIZE, gl.SliceLayout(1, _PRODUCER_LAYOUT))[:, None]
        column = gl.arange(0, HEAD_DIM, gl.SliceLayout(0, _PRODUCER_LAYOUT))[None, :]
        for i in gl.static_range(BLOCK_N // BLOCK_SIZE):
            source = pointer + first_rows[i].to(gl.int64) * HEAD_DIM + (row * HEAD_DIM + column)
            block = buffer.slice(i * BLOCK_SIZE, BLOCK_SIZE)
            _async_load(block, source, row < num_positions - i * BLOCK_SIZE)
        async_copy.commit_group()
        async_copy.wait_group(0)
        fence_async_shared()
        tl.debug_barrier()
        mbarrier.arrive(full)


@gluon.jit
def produce(
    k_cache,
    v_cache,
    block_table,
    table_stride,
    counts,
    tiles,
    ring,
    KV_HEADS: gl.constexpr,
    QUERIES_PER_KV: gl.constexpr,
):
    """Copies the KV of this program's items into the ring, as fast as its buffers come free."""
    keys, values, k_full, v_full, k_free, v_free = ring
    BLOCK_N: gl.constexpr = keys.shape[1]
    n = 0
    for turn in range(count_turns(counts, KV_HEADS)):
        _, kv_head, start, end, tile = find_item(counts, tiles, turn, KV_HEADS)
        row, _, _, num_queries, context_len, _, _ = tile
        row_blocks = block_table + row.to(gl.int64) * table_stride
        seq_len = context_len + num_queries // QUERIES_PER_KV
        for tile_start in range(start, end, BLOCK_N):
            first_rows = ()
            for offset in gl.static_range(0, BLOCK_N, BLOCK_SIZE):
                position = tile_start + offset
                block = gl.load(row_blocks + position // BLOCK_SIZE, position < seq_len, 0)
                first_rows += ((block * KV_HEADS + kv_head) * BLOCK_SIZE,)
            _copy_tile(k_cache, first_rows, seq_len - tile_start, keys, k_full, k_free, n)
            _copy_tile(v_cache, first_rows, seq_len - tile_start, values, v_full, v_free, n)
            n += 1


@gluon.jit
def wait_until_full(barriers, n):
    mbarrier.wait(barriers.index(n % STAGES), n // STAGES % 2)
