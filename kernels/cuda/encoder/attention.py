"""Computes an encoder's attention, as FlashAttention does, over texts that are packed end to end.

There is no KV cache, so keys and values are read where the matmul left them. Tiles are counted from
each text's first token and never cross its end, so a text's result does not depend on the others.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from headrace.kernels.cuda.attention.paging import empty_state
from headrace.kernels.cuda.attention.plan import WHOLE_CONTEXT, count_work
from headrace.kernels.cuda.launching import launch_early, wait_for_inputs
from headrace.kernels.interface import TwoWayFn
from headrace.kernels.state import Batch

# Each text ends in a partly filled tile. The grid has programs for this many such tiles. If there
# are more, some programs take several tiles in turn.
_SPARE_TILES = 64


@triton.jit
def _attend_keys(
    state,  # `acc`, `m_i` and `l_i` of the online softmax
    q,  # [BLOCK, BLOCK_D]
    q_positions,  # [BLOCK]
    k,  # the head's part of the text's first key
    v,  # and of its first value
    start,
    end,
    qk_scale,
    K_STRIDE: tl.constexpr,
    V_STRIDE: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    REACH: tl.constexpr,
    BLOCK: tl.constexpr,
    MASKED: tl.constexpr,  # False only if the range is whole tiles that every query may see
):
    """Attends to the text's positions from `start` to `end`, and returns the updated state."""
    acc, m_i, l_i = state
    dim = tl.arange(0, q.shape[1])[None, :]
    for tile_start in range(start, end, BLOCK):
        position = tile_start + tl.arange(0, BLOCK)
        # The next text may hold NaN, which a zero weight would not cancel.
        in_range = position < end if MASKED else tl.full((BLOCK,), True, tl.int1)
        mask = in_range[:, None] if q.shape[1] == HEAD_DIM else in_range[:, None] & (dim < HEAD_DIM)
        keys = tl.load(k + position[:, None] * K_STRIDE + dim, mask, other=0.0)
        scores = tl.dot(q, tl.trans(keys), input_precision="ieee")
        if MASKED:
            visible = in_range[None, :]
            if REACH is not None:
                visible &= tl.abs(q_positions[:, None] - position[None, :]) <= REACH
            scores = tl.where(visible, scores, float("-inf"))
        m_new = tl.maximum(m_i, tl.max(scores, 1) * qk_scale)
        p = tl.exp2(scores * qk_scale - m_new[:, None])
        alpha = tl.exp2(m_i - m_new)
        l_i = l_i * alpha + tl.sum(p, 1)
        values = tl.load(v + position[:, None] * V_STRIDE + dim, mask, other=0.0)
        acc = tl.dot(p.to(values.dtype), values, acc * alpha[:, None], input_precision="ieee")
        m_i = m_new
    return acc, m_i, l_i


@triton.jit
def _attend_two_way(
    q,  # [tokens, HEADS, HEAD_DIM], with QK_STRIDE between tokens
    k,  # as `q`
    v,  # likewise, with V_STRIDE
    out,  # [tokens, HEADS, HEAD_DIM]
    query_lens,  # [slots]: each text's length
    slot_ends,  # [slots]: where each text ends in the batch
    tile_ends,  # [PADDED_SLOTS]: the running count of query tiles
    qk_scale,  # log2(e) / sqrt(HEAD_DIM)
    QK_STRIDE: tl.constexpr,
    V_STRIDE: tl.constexpr,
    PADDED_SLOTS: tl.constexpr,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    REACH: tl.constexpr,  # how many tokens on each side a token attends to, or None for all
    BLOCK: tl.constexpr,  # queries per tile, and keys per iteration
    BLOCK_D: tl.constexpr,  # HEAD_DIM, padded
    USE_PDL: tl.constexpr,
):
    """Writes the attention output of every query tile that `tile_ends` counts.

    The grid is (heads, programs per head). One program takes one query tile through all the keys
    that it may see, and then moves on by the grid's size until no tile is left.
    """
    head_offset = tl.program_id(0) * HEAD_DIM
    ends = tl.load(tile_ends + tl.arange(0, PADDED_SLOTS))
    tile = tl.load(tile_ends + PADDED_SLOTS - 1) - 1 - tl.program_id(1)
    dim = tl.arange(0, BLOCK_D)[None, :]
    wait_for_inputs(USE_PDL)

    while tile >= 0:
        slot = tl.sum((ends <= tile).to(tl.int32))
        length = tl.load(query_lens + slot)
        first_token = (tl.load(slot_ends + slot) - length).to(tl.int64)
        first_query = (tl.cdiv(length, BLOCK) - (tl.load(tile_ends + slot) - tile)) * BLOCK
        query = first_query + tl.arange(0, BLOCK)
        positions = tl.minimum(query, length - 1)  # The last query fills the rest of its tile.
        qk_offset = first_token * QK_STRIDE + head_offset
        q_ptrs = q + qk_offset + positions[:, None] * QK_STRIDE + dim
        q_tile = tl.load(q_ptrs, dim < HEAD_DIM, other=0.0)
        text_k, text_v = k + qk_offset, v + first_token * V_STRIDE + head_offset

        state = empty_state(BLOCK, BLOCK_D)
        if REACH is None:
            start, end = length // BLOCK * BLOCK, length
            state = _attend_keys(
                state, q_tile, positions, text_k, text_v, 0, start, qk_scale,
                QK_STRIDE, V_STRIDE, HEAD_DIM, REACH, BLOCK, MASKED=False,
            )  # fmt: skip
        else:
            start = tl.maximum(first_query - REACH, 0)
            end = tl.minimum(first_query + BLOCK + REACH, length)
        acc, _, l_i = _attend_keys(
            state, q_tile, positions, text_k, text_v, start, end, qk_scale,
            QK_STRIDE, V_STRIDE, HEAD_DIM, REACH, BLOCK, MASKED=True,
        )  # fmt: skip
        out_ptrs = out + (first_token + query[:, None]) * (HEADS * HEAD_DIM) + head_offset + dim
        tl.store(out_ptrs, acc / l_i[:, None], (query < length)[:, None] & (dim < HEAD_DIM))
        tile -= tl.num_programs(1)


def plan_two_way(batch: Batch, head_dim: int, dtype: torch.dtype) -> TwoWayFn:
    """Counts the texts' tiles. Returns the function that attends in one layer."""
    is_small = dtype.itemsize > 2 or head_dim > 128  # Larger tiles would not fit in shared memory.
    block, num_stages = (32, 1) if is_small else (64, 2)
    tile_ends = count_work(batch, None, 1, None, WHOLE_CONTEXT, block).prefill_ends
    num_tokens = len(batch.positions)
    num_programs = num_tokens // block + min(num_tokens, _SPARE_TILES)

    def attend(q: Tensor, k: Tensor, v: Tensor, reach: int | None) -> Tensor:
        heads = q.shape[1]
        out = q.new_empty(num_tokens, heads * head_dim)
        launch_early(
            _attend_two_way, (heads, num_programs), q, k, v, out, batch.order.query_lens,
            batch.slot_ends, tile_ends, math.log2(math.e) / math.sqrt(head_dim), q.stride(0),
            v.stride(0), len(tile_ends), heads, head_dim, reach, block,
            max(triton.next_power_of_2(head_dim), 16), num_warps=4, num_stages=num_stages,
        )  # fmt: skip
        return out

    return attend
