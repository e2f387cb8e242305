"""Quantizes activations for a matmul with FP8 weights. Tensor cores need both operands in FP8.

Usually each token gets one scale, and is written as one or two FP8 terms. The second term holds the
rounding error of the first, so their sum is about as exact as bfloat16. The second term doubles the
arithmetic, and is left out only where that saves time. When cuBLAS multiplies by a block-scaled
weight, a token instead gets one term, with a scale for each block of its features.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from headrace.kernels.cuda.launching import gpu, launch_early, wait_for_inputs
from headrace.kernels.state import FP8, FP8_MAX, SCALE_COLUMNS, Linear

# In a block-quantized weight, this many input features share a scale.
SCALE_BLOCK = tl.constexpr(SCALE_COLUMNS)
_FP8_MAX = tl.constexpr(FP8_MAX)
# The bits of 2 ** -90. Smaller magnitudes count as this one, so that a scale has an inverse.
_SMALLEST_BITS = tl.constexpr((127 - 90) << 23)
# Below either of these, a matmul's time goes to reading or launching, and not to arithmetic.
_MANY_TOKENS = 64
_MANY_WEIGHTS = 1 << 22


class ScaleLayout(NamedTuple):
    """Where a kernel finds a weight's scales. The scale of a channel and a block of features is at

    channel // channels_per_scale * channel_stride + block * block_stride
    """

    num_scales: int
    """For each channel: 0 if the weight is not quantized, 1 without blocks, and more with them."""
    channels_per_scale: int
    channel_stride: int
    block_stride: int


def scale_layout(linear: Linear) -> ScaleLayout:
    """Describes `linear.scales`. The channels of a stack are numbered through all its matrices."""
    if linear.scales is None or linear.grouped:
        return ScaleLayout(0, 1, 0, 0)
    *_, scale_rows, num_scales = linear.scales.shape
    channels_per_scale = linear.weight.shape[-2] // scale_rows
    return ScaleLayout(num_scales, channels_per_scale, *linear.scales.stride()[-2:])


class Quantized(NamedTuple):
    """Activations in FP8, as one matmul needs them."""

    values: Tensor  # [tokens, terms, in_features]
    scales: Tensor  # [blocks, tokens], with one block if a token has one scale


def choose_num_terms(num_tokens: int, weight: Tensor) -> int:
    """Returns how many FP8 terms each activation gets: one if the matmul is compute-bound."""
    return fewest_terms(weight) if num_tokens > _MANY_TOKENS else 2


def fewest_terms(weight: Tensor) -> int:
    """Returns how many FP8 terms each activation gets in a large batch."""
    return 1 if weight.numel() >= _MANY_WEIGHTS else 2


def allocate(x: Tensor, num_terms: int, num_blocks: int = 1) -> Quantized:
    """Returns room for `x` in FP8. With blocks, it has spare tokens up to a multiple of four."""
    num_tokens, width = x.shape[-2:]
    if num_blocks > 1:
        num_tokens += -num_tokens % 4  # cuBLAS needs each block's scales aligned to 16 bytes.
    values = x.new_empty(num_tokens, num_terms, width, dtype=FP8)
    return Quantized(values, x.new_empty(num_blocks, num_tokens, dtype=torch.float32))


@triton.jit
def _round_to_fp8(x):
    """Rounds float32 to FP8's four significant bits, by dropping 20 of its 23 mantissa bits."""
    return ((x.to(tl.int32, bitcast=True) + (1 << 19)) >> 20 << 20).to(tl.float32, bitcast=True)


@triton.jit
def _magnitude_bits(x):
    """Returns the bits of float32 `abs(x)`. They sort as the numbers do, and put NaN above all."""
    return x.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def _scale_for(largest_bits):
    """Returns the scale that takes this magnitude to the largest FP8 value. A NaN stays NaN."""
    return tl.maximum(largest_bits, _SMALLEST_BITS).to(tl.float32, bitcast=True) / _FP8_MAX


