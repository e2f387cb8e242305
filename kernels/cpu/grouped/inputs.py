"""Rounds a grouped matmul's activations to 16-bit integers, with a scale for each group.

Integer dot products do twice the work of float32 ones, and their weights need no conversion. A
value changes by at most 1/65,534 of the largest in its group. That is too much for a float32 model,
so there each group has a second term, which holds what the first one rounded away.

Tokens are rounded one by one, so a result does not depend on the batch. A token becomes
[groups, terms, HEADER + group_size / 2] 32-bit words, and each term holds:

    scale     float32. It is NaN if the group holds an infinity or a NaN.
    offset    int32: minus the sum of the integers, times the code that stands for zero. If the
              weights have zero points of their own, the matmul multiplies by those instead.
    integers  int16, with each four in the order 0, 2, 1, 3, which is how a word of codes unpacks
"""

import math

import numpy as np
import torch
from llvmlite import ir
from numba import types
from torch import Tensor

from headrace.kernels.cpu.grouped.packing import GroupedLinear
from headrace.kernels.cpu.runtime.compiler import jit
from headrace.kernels.cpu.runtime.launching import empty, launch
from headrace.kernels.cpu.runtime.vectors import (
    FLOATS,
    I16,
    I32,
    LANES,
    WORDS,
    at,
    constant,
    emit_store,
    fma,
    llvm_op,
    load,
    load_scalar,
    maximum,
    reduce_max,
    reduce_sum,
    splat,
    stack_alloc,
    store,
    vector,
)
from headrace.kernels.state import Linear

SCALE_WORD, OFFSET_WORD, HEADER = 0, 1, 2
# The matmul reads an FP4 code as twice its value plus this, which is a whole number from 0 to 24.
FP4_ZERO = 12
_ZERO_CODES = {"int4": 8, "int8": 128, "nvfp4": FP4_ZERO, "mxfp4": FP4_ZERO}
_INT16_MAX = 32767
_STEP = np.float32(1 / _INT16_MAX)
_SMALLEST_RANGE = 1e-30  # It keeps the reciprocal of a scale finite.


@llvm_op(vector, None, vector)
def _store_rounded(b, words, values):
    """Stores `values` as int16 in the matmul's order, and returns them as they were rounded."""
    # Adding 1.5 * 2**23 rounds to an integer, and leaves that integer in the low bits.
    shift = constant(FLOATS, 1.5 * 2**23)
    shifted = b.fadd(values, shift)
    integers = b.trunc(b.bitcast(shifted, WORDS), ir.VectorType(I16, LANES))
    order = [first + lane for first in range(0, LANES, 4) for lane in (0, 2, 1, 3)]
    emit_store(b, words, b.shuffle_vector(integers, integers, ir.Constant(WORDS, order)))
    return b.fsub(shifted, shift)


@llvm_op(types.int32, types.float32)
def _bits(b, value):
    return b.bitcast(value, I32)


def _gather(
    row,
    tokens,
    x,  # [rows, any width], with `stride` between rows
    order,  # [matrices, in_features]
    starts,  # [matrices + 1]: each matrix's first row; None if there is only one matrix
    out,  # [rows, in_features]
    stride,
    in_features,
    matrices,
):
    """One task copies one row's features in the order of that row's matrix."""
    matrix = 0
    if starts is not None:
        while matrix + 1 < matrices and starts[matrix + 1] <= row:
            matrix += 1
    source, columns = at(x, row * stride), at(order, matrix * in_features)
    for column in range(in_features):
        out[row * in_features + column] = load_scalar(source, columns[column])


@jit
def _round_term(values, term, group_size, zero_code, halved):
    """Rounds one group's `values` into `term`, and leaves in `values` what was rounded away."""
    sizes = splat(_SMALLEST_RANGE)
    for column in range(0, group_size, LANES):
        exact = load(values, column, LANES)
        sizes = maximum(maximum(sizes, exact), splat(0) - exact)
    largest, sums = reduce_max(sizes), splat(0)
    scale, inverse = largest * _STEP, splat(_INT16_MAX / largest)
    for column in range(0, group_size, LANES):
        exact = load(values, column, LANES)
        rounded = _store_rounded(at(term, HEADER + column // 2), exact * inverse)
        store(values, column, LANES, fma(rounded, splat(-scale), exact))
        sums = sums + rounded
    total = reduce_sum(sums)  # It is exact, or NaN if a value is not finite.
    if math.isnan(total):
        term[SCALE_WORD], term[OFFSET_WORD] = _bits(total), 0
    else:
        term[SCALE_WORD] = _bits(scale * (0.5 if halved else 1))
        term[OFFSET_WORD] = -zero_code * int(total)


def _round(
    row,
    tokens,
    x,  # [rows, groups * group_size], with `stride` between rows
    out,  # [rows, groups, terms, HEADER + group_size / 2]
    stride,
    groups,
    group_size,
    terms,
    zero_code,
    halved,  # whether to halve the scale, because the weights will be doubled
):
    """One task rounds one row."""
    values = stack_alloc(group_size)
    for group in range(groups):
        for column in range(0, group_size, LANES):
            store(values, column, LANES, load(x, row * stride + group * group_size + column, LANES))
        for term in range(terms):
            target = at(out, ((row * groups + group) * terms + term) * (HEADER + group_size // 2))
            _round_term(values, target, group_size, zero_code, halved)


def round_inputs(
    x: Tensor, matrix: Linear, starts: Tensor | None = None, rows_per_token: int = 1
) -> Tensor:
    """Returns `x` as a grouped matrix's matmul reads it, [rows, words].

    For a stack of matrices, the rows are sorted by matrix, and `starts` has each one's first row.
    """
    storage = matrix.grouped
    assert storage and isinstance(matrix, GroupedLinear)
    rows, in_features = len(x), matrix.shape[-1]
    tasks = rows // rows_per_token, rows_per_token, 1
    if matrix.order is not None:
        in_order = empty(rows, in_features)
        sizes = x.stride(0), in_features, matrix.order.numel() // in_features
        launch(_gather, *tasks, x, matrix.order, starts, in_order, *sizes)
        x = in_order
    groups = in_features // storage.group_size
    out = empty(rows, matrix.terms * (groups * HEADER + in_features // 2), dtype=torch.int32)
    zero_code = 1 if storage.zero_points else _ZERO_CODES[storage.codes]
    launch(
        _round, *tasks, x, out, x.stride(0), groups, storage.group_size, matrix.terms, zero_code,
        storage.codes in ("nvfp4", "mxfp4"),
    )  # fmt: skip
    return out
