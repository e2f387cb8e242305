"""Computes an encoder's attention on the CPU, over texts that are packed end to end.

Each lane of a vector is another query. Keys and values are then only broadcast, so they need no
transposing, and the softmax never adds across lanes. A text's result does not depend on the others.
"""

import math

import torch
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from torch import Tensor

from headrace.kernels.cpu.layers import operand_dtype
from headrace.kernels.cpu.runtime.compiler import jit
from headrace.kernels.cpu.runtime.launching import empty, launch
from headrace.kernels.cpu.runtime.target import ACCUMULATORS
from headrace.kernels.cpu.runtime.vectors import (
    FLOATS,
    I64,
    LANES,
    at,
    broadcast,
    constant,
    emit_fma,
    emit_load,
    exp2_of_negative,
    fma,
    load,
    mask_outside,
    maximum,
    splat,
    stack_alloc,
    store,
    vector,
)
from headrace.kernels.interface import TwoWayFn
from headrace.kernels.state import Batch

_GROUP = 2 * LANES  # queries that go through the inner loop together
_RUN = 8 * _GROUP  # queries that share each copy of a chunk
_SPAN = 64  # tokens
_CHUNK = 128  # keys per step of the online softmax
# The inner loop takes this many keys, or dimensions of the values. It must divide LANES.
_ROWS = 8 if ACCUMULATORS >= 16 else 2 if ACCUMULATORS >= 4 else 1
# A finite start for the running maximum: with -inf, a fully masked chunk would give NaN.
_LOWEST = -1e30


@intrinsic
def _multiply(typing, factors, row_stride, step, vectors, count):
    """Returns _ROWS rows of _GROUP sums, as two vectors each, which stay in registers throughout.

    Row r is the sum over i below `count` of `factors[r * row_stride + i * step] * vectors[i]`,
    where `vectors` is [count, _GROUP].
    """
    tile = types.UniTuple(vector, 2 * _ROWS)

    def emit(context, b, signature, values):
        factors, row_stride, step, vectors, count = values
        rows = [b.gep(factors, [b.mul(row_stride, I64(row))]) for row in range(_ROWS)]
        sums = [cgutils.alloca_once_value(b, constant(FLOATS, 0.0)) for _ in range(2 * _ROWS)]
        with cgutils.for_range(b, count) as loop:
            first = b.gep(vectors, [b.mul(loop.index, I64(_GROUP))])
            halves = [emit_load(b, b.gep(first, [I64(lane)]), FLOATS) for lane in (0, LANES)]
            for row, row_factors in enumerate(rows):
                factor = broadcast(b, b.load(b.gep(row_factors, [b.mul(loop.index, step)])))
                for total, half in zip(sums[2 * row :], halves, strict=False):
                    b.store(emit_fma(b, factor, half, b.load(total)), total)
        return context.make_tuple(b, tile, [b.load(total) for total in sums])

    return tile(factors, types.int64, types.int64, vectors, types.int64), emit


