"""Copies KV tiles into a ring of buffers in shared memory, for the consumers in `kernel.py`.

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
)
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from headrace.kernels.cuda.attention.hopper.work import count_turns, find_item
from headrace.kernels.cuda.attention.paging import BLOCK_SIZE, kv_offset
from headrace.kernels.cuda.rings import SHARED_LAYOUT, async_load, tma_load, wait_until_free

STAGES = gl.constexpr(2)
_PRODUCER_LAYOUT = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [1, 1], [1, 0]))


def describe(cache: Tensor) -> TensorDescriptor:
    """Describes keys or values to TMA, as one row for each position of each head of each block."""
    box = [BLOCK_SIZE.value, cache.shape[3]]  # One copy moves one head of one block.
    return TensorDescriptor.from_tensor(cache.view(-1, cache.shape[3]), box, SHARED_LAYOUT.value)


@gluon.jit
def _copy_whole_tile(descriptor, first_rows, buffer, full):
    """Starts to copy a tile's keys or values. `first_rows` has each block's row in the cache."""
    mbarrier.expect(full, buffer.shape[0] * buffer.shape[1] * 2)
    for i in gl.static_range(len(first_rows)):
        tma_load(descriptor, [first_rows[i], 0], full, buffer.slice(i * BLOCK_SIZE, BLOCK_SIZE))


@gluon.jit
def _copy_last_tile(pointers, mask, buffer, full):
    """Copies the tile in which a sequence ends.

    The cache may hold NaN after that end, which a zero weight would not cancel. TMA has no masks,
    but the threads' masked copies write zeros.
    """
    async_load(buffer, pointers, mask)
    async_copy.commit_group()
    async_copy.wait_group(0)
    fence_async_shared()
    tl.debug_barrier()
    mbarrier.arrive(full)


@gluon.jit
def produce(
    caches,  # `k_cache`, `v_cache`, and their descriptors
    block_table,
    table_stride,
    counts,
    tiles,
    ring,
    KV_HEADS: gl.constexpr,
    QUERIES_PER_KV: gl.constexpr,
):
    """Copies the KV of this program's items into the ring, as fast as its buffers come free."""
    k_cache, v_cache, k_boxes, v_boxes = caches
    keys, values, k_full, v_full, k_free, v_free = ring
    BLOCK_N: gl.constexpr = keys.shape[1]
    HEAD_DIM: gl.constexpr = keys.shape[2]
    n = 0
    for turn in range(count_turns(counts, KV_HEADS)):
        _, kv_head, start, end, tile = find_item(counts, tiles, turn, KV_HEADS)
        row, _, _, num_queries, context_len, _, _ = tile
        row_blocks = block_table + row.to(gl.int64) * table_stride
        seq_len = context_len + num_queries // QUERIES_PER_KV
        for tile_start in range(start, end, BLOCK_N):
            stage = n % STAGES
            if tile_start + BLOCK_N <= seq_len:
                rows = ()
                for i in gl.static_range(BLOCK_N // BLOCK_SIZE):
                    block = gl.load(row_blocks + tile_start // BLOCK_SIZE + i)
                    rows += ((block * KV_HEADS + kv_head) * BLOCK_SIZE,)
                wait_until_free(k_free, n)
                _copy_whole_tile(k_boxes, rows, keys.index(stage), k_full.index(stage))
                wait_until_free(v_free, n)
                _copy_whole_tile(v_boxes, rows, values.index(stage), v_full.index(stage))
            else:
                position = tile_start + gl.arange(0, BLOCK_N, gl.SliceLayout(1, _PRODUCER_LAYOUT))
                dim = gl.arange(0, HEAD_DIM, gl.SliceLayout(0, _PRODUCER_LAYOUT))[None, :]
                blocks = gl.load(row_blocks + position // BLOCK_SIZE, position < seq_len, 0)
                offsets = kv_offset(blocks, kv_head, position, KV_HEADS, HEAD_DIM)[:, None] + dim
                mask = (position < seq_len)[:, None]
                wait_until_free(k_free, n)
                _copy_last_tile(k_cache + offsets, mask, keys.index(stage), k_full.index(stage))
                wait_until_free(v_free, n)
                _copy_last_tile(v_cache + offsets, mask, values.index(stage), v_full.index(stage))
            n += 1
