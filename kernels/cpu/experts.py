"""Computes a mixture-of-experts layer on the CPU.

A token and one of its `top_k` experts make a pair, numbered `token * top_k + choice`. The layer
routes the tokens, sorts the pairs by expert so that each expert's inputs are contiguous, runs the
experts' MLPs as two grouped matmuls, and sums each token's weighted results.
"""

import math

import torch
from torch import Tensor

from headrace.kernels.cpu.grouped.inputs import round_inputs
from headrace.kernels.cpu.grouped.tiles import tile_address
from headrace.kernels.cpu.layers import PREFETCH_BYTES, matmul_panel, operand_dtype
from headrace.kernels.cpu.lora import apply_expert_lora
from headrace.kernels.cpu.pointwise import activation_number, gate_token, gate_token_clamped
from headrace.kernels.cpu.runtime.compiler import jit
from headrace.kernels.cpu.runtime.launching import ALL_TOKENS, empty, launch
from headrace.kernels.cpu.runtime.packing import INPUT_MULTIPLE
from headrace.kernels.cpu.runtime.vectors import LANES, at, fma, load, splat, stack_alloc, store
from headrace.kernels.interface import MoeFn
from headrace.kernels.state import MIN_WEIGHT_SUM, Batch, Experts, Linear, RowAdapters

_PANELS_PER_TASK = 4


@jit
def _best(merits, taken, first, end):
    """Returns the index in a range whose merit is highest, among those that are not taken."""
    best = -1
    for index in range(first, end):
        if not taken[index] and (best < 0 or merits[index] > merits[best]):
            best = index
    return best


