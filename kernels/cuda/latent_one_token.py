"""Computes latent attention for a step of one token, in three kernels that wait for little.

One token's attention takes the time of its chain of dependent launches, not of its bytes. So the
kernel that absorbs the queries also stores the latent vector, and the one that expands the values
also merges the splits of the KV. Both hold their weights in registers before their inputs are
ready. They use no tensor cores, which leaves shared memory to the attention kernel between them,
so that it too can start early.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from headrace.kernels.cuda.attention import decode, latent
from headrace.kernels.cuda.attention.one_token import merge_splits
from headrace.kernels.cuda.latent import rotate, store_latent
from headrace.kernels.cuda.launching import gpu, launch_dependents, launch_early, wait_for_inputs
from headrace.kernels.state import Batch, LatentWeights, LayerCache, Norm

_ABSORBED_COLUMNS = 64  # per program of `_absorb_one`
_EXPANDED_COLUMNS = 32  # per program of `_expand_one`


@triton.jit
def _absorb_one(
    q,  # [heads, NOPE_DIM + ROPE_DIM]
    stack,  # [heads, NOPE_DIM, RANK]
    out,  # [heads, RANK + ROPE_DIM]
    scale,
    kv,  # `store_latent` describes the arguments from here on.
    norm_weight,
    cos_sin,
    positions,
    token_rows,
    block_table,
    k_cache,
    table_stride,
    eps,
    RANK: tl.constexpr,
    ROPE_DIM: tl.constexpr,
    NOPE_DIM: tl.constexpr,
    BLOCK_N: tl.constexpr,  # columns per program
    USE_PDL: tl.constexpr,
):
    """Absorbs the queries, and stores the token. The grid is (1 + tiles of columns, heads).

    A head's first program rotates its rotary part, and the first head's also stores the token.
    """
    head = tl.program_id(1)
    q += head * (NOPE_DIM + ROPE_DIM)
    out += head * (RANK + ROPE_DIM)
    if tl.program_id(0) == 0:
        pair = tl.arange(0, triton.next_power_of_2(ROPE_DIM // 2))
        angles = cos_sin + tl.load(positions).to(tl.int64) * ROPE_DIM + pair
        if head == 0:
            store_latent(
                0, kv, norm_weight, cos_sin, positions, token_rows, block_table, k_cache,
                table_stride, eps, RANK, ROPE_DIM, USE_PDL,
            )  # fmt: skip
        else:
            wait_for_inputs(USE_PDL)
        is_pair = pair < ROPE_DIM // 2
        rotate(q + NOPE_DIM + pair, angles, out + RANK + pair, is_pair, scale, ROPE_DIM // 2)
    else:
        # A tile gives each thread one load. In a taller one, Triton would lay the weights out as
        # it does the query, and move them all between threads.
        BLOCK_K: tl.constexpr = 1024 // BLOCK_N
        k = tl.arange(0, BLOCK_K)[:, None]
        column = (tl.program_id(0) - 1) * BLOCK_N + tl.arange(0, BLOCK_N)
        weight_ptrs, tiles = stack + (head * NOPE_DIM + k) * RANK + column[None, :], ()
        for start in tl.static_range(0, NOPE_DIM, BLOCK_K):
            mask = (start + k < NOPE_DIM) & (column < RANK)[None, :]
            tiles += (tl.load(weight_ptrs + start * RANK, mask, 0, eviction_policy="evict_first"),)
        wait_for_inputs(USE_PDL)
        acc = tl.zeros((BLOCK_K, BLOCK_N), tl.float32)
        for i in tl.static_range(len(tiles)):
            x = tl.load(q + i * BLOCK_K + k, i * BLOCK_K + k < NOPE_DIM, 0.0)
            acc += tiles[i].to(tl.float32) * x.to(tl.float32)
        tl.store(out + column, tl.sum(acc, 0) * scale, column < RANK)


@triton.jit
def _split_length(seq_len, num_splits, BLOCK_N: tl.constexpr):
    return tl.cdiv(seq_len, num_splits * BLOCK_N) * BLOCK_N


@triton.jit
def _attend_one_latent(
    q,  # [HEADS, RANK + ROPE_DIM]
    positions,  # [1]
    token_rows,  # [1]
    block_table,  # [rows, table_stride]
    k_cache,  # [blocks, 1, BLOCK_SIZE, RANK + ROPE_DIM]
    partial_outputs,  # [splits, HEADS, BLOCK_D], output: each already normalized
    partial_lse,  # [splits, HEADS], output: the scores' log-sum-exp, in base 2
    table_stride,
    qk_scale,
    HEADS: tl.constexpr,
    RANK: tl.constexpr,
    ROPE_DIM: tl.constexpr,
    BLOCK_M: tl.constexpr,  # heads per program
    BLOCK_D: tl.constexpr,  # RANK, padded
    BLOCK_N: tl.constexpr,  # KV positions per tile
    USE_PDL: tl.constexpr,
):
    """Attends to one of the KV's equal splits. The grid is (tiles of heads, splits)."""
    launch_dependents(USE_PDL)  # A program whose split is empty does nothing more.
    split, seq_len = tl.program_id(1), tl.load(positions) + 1
    row_blocks = block_table + tl.load(token_rows).to(tl.int64) * table_stride
    split_len = _split_length(seq_len, tl.num_programs(1), BLOCK_N)
    start = split * split_len
    if start < seq_len:
        end = tl.minimum(start + split_len, seq_len)
        if USE_PDL:
            latent.prefetch_tile(k_cache, row_blocks, start, end, RANK + ROPE_DIM, BLOCK_N)
        head = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
        wait_for_inputs(USE_PDL)
        acc, m_i, l_i = latent.attend_latents(
            q + head * (RANK + ROPE_DIM), head < HEADS, tl.zeros_like(head) + seq_len - 1, k_cache,
            row_blocks, start, end, qk_scale, RANK, ROPE_DIM, BLOCK_D, BLOCK_N, PREFETCH=USE_PDL,
        )  # fmt: skip
        index = split * HEADS + head
        out_ptrs = partial_outputs + index[:, None] * BLOCK_D + tl.arange(0, BLOCK_D)[None, :]
        tl.store(out_ptrs, acc / l_i[:, None], head[:, None] < HEADS)
        tl.store(partial_lse + index, m_i + tl.log2(l_i), head < HEADS)


