"""Checks when the scheduler has pictures encoded and evicted, and where it cuts their prompts."""

import random
from collections import Counter, deque

from msgspec.structs import replace

from headrace.ipc.payloads import Pixels, Sampling, Span
from headrace.ipc.pixel_table import OVERHEAD_BYTES, PixelTable
from headrace.ipc.scheduler_messages import Submit
from headrace.ipc.worker_messages import HostMemory, TowerLimits, TowerLoaded
from headrace.scheduler.scheduler import Scheduler
from tests.scheduler.fake_worker import FakeWorker, reference, worker_ready

LONGEST = 40  # The most tokens of one picture.


def request(number, *parts, max_tokens=1, priority=0):
    """Each part is a length of text, or a picture's name and length."""
    prompt, spans = [], []
    for part in parts:
        if isinstance(part, tuple):
            name, part = part
            spans.append(Span(len(prompt), part, name.encode(), Pixels(1, 1, b"rgb"), part))
        prompt += [7] * part
    return Submit(number, prompt, Sampling(max_tokens=max_tokens), spans=spans, priority=priority)


class WorkerWithTower(FakeWorker):
    """Also asserts that each step has the pictures that it reads, within the worker's limits."""

    def __init__(self, ready):
        self.tower, self.budget = ready.tower, ready.max_num_batched_tokens
        largest = max(self.budget, (ready.max_num_seqs + LONGEST) * self.tower.two_way)
        super().__init__(replace(ready, max_num_batched_tokens=largest))
        self.outputs, self.seen = {}, Counter()

    def run(self, step):
        for digest in step.evicted_pictures:
            del self.outputs[digest]
        for span in step.pictures:
            assert span.digest not in self.outputs and span.data
            self.outputs[span.digest] = span.length
        assert sum(self.outputs.values()) <= self.tower.cache_tokens
        assert not any(span.data for each in step.admissions for span in each.spans)
        # Only a step's first picture may take it past its budget.
        costs = [span.length * self.tower.token_cost for span in step.pictures]
        assert len(costs) < 2 or sum(costs) < self.budget
        self.seen.update(evicted=len(step.evicted_pictures), several=len(costs) > 1)
        self.seen.update(overrun=sum(step.query_lens) > self.budget)
        result, read = super().run(step), set()
        for row, query_len in zip(map(self.rows.get, step.rows), step.query_lens, strict=True):
            for span in row.admission.spans:
                if query_len and span.start < row.kv_length < span.end + query_len:
                    read.add(span.digest)
                    assert row.kv_length >= span.end or not self.tower.two_way
                    self.seen["cut"] += row.kv_length < span.end
        assert {span.digest for span in step.pictures} <= read <= self.outputs.keys()
        return result


class Harness:
    def __init__(self, tower, groups=((None, 64),), loaded=True, **limits):
        ready = worker_ready(groups, tower=tower, **limits)
        self.scheduler, self.worker = Scheduler(ready), WorkerWithTower(ready)
        if loaded:
            self.scheduler.tower_loaded(TowerLoaded())

    def run(self, *submits):
        """Returns the steps that complete the requests, and each request's outputs by id."""
        for submit in submits:
            self.scheduler.add(b"", submit)
        steps, results, memory = [], deque(), self.worker.memory
        for _ in range(5000):
            step = self.scheduler.plan()
            for transfer in self.scheduler.take_transfers():
                memory.transfer(transfer)
            if step:
                steps.append(step)
                results.append(self.worker.run(step))
            elif results:
                self.scheduler.commit(results.popleft())
            elif memory.copies:
                memory.copy()
            elif memory.wanted:
                memory.grow(999)
            elif memory.answers:
                self.scheduler.transfer_done(memory.answers.pop(0))
            else:
                outputs = {}
                for output in self.scheduler.take_outputs().get(b"", ()):
                    outputs.setdefault(output.id, []).append(output)
                return steps, outputs
        raise AssertionError("livelock")


def encoded(steps):
    return [span.digest.decode() for step in steps for span in step.pictures]


def test_a_picture_is_encoded_once_and_not_at_all_inside_a_prefix_hit():
    harness = Harness(TowerLimits(cache_tokens=LONGEST, token_cost=0))
    assert encoded(harness.run(request(1, 3, ("a", 30), 20), request(2, 5, ("a", 30)))[0]) == ["a"]
    steps, outputs = harness.run(request(3, 3, ("b", 30), 20))
    assert encoded(steps) == ["b"] and steps[0].evicted_pictures == [b"a"]
    assert outputs[3][0].cached_tokens == 0
    steps, outputs = harness.run(request(4, 3, ("a", 30), 25))
    assert encoded(steps) == [] and outputs[4][0].cached_tokens == 48


