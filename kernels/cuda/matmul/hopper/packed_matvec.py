"""Multiplies one token by a 4-bit matrix, fused with the residual add, RMSNorm and any gating.

The weights go straight from memory into registers. A tensor-core instruction multiplies 16 features
for 8 tokens. With only one token, its 8 columns hold the 8 steps of 16 features in a block instead,
so no two threads load the same feature. Each step has its own sums, of which one column is kept.
"""

import torch
import triton
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mma_v2

from headrace.kernels.cuda.launching import gpu, launch_early, wait_for_inputs
from headrace.kernels.cuda.matmul.hopper.tiles import (
    BLOCK_WORDS,
    features_per_word,
    finish,
    indices,
    row_channels,
    row_layout,
    unpack,
)
from headrace.kernels.cuda.matmul.packed_gemm import in_order
from headrace.kernels.cuda.matmul.packing import BLOCK, kernel_arguments
from headrace.kernels.cuda.matmul.unpacking import halves, unpack_scales
from headrace.kernels.cuda.pointwise import Gating, has_gate
from headrace.kernels.state import Linear, Norm

_ROWS = gl.constexpr(16)  # channels per program
_WIDTH = gl.constexpr(2 * BLOCK.value)  # features per warp and iteration; their scales fill words


@gluon.jit
def _load_table(
    table,  # the codes, the scales or the zero points
    first_channel,
    start,
    SHAPE: gl.constexpr,  # IN_FEATURES, OUT_FEATURES, CHANNELS, and whether the matrix is gated
    PER_WORD: gl.constexpr,  # features per word
    PIECE: gl.constexpr,  # how many of a channel's words are adjacent
):
    """Loads each warp's words for the iteration at feature `start`: [warps * _ROWS, words]."""
    IN_FEATURES: gl.constexpr = SHAPE[0]
    OUT_FEATURES: gl.constexpr = SHAPE[1]
    PIECE_STRIDE: gl.constexpr = SHAPE[2] * PIECE
    WARPS: gl.constexpr = gl.num_warps()
    WORDS: gl.constexpr = _WIDTH // PER_WORD
    row, word = indices(WARPS * _ROWS, WORDS, row_layout(WARPS * _ROWS, WORDS, WARPS, PIECE // 4))
    channel, column = row_channels(gl.program_id(0), row % _ROWS, OUT_FEATURES, SHAPE[3], _ROWS)
    if OUT_FEATURES % _ROWS:
        channel -= gl.maximum(column - (OUT_FEATURES - 1), 0)
    piece = row // _ROWS * (WORDS // PIECE) + word // PIECE
    first_piece = start // (PER_WORD * PIECE)
    # The part that changes with `start` is added last, so that the rest is computed only once.
    ptrs = table + (first_channel + channel).to(gl.int64) * PIECE + word % PIECE
    ptrs += piece.to(gl.int64) * PIECE_STRIDE
    ptrs += gl.cast(first_piece, gl.int64) * PIECE_STRIDE
    exists = piece < (IN_FEATURES - 1) // (PER_WORD * PIECE) + 1 - first_piece
    mask = exists if IN_FEATURES % (WARPS * _WIDTH) else True
    return gl.load(ptrs, mask, 0, eviction_policy="evict_first")


@gluon.jit
def _load_weights(packed, first_channel, start, SHAPE: gl.constexpr, PACKING: gl.constexpr):
    """Returns an iteration's codes, scales and any zero points."""
    codes, scales, zero_points, _, _ = packed
    PER_WORD: gl.constexpr = features_per_word(PACKING)
    loaded: gl.tuple = (
        _load_table(codes, first_channel, start, SHAPE, 8, BLOCK_WORDS),
        _load_table(scales, first_channel, start, SHAPE, PER_WORD, 1),
    )
    if zero_points is not None:
        loaded += (_load_table(zero_points, first_channel, start, SHAPE, PER_WORD, 1),)
    return loaded


@gluon.jit
def _offsets(MMA: gl.constexpr, SIZE: gl.constexpr):
    """Returns where an iteration's right operand is, in units of SIZE features.

    The shape is [warps, units in one step of each of the warp's blocks, 8 steps].
    """
    LAYOUT: gl.constexpr = gl.DotOperandLayout(1, MMA, 4 // SIZE)
    STEP: gl.constexpr = 16 // SIZE
    warp = gl.arange(0, gl.num_warps(), gl.SliceLayout(1, gl.SliceLayout(2, LAYOUT)))[:, None, None]
    UNITS: gl.constexpr = _WIDTH // BLOCK * STEP
    unit = gl.arange(0, UNITS, gl.SliceLayout(0, gl.SliceLayout(2, LAYOUT)))[None, :, None]
    step = gl.arange(0, 8, gl.SliceLayout(0, gl.SliceLayout(1, LAYOUT)))[None, None, :]
    return warp * (_WIDTH // SIZE) + (unit // STEP * 8 + step) * STEP + unit % STEP


@gluon.jit
def _load_inputs(vectors, start, IN_FEATURES: gl.constexpr, MMA: gl.constexpr):
    """Loads an iteration's features of each vector, as pairs, which stay packed until used."""
    pair = _offsets(MMA, 2)
    mask = pair < (IN_FEATURES - start) // 2 if IN_FEATURES % (gl.num_warps() * _WIDTH) else True
    loaded: gl.tuple = ()
    for i in gl.static_range(len(vectors)):
        ptrs = vectors[i].to(gl.pointer_type(gl.int32)) + pair + gl.multiple_of(start // 2, BLOCK)
        loaded += (gl.load(ptrs, mask, 0),)
    return loaded


@gluon.jit
def _as_operand(pairs, DTYPE: gl.constexpr, MMA: gl.constexpr):
    """Splits a result of `_load_inputs` into features."""
    values = halves(pairs, DTYPE).permute(0, 1, 3, 2).reshape(pairs.shape[0], 2 * pairs.shape[1], 8)
    return gl.convert_layout(values, gl.DotOperandLayout(1, MMA, 4), assert_trivial=True)


@gluon.jit
def _accumulate(
    state, weights, inputs, new_residual, start, IN_FEATURES: gl.constexpr, IS_FP4: gl.constexpr
):
    """Adds an iteration to the product, and to the sum of squares that the norm needs.

    `inputs` has `x`, then any norm's weight, then any residual. Every program computes the same sum
    of `x` and the residual, and program 0 alone stores it.
    """
    acc, squares = state
    WARPS: gl.constexpr = gl.num_warps()
    MMA: gl.constexpr = acc.type.layout
    DTYPE: gl.constexpr = new_residual.dtype.element_ty
    hidden = _as_operand(inputs[0], DTYPE, MMA)
    if len(inputs) > 2:
        hidden += _as_operand(inputs[2], DTYPE, MMA)
        k = _offsets(MMA, 1)
        end = gl.where(gl.program_id(0) == 0, IN_FEATURES - start, 0)
        gl.store(new_residual + k + start, hidden, k < end)
    if len(inputs) > 1:
        squares += gl.sum(hidden.to(gl.float32) * hidden.to(gl.float32), 1)
        hidden *= _as_operand(inputs[1], DTYPE, MMA)

    zero_points = unpack_scales(weights[2], False, DTYPE) if len(weights) > 2 else None
    tile = unpack(weights[0], unpack_scales(weights[1], IS_FP4, DTYPE), zero_points, IS_FP4)
    by_step = tile.reshape(WARPS, _ROWS, _WIDTH // BLOCK, 8, 16).permute(0, 3, 1, 2, 4)
    by_step = by_step.reshape(WARPS, 8 * _ROWS, _WIDTH // 8)
    by_step = gl.convert_layout(by_step, gl.DotOperandLayout(0, MMA, 4), assert_trivial=True)
    return mma_v2(by_step, hidden, acc), squares


@gluon.jit
def _packed_matvec(
    x,  # [1 or pairs, IN_FEATURES]
    packed,  # the fields of a `packing.Packed`
    bias,  # [CHANNELS], or None
    out,  # [pairs, OUT_FEATURES]
    residual,  # [IN_FEATURES], or None
    norm_weight,  # [IN_FEATURES], or None for no norm
    new_residual,  # [IN_FEATURES], output; never `residual`, which other programs still read
    experts,  # [pairs]: each pair's matrix in a stack; or None
    eps,
    X_STRIDE: gl.constexpr,  # 0 if all pairs have the same input
    IN_FEATURES: gl.constexpr,
    OUT_FEATURES: gl.constexpr,
    CHANNELS: gl.constexpr,  # of the matrix, or of the whole stack
    PACKING: gl.constexpr,  # the fields of a `packing.Packing`
    GATING: gl.constexpr,  # if it `has_gate`, a matrix has 2 * OUT_FEATURES channels: gate, then up
    USE_PDL: gl.constexpr,
):
    """Computes `weight @ rms_norm(x + residual) + bias`, followed by any gated activation.

    The grid is (tiles of channels, pairs). One program reads _ROWS channels whole, and each of its
    warps takes other features of them. An iteration starts the loads for the next one. The norm's
    1 / RMS is applied to the result.
    """
    WARPS: gl.constexpr = gl.num_warps()
    GATED: gl.constexpr = has_gate(GATING)
    SHAPE: gl.constexpr = IN_FEATURES, OUT_FEATURES, CHANNELS, GATED
    MMA: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [WARPS, 1, 1], [1, 16, 8])
    BLOCK_K: gl.constexpr = WARPS * _WIDTH
    first_channel = 0
    if experts is not None:
        # The first matmul of a layer's experts waits for their ids. It lets the second one start
        # only after that, so the second can read the ids, past L1, and its weights at once.
        if GATING is not None:
            wait_for_inputs(USE_PDL, WAIT_FIRST=True)
        expert = gl.load(experts + gl.program_id(1), cache_modifier=".cg")
        first_channel = expert * (2 * OUT_FEATURES if GATED else OUT_FEATURES)
    start = 0
    weights = _load_weights(packed, first_channel, start, SHAPE, PACKING)
    if experts is None or GATING is None:
        wait_for_inputs(USE_PDL, WAIT_FIRST=True)

    vectors: gl.tuple = (x + gl.program_id(1) * X_STRIDE,)
    if norm_weight is not None:
        vectors += (norm_weight,)
    if residual is not None:
        vectors += (residual,)
    inputs = _load_inputs(vectors, start, IN_FEATURES, MMA)
    state = (
        gl.zeros([WARPS, 8 * _ROWS, 8], gl.float32, MMA),
        gl.zeros([WARPS, 8], gl.float32, gl.SliceLayout(1, gl.DotOperandLayout(1, MMA, 4))),
    )
    for ahead in range(BLOCK_K, IN_FEATURES, BLOCK_K):
        next_weights = _load_weights(packed, first_channel, ahead, SHAPE, PACKING)
        next_inputs = _load_inputs(vectors, ahead, IN_FEATURES, MMA)
        state = _accumulate(
            state, weights, inputs, new_residual, ahead - BLOCK_K, IN_FEATURES, PACKING[2]
        )
        weights, inputs = next_weights, next_inputs
    start = (IN_FEATURES - 1) // BLOCK_K * BLOCK_K
    acc, squares = _accumulate(state, weights, inputs, new_residual, start, IN_FEATURES, PACKING[2])

    row = gl.arange(0, 8 * _ROWS, gl.SliceLayout(0, gl.SliceLayout(2, MMA)))[None, :, None]
    step = gl.arange(0, 8, gl.SliceLayout(0, gl.SliceLayout(1, MMA)))[None, None, :]
    kept = gl.where(row // _ROWS == step, acc, 0.0).reshape(WARPS, 8, _ROWS, 8)
    sums = gl.sum(gl.sum(kept, 1), 2)
    if norm_weight is None:
        result = gl.sum(sums, 0)
    else:
        # The two sums share one exchange between the warps.
        BY_WARP: gl.constexpr = gl.SliceLayout(1, sums.type.layout)
        squares = gl.convert_layout(gl.sum(squares, 1), BY_WARP, assert_trivial=True)
        both = gl.join(sums, gl.broadcast(squares[:, None], sums)[0])
        result, squares = gl.split(gl.sum(both, 0))
        result *= gl.rsqrt(squares / IN_FEATURES + eps)

    result = result.reshape(_ROWS, 1)
    BY_ROW: gl.constexpr = result.type.layout
    row, _ = indices(_ROWS, 1, BY_ROW)
    channel, column = row_channels(gl.program_id(0), row, OUT_FEATURES, GATED, _ROWS)
    result = finish(
        result, packed, bias, first_channel + channel, column < OUT_FEATURES, True, GATING,
        x.dtype.element_ty,
    )  # fmt: skip
    BY_COLUMN: gl.constexpr = result.type.layout
    column, _ = indices(result.shape[0], 1, BY_COLUMN)
    column += gl.program_id(0) * result.shape[0]
    gl.store(out + gl.program_id(1) * OUT_FEATURES + column, result, column < OUT_FEATURES)


def _is_lean(linear: Linear) -> bool:
    """Returns whether the format is the one that takes the fewest registers to unpack."""
    assert linear.grouped and linear.scales is not None
    is_symmetric = linear.scales.dtype == torch.bfloat16 and linear.zero_points is None
    return is_symmetric and linear.grouped.group_size == BLOCK.value


def fuses_norm(norm: Norm, linear: Linear) -> bool:
    """Returns whether `packed_matvec` has the registers for the norm that precedes this matrix.

    It never takes one in float16, where the input could overflow before it is divided by its RMS.
    """
    return _is_lean(linear) and norm.weight.dtype == torch.bfloat16 and linear.order is None


def _choose_warps(num_programs: int, in_features: int, can_be_crowded: bool) -> tuple[int, int]:
    """Returns a program's warps and a thread's registers.

    All programs should run at once, since one that started late would end long after the rest. An
    SM holds 16 warps with 128 registers for each thread, or 20 with 96.
    """
    if room := 16 * gpu().num_sms // num_programs:
        most = min(room, triton.cdiv(in_features, _WIDTH.value), 8)
        return 1 << (most.bit_length() - 1), 128
    return (1, 96) if can_be_crowded and num_programs <= 20 * gpu().num_sms else (2, 128)


def packed_matvec(
    x: Tensor,
    linear: Linear,
    gating: Gating | None = None,
    norm: Norm | None = None,
    residual: Tensor | None = None,
    experts: Tensor | None = None,
    dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns the result, and the new residual, which is `x` if none came in.

    For a stack, the result has a row for each of `experts`, and `x` has one row or as many.
    """
    *_, num_channels, in_features = linear.shape
    x = in_order(x, linear, experts)
    out_features = num_channels // 2 if has_gate(gating) else num_channels
    out = x.new_empty(1 if experts is None else len(experts), out_features, dtype=dtype)
    new_residual = x if residual is None else torch.empty_like(x)
    norm_weight, eps = (norm.weight, norm.eps) if norm else (None, 0.0)
    packed, packing = kernel_arguments(linear)
    num_tiles = triton.cdiv(num_channels, _ROWS.value)
    can_be_crowded = _is_lean(linear) and not norm
    num_warps, registers = _choose_warps(num_tiles * len(out), in_features, can_be_crowded)
    if experts is not None and in_features >= 4 * _WIDTH.value:
        num_warps, registers = 4, 128  # The experts' two matmuls overlap better in short programs.
    launch_early(
        _packed_matvec, (num_tiles, len(out)), x, packed, linear.bias, out, residual, norm_weight,
        new_residual, experts, eps, x.stride(0) if len(x) > 1 else 0, in_features, out_features,
        packed[-1], packing, gating, num_warps=num_warps, maxnreg=registers,
    )  # fmt: skip
    return out, new_residual
