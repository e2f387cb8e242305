"""Computes RoPE and attention for a step of one token, in two kernels that wait for little.

One token's attention takes the time of its chain of dependent loads and launches, not of its bytes.
So each program loads its first keys and values while the `qkv` matmul still runs, and then rotates
its own copy of the queries. The KV of earlier steps is cut into equal splits. The new token is one
more split, whose program also stores it in the cache.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from headrace.kernels.cuda.attention import decode
from headrace.kernels.cuda.attention.paging import (
    BLOCK_SIZE,
    MIN_SCORE,
    add_sinks,
    attend_range,
    kv_offset,
)
from headrace.kernels.cuda.launching import gpu, launch_dependents, launch_early, wait_for_inputs
from headrace.kernels.state import Batch, LayerCache, Norm

_PROGRAMS_PER_SM = 2
_MERGED_SPLITS = tl.constexpr(16)  # per iteration of `merge_splits`


@triton.jit
def _cut_splits(position, num_splits, WINDOW: tl.constexpr, BLOCK_N: tl.constexpr):
    """Returns where the first split of the earlier KV starts, and the length of each."""
    start = decode.first_visible(position + 1, WINDOW) // BLOCK_N * BLOCK_N
    return start, tl.maximum(tl.cdiv(position - start, num_splits * BLOCK_N), 1) * BLOCK_N


@triton.jit
def _load_rotation(cos_sin, norm_weight, dim, HEAD_DIM: tl.constexpr):
    """Returns the factors of each dimension and of its partner in RoPE, with any norm's weight."""
    HALF: tl.constexpr = HEAD_DIM // 2
    own = tl.load(cos_sin + dim % HALF)
    partner = tl.load(cos_sin + HALF + dim % HALF) * tl.where(dim < HALF, -1.0, 1.0)
    if norm_weight is not None:
        own *= tl.load(norm_weight + dim).to(tl.float32)
        partner *= tl.load(norm_weight + (dim + HALF) % HEAD_DIM).to(tl.float32)
    return own, partner


