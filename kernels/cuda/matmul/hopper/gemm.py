"""Multiplies a batch by a 4-bit matrix, or each expert's list of pairs by that expert's matrix.

A program's warps have different jobs. One producer copies the weights into a ring of buffers in
shared memory, a block of features at a time, and starts before the previous kernel has finished.
Another copies the tokens. One or three consumers, each with channels of its own, unpack half a
block in registers while the tensor cores multiply the half before. A program takes item after item,
so the next one's blocks arrive while the last one's result is stored.

Each buffer has two barriers: "full" completes when both producers' copies have landed, and "free"
when every consumer has finished with it. All jobs go through the same items and blocks in order.

Products are added up in the order of the features whatever the tile, as `invariant.py` needs.
"""

import torch
import triton
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_init,
    warpgroup_mma_wait,
)
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from headrace.kernels.cuda.launching import (
    gpu,
    is_compiling,
    launch_dependents,
    launch_early,
    wait_for_inputs,
)
from headrace.kernels.cuda.matmul.hopper import tilings
from headrace.kernels.cuda.matmul.hopper.items import (
    copy_layout,
    count_items,
    find_item,
    is_height,
    next_stage,
)
from headrace.kernels.cuda.matmul.hopper.producers import produce_tokens, produce_weights
from headrace.kernels.cuda.matmul.hopper.tiles import (
    BLOCK_WORDS,
    features_per_word,
    finish,
    indices,
    row_channels,
    row_layout,
    unpack,
)
from headrace.kernels.cuda.matmul.packing import BLOCK, kernel_arguments
from headrace.kernels.cuda.matmul.small_batch import Tiling
from headrace.kernels.cuda.matmul.unpacking import unpack_scales
from headrace.kernels.cuda.pointwise import Gating, has_gate
from headrace.kernels.cuda.rings import SHARED_LAYOUT, new_barriers
from headrace.kernels.state import Linear


