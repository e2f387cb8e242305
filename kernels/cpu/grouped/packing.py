"""Stores a grouped matrix in the order that its matmul reads it, as one stream of bytes.

The matrix is cut into the same panels as any other (see `runtime/packing.py`), and a panel into
groups of input features. The packed shape is [panels, groups, words], and each group holds:

    codes        [words of each channel, PANEL], int32
    scales       [PANEL], in the format's type
    zero points  [PANEL], uint8, if the format has them

A word of 8-bit codes holds four adjacent input features of one channel. A word of 4-bit codes holds
eight: the first four in its bytes' low halves, and the others in their high halves.

`Linear.scales` is a float32 factor for each output channel, as it is in every matrix on the CPU.
"""

import math
from dataclasses import dataclass

import torch

from headrace.kernels.cpu.runtime.packing import PANEL, Slab
from headrace.kernels.cpu.runtime.vectors import LANES
from headrace.kernels.state import GroupedWeights, GroupFormat, Linear


@dataclass(frozen=True)
class GroupedLinear(Linear):
    """A grouped matrix on the CPU, which knows how precise its inputs must be."""

    terms: int = 1  # how many 16-bit integers stand for each activation; see `inputs.py`


def group_offsets(storage: GroupFormat) -> tuple[int, int, int]:
    """Returns the bytes at which a group's scales start, its zero points start, and it ends."""
    scales = PANEL * storage.group_size * storage.bits // 8
    zero_points = scales + PANEL * storage.scale_dtype.itemsize
    return scales, zero_points, zero_points + PANEL * storage.zero_points


def new_grouped(
    shape: tuple[int, ...],
    dtype: torch.dtype,
    device: torch.device,
    biased: bool,
    storage: GroupFormat,
) -> Linear:
    *stack, out_features, in_features = shape
    panels, groups = math.ceil(out_features / PANEL), in_features // storage.group_size
    packed_shape = *stack, panels, groups, group_offsets(storage)[-1] // 4
    weight = Slab.zeros(4 * math.prod(packed_shape)).view(torch.int32).view(packed_shape)
    bias, factors = torch.zeros(*stack, out_features), torch.ones(*stack, out_features)
    terms = 2 if dtype == torch.float32 else 1
    return GroupedLinear(weight, bias, factors, format=storage, shape=shape, terms=terms)


def load_grouped(linear: Linear, first: int, lines: GroupedWeights, gated: bool = False) -> None:
    assert linear.scales is not None
    count, groups = lines.scales.shape
    channels = torch.arange(first, first + count)
    if gated:
        half, channels = channels // (len(linear.scales) // 2), channels % (len(linear.scales) // 2)
        panel, lane = channels // LANES, half * LANES + channels % LANES
    else:
        panel, lane = channels // PANEL, channels % PANEL
    words = lines.codes.contiguous().view(torch.int32)
    if lines.format.bits == 4:
        words = words[:, ::2] | words[:, 1::2] << 4

    packed = linear.weight.view(torch.uint8)
    codes, scales, zero_points = packed.tensor_split(group_offsets(lines.format)[:2], -1)
    codes = codes.view(torch.int32).unflatten(-1, (-1, PANEL))
    codes[panel, :, :, lane] = words.unflatten(1, (groups, -1))
    scales.view(lines.format.scale_dtype)[panel, :, lane] = lines.scales
    if lines.zero_points is not None:
        zero_points[panel, :, lane] = lines.zero_points
    if lines.factors is not None:
        linear.scales[first : first + count] = lines.factors
