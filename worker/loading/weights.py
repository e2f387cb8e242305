"""Allocates one rank's weights, in the form that the backend's ops take.

A layer's constructor asks `Weights` for each of its tensors. Each call allocates the tensor at once
and registers a loader with the `Checkpoint`, which slices, converts and copies the stored data
later. No weight holds its values until `Checkpoint.loading` has finished.
"""

import math
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from headrace.checkpoint.sharding import WHOLE, Shard
from headrace.config.server_config import Rounding
from headrace.kernels import reference
from headrace.kernels.interface import Ops
from headrace.kernels.state import SCALE_COLUMNS, GroupFormat, Linear, Norm, WeightFormat
from headrace.worker.loading.checkpoint import Checkpoint
from headrace.worker.loading.copying import StoredCodes
from headrace.worker.loading.filling import Filler
from headrace.worker.loading.formats.stored import (
    FloatMatrix,
    GroupedMatrix,
    StoredMatrix,
    StoredModule,
)
from headrace.worker.loading.formats.table import CODE_SUFFIXES, find_matrix
from headrace.worker.loading.regrouping import Columns, common_format, sort_features
from headrace.worker.loading.rounding import int4_format
from headrace.worker.loading.slices import Part, WeightSlice
from headrace.worker.sleep.sleeper import Sleeper

