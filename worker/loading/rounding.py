"""Rounds weights to 4 bits for `--quantization int4`, without any calibration data.

A group of 32 weights shares a 16-bit scale, which makes 4.5 bits for each weight.
"""

import torch
from torch import Tensor

from headrace.kernels.state import GroupedWeights, GroupFormat


def int4_format(in_features: int) -> GroupFormat | None:
    """Returns the format to round a matrix to, or None if no group size divides its width."""
    sizes = [size for size in (32, 16) if in_features % size == 0]
    return GroupFormat("int4", sizes[0], torch.bfloat16) if sizes else None


def round_to_int4(weight: Tensor, storage: GroupFormat) -> GroupedWeights:
    """Rounds each group of `weight` [channels, in_features] to multiples of a scale, -8 to 7."""
    groups = weight.float().unflatten(1, (-1, storage.group_size))
    # The weight of the largest magnitude becomes -8, whatever its sign, so all 16 codes are of use.
    low, high = groups.amin(2, keepdim=True), groups.amax(2, keepdim=True)
    step = torch.where(high > -low, high, low) / -8
    levels = (groups / step).nan_to_num_().round_().clamp_(-8, 7)
    # Least squares then gives the best scale for those levels.
    scales = (groups * levels).sum(2) / levels.square().sum(2).clamp_(min=1)
    return GroupedWeights(storage, levels.add_(8).byte().flatten(1), scales.to(storage.scale_dtype))
