"""Keeps LoRA adapters in host memory, and copies each to the device when a request needs it.

The scheduler decides which LoRA index an adapter takes on the device (`scheduler/lora_pool.py`).
Each adapter is packed beforehand, on another thread, so that its weights go there in one copy.
"""

from concurrent.futures import Future, ThreadPoolExecutor

import torch
from torch import Tensor

from headrace.ipc.payloads import Adapter, LoraMatrix
from headrace.ipc.worker_messages import Admission
from headrace.kernels.state import LORA_UNIT, LoraWeights
from headrace.worker.models.model import Model


class AdapterStore:
    """This rank's shards of all loaded adapters, and device memory for `max_loras` of them."""

    def __init__(self, model: Model, max_loras: int, max_rank: int) -> None:
        self._modules = model.modules
        largest_adapter = sum(
            _padded(max_rank * part.in_features) + _padded(max_rank * part.out_features)
            for part in model.modules
        )
        table_shape = 1 + max_loras, len(self._modules), 3  # Index 0 is the base model.
        self.on_device = LoraWeights(
            torch.empty(max_loras, largest_adapter, dtype=model.dtype, device=model.device),
            torch.zeros(table_shape, dtype=torch.int32, device=model.device),
            max_rank,
        )
        self._packer = ThreadPoolExecutor(1, "adapters")
        self._packed: dict[str, Future[tuple[Tensor, Tensor]]] = {}  # By the adapter's digest.
        self._resident: dict[int, str] = {}  # The digest of the adapter at each LoRA index.
        self._lora_rows: set[int] = set()

    def load(self, adapter: Adapter) -> None:
        """Starts packing an adapter. The first admission that needs it waits for the result."""
        self._packed[adapter.digest] = self._packer.submit(self._pack, adapter)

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
        modules = {module.name: module for module in adapter.modules}
        table = []  # For each slice: the rank, and where A and B start.
        matrices: list[tuple[int, Tensor]] = []  # Each flattened matrix, after where it starts.
        size = 0
        # Two slices may come from one module, as the queries and the gates do from a gated q_proj.
        for part in self._modules:
            if (module := modules.get(part.module)) is None:
                table.append((0, 0, 0))
                continue
            lora_a = _to_tensor(module.lora_a).view(module.rank, -1)[:, part.in_channels].flatten()
            lora_b = _to_tensor(module.lora_b).view(-1, module.rank)[part.out_channels]
            lora_b = (lora_b.float() * module.scale).T.flatten()
            a_start, b_start = size, size + _padded(len(lora_a))
            size = b_start + _padded(len(lora_b))
            table.append((module.rank, a_start // LORA_UNIT, b_start // LORA_UNIT))
            matrices += [(a_start, lora_a), (b_start, lora_b)]

        dtype, pinned = self.on_device.weights.dtype, self.on_device.weights.is_cuda
        weights = torch.zeros(size, dtype=dtype, pin_memory=pinned)
        for start, matrix in matrices:
            weights[start : start + len(matrix)] = matrix
        return weights, torch.tensor(table, dtype=torch.int32, pin_memory=pinned)


def _to_tensor(matrix: LoraMatrix) -> Tensor:
    return torch.frombuffer(bytearray(matrix.data), dtype=getattr(torch, matrix.dtype))


def _padded(elements: int) -> int:
    return -(-elements // LORA_UNIT) * LORA_UNIT
