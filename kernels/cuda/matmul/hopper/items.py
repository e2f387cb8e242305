"""Divides `gemm.py`'s work into items, each a tile or one split of it, for all of its warps."""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from headrace.kernels.cuda.matmul.packing import BLOCK


@gluon.constexpr_function
def copy_layout(columns, per_thread, warps):
    """Returns a layout in which a thread moves `per_thread` adjacent elements at a time."""
    lanes = min(columns // per_thread, 8)
    return gl.BlockedLayout([1, per_thread], [32 // lanes, lanes], [warps, 1], [1, 0])


@gluon.jit
def _expert_tiles(pair_counts, BLOCK_M: gl.constexpr, PADDED_EXPERTS: gl.constexpr):
    """Returns how many tiles each expert's list fills. Every warp holds all the numbers."""
    PER_THREAD: gl.constexpr = max(PADDED_EXPERTS // 32, 1)
    LAYOUT: gl.constexpr = gl.BlockedLayout([PER_THREAD], [32], [gl.num_warps()], [0])
    return gl.cdiv(gl.load(pair_counts + gl.arange(0, PADDED_EXPERTS, LAYOUT)), BLOCK_M)


@gluon.jit
def count_items(work, BLOCK_M: gl.constexpr, PADDED_EXPERTS: gl.constexpr):
    """Returns the number of items, each of which is one split of one tile."""
    pair_counts, num_tokens, _, _, channel_tiles, num_splits = work
    if pair_counts is None:
        return gl.cdiv(num_tokens, BLOCK_M) * channel_tiles * num_splits
    else:
        return gl.sum(_expert_tiles(pair_counts, BLOCK_M, PADDED_EXPERTS), 0) * channel_tiles


@gluon.jit
def find_item(work, item, BLOCK_M: gl.constexpr, PADDED_EXPERTS: gl.constexpr):
    """Returns an item's tile of channels, its expert, its rows, its split and its range of blocks.

    The rows are where they start, among the tokens or in `sorted_pairs`, and how many are left.
    """
    pair_counts, num_tokens, in_features, _, channel_tiles, num_splits = work
    num_blocks = gl.cdiv(in_features, BLOCK)
    if pair_counts is None:
        token_tiles = gl.cdiv(num_tokens, BLOCK_M)
        first = item % token_tiles * BLOCK_M
        split = item // token_tiles // channel_tiles
        blocks = split * num_blocks // num_splits, (split + 1) * num_blocks // num_splits
        return item // token_tiles % channel_tiles, 0, (first, num_tokens - first), split, blocks
    else:
        tile_counts = _expert_tiles(pair_counts, BLOCK_M, PADDED_EXPERTS)
        is_earlier = tl.cumsum(tile_counts, 0) <= item // channel_tiles
        expert = gl.sum(is_earlier.to(gl.int32), 0)
        first = (item // channel_tiles - gl.sum(gl.where(is_earlier, tile_counts, 0), 0)) * BLOCK_M
        rows = expert * num_tokens + first, gl.load(pair_counts + expert) - first
        return item % channel_tiles, expert, rows, 0, (0, num_blocks)


@gluon.jit
def next_stage(stage, phase, STAGES: gl.constexpr):
    """Returns the ring's next buffer, and the phase of its barriers, which flips with each lap."""
    wraps = stage == STAGES - 1
    return gl.where(wraps, 0, stage + 1), phase ^ wraps.to(gl.int32)


@gluon.jit
def is_height(num_rows, HEIGHT: gl.constexpr, LOWEST: gl.constexpr, BLOCK_M: gl.constexpr):
    """Returns whether HEIGHT is the least power of two, from LOWEST to BLOCK_M, for these rows."""
    num_rows = gl.minimum(gl.maximum(num_rows, LOWEST), BLOCK_M)
    return (num_rows > HEIGHT // 2) & (num_rows <= HEIGHT)
