"""Multiplies a small batch by a weight matrix on tensor cores, optionally fused with SwiGLU.

The kernel is bound by reading the weight. The weight is the left operand of `tl.dot`, because that
operand must be at least 64 high and the batch may not be. A weight with too few channels to fill
the GPU is also split along its input features (split-K), and the caller gets the partial sums.
"""

from dataclasses import dataclass, replace

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import num_threads
from triton.tools.tensor_descriptor import TensorDescriptor

from headrace.kernels.cuda.launching import (
    gpu,
    launch_dependents,
    launch_early,
    prefetch,
    wait_for_inputs,
)
from headrace.kernels.cuda.matmul import fp8
from headrace.kernels.cuda.matmul.fp8 import SCALE_BLOCK
from headrace.kernels.cuda.matmul.matvec import tile_channels
from headrace.kernels.interface import LoraFn
from headrace.kernels.state import Linear

MAX_TOKENS = 128
MAX_SPLIT_K = 8
# This many input features of each channel are prefetched into L2 while the previous kernel runs.
_PREFETCH_K = tl.constexpr(256)


@dataclass(frozen=True)
class Tiling:
    """The tile sizes and launch options of a matmul."""

    block_m: int  # tokens per program
    block_n: int  # channels per program
    block_k: int  # input features per iteration
    split_k: int
    num_stages: int
    num_warps: int = 4
    slices: int = 1  # only for packed weights; see `unpacking.multiply`
    tma: bool = False  # only for FP8; whether TMA copies the tiles, which needs a `block_k` of 128


