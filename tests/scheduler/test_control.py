"""Runs the simulator with pauses, cache resets and sleeps at random moments.

The outputs must still equal the reference. A sleep wipes the fake worker's memory, and a reset
marks all of its KV as stale, which only the requests that ran through the reset may then read.
"""

import random
from collections import Counter, deque

import pytest

from headrace.ipc.control_messages import (
    ConfirmAdapter,
    Control,
    ControlDone,
    Failure,
    Pause,
    RankDone,
    ResetCache,
    Residency,
    Resume,
)
from headrace.ipc.payloads import Sampling
from headrace.ipc.scheduler_messages import Submit
from headrace.scheduler.scheduler import Scheduler
from tests.scheduler.fake_worker import FakeWorker, window_start, worker_ready
from tests.scheduler.simulator import Simulation

ASLEEP = Residency("host", kv_cache=False)
SCRIPTS = (
    [Pause(), Resume()],
    [ResetCache(recompute=False)],
    [ResetCache(recompute=True)],
    [Pause(), ResetCache(recompute=False), Resume()],
    [Pause(), ResetCache(recompute=True), ASLEEP, Resume()],
)


class Stale(int):
    """KV that was computed before a reset, or from such KV."""


class StaleWatcher(FakeWorker):
    """`entitled` has the keys of the requests that may read stale KV, and so write it too."""

    entitled = frozenset()

    def write(self, row, group, start, values):
        if row.admission.key in self.entitled:
            values = [Stale(value) if isinstance(value, int) else value for value in values]
        super().write(row, group, start, values)

    def attend(self, row, group, start, end):
        if row.admission.key not in self.entitled:
            for each in range(window_start(self.ready.groups[group].window, start), end):
                cell = self.memory.block(group, row.tables[group][each // 16])[each % 16]
                assert not isinstance(cell, Stale), "a prefix hit on KV from before a reset"
        return super().attend(row, group, start, end)

    def mark_stale(self, entitled):
        self.entitled = entitled
        on_device = [cells for _, blocks in self.memory.pages.values() for cells in blocks]
        for cells in [*on_device, *(cells for _, cells in self.memory.host.values())]:
            cells[:] = [Stale(cell) if isinstance(cell, int) else cell for cell in cells]


class Controlled(Simulation):
    """Sends each script's commands one at a time, as the frontend does."""

    def __init__(self, seed, snapshots, returns):
        super().__init__(seed, snapshots, returns)
        self.worker = StaleWatcher(self.ready)
        self.worker.memory = self.memory
        self.control_rng = random.Random(seed)

    def start_scheduler(self):
        super().start_scheduler()
        self.script, self.command, self.rank_answers, self.paused = deque(), None, [], False
        if self.schedulers > 1:  # The keys start over, and the prefix cache is empty.
            self.worker.entitled = frozenset()

    def is_idle(self):
        return super().is_idle() and not (self.script or self.command)

    def plan(self):
        in_flight = len(self.scheduler.in_flight)
        super().plan()
        if self.paused or self.command:
            assert len(self.scheduler.in_flight) == in_flight, "a step was planned in a pause"

    def work(self):
        super().work()
        rng, scheduler = self.control_rng, self.scheduler
        is_copying = bool(scheduler.cache.host.copies)
        if not (self.script or self.command) and rng.random() < (0.1 if is_copying else 0.01):
            self.script += rng.choice(SCRIPTS)
        if self.script and not self.command and rng.random() < 0.5:
            self.command = self.script.popleft()
            self.seen["commands during a step"] += bool(scheduler.in_flight)
            self.seen["commands during a copy"] += is_copying
            scheduler.control.add(b"one", Control(7, self.command))
        if self.rank_answers and rng.random() < 0.5:
            scheduler.control.rank_done(self.rank_answers.pop())

    def receive(self):
        super().receive()
        running = {request.arrival for request in self.scheduler.planner.by_row.values()}
        to_worker, answers = self.scheduler.control.advance()
        if to_worker or answers:
            assert not (self.scheduler.in_flight or self.results or self.memory.copies)
        for control in to_worker:
            self.memory.pages.clear()
            self.seen["sleeps with requests"] += bool(self.unfinished)
            self.rank_answers = [RankDone(control.number, n) for n in range(len(self.ready.pids))]
        if answers:
            assert answers == [(b"one", ControlDone(7))] and not self.rank_answers
            command, self.command = self.command, None
            self.note_done(command, running)
            self.plan()

    def note_done(self, command, running):
        if isinstance(command, Pause | Resume):
            self.paused = isinstance(command, Pause)
        elif isinstance(command, ResetCache):
            self.seen[f"resets with requests, recompute={command.recompute}"] += bool(running)
            self.seen["resets with blocks on the host"] += bool(self.memory.host)
            assert not self.scheduler.cache.host.used
            assert not any(self.scheduler.cache.blocks.cached)
            self.worker.mark_stale(frozenset() if command.recompute else running)


@pytest.mark.slow
def test_runs_with_pauses_resets_and_sleeps_match_the_reference():
    seen = Counter()
    for seed in range(30):
        case = seed, (0, 30)[seed % 2], seed % 4 < 2
        try:
            seen += Controlled(*case).run()
        except Exception as error:
            error.add_note(f"in Controlled{case}")
            raise
    events = (
        *("commands during a step", "commands during a copy", "sleeps with requests"),
        *("resets with requests, recompute=True", "resets with requests, recompute=False"),
        *("resets with blocks on the host", "hits", "loads", "restored", "late masks", "restarts"),
    )
    assert {event: seen[event] for event in events if seen[event] < 5} == {}


def test_a_command_is_answered_after_the_last_rank_with_every_failure():
    control = Scheduler(worker_ready(pids=[1, 2, 3]), first_copy=50).control
    control.add(b"one", Control(1, ASLEEP))
    control.add(b"two", Control(1, Resume()))
    [sent], answers = control.advance()
    assert (sent.command, answers) == (ASLEEP, [])
    failure = Failure("no memory", refused=False)
    for answer in (RankDone(49, 0), RankDone(sent.number, 2, failure), RankDone(sent.number, 0)):
        control.rank_done(answer)  # The first is for an earlier scheduler.
        assert control.advance() == ([], []) and control.halted
    control.rank_done(RankDone(sent.number, 1))
    in_order = [(b"one", ControlDone(1, {2: failure})), (b"two", ControlDone(1))]
    assert control.advance() == ([], in_order) and not control.halted


def test_confirming_an_adapter_does_not_stop_the_steps():
    scheduler = Scheduler(worker_ready())
    scheduler.add(b"one", Submit(0, [1, 2, 3], Sampling(max_tokens=9)))
    assert scheduler.plan()
    scheduler.control.add(b"one", Control(1, ConfirmAdapter("digest")))
    [sent], _ = scheduler.control.advance()
    assert scheduler.plan()
    scheduler.control.rank_done(RankDone(sent.number, 0))
    assert scheduler.control.advance() == ([], [(b"one", ControlDone(1))])
