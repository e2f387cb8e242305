"""Computes the attention of Qwen's vision tower on Hopper GPUs. Every patch attends to all.

A head has 64 or 72 elements. Padding 72 to 128 would waste nearly half of the arithmetic, so a head
is split into a body of 64 elements and a tail of 16. The tail reaches into the next head. Those
extra elements are zero in the queries, and are dropped from the output. With heads of 64, the
compiler removes most of the tail's arithmetic.

As in `attention/hopper/kernel.py`, a producer warp copies KV tiles into a ring of buffers with
TMA. Three consumer warpgroups each have queries of their own. The softmax of such small heads takes
about as long as their matmuls, so two consumers would leave the tensor cores idle at times.

Triton's interpreter cannot run Gluon, so only a GPU tests this file's results.
"""

import math

import torch
import triton
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from headrace.kernels.cuda.attention.hopper.softmax import (
    ROWS,
    as_left_operand,
    mma_layout,
    rescale,
    scale_rows,
    softmax_step,
)
from headrace.kernels.cuda.attention.paging import MIN_SCORE
from headrace.kernels.cuda.launching import gpu, launch
from headrace.kernels.cuda.rings import (
    SHARED_LAYOUT,
    new_barriers,
    tma_load,
    wait_until_free,
    wait_until_full,
)

_BODY, _TAIL = gl.constexpr(64), gl.constexpr(16)
_BLOCK_N = gl.constexpr(128)  # patches per KV tile
_STAGES = gl.constexpr(4)
_CONSUMERS = gl.constexpr(3)  # This must match the list of jobs in `_attend_picture`.
_TAIL_LAYOUT = gl.constexpr(gl.NVMMASharedLayout(32, 16, rank=2))


@gluon.jit
def _tile_start(n, patches):
    """Returns the first patch of KV tile `n`. The order is reversed, so only tile 0 is partial."""
    return (gl.cdiv(patches, _BLOCK_N) - 1 - n) * _BLOCK_N


@gluon.jit
def _produce(bodies, tails, ring, patches, SIZE: gl.constexpr, HEAD_DIM: gl.constexpr):
    """Copies this head's KV into the ring. TMA writes zeros for what lies outside `qkv`."""
    keys, key_tails, values, value_tails, full, free = ring
    k_column = SIZE + gl.program_id(1) * HEAD_DIM
    v_column = SIZE + k_column
    for n in range(gl.cdiv(patches, _BLOCK_N)):
        stage, start = n % _STAGES, _tile_start(n, patches)
        wait_until_free(free, n)
        landed = full.index(stage)
        mbarrier.expect(landed, 2 * (bodies.block_type.nbytes + tails.block_type.nbytes))
        tma_load(bodies, [start, k_column], landed, keys.index(stage))
        tma_load(tails, [start, k_column + _BODY], landed, key_tails.index(stage))
        tma_load(bodies, [start, v_column], landed, values.index(stage))
        tma_load(tails, [start, v_column + _BODY], landed, value_tails.index(stage))


@gluon.jit
def _attend_tile(state, queries, ring, n, patches, qk_scale, MASKED: gl.constexpr):
    """Attends to KV tile `n`, and returns the updated state."""
    acc, acc_tail, m_i, l_i = state
    q, q_tail = queries
    keys, key_tails, values, value_tails, full, free = ring
    stage = n % _STAGES
    wait_until_full(full, n)

    k, k_tail = keys.index(stage).permute((1, 0)), key_tails.index(stage).permute((1, 0))
    unused = gl.zeros([ROWS, _BLOCK_N], gl.float32, mma_layout(_BLOCK_N))
    scores = warpgroup_mma(q, k, unused, use_acc=False, is_async=True)
    scores = warpgroup_mma_wait(0, deps=[warpgroup_mma(q_tail, k_tail, scores, is_async=True)])
    start, last = _tile_start(n, patches), gl.full([ROWS], patches - 1, gl.int32, m_i.type.layout)
    p, m_i, l_i, alpha = softmax_step(scores, m_i, l_i, qk_scale, start, last, MASKED)

    acc, acc_tail = rescale(acc, alpha), scale_rows(acc_tail, alpha)
    p = as_left_operand(p, acc, q.dtype)
    same_p = gl.convert_layout(p, gl.DotOperandLayout(0, acc_tail.type.layout, 2))
    acc = warpgroup_mma(p, values.index(stage), acc, is_async=True)
    acc_tail = warpgroup_mma(same_p, value_tails.index(stage), acc_tail, is_async=True)
    acc, acc_tail, p = warpgroup_mma_wait(0, deps=[acc, acc_tail, p])
    mbarrier.arrive(free.index(stage))
    return acc, acc_tail, m_i, l_i


@gluon.jit
def _locate(
    rows,  # the first patch of ROWS, and the number of all patches
    STRIDE: gl.constexpr,
    HEAD_DIM: gl.constexpr,
    START: gl.constexpr,
    WIDTH: gl.constexpr,
    LAYOUT: gl.constexpr,
):
    """Returns the offsets and the mask of WIDTH elements from START on, in this program's head."""
    first, patches = rows
    patch = first + gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))[:, None]
    dim = START + gl.arange(0, WIDTH, gl.SliceLayout(0, LAYOUT))[None, :]
    return patch * STRIDE + gl.program_id(1) * HEAD_DIM + dim, (patch < patches) & (dim < HEAD_DIM)


