"""Computes attention for decodes, with the KV split evenly between programs (stream-K).

The KV tiles of all decodes are laid end to end, and that list is cut into equal splits, one for
each program. The GPU is therefore evenly loaded whatever the sequences' lengths. A "segment" is the
part of the list that belongs to one slot or, in the cascade pass over shared prefixes, to one
cascade group (see `shared_prefix.py`). A program that covers all that a slot attends to writes the
output itself. Otherwise it leaves a partial result for `merge.py`.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from headrace.kernels.cuda.attention import latent
from headrace.kernels.cuda.attention.paging import (
    BLOCK_SIZE,
    add_sinks,
    attend_range,
    empty_state,
    kv_offset,
)
from headrace.kernels.cuda.launching import gpu, launch_early, prefetch, wait_for_inputs
from headrace.kernels.state import Batch, LayerCache


@dataclass(frozen=True)
class Tiling:
    """The tile sizes and launch options of the decode kernel."""

    block_m: int  # queries per tile
    block_n: int  # KV positions per tile
    programs_per_sm: int
    num_warps: int
    num_stages: int


@dataclass(frozen=True)
class Schedule:
    """The segments of one pass. Each is indexed by its slot, or by its cascade group's leader."""

    tiling: Tiling
    seq_lens: Tensor  # [padded slots]: the KV position at which each segment ends
    tile_ends: Tensor  # [padded slots]: the running count of KV tiles
    members: Tensor | None = None  # [padded slots, group_size]: only in the cascade pass


class Partials(NamedTuple):
    """The partial results of one pass, and what `merge` needs in order to find them.

    The split in which a segment starts writes at the index of the slot. Each later split writes at
    `slots + split * group_size + member`, which is unique: a split continues at most one segment.
    """

    outputs: Tensor  # [slots + num_splits * group_size, heads, BLOCK_D], each already normalized
    lse: Tensor  # [slots + num_splits * group_size, heads]: the scores' log-sum-exp, in base 2
    tile_ends: Tensor  # as in `Schedule`
    num_splits: int
    group_size: int  # 1 outside the cascade pass


