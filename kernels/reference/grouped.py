"""Allocates, loads and dequantizes matrices that have a scale for each group of input features.

This backend keeps the layout of `GroupedWeights`, except that two 4-bit codes share a byte, with
the earlier one in the low half. It multiplies by dequantizing the whole matrix first.
"""

import torch
from torch import Tensor

from headrace.kernels.state import FP4_VALUES, GroupedWeights, GroupFormat, Linear


def new_grouped(
    shape: tuple[int, ...],
    dtype: torch.dtype,
    device: torch.device,
    biased: bool,
    storage: GroupFormat,
) -> Linear:
    *channels, in_features = shape
    groups = *channels, in_features // storage.group_size

    def empty(size: tuple[int, ...], of: torch.dtype = torch.uint8) -> Tensor:
        return torch.empty(size, dtype=of, device=device)

    return Linear(
        empty((*channels, in_features * storage.bits // 8)),
        empty(shape[:-1], dtype) if biased else None,
        empty(groups, storage.scale_dtype),
        format=storage,
        shape=shape,
        zero_points=empty(groups) if storage.zero_points else None,
        factors=empty(shape[:-1], torch.float32) if storage.codes == "nvfp4" else None,
    )


def load_grouped(linear: Linear, first: int, lines: GroupedWeights, gated: bool = False) -> None:
    codes = lines.codes
    if lines.format.bits == 4:
        codes = codes[:, ::2] | codes[:, 1::2] << 4
    targets = linear.weight, linear.scales, linear.zero_points, linear.factors
    sources = codes, lines.scales, lines.zero_points, lines.factors
    for target, source in zip(targets, sources, strict=True):
        if target is not None and source is not None:
            target[first : first + len(source)] = source


def unpack(linear: Linear) -> GroupedWeights:
    """Returns what was loaded into a grouped matrix of this backend."""
    assert linear.grouped and linear.scales is not None
    codes = split_nibbles(linear.weight) if linear.grouped.bits == 4 else linear.weight
    return GroupedWeights(linear.grouped, codes, linear.scales, linear.zero_points, linear.factors)


def split_nibbles(packed: Tensor) -> Tensor:
    """Turns bytes [..., n] into their halves [..., 2 * n], each byte's low half first."""
    return torch.stack([packed & 15, packed >> 4], -1).flatten(-2)


def dequantize_groups(lines: GroupedWeights) -> Tensor:
    """Returns the weights [channels, in_features] in float32. This defines what a format means."""
    storage = lines.format
    codes = lines.codes.unflatten(1, (-1, storage.group_size))
    if storage.codes in ("nvfp4", "mxfp4"):
        values = torch.tensor(FP4_VALUES, device=codes.device)[codes.int()]
    elif lines.zero_points is None:
        values = codes.float() - 2 ** (storage.bits - 1)
    else:
        values = codes.float() - lines.zero_points[..., None]
    scales = lines.scales.float()
    if storage.codes == "mxfp4":
        scales = torch.exp2(scales - 127)
    if lines.factors is not None:
        scales = scales * lines.factors[:, None]
    return values.mul_(scales[..., None]).flatten(1)
