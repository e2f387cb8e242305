"""Computes LayerNorm, fused with the residual add, and the GELU after a matmul."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from headrace.kernels.cuda import layers
from headrace.kernels.cuda.launching import launch_early, wait_for_inputs
from headrace.kernels.cuda.matmul import small_batch
from headrace.kernels.state import EncoderActivation, LayerNorm, Linear

_BLOCK_N = 1024  # columns per program


@triton.jit
def _add_layer_norm(
    x,  # [SPLIT_K, tokens, HIDDEN_SIZE]: a matmul's result, or its partial sums
    residual,  # [tokens, HIDDEN_SIZE], or None
    weight,  # [HIDDEN_SIZE]
    bias,  # [HIDDEN_SIZE]
    out,  # [tokens, HIDDEN_SIZE]
    sums,  # [tokens, HIDDEN_SIZE]: receives x + residual; or None
    eps,
    SPLIT_K: tl.constexpr,
    HIDDEN_SIZE: tl.constexpr,
    PADDED_SIZE: tl.constexpr,
    USE_PDL: tl.constexpr,
):
    """Writes the LayerNorm of `x + residual`. Each program takes one token."""
    column = tl.arange(0, PADDED_SIZE)
    mask = column < HIDDEN_SIZE
    offsets = tl.program_id(0).to(tl.int64) * HIDDEN_SIZE + column
    norm_weight = tl.load(weight + column, mask, other=0.0)
    norm_bias = tl.load(bias + column, mask, other=0.0)
    wait_for_inputs(USE_PDL)
    total = tl.zeros((PADDED_SIZE,), tl.float32)
    if residual is not None:
        total = tl.load(residual + offsets, mask, other=0.0).to(tl.float32)
    for split in tl.static_range(SPLIT_K):
        total += tl.load(x + split * tl.num_programs(0) * HIDDEN_SIZE + offsets, mask, other=0.0)
    if sums is not None:
        tl.store(sums + offsets, total, mask)
    centered = tl.where(mask, total - tl.sum(total) / HIDDEN_SIZE, 0.0)
    inv_std = tl.rsqrt(tl.sum(centered * centered) / HIDDEN_SIZE + eps)
    tl.store(out + offsets, centered * inv_std * norm_weight + norm_bias, mask)


def add_layer_norm(
    x: Tensor, residual: Tensor | None, norm: LayerNorm, keep_sum: bool = False
) -> tuple[Tensor, Tensor]:
    """Returns the LayerNorm of `x + residual`, and then that sum or the same result again."""
    num_tokens, hidden_size = x.shape[-2:]
    out = x.new_empty(num_tokens, hidden_size, dtype=norm.dtype)
    sums = torch.empty_like(out) if keep_sum else None
    padded_size = triton.next_power_of_2(hidden_size)
    launch_early(
        _add_layer_norm, (num_tokens,), x, residual, norm.weight, norm.bias, out, sums, norm.eps,
        len(x) if x.ndim == 3 else 1, hidden_size, padded_size,
        num_warps=min(max(padded_size // 512, 4), 16),
    )  # fmt: skip
    return out, out if sums is None else sums


@triton.jit
def _sum_and_activate(
    x,  # [SPLIT_K, tokens, WIDTH], or twice as wide for "geglu"
    out,  # [tokens, WIDTH]
    ACTIVATION: tl.constexpr,
    SPLIT_K: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_N: tl.constexpr,  # columns per program
    USE_PDL: tl.constexpr,
):
    """Adds up partial sums and applies an activation. The grid is (tokens, tiles of columns)."""
    X_WIDTH: tl.constexpr = 2 * WIDTH if ACTIVATION == "geglu" else WIDTH
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    mask = column < WIDTH
    wait_for_inputs(USE_PDL)
    first, second = tl.zeros((BLOCK_N,), tl.float32), tl.zeros((BLOCK_N,), tl.float32)
    for split in tl.static_range(SPLIT_K):
        pointers = x + (split * tl.num_programs(0) + token) * X_WIDTH + column
        first += tl.load(pointers, mask, other=0.0)
        if ACTIVATION == "geglu":
            second += tl.load(pointers + WIDTH, mask, other=0.0)
    if ACTIVATION != "identity":
        first = 0.5 * first * (1 + tl.erf(first * 0.7071067811865476))
    if ACTIVATION == "geglu":
        first *= second
    tl.store(out + token * WIDTH + column, first, mask)


def activate(x: Tensor, activation: EncoderActivation, dtype: torch.dtype) -> Tensor:
    """Returns the activation of a matmul's result, which may be partial sums."""
    if x.ndim == 2 and activation == "identity":
        return x
    num_tokens, width = x.shape[-2], x.shape[-1] // (2 if activation == "geglu" else 1)
    out = x.new_empty(num_tokens, width, dtype=dtype)
    launch_early(
        _sum_and_activate, (num_tokens, triton.cdiv(width, _BLOCK_N)), x, out, activation,
        len(x) if x.ndim == 3 else 1, width, _BLOCK_N,
    )  # fmt: skip
    return out


def activated_linear(x: Tensor, linear: Linear, activation: EncoderActivation) -> Tensor:
    """Multiplies by `linear` and applies the activation, inside cuBLAS if that can do it."""
    is_plain = linear.scales is None and not linear.grouped and x.itemsize == 2
    is_large = len(x) > small_batch.MAX_TOKENS
    if activation == "gelu" and linear.bias is not None and is_plain and is_large:
        # This saves a pass over the layer's widest tensor. cuBLAS has only GELU's tanh form, which
        # moves a result about as far as float16's rounding does; see docs/models.md.
        return torch._addmm_activation(linear.bias, x, linear.weight.T, use_gelu=True)
    return activate(layers.linear(x, linear), activation, x.dtype)
