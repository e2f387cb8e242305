"""Holds the producer warps of `gemm.py`, which copy weights and tokens into shared memory."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier

from headrace.kernels.cuda.launching import wait_for_inputs
from headrace.kernels.cuda.matmul.hopper.items import (
    copy_layout,
    count_items,
    find_item,
    is_height,
    next_stage,
)
from headrace.kernels.cuda.matmul.hopper.tiles import (
    BLOCK_WORDS,
    features_per_word,
    indices,
    row_channels,
)
from headrace.kernels.cuda.matmul.packing import BLOCK
from headrace.kernels.cuda.rings import async_load, tma_load


@gluon.jit
def produce_weights(
    packed, work, ring, PADDED_EXPERTS: gl.constexpr, PACKING: gl.constexpr, GATED: gl.constexpr
):
    """Copies every consumer's codes, scales and any zero points into the ring."""
    tokens, weights, full, free = ring
    BLOCK_M: gl.constexpr = tokens.shape[1]
    CONSUMERS: gl.constexpr = weights[0].shape[0] // full.shape[0]
    ROWS: gl.constexpr = weights[0].shape[1]
    COLUMNS: gl.constexpr = ROWS // 2 if GATED else ROWS
    PER_WORD: gl.constexpr = features_per_word(PACKING)
    out_features, num_channels = work[3], packed[4]
    code_row, code_word = indices(ROWS, BLOCK_WORDS, copy_layout(BLOCK_WORDS, 4, 2))
    code_channel, code_column = row_channels(0, code_row, out_features, GATED, ROWS)
    row, word = indices(
        ROWS, weights[1].shape[2], gl.BlockedLayout([1, 1], [32, 1], [2, 1], [0, 1])
    )
    channel, column = row_channels(0, row, out_features, GATED, ROWS)
    stage, phase = 0, 1  # In the first lap, the phase before the first counts as complete.
    num_items = count_items(work, BLOCK_M, PADDED_EXPERTS)
    for item in range(gl.program_id(0), num_items, gl.num_programs(0)):
        tile, expert, _, _, blocks = find_item(work, item, BLOCK_M, PADDED_EXPERTS)
        first_column = tile * (CONSUMERS * COLUMNS)
        first_channel = expert * out_features * (2 if GATED else 1) + first_column
        for block in range(blocks[0], blocks[1]):
            piece = gl.cast(block, gl.int64) * num_channels + first_channel
            codes = packed[0] + piece * BLOCK_WORDS + (code_channel * BLOCK_WORDS + code_word)
            offsets = (block * BLOCK // PER_WORD + word) * num_channels + first_channel + channel
            mbarrier.wait(free.index(stage), phase)
            for consumer in gl.static_range(CONSUMERS):
                slot, skipped = stage * CONSUMERS + consumer, consumer * COLUMNS
                left = out_features - first_column - skipped
                async_load(
                    weights[0].index(slot), codes + skipped * BLOCK_WORDS, code_column < left
                )
                for i in gl.static_range(1, len(weights)):
                    async_load(weights[i].index(slot), packed[i] + offsets + skipped, column < left)
            async_copy.mbarrier_arrive(full.index(stage), increment_count=False)
            stage, phase = next_stage(stage, phase, full.shape[0])


@gluon.jit
def _gather_item(
    x,
    pairs,
    num_rows,
    blocks,
    in_features,
    ring,
    stage,
    phase,
    HEIGHT: gl.constexpr,
    PAIRS_PER_INPUT: gl.constexpr,
):
    """Copies the inputs of an item's `pairs` into the ring. Returns the next stage and phase."""
    tokens, full, free = ring[0], ring[2], ring[3]
    row, k = indices(HEIGHT, BLOCK, copy_layout(BLOCK, 8, 2))
    pair = gl.load(pairs + row, row < num_rows, 0)
    ptrs = x + (pair // PAIRS_PER_INPUT).to(gl.int64) * in_features + k
    for block in range(blocks[0], blocks[1]):
        mbarrier.wait(free.index(stage), phase)
        mask = row < gl.where(k < in_features - block * BLOCK, num_rows, 0)
        async_load(tokens.index(stage).slice(0, HEIGHT), ptrs + block * BLOCK, mask)
        async_copy.mbarrier_arrive(full.index(stage), increment_count=False)
        stage, phase = next_stage(stage, phase, full.shape[0])
    return stage, phase


@gluon.jit
def produce_tokens(
    x,
    sorted_pairs,
    work,
    ring,
    PADDED_EXPERTS: gl.constexpr,
    PAIRS_PER_INPUT: gl.constexpr,
    HEIGHTS: gl.constexpr,
):
    """Copies the tokens' features into the ring. TMA does it, unless they must be gathered."""
    tokens, full, free = ring[0], ring[2], ring[3]
    BLOCK_M: gl.constexpr = tokens.shape[1]
    wait_for_inputs(True)
    stage, phase = 0, 1
    num_items = count_items(work, BLOCK_M, PADDED_EXPERTS)
    for item in range(gl.program_id(0), num_items, gl.num_programs(0)):
        _, _, rows, _, blocks = find_item(work, item, BLOCK_M, PADDED_EXPERTS)
        first, num_rows = rows
        if sorted_pairs is None:
            for block in range(blocks[0], blocks[1]):
                mbarrier.wait(free.index(stage), phase)
                mbarrier.expect(full.index(stage), BLOCK_M * BLOCK * 2)
                tma_load(x, [first, block * BLOCK], full.index(stage), tokens.index(stage))
                stage, phase = next_stage(stage, phase, full.shape[0])
        else:
            for i in gl.static_range(HEIGHTS):
                if is_height(num_rows, BLOCK_M >> i, BLOCK_M >> (HEIGHTS - 1), BLOCK_M):
                    stage, phase = _gather_item(
                        x, sorted_pairs + first, num_rows, blocks, work[2], ring, stage, phase,
                        BLOCK_M >> i, PAIRS_PER_INPUT,
                    )  # fmt: skip
