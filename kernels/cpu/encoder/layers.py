"""Computes LayerNorm and exact GELU on the CPU."""

import math

import torch
from torch import Tensor

from headrace.kernels.cpu import layers
from headrace.kernels.cpu.layers import operand_dtype
from headrace.kernels.cpu.runtime.compiler import jit
from headrace.kernels.cpu.runtime.launching import empty, float_arg, launch
from headrace.kernels.cpu.runtime.vectors import (
    LANES,
    at,
    exp2_of_negative,
    fma,
    load,
    maximum,
    reduce_sum,
    splat,
    stack_alloc,
    store,
)
from headrace.kernels.state import EncoderActivation, LayerNorm, Linear

_TASK_TOKENS = 8


def _add_layer_norm(
    task,
    tokens,
    x,  # [tokens, size]
    residual,  # [tokens, size], or None
    weight,  # [size]
    bias,  # [size]
    eps,  # [1]
    out,  # [tokens, size]
    new_residual,  # [tokens, size], which may be `out`
    size,
    keep_sum,
):
    """One task adds and norms _TASK_TOKENS tokens."""
    centered = stack_alloc(size + LANES)
    for token in range(task * _TASK_TOKENS, min((task + 1) * _TASK_TOKENS, tokens)):
        start, sums, squares = token * size, splat(0), splat(0)
        for column in range(0, size, LANES):
            values = load(x, start + column, size - column)
            if residual is not None:
                values = values + load(residual, start + column, size - column)
            store(new_residual, start + column, size - column, values)
            sums = sums + values
        mean = splat(reduce_sum(sums) / size)
        for column in range(0, size, LANES):
            store(centered, column, LANES, load(new_residual, start + column, size - column) - mean)
            values = load(centered, column, size - column)
            squares = fma(values, values, squares)
        scale = splat(1 / math.sqrt(reduce_sum(squares) / size + eps[0]))
        for column in range(0, size, LANES):
            count = size - column
            values = load(centered, column, LANES) * scale
            values = fma(values, load(weight, column, count), load(bias, column, count))
            store(out, start + column, count, values)
            if not keep_sum:
                store(new_residual, start + column, count, values)


def add_layer_norm(
    x: Tensor, residual: Tensor | None, norm: LayerNorm, keep_sum: bool = False
) -> tuple[Tensor, Tensor]:
    out = empty(*x.shape, dtype=operand_dtype(norm.dtype))
    new_residual = empty(*x.shape) if keep_sum or out.dtype != torch.float32 else out
    launch(
        _add_layer_norm, len(x), 1, _TASK_TOKENS, x, residual, norm.weight, norm.bias,
        float_arg(norm.eps), out, new_residual, x.shape[1], keep_sum,
    )  # fmt: skip
    return out, new_residual


@jit
def _gelu(x):
    """Returns `relu(x) - |x| * erfc(|x| / sqrt(2)) / 2`, which is GELU.

    erfc is formula 7.1.26 of Abramowitz and Stegun, whose error is below 1.5e-7.
    """
    size = maximum(x, splat(0) - x)
    t = splat(1) / fma(size, splat(0.3275911 / math.sqrt(2)), splat(1))
    series = fma(splat(1.061405429), t, splat(-1.453152027))
    series = fma(fma(series, t, splat(1.421413741)), t, splat(-0.284496736))
    gaussian = exp2_of_negative(splat(-0.5 * math.log2(math.e)) * x * x)
    erfc = fma(series, t, splat(0.254829592)) * t * gaussian
    return fma(splat(-0.5) * size, erfc, maximum(x, splat(0)))


def _activate(
    task,
    tokens,
    x,  # [tokens, size], or [tokens, 2 * size] if gated
    out,  # [tokens, size], which may be `x`
    size,
    gated,
):
    """One task applies GELU, and any gate, to _TASK_TOKENS tokens."""
    for token in range(task * _TASK_TOKENS, min((task + 1) * _TASK_TOKENS, tokens)):
        source = at(x, token * size * (2 if gated else 1))
        for column in range(0, size, LANES):
            count = size - column
            values = _gelu(load(source, column, count))
            if gated:
                values = values * load(source, size + column, count)
            store(out, token * size + column, count, values)


def activated_linear(x: Tensor, linear: Linear, activation: EncoderActivation) -> Tensor:
    result = layers.linear(x, linear)
    if activation == "identity":
        return result
    gated = activation == "geglu"
    size, dtype = result.shape[1] // (2 if gated else 1), operand_dtype(x.dtype)
    out = empty(len(x), size, dtype=dtype) if gated or dtype != result.dtype else result
    launch(_activate, len(x), 1, _TASK_TOKENS, result, out, size, gated)
    return out
