"""Tests the scheduler's policies: budgets, prefix hits, priority, preemption and LoRA fairness.

The simulator cannot check these, because a scheduler that breaks them still gives the right tokens.
"""

from collections import defaultdict, deque

import pytest

from headrace.errors import StartupError
from headrace.ipc.payloads import Embeds, Sampling, Span
from headrace.ipc.scheduler_messages import Submit
from headrace.ipc.worker_messages import (
    Abandon,
    AwaitMask,
    CompileGrammar,
    GrammarCompiled,
    MaskReady,
    Step,
)
from headrace.scheduler.grammars import MAX_REMEMBERED
from headrace.scheduler.scheduler import Scheduler
from tests.scheduler.fake_worker import SLOW_GRAMMAR, FakeWorker, reference, worker_ready

FRONTEND = b"frontend"


def prompt(length, start=0):
    return list(range(start, start + length))


class Engine:
    """A scheduler that is kept two steps ahead of a fake worker. A request's seed is its id."""

    def __init__(self, groups=((None, 64),), prefix_caching=True, **limits):
        ready = worker_ready(groups, **limits)
        self.scheduler = Scheduler(ready, prefix_caching=prefix_caching)
        self.worker = FakeWorker(ready)
        self.submits, self.steps, self.queued_steps = [], [], deque()
        self.outputs, self.finished = defaultdict(list), []

    def add(
        self,
        tokens,
        max_tokens=1,
        *,
        output=(),
        priority=0,
        salt=None,
        spans=(),
        adapter=None,
        **sampling_params,
    ):
        number = len(self.submits)
        sampling = Sampling(max_tokens=max_tokens, seed=number, **sampling_params)
        self.submits.append(
            Submit(number, tokens, sampling, list(output), list(spans), priority, salt, adapter)
        )
        self.scheduler.add(FRONTEND, self.submits[-1])
        return number

    def run(self, steps=100_000):
        for _ in range(steps):
            while step := self.scheduler.plan():
                self.steps.append(step)
                self.queued_steps += [*self.scheduler.take_transfers(), step]
            self.queued_steps += self.scheduler.take_transfers()
            idle = not self.queued_steps
            while self.queued_steps:
                if isinstance(message := self.queued_steps.popleft(), Step):
                    self.scheduler.commit(self.worker.run(message))
                    break
                self.worker.memory.transfer(message)
            for answer in self.worker.memory.finish():
                self.scheduler.transfer_done(answer)
            for output in self.scheduler.take_outputs().get(FRONTEND, ()):
                self.outputs[output.id].append(output)
                if output.finish_reason:
                    self.finished.append(output.id)
            if idle:
                return

    def hit(self, tokens, **options):
        """Runs one more request, and returns how many of its tokens were cached."""
        number = self.add(tokens, **options)
        self.run()
        return self.outputs[number][0].cached_tokens

    def tokens(self, number):
        return [token for output in self.outputs[number] for token in output.token_ids]

    def expected(self, number):
        return reference(self.submits[number], [group.window for group in self.worker.ready.groups])

    def admitted(self):
        """Returns the requests' ids in order of admission, with repeats after a preemption."""
        return [admission.sampling.seed for step in self.steps for admission in step.admissions]


@pytest.mark.parametrize(
    ("decoding", "lengths", "sizes"),
    [
        (True, [640], [256, 256, 131]),
        (True, [1500], [512, 512, 256, 224]),
        (True, [900] * 3, [2701]),
        (False, [640], [640]),
    ],
)
def test_a_short_backlog_is_spread_while_others_decode(decoding, lengths, sizes):
    engine = Engine(groups=((None, 512),), tokens=4096, max_model_len=2048)
    if decoding:
        engine.add(prompt(1), max_tokens=20)
        engine.run(steps=2)
    numbers = [engine.add(prompt(length, start=i + 1)) for i, length in enumerate(lengths)]
    engine.run()
    assert [sum(step.query_lens) for step in engine.steps if max(step.query_lens) > 1] == sizes
    assert all(engine.tokens(number) == engine.expected(number)[0] for number in numbers)


