"""Keeps the blocks that the device evicts in host memory, and brings them back for prefix hits.

The oldest idle blocks are stored ahead of need, so that eviction finds them saved. A store holds
nothing back: if its block is evicted or used again before the copy is done, the copy is discarded.
A load puts blocks back in the device's prefix cache, and the requests that waited for it then go
back to the queue. So no request's abort or preemption has to know about copies.

A block leaves the host when the device uses it again, and the two tiers' sizes therefore add up.
The host's memory is counted in equal units, and a block may take any of them. Each rank does its
copies in order, so the units that one copy reads are free at once for the next one to write.
"""

from collections import Counter, OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from operator import add, mul

from headrace.config.limits import BLOCK_SIZE, blocks_for
from headrace.ipc.worker_messages import (
    Copied,
    Copy,
    Grow,
    Grown,
    HostMemory,
    Transfer,
    WorkerReady,
)
from headrace.scheduler.cache.blocks import IDLE, SAVING, SPARE, Blocks
from headrace.scheduler.cache.pages import Block
from headrace.scheduler.request import Request

Key = tuple[int, bytes]
"""A block's pool and hash."""

# The device keeps room for this many steps' tokens that it can take without losing a block,
_RESERVE_STEPS = 4
# but for no more than one part in this many of its memory.
_RESERVE_PARTS = 8
_REMEMBERED_PROMPTS = 16384


@dataclass(slots=True)
class _Entry:
    """A block in host memory."""

    units: list[int]
    last_request: int


@dataclass(slots=True)
class _Pending:
    """A copy that some ranks have yet to finish."""

    ranks: int
    blocks: dict[Key, Block]
    stored: dict[Key, _Entry] = field(default_factory=dict)
    """For a store, where each block goes. It is empty for a load."""
    held: list[Block] = field(default_factory=list)
    """For a load, its new blocks and the rest of the prefix hit."""
    waiters: list[Request] = field(default_factory=list)


