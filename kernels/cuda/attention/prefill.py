"""Computes attention for prefills, as FlashAttention does, over the paged KV cache.

A query tile packs all the query heads of one KV head, for a run of one slot's tokens, so that those
heads share each load of keys and values. The batch-invariant backend runs decodes here too.
"""

import math
from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor

from headrace.kernels.cuda.attention import latent
from headrace.kernels.cuda.attention.paging import add_sinks, attend_range, empty_state
from headrace.kernels.cuda.launching import gpu, launch_early, wait_for_inputs
from headrace.kernels.state import Batch, LayerCache

# Each prefill may end in a partly filled tile. The grid has programs for this many such tiles. If
# there are more, some programs take several tiles in turn.
_SPARE_TILES = 16


@dataclass(frozen=True)
class Tiling:
    """The tile sizes and launch options of the prefill kernel."""

    block_m: int  # queries per tile
    block_n: int  # KV positions per iteration
    num_warps: int
    num_stages: int


def choose_tiling(cache: LayerCache, num_queries: int) -> Tiling:
    """Returns tiles that fit in shared memory. `num_queries` counts every head of every token."""
    if cache.rope_dim:
        block_m, block_n = latent.largest_tile(cache)
        return Tiling(block_m, block_n, latent.choose_warps(cache, block_m), num_stages=2)
    head_dim = cache.keys.shape[3]
    is_float32 = cache.keys.itemsize > 2
    large_shared_memory = gpu().has_large_shared_memory
    if head_dim > 256:
        return Tiling(block_m=16 if is_float32 else 32, block_n=16, num_warps=4, num_stages=1)
    if is_float32 or (head_dim > 128 and not large_shared_memory):
        return Tiling(block_m=32, block_n=32, num_warps=4, num_stages=1)
    if not large_shared_memory:
        return Tiling(block_m=64, block_n=64, num_warps=4, num_stages=2)
    if head_dim > 128:
        return Tiling(block_m=128, block_n=64, num_warps=8, num_stages=2)
    # Larger tiles read each key fewer times, but there must be a few of them for each SM. After
    # Hopper, Triton uses the newest tensor-core instructions only with 4 or 8 warps.
    if gpu().is_hopper and num_queries > 512 * gpu().num_sms:
        return Tiling(block_m=256, block_n=64, num_warps=16, num_stages=3)
    return Tiling(block_m=128, block_n=64, num_warps=8, num_stages=3)


