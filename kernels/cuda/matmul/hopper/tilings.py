"""Chooses the tiles of `gemm.py`, and divides an SM's registers and shared memory among them.

A warpgroup of four warps multiplies 64 channels, and a tile has one, two or three of them.
"""

from typing import NamedTuple

import triton

from headrace.kernels.cuda.launching import gpu
from headrace.kernels.cuda.matmul.packing import BLOCK
from headrace.kernels.cuda.matmul.small_batch import MAX_SPLIT_K, Tiling
from headrace.kernels.state import Linear

MAX_TOKENS = 3072  # For larger batches, it pays to dequantize the matrix for cuBLAS.
# The tokens and channels of a large batch's tiles, and the time that each takes for a product.
_LARGE_TILES = {(128, 64): 1.04, (128, 192): 1.0, (256, 128): 0.96}


class Registers(NamedTuple):
    """How many registers a thread has, by its job."""

    consumer: int
    producer: int


def registers(tiling: Tiling) -> Registers:
    """Returns the least with which the compiler still lets unpacking and multiplying overlap."""
    if tiling.block_n == 192:
        return Registers(144, 80)
    if tiling.block_m > 32:
        return Registers(216 if tiling.block_n == 64 else 232, 40)
    return Registers(120, 40) if tiling.block_n == 64 else Registers(96, 48)


def heights(tiling: Tiling) -> int:
    """Returns how many heights an expert's tile can have: `block_m`, its half, and so on to 16."""
    return max((tiling.block_m // 16).bit_length(), 1)


def programs_per_sm(block_m: int, block_n: int, linear: Linear) -> int:
    """Returns how many programs run on an SM at once."""
    if block_n == 64:
        return 3 if len(linear.shape) == 3 else 2
    return 2 if block_m <= 32 else 1


def _tiling(block_m: int, block_n: int, linear: Linear, split_k: int = 1) -> Tiling:
    """Returns a tiling with as many buffers as fit in a program's share of shared memory."""
    assert linear.grouped and linear.scales is not None
    scale_bytes = max(BLOCK.value // linear.grouped.group_size * linear.scales.itemsize, 4)
    channel_bytes = BLOCK.value // 2 + scale_bytes * (1 if linear.zero_points is None else 2)
    buffer_bytes = block_m * BLOCK.value * 2 + block_n * channel_bytes + 16
    # The GPU keeps 1 KiB for each program, and storing a result takes up to 8 KiB.
    share = (gpu().shared_bytes + 1024) // programs_per_sm(block_m, block_n, linear) - 1024
    num_stages = (share - (2048 if block_n == 64 else 8192) - 128) // buffer_bytes
    num_warps = 8 if block_n == 128 else 4
    return Tiling(block_m, block_n, BLOCK.value, split_k, num_stages, num_warps)


def large_tilings(linear: Linear) -> list[Tiling]:
    """Returns the tilings among which the exact size of a large batch decides."""
    tilings = (_tiling(block_m, block_n, linear) for block_m, block_n in _LARGE_TILES)
    return [tiling for tiling in tilings if tiling.num_stages >= 3]


def choose_tiling(num_tokens: int, linear: Linear, allow_split_k: bool) -> Tiling:
    """Returns tiles for a matrix, or for each expert of a stack."""
    rows = max(triton.next_power_of_2(num_tokens), 8)  # Warm-up compiles for each power of two.
    if len(linear.shape) == 3:
        return _tiling(min(max(rows, 16), 128), 64 if rows <= 32 else 192, linear)
    (num_channels, in_features), num_sms = linear.shape, gpu().num_sms
    num_tiles = triton.cdiv(num_channels, 64) * triton.cdiv(rows, 64)
    if num_tiles <= 2 * num_sms:
        # A short split is worth its partial sums only if SMs would otherwise be idle.
        worthwhile = max(in_features // 2048, min(num_sms // num_tiles, in_features // 512), 1)
        split_k = min(2 * num_sms // num_tiles, worthwhile, MAX_SPLIT_K) if allow_split_k else 1
        return _tiling(min(rows, 64), 64, linear, split_k)
    if rows <= 64:
        return _tiling(rows, 128 if rows <= 16 else 64, linear)

    def duration(tiling: Tiling) -> float:
        block_m, block_n = tiling.block_m, tiling.block_n
        at_once = programs_per_sm(block_m, block_n, linear)
        tiles = triton.cdiv(num_tokens, block_m) * triton.cdiv(num_channels, block_n)
        waves = int(triton.cdiv(tiles, at_once * num_sms))
        return waves * at_once * block_m * block_n * _LARGE_TILES[block_m, block_n]

    return min(large_tilings(linear), key=duration)