def choose_tiling(cache: LayerCache, queries_per_kv: int) -> Tiling:
    """Returns tiles that hold one slot's queries for a KV head, and about 16 KiB of keys."""
    key_bytes = triton.next_power_of_2(cache.keys.shape[3]) * max(cache.keys.itemsize, 2)
    block_m = max(triton.next_power_of_2(queries_per_kv), 16)
    if cache.rope_dim:
        if block_m == 32 and cache.keys.itemsize == 2 and gpu().is_hopper:
            # Two programs on an SM, each with small tiles in flight, hide each other's softmax.
            return Tiling(block_m, 16, programs_per_sm=2, num_warps=4, num_stages=3)
        return latent_tiling(cache, block_m)
    block_n = min(max(16384 // key_bytes, 16), 64)
    programs_per_sm = 3 if cache.keys.shape[3] <= 128 else 2  # Larger heads need more registers.
    return Tiling(block_m, block_n, programs_per_sm, num_warps=4, num_stages=2)


def choose_cascade_tiling(cache: LayerCache, queries_per_kv: int) -> Tiling:
    """Returns tiles for the cascade pass: with more queries, unless heads are large or float32."""
    if cache.rope_dim:
        return latent_tiling(cache, latent.largest_tile(cache)[0])
    single = choose_tiling(cache, queries_per_kv)
    if cache.keys.itemsize > 2 or cache.keys.shape[3] > 128:
        return single
    block_m = max(single.block_m, 64)
    num_stages = 4 if gpu().has_large_shared_memory else 2
    return Tiling(block_m, single.block_n, programs_per_sm=1, num_warps=4, num_stages=num_stages)


def latent_tiling(cache: LayerCache, block_m: int) -> Tiling:
    """Returns the largest tiles of latent attention that fit."""
    block_n, num_warps = latent.largest_tile(cache)[1], latent.choose_warps(cache, block_m)
    programs_per_sm = 1 if block_n > 16 else 2  # A larger tile fills shared memory.
    return Tiling(block_m, block_n, programs_per_sm, num_warps, num_stages=2)


@triton.jit
def first_visible(seq_len, WINDOW: tl.constexpr):
    """Returns the first position that a sequence's last token attends to. WINDOW is 0 for none."""
    return tl.maximum(seq_len - WINDOW, 0) if WINDOW else seq_len * 0


@triton.jit(do_not_specialize=["num_slots"])
def _decode(
    q,  # [tokens, heads, HEAD_DIM + ROPE_DIM]; a decode's token has its slot's index
    k_cache,  # [blocks, KV_HEADS, BLOCK_SIZE, HEAD_DIM]
    v_cache,  # as `k_cache`
    sinks,  # [heads], or None
    out,  # [tokens, heads, HEAD_DIM]
    partial_outputs,  # output; see `Partials`
    partial_lse,  # output; see `Partials`
    block_table,  # [rows, table_stride]
    slot_rows,  # [slots]: each slot's row
    seq_lens,  # [PADDED_SLOTS]: the KV position at which each segment ends
    tile_ends,  # [PADDED_SLOTS]: the running count of KV tiles
    members,  # [PADDED_SLOTS, GROUP_SIZE]: each cascade group's slots; None outside that pass
    num_slots,
    q_stride,
    table_stride,
    qk_scale,
    PADDED_SLOTS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,  # the most slots in a cascade group; 1 outside that pass
    KV_HEADS: tl.constexpr,
    QUERIES_PER_KV: tl.constexpr,  # query heads per KV head
    HEAD_DIM: tl.constexpr,
    ROPE_DIM: tl.constexpr,  # `LayerCache.rope_dim`: keys are this much wider than HEAD_DIM
    WINDOW: tl.constexpr,  # the sliding window, or 0 for none
    CAP: tl.constexpr,  # the soft cap on the scaled scores, or None
    BLOCK_M: tl.constexpr,  # queries per tile: QUERIES_PER_KV for each member, padded
    BLOCK_D: tl.constexpr,  # HEAD_DIM, padded
    BLOCK_N: tl.constexpr,  # KV positions per tile
    USE_PDL: tl.constexpr,
):
    """Attends to one split of the KV tiles, for one KV head. The grid is (KV heads, splits).

    A split may start and end in the middle of a segment. The program handles the segments that its
    split touches one after another, and writes an output or a partial result for each.
    """
    NUM_HEADS: tl.constexpr = KV_HEADS * QUERIES_PER_KV
    KEY_DIM: tl.constexpr = HEAD_DIM + ROPE_DIM
    kv_head, split = tl.program_id(0), tl.program_id(1)
    ends = tl.load(tile_ends + tl.arange(0, PADDED_SLOTS))
    num_tiles = tl.load(tile_ends + PADDED_SLOTS - 1)
    tiles_per_split = tl.cdiv(num_tiles, tl.num_programs(1))
    tile = split * tiles_per_split
    split_end = tl.minimum(tile + tiles_per_split, num_tiles)
    segment = tl.sum((ends <= tile).to(tl.int32))
    query, dim = tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_D)[None, :]
    member = query // QUERIES_PER_KV
    head = kv_head * QUERIES_PER_KV + query % QUERIES_PER_KV
    if USE_PDL and members is None and KEY_DIM % 16 == 0:  # noqa: SIM102
        if tile < split_end:
            # Prefetch the first tile while the previous kernel still computes the queries. Half of
            # the lanes fetch keys, and the other half values.
            seq_len = tl.load(seq_lens + segment)
            tiles_left = tl.load(tile_ends + segment) - tile
            lane = tl.arange(0, 2 * BLOCK_N)
            position = (tl.cdiv(seq_len, BLOCK_N) - tiles_left) * BLOCK_N + lane % BLOCK_N
            row = tl.load(slot_rows + segment).to(tl.int64)
            table_index = row * table_stride + position // BLOCK_SIZE
            visible = (position >= first_visible(seq_len, WINDOW)) & (position < seq_len)
            block = tl.load(block_table + table_index, visible, other=0)
            if ROPE_DIM:
                k_ptrs = k_cache + kv_offset(block, 0, position, 1, KEY_DIM)
                prefetch(k_ptrs, tl.where(visible & (lane < BLOCK_N), KEY_DIM, 0))
            else:
                offsets = kv_offset(block, kv_head, position, KV_HEADS, HEAD_DIM)
                kv_ptrs = tl.where(lane < BLOCK_N, k_cache, v_cache) + offsets
                prefetch(kv_ptrs, tl.where(visible, HEAD_DIM, 0))
    if sinks is not None:
        head_sinks = tl.load(sinks + head)
    wait_for_inputs(USE_PDL)

    while tile < split_end:
        seq_len, segment_end = tl.load(seq_lens + segment), tl.load(tile_ends + segment)
        starts_segment = tile == tl.load(tile_ends + segment - 1, segment > 0, other=0)
        row_blocks = block_table + tl.load(slot_rows + segment).to(tl.int64) * table_stride
        # Each query of the tile gets its slot, or -1 if the query is padding.
        if members is None:
            slot = tl.where(member == 0, segment, -1)
        else:
            slot = tl.load(members + segment * GROUP_SIZE + member, member < GROUP_SIZE, other=-1)
        mask = (slot >= 0)[:, None] & (dim < HEAD_DIM)
        q_offsets = slot * q_stride + head * KEY_DIM
        if not ROPE_DIM:
            q_tile = tl.load(q + q_offsets[:, None] + dim, mask, other=0.0)
        window_start = first_visible(seq_len, WINDOW)
        stop_tile = tl.minimum(split_end, segment_end)
        # Positions are counted back from the segment's end, because a window or a shared prefix
        # leaves out the sequence's first tiles.
        start = (tl.cdiv(seq_len, BLOCK_N) - (segment_end - tile)) * BLOCK_N
        end = tl.minimum(start + (stop_tile - tile) * BLOCK_N, seq_len)
        positions = tl.zeros((BLOCK_M,), tl.int32) + seq_len - 1
        if ROPE_DIM:
            acc, m_i, l_i = latent.attend_latents(
                q + q_offsets, slot >= 0, positions, k_cache, row_blocks, start, end, qk_scale,
                HEAD_DIM, ROPE_DIM, BLOCK_D, BLOCK_N, PREFETCH=USE_PDL,
            )  # fmt: skip
        else:
            acc, m_i, l_i = attend_range(
                empty_state(BLOCK_M, BLOCK_D), q_tile, positions,
                (k_cache, v_cache, row_blocks, kv_head), start, end, window_start, qk_scale,
                KV_HEADS, HEAD_DIM, WINDOW, BLOCK_N, MASKED=members is None, CAP=CAP,
            )  # fmt: skip
        acc /= l_i[:, None]
        is_complete = (start <= window_start) & (end == seq_len) if members is None else False
        if is_complete:
            if sinks is not None:
                acc *= (l_i / add_sinks(l_i, m_i, head_sinks))[:, None]
            tl.store(out + (slot * NUM_HEADS + head)[:, None] * HEAD_DIM + dim, acc, mask)
        else:
            entry = tl.where(starts_segment, slot, num_slots + split * GROUP_SIZE + member)
            index = entry * NUM_HEADS + head
            tl.store(partial_outputs + index[:, None] * BLOCK_D + dim, acc, mask)
            tl.store(partial_lse + index, m_i + tl.log2(l_i), slot >= 0)
        tile = stop_tile
        # In the cascade pass only leaders have tiles, so the next segment must be searched for.
        segment = segment + 1 if members is None else tl.sum((ends <= tile).to(tl.int32))


def attend(
    q: Tensor,
    cache: LayerCache,
    out: Tensor,
    batch: Batch,
    block_table: Tensor,
    window: int,
    cap: float | None,
    schedule: Schedule,
    sinks: Tensor | None = None,
) -> Partials:
    """Runs one pass. Complete results go to `out`, and the rest are returned for `merge`."""
    num_tokens, num_heads, head_dim = out.shape
    kv_heads, tiling = cache.keys.shape[1], schedule.tiling
    num_slots = min(num_tokens, len(batch.order.rows))
    block_d = max(triton.next_power_of_2(head_dim), 16)
    group_size = 1 if schedule.members is None else schedule.members.shape[1]
    num_splits = max(gpu().num_sms * tiling.programs_per_sm // kv_heads, 1)
    num_partials = num_slots + num_splits * group_size
    outputs = q.new_empty(num_partials, num_heads, block_d, dtype=torch.float32)
    lse = q.new_empty(num_partials, num_heads, dtype=torch.float32)
    qk_scale = math.log2(math.e) / math.sqrt(q.shape[2])
    launch_early(
        _decode, (kv_heads, num_splits), q, cache.keys, cache.values, sinks, out, outputs, lse,
        block_table, batch.order.rows, schedule.seq_lens, schedule.tile_ends, schedule.members,
        num_slots, q.stride(0), block_table.stride(0), qk_scale, len(schedule.seq_lens), group_size,
        kv_heads, num_heads // kv_heads, head_dim, cache.rope_dim, window, cap, tiling.block_m,
        block_d, tiling.block_n, num_warps=tiling.num_warps, num_stages=tiling.num_stages,
    )  # fmt: skip
    return Partials(outputs, lse, schedule.tile_ends, num_splits, group_size)
