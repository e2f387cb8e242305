"""Allocates and loads matrices in a `GroupFormat`, packed so that unpacking them is cheap.

`unpacking.py` and the kernels in `hopper/` are the other half, and must agree on the layout. Every
tensor is a row of 32-bit words for each channel, padded with zeros:

    weight       The codes, in blocks of 128 features. A block is an 8 x 8 matrix of pairs of
                 neighbouring features, stored transposed, so that a word holds only what one thread
                 gives to the tensor cores. A pair has one code in each half of its word.
    scales       For integers, the scale / INTEGER_UNIT in the model's type. For FP4, a byte with
                 five bits of exponent and three of mantissa, relative to the channel's factor.
    zero_points  -zero point * INTEGER_UNIT, in the type that `unpacked_dtype` gives.

A row is cut into pieces, each of which is a block of codes or one word of scales or zero points.
Memory holds every channel's first piece, then every channel's second, and so on, so the bytes of a
tile of channels are adjacent. The tensors are views of it, with the shape [channels, pieces, ...].
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from headrace.errors import StartupError
from headrace.kernels.state import GroupedWeights, GroupFormat, Linear

BLOCK = tl.constexpr(128)
# An unpacked integer code is a multiple of this. It cannot be 1, because a code is first read as a
# subnormal float16, and no float16 is large enough to multiply that back up to 1.
INTEGER_UNIT = tl.constexpr(2.0**-9)
# Half a word holds four FP4 codes. Code i has its size at bit 3 * i, and its sign at this bit. In
# bfloat16, one shift then puts both parts in place for two of the four.
FP4_SIGN_BITS = tl.constexpr((13, 12, 15, 14))


class Packing(NamedTuple):
    """Describes a matrix's format to a kernel, which takes it as a plain tuple."""

    bits: int
    group_size: int
    is_fp4: bool


class Packed(NamedTuple):
    """A matrix's tensors, which a kernel takes as a plain tuple."""

    words: Tensor
    scales: Tensor
    zero_points: Tensor | None
    factors: Tensor | None  # [channels], float32; only for FP4
    num_channels: int  # of the matrix, or of the whole stack


def kernel_arguments(linear: Linear) -> tuple[tuple[object, ...], tuple[object, ...]]:
    """Returns the fields of a matrix's `Packed`, and those of its `Packing`."""
    storage = linear.grouped
    assert storage and linear.scales is not None
    zero_points = None if linear.zero_points is None else linear.zero_points.view(torch.int32)
    scales = linear.scales.view(torch.int32)
    num_channels = linear.weight.stride(-2) // linear.weight.shape[-1]
    packed = Packed(linear.weight, scales, zero_points, linear.factors, num_channels)
    return (*packed,), (*Packing(storage.bits, storage.group_size, linear.factors is not None),)


def unpacked_dtype(bits: int, dtype: torch.dtype) -> torch.dtype:
    """Returns the type in which the kernels read codes. bfloat16 is too short for eight bits."""
    return dtype if bits == 4 else torch.float16


def new_grouped(
    shape: tuple[int, ...],
    dtype: torch.dtype,
    device: torch.device,
    biased: bool,
    storage: GroupFormat,
) -> Linear | None:
    """Allocates a packed matrix. A float32 model gets none, since it uses no tensor cores."""
    if dtype == torch.float32:
        return None
    *channels, in_features = shape
    is_fp4 = storage.codes in ("nvfp4", "mxfp4")
    # Two blocks' scales always fill whole words.
    num_groups = triton.cdiv(in_features, 2 * BLOCK.value) * 2 * BLOCK.value // storage.group_size

    def zeros(of: torch.dtype, *size: int) -> Tensor:
        return torch.zeros(size, dtype=of, device=device)

    def per_group(of: torch.dtype) -> Tensor:
        per_word = 4 // of.itemsize
        return zeros(of, num_groups // per_word, *channels, per_word).movedim(0, -2)

    num_blocks, block_words = (
        triton.cdiv(in_features, BLOCK.value),
        BLOCK.value * storage.bits // 32,
    )
    return Linear(
        zeros(torch.int32, num_blocks, *channels, block_words).movedim(0, -2),
        zeros(dtype, *channels) if biased else None,
        per_group(torch.uint8 if is_fp4 else dtype),
        format=storage,
        shape=shape,
        zero_points=per_group(unpacked_dtype(storage.bits, dtype)) if storage.zero_points else None,
        factors=zeros(torch.float32, *channels) if is_fp4 else None,
    )


def _pack_codes(codes: Tensor, bits: int, is_fp4: bool) -> Tensor:
    """Turns codes [channels, in_features] into words."""
    padded = functional.pad(codes, (0, -codes.shape[1] % BLOCK.value))
    transposed = padded.unflatten(1, (-1, 8, 8, 2)).transpose(2, 3)
    halves = torch.zeros((), dtype=torch.int16, device=codes.device)
    for i, pairs in enumerate(transposed.reshape(len(codes), -1, 16 // bits, 2).unbind(2)):
        code = pairs.short()
        field = (
            (code & 7) << 3 * i | code >> 3 << FP4_SIGN_BITS.value[i]
            if is_fp4
            else code << bits * i
        )
        halves = halves | field
    return halves.flatten(1).view(torch.int32)


def _pack_fp4_scales(lines: GroupedWeights) -> tuple[Tensor, Tensor]:
    """Returns a byte for each group's scale, and each channel's factor.

    A byte is the top of a positive float16. The channel's largest scale gets the highest exponent,
    so only a scale below 2 ** -29 of that one is rounded.
    """
    scales = lines.scales.double()
    if lines.format.codes == "mxfp4":
        scales = torch.exp2(scales - 127)
    if not (scales >= 0).all():
        raise StartupError("the checkpoint has an NVFP4 scale that is negative or not a number")
    _, exponent = torch.frexp(scales.amax(1))  # The scales are below 2 ** exponent.
    power = torch.exp2(exponent.double())
    relative = (scales * 2**16 / power[:, None]).half()
    # The kernels read a code as 2 ** -14 times its value.
    factors = power * 2 ** (14 - 16) * (1 if lines.factors is None else lines.factors)
    return (relative.view(torch.int16) >> 7).byte(), factors


def load_grouped(linear: Linear, first: int, lines: GroupedWeights, gated: bool = False) -> None:
    """Packs `lines` into the output channels from `first` on."""
    assert linear.scales is not None
    channels = slice(first, first + len(lines.codes))

    def store(table: Tensor, rows: Tensor) -> None:
        padded = functional.pad(rows, (0, table[0].numel() - rows.shape[1]))
        table[channels] = padded.unflatten(1, table.shape[1:])

    store(linear.weight, _pack_codes(lines.codes, lines.format.bits, linear.factors is not None))
    if linear.factors is None:
        store(linear.scales, lines.scales.float() / INTEGER_UNIT.value)
        if linear.scales.dtype == torch.float16 and linear.scales[channels].isinf().any():
            raise StartupError("a weight's scale is too large for float16; use --dtype bfloat16")
    else:
        scales, linear.factors[channels] = _pack_fp4_scales(lines)
        store(linear.scales, scales)
    if linear.zero_points is not None and lines.zero_points is not None:
        store(linear.zero_points, lines.zero_points * -INTEGER_UNIT.value)
