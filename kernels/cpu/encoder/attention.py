"""Computes an encoder's attention on the CPU, over texts that are packed end to end.

Each lane of a vector is another query. Keys and values are then only broadcast, so they need no
transposing, and the softmax never adds across lanes. A text's result does not depend on the others.
"""

import math

import torch
from llvmlite import ir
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
    WORDS,
    at,
    broadcast,
    constant,
    emit_fma,
    emit_load,
    emit_store,
    exp2_of_negative,
    fma,
    llvm_op,
    load,
    mask_outside,
    maximum,
    prefetch,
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
_PREFETCH_ROWS = 16  # One head's rows are too far apart for the CPU to prefetch them itself.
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


@llvm_op(types.void, None, types.int64, None, types.int64)
def _transpose(b, target, target_stride, source, source_stride):
    """Copies a square of LANES by LANES floats, with its rows and columns exchanged."""
    rows = [
        emit_load(b, b.gep(source, [b.mul(source_stride, I64(i))]), FLOATS) for i in range(LANES)
    ]
    half = LANES // 2
    orders = [[first + i // 2 + i % 2 * LANES for i in range(LANES)] for first in (0, half)]
    for _ in range(LANES.bit_length() - 1):  # Each round interleaves the two halves of the rows.
        pairs = list(zip(rows[:half], rows[half:], strict=True))
        rows = [b.shuffle_vector(*pair, ir.Constant(WORDS, it)) for pair in pairs for it in orders]
    for index, row in enumerate(rows):
        emit_store(b, b.gep(target, [b.mul(target_stride, I64(index))]), row)


@jit
def _copy_rows(target, source, stride, count, multiple, head_dim, width):
    """Copies `count` rows to rows of `width`, and adds rows of zeros up to a `multiple`."""
    for row in range(-(-count // multiple) * multiple):
        for dim in range(0, width, LANES):
            prefetch(at(source, (row + _PREFETCH_ROWS) * stride + dim))
            values = load(source, row * stride + dim, head_dim - dim if row < count else 0)
            store(target, row * width + dim, LANES, values)


@jit
def _read_queries(queries, source, scratch, stride, count, head_dim, width):
    """Fills a group's `queries` [width, _GROUP] from `count` rows, with the scores' scale."""
    _copy_rows(scratch, source, stride, count, _GROUP, head_dim, width)
    for lane in range(0, _GROUP, LANES):
        for dim in range(0, width, LANES):
            square = at(scratch, lane * width + dim)
            _transpose(at(queries, dim * _GROUP + lane), _GROUP, square, width)
    scale = splat(math.log2(math.e) / math.sqrt(head_dim))
    for index in range(0, width * _GROUP, LANES):
        store(queries, index, LANES, load(queries, index, LANES) * scale)


@jit
def _write_results(out, acc, totals, scratch, stride, count, head_dim):
    """Divides a group's `acc` [width, _GROUP] by its `totals`, and writes it to `count` rows."""
    for lane in range(0, count, LANES):
        for dim in range(0, head_dim, LANES):
            _transpose(scratch, LANES, at(acc, dim * _GROUP + lane), _GROUP)
            for query in range(lane, min(lane + LANES, count)):
                values = load(scratch, (query - lane) * LANES, LANES) * splat(1 / totals[query])
                store(out, query * stride + dim, head_dim - dim, values)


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
    scores, states = stack_alloc(_CHUNK * _GROUP), stack_alloc(2 * _RUN)
    q, k, v = at(q, head * head_dim), at(k, head * head_dim), at(v, head * head_dim)

    for token in range(span * _SPAN, min((span + 1) * _SPAN, tokens)):
        position = positions[token]
        length = slot_ends[token_rows[token]] - (token - position)
        if position % _RUN or position >= length:  # The second is so only for padding.
            continue
        count = min(length - position, _RUN)
        for group in range(0, count, _GROUP):
            _read_queries(
                at(queries, group * width), at(q, (token + group) * qk_stride), keys, qk_stride,
                min(count - group, _GROUP), head_dim, width,
            )  # fmt: skip
            for lane in range(2 * group, 2 * group + _GROUP, LANES):
                store(states, lane, LANES, splat(_LOWEST))
                store(states, lane + _GROUP, LANES, splat(0))
            for index in range(group * width, (group + _GROUP) * width, LANES):
                store(acc, index, LANES, splat(0))

        seen = length if reach < 0 else reach
        end = min(position + count + seen, length)
        for start in range(max(position - seen, 0), end, _CHUNK):
            size, first = min(end - start, _CHUNK), token - position + start
            _copy_rows(keys, at(k, first * qk_stride), qk_stride, size, _ROWS, head_dim, width)
            _copy_rows(values, at(v, first * v_stride), v_stride, size, _ROWS, head_dim, width)
            for group in range(0, count, _GROUP):
                first_seen = start - seen - position - group
                if -size - 2 * seen < first_seen < _GROUP:
                    _attend_chunk(
                        at(acc, group * width), at(states, 2 * group), at(queries, group * width),
                        keys, values, scores, size, head_dim, width, first_seen,
                        0 if reach < 0 else 2 * reach + 1,
                    )  # fmt: skip

        for group in range(0, count, _GROUP):
            _write_results(
                at(out, ((token + group) * heads + head) * head_dim), at(acc, group * width),
                at(states, 2 * group + _GROUP), scores, heads * head_dim,
                min(count - group, _GROUP), head_dim,
            )  # fmt: skip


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
