"""Norms and rotates queries and keys on the CPU, and writes keys and values to the KV cache.

This backend stores a block's keys transposed, [head_dim, BLOCK_SIZE], so that attention loads one
dimension of 16 positions as one vector. Values are stored as `LayerCache` describes.
"""

import math

import torch
from torch import Tensor

from headrace.config.limits import BLOCK_SIZE
from headrace.kernels.cpu.runtime.compiler import jit
from headrace.kernels.cpu.runtime.launching import empty, float_arg, launch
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
from headrace.kernels.interface import AverageFn
from headrace.kernels.state import Batch, LayerCache, Norm, QueryScale


@jit
def _mean_square(x, size):
    squares = splat(0)
    for column in range(0, size, LANES):
        part = load(x, column, size - column)
        squares = fma(part, part, squares)
    return reduce_sum(squares) / size


@jit
def _rescale(x, weight, mean_square, eps, size):
    scale = splat(1 / math.sqrt(mean_square + eps[0]))
    for column in range(0, size, LANES):
        count = size - column
        store(x, column, count, load(x, column, count) * scale * load(weight, column, count))


@jit
def normalize(head, weight, eps, head_dim):
    """Applies RMSNorm to `head` [head_dim] in place."""
    _rescale(head, weight, _mean_square(head, head_dim), eps, head_dim)


def _joint_norm(
    task,
    tokens,
    qkv,  # [tokens, q_size + k_size and more], with `stride` between tokens
    q_weight,  # [q_size]
    k_weight,  # [k_size]
    eps,  # [1]
    squares,  # [tokens, 2]
    stride,
    q_size,
    k_size,
    measures,  # whether to write the mean squares, instead of norming by them
):
    """One task measures or norms one token's queries, or its keys."""
    token, is_k = divmod(task, 2)
    x, size = at(qkv, token * stride + is_k * q_size), k_size if is_k else q_size
    if measures:
        squares[task] = _mean_square(x, size)
    else:
        _rescale(x, k_weight if is_k else q_weight, squares[task], eps, size)


def joint_qk_norm(qkv: Tensor, q_norm: Norm, k_norm: Norm, average: AverageFn | None) -> None:
    def run(squares: Tensor, measures: bool) -> None:
        launch(
            _joint_norm, len(qkv), 2, 1, qkv, q_norm.weight, k_norm.weight, float_arg(q_norm.eps),
            squares, qkv.stride(0), len(q_norm.weight), len(k_norm.weight), measures,
        )  # fmt: skip

    run(squares := empty(len(qkv), 2), measures=True)
    run(average(squares) if average else squares, measures=False)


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
    query_scale,  # [3]: the fields of a `QueryScale`; or None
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
    query_factor = 1.0
    if query_scale is not None:
        periods = position // int(query_scale[2])
        query_factor = query_scale[0] * (1 + query_scale[1] * math.log(1 + periods))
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
        if query_factor != 1 and head_in_group < group:
            for dim in range(0, head_dim, LANES):
                count = head_dim - dim
                store(head, dim, count, load(head, dim, count) * splat(query_factor))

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
    scale: QueryScale | None = None,
) -> Tensor:
    head_dim = cos_sin.shape[1]
    kv_heads = cache.keys.shape[1] if cache else 0
    all_heads = qkv.view(len(qkv), -1, head_dim)
    heads = all_heads.shape[1] - 2 * kv_heads
    tasks_per_token = max(kv_heads, 1)
    pools = (cache.keys, cache.values) if cache else (None, None)
    norm_weights = [*(norm.weight for norm in norms or ()), None, None, None][:3]
    eps = float_arg(norms[0].eps) if norms else None
    query_scale = torch.tensor(scale, dtype=torch.float32) if scale else None
    launch(
        _rope_and_store, len(qkv), tasks_per_token, 1, qkv, *norm_weights, eps, query_scale,
        cos_sin, batch.positions, batch.rope_offsets, batch.token_rows, block_table, *pools,
        qkv.stride(0), block_table.stride(0), heads, tasks_per_token, head_dim,
    )  # fmt: skip
    return all_heads[:, :heads]
