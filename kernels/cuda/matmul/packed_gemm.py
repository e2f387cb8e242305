"""Multiplies a batch by a matrix in a `GroupFormat`, optionally fused with SwiGLU.

One kernel on tensor cores serves every batch from one token up, and unpacks the weights in
registers. It unpacks them again for each tile of tokens, so for a very large batch it is faster to
`dequantize` the matrix once and call cuBLAS. On Hopper, 4-bit matrices go to `hopper/` instead of
this file's kernel.
"""

import math
from dataclasses import replace

import torch
import triton
import triton.language as tl
from torch import Tensor

from headrace.kernels.cuda.launching import gpu, launch, launch_early, wait_for_inputs
from headrace.kernels.cuda.matmul import unpacking
from headrace.kernels.cuda.matmul.hopper import gemm as hopper_gemm
from headrace.kernels.cuda.matmul.hopper import tilings as hopper_tilings
from headrace.kernels.cuda.matmul.hopper.tiles import suits_hopper
from headrace.kernels.cuda.matmul.matvec import tile_channels
from headrace.kernels.cuda.matmul.packing import kernel_arguments
from headrace.kernels.cuda.matmul.small_batch import MAX_SPLIT_K, Tiling, split_k_range, store_tile
from headrace.kernels.interface import LoraFn
from headrace.kernels.state import Linear


def max_tokens(linear: Linear) -> int:
    """Returns the largest batch that should not go to cuBLAS."""
    return hopper_tilings.MAX_TOKENS if suits_hopper(linear) else 512