@triton.jit
def _load_rotated(head_ptrs, mask, rotation, eps, dim, HEAD_DIM: tl.constexpr):
    """Loads heads, [heads, HEAD_DIM], normalizes them unless `eps` is None, and rotates them."""
    x = tl.load(head_ptrs + dim, mask, 0.0).to(tl.float32)
    partner = tl.load(head_ptrs + (dim + HEAD_DIM // 2) % HEAD_DIM, mask, 0.0).to(tl.float32)
    rotated = x * rotation[0] + partner * rotation[1]
    if eps is not None:
        rotated *= tl.rsqrt(tl.sum(x * x, 1) / HEAD_DIM + eps)[:, None]
    return rotated


@triton.jit
def _attend_one(
    qkv,  # [KV_HEADS * (QUERIES_PER_KV + 2), HEAD_DIM]
    q_norm_weight,  # [HEAD_DIM], or None for no norm
    k_norm_weight,  # [HEAD_DIM], or None for no norm
    cos_sin,  # [positions, HEAD_DIM]: half a head of cosines, then half a head of sines
    positions,  # [1]
    rope_offsets,  # [1]: added to the position, to index `cos_sin`; or None
    token_rows,  # [1]
    block_table,  # [rows, table_stride]
    k_cache,  # [blocks, KV_HEADS, BLOCK_SIZE, HEAD_DIM]
    v_cache,  # as `k_cache`
    partial_outputs,  # [1 + splits, heads, HEAD_DIM], output: each already normalized
    partial_lse,  # [1 + splits, heads], output: the scores' log-sum-exp, in base 2
    table_stride,
    qk_scale,  # log2(e) / sqrt(HEAD_DIM)
    eps,  # None for no norm
    V_NORM: tl.constexpr,  # whether the value is normalized too, without a weight
    KV_HEADS: tl.constexpr,
    QUERIES_PER_KV: tl.constexpr,  # query heads per KV head
    HEAD_DIM: tl.constexpr,  # a power of two
    WINDOW: tl.constexpr,  # the sliding window, or 0 for none
    BLOCK_M: tl.constexpr,  # QUERIES_PER_KV, padded
    BLOCK_N: tl.constexpr,  # KV positions per tile
    USE_PDL: tl.constexpr,
):
    """Attends to one split for one KV head. The grid is (KV heads, 1 + splits)."""
    NUM_HEADS: tl.constexpr = KV_HEADS * QUERIES_PER_KV
    launch_dependents(USE_PDL)  # A program whose split is empty does nothing more.
    kv_head, split = tl.program_id(0), tl.program_id(1)
    position = tl.load(positions)
    row_blocks = block_table + tl.load(token_rows).to(tl.int64) * table_stride
    start, split_len = _cut_splits(position, tl.num_programs(1) - 1, WINDOW, BLOCK_N)
    start += (split - 1) * split_len
    query, columns = tl.arange(0, BLOCK_M), tl.arange(0, HEAD_DIM)[None, :]
    # Even one key is held once for each query, so that all of these tensors have one layout.
    dim = tl.broadcast_to(columns, (BLOCK_M, HEAD_DIM))
    head, is_query = kv_head * QUERIES_PER_KV + query, query < QUERIES_PER_KV
    q_ptrs = qkv + head[:, None] * HEAD_DIM
    lse_ptrs = partial_lse + split * NUM_HEADS + head
    out_ptrs = partial_outputs + (split * NUM_HEADS + head)[:, None] * HEAD_DIM + dim
    cos_sin += position.to(tl.int64) * HEAD_DIM
    if rope_offsets is not None:
        cos_sin += tl.load(rope_offsets).to(tl.int64) * HEAD_DIM

    if split == 0:
        q_rotation = _load_rotation(cos_sin, q_norm_weight, dim, HEAD_DIM)
        k_rotation = _load_rotation(cos_sin, k_norm_weight, dim, HEAD_DIM)
        block = tl.load(row_blocks + position // BLOCK_SIZE)
        offset = kv_offset(block, kv_head, position, KV_HEADS, HEAD_DIM)
        wait_for_inputs(USE_PDL)
        k_ptr = qkv + (NUM_HEADS + kv_head) * HEAD_DIM
        v = tl.load(k_ptr + KV_HEADS * HEAD_DIM + dim).to(tl.float32)
        q = _load_rotated(q_ptrs, is_query[:, None], q_rotation, eps, dim, HEAD_DIM)
        k = _load_rotated(k_ptr, is_query[:, None], k_rotation, eps, dim, HEAD_DIM)
        if V_NORM:
            v *= tl.rsqrt(tl.sum(v * v, 1) / HEAD_DIM + eps)[:, None]
        # The key and the value are rounded as every later step will read them.
        q = q.to(qkv.dtype.element_ty)
        k, v = k.to(k_cache.dtype.element_ty), v.to(v_cache.dtype.element_ty)
        tl.store(k_cache + offset + dim, k, query[:, None] == 0)
        tl.store(v_cache + offset + dim, v, query[:, None] == 0)
        tl.store(lse_ptrs, tl.sum(q.to(tl.float32) * k.to(tl.float32), 1) * qk_scale, is_query)
        tl.store(out_ptrs, v.to(tl.float32), is_query[:, None])
    elif start < position:
        rotation = _load_rotation(cos_sin, q_norm_weight, dim, HEAD_DIM)
        window_start = decode.first_visible(position + 1, WINDOW)
        tile = start + tl.arange(0, BLOCK_N)
        visible = (tile >= window_start) & (tile < position)
        blocks = tl.load(row_blocks + tile // BLOCK_SIZE, visible, other=0)
        offsets = kv_offset(blocks, kv_head, tile, KV_HEADS, HEAD_DIM)[:, None] + columns
        keys = tl.load(k_cache + offsets, visible[:, None], 0.0).to(qkv.dtype.element_ty)
        values = tl.load(v_cache + offsets, visible[:, None], 0.0).to(qkv.dtype.element_ty)
        wait_for_inputs(USE_PDL)
        queries = _load_rotated(q_ptrs, is_query[:, None], rotation, eps, dim, HEAD_DIM)
        queries = queries.to(keys.dtype)
        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * qk_scale
        scores = tl.where(visible[None, :], scores, float("-inf"))
        m_i = tl.maximum(tl.max(scores, 1), MIN_SCORE)
        p = tl.exp2(scores - m_i[:, None])
        state = tl.dot(p.to(values.dtype), values, input_precision="ieee"), m_i, tl.sum(p, 1)
        if split_len > BLOCK_N:
            state = attend_range(
                state, queries, tl.zeros((BLOCK_M,), tl.int32) + position - 1,
                (k_cache, v_cache, row_blocks, kv_head), start + BLOCK_N,
                tl.minimum(start + split_len, position), 0, qk_scale, KV_HEADS, HEAD_DIM, 0,
                BLOCK_N, MASKED=True,
            )  # fmt: skip
        acc, m_i, l_i = state
        l_i = tl.where(l_i == 0, 1.0, l_i)  # A window of one position leaves nothing visible.
        tl.store(lse_ptrs, m_i + tl.log2(l_i), is_query)
        tl.store(out_ptrs, acc / l_i[:, None], is_query[:, None])


@triton.jit
def merge_splits(
    partial_outputs,  # [splits, num_heads, HEAD_DIM]: each already normalized
    partial_lse,  # [splits, num_heads]: the scores' log-sum-exp, in base 2
    num_partials,
    head,
    num_heads,
    HEAD_DIM: tl.constexpr,
):
    """Merges one head's first `num_partials` splits. Returns the state that `paging` describes."""
    dim = tl.arange(0, HEAD_DIM)
    acc, m_i, l_i = tl.zeros((HEAD_DIM,), tl.float32), tl.full((), MIN_SCORE, tl.float32), 0.0
    for first in range(0, num_partials, _MERGED_SPLITS):
        # The splits are tuples and not a dimension, so that no thread needs another's values.
        lses, outputs, m_new = (), (), m_i
        for i in tl.static_range(_MERGED_SPLITS):
            index, exists = (first + i) * num_heads + head, first + i < num_partials
            lses += (tl.load(partial_lse + index, exists, MIN_SCORE),)
            mask = dim < tl.where(exists, HEAD_DIM, 0)
            outputs += (tl.load(partial_outputs + index * HEAD_DIM + dim, mask, 0.0),)
            m_new = tl.maximum(m_new, lses[i])
        alpha = tl.exp2(m_i - m_new)
        acc, m_i, l_i = acc * alpha, m_new, l_i * alpha
        for i in tl.static_range(_MERGED_SPLITS):
            weight = tl.exp2(lses[i] - m_new)
            acc += outputs[i] * weight
            l_i += weight
    return acc, m_i, l_i


@triton.jit
def _merge_one(
    partial_outputs,  # This and the next come from `_attend_one`.
    partial_lse,
    sinks,  # [heads], or None
    positions,  # [1]
    out,  # [heads, HEAD_DIM]
    num_splits,  # of the earlier KV
    HEAD_DIM: tl.constexpr,
    WINDOW: tl.constexpr,
    BLOCK_N: tl.constexpr,
    USE_PDL: tl.constexpr,
):
    """Merges the splits by their log-sum-exp. Each program takes one head."""
    head = tl.program_id(0)
    dim = tl.arange(0, HEAD_DIM)
    position = tl.load(positions)
    start, split_len = _cut_splits(position, num_splits, WINDOW, BLOCK_N)
    num_partials = 1 + tl.cdiv(position - start, split_len)
    if sinks is not None:
        sink = tl.load(sinks + head)
    wait_for_inputs(USE_PDL)
    acc, m_i, l_i = merge_splits(
        partial_outputs, partial_lse, num_partials, head, tl.num_programs(0), HEAD_DIM
    )
    if sinks is not None:
        l_i = add_sinks(l_i, m_i, sink)
    tl.store(out + head * HEAD_DIM + dim, acc / l_i)


def attend_one_token(
    qkv: Tensor,
    norms: tuple[Norm, ...],
    cos_sin: Tensor,
    batch: Batch,
    block_table: Tensor,
    cache: LayerCache,
    window: int | None,
    sinks: Tensor | None,
) -> Tensor:
    """Stores the token's key and value, and returns its attention, [1, heads * head_dim]."""
    _, kv_heads, _, head_dim = cache.keys.shape
    num_heads = qkv.shape[1] // head_dim - 2 * kv_heads
    tiling = decode.choose_tiling(cache, num_heads // kv_heads)
    block_n = tiling.block_n
    num_splits = max(gpu().num_sms * _PROGRAMS_PER_SM // kv_heads - 1, 1)
    if window:
        num_splits = min(num_splits, triton.cdiv(window, block_n) + 1)
    outputs = qkv.new_empty(1 + num_splits, num_heads, head_dim, dtype=torch.float32)
    lse = qkv.new_empty(1 + num_splits, num_heads, dtype=torch.float32)
    norm_weights = (norms[0].weight, norms[1].weight) if norms else (None, None)
    launch_early(
        _attend_one, (kv_heads, 1 + num_splits), qkv, *norm_weights, cos_sin, batch.positions,
        batch.rope_offsets, batch.token_rows, block_table, cache.keys, cache.values, outputs, lse,
        block_table.stride(0), math.log2(math.e) / math.sqrt(head_dim),
        norms[0].eps if norms else None, len(norms) > 2, kv_heads, num_heads // kv_heads, head_dim,
        window or 0, tiling.block_m, block_n, num_stages=tiling.num_stages,
    )  # fmt: skip
    out = qkv.new_empty(1, num_heads * head_dim)
    launch_early(
        _merge_one, (num_heads,), outputs, lse, sinks,
        batch.positions, out, num_splits, head_dim, window or 0, block_n,
    )  # fmt: skip
    return out