def test_decoding_starts_while_the_last_chunk_is_in_flight():
    engine = Engine(tokens=64)
    engine.add(prompt(100), 5)
    engine.run(2)
    shapes = [(step.query_lens, step.decodes, step.finishing) for step in engine.steps]
    assert shapes == [([64], 0, []), ([36], 0, [0]), ([1], 1, [])]


def test_decodes_come_out_of_the_budget_first():
    engine = Engine(tokens=32)
    engine.add(prompt(3), 50)
    engine.add(prompt(100, 500))
    engine.run()
    assert [step.query_lens for step in engine.steps[:4]] == [[3, 29], [1, 31], [1, 31], [1, 9]]


@pytest.mark.parametrize(("spare_rows", "in_flight"), [(1, 2), (0, 1)])
def test_a_slot_is_free_once_its_last_sample_is_planned(spare_rows, in_flight):
    engine = Engine(seqs=1, spare_rows=spare_rows)
    engine.add(prompt(3))
    engine.add(prompt(3))
    engine.run(1)
    assert len(engine.steps) == in_flight
    engine.run()
    assert engine.finished == [0, 1]


def test_stop_wins_over_length():
    engine = Engine()
    engine.add(prompt(3), 1, stop_token_ids=tuple(range(100)))
    engine.run()
    (output,) = engine.outputs[0]
    assert (output.finish_reason, len(output.token_ids)) == ("stop", 1)


def test_complete_or_impossible_submissions_end_without_a_step():
    engine = Engine()
    engine.add(prompt(3), 2, output=[8, 9])
    engine.add(prompt(3), 9, output=[7], stop_token_ids=(7,))
    engine.add([], 1)
    engine.add(prompt(250), 7)
    engine.run()
    ends = [(outputs[0].offset, outputs[0].finish_reason) for outputs in engine.outputs.values()]
    assert ends == [(2, "length"), (1, "stop"), (0, "error"), (0, "error")]
    assert not engine.steps


def test_a_cache_too_small_for_one_request_is_refused():
    with pytest.raises(StartupError, match="240 tokens cannot hold one request of 256"):
        Engine([(None, 15)])


# The prefix cache


def test_a_hit_leaves_one_token_to_compute():
    engine = Engine()
    assert [engine.hit(prompt(length)) for length in (48, 48, 49, 47)] == [0, 32, 48, 32]


def test_salts_and_embeddings_have_their_own_prefixes():
    engine = Engine()
    salts = [None, "", "a", "b", "a"]
    assert [engine.hit(prompt(40), salt=salt) for salt in salts] == [0, 0, 0, 0, 32]
    data = bytes(range(160))
    changed = data[:70] + b"\xff" + data[71:]
    embeds = [("float32", data), ("float32", data), ("float32", changed), ("float16", data)]
    spans = [Span(0, 40, b"", Embeds(*each)) for each in embeds]
    assert [engine.hit([-1] * 40, spans=[span]) for span in spans] == [0, 32, 16, 0]


def test_prompt_logprobs_skip_the_prefix_cache_but_fill_it():
    engine = Engine()
    assert [engine.hit(prompt(40), max_tokens=0, prompt_logprobs=0) for _ in range(2)] == [0, 0]
    assert engine.hit(prompt(40)) == 32


@pytest.mark.parametrize("abort", [False, True])
def test_generated_tokens_stay_cached(abort):
    engine = Engine()
    engine.add(prompt(10), 100 if abort else 45)
    engine.run(45)
    engine.scheduler.abort(FRONTEND, [0])
    assert engine.hit(prompt(10) + engine.tokens(0)) == 48
    assert engine.scheduler.stats().kv_blocks_used == 0


def test_tails_are_evicted_before_heads():
    engine = Engine([(None, 16)])
    engine.hit(prompt(160))
    engine.hit(prompt(160, 500))
    assert engine.hit(prompt(160)) == 6 * 16


