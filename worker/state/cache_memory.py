"""Lays every KV cache and the recurrent state over one buffer of pages, and moves blocks in it.

A kernel finds a block at `table entry * block size` from the start of its layer's tensor. Each such
tensor is a view that starts at the layer's part of page 0, and runs on over all the other pages:

    page 0                        page 1
    | keys 0 | values 0 | ... |   | keys 0 | values 0 | ... |      each part is `per_page` blocks

Only the entries that fall in the layer's part of some page are ever used, so kernels need to know
nothing of pages, and graphs can capture the views. A model with only one kind of block has nothing
to share, and each of its tensors lies in one piece.

The buffer is not initialized, so on a CPU it takes memory only once it has been used.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from headrace.ipc.worker_messages import Move, NewBlocks
from headrace.worker.sleep.sleeper import Sleeper
from headrace.worker.state.kv_cache import StatePool
from headrace.worker.state.paging import Paging, Sizes
from headrace.worker.state.staging import Staging

_STATE_ALIGNMENT = 64  # Triton would compile other variants of its kernels for a lesser stride.


@dataclass(frozen=True)
class Part:
    """One model's tensors in one of the scheduler's pools. A drafter adds to the target's pool."""

    pool: int
    like: Tensor
    """The tensors with a single block each: [layers, tensors, 1, *block shape]."""
    table: Tensor
    """The block table through which the kernels read them."""

    @property
    def block_bytes(self) -> int:
        """The size of a block in one of the tensors."""
        return math.prod(self.like.shape[3:]) * self.like.itemsize


def measure(parts: list[Part], windows: list[int | None], states: StatePool) -> Sizes:
    """Returns the sizes by which the memory is divided into pages."""
    blocks = [0] * len(windows)
    for part in parts:
        blocks[part.pool] += part.like.nbytes
    alignment = math.lcm(_STATE_ALIGNMENT, *(part.block_bytes for part in parts))
    return Sizes(blocks, windows, states.entry_bytes, alignment)


@dataclass(frozen=True)
class _Placed:
    """Where a part's tensors lie in the buffer, in bytes."""

    part: Part
    start: int
    tensor_stride: int
    per_page: int
    entries_per_page: int

    def entries(self, places: int | np.ndarray) -> int | np.ndarray:
        """Returns the block-table entries for the scheduler's places."""
        return places // self.per_page * self.entries_per_page + places % self.per_page


class CacheMemory:
    """The buffer and its views. Other code copies blocks as rows of `granules`."""

    def __init__(
        self, paging: Paging, sizes: Sizes, parts: list[Part], sleeper: Sleeper | None = None
    ) -> None:
        """`sizes` is the largest over the ranks, so this rank may leave some bytes unused."""
        self.paging, self.sizes = paging, sizes
        if sleeper:  # It is the region's only tensor, so it starts its storage, as `_view` needs.
            self.buffer = sleeper.cache.zeros(paging.nbytes)
        else:
            self.buffer = torch.empty(paging.nbytes, dtype=torch.uint8, device=parts[0].like.device)
        self.granule_bytes = math.gcd(*(part.block_bytes for part in parts))
        whole = self.buffer[: len(self.buffer) // self.granule_bytes * self.granule_bytes]
        self.granules = whole.view(torch.int64).view(-1, self.granule_bytes // 8)
        """The buffer in the largest pieces that every block is made of. The first is padding's."""
        self.pools: list[Tensor] = []
        """For each part, [layers, tensors, table entries, *block shape]. They may overlap."""
        self._placed: list[list[_Placed]] = [[] for _ in paging.groups]  # By pool.
        starts = [0] * len(paging.groups)
        for part in parts:
            per_page, size = paging.groups[part.pool].per_page, part.block_bytes
            page_stride, extent = paging.page_bytes, per_page
            if not sizes.is_shared:
                page_stride, extent = size, paging.pages + 1
            placed = _Placed(part, starts[part.pool], extent * size, per_page, page_stride // size)
            starts[part.pool] += extent * part.like.nbytes
            self.pools.append(self._view(placed))
            if part.like.numel():  # Otherwise its layers read another part's keys and values.
                self._placed[part.pool].append(placed)

    def _view(self, placed: _Placed) -> Tensor:
        like, itemsize = placed.part.like, placed.part.like.itemsize
        layers, tensors, _, *block_shape = like.shape
        entries = self.paging.pages * placed.entries_per_page + placed.per_page
        stride = placed.tensor_stride // itemsize
        return self.buffer.view(like.dtype).as_strided(
            (layers, tensors, entries, *block_shape),
            (tensors * stride, stride, math.prod(block_shape), *like.stride()[3:]),
            placed.start // itemsize,
        )

    def states(self) -> Tensor:
        """Returns the start of each page as one recurrent state, [1 + pages, floats]."""
        pages = self.buffer.view(torch.float32).view(self.paging.pages + 1, -1)
        return pages[:, : self.sizes.state // 4]

    def add_blocks(self, new: NewBlocks, staging: Staging) -> None:
        """Writes blocks into a row's block tables: the target's, and any drafter's."""
        for placed in self._placed[new.group]:
            table = placed.part.table
            if len(new.blocks) == 1:  # The usual case for a decode, for which `write` is quicker.
                staging.write(table, new.row, int(placed.entries(new.blocks[0])), new.first)
            else:
                staging.write_many(table, new.row, placed.entries(np.array(new.blocks)), new.first)

    def find_granules(self, pool: int, places: list[int]) -> np.ndarray:
        """Returns the granules that make up each of a pool's blocks, [blocks, granules]."""
        column, granule = np.array(places)[:, None], self.granule_bytes
        if pool == len(self._placed):  # A snapshot
            first = column * (self.paging.page_bytes // granule)
            return np.asarray(first + np.arange(-(-self.sizes.state // granule)))
        found = []
        for placed in self._placed[pool]:
            size, count = placed.part.block_bytes, math.prod(placed.part.like.shape[:2])
            tensors = placed.start + placed.tensor_stride * np.arange(count)[:, None]
            offsets = (tensors + np.arange(0, size, granule)).flatten()
            found.append((placed.entries(column) * size + offsets) // granule)
        return np.hstack(found)

    def move(self, move: Move) -> None:
        """Launches a move behind the steps so far. It needs up to a page of working memory."""
        both = self.find_granules(move.pool, move.sources + move.targets)
        indices = torch.from_numpy(both.reshape(2, -1))
        if self.buffer.is_cuda:  # A copy from unpinned memory would wait for the steps in flight.
            indices = indices.pin_memory().to(self.buffer.device, non_blocking=True)
        self.granules.index_copy_(0, indices[1], self.granules.index_select(0, indices[0]))
