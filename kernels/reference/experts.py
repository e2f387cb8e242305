"""Computes a mixture-of-experts layer in plain torch.

Each token goes through the `top_k` gated MLPs that its router scores highest, and their outputs are
summed, weighted by the softmax or the sigmoid of the scores.
"""

from functools import partial

import torch
from torch import Tensor

from headrace.kernels.interface import MoeFn
from headrace.kernels.reference.activations import gate_clamped_halves, gate_halves
from headrace.kernels.reference.layers import linear
from headrace.kernels.reference.lora import lora_for_tokens
from headrace.kernels.state import MIN_WEIGHT_SUM, Batch, Experts, RowAdapters


def plan_experts(batch: Batch, count: int, lora: RowAdapters | None = None) -> MoeFn:
    return partial(_moe, batch, lora)


def _moe(
    batch: Batch, lora: RowAdapters | None, x: Tensor, scores: Tensor, experts: Experts
) -> Tensor:
    top_experts, weights = _route(scores, experts)
    out = torch.zeros_like(x, dtype=torch.float32)
    held = experts.held or range(scores.shape[1])
    top_experts = top_experts - held.start
    for expert in top_experts.unique().tolist():
        if not 0 <= expert < len(held):
            continue
        tokens, choices = torch.where(top_experts == expert)
        apply_lora = None
        if lora:
            token_loras = lora.indices[batch.token_rows[tokens]]
            apply_lora = lora_for_tokens(token_loras, lora.adapters, expert)
        gate_up = linear(x[tokens], experts.gate_up.member(expert), apply_lora)
        if experts.clamped:
            intermediate = gate_clamped_halves(gate_up, experts.clamped)
        else:
            intermediate = gate_halves(gate_up, experts.activation)
        result = linear(intermediate, experts.down.member(expert), apply_lora)
        out[tokens] += result * weights[tokens, choices, None]
    return out.to(x.dtype)


def _route(scores: Tensor, experts: Experts) -> tuple[Tensor, Tensor]:
    """Returns each token's experts and their routing weights, both [tokens, top_k]."""
    if experts.router_bias is not None:
        scores = scores + experts.router_bias
    if experts.choice_bias is None:
        weights, merits = scores.softmax(1), scores
    else:
        weights, merits = scores.sigmoid(), scores.sigmoid() + experts.choice_bias
    if experts.groups:
        groups, top_groups = experts.groups
        by_group = merits.unflatten(1, (groups, -1))
        group_merits = by_group.topk(1 if experts.choice_bias is None else 2).values.sum(2)
        places = _best_first(group_merits).argsort(1)
        merits = by_group.masked_fill(places[..., None] >= top_groups, -torch.inf).flatten(1)
    top_experts = _best_first(merits)[:, : experts.top_k]
    weights = weights.gather(1, top_experts)
    if experts.normalized:
        weights /= weights.sum(1, keepdim=True) + MIN_WEIGHT_SUM
    if experts.gains is not None:
        weights *= experts.gains[top_experts]
    return top_experts, weights


def _best_first(merits: Tensor) -> Tensor:
    return merits.argsort(dim=1, descending=True, stable=True)
