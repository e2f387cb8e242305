"""Computes paged attention on the CPU, with one kernel for decodes and prefills.

A task takes one KV head and a run of up to _RUN consecutive tokens of one row. Its queries are
those tokens times the query heads that share the KV head. It walks the context in chunks of _CHUNK
positions with an online softmax, as FlashAttention does. A few queries read the KV blocks in place;
many first pack each chunk into panels and use the matmul's inner loop.

Chunks are aligned to absolute positions, so a token's result does not depend on its run. Keys are
stored transposed within a block; see `rope.py`. A latent cache's are not, so it is always packed,
and its query heads are cut into groups as if each group had a KV head of its own.
"""

import math

from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from torch import Tensor

from headrace.config.limits import BLOCK_SIZE
from headrace.kernels.cpu.layers import operand_dtype
from headrace.kernels.cpu.pointwise import soft_cap
from headrace.kernels.cpu.runtime.compiler import jit
from headrace.kernels.cpu.runtime.launching import empty, float_arg, launch
from headrace.kernels.cpu.runtime.packing import PANEL
from headrace.kernels.cpu.runtime.target import ACCUMULATORS
from headrace.kernels.cpu.runtime.tiles import TILE_TOKENS, matmul_tile
from headrace.kernels.cpu.runtime.vectors import (
    I64,
    LANES,
    at,
    broadcast,
    emit_fma,
    exp,
    load,
    mask_outside,
    maximum,
    prefetch,
    reduce_max,
    reduce_sum,
    splat,
    stack_alloc,
    store,
    vector,
)
from headrace.kernels.interface import AttentionFn
from headrace.kernels.state import Batch, LayerCache

_RUN = 32  # tokens
_CHUNK = 128  # positions
# The in-place path takes this many queries at a time. A `_Tile` holds two accumulators for each.
_QUERIES = 4 if ACCUMULATORS >= 8 else ACCUMULATORS // 2
_Tile = types.UniTuple(vector, 2 * _QUERIES)
# From this many queries on, it pays to pack a chunk once and use the matmul's inner loop.
_MANY_QUERIES = 16
_MAX_LATENT_GROUP = 16  # query heads
# A finite start for the running maximum: with -inf, a fully masked chunk would give NaN.
_LOWEST = -1e30


@intrinsic
def _zeros(typing):
    """Returns a `_Tile` of zeros."""
    return _Tile(), lambda context, b, signature, values: context.get_constant_null(_Tile)


@intrinsic
def _add_outer(typing, tile, factors, stride, left, right):
    """Returns `tile` plus `factors[query * stride]` times `left` and `right`, for each query."""

    def emit(context, b, signature, values):
        tile, factors, stride, *operands = values
        sums = cgutils.unpack_tuple(b, tile)
        for query in range(_QUERIES):
            factor = broadcast(b, b.load(b.gep(factors, [b.mul(stride, I64(query))])))
            for index, operand in enumerate(operands, 2 * query):
                sums[index] = emit_fma(b, factor, operand, sums[index])
        return context.make_tuple(b, _Tile, sums)

    return _Tile(_Tile, factors, types.int64, vector, vector), emit


