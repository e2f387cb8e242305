"""Multiplies one token by an FP8 weight matrix, optionally fused with SwiGLU.

The kernel uses no tensor cores, so the token is never quantized; `runs.py` has its inner loop. That
loop has no time for a fused norm, as `matvec.py` has. Each program instead loads its first weights
while the norm's kernel runs, which hides that kernel's time.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from headrace.kernels.cuda.launching import launch_early, wait_for_inputs
from headrace.kernels.cuda.matmul import runs
from headrace.kernels.cuda.matmul.fp8 import scale_layout
from headrace.kernels.cuda.matmul.matvec import tile_channels
from headrace.kernels.state import Linear


@triton.jit
def _fp8_matvec(
    x,  # [IN_FEATURES]
    weight,  # [channels, IN_FEATURES], in FP8
    scales,  # see `fp8.ScaleLayout`
    bias,  # [channels], or None
    out,  # [OUT_FEATURES]
    IN_FEATURES: tl.constexpr,
    OUT_FEATURES: tl.constexpr,
    SCALES: tl.constexpr,  # an `fp8.ScaleLayout`
    GATED: tl.constexpr,  # whether there are 2 * OUT_FEATURES channels: the gate's, then up's
    BLOCK_N: tl.constexpr,  # channels per program
    BLOCK_K: tl.constexpr,  # input features per tile
    USE_PDL: tl.constexpr,
):
    """Computes `weight @ x + bias`, followed by SwiGLU if GATED.

    The grid is (tiles of channels,), and one program reads its BLOCK_N channels whole.
    """
    weight_ptrs, scale_ptrs = runs.channel_pointers(
        weight, scales, 0, IN_FEATURES, OUT_FEATURES, SCALES, GATED, BLOCK_N
    )
    tiles = runs.load_first_tiles(weight_ptrs, IN_FEATURES, BLOCK_K)
    wait_for_inputs(USE_PDL)
    result = runs.multiply(tiles, weight_ptrs, scale_ptrs, x, IN_FEATURES, SCALES)
    channel, column = tile_channels(tl.program_id(0), OUT_FEATURES, GATED, BLOCK_N)
    if bias is not None:
        result += tl.load(bias + channel).to(tl.float32)
    if GATED:
        gate, up = tl.split(tl.reshape(result, (BLOCK_N // 2, 2)))
        result = gate * tl.sigmoid(gate) * up
    tl.store(out + column, result, column < OUT_FEATURES)


def fp8_matvec(
    x: Tensor, linear: Linear, gated: bool = False, dtype: torch.dtype | None = None
) -> Tensor:
    """Returns the result for one token, [1, out_features]."""
    num_channels, in_features = linear.weight.shape
    out = x.new_empty(1, num_channels // 2 if gated else num_channels, dtype=dtype)
    block_k, num_warps = runs.choose_block_k(in_features)
    launch_early(
        _fp8_matvec, (triton.cdiv(num_channels, runs.BLOCK_N),), x, linear.weight,
        linear.scales, linear.bias, out, in_features, out.shape[1], (*scale_layout(linear),), gated,
        runs.BLOCK_N, block_k, num_warps=num_warps,
    )  # fmt: skip
    return out
