"""Computes RMSNorm and matmuls on the CPU, with SwiGLU optionally fused into the matmul.

The residual and every accumulator are float32. A matmul's input is bfloat16 only if the model is
and the CPU has bfloat16 dot products; otherwise it is float32 too. A grouped matrix then rounds
its input to integers; see `grouped/`.
"""

import math

import torch
from torch import Tensor

from headrace.kernels.cpu.grouped.inputs import round_inputs
from headrace.kernels.cpu.grouped.tiles import GROUPED_TILE_TOKENS, tile_address
from headrace.kernels.cpu.runtime.compiler import jit
from headrace.kernels.cpu.runtime.launching import empty, float_arg, launch
from headrace.kernels.cpu.runtime.packing import INPUT_MULTIPLE, PANEL
from headrace.kernels.cpu.runtime.target import BF16_DOT
from headrace.kernels.cpu.runtime.tiles import TILE_TOKENS, call_tile
from headrace.kernels.cpu.runtime.vectors import (
    LANES,
    at,
    exp,
    fma,
    load,
    prefetch,
    reduce_sum,
    splat,
    stack_alloc,
    store,
)
from headrace.kernels.interface import LoraFn
from headrace.kernels.state import Linear, Norm

_NORM_TOKENS = 8
# A thread multiplies this many tokens by one panel after another, so they should fit in its cache.
_MATMUL_TOKENS = 16 * TILE_TOKENS
# How far ahead the weights are prefetched. Without that, a one-token matmul is half as fast.
PREFETCH_BYTES = 4096


def operand_dtype(dtype: torch.dtype) -> torch.dtype:
    """Returns the type in which matmuls take their input, in a model of type `dtype`."""
    return dtype if BF16_DOT and dtype == torch.bfloat16 else torch.float32


def _add_rms_norm(
    task,
    tokens,
    x,  # [tokens, size]
    residual,  # [tokens, size], or None
    weight,  # [size]
    eps,  # [1]
    new_residual,  # [tokens, size]: receives x + residual
    out,  # [tokens, size]: receives its norm
    size,
):
    """One task adds and norms _NORM_TOKENS tokens."""
    for token in range(task * _NORM_TOKENS, min((task + 1) * _NORM_TOKENS, tokens)):
        start, squares = token * size, splat(0)
        for column in range(0, size, LANES):
            offset, count = start + column, size - column
            values = load(x, offset, count)
            if residual is not None:
                values = values + load(residual, offset, count)
            store(new_residual, offset, count, values)
            squares = fma(values, values, squares)
        scale = splat(1 / math.sqrt(reduce_sum(squares) / size + eps[0]))
        for column in range(0, size, LANES):
            offset, count = start + column, size - column
            store(
                out,
                offset,
                count,
                load(new_residual, offset, count) * scale * load(weight, column, count),
            )


def add_rms_norm(x: Tensor, residual: Tensor | None, norm: Norm, out: Tensor) -> Tensor:
    tokens, size = out.shape
    new_residual = empty(tokens, size)
    launch(
        _add_rms_norm, tokens, 1, _NORM_TOKENS, x, residual, norm.weight, float_arg(norm.eps),
        new_residual, out, size,
    )  # fmt: skip
    return new_residual


def normed_sum(x: Tensor, residual: Tensor | None, norm: Norm) -> tuple[Tensor, Tensor]:
    normed = empty(*x.shape, dtype=operand_dtype(norm.dtype))
    return normed, add_rms_norm(x, residual, norm, normed)


def rms_norm(x: Tensor, norm: Norm) -> Tensor:
    out = empty(*x.shape)
    add_rms_norm(x, None, norm, out)
    return out


def _convert(
    token,
    tokens,
    x,  # [tokens, size], with `stride` between tokens
    out,  # [tokens, padded]
    stride,
    size,
    padded,
):
    """One task copies one token into the type of `out`, and pads it with zeros."""
    for column in range(0, padded, LANES):
        values = load(x, token * stride + column, size - column)
        store(out, token * padded + column, padded - column, values)


def _as_operand(x: Tensor) -> Tensor:
    """Returns `x` as a matmul reads it: contiguous, padded and of the operand type."""
    tokens, size = x.shape
    dtype = operand_dtype(x.dtype)
    if x.dtype == dtype and size % INPUT_MULTIPLE == 0 and x.stride(0) == size:
        return x
    out = empty(tokens, size + -size % INPUT_MULTIPLE, dtype=dtype)
    launch(_convert, tokens, 1, 1, x, out, x.stride(0), size, out.shape[1])
    return out


@jit
def silu_gate(gates, values):
    """Returns `silu(gates) * values`."""
    return gates * values / (splat(1) + exp(splat(0) - gates))


