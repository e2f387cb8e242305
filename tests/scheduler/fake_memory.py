"""A fake worker's memory: pages that forget their contents when another pool writes to them, and a
tier on the host whose copies run only when the test says so.
"""

from collections import deque
from copy import copy as shallow_copy

from headrace.config.limits import BLOCK_SIZE
from headrace.ipc.worker_messages import Copied, Copy, Grown, Move


class FakeMemory:
    """`host_units` is the most that the host grants, which may be less than the limit."""

    def __init__(self, ready, host_units=None):
        self.ready = ready
        self.state_pool = len(ready.groups)  # A row's state is laid out like a snapshot.
        self.per_page = [group.per_page for group in ready.groups] + [1]
        self.pages, self.host = {}, {}
        self.copies, self.answers = deque(), []
        self.granted, self.wanted = 0, 0
        self.host_units = ready.host.units if host_units is None and ready.host else host_units

    def block(self, pool, place, writing=False):
        """Returns a block's cells. A recurrent state is in the first."""
        page, index = divmod(place, self.per_page[pool])
        owner, blocks = self.pages.get(page, (None, None))
        if owner != pool:
            assert 1 <= page <= self.ready.pages
            blocks = [["rubbish"] * BLOCK_SIZE for _ in range(self.per_page[pool])]
            if writing:
                self.pages[page] = pool, blocks
        return blocks[index]

    def transfer(self, transfer):
        """Takes a transfer in its turn among the steps."""
        if isinstance(transfer, Move):
            while transfer.after_copies and self.copies:
                self.copy()
            for source, target in zip(transfer.sources, transfer.targets, strict=True):
                self.block(transfer.pool, target, True)[:] = self.block(transfer.pool, source)
        elif isinstance(transfer, Copy):
            self.copies.append(transfer)
        else:
            assert transfer.units <= self.ready.host.units
            self.wanted = max(self.wanted, transfer.units)

    def copy(self):
        """Does the oldest copy. Each of a block's units must still hold it when it is loaded."""
        copy = self.copies.popleft()
        for pool, place, units in zip(copy.pools, copy.places, copy.units, strict=True):
            assert len(units) == self.ready.host.block_units[pool] and max(units) < self.granted
            if copy.to_host:
                cells = shallow_copy(self.block(pool, place))
                self.host |= {unit: (index, cells) for index, unit in enumerate(units)}
            else:
                cells = self.host[units[0]][1]
                assert [self.host[unit] for unit in units] == [
                    (n, cells) for n in range(len(units))
                ]
                self.block(pool, place, True)[:] = cells
        self.answers += [Copied(copy.number)] * len(self.ready.pids)

    def grow(self, units):
        """Takes up to so many more of the units asked for. Other ranks get them all at once."""
        self.answers += [Grown(rank, self.wanted) for rank in range(1, len(self.ready.pids))]
        refused = min(self.granted + units, self.wanted) > self.host_units
        self.granted = max(min(self.granted + units, self.wanted, self.host_units), self.granted)
        if refused or self.granted >= self.wanted:
            self.wanted = 0
        self.answers.append(Grown(0, self.granted, refused))

    def finish(self):
        """Does all that has been asked for, and returns the answers."""
        if self.wanted:
            self.grow(self.wanted)
        while self.copies:
            self.copy()
        answers, self.answers = self.answers, []
        return answers
