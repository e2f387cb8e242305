"""Resizes a picture on the worker's device, to exactly the pixels of Pillow's bicubic filter.

Pillow takes longer to resize a screenshot than to decode it, and the first token waits for that.
Its filter works in fixed point, so a GPU can do the same sums without a difference in rounding.
"""

import numpy as np
import torch
from torch import Tensor

_FRACTION_BITS = 22
_RADIUS = 2  # The filter reaches this many pixels, or proportionally more if the picture shrinks.


def resize(picture: Tensor, height: int, width: int) -> Tensor:
    """Resizes bytes [rows, columns, 3]. Like Pillow, it rounds to bytes after each axis."""
    for axis, size in (1, width), (0, height):
        if picture.shape[axis] != size:
            picture = _resize_axis(picture, axis, size)
    return picture


def _resize_axis(picture: Tensor, axis: int, size: int) -> Tensor:
    taps = torch.from_numpy(_taps(picture.shape[axis], size))
    if picture.is_cuda:
        taps = taps.pin_memory().to(picture.device, non_blocking=True)
    shape = (*picture.shape[:axis], size, *picture.shape[axis + 1 :])
    total = picture.new_full(shape, 1 << (_FRACTION_BITS - 1), dtype=torch.int32)
    for sources, weights in taps:
        total += picture.index_select(axis, sources) * weights.view(size, *[1] * (2 - axis))
    total >>= _FRACTION_BITS
    return total.clamp_(0, 255).to(torch.uint8)


def _taps(old: int, new: int) -> np.ndarray:
    """Returns [taps, 2, new]: the indices of the old pixels in each new one, and their weights."""
    stretch = max(old / new, 1)
    centres = (np.arange(new) + 0.5) * (old / new)
    first, end = (
        (centres + reach * stretch + 0.5).astype(int).clip(0, old) for reach in (-_RADIUS, _RADIUS)
    )
    sources = first + np.arange((end - first).max())[:, None]
    x = np.abs((sources - centres + 0.5) * (1 / stretch))
    weights = np.where(x < 1, (1.5 * x - 2.5) * x * x + 1, (((x - 5) * x + 8) * x - 4) * -0.5)
    weights[(x >= _RADIUS) | (sources >= end)] = 0
    weights = weights / weights.cumsum(0)[-1] * (1 << _FRACTION_BITS)  # Pillow sums in this order.
    rounded = np.trunc(weights + np.copysign(0.5, weights))
    return np.stack([sources.clip(max=old - 1), rounded], 1).astype(np.int32)