@triton.jit
def _prefill(
    q,  # [tokens, heads, HEAD_DIM + ROPE_DIM]
    k_cache,  # [blocks, KV_HEADS, BLOCK_SIZE, HEAD_DIM], with this step's keys already stored
    v_cache,  # as `k_cache`
    sinks,  # [heads], or None
    out,  # [tokens, heads, HEAD_DIM]
    block_table,  # [rows, table_stride]
    slot_rows,  # [slots]: each slot's row
    query_lens,  # [slots]
    slot_ends,  # [slots]: where each slot's tokens end in the batch
    lookahead,  # [tokens]: how many later tokens each one attends to; or None
    seq_lens,  # [PADDED_SLOTS]: each slot's KV length
    tile_ends,  # [PADDED_SLOTS]: the running count of query tiles
    q_stride,
    table_stride,
    qk_scale,
    PADDED_SLOTS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    QUERIES_PER_KV: tl.constexpr,  # query heads per KV head
    HEAD_DIM: tl.constexpr,
    ROPE_DIM: tl.constexpr,  # `LayerCache.rope_dim`: keys are this much wider than HEAD_DIM
    WINDOW: tl.constexpr,  # the sliding window, or 0 for none
    CAP: tl.constexpr,  # the soft cap on the scaled scores, or None
    BLOCK_M: tl.constexpr,  # queries per tile
    BLOCK_D: tl.constexpr,  # HEAD_DIM, padded
    BLOCK_N: tl.constexpr,  # KV positions per iteration
    INVARIANT: tl.constexpr,  # whether a query's result must not depend on BLOCK_M
    ONLY_TWO_WAY: tl.constexpr,  # whether to skip the tiles in which no token looks ahead
    USE_PDL: tl.constexpr,
):
    """Writes the attention output of every query tile that `tile_ends` counts.

    The grid is (KV heads, programs per head). One program takes one query tile through all the KV
    that the tile may see, and then moves on by the grid's size until no tile is left.
    """
    kv_head = tl.program_id(0)
    ends = tl.load(tile_ends + tl.arange(0, PADDED_SLOTS))
    # The last tiles go first: they have the most to read, and should not be left to run alone.
    tile = tl.load(tile_ends + PADDED_SLOTS - 1) - 1 - tl.program_id(1)
    dim = tl.arange(0, BLOCK_D)[None, :]
    wait_for_inputs(USE_PDL)

    while tile >= 0:
        slot = tl.sum((ends <= tile).to(tl.int32))
        query_len, seq_len = tl.load(query_lens + slot), tl.load(seq_lens + slot)
        row_blocks = block_table + tl.load(slot_rows + slot).to(tl.int64) * table_stride
        cache = k_cache, v_cache, row_blocks, kv_head
        # A slot's queries are numbered token by token, with QUERIES_PER_KV for each token.
        slot_tiles = tl.cdiv(query_len * QUERIES_PER_KV, BLOCK_M)
        first_query = (slot_tiles - (tl.load(tile_ends + slot) - tile)) * BLOCK_M
        query = first_query + tl.arange(0, BLOCK_M)
        first_token = tl.load(slot_ends + slot) - query_len
        token = (first_token + query // QUERIES_PER_KV).to(tl.int64)[:, None]
        column = (kv_head * QUERIES_PER_KV + query % QUERIES_PER_KV)[:, None] * HEAD_DIM + dim
        num_queries = query_len * QUERIES_PER_KV
        ahead = None
        if lookahead is not None:
            ahead_ptrs = lookahead + first_token + query // QUERIES_PER_KV
            ahead = tl.load(ahead_ptrs, query < num_queries, other=0)
        if ONLY_TWO_WAY:
            wanted = tl.minimum(tl.max(ahead), 1)
            num_queries *= wanted
        mask = (query < num_queries)[:, None] & (dim < HEAD_DIM)
        if not ROPE_DIM:
            q_tile = tl.load(q + token * q_stride + column, mask, other=0.0)

        context_len = seq_len - query_len
        first_position = context_len + first_query // QUERIES_PER_KV
        end = tl.minimum(context_len + (first_query + BLOCK_M - 1) // QUERIES_PER_KV + 1, seq_len)
        positions = tl.minimum(context_len + query // QUERIES_PER_KV, end - 1)
        window_start, full_start = 0, 0
        full_end = (first_position + 1) // BLOCK_N * BLOCK_N
        causal_end = end
        if lookahead is not None:
            end = tl.max(positions + ahead) + 1
        if ONLY_TWO_WAY:  # With empty ranges, a tile that is not wanted reads nothing.
            full_end, end = full_end * wanted, end * wanted
        if ROPE_DIM:
            q_ptrs = q + (first_token + query // QUERIES_PER_KV).to(tl.int64) * q_stride
            q_ptrs += (kv_head * QUERIES_PER_KV + query % QUERIES_PER_KV) * (HEAD_DIM + ROPE_DIM)
            acc, m_i, l_i = latent.attend_latents(
                q_ptrs, query < num_queries, positions, k_cache, row_blocks, 0, end,
                qk_scale, HEAD_DIM, ROPE_DIM, BLOCK_D, BLOCK_N, PREFETCH=False,
            )  # fmt: skip
        else:
            # The KV is read in up to three ranges: the window's far edge, which is masked; the
            # tiles from `full_start` to `full_end`, which every query sees whole; and the diagonal.
            state = empty_state(BLOCK_M, BLOCK_D)
            if INVARIANT:
                # With a two-dimensional `l_i`, `attend_range` adds up the denominator by a matmul.
                state = state[0], state[1], tl.zeros((BLOCK_M, 16), tl.float32)
            if WINDOW:
                window_start = tl.maximum(first_position + 1 - WINDOW, 0)
                last_window_start = tl.maximum(causal_end - WINDOW, 0)
                full_start = tl.minimum(tl.cdiv(last_window_start, BLOCK_N) * BLOCK_N, full_end)
                state = attend_range(
                    state, q_tile, positions, cache, window_start // BLOCK_N * BLOCK_N, full_start,
                    window_start, qk_scale, KV_HEADS, HEAD_DIM, WINDOW, BLOCK_N, MASKED=True,
                    CAP=CAP,
                )  # fmt: skip
            state = attend_range(
                state, q_tile, positions, cache, full_start, full_end,
                window_start, qk_scale, KV_HEADS, HEAD_DIM, WINDOW, BLOCK_N, MASKED=False, CAP=CAP,
            )  # fmt: skip
            acc, m_i, l_i = attend_range(
                state, q_tile, positions, cache, full_end, end,
                window_start, qk_scale, KV_HEADS, HEAD_DIM, WINDOW, BLOCK_N, MASKED=True,
                lookahead=ahead, CAP=CAP,
            )  # fmt: skip
            if INVARIANT:
                l_i = tl.max(l_i, 1)  # The columns are all equal.
        if sinks is not None:
            head = kv_head * QUERIES_PER_KV + query % QUERIES_PER_KV
            l_i = add_sinks(l_i, m_i, tl.load(sinks + head))
        out_ptrs = out + token * (KV_HEADS * QUERIES_PER_KV * HEAD_DIM) + column
        tl.store(out_ptrs, acc / l_i[:, None], mask)
        tile -= tl.num_programs(1)


def attend(
    q: Tensor,
    cache: LayerCache,
    out: Tensor,
    batch: Batch,
    block_table: Tensor,
    window: int,
    cap: float | None,
    seq_lens: Tensor,
    tile_ends: Tensor,
    tiling: Tiling,
    sinks: Tensor | None,
    invariant: bool = False,
    num_programs: int | None = None,
    only_two_way: bool = False,
) -> None:
    """Writes to `out` the attention of the slots whose tiles `tile_ends` counts.

    `num_programs` is for each KV head. By default it follows from the number of tokens. With
    `only_two_way`, it writes only the tiles that a causal kernel has got wrong.
    """
    num_tokens, num_heads, head_dim = out.shape
    kv_heads, order = cache.keys.shape[1], batch.order
    queries_per_kv = num_heads // kv_heads
    num_programs = num_programs or num_tokens * queries_per_kv // tiling.block_m + _SPARE_TILES
    block_d = max(triton.next_power_of_2(head_dim), 16)
    qk_scale = math.log2(math.e) / math.sqrt(q.shape[2])
    launch_early(
        _prefill, (kv_heads, num_programs), q, cache.keys, cache.values, sinks, out, block_table,
        order.rows, order.query_lens, batch.slot_ends, batch.lookahead, seq_lens, tile_ends,
        q.stride(0), block_table.stride(0), qk_scale, len(seq_lens), kv_heads, queries_per_kv,
        head_dim, cache.rope_dim, window, cap, tiling.block_m, block_d, tiling.block_n, invariant,
        only_two_way, num_warps=tiling.num_warps, num_stages=tiling.num_stages,
    )  # fmt: skip