def test_the_towers_work_comes_out_of_the_budget():
    harness = Harness(TowerLimits(cache_tokens=999, token_cost=2), tokens=64)
    steps, _ = harness.run(request(1, ("a", 10), ("b", 10), 4, ("c", 10), 2, ("d", 40), 3))
    assert [step.query_lens for step in steps] == [[24], [12], [1], [42]]
    assert [encoded([step]) for step in steps] == [["a", "b"], ["c"], ["d"], []]


def test_a_two_way_picture_may_exceed_the_budget_but_not_the_cache():
    tower = TowerLimits(cache_tokens=999, token_cost=0, two_way=True)
    steps, _ = Harness(tower, tokens=16).run(request(1, 5, ("a", 40), 3))
    assert [step.query_lens for step in steps] == [[5], [40], [3]]
    _, outputs = Harness(tower, groups=[(16, 3)]).run(request(1, 30, ("a", 40), 3))
    assert "--kv-cache-tokens" in outputs[1][0].error


def test_only_requests_with_pictures_wait_for_the_tower():
    for error in None, "no weights":
        harness = Harness(TowerLimits(cache_tokens=99, token_cost=0), loaded=False)
        _, outputs = harness.run(request(1, ("a", 9)), request(2, 9), request(3, ("b", 9)))
        assert list(outputs) == [2]
        harness.scheduler.abort(b"", [3])
        harness.scheduler.tower_loaded(TowerLoaded(error))
        _, outputs = harness.run(request(4, ("c", 9)))
        expected = error and "the vision tower did not load: no weights"
        assert {id: each[-1].error for id, each in outputs.items()} == {1: expected, 4: expected}


def test_random_traffic_keeps_every_limit_and_completes():
    seen = Counter()
    for seed in range(150):
        rng = random.Random(seed)
        two_way, cost = rng.random() < 0.5, rng.choice([0, 0.3, 5])
        tower = TowerLimits(rng.choice([LONGEST, 70, 999]), cost, two_way)
        groups = [(None, rng.choice([13, 16, 60])), (20, rng.choice([5, 8, 60]))]
        snapshots = 0 if two_way else rng.choice([0, 4])
        limits = {"tokens": rng.choice([5, 24, 200]), "max_model_len": 208, "snapshots": snapshots}
        if rng.random() < 0.5:  # The groups share their memory, and evict to the host.
            host = HostMemory(999, 1, [1] * (2 + bool(snapshots)), 16)
            limits |= {"pages": rng.choice([20, 24, 30]) + snapshots, "host": host}
        harness = Harness(tower, groups, **limits)
        parts = [*((name, rng.randint(1, LONGEST)) for name in "abcdef"), 1, 5, 16, 30]
        submits = [
            request(
                number,
                *rng.choices(parts, k=rng.randint(1, 4)),
                max_tokens=rng.randint(1, 40),
                priority=rng.randint(0, 1),
            )
            for number in range(6)
        ]
        _, outputs = harness.run(*submits)
        for submit in submits:
            tokens = [token for output in outputs[submit.id] for token in output.token_ids]
            assert tokens == reference(submit, [None, 20], bool(snapshots))[0], seed
        seen += harness.worker.seen + Counter(preempted=harness.scheduler.stats().preemptions)
    assert min(seen[event] for event in ("evicted", "several", "overrun", "cut", "preempted")) > 20


def test_both_ends_of_a_connection_remember_the_same_pictures():
    rng, sender, receiver = random.Random(0), PixelTable(10**6), PixelTable(10**6)
    pictures = [
        Span(0, 1, bytes([n]), Pixels(1, 1, memoryview(bytes([n]) * 140_000 * n)))
        for n in range(1, 9)
    ]
    stripped = 0
    for span in rng.choices(pictures, k=300):
        sent = sender.strip(span)
        assert receiver.restore(sent) == span and sender.strip(span).data is None
        receiver.restore(replace(span, data=None))
        stripped += sent.data is None
    assert 30 < stripped < 270


def test_tiny_pictures_fill_the_table_too():
    table = PixelTable(10 * OVERHEAD_BYTES)
    spans = [Span(0, 1, bytes([n]), Pixels(1, 1, memoryview(bytes(3)))) for n in range(11)]
    assert [table.strip(span) for span in spans] == spans
    assert table.strip(spans[-1]).data is None and table.strip(spans[0]) == spans[0]


def test_a_cache_reset_has_pictures_encoded_again():
    harness = Harness(TowerLimits(cache_tokens=100, token_cost=0))
    harness.run(request(0, 3, ("cat", 20), 2))
    harness.scheduler.planner.reset_cache(recompute=False)
    [step], _ = harness.run(request(1, 3, ("cat", 20), 2))
    assert step.evicted_pictures == [span.digest for span in step.pictures] == [b"cat"]
