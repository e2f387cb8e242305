"""Allocates one rank's weights, in the form that the backend's ops take.

A layer's constructor asks `Weights` for each of its tensors. Each call allocates the tensor at once
and registers a loader with the `Checkpoint`, which slices, converts and copies the stored data
later. No weight holds its values until `Checkpoint.loading` has finished.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from headrace.checkpoint.sharding import WHOLE, Shard
from headrace.config.server_config import Rounding
from headrace.errors import StartupError
from headrace.kernels.interface import Ops
from headrace.kernels.state import SCALE_COLUMNS, GroupFormat, Linear, Norm, WeightFormat
from headrace.worker.loading.checkpoint import Checkpoint
from headrace.worker.loading.copying import (
    Destination,
    StoredCodes,
    copy_codes,
    copy_joined_codes,
    copy_values,
    matrices_at_once,
)
from headrace.worker.loading.formats.stored import (
    FloatMatrix,
    GroupedMatrix,
    StoredMatrix,
    StoredModule,
)
from headrace.worker.loading.formats.table import CODE_SUFFIXES, find_matrix
from headrace.worker.loading.regrouping import Columns, common_format, sort_features
from headrace.worker.loading.rounding import int4_format

# Groups of 128 can be halved without changing a weight, which shares the work more evenly.
_SPLIT_UNIT = 64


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
        if isinstance(self.out_channels, slice):
            return range(self.shape[0])[self.out_channels].start % size == 0
        groups = self.out_channels.view(-1, size) // size
        return bool((groups == groups[:, :1]).all())


class _Part(NamedTuple):
    """One part of a fused matrix, and how the checkpoint stores it."""

    slice: WeightSlice
    stored: StoredMatrix


class Weights:
    """Allocates the weights of one shard of a model, and chooses each matrix's format."""

    def __init__(
        self,
        shard: Shard,
        ops: Ops,
        device: torch.device,
        dtype: torch.dtype,
        rounding: Rounding | None = None,
        keeps_fp8: bool = False,
    ) -> None:
        """Without `keeps_fp8`, a checkpoint's FP8 matrices are dequantized as they load."""
        self.shard, self.ops, self.device, self.dtype = shard, ops, device, dtype
        self.config = shard.model
        self.checkpoint = Checkpoint(shard.model)
        self._keeps_fp8 = keeps_fp8
        stored = self.config.quantization
        # An FP8 checkpoint is not rounded to FP8 again.
        self._rounding = None if stored and rounding in stored.names else rounding
        self.has_low_bits = stored is not None or rounding == "int4"
        """Whether small, sensitive matrices should be kept apart from the quantized ones."""
        self.split_unit = 1
        """Ranks should split a matrix's input features at multiples of this."""
        if self.has_low_bits:
            self.split_unit = stored.fp8_block[1] if stored and stored.fp8_block else _SPLIT_UNIT
        self.widened: list[str] = []
        """The matrices that are in the model's dtype, against the checkpoint or the flag."""
        self.modules: list[WeightSlice] = []
        """Every slice passed to `linear` so far. These are the modules that LoRA can target."""

    @property
    def min_bytes(self) -> int:
        """A close lower bound on the memory that the weights take, over all ranks together."""

        def itemsize(name: str, dtype: str) -> float:
            if name.endswith(("qzeros", "g_idx")):
                return 0
            if dtype == "I32":  # The words may hold 8-bit codes, which would be rounded.
                return 2 if self._rounding == "int4" else 4
            if dtype == "U8" or (name.endswith("scale") and dtype == "F8_E4M3"):
                return 1
            if self._rounding and ".layers." in name:
                return 0.5 if self._rounding == "int4" else 1
            stays_8_bit = dtype == "I8" or (self._keeps_fp8 and dtype == "F8_E4M3")
            return 1 if stays_8_bit else self.dtype.itemsize

        stored = self.checkpoint.headers.items()
        return int(sum(math.prod(each.shape) * itemsize(name, each.dtype) for name, each in stored))

    def has_matrix(self, module: str) -> bool:
        """Returns whether the checkpoint has this matrix, or stack of them, in any format."""
        return any(module + suffix in self.checkpoint for suffix in CODE_SUFFIXES)

    def float32(
        self, name: str, shape: tuple[int, ...], convert: Callable[[Tensor], Tensor] = Tensor.clone
    ) -> Tensor:
        """Allocates a small float32 tensor that will hold `convert(stored)`."""
        tensor = torch.empty(convert(torch.zeros(shape)).shape, device=self.device)
        self.checkpoint.request(name, shape, lambda stored: tensor.copy_(convert(stored.float())))
        return tensor

    def norm(self, module: str, size: int, scale: float = 1, order: slice | Tensor = WHOLE) -> Norm:
        """Allocates an RMSNorm whose weight is reordered by `order` and multiplied by `scale`."""
        name, eps = f"{module}.weight", self.config.norm_eps
        offset = 1 if self.config.zero_centered_norms else 0
        # An offset or a scale needs float32, as 16 bits would round it. `attention_scale` scales
        # only the query norm, but the key norm must have the same dtype.
        if offset or scale != 1 or self.config.attention_scale:
            weight = self.float32(name, (size,), lambda stored: (stored[order] + offset) * scale)
            return Norm(weight, eps, self.dtype)
        weight = torch.empty(size, device=self.device, dtype=self.dtype)
        self.checkpoint.request(name, (size,), lambda stored: weight.copy_(stored[order]))
        return Norm(weight, eps)

    def linear(self, *parts: WeightSlice, biased: bool = False, gated: bool = False) -> Linear:
        """Allocates one matrix that fuses the parts along the output dimension.

        The matrix may be quantized, and LoRA can target its parts. If it is `gated`, the parts are
        a gate and an up projection, and only `ops.norm_gated_linear` can use it.
        """
        linear = self._load_quantized([self._find(parts)], (), biased, gated)
        first_module = len(self.modules)
        self.modules += parts
        output_sizes = tuple(part.out_features for part in parts)
        return replace(linear, first_module=first_module, output_sizes=output_sizes)

    def linear_stack(self, matrices: list[tuple[WeightSlice, ...]], biased: bool = False) -> Linear:
        """Allocates a stack of matrices of one shape, each fused from its parts, for experts."""
        found = [self._find(parts) for parts in matrices]
        return self._load_quantized(found, (len(matrices),), biased)

    def unquantized_linear(self, *parts: WeightSlice) -> Linear:
        """Allocates a small fused matrix that is never quantized, such as a router."""
        found = self._find(parts)
        linear = self.ops.new_linear(_fused_shape(found), self.dtype, self.device, False)
        self._request(linear, found)
        return linear

    def embedding(self, part: WeightSlice, num_embeddings: int) -> Linear:
        """Allocates a table for `ops.embed` and `ops.logits`, padded with zeros after `part`."""
        found, shape = self._find((part,)), (num_embeddings, part.in_features)
        rounded = self._rounding in ("int8", "int4") and self.device.type == "cpu"
        storage: WeightFormat | None = "int8" if rounded else None
        if _is_quantized(found[0].stored) and not rounded:
            self.widened.append(part.module)
        linear = self.ops.new_linear(shape, self.dtype, self.device, False, storage)
        if num_embeddings > part.out_features:
            linear.weight.zero_()
        self._request(linear, found)
        return linear

    def lm_head(self, part: WeightSlice, vocab_size: int) -> Linear:
        """Like `embedding`, for a table that only `ops.logits` reads, which can stay in groups."""
        kept = None
        if vocab_size == part.out_features:
            kept = self._load_stored_groups([self._find((part,))], (vocab_size, part.in_features))
        return kept or self.embedding(part, vocab_size)

    def _find(self, parts: tuple[WeightSlice, ...]) -> list[_Part]:
        modules = (
            StoredModule(self.checkpoint, part.module, part.shape, part.in_stack, part.transposed)
            for part in parts
        )
        return list(map(_Part, parts, map(find_matrix, modules)))

    def _load_quantized(
        self, matrices: list[list[_Part]], stack: tuple[int, ...], biased: bool, gated: bool = False
    ) -> Linear:
        """Allocates a matrix or a stack, in the checkpoint's format or else in the flag's."""
        shape = *stack, *_fused_shape(matrices[0])
        if linear := self._load_stored_groups(matrices, shape, biased, gated):
            return linear
        parts = [part for parts in matrices for part in parts]
        storage = self._choose_format(parts)
        if isinstance(storage, GroupFormat):
            linear = self.ops.new_grouped(shape, self.dtype, self.device, biased, storage)
            storage = None
        linear = linear or self.ops.new_linear(shape, self.dtype, self.device, biased, storage)
        if not linear.format and (self._rounding or any(_is_quantized(p.stored) for p in parts)):
            self.widened.append(parts[0].slice.module)
        for index, parts in enumerate(matrices):
            self._request(linear.member(index) if stack else linear, parts, biased, gated)
        return linear

    def _load_stored_groups(
        self,
        matrices: list[list[_Part]],
        shape: tuple[int, ...],
        biased: bool = False,
        gated: bool = False,
    ) -> Linear | None:
        """Allocates a matrix or a stack that keeps the checkpoint's codes, if that is possible."""
        stored = [
            [part.stored for part in parts if isinstance(part.stored, GroupedMatrix)]
            for parts in matrices
        ]
        if list(map(len, stored)) != list(map(len, matrices)):
            return None
        features = matrices[0][0].slice.in_range
        storage = common_format([each for parts in stored for each in parts], features)
        if storage is None or (self._rounding == "int4" and storage.bits > 4):
            return None
        orders = None
        if storage.reordered:
            if (orders := sort_features(stored, features, storage.group_size)) is None:
                return None
            shape = *shape[:-1], orders.shape[1]
        linear = self.ops.new_grouped(shape, self.dtype, self.device, biased, storage)
        if linear is None:
            return None
        sources, is_stack = [], len(shape) > 2
        for index, parts in enumerate(matrices):
            columns = Columns(features, None if orders is None else orders[index])
            pairs = zip(stored[index], parts, strict=True)
            sources.append([StoredCodes(each, p.slice.out_indices, columns) for each, p in pairs])
            self._request_biases(linear.member(index) if is_stack else linear, parts, biased)
        if is_stack:
            self._request_stacked_codes(linear, sources)
        else:
            self._request_codes(linear, sources[0], gated)
        if orders is None:
            return linear
        order = orders.clamp(min=0).view(*shape[:-2], -1)
        return replace(linear, order=order.to(self.device, torch.int32))

    def _choose_format(self, parts: list[_Part]) -> WeightFormat | GroupFormat | None:
        """Returns the format for parts that keep no stored groups, or None for the model dtype."""
        first = parts[0].slice
        if self._rounding == "int4":
            return int4_format(first.in_features)
        fp8 = [each for _, each in parts if isinstance(each, FloatMatrix) and each.fp8]
        blocks = {each.block for each in fp8}
        if not (self._keeps_fp8 and len(fp8) == len(parts) and len(blocks) == 1):
            return self._rounding
        if (block := blocks.pop()) is None:
            return "fp8"
        # The kernels know one block size, and this rank's slice must start where a block does.
        block_channels, block_size = block
        if block_size != SCALE_COLUMNS or first.in_range.start % block_size:
            return None
        # cuBLAS takes tiles only if each row of their scales is a multiple of 16 bytes.
        in_tiles = (
            block_channels == block_size
            and first.in_features % (4 * block_size) == 0
            and all(part.slice.keeps_groups(block_size) for part in parts)
        )
        return "fp8_tiles" if in_tiles else "fp8_blocks"

    def _request(
        self, linear: Linear, parts: list[_Part], biased: bool = False, gated: bool = False
    ) -> None:
        """Has the checkpoint load the parts' values into consecutive channels of `linear`."""
        for start, (part, stored) in _with_starts(parts):
            into = Destination(self.ops, linear, start, gated)
            load = partial(copy_values, stored, part.out_indices, part.in_range, into)
            self.checkpoint.schedule(load, _nbytes(linear, part.out_features))
        self._request_biases(linear, parts, biased)

    def _request_codes(self, linear: Linear, sources: list[StoredCodes], gated: bool) -> None:
        start = 0
        for source in sources:
            load = partial(copy_codes, source, Destination(self.ops, linear, start, gated))
            self.checkpoint.schedule(load, _nbytes(linear, len(source.channels)))
            start += len(source.channels)

    def _request_stacked_codes(self, stack: Linear, sources: list[list[StoredCodes]]) -> None:
        if not (count := matrices_at_once(stack)):
            for index, parts in enumerate(sources):
                self._request_codes(stack.member(index), parts, False)
            return
        joined, channels = stack.joined(), stack.shape[1]
        for first in range(0, len(sources), count):
            some = sources[first : first + count]
            into = Destination(self.ops, joined, first * channels)
            load = partial(copy_joined_codes, [part for parts in some for part in parts], into)
            self.checkpoint.schedule(load, _nbytes(stack, len(some) * channels))

    def _request_biases(self, linear: Linear, parts: list[_Part], biased: bool) -> None:
        for start, (part, stored) in _with_starts(parts):
            if biased:
                assert linear.bias is not None
                self._request_bias(linear.bias[start : start + part.out_features].zero_(), part)
            elif isinstance(stored, GroupedMatrix) and f"{part.module}.bias" in self.checkpoint:
                self._request_zeros(f"{part.module}.bias", part.shape[:1])

    def _request_bias(self, bias: Tensor, part: WeightSlice) -> None:
        def load(stored: Tensor) -> None:
            # Ranks that split the input channels sum their outputs, so only one may add the bias.
            if part.in_range.start == 0:
                whole = stored[part.in_stack[0]] if part.in_stack else stored
                bias.copy_(whole[part.out_channels])

        if part.in_stack:
            self.checkpoint.request(f"{part.module}_bias", (part.in_stack[1], part.shape[0]), load)
        else:
            self.checkpoint.request(f"{part.module}.bias", part.shape[:1], load)

    def _request_zeros(self, name: str, shape: tuple[int, ...]) -> None:
        """Allows a bias of zeros, which AutoGPTQ gave to every matrix that had none."""

        def check(stored: Tensor) -> None:
            if stored.any():
                raise StartupError(f"tensor {name} is not zero, but config.json implies no bias")

        self.checkpoint.request(name, shape, check)


def _fused_shape(parts: list[_Part]) -> tuple[int, int]:
    return sum(part.slice.out_features for part in parts), parts[0].slice.in_features


def _with_starts(parts: list[_Part]) -> Iterator[tuple[int, _Part]]:
    """Yields each part after its first output channel in the fused matrix."""
    starts = accumulate((part.slice.out_features for part in parts), initial=0)
    return zip(starts, parts, strict=False)


def _nbytes(linear: Linear, channels: int) -> int:
    bits = linear.grouped.bits if linear.grouped else 8 * linear.weight.itemsize
    return channels * linear.shape[-1] * bits // 8


def _is_quantized(stored: StoredMatrix) -> bool:
    return isinstance(stored, GroupedMatrix) or stored.fp8
