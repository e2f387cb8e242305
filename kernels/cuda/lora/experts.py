"""Adds LoRA adapters to the experts' matmuls, in two kernels as `linear.py` does elsewhere.

A tile of pairs comes from one expert's list, as in `matmul/expert_gemm.py`, and may mix adapters.
A program takes its tile's adapters one after another, each time with the other pairs masked, so no
pair's result depends on the rest of its tile.

Both kernels take a `plan`, which is a tuple of:

    pair_counts   [PADDED_EXPERTS]: the length of each expert's list
    sorted_pairs  [experts, num_tokens]: each expert's list of pairs
    token_rows    [num_tokens]: each token's row
    lora_indices  [rows]: each row's LoRA index
    weights       `LoraWeights.weights`
    table         `LoraWeights.table`
    lora_stride   the distance between two adapters in `weights`, in LORA_UNITs
    num_modules   the number of modules in `table`
"""

import triton
import triton.language as tl
from torch import Tensor

from headrace.kernels.cuda.launching import launch_early, wait_for_inputs
from headrace.kernels.cuda.lora.linear import BLOCK_R, LORA_UNIT, load_lora_b
from headrace.kernels.cuda.matmul.expert_gemm import PairLists, locate_tile
from headrace.kernels.cuda.pointwise import Gating, apply_gate, has_gate
from headrace.kernels.state import Linear, RowAdapters

_BLOCK_N = 128


