"""Multiplies one token by each of its top-k experts, whose weights may be in FP8.

One token needs no tensor cores, so it is never quantized, and it needs no lists of pairs.
`experts.py` routes the token before these kernels, and adds up the experts' outputs after them.
"""

import triton
import triton.language as tl
from torch import Tensor

from headrace.kernels.cuda.launching import launch_early, wait_for_inputs
from headrace.kernels.cuda.matmul import runs
from headrace.kernels.cuda.matmul.fp8 import scale_layout
from headrace.kernels.cuda.matmul.matvec import tile_channels
from headrace.kernels.cuda.pointwise import Gating, apply_gate, has_gate
from headrace.kernels.state import Linear


@triton.jit
def _expert_matvec(
    x,  # [IN_FEATURES] with GATING, and otherwise [top_k, IN_FEATURES]
    weight,  # [experts, channels, IN_FEATURES]
    scales,  # see `fp8.ScaleLayout`; or None
    bias,  # [experts, channels], or None
    topk_ids,  # [top_k]: the token's experts
    out,  # [top_k, OUT_FEATURES]
    IN_FEATURES: tl.constexpr,
    OUT_FEATURES: tl.constexpr,
    GATING: tl.constexpr,  # if it `has_gate`, there are 2 * OUT_FEATURES channels: gate, then up
    SCALES: tl.constexpr,  # an `fp8.ScaleLayout`
    BLOCK_N: tl.constexpr,  # channels per program
    BLOCK_K: tl.constexpr,  # input features per tile
    USE_PDL: tl.constexpr,
):
    """Multiplies each expert's input by its weight, then applies any gated activation.

    The grid is (tiles of channels, top_k), and one program reads its BLOCK_N channels whole.
    Without GATING, the kernel before it must be the one with GATING. That one lets it start only
    once the token is routed, so it can load its weights before it waits for its input.
    """
    GATED: tl.constexpr = has_gate(GATING)
    choice = tl.program_id(1)
    if GATING is None:
        x += choice * IN_FEATURES
    else:
        wait_for_inputs(USE_PDL, WAIT_FIRST=True)
    first_channel = tl.load(topk_ids + choice) * (2 * OUT_FEATURES if GATED else OUT_FEATURES)
    weight_ptrs, scale_ptrs = runs.channel_pointers(
        weight, scales, first_channel, IN_FEATURES, OUT_FEATURES, SCALES, GATED, BLOCK_N
    )
    tiles = runs.load_first_tiles(weight_ptrs, IN_FEATURES, BLOCK_K)
    if GATING is None:
        wait_for_inputs(USE_PDL)
    result = runs.multiply(tiles, weight_ptrs, scale_ptrs, x, IN_FEATURES, SCALES)
    channel, column = tile_channels(tl.program_id(0), OUT_FEATURES, GATED, BLOCK_N)
    if bias is not None:
        result += tl.load(bias + first_channel + channel).to(tl.float32)
    if GATED:
        gate, up = tl.split(tl.reshape(result, (BLOCK_N // 2, 2)))
        result = apply_gate(gate, up, GATING)
    elif GATING is not None:
        result = apply_gate(result, result, GATING)
    tl.store(out + choice * OUT_FEATURES + column, result, column < OUT_FEATURES)


def expert_matvec(x: Tensor, stack: Linear, topk_ids: Tensor, gating: Gating | None) -> Tensor:
    """Returns [top_k, out_features]. `x` is the token, or without gating one row each."""
    _, num_channels, in_features = stack.weight.shape
    out = x.new_empty(len(topk_ids), num_channels // 2 if has_gate(gating) else num_channels)
    block_k, num_warps = runs.choose_block_k(in_features)
    launch_early(
        _expert_matvec, (triton.cdiv(num_channels, runs.BLOCK_N), len(out)), x, stack.weight,
        stack.scales, stack.bias, topk_ids, out, in_features, out.shape[1], gating,
        (*scale_layout(stack),), runs.BLOCK_N, block_k, num_warps=num_warps,
    )  # fmt: skip
    return out