@jit
def _close_groups(merits, taken, num_experts, groups, top_groups, sums_two):
    """Marks as taken every expert outside the `top_groups` best groups."""
    size, group_merits, is_open = num_experts // groups, stack_alloc(groups), stack_alloc(groups)
    for group in range(groups):
        best = _best(merits, taken, group * size, (group + 1) * size)
        group_merits[group], is_open[group], taken[best] = merits[best], 0, 1
        if sums_two:
            group_merits[group] += merits[_best(merits, taken, group * size, (group + 1) * size)]
    for _ in range(top_groups):
        is_open[_best(group_merits, is_open, 0, groups)] = 1
    for expert in range(num_experts):
        taken[expert] = 1 - is_open[expert // size]


def _route(
    token,
    tokens,
    scores,  # [tokens, num_experts]
    router_bias,  # [num_experts], or None
    choice_bias,  # [num_experts], or None
    expert_scales,  # [num_experts], or None
    expert_ids,  # [tokens, top_k], output
    weights,  # [tokens, top_k], output
    num_experts,
    top_k,
    normalized,
    groups,  # This and the next are `Experts.groups`, or zero.
    top_groups,
    first_held,  # This and the next are the start and the length of `Experts.held`.
    num_held,
):
    """One task picks one token's top-k experts, and computes their routing weights.

    The ids are indices into the stacks. An expert that is not held gets `num_held`, and no weight.
    """
    merits, shares = stack_alloc(num_experts), stack_alloc(num_experts)
    taken, pairs = stack_alloc(num_experts), range(token * top_k, (token + 1) * top_k)
    for expert in range(num_experts):
        merits[expert], taken[expert] = scores[token * num_experts + expert], 0
        if router_bias is not None:
            merits[expert] += router_bias[expert]
    top, total = merits[_best(merits, taken, 0, num_experts)], 0.0
    for expert in range(num_experts):
        if choice_bias is None:
            shares[expert] = math.exp(merits[expert] - top)
            total += shares[expert]
        else:
            shares[expert], total = 1 / (1 + math.exp(-merits[expert])), 1.0
            merits[expert] = shares[expert] + choice_bias[expert]
    if groups:
        _close_groups(merits, taken, num_experts, groups, top_groups, choice_bias is not None)
    chosen_total = MIN_WEIGHT_SUM
    for pair in pairs:
        best = _best(merits, taken, 0, num_experts)
        expert_ids[pair], taken[best] = best, 1
        chosen_total += shares[best]
    for pair in pairs:
        weights[pair] = shares[expert_ids[pair]] / (chosen_total if normalized else total)
        if expert_scales is not None:
            weights[pair] *= expert_scales[expert_ids[pair]]
        expert_ids[pair] -= first_held
        if not 0 <= expert_ids[pair] < num_held:
            expert_ids[pair], weights[pair] = num_held, 0


def _sort(
    task,
    tokens,
    expert_ids,  # [pairs]
    starts,  # [num_experts + 1], output
    sorted_index,  # [pairs], output: each pair's index once sorted
    num_experts,
    top_k,
):
    """A single task sorts the pairs by expert, with a counting sort.

    Expert e's pairs get the sorted indices from `starts[e]` up to `starts[e + 1]`.
    """
    for expert in range(num_experts + 1):
        starts[expert] = 0
    for pair in range(tokens * top_k):
        sorted_index[pair] = starts[expert_ids[pair] + 1]
        starts[expert_ids[pair] + 1] += 1
    for expert in range(num_experts):
        starts[expert + 1] += starts[expert]
    for pair in range(tokens * top_k):
        sorted_index[pair] += starts[expert_ids[pair]]


def _scatter_inputs(
    pair,
    tokens,
    x,  # [tokens, hidden_size]
    sorted_index,  # [pairs]
    out,  # [pairs, padded], sorted
    top_k,
    hidden_size,
    padded,
):
    """One task copies one pair's token to the pair's sorted index, padded with zeros."""
    for column in range(0, padded, LANES):
        values = load(x, pair // top_k * hidden_size + column, hidden_size - column)
        store(out, sorted_index[pair] * padded + column, padded - column, values)


def _grouped_matmul(
    task,
    tokens,
    x,  # [pairs, in_features], sorted
    weight,  # packed, [experts, panels, ...]
    scales,  # [experts, out_features]
    bias,  # [experts, out_features]
    out,  # [pairs, out_features], sorted
    starts,  # [experts + 1]
    in_features,
    out_features,
    panels,
    panel_size,
    prefetch_distance,
    grouped_tile,
):
    """One task multiplies all of one expert's pairs by _PANELS_PER_TASK of its panels."""
    expert, panel_group = divmod(task, -(-panels // _PANELS_PER_TASK))
    if starts[expert] < starts[expert + 1]:
        for panel in range(
            panel_group * _PANELS_PER_TASK, min((panel_group + 1) * _PANELS_PER_TASK, panels)
        ):
            matmul_panel(
                panel, starts[expert], starts[expert + 1], x,
                at(weight, expert * panels * panel_size),
                at(scales, expert * out_features), at(bias, expert * out_features), out,
                in_features, out_features, out_features, panel_size, prefetch_distance,
                grouped_tile, 0,
            )  # fmt: skip


def _gate_halves(
    pair,
    tokens,
    gate_up,  # [pairs, width], where the width is 2 * size, or `size` if there is no gate
    out,  # [pairs, padded]
    width,
    size,
    padded,
    activation,
    clamped,  # [2]: the fields of a `ClampedSwiglu`, in place of `activation`; or None
):
    """One task gates one pair's up projection, and pads the result with zeros."""
    gates, pair_out = at(gate_up, pair * width), at(out, pair * padded)
    up = at(gates, width - size)
    if clamped is None:
        gate_token(gates, up, pair_out, size, activation, 0)
    else:
        gate_token_clamped(gates, up, pair_out, size, clamped[0], clamped[1])
    store(pair_out, size, padded - size, splat(0))


def _sum_choices(
    token,
    tokens,
    results,  # [pairs, hidden_size], sorted
    sorted_index,  # [pairs]
    weights,  # [pairs]
    out,  # [tokens, hidden_size]
    top_k,
    hidden_size,
):
    """One task adds up one token's expert outputs, each times its routing weight."""
    for column in range(0, hidden_size, LANES):
        total = splat(0)
        for pair in range(token * top_k, (token + 1) * top_k):
            if weights[pair] == 0:  # Its result may never have been computed.
                continue
            result = load(results, sorted_index[pair] * hidden_size + column, hidden_size - column)
            total = fma(result, splat(weights[pair]), total)
        store(out, token * hidden_size + column, hidden_size - column, total)


def plan_experts(batch: Batch, count: int, lora: RowAdapters | None = None) -> MoeFn:
    tokens = len(batch.positions)

    def grouped_matmul(x: Tensor, matrices: Linear, starts: Tensor) -> Tensor:
        assert matrices.scales is not None
        if matrices.grouped:
            x = round_inputs(x, matrices, starts, len(x) // tokens)
        weight = matrices.weight
        out_features = matrices.scales.shape[1]
        panels = weight.shape[1]
        out = empty(len(x), out_features)
        launch(
            _grouped_matmul, tokens, len(weight) * -(-panels // _PANELS_PER_TASK), ALL_TOKENS, x,
            weight, matrices.scales, matrices.bias, out, starts, x.shape[1], out_features, panels,
            weight.stride(1), PREFETCH_BYTES // weight.itemsize, tile_address(matrices),
        )  # fmt: skip
        return out

    def moe(x: Tensor, scores: Tensor, experts: Experts) -> Tensor:
        top_k, hidden_size, held = experts.top_k, x.shape[1], experts.held or range(count)

        def new_operand(columns: int) -> Tensor:
            dtype = operand_dtype(experts.down.weight.dtype)
            return empty(tokens * top_k, columns + -columns % INPUT_MULTIPLE, dtype=dtype)

        expert_ids, sorted_index = (empty(tokens, top_k, dtype=torch.int32) for _ in range(2))
        starts, weights = empty(count + 1, dtype=torch.int32), empty(tokens, top_k)

        def multiply(x: Tensor, in_features: int, stack: Linear) -> Tensor:
            out = grouped_matmul(x, stack, starts)
            if lora:
                unpadded = x[:, :in_features]
                apply_expert_lora(unpadded, out, stack, expert_ids, sorted_index, batch, lora)
            return out

        launch(
            _route, tokens, 1, 1, scores, experts.router_bias, experts.choice_bias, experts.gains,
            expert_ids, weights, count, top_k, experts.normalized, *(experts.groups or (0, 0)),
            held.start, len(held),
        )  # fmt: skip
        launch(_sort, tokens, 1, ALL_TOKENS, expert_ids, starts, sorted_index, count, top_k)
        inputs = new_operand(hidden_size)
        launch(
            _scatter_inputs,
            tokens,
            top_k,
            1,
            x,
            sorted_index,
            inputs,
            top_k,
            hidden_size,
            inputs.shape[1],
        )
        gate_up = multiply(inputs, hidden_size, experts.gate_up)
        width = gate_up.shape[1]
        size = width if experts.activation == "relu2" else width // 2
        intermediate = new_operand(size)
        clamped = torch.tensor(experts.clamped, dtype=torch.float32) if experts.clamped else None
        launch(
            _gate_halves, tokens, top_k, 1, gate_up, intermediate, width, size,
            intermediate.shape[1], activation_number(experts.activation), clamped,
        )  # fmt: skip
        results = multiply(intermediate, size, experts.down)
        out = empty(tokens, hidden_size)
        launch(_sum_choices, tokens, 1, 1, results, sorted_index, weights, out, top_k, hidden_size)
        return out

    return moe
