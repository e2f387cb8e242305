"""Drafts change nothing on a model with recurrent state, which has to roll back wrong ones."""

import random

import pytest
from msgspec.structs import replace

from headrace import SamplingParams, StartupError
from tests.support.adapters import perturbed
from tests.support.checkpoints import short_vocab_checkpoint
from tests.support.clusters import assert_same
from tests.support.engine import Engine, make_runner
from tests.support.families import short_vocab_family
from tests.support.oracle import COUNTING, PASSAGE, assert_completion_agrees, load_oracle
from tests.support.sampling import random_params

FLAGS = {"kv_cache_tokens": 352, "max_num_batched_tokens": 48, "max_num_seqs": 6}
FEW = SamplingParams(max_tokens=70, seed=0, logprobs=2, allowed_token_ids=[7, 8], temperature=0.5)


def conversations(engine):
    """Runs requests that are preempted, then their next turns, then some with random parameters."""
    rng = random.Random(0)
    prompts = [rng.choices(range(3, 500), k=length) for length in (1, 70, 2, 90, 35)]
    first = engine.generate(prompts, [replace(FEW, seed=seed) for seed in range(5)])
    assert engine.stats().preemptions > 0
    results = list(first)
    for done in first[1], first[3]:
        for more in ([5], [6] * 9):
            results += engine.generate([done.prompt_token_ids + done.token_ids + more], FEW)
        assert results[-1].cached_tokens >= 128
    for _ in range(3):
        texts = [PASSAGE[:130] * 2, COUNTING[:100], "Hi"]
        results += engine.generate(texts, [random_params(rng) for _ in texts])
    return results


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    folder = short_vocab_family(tmp_path_factory.mktemp("hybrid"), "qwen3_5")
    return folder, conversations(Engine(folder, **FLAGS))


@pytest.mark.parametrize("kind", ["ngram", "dense model", "hybrid model"])
def test_drafts_with_preemption_snapshots_and_grammars(hybrid, kind, tmp_path):
    folder, expected = hybrid
    speculative = "ngram"
    if kind == "dense model":
        speculative = short_vocab_checkpoint(tmp_path)
    elif kind == "hybrid model":
        speculative = perturbed(folder, tmp_path)
    engine = Engine(folder, speculative=speculative, num_speculative_tokens=6, **FLAGS)
    results = conversations(engine)
    assert_same(results, expected)
    assert_completion_agrees(results[6], load_oracle(folder))
    assert 100 < engine.stats().accepted_tokens < engine.stats().draft_tokens


@pytest.mark.parametrize("step_tokens", [12, 48])
def test_a_hybrid_that_drafts_for_itself_is_always_right(hybrid, step_tokens, monkeypatch):
    """Its drafts would be wrong if its own state ever missed a token, or took one twice.

    Requests get random numbers of drafts, and some of those are spoilt on purpose.
    """
    folder, _ = hybrid
    prompts = [list(range(length)) for length in (1, 70, 2, 35)]
    params = [replace(FEW, seed=seed, allowed_token_ids=[*range(10, 400)]) for seed in range(4)]
    flags = {"max_num_batched_tokens": step_tokens, "max_num_seqs": 3}
    expected = Engine(folder, **flags).generate(prompts, params)
    engine = Engine(folder, speculative=folder, num_speculative_tokens=9, **flags)
    speculation, rows, rng = engine.runner.speculation, engine.runner.arena.rows, random.Random(0)
    propose, right = speculation.drafter.propose, []

    def propose_erratically(step, drafts, staging):
        drafts = {slot: rng.randint(1, n) for slot, n in drafts.items() if rng.random() < 0.7}
        drafts = propose(step, drafts, staging)
        for slot, count in drafts.items():
            row = step.rows[slot]
            right.append(rng.randint(0, count))
            rows.tokens[row, int(rows.kv_length[row]) + 1 + right[-1]] = 9  # It is not allowed.
        return drafts

    monkeypatch.setattr(speculation.drafter, "propose", propose_erratically)
    assert_same(engine.generate(prompts, params), expected)
    assert engine.stats().accepted_tokens == sum(right) > 50


def test_a_hybrid_drafts_by_its_measured_costs(hybrid):
    folder, expected = hybrid
    engine = Engine(folder, speculative=folder)
    assert engine.runner.speculation.step_seconds, "the steps were not timed"
    assert_same(engine.generate([expected[0].prompt_token_ids], FEW), expected[:1])


def test_a_draft_models_state_comes_out_of_the_cache_memory(hybrid):
    folder, _ = hybrid
    state_bytes = make_runner(folder).forward.states.entry_bytes
    budget = 40 * state_bytes
    flags = {"kv_cache_tokens": None, "kv_cache_memory_bytes": budget, "max_num_seqs": 32}
    engine = Engine(folder, speculative=folder, num_speculative_tokens=1, **flags)
    draft_entries = engine.runner.drafter.forward.states.stacked.conv_state.shape[1]
    assert draft_entries == 10 + 3  # The draft's states for ten slots fill a quarter of the memory.
    memory = engine.runner.memory
    used = draft_entries * state_bytes + memory.buffer.nbytes
    assert budget - memory.paging.page_bytes < used <= budget


def test_a_hybrid_cannot_draft_for_a_model_that_keeps_only_a_window(hybrid, tmp_path):
    windowed = short_vocab_checkpoint(tmp_path, "mistral", sliding_window=21)
    with pytest.raises(StartupError, match="needs a target with full attention"):
        Engine(windowed, speculative=hybrid[0])
