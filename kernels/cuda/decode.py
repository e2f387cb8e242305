"""Attention for decodes. All their KV tiles form one line, cut into an equal share per program.

So the GPU is evenly loaded whatever the lengths. A slot that spans several shares leaves a partial
result from each, at index share + slot, and a second kernel merges them.
"""

import math
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from headrace.kernels.cuda.launching import gpu, launch_early, wait_for_inputs
from headrace.kernels.cuda.paging import LOWEST, attend_range, empty_state
from headrace.kernels.state import Batch, LayerCache


@dataclass(frozen=True)
class Tiling:
    kv_tile: int
    programs_per_multiprocessor: int
    warps: int
    stages: int


def tiling(cache: LayerCache) -> Tiling:
    cell_bytes = triton.next_power_of_2(cache.keys.shape[3]) * cache.keys.itemsize
    return Tiling(min(max(16384 // cell_bytes, 16), 64), 3, 4, 3)


@triton.jit
def first_visible(length, WINDOW: tl.constexpr):
    return tl.maximum(length - WINDOW, 0) if WINDOW else length * 0


@triton.jit
def _decode(
    q,  # [tokens, heads, HEAD_DIM]; a decode's token has its slot's index
    keys,  # [blocks, KV_HEADS, BLOCK_SIZE, HEAD_DIM]
    values,
    out,  # [tokens, heads, HEAD_DIM]
    partials,  # [shares + slots, heads, DIMS]
    partial_weights,  # [shares + slots, heads], as logarithms
    block_table,  # [rows, table_width]
    slot_rows,  # [slots]
    lengths,  # [SLOTS]
    tile_ends,  # [SLOTS]
    q_stride,
    table_width,
    scale,
    SLOTS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    WINDOW: tl.constexpr,
    QUERIES: tl.constexpr,
    DIMS: tl.constexpr,
    TILE: tl.constexpr,
    EARLY: tl.constexpr,
):
    kv_head, share = tl.program_id(0), tl.program_id(1)
    ends = tl.load(tile_ends + tl.arange(0, SLOTS))
    total = tl.load(tile_ends + SLOTS - 1)
    size = tl.cdiv(total, tl.num_programs(1))
    at = share * size
    stop = tl.minimum(at + size, total)
    slot = tl.sum((ends <= at).to(tl.int32))
    member, dim = tl.arange(0, QUERIES), tl.arange(0, DIMS)[None, :]
    head = kv_head * GROUP + member
    inside = (member < GROUP)[:, None] & (dim < HEAD_DIM)
    wait_for_inputs(EARLY)

    while at < stop:
        length, slot_end = tl.load(lengths + slot), tl.load(tile_ends + slot)
        table = block_table + tl.load(slot_rows + slot).to(tl.int64) * table_width
        queries = tl.load(q + slot * q_stride + head[:, None] * HEAD_DIM + dim, inside, other=0.0)
        first = first_visible(length, WINDOW)
        until = tl.minimum(stop, slot_end)
        start = (tl.cdiv(length, TILE) - (slot_end - at)) * TILE
        end = tl.minimum(start + (until - at) * TILE, length)
        mixed, top, weight = attend_range(
            empty_state(QUERIES, DIMS), queries, tl.zeros((QUERIES,), tl.int32) + length - 1,
            (keys, values, table, kv_head), start, end, first, scale,
            KV_HEADS, HEAD_DIM, WINDOW, TILE, MASKED=True,
        )  # fmt: skip
        mixed /= weight[:, None]
        if (start <= first) & (end == length):
            tl.store(
                out + (slot * KV_HEADS * GROUP + head[:, None]) * HEAD_DIM + dim, mixed, inside
            )
        else:
            index = (share + slot) * KV_HEADS * GROUP + head
            tl.store(partials + index[:, None] * DIMS + dim, mixed, inside)
            tl.store(partial_weights + index, top + tl.log2(weight), member < GROUP)
        at = until
        slot += 1


@triton.jit
def _merge(
    out,
    partials,
    partial_weights,
    tile_ends,
    shares,
    SLOTS: tl.constexpr,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    DIMS: tl.constexpr,
    HEAD_TILE: tl.constexpr,
    SHARE_TILE: tl.constexpr,
    EARLY: tl.constexpr,
):
    slot = tl.program_id(0)
    size = tl.maximum(tl.cdiv(tl.load(tile_ends + SLOTS - 1), shares), 1)
    first = tl.load(tile_ends + slot - 1, slot > 0, other=0) // size
    last = (tl.load(tile_ends + slot) - 1) // size
    head = tl.program_id(1) * HEAD_TILE + tl.arange(0, HEAD_TILE)
    dim = tl.arange(0, DIMS)
    wait_for_inputs(EARLY)

    if first < last:
        mixed = tl.zeros((HEAD_TILE, DIMS), tl.float32)
        top, weight = tl.full((HEAD_TILE,), LOWEST, tl.float32), tl.zeros((HEAD_TILE,), tl.float32)
        for at in range(first, last + 1, SHARE_TILE):
            share = at + tl.arange(0, SHARE_TILE)[None, :]
            index = (share + slot) * HEADS + head[:, None]
            live = (share <= last) & (head < HEADS)[:, None]
            logs = tl.load(partial_weights + index, live, other=LOWEST)
            loaded = live[:, :, None] & (dim < HEAD_DIM)
            parts = tl.load(partials + index[:, :, None] * DIMS + dim, loaded, other=0.0)
            new_top = tl.maximum(top, tl.max(logs, 1))
            fade, shares_of = tl.exp2(top - new_top), tl.exp2(logs - new_top[:, None])
            mixed = mixed * fade[:, None] + tl.sum(parts * shares_of[:, :, None], 1)
            weight = weight * fade + tl.sum(shares_of, 1)
            top = new_top
        target = out + (slot * HEADS + head[:, None]) * HEAD_DIM + dim[None, :]
        tl.store(target, mixed / weight[:, None], (head < HEADS)[:, None] & (dim < HEAD_DIM))


def attend(
    q: Tensor,
    cache: LayerCache,
    out: Tensor,
    batch: Batch,
    block_table: Tensor,
    window: int,
    lengths: Tensor,
    tile_ends: Tensor,
    tiles: Tiling,
) -> None:
    tokens, heads, head_dim = q.shape
    kv_heads, slots = cache.keys.shape[1], min(tokens, len(batch.order.rows))
    group, dims = heads // kv_heads, max(triton.next_power_of_2(head_dim), 16)
    shares = max(gpu().multiprocessors * tiles.programs_per_multiprocessor // kv_heads, 1)
    partials = q.new_empty(shares + slots, heads, dims, dtype=torch.float32)
    partial_weights = q.new_empty(shares + slots, heads, dtype=torch.float32)
    launch_early(
        _decode, (kv_heads, shares), q, cache.keys, cache.values, out, partials, partial_weights,
        block_table, batch.order.rows, lengths, tile_ends, q.stride(0), block_table.stride(0),
        math.log2(math.e) / math.sqrt(head_dim), len(lengths), kv_heads, group, head_dim, window,
        max(triton.next_power_of_2(group), 16), dims, tiles.kv_tile,
        num_warps=tiles.warps, num_stages=tiles.stages,
    )  # fmt: skip
    launch_early(
        _merge, (slots, triton.cdiv(heads, 4)), out, partials, partial_weights, tile_ends, shares,
        len(lengths), heads, head_dim, dims, HEAD_TILE=4, SHARE_TILE=8,
    )  # fmt: skip
