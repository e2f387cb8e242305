"""Multiplies one token by a weight matrix, fused with the residual add, RMSNorm and SwiGLU.

The kernel is bound by reading the weight, so with PDL it starts to read before the previous kernel
has finished. It uses no tensor cores. `fp8_matvec.py` has the kernel for FP8 weights.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from headrace.kernels.cuda.launching import gpu, launch_early, wait_for_inputs
from headrace.kernels.state import Linear, Norm


@triton.jit
def tile_channels(tile, out_features, GATED: tl.constexpr, BLOCK_N: tl.constexpr):
    """Returns the weight's channels that a tile reads, and the output columns that it writes.

    The channels, [BLOCK_N], are clamped into range, so loads need no mask. The columns are not.
    A GATED weight holds all gate channels and then all up channels. The tile interleaves them, gate
    at even indices and up at odd ones, and so writes only BLOCK_N / 2 columns.
    """
    channel = tl.arange(0, BLOCK_N)
    if GATED:
        column = tile * (BLOCK_N // 2) + tl.arange(0, BLOCK_N // 2)
        gate_channel = tl.minimum(tile * (BLOCK_N // 2) + channel // 2, out_features - 1)
        channel = gate_channel + channel % 2 * out_features
    else:
        column = tile * BLOCK_N + channel
        channel = tl.minimum(column, out_features - 1)
    return channel, column


@triton.jit
def _load_weights(weight_ptrs, k, IN_FEATURES: tl.constexpr):
    """Loads features `k` of each channel. They are read once, so caches may evict them first."""
    return tl.load(
        weight_ptrs + k[None, :], k[None, :] < IN_FEATURES, 0.0, eviction_policy="evict_first"
    )


@triton.jit
def _load_input(x, residual, norm_weight, new_residual, k, IN_FEATURES: tl.constexpr):
    """Returns features `k` of `x + residual`, before and after multiplying by the norm's weight.

    Every program computes the same sum, and program 0 alone stores it as the new residual.
    """
    mask = k < IN_FEATURES
    hidden = tl.load(x + k, mask, other=0.0)
    if residual is not None:
        hidden += tl.load(residual + k, mask, other=0.0)
        tl.store(new_residual + k, hidden, k < tl.where(tl.program_id(0) == 0, IN_FEATURES, 0))
    hidden = hidden.to(tl.float32)
    weighted = hidden
    if norm_weight is not None:
        weighted *= tl.load(norm_weight + k, mask, other=0.0).to(tl.float32)
    return hidden, weighted


@triton.jit
def _multiply_tile(
    tile,
    x,  # [IN_FEATURES]
    weight,  # [channels, IN_FEATURES]
    bias,  # [channels], or None
    out,  # [OUT_FEATURES]
    residual,  # [IN_FEATURES], or None
    norm_weight,  # [IN_FEATURES], or None for no norm
    new_residual,  # [IN_FEATURES], output; never `residual`, which other programs still read
    eps,
    IN_FEATURES: tl.constexpr,
    OUT_FEATURES: tl.constexpr,
    GATED: tl.constexpr,  # whether there are 2 * OUT_FEATURES channels: the gate's, then up's
    BLOCK_N: tl.constexpr,  # channels per program
    BLOCK_K: tl.constexpr,  # input features per iteration
    USE_PDL: tl.constexpr,
):
    """Computes `weight @ rms_norm(x + residual) + bias`, followed by SwiGLU if GATED.

    It reads one tile's BLOCK_N channels whole. The norm's 1 / RMS is a scalar, so it is applied to
    the result, and the input is read only once.
    """
    channel, column = tile_channels(tile, OUT_FEATURES, GATED, BLOCK_N)
    weight_ptrs = weight + channel[:, None].to(tl.int64) * IN_FEATURES
    k = tl.arange(0, BLOCK_K)
    first_tile = _load_weights(weight_ptrs, k, IN_FEATURES)
    wait_for_inputs(USE_PDL)

    hidden, weighted = _load_input(x, residual, norm_weight, new_residual, k, IN_FEATURES)
    acc = first_tile.to(tl.float32) * weighted[None, :]
    squares = hidden * hidden
    for k_start in range(BLOCK_K, IN_FEATURES, BLOCK_K):
        weight_tile = _load_weights(weight_ptrs, k_start + k, IN_FEATURES)
        hidden, weighted = _load_input(
            x, residual, norm_weight, new_residual, k_start + k, IN_FEATURES
        )
        acc += weight_tile.to(tl.float32) * weighted[None, :]
        squares += hidden * hidden

    result = tl.sum(acc, 1)
    if norm_weight is not None:
        result *= tl.rsqrt(tl.sum(squares) / IN_FEATURES + eps)
    if bias is not None:
        result += tl.load(bias + channel).to(tl.float32)
    if GATED:
        gate, up = tl.split(tl.reshape(result, (BLOCK_N // 2, 2)))
        tl.store(out + column, gate * tl.sigmoid(gate) * up, column < OUT_FEATURES)
    else:
        tl.store(out + column, result, column < OUT_FEATURES)


@triton.jit
def _matvec(
    x,  # `_multiply_tile` describes the arguments.
    weight,
    bias,
    out,
    residual,
    norm_weight,
    new_residual,
    eps,
    second_weight,  # This and the next three are for another matrix with the same input, if any.
    second_bias,
    second_out,
    SECOND_FEATURES: tl.constexpr,
    IN_FEATURES: tl.constexpr,
    OUT_FEATURES: tl.constexpr,
    GATED: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    USE_PDL: tl.constexpr,
):
    """Multiplies one tile in each program.

    The grid is (tiles, tokens), with any second matrix's tiles first.
    """
    x += tl.program_id(1) * IN_FEATURES
    out += tl.program_id(1) * OUT_FEATURES
    tile = tl.program_id(0) - (SECOND_FEATURES + BLOCK_N - 1) // BLOCK_N
    if second_weight is not None and tile < 0:
        _multiply_tile(
            tl.program_id(0), x, second_weight, second_bias, second_out, residual, norm_weight,
            new_residual, eps, IN_FEATURES, SECOND_FEATURES, False, BLOCK_N, BLOCK_K, USE_PDL,
        )  # fmt: skip
    else:
        _multiply_tile(
            tile, x, weight, bias, out, residual, norm_weight, new_residual, eps, IN_FEATURES,
            OUT_FEATURES, GATED, BLOCK_N, BLOCK_K, USE_PDL,
        )  # fmt: skip


def _choose_tiling(num_channels: int, in_features: int) -> tuple[int, int, int]:
    """Returns BLOCK_N, BLOCK_K and the number of warps."""
    block_k = min(triton.next_power_of_2(in_features), 4096 if in_features <= 4096 else 2048)
    # If a small matrix fits in one wave of programs, all of it loads behind the kernels before it.
    one_wave = max(triton.next_power_of_2(triton.cdiv(num_channels, 4 * gpu().num_sms)), 4)
    if num_channels >= 1024 and in_features <= block_k and one_wave * block_k <= 16384:
        return one_wave, block_k, 8 if one_wave * block_k > 8192 else 4
    block_n = 2 if block_k == 4096 or num_channels < 2048 else 4
    return block_n, block_k, 4


def matvec(
    x: Tensor,
    linear: Linear,
    norm: Norm | None = None,
    residual: Tensor | None = None,
    gated: bool = False,
    dtype: torch.dtype | None = None,
    second: tuple[Linear, Tensor] | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns the result, [1, out_features], and the new residual, which is `x` if none came in.

    `second` is another matrix to multiply the same input by, and the tensor for its result. Without
    that or a residual, `x` may have several tokens, each of which reads the whole weight.
    """
    assert x.ndim == 2, "this kernel takes no partial sums"
    num_channels, in_features = linear.weight.shape
    out_features = num_channels // 2 if gated else num_channels
    out = x.new_empty(len(x), out_features, dtype=dtype)
    new_residual = x if residual is None else torch.empty_like(x)
    norm_weight, eps = (norm.weight, norm.eps) if norm else (None, 0.0)
    second_tensors = (second[0].weight, second[0].bias, second[1]) if second else (None,) * 3
    second_features = len(second[0].weight) if second else 0
    block_n, block_k, num_warps = _choose_tiling(num_channels + second_features, in_features)
    num_tiles = triton.cdiv(num_channels, block_n) + triton.cdiv(second_features, block_n)
    launch_early(
        _matvec, (num_tiles, len(x)), x, linear.weight, linear.bias, out, residual, norm_weight,
        new_residual, eps, *second_tensors, second_features, in_features, out_features, gated,
        block_n, block_k, num_warps=num_warps,
    )  # fmt: skip
    return out, new_residual