def choose_tiling(num_tokens: int, weight: Tensor, allow_split_k: bool) -> Tiling | None:
    """Returns tiles for an unquantized weight, or None if the matmul is better left to cuBLAS."""
    if num_tokens > MAX_TOKENS:
        return None
    num_sms = gpu().num_sms
    block_k = 32 if weight.itemsize > 2 else 128
    large_tiles = num_tokens > 64 and len(weight) >= 128 * num_sms
    block_n = 128 if large_tiles else 64
    block_m = min(max(triton.next_power_of_2(num_tokens), 16), block_n)
    num_tiles = triton.cdiv(len(weight), block_n) * triton.cdiv(num_tokens, block_m)
    split_k = min(max(num_sms // num_tiles, 1), MAX_SPLIT_K) if allow_split_k else 1
    # If there are more programs than SMs, two should fit in each SM's shared memory.
    shared_bytes = gpu().shared_bytes // (1 if large_tiles or num_tiles <= num_sms else 2)
    stage_bytes = (block_n + block_m) * block_k * weight.itemsize
    num_stages = min(shared_bytes // stage_bytes, 6)
    return Tiling(block_m, block_n, block_k, split_k, num_stages) if num_stages >= 3 else None


def choose_fp8_tiling(
    num_tokens: int, num_terms: int, weight: Tensor, split_k: int | None
) -> Tiling:
    """Returns tiles for an FP8 weight and a batch of any size, choosing `split_k` if it is None.

    A program of a small batch runs for most of the kernel's time, so one that had to wait for a
    free SM would finish long after the rest. The tiles are sized for all programs to run at once.
    """
    num_sms = gpu().num_sms
    if num_tokens > 64 and num_terms == 1 and gpu().is_hopper and weight.shape[1] % 16 == 0:
        num_tiles = triton.cdiv(len(weight), 64)
        token_tiles = triton.next_power_of_2(num_tokens) // 128
        split_k = split_k or _choose_fp8_splits(num_tiles * token_tiles)
        return Tiling(128, 64, 128, split_k, num_stages=4, tma=True)
    if num_tokens > MAX_TOKENS:
        return Tiling(128 // num_terms, 128, 128, split_k or 1, num_stages=3, num_warps=8)
    x_rows = max(triton.next_power_of_2(num_tokens) * num_terms, 16)
    tile_rows = min(x_rows, 128 if gpu().has_large_shared_memory else 64)
    # With 64 rows, `x` is as much traffic from L2 as the weight, unless a tile has more channels.
    block_n = 128 if x_rows == 64 and len(weight) > 2 * num_sms * 64 else 64
    num_tiles = triton.cdiv(len(weight), block_n) * (x_rows // tile_rows)
    split_k = split_k or _choose_fp8_splits(num_tiles)
    shared_bytes = gpu().shared_bytes // triton.cdiv(num_tiles * split_k, num_sms)
    block_k = 256 if 3 * (block_n + tile_rows) * 256 <= shared_bytes else 128
    num_stages = 3 if shared_bytes // ((block_n + tile_rows) * block_k) == 3 else 4
    return Tiling(tile_rows // num_terms, block_n, block_k, split_k, num_stages)


def _choose_fp8_splits(num_tiles: int) -> int:
    """Returns how many splits give each SM two programs."""
    return min(max(2 * gpu().num_sms // num_tiles, 1), MAX_SPLIT_K)


@triton.jit
def split_k_range(in_features, split, num_splits, ALIGNMENT: tl.constexpr = 128):
    """Returns the start and the end of the input features that one split covers.

    Splits start at multiples of ALIGNMENT, which must be a multiple of the kernel's BLOCK_K.
    """
    split_size = tl.cdiv(in_features, num_splits * ALIGNMENT) * ALIGNMENT
    return split * split_size, tl.minimum((split + 1) * split_size, in_features)


@triton.jit
def _load_operands(weight_ptrs, x_ptrs, x_mask, start, in_features, WIDTH: tl.constexpr):
    """Loads WIDTH features from `start` on: the weight's [BLOCK_N, WIDTH], and [WIDTH, x rows]."""
    k = tl.multiple_of(start, WIDTH) + tl.arange(0, WIDTH)
    weight_tile = tl.load(weight_ptrs[:, None] + k[None, :], k[None, :] < in_features, 0.0)
    return weight_tile, tl.load(x_ptrs + k[:, None], x_mask & (k[:, None] < in_features), 0.0)


@triton.jit
def _copy_operands(copies, start):
    """Does the same with TMA, given the descriptors and the tile's place in each."""
    weight, x, first_column, first_token = copies
    weight_tile = weight.load([0, first_column, start])
    ROWS: tl.constexpr = weight_tile.shape[0] * weight_tile.shape[1]
    return tl.reshape(weight_tile, (ROWS, SCALE_BLOCK)), x.load([first_token, start]).T


@triton.jit
def matmul_tile(
    weight_ptrs,  # [BLOCK_N]: the start of each channel
    x_ptrs,  # [1, BLOCK_M * NUM_TERMS]: the start of each row of `x`; see NUM_TERMS
    x_mask,  # as `x_ptrs`
    scale_ptrs,  # in FP8: each channel's first scale, its stride by block, and each row's scale
    k_start,
    k_end,
    in_features,
    NUM_SCALES: tl.constexpr,  # see `fp8.ScaleLayout`
    NUM_TERMS: tl.constexpr,  # rows of `x` per token: its FP8 terms (see `fp8.py`), or 1
    BLOCK_K: tl.constexpr,  # input features per iteration
    copies=None,  # for `_copy_operands`, which then takes the place of the first three arguments
):
    """Returns `weight @ x.T`, [BLOCK_N, BLOCK_M], over the features from `k_start` to `k_end`."""
    acc = tl.zeros((weight_ptrs.shape[0], x_ptrs.shape[1]), tl.float32)
    if NUM_SCALES == 0:
        for start in range(k_start, k_end, BLOCK_K):
            weight, x = _load_operands(weight_ptrs, x_ptrs, x_mask, start, in_features, BLOCK_K)
            acc = tl.dot(weight, x, acc, input_precision="ieee")
    else:
        weight_scale_ptrs, block_stride, token_scale_ptrs = scale_ptrs
        # Block scales are loaded a block early, or every block would wait for them.
        block = tl.minimum(k_start // SCALE_BLOCK, NUM_SCALES - 1)
        scales = tl.load(weight_scale_ptrs + block * block_stride)
        for start in range(k_start, k_end, BLOCK_K):
            for offset in tl.static_range(0, BLOCK_K, SCALE_BLOCK):
                if copies is None:
                    weight, x = _load_operands(
                        weight_ptrs, x_ptrs, x_mask, start + offset, in_features, SCALE_BLOCK
                    )
                else:
                    weight, x = _copy_operands(copies, start + offset)
                # Tensor cores keep few bits of a long FP8 sum, so each block has a sum of its own.
                # An explicit FMA rounds alike in every tile.
                acc = tl.fma(tl.dot(weight, x), tl.broadcast_to(scales[:, None], acc.shape), acc)
                if NUM_SCALES > 1:
                    block = tl.minimum(block + 1, NUM_SCALES - 1)
                    scales = tl.load(weight_scale_ptrs + block * block_stride)
        acc *= tl.load(token_scale_ptrs, x_mask, other=0.0)
        if NUM_TERMS == 2:
            first, second = tl.split(tl.reshape(acc, (acc.shape[0], acc.shape[1] // 2, 2)))
            acc = first + second
    return acc


@triton.jit
def store_tile(
    acc,  # [BLOCK_N, BLOCK_M]
    bias,  # [channels], or None
    out,  # [splits, num_tokens, out_features]
    split,
    token,  # [BLOCK_M]
    channel,  # This and the next come from `tile_channels`.
    column,
    num_tokens,
    out_features,
    GATED: tl.constexpr,
    IN_HALVES: tl.constexpr = False,  # whether `acc` and `channel` have all the gate's rows first
):
    """Adds the bias to the first split's tile, applies SwiGLU if GATED, and stores the tile."""
    # The compiler fuses this sum with the product by an FP8 token's scale, unless values move
    # between threads first. So it comes before any such move, and rounds alike in every tile.
    if bias is not None:
        acc += tl.where(split == 0, tl.load(bias + channel).to(tl.float32), 0.0)[:, None]
    if IN_HALVES:
        halves = tl.reshape(acc, (2, acc.shape[0] // 2, acc.shape[1]))
        acc = tl.reshape(halves.permute(1, 0, 2), acc.shape)
    result = tl.trans(acc)
    if GATED:
        gate, up = tl.split(tl.reshape(result, (acc.shape[1], acc.shape[0] // 2, 2)))
        result = gate * tl.sigmoid(gate) * up
    out_ptrs = out + (split * num_tokens + token[:, None]).to(tl.int64) * out_features
    out_ptrs += column[None, :]
    tl.store(out_ptrs, result, (token < num_tokens)[:, None] & (column < out_features)[None, :])


@triton.jit(do_not_specialize=["num_tokens"])
def _small_batch_gemm(
    x,  # [num_tokens * NUM_TERMS, in_features]
    weight,  # [channels, in_features]
    weight_scales,  # see `fp8.ScaleLayout`; or None
    token_scales,  # [num_tokens], or None
    bias,  # [channels], or None
    out,  # [splits, num_tokens, out_features]
    weight_tiles,  # This and the next come from `_describe_tiles`, or are None.
    x_tiles,
    x_stride,
    num_tokens,
    in_features,
    out_features,
    NUM_SCALES: tl.constexpr,  # This and the next three are the fields of `fp8.ScaleLayout`.
    CHANNELS_PER_SCALE: tl.constexpr,
    CHANNEL_STRIDE: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    NUM_TERMS: tl.constexpr,  # FP8 terms per activation (see `fp8.py`); 1 if unquantized
    GATED: tl.constexpr,  # whether there are 2 * out_features channels: the gate's, then up's
    BLOCK_M: tl.constexpr,  # tokens per program
    BLOCK_N: tl.constexpr,  # channels per program
    BLOCK_K: tl.constexpr,  # input features per iteration
    WAIT_FIRST: tl.constexpr,  # see `wait_for_inputs`
    OVERLAP: tl.constexpr,  # whether to run beside the previous kernel, which had WAIT_FIRST
    USE_PDL: tl.constexpr,
):
    """Computes `x @ weight.T + bias`, followed by SwiGLU if GATED.

    The grid is (tiles of tokens, tiles of channels, splits). One program multiplies BLOCK_M tokens
    by BLOCK_N channels, over its split of the input features.
    """
    channel, column = tile_channels(tl.program_id(1), out_features, GATED, BLOCK_N)
    split = tl.program_id(2)
    token = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    k_start, k_end = split_k_range(in_features, split, tl.num_programs(2), max(BLOCK_K, 128))
    weight_ptrs = weight + channel.to(tl.int64) * in_features
    # Padding tokens are masked. Clamping them to the last token, as channels are clamped, would
    # make every program queue for the same cache lines.
    x_row = tl.program_id(0) * (BLOCK_M * NUM_TERMS) + tl.arange(0, BLOCK_M * NUM_TERMS)[None, :]
    x_ptrs = x + x_row.to(tl.int64) * x_stride
    x_mask = x_row < num_tokens * NUM_TERMS
    if USE_PDL:
        # Each thread prefetches one piece of one channel. Only the first tile of tokens does so,
        # and only if channels start at multiples of 16 bytes.
        PIECES: tl.constexpr = num_threads() // BLOCK_N
        piece_start = k_start + tl.arange(0, PIECES)[None, :] * (_PREFETCH_K // PIECES)
        aligned = in_features % (16 if NUM_SCALES else 8) == 0
        count = tl.where(aligned & (tl.program_id(0) == 0), k_end - piece_start, 0)
        prefetch(weight_ptrs[:, None] + piece_start, tl.minimum(count, _PREFETCH_K // PIECES))
    if OVERLAP:
        launch_dependents(USE_PDL)
    else:
        wait_for_inputs(USE_PDL, WAIT_FIRST)

    # TMA cannot interleave the gate's channels with up's, so `store_tile` does that.
    IN_HALVES: tl.constexpr = GATED and weight_tiles is not None
    if IN_HALVES:
        channel = tl.reshape(tl.reshape(channel, (BLOCK_N // 2, 2)).T, (BLOCK_N,))
    copies, scale_ptrs = None, None
    if weight_tiles is not None:
        first_column = tl.program_id(1) * column.shape[0]
        copies = weight_tiles, x_tiles, first_column, tl.program_id(0) * BLOCK_M
    if NUM_SCALES:
        channel_scales = weight_scales + channel // CHANNELS_PER_SCALE * CHANNEL_STRIDE
        scale_ptrs = channel_scales, BLOCK_STRIDE, token_scales + x_row // NUM_TERMS
    acc = matmul_tile(
        weight_ptrs, x_ptrs, x_mask, scale_ptrs, k_start, k_end, in_features,
        NUM_SCALES, NUM_TERMS, BLOCK_K, copies,
    )  # fmt: skip
    store_tile(
        acc, bias, out, split, token, channel, column, num_tokens, out_features, GATED, IN_HALVES
    )
    if OVERLAP:
        wait_for_inputs(USE_PDL)


def _describe_tiles(
    weight: Tensor, x: Tensor, tiling: Tiling, gated: bool
) -> tuple[TensorDescriptor, TensorDescriptor]:
    """Returns descriptors for TMA. A gated tile has its gate's channels, and then up's."""
    halves = 2 if gated else 1
    by_half = weight.unflatten(0, (halves, -1))
    return (
        TensorDescriptor.from_tensor(by_half, [halves, tiling.block_n // halves, tiling.block_k]),
        TensorDescriptor.from_tensor(x, [tiling.block_m, tiling.block_k]),
    )


def matmul(
    x: Tensor,
    linear: Linear,
    tiling: Tiling,
    gated: bool = False,
    dtype: torch.dtype | None = None,
    quantized: fp8.Quantized | None = None,
    wait_first: bool = False,
    overlap: bool = False,
) -> Tensor:
    """Returns [tokens, out_features], or with split-K the stack of partial sums in float32.

    An FP8 weight needs `quantized`, which is `x` in FP8. With `wait_first`, the next kernel may
    read `x` without waiting for this one. With `overlap`, this is such a next kernel.
    """
    num_tokens = len(x)
    num_channels, in_features = linear.weight.shape
    out_features = num_channels // 2 if gated else num_channels
    out_dtype = torch.float32 if tiling.split_k > 1 else dtype
    out = x.new_empty(tiling.split_k, num_tokens, out_features, dtype=out_dtype)
    num_terms, token_scales = 1, None
    if quantized:
        num_terms = quantized.values.shape[1]
        x, token_scales = quantized.values.flatten(0, 1), quantized.scales
    tiles = _describe_tiles(linear.weight, x, tiling, gated) if tiling.tma else (None, None)
    grid = (
        triton.cdiv(num_tokens, tiling.block_m),
        triton.cdiv(num_channels, tiling.block_n),
        tiling.split_k,
    )
    launch_early(
        _small_batch_gemm, grid, x, linear.weight, linear.scales, token_scales, linear.bias, out,
        *tiles, x.stride(0), num_tokens, in_features, out_features, *fp8.scale_layout(linear),
        num_terms, gated, tiling.block_m, tiling.block_n, tiling.block_k, wait_first, overlap,
        num_stages=tiling.num_stages, num_warps=tiling.num_warps,
    )  # fmt: skip
    return out.squeeze(0)


def matmul_pair(
    x: Tensor,
    quantized: fp8.Quantized | None,
    large: tuple[Linear, Tiling],
    small: tuple[Linear, Tiling],
) -> tuple[Tensor, Tensor]:
    """Runs a small, unquantized matmul beside a large one. The small result is in float32."""
    out = matmul(x, *large, quantized=quantized, wait_first=True)
    # With few stages, its programs fit on SMs that also run the large matmul.
    tiling = replace(small[1], num_stages=min(small[1].num_stages, 4))
    return out, matmul(x, small[0], tiling, dtype=torch.float32, overlap=True)


def matmul_with_lora(
    x: Tensor,
    linear: Linear,
    tiling: Tiling,
    apply_lora: LoraFn | None,
    gated: bool,
    quantized: fp8.Quantized | None = None,
) -> Tensor:
    """Runs `matmul` and adds any adapters. With split-K, they go into the first partial sum."""
    if not apply_lora:
        return matmul(x, linear, tiling, gated, quantized=quantized)
    out = matmul(x, linear, tiling, quantized=quantized, wait_first=True)
    return apply_lora(x, out, linear, gated, overlap=True)
