"""Cuts the memory that the weights leave into the equal pages that all caches share.

This is arithmetic alone, and imports no torch. `scheduler/cache/pages.py` hands the pages out, and
`cache_memory.py` lays the tensors over them.
"""

from bisect import bisect_left
from dataclasses import dataclass

from headrace.config.limits import BLOCK_SIZE, blocks_for, window_blocks
from headrace.ipc.worker_messages import CacheGroup

# Cache groups without recurrent state share about this many pages. Larger pages would waste more
# memory, and smaller ones would spread each layer's blocks over more of the GPU's page tables.
_PAGES = 256
_SNAPSHOTS_PER_ROW = 4  # This many are added to a cache whose size is given in tokens.


@dataclass(frozen=True)
class Sizes:
    """What a model keeps for its requests, in bytes."""

    blocks: list[int]
    """One block of each cache group, over all of its layers and any drafter's."""
    windows: list[int | None]
    state: int
    """One request's recurrent state, or zero."""
    alignment: int
    """A common multiple of one block's size in each single tensor."""

    def aligned(self, nbytes: int) -> int:
        return -(-nbytes // self.alignment) * self.alignment

    @property
    def is_shared(self) -> bool:
        """Whether there is more than one kind of block. If not, each block is a page of its own."""
        return len(self.blocks) > 1 or self.state > 0


@dataclass(frozen=True)
class Paging:
    """The pages, which `WorkerReady` describes under the same names, and their size."""

    pages: int
    page_bytes: int
    groups: list[CacheGroup]
    snapshots: int

    @property
    def nbytes(self) -> int:
        return (self.pages + 1) * self.page_bytes  # Page 0 is for padding.

    @property
    def tokens(self) -> int:
        """The size that users are told. Windowed groups count only if there are no others."""
        counted = [group for group in self.groups if not group.window] or self.groups
        return min(group.blocks for group in counted) * BLOCK_SIZE

    def longest_context(self, limit: int) -> int:
        """Returns the most tokens, up to `limit`, that every group can hold for one request."""
        return min([limit] + [
            group.blocks * BLOCK_SIZE
            for group in self.groups
            if group.window is None or group.blocks < window_blocks(group.window)
        ])  # fmt: skip


def divide_memory(available: int, sizes: Sizes) -> Paging:
    """Returns the pages of `available` bytes, of which any pool may take nearly all."""
    page_bytes = _page_bytes(available, sizes)
    pages = max(available // page_bytes - 1, 0)
    per_page = [page_bytes // size for size in sizes.blocks]

    def is_too_long(blocks: int) -> bool:
        """A request also needs a page for its state, and one for the snapshot that it restores."""
        needs = (min(blocks, window_blocks(each)) if each else blocks for each in sizes.windows)
        return _pages_for(list(needs), per_page) + 2 * bool(sizes.state) > pages

    longest = bisect_left(range(1, pages * max(per_page) + 1), True, key=is_too_long)
    groups = []
    for window, count in zip(sizes.windows, per_page, strict=True):
        holds_windows = window and longest >= window_blocks(window)
        groups.append(CacheGroup(window, pages * count if holds_windows else longest, count))
    return Paging(pages, page_bytes, groups, pages if sizes.state else 0)


def pages_for_tokens(tokens: int, available: int, rows: int, sizes: Sizes) -> Paging:
    """Returns pages in which every group holds `tokens`, beside all rows' state and snapshots.

    Snapshots get what is left of `available` bytes. If that is too little, so do the rows.
    """
    blocks = tokens // BLOCK_SIZE
    page_bytes = _page_bytes(blocks_for(tokens) * sum(sizes.blocks), sizes)
    per_page = [page_bytes // size for size in sizes.blocks]
    groups = [CacheGroup(w, blocks, n) for w, n in zip(sizes.windows, per_page, strict=True)]
    pages, state_pages = _pages_for([blocks] * len(groups), per_page), 0
    if sizes.state:
        left = available // page_bytes - 1 - pages
        state_pages = max(min(left, (1 + _SNAPSHOTS_PER_ROW) * rows), 2)
    return Paging(pages + state_pages, page_bytes, groups, state_pages)


def _page_bytes(total: int, sizes: Sizes) -> int:
    """Returns the size of a page, which holds one state or at least one block of any group."""
    largest = max(sizes.blocks)
    if not sizes.is_shared:
        return largest
    return sizes.aligned(max(sizes.state or total // _PAGES // largest * largest, largest))


def _pages_for(blocks: list[int], per_page: list[int]) -> int:
    return sum(-(-count // each) for count, each in zip(blocks, per_page, strict=True))