class HostTier:
    """The host's blocks, oldest first, and the copies under way. It is empty if the tier is off."""

    def __init__(
        self, worker: WorkerReady, blocks: Blocks, outbox: list[Transfer], first_copy: int = 1
    ) -> None:
        self.entries: OrderedDict[Key, _Entry] = OrderedDict()
        self.incoming: dict[Key, _Pending] = {}
        """The load that brings each block which is on its way to the device."""
        self.copies: dict[int, _Pending] = {}
        """The copies under way, by number."""
        self.decodes = 0
        """The number of decodes in the step that is being planned."""
        self._memory = worker.host or HostMemory(0, 0, [], 0)
        self._blocks, self._outbox, self._numbers = blocks, outbox, count(first_copy)

        self.limit = self._memory.units
        """The most units. It falls if the host refuses memory."""
        self.size = 0
        """The units that every rank has taken so far."""
        self._rank_sizes = [0] * len(worker.pids)
        self._requested = 0
        self._free: list[int] = []

        in_each_group = self._in_each_group = partial(_counts, worker)
        most = _RESERVE_STEPS * worker.max_num_batched_tokens // BLOCK_SIZE
        reserve = blocks.most_that_fit(in_each_group(1), most * _RESERVE_PARTS) // _RESERVE_PARTS
        self._reserve = in_each_group(reserve, 2)
        self._refill = in_each_group(reserve + reserve // 8, 2)  # So stores come in batches.
        # Decodes and snapshots wait for no store, so prefills and loads leave this much for them.
        self._margin = in_each_group(max(reserve // 8, 2), 1)
        # Memory is taken this many units ahead of need. It is 0 until a request is worth storing.
        self._headroom = 0
        # The arrival of the last request whose prompt ended at each of these blocks.
        self._prompts: OrderedDict[bytes, int] = OrderedDict()

    @property
    def used(self) -> int:
        """The units that hold blocks, or that are being written."""
        return self.size - len(self._free)

    @property
    def tokens(self) -> int:
        """About how many tokens of long prefixes the tier can hold, which is for routing."""
        return self.limit // min(self._memory.block_units, default=1) * BLOCK_SIZE

    @property
    def is_busy(self) -> bool:
        """Whether a copy is under way whose end may let a request get blocks."""
        return bool(self.incoming or self._blocks.queues[SAVING])

    def bytes_of(self, units: int) -> int:
        """Returns the memory of so many units, over all ranks."""
        return units * self._memory.unit_bytes * len(self._rank_sizes)

    def holds(self, pool: int, block_hash: bytes) -> bool:
        return (pool, block_hash) in self.entries or (pool, block_hash) in self.incoming

    def is_worth_loading(self, tokens: int) -> bool:
        """Returns whether so many tokens come back from the host sooner than they are computed."""
        return self.limit > 0 and tokens >= self._memory.min_tokens

    def stamp(self, request: Request) -> int:
        """Returns the `Block.last_request` for a request's blocks, or 0 if none are to be kept."""
        if request.is_late or not self.is_worth_loading(request.kv_length):
            return 0
        self._expect(request.kv_length)
        return request.arrival

    def comes_too_late(self, request: Request, hit_blocks: int) -> bool:
        """Notes a request's prompt, and returns whether it returns later than the host can wait.

        In a cycle of conversations that is longer than the cache, each would evict the one that is
        needed next. So a conversation is not stored if its last turn is older than all that the
        host still has. Those that the host does have then keep their hits.
        """
        if not self.is_worth_loading(len(request.tokens)):
            return False
        self._expect(len(request.tokens))
        turns = [self._prompts.pop(block_hash, 0) for block_hash in request.hashes[hit_blocks:]]
        # A chat template may leave the prompt's last few tokens out of the next turn.
        for block_hash in request.hashes[-2:-1]:
            self._prompts[block_hash] = request.arrival
        if len(self._prompts) > _REMEMBERED_PROMPTS:
            self._prompts.popitem(last=False)
        oldest = next(iter(self.entries.values()), None)
        has_room = self.limit - self.used >= len(turns) * self._memory.block_units[0]
        return bool(oldest and not has_room and 0 < max(turns, default=0) < oldest.last_request)

    def _expect(self, tokens: int) -> None:
        """Leaves headroom to refill the reserve, and to make room for loading so many tokens."""
        units = self._memory.block_units
        one_load = blocks_for(tokens) * min(units) + sum(units)
        self._headroom = max(self._headroom, sum(map(mul, self._refill, units)) + 2 * one_load)

    # From the device to the host

    def store_ahead(self) -> None:
        """Refills the device's reserve of room, and asks for host memory before it is needed."""
        if not self._headroom:
            return
        if self._blocks.queues[IDLE] and not self._blocks.fits(self._reserve, keeping=IDLE):
            self._store_until(self._refill)
        wanted = min(self.used + self._headroom, self.limit)
        if wanted > self._requested and self._blocks.usage(SPARE) > 0.5:
            self._requested = min(wanted + self._headroom // 4, self.limit)
            self._outbox.append(Grow(self._requested))

    def make_room(self, needs: Sequence[int], rows: int = 0) -> bool:
        """Starts any stores that the blocks and rows need. Returns False until those are done."""
        if not self._headroom:
            return True
        needs = list(map(add, needs, self._margin))
        if not self._blocks.fits(needs, rows, keeping=IDLE):
            # Decodes take blocks while the store runs. Unless it also frees one for each of them,
            # the caller would find too little room after every store, and wait for yet another.
            self._store_until(list(map(add, needs, self._in_each_group(self.decodes))), rows)
        return not self._blocks.queues[SAVING] or self._blocks.fits(needs, rows, keeping=SAVING)

    def _store_until(self, needs: Sequence[int], rows: int = 0) -> None:
        """Passes the oldest idle blocks on, until `needs` fit beside the rest."""
        idle, pending = self._blocks.queues[IDLE], _Pending(len(self._rank_sizes), {})
        while idle and not self._blocks.fits(needs, rows, keeping=IDLE):
            if not self._store(next(iter(idle)), pending):
                break
        if pending.blocks:
            self._send(pending, pending.stored, to_host=True)

    def _store(self, block: Block, pending: _Pending) -> bool:
        """Adds a block to a store if it is wanted. Returns False if the host has no room yet."""
        assert block.hash is not None
        key, size = (block.pool, block.hash), self._memory.block_units[block.pool]
        if not block.last_request or size > self.limit:
            self._blocks.enqueue(block, SPARE)
            return True
        self.drop([key])  # It may have been computed again.
        while len(self._free) < size and self.entries and self.size == self.limit:
            self._free += self.entries.popitem(last=False)[1].units
        if len(self._free) < size:
            return False
        pending.blocks[key] = block
        pending.stored[key] = _Entry(sorted(self._free[-size:]), block.last_request)
        del self._free[-size:]
        self._blocks.enqueue(block, SAVING)
        return True

    def drop(self, keys: Iterable[Key]) -> None:
        """Frees the host's copies of any of these blocks."""
        for key in keys:
            if entry := self.entries.pop(key, None):
                self._free += entry.units

    def clear(self) -> None:
        """Frees all the host's copies, and keeps the memory. No copy may be under way."""
        self.drop(list(self.entries))
        self._prompts.clear()

    # From the host to the device

    def park(self, request: Request, keys: list[Key]) -> bool:
        """Holds a request back if any of these blocks is being loaded, and says if it did."""
        pending = next(filter(None, map(self.incoming.get, keys)), None)
        if pending:
            pending.waiters.append(request)
        return pending is not None

    def load(self, request: Request, keys: list[Key], held: list[Block]) -> bool:
        """Starts loading blocks that fit, unless it must wait for stores. Says whether it did.

        If so, it holds the request back, and takes over the references to `held`. The keys must
        come pool by pool.
        """
        entries = {key: self.entries.pop(key) for key in keys}  # No store may now displace them.
        counts = Counter(pool for pool, _ in keys)
        if not self.make_room([counts[pool] for pool in range(len(self._reserve))]):
            self.entries.update(reversed(entries.items()))
            return False
        new = [block for item in counts.items() for block in self._blocks.allocate(*item)]
        blocks = dict(zip(keys, new, strict=True))
        pending = _Pending(len(self._rank_sizes), blocks, waiters=[request])
        pending.held = [*held, *new]
        self._send(pending, entries, to_host=False)
        self._free += (unit for entry in entries.values() for unit in entry.units)
        self.incoming |= dict.fromkeys(keys, pending)
        return True

    # The workers' answers

    def copied(self, answer: Copied) -> list[Request]:
        """Ends a copy once every rank has done it, and returns the requests that waited for it."""
        if (pending := self.copies.get(answer.number)) is None:
            return []  # The previous scheduler asked for it.
        pending.ranks -= 1
        if pending.ranks:
            return []
        del self.copies[answer.number]
        for key, block in pending.blocks.items():
            if not pending.stored:
                del self.incoming[key]
                block.copy = 0
                self._blocks.publish(block, key[1])
            elif block.copy == answer.number:
                self.entries[key] = pending.stored[key]
                self._blocks.enqueue(block, SPARE)
            else:
                self._free += pending.stored[key].units
        if pending.waiters:
            self._blocks.release(reversed(pending.held), pending.waiters[0].arrival)
        return pending.waiters

    def grown(self, answer: Grown) -> None:
        """Starts using the units that every rank now has."""
        self._rank_sizes[answer.rank] = max(self._rank_sizes[answer.rank], answer.units)
        if answer.refused:
            self.limit = min(self.limit, answer.units)
        size = min(self._rank_sizes)
        self._free[:0] = reversed(range(self.size, size))
        self.size = size

    def _send(self, pending: _Pending, entries: dict[Key, _Entry], *, to_host: bool) -> None:
        copy = Copy(next(self._numbers), to_host, [], [], [])
        for key, block in pending.blocks.items():
            block.copy = copy.number
            copy.pools.append(block.pool)
            copy.places.append(block.place)
            copy.units.append(entries[key].units)
        self.copies[copy.number] = pending
        self._outbox.append(copy)


def _counts(worker: WorkerReady, blocks: int, snapshots: int = 0) -> list[int]:
    """Returns a count for each pool: `blocks` for every cache group, and then any `snapshots`."""
    return [blocks] * len(worker.groups) + [snapshots] * bool(worker.snapshots)
