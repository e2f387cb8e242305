"""Copies a rank's slices of stored matrices into the matrices that the backend has allocated.

Weights that must be unpacked, dequantized or rounded go to the device in pieces, and are worked on
there. So loading needs little memory beyond the model's own.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from headrace.kernels.interface import Ops
from headrace.kernels.reference.grouped import dequantize_groups
from headrace.kernels.reference.matrices import dequantize
from headrace.kernels.state import FP8, GroupedWeights, GroupFormat, Linear
from headrace.worker.loading.checkpoint import ReadFn
from headrace.worker.loading.formats.stored import (
    ALIGNMENT,
    FloatMatrix,
    GroupedMatrix,
    StoredMatrix,
)
from headrace.worker.loading.regrouping import Columns, exact_format, regroup
from headrace.worker.loading.rounding import round_to_int4

# A CPU does best with pieces that fit its caches. A GPU does best with few calls, so there a piece
# may also span several experts.
_WEIGHTS_AT_ONCE = {"cpu": 1 << 21, "cuda": 1 << 24}
_STACKED_AT_ONCE = {"cpu": 0, "cuda": 1 << 25}


class Destination(NamedTuple):
    """The output channels of `linear` from `first` on."""

    ops: Ops
    linear: Linear
    first: int
    gated: bool = False

    @property
    def device(self) -> torch.device:
        return self.linear.weight.device


class StoredCodes(NamedTuple):
    """Some output channels and input features of a matrix that is stored in groups."""

    matrix: GroupedMatrix
    channels: range | Tensor
    columns: Columns


def copy_codes(source: StoredCodes, into: Destination, read: ReadFn) -> None:
    """Copies weights into a grouped matrix, without changing any."""
    assert into.linear.grouped
    for first, lines in _read_codes(source, into.linear.grouped, into.device, read):
        into.ops.load_grouped(into.linear, into.first + first, lines, into.gated)


def matrices_at_once(stack: Linear) -> int:
    """Returns how many of a stack's matrices `copy_joined_codes` can take, which may be none."""
    return _STACKED_AT_ONCE[stack.weight.device.type] // math.prod(stack.shape[1:])


def copy_joined_codes(sources: list[StoredCodes], into: Destination, read: ReadFn) -> None:
    """Does what `copy_codes` does for each source in turn, but has the backend pack them as one."""
    storage = into.linear.grouped
    assert storage
    pieces = [
        lines for each in sources for _, lines in _read_codes(each, storage, into.device, read)
    ]
    fields: dict[str, Any] = {
        name: _concatenate([getattr(lines, name) for lines in pieces])
        for name, value in vars(pieces[0]).items()
        if isinstance(value, Tensor)
    }
    del pieces
    into.ops.load_grouped(into.linear, into.first, GroupedWeights(storage, **fields))


def copy_values(
    stored: StoredMatrix, channels: range | Tensor, features: range, into: Destination, read: ReadFn
) -> None:
    """Copies weights by their values, and rounds them to whatever format the destination has."""
    if isinstance(stored, FloatMatrix):
        _copy_floats(stored, channels, features, into, read)
        return
    source = StoredCodes(stored, channels, Columns(features))
    for first, lines in _read_codes(source, exact_format(stored, features), into.device, read):
        _store_values(dequantize_groups(lines), into, first)


def _copy_floats(
    stored: FloatMatrix, channels: range | Tensor, features: range, into: Destination, read: ReadFn
) -> None:
    weight, scales = stored.read(read)
    columns, block = slice(features.start, features.stop), stored.block[1] if stored.block else 1
    # FP8 is copied as it is only if `Weights` chose a format with the same blocks.
    same_fp8 = into.linear.format in (("fp8_blocks", "fp8_tiles") if stored.block else ("fp8",))
    if not into.linear.grouped and (scales is None or same_fp8):
        rows = _as_index(channels)
        if scales is not None:
            scales = scales[rows]
            if stored.block:  # Keep the scales of the blocks that this rank's slice touches.
                scales = scales[:, features.start // block : -(-features.stop // block)]
        lines = weight[rows][:, columns]
        into.ops.load_channels(into.linear, into.first, lines, into.gated, scales)
        return
    for first, chunk in _chunks(channels, weight.shape[1], into.device):
        lines = weight[_as_index(chunk)].to(into.device)
        if scales is not None:
            lines = dequantize(lines, scales[_as_index(chunk)].to(lines.device), block)
        _store_values(lines[:, columns], into, first)


def _read_codes(
    source: StoredCodes, storage: GroupFormat, device: torch.device, read: ReadFn
) -> Iterator[tuple[int, GroupedWeights]]:
    """Yields the source in pieces, each after the number of channels that come before it."""

    def fetch(name: str, index: Any) -> Tensor:
        return read(name)[index].to(device)

    matrix, channels, columns = source
    for first, chunk in _chunks(channels, columns.features.stop, device):
        rows: slice | Tensor
        if isinstance(chunk, range):
            start, end = chunk[0] // ALIGNMENT * ALIGNMENT, chunk[-1] + 1
            rows = slice(chunk[0] - start, end - start, chunk.step)
        else:
            start, end = int(chunk.min()) // ALIGNMENT * ALIGNMENT, int(chunk.max()) + 1
            rows = (chunk - start).to(device)
        yield first, regroup(matrix.read(fetch, slice(start, end)), matrix, rows, columns, storage)


def _store_values(lines: Tensor, into: Destination, offset: int) -> None:
    ops, linear, first, gated = into
    if linear.grouped:
        ops.load_grouped(linear, first + offset, round_to_int4(lines, linear.grouped), gated)
    else:
        ops.load_channels(linear, first + offset, lines, gated)


def _chunks(
    channels: range | Tensor, width: int, device: torch.device
) -> Iterator[tuple[int, range | Tensor]]:
    """Yields each piece of `channels`, after the number of channels that come before it."""
    count = max(_WEIGHTS_AT_ONCE[device.type] // width // 128, 1) * 128
    for first in range(0, len(channels), count):
        yield first, channels[first : first + count]


def _concatenate(tensors: list[Tensor]) -> Tensor:
    if tensors[0].dtype != FP8:
        return torch.cat(tensors)
    return torch.cat([each.view(torch.uint8) for each in tensors]).view(FP8)


def _as_index(channels: range | Tensor) -> slice | Tensor:
    if isinstance(channels, range):
        return slice(channels.start, channels.stop, channels.step)
    return channels