@jit
def _score_keys(
    scores,  # [_QUERIES, _CHUNK], for the positions from chunk_start on
    queries,  # [_QUERIES, head_dim]
    keys,  # this KV head's in block 0, [head_dim, BLOCK_SIZE]
    values,  # this KV head's in block 0, [BLOCK_SIZE, head_dim]
    table,  # the row's block table
    block_stride,
    head_dim,
    chunk_start,
    first,
    end,
):
    """Scores the queries against the blocks that hold positions `first` to `end`, two at a time."""
    last = (end - 1) // BLOCK_SIZE
    for entry in range(first // BLOCK_SIZE, last + 1, 2):
        block0, block1 = table[entry] * block_stride, table[min(entry + 1, last)] * block_stride
        block2, block3 = (
            table[min(entry + 2, last)] * block_stride,
            table[min(entry + 3, last)] * block_stride,
        )
        tile = _zeros()
        for dim in range(head_dim):
            offset = dim * BLOCK_SIZE
            # Blocks are scattered, so the CPU cannot guess what comes next: these two blocks'
            # values, and the next two blocks' keys.
            prefetch(at(values, (block0 if dim & 1 else block1) + offset))
            prefetch(at(keys, (block2 if dim & 1 else block3) + offset))
            left, right = load(keys, block0 + offset, LANES), load(keys, block1 + offset, LANES)
            tile = _add_outer(tile, at(queries, dim), head_dim, left, right)
        for query in range(_QUERIES):
            target = at(scores, query * _CHUNK + entry * BLOCK_SIZE - chunk_start)
            store(target, 0, LANES, tile[2 * query])
            if entry < last:
                store(target, LANES, LANES, tile[2 * query + 1])


@jit
def _online_softmax(scores, state, start, stop, first, end, cap):
    """Turns one query's `scores[start:stop]` into unnormalized softmax weights, in place.

    The query attends only to the columns from `first` to `end`, and the others get weight zero.
    `state` [2] is its running maximum and its total weight, and both are updated. Returns the
    factor by which its earlier accumulated values must be rescaled. `cap` is [1] or None.
    """
    if cap is not None:
        for column in range(start, stop, LANES):
            store(scores, column, LANES, soft_cap(load(scores, column, LANES), cap[0]))
    maxima = splat(state[0])
    for column in range(start, stop, LANES):
        values = load(scores, column, LANES)
        if column < first or end < column + LANES:
            values = mask_outside(values, first - column, end - column)
            store(scores, column, LANES, values)
        maxima = maximum(maxima, values)
    new_max, weight_sums = reduce_max(maxima), splat(0)
    for column in range(start, stop, LANES):
        weights = exp(load(scores, column, LANES) - splat(new_max))
        store(scores, column, LANES, weights)
        weight_sums = weight_sums + weights
    rescale = reduce_max(exp(splat(state[0] - new_max)))
    state[0], state[1] = new_max, state[1] * rescale + reduce_sum(weight_sums)
    return rescale


@jit
def _accumulate_values(
    acc,  # [_QUERIES, padded_dim]
    rescales,  # [_QUERIES]
    weights,  # [_QUERIES, _CHUNK], for the positions from chunk_start on
    values,  # this KV head's in block 0, [BLOCK_SIZE, head_dim]
    table,  # the row's block table
    block_stride,
    head_dim,
    padded_dim,
    chunk_start,
    first,
    end,
):
    """Rescales `acc`, and adds the weighted values of the positions from `first` to `end`.

    No other position is read: it may hold NaN, which a zero weight would not cancel.
    """
    for dim in range(0, head_dim, 2 * LANES):
        tile, count = _zeros(), head_dim - dim
        for entry in range(first // BLOCK_SIZE, (end - 1) // BLOCK_SIZE + 1):
            start = entry * BLOCK_SIZE
            block = at(values, table[entry] * block_stride + dim - start * head_dim)
            for position in range(max(first, start), min(end, start + BLOCK_SIZE)):
                left = load(block, position * head_dim, count)
                right = load(block, position * head_dim + LANES, count - LANES)
                tile = _add_outer(tile, at(weights, position - chunk_start), _CHUNK, left, right)
        for index in range(2 * _QUERIES):
            target = at(acc, index // 2 * padded_dim + dim + index % 2 * LANES)
            store(
                target, 0, LANES, load(target, 0, LANES) * splat(rescales[index // 2]) + tile[index]
            )


@jit
def _pack_chunk(
    panels,  # [_CHUNK / PANEL, head_dim, PANEL], then [padded_dim / PANEL, _CHUNK, PANEL]
    keys,  # this KV head's in block 0, [head_dim, BLOCK_SIZE]
    values,  # this KV head's in block 0, [BLOCK_SIZE, head_dim]
    table,  # the row's block table
    block_stride,
    head_dim,
    padded_dim,
    chunk_start,
    first,
    end,
):
    """Packs a chunk's keys, and then its values, into float32 panels for `matmul_tile`.

    Outside the positions from `first` to `end`, values become zero. Keys there may be anything,
    because their scores are masked.
    """
    for entry in range(chunk_start // BLOCK_SIZE, (chunk_start + _CHUNK) // BLOCK_SIZE):
        start, column = entry * BLOCK_SIZE, entry * BLOCK_SIZE - chunk_start
        used = first < start + BLOCK_SIZE and start < end
        block = table[entry] * block_stride if used else 0
        target = at(panels, column // PANEL * head_dim * PANEL + column % PANEL)
        for dim in range(head_dim):
            store(target, dim * PANEL, LANES, load(keys, block + dim * BLOCK_SIZE, LANES))
        for offset in range(BLOCK_SIZE):
            count = head_dim if first <= start + offset < end else 0
            target = at(panels, head_dim * _CHUNK + (column + offset) * PANEL)
            for dim in range(0, padded_dim, LANES):
                value = load(values, block + offset * head_dim + dim, count - dim)
                store(target, dim // PANEL * _CHUNK * PANEL + dim % PANEL, LANES, value)


@jit
def _pack_latent_chunk(panels, keys, table, head_dim, value_dim, padded_dim, chunk_start, end):
    """Does what `_pack_chunk` does for a latent cache, `keys` [blocks, BLOCK_SIZE, head_dim]."""
    key = stack_alloc(head_dim + LANES)
    for column in range(_CHUNK):
        entry, offset = divmod(chunk_start + column, BLOCK_SIZE)
        used = chunk_start + column < end
        source = at(keys, (table[entry] * BLOCK_SIZE + offset) * head_dim if used else 0)
        for dim in range(0, head_dim, LANES):
            store(key, dim, LANES, load(source, dim, head_dim - dim if used else 0))
        target = at(panels, column // PANEL * head_dim * PANEL + column % PANEL)
        for dim in range(head_dim):
            target[dim * PANEL] = key[dim]
        target = at(panels, head_dim * _CHUNK + column * PANEL)
        for dim in range(0, padded_dim, LANES):
            value = load(key, dim, value_dim - dim)
            store(target, dim // PANEL * _CHUNK * PANEL + dim % PANEL, LANES, value)


@jit
def _attend_packed(
    acc,  # [queries, padded_dim]
    states,  # [queries, 2]: each one's running maximum and total weight
    queries,  # [queries, head_dim]
    panels,  # from `_pack_chunk`
    scores,  # scratch, [TILE_TOKENS, _CHUNK]
    rescales,  # scratch, [TILE_TOKENS]
    sums,  # scratch, [TILE_TOKENS, PANEL]
    count,
    head_dim,
    padded_dim,
    group,
    first_query,
    first_visible_end,  # the column of the chunk just past the run's first token
    lookback,  # how many positions a token attends to, at most
    least_end,  # every query sees the columns up to this one, even those after its own
    cap,  # [1], or None
):
    """Adds one packed chunk to the attention of the `count` queries from `first_query` on."""
    end = min(max(first_visible_end + (first_query + count - 1) // group, least_end), _CHUNK)
    tile_queries = at(queries, first_query * head_dim)
    for column in range(0, end, PANEL):
        panel = at(panels, column * head_dim)
        matmul_tile(sums, tile_queries, head_dim, count, panel, panel, 0)
        for index in range(2 * count):
            part = load(sums, index * LANES, LANES)
            store(scores, index // 2 * _CHUNK + column + index % 2 * LANES, LANES, part)
    for index in range(count):
        visible_end, state = (
            first_visible_end + (first_query + index) // group,
            at(states, 2 * (first_query + index)),
        )
        rescales[index] = _online_softmax(
            at(scores, index * _CHUNK), state, 0, _CHUNK, visible_end - lookback,
            max(visible_end, least_end), cap,
        )  # fmt: skip
    for dim in range(0, padded_dim, PANEL):
        panel = at(panels, (head_dim + dim) * _CHUNK)
        matmul_tile(sums, scores, _CHUNK, count, panel, panel, 0)
        for index in range(2 * count):
            target = at(acc, (first_query + index // 2) * padded_dim + dim + index % 2 * LANES)
            earlier = load(target, 0, LANES) * splat(rescales[index // 2])
            store(target, 0, LANES, earlier + load(sums, index * LANES, LANES))


@jit
def _lookahead_of(lookahead, token):
    if lookahead is None:
        return 0
    return lookahead[token]


@jit
def _continues_run(positions, token_rows, lookahead, token):
    """Returns whether `token` is in the same run as the token before it.

    A two-way span starts a run, so no token of a run looks ahead further than the first does.
    """
    if _lookahead_of(lookahead, token) > _lookahead_of(lookahead, token - 1):
        return False
    follows = positions[token] == positions[token - 1] + 1  # In a DFlash block, they may be equal.
    return follows and token_rows[token] == token_rows[token - 1] and positions[token] % _RUN != 0


def _attend(
    task,
    tokens,
    q,  # [tokens, kv_heads * group, head_dim], with q_stride between tokens
    keys,  # [blocks, kv_heads, head_dim, BLOCK_SIZE]
    values,  # [blocks, kv_heads, BLOCK_SIZE, head_dim]
    sinks,  # [kv_heads * group], or None
    out,  # [tokens, kv_heads * group, value_dim]
    positions,  # [tokens]
    token_rows,  # [tokens]
    lookahead,  # [tokens], or None
    block_table,  # [rows, table_width]
    q_stride,
    table_width,
    kv_heads,
    group,  # query heads for each KV head
    head_dim,
    value_dim,  # less than head_dim in a latent cache
    window,  # zero for no sliding window
    cap,  # [1]: the soft cap on the scores; or None
):
    """One task computes attention for one KV head and one run of tokens.

    There is a task for every KV head and token, and those whose token starts no run do nothing.
    """
    kv_head, token = divmod(task, tokens)
    if token and _continues_run(positions, token_rows, lookahead, token):
        return
    length = 1
    while token + length < tokens and _continues_run(
        positions, token_rows, lookahead, token + length
    ):
        length += 1
    count, padded_dim = length * group, -(-value_dim // (2 * LANES)) * 2 * LANES
    padded_count = -(-count // _QUERIES) * _QUERIES
    queries, acc, states = (
        stack_alloc(padded_count * head_dim),
        stack_alloc(padded_count * padded_dim),
        stack_alloc(padded_count * 2),
    )
    scores, rescales = stack_alloc(TILE_TOKENS * _CHUNK), stack_alloc(TILE_TOKENS)
    panels, sums = stack_alloc((head_dim + padded_dim) * _CHUNK), stack_alloc(TILE_TOKENS * PANEL)

    scale = splat(1 / math.sqrt(head_dim))
    for query in range(padded_count):  # The last tile is padded with copies of the last query.
        run_offset, head_in_group = divmod(min(query, count - 1), group)
        source = at(
            q, (token + run_offset) * q_stride + (kv_head * group + head_in_group) * head_dim
        )
        for dim in range(0, head_dim, LANES):
            remaining = head_dim - dim
            store(queries, query * head_dim + dim, remaining, load(source, dim, remaining) * scale)
        for dim in range(0, padded_dim, LANES):
            store(acc, query * padded_dim + dim, LANES, splat(0))
        states[2 * query], states[2 * query + 1] = _LOWEST, 0
        if sinks is not None:  # The sink is the first score that the softmax sees.
            sink = max(sinks[kv_head * group + head_in_group], _LOWEST)
            states[2 * query], states[2 * query + 1] = sink, 1

    table, position = at(block_table, token_rows[token] * table_width), positions[token]
    block_stride = kv_heads * BLOCK_SIZE * head_dim
    is_latent = value_dim < head_dim
    keys = at(keys, 0 if is_latent else kv_head * BLOCK_SIZE * head_dim)
    values = at(values, kv_head * BLOCK_SIZE * head_dim)
    lookback = window if window else position + length
    least_end = position + 1 + _lookahead_of(lookahead, token)
    run_end = max(position + length, least_end)
    for chunk_start in range(max(position + 1 - lookback, 0) // _CHUNK * _CHUNK, run_end, _CHUNK):
        if is_latent or count >= _MANY_QUERIES:  # Pack the chunk once for all the queries.
            first, end = position + 1 - lookback, run_end
            if is_latent:
                _pack_latent_chunk(
                    panels, keys, table, head_dim, value_dim, padded_dim, chunk_start, end
                )
            else:
                _pack_chunk(
                    panels, keys, values, table, block_stride, head_dim, padded_dim, chunk_start,
                    first, end,
                )  # fmt: skip
            for tile in range(0, count, TILE_TOKENS):
                _attend_packed(
                    acc, states, queries, panels, scores, rescales, sums,
                    min(count - tile, TILE_TOKENS), head_dim, padded_dim, group, tile,
                    position + 1 - chunk_start, lookback, least_end - chunk_start, cap,
                )  # fmt: skip
            continue
        for tile in range(0, count, _QUERIES):  # Read the KV blocks in place.
            first = max(position + tile // group + 1 - lookback, chunk_start)
            end = position + (min(tile + _QUERIES, count) - 1) // group + 1
            end = min(max(end, least_end), chunk_start + _CHUNK)
            if first >= end:
                continue
            tile_start = at(queries, tile * head_dim)
            _score_keys(
                scores, tile_start, keys, values, table, block_stride, head_dim, chunk_start, first,
                end,
            )  # fmt: skip
            for index in range(_QUERIES):
                visible_end = position + min(tile + index, count - 1) // group + 1 - chunk_start
                rescales[index] = _online_softmax(
                    at(scores, index * _CHUNK), at(states, 2 * (tile + index)),
                    first // LANES * LANES - chunk_start, end - chunk_start, visible_end - lookback,
                    max(visible_end, least_end - chunk_start), cap,
                )  # fmt: skip
            tile_start = at(acc, tile * padded_dim)
            _accumulate_values(
                tile_start, rescales, scores, values, table, block_stride, head_dim, padded_dim,
                chunk_start, first, end,
            )  # fmt: skip

    # Divide each query's accumulated values by its total weight.
    for query in range(count):
        run_offset, head_in_group = divmod(query, group)
        target = at(
            out, (((token + run_offset) * kv_heads + kv_head) * group + head_in_group) * value_dim
        )
        for dim in range(0, value_dim, LANES):
            result = load(acc, query * padded_dim + dim, LANES) / splat(states[2 * query + 1])
            store(target, dim, value_dim - dim, result)


def plan_attention(
    batch: Batch,
    block_table: Tensor,
    window: int | None,
    heads: int,
    cache: LayerCache,
    cap: float | None = None,
) -> AttentionFn:
    _, kv_heads, _, head_dim = cache.keys.shape
    value_dim = cache.values.shape[3]
    if cache.rope_dim:
        kv_heads = heads // max(n for n in range(1, _MAX_LATENT_GROUP + 1) if heads % n == 0)

    def attend(q: Tensor, cache: LayerCache, sinks: Tensor | None = None) -> Tensor:
        out = empty(len(q), heads * value_dim, dtype=operand_dtype(cache.keys.dtype))
        launch(
            _attend, len(q), kv_heads, 1, q, cache.keys, cache.values, sinks, out, batch.positions,
            batch.token_rows, batch.lookahead, block_table, q.stride(0), block_table.stride(0),
            kv_heads, heads // kv_heads, head_dim, value_dim, window or 0,
            float_arg(cap) if cap else None,
        )  # fmt: skip
        return out

    return attend
