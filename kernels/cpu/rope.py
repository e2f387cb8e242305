"""QK-norm, rotation and the KV write.

In this back end a block's keys lie transposed, [head_dim, BLOCK_SIZE], so that one vector holds a
dimension of 16 positions. Values lie as `LayerCache` says.
"""

import math

from torch import Tensor

from headrace.kernels.cpu.launching import launch, real
from headrace.kernels.cpu.vectors import LANES, at, fma, load, put, splat, store, total
from headrace.kernels.state import Batch, LayerCache, Norm
from headrace.protocol import BLOCK_SIZE


def _rope_and_store(
    task, tokens, qkv, q_gain, k_gain, eps, cos_sin, positions, token_rows, block_table, keys,
    values, table_width, heads, kv_heads, head_dim,
):  # fmt: skip
    token, kv_head = divmod(task, kv_heads)
    group, half, position = heads // kv_heads, head_dim // 2, positions[token]
    line = at(qkv, token * (heads + 2 * kv_heads) * head_dim)
    key, angles = at(line, (heads + kv_head) * head_dim), at(cos_sin, position * head_dim)
    for member in range(group + 1):
        head = key if member == group else at(line, (kv_head * group + member) * head_dim)
        if q_gain is not None:
            squares, gain = splat(0), k_gain if member == group else q_gain
            for dim in range(0, head_dim, LANES):
                part = load(head, dim, head_dim - dim)
                squares = fma(part, part, squares)
            scale = splat(1 / math.sqrt(total(squares) / head_dim + eps[0]))
            for dim in range(0, head_dim, LANES):
                count = head_dim - dim
                store(head, dim, count, load(head, dim, count) * scale * load(gain, dim, count))
        for dim in range(0, half, LANES):
            count = half - dim
            cos, sin = load(angles, dim, count), load(angles, half + dim, count)
            low, high = load(head, dim, count), load(head, half + dim, count)
            store(head, dim, count, low * cos - high * sin)
            store(head, half + dim, count, high * cos + low * sin)

    block = block_table[token_rows[token] * table_width + position // BLOCK_SIZE]
    start, cell = (block * kv_heads + kv_head) * BLOCK_SIZE * head_dim, position % BLOCK_SIZE
    for dim in range(head_dim):
        put(keys, start + dim * BLOCK_SIZE + cell, key[dim])
    for dim in range(0, head_dim, LANES):
        value = load(key, kv_heads * head_dim + dim, head_dim - dim)
        store(values, start + cell * head_dim + dim, head_dim - dim, value)


def rope_and_store(
    qkv: Tensor,
    norms: tuple[Norm, Norm] | None,
    cos_sin: Tensor,
    batch: Batch,
    block_table: Tensor,
    cache: LayerCache,
) -> Tensor:
    _, kv_heads, _, head_dim = cache.keys.shape
    every = qkv.view(len(qkv), -1, head_dim)
    heads = every.shape[1] - 2 * kv_heads
    gains = (norms[0].weight, norms[1].weight, real(norms[0].eps)) if norms else (None,) * 3
    launch(
        _rope_and_store, len(qkv), kv_heads, 1, qkv, *gains, cos_sin, batch.positions,
        batch.token_rows, block_table, cache.keys, cache.values, block_table.stride(0), heads,
        kv_heads, head_dim,
    )  # fmt: skip
    return every[:, :heads]