# Groups of 128 can be halved without changing a weight, which shares the work more evenly.
_SPLIT_UNIT = 64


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
        checkpoint: Checkpoint | None = None,
        sleeper: Sleeper | None = None,
    ) -> None:
        """Without `keeps_fp8`, a checkpoint's FP8 matrices are dequantized as they load."""
        self.sleeper = sleeper
        self.shard, self.ops, self.device, self.dtype = shard, ops, device, dtype
        self.config = shard.model
        self.checkpoint = checkpoint or Checkpoint(shard.model)
        self._fill = Filler(self.checkpoint, ops)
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
        self.dequantized: list[str] = []
        """The matrices that are held in the model's dtype, although they should be quantized."""
        self.modules: list[WeightSlice] = []
        """The slices that LoRA can target, so far. One module may be cut into several."""
        self.matrices: list[Tensor] = []
        """The large tensors. Apart from what their loaders write, they hold only zeros."""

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
        """Allocates an RMSNorm whose weight is the stored one's `order`, multiplied by `scale`."""
        name, eps = f"{module}.weight", self.config.norm_eps
        offset = 1 if self.config.zero_centered_norms else 0
        # An offset or a scale needs float32, as 16 bits would round it. `attention_scale` scales
        # only the query norm, but the key norm must have the same dtype.
        if offset or scale != 1 or (self.config.attention_scale and self.config.qk_norm):
            weight = self.float32(name, (size,), lambda stored: (stored[order] + offset) * scale)
            return Norm(weight, eps, self.dtype)
        weight = torch.empty(torch.empty(size)[order].shape, device=self.device, dtype=self.dtype)
        self.checkpoint.request(name, (size,), lambda stored: weight.copy_(stored[order]))
        return Norm(weight, eps)

    def linear(self, *parts: WeightSlice, biased: bool = False, gated: bool = False) -> Linear:
        """Allocates one matrix that fuses the parts along the output dimension.

        The matrix may be quantized, and LoRA can target its parts. If it is `gated`, the parts are
        a gate and an up projection, and only `ops.norm_gated_linear` can use it.
        """
        return self.adaptable(self._allocate([self._find(parts)], (), biased, gated), *parts)

    def adaptable(self, linear: Linear, *parts: WeightSlice) -> Linear:
        """Returns `linear` with an entry in the table of LoRA weights for each of its parts."""
        first_module = len(self.modules)
        self.modules += parts
        output_sizes = tuple(part.out_features for part in parts)
        return replace(linear, first_module=first_module, output_sizes=output_sizes)

    def linear_stack(
        self,
        matrices: list[tuple[WeightSlice, ...]],
        biased: bool = False,
        held: range | None = None,
    ) -> Linear:
        """Allocates a stack of matrices of one shape, each fused from its parts, for experts.

        The checkpoint must have all of `matrices`, even if the stack is to have only those `held`.
        """
        found = [self._find(parts) for parts in matrices]
        found = found[held.start : held.stop] if held else found
        return self._allocate(found, (len(found),), biased)

    def unquantized_linear(self, *parts: WeightSlice, biased: bool = False) -> Linear:
        """Allocates a small fused matrix that is never quantized, such as a router."""
        found = self._find(parts)
        linear = self.ops.new_linear(_fused_shape(found), self.dtype, self.device, biased)
        self._fill.values(linear, found, biased)
        return linear

    def plain_linear(self, *parts: WeightSlice) -> Linear:
        """Like `unquantized_linear`, but the weight is a plain matrix whatever the backend."""
        found = self._find(parts)
        linear = reference.new_linear(_fused_shape(found), self.dtype, self.device)
        Filler(self.checkpoint, reference).values(linear, found)
        return linear

    def embedding(self, part: WeightSlice, num_embeddings: int) -> Linear:
        """Allocates a table for `ops.embed` and `ops.logits`, padded with zeros after `part`."""
        found, shape = self._find((part,)), (num_embeddings, part.in_features)
        rounded = self._rounding in ("int8", "int4") and self.device.type == "cpu"
        storage: WeightFormat | None = "int8" if rounded else None
        if _is_quantized(found[0].stored) and not rounded:
            self.dequantized.append(part.module)
        linear = self.ops.new_linear(shape, self.dtype, self.device, False, storage)
        linear = self._add_matrix(linear)
        if num_embeddings > part.out_features:
            linear.weight.zero_()
        self._fill.values(linear, found)
        return linear

    def lm_head(self, part: WeightSlice, vocab_size: int) -> Linear:
        """Like `embedding`, for a table that only `ops.logits` reads, which can stay in groups."""
        kept = None
        if vocab_size == part.out_features:
            kept = self._allocate_stored_groups(
                [self._find((part,))], (vocab_size, part.in_features)
            )
        return kept or self.embedding(part, vocab_size)

    def fp8_lm_head(self, part: WeightSlice) -> Linear:
        """Allocates an LM head that is rounded to FP8. Only a drafter can use so coarse a one."""
        found = self._find((part,))
        linear = self.ops.new_linear(_fused_shape(found), self.dtype, self.device, False, "fp8")
        linear = self._add_matrix(linear)
        self._fill.values(linear, found)
        return linear

    def _add_matrix(self, linear: Linear) -> Linear:
        """Lists a new matrix. With a sleeper, it first moves to memory that a sleep can free."""
        if self.sleeper:
            linear = replace(linear, weight=self.sleeper.place(linear.weight))
        self.matrices.append(linear.weight)
        return linear

    def _find(self, parts: tuple[WeightSlice, ...]) -> list[Part]:
        modules = (
            StoredModule(self.checkpoint, part.module, part.shape, part.in_stack, part.transposed)
            for part in parts
        )
        return list(map(Part, parts, map(find_matrix, modules)))

    def _allocate(
        self, matrices: list[list[Part]], stack: tuple[int, ...], biased: bool, gated: bool = False
    ) -> Linear:
        """Allocates a matrix or a stack, in the checkpoint's format or else in the flag's."""
        shape = *stack, *_fused_shape(matrices[0])
        if linear := self._allocate_stored_groups(matrices, shape, biased, gated):
            return linear
        parts = [part for parts in matrices for part in parts]
        storage = self._choose_format(parts)
        if isinstance(storage, GroupFormat):
            linear = self.ops.new_grouped(shape, self.dtype, self.device, biased, storage)
            storage = None
        linear = linear or self.ops.new_linear(shape, self.dtype, self.device, biased, storage)
        if not linear.format and (self._rounding or any(_is_quantized(p.stored) for p in parts)):
            self.dequantized.append(parts[0].slice.module)
        linear = self._add_matrix(linear)
        for index, parts in enumerate(matrices):
            self._fill.values(linear.member(index) if stack else linear, parts, biased, gated)
        return linear

    def _allocate_stored_groups(
        self,
        matrices: list[list[Part]],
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
        linear = self._add_matrix(linear)
        sources, is_stack = [], len(shape) > 2
        for index, parts in enumerate(matrices):
            columns = Columns(features, None if orders is None else orders[index])
            pairs = zip(stored[index], parts, strict=True)
            sources.append([StoredCodes(each, p.slice.out_indices, columns) for each, p in pairs])
            self._fill.biases(linear.member(index) if is_stack else linear, parts, biased)
        if is_stack:
            self._fill.stacked_codes(linear, sources)
        else:
            self._fill.codes(linear, sources[0], gated)
        if orders is None:
            return linear
        order = orders.clamp(min=0).view(*shape[:-2], -1)
        return replace(linear, order=order.to(self.device, torch.int32))

    def _choose_format(self, parts: list[Part]) -> WeightFormat | GroupFormat | None:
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


def _fused_shape(parts: list[Part]) -> tuple[int, int]:
    return sum(part.slice.out_features for part in parts), parts[0].slice.in_features


def _is_quantized(stored: StoredMatrix) -> bool:
    return isinstance(stored, GroupedMatrix) or stored.fp8
