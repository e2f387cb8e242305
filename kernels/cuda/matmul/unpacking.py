"""Holds the inner loop of the kernels that read matrices in a `GroupFormat`.

At four bits for each weight, the GPU has time for about four instructions on each. So no code is
converted. Its bits are masked into place in a 16-bit float, two at a time, and a multiplication
then gives the weight. `packing.py` describes the layout.

Between loading a tile and `tl.dot`, use only elementwise operations, constants, joins and views.
Triton then loads each thread's words straight into the registers where the tensor cores want them.
Even one `tl.arange` there would send the unpacked tile through shared memory.
"""

import triton
import triton.language as tl

from headrace.kernels.cuda.matmul.packing import BLOCK, FP4_SIGN_BITS, INTEGER_UNIT

_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)  # The interpreter runs no assembly.


@triton.jit
def _integer_pairs(words, BITS: tl.constexpr):
    """Splits each word into 16 / BITS words, which have one integer in each half."""
    if BITS == 4:
        return tl.join(tl.join(words, words >> 8), tl.join(words >> 4, words >> 12)) & 0x000F000F
    else:
        return tl.join(words, words >> 8) & 0x00FF00FF


@triton.jit
def _fp4_pair(words, INDEX: tl.constexpr, TARGET: tl.constexpr):
    """Turns one of the four FP4 codes in each half of a word into a 16-bit float.

    The sign goes to the top, and the other three bits to bit TARGET. There they are the float's
    lowest two bits of exponent and its highest of mantissa, so even subnormals mean the same.
    """
    SHIFT: tl.constexpr = TARGET - 3 * INDEX
    sizes = (words << SHIFT if SHIFT >= 0 else words >> -SHIFT) & (0x00070007 << TARGET)
    signs = (words << (15 - FP4_SIGN_BITS[INDEX])) & -0x7FFF8000  # The mask is 0x80008000.
    return signs | sizes


@triton.jit
def fp4_pairs(words, TARGET: tl.constexpr):
    """Splits each word into four words, which have one FP4 code in each half."""
    even = tl.join(_fp4_pair(words, 0, TARGET), _fp4_pair(words, 2, TARGET))
    return tl.join(even, tl.join(_fp4_pair(words, 1, TARGET), _fp4_pair(words, 3, TARGET)))


@triton.jit
def halves(words, DTYPE: tl.constexpr):
    """Returns [..., 2]: the low and the high half of each word, as 16-bit floats."""
    if _INTERPRETED:
        low, high = words.to(tl.int16), (words >> 16).to(tl.int16)
    else:
        # This does the same, but keeps LLVM from also splitting the shifts and masks before it.
        low, high = tl.inline_asm_elementwise(
            "mov.b32 {$0, $1}, $2;", "=h,=h,r", [words], (tl.int16, tl.int16), is_pure=True, pack=1
        )
    return tl.join(low, high).to(DTYPE, bitcast=True)


@triton.jit
def unpack_scales(words, IS_FP4: tl.constexpr, DTYPE: tl.constexpr):
    """Turns words, [channels, words], into scales or zero points, [channels, groups].

    In bfloat16, FP4's scales are 2 ** 112 times larger than in float16, and its codes are that much
    smaller.
    """
    if IS_FP4:
        pairs = _integer_pairs(words, 8)
        # A bfloat16 has three more bits of exponent, and setting them all gives that factor.
        pairs = (pairs << 4 | 0x70007000) if tl.bfloat16 == DTYPE else pairs << 7
        values = tl.permute(halves(pairs, DTYPE), (0, 1, 3, 2))
    else:
        values = halves(words, DTYPE)
    return tl.reshape(values, (words.shape[0], words.shape[1] * (4 if IS_FP4 else 2)))


