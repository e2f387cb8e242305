"""Cuts a step's prefills into items of work for the Hopper attention kernel, and merges splits.

A query tile is BLOCK_M queries of one slot, as in `prefill.py`. An item is one KV head of one tile,
over one split of the KV that the tile may see. A short prefill after a long cached context has too
few tiles to fill the GPU, so its KV is split, and `merge_splits` joins the results by their
log-sum-exp. The number of splits is chosen on the device, so a CUDA graph can replay all of this.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from headrace.kernels.cuda.attention.paging import MIN_SCORE, add_sinks
from headrace.kernels.cuda.launching import gpu, launch, launch_early, wait_for_inputs
from headrace.kernels.state import Batch

BLOCK_M = tl.constexpr(128)
# A step with more tokens than this fills the GPU without splits.
_MAX_TOKENS_WITH_SPLITS = 2048
_MAX_SPLIT_ITEMS_PER_SM = 5
_MAX_SPLITS = tl.constexpr(32)
# In KV positions: the shortest split, and what it costs to start an item and merge its result.
_MIN_SPLIT = tl.constexpr(1024)
_ITEM_COST = tl.constexpr(512)
# A split is a multiple of this many positions, which is itself a multiple of the kernel's KV tile.
_SPLIT_ALIGNMENT = tl.constexpr(128)
_TILE_FIELDS = tl.constexpr(8)
_MERGED_QUERIES = tl.constexpr(16)


class Plan(NamedTuple):
    """The items of one step, for the layers of one cache group."""

    counts: Tensor  # [2]: the number of query tiles, and of splits
    tiles: Tensor  # [an upper bound on the tiles, _TILE_FIELDS]; see `load_tile`
    max_split_items: int
    """How many items may leave partial results. It is zero if this step never splits."""


@triton.jit(do_not_specialize=["kv_heads", "max_split_items"])
def _plan_tiles(
    slot_rows,  # [slots]: each slot's row
    query_lens,  # [slots]
    slot_ends,  # [slots]: where each slot's tokens end in the batch
    seq_lens,  # [PADDED_SLOTS]: each slot's KV length
    tile_ends,  # [PADDED_SLOTS]: the running count of query tiles
    num_decodes,  # [1]
    counts,  # This and the next are the outputs; see `Plan`.
    tiles,
    kv_heads,
    max_split_items,
    NUM_SMS: tl.constexpr,
    PADDED_SLOTS: tl.constexpr,
    QUERIES_PER_KV: tl.constexpr,  # query heads per KV head
):
    """Chooses the number of splits and describes each tile. Each program takes one tile."""
    slots = tl.arange(0, PADDED_SLOTS)
    num_tiles = tl.load(tile_ends + PADDED_SLOTS - 1)
    longest = tl.max(tl.load(seq_lens + slots, slots >= tl.load(num_decodes), other=0))
    # The SMs take items in rounds, so the time is the rounds times the length of the longest item.
    splits = 1 + tl.arange(0, _MAX_SPLITS)
    items = splits * num_tiles * kv_heads
    times = tl.cdiv(items, NUM_SMS) * (tl.maximum(longest // splits, _MIN_SPLIT) + _ITEM_COST)
    num_splits = 1 + tl.argmin(
        tl.where((splits == 1) | (items <= max_split_items), times, 2**30), 0
    )
    if tl.program_id(0) == 0:
        tl.store(counts, num_tiles)
        tl.store(counts + 1, num_splits)

    # The last tiles go first: they have the most to read, and should not be left to run alone.
    tile = num_tiles - 1 - tl.program_id(0)
    if tile >= 0:
        slot = tl.sum((tl.load(tile_ends + slots) <= tile).to(tl.int32))
        query_len, seq_len = tl.load(query_lens + slot), tl.load(seq_lens + slot)
        num_queries = query_len * QUERIES_PER_KV
        first_query = (tl.cdiv(num_queries, BLOCK_M) - (tl.load(tile_ends + slot) - tile)) * BLOCK_M
        context_len = seq_len - query_len
        kv_end = tl.minimum(context_len + tl.cdiv(first_query + BLOCK_M, QUERIES_PER_KV), seq_len)
        split_len = tl.cdiv(kv_end, num_splits * _SPLIT_ALIGNMENT) * _SPLIT_ALIGNMENT
        fields = tiles + tl.program_id(0) * _TILE_FIELDS
        tl.store(fields, tl.load(slot_rows + slot))
        tl.store(fields + 1, tl.load(slot_ends + slot) - query_len)
        tl.store(fields + 2, first_query)
        tl.store(fields + 3, num_queries)
        tl.store(fields + 4, context_len)
        tl.store(fields + 5, kv_end)
        tl.store(fields + 6, tl.maximum(split_len, _MIN_SPLIT))


@triton.jit
def load_tile(tiles, tile):
    """Returns a tile's description.

    That is: its slot's row; the slot's first token in the batch; the tile's first query, and the
    slot's number of queries; the slot's KV length before this step; where the KV that the tile may
    see ends; and the length of each split of that KV.
    """
    fields = tiles + tile * _TILE_FIELDS
    return (
        tl.load(fields), tl.load(fields + 1), tl.load(fields + 2), tl.load(fields + 3),
        tl.load(fields + 4), tl.load(fields + 5), tl.load(fields + 6),
    )  # fmt: skip


@gluon.jit
def find_item(counts, tiles, turn, KV_HEADS: gl.constexpr):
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
def count_turns(counts, KV_HEADS: gl.constexpr):
    """Returns the most items that any program takes."""
    return gl.cdiv(gl.load(counts) * gl.load(counts + 1) * KV_HEADS, gl.num_programs(0))


def plan_items(
    batch: Batch, seq_lens: Tensor, tile_ends: Tensor, kv_heads: int, queries_per_kv: int
) -> Plan:
    """Plans the tiles that `tile_ends` counts."""
    num_tokens, order = len(batch.positions), batch.order
    # Each prefill may end in a partly filled tile.
    max_tiles = num_tokens * queries_per_kv // BLOCK_M.value + min(len(order.rows), num_tokens)
    may_split = num_tokens <= _MAX_TOKENS_WITH_SPLITS
    plan = Plan(
        counts=seq_lens.new_empty(2),
        tiles=seq_lens.new_empty(max_tiles, _TILE_FIELDS.value),
        max_split_items=_MAX_SPLIT_ITEMS_PER_SM * gpu().num_sms if may_split else 0,
    )
    launch(
        _plan_tiles, (max_tiles,), order.rows, order.query_lens, batch.slot_ends, seq_lens,
        tile_ends, order.decodes, plan.counts, plan.tiles, kv_heads, plan.max_split_items,
        gpu().num_sms, len(seq_lens), queries_per_kv, num_warps=1,
    )  # fmt: skip
    return plan


def new_partials(plan: Plan, q: Tensor) -> tuple[Tensor, Tensor]:
    """Returns room for split items' results, [items, BLOCK_M, head_dim], and their log-sum-exp.

    The item of a tile, a split and a KV head is `(tile * splits + split) * kv_heads + kv_head`.
    """
    shape = max(plan.max_split_items, 1), BLOCK_M.value
    outputs = q.new_empty(*shape, q.shape[2], dtype=torch.float32)
    return outputs, q.new_empty(shape, dtype=torch.float32)


@triton.jit
def _merge_splits(
    partial_outputs,  # This and the next come from `new_partials`.
    partial_lse,
    sinks,  # [heads], or None
    out,  # [tokens, heads, HEAD_DIM]
    counts,  # This and the next are from `Plan`.
    tiles,
    KV_HEADS: tl.constexpr,
    QUERIES_PER_KV: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    USE_PDL: tl.constexpr,
):
    """Writes the output of the tiles that had several splits.

    The grid is (programs,). One program takes _MERGED_QUERIES queries of one tile and KV head, and
    then moves on by the grid's size until none are left.
    """
    PARTS: tl.constexpr = BLOCK_M // _MERGED_QUERIES
    num_splits = tl.load(counts + 1)
    num_jobs = tl.where(num_splits > 1, tl.load(counts) * KV_HEADS * PARTS, 0)
    dim = tl.arange(0, HEAD_DIM)[None, :]
    wait_for_inputs(USE_PDL)
    for job in range(tl.program_id(0), num_jobs, tl.num_programs(0)):
        tile, kv_head = job // (PARTS * KV_HEADS), job // PARTS % KV_HEADS
        _, first_token, first_query, num_queries, _, kv_end, split_len = load_tile(tiles, tile)
        if kv_end > split_len:
            index = job % PARTS * _MERGED_QUERIES + tl.arange(0, _MERGED_QUERIES)[:, None]
            query = first_query + index
            mask = query < num_queries
            acc = tl.zeros((_MERGED_QUERIES, HEAD_DIM), tl.float32)
            m_i = tl.full((_MERGED_QUERIES, 1), MIN_SCORE, tl.float32)
            l_i = tl.zeros((_MERGED_QUERIES, 1), tl.float32)
            for split in range(tl.cdiv(kv_end, split_len)):
                at = ((tile * num_splits + split) * KV_HEADS + kv_head) * BLOCK_M + index
                lse = tl.load(partial_lse + at, mask, other=0.0)
                partial = tl.load(partial_outputs + at * HEAD_DIM + dim, mask, other=0.0)
                m_new = tl.maximum(m_i, lse)
                alpha, weight = tl.exp2(m_i - m_new), tl.exp2(lse - m_new)
                acc = acc * alpha + partial * weight
                l_i = l_i * alpha + weight
                m_i = m_new
            token = (first_token + query // QUERIES_PER_KV).to(tl.int64)
            head = (token * KV_HEADS + kv_head) * QUERIES_PER_KV + query % QUERIES_PER_KV
            if sinks is not None:
                l_i = add_sinks(l_i, m_i, tl.load(sinks + head % (KV_HEADS * QUERIES_PER_KV)))
            tl.store(out + head * HEAD_DIM + dim, acc / l_i, mask)


def merge_splits(
    plan: Plan, partials: tuple[Tensor, Tensor], sinks: Tensor | None, out: Tensor, kv_heads: int
) -> None:
    """Completes `out` after the attention kernel has run."""
    if plan.max_split_items:
        _, num_heads, head_dim = out.shape
        launch_early(
            _merge_splits, (4 * gpu().num_sms,), *partials, sinks, out, plan.counts, plan.tiles,
            kv_heads, num_heads // kv_heads, head_dim,
        )  # fmt: skip
