"""Norms and rotates queries and keys on the CPU, and writes keys and values to the KV cache.

This backend stores a block's keys transposed, [head_dim, BLOCK_SIZE], so that attention loads one
dimension of 16 positions as one vector. Values are stored as `LayerCache` describes.
"""

import math

from torch import Tensor

from headrace.config.limits import BLOCK_SIZE
from headrace.kernels.cpu.runtime.compiler import jit
from headrace.kernels.cpu.runtime.launching import float_arg, launch
from headrace.kernels.cpu.runtime.vectors import (
    LANES,
    at,
    fma,
    load,
    reduce_sum,
    splat,
    store,
    store_scalar,
)
from headrace.kernels.state import Batch, LayerCache, Norm


@jit
def normalize(head, weight, eps, head_dim):
    """Applies RMSNorm to `head` [head_dim] in place."""
    squares = splat(0)
    for dim in range(0, head_dim, LANES):
        part = load(head, dim, head_dim - dim)
        squares = fma(part, part, squares)
    scale = splat(1 / math.sqrt(reduce_sum(squares) / head_dim + eps[0]))
    for dim in range(0, head_dim, LANES):
        count = head_dim - dim
        store(head, dim, count, load(head, dim, count) * scale * load(weight, dim, count))


@jit
def rotate(head, angles, head_dim):
    """Applies RoPE to `head` [head_dim] in place, given its cosines and then its sines."""
    half = head_dim // 2
    for dim in range(0, half, LANES):
        count = half - dim
        cos, sin = load(angles, dim, count), load(angles, half + dim, count)
        low, high = load(head, dim, count), load(head, half + dim, count)
        store(head, dim, count, low * cos - high * sin)
        store(head, half + dim, count, high * cos + low * sin)


def _rope_and_store(
    task,
    tokens,
    qkv,  # [tokens, heads + 2 * kv_heads, head_dim], with `stride` between tokens
    q_weight,  # [head_dim], or None for no norm
    k_weight,  # [head_dim], or None
    v_weight,  # [head_dim], or None
    eps,  # [1], or None
    cos_sin,  # [positions, head_dim]
    positions,  # [tokens]
    rope_offsets,  # [tokens], or None
    token_rows,  # [tokens]
    block_table,  # [rows, table_width]
    keys,  # [blocks, kv_heads, head_dim, BLOCK_SIZE], or None
    values,  # [blocks, kv_heads, BLOCK_SIZE, head_dim], or None
    stride,
    table_width,
    heads,
    kv_heads,
    head_dim,
):
    """One task handles one token's key, value and query heads for one KV head, in place.

    Without a cache, `qkv` has only queries and `kv_heads` is 1, so one task rotates them all.
    """
    token, kv_head = divmod(task, kv_heads)
    group, position = heads // kv_heads, positions[token]
    token_qkv = at(qkv, token * stride)
    key, angles = at(token_qkv, (heads + kv_head) * head_dim), at(cos_sin, position * head_dim)
    if rope_offsets is not None:
        angles = at(angles, rope_offsets[token] * head_dim)
    # The key is rotated last, as if it were one more head of the group.
    for head_in_group in range(group if keys is None else group + 1):
        head = (
            key
            if head_in_group == group
            else at(token_qkv, (kv_head * group + head_in_group) * head_dim)
        )
        if q_weight is not None:
            normalize(head, k_weight if head_in_group == group else q_weight, eps, head_dim)
        rotate(head, angles, head_dim)

    if keys is not None:
        block = block_table[token_rows[token] * table_width + position // BLOCK_SIZE]
        start, offset = (block * kv_heads + kv_head) * BLOCK_SIZE * head_dim, position % BLOCK_SIZE
        value = at(key, kv_heads * head_dim)
        if v_weight is not None:
            normalize(value, v_weight, eps, head_dim)
        for dim in range(head_dim):
            store_scalar(keys, start + dim * BLOCK_SIZE + offset, key[dim])
        for dim in range(0, head_dim, LANES):
            count = head_dim - dim
            store(values, start + offset * head_dim + dim, count, load(value, dim, count))


def rope_and_store(
    qkv: Tensor,
    norms: tuple[Norm, ...] | None,
    cos_sin: Tensor,
    batch: Batch,
    block_table: Tensor,
    cache: LayerCache | None,
) -> Tensor:
    head_dim = cos_sin.shape[1]
    kv_heads = cache.keys.shape[1] if cache else 0
    all_heads = qkv.view(len(qkv), -1, head_dim)
    heads = all_heads.shape[1] - 2 * kv_heads
    tasks_per_token = max(kv_heads, 1)
    pools = (cache.keys, cache.values) if cache else (None, None)
    norm_weights = [*(norm.weight for norm in norms or ()), None, None, None][:3]
    launch(
        _rope_and_store, len(qkv), tasks_per_token, 1, qkv, *norm_weights,
        float_arg(norms[0].eps) if norms else None, cos_sin, batch.positions, batch.rope_offsets,
        batch.token_rows, block_table, *pools, qkv.stride(0), block_table.stride(0), heads,
        tasks_per_token, head_dim,
    )  # fmt: skip
    return all_heads[:, :heads]