@jit
def _copy_chunk(target, source, stride, count, head_dim, width):
    """Copies `count` keys or values to rows of `width`, and fills the last tile with zeros."""
    for row in range(-(-count // _ROWS) * _ROWS):
        for dim in range(0, width, LANES):
            values = load(source, row * stride + dim, head_dim - dim if row < count else 0)
            store(target, row * width + dim, LANES, values)


@jit
def _online_softmax(scores, state, count, first_seen, window):
    """Turns a group's `scores` [count, _GROUP] into unnormalized weights, in place.

    `state` [2, _GROUP] has its running maxima and total weights. Returns two vectors of factors by
    which its accumulated values must be rescaled. Unless `window` is zero, the first key is seen by
    that many queries from `first_seen` on, and each further key from one query later.
    """
    if window:
        for index in range(0, count * _GROUP, LANES):
            first = first_seen + index // _GROUP - index % _GROUP
            values = mask_outside(load(scores, index, LANES), first, first + window)
            store(scores, index, LANES, values)
    left_max, right_max = load(state, 0, LANES), load(state, LANES, LANES)
    for index in range(0, count * _GROUP, _GROUP):
        left_max = maximum(left_max, load(scores, index, LANES))
        right_max = maximum(right_max, load(scores, index + LANES, LANES))
    left_rescale = exp2_of_negative(load(state, 0, LANES) - left_max)
    right_rescale = exp2_of_negative(load(state, LANES, LANES) - right_max)
    left_total = load(state, _GROUP, LANES) * left_rescale
    right_total = load(state, _GROUP + LANES, LANES) * right_rescale
    for index in range(0, count * _GROUP, _GROUP):
        left = exp2_of_negative(load(scores, index, LANES) - left_max)
        right = exp2_of_negative(load(scores, index + LANES, LANES) - right_max)
        store(scores, index, LANES, left)
        store(scores, index + LANES, LANES, right)
        left_total, right_total = left_total + left, right_total + right
    for index, values in enumerate((left_max, right_max, left_total, right_total)):
        store(state, index * LANES, LANES, values)
    return left_rescale, right_rescale


@jit
def _attend_chunk(
    acc,  # [width, _GROUP]
    state,  # [2, _GROUP]
    queries,  # [width, _GROUP]
    keys,  # [_CHUNK, width]
    values,  # [_CHUNK, width]
    scores,  # scratch, [_CHUNK, _GROUP]
    count,
    head_dim,
    width,
    first_seen,
    window,
):
    """Adds a chunk of `count` keys and values to the attention of one group of queries."""
    for key in range(0, count, _ROWS):
        tile = _multiply(at(keys, key * width), width, 1, queries, head_dim)
        for index in range(2 * _ROWS):
            store(scores, key * _GROUP + index * LANES, LANES, tile[index])
    left, right = _online_softmax(scores, state, count, first_seen, window)
    for dim in range(0, head_dim, _ROWS):
        tile = _multiply(at(values, dim), 1, width, scores, count)
        for index in range(2 * _ROWS):
            target = at(acc, dim * _GROUP + index * LANES)
            rescale = right if index % 2 else left
            store(target, 0, LANES, fma(load(target, 0, LANES), rescale, tile[index]))


def _attend_two_way(
    task,
    tokens,
    q,  # [tokens, heads, head_dim], with qk_stride between tokens
    k,  # as `q`
    v,  # likewise, with v_stride
    out,  # [tokens, heads, head_dim]
    positions,  # [tokens]
    token_rows,  # [tokens]: each token's slot
    slot_ends,  # [slots]
    qk_stride,
    v_stride,
    heads,
    head_dim,
    reach,  # how many tokens on each side a token attends to, or -1 for all
):
    """One task computes attention for one head, and the runs that start among _SPAN tokens.

    A run is up to _RUN tokens of one text, counted from the text's start.
    """
    span, head = divmod(task, heads)
    width = -(-head_dim // LANES) * LANES
    queries, acc = stack_alloc(width * _RUN), stack_alloc(width * _RUN)
    keys, values = stack_alloc(width * _CHUNK), stack_alloc(width * _CHUNK)
    scores, states = stack_alloc(max(_CHUNK * _GROUP, width)), stack_alloc(2 * _RUN)
    scale = splat(math.log2(math.e) / math.sqrt(head_dim))
    q, k, v = at(q, head * head_dim), at(k, head * head_dim), at(v, head * head_dim)

    for token in range(span * _SPAN, min((span + 1) * _SPAN, tokens)):
        position = positions[token]
        length = slot_ends[token_rows[token]] - (token - position)
        if position % _RUN or position >= length:  # The second is so only for padding.
            continue
        count = min(length - position, _RUN)
        padded = -(-count // _GROUP) * _GROUP
        # Each group's queries become [width, _GROUP]. The last query fills the rest of the lanes.
        for query in range(padded):
            group, lane = query // _GROUP * _GROUP, query % _GROUP
            source = at(q, (token + min(query, count - 1)) * qk_stride)
            for dim in range(head_dim):
                queries[group * width + dim * _GROUP + lane] = source[dim]
            states[2 * group + lane], states[2 * group + _GROUP + lane] = _LOWEST, 0
        for index in range(0, padded * width, LANES):
            store(queries, index, LANES, load(queries, index, LANES) * scale)
            store(acc, index, LANES, splat(0))

        seen = length if reach < 0 else reach
        end = min(position + count + seen, length)
        for start in range(max(position - seen, 0), end, _CHUNK):
            size, first = min(end - start, _CHUNK), token - position + start
            _copy_chunk(keys, at(k, first * qk_stride), qk_stride, size, head_dim, width)
            _copy_chunk(values, at(v, first * v_stride), v_stride, size, head_dim, width)
            for group in range(0, count, _GROUP):
                first_seen = start - seen - position - group
                if -size - 2 * seen < first_seen < _GROUP:
                    _attend_chunk(
                        at(acc, group * width), at(states, 2 * group), at(queries, group * width),
                        keys, values, scores, size, head_dim, width, first_seen,
                        0 if reach < 0 else 2 * reach + 1,
                    )  # fmt: skip

        for query in range(count):
            group, lane = query // _GROUP * _GROUP, query % _GROUP
            for dim in range(head_dim):
                scores[dim] = acc[group * width + dim * _GROUP + lane]
            factor = splat(1 / states[2 * group + _GROUP + lane])
            target = at(out, ((token + query) * heads + head) * head_dim)
            for dim in range(0, head_dim, LANES):
                store(target, dim, head_dim - dim, load(scores, dim, head_dim - dim) * factor)


def plan_two_way(batch: Batch, head_dim: int, dtype: torch.dtype) -> TwoWayFn:
    def attend(q: Tensor, k: Tensor, v: Tensor, reach: int | None) -> Tensor:
        tokens, heads, _ = q.shape
        out = empty(tokens, heads * head_dim, dtype=operand_dtype(dtype))
        launch(
            _attend_two_way, tokens, heads, _SPAN, q, k, v, out, batch.positions, batch.token_rows,
            batch.slot_ends, q.stride(0), v.stride(0), heads, head_dim,
            -1 if reach is None else reach,
        )  # fmt: skip
        return out

    return attend
