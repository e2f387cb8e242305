"""Computes on the CPU the elementwise ops that no matmul fuses: add, gate and soft-capping.

`experts.py` and `delta.py` also call the activations here from their own kernels.
"""

import torch
from torch import Tensor

from headrace.kernels.cpu.layers import operand_dtype, silu_gate
from headrace.kernels.cpu.runtime.compiler import jit
from headrace.kernels.cpu.runtime.launching import empty, float_arg, launch
from headrace.kernels.cpu.runtime.vectors import (
    LANES,
    at,
    exp,
    load,
    load_scalar,
    maximum,
    splat,
    store,
)
from headrace.kernels.state import Activation

_ACTIVATIONS = "silu", "gelu", "sigmoid", "relu2"


@jit
def sigmoid(x):
    return splat(1) / (splat(1) + exp(splat(0) - x))


def _add(
    token,
    tokens,
    x,  # [tokens, size]
    y,  # [tokens, size]
    factor,  # [1]
    out,  # [tokens, size]
    size,
):
    """One task computes `(x + y) * factor` for one token."""
    for column in range(0, size, LANES):
        offset, count = token * size + column, size - column
        store(
            out, offset, count, (load(x, offset, count) + load(y, offset, count)) * splat(factor[0])
        )


def add(x: Tensor, y: Tensor, factor: Tensor | None = None) -> Tensor:
    out = empty(*y.shape)
    launch(_add, len(y), 1, 1, x, y, float_arg(1) if factor is None else factor, out, y.shape[1])
    return out


@jit
def gate_token(gates, values, out, size, activation, one_gate):
    """Writes `activation(gates) * values` to `out`, all [size]. With `one_gate`, `gates` is [1].

    `activation` is an index into _ACTIVATIONS.
    """
    for column in range(0, size, LANES):
        count = size - column
        x = splat(load_scalar(gates, 0)) if one_gate else load(gates, column, count)
        y = load(values, column, count)
        if activation == 0:
            y = silu_gate(x, y)
        elif activation == 1:
            # GELU's tanh approximation, written as a sigmoid. 1.5957... is 2 * sqrt(2 / pi).
            y = x * sigmoid(splat(1.5957691216057308) * (x + splat(0.044715) * x * x * x)) * y
        elif activation == 2:
            y = sigmoid(x) * y
        else:
            y = maximum(x, splat(0)) * y
        store(out, column, count, y)


@jit
def gate_token_clamped(gates, values, out, size, limit, alpha):
    """Like `gate_token`, with the `ClampedSwiglu` of this `limit` and `alpha`."""
    zero, lowest = splat(0), splat(-limit)
    for column in range(0, size, LANES):
        count = size - column
        x = zero - maximum(zero - load(gates, column, count), lowest)
        y = zero - maximum(zero - maximum(load(values, column, count), lowest), lowest)
        store(out, column, count, x * sigmoid(splat(alpha) * x) * (y + splat(1)))


def _gate(
    token,
    tokens,
    gates,  # [tokens, size], or [tokens, 1] if one_gate
    values,  # [tokens, size]
    out,  # [tokens, size]
    gate_stride,
    value_stride,
    size,
    activation,
    one_gate,
):
    """One task gates one token."""
    gate_token(
        at(gates, token * gate_stride), at(values, token * value_stride), at(out, token * size),
        size, activation, one_gate,
    )  # fmt: skip


def activation_number(activation: Activation) -> int:
    """Returns the integer by which kernels know an activation."""
    return _ACTIVATIONS.index(activation)


def gate(gates: Tensor, values: Tensor, activation: Activation, dtype: torch.dtype) -> Tensor:
    out = empty(*values.shape, dtype=operand_dtype(dtype))
    launch(
        _gate, len(out), 1, 1, gates, values, out, gates.stride(0), values.stride(0), out.shape[1],
        activation_number(activation), gates.shape[1] == 1,
    )  # fmt: skip
    return out


@jit
def soft_cap(x, cap):
    """Returns `cap * tanh(x / cap)`, by way of tanh(y) = 2 * (sigmoid(2 * y) - 0.5)."""
    return (sigmoid(x * splat(2 / cap)) - splat(0.5)) * splat(2 * cap)


def _cap_logits(sample, samples, logits, cap, vocab):
    """One task soft-caps one sample of `logits` [samples, vocab] in place. `cap` is [1]."""
    for token in range(0, vocab, LANES):
        offset, count = sample * vocab + token, vocab - token
        store(logits, offset, count, soft_cap(load(logits, offset, count), cap[0]))


def cap_logits(logits: Tensor, cap: float) -> None:
    launch(_cap_logits, len(logits), 1, 1, logits, float_arg(cap), logits.shape[1])


def _copy_sum(
    token,
    tokens,
    x,  # [tokens, size]
    y,  # [tokens, size], or None
    factor,  # [1], or None
    out,  # [tokens, size]
    x_stride,
    out_stride,
    size,
):
    """One task writes one token's `(x + y) * factor`."""
    for column in range(0, size, LANES):
        count = size - column
        values = load(x, token * x_stride + column, count)
        if y is not None:
            values = values + load(y, token * size + column, count)
        if factor is not None:
            values = values * splat(factor[0])
        store(out, token * out_stride + column, count, values)


def copy_sum(x: Tensor, y: Tensor | None, out: Tensor, factor: Tensor | None = None) -> None:
    launch(_copy_sum, len(out), 1, 1, x, y, factor, out, x.stride(0), out.stride(0), out.shape[1])