@jit
def matmul_panel(
    panel,
    first,
    end,
    x,  # [tokens, in_features]
    weight,  # packed
    scales,  # [out_features], or twice that if gated
    bias,  # the same shape as scales
    out,  # [tokens, out_stride]
    in_features,
    out_features,  # after gating: half the channels of a gated matrix
    out_stride,
    panel_size,  # in elements of `weight`
    prefetch_distance,  # likewise
    grouped_tile,  # from `tile_address`; unless it is None, `in_features` counts the words of `x`
    gated,
):
    """Multiplies the tokens from `first` to `end` by one panel, and applies its scales and bias.

    A gated matrix applies SwiGLU if `out_stride` equals `out_features`. If `out` has room for all
    of its channels instead, they are written ungated, so that LoRA can be added first.
    """
    tiles = -(-(end - first) // (TILE_TOKENS if grouped_tile is None else GROUPED_TILE_TOKENS))
    weights, sums = at(weight, panel * panel_size), stack_alloc(TILE_TOKENS * PANEL)
    # `low` and `high` are the first output channels of the panel's two halves.
    low = panel * (LANES if gated else PANEL)
    high = low + (out_features if gated else LANES)
    low_count, high_count = out_features - low, out_features - (low if gated else high)
    low_scale, low_bias = load(scales, low, low_count), load(bias, low, low_count)
    high_scale, high_bias = load(scales, high, high_count), load(bias, high, high_count)
    # Several tiles each prefetch their share of the next panel, so that memory is never idle.
    # They divide among them the 64 bytes to prefetch for each cache line of this panel.
    if tiles > 1:
        prefetch_distance = panel_size
    for tile in range(tiles):
        start = first + (end - first) * tile // tiles
        count = first + (end - first) * (tile + 1) // tiles - start
        prefetch_from = at(weights, prefetch_distance + panel_size * tile // tiles)
        if tiles > 1:  # A large result is not in the cache, and its rows are far apart.
            for token in range(start, start + count):
                prefetch(at(out, token * out_stride + low))
                prefetch(at(out, token * out_stride + high))
        call_tile(
            grouped_tile, sums, at(x, start * in_features), in_features, count, weights,
            prefetch_from, -(-64 // tiles),
        )  # fmt: skip
        for token in range(count):
            left = fma(load(sums, token * PANEL, LANES), low_scale, low_bias)
            right = fma(load(sums, token * PANEL + LANES, LANES), high_scale, high_bias)
            token_out = at(out, (start + token) * out_stride)
            if gated and out_stride == out_features:
                store(token_out, low, low_count, silu_gate(left, right))
            else:
                store(token_out, low, low_count, left)
                store(token_out, high, high_count, right)


def _matmul(
    task,
    tokens,
    x,  # [tokens, in_features]
    weight,  # packed, [panels, ...]
    scales,  # [out_features], or twice that if gated
    bias,  # the same shape as scales
    out,  # [tokens, out_stride]
    in_features,
    out_features,
    out_stride,
    panels,
    panel_size,
    prefetch_distance,
    grouped_tile,
    gated,
):
    """One task multiplies _MATMUL_TOKENS tokens by one panel; see `matmul_panel`."""
    first = task // panels * _MATMUL_TOKENS
    matmul_panel(
        task % panels, first, min(first + _MATMUL_TOKENS, tokens), x, weight, scales, bias, out,
        in_features, out_features, out_stride, panel_size, prefetch_distance, grouped_tile, gated,
    )  # fmt: skip


def linear(
    x: Tensor,
    linear: Linear,
    apply_lora: LoraFn | None = None,
    gated: bool = False,
    dtype: torch.dtype = torch.float32,
) -> Tensor:
    """Returns the matmul in `dtype`, after SwiGLU if `gated`. With LoRA, `apply_lora` gates."""
    assert linear.scales is not None
    operand = round_inputs(x, linear) if linear.grouped else _as_operand(x)
    tokens, in_features = operand.shape
    weight = linear.weight
    panels = len(weight)
    channels = len(linear.scales)
    out_features = channels // 2 if gated else channels
    out = empty(tokens, channels) if apply_lora else empty(tokens, out_features, dtype=dtype)
    launch(
        _matmul, tokens, panels, _MATMUL_TOKENS, operand, weight, linear.scales, linear.bias, out,
        in_features, out_features, out.shape[1], panels, weight.stride(0),
        PREFETCH_BYTES // weight.itemsize, tile_address(linear), gated,
    )  # fmt: skip
    return apply_lora(x, out, linear, gated) if apply_lora else out


def logits(hidden: Tensor, head: Linear) -> Tensor:
    return linear(hidden, head)


def norm_linear(
    x: Tensor,
    residual: Tensor | None,
    norm: Norm,
    matrix: Linear,
    apply_lora: LoraFn | None = None,
    gated: bool = False,
) -> tuple[Tensor, Tensor]:
    normed, residual = normed_sum(x, residual, norm)
    # A gated result goes straight into the next matmul, so it is stored in the operand type.
    dtype = normed.dtype if gated else torch.float32
    return linear(normed, matrix, apply_lora, gated, dtype), residual


def norm_linear_pair(
    x: Tensor,
    residual: Tensor | None,
    norm: Norm,
    matrix: Linear,
    small: Linear,
    apply_lora: LoraFn | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    normed, residual = normed_sum(x, residual, norm)
    return linear(normed, matrix, apply_lora), linear(normed, small, apply_lora), residual


def norm_gated_linear(
    x: Tensor, residual: Tensor | None, norm: Norm, linear: Linear, apply_lora: LoraFn | None = None
) -> tuple[Tensor, Tensor]:
    return norm_linear(x, residual, norm, linear, apply_lora, gated=True)
