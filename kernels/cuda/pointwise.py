"""Sums and gates that no product has folded in."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from headrace.kernels.cuda.launching import launch_early, wait_for_inputs
from headrace.kernels.state import Activation

_TILE = 1024


@triton.jit
def activate(x, ACTIVATION: tl.constexpr):
    if ACTIVATION == "gelu":
        return x * tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    elif ACTIVATION == "silu":
        return x * tl.sigmoid(x)
    else:
        return tl.sigmoid(x)


@triton.jit
def _add(
    x,  # [PARTS, tokens, WIDTH]
    y,  # [tokens, WIDTH]
    factor,  # [1], or None
    out,
    PARTS: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    EARLY: tl.constexpr,
):
    column = tl.program_id(1) * TILE + tl.arange(0, TILE)
    at, inside = tl.program_id(0).to(tl.int64) * WIDTH + column, column < WIDTH
    wait_for_inputs(EARLY)
    total = tl.load(y + at, inside, other=0.0).to(tl.float32)
    for part in tl.static_range(PARTS):
        total += tl.load(x + part * tl.num_programs(0) * WIDTH + at, inside, other=0.0)
    if factor is not None:
        total *= tl.load(factor)
    tl.store(out + at, total, inside)


def add(x: Tensor, y: Tensor, factor: Tensor | None = None) -> Tensor:
    (tokens, width), out = y.shape, torch.empty_like(y)
    parts = len(x) if x.ndim == 3 else 1
    launch_early(_add, (tokens, triton.cdiv(width, _TILE)), x, y, factor, out, parts, width, _TILE)
    return out


@triton.jit
def _gate_values(
    gates,  # [tokens, WIDTH], or one column if STEP is zero
    values,  # [tokens, WIDTH]
    out,
    gate_stride,
    value_stride,
    STEP: tl.constexpr,
    ACTIVATION: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    EARLY: tl.constexpr,
):
    token, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    inside = column < WIDTH
    wait_for_inputs(EARLY)
    gate = tl.load(gates + token * gate_stride + column * STEP, inside, other=0.0).to(tl.float32)
    value = tl.load(values + token * value_stride + column, inside, other=0.0)
    tl.store(out + token * WIDTH + column, activate(gate, ACTIVATION) * value, inside)


def gate(gates: Tensor, values: Tensor, activation: Activation, dtype: torch.dtype) -> Tensor:
    tokens, width = values.shape
    out = values.new_empty(tokens, width, dtype=dtype)
    launch_early(
        _gate_values, (tokens, triton.cdiv(width, _TILE)), gates, values, out, gates.stride(0),
        values.stride(0), int(gates.shape[1] > 1), activation, width, _TILE,
    )  # fmt: skip
    return out
