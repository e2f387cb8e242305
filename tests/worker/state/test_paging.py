"""Tests how the memory is cut into pages, and what the scheduler can then hold in them."""

import random

import pytest

from headrace.config.limits import BLOCK_SIZE, blocks_for
from headrace.scheduler.cache.kv_cache import KvCacheManager
from headrace.worker.state.paging import Sizes, divide_memory, pages_for_tokens
from tests.scheduler.fake_worker import worker_ready

GIB = 2**30
# Qwen3.5-27B has 16 layers of attention and 48 of Gated DeltaNet.
QWEN_27B = Sizes([2**20], [None], 48 * 4 * (3 * 10240 + 48 * 128 * 128 + 48 * 4 * 260), 2**15)


def manager(paging, context):
    groups = [(group.window, group.blocks, group.per_page) for group in paging.groups]
    limits = {"pages": paging.pages, "snapshots": paging.snapshots, "max_model_len": context}
    return KvCacheManager(worker_ready(groups, seqs=256, **limits))


def test_a_large_hybrid_holds_many_tokens_or_many_requests_in_the_same_memory():
    paging = divide_memory(45 * GIB, QWEN_27B)
    assert paging.longest_context(262_144) == 262_144
    blocks = manager(paging, 262_144).blocks
    assert blocks.fits([blocks_for(700_000), 4], rows=4)
    assert blocks.fits([200 * blocks_for(1000), 0], rows=200)


def random_sizes(rng):
    windows = rng.choice([[None], [512], [20, 512], [None, 1024], [20, None], [512, None, None]])
    state = rng.choice([0, 0, 192, 64_000]) if None in windows else 0
    return Sizes([128 * rng.randint(1, 99) for _ in windows], windows, state, 128)


def test_the_memory_is_used_and_the_longest_request_fits():
    rng = random.Random(0)
    for _ in range(1000):
        sizes, available = random_sizes(rng), int(10 ** rng.uniform(5.6, 9))
        paging = divide_memory(available, sizes)
        assert available - paging.page_bytes < paging.nbytes <= available
        assert paging.page_bytes % sizes.alignment == 0 and paging.page_bytes >= sizes.state
        for group, size in zip(paging.groups, sizes.blocks, strict=True):
            assert paging.page_bytes - size < group.per_page * size <= paging.page_bytes
        context = paging.longest_context(10**9)
        manager(paging, context)
        if context < 10**9:
            with pytest.raises(Exception, match="cannot hold one request"):
                manager(paging, context + BLOCK_SIZE)


def test_a_size_in_tokens_is_that_of_every_group_at_once():
    rng = random.Random(0)
    for _ in range(300):
        sizes, blocks = random_sizes(rng), rng.choice([1, 22, 5000])
        cache = manager(pages_for_tokens(blocks * BLOCK_SIZE, GIB, 9, sizes), BLOCK_SIZE)
        assert cache.tokens == blocks * BLOCK_SIZE
        assert cache.blocks.fits([blocks] * len(sizes.blocks) + [9], rows=9)
        assert not cache.has_room(blocks + 1)
