"""Allocates the paged KV cache, and the recurrent state of any Gated DeltaNet layers.

The scheduler decides which request uses which block and snapshot; this module only holds the
memory. None of it is initialized, so on a CPU a page takes memory only once it has been used.
"""

import math

import torch
from torch import Tensor

from headrace.checkpoint.model_config import Attention, DeltaNetConfig, ModelConfig
from headrace.config.limits import BLOCK_SIZE
from headrace.ipc.worker_messages import CacheGroup
from headrace.kernels.state import (
    MAX_PENDING_UPDATES,
    PENDING_UPDATE_EXTRA,
    DeltaNetState,
    LayerCache,
)

_STATE_ALIGNMENT = 16  # Each part of a row's state starts at a multiple of this many floats.
_Shape = tuple[int, ...]


class KvCache:
    """A pool of KV blocks for each cache group, which is a set of layers that attend alike.

    A block id stands for the same 16 tokens in every layer of its group. Each pool has an extra
    block 0, which absorbs the writes of padding.
    """

    def __init__(
        self, model: ModelConfig, num_blocks: list[int], device: torch.device, dtype: torch.dtype
    ) -> None:
        self.groups: list[CacheGroup] = []
        self.pools: list[Tensor] = []
        """For each group, [layers, cached_tensors, blocks, kv_heads, BLOCK_SIZE, head_dim]."""
        self.block_bytes: list[int] = []
        """For each group, the memory that one block takes over all of the group's layers."""
        self.layers: dict[int, LayerCache] = {}
        """Views of the pools by layer index, for the layers that store keys and values."""
        for group, count in zip(model.groups, num_blocks, strict=True):
            layer_indices = [
                index
                for index, layer in enumerate(model.layers)
                if layer.attention == group and layer.kv_from is None
            ]
            block_shape = group.kv_heads, BLOCK_SIZE, group.head_dim
            shape = len(layer_indices), group.cached_tensors, count + 1, *block_shape
            pool = torch.empty(shape, device=device, dtype=dtype)
            self.groups.append(CacheGroup(group.window, count))
            self.pools.append(pool)
            self.block_bytes.append(pool.nbytes // (count + 1))
            for position, index in enumerate(layer_indices):
                self.layers[index] = layer_cache(group, pool[position])


def layer_cache(group: Attention, tensors: Tensor) -> LayerCache:
    """Returns the keys and values in one layer's part of a pool."""
    if group.latent:
        return LayerCache(tensors[0], tensors[0, ..., : group.latent.kv_lora_rank])
    return LayerCache(*tensors)


class StatePool:
    """The conv state and recurrent state of all Gated DeltaNet layers, in float32.

    An entry holds one sequence's state for every layer, so a snapshot is a single copy. Entries 0
    to `rows` belong to the rows. The prefix cache's snapshots follow, and are numbered from 1.
    """

    def __init__(self, model: ModelConfig, device: torch.device, draft_slots: int = 0) -> None:
        """Makes room for the drafts in a step's first `draft_slots` slots, and for row 0."""
        self._layer_indices = [
            index for index, layer in enumerate(model.layers) if layer.mixer == "delta_net"
        ]
        self._device = device
        self._shapes = _state_shapes(model.delta) if model.delta and self._layer_indices else []
        self._drafts: list[Tensor] = []
        if model.delta and self._shapes and draft_slots:
            _, self._drafts = self._new_entries(draft_slots, _draft_shapes(model.delta))
        self.allocate(rows=0, snapshots=0)

    def allocate(self, rows: int, snapshots: int) -> None:
        """Replaces the entries of the rows and the snapshots."""
        self._rows = rows
        self.snapshots = snapshots
        self._entries, views = self._new_entries(1 + rows + snapshots, self._shapes)
        self.entry_bytes = self._entries[0].nbytes
        """The size of one entry, which is zero if the model has no recurrent layers."""
        self.stacked = DeltaNetState(*views, *self._drafts) if views else None
        """The state of all layers, along a first dimension. It is None if there are no layers."""
        self.layers: dict[int, DeltaNetState] = {}
        if stacked := self.stacked:
            self.layers = {index: stacked.layer(n) for n, index in enumerate(self._layer_indices)}

    def _new_entries(self, count: int, shapes: list[_Shape]) -> tuple[Tensor, list[Tensor]]:
        """Returns `count` entries, and a view [layers, count, *shape] for each of their parts."""
        sizes = [-(-math.prod(shape) // _STATE_ALIGNMENT) * _STATE_ALIGNMENT for shape in shapes]
        entries = torch.empty(count, len(self._layer_indices), sum(sizes), device=self._device)
        parts = zip(entries.transpose(0, 1).split(sizes, 2), shapes, strict=True)
        return entries, [part[..., : math.prod(shape)].unflatten(2, shape) for part, shape in parts]

    def restore(self, row: int, snapshot: int) -> None:
        """Copies a snapshot into a row's state."""
        self._entries[row].copy_(self._entries[self._rows + snapshot])

    def save(self, row: int, snapshot: int) -> None:
        """Copies a row's state into a snapshot."""
        self._entries[self._rows + snapshot].copy_(self._entries[row])


def _state_shapes(delta: DeltaNetConfig) -> list[_Shape]:
    """Returns the shapes of what one layer's `DeltaNetState` holds for one row."""
    update_size = delta.key_dim + delta.value_dim + PENDING_UPDATE_EXTRA
    return [
        (delta.conv_size - 1, delta.channels),
        (delta.value_heads, delta.key_dim, delta.value_dim),
        (delta.value_heads, MAX_PENDING_UPDATES, update_size),
    ]


def _draft_shapes(delta: DeltaNetConfig) -> list[_Shape]:
    """Returns the shapes of what it holds for one draft."""
    update_size = delta.key_dim + delta.value_dim + PENDING_UPDATE_EXTRA
    return [(delta.channels,), (delta.value_heads, update_size)]
