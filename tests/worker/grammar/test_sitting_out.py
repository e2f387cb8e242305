"""Tests that slow masks hold up no other request, change no reply, and fail past their budget."""

import random
import threading
import time
from concurrent import futures
from queue import SimpleQueue

import numpy as np
import pytest
from msgspec.structs import replace

from headrace import Chat, GenerationError, SamplingParams, StructuredOutputs
from headrace.ipc.payloads import Sampling
from headrace.ipc.worker_messages import Admission
from headrace.worker.grammar import compiler, constraint, mask_job, matchers, slow_masks
from headrace.worker.grammar.bitmask import is_allowed
from headrace.worker.grammar.matchers import FilledMasks
from tests.support.clusters import assert_same
from tests.support.engine import Engine
from tests.support.families import short_vocab_family
from tests.support.oracle import COUNTING, PASSAGE
from tests.support.sampling import prolonged, random_params
from tests.support.templates import MAY_THINK

AMBIGUOUS = StructuredOutputs(grammar="start: s\ns: s s | s s s | /[a-z ]/")
WORDS = SamplingParams(
    max_tokens=30, min_tokens=30, seed=1, structured_outputs=StructuredOutputs(regex="[a-z ]+")
)


@pytest.fixture(scope="module")
def engine(quick_model):
    return Engine(
        quick_model,
        speculative="ngram",
        num_speculative_tokens=3,
        kv_cache_tokens=448,
        max_num_seqs=16,
        chat_template=MAY_THINK,
    )


@pytest.fixture
def sat_out(monkeypatch):
    """Collects the grammar of each request that sits out, once for each time that it does."""
    grammars, add = [], slow_masks.SlowMasks.add

    def recording(self, constraint, words):
        grammars.append(constraint.sampling.grammar)
        add(self, constraint, words)

    monkeypatch.setattr(slow_masks.SlowMasks, "add", recording)
    return grammars


def _overrun_at_random(monkeypatch, rng):
    """Makes steps wait for only some jobs. The others really go on beside their replacements."""
    monkeypatch.setattr(
        matchers, "wait", lambda jobs, _: futures.wait([job for job in jobs if rng.random() < 0.6])
    )
    monkeypatch.setattr(mask_job, "CHECKPOINT_TOKENS", 7)


def _count_every_mask_as_slow(monkeypatch):
    monkeypatch.setattr(matchers, "QUICK_SECONDS", -1)
    monkeypatch.setattr(constraint, "QUICK_SECONDS", -1)


def test_replies_are_the_same_whichever_jobs_overrun(engine, monkeypatch, sat_out):
    rng = random.Random(0)
    grammars = [{"regex": "(12){9,40}"}, {"json_object": True}, {"regex": r"\s{2}[a-z ]{70,}"}]
    params = [
        replace(
            random_params(rng),
            allowed_token_ids=None,
            structured_outputs=StructuredOutputs(**grammars[index % 3]) if index % 4 else None,
        )
        for index in range(12)
    ]
    params[:6] = map(prolonged, params[:6])
    params[-2:] = (replace(each, thinking_token_budget=5) for each in params[-2:])
    prompts = [PASSAGE[:130], COUNTING[:60]] * 5 + [Chat([{"role": "user", "content": "Hi"}])] * 2
    expected, before = engine.generate(prompts, params), engine.stats()
    _overrun_at_random(monkeypatch, rng)
    assert_same(engine.generate(prompts, params), expected)
    assert len(sat_out) > 20 and engine.stats().accepted_tokens > before.accepted_tokens
    assert engine.stats().kv_blocks_used == 0 and not engine.runner.grammars.slow._entries


@pytest.mark.parametrize("drafts", [{}, {"speculative": "ngram", "num_speculative_tokens": 3}])
def test_sitting_out_leaves_recurrent_state_and_deterministic_output_intact(
    drafts, tmp_path, monkeypatch, sat_out
):
    folder = short_vocab_family(tmp_path, "qwen3_5")
    engine = Engine(folder, deterministic=True, **drafts)
    prompts = [PASSAGE[:400], PASSAGE[:400], COUNTING[:60]]
    params = [replace(WORDS, seed=seed, logprobs=1) for seed in range(3)]
    params[0] = replace(params[0], logit_bias={260: 30, 284: 30})  # Its drafts are often right.
    expected = engine.generate(prompts, params)
    _overrun_at_random(monkeypatch, random.Random(0))
    for done, plain in zip(engine.generate(prompts, params), expected, strict=True):
        assert (done.token_ids, done.logprobs) == (plain.token_ids, plain.logprobs)
    assert len(sat_out) > 5 and (engine.stats().accepted_tokens > 5 or not drafts)