def test_a_sliding_window_needs_only_its_last_blocks_even_for_a_hit():
    engine = Engine([(32, 4)])
    engine.hit(prompt(200))
    before = len(engine.steps)
    assert engine.hit(prompt(200)) == 192
    (new,) = engine.steps[before].new_blocks
    assert (new.first, len(new.blocks)) == (10, 3)
    assert engine.tokens(1) == engine.expected(1)[0]


@pytest.mark.parametrize(("kind", "hit"), [("nan", 0), ("no_token", 64)])
def test_only_nan_takes_blocks_out_of_the_cache(kind, hit):
    engine = Engine(tokens=32)
    engine.worker.failures[0] = 70, kind
    engine.add(prompt(70), 9)
    engine.run()
    assert engine.outputs[0][0].error == f"failed with {kind}"
    stats = engine.scheduler.stats()
    assert (stats.failed_requests, stats.nan_requests) == (1, int(kind == "nan"))
    assert engine.hit(prompt(70)) == hit


@pytest.mark.parametrize("groups", [[(None, 600)], [(None, 600), (64, 400)]])
def test_a_burst_prefills_its_shared_prefix_once(groups):
    engine = Engine(groups, max_model_len=4200, seqs=64, tokens=1024)
    for number in range(64):
        engine.add([*prompt(4096), 9000 + number, 5])
    engine.run()
    assert len(engine.finished) == 64
    assert engine.worker.computed == 4096 + 64 * 2


def test_waiting_for_a_prefix_holds_up_nobody_else():
    engine = Engine(tokens=200)
    for tokens in (prompt(50), prompt(50), prompt(50, 500)):
        engine.add(tokens)
    engine.run()
    assert [admission.sampling.seed for admission in engine.steps[0].admissions] == [0, 2]
    assert engine.outputs[1][0].cached_tokens == 48


def test_a_waiter_takes_over_from_an_aborted_prefill():
    engine = Engine(tokens=32)
    engine.add(prompt(64))
    engine.add(prompt(70))
    engine.run(1)
    engine.scheduler.abort(FRONTEND, [0])
    engine.run()
    assert engine.finished == [1]
    assert engine.outputs[1][0].cached_tokens == 32
    assert engine.tokens(1) == engine.expected(1)[0]


# Priority and preemption


def test_the_queue_is_served_by_priority_then_arrival():
    engine = Engine(seqs=1)
    for priority in (0, 1, -1, 0, -1):
        engine.add(prompt(3), priority=priority)
    engine.run()
    assert engine.finished == [2, 4, 0, 3, 1]


@pytest.mark.parametrize("start", [0, 500])
def test_a_better_priority_overtakes_a_long_prefill(start):
    engine = Engine(tokens=16)
    engine.add(prompt(200))
    engine.run(1)
    engine.add(prompt(100, start), priority=-1)
    engine.run(1)
    assert engine.steps[-1].query_lens == [0, 16]
    engine.run()
    assert engine.finished == [1, 0]


@pytest.mark.parametrize(("priorities", "victim"), [((0, 0), 1), ((1, 0), 0)])
def test_the_lowest_priority_request_is_preempted_and_only_once(priorities, victim):
    engine = Engine([(None, 16)])
    for number, priority in enumerate(priorities):
        engine.add(prompt(20, 100 * number), 200, priority=priority)
    engine.run()
    assert engine.admitted()[2:] == [victim]
    assert engine.scheduler.stats().preemptions == 1
    assert [engine.tokens(number) for number in (0, 1)] == [engine.expected(n)[0] for n in (0, 1)]


def test_a_tiny_cache_does_not_thrash():
    engine = Engine([(None, 16)], seqs=32)
    for number in range(32):
        engine.add(prompt(30, 100 * number), 100)
    engine.run()
    stats = engine.scheduler.stats()
    assert stats.generated_tokens == 32 * 100
    assert 0 < stats.preemptions <= 2 * 32
    assert engine.worker.computed < 2 * 32 * 130


