"""Chooses each token's experts from the router's logits, and gives each choice its weight."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from headrace.kernels.cuda.launching import launch_early, wait_for_inputs
from headrace.kernels.cuda.matmul.expert_gemm import PairLists
from headrace.kernels.state import Experts

_TAKEN = tl.constexpr(-(2**31))  # It is below every score's sort key.


@triton.jit
def _sort_keys(scores):
    """Returns integers in the order of `scores`, with NaN as -inf.

    A warp finds the largest of its integers in one instruction, but needs five rounds for floats.
    """
    bits = tl.where(scores == scores, scores, float("-inf")).to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)


@triton.jit
def _route(
    scores,  # [tokens, NUM_EXPERTS]: the router's logits
    score_bias,  # [NUM_EXPERTS], or None
    expert_scales,  # [NUM_EXPERTS]: a factor for each expert's routing weight; or None
    pair_counts,  # [PADDED_EXPERTS]: the length of each expert's list, zero on entry; or None
    sorted_pairs,  # [NUM_EXPERTS, tokens], output: each expert's list of pairs; or None
    topk_ids,  # [tokens, TOP_K], output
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
    if score_bias is not None:
        score += tl.load(score_bias + expert, expert < NUM_EXPERTS, 0.0)
    # Even with NaN scores, the choices must be real and distinct experts, or a list would overflow.
    remaining = tl.where(expert < NUM_EXPERTS, _sort_keys(score), _TAKEN)
    rank = tl.full((PADDED_EXPERTS,), -1, tl.int32)
    for choice in tl.static_range(TOP_K):
        best = expert == tl.min(tl.where(remaining == tl.max(remaining), expert, PADDED_EXPERTS))
        rank = tl.where(best, choice, rank)
        remaining = tl.where(best, _TAKEN, remaining)
    chosen = rank >= 0
    pair = token * TOP_K + rank
    if pair_counts is not None:
        list_index = tl.atomic_add(pair_counts + expert, 1, chosen, sem="relaxed")
    weight = tl.exp(score - tl.max(score))
    weight /= tl.sum(tl.where(chosen, weight, 0.0) if RENORMALIZE else weight)
    if expert_scales is not None:
        weight *= tl.load(expert_scales + expert, chosen, other=0.0)
    tl.store(topk_weights + pair, weight, chosen)
    tl.store(topk_ids + pair, expert, chosen)
    if pair_counts is not None:
        tl.store(sorted_pairs + expert * tl.num_programs(0) + list_index, pair, chosen)


def route(scores: Tensor, experts: Experts, lists: PairLists | None) -> tuple[Tensor, Tensor]:
    """Returns each pair's expert and its weight, and appends the pairs to any `lists`."""
    num_tokens, num_experts = scores.shape
    topk_ids = scores.new_empty(num_tokens * experts.top_k, dtype=torch.int32)
    topk_weights = scores.new_empty(num_tokens, experts.top_k)
    launch_early(
        _route, (num_tokens,), scores, experts.router_bias, experts.gains, *(lists or (None, None)),
        topk_ids, topk_weights, experts.normalized, experts.top_k, num_experts,
        triton.next_power_of_2(num_experts), num_warps=1,
    )  # fmt: skip
    return topk_ids, topk_weights
