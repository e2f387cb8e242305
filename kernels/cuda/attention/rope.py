"""Applies QK-norm and rotary embeddings (RoPE), and writes the KV cache, all in one kernel.

Rotation is in the NeoX style: element i of a head's first half pairs with element i of its second.
"""

import triton
import triton.language as tl
from torch import Tensor

from headrace.kernels.cuda.attention.paging import BLOCK_SIZE, kv_offset
from headrace.kernels.cuda.launching import launch_early, wait_for_inputs
from headrace.kernels.state import Batch, LayerCache, Norm, QueryScale


@triton.jit
def _rope_and_store(
    qkv,  # [tokens, NUM_HEADS + 2 * KV_HEADS, HEAD_DIM]; the queries are rotated in place
    q_norm_weight,  # [HEAD_DIM], or None for no norm
    k_norm_weight,  # [HEAD_DIM], or None for no norm
    cos_sin,  # [positions, HEAD_DIM]: half a head of cosines, then half a head of sines
    positions,  # [tokens]
    rope_offsets,  # [tokens]: added to the position, to index `cos_sin`; or None
    token_rows,  # [tokens]: each token's row
    block_table,  # [rows, table_stride]
    k_cache,  # [blocks, KV_HEADS, BLOCK_SIZE, HEAD_DIM], or None if `qkv` has only queries
    v_cache,  # as `k_cache`
    qkv_stride,
    table_stride,
    eps,
    V_NORM: tl.constexpr,  # whether values are normalized too, without a weight
    QUERY_SCALE: tl.constexpr,  # the fields of a `QueryScale`, or None
    NUM_HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_H: tl.constexpr,  # heads per program
    PADDED_HALF: tl.constexpr,
    USE_PDL: tl.constexpr,
):
    """Normalizes and rotates queries and keys, and stores keys and values in the cache.

    The grid is (tokens, tiles of heads). One program takes BLOCK_H of a token's heads, which may be
    any mix of q, k and v.
    """
    HALF: tl.constexpr = HEAD_DIM // 2
    ALL_HEADS: tl.constexpr = NUM_HEADS + 2 * KV_HEADS
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H)[:, None]
    dim = tl.arange(0, PADDED_HALF)[None, :]
    dim_mask = dim < HALF
    is_q, is_v = head < NUM_HEADS, head >= NUM_HEADS + KV_HEADS
    mask = (head < ALL_HEADS) & dim_mask

    position, row = tl.load(positions + token), tl.load(token_rows + token)
    block = tl.load(block_table + row.to(tl.int64) * table_stride + position // BLOCK_SIZE)
    cos_ptrs = cos_sin + position.to(tl.int64) * HEAD_DIM + dim
    if rope_offsets is not None:
        cos_ptrs += tl.load(rope_offsets + token).to(tl.int64) * HEAD_DIM
    cos = tl.load(cos_ptrs, dim_mask, other=0.0)
    sin = tl.load(cos_ptrs + HALF, dim_mask, other=0.0)
    if q_norm_weight is not None:
        weight_ptrs = tl.where(is_q, q_norm_weight, k_norm_weight) + dim
        weight1 = tl.load(weight_ptrs, mask, other=0.0)
        weight2 = tl.load(weight_ptrs + HALF, mask, other=0.0)
    wait_for_inputs(USE_PDL)

    # The suffixes 1 and 2 are a head's two halves. Every head is worked on both as a value (v1, v2)
    # and as a query or key (x1, x2), and `is_v` then picks the result.
    head_ptrs = qkv + token * qkv_stride + head * HEAD_DIM
    in_ptrs = head_ptrs + dim
    v1 = tl.load(in_ptrs, mask, other=0.0).to(tl.float32)
    v2 = tl.load(in_ptrs + HALF, mask, other=0.0).to(tl.float32)
    x1, x2 = v1, v2
    if q_norm_weight is not None:
        inv_rms = tl.rsqrt(tl.sum(x1 * x1 + x2 * x2, 1) / HEAD_DIM + eps)[:, None]
        x1 = x1 * inv_rms * weight1.to(tl.float32)
        x2 = x2 * inv_rms * weight2.to(tl.float32)
        if V_NORM:
            v1, v2 = v1 * inv_rms, v2 * inv_rms
    if QUERY_SCALE is not None:
        periods = (position // QUERY_SCALE[2]).to(tl.float32)
        factor = tl.where(is_q, QUERY_SCALE[0] * (1 + QUERY_SCALE[1] * tl.log(1 + periods)), 1.0)
        x1, x2 = x1 * factor, x2 * factor
    out1 = tl.where(is_v, v1, x1 * cos - x2 * sin)
    out2 = tl.where(is_v, v2, x2 * cos + x1 * sin)
    if k_cache is not None:
        kv_head = head - tl.where(is_v, NUM_HEADS + KV_HEADS, NUM_HEADS)
        cache_ptrs = tl.where(is_v, v_cache, k_cache)
        cache_ptrs += kv_offset(block, kv_head, position, KV_HEADS, HEAD_DIM)
        if k_cache.dtype == qkv.dtype:
            # The stores at the end then serve the queries and the cache alike.
            head_ptrs = tl.where(is_q, head_ptrs, cache_ptrs)
        else:
            # The cache is FP8. No clamp is needed, because a GPU's conversion to FP8 saturates.
            tl.store(cache_ptrs + dim, out1.to(k_cache.dtype.element_ty), mask & ~is_q)
            tl.store(cache_ptrs + dim + HALF, out2.to(k_cache.dtype.element_ty), mask & ~is_q)
            mask &= is_q
    tl.store(head_ptrs + dim, out1, mask)
    tl.store(head_ptrs + dim + HALF, out2, mask)


def rope_and_store(
    qkv: Tensor,
    norms: tuple[Norm, ...] | None,
    cos_sin: Tensor,
    batch: Batch,
    block_table: Tensor,
    cache: LayerCache | None,
    scale: QueryScale | None = None,
) -> Tensor:
    """Stores the keys and values, and returns the rotated queries as a view of `qkv`."""
    num_tokens, head_dim = len(qkv), cos_sin.shape[1]
    by_head = qkv.view(num_tokens, -1, head_dim)
    kv_heads = cache.keys.shape[1] if cache else 0
    num_heads = by_head.shape[1] - 2 * kv_heads
    caches = (cache.keys, cache.values) if cache else (None, None)
    norm_weights = (norms[0].weight, norms[1].weight) if norms else (None, None)
    eps = norms[0].eps if norms else 0.0
    v_norm = norms is not None and len(norms) > 2
    # A tile needs at least one element for each thread. Otherwise threads hold copies of an
    # element, and one might read what another has already rotated in place.
    padded_half = triton.next_power_of_2(head_dim // 2)
    block_h = max(1024 // padded_half, 1)
    launch_early(
        _rope_and_store, (num_tokens, triton.cdiv(by_head.shape[1], block_h)), qkv, *norm_weights,
        cos_sin, batch.positions, batch.rope_offsets, batch.token_rows, block_table, *caches,
        qkv.stride(0), block_table.stride(0), eps, v_norm, scale and (*scale,), num_heads, kv_heads,
        head_dim, block_h, padded_half,
    )  # fmt: skip
    return by_head[:, :num_heads]
