"""Holds what both Hopper kernels do to a tile of channels: find it, unpack it and finish its sums.

A tile has a row for each channel. Each warp takes 16 rows, as the tensor cores do.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from headrace.kernels.cuda.launching import gpu
from headrace.kernels.cuda.matmul.packing import BLOCK, INTEGER_UNIT
from headrace.kernels.cuda.matmul.unpacking import fp4_pairs, halves
from headrace.kernels.cuda.pointwise import apply_gate, has_gate
from headrace.kernels.state import Linear

BLOCK_WORDS = gl.constexpr(BLOCK.value // 8)  # the words in a block of 4-bit codes
# Symmetric integers in bfloat16 unpack to this many times their value; see `unpack`.
_SHRINK = gl.constexpr(2.0**-32)


def suits_hopper(linear: Linear) -> bool:
    """Returns whether this is a Hopper GPU, and the matrix has 4-bit codes."""
    return linear.grouped is not None and linear.grouped.bits == 4 and gpu().is_hopper


@gluon.constexpr_function
def features_per_word(packing):
    """Returns how many features one word of scales or zero points covers."""
    _, group_size, is_fp4 = packing
    return group_size * (4 if is_fp4 else 2)


@gluon.constexpr_function
def row_layout(rows, words, warps, run):
    """Returns a layout of [rows, words] that gives a thread the same rows as the tensor cores do.

    The four threads that share a row take `run` words each in turn. With 0, they all hold it whole.
    """

    def powers_below(limit):
        return [1 << bit for bit in range(limit.bit_length() - 1)]

    registers = [[0, word] for word in powers_below(words) if word not in (run, 2 * run)]
    registers += [[8, 0]] + [[16 * warps * each, 0] for each in powers_below(rows // 16 // warps)]
    lanes = [[0, run], [0, 2 * run], [1, 0], [2, 0], [4, 0]]
    warp_bases = [[16 * warp, 0] for warp in powers_below(warps)]
    return gl.DistributedLinearLayout(registers, lanes, warp_bases, [], [rows, words])


@gluon.jit
def indices(ROWS: gl.constexpr, COLUMNS: gl.constexpr, LAYOUT: gl.constexpr):
    """Returns the rows, [ROWS, 1], and the columns, [1, COLUMNS], of a tensor in this layout."""
    row = gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))
    return row[:, None], gl.arange(0, COLUMNS, gl.SliceLayout(0, LAYOUT))[None, :]


@gluon.jit
def row_channels(tile, row, out_features, GATED: gl.constexpr, ROWS: gl.constexpr):
    """Returns the channel of each row of a tile, and its output column, which may be out of range.

    A GATED tile has eight rows of the gate, then the same eight of up, and so on. The tensor
    cores give rows that are eight apart to one thread.
    """
    if not GATED:
        return tile * ROWS + row, tile * ROWS + row
    else:
        column = tile * (ROWS // 2) + (row // 16 * 8 + row % 8)
        return column + row // 8 % 2 * out_features, column


@gluon.jit
def _in_feature_order(pairs):
    """Turns [rows, words, 2, 2, 2] into [rows, features]. See `unpack` for the words."""
    ROWS: gl.constexpr = pairs.shape[0]
    WIDTH: gl.constexpr = pairs.shape[1] * 8
    STEPS: gl.constexpr = min(WIDTH, BLOCK) // 16
    blocks = pairs.reshape(ROWS, WIDTH // (16 * STEPS), 8, STEPS, 2)
    return blocks.permute(0, 1, 3, 2, 4).reshape(ROWS, WIDTH)


@gluon.jit
def _spread(values, codes):
    """Repeats each group's value, [rows, groups], for each of its codes. No data moves."""
    groups = codes.reshape(codes.shape[0], values.shape[1], codes.shape[1] // values.shape[1])
    values = gl.convert_layout(values, gl.SliceLayout(2, groups.type.layout), assert_trivial=True)
    values, _ = gl.broadcast(values[:, :, None], groups)
    return gl.convert_layout(values.reshape(codes.shape), codes.type.layout, assert_trivial=True)


@gluon.jit
def unpack(
    words,  # [rows, words]: whole blocks, or every other word of a block, which is half of it
    scales,  # [rows, groups], from `unpacking.unpack_scales`
    zero_points,  # as `scales`, or None
    IS_FP4: gl.constexpr,
):
    """Returns the weights [rows, features], which are right but for a factor that `finish` applies.

    Each is rounded just as in `unpacking.load_tile`, but integers take fewer instructions.
    """
    DTYPE: gl.constexpr = scales.dtype
    IS_BF16: gl.constexpr = gl.bfloat16 == DTYPE
    if IS_FP4:
        codes = _in_feature_order(halves(fp4_pairs(words, 6 if IS_BF16 else 9), DTYPE))
        return codes * _spread(scales, codes)
    else:
        # A code is read as a multiple of the smallest subnormal. Every other one stays four bits
        # higher, which saves a shift, and gets 16 times less gain.
        shifted = gl.join(words, words >> 8)
        pairs = gl.join(shifted & 0x000F000F, shifted & 0x00F000F0)
        codes = _in_feature_order(halves(pairs, DTYPE))
        FUSED: gl.constexpr = IS_BF16 and zero_points is None
        UNIT: gl.constexpr = INTEGER_UNIT * (_SHRINK if FUSED else 1.0)
        gain = gl.full_like(shifted, 2.0 ** (133 if IS_BF16 else 24) * UNIT, dtype=DTYPE)
        gain = gl.join(gain, gain * 0.0625)
        gain = _in_feature_order(gl.join(gain, gain))
        scales = _spread(scales, codes)
        if zero_points is None:
            # Triton 3.6 would turn so small a bfloat16 constant into zero.
            offsets = gl.full_like(codes, -8 * UNIT, dtype=gl.float32).to(DTYPE)
        else:
            offsets = _spread(zero_points, codes)
        if FUSED:
            # Both products are exact, and a group shares them. _SHRINK keeps the first one finite.
            return gl.fma(codes, gain * scales, offsets * scales)
        else:
            return gl.fma(codes, gain, offsets) * scales


@gluon.jit
def finish(
    sums,  # [rows, tokens]
    packed,  # the fields of a `packing.Packed`
    bias,  # [channels], or None
    channel,  # [rows, 1]
    mask,  # [rows, 1]: which channels exist
    adds_bias,
    GATING: gl.constexpr,
    DTYPE: gl.constexpr,
):
    """Applies factors, bias and any activation. A gate leaves half as many rows."""
    _, _, zero_points, factors, _ = packed
    if factors is not None:
        sums *= gl.load(factors + channel, mask, 0.0)
    elif gl.bfloat16 == DTYPE and zero_points is None:
        sums *= 1 / _SHRINK
    if bias is not None:
        sums += gl.where(adds_bias, gl.load(bias + channel, mask, 0.0).to(gl.float32), 0.0)
    if has_gate(GATING):
        ROWS: gl.constexpr = sums.shape[0]
        gate, up = gl.split(sums.reshape(ROWS // 16, 2, 8, sums.shape[1]).permute(0, 2, 3, 1))
        sums = apply_gate(gate, up, GATING).reshape(ROWS // 2, sums.shape[1])
    elif GATING is not None:
        sums = apply_gate(sums, sums, GATING)
    return sums
