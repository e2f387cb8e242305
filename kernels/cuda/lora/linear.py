"""Adds each token's LoRA adapter to a matmul's result, in two kernels as Punica does.

`_shrink` multiplies the input by `lora_a`, down to the adapter's rank. `_expand` multiplies that by
`lora_b` and adds it to the result. Once per step, the tokens are sorted into tiles that each have
one adapter. The base model's tokens get tiles too, at rank 0, because SwiGLU is fused into
`_expand`.

Both kernels take a `plan`, which is a tuple of:

    tile_loras    [tiles]: each tile's LoRA index, which is 0 for the base model
    tile_tokens   [tiles, BLOCK_M]: each tile's tokens, padded with -1
    weights       `LoraWeights.weights`
    table         `LoraWeights.table`
    lora_stride   the distance between two adapters in `weights`, in LORA_UNITs
    num_modules   the number of modules in `table`
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from headrace.kernels import state
from headrace.kernels.cuda.launching import (
    launch,
    launch_dependents,
    launch_early,
    prefetch,
    wait_for_inputs,
)
from headrace.kernels.interface import LoraFn
from headrace.kernels.state import Batch, Linear, LoraWeights

LORA_UNIT = tl.constexpr(state.LORA_UNIT)
BLOCK_R = tl.constexpr(16)  # ranks per iteration


@triton.jit(do_not_specialize=["num_tokens"])
def _sort_tokens(
    token_rows,  # [num_tokens]: each token's row
    lora_indices,  # [rows]: each row's LoRA index
    sorted_tokens,  # [LoRA indices, num_tokens], output: the tokens of each LoRA index, in order
    token_counts,  # [LoRA indices], output: the length of each list
    num_tokens,
    BLOCK_M: tl.constexpr,  # tokens per iteration
):
    """Lists the tokens that use each adapter. Each program takes one LoRA index."""
    lora_index = tl.program_id(0)
    count = 0
    for start in range(0, num_tokens, BLOCK_M):
        token = start + tl.arange(0, BLOCK_M)
        row = tl.load(token_rows + token, token < num_tokens, other=0)
        matches = ((tl.load(lora_indices + row) == lora_index) & (token < num_tokens)).to(tl.int32)
        list_ptrs = sorted_tokens + lora_index * num_tokens + count + tl.cumsum(matches, 0) - 1
        tl.store(list_ptrs, token, matches != 0)
        count += tl.sum(matches)
    tl.store(token_counts + lora_index, count)


@triton.jit(do_not_specialize=["num_tokens"])
def _assign_tiles(
    sorted_tokens,  # [PADDED_LORAS, num_tokens]: the tokens of each LoRA index
    token_counts,  # [PADDED_LORAS]: the length of each list
    tile_loras,  # [tiles], output
    tile_tokens,  # [tiles, BLOCK_M], output
    num_tokens,
    PADDED_LORAS: tl.constexpr,
    BLOCK_M: tl.constexpr,  # tokens per tile
):
    """Cuts the lists into tiles. Each program fills one tile, and a spare tile gets no tokens."""
    tile = tl.program_id(0)
    all_loras = tl.arange(0, PADDED_LORAS)
    tile_counts = tl.cdiv(tl.load(token_counts + all_loras), BLOCK_M)
    is_earlier = tl.cumsum(tile_counts, 0) <= tile
    lora_index = tl.sum(is_earlier.to(tl.int32))
    list_start = (tile - tl.sum(tl.where(is_earlier, tile_counts, 0))) * BLOCK_M
    list_index = list_start + tl.arange(0, BLOCK_M)
    count = tl.load(token_counts + lora_index, lora_index < PADDED_LORAS, other=0)
    token = tl.load(sorted_tokens + lora_index * num_tokens + list_index, list_index < count, -1)
    tl.store(tile_tokens + tile * BLOCK_M + tl.arange(0, BLOCK_M), token)
    tl.store(tile_loras + tile, tl.where(lora_index < PADDED_LORAS, lora_index, 0))


@triton.jit
def _find_matrix(plan, tile, module, LORA_B: tl.constexpr):
    """Returns the rank of a tile's adapter in a module, and a pointer to `lora_a` or `lora_b`."""
    tile_loras, _, weights, table, lora_stride, num_modules = plan
    lora_index = tl.load(tile_loras + tile)
    # An entry holds the rank, the offset of `lora_a` and the offset of `lora_b`.
    entry = table + 3 * (lora_index * num_modules + module)
    offset = (lora_index - 1).to(tl.int64) * lora_stride + tl.load(entry + 1 + LORA_B)
    return tl.load(entry), weights + offset * LORA_UNIT


