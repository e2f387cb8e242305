"""Multiplies a batch's pairs of token and expert by their experts' weights, on tensor cores.

`routing.py` sorts the pairs into one list for each expert, so that a tile needs only one expert's
weight. No result depends on the order of a list.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from headrace.kernels.cuda.launching import launch_early, wait_for_inputs
from headrace.kernels.cuda.matmul import fp8, packed_gemm, packing, unpacking
from headrace.kernels.cuda.matmul.hopper.gemm import expert_matmul
from headrace.kernels.cuda.matmul.hopper.tiles import suits_hopper
from headrace.kernels.cuda.matmul.matvec import tile_channels
from headrace.kernels.cuda.matmul.small_batch import Tiling, matmul_tile
from headrace.kernels.cuda.pointwise import Gating, apply_gate, has_gate
from headrace.kernels.state import Linear


class PairLists(NamedTuple):
    """Each expert's list of pairs."""

    counts: Tensor  # [a power of two]: the length of each list
    pairs: Tensor  # [experts, tokens]

    def max_tiles(self, num_pairs: int, block_m: int) -> int:
        """Returns a bound on the tiles, since each expert's list may end in a partly filled one."""
        return min(num_pairs, num_pairs // block_m + len(self.pairs))


@triton.jit
def locate_tile(pair_counts, tile, PADDED_EXPERTS: tl.constexpr, BLOCK_M: tl.constexpr):
    """Returns a tile's expert, and where the tile starts in that expert's list.

    Past the last tile, the expert is PADDED_EXPERTS.
    """
    tile_counts = tl.cdiv(tl.load(pair_counts + tl.arange(0, PADDED_EXPERTS)), BLOCK_M)
    is_earlier = tl.cumsum(tile_counts, 0) <= tile
    expert = tl.sum(is_earlier.to(tl.int32))
    return expert, (tile - tl.sum(tl.where(is_earlier, tile_counts, 0))) * BLOCK_M


@triton.jit(do_not_specialize=["num_tokens"])
def _grouped_gemm(
    x,  # [pairs / PAIRS_PER_INPUT, NUM_TERMS, in_features]
    weight,  # [experts, channels, in_features], or with PACKING the fields of a `packing.Packed`
    weight_scales,  # see `fp8.ScaleLayout`; or None
    token_scales,  # [pairs / PAIRS_PER_INPUT], or None
    bias,  # [experts, channels], or None
    out,  # [pairs, out_features]
    pair_counts,  # [PADDED_EXPERTS]: the length of each expert's list
    sorted_pairs,  # [experts, num_tokens]: each expert's list of pairs
    num_tokens,
    in_features,
    out_features,
    PAIRS_PER_INPUT: tl.constexpr,  # top-k if `x` holds tokens, and 1 if it holds pairs
    GATING: tl.constexpr,  # if it `has_gate`, there are 2 * out_features channels: gate, then up
    NUM_SCALES: tl.constexpr,  # This and the next three are the fields of `fp8.ScaleLayout`.
    CHANNELS_PER_SCALE: tl.constexpr,
    CHANNEL_STRIDE: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    PACKING: tl.constexpr,  # the fields of a `packing.Packing`, or None
    PADDED_EXPERTS: tl.constexpr,
    BLOCK_M: tl.constexpr,  # pairs per program
    BLOCK_N: tl.constexpr,  # channels per program
    BLOCK_K: tl.constexpr,  # input features per iteration
    SLICES: tl.constexpr,  # see `unpacking.multiply`
    USE_PDL: tl.constexpr,
):
    """Multiplies each pair's input by its expert's weight, then applies any gated activation.

    The grid is (tiles of channels, an upper bound on the tiles of pairs). One program multiplies
    BLOCK_M pairs from one expert's list by BLOCK_N channels. Programs past the last tile exit.
    """
    NUM_TERMS: tl.constexpr = 2 if NUM_SCALES else 1
    GATED: tl.constexpr = has_gate(GATING)
    wait_for_inputs(USE_PDL)
    expert, first = locate_tile(pair_counts, tl.program_id(1), PADDED_EXPERTS, BLOCK_M)
    if expert < PADDED_EXPERTS:
        pair_ptr = sorted_pairs + expert * num_tokens + first
        num_pairs = tl.load(pair_counts + expert) - first
        mask = tl.arange(0, BLOCK_M) < num_pairs
        pair = tl.load(pair_ptr + tl.arange(0, BLOCK_M), mask, other=0).to(tl.int64)
        # Each FP8 term of a pair's input is a row of `x`.
        row = tl.arange(0, BLOCK_M * NUM_TERMS)[None, :]
        x_mask = row // NUM_TERMS < num_pairs
        x_index = tl.load(pair_ptr + row // NUM_TERMS, x_mask, 0).to(tl.int64) // PAIRS_PER_INPUT
        x_ptrs = x + (x_index * NUM_TERMS + row % NUM_TERMS) * in_features
        channel, column = tile_channels(tl.program_id(0), out_features, GATED, BLOCK_N)
        channel = expert.to(tl.int64) * (2 * out_features if GATED else out_features) + channel
        scale_ptrs = None
        if NUM_SCALES:
            channel_scales = weight_scales + channel // CHANNELS_PER_SCALE * CHANNEL_STRIDE
            scale_ptrs = channel_scales, BLOCK_STRIDE, token_scales + x_index
        if PACKING is None:
            acc = matmul_tile(
                weight + channel * in_features, x_ptrs, x_mask, scale_ptrs, 0, in_features,
                in_features, NUM_SCALES, NUM_TERMS, BLOCK_K,
            )  # fmt: skip
        else:
            acc = unpacking.multiply(
                weight, channel, x_ptrs, x_mask, 0, in_features, in_features, PACKING, BLOCK_K,
                SLICES,
            )  # fmt: skip
        if bias is not None:
            acc += tl.load(bias + channel).to(tl.float32)[:, None]
        result = tl.trans(acc)
        if GATED:
            gate, up = tl.split(tl.reshape(result, (BLOCK_M, BLOCK_N // 2, 2)))
            result = apply_gate(gate, up, GATING)
        elif GATING is not None:
            result = apply_gate(result, result, GATING)
        out_ptrs = out + pair[:, None] * out_features + column[None, :]
        tl.store(out_ptrs, result, mask[:, None] & (column < out_features)[None, :])


def _choose_tiling(pairs_per_expert: int, weight: Tensor) -> Tiling:
    """Sizes a tile for twice the average list, so that most experts' weights are read only once."""
    block_m = min(max(triton.next_power_of_2(2 * pairs_per_expert), 16), 128)
    if weight.itemsize == 1:  # Each pair has two rows of input.
        if pairs_per_expert <= 4:
            return Tiling(8, block_n=64, block_k=256, split_k=1, num_stages=3)
        return Tiling(min(block_m, 64), block_n=64, block_k=128, split_k=1, num_stages=4)
    if weight.itemsize > 2:
        return Tiling(min(block_m, 32), block_n=64, block_k=32, split_k=1, num_stages=3)
    if block_m <= 32:
        return Tiling(block_m, block_n=64, block_k=128, split_k=1, num_stages=4)
    return Tiling(block_m, block_n=128, block_k=64, split_k=1, num_stages=3, num_warps=8)


def expert_gemm(
    x: Tensor,
    stack: Linear,
    lists: PairLists,
    topk_ids: Tensor,
    gating: Gating | None,
    invariant: bool,
) -> Tensor:
    """Returns [pairs, out_features]. `x` has a row for each token, or one for each pair."""
    num_experts, num_channels, in_features = stack.shape or stack.weight.shape
    num_tokens, num_pairs = lists.pairs.shape[1], len(topk_ids)
    out = x.new_empty(num_pairs, num_channels // 2 if has_gate(gating) else num_channels)
    pairs_per_expert = triton.next_power_of_2(num_tokens) * (num_pairs // num_tokens) // num_experts
    weight: object = stack.weight
    weight_format, scales, token_scales = None, None, None
    if stack.grouped:
        x = packed_gemm.in_order(x, stack, topk_ids)
        weight, weight_format = packing.kernel_arguments(stack)
        tile_pairs = max(2 * pairs_per_expert, 4)  # twice the average list, as in `_choose_tiling`
        tiling = packed_gemm.choose_tiling(tile_pairs, stack, invariant=invariant)
    else:
        tiling = _choose_tiling(pairs_per_expert, stack.weight)
        if stack.scales is not None:
            scales = stack.scales
            x, token_scales = fp8.quantize(x, fp8.allocate(x, num_terms=2))
    max_tiles = lists.max_tiles(num_pairs, tiling.block_m)
    if suits_hopper(stack):
        expert_matmul(x, stack, out, tiling, gating, lists, max_tiles)
        return out
    launch_early(
        _grouped_gemm, (triton.cdiv(num_channels, tiling.block_n), max_tiles), x, weight, scales,
        token_scales, stack.bias, out, *lists, num_tokens, in_features, out.shape[1],
        num_pairs // len(x), gating, *fp8.scale_layout(stack), weight_format, len(lists.counts),
        tiling.block_m, tiling.block_n, tiling.block_k, tiling.slices,
        num_stages=tiling.num_stages, num_warps=tiling.num_warps,
    )  # fmt: skip
    return out