def choose_tiling(
    num_tokens: int, linear: Linear, allow_split_k: bool = False, invariant: bool = False
) -> Tiling:
    """Returns tiles for a matrix, or for each expert of a stack.

    A warp that unpacks weights mostly waits for its own instructions, so an SM needs about twelve
    of them. A few tokens get those from slices, and more tokens from split-K. With `invariant`, the
    tiles all add up their products in one order, which rules out slices.
    """
    if suits_hopper(linear):
        return hopper_tilings.choose_tiling(num_tokens, linear, allow_split_k)
    *channels, in_features = linear.shape
    rows = triton.next_power_of_2(num_tokens)  # Warm-up compiles for each power of two.
    num_sms, large = gpu().num_sms, gpu().has_large_shared_memory
    wide = math.prod(channels) > 3 * 64 * num_sms  # Tiles of 64 channels could not all run at once.
    if rows <= 8 and not invariant:
        # These tiles are not split. `matvec.py` could not take one token's partial sums.
        if rows == 8 and wide:
            return Tiling(rows, 32, 512, split_k=1, num_stages=3, num_warps=2, slices=2)
        return Tiling(4 if rows == 2 else rows, 16, 1024, split_k=1, num_stages=3, slices=4)
    if rows <= 32:
        block_n = 128 if rows == 32 and wide and large else 64
        programs_per_sm, tiling = 3, Tiling(max(rows, 16), block_n, 256, split_k=1, num_stages=3)
    elif rows <= 128 or not large:
        programs_per_sm, tiling = 2, Tiling(64, 128, 128, 1, 4 if large else 3, num_warps=8)
    else:
        programs_per_sm, tiling = 1, Tiling(128, 128, 128, 1, num_stages=4, num_warps=8)
    if not allow_split_k:
        return tiling
    num_tiles = triton.cdiv(channels[0], tiling.block_n) * triton.cdiv(rows, tiling.block_m)
    split_k = min(programs_per_sm * num_sms // num_tiles, in_features // 512, MAX_SPLIT_K)
    return replace(tiling, split_k=max(split_k, 1))


@triton.jit
def _reorder(
    x,  # [rows / ROWS_PER_INPUT, any width]
    order,  # [matrices, in_features]
    matrices,  # [rows]: whose order each row takes; or None
    out,  # [rows, in_features]
    x_stride,
    in_features,
    ROWS_PER_INPUT: tl.constexpr,
    BLOCK_K: tl.constexpr,  # features per program
    USE_PDL: tl.constexpr,
):
    """Gathers each row's features. The grid is (rows, tiles of features)."""
    row = tl.program_id(0).to(tl.int64)
    k = tl.program_id(1) * BLOCK_K + tl.arange(0, BLOCK_K)
    wait_for_inputs(USE_PDL)
    if matrices is not None:
        order += tl.load(matrices + row) * in_features
    features = tl.load(
        x + row // ROWS_PER_INPUT * x_stride + tl.load(order + k, k < in_features, 0)
    )
    tl.store(out + row * in_features + k, features, k < in_features)


def in_order(x: Tensor, linear: Linear, experts: Tensor | None = None) -> Tensor:
    """Applies `Linear.order` to `x`. For a stack, the result has a row for each of `experts`."""
    if linear.order is None:
        return x
    in_features = linear.shape[-1]
    out = x.new_empty(len(x if experts is None else experts), in_features)
    launch_early(
        _reorder, (len(out), triton.cdiv(in_features, 512)), x, linear.order, experts, out,
        x.stride(0), in_features, len(out) // len(x), 512,
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["num_tokens"])
def _packed_gemm(
    x,  # [num_tokens, in_features]
    packed,  # the fields of a `packing.Packed`
    bias,  # [channels], or None
    out,  # [splits, num_tokens, out_features]
    x_stride,
    num_tokens,
    in_features,
    out_features,
    PACKING: tl.constexpr,  # the fields of a `packing.Packing`
    GATED: tl.constexpr,  # whether there are 2 * out_features channels: the gate's, then up's
    BLOCK_M: tl.constexpr,  # This and the next three are fields of `Tiling`.
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SLICES: tl.constexpr,
    USE_PDL: tl.constexpr,
):
    """Computes `x @ weight.T + bias`, followed by SwiGLU if GATED.

    The grid is (tiles of tokens, tiles of channels, splits). One program multiplies BLOCK_M tokens
    by BLOCK_N channels, over its split of the input features.
    """
    channel, column = tile_channels(tl.program_id(1), out_features, GATED, BLOCK_N)
    split = tl.program_id(2)
    token = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    k_start, k_end = split_k_range(in_features, split, tl.num_programs(2), max(BLOCK_K, 256))
    wait_for_inputs(USE_PDL)

    x_ptrs = x + token[None, :].to(tl.int64) * x_stride
    acc = unpacking.multiply(
        packed, channel, x_ptrs, token[None, :] < num_tokens, k_start, k_end, in_features,
        PACKING, BLOCK_K, SLICES,
    )  # fmt: skip
    store_tile(acc, bias, out, split, token, channel, column, num_tokens, out_features, GATED)


def matmul(
    x: Tensor, linear: Linear, tiling: Tiling, gated: bool = False, dtype: torch.dtype | None = None
) -> Tensor:
    """Returns [tokens, out_features], or with split-K the stack of partial sums in float32."""
    num_tokens, x = len(x), in_order(x, linear)
    if suits_hopper(linear):
        return hopper_gemm.matmul(x, linear, tiling, gated, dtype)
    num_channels, in_features = linear.shape
    out_features = num_channels // 2 if gated else num_channels
    out_dtype = torch.float32 if tiling.split_k > 1 else dtype
    out = x.new_empty(tiling.split_k, num_tokens, out_features, dtype=out_dtype)
    grid = (
        triton.cdiv(num_tokens, tiling.block_m),
        triton.cdiv(num_channels, tiling.block_n),
        tiling.split_k,
    )
    packed, packing = kernel_arguments(linear)
    launch_early(
        _packed_gemm, grid, x, packed, linear.bias, out, x.stride(0), num_tokens, in_features,
        out_features, packing, gated, tiling.block_m, tiling.block_n, tiling.block_k, tiling.slices,
        num_stages=tiling.num_stages, num_warps=tiling.num_warps,
    )  # fmt: skip
    return out.squeeze(0)


def matmul_with_lora(
    x: Tensor, linear: Linear, tiling: Tiling, apply_lora: LoraFn | None, gated: bool
) -> Tensor:
    """Runs `matmul` and adds any adapters. With split-K, they go into the first partial sum."""
    if not apply_lora:
        return matmul(x, linear, tiling, gated)
    return apply_lora(x, matmul(x, linear, tiling), linear, gated)


@triton.jit
def _dequantize(
    packed,  # the fields of a `packing.Packed`
    out,  # [num_channels, in_features]
    num_channels,
    in_features,
    PACKING: tl.constexpr,  # the fields of a `packing.Packing`
    BLOCK_N: tl.constexpr,  # channels per program
    BLOCK_K: tl.constexpr,  # input features per program
):
    """Writes a matrix's weights out whole. The grid is (tiles of features, tiles of channels)."""
    channel, row = tile_channels(tl.program_id(1), num_channels, False, BLOCK_N)
    start = tl.program_id(0) * BLOCK_K
    weight = unpacking.load_tile(
        packed, channel, start, in_features, PACKING, out.dtype.element_ty, BLOCK_K
    )
    weight = unpacking.apply_factors(weight, packed, channel)
    k = start + tl.arange(0, BLOCK_K)[None, :]
    mask = (row < num_channels)[:, None] & (k < in_features)
    tl.store(out + row[:, None].to(tl.int64) * in_features + k, weight, mask)


def dequantize(linear: Linear, dtype: torch.dtype) -> Tensor:
    """Returns the matrix's weights, [out_features, in_features]."""
    num_channels, in_features = linear.shape
    out = linear.weight.new_empty(linear.shape, dtype=dtype)
    packed, packing = kernel_arguments(linear)
    grid = triton.cdiv(in_features, 512), triton.cdiv(num_channels, 16)
    launch(_dequantize, grid, packed, out, num_channels, in_features, packing, 16, 512)
    return out