@triton.jit(do_not_specialize=["first_module"])
def _shrink(
    x,  # [tokens, IN_FEATURES]
    partials,  # [tiles, modules, SPLIT_K, BLOCK_M, padded_rank]: scratch for the partial sums
    finished_splits,  # [tiles, modules]: counters, which are zero before and after the kernel
    shrunk,  # [tiles, modules, BLOCK_M, padded_rank], output
    plan,  # see the module's docstring
    first_module,  # the table's number for the first of the modules that are stacked in the layer
    x_stride,
    padded_rank,  # the highest rank allowed, rounded up to a multiple of BLOCK_R
    IN_FEATURES: tl.constexpr,
    SPLIT_SIZE: tl.constexpr,  # input features per program
    BLOCK_M: tl.constexpr,  # tokens per tile
    BLOCK_K: tl.constexpr,  # input features per iteration
    OVERLAP: tl.constexpr,  # whether to run beside the base matmul, without waiting for it first
    USE_PDL: tl.constexpr,
):
    """Computes `x @ lora_a.T` for each tile of tokens and each module of the layer.

    The grid is (splits, modules, tiles). One program covers SPLIT_SIZE input features. The last
    split to finish adds up the partial sums, in a fixed order so that the result is repeatable.
    """
    SPLIT_K: tl.constexpr = (IN_FEATURES + SPLIT_SIZE - 1) // SPLIT_SIZE
    split, module, tile = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    rank, lora_a = _find_matrix(plan, tile, first_module + module, LORA_B=0)
    m = tl.arange(0, BLOCK_M)[:, None]
    split_start = split * SPLIT_SIZE
    r = tl.arange(0, BLOCK_R)[None, :]
    tile_tokens = plan[1]
    token = tl.load(tile_tokens + tile * BLOCK_M + m).to(tl.int64)
    out_index = tile * tl.num_programs(1) + module
    out_size = BLOCK_M * padded_rank
    if USE_PDL and IN_FEATURES % 8 == 0:
        # Eight pieces of each of the first BLOCK_R ranks make one prefetch for each thread.
        piece_start = split_start + tl.arange(0, 8)[:, None] * (SPLIT_SIZE // 8)
        count = tl.where(r < rank, tl.minimum(IN_FEATURES - piece_start, SPLIT_SIZE // 8), 0)
        prefetch(lora_a + r * IN_FEATURES + piece_start, count)
    if OVERLAP:
        launch_dependents(USE_PDL)
    else:
        wait_for_inputs(USE_PDL)

    partial_ptrs = partials + out_index * SPLIT_K * out_size + m * padded_rank + r
    for r_start in range(0, rank, BLOCK_R):
        acc = tl.zeros((BLOCK_M, BLOCK_R), tl.float32)
        for k_start in range(0, SPLIT_SIZE, BLOCK_K):
            k = split_start + k_start + tl.arange(0, BLOCK_K)
            mask = (token >= 0) & (k[None, :] < IN_FEATURES)
            x_tile = tl.load(x + token * x_stride + k[None, :], mask, other=0.0)
            mask = (r_start + r < rank) & (k[:, None] < IN_FEATURES)
            a_tile = tl.load(lora_a + (r_start + r) * IN_FEATURES + k[:, None], mask, other=0.0)
            acc = tl.dot(x_tile, a_tile, acc, input_precision="ieee")
        tl.store(partial_ptrs + split * out_size + r_start, acc)
    tl.debug_barrier()  # Every thread must have stored its sums before the counter says so.
    if rank > 0:  # noqa: SIM102
        if tl.atomic_add(finished_splits + out_index, 1) == SPLIT_K - 1:
            tl.store(finished_splits + out_index, 0)
            for r_start in range(0, rank, BLOCK_R):
                acc = tl.zeros((BLOCK_M, BLOCK_R), tl.float32)
                for i in tl.static_range(SPLIT_K):
                    # ".cg" reads from L2, where other programs' stores are visible.
                    acc += tl.load(partial_ptrs + i * out_size + r_start, cache_modifier=".cg")
                tl.store(shrunk + out_index * out_size + m * padded_rank + r_start + r, acc)
    if OVERLAP:
        # `_expand` waits only for this kernel, which therefore must not end before the base matmul.
        wait_for_inputs(USE_PDL)


@triton.jit
def load_lora_b(lora_b, rank, r_start, column, out_features):
    """Loads a [BLOCK_R, BLOCK_N] tile of `lora_b`, which is [rank, out_features]."""
    r = r_start + tl.arange(0, BLOCK_R)[:, None]
    return tl.load(lora_b + r * out_features + column, (r < rank) & (column < out_features), 0.0)


@triton.jit
def _add_higher_ranks(acc, shrunk_ptrs, lora_b, rank, column, out_features):
    """Adds `shrunk @ lora_b` to `acc`, for the ranks beyond the first BLOCK_R."""
    for r_start in tl.range(BLOCK_R, rank, BLOCK_R, num_stages=1):
        b_tile = load_lora_b(lora_b, rank, r_start, column, out_features)
        acc = tl.dot(tl.load(shrunk_ptrs + r_start), b_tile, acc, input_precision="ieee")
    return acc


@triton.jit(do_not_specialize=["first_module"])
def _expand(
    shrunk,  # [tiles, modules, BLOCK_M, padded_rank]: the result of `_shrink`
    out,  # [tokens, the sum of the sizes]: the base matmul's result, updated in place
    plan,  # see the module's docstring
    first_module,  # the table's number for the first of the modules that are stacked in the layer
    padded_rank,
    SIZE_0: tl.constexpr,  # the output features of each module, such as q, k and v; 0 if absent
    SIZE_1: tl.constexpr,
    SIZE_2: tl.constexpr,
    SIZE_3: tl.constexpr,
    GATED: tl.constexpr,  # whether the modules are gate and up; SwiGLU then replaces the gate half
    BLOCK_M: tl.constexpr,  # tokens per tile
    BLOCK_N: tl.constexpr,  # output features per program
    USE_PDL: tl.constexpr,
):
    """Adds `shrunk @ lora_b` to `out`, followed by SwiGLU if GATED.

    The grid is (tiles of columns, tiles of tokens), and no tile of columns crosses two modules. If
    GATED, the grid covers only the gate, and each program also handles the same columns of up.
    """
    NUM_MODULES: tl.constexpr = 1 + (SIZE_1 > 0) + (SIZE_2 > 0) + (SIZE_3 > 0)
    # Find this program's module, and its tile of columns within that module.
    column_tile, tile = tl.program_id(0), tl.program_id(1)
    module, out_features, module_start = 0, SIZE_0, 0
    if column_tile >= tl.cdiv(SIZE_0, BLOCK_N):
        column_tile -= tl.cdiv(SIZE_0, BLOCK_N)
        module, out_features, module_start = 1, SIZE_1, SIZE_0
        if column_tile >= tl.cdiv(SIZE_1, BLOCK_N):
            column_tile -= tl.cdiv(SIZE_1, BLOCK_N)
            module, out_features, module_start = 2, SIZE_2, SIZE_0 + SIZE_1
            if SIZE_3 > 0:  # noqa: SIM102
                if column_tile >= tl.cdiv(SIZE_2, BLOCK_N):
                    column_tile -= tl.cdiv(SIZE_2, BLOCK_N)
                    module, out_features, module_start = 3, SIZE_3, SIZE_0 + SIZE_1 + SIZE_2
    if (SIZE_0 | SIZE_1 | SIZE_2 | SIZE_3) % 8 == 0:
        # This changes no value, but shows Triton the alignment, so that it vectorizes the loads.
        out_features = out_features // 8 * 8
        module_start = module_start // 8 * 8
    column = column_tile * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    m = tl.arange(0, BLOCK_M)[:, None]
    tile_tokens = plan[1]
    token = tl.load(tile_tokens + tile * BLOCK_M + m).to(tl.int64)
    out_ptrs = out + token * (SIZE_0 + SIZE_1 + SIZE_2 + SIZE_3) + module_start + column
    mask = (token >= 0) & (column < out_features)
    r = tl.arange(0, BLOCK_R)[None, :]
    shrunk_ptrs = shrunk + ((tile * NUM_MODULES + module) * BLOCK_M + m) * padded_rank + r
    # The first BLOCK_R ranks of `lora_b` are loaded while `_shrink` still runs.
    rank, lora_b = _find_matrix(plan, tile, first_module + module, LORA_B=1)
    b_tile = load_lora_b(lora_b, rank, 0, column, out_features)
    if GATED:
        up_shrunk_ptrs = shrunk_ptrs + BLOCK_M * padded_rank
        up_rank, up_lora_b = _find_matrix(plan, tile, first_module + 1, LORA_B=1)
        up_b_tile = load_lora_b(up_lora_b, up_rank, 0, column, out_features)
    wait_for_inputs(USE_PDL)

    if GATED or rank > 0:
        acc = tl.load(out_ptrs, mask, other=0.0)
        # At rank 0, `_shrink` has written nothing, so the whole tile is masked.
        shrunk_tile = tl.load(shrunk_ptrs, r < tl.minimum(rank, 1) * BLOCK_R, other=0.0)
        if GATED:
            up = tl.load(out_ptrs + SIZE_0, mask, other=0.0).to(tl.float32)
            up_shrunk_tile = tl.load(up_shrunk_ptrs, r < tl.minimum(up_rank, 1) * BLOCK_R, 0.0)
            up = tl.dot(up_shrunk_tile, up_b_tile, up, input_precision="ieee")
            up = _add_higher_ranks(up, up_shrunk_ptrs, up_lora_b, up_rank, column, out_features)
        acc = tl.dot(shrunk_tile, b_tile, acc.to(tl.float32), input_precision="ieee")
        acc = _add_higher_ranks(acc, shrunk_ptrs, lora_b, rank, column, out_features)
        tl.store(out_ptrs, acc * tl.sigmoid(acc) * up if GATED else acc, mask)


def _choose_tiling(num_tokens: int, in_features: int) -> tuple[int, int, int]:
    """Returns BLOCK_M for both kernels, SPLIT_SIZE for `_shrink` and BLOCK_N for `_expand`."""
    if num_tokens > 512:
        return 64, min(triton.next_power_of_2(in_features), 4096), 128
    split_k = 8 if num_tokens > 128 else 16
    return 16, max(triton.next_power_of_2(in_features) // split_k, 256), 128


def plan_lora(
    batch: Batch, lora_indices: Tensor, adapters: LoraWeights, invariant: bool = False
) -> LoraFn:
    """Sorts the step's tokens into tiles, and returns the function that applies their adapters.

    If `invariant`, the tiles and splits do not depend on the size of the batch.
    """
    weights, table = adapters.weights, adapters.table
    num_tokens = len(batch.token_rows)
    padded_loras = triton.next_power_of_2(len(table))
    tokens_for_tiling = 1 if invariant else num_tokens
    block_m, _, _ = _choose_tiling(tokens_for_tiling, in_features=1)
    # Each adapter's list may end in a partly filled tile.
    num_tiles = min(num_tokens, triton.cdiv(num_tokens, block_m) + len(weights))
    sorted_tokens = lora_indices.new_empty(padded_loras, num_tokens)
    token_counts = lora_indices.new_empty(padded_loras)
    tile_loras = lora_indices.new_empty(num_tiles)
    tile_tokens = lora_indices.new_empty(num_tiles, block_m)
    launch(
        _sort_tokens, (padded_loras,), batch.token_rows, lora_indices, sorted_tokens, token_counts,
        num_tokens, 1024,
    )  # fmt: skip
    launch(
        _assign_tiles, (num_tiles,), sorted_tokens, token_counts, tile_loras, tile_tokens,
        num_tokens, padded_loras, block_m,
    )  # fmt: skip
    lora_stride = weights.stride(0) // LORA_UNIT.value
    plan = tile_loras, tile_tokens, weights, table, lora_stride, table.shape[1]
    finished_splits = lora_indices.new_zeros(num_tiles, 4)  # A layer stacks up to four modules.
    padded_rank = triton.cdiv(adapters.max_rank, BLOCK_R.value) * BLOCK_R.value

    def apply_lora(
        x: Tensor, out: Tensor, linear: Linear, gated: bool, overlap: bool = False
    ) -> Tensor:
        """Adds the adapters to `out`. Pass `overlap` only after a matmul with `wait_first`."""
        in_features, output_sizes = x.shape[1], linear.output_sizes
        num_modules = len(output_sizes)
        _, split_size, block_n = _choose_tiling(tokens_for_tiling, max(in_features, 64))
        split_k = triton.cdiv(in_features, split_size)
        block_k = min(split_size, 8192 // (block_m * x.itemsize))  # A tile of `x` is up to 8 KiB.
        partials = x.new_empty(
            num_tiles, num_modules, split_k, block_m, padded_rank, dtype=torch.float32
        )
        shrunk = weights.new_empty(num_tiles, num_modules, block_m, padded_rank)
        launch_early(
            _shrink, (split_k, num_modules, num_tiles), x, partials, finished_splits, shrunk, plan,
            linear.first_module, x.stride(0), padded_rank, in_features, split_size, block_m,
            block_k, overlap, num_stages=1 if overlap else 3,
        )  # fmt: skip
        written_sizes = output_sizes[:1] if gated else output_sizes
        column_tiles = sum(triton.cdiv(size, block_n) for size in written_sizes)
        four_sizes = (*output_sizes, 0, 0, 0)[:4]
        launch_early(
            _expand, (column_tiles, num_tiles), shrunk, out, plan, linear.first_module, padded_rank,
            *four_sizes, gated, block_m, block_n,
        )  # fmt: skip
        return out[:, : output_sizes[0]] if gated else out

    return apply_lora
