"""Addresses the paged KV cache, and holds the inner loop that decode and prefill attention share.

The loop is FlashAttention's online softmax. Its state is a tuple of `acc`, the weighted sum of
values so far; `m_i`, each query's highest score; and `l_i`, the softmax denominator. Scores are
scaled by log2(e), so that the kernels can use `exp2`.

An attention sink must count once, however the KV is split. Partial results therefore leave it out,
and whichever kernel writes a query's output adds it with `add_sinks`.
"""

import math

import triton
import triton.language as tl

from headrace.config import limits

BLOCK_SIZE = tl.constexpr(limits.BLOCK_SIZE)
# A finite start for the running maximum: with -inf, a wholly masked tile would give NaN.
MIN_SCORE = tl.constexpr(-1e30)
_LOG2_E = tl.constexpr(math.log2(math.e))


@triton.jit
def kv_offset(block, kv_head, position, KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr):
    """Returns where a position's key or value starts, in int64: a cache can pass 2**31 elements."""
    within_block = (kv_head * BLOCK_SIZE + position % BLOCK_SIZE) * HEAD_DIM
    return block.to(tl.int64) * (KV_HEADS * BLOCK_SIZE * HEAD_DIM) + within_block


@triton.jit
def attend_range(
    state,  # acc [BLOCK_M, BLOCK_D], m_i [BLOCK_M] and l_i [BLOCK_M]
    q,  # [BLOCK_M, BLOCK_D]
    q_positions,  # [BLOCK_M]
    cache,  # the key cache, the value cache, the row's block table and the KV head
    start,  # a multiple of BLOCK_N
    end,
    window_start,  # if MASKED, positions before this one and from `end` on are never loaded
    qk_scale,  # log2(e) / sqrt(HEAD_DIM)
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    WINDOW: tl.constexpr,  # the sliding window, or 0 for none
    BLOCK_N: tl.constexpr,  # KV positions per iteration
    MASKED: tl.constexpr,  # False only if the range is whole tiles that every query may see
    lookahead=None,  # [BLOCK_M]: how many later positions each query sees too
    CAP: tl.constexpr = None,  # the soft cap on the scaled scores
):
    """Attends to the KV positions from `start` to `end`, and returns the updated state.

    For batch invariance, `l_i` may instead be [BLOCK_M, 16], with the same sum in every column.
    """
    acc, m_i, l_i = state
    k_cache, v_cache, row_blocks, kv_head = cache
    dim = tl.arange(0, q.shape[1])[None, :]
    # Block ids are loaded an iteration early, or Triton would spend half of its stages on them.
    next_position = start + tl.arange(0, BLOCK_N)
    next_block = tl.load(row_blocks + next_position // BLOCK_SIZE, next_position < end, other=0)
    for tile_start in range(start, end, BLOCK_N):
        position = tl.multiple_of(tile_start, BLOCK_N) + tl.arange(0, BLOCK_N)
        if MASKED:
            # Unwritten and freed positions may hold NaN, which a zero weight would not cancel.
            in_range = (position >= window_start) & (position < end)
        else:
            in_range = tl.full((BLOCK_N,), True, tl.int1)
        block = next_block
        next_position = position + BLOCK_N
        next_block = tl.load(row_blocks + next_position // BLOCK_SIZE, next_position < end, other=0)
        offsets = kv_offset(block, kv_head, position, KV_HEADS, HEAD_DIM)[:, None] + dim
        mask = in_range[:, None] if q.shape[1] == HEAD_DIM else in_range[:, None] & (dim < HEAD_DIM)
        k = tl.load(k_cache + offsets, mask, other=0.0).to(q.dtype)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee")
        if CAP is not None:
            # tanh(x) = 1 - 2 / (exp(2x) + 1). The FMA is explicit, as in `add_sinks`.
            limit = CAP * _LOG2_E / qk_scale
            scores = tl.fma(1 / (tl.exp2(scores * (qk_scale * 2 / CAP)) + 1), -2 * limit, limit)
        if MASKED:
            distance = q_positions[:, None] - position[None, :]
            visible = distance >= 0 if lookahead is None else distance >= -lookahead[:, None]
            if WINDOW:
                visible &= distance < WINDOW
            scores = tl.where(visible, scores, float("-inf"))
        m_new = tl.maximum(m_i, tl.max(scores, 1) * qk_scale)
        p = tl.exp2(scores * qk_scale - m_new[:, None])
        alpha = tl.exp2(m_i - m_new)
        if len(l_i.shape) == 1:
            l_i = l_i * alpha + tl.sum(p, 1)
        else:
            # The order in which tl.sum adds depends on the tile's shape. A matmul's does not.
            ones = tl.full((BLOCK_N, l_i.shape[1]), 1, k.dtype)
            l_i = tl.dot(p.to(k.dtype), ones, l_i * alpha[:, None], input_precision="ieee")
        v = tl.load(v_cache + offsets, mask, other=0.0).to(q.dtype)
        acc = tl.dot(p.to(v.dtype), v, acc * alpha[:, None], input_precision="ieee")
        m_i = m_new
    return acc, m_i, l_i


@triton.jit
def add_sinks(l_i, m_i, sinks):
    """Returns the denominators `l_i` with each query's sink. An overflow makes the output zero."""
    # An explicit FMA rounds alike in every variant of a kernel, as batch invariance needs.
    return l_i + tl.exp2(tl.fma(sinks, _LOG2_E, -m_i))


@triton.jit
def empty_state(BLOCK_M: tl.constexpr, BLOCK_D: tl.constexpr):
    """Returns `acc`, `m_i` and `l_i` for queries that have attended to nothing yet."""
    acc = tl.zeros((BLOCK_M, BLOCK_D), tl.float32)
    return acc, tl.full((BLOCK_M,), MIN_SCORE, tl.float32), tl.zeros((BLOCK_M,), tl.float32)
