"""Runs a mixture-of-experts layer: top-k routing, two grouped matmuls and a weighted sum.

A "pair" is a token with one of its top-k experts, and has the index `token * top_k + choice`.
Routing sorts the pairs into one list for each expert, so that a tile of the grouped matmul needs
only one expert's weight. Pairs enter a list in any order, and no result depends on that order.
In a step of one token, `expert_matvec.py` takes the place of the grouped matmuls.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from headrace.kernels.cuda.launching import launch_early, wait_for_inputs
from headrace.kernels.cuda.matmul import fp8
from headrace.kernels.cuda.matmul.expert_matvec import expert_matvec
from headrace.kernels.cuda.matmul.matvec import tile_channels
from headrace.kernels.cuda.matmul.small_batch import Tiling, matmul_tile
from headrace.kernels.cuda.pointwise import activate
from headrace.kernels.interface import MoeFn
from headrace.kernels.state import Activation, Batch, Experts, Linear

# Near the lowest finite float32. It stands in for NaN and -inf, since -inf marks a taken expert.
_MIN_SCORE = tl.constexpr(-3e38)


@triton.jit
def _route(
    scores,  # [tokens, NUM_EXPERTS]: the router's logits
    expert_scales,  # [NUM_EXPERTS]: a factor for each expert's routing weight; or None
    pair_counts,  # [PADDED_EXPERTS]: the length of each expert's list, zero on entry; or None
    sorted_pairs,  # [NUM_EXPERTS, tokens], output: each expert's list of pairs; or None
    topk_ids,  # [tokens, TOP_K], output in place of the lists; or None
    topk_weights,  # [tokens, TOP_K], output
    RENORMALIZE: tl.constexpr,  # whether the softmax covers only the top-k experts
    TOP_K: tl.constexpr,
    NUM_EXPERTS: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
    USE_PDL: tl.constexpr,
):
    """Picks each token's top-k experts, and appends the pairs to those experts' lists.

    Each program takes one token. Ties go to the expert with the lower index.
    """
    token = tl.program_id(0)
    expert = tl.arange(0, PADDED_EXPERTS)
    wait_for_inputs(USE_PDL)
    score = tl.load(scores + token * NUM_EXPERTS + expert, expert < NUM_EXPERTS, float("-inf"))
    # Even with NaN scores, the choices must be real and distinct experts, or a list would overflow.
    remaining = tl.where(
        expert < NUM_EXPERTS, tl.where(score > _MIN_SCORE, score, _MIN_SCORE), float("-inf")
    )
    rank = tl.full((PADDED_EXPERTS,), -1, tl.int32)
    for choice in tl.static_range(TOP_K):
        best = expert == tl.min(tl.where(remaining == tl.max(remaining), expert, PADDED_EXPERTS))
        rank = tl.where(best, choice, rank)
        remaining = tl.where(best, float("-inf"), remaining)
    chosen = rank >= 0
    pair = token * TOP_K + rank
    if topk_ids is None:
        list_index = tl.atomic_add(pair_counts + expert, 1, chosen, sem="relaxed")
    weight = tl.exp(score - tl.max(score))
    weight /= tl.sum(tl.where(chosen, weight, 0.0) if RENORMALIZE else weight)
    if expert_scales is not None:
        weight *= tl.load(expert_scales + expert, chosen, other=0.0)
    tl.store(topk_weights + pair, weight, chosen)
    if topk_ids is not None:
        tl.store(topk_ids + pair, expert, chosen)
    else:
        tl.store(sorted_pairs + expert * tl.num_programs(0) + list_index, pair, chosen)


@triton.jit(do_not_specialize=["num_tokens"])
def _grouped_gemm(
    x,  # [pairs / PAIRS_PER_INPUT, NUM_TERMS, in_features]
    weight,  # [experts, channels, in_features]
    weight_scales,  # see `fp8.ScaleLayout`; or None
    token_scales,  # [pairs / PAIRS_PER_INPUT], or None
    out,  # [pairs, out_features]
    pair_counts,  # [PADDED_EXPERTS]: the length of each expert's list
    sorted_pairs,  # [experts, num_tokens]: each expert's list of pairs
    num_tokens,
    in_features,
    out_features,
    PAIRS_PER_INPUT: tl.constexpr,  # top-k if `x` holds tokens, and 1 if it holds pairs
    ACTIVATION: tl.constexpr,  # unless None, there are 2 * out_features channels: gate, then up
    NUM_SCALES: tl.constexpr,  # This and the next three are the fields of `fp8.ScaleLayout`.
    CHANNELS_PER_SCALE: tl.constexpr,
    CHANNEL_STRIDE: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
    BLOCK_M: tl.constexpr,  # pairs per program
    BLOCK_N: tl.constexpr,  # channels per program
    BLOCK_K: tl.constexpr,  # input features per iteration
    USE_PDL: tl.constexpr,
):
    """Multiplies each pair's input by its expert's weight, then applies any gated activation.

    The grid is (tiles of channels, an upper bound on the tiles of pairs). One program multiplies
    BLOCK_M pairs from one expert's list by BLOCK_N channels. Programs past the last tile exit.
    """
    NUM_TERMS: tl.constexpr = 2 if NUM_SCALES else 1
    GATED: tl.constexpr = ACTIVATION is not None
    wait_for_inputs(USE_PDL)
    tile_counts = tl.cdiv(tl.load(pair_counts + tl.arange(0, PADDED_EXPERTS)), BLOCK_M)
    is_earlier = tl.cumsum(tile_counts, 0) <= tl.program_id(1)
    expert = tl.sum(is_earlier.to(tl.int32))
    if expert < PADDED_EXPERTS:
        first = (tl.program_id(1) - tl.sum(tl.where(is_earlier, tile_counts, 0))) * BLOCK_M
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
        acc = matmul_tile(
            weight + channel * in_features, x_ptrs, x_mask, scale_ptrs, 0, in_features, in_features,
            NUM_SCALES, NUM_TERMS, BLOCK_K,
        )  # fmt: skip
        result = tl.trans(acc)
        if GATED:
            gate, up = tl.split(tl.reshape(result, (BLOCK_M, BLOCK_N // 2, 2)))
            result = activate(gate, ACTIVATION) * up
        out_ptrs = out + pair[:, None] * out_features + column[None, :]
        tl.store(out_ptrs, result, mask[:, None] & (column < out_features)[None, :])


@triton.jit
def _sum_experts(
    expert_outputs,  # [tokens, TOP_K, HIDDEN_SIZE]
    topk_weights,  # [tokens, TOP_K]
    out,  # [tokens, HIDDEN_SIZE]
    pair_counts,  # [PADDED_EXPERTS]: the first program clears it for the next layer
    TOP_K: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
    HIDDEN_SIZE: tl.constexpr,
    BLOCK_N: tl.constexpr,  # columns per program
    USE_PDL: tl.constexpr,
):
    """Sums each token's expert outputs by their weights. The grid is (tokens, tiles of columns)."""
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    wait_for_inputs(USE_PDL)
    acc = tl.zeros((BLOCK_N,), tl.float32)
    for choice in tl.static_range(TOP_K):
        pair = token * TOP_K + choice
        output = tl.load(expert_outputs + pair * HIDDEN_SIZE + column, column < HIDDEN_SIZE, 0.0)
        acc += output.to(tl.float32) * tl.load(topk_weights + pair)
    tl.store(out + token * HIDDEN_SIZE + column, acc, column < HIDDEN_SIZE)
    if token + tl.program_id(1) == 0:
        tl.store(pair_counts + tl.arange(0, PADDED_EXPERTS), 0)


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
    return Tiling(block_m, block_n=128, block_k=64, split_k=1, num_stages=3)