@triton.jit
def store_quantized(
    x,  # [a power of two], in float32: features of this program's token, padded with zeros
    values,  # This and the next are the fields of `Quantized`.
    scales,
    WIDTH: tl.constexpr,  # the token's number of features
    NUM_TERMS: tl.constexpr,
    BLOCKWISE: tl.constexpr,  # whether each block of features has its own scale
    start=0,  # the first feature in `x`
    scale=None,  # the token's one scale, if `x` is not the whole token
):
    """Quantizes features of one token, in a kernel whose grid starts with the tokens."""
    token = tl.program_id(0).to(tl.int64)
    column = start + tl.arange(0, x.shape[0])
    if BLOCKWISE:
        block = start // SCALE_BLOCK + tl.arange(0, x.shape[0] // SCALE_BLOCK)
        blocks = tl.reshape(x, (x.shape[0] // SCALE_BLOCK, SCALE_BLOCK))
        block_scales = _scale_for(tl.max(_magnitude_bits(blocks), 1))
        scale_ptrs = scales + block * (tl.cdiv(tl.num_programs(0), 4) * 4) + token
        tl.store(scale_ptrs, block_scales, block * SCALE_BLOCK < WIDTH)
        remainder = tl.reshape(blocks * (1 / block_scales)[:, None], x.shape)
    else:
        if scale is None:
            scale = _scale_for(tl.max(_magnitude_bits(x)))
        tl.store(scales + token, scale)
        remainder = x * (1 / scale)
    for term in tl.static_range(NUM_TERMS):
        value_ptrs = values + (token * NUM_TERMS + term) * WIDTH + column
        tl.store(value_ptrs, _round_to_fp8(remainder).to(tl.float8e4nv), column < WIDTH)
        remainder -= _round_to_fp8(remainder)


@triton.jit
def _load_piece(x, start, WIDTH: tl.constexpr, PIECE: tl.constexpr):
    """Loads PIECE features of one token in float32, with zeros beyond its end."""
    column = start + tl.arange(0, PIECE)
    return tl.load(x + column, column < WIDTH, other=0.0).to(tl.float32)


@triton.jit
def _quantize(
    x,  # [tokens, WIDTH]
    values,  # This and the next are the fields of `Quantized`.
    scales,
    x_stride,
    NUM_TERMS: tl.constexpr,
    BLOCKWISE: tl.constexpr,
    WIDTH: tl.constexpr,
    PIECE: tl.constexpr,  # features per program
    USE_PDL: tl.constexpr,
):
    """Quantizes `x`. The grid is (tokens, pieces of a token).

    If a token has one scale and several pieces, each program reads all of it to find that scale.
    """
    x += tl.program_id(0).to(tl.int64) * x_stride
    start = tl.program_id(1) * PIECE
    # The next matmul's programs would otherwise start during the previous matmul, and be placed
    # unevenly on whichever SMs had room.
    wait_for_inputs(USE_PDL, WAIT_FIRST=True)
    piece = _load_piece(x, start, WIDTH, PIECE)
    scale = None
    if PIECE < WIDTH and not BLOCKWISE:
        largest = tl.zeros((PIECE,), tl.int32)
        for other in tl.static_range(0, WIDTH, PIECE):
            largest = tl.maximum(largest, _magnitude_bits(_load_piece(x, other, WIDTH, PIECE)))
        scale = _scale_for(tl.max(largest))
    store_quantized(piece, values, scales, WIDTH, NUM_TERMS, BLOCKWISE, start, scale)


def _choose_piece(num_tokens: int, width: int, blockwise: bool) -> tuple[int, int]:
    """Returns the features per program of `_quantize`, and the number of warps.

    A few wide tokens would keep only a few SMs busy, so they are cut into pieces of at least
    4,096 features, up to about 256 in all.
    """
    padded_width = triton.next_power_of_2(width)
    if blockwise:
        return min(padded_width, 2048), 4
    piece = min(max(padded_width * triton.next_power_of_2(num_tokens) // 256, 4096), padded_width)
    return piece, min(max(piece // 256, 4), 16)


def quantize(x: Tensor, out: Quantized) -> Quantized:
    """Writes `x` to `out`, which came from `allocate`, and returns `out`."""
    num_tokens, width = x.shape
    blockwise = len(out.scales) > 1
    piece, num_warps = _choose_piece(num_tokens, width, blockwise)
    launch_early(
        _quantize, (num_tokens, triton.cdiv(width, piece)), x, *out, x.stride(0),
        out.values.shape[1], blockwise, width, piece, num_warps=num_warps,
    )  # fmt: skip
    return out


def suits_cublas(num_tokens: int, dtype: torch.dtype, linear: Linear) -> bool:
    """Returns whether `cublas_matmul` can take such operands, and one FP8 term is enough."""
    if scale_layout(linear).num_scales > 1 and not (_cublas_has_blocks() and linear.bias is None):
        return False
    return (
        all(size % 128 == 0 for size in linear.weight.shape)
        and dtype == torch.bfloat16
        and choose_num_terms(num_tokens, linear.weight) == 1
    )


def _cublas_has_blocks() -> bool:
    """Returns whether cuBLAS takes float32 block scales. It does on Hopper, from CUDA 12.9."""
    cuda_version = tuple(map(int, (torch.version.cuda or "0").split(".")))
    return gpu().is_hopper and cuda_version >= (12, 9)


def cublas_matmul(x: Quantized, linear: Linear) -> Tensor:
    """Multiplies by the FP8 weight with cuBLAS. Returns bfloat16, with any spare tokens of `x`."""
    assert linear.scales is not None
    if len(x.scales) > 1:
        return torch._scaled_mm(
            x.values[:, 0], linear.weight.T, x.scales.T, linear.scales.T, out_dtype=torch.bfloat16
        )
    fast_accum = linear.bias is None  # With a bias, cuBLAS has no fast kernel for some shapes.
    return torch._scaled_mm(
        x.values[:, 0], linear.weight.T, x.scales.view(-1, 1), linear.scales.view(1, -1),
        linear.bias, out_dtype=torch.bfloat16, use_fast_accum=fast_accum,
    )  # fmt: skip