def test_scoring_restarts_if_it_is_preempted_midway():
    engine = Engine([(None, 16)], tokens=4, seqs=2)
    engine.add(prompt(4), 200)
    engine.add(prompt(220, 500), 2, prompt_logprobs=0)
    engine.run()
    scored = [admission.score_prompt for step in engine.steps for admission in step.admissions]
    assert scored == [False, True, True]
    assert engine.outputs[1][0].prompt_logprobs == engine.expected(1)[2]


def test_a_scored_prompt_is_not_scored_again():
    engine = Engine([(None, 16)])
    engine.add(prompt(4), 150)
    engine.add(prompt(40, 500), 200, prompt_logprobs=0)
    engine.run()
    *_, again = (admission for step in engine.steps for admission in step.admissions)
    assert (again.sampling.seed, again.score_prompt) == (1, False)
    assert again.kv_length > 0


def test_aborted_requests_do_not_pile_up_behind_the_queue():
    engine = Engine(seqs=1)
    engine.add(prompt(3), 200)
    engine.add(prompt(3))
    engine.run(1)
    for _ in range(100):
        engine.scheduler.abort(FRONTEND, [engine.add(prompt(3))])
    stats = engine.scheduler.stats()
    assert (stats.running, stats.waiting) == (1, 1)
    assert len(engine.scheduler.planner.waiting) <= 4


# Grammars


def test_a_grammar_is_asked_for_once_and_blocks_nobody_else():
    engine = Engine()
    for grammar in ("good", "good", "bad", None):
        engine.add(prompt(3), grammar=grammar)
    assert engine.scheduler.grammars.take_messages() == [*map(CompileGrammar, ("good", "bad"))]
    engine.run()
    assert engine.finished == [3]
    assert engine.scheduler.stats().waiting == 3

    engine.scheduler.grammar_compiled(GrammarCompiled("good", None))
    engine.scheduler.grammar_compiled(GrammarCompiled("bad", "no such rule"))
    engine.run()
    assert [engine.outputs[n][0].finish_reason for n in range(3)] == ["length", "length", "error"]
    engine.add(prompt(3), grammar="good")
    engine.add(prompt(3), grammar="bad")
    assert engine.scheduler.grammars.take_messages() == [CompileGrammar("bad")]


def test_a_grammar_is_abandoned_when_its_last_request_leaves():
    engine = Engine()
    first, second = (engine.add(prompt(3), grammar="g") for _ in range(2))
    engine.scheduler.abort(FRONTEND, [first])
    assert engine.scheduler.grammars.take_messages() == [CompileGrammar("g")]
    engine.scheduler.abort(FRONTEND, [second])
    engine.add(prompt(3), grammar="g")
    assert engine.scheduler.grammars.take_messages() == [Abandon("g"), CompileGrammar("g")]


def _run_with_instant_masks(engine, number, tokens):
    """Runs until the request has this many tokens, with each late mask ready at once."""
    engine.scheduler.grammar_compiled(GrammarCompiled(SLOW_GRAMMAR, None))
    while len(engine.outputs[number]) < tokens:
        engine.run(1)
        for message in engine.scheduler.grammars.take_messages():
            if isinstance(message, AwaitMask):
                engine.scheduler.mask_ready(MaskReady(message.key))


def test_a_request_that_sits_out_returns_without_waiting_for_another_to_end():
    engine = Engine(seqs=4)
    slow = engine.add(prompt(3), 150, grammar=SLOW_GRAMMAR)
    for start in range(6):
        engine.add(prompt(3, start), 150)
    _run_with_instant_masks(engine, slow, 20)
    assert not engine.finished and engine.scheduler.stats().preemptions > 0


@pytest.mark.parametrize("snapshots", [0, 4])
def test_without_prefix_caching_a_request_that_sits_out_reuses_only_its_own_blocks(snapshots):
    engine = Engine(prefix_caching=False, snapshots=snapshots)
    engine.hit(prompt(30) * 6, max_tokens=2)
    slow = engine.add(prompt(30) * 6, 40, grammar=SLOW_GRAMMAR)
    _run_with_instant_masks(engine, slow, 40)
    lengths = [each.kv_length for step in engine.steps for each in step.admissions]
    assert lengths[:2] == [0, 0] and len(lengths) > 6 and min(lengths[3:]) >= 160
    assert (lengths[2] == 0) == bool(snapshots)  # Its first prefill saved no snapshot.
    assert engine.hit(prompt(30) * 6) == 0