@triton.jit
def _load_words(
    table,  # the codes, the scales or the zero points
    num_channels,
    channel,  # [BLOCK_N]
    start,
    in_features,
    FEATURES_PER_WORD: tl.constexpr,
    PIECE: tl.constexpr,  # how many of a channel's words are adjacent
    BLOCK_K: tl.constexpr,
):
    """Returns the words, [BLOCK_N, words], that cover BLOCK_K features from `start` on."""
    word = tl.arange(0, max(BLOCK_K // FEATURES_PER_WORD, 1))[None, :]
    piece = start // (PIECE * FEATURES_PER_WORD) + word // PIECE
    offsets = (piece.to(tl.int64) * num_channels + channel[:, None]) * PIECE + word % PIECE
    return tl.load(table + offsets, piece * (PIECE * FEATURES_PER_WORD) < in_features, 0)


@triton.jit
def _load_per_group(
    table,  # This and the next four are as in `_load_words`.
    num_channels,
    channel,
    start,
    in_features,
    GROUP: tl.constexpr,
    IS_FP4: tl.constexpr,
    DTYPE: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    """Returns scales or zero points, [BLOCK_N, groups, 1].

    They are loaded as whole words, because Triton does not pipeline smaller loads.
    """
    PER_WORD: tl.constexpr = GROUP * (4 if IS_FP4 else 2)
    if BLOCK_K == GROUP:
        # Only half of the word is wanted. Of these two loads, one is empty and gives zeros.
        if_low = tl.where(start % PER_WORD == 0, in_features, 0)
        if_high = in_features - if_low
        low = _load_words(table, num_channels, channel, start, if_low, PER_WORD, 1, BLOCK_K)
        high = _load_words(table, num_channels, channel, start, if_high, PER_WORD, 1, BLOCK_K)
        values = (low | high >> 16).to(tl.int16).to(DTYPE, bitcast=True)
    else:
        words = _load_words(table, num_channels, channel, start, in_features, PER_WORD, 1, BLOCK_K)
        values = unpack_scales(words, IS_FP4, DTYPE)
    return tl.reshape(values, (channel.shape[0], BLOCK_K // GROUP, 1))


@triton.jit
def load_tile(
    packed,  # the fields of a `packing.Packed`
    channel,  # [BLOCK_N]
    start,  # a multiple of BLOCK_K
    in_features,
    PACKING: tl.constexpr,  # the fields of a `packing.Packing`
    DTYPE: tl.constexpr,  # the model's type
    BLOCK_K: tl.constexpr,  # a multiple of BLOCK
):
    """Returns the weights [BLOCK_N, BLOCK_K], without the channels' factors."""
    BITS: tl.constexpr = PACKING[0]
    GROUP: tl.constexpr = PACKING[1]
    IS_FP4: tl.constexpr = PACKING[2]
    BLOCK_N: tl.constexpr = channel.shape[0]
    UNPACKED: tl.constexpr = DTYPE if BITS == 4 else tl.float16
    IS_BF16: tl.constexpr = tl.bfloat16 == UNPACKED

    code_words, scale_words, zero_point_words, _, num_channels = packed
    place = num_channels, channel, start, in_features
    words = _load_words(code_words, *place, 32 // BITS, BLOCK * BITS // 32, BLOCK_K)
    pairs = fp4_pairs(words, 6 if IS_BF16 else 9) if IS_FP4 else _integer_pairs(words, BITS)
    codes = tl.reshape(halves(pairs, UNPACKED), (BLOCK_N, BLOCK_K // BLOCK, 8, 8, 2))
    codes = tl.reshape(tl.permute(codes, (0, 1, 3, 2, 4)), (BLOCK_N, BLOCK_K // GROUP, GROUP))

    scales = _load_per_group(scale_words, *place, GROUP, IS_FP4, DTYPE, BLOCK_K)
    if not IS_FP4:
        if zero_point_words is None:
            offsets = tl.full(codes.shape, -(2 ** (BITS - 1)) * INTEGER_UNIT, UNPACKED)
        else:
            offsets = _load_per_group(zero_point_words, *place, GROUP, False, UNPACKED, BLOCK_K)
        # The code was read as a multiple of the smallest subnormal, which is 2 ** -133 or 2 ** -24.
        # Scaling it up and adding the offset rounds nothing.
        gain = tl.full(codes.shape, 2.0 ** (133 if IS_BF16 else 24) * INTEGER_UNIT, UNPACKED)
        codes = tl.fma(codes, gain, tl.broadcast_to(offsets, codes.shape)).to(DTYPE)
    return tl.reshape(codes * scales, (BLOCK_N, BLOCK_K))


@triton.jit
def apply_factors(values, packed, channel):
    """Multiplies each row of `values` by its channel's factor, if the format has factors."""
    _, _, _, factors, _ = packed
    if factors is not None:
        values = values.to(tl.float32) * tl.load(factors + channel)[:, None]
    return values


@triton.jit
def multiply(
    packed,  # This and the next are as in `load_tile`.
    channel,
    x_ptrs,  # [1, BLOCK_M]: the start of each token's input
    x_mask,  # as `x_ptrs`
    k_start,  # a multiple of BLOCK_K
    k_end,  # a multiple of BLOCK_K, or `in_features`
    in_features,
    PACKING: tl.constexpr,
    BLOCK_K: tl.constexpr,  # input features per iteration
    SLICES: tl.constexpr,  # If it is not 1, each warp takes one slice of an iteration's features.
):
    """Returns `weight @ x.T`, [BLOCK_N, BLOCK_M], over the features from `k_start` to `k_end`."""
    BLOCK_N: tl.constexpr = channel.shape[0]
    BLOCK_M: tl.constexpr = x_ptrs.shape[1]
    DTYPE: tl.constexpr = x_ptrs.dtype.element_ty
    acc = tl.zeros((BLOCK_N, BLOCK_M) if SLICES == 1 else (SLICES, BLOCK_N, BLOCK_M), tl.float32)
    for start in range(k_start, k_end, BLOCK_K):
        weight = load_tile(packed, channel, start, in_features, PACKING, DTYPE, BLOCK_K)
        if SLICES == 1:
            k = tl.arange(0, BLOCK_K)[:, None]
        else:
            WIDTH: tl.constexpr = BLOCK_K // SLICES
            weight = tl.permute(tl.reshape(weight, (BLOCK_N, SLICES, WIDTH)), (1, 0, 2))
            k = tl.arange(0, SLICES)[:, None, None] * WIDTH + tl.arange(0, WIDTH)[None, :, None]
        k += tl.multiple_of(start, BLOCK_K)
        acc = tl.dot(weight, tl.load(x_ptrs + k, x_mask & (k < in_features), 0.0), acc)
    result = acc if SLICES == 1 else tl.sum(acc, 0)
    return apply_factors(result, packed, channel)
