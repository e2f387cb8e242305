"""Norms, activations and products. One token takes the fused product; more take cuBLAS."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from headrace.kernels.cuda.launching import launch_early, wait_for_inputs
from headrace.kernels.cuda.matvec import matvec
from headrace.kernels.state import Linear, Norm


@triton.jit
def _add_rms_norm(
    x,  # [tokens, WIDTH]
    residual,  # [tokens, WIDTH]
    weight,  # [WIDTH]
    out,  # [tokens, WIDTH]
    eps,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    EARLY: tl.constexpr,
):
    column = tl.arange(0, TILE)
    inside = column < WIDTH
    at = tl.program_id(0).to(tl.int64) * WIDTH + column
    gain = tl.load(weight + column, inside).to(tl.float32)
    wait_for_inputs(EARLY)
    total = tl.load(x + at, inside, other=0.0) + tl.load(residual + at, inside, other=0.0)
    wide = total.to(tl.float32)
    scale = tl.rsqrt(tl.sum(wide * wide) / WIDTH + eps)
    tl.store(residual + at, total, inside)
    tl.store(out + at, wide * scale * gain, inside)


def add_rms_norm(x: Tensor, residual: Tensor, norm: Norm, out: Tensor) -> Tensor:
    tokens, width = x.shape
    tile = triton.next_power_of_2(width)
    launch_early(
        _add_rms_norm, (tokens,), x, residual, norm.weight, out, norm.eps, width, tile,
        num_warps=min(max(tile // 512, 4), 16),
    )  # fmt: skip
    return residual


@triton.jit
def _gate(
    both,  # [tokens, 2 * WIDTH]
    out,  # [tokens, WIDTH]
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    EARLY: tl.constexpr,
):
    tiles = (WIDTH + TILE - 1) // TILE
    token = (tl.program_id(0) // tiles).to(tl.int64)
    column = tl.program_id(0) % tiles * TILE + tl.arange(0, TILE)
    inside = column < WIDTH
    wait_for_inputs(EARLY)
    gate = tl.load(both + 2 * token * WIDTH + column, inside, other=0.0).to(tl.float32)
    up = tl.load(both + (2 * token + 1) * WIDTH + column, inside, other=0.0).to(tl.float32)
    tl.store(out + token * WIDTH + column, gate * tl.sigmoid(gate) * up, inside)


def linear(x: Tensor, linear: Linear) -> Tensor:
    if len(x) == 1:
        return matvec(x, linear)[0]
    return functional.linear(x, linear.weight, linear.bias)


def norm_linear(x: Tensor, residual: Tensor, norm: Norm, linear: Linear) -> tuple[Tensor, Tensor]:
    if len(x) == 1:
        return matvec(x, linear, (residual, norm))
    normed = torch.empty_like(x)
    residual = add_rms_norm(x, residual, norm, normed)
    return functional.linear(normed, linear.weight, linear.bias), residual


def norm_gated_linear(
    x: Tensor, residual: Tensor, norm: Norm, linear: Linear
) -> tuple[Tensor, Tensor]:
    if len(x) == 1:
        return matvec(x, linear, (residual, norm), gated=True)
    both, residual = norm_linear(x, residual, norm, linear)
    tokens, width = len(x), both.shape[1] // 2
    out = both.new_empty(tokens, width)
    launch_early(_gate, (tokens * triton.cdiv(width, 2048),), both, out, width, TILE=2048)
    return out, residual


def logits(hidden: Tensor, head: Tensor) -> Tensor:
    if len(hidden) == 1:
        return matvec(hidden, Linear(head), dtype=torch.float32)[0]
    if hidden.is_cuda and hidden.dtype != torch.float32:
        return torch.mm(hidden, head.T, out_dtype=torch.float32)
    return (hidden @ head.T).float()
