"""Gives requests their KV blocks, finds their prefix hits, and takes the blocks back.

Layers that attend alike form a cache group, with its own pool of blocks. A request has a block
table in each group, and a sliding-window group holds only the blocks that its window still reads.

Blocks are allocated for a request's planned length, and kept if that falls again. They are
published and trimmed by its committed length alone, since steps in flight still use the rest.
An encoder has no cache group, so its requests always fit and never get a block.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Literal

from headrace.config.limits import BLOCK_SIZE, blocks_for, window_blocks
from headrace.errors import StartupError
from headrace.ipc.worker_messages import NewBlocks, Transfer, WorkerReady
from headrace.scheduler.cache.blocks import SPARE, Blocks
from headrace.scheduler.cache.host import HostTier, Key
from headrace.scheduler.cache.pages import Block
from headrace.scheduler.cache.prefix import hash_blocks, reusable_hashes
from headrace.scheduler.cache.snapshots import Snapshots
from headrace.scheduler.request import BlockTable, Request

# A later request is likely to part from a prompt within this many tokens of the prompt's end.
_BRANCH_TOKENS = 256

_Lookup = Callable[[int, bytes], bool]
"""Says whether a pool has a block with some hash."""


@dataclass(frozen=True, slots=True)
class Group:
    """One cache group: the index of its pool, and its sliding window or None for full attention."""

    pool: int
    window: int | None

    def first_entry(self, position: int) -> int:
        """Returns the first block-table entry that the token at `position` attends to."""
        return 0 if self.window is None else max(0, position - self.window + 1) // BLOCK_SIZE

    def blocks_needed(self, length: int, chunk: int = 1) -> int:
        """Returns how many blocks a request must be able to hold at once to reach `length`.

        It must be able to compute `chunk` tokens in one step.
        """
        if self.window is None:
            return blocks_for(length)
        return min(blocks_for(length), window_blocks(self.window + chunk - 1))

    def longest_hit(self, hashes: list[bytes], limit: int, has: _Lookup) -> int:
        """Returns the most leading blocks, up to `limit`, that a request can skip in this group.

        All that the next token attends to must be cached: with a window, only the last few blocks.
        """
        if self.window is None:
            return next((n for n in range(limit) if not has(self.pool, hashes[n])), limit)
        hit = entry = limit
        while entry > self.first_entry(hit * BLOCK_SIZE):  # Each missing block shortens the hit.
            entry -= 1
            if not has(self.pool, hashes[entry]):
                hit = entry
        return hit


class KvCacheManager:
    """Manages all cache groups together, so that a request advances by the same tokens in each."""

    def __init__(self, worker: WorkerReady, first_copy: int = 1) -> None:
        self.transfers: list[Transfer] = []
        """What the worker has yet to be sent, before the step that was being planned meanwhile."""
        self.blocks = Blocks(worker, self.transfers)
        self.host = HostTier(worker, self.blocks, self.transfers, first_copy)
        self.groups = [Group(pool, spec.window) for pool, spec in enumerate(worker.groups)]
        self._full_groups = [group for group in self.groups if group.window is None]
        self.snapshots = Snapshots(self.blocks, self.host) if worker.snapshots else None
        """None unless the model has recurrent state."""
        # Windowed groups hold only the ends of requests, so they count only if there are no others.
        counted = self._full_groups or self.groups
        sizes = (self.blocks.sizes[group.pool] for group in counted)
        self.tokens = min(sizes, default=0) * BLOCK_SIZE
        """The size of the cache in tokens, as it is reported to users."""
        self._unsent: dict[Request, None] = {}  # The requests with new block-table entries.
        if not self.can_hold(worker.max_model_len):
            raise StartupError(
                f"a KV cache of {self.tokens} tokens cannot hold one request of "
                f"{worker.max_model_len}; raise --kv-cache-tokens or lower --max-model-len"
            )

    def can_hold(self, length: int, chunk: int = 1) -> bool:
        """Returns whether a request fits alone, if some `chunk` of it cannot be split."""
        needs = [group.blocks_needed(length, chunk) for group in self.groups]
        return self.blocks.fits_alone([*needs, 1])

    def has_room(self, count: int) -> bool:
        """Returns whether every group can allocate this many more blocks."""
        return self.blocks.fits(self._in_each_group(count))

    def _in_each_group(self, count: int) -> list[int]:
        return [count] * len(self.groups) + [0]

    # Prefix hits

    def longest_hit(self, hashes: list[bytes]) -> int:
        """Returns how many leading blocks a request should skip, out of those in either tier."""
        hit = self._longest_hit(hashes, self._on_device) if hashes else 0
        if self.host.entries or self.host.incoming:
            longer = self._longest_hit(hashes, self._in_either_tier)
            if self.host.is_worth_loading((longer - hit) * BLOCK_SIZE):
                return longer
        return hit

    def _longest_hit(self, hashes: list[bytes], has: _Lookup) -> int:
        hit = len(hashes)
        while True:
            # A window that is cached at one length may not be at a shorter one. So the groups are
            # asked again until none of them lowers the length.
            shortest = min(group.longest_hit(hashes, hit, has) for group in self.groups)
            while shortest and self.snapshots and not has(len(self.groups), hashes[shortest - 1]):
                shortest -= 1
            if shortest == hit:
                return hit
            hit = shortest

    def _on_device(self, pool: int, block_hash: bytes) -> bool:
        return block_hash in self.blocks.cached[pool]

    def _in_either_tier(self, pool: int, block_hash: bytes) -> bool:
        return block_hash in self.blocks.cached[pool] or self.host.holds(pool, block_hash)

    def _keys(self, request: Request, hit_blocks: int) -> list[Key]:
        """Returns the blocks of a prefix hit, group by group, and then its snapshot."""
        keys = [
            (group.pool, request.hashes[entry])
            for group in self.groups
            for entry in range(group.first_entry(hit_blocks * BLOCK_SIZE), hit_blocks)
        ]
        if self.snapshots and hit_blocks:
            keys.append((self.snapshots.pool, request.hashes[hit_blocks - 1]))
        return keys

    def is_at_hand(self, request: Request) -> bool:
        """Returns whether at least half of a new request's tokens are cached, in either tier."""
        if len(request.tokens) < 2 * BLOCK_SIZE:
            return False
        first = hash_blocks(request, 1)[0]  # Most prompts are ruled out without hashing the rest.
        if not all(self._in_either_tier(group.pool, first) for group in self._full_groups):
            return False
        return 2 * BLOCK_SIZE * self.longest_hit(reusable_hashes(request)) >= len(request.tokens)

    # Admission

    def admit(
        self, request: Request, hit_blocks: int, first_chunk: int, spare_blocks: int
    ) -> Literal["admitted", "loading", "blocked"]:
        """Gives a request the blocks of its prefix hit, and sets its lengths to the hit's end.

        It is blocked unless all its tokens fit with `spare_blocks` left over, and also while the
        blocks that it would evict are being stored. If a part of its hit is on the host, it waits
        for that load. The blocks after the hit are not reserved; `allocate` takes them in chunks.
        """
        keys, cached = self._keys(request, hit_blocks), self.blocks.cached
        missing = [key for key in keys if not self._on_device(*key)]
        if self.host.park(request, missing):
            return "loading"
        hit = [cached[pool][key] for pool, key in keys if key in cached[pool]]
        length, chunk = len(request.tokens), request.longest_unsplit
        needs = [group.blocks_needed(length, chunk) + spare_blocks for group in self.groups]
        needs.append(int(hit_blocks > 0))
        for block in hit:  # Only blocks that others hold come at no cost.
            needs[block.pool] -= block.holders > 0
        if not self.blocks.fits(needs, rows=1):
            return "blocked"

        self.host.drop((block.pool, block.hash or b"") for block in hit if block.queue == SPARE)
        self.blocks.share(hit)
        if missing and self.host.load(request, missing, hit):
            on_device = self._longest_hit(request.hashes[:hit_blocks], self._on_device)
            request.loaded_tokens = (hit_blocks - on_device) * BLOCK_SIZE
            return "loading"
        if missing or not self.host.make_room(self._in_each_group(blocks_for(first_chunk)), rows=1):
            self.blocks.release(reversed(hit))
            return "blocked"
        self._start(request, hit_blocks, hit)
        return "admitted"

    def _start(self, request: Request, hit_blocks: int, hit: list[Block]) -> None:
        """Builds an admitted request's block tables from its hit, which it already holds."""
        length = hit_blocks * BLOCK_SIZE
        request.kv_length = request.planned_length = request.allocated_length = length
        request.tables = [BlockTable(group.first_entry(length), []) for group in self.groups]
        for block in hit:
            if block.pool < len(self.groups):
                request.tables[block.pool].blocks.append(block)
            else:
                request.restoring = block
        if request.cached_tokens is None:
            request.is_late = self.host.comes_too_late(request, hit_blocks)
        # Full attention's KV shows where the prompt parts from an earlier one. If windows or
        # recurrent state cut the hit short of that, this request keeps them there for the next.
        request.hit_length = request.branch_length = length
        if len(self._full_groups) < len(self.blocks.sizes):
            hashes, has = reusable_hashes(request), self._in_either_tier
            hits = (group.longest_hit(hashes, len(hashes), has) for group in self._full_groups)
            request.branch_length = min(hits, default=hit_blocks) * BLOCK_SIZE

    # Running requests

    def max_query_len(self, request: Request) -> int:
        """Returns how many of a prefill's tokens after `planned_length` can get blocks."""
        wanted = blocks_for(len(request.tokens) - request.allocated_length)
        count = self.blocks.most_that_fit(self._in_each_group(1), wanted)
        end = min(len(request.tokens), request.allocated_length + count * BLOCK_SIZE)
        return end - request.planned_length

    def make_room(self, request: Request, query_len: int) -> bool:
        """Returns False while the blocks that a prefill chunk would evict are being stored."""
        count = blocks_for(request.planned_length + query_len - request.allocated_length)
        return count <= 0 or self.host.make_room(self._in_each_group(count))

    def allocate(self, request: Request, query_len: int) -> None:
        """Allocates any blocks that `query_len` tokens after `planned_length` still need."""
        count = blocks_for(request.planned_length + query_len - request.allocated_length)
        if count > 0:
            request.allocated_length += count * BLOCK_SIZE
            for pool, table in enumerate(request.tables):
                table.blocks += self.blocks.allocate(pool, count)
            self._unsent[request] = None

    def take_new_blocks(self, batch: Iterable[Request]) -> list[NewBlocks]:
        """Returns the block-table entries that are new or have moved. It ends a step's planning."""
        if moved := self.blocks.pages.moved:
            for request in batch:
                for table in request.tables:
                    if not moved.isdisjoint(table.blocks):
                        table.sent = 0
                        self._unsent[request] = None
            moved.clear()
        updates = []
        for request in self._unsent:
            for index, table in enumerate(request.tables):
                start = max(table.sent, table.first)
                if places := [block.place for block in table.blocks[start - table.first :]]:
                    updates.append(NewBlocks(request.row, index, start, places))
                table.sent = table.first + len(table.blocks)
        self._unsent.clear()
        return updates

    def publish(self, request: Request, query_len: int) -> list[bytes]:
        """Caches the blocks that a committed chunk has just filled, and returns their hashes."""
        if not self.groups:
            return []
        start = (request.kv_length - query_len) // BLOCK_SIZE
        end = request.kv_length // BLOCK_SIZE
        filled = hash_blocks(request, end)[start:end]
        for table in request.tables:
            for index, block_hash in enumerate(filled, start - table.first):
                self.blocks.publish(table.blocks[index], block_hash)
        return filled

    def trim_windows(self, request: Request) -> None:
        """Releases the request's blocks that have left their group's sliding window.

        Few of them can serve a hit, and the rest must not push full attention's blocks out. So
        those that are not just before a likely end of a hit are the first to be evicted.
        """
        for group, table in zip(self.groups, request.tables, strict=True):
            if not (count := group.first_entry(request.kv_length) - table.first):
                continue
            ends = request.hit_length, request.branch_length, request.prompt_length
            useful = [range(group.first_entry(n - _BRANCH_TOKENS), n // BLOCK_SIZE) for n in ends]
            for entry, block in enumerate(table.blocks[:count], table.first):
                if not self._full_groups or any(entry in entries for entries in useful):
                    self.blocks.release([block], self.host.stamp(request))
                else:
                    self.blocks.release([block], queue=SPARE)
            del table.blocks[:count]
            table.first += count

    def invalidate(self, request: Request) -> None:
        """Takes the request's whole prefix out of both tiers, snapshots included."""
        for pool, cached in enumerate(self.blocks.cached):
            self.host.drop((pool, block_hash) for block_hash in request.hashes)
            for block_hash in request.hashes:
                if block_hash in cached:
                    self.blocks.unpublish(cached[block_hash])

    def clear(self) -> None:
        """Takes every block and snapshot out of the prefix cache, in both tiers."""
        self.host.clear()
        for cached in self.blocks.cached:
            for block in list(cached.values()):
                self.blocks.unpublish(block)

    def release(self, request: Request) -> None:
        """Releases a request's blocks and state. Published blocks stay cached until evicted."""
        for table in request.tables:
            # The tail is to be evicted first, because it is useless without the head.
            self.blocks.release(reversed(table.blocks), self.host.stamp(request))
        request.tables = []
        self.blocks.release_row(request.row)
