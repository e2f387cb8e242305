"""Gives requests their KV blocks, finds their prefix hits, and takes the blocks back.

Layers that attend alike form a cache group, with its own pool of blocks. A request has a block
table in each group, and a sliding-window group holds only the blocks that its window still reads.

Blocks are allocated for a request's planned length, and kept if that falls again. They are
published and trimmed by its committed length alone, since steps in flight still use the rest.
"""

from headrace.config.limits import BLOCK_SIZE, blocks_for, window_blocks
from headrace.errors import StartupError
from headrace.ipc.worker_messages import CacheGroup, NewBlocks
from headrace.scheduler.cache.blocks import BlockPool
from headrace.scheduler.cache.prefix import hash_blocks
from headrace.scheduler.cache.snapshots import Snapshots
from headrace.scheduler.request import BlockTable, Request


class Group:
    """One cache group: its sliding window, or None for full attention, and its pool."""

    def __init__(self, spec: CacheGroup) -> None:
        self.window = spec.window
        self.pool = BlockPool(spec.blocks)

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

    def longest_hit(self, hashes: list[bytes], limit: int) -> int:
        """Returns the most leading blocks, up to `limit`, that a request can skip in this group.

        All that the next token attends to must be cached: with a window, only the last few blocks.
        """
        cached = self.pool.cached
        if self.window is None:
            return next((entry for entry in range(limit) if hashes[entry] not in cached), limit)
        hit = entry = limit
        while entry > self.first_entry(hit * BLOCK_SIZE):  # Each missing block shortens the hit.
            entry -= 1
            if hashes[entry] not in cached:
                hit = entry
        return hit


class KvCacheManager:
    """Manages all cache groups together, so that a request advances by the same tokens in each."""

    def __init__(self, specs: list[CacheGroup], max_model_len: int, snapshots: int = 0) -> None:
        self.snapshots = Snapshots(snapshots) if snapshots else None
        """None unless the model has recurrent state."""
        self.groups = [Group(spec) for spec in specs]
        for group in self.groups:
            if group.pool.size < group.blocks_needed(max_model_len):
                raise StartupError(
                    f"a KV cache of {group.pool.size * BLOCK_SIZE} tokens cannot hold one request "
                    f"of {max_model_len}; raise --kv-cache-tokens or lower --max-model-len"
                )

    @property
    def tokens(self) -> int:
        """The size of the cache in tokens, as it is reported to users.

        Windowed groups hold only the ends of requests, so they count only if there are no others.
        """
        full_attention = [group for group in self.groups if group.window is None]
        return min(group.pool.size for group in full_attention or self.groups) * BLOCK_SIZE

    @property
    def available(self) -> int:
        """The number of blocks that every group can still allocate."""
        return min(group.pool.available for group in self.groups)

    def longest_hit(self, hashes: list[bytes], *, kv_only: bool = False) -> int:
        """Returns how many leading blocks a request can skip in every group.

        Unless `kv_only` is set, a model with recurrent state also needs a snapshot at that length.
        """
        hit = len(hashes)
        while True:
            # A window that is cached at one length may not be at a shorter one. So the groups are
            # asked again until none of them lowers the length.
            shortest = min(group.longest_hit(hashes, hit) for group in self.groups)
            if self.snapshots and not kv_only:
                shortest = self.snapshots.longest_hit(hashes, shortest)
            if shortest == hit:
                return hit
            hit = shortest

    def can_hold(self, request: Request) -> bool:
        """Returns whether the request could be admitted if it were alone, however long it gets."""
        length, chunk = request.max_length, request.longest_unsplit
        return all(group.blocks_needed(length, chunk) <= group.pool.size for group in self.groups)

    def admit(self, request: Request, hit_blocks: int, spare_blocks: int) -> bool:
        """Gives a request the blocks of its prefix hit, and sets its lengths to the hit's end.

        Returns False and changes nothing unless all its tokens fit with `spare_blocks` left over.
        The blocks after the hit are not reserved; `allocate` takes them chunk by chunk.
        """
        tables = []
        for group in self.groups:
            pool, first = group.pool, group.first_entry(hit_blocks * BLOCK_SIZE)
            blocks = [pool.cached[block_hash] for block_hash in request.hashes[first:hit_blocks]]
            # Only blocks that others hold come at no cost. Idle ones count as available.
            needed = group.blocks_needed(len(request.tokens), request.longest_unsplit)
            needed -= sum(map(pool.is_held, blocks))
            if needed + spare_blocks > pool.available:
                return False
            tables.append(BlockTable(first, blocks))
        for group, table in zip(self.groups, tables, strict=True):
            group.pool.share(table.blocks)
        request.tables = tables
        hit_length = hit_blocks * BLOCK_SIZE
        request.kv_length = request.planned_length = request.allocated_length = hit_length
        return True

    def max_query_len(self, request: Request) -> int:
        """Returns the most tokens after `planned_length` for which the request can get blocks."""
        return request.allocated_length + self.available * BLOCK_SIZE - request.planned_length

    def allocate(
        self, request: Request, query_len: int, *, just_admitted: bool = False
    ) -> list[NewBlocks]:
        """Allocates any blocks that `query_len` tokens after `planned_length` still need.

        Returns the table entries to send to the worker: the new ones, and for a request that was
        `just_admitted` also those of its prefix hit.
        """
        count = max(blocks_for(request.planned_length + query_len - request.allocated_length), 0)
        request.allocated_length += count * BLOCK_SIZE
        updates = []
        for index, (group, table) in enumerate(zip(self.groups, request.tables, strict=True)):
            sent = 0 if just_admitted else len(table.blocks)
            table.blocks += [group.pool.allocate() for _ in range(count)]
            if unsent := table.blocks[sent:]:
                updates.append(NewBlocks(request.row, index, table.first + sent, unsent))
        return updates

    def publish(self, request: Request, query_len: int) -> list[bytes]:
        """Caches the blocks that a committed chunk has just filled, and returns their hashes."""
        start = (request.kv_length - query_len) // BLOCK_SIZE
        end = request.kv_length // BLOCK_SIZE
        filled = hash_blocks(request, end)[start:end]
        for group, table in zip(self.groups, request.tables, strict=True):
            for index, block_hash in enumerate(filled, start - table.first):
                group.pool.publish(table.blocks[index], block_hash)
        return filled

    def trim_windows(self, request: Request) -> None:
        """Releases the request's blocks that have left their group's sliding window."""
        for group, table in zip(self.groups, request.tables, strict=True):
            if count := group.first_entry(request.kv_length) - table.first:
                group.pool.release(table.blocks[:count])
                del table.blocks[:count]
                table.first += count

    def invalidate(self, request: Request) -> None:
        """Takes the request's whole prefix out of the prefix cache, snapshots included."""
        pools = [group.pool for group in self.groups]
        if self.snapshots:
            pools.append(self.snapshots.pool)
        for pool in pools:
            for block_hash in request.hashes:
                pool.invalidate(block_hash)

    def release(self, request: Request) -> None:
        """Releases all of a request's blocks. Published ones stay cached until they are evicted."""
        for group, table in zip(self.groups, request.tables, strict=True):
            # The tail is to be evicted first, because it is useless without the head.
            group.pool.release(reversed(table.blocks))
        request.tables = []
