"""Keeps LoRA adapters in host memory, and copies each to the device when a request needs it.

The scheduler decides which LoRA index an adapter takes on the device (`scheduler/lora_pool.py`).
Each adapter is packed beforehand, on another thread, so that its weights go there in one copy.
"""

import math
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import torch
from torch import Tensor

from headrace.checkpoint.families.projections import is_moe_module
from headrace.ipc.payloads import Adapter, LoraMatrix, LoraModule
from headrace.ipc.worker_messages import Admission
from headrace.kernels.state import LORA_UNIT, LoraWeights
from headrace.worker.loading.slices import WeightSlice
from headrace.worker.models.model import Model


class AdapterStore:
    """This rank's shards of all loaded adapters, and device memory for `max_loras` of them."""

    def __init__(self, model: Model, max_loras: int, max_rank: int, max_expert_rank: int) -> None:
        """If `max_expert_rank` is zero, there is no room for experts and their routers."""
        self._modules = model.modules
        largest_adapter = sum(
            _padded(math.prod(shape))
            for part in model.modules
            for shape in _shapes(part, max_expert_rank if is_moe_module(part.module) else max_rank)
        )
        table_shape = 1 + max_loras, len(self._modules), 3  # Index 0 is the base model.
        self.on_device = LoraWeights(
            torch.empty(max_loras, largest_adapter, dtype=model.dtype, device=model.device),
            torch.zeros(table_shape, dtype=torch.int32, device=model.device),
            max(max_rank, max_expert_rank),
            on_experts=max_expert_rank > 0,
        )
        self._packer = ThreadPoolExecutor(1, "adapters")
        self._packed: dict[str, Future[tuple[Tensor, Tensor]]] = {}  # By the adapter's digest.
        self._resident: dict[int, str] = {}  # The digest of the adapter at each LoRA index.
        self._lora_rows: set[int] = set()

    def load(self, adapter: Adapter) -> None:
        """Starts packing an adapter. The first admission that needs it waits for the result."""
        self._packed[adapter.digest] = self._packer.submit(self._pack, adapter)

    def when_packed(
        self, digest: str, callback: Callable[[Future[tuple[Tensor, Tensor]]], None]
    ) -> None:
        """Calls back, perhaps on another thread, once packing an adapter has ended or failed."""
        self._packed[digest].add_done_callback(callback)

    def drop(self, digest: str) -> None:
        """Frees the host's copy of an adapter."""
        self._packed.pop(digest, None)

    def drop_all(self) -> None:
        self._packed.clear()

    def admit(self, admission: Admission) -> None:
        """Copies the request's adapter to its LoRA index, unless it is there already."""
        lora_index, digest = admission.lora_index, admission.adapter
        if digest is None:
            self._lora_rows.discard(admission.row)
            return
        self._lora_rows.add(admission.row)
        if self._resident.get(lora_index) != digest:
            self._resident[lora_index] = digest
            weights, table = self._packed[digest].result()
            self.on_device.weights[lora_index - 1, : len(weights)].copy_(weights, non_blocking=True)
            self.on_device.table[lora_index].copy_(table, non_blocking=True)

    def used_by(self, rows: list[int]) -> bool:
        """Returns whether any of the rows has an adapter."""
        return not self._lora_rows.isdisjoint(rows)

    def _pack(self, adapter: Adapter) -> tuple[Tensor, Tensor]:
        """Returns this rank's shard of an adapter, as its entries of `LoraWeights`' two tensors."""
        by_name: defaultdict[str, list[LoraModule]] = defaultdict(list)
        for module in adapter.modules:
            by_name[module.name].append(module)
        # Two slices may come from one module, as the queries and the gates do from a gated q_proj.
        table, size = [], 0  # For each slice: the rank, and where A and B start.
        for part in self._modules:
            rank = max((module.rank for module in by_name[part.module]), default=0)
            a_size, b_size = (_padded(math.prod(shape)) for shape in _shapes(part, rank))
            table.append((rank, size // LORA_UNIT, (size + a_size) // LORA_UNIT))
            size += a_size + b_size

        # An expert that has a lower rank than others, or no adapter, is padded with zeros.
        dtype, pinned = self.on_device.weights.dtype, self.on_device.weights.is_cuda
        weights = torch.zeros(size, dtype=dtype, pin_memory=pinned)
        for part, (rank, *starts) in zip(self._modules, table, strict=True):
            lora_a, lora_b = (
                weights[start * LORA_UNIT :][: math.prod(shape)].view(shape)
                for start, shape in zip(starts, _shapes(part, rank), strict=True)
            )
            for module in by_name[part.module]:
                _copy_slice(module, part, lora_a, lora_b)
        return weights, torch.tensor(table, dtype=torch.int32, pin_memory=pinned)


def _shapes(part: WeightSlice, rank: int) -> list[tuple[int, int, int]]:
    """Returns the shapes of a slice's `lora_a` and `lora_b`, as stacks of one or of all experts."""
    count = part.in_stack[1] if part.in_stack else 1
    return [(count, rank, part.in_features), (count, rank, part.out_features)]


def _copy_slice(module: LoraModule, part: WeightSlice, lora_a: Tensor, lora_b: Tensor) -> None:
    """Copies the channels of `part` from a module's matrices into the two stacks."""
    out_features, in_features = part.shape
    own_a = _to_tensor(module.lora_a).view(-1, module.rank, in_features)[..., part.in_channels]
    own_b = _to_tensor(module.lora_b).view(-1, out_features, module.rank)[:, part.out_channels]
    # For a stack, `in_stack` has the first of the experts that this rank holds.
    offset = module.first_expert - (part.in_stack[0] if part.in_stack else 0)
    start, end = max(offset, 0), min(offset + len(own_a), len(lora_a))
    if start < end:
        own = slice(start - offset, end - offset)
        lora_a[start:end, : module.rank] = own_a[own]
        lora_b[start:end, : module.rank] = (own_b[own].float() * module.scale).mT


def _to_tensor(matrix: LoraMatrix) -> Tensor:
    return torch.frombuffer(bytearray(matrix.data), dtype=getattr(torch, matrix.dtype))


def _padded(elements: int) -> int:
    return -(-elements // LORA_UNIT) * LORA_UNIT