def plan_experts(batch: Batch, count: int, invariant: bool = False) -> MoeFn:
    """Allocates the lists for `count` experts, and returns the function that runs one layer.

    If `invariant`, a token alone takes the same kernels as a token in a batch.
    """
    num_tokens = len(batch.positions)
    padded_experts = triton.next_power_of_2(count)
    pair_counts = batch.positions.new_zeros(padded_experts)
    sorted_pairs = batch.positions.new_empty(count, num_tokens)

    def grouped_matmul(
        x: Tensor, stack: Linear, top_k: int, activation: Activation | None
    ) -> Tensor:
        _, num_channels, in_features = stack.weight.shape
        out_features = num_channels // 2 if activation else num_channels
        num_pairs = num_tokens * top_k
        tiling = _choose_tiling(triton.next_power_of_2(num_tokens) * top_k // count, stack.weight)
        out = x.new_empty(num_pairs, out_features)
        # Each expert's list may end in a partly filled tile.
        max_tiles = min(num_pairs, num_pairs // tiling.block_m + count)
        grid = triton.cdiv(num_channels, tiling.block_n), max_tiles
        token_scales = None
        if stack.scales is not None:
            x, token_scales = fp8.quantize(x, fp8.allocate(x, num_terms=2))
        launch_early(
            _grouped_gemm, grid, x, stack.weight, stack.scales, token_scales, out, pair_counts,
            sorted_pairs, num_tokens, in_features, out_features, num_pairs // len(x), activation,
            *fp8.scale_layout(stack), padded_experts, tiling.block_m, tiling.block_n,
            tiling.block_k, num_stages=tiling.num_stages, num_warps=tiling.block_n // 16,
        )  # fmt: skip
        return out

    def moe(x: Tensor, scores: Tensor, experts: Experts) -> Tensor:
        biases = experts.router_bias, experts.gate_up.bias, experts.down.bias
        if experts.clamped or any(bias is not None for bias in biases):
            raise NotImplementedError("biased or clamped experts are not supported on a GPU")
        top_k, hidden_size = experts.top_k, x.shape[1]
        topk_weights = scores.new_empty(num_tokens, top_k)

        def route(*outputs: Tensor | None) -> None:
            launch_early(
                _route, (num_tokens,), scores, experts.gains, *outputs, topk_weights,
                experts.normalized, top_k, count, padded_experts, num_warps=1,
            )  # fmt: skip

        if num_tokens == 1 and not invariant:
            topk_ids = pair_counts.new_empty(top_k)
            route(None, None, topk_ids)
            intermediate = expert_matvec(x, experts.gate_up, topk_ids, experts.activation)
            expert_outputs = expert_matvec(intermediate, experts.down, topk_ids, None)
        else:
            route(pair_counts, sorted_pairs, None)
            intermediate = grouped_matmul(x, experts.gate_up, top_k, experts.activation)
            expert_outputs = grouped_matmul(intermediate, experts.down, top_k, None)
        out = torch.empty_like(x)
        launch_early(
            _sum_experts, (num_tokens, triton.cdiv(hidden_size, 512)), expert_outputs, topk_weights,
            out, pair_counts, top_k, padded_experts, hidden_size, 512,
        )  # fmt: skip
        return out

    return moe
