"""Copies a rank's slice of one stored matrix into the matrix that the backend has allocated.

Weights that must be unpacked, dequantized or rounded go a few channels at a time, so loading needs
little memory beyond the model's own.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor

from headrace.kernels.interface import Ops
from headrace.kernels.reference.grouped import dequantize_groups, round_to_int4
from headrace.kernels.reference.matrices import dequantize
from headrace.kernels.state import Linear
from headrace.worker.loading.checkpoint import ReadFn
from headrace.worker.loading.formats.stored import (
    ALIGNMENT,
    FloatMatrix,
    GroupedMatrix,
    StoredMatrix,
)
from headrace.worker.loading.regrouping import Columns, exact_format, regroup

# A CPU does best with pieces that fit its caches, and a GPU with few calls.
_WEIGHTS_AT_ONCE = {"cpu": 1 << 21, "cuda": 1 << 24}


class Destination(NamedTuple):
    """The output channels of `linear` from `first` on."""

    ops: Ops
    linear: Linear
    first: int
    gated: bool


def copy_matrix(
    stored: StoredMatrix,
    channels: range | Tensor,
    columns: Columns | range,
    into: Destination,
    read: ReadFn,
) -> None:
    """Copies the stored codes if it is given `Columns`, and otherwise the weights' values."""
    if isinstance(stored, GroupedMatrix):
        _copy_grouped(stored, channels, columns, into, read)
    else:
        assert isinstance(columns, range)
        _copy_floats(stored, channels, columns, into, read)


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
    for first, chunk in _chunks(channels, weight.shape[1], into):
        lines = weight[_as_index(chunk)].to(into.linear.weight.device)
        if scales is not None:
            lines = dequantize(lines, scales[_as_index(chunk)].to(lines.device), block)
        _store_values(lines[:, columns], into, first)


def _copy_grouped(
    stored: GroupedMatrix,
    channels: range | Tensor,
    columns: Columns | range,
    into: Destination,
    read: ReadFn,
) -> None:
    def fetch(name: str, index: Any) -> Tensor:
        return read(name)[index].to(into.linear.weight.device)

    features = columns if isinstance(columns, range) else columns.features
    for first, chunk in _chunks(channels, features.stop, into):
        rows: slice | Tensor
        if isinstance(chunk, range):
            start, end = chunk[0] // ALIGNMENT * ALIGNMENT, chunk[-1] + 1
            rows = slice(chunk[0] - start, end - start, chunk.step)
        else:
            start, end = int(chunk.min()) // ALIGNMENT * ALIGNMENT, int(chunk.max()) + 1
            rows = (chunk - start).to(into.linear.weight.device)
        lines = stored.read(fetch, slice(start, end))
        if isinstance(columns, Columns):
            assert into.linear.grouped
            lines = regroup(lines, stored, rows, columns, into.linear.grouped)
            into.ops.load_grouped(into.linear, into.first + first, lines, into.gated)
        else:
            lines = regroup(lines, stored, rows, Columns(features), exact_format(stored, features))
            _store_values(dequantize_groups(lines), into, first)


def _store_values(lines: Tensor, into: Destination, offset: int) -> None:
    ops, linear, first, gated = into
    if linear.grouped:
        ops.load_grouped(linear, first + offset, round_to_int4(lines, linear.grouped), gated)
    else:
        ops.load_channels(linear, first + offset, lines, gated)


def _chunks(
    channels: range | Tensor, width: int, into: Destination
) -> Iterator[tuple[int, range | Tensor]]:
    """Yields each piece of `channels`, after the number of channels that come before it."""
    count = max(_WEIGHTS_AT_ONCE[into.linear.weight.device.type] // width // 128, 1) * 128
    for first in range(0, len(channels), count):
        yield first, channels[first : first + count]


def _as_index(channels: range | Tensor) -> slice | Tensor:
    if isinstance(channels, range):
        return slice(channels.start, channels.stop, channels.step)
    return channels
