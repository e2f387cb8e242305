"""Defines what a reader is given and what it returns, and the steps that readers share."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from headrace.checkpoint.quantization_config import QuantizationConfig
from headrace.errors import StartupError
from headrace.kernels.reference.grouped import split_nibbles
from headrace.kernels.state import GroupedWeights, GroupFormat
from headrace.worker.loading.checkpoint import Checkpoint, ReadFn

FetchFn = Callable[[str, Any], Tensor]
"""`fetch(name, index)` returns that part of a stored tensor, on the model's device."""

ALIGNMENT = 8
"""Readers are asked for channels from a multiple of this, so that none starts within a word."""


@dataclass(frozen=True)
class StoredModule:
    """Where a checkpoint has one matrix. Its tensors' names are `name` and a suffix."""

    checkpoint: Checkpoint
    name: str
    shape: tuple[int, int]
    in_stack: tuple[int, int] | None = None
    """The matrix's index and the number of matrices, if the tensors hold a stack of them."""
    transposed: bool = False

    @property
    def config(self) -> QuantizationConfig:
        assert self.checkpoint.quantization is not None
        return self.checkpoint.quantization

    def dtype(self, suffix: str) -> str | None:
        """Returns a tensor's type as safetensors names it, or None if there is no such tensor."""
        name = self.name + suffix
        return self.checkpoint.header(name).dtype if name in self.checkpoint else None

    def shape_of(self, suffix: str) -> tuple[int, ...]:
        return self.checkpoint.header(self.name + suffix).shape

    def expect(self, suffix: str, dtypes: tuple[str, ...], *shapes: tuple[int, ...]) -> str:
        """Requires a tensor that has one of these types and shapes, and returns its name."""
        self.checkpoint.expect(self.name + suffix, dtypes, shapes)
        return self.name + suffix

    def scale_dtype(self, suffix: str) -> torch.dtype:
        stored = self.dtype(suffix) or ""
        return {"F16": torch.float16, "BF16": torch.bfloat16}.get(stored, torch.float32)

    def group_size(self, groups: int) -> int:
        """Returns the config's group size that makes `groups` groups. The last may be short."""
        in_features = self.shape[1]
        if groups == 1:
            return in_features
        sizes = [size for size in self.config.group_sizes if -(-in_features // size) == groups]
        if len(sizes) != 1:
            raise StartupError(
                f"{self.name} has {groups} scales for {in_features} input features, which does not "
                f"identify a group_size of its quantization_config ({self.config.group_sizes})"
            )
        return sizes[0]

    def group_index(self, suffix: str, storage: GroupFormat) -> Tensor | None:
        """Reads each input feature's group, or returns None if the groups are in plain order."""
        if not self.dtype(suffix):
            return None
        name = self.expect(suffix, ("I32", "I64"), self.shape[1:])
        index = self.checkpoint.read_now(name).long()
        if is_plain_order(index, storage.group_size):
            return None
        if index.min() < 0 or index.max() > (len(index) - 1) // storage.group_size:
            raise StartupError(f"tensor {name} names a group that has no scale")
        return index


@dataclass(frozen=True)
class FloatMatrix:
    """A matrix that is stored in floating-point numbers of 8 bits or more."""

    read: Callable[[ReadFn], tuple[Tensor, Tensor | None]]
    """Returns the weights [N, K] as a view of the file, and for FP8 their scales [N, blocks]."""
    fp8: bool = False
    block: tuple[int, int] | None = None
    """The output channels and input features that share a scale, if FP8 weights have blocks."""


@dataclass(frozen=True)
class GroupedMatrix:
    """A matrix that is stored as codes and scales, in groups of any size."""

    format: GroupFormat
    read: Callable[[FetchFn, slice], GroupedWeights]
    """Returns a range of output channels. The tensors may have padding after them, and after K."""
    group_index: Tensor | None = None
    """Each input feature's group [K], if the quantizer took them in order of their activations."""


StoredMatrix = FloatMatrix | GroupedMatrix


def is_plain_order(group_index: Tensor, group_size: int) -> bool:
    """Returns whether `g_idx` leaves the features in order. An unused one is all 0, or all -1."""
    plain = torch.arange(len(group_index)) // group_size
    return any(bool((group_index == each).all()) for each in (plain, 0, -1))


def unpack_words(words: Tensor, bits: int) -> Tensor:
    """Turns int32 words [..., n] into their codes [..., n * P], the lowest bits first."""
    as_bytes = words.flatten().contiguous().view(torch.uint8).view(*words.shape[:-1], -1)
    return split_nibbles(as_bytes) if bits == 4 else as_bytes


def words_of(channels: slice, bits: int) -> slice:
    """Returns which words hold these channels, in a tensor that is packed along N."""
    return slice(channels.start * bits // 32, word_count(channels.stop, bits))


def word_count(codes: int, bits: int) -> int:
    return -(-codes * bits // 32)
