"""Decides where in the device's memory each block lies, so that blocks of all sizes can share it.

The memory is a row of equal pages. A page holds the blocks of one pool, which is a cache group or
the snapshots, or else the recurrent state of one running request. Row r's state is always in page
r. A block's place is `page * blocks per page + its index in the page`, and page 0 is for padding.

A pool that has a page's worth of vacant places gives up its emptiest page when another needs one,
and the blocks in it move to the vacant places. So whatever fits by count also fits in memory.
"""

from collections import Counter, OrderedDict

from msgspec import Struct

from headrace.ipc.worker_messages import Move, Transfer


class Block(Struct, eq=False, gc=False):
    """A KV block or a snapshot on the device. `blocks.py` explains the fields after `place`."""

    pool: int
    place: int
    holders: int = 1
    hash: bytes | None = None
    queue: int = 0
    last_request: int = 0
    copy: int = 0


class Pages:
    """The pages from 1 to `count`, of which the first `rows` can hold a row's state."""

    def __init__(self, count: int, per_page: list[int], rows: int, outbox: list[Transfer]) -> None:
        self.moved: set[Block] = set()
        """The held blocks that have moved, until the worker's block tables have been told."""
        self._per_page = per_page
        self._outbox = outbox
        # A page has no bookkeeping until it is first used, and the rows' pages are used last.
        self._unused = range(rows + 1, count + 1)
        self._free_rows = OrderedDict.fromkeys(range(rows, 0, -1))
        self._owners: dict[int, int] = {}  # The pool of each page that has one.
        self._blocks: list[dict[int, Block]] = [{} for _ in per_page]  # By pool, then by place.
        self._vacant: list[dict[int, None]] = [{} for _ in per_page]  # The last is used first.

    def make_vacant(self, pool: int, count: int) -> bool:
        """Gives a pool `count` vacant places. Returns False if some block must be removed first."""
        while (missing := count - len(self._vacant[pool])) > 0:
            if not (pages := self._take(pool, -(-missing // self._per_page[pool]))):
                return False
            self._owners.update(dict.fromkeys(pages, pool))
            places = range(pages.start * self._per_page[pool], pages.stop * self._per_page[pool])
            self._vacant[pool].update(dict.fromkeys(reversed(places)))
        return True

    def add(self, pool: int, count: int) -> list[Block]:
        """Returns new blocks in vacant places."""
        vacant, blocks = self._vacant[pool], self._blocks[pool]
        added = [Block(pool, vacant.popitem()[0]) for _ in range(count)]
        for block in added:
            blocks[block.place] = block
        return added

    def remove(self, block: Block) -> None:
        del self._blocks[block.pool][block.place]
        self._vacant[block.pool][block.place] = None

    def claim(self, row: int) -> bool:
        """Empties a row's page for its state. Returns False if some block must be removed first."""
        if row in self._free_rows:
            del self._free_rows[row]
            return True
        pool = self._owners[row]
        if not self.make_vacant(pool, self._per_page[pool]):
            return False
        self._empty(row)
        return True

    def unclaim(self, row: int) -> None:
        self._free_rows[row] = None

    def is_copying(self, page: int) -> bool:
        """Returns whether a block in the page is being copied to or from the host."""
        if (pool := self._owners.get(page)) is None:
            return False
        blocks = map(self._blocks[pool].get, self._places(pool, page))
        return any(block.copy for block in blocks if block is not None)

    def _take(self, pool: int, count: int) -> range:
        """Returns up to `count` adjacent pages that are free, or that another pool can spare."""
        if pages := self._unused[:count]:
            self._unused = self._unused[count:]
            return pages
        page = self._free_rows.popitem(last=False)[0] if self._free_rows else self._reclaim(pool)
        return range(page, page + 1 if page else 0)

    def _reclaim(self, taker: int) -> int:
        """Empties and returns a page that a pool other than `taker` can spare, or returns 0."""
        for pool, (vacant, per_page) in enumerate(zip(self._vacant, self._per_page, strict=True)):
            if len(vacant) >= per_page and pool != taker:
                counts = Counter(place // per_page for place in vacant)
                pages = [page for page, _ in counts.most_common()]
                page = next((page for page in pages if not self.is_copying(page)), pages[0])
                self._empty(page)
                return page
        return 0

    def _empty(self, page: int) -> None:
        """Takes a page from its pool, and moves its blocks to the pool's other vacant places."""
        after_copies = self.is_copying(page)
        pool = self._owners.pop(page)
        blocks, vacant = self._blocks[pool], self._vacant[pool]
        sources = [place for place in self._places(pool, page) if place in blocks]
        for place in self._places(pool, page):
            vacant.pop(place, None)
        targets = [vacant.popitem()[0] for _ in sources]
        for source, target in zip(sources, targets, strict=True):
            block = blocks[target] = blocks.pop(source)
            block.place = target
            if block.holders:
                self.moved.add(block)
        if sources:
            self._outbox.append(Move(pool, sources, targets, after_copies))

    def _places(self, pool: int, page: int) -> range:
        return range(page * self._per_page[pool], (page + 1) * self._per_page[pool])