@gluon.jit
def _read_per_group(buffer, block, PACKING: gl.constexpr, DTYPE: gl.constexpr):
    """Returns the scales or the zero points for each half of a block."""
    ROWS: gl.constexpr = buffer.shape[0]
    words = buffer.load(row_layout(ROWS, buffer.shape[1], gl.num_warps(), 0))
    if PACKING[1] == BLOCK:  # Two blocks share the word.
        value = (words >> (block % 2 * 16)).to(gl.int16).to(DTYPE, bitcast=True)
        return value, value
    else:
        values = unpack_scales(words, PACKING[2], DTYPE)
        return gl.split(values.reshape(ROWS, 2, values.shape[1] // 2).permute(0, 2, 1))


@gluon.jit
def _read_block(weights, slot, block, PACKING: gl.constexpr, DTYPE: gl.constexpr):
    """Returns the codes, scales and any zero points of each half of a block."""
    ROWS: gl.constexpr = weights[0].shape[1]
    words = weights[0].index(slot).load(row_layout(ROWS, BLOCK_WORDS, gl.num_warps(), 2))
    first, second = gl.split(words.reshape(ROWS, BLOCK_WORDS // 2, 2))
    first, second = (first,), (second,)
    for i in gl.static_range(1, len(weights)):
        values = _read_per_group(weights[i].index(slot), block, PACKING, DTYPE)
        first += (values[0],)
        second += (values[1],)
    return first, second


@gluon.jit
def _start_half(half, x, acc, MMA: gl.constexpr, IS_FP4: gl.constexpr):
    """Unpacks half a block, and starts `acc += weight @ x.T`."""
    weight = unpack(half[0], half[1], half[2] if len(half) > 2 else None, IS_FP4)
    weight = gl.convert_layout(weight, gl.DotOperandLayout(0, MMA, 2), assert_trivial=True)
    return warpgroup_mma(weight, x.permute((1, 0)), acc, is_async=True)


@gluon.jit
def _free_previous(free, stage, condition):
    """Frees the buffer before `stage`."""
    mbarrier.arrive(free.index(gl.where(stage == 0, free.shape[0], stage) - 1), pred=condition)


@gluon.jit
def _multiply(
    ring, stage, phase, blocks, CONSUMER: gl.constexpr, HEIGHT: gl.constexpr, PACKING: gl.constexpr
):
    """Returns a consumer's sums over a range of blocks, and the ring's next stage and phase.

    A lone consumer starts a block before the last has ended. Three keep the tensor cores busy
    without that, and the compiler would make all but the first wait for every instruction.
    """
    tokens, weights, full, free = ring
    CONSUMERS: gl.constexpr = weights[0].shape[0] // full.shape[0]
    MMA: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [gl.num_warps(), 1], [16, HEIGHT, 16])
    ROWS: gl.constexpr = weights[0].shape[1]
    acc = warpgroup_mma_init(gl.zeros([ROWS, HEIGHT], gl.float32, MMA))
    gl.assume(blocks[0] < blocks[1])  # A way around the loop would also make it wait.
    for block in range(blocks[0], blocks[1]):
        mbarrier.wait(full.index(stage), phase)
        x = tokens.index(stage).slice(0, HEIGHT)
        first, second = _read_block(weights, stage * CONSUMERS + CONSUMER, block, PACKING, x.dtype)
        acc = _start_half(first, x.slice(0, BLOCK // 2, 1), acc, MMA, PACKING[2])
        if CONSUMERS == 1:
            acc = warpgroup_mma_init(warpgroup_mma_wait(1, deps=[acc]))
            _free_previous(free, stage, block > blocks[0])
        acc = _start_half(second, x.slice(BLOCK // 2, BLOCK // 2, 1), acc, MMA, PACKING[2])
        acc = warpgroup_mma_init(warpgroup_mma_wait(1 if CONSUMERS == 1 else 0, deps=[acc]))
        if CONSUMERS > 1:
            mbarrier.arrive(free.index(stage))
        stage, phase = next_stage(stage, phase, full.shape[0])
    sums = warpgroup_mma_wait(0, deps=[acc])
    if CONSUMERS == 1:
        _free_previous(free, stage, True)
    return sums, stage, phase


@gluon.jit
def _store(result, out, sorted_pairs, tile, first, num_rows, out_features):
    """Stores [columns, tokens] in the rows from `first` on, or in those of the listed pairs."""
    COLUMNS: gl.constexpr = result.shape[0]
    result = result.to(out.dtype.element_ty).permute(1, 0)
    if result.dtype != gl.float32:  # Otherwise a warp's stores fill whole sectors already.
        result = gl.convert_layout(result, copy_layout(COLUMNS, 8, gl.num_warps()))
    LAYOUT: gl.constexpr = result.type.layout
    row, column = indices(result.shape[0], COLUMNS, LAYOUT)
    column += tile * COLUMNS
    mask = row < num_rows
    row = first + row if sorted_pairs is None else gl.load(sorted_pairs + first + row, mask, 0)
    gl.store(out + row.to(gl.int64) * out_features + column, result, mask & (column < out_features))


@gluon.jit
def _finish_item(sums, tensors, work, item, GATING: gl.constexpr, DTYPE: gl.constexpr):
    """Completes and stores a consumer's sums. `item` has the consumer's own tile of channels."""
    packed, bias, out, sorted_pairs = tensors
    tile, expert, rows, split = item
    num_tokens, out_features = work[1], work[3]
    GATED: gl.constexpr = has_gate(GATING)
    MMA: gl.constexpr = sums.type.layout
    row, _ = indices(sums.shape[0], sums.shape[1], MMA)
    channel, column = row_channels(tile, row, out_features, GATED, sums.shape[0])
    channel += expert * out_features * (2 if GATED else 1)
    result = finish(sums, packed, bias, channel, column < out_features, split == 0, GATING, DTYPE)
    _store(result, out, sorted_pairs, tile, split * num_tokens + rows[0], rows[1], out_features)


@gluon.jit
def _consume(
    tensors,  # `packed`, `bias`, `out` and `sorted_pairs`
    work,
    ring,
    CONSUMER: gl.constexpr,
    PADDED_EXPERTS: gl.constexpr,
    PACKING: gl.constexpr,
    GATING: gl.constexpr,
    HEIGHTS: gl.constexpr,
):
    """Multiplies this consumer's channels of each item, and stores the result."""
    BLOCK_M: gl.constexpr = ring[0].shape[1]
    CONSUMERS: gl.constexpr = ring[1][0].shape[0] // ring[0].shape[0]
    stage, phase = 0, 0
    num_items = count_items(work, BLOCK_M, PADDED_EXPERTS)
    for item in range(gl.program_id(0), num_items, gl.num_programs(0)):
        tile, expert, rows, split, blocks = find_item(work, item, BLOCK_M, PADDED_EXPERTS)
        own = tile * CONSUMERS + CONSUMER, expert, rows, split
        for i in gl.static_range(HEIGHTS):
            if HEIGHTS == 1 or is_height(rows[1], BLOCK_M >> i, BLOCK_M >> (HEIGHTS - 1), BLOCK_M):
                sums, stage, phase = _multiply(
                    ring, stage, phase, blocks, CONSUMER, BLOCK_M >> i, PACKING
                )
                _finish_item(sums, tensors, work, own, GATING, ring[0].dtype)


@gluon.jit
def _new_ring(
    packed,
    DTYPE: gl.constexpr,
    BLOCK_M: gl.constexpr,
    CONSUMERS: gl.constexpr,
    STAGES: gl.constexpr,
    PACKING: gl.constexpr,
    ARRIVALS: gl.constexpr,  # how many threads arrive at a "full" barrier
):
    """Returns the tokens' buffers, the weights' (one for each consumer), and the barriers."""
    SLOTS: gl.constexpr = STAGES * CONSUMERS
    ROWS: gl.constexpr = 16 * gl.num_warps()
    WORDS: gl.constexpr = max(BLOCK // features_per_word(PACKING), 1)
    CODES: gl.constexpr = gl.SwizzledSharedLayout(8, 2, 2, [1, 0])
    PER_GROUP: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0, 1])
    tokens = gl.allocate_shared_memory(DTYPE, [STAGES, BLOCK_M, BLOCK], SHARED_LAYOUT)
    weights: gl.tuple = (gl.allocate_shared_memory(gl.int32, [SLOTS, ROWS, BLOCK_WORDS], CODES),)
    for _ in gl.static_range(1 if packed[2] is None else 2):
        weights += (gl.allocate_shared_memory(gl.int32, [SLOTS, ROWS, WORDS], PER_GROUP),)
    full, free = new_barriers(STAGES, ARRIVALS), new_barriers(STAGES, CONSUMERS)
    fence_async_shared()
    return tokens, weights, full, free


@gluon.jit(do_not_specialize=["num_tokens", "channel_tiles", "num_splits"])
def _hopper_gemm(
    x,  # a descriptor of [num_tokens, in_features]; for experts, [pairs / PAIRS_PER_INPUT, same]
    packed,  # the fields of a `packing.Packed`
    bias,  # [channels], or None
    out,  # [num_splits, num_tokens, out_features]; for experts, [pairs, out_features]
    pair_counts,  # This and the next are the fields of an `expert_gemm.PairLists`, or None.
    sorted_pairs,
    num_tokens,
    in_features,
    out_features,
    channel_tiles,
    num_splits,  # at most the number of blocks
    PAIRS_PER_INPUT: gl.constexpr,  # top-k if `x` holds tokens, and 1 if it holds pairs
    PADDED_EXPERTS: gl.constexpr,
    PACKING: gl.constexpr,  # the fields of a `packing.Packing`
    GATING: gl.constexpr,  # if it `has_gate`, a matrix has 2 * out_features channels: gate, then up
    BLOCK_M: gl.constexpr,  # tokens or pairs per tile
    HEIGHTS: gl.constexpr,  # A tile with few pairs is halved, up to HEIGHTS - 1 times.
    CONSUMERS: gl.constexpr,  # Each has the launch's warps, and 16 channels for each of those.
    STAGES: gl.constexpr,  # buffers in the ring; a lone consumer would deadlock with only one
    REGISTERS: gl.constexpr,  # the fields of a `tilings.Registers`
    USE_PDL: gl.constexpr,
):
    """Computes `x @ weight.T + bias`, followed by any gated activation.

    The grid is (programs,), and they take the items in turn.
    """
    gl.static_assert(USE_PDL)
    # Each thread that copies arrives at a "full" barrier: 64 for the weights, and for the tokens
    # one that starts TMA or 64 that gather.
    if pair_counts is None:
        launch_dependents(USE_PDL)  # The tokens' producer alone waits, and all results follow it.
        ring = _new_ring(packed, x.dtype, BLOCK_M, CONSUMERS, STAGES, PACKING, 64 + 1)
    else:
        ring = _new_ring(packed, x.dtype.element_ty, BLOCK_M, CONSUMERS, STAGES, PACKING, 64 + 64)
        wait_for_inputs(USE_PDL)
    X_WARPS: gl.constexpr = 1 if pair_counts is None else 2
    GATED: gl.constexpr = has_gate(GATING)
    work = pair_counts, num_tokens, in_features, out_features, channel_tiles, num_splits
    tensors = packed, bias, out, sorted_pairs
    # The first job gets the registers that the others leave.
    if CONSUMERS == 1:
        gl.warp_specialize(
            [
                (_consume, (tensors, work, ring, 0, PADDED_EXPERTS, PACKING, GATING, HEIGHTS)),
                (produce_weights, (packed, work, ring, PADDED_EXPERTS, PACKING, GATED)),
                (
                    produce_tokens,
                    (x, sorted_pairs, work, ring, PADDED_EXPERTS, PAIRS_PER_INPUT, HEIGHTS),
                ),
            ],
            [2, X_WARPS],
            [REGISTERS[1], REGISTERS[1]],
        )
    else:
        gl.warp_specialize(
            [
                (_consume, (tensors, work, ring, 0, PADDED_EXPERTS, PACKING, GATING, HEIGHTS)),
                (_consume, (tensors, work, ring, 1, PADDED_EXPERTS, PACKING, GATING, HEIGHTS)),
                (_consume, (tensors, work, ring, 2, PADDED_EXPERTS, PACKING, GATING, HEIGHTS)),
                (produce_weights, (packed, work, ring, PADDED_EXPERTS, PACKING, GATED)),
                (
                    produce_tokens,
                    (x, sorted_pairs, work, ring, PADDED_EXPERTS, PAIRS_PER_INPUT, HEIGHTS),
                ),
            ],
            [4, 4, 2, X_WARPS],
            [REGISTERS[0], REGISTERS[0], REGISTERS[1], REGISTERS[1]],
        )


def _launch(
    x: Tensor,
    linear: Linear,
    out: Tensor,
    tiling: Tiling,
    gating: Gating | None,
    lists: tuple[Tensor, Tensor] | None,
    num_programs: int,
) -> None:
    """Runs the kernel. `out` is [splits, rows, out_features]."""
    num_splits, num_rows, out_features = out.shape
    *_, num_channels, in_features = linear.shape
    source, num_tokens, padded_experts = x, len(x), 0
    if lists:
        num_tokens, padded_experts = lists[1].shape[1], len(lists[0])
    else:
        source = TensorDescriptor.from_tensor(x, [tiling.block_m, BLOCK.value], SHARED_LAYOUT.value)
    packed, packing = kernel_arguments(linear)
    registers, warpgroups = tilings.registers(tiling), tiling.block_n // 64
    launch_early(
        _hopper_gemm, (num_programs,), source, packed, linear.bias, out, *(lists or (None, None)),
        num_tokens, in_features, out_features, triton.cdiv(num_channels, tiling.block_n),
        num_splits, num_rows // len(x), padded_experts, packing, gating, tiling.block_m,
        tilings.heights(tiling) if lists else 1, warpgroups * 4 // tiling.num_warps,
        tiling.num_stages, (*registers,), num_warps=tiling.num_warps,
        maxnreg=(warpgroups * registers.consumer + registers.producer) // (warpgroups + 1),
    )  # fmt: skip


def matmul(
    x: Tensor, linear: Linear, tiling: Tiling, gated: bool, dtype: torch.dtype | None
) -> Tensor:
    """Returns [tokens, out_features], or with split-K the stack of partial sums in float32."""
    num_channels, in_features = linear.shape
    split_k = min(tiling.split_k, triton.cdiv(in_features, BLOCK.value))
    out_features = num_channels // 2 if gated else num_channels
    out = x.new_empty(split_k, len(x), out_features, dtype=torch.float32 if split_k > 1 else dtype)
    # Warm-up compiles for each power of two, but the sizes in between may choose other tiles.
    for each in (
        tilings.large_tilings(linear) if is_compiling() and tiling.block_m > 64 else [tiling]
    ):
        tiles = triton.cdiv(len(x), each.block_m) * triton.cdiv(num_channels, each.block_n)
        at_once = tilings.programs_per_sm(each.block_m, each.block_n, linear) * gpu().num_sms
        gating: Gating | None = ("silu",) if gated else None
        _launch(x, linear, out, each, gating, None, min(tiles * split_k, at_once))
    return out.squeeze(0)


def expert_matmul(
    x: Tensor,
    stack: Linear,
    out: Tensor,
    tiling: Tiling,
    gating: Gating | None,
    lists: tuple[Tensor, Tensor],
    max_tiles: int,
) -> None:
    """Writes each pair's product to `out`. `max_tiles` is a bound on the tiles of pairs."""
    most_items = max_tiles * triton.cdiv(stack.shape[1], tiling.block_n)
    # Only tiles of 64 pairs gain from a persistent grid. Others balance better with a program each.
    num_programs = min(most_items, gpu().num_sms) if tiling.block_m == 64 else most_items
    _launch(x, stack, out[None], tiling, gating, lists, num_programs)
