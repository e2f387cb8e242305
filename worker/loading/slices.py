"""Says which part of a stored matrix a rank loads. Layers describe their weights in these terms."""

from typing import NamedTuple

from torch import Tensor

from headrace.checkpoint.sharding import WHOLE
from headrace.worker.loading.formats.stored import StoredMatrix


class WeightSlice(NamedTuple):
    """The part of a stored matrix that this rank loads: `matrix[out_channels][:, in_channels]`."""

    module: str
    shape: tuple[int, int]
    """The shape of the whole stored matrix, [out_features, in_features]."""
    out_channels: slice | Tensor = WHOLE
    """A tensor of indices can reorder the channels as well as select them."""
    in_channels: slice = WHOLE
    in_stack: tuple[int, int] | None = None
    """The matrix's index and the number of matrices, if `module` names a stack of them."""
    transposed: bool = False
    """Whether the checkpoint stores [in_features, out_features], if it is not quantized."""

    @property
    def out_features(self) -> int:
        return len(self.out_indices)

    @property
    def out_indices(self) -> range | Tensor:
        """`out_channels`, with explicit bounds if it is a slice."""
        if isinstance(self.out_channels, slice):
            return range(self.shape[0])[self.out_channels]
        return self.out_channels

    @property
    def in_features(self) -> int:
        return len(self.in_range)

    @property
    def in_range(self) -> range:
        """`in_channels` with explicit bounds."""
        return range(self.shape[1])[self.in_channels]

    def keeps_groups(self, size: int) -> bool:
        """Returns whether each run of `size` output channels is one such run of the stored ones."""
        if self.out_features % size:
            return False
        channels = self.out_indices
        if isinstance(channels, range):
            return channels.step == 1 and channels.start % size == 0
        groups = channels.view(-1, size) // size
        return bool((groups == groups[:, :1]).all())


class Part(NamedTuple):
    """One part of a fused matrix, and how the checkpoint stores it."""

    slice: WeightSlice
    stored: StoredMatrix