def test_a_request_that_slows_steps_without_overrunning_is_found(engine, monkeypatch, sat_out):
    costly = replace(WORDS, structured_outputs=StructuredOutputs(regex="[0-9]+"))
    expected = engine.generate(["Hi", "Hello"], [costly, WORDS])
    clock, fill = threading.local(), mask_job.fill_next_token_bitmask

    def fill_and_charge(matcher, masks, index):
        fill(matcher, masks, index)
        only_digits = np.unpackbits(masks[index].view(np.uint8)).sum() < 100
        clock.now = getattr(clock, "now", 0) + 0.02 * only_digits

    monkeypatch.setattr(time, "thread_time", lambda: getattr(clock, "now", 0))
    monkeypatch.setattr(mask_job, "fill_next_token_bitmask", fill_and_charge)
    monkeypatch.setattr(matchers, "QUICK_SECONDS", -1)  # Steps seem to wait long on average.
    monkeypatch.setattr(matchers, "random", random.Random(0))
    sat_out.clear()
    assert_same(engine.generate(["Hi", "Hello"], [costly, WORDS]), expected)
    assert len(sat_out) > 10 and all("0-9" in grammar for grammar in sat_out)


def test_one_late_mask_does_not_make_the_grammars_other_requests_sit_out(engine, monkeypatch):
    begun, release, run = threading.Event(), threading.Event(), mask_job.MaskJob.run

    def hang_in_the_background(job):
        if job._executor is None:
            begun.set()
            release.wait(60)
        return run(job)

    grammars = matchers.Grammars(engine._compiler)
    grammars.wait_seconds = 60
    for row in (1, 2):
        sampling = Sampling(max_tokens=9, grammar="start: /[a-z]+/")
        grammars.admit(Admission(row, [5], 1, 0, sampling, key=row))
    masks = np.zeros((2, engine._model.vocab_size // 32), np.int32)
    monkeypatch.setattr(mask_job.MaskJob, "run", hang_in_the_background)
    grammars.constraints([1])[0].cost.slow = True
    assert grammars.fill_masks(grammars.constraints([1, 2]), {}, masks).late == [0]
    assert grammars.fill_masks(grammars.constraints([2]), {}, masks).late == []
    assert begun.wait(60)
    grammars.wait_seconds = 0  # By this measure, the first request's mask is now stuck.
    assert grammars.fill_masks(grammars.constraints([2]), {}, masks) == FilledMasks(late=[0])
    release.set()


def test_a_mask_that_waits_for_a_thread_is_not_stuck_and_is_not_charged_for_compiling(
    engine, monkeypatch
):
    slow, release, ready = slow_masks.SlowMasks(engine._compiler), threading.Event(), SimpleQueue()
    for _ in range(compiler.LANES):
        slow._threads.submit(release.wait, 60)
    clock, compile_grammar = [0], compiler.GrammarCompiler._compile
    monkeypatch.setattr(time, "thread_time", lambda: clock[-1])
    monkeypatch.setattr(
        compiler.GrammarCompiler,
        "_compile",
        lambda *args: clock.append(clock[-1] + 3) or compile_grammar(*args),
    )
    sampling = Sampling(max_tokens=9, grammar='start: "not yet compiled"')
    slow.add(constraint.Constraint(1, 1, sampling, []), engine._model.vocab_size // 32)
    assert not slow.stuck_grammars(0)
    slow.when_ready(1, lambda: ready.put(slow.take(1)))
    release.set()
    done = ready.get(timeout=60)
    assert clock[-1] > 0 and done.error is None and not done.cost.slow


def test_a_long_replay_sits_out_once(engine, monkeypatch):
    monkeypatch.setattr(matchers, "MAX_REPLAY", 3)
    monkeypatch.setattr(time, "thread_time", lambda: 0)
    grammars, ready = matchers.Grammars(engine._compiler), threading.Event()
    grammars.wait_seconds = 60
    tokens = [5, *engine._compiler.tokenizer().tokenize_str("one two three four five")]
    admission = Admission(1, tokens, 1, 0, Sampling(max_tokens=9, grammar="start: /[a-z ]+/"))
    masks = np.zeros((1, engine._model.vocab_size // 32), np.int32)
    grammars.admit(admission)
    assert grammars.fill_masks(grammars.constraints([1]), {}, masks).late == [0]
    grammars.slow.when_ready(admission.key, ready.set)
    assert ready.wait(60)
    grammars.admit(admission)
    for _ in range(2):
        assert grammars.fill_masks(grammars.constraints([1]), {}, masks) == FilledMasks()
        assert is_allowed(masks[0], tokens[2])


def test_others_finish_while_masks_hang_for_more_choices_than_the_batch_holds(engine, monkeypatch):
    stuck = SamplingParams(
        n=24, max_tokens=3, seed=2, structured_outputs=StructuredOutputs(regex="[0-9]{9}")
    )
    expected = engine.generate(["Hi", "Hello"], [stuck, WORDS])
    release, run, take = threading.Event(), mask_job.MaskJob.run, engine.scheduler.take_outputs

    def hang(job):
        if any("0-9" in each.sampling.grammar for each in job.constraints.values()):
            assert release.wait(60), "the other request did not finish"
        return run(job)

    def release_at_the_end_of_the_other():
        outputs = take()
        if any(each.offset == WORDS.max_tokens - 1 for each in outputs.get(b"", ())):
            release.set()
        return outputs

    monkeypatch.setattr(mask_job.MaskJob, "run", hang)
    monkeypatch.setattr(engine.scheduler, "take_outputs", release_at_the_end_of_the_other)
    monkeypatch.setattr(engine.runner.grammars, "wait_seconds", matchers.WAIT_SECONDS)
    assert_same(engine.generate(["Hi", "Hello"], [stuck, WORDS]), expected)


@pytest.mark.parametrize("spec", [AMBIGUOUS, StructuredOutputs(regex="(a{300}){300}")])
def test_a_request_past_its_budget_fails_and_its_work_stops(engine, monkeypatch, spec):
    expected = engine.generate(["Hello"], WORDS)
    _count_every_mask_as_slow(monkeypatch)
    monkeypatch.setattr(slow_masks, "BUDGET_SECONDS", 0.01)
    monkeypatch.setattr(slow_masks, "BUDGET_SECONDS_PER_TOKEN", 0)
    costly = SamplingParams(n=32, max_tokens=400, min_tokens=400, seed=0, structured_outputs=spec)
    with pytest.raises(GenerationError, match=r"more CPU time than a reply's budget of 0\.01 s"):
        engine.generate(["Hi"], costly)
    monkeypatch.undo()
    assert_same(engine.generate(["Hello"], WORDS), expected)
    slow = engine.runner.grammars.slow
    assert not slow._entries and not any(queue.waiting for queue in [*slow._queues.values()])
    assert (engine.stats().running, engine.stats().waiting) == (0, 0)


def test_compiled_grammars_stay_within_their_bytes(engine, monkeypatch):
    monkeypatch.setattr(compiler, "CACHE_BYTES", 20 << 20)
    own = compiler.GrammarCompiler(engine._model)
    grammars = [f'start: "{number}"\n#' + "x" * 500_000 for number in range(8)]
    for grammar in grammars:
        assert not own.matcher(grammar).is_error()
    assert [own.cache.get(grammar) is not None for grammar in grammars] == [False] * 6 + [True] * 2


def test_a_short_grammar_passes_long_ones_which_can_be_cancelled(engine):
    own, answers, release = engine._compiler, SimpleQueue(), threading.Event()
    first, second, third = (f'start: "{name}"\n#' + "x" * 100_000 for name in "abc")
    own.compile_soon(first, lambda _: release.wait(60))
    for grammar in (second, third, 'start: "short"'):
        own.compile_soon(grammar, lambda answer: answers.put(answer.grammar))
    assert answers.get(timeout=60) == 'start: "short"'
    own.cancel(second)
    release.set()
    assert answers.get(timeout=60) == third and own.cache.get(second) is None