@triton.jit
def _find_tile(
    plan, num_tokens, TOP_K: tl.constexpr, PADDED_EXPERTS: tl.constexpr, BLOCK_M: tl.constexpr
):
    """Returns this program's expert, and its pairs and their LoRA indices as [BLOCK_M, 1].

    Padding has the LoRA index -1, and a program past the last tile has nothing else.
    """
    pair_counts, sorted_pairs, token_rows, lora_indices = plan[0], plan[1], plan[2], plan[3]
    expert, first = locate_tile(pair_counts, tl.program_id(0), PADDED_EXPERTS, BLOCK_M)
    list_index = first + tl.arange(0, BLOCK_M)[:, None]
    mask = list_index < tl.load(pair_counts + expert, expert < PADDED_EXPERTS, other=0)
    pair = tl.load(sorted_pairs + expert * num_tokens + list_index, mask, other=0)
    row = tl.load(token_rows + pair // TOP_K, mask, other=0)
    return expert, pair.to(tl.int64), tl.load(lora_indices + row, mask, other=-1)


@triton.jit
def _find_matrix(plan, lora_index, module, expert, FEATURES: tl.constexpr, LORA_B: tl.constexpr):
    """Returns an adapter's rank in a module, and a pointer to one expert's `lora_a` or `lora_b`."""
    weights, table, lora_stride, num_modules = plan[4], plan[5], plan[6], plan[7]
    entry = table + 3 * (lora_index * num_modules + module)
    rank = tl.load(entry)
    stack = (lora_index - 1).to(tl.int64) * lora_stride + tl.load(entry + 1 + LORA_B)
    return rank, weights + stack * LORA_UNIT + (expert * rank).to(tl.int64) * FEATURES


@triton.jit(do_not_specialize=["first_module", "num_tokens"])
def _shrink_pairs(
    x,  # [pairs / PAIRS_PER_INPUT, IN_FEATURES]
    shrunk,  # [pairs, modules, PADDED_RANK], output
    plan,  # see the module's docstring
    first_module,  # the table's number for the first of the modules that the stack fuses
    num_tokens,
    PAIRS_PER_INPUT: tl.constexpr,  # top-k if `x` holds tokens, and 1 if it holds pairs
    IN_FEATURES: tl.constexpr,
    PADDED_RANK: tl.constexpr,  # the highest rank allowed, rounded up to a multiple of BLOCK_R
    TOP_K: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
    BLOCK_M: tl.constexpr,  # pairs per program
    BLOCK_K: tl.constexpr,  # input features per iteration
    USE_PDL: tl.constexpr,
):
    """Computes `x @ lora_a.T` for each pair. The grid is (a bound on tiles of pairs, modules)."""
    wait_for_inputs(USE_PDL)
    expert, pair, pair_lora = _find_tile(plan, num_tokens, TOP_K, PADDED_EXPERTS, BLOCK_M)
    module, r = tl.program_id(1), tl.arange(0, BLOCK_R)[None, :]
    x_ptrs = x + pair // PAIRS_PER_INPUT * IN_FEATURES
    shrunk_ptrs = shrunk + (pair * tl.num_programs(1) + module) * PADDED_RANK + r
    lora_index = tl.max(pair_lora)
    while lora_index > 0:
        chosen = pair_lora == lora_index
        rank, lora_a = _find_matrix(plan, lora_index, first_module + module, expert, IN_FEATURES, 0)
        for r_start in range(0, rank, BLOCK_R):
            acc = tl.zeros((BLOCK_M, BLOCK_R), tl.float32)
            for k_start in range(0, IN_FEATURES, BLOCK_K):
                k = k_start + tl.arange(0, BLOCK_K)
                x_tile = tl.load(x_ptrs + k[None, :], chosen & (k[None, :] < IN_FEATURES), 0.0)
                mask = (r_start + r < rank) & (k[:, None] < IN_FEATURES)
                a_tile = tl.load(lora_a + (r_start + r) * IN_FEATURES + k[:, None], mask, 0.0)
                acc = tl.dot(x_tile, a_tile, acc, input_precision="ieee")
            tl.store(shrunk_ptrs + r_start, acc, chosen)
        lora_index = tl.max(tl.where(pair_lora < lora_index, pair_lora, -1))


@triton.jit
def _adapt_tile(
    base_ptrs, shrunk_ptrs, chosen, column, plan, lora_index, module, expert, SIZE: tl.constexpr
):
    """Returns one module's result plus `shrunk @ lora_b` in float32, for the chosen pairs."""
    rank, lora_b = _find_matrix(plan, lora_index, module, expert, SIZE, 1)
    acc = tl.load(base_ptrs + column, chosen & (column < SIZE), other=0.0).to(tl.float32)
    for r_start in tl.range(0, rank, BLOCK_R, num_stages=1):
        b_tile = load_lora_b(lora_b, rank, r_start, column, SIZE)
        shrunk_tile = tl.load(shrunk_ptrs + r_start, chosen, other=0.0)
        acc = tl.dot(shrunk_tile, b_tile, acc, input_precision="ieee")
    return acc


@triton.jit(do_not_specialize=["first_module", "num_tokens"])
def _expand_pairs(
    shrunk,  # [pairs, modules, PADDED_RANK]: the result of `_shrink_pairs`
    base,  # [pairs, modules, SIZE]: the result of the experts' own matmul
    out,  # [pairs, SIZE], output. Without GATING it must be `base`.
    plan,  # see the module's docstring
    first_module,
    num_tokens,
    GATING: tl.constexpr,  # if it `has_gate`, there are two modules: gate, then up
    SIZE: tl.constexpr,
    PADDED_RANK: tl.constexpr,
    TOP_K: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
    BLOCK_M: tl.constexpr,  # pairs per program
    BLOCK_N: tl.constexpr,  # columns per program
    USE_PDL: tl.constexpr,
):
    """Adds `shrunk @ lora_b` to `base`, then applies any gated activation.

    The grid is (a bound on tiles of pairs, tiles of columns).
    """
    NUM_MODULES: tl.constexpr = 2 if has_gate(GATING) else 1
    LOWEST_INDEX: tl.constexpr = 1 if GATING is None else 0  # The base model's pairs need gating.
    wait_for_inputs(USE_PDL)
    expert, pair, pair_lora = _find_tile(plan, num_tokens, TOP_K, PADDED_EXPERTS, BLOCK_M)
    column = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    base_ptrs = base + pair * (NUM_MODULES * SIZE)
    shrunk_ptrs = shrunk + pair * (NUM_MODULES * PADDED_RANK) + tl.arange(0, BLOCK_R)[None, :]
    lora_index = tl.max(pair_lora)
    while lora_index >= LOWEST_INDEX:
        chosen = pair_lora == lora_index
        result = _adapt_tile(
            base_ptrs, shrunk_ptrs, chosen, column, plan, lora_index, first_module, expert, SIZE
        )
        if NUM_MODULES == 2:
            up = _adapt_tile(
                base_ptrs + SIZE, shrunk_ptrs + PADDED_RANK, chosen, column, plan, lora_index,
                first_module + 1, expert, SIZE,
            )  # fmt: skip
            result = apply_gate(result, up, GATING)
        elif GATING is not None:
            result = apply_gate(result, result, GATING)
        tl.store(out + pair * SIZE + column, result, chosen & (column < SIZE))
        lora_index = tl.max(tl.where(pair_lora < lora_index, pair_lora, -1))


def apply_expert_lora(
    x: Tensor,
    base: Tensor,
    stack: Linear,
    gating: Gating | None,
    lists: PairLists,
    token_rows: Tensor,
    lora: RowAdapters,
    invariant: bool,
) -> Tensor:
    """Adds each pair's adapter to `base`, the ungated result of `expert_gemm`, and then gates it.

    `x` has a row for each token, or one for each pair. `base` may be overwritten.
    """
    weights, table = lora.adapters.weights, lora.adapters.table
    (num_experts, num_tokens), num_pairs = lists.pairs.shape, len(base)
    num_modules, size, in_features = len(stack.output_sizes), stack.output_sizes[0], x.shape[1]
    top_k = num_pairs // num_tokens
    has_long_lists = triton.next_power_of_2(num_tokens) * top_k > 32 * num_experts
    block_m = 64 if has_long_lists and not invariant else 16
    block_k = min(max(triton.next_power_of_2(in_features), 16), 8192 // (block_m * x.itemsize))
    max_tiles = lists.max_tiles(num_pairs, block_m)
    padded_rank = triton.cdiv(lora.adapters.max_rank, BLOCK_R.value) * BLOCK_R.value
    lora_stride = weights.stride(0) // LORA_UNIT.value
    plan = *lists, token_rows, lora.indices, weights, table, lora_stride, table.shape[1]
    tiles = padded_rank, top_k, len(lists.counts), block_m

    shrunk = weights.new_empty(num_pairs, num_modules, padded_rank)
    out = base.new_empty(num_pairs, size) if gating else base
    launch_early(
        _shrink_pairs, (max_tiles, num_modules), x, shrunk, plan, stack.first_module, num_tokens,
        num_pairs // len(x), in_features, *tiles, block_k,
    )  # fmt: skip
    launch_early(
        _expand_pairs, (max_tiles, triton.cdiv(size, _BLOCK_N)), shrunk, base, out, plan,
        stack.first_module, num_tokens, gating, size, *tiles, _BLOCK_N,
    )  # fmt: skip
    return out
