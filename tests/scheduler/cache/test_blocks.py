"""Tests the one budget: reference counts, the order of eviction, and the blocks' places."""

import tracemalloc
from collections import Counter

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from headrace.ipc.worker_messages import Move
from headrace.scheduler.cache.blocks import Blocks
from headrace.scheduler.cache.kv_cache import KvCacheManager
from tests.scheduler.fake_worker import worker_ready

PAGES, PER_PAGE = 4, (3, 2, 1)  # The last pool is the snapshots.
block_hashes = st.sampled_from([bytes([number]) for number in range(7)])


class Pool(RuleBasedStateMachine):
    """Compares `Blocks` with a simple model of which blocks are held, cached, and where."""

    def __init__(self):
        super().__init__()
        groups = [(None, 99, count) for count in PER_PAGE[:2]]
        self.moves = []
        self.blocks = Blocks(worker_ready(groups, seqs=1, snapshots=99, pages=PAGES), self.moves)
        self.held, self.free_rows = Counter(), [3, 2, 1]
        self.idle = []  # By the time of their last release.
        self.memory = {}  # By pool and place.

    def fits(self, pool=None, rows=0):
        counts = Counter([pool, *(block.pool for block in self.held)])
        pages = sum(-(-counts[pool] // count) for pool, count in enumerate(PER_PAGE))
        fits = pages + rows + 3 - len(self.free_rows) <= PAGES
        assert self.blocks.fits([pool == each for each in range(3)], rows) == fits
        return fits

    def follow_evictions_and_moves(self):
        evicted = [block for block in self.idle if block.hash is None]
        assert evicted == self.idle[: len(evicted)]
        del self.idle[: len(evicted)]
        for move in self.moves:
            for source, target in zip(move.sources, move.targets, strict=True):
                self.memory[move.pool, target] = self.memory[move.pool, source]
        self.moves.clear()

    @rule(pool=st.sampled_from([0, 0, 1, 1, 2]))
    def allocate(self, pool):
        if self.fits(pool):
            [block] = self.blocks.allocate(pool)
            self.follow_evictions_and_moves()
            self.memory[pool, block.place] = block
            self.held[block] += 1

    @precondition(lambda self: self.free_rows)
    @rule()
    def claim_row(self):
        if self.fits(rows=1):
            self.blocks.claim_row(self.free_rows)
            self.follow_evictions_and_moves()

    @rule(row=st.integers(1, 3))
    def release_row(self, row):
        if row not in self.free_rows:
            self.blocks.release_row(row)
            self.free_rows.append(row)

    @precondition(lambda self: self.held)
    @rule(data=st.data(), block_hash=st.none() | block_hashes)
    def publish_and_release(self, data, block_hash):
        block = data.draw(st.sampled_from(list(self.held)))
        if block_hash and not block.hash:
            duplicate = self.blocks.cached[block.pool].get(block_hash)
            self.blocks.publish(block, block_hash)
            self.idle = [each for each in self.idle if each is not duplicate]
            winner = duplicate if duplicate in self.held else block
            assert self.blocks.cached[block.pool][block_hash] is winner
        self.blocks.release([block])
        self.held -= Counter([block])
        if block.hash and block not in self.held:
            self.idle.append(block)

    @precondition(lambda self: any(self.blocks.cached))
    @rule(data=st.data(), action=st.sampled_from(["share", "share", "unpublish"]))
    def use_a_cached_block(self, data, action):
        cached = [block for pool in self.blocks.cached for block in pool.values()]
        block = data.draw(st.sampled_from(cached))
        self.idle = [each for each in self.idle if each is not block]
        if action == "share":
            self.blocks.share([block])
            self.held[block] += 1
        else:
            self.blocks.unpublish(block)

    @invariant()
    def each_block_is_in_its_place_and_each_page_has_one_use(self):
        uses = {row: "row" for row in (1, 2, 3) if row not in self.free_rows}
        for block in [*self.held, *self.idle]:
            assert self.memory[block.pool, block.place] is block
            assert block.holders == self.held[block]
            assert uses.setdefault(block.place // PER_PAGE[block.pool], block.pool) == block.pool
        assert set(uses) <= set(range(1, PAGES + 1))


TestPool = Pool.TestCase
TestPool.settings = settings(deadline=None, derandomize=True, database=None, stateful_step_count=80)


@pytest.mark.parametrize(
    ("copying", "move"), [([3], ([5], [2], False)), ([3, 5], ([3], [4], True))]
)
def test_a_page_that_is_being_copied_is_emptied_last_and_only_after_the_copy(copying, move):
    moves = []
    blocks = Blocks(worker_ready([(None, 9, 2), (None, 9, 1)], pages=2), moves)
    taken = blocks.allocate(0, 4)
    blocks.release(taken[::2])  # That leaves one block in each page.
    for block in taken:
        block.copy = int(block.place in copying)
    blocks.allocate(1)
    assert moves == [Move(0, *move)]


def test_a_huge_pool_costs_nothing_until_it_is_used():
    tracemalloc.start()
    try:
        blocks = Blocks(worker_ready([(None, 10_000_000)]), [])
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert blocks.most_that_fit([1], 10**9) == 10_000_000
    assert peak < 100_000


def test_the_caches_size_is_that_of_the_full_attention_groups():
    sliding, full = (20, 4), (None, 50)
    assert KvCacheManager(worker_ready([sliding, full])).tokens == 800
    assert KvCacheManager(worker_ready([sliding])).tokens == 64
