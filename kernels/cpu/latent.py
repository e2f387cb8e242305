"""Fills a latent cache on the CPU, and takes each head into the latent space and out again.

Unlike other keys, a latent cache's are not stored transposed, since they are its values too.
"""

from torch import Tensor

from headrace.config.limits import BLOCK_SIZE
from headrace.kernels.cpu.layers import operand_dtype
from headrace.kernels.cpu.rope import normalize, rotate
from headrace.kernels.cpu.runtime.compiler import jit
from headrace.kernels.cpu.runtime.launching import empty, float_arg, launch
from headrace.kernels.cpu.runtime.vectors import (
    LANES,
    at,
    fma,
    load,
    reduce_sum,
    splat,
    stack_alloc,
    store,
)
from headrace.kernels.state import (
    LORA_UNIT,
    Batch,
    LatentWeights,
    LayerCache,
    Norm,
    RowAdapters,
)

_TOKENS = 32  # A task takes this many through one head's matrix, which then stays in the cache.


@jit
def _copy(source, target, size, scale):
    for dim in range(0, size, LANES):
        store(target, dim, size - dim, load(source, dim, size - dim) * splat(scale))


def _store_latents(
    token,
    tokens,
    kv,  # [tokens, rank + rope_dim]
    norm_weight,  # [rank]
    eps,  # [1]
    cos_sin,  # [positions, rope_dim]
    positions,  # [tokens]
    token_rows,  # [tokens]
    block_table,  # [rows, table_width]
    keys,  # [blocks, BLOCK_SIZE, rank + rope_dim]
    table_width,
    rank,
    rope_dim,
):
    """One task writes one token's normed latent vector and its rotated key."""
    width, position = rank + rope_dim, positions[token]
    entry = stack_alloc(width)
    _copy(at(kv, token * width), entry, width, 1)
    normalize(entry, norm_weight, eps, rank)
    rotate(at(entry, rank), at(cos_sin, position * rope_dim), rope_dim)
    block = block_table[token_rows[token] * table_width + position // BLOCK_SIZE]
    _copy(entry, at(keys, (block * BLOCK_SIZE + position % BLOCK_SIZE) * width), width, 1)


def store_latents(
    kv: Tensor, norm: Norm, cos_sin: Tensor, batch: Batch, block_table: Tensor, cache: LayerCache
) -> None:
    launch(
        _store_latents, len(kv), 1, 1, kv, norm.weight, float_arg(norm.eps), cos_sin,
        batch.positions, batch.token_rows, block_table, cache.keys, block_table.stride(0),
        cache.values.shape[3], cache.rope_dim,
    )  # fmt: skip


@jit
def _add_rows(x, matrix, stride, rows, columns, out):
    """Adds `x @ matrix` to `out` [columns]. The matrix has `stride` elements between its rows."""
    for row in range(rows):
        factor = splat(x[row])
        for column in range(0, columns, LANES):
            count = columns - column
            weights = load(matrix, row * stride + column, count)
            store(out, column, count, fma(factor, weights, load(out, column, count)))


@jit
def _add_dots(x, matrix, stride, rows, columns, out):
    """Adds `matrix @ x` to `out` [rows]. Two sums run at once, so that neither waits."""
    for row in range(rows):
        weights, left, right = at(matrix, row * stride), splat(0), splat(0)
        for column in range(0, columns, 2 * LANES):
            count, second = columns - column, column + LANES
            left = fma(load(x, column, count), load(weights, column, count), left)
            right = fma(load(x, second, count - LANES), load(weights, second, count - LANES), right)
        out[row] += reduce_sum(left + right)


@jit
def _clear(values, size):
    for index in range(size):
        values[index] = 0


def _multiply_heads(
    task,
    tokens,
    x,  # [tokens, heads, size + rope_dim] for queries, and [tokens, heads, rank] for values
    stack,  # [heads, size, rank]
    out,  # [tokens, heads, rank + rope_dim] for queries, and [tokens, heads, size] for values
    scale,  # [1]
    cos_sin,  # [positions, rope_dim], or None for values
    positions,  # [tokens]
    token_rows,  # [tokens]
    lora_indices,  # [rows], or None
    adapters,  # `LoraWeights.weights`, or None
    table,  # this module's entry for the base model in `LoraWeights.table`, or None
    adapter_stride,
    table_stride,
    max_rank,
    heads,
    size,
    rank,
    rope_dim,  # zero for values
):
    """One task takes one head of _TOKENS tokens through its matrix and their adapters."""
    first, head = task // heads * _TOKENS, task % heads
    in_size, out_size = (rank, size) if cos_sin is None else (size + rope_dim, rank + rope_dim)
    inputs, sums, shrunk = stack_alloc(in_size), stack_alloc(out_size), stack_alloc(max_rank)
    matrix = at(stack, head * size * rank)
    for token in range(first, min(first + _TOKENS, tokens)):
        _copy(at(x, (token * heads + head) * in_size), inputs, in_size, scale[0])
        _clear(sums, out_size)
        if cos_sin is None:
            _add_dots(inputs, matrix, rank, size, rank, sums)
        else:
            _add_rows(inputs, matrix, rank, size, rank, sums)
            _copy(at(inputs, size), at(sums, rank), rope_dim, 1)
            rotate(at(sums, rank), at(cos_sin, positions[token] * rope_dim), rope_dim)
        if table is not None:
            lora_index = lora_indices[token_rows[token]]
            entry = at(table, lora_index * table_stride)
            adapter, lora_rank = at(adapters, (lora_index - 1) * adapter_stride), entry[0]
            lora_a = at(adapter, entry[1] * LORA_UNIT)
            lora_b = at(adapter, entry[2] * LORA_UNIT + head * size)
            _clear(shrunk, lora_rank)
            if cos_sin is None:
                _add_dots(inputs, lora_a, rank, lora_rank, rank, shrunk)
                _add_rows(shrunk, lora_b, heads * size, lora_rank, size, sums)
            else:
                _add_dots(inputs, lora_b, heads * size, lora_rank, size, shrunk)
                _add_rows(shrunk, lora_a, rank, lora_rank, rank, sums)
        _copy(sums, at(out, (token * heads + head) * out_size), out_size, 1)


def _lora_args(lora: RowAdapters | None, module: int) -> tuple[Tensor | int | None, ...]:
    """Returns the arguments of `_multiply_heads` from `lora_indices` to `max_rank`."""
    if lora is None:
        return None, None, None, 0, 0, 0
    weights, table = lora.adapters.weights, lora.adapters.table
    strides = weights.stride(0), table.stride(0)
    return lora.indices, weights, table[0, module], *strides, lora.adapters.max_rank


def absorb_queries(
    q: Tensor,
    weights: LatentWeights,
    cos_sin: Tensor,
    batch: Batch,
    lora: RowAdapters | None = None,
) -> Tensor:
    (heads, size, rank), rope_dim = weights.keys.shape, cos_sin.shape[1]
    out = empty(len(q), heads, rank + rope_dim)
    launch(
        _multiply_heads, len(q), heads, _TOKENS, q, weights.keys, out, float_arg(weights.scale),
        cos_sin, batch.positions, batch.token_rows, *_lora_args(lora, weights.first_module), heads,
        size, rank, rope_dim,
    )  # fmt: skip
    return out


def expand_values(
    x: Tensor, weights: LatentWeights, batch: Batch, lora: RowAdapters | None = None
) -> Tensor:
    heads, size, rank = weights.values.shape
    out = empty(len(x), heads * size, dtype=operand_dtype(weights.values.dtype))
    launch(
        _multiply_heads, len(x), heads, _TOKENS, x, weights.values, out, float_arg(1), None,
        batch.positions, batch.token_rows, *_lora_args(lora, weights.first_module + 1), heads, size,
        rank, 0,
    )  # fmt: skip
    return out
