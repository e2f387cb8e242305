"""Chooses each token's experts from the router's logits, and gives each choice its weight."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from headrace.kernels.cuda.launching import launch_early, wait_for_inputs
from headrace.kernels.cuda.matmul.expert_gemm import PairLists
from headrace.kernels.state import MIN_WEIGHT_SUM, Experts

_TAKEN = tl.constexpr(-(2**31))  # It is below every score's sort key.
_MIN_WEIGHT_SUM = tl.constexpr(MIN_WEIGHT_SUM)


@triton.jit
def _sort_keys(scores):
    """Returns integers in the order of `scores`, with NaN as -inf.

    A warp finds the largest of its integers in one instruction, but needs five rounds for floats.
    """
    bits = tl.where(scores == scores, scores, float("-inf")).to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)


@triton.jit
def _in_best_groups(
    merit,  # [groups, experts in each], padded with -inf
    GROUPS: tl.constexpr,  # an `Experts.groups`
    SUMS_TWO: tl.constexpr,  # whether a group's merit is that of its best two experts, or of one
):
    """Returns whether each expert is in one of the best groups. Ties go to the lower index."""
    group, member = tl.arange(0, merit.shape[0]), tl.arange(0, merit.shape[1])[None, :]
    group_merit = tl.max(merit, 1)
    if SUMS_TWO:
        best = tl.min(tl.where(merit == group_merit[:, None], member, merit.shape[1]), 1)
        group_merit += tl.max(tl.where(member == best[:, None], float("-inf"), merit), 1)
    key = tl.where(group < GROUPS[0], _sort_keys(group_merit), _TAKEN)
    wins_tie = (key[None, :] == key[:, None]) & (group[None, :] < group[:, None])
    place = tl.sum(((key[None, :] > key[:, None]) | wins_tie).to(tl.int32), 1)
    return tl.broadcast_to(place[:, None] < GROUPS[1], merit.shape)


@triton.jit
def _route(
    scores,  # [tokens, NUM_EXPERTS]: the router's logits
    score_bias,  # [NUM_EXPERTS], or None
    choice_bias,  # [NUM_EXPERTS], or None; see `Experts`
    expert_scales,  # [NUM_EXPERTS]: a factor for each expert's routing weight; or None
    pair_counts,  # [NUM_EXPERTS]: the length of each expert's list, zero on entry; or None
    sorted_pairs,  # [NUM_EXPERTS, tokens], output: each expert's list of pairs; or None
    topk_ids,  # [tokens, TOP_K], output
    topk_weights,  # [tokens, TOP_K], output
    RENORMALIZE: tl.constexpr,  # whether a token's top-k weights are rescaled to add up to one
    GROUPS: tl.constexpr,  # an `Experts.groups`, or None
    PADDED_GROUP: tl.constexpr,  # the experts in a group, or None
    HELD: tl.constexpr,  # the bounds of `Experts.held`, or None
    TOP_K: tl.constexpr,
    NUM_EXPERTS: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
    USE_PDL: tl.constexpr,
):
    """Picks each token's top-k experts, and appends the pairs to those experts' lists.

    Each program takes one token. Ties go to the expert with the lower index. A pair whose
    expert is not HELD joins no list, and gets the id 0 and the weight 0.
    """
    token = tl.program_id(0)
    expert = tl.arange(0, PADDED_EXPERTS)
    if GROUPS is not None:  # Each group is padded by itself.
        GROUP_SIZE: tl.constexpr = NUM_EXPERTS // GROUPS[0]
        member = expert % PADDED_GROUP
        expert = expert // PADDED_GROUP * GROUP_SIZE + member
        expert = tl.where(member < GROUP_SIZE, expert, NUM_EXPERTS)
    wait_for_inputs(USE_PDL)
    score = tl.load(scores + token * NUM_EXPERTS + expert, expert < NUM_EXPERTS, float("-inf"))
    if score_bias is not None:
        score += tl.load(score_bias + expert, expert < NUM_EXPERTS, 0.0)
    merit = score
    if choice_bias is not None:
        merit = tl.sigmoid(score) + tl.load(choice_bias + expert, expert < NUM_EXPERTS, 0.0)
    # Even with NaN scores, the choices must be real and distinct experts, or a list would overflow.
    remaining = tl.where(expert < NUM_EXPERTS, _sort_keys(merit), _TAKEN)
    if GROUPS is not None:
        merit = tl.where(expert < NUM_EXPERTS, merit, float("-inf"))
        by_group = tl.reshape(merit, (PADDED_EXPERTS // PADDED_GROUP, PADDED_GROUP))
        is_open = _in_best_groups(by_group, GROUPS, choice_bias is not None)
        remaining = tl.where(tl.reshape(is_open, (PADDED_EXPERTS,)), remaining, _TAKEN)
    rank = tl.full((PADDED_EXPERTS,), -1, tl.int32)
    for choice in tl.static_range(TOP_K):
        best = expert == tl.min(tl.where(remaining == tl.max(remaining), expert, PADDED_EXPERTS))
        rank = tl.where(best, choice, rank)
        remaining = tl.where(best, _TAKEN, remaining)
    chosen = rank >= 0
    pair = token * TOP_K + rank
    listed, in_stack = chosen, expert
    if HELD is not None:
        listed = chosen & (expert >= HELD[0]) & (expert < HELD[1])
        in_stack = tl.where(listed, expert - HELD[0], 0)
    if pair_counts is not None:
        list_index = tl.atomic_add(pair_counts + in_stack, 1, listed, sem="relaxed")
    if choice_bias is None:
        weight = tl.exp(score - tl.max(score))
        weight /= tl.sum(tl.where(chosen, weight, 0.0) if RENORMALIZE else weight)
    else:
        weight = tl.sigmoid(score)
        if RENORMALIZE:
            weight /= tl.sum(tl.where(chosen, weight, 0.0)) + _MIN_WEIGHT_SUM
    if expert_scales is not None:
        weight *= tl.load(expert_scales + expert, chosen, other=0.0)
    if HELD is not None:
        weight = tl.where(listed, weight, 0.0)
    tl.store(topk_weights + pair, weight, chosen)
    tl.store(topk_ids + pair, in_stack, chosen)
    if pair_counts is not None:
        tl.store(sorted_pairs + in_stack * tl.num_programs(0) + list_index, pair, listed)


def route(scores: Tensor, experts: Experts, lists: PairLists | None) -> tuple[Tensor, Tensor]:
    """Returns each pair's expert and its weight, and appends the pairs to any `lists`."""
    num_tokens, num_experts = scores.shape
    topk_ids = scores.new_empty(num_tokens * experts.top_k, dtype=torch.int32)
    topk_weights = scores.new_empty(num_tokens, experts.top_k)
    padded_experts, padded_group = triton.next_power_of_2(num_experts), None
    if groups := experts.groups:
        padded_group = triton.next_power_of_2(num_experts // groups[0])
        padded_experts = triton.next_power_of_2(groups[0]) * padded_group
    held = experts.held and (experts.held.start, experts.held.stop)
    launch_early(
        _route, (num_tokens,), scores, experts.router_bias, experts.choice_bias, experts.gains,
        *(lists or (None, None)), topk_ids, topk_weights, experts.normalized, groups, padded_group,
        held, experts.top_k, num_experts, padded_experts, num_warps=1,
    )  # fmt: skip
    return topk_ids, topk_weights
