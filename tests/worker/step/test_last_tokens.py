"""A step that runs its last layer on the slots' last tokens alone gives the same results.

The CPU kernels never trim a step, so without a GPU these tests run on the reference ops.
"""

import pytest

from headrace.ipc.payloads import Sampling
from headrace.ipc.worker_messages import Admission, NewBlocks, Step
from headrace.kernels import reference
from headrace.scheduler.pacing import DraftRoom
from headrace.worker.models.attention import SelfAttention
from headrace.worker.startup import build
from tests.support.checkpoints import seeded_checkpoint
from tests.support.engine import Engine, make_runner
from tests.support.families import CRAMPED, VOCAB, family_checkpoint, trial
from tests.support.oracle import DEVICE, assert_logprobs_agree, load_oracle, logprobs_of


@pytest.fixture
def trimmed_sizes(monkeypatch):
    """The number of tokens in each pass that has been trimmed, or captured to be."""
    if DEVICE == "cpu":
        monkeypatch.setattr(build, "ops_for", lambda *_: reference)
    sizes, keep_last_tokens = [], SelfAttention.keep_last_tokens

    def watched(self, ctx, stream):
        sizes.append(len(ctx.batch.positions))
        keep_last_tokens(self, ctx, stream)

    monkeypatch.setattr(SelfAttention, "keep_last_tokens", watched)
    return sizes


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("qwen3_5_moe", {"layer_types": ["linear_attention"] * 2 + ["full_attention"]}),
        ("gemma4", {}),
        ("olmo3", {}),
    ],
)
@pytest.mark.slow
def test_trimmed_steps_match_transformers(name, settings, tmp_path, trimmed_sizes):
    folder = family_checkpoint(tmp_path, name, **settings)
    oracle = load_oracle(folder)
    for tokens, reported in trial(Engine(folder, **CRAMPED)):
        assert_logprobs_agree(reported, logprobs_of(oracle, tokens[:-1], len(reported)))
    assert trimmed_sizes


def test_drafts_survive_a_trimmed_step(tmp_path, trimmed_sizes, monkeypatch):
    folder = seeded_checkpoint(tmp_path, vocab_size=VOCAB)
    flags = {"speculative": folder, "num_speculative_tokens": 3, "max_num_batched_tokens": 560}
    engine, oracle = Engine(folder, max_model_len=2048, **flags), load_oracle(folder)
    drafted_sizes, draft = [], engine.runner.speculation.draft

    def watched(step, staging):
        if drafts := draft(step, staging):
            drafted_sizes.append(sum(step.query_lens) + sum(drafts.values()))
        return drafts

    monkeypatch.setattr(engine.runner.speculation, "draft", watched)
    monkeypatch.setattr(DraftRoom, "reserved", lambda _, decodes: 3 * decodes)
    # The first request decodes, with drafts, while the second one's prompt is computed.
    prompts = [[5, 6, 7] * 4, list(range(3, 203)) * 8]
    outputs = engine.run(prompts, Sampling(temperature=0, logprobs=3, max_tokens=16))
    for prompt, each in zip(prompts, outputs, strict=True):
        sampled = [entry for output in each for entry in output.logprobs]
        tokens = prompt + [entry.token_id for entry in sampled]
        assert_logprobs_agree(sampled, logprobs_of(oracle, tokens[:-1], len(sampled)))
    assert max(drafted_sizes) >= min(trimmed_sizes)


@pytest.mark.parametrize("idle_slot", [0, 1, 2])
def test_a_prefill_that_gets_no_tokens_is_left_alone(idle_slot, tmp_path, trimmed_sizes):
    folder = seeded_checkpoint(tmp_path, vocab_size=VOCAB)
    runner, oracle = make_runner(folder), load_oracle(folder)
    prompts = {row: list(range(40 * row, 40 * row + 30)) for row in (1, 2, 3)}
    sampling = Sampling(max_tokens=1, logprobs=3)
    admissions = [Admission(row, prompt, 30, 0, sampling) for row, prompt in prompts.items()]
    tables = [NewBlocks(row, 0, 0, [2 * row, 2 * row + 1]) for row in prompts]
    # Row 1 begins, sits out the step that finishes the other two, and then finishes.
    rows, query_lens = [2, 3], [30, 30]
    rows.insert(idle_slot, 1)
    query_lens.insert(idle_slot, 0)
    finishing = [slot for slot in range(3) if slot != idle_slot]
    steps = [
        Step([1], [20], 0, [], admissions[:1], tables[:1]),
        Step(rows, query_lens, 0, finishing, admissions[1:], tables[1:]),
        Step([1], [10], 0, [0], [], []),
    ]
    results = [result for step in steps for result in runner.run(step)] + list(runner.flush())
    sampled = [entry for result in results for entry in result.logprobs.values()]
    for row, entry in zip((2, 3, 1), sampled, strict=True):
        assert_logprobs_agree([entry], logprobs_of(oracle, prompts[row], 1))
    assert trimmed_sizes
