"""Fits stored groups of weights to a rank's fused matrix, without changing any weight's value.

Kernels want one format for a whole matrix, and whole groups of a few sizes. A checkpoint's groups
may be larger, be cut by a rank's slice, be scattered by activation order, or differ between the
parts. So scales are repeated over smaller groups, narrower formats are widened, and scattered
input features are sorted by group, with zero weights filling up any group that a rank has part of.
"""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from headrace.kernels.state import GROUP_SIZES, GroupedWeights, GroupFormat
from headrace.worker.loading.formats.stored import GroupedMatrix


@dataclass(frozen=True)
class Columns:
    """Says which stored input feature each column of a matrix takes."""

    features: range
    """This rank's input features."""
    order: Tensor | None = None
    """An index into `features` for each column, or -1 for padding. None takes them as they are."""


def common_format(matrices: list[GroupedMatrix], features: range) -> GroupFormat | None:
    """Returns a format that holds these input features of all the matrices, if there is one."""
    formats = {matrix.format for matrix in matrices}
    kinds = {each.codes for each in formats}
    if len(kinds) > 1 and kinds != {"int4", "int8"}:
        return None
    reordered = any(matrix.group_index is not None for matrix in matrices)
    if reordered:
        counts = torch.cat([_groups(matrix, features).bincount() for matrix in matrices])
        divisor = math.gcd(*counts.unique().tolist())
    else:
        divisor = math.gcd(features.start, len(features), *(each.group_size for each in formats))
    sizes = [size for size in GROUP_SIZES if divisor % size == 0]
    if not (sizes or reordered):
        return None
    scale_dtypes = {each.scale_dtype for each in formats}
    return GroupFormat(
        max(formats, key=lambda each: each.bits).codes,
        max(sizes, default=GROUP_SIZES[0]),
        scale_dtypes.pop() if len(scale_dtypes) == 1 else torch.float32,
        any(each.zero_points for each in formats),
        reordered,
    )


def sort_features(
    stack: list[list[GroupedMatrix]], features: range, group_size: int
) -> Tensor | None:
    """Returns a `Columns.order` for each fused matrix, or None if one's parts need different ones.

    The result is [matrices, columns].
    """
    orders = []
    for parts in stack:
        groups, *others = (_groups(part, features) for part in parts)
        if not all(groups.equal(other) for other in others):
            return None
        counts = groups.bincount()
        padding = -counts % group_size
        sorted_groups, sorted_features = groups.sort(stable=True)
        order = torch.full((len(features) + int(padding.sum()),), -1)
        earlier_padding = (padding.cumsum(0) - padding)[sorted_groups]
        order[torch.arange(len(features)) + earlier_padding] = sorted_features
        orders.append(order)
    return torch.nn.utils.rnn.pad_sequence(orders, batch_first=True, padding_value=-1)


def regroup(
    lines: GroupedWeights,
    matrix: GroupedMatrix,
    channels: slice | Tensor,
    columns: Columns,
    storage: GroupFormat,
) -> GroupedWeights:
    """Takes these channels and columns of what `matrix.read` returned, in the format `storage`."""
    features, order, device = columns.features, columns.order, lines.codes.device
    codes = lines.codes[channels, features.start : features.stop]
    groups: slice | Tensor
    size = storage.group_size
    if order is None and matrix.group_index is None and size == matrix.format.group_size:
        groups = slice(features.start // size, features.stop // size)
    elif order is None:
        groups = _groups(matrix, features)[::size].to(device)
    else:  # A group that starts with padding is all padding, so its scale does not matter.
        groups = _groups(matrix, features)[order[::size]].to(device)
        codes = codes[:, order.to(device)]

    def by_group(tensor: Tensor) -> Tensor:
        """Indexes bytes if the type is FP8, for which torch lacks some indexing kernels."""
        raw = tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor
        return raw[channels][:, groups].view(tensor.dtype)

    scales = by_group(lines.scales).to(storage.scale_dtype)
    zero_points = None if lines.zero_points is None else by_group(lines.zero_points)
    middle = 2 ** (lines.format.bits - 1)  # In FP4 too, this code means zero.
    if order is not None and (is_padding := order < 0).any():
        zeros = torch.full_like(codes, middle)
        if zero_points is not None:
            zeros = zero_points.repeat_interleave(storage.group_size, 1)
        codes = torch.where(is_padding.to(device), zeros, codes)
    if zero_points is None and storage.zero_points:
        zero_points = torch.full_like(scales, middle, dtype=torch.uint8)
    elif zero_points is None and storage.bits > lines.format.bits:
        codes = codes + (2 ** (storage.bits - 1) - middle)
    factors = None if lines.factors is None else lines.factors[channels].contiguous()
    if zero_points is not None:
        zero_points = zero_points.contiguous()
    return GroupedWeights(storage, codes.contiguous(), scales.contiguous(), zero_points, factors)


def exact_format(matrix: GroupedMatrix, features: range) -> GroupFormat:
    """Returns a format for dequantizing these input features. Its groups may be single weights."""
    size = math.gcd(features.start, len(features), matrix.format.group_size)
    return replace(matrix.format, group_size=size if matrix.group_index is None else 1)


def _groups(matrix: GroupedMatrix, features: range) -> Tensor:
    """Returns the stored group of each of these input features."""
    if matrix.group_index is not None:
        return matrix.group_index[features.start : features.stop]
    return torch.arange(features.start, features.stop) // matrix.format.group_size
