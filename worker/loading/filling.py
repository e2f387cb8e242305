"""Schedules the loaders that fill a matrix, once `Weights` has allocated it.

Nothing is copied until `Checkpoint.loading` runs them, in any order and on several threads.
"""

from collections.abc import Iterator
from functools import partial
from itertools import accumulate

from torch import Tensor

from headrace.errors import StartupError
from headrace.kernels.interface import Ops
from headrace.kernels.state import Linear
from headrace.worker.loading.checkpoint import Checkpoint
from headrace.worker.loading.copying import (
    Destination,
    StoredCodes,
    copy_codes,
    copy_joined_codes,
    copy_values,
    matrices_at_once,
)
from headrace.worker.loading.formats.stored import GroupedMatrix
from headrace.worker.loading.slices import Part, WeightSlice


class Filler:
    """Has a checkpoint load its matrices into those of one backend."""

    def __init__(self, checkpoint: Checkpoint, ops: Ops) -> None:
        self._checkpoint, self._ops = checkpoint, ops

    def values(
        self, linear: Linear, parts: list[Part], biased: bool = False, gated: bool = False
    ) -> None:
        """Loads the parts' values and biases into consecutive channels of `linear`."""
        for start, (part, stored) in _with_starts(parts):
            into = Destination(self._ops, linear, start, gated)
            load = partial(copy_values, stored, part.out_indices, part.in_range, into)
            self._checkpoint.schedule(load, _nbytes(linear, part.out_features))
        self.biases(linear, parts, biased)

    def codes(self, linear: Linear, sources: list[StoredCodes], gated: bool) -> None:
        """Does the same with the stored codes, for a grouped matrix that can hold them all."""
        start = 0
        for source in sources:
            load = partial(copy_codes, source, Destination(self._ops, linear, start, gated))
            self._checkpoint.schedule(load, _nbytes(linear, len(source.channels)))
            start += len(source.channels)

    def stacked_codes(self, stack: Linear, sources: list[list[StoredCodes]]) -> None:
        """Like `codes`, for a stack. `sources` has a list for each of its matrices."""
        if not (count := matrices_at_once(stack)):
            for index, parts in enumerate(sources):
                self.codes(stack.member(index), parts, False)
            return
        joined, channels = stack.joined(), stack.shape[1]
        for first in range(0, len(sources), count):
            some = sources[first : first + count]
            into = Destination(self._ops, joined, first * channels)
            load = partial(copy_joined_codes, [part for parts in some for part in parts], into)
            self._checkpoint.schedule(load, _nbytes(stack, len(some) * channels))

    def biases(self, linear: Linear, parts: list[Part], biased: bool) -> None:
        """Loads the parts' biases, which `values` does by itself."""
        for start, (part, stored) in _with_starts(parts):
            if biased:
                assert linear.bias is not None
                self._bias(linear.bias[start : start + part.out_features].zero_(), part)
            elif isinstance(stored, GroupedMatrix) and f"{part.module}.bias" in self._checkpoint:
                self._zeros(f"{part.module}.bias", part.shape[:1])

    def _bias(self, bias: Tensor, part: WeightSlice) -> None:
        def load(stored: Tensor) -> None:
            # Ranks that split the input channels sum their outputs, so only one may add the bias.
            if part.in_range.start == 0:
                whole = stored[part.in_stack[0]] if part.in_stack else stored
                bias.copy_(whole[part.out_channels])

        if part.in_stack:
            self._checkpoint.request(f"{part.module}_bias", (part.in_stack[1], part.shape[0]), load)
        else:
            self._checkpoint.request(f"{part.module}.bias", part.shape[:1], load)

    def _zeros(self, name: str, shape: tuple[int, ...]) -> None:
        """Allows a bias of zeros, which AutoGPTQ gave to every matrix that had none."""

        def check(stored: Tensor) -> None:
            if stored.any():
                raise StartupError(f"tensor {name} is not zero, but config.json implies no bias")

        self._checkpoint.request(name, shape, check)


def _with_starts(parts: list[Part]) -> Iterator[tuple[int, Part]]:
    """Yields each part after its first output channel in the fused matrix."""
    starts = accumulate((part.slice.out_features for part in parts), initial=0)
    return zip(starts, parts, strict=False)


def _nbytes(linear: Linear, channels: int) -> int:
    bits = linear.grouped.bits if linear.grouped else 8 * linear.weight.itemsize
    return channels * linear.shape[-1] * bits // 8