def test_only_recent_grammars_are_remembered():
    engine = Engine()
    for number in range(MAX_REMEMBERED + 1):
        engine.add(prompt(3), grammar=str(number))
        (message,) = engine.scheduler.grammars.take_messages()
        engine.scheduler.grammar_compiled(GrammarCompiled(message.grammar, None))
    engine.add(prompt(3), grammar="0")
    engine.add(prompt(3), grammar="1")
    assert engine.scheduler.grammars.take_messages() == [CompileGrammar("0")]


# Statistics


def test_stats_show_a_prefill_until_its_last_chunk_is_committed():
    engine, seen = Engine(tokens=32), []
    engine.add(prompt(70), max_tokens=9)
    for _ in range(4):
        engine.run(steps=1)
        [slot] = engine.scheduler.stats().slots
        seen.append((slot.computed_tokens, slot.decoding))
    assert seen == [(32, False), (64, False), (70, True), (71, True)]


# LoRA adapters


def test_an_adapter_that_waits_holds_up_nobody_and_does_not_starve():
    engine = Engine(seqs=8, max_loras=1)
    engine.add(prompt(3), 20, adapter="popular")
    rare, base = engine.add(prompt(3), 2, adapter="rare"), engine.add(prompt(3), 2)
    for _ in range(40):
        engine.run(steps=1)
        engine.add(prompt(3), 5, adapter="popular")
    engine.run()
    assert engine.admitted()[:3] == [0, base, rare] and len(engine.finished) == 43


def test_an_aborted_request_gives_up_its_claim_on_a_lora_index():
    engine = Engine(max_loras=1)
    _, rare = (engine.add(prompt(3), 99, adapter=name) for name in "ab")
    engine.run(steps=1)
    later = engine.add(prompt(3), 99, adapter="a")
    engine.run(steps=3)
    assert engine.admitted() == [0]
    engine.scheduler.abort(FRONTEND, [rare])
    engine.run(steps=3)
    assert engine.admitted() == [0, later]


def test_batches_stay_full_with_more_adapters_than_max_loras():
    engine = Engine([(None, 400)], seqs=64, tokens=256, max_loras=2)
    for number in range(256):
        engine.add(prompt(3), 10, adapter=str(number % 8))
    engine.run()
    assert len(engine.finished) == 256 and len(engine.steps) < 60


@pytest.mark.parametrize("snapshots", [0, 4])
def test_without_prefix_caching_a_repeated_prompt_is_computed_again(snapshots):
    for prefix_caching in (True, False):
        engine = Engine(prefix_caching=prefix_caching, snapshots=snapshots)
        assert [bool(engine.hit(prompt(100))) for _ in range(2)] == [False, prefix_caching]


@pytest.mark.parametrize(
    ("decodes", "length", "chunks", "next_hit"),
    [
        (1, 400, [240, 160], 240),  # The snapshot moves back to where the first chunk ends.
        (1, 500, [255, 225, 20], 480),  # It is too far from there to move.
        (1, 200, [192, 8], 192),  # No chunk would end inside this prompt.
        (0, 400, [256, 128, 16], 384),  # Nobody else would wait for the extra step.
    ],
)
def test_a_snapshot_moves_to_a_chunks_end_to_spare_decodes_a_step(
    decodes, length, chunks, next_hit
):
    engine = Engine([(None, 200)], snapshots=4, tokens=256, max_model_len=1000)
    for _ in range(decodes):
        engine.add(prompt(3, start=900), max_tokens=20)
    engine.run(steps=2)
    engine.steps.clear()
    engine.add(prompt(length))
    engine.run()
    assert [n for step in engine.steps for n in step.query_lens[step.decodes :]] == chunks
    assert engine.hit(prompt(length + 30)) == next_hit
