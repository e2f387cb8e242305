"""Gives the shapes of the paged KV cache and of the recurrent state, and holds the layers' views.

Both start with room for padding alone, which is enough to warm up. Start-up then binds them to
their real memory, in `cache_memory.py`, before it captures any graph.
"""

import math

import torch
from torch import Tensor

from headrace.checkpoint.model_config import Attention, DeltaNetConfig, ModelConfig
from headrace.config.limits import BLOCK_SIZE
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

    A block-table entry stands for the same 16 tokens in every layer of its group. Entry 0 absorbs
    the writes of padding.
    """

    def __init__(self, model: ModelConfig, device: torch.device, dtype: torch.dtype) -> None:
        self._layer_indices: dict[Attention, list[int]] = {group: [] for group in model.groups}
        for index, layer in enumerate(model.layers):
            if layer.attention and layer.kv_from is None:
                self._layer_indices[layer.attention].append(index)
        pools = []
        for group, indices in self._layer_indices.items():
            shape = (
                len(indices),
                group.cached_tensors,
                1,
                group.kv_heads,
                BLOCK_SIZE,
                group.head_dim,
            )
            pools.append(torch.empty(shape, device=device, dtype=dtype))
        self.bind(pools)

    def bind(self, pools: list[Tensor]) -> None:
        """Replaces the pools by others that differ only in their number of blocks."""
        self.pools = pools
        """For each group, [layers, cached_tensors, blocks, kv_heads, BLOCK_SIZE, head_dim]."""
        self.layers = {
            index: layer_cache(group, tensors)
            for (group, indices), pool in zip(self._layer_indices.items(), pools, strict=True)
            for index, tensors in zip(indices, pool, strict=True)
        }
        """Views of the pools by layer index, for the layers that store keys and values."""


def layer_cache(group: Attention, tensors: Tensor) -> LayerCache:
    """Returns the keys and values in one layer's part of a pool."""
    if group.latent:
        return LayerCache(tensors[0], tensors[0, ..., : group.latent.kv_lora_rank])
    return LayerCache(*tensors)


class StatePool:
    """The conv state and recurrent state of all Gated DeltaNet or Mamba-2 layers, in float32.

    An entry holds one sequence's state for every layer, so a snapshot is a single copy. Row r's
    state is entry r, and a snapshot may be in any entry that no running request has.
    """

    def __init__(self, model: ModelConfig, device: torch.device, draft_slots: int = 0) -> None:
        """Makes room for the drafts in a step's first `draft_slots` slots, and for row 0."""
        self._layer_indices = [index for index, layer in enumerate(model.layers) if layer.recurrent]
        self._device = device
        self._shapes = _state_shapes(model.delta) if model.delta and self._layer_indices else []
        self._drafts: list[Tensor] = []
        if model.delta and self._shapes and draft_slots:
            shapes = _draft_shapes(model.delta)
            self._drafts = self._split(self._new_entries(draft_slots, shapes), shapes)
        self.draft_bytes = sum(each.nbytes for each in self._drafts)
        self.allocate(rows=0)

    def allocate(self, rows: int) -> None:
        """Gives the rows memory of their own, outside the pages that the target's caches share."""
        self.bind(self._new_entries(1 + rows, self._shapes))

    def bind(self, entries: Tensor) -> None:
        """Replaces the entries by [count, entry_bytes / 4], which may have any stride."""
        self._entries = entries
        views = self._split(entries, self._shapes) if self._shapes else []
        self.entry_bytes = entries[0].nbytes
        """The size of one entry, which is zero if the model has no recurrent layers."""
        self.stacked = DeltaNetState(*views, *self._drafts) if views else None
        """The state of all layers, along a first dimension. It is None if there are no layers."""
        self.layers: dict[int, DeltaNetState] = {}
        if stacked := self.stacked:
            self.layers = {index: stacked.layer(n) for n, index in enumerate(self._layer_indices)}

    def _new_entries(self, count: int, shapes: list[_Shape]) -> Tensor:
        floats = len(self._layer_indices) * sum(map(_aligned_size, shapes))
        return torch.empty(count, floats, device=self._device)

    def _split(self, entries: Tensor, shapes: list[_Shape]) -> list[Tensor]:
        """Returns a view [layers, entries, *shape] for each part of the entries."""
        by_layer = entries.unflatten(1, (len(self._layer_indices), -1)).transpose(0, 1)
        parts = zip(by_layer.split(list(map(_aligned_size, shapes)), 2), shapes, strict=True)
        return [part[..., : math.prod(shape)].unflatten(2, shape) for part, shape in parts]

    def restore(self, row: int, snapshot: int) -> None:
        """Copies a snapshot into a row's state."""
        self._entries[row].copy_(self._entries[snapshot])

    def save(self, row: int, snapshot: int) -> None:
        """Copies a row's state into a snapshot."""
        self._entries[snapshot].copy_(self._entries[row])


def _aligned_size(shape: _Shape) -> int:
    return -(-math.prod(shape) // _STATE_ALIGNMENT) * _STATE_ALIGNMENT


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
