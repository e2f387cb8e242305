"""Blocks that move between pages, or go to the host and back, give the same bits as before."""

import logging
import random

import pytest

from headrace.ipc.payloads import Sampling
from headrace.ipc.worker_messages import Move
from headrace.worker.startup import host_memory
from headrace.worker.state import host_cache
from tests.support.checkpoints import seeded_checkpoint
from tests.support.engine import Engine
from tests.support.families import FAMILIES, VOCAB, family_checkpoint
from tests.support.heads import Eagle3

SAMPLING = Sampling(max_tokens=6, temperature=1.0, logprobs=2, seed=1)
FLAGS = {"max_num_batched_tokens": 32, "max_num_seqs": 2, "max_model_len": 160}
HOST = {"kv_offloading_size": 0.01}


@pytest.fixture(autouse=True)
def _small_models_use_the_host(monkeypatch):
    """On a GPU such small models would always compute. Small chunks make copies span several."""
    monkeypatch.setattr(host_memory, "_min_tokens", lambda *_: 16)
    monkeypatch.setattr(host_cache, "CHUNK_BYTES", 100_000)


def take_turns(engine):
    """Runs three turns of five conversations, one request at a time. Returns all the outputs."""
    rng, results = random.Random(0), []
    prompts = [rng.choices(range(3, VOCAB), k=length) for length in (70, 85, 64, 90, 77)]
    for _ in range(3):
        for prompt in prompts:
            [outputs] = engine.run([prompt[:]], SAMPLING)
            results.append(
                [(each.cached_tokens, each.token_ids, each.logprobs) for each in outputs]
            )
            prompt += [each.token_ids[0] for each in outputs] + rng.choices(range(3, VOCAB), k=20)
    return results


def cramped_flags(roomy):
    """Returns flags that leave room for about two of the conversations, in pages that all share."""
    sizes = roomy.runner.memory.sizes
    nbytes = 18 * sum(sizes.blocks) + 4 * sizes.state
    return FLAGS | HOST | {"kv_cache_tokens": None, "kv_cache_memory_bytes": nbytes}


def model_and_flags(kind, folder):
    if kind in FAMILIES:
        return family_checkpoint(folder, kind), {}
    if kind == "hybrid with a draft model":  # The draft's blocks differ in size from the target's.
        draft = seeded_checkpoint(folder / "draft", vocab_size=VOCAB, head_dim=48)
        flags = {"speculative": draft, "num_speculative_tokens": 2}
        return family_checkpoint(folder / "target", "qwen3_5"), flags
    llama = seeded_checkpoint(folder / "target", vocab_size=VOCAB, num_hidden_layers=3)
    head = Eagle3(llama, [0, 1, 2]).save(folder / "head")
    flags = {"kv_cache_dtype": "fp8", "dtype": "bfloat16"}
    return llama, flags | {"speculative": head, "num_speculative_tokens": 2}


@pytest.mark.parametrize(
    "kind",
    [
        "fp8 and a head",
        "gemma4",
        "glm4_moe_lite",
        "qwen3_5",
        "nemotron_h",
        "granitemoehybrid",
        "olmo3",
        "hybrid with a draft model",
    ],
)
def test_a_hit_from_the_host_gives_the_same_bits_as_one_on_the_device(kind, tmp_path, monkeypatch):
    folder, flags = model_and_flags(kind, tmp_path)
    roomy = Engine(folder, kv_offloading_size=0, **FLAGS | flags)
    cramped = Engine(folder, **cramped_flags(roomy) | flags)
    cramped.runner.memory.buffer.fill_(255)  # That is NaN in every type.
    moves, move = [], cramped.runner.memory.move
    monkeypatch.setattr(
        cramped.runner.memory, "move", lambda each: [moves.append(each), move(each)]
    )

    results, expected = take_turns(cramped), take_turns(roomy)
    assert [turn[0][0] for turn in results] == [turn[0][0] for turn in expected]  # The hits.
    assert results == expected
    stats = cramped.stats()
    assert stats.host_cached_tokens > stats.cached_tokens / 2 > 200
    assert stats.accepted_tokens == roomy.stats().accepted_tokens
    assert roomy.stats().host_cached_tokens == roomy.stats().host_bytes_total == 0
    assert moves or "qwen" not in kind


def test_a_move_copies_whole_blocks_and_nothing_else(tmp_path):
    runner = Engine(family_checkpoint(tmp_path, "gemma4"), **FLAGS).runner
    memory, group = runner.memory, runner.memory.paging.groups[1]
    memory.buffer.random_(256)
    expected = memory.buffer.clone()
    pool, page_bytes = memory.pools[1], memory.paging.page_bytes
    view = expected.view(pool.dtype).as_strided(pool.shape, pool.stride(), pool.storage_offset())
    entries = page_bytes // pool[0, 0, 0].nbytes
    view[:, :, 5 * entries] = view[:, :, 2 * entries + group.per_page - 1]
    memory.move(Move(1, [3 * group.per_page - 1], [5 * group.per_page]))
    assert memory.buffer.equal(expected)


def test_the_server_goes_on_with_less_if_the_host_refuses_memory(tmp_path, monkeypatch, caplog):
    folder = seeded_checkpoint(tmp_path, vocab_size=VOCAB)
    roomy = Engine(folder, kv_offloading_size=0, **FLAGS)
    available = iter([2 << 30, 0])
    monkeypatch.setattr(host_memory, "available_bytes", lambda: next(available))
    cramped = Engine(folder, **cramped_flags(roomy))
    with caplog.at_level(logging.WARNING):
        results = take_turns(cramped)
    tokens = [[[each[1] for each in turn] for turn in run] for run in (results, take_turns(roomy))]
    assert tokens[0] == tokens[1]
    assert 0 < cramped.stats().host_bytes_total <= host_cache.CHUNK_BYTES
    [record] = caplog.records
    assert "host memory stops at" in record.message and "is left" in record.message
