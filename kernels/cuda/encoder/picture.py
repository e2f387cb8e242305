"""Computes the attention of Qwen's vision tower, in which every patch attends to every other.

A head has 64 or 72 elements. Padding 72 to 128 would waste nearly half of the arithmetic, so a head
is split into 64 elements and a tail that is padded to 16. cuDNN is about as fast, but builds a plan
for each new number of patches, which stalls every stream for longer than the tower runs.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from headrace.kernels.cuda.launching import gpu, launch

_WIDE, _TAIL = tl.constexpr(64), tl.constexpr(16)
_BLOCK_M, _BLOCK_N = 128, 64  # queries per program, and keys per iteration


@triton.jit
def _load_heads(
    head,  # the head's part of the first patch
    start,
    patches,
    STRIDE: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    ROWS: tl.constexpr,
    MASKED: tl.constexpr,  # False only if all ROWS patches from `start` on exist
):
    """Returns the two parts of a head for ROWS patches."""
    patch = start + tl.arange(0, ROWS)[:, None]
    first = head + patch * STRIDE
    wide, tail = tl.arange(0, _WIDE)[None, :], _WIDE + tl.arange(0, _TAIL)[None, :]
    if MASKED:
        exists = patch < patches
        wides = tl.load(first + wide, exists, other=0.0)
        tails = tl.load(first + tail, exists & (tail < HEAD_DIM), other=0.0)
    else:
        wides, tails = tl.load(first + wide), tl.load(first + tail, tail < HEAD_DIM, other=0.0)
    return wides, tails


@triton.jit
def _attend_tile(
    state,  # the two parts of `acc`, and `m_i` and `l_i` of the online softmax
    queries,  # the two parts
    head,  # the head's part of the first query
    start,
    patches,
    qk_scale,
    SIZE: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_N: tl.constexpr,
    MASKED: tl.constexpr,
):
    """Attends to BLOCK_N patches from `start` on, and returns the updated state."""
    acc, acc_tail, m_i, l_i = state
    q, q_tail = queries
    k, k_tail = _load_heads(head + SIZE, start, patches, 3 * SIZE, HEAD_DIM, BLOCK_N, MASKED)
    scores = tl.dot(q, tl.trans(k))
    if HEAD_DIM > _WIDE:
        scores = tl.dot(q_tail, tl.trans(k_tail), scores)
    if MASKED:
        scores = tl.where(start + tl.arange(0, BLOCK_N)[None, :] < patches, scores, float("-inf"))
    m_new = tl.maximum(m_i, tl.max(scores, 1) * qk_scale)
    p = tl.exp2(scores * qk_scale - m_new[:, None])
    alpha = tl.exp2(m_i - m_new)
    v, v_tail = _load_heads(head + 2 * SIZE, start, patches, 3 * SIZE, HEAD_DIM, BLOCK_N, MASKED)
    l_i = l_i * alpha + tl.sum(p, 1)
    acc, acc_tail, p = acc * alpha[:, None], acc_tail * alpha[:, None], p.to(v.dtype)
    acc = tl.dot(p, v, acc)
    if HEAD_DIM > _WIDE:
        acc_tail = tl.dot(p, v_tail, acc_tail)
    return acc, acc_tail, m_new, l_i


@triton.jit(do_not_specialize=["patches"])
def _attend_picture(
    qkv,  # [patches, 3, SIZE]
    out,  # [patches, SIZE]
    patches,
    qk_scale,  # log2(e) / sqrt(HEAD_DIM)
    SIZE: tl.constexpr,  # of all heads together
    HEAD_DIM: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
):
    """Writes one head's output for BLOCK_M patches. The grid is (tiles of queries, heads)."""
    first, head_offset = tl.program_id(0) * BLOCK_M, tl.program_id(1) * HEAD_DIM
    head = qkv + head_offset
    queries = _load_heads(head, first, patches, 3 * SIZE, HEAD_DIM, BLOCK_M, True)
    state = (
        tl.zeros((BLOCK_M, _WIDE), tl.float32),
        tl.zeros((BLOCK_M, _TAIL), tl.float32),
        tl.full((BLOCK_M,), -1e30, tl.float32),
        tl.zeros((BLOCK_M,), tl.float32),
    )
    whole = patches // BLOCK_N * BLOCK_N
    for start in range(0, whole, BLOCK_N):
        state = _attend_tile(
            state, queries, head, start, patches, qk_scale, SIZE, HEAD_DIM, BLOCK_N, False
        )
    acc, acc_tail, _, l_i = _attend_tile(
        state, queries, head, whole, patches, qk_scale, SIZE, HEAD_DIM, BLOCK_N, True
    )
    patch = first + tl.arange(0, BLOCK_M)[:, None]
    row, tail = out + patch * SIZE + head_offset, _WIDE + tl.arange(0, _TAIL)[None, :]
    tl.store(row + tl.arange(0, _WIDE)[None, :], acc / l_i[:, None], patch < patches)
    if HEAD_DIM > _WIDE:
        tl.store(row + tail, acc_tail / l_i[:, None], (patch < patches) & (tail < HEAD_DIM))


def can_attend(qkv: Tensor, head_dim: int) -> bool:
    fits_offsets = qkv.numel() <= torch.iinfo(torch.int32).max
    return qkv.itemsize == 2 and head_dim in (64, 72) and fits_offsets


def attend_picture(qkv: Tensor, head_dim: int) -> Tensor:
    """Returns [patches, size] for a contiguous `qkv` [patches, 3 * size] that `can_attend`."""
    patches, size = len(qkv), qkv.shape[1] // 3
    out = qkv.new_empty(patches, size)
    # With so few registers, two programs share an SM and hide each other's softmax.
    options = {"maxnreg": 128} if gpu().is_hopper else {}
    launch(
        _attend_picture, (triton.cdiv(patches, _BLOCK_M), size // head_dim), qkv, out, patches,
        math.log2(math.e) / math.sqrt(head_dim), size, head_dim, _BLOCK_M, _BLOCK_N, num_warps=8,
        num_stages=3, **options,
    )  # fmt: skip
    return out