@triton.jit
def _expand_one(
    partial_outputs,  # This and the next come from `_attend_one_latent`.
    partial_lse,
    stack,  # [heads, VALUE_DIM, RANK]
    positions,  # [1]
    out,  # [heads, VALUE_DIM]
    num_splits,
    RANK: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    KV_TILE: tl.constexpr,  # the BLOCK_N of `_attend_one_latent`
    BLOCK_D: tl.constexpr,  # RANK, padded
    BLOCK_N: tl.constexpr,  # columns per program
    USE_PDL: tl.constexpr,
):
    """Merges a head's splits, and expands the result. The grid is (tiles of columns, heads)."""
    head, dim = tl.program_id(1), tl.arange(0, BLOCK_D)
    column = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    mask = (column < VALUE_DIM)[:, None] & (dim < RANK)[None, :]
    weight_ptrs = stack + (head * VALUE_DIM + column[:, None]) * RANK + dim[None, :]
    weights = tl.load(weight_ptrs, mask, 0.0, eviction_policy="evict_first")
    seq_len = tl.load(positions) + 1
    num_partials = tl.cdiv(seq_len, _split_length(seq_len, num_splits, KV_TILE))
    wait_for_inputs(USE_PDL)
    acc, _, l_i = merge_splits(
        partial_outputs, partial_lse, num_partials, head, tl.num_programs(1), BLOCK_D
    )
    result = tl.sum(weights.to(tl.float32) * acc[None, :], 1) / l_i
    tl.store(out + head * VALUE_DIM + column, result, column < VALUE_DIM)


def _choose_tiling(cache: LayerCache, heads: int) -> decode.Tiling:
    """Returns the decode kernel's tiles, with as many of the heads as one can hold."""
    block_m = min(triton.next_power_of_2(heads), latent.largest_tile(cache)[0])
    return decode.latent_tiling(cache, max(block_m, 16))


def attend_one_latent(
    q: Tensor,
    kv: Tensor,
    norm: Norm,
    weights: LatentWeights,
    cos_sin: Tensor,
    batch: Batch,
    block_table: Tensor,
    cache: LayerCache,
) -> Tensor:
    """Stores the token's latent vector, and returns its attention, [1, heads * value_dim]."""
    heads, nope_dim, rank = weights.keys.shape
    rope_dim, value_dim = cache.rope_dim, weights.values.shape[1]
    place = batch.positions, batch.token_rows, block_table, cache.keys
    absorbed = q.new_empty(heads, rank + rope_dim)
    launch_early(
        _absorb_one, (1 + triton.cdiv(rank, _ABSORBED_COLUMNS), heads), q, weights.keys, absorbed,
        weights.scale, kv, norm.weight, cos_sin, *place, block_table.stride(0), norm.eps, rank,
        rope_dim, nope_dim, _ABSORBED_COLUMNS,
    )  # fmt: skip

    tiling, block_d = _choose_tiling(cache, heads), max(triton.next_power_of_2(rank), 16)
    head_tiles = triton.cdiv(heads, tiling.block_m)
    num_splits = max(gpu().num_sms * tiling.programs_per_sm // head_tiles, 1)
    outputs = q.new_empty(num_splits, heads, block_d, dtype=torch.float32)
    lse = q.new_empty(num_splits, heads, dtype=torch.float32)
    launch_early(
        _attend_one_latent, (head_tiles, num_splits), absorbed, *place, outputs, lse,
        block_table.stride(0), math.log2(math.e) / math.sqrt(rank + rope_dim), heads, rank,
        rope_dim, tiling.block_m, block_d, tiling.block_n,
        num_warps=tiling.num_warps, num_stages=tiling.num_stages,
    )  # fmt: skip

    out = q.new_empty(1, heads * value_dim)
    launch_early(
        _expand_one, (triton.cdiv(value_dim, _EXPANDED_COLUMNS), heads), outputs, lse,
        weights.values, batch.positions, out, num_splits, rank, value_dim, tiling.block_n, block_d,
        _EXPANDED_COLUMNS,
    )  # fmt: skip
    return out
