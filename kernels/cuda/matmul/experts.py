"""Runs a mixture-of-experts layer: top-k routing, two grouped matmuls and a weighted sum.

A "pair" is a token with one of its top-k experts, and has the index `token * top_k + choice`.
`routing.py` sorts the pairs into one list for each expert, in any order, for the grouped matmuls in
`expert_gemm.py`. In a step of one token, `expert_matvec.py` or `hopper/packed_matvec.py` takes
their place, unless neither reads the format, the step has adapters, or other ranks hold some of the
experts.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from headrace.kernels.cuda.launching import launch_early, wait_for_inputs
from headrace.kernels.cuda.lora.experts import apply_expert_lora
from headrace.kernels.cuda.matmul.expert_gemm import PairLists, expert_gemm
from headrace.kernels.cuda.matmul.expert_matvec import expert_matvec
from headrace.kernels.cuda.matmul.hopper.packed_matvec import packed_matvec
from headrace.kernels.cuda.matmul.hopper.tiles import suits_hopper
from headrace.kernels.cuda.matmul.routing import route
from headrace.kernels.cuda.pointwise import Gating
from headrace.kernels.interface import MoeFn
from headrace.kernels.state import Batch, Experts, Linear, RowAdapters


@triton.jit
def _sum_experts(
    expert_outputs,  # [tokens, TOP_K, HIDDEN_SIZE]
    topk_weights,  # [tokens, TOP_K]
    out,  # [tokens, HIDDEN_SIZE]
    pair_counts,  # [PADDED_EXPERTS]: the first program clears it for the next layer
    SKIPS: tl.constexpr,  # whether an output whose weight is zero may never have been written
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
        weight = tl.load(topk_weights + pair)
        if SKIPS:
            output = tl.where(weight == 0, 0.0, output)
        acc += output.to(tl.float32) * weight
    tl.store(out + token * HIDDEN_SIZE + column, acc, column < HIDDEN_SIZE)
    if token + tl.program_id(1) == 0:
        tl.store(pair_counts + tl.arange(0, PADDED_EXPERTS), 0)


def plan_experts(
    batch: Batch, count: int, lora: RowAdapters | None = None, invariant: bool = False
) -> MoeFn:
    """Allocates the lists for `count` experts, and returns the function that runs one layer.

    If `invariant`, a token alone takes the same kernels as a token in a batch.
    """
    num_tokens = len(batch.positions)
    padded_experts = triton.next_power_of_2(count)
    lists = PairLists(
        batch.positions.new_zeros(padded_experts), batch.positions.new_empty(count, num_tokens)
    )

    def moe(x: Tensor, scores: Tensor, experts: Experts) -> Tensor:
        top_k, hidden_size = experts.top_k, x.shape[1]
        stacks = experts.gate_up, experts.down
        has_matvec = all(map(suits_hopper, stacks)) or not any(stack.grouped for stack in stacks)
        use_lists = num_tokens > 1 or invariant or not has_matvec or lora or experts.held
        topk_ids, topk_weights = route(scores, experts, lists if use_lists else None)

        def multiply(x: Tensor, stack: Linear, gating: Gating | None) -> Tensor:
            if lora:
                base = expert_gemm(x, stack, lists, topk_ids, None, invariant)
                rows = batch.token_rows
                return apply_expert_lora(x, base, stack, gating, lists, rows, lora, invariant)
            if use_lists:
                return expert_gemm(x, stack, lists, topk_ids, gating, invariant)
            if stack.grouped:
                return packed_matvec(x, stack, gating, experts=topk_ids)[0]
            return expert_matvec(x, stack, topk_ids, gating)

        gating = ("clamped", *experts.clamped) if experts.clamped else (experts.activation,)
        expert_outputs = multiply(multiply(x, experts.gate_up, gating), experts.down, None)
        out = torch.empty_like(x)
        launch_early(
            _sum_experts, (num_tokens, triton.cdiv(hidden_size, 512)), expert_outputs, topk_weights,
            out, lists.counts, bool(experts.held), top_k, padded_experts, hidden_size, 512,
        )  # fmt: skip
        return out

    return moe
