"""Adds each token's LoRA adapter to a matmul's result on the CPU.

A token is multiplied by `lora_a`, which shrinks it to the adapter's rank, and then by `lora_b`,
which expands it again. Each token is handled alone, so a step may mix any adapters.
"""

from torch import Tensor

from headrace.kernels.cpu.layers import operand_dtype, silu_gate
from headrace.kernels.cpu.runtime.compiler import jit
from headrace.kernels.cpu.runtime.launching import empty, launch
from headrace.kernels.cpu.runtime.vectors import (
    LANES,
    at,
    fma,
    load,
    reduce_sum,
    splat,
    stack_alloc,
    store,
)
from headrace.kernels.interface import LoraFn
from headrace.kernels.state import LORA_UNIT, Batch, Linear, LoraWeights, RowAdapters


@jit
def _shrink(x, lora_a, shrunk, rank, in_features):
    """Writes `lora_a` [rank, in_features] times `x` [in_features] to `shrunk` [rank + 1].

    It computes two sums at a time, because each step of one sum would wait for the step before.
    With an odd rank, the extra sum lands in the spare last element.
    """
    for index in range(0, rank, 2):
        first_a, second_a = (
            at(lora_a, index * in_features),
            at(lora_a, min(index + 1, rank - 1) * in_features),
        )
        left, right = splat(0), splat(0)
        for column in range(0, in_features, LANES):
            values = load(x, column, in_features - column)
            left = fma(values, load(first_a, column, in_features - column), left)
            right = fma(values, load(second_a, column, in_features - column), right)
        shrunk[index], shrunk[index + 1] = reduce_sum(left), reduce_sum(right)


@jit
def _expand(shrunk, lora_b, out, rank, out_features):
    """Adds `shrunk` [rank] times `lora_b` [rank, out_features] to `out` [out_features]."""
    for column in range(0, out_features, LANES):
        sums = splat(0)
        for index in range(rank):
            sums = fma(
                splat(shrunk[index]),
                load(lora_b, index * out_features + column, out_features - column),
                sums,
            )
        store(out, column, out_features - column, load(out, column, out_features - column) + sums)


def _apply_lora(
    token,
    tokens,
    x,  # [tokens, in_features], with x_stride between tokens
    out,  # [tokens, size0 + size1 + size2 + size3], added to in place
    gated_out,  # [tokens, size0], or None
    token_rows,  # [tokens]
    lora_indices,  # [rows]
    weights,  # [max_loras, adapter_stride]
    table,  # [1 + max_loras, modules, 3]: the rank, and where lora_a and lora_b start
    adapter_stride,
    modules,
    max_rank,
    x_stride,
    in_features,
    first_module,
    size0,  # the out_features of up to four fused modules; zero for those not there
    size1,
    size2,
    size3,
):
    """One task adds one token's adapter to each module, then writes SwiGLU to `gated_out`."""
    lora_index, shrunk = lora_indices[token_rows[token]], stack_alloc(max_rank + 1)
    entry, adapter = (
        at(table, 3 * (lora_index * modules + first_module)),
        at(weights, (lora_index - 1) * adapter_stride),
    )
    token_out = module_out = at(out, token * (size0 + size1 + size2 + size3))
    for out_features in (size0, size1, size2, size3):
        if out_features and entry[0]:
            lora_a, lora_b = at(adapter, entry[1] * LORA_UNIT), at(adapter, entry[2] * LORA_UNIT)
            _shrink(at(x, token * x_stride), lora_a, shrunk, entry[0], in_features)
            _expand(shrunk, lora_b, module_out, entry[0], out_features)
        entry, module_out = at(entry, 3), at(module_out, out_features)
    if gated_out is not None:
        for column in range(0, size0, LANES):
            count = size0 - column
            result = silu_gate(
                load(token_out, column, count), load(token_out, size0 + column, count)
            )
            store(gated_out, token * size0 + column, count, result)


def plan_lora(batch: Batch, lora_indices: Tensor, adapters: LoraWeights) -> LoraFn:
    weights, table = adapters.weights, adapters.table

    def apply_lora(x: Tensor, out: Tensor, linear: Linear, gated: bool) -> Tensor:
        output_sizes = (*linear.output_sizes, 0, 0, 0)[:4]  # The kernel always takes four.
        result = (
            empty(len(x), output_sizes[0], dtype=operand_dtype(weights.dtype)) if gated else None
        )
        launch(
            _apply_lora, len(x), 1, 1, x, out, result, batch.token_rows, lora_indices, weights,
            table, weights.stride(0), table.shape[1], adapters.max_rank, x.stride(0), x.shape[1],
            linear.first_module, *output_sizes,
        )  # fmt: skip
        return out if result is None else result

    return apply_lora


def _apply_expert_lora(
    pair,
    tokens,
    x,  # [pairs, in_features], sorted, with x_stride between pairs
    out,  # [pairs, fused, out_features], sorted, added to in place
    expert_ids,  # [pairs]
    sorted_index,  # [pairs]
    token_rows,  # [tokens]
    lora_indices,  # [rows]
    weights,  # This and the next four are as in `_apply_lora`.
    table,
    adapter_stride,
    modules,
    max_rank,
    top_k,
    x_stride,
    in_features,
    out_features,
    first_module,
    fused,  # how many modules the stack fuses
    num_held,  # the experts in the stack; a pair with this id is another rank's
):
    """One task adds the adapter of one pair of token and expert to each module."""
    lora_index, shrunk = lora_indices[token_rows[pair // top_k]], stack_alloc(max_rank + 1)
    adapter, index = at(weights, (lora_index - 1) * adapter_stride), sorted_index[pair]
    for module in range(fused):
        entry = at(table, 3 * (lora_index * modules + first_module + module))
        rank = entry[0]
        if rank and expert_ids[pair] < num_held:
            lora_a = at(adapter, entry[1] * LORA_UNIT + expert_ids[pair] * rank * in_features)
            lora_b = at(adapter, entry[2] * LORA_UNIT + expert_ids[pair] * rank * out_features)
            module_out = at(out, (index * fused + module) * out_features)
            _shrink(at(x, index * x_stride), lora_a, shrunk, rank, in_features)
            _expand(shrunk, lora_b, module_out, rank, out_features)


def apply_expert_lora(
    x: Tensor,
    out: Tensor,
    stack: Linear,
    expert_ids: Tensor,
    sorted_index: Tensor,
    batch: Batch,
    lora: RowAdapters,
) -> None:
    """Adds each pair's adapter to `out`, the experts' matmul of `x`; see `experts.py`."""
    (tokens, top_k), sizes = expert_ids.shape, stack.output_sizes
    weights, table = lora.adapters.weights, lora.adapters.table
    launch(
        _apply_expert_lora, tokens, top_k, 1, x, out, expert_ids, sorted_index, batch.token_rows,
        lora.indices, weights, table, weights.stride(0), table.shape[1], lora.adapters.max_rank,
        top_k, x.stride(0), x.shape[1], sizes[0], stack.first_module, len(sizes), len(stack.weight),
    )  # fmt: skip
