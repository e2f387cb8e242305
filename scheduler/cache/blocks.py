"""Hands out the device's memory as one budget, with reference counts and one order of eviction.

Each cache group is a pool of blocks, and so are the snapshots. To publish a block is to enter it in
the prefix cache under its hash. A published block that loses its last holder stays cached, and goes
through these queues, each with its oldest block first:

    HELD -> IDLE -> SAVING -> SPARE

Without a tier in host memory it stays IDLE. With one, `host.py` moves the oldest blocks on shortly
before they are needed: they are SAVING while the copy numbered `Block.copy` is under way, and SPARE
after that. Eviction starts from the right, so it never has to wait for a copy.
"""

from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from itertools import filterfalse
from operator import truediv

from headrace.ipc.worker_messages import Transfer, WorkerReady
from headrace.scheduler.cache.pages import Block, Pages

HELD, IDLE, SAVING, SPARE = range(4)


class Blocks:
    """All blocks on the device. A list of counts, such as `needs`, has an entry for each pool."""

    def __init__(self, worker: WorkerReady, outbox: list[Transfer]) -> None:
        self.sizes = [group.blocks for group in worker.groups]
        """The most blocks that each pool may have, even if the others leave room for more."""
        self._per_page = [group.per_page for group in worker.groups]
        self._recurrent = worker.snapshots > 0
        if self._recurrent:
            self.sizes.append(worker.snapshots)
            self._per_page.append(1)
        self._num_pages = worker.pages
        self._row_pages = 0  # The pages that hold running requests' recurrent state.
        rows = worker.rows if self._recurrent else 0
        self.pages = Pages(worker.pages, self._per_page, rows, outbox)
        self.cached: list[dict[bytes, Block]] = [{} for _ in self.sizes]
        """Each pool's published blocks, by hash."""
        self.queues: list[OrderedDict[Block, None]] = [OrderedDict() for _ in range(SPARE + 1)]
        """The blocks in each queue, except that those which are HELD are only counted."""
        self._counts = [[0] * (SPARE + 1) for _ in self.sizes]  # By pool, then by queue.

    def fits(self, needs: Sequence[int], rows: int = 0, keeping: int = HELD) -> bool:
        """Returns whether more blocks and rows fit, if the queues up to `keeping` lose nothing."""
        pools = enumerate(self._counts)
        totals = [sum(counts[: keeping + 1]) + needs[pool] for pool, counts in pools]
        return self._holds(totals, self._row_pages + rows * self._recurrent)

    def fits_alone(self, needs: Sequence[int]) -> bool:
        """Returns whether one row and its blocks would fit if there were no others."""
        return self._holds(needs, self._recurrent)

    def _holds(self, counts: Sequence[int], pages: int) -> bool:
        for count, size, per_page in zip(counts, self.sizes, self._per_page, strict=False):
            if count > size:
                return False
            pages += -(-count // per_page)
        return pages <= self._num_pages

    def most_that_fit(self, needs: Sequence[int], limit: int) -> int:
        """Returns how many times `needs` fits, up to `limit`."""

        def too_many(times: int) -> bool:
            return not self.fits([need * times for need in needs])

        return bisect_left(range(1, limit), True, key=too_many) if too_many(limit) else limit

    def usage(self, keeping: int = HELD) -> float:
        """Returns the fraction of the memory, or of the fullest pool, in queues up to `keeping`."""
        counts = [sum(counts[: keeping + 1]) for counts in self._counts]
        pages = self._row_pages + sum(map(truediv, counts, self._per_page))
        return max([pages / max(self._num_pages, 1), *map(truediv, counts, self.sizes)])

    def allocate(self, pool: int, count: int = 1) -> list[Block]:
        """Returns blocks that the caller alone holds, and evicts what it must. They have to fit."""
        counts, most = self._counts[pool], self.sizes[pool] - count
        while sum(counts) > most or not self.pages.make_vacant(pool, count):
            self._evict()
        counts[HELD] += count
        return self.pages.add(pool, count)

    def claim_row(self, free_rows: list[int]) -> int:
        """Pops a free row, and takes the memory for any recurrent state in it. That has to fit."""
        if not self._recurrent:
            return free_rows.pop()
        # To empty a page that is being copied, the worker would have to wait for the copy.
        row = next(filterfalse(self.pages.is_copying, reversed(free_rows)), free_rows[-1])
        free_rows.remove(row)
        self._row_pages += 1
        while not self.pages.claim(row):
            self._evict()
        return row

    def release_row(self, row: int) -> None:
        if self._recurrent:
            self._row_pages -= 1
            self.pages.unclaim(row)

    def share(self, blocks: Iterable[Block]) -> None:
        """Takes a reference to each of some published blocks."""
        for block in blocks:
            if not block.holders:
                self.enqueue(block, HELD)
            block.holders += 1

    def release(self, blocks: Iterable[Block], last_request: int = 0, queue: int = IDLE) -> None:
        """Drops a reference to each block. Those that stay cached join `queue` in this order.

        `last_request` is the `Request.arrival` of a holder whose blocks the host should keep.
        """
        for block in blocks:
            block.last_request = last_request or block.last_request
            block.holders -= 1
            if block.holders:
                continue
            if block.hash is None:
                self._remove(block)
            else:
                self.enqueue(block, queue)

    def publish(self, block: Block, block_hash: bytes) -> None:
        """Enters a full, held block in the prefix cache, unless a held one has the same hash."""
        cached = self.cached[block.pool]
        if (duplicate := cached.get(block_hash)) is not None:
            if duplicate.holders:
                return
            # An idle duplicate is replaced. It would be evicted before the blocks that follow this
            # one, and no prefix hit could reach those any more.
            self.unpublish(duplicate)
        cached[block_hash] = block
        block.hash = block_hash

    def unpublish(self, block: Block) -> None:
        """Takes a block out of the prefix cache. It is freed unless it is held."""
        assert block.hash is not None
        del self.cached[block.pool][block.hash]
        block.hash = None
        if not block.holders:
            self._remove(block)

    def enqueue(self, block: Block, queue: int) -> None:
        """Moves a block to the end of a queue. Any copy of it that is under way becomes void."""
        self._dequeue(block)
        block.queue = queue
        self._counts[block.pool][queue] += 1
        if queue != HELD:
            self.queues[queue][block] = None

    def _evict(self) -> None:
        self.unpublish(next(iter(self.queues[SPARE] or self.queues[SAVING] or self.queues[IDLE])))

    def _remove(self, block: Block) -> None:
        self._dequeue(block)
        self.pages.remove(block)

    def _dequeue(self, block: Block) -> None:
        block.copy = 0
        self._counts[block.pool][block.queue] -= 1
        if block.queue != HELD:
            del self.queues[block.queue][block]
