"""Many tokens' product with an FP8 matrix. They are rounded to FP8 too, each by its own scale."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from headrace.kernels.cuda.launching import launch_early, wait_for_inputs
from headrace.kernels.cuda.matvec import scale_blocks
from headrace.kernels.state import FP8, FP8_MAX, Linear

_LARGEST = tl.constexpr(FP8_MAX)


def fits(x: Tensor, linear: Linear) -> bool:
    aligned = not any(side % 16 for side in linear.weight.shape)
    return aligned and scale_blocks(linear) == 1 and x.dtype == torch.bfloat16


@triton.jit
def _quantize(
    x,  # [tokens, WIDTH]
    out,
    scales,  # [tokens]
    stride,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    EARLY: tl.constexpr,
):
    token, column = tl.program_id(0).to(tl.int64), tl.arange(0, TILE)
    wait_for_inputs(EARLY)
    values = tl.load(x + token * stride + column, column < WIDTH, other=0.0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(values)) / _LARGEST, 1e-30)
    tl.store(scales + token, scale)
    tl.store(out + token * WIDTH + column, (values * (1 / scale)).to(tl.float8e4nv), column < WIDTH)


def quantize(x: Tensor) -> tuple[Tensor, Tensor]:
    (tokens, width), tile = x.shape, triton.next_power_of_2(x.shape[1])
    out, scales = x.new_empty(tokens, width, dtype=FP8), x.new_empty(tokens, 1, dtype=torch.float32)
    launch_early(
        _quantize, (tokens,), x, out, scales, x.stride(0), width, tile,
        num_warps=min(max(tile // 1024, 4), 16),
    )  # fmt: skip
    return out, scales


def product(x: Tensor, linear: Linear) -> Tensor:
    assert linear.scales is not None
    rounded, scales = quantize(x)
    return torch._scaled_mm(
        rounded, linear.weight.T, scales, linear.scales.view(1, -1), linear.bias,
        out_dtype=x.dtype, use_fast_accum=True,
    )  # fmt: skip
