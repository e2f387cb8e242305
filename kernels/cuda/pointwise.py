"""Elementwise additions and gated activations, for the cases that no matmul or norm has fused."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from headrace.kernels.cuda.launching import launch_early, wait_for_inputs
from headrace.kernels.state import Activation

_BLOCK_N = 1024  # columns per program

Gating = tuple[Activation] | tuple[str, float, float]
"""Names a gate's activation for a kernel, or is "clamped" and the fields of a `ClampedSwiglu`."""


@triton.jit
def activate(x, ACTIVATION: tl.constexpr):
    """Applies an `Activation` to the gate `x`."""
    if ACTIVATION == "gelu":
        # GELU's tanh form, with (1 + tanh(z)) / 2 = sigmoid(2z). The constant is 2 * sqrt(2 / pi).
        return x * tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    elif ACTIVATION == "silu":
        return x * tl.sigmoid(x)
    elif ACTIVATION == "relu2":
        return tl.maximum(x, 0.0)
    else:
        return tl.sigmoid(x)


@triton.constexpr_function
def has_gate(gating: Gating | None) -> bool:
    """Returns whether a matmul with this `Gating` has a gate's channels before the others."""
    return gating is not None and gating[0] != "relu2"


@triton.jit
def apply_gate(gate, up, GATING: tl.constexpr):
    """Combines the two halves of a gated MLP's first matmul, as a `Gating` says."""
    NAME: tl.constexpr = GATING[0]
    if NAME == "clamped":
        LIMIT: tl.constexpr = GATING[1]
        gate = tl.minimum(gate, LIMIT, tl.PropagateNan.ALL)
        up = tl.clamp(up, -LIMIT, LIMIT, tl.PropagateNan.ALL)
        return gate * tl.sigmoid(GATING[2] * gate) * (up + 1)
    else:
        return activate(gate, NAME) * up


@triton.jit
def _add(
    x,  # [SPLIT_K, tokens, WIDTH]: a matmul's result, or its partial sums
    y,  # [tokens, WIDTH], or None
    factor,  # [1], or None
    out,  # [tokens, WIDTH]
    X_STRIDE: tl.constexpr,  # This and the next are the distances between tokens.
    OUT_STRIDE: tl.constexpr,
    SPLIT_K: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_N: tl.constexpr,  # columns per program
    USE_PDL: tl.constexpr,
):
    """Computes `(x.sum(0) + y) * factor`. The grid is (tokens, tiles of columns)."""
    column = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    token = tl.program_id(0).to(tl.int64)
    x_offsets = token * X_STRIDE + column
    mask = column < WIDTH
    wait_for_inputs(USE_PDL)
    total = tl.zeros((BLOCK_N,), tl.float32)
    if y is not None:
        total = tl.load(y + (token * WIDTH + column), mask, other=0.0).to(tl.float32)
    for split in tl.static_range(SPLIT_K):
        total += tl.load(x + split * tl.num_programs(0) * X_STRIDE + x_offsets, mask, other=0.0)
    if factor is not None:
        total *= tl.load(factor)
    tl.store(out + (token * OUT_STRIDE + column), total, mask)


def add(x: Tensor, y: Tensor, factor: Tensor | None = None) -> Tensor:
    """Returns `(x + y) * factor`. `x` may be a matmul's partial sums."""
    out = torch.empty_like(y)
    copy_sum(x, y, out, factor)
    return out


def copy_sum(x: Tensor, y: Tensor | None, out: Tensor, factor: Tensor | None = None) -> None:
    """Writes `(x + y) * factor` to `out`. `x` and `out` may be columns of wider tensors."""
    num_tokens, width = out.shape
    split_k = len(x) if x.ndim == 3 else 1
    grid = num_tokens, triton.cdiv(width, _BLOCK_N)
    strides = x.stride(-2), out.stride(0)
    launch_early(_add, grid, x, y, factor, out, *strides, split_k, width, _BLOCK_N)


@triton.jit
def _gate_values(
    gates,  # [tokens, WIDTH], or [tokens, 1]
    values,  # [tokens, WIDTH]
    out,  # [tokens, WIDTH]
    gate_stride,
    value_stride,
    GATE_COLUMN_STRIDE: tl.constexpr,  # 1, or 0 to broadcast a token's only gate
    ACTIVATION: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_N: tl.constexpr,  # columns per program
    USE_PDL: tl.constexpr,
):
    """Computes `activate(gates) * values`. The grid is (tokens, tiles of columns)."""
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    mask = column < WIDTH
    wait_for_inputs(USE_PDL)
    gate_ptrs = gates + token * gate_stride + column * GATE_COLUMN_STRIDE
    gate = tl.load(gate_ptrs, mask, other=0.0).to(tl.float32)
    value = tl.load(values + token * value_stride + column, mask, other=0.0)
    tl.store(out + token * WIDTH + column, activate(gate, ACTIVATION) * value, mask)


def gate(gates: Tensor, values: Tensor, activation: Activation, dtype: torch.dtype) -> Tensor:
    """Returns `activation(gates) * values`. `gates` has a column for each value, or only one."""
    num_tokens, width = values.shape
    out = values.new_empty(num_tokens, width, dtype=dtype)
    launch_early(
        _gate_values, (num_tokens, triton.cdiv(width, _BLOCK_N)), gates, values, out,
        gates.stride(0), values.stride(0), int(gates.shape[1] > 1), activation, width, _BLOCK_N,
    )  # fmt: skip
    return out