@gluon.jit
def _consume(inputs, ring, CONSUMER: gl.constexpr, SIZE: gl.constexpr, HEAD_DIM: gl.constexpr):
    """Writes the output of this consumer's ROWS patches."""
    qkv, out, patches, qk_scale = inputs
    rows = (gl.program_id(0) * _CONSUMERS + CONSUMER) * ROWS, patches
    Q_LAYOUT: gl.constexpr = gl.DotOperandLayout(0, mma_layout(_BLOCK_N), 2)
    body, in_body = _locate(rows, 3 * SIZE, HEAD_DIM, 0, _BODY, Q_LAYOUT)
    tail, in_tail = _locate(rows, 3 * SIZE, HEAD_DIM, _BODY, _TAIL, Q_LAYOUT)
    queries = gl.load(qkv + body, in_body, 0.0), gl.load(qkv + tail, in_tail, 0.0)

    m_i = gl.full([ROWS], MIN_SCORE, gl.float32, gl.SliceLayout(1, mma_layout(_BLOCK_N)))
    acc = gl.zeros([ROWS, _BODY], gl.float32, mma_layout(_BODY))
    acc_tail = gl.zeros([ROWS, _TAIL], gl.float32, mma_layout(_TAIL))
    state = acc, acc_tail, m_i, gl.zeros_like(m_i)
    state = _attend_tile(state, queries, ring, 0, patches, qk_scale, True)
    for n in range(1, gl.cdiv(patches, _BLOCK_N)):
        state = _attend_tile(state, queries, ring, n, patches, qk_scale, False)

    acc, acc_tail, _, l_i = state
    body, in_body = _locate(rows, SIZE, HEAD_DIM, 0, _BODY, mma_layout(_BODY))
    tail, in_tail = _locate(rows, SIZE, HEAD_DIM, _BODY, _TAIL, mma_layout(_TAIL))
    gl.store(out + body, scale_rows(acc, 1 / l_i), in_body)
    gl.store(out + tail, scale_rows(acc_tail, 1 / l_i), in_tail)


@gluon.jit(do_not_specialize=["patches"])
def _attend_picture(
    qkv,  # [patches, 3 * SIZE]
    bodies,  # This and the next describe `qkv` to TMA.
    tails,
    out,  # [patches, SIZE]
    patches,
    qk_scale,  # log2(e) / sqrt(HEAD_DIM)
    SIZE: gl.constexpr,  # of all heads together
    HEAD_DIM: gl.constexpr,
):
    """Writes one head's output for a tile of queries. The grid is (tiles of queries, heads)."""
    dtype: gl.constexpr = qkv.dtype.element_ty
    keys = gl.allocate_shared_memory(dtype, [_STAGES, _BLOCK_N, _BODY], SHARED_LAYOUT)
    values = gl.allocate_shared_memory(dtype, [_STAGES, _BLOCK_N, _BODY], SHARED_LAYOUT)
    key_tails = gl.allocate_shared_memory(dtype, [_STAGES, _BLOCK_N, _TAIL], _TAIL_LAYOUT)
    value_tails = gl.allocate_shared_memory(dtype, [_STAGES, _BLOCK_N, _TAIL], _TAIL_LAYOUT)
    # A stage is "full" once its copies have landed, and "free" once every consumer has used it.
    full, free = new_barriers(_STAGES, 1), new_barriers(_STAGES, _CONSUMERS)
    ring = keys, key_tails, values, value_tails, full, free
    inputs = qkv, out, patches, qk_scale
    gl.warp_specialize(
        [
            (_consume, (inputs, ring, 0, SIZE, HEAD_DIM)),
            (_consume, (inputs, ring, 1, SIZE, HEAD_DIM)),
            (_consume, (inputs, ring, 2, SIZE, HEAD_DIM)),
            (_produce, (bodies, tails, ring, patches, SIZE, HEAD_DIM)),
        ],
        [4, 4, 1],  # the warps of all jobs but the first
        [160, 160, 32],  # their registers per thread; the first job gets the 160 that are left
    )


def can_attend(qkv: Tensor, head_dim: int) -> bool:
    fits_offsets = qkv.numel() <= torch.iinfo(torch.int32).max
    return gpu().is_hopper and qkv.itemsize == 2 and head_dim in (64, 72) and fits_offsets


def attend_picture(qkv: Tensor, head_dim: int) -> Tensor:
    """Returns [patches, size] for a contiguous `qkv` [patches, 3 * size] that `can_attend`."""
    patches, size = len(qkv), qkv.shape[1] // 3
    out = qkv.new_empty(patches, size)
    bodies = TensorDescriptor.from_tensor(qkv, [_BLOCK_N.value, _BODY.value], SHARED_LAYOUT.value)
    tails = TensorDescriptor.from_tensor(qkv, [_BLOCK_N.value, _TAIL.value], _TAIL_LAYOUT.value)
    grid = triton.cdiv(patches, _CONSUMERS.value * ROWS.value), size // head_dim
    # `maxnreg` is the mean of the consumers' and the producer's registers per thread.
    launch(
        _attend_picture, grid, qkv, bodies, tails, out, patches,
        math.log2(math.e) / math.sqrt(head_dim), size, head_dim, num_warps=4, maxnreg=128,
    )  # fmt: skip
    return out
