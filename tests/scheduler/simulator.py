"""Drives the scheduler and a fake worker with seeded random traffic, and checks every output.

Each output must equal the sequential reference, and at the end no block or row may have leaked. The
worker runs a step at any moment between its planning and its commit, as a real one may, and a copy
at any moment after its turn. Now and then the scheduler is replaced, while the worker lives on.
"""

import random
from collections import Counter, deque

import msgspec

from headrace.config.limits import BLOCK_SIZE
from headrace.ipc.payloads import Embeds, Sampling, Span
from headrace.ipc.scheduler_messages import Submit
from headrace.ipc.worker_messages import (
    Abandon,
    AwaitMask,
    CompileGrammar,
    Copy,
    GrammarCompiled,
    HostMemory,
    MaskReady,
    Move,
    Step,
)
from headrace.scheduler.cache.blocks import SAVING
from headrace.scheduler.scheduler import Scheduler
from headrace.scheduler.slots import SlotTable
from headrace.scheduler.stats.totals import Totals
from tests.scheduler.fake_worker import (
    EMBED_BYTES,
    SLOW_GRAMMAR,
    VOCAB_SIZE,
    FakeWorker,
    reference,
    worker_ready,
)

FRONTENDS = (b"one", b"two")
BROKEN_GRAMMAR = "broken"
GRAMMARS = ("a", "b", BROKEN_GRAMMAR, *[SLOW_GRAMMAR] * 3)


class WatchedSlots(SlotTable):
    """A slot table that counts its moves, and records its order before each promote or remove."""

    def __init__(self, seen):
        super().__init__()
        self.seen = seen
        self.orders = []

    def promote(self, row):
        self.remember()
        super().promote(row)

    def remove(self, row):
        self.remember()
        super().remove(row)

    def remember(self):
        self.orders.append((self.rows[:], self.decodes))

    def _swap(self, one, other):
        self.seen["swaps"] += 1
        super()._swap(one, other)

    def _condense(self, hole, last):
        self.seen["condenses"] += hole != last
        return super()._condense(hole, last)


def random_worker(rng, snapshots, returns):
    """Returns random limits, often with barely enough blocks for one request."""
    context = rng.choice([96, 128] if returns else [40, 96, 128, 160])
    windows = rng.choice([[None], [None], [0], [None, 0], [0, None], [0, 0, None]])  # 0: a window.
    groups, is_shared = [], rng.random() < (0.9 if returns else 0.5)
    min_pages = 2 * bool(snapshots)
    for window in windows:
        window = None if window is None else rng.choice([2, 15, 16, 17, 18, 33, 50])
        min_blocks = -(-context // BLOCK_SIZE)
        if window is not None and rng.random() < 0.5:
            min_blocks = min(min_blocks, -(-(window - 1) // BLOCK_SIZE) + 1)
        per_page = rng.choice([1, 2, 3, 5])
        min_pages += -(-min_blocks // per_page)
        blocks = 1000 if is_shared else min_blocks + rng.choice([0, 1, 3, 5, 8, 12, 60])
        groups.append((window, blocks, per_page))
    shared = {"pages": min_pages + rng.choice([0, 1, 2, 4, 7, 12])} if is_shared else {}
    block_units = [rng.randint(1, 3) for _ in range(len(groups) + bool(snapshots))]
    host = HostMemory(rng.choice([20, 60, 150, 999]), 1, block_units, rng.choice([16, 16, 40]))
    seqs = rng.choice([1, 3, 5, 8])
    return worker_ready(
        groups,
        max_model_len=context,
        seqs=seqs,
        tokens=max(seqs, rng.choice([5, 16, 23, 64, 500])),
        spare_rows=rng.choice([0, 1, 4]),
        max_loras=rng.choice([0, 0, 1, 2]),
        max_drafts=rng.choice([1, 4, 15]),
        drafting_tokens=rng.choice([0, 6, 32]),
        snapshots=snapshots,
        host=host if returns or rng.random() < 0.4 else None,
        pids=[1234] * rng.choice([1, 2]),
        **shared,
    )


class Simulation:
    """One random run. `run` returns how often each kind of event occurred in it.

    With `returns`, there is always a tier on the host, and most requests go on from earlier ones.
    """

    def __init__(self, seed, snapshots=0, returns=False):
        self.returns = returns
        self.rng = rng = random.Random(seed)
        self.seen = Counter()
        self.ready = random_worker(rng, snapshots, returns)
        self.windows = [group.window for group in self.ready.groups]
        self.max_in_flight = rng.choice([1, 2, 2, 3])
        self.prefix_caching = bool(seed % 10)
        self.worker = FakeWorker(self.ready)
        self.memory = self.worker.memory
        if self.ready.host and rng.random() < 0.2:
            self.memory.host_units //= 3
        self.totals, self.schedulers = Totals(), 0
        self.start_scheduler()
        self.prefixes = [
            [rng.randrange(VOCAB_SIZE) for _ in range(self.ready.max_model_len)] for _ in range(2)
        ]
        self.submits, self.expected, self.received = {}, {}, {}
        self.unfinished = set()
        self.salts = set()

    def start_scheduler(self):
        self.schedulers += 1
        self.scheduler = Scheduler(
            self.ready,
            self.max_in_flight,
            0,
            self.prefix_caching,
            self.totals,
            self.schedulers << 20,
        )
        self.slots = self.scheduler.planner.slots = WatchedSlots(self.seen)
        self.to_worker, self.results, self.compiling = deque(), deque(), []
        self.compiled, self.awaited_masks = set(), []

    def restart(self):
        """Replaces the scheduler. The worker ends its copies, but their answers may come later."""
        self.seen["restarts"] += 1
        self.seen["restarts during a copy"] += bool(self.memory.copies)
        while self.memory.copies:
            self.memory.copy()
        self.worker.late_keys.clear()
        self.start_scheduler()
        for key in sorted(self.unfinished):
            output = self.expected[key][0][: self.received[key]]
            self.submits[key] = msgspec.structs.replace(self.submits[key], output=output)
            self.scheduler.add(key[0], self.submits[key])
        self.receive()

    def work(self):
        """Lets the worker and its other threads get on with some of what they have been sent."""
        rng, memory = self.rng, self.memory
        while self.to_worker and rng.random() < 0.6:
            if isinstance(message := self.to_worker.popleft(), Step):
                self.results.append(self.worker.run(message))
            else:
                memory.transfer(message)
        while memory.copies and rng.random() < self.copy_rate:
            memory.copy()
        if memory.wanted and rng.random() < 0.5:
            memory.grow(rng.choice([2, 999]))
        while memory.answers and rng.random() < 0.7:
            self.scheduler.transfer_done(memory.answers.pop(rng.randrange(len(memory.answers))))
            self.plan()

    def is_idle(self):
        memory = self.memory
        is_copying = self.to_worker or memory.copies or memory.wanted or memory.answers
        return not (self.scheduler.in_flight or self.compiling or self.awaited_masks or is_copying)

    def run(self):
        rng, unsent = self.rng, 30 if self.returns else self.rng.randint(4, 24)
        arrival_rate, abort_rate = rng.choice([0.03, 0.2, 0.9]), rng.choice([0, 0.005, 0.03])
        if self.returns:
            arrival_rate = rng.choice([0.02, 0.05, 0.1])
        self.copy_rate, restart_rate = rng.choice([0.1, 0.6]), rng.choice([0, 0, 0.003])
        for _ in range(100_000):
            if rng.random() < restart_rate:
                self.restart()
            while unsent and rng.random() < arrival_rate:
                unsent -= 1
                self.submit()
            if self.submits and rng.random() < abort_rate:
                self.abort(rng.choice(list(self.submits)))
            if self.returns and rng.random() < 0.03:
                for key in sorted(self.loading())[:1]:
                    self.abort(key)
            if self.compiling and rng.random() < 0.2:
                self.compile()
            if self.awaited_masks and rng.random() < 0.3:
                key = self.awaited_masks.pop(rng.randrange(len(self.awaited_masks)))
                self.scheduler.mask_ready(MaskReady(key))
            self.plan()
            self.work()
            if self.results:
                preemptions, is_copying = self.totals.preemptions, bool(self.memory.copies)
                self.scheduler.commit(self.results.popleft())
                self.plan()
                preempted = self.totals.preemptions - preemptions
                self.seen["preemptions during a copy"] += is_copying * preempted
            self.receive()
            if self.is_idle():
                assert not self.unfinished, "the scheduler is idle while requests wait"
                if not unsent:
                    self.check_nothing_leaked()
                    return self.seen
        raise AssertionError("livelock")

    def submit(self):
        rng, context = self.rng, self.ready.max_model_len
        seed = len(self.submits)  # Unique, so the worker can tell the requests apart.
        length = rng.choice([rng.randint(1, 20), rng.randint(1, context), 16, 32, 33])
        shared = rng.choice([0, length, length, rng.randint(0, length)])
        if self.returns:
            length, shared = rng.randint(56, context - 24), rng.choice([0, 0, 20])
        prefix = rng.choice(self.prefixes)
        prompt = prefix[:shared] + [rng.randrange(VOCAB_SIZE) for _ in range(length - shared)]
        earlier = None
        if self.submits and rng.random() < (0.7 if self.returns else 0.2):  # A next turn.
            earlier = rng.choice(list(self.submits))
            if not self.submits[earlier].spans:
                prompt = (self.submits[earlier].prompt + self.expected[earlier][0] + [7])[:context]
        embeds = None
        if rng.random() < (0.05 if self.returns else 0.2):
            data = b"".join(token.to_bytes(EMBED_BYTES, "little") for token in prompt)
            prompt, embeds = [-1] * len(prompt), Embeds("float32", data)
        room = min(context - len(prompt), 20 if self.returns else context)
        sampling = Sampling(
            max_tokens=min(room, rng.choice([0, 1, 2, rng.randint(1, 40), 60, 60, room])),
            seed=seed,
            stop_token_ids=tuple(rng.sample(range(VOCAB_SIZE), rng.choice([0, 0, 1, 4]))),
            logprobs=rng.choice([None, 0]),
            prompt_logprobs=0 if embeds is None and rng.random() < 0.2 else None,
            grammar=rng.choice(GRAMMARS) if rng.random() < 0.2 else None,
        )
        submit = Submit(
            id=seed // len(FRONTENDS),
            prompt=prompt,
            sampling=sampling,
            spans=[Span(0, len(prompt), b"", embeds)] if embeds else [],
            priority=rng.choice([0, 0, 0, -1, 1]),
            cache_salt=rng.choice([None, None, None, None, "", "pepper"]),
            adapter=rng.choice([None, "a", "a", "b", "c"]) if self.ready.max_loras else None,
        )
        if self.returns and earlier and rng.random() < 0.8:
            submit.cache_salt = self.submits[earlier].cache_salt
            submit.adapter = self.submits[earlier].adapter
        key = FRONTENDS[seed % len(FRONTENDS)], submit.id
        self.expected[key] = reference(submit, self.windows, bool(self.ready.snapshots))
        output = self.expected[key][0]
        if output and rng.random() < 0.15:
            submit = msgspec.structs.replace(submit, output=output[: rng.randint(1, len(output))])
            self.seen["resumed"] += 1
        if len(output) > len(submit.output) and rng.random() < 0.08:
            length = len(prompt) + rng.randrange(len(submit.output), len(output))
            self.worker.failures[seed] = length, rng.choice(["nan", "no_token"])
        self.submits[key], self.received[key] = submit, len(submit.output)
        self.unfinished.add(key)
        self.scheduler.add(key[0], submit)
        self.receive()

    def send_grammar_work(self):
        for message in self.scheduler.grammars.take_messages():
            match message:
                case CompileGrammar(grammar):
                    assert grammar not in self.compiling and grammar not in self.compiled
                    self.compiling.append(grammar)
                case AwaitMask(key):
                    assert key in self.worker.late_keys
                    self.seen["late masks"] += 1
                    self.awaited_masks.append(key)
                case Abandon(str(grammar)):
                    self.compiling.remove(grammar)
                case Abandon(key):  # If it is awaited, the answer still comes.
                    self.seen["abandoned masks"] += 1
                    self.worker.late_keys.remove(key)

    def loading(self):
        copies = self.scheduler.cache.host.copies.values()
        waiters = (request for copy in copies for request in copy.waiters)
        return {(request.frontend, request.id) for request in waiters if not request.done}

    def abort(self, key):
        self.seen["aborts"] += key in self.unfinished
        self.seen["aborts during a load"] += key in self.loading()
        self.unfinished.discard(key)
        self.scheduler.abort(key[0], [key[1]])
        self.send_grammar_work()

    def compile(self):
        grammar = self.compiling.pop(self.rng.randrange(len(self.compiling)))
        error = "no such rule" if grammar == BROKEN_GRAMMAR else None
        if error is None:
            self.compiled.add(grammar)
        self.scheduler.grammar_compiled(GrammarCompiled(grammar, error))

    def plan(self):
        while True:
            self.slots.orders.clear()
            named = {row for step, _ in self.scheduler.in_flight for row in step.rows}
            step = self.scheduler.plan()
            self.note_transfers(self.scheduler.take_transfers())
            if step is None:
                return
            self.slots.remember()
            assert (step.rows, step.decodes) in self.slots.orders, "not the slot table's order"
            assert len(self.scheduler.in_flight) <= self.max_in_flight
            self.seen["idle slots"] += 0 in step.query_lens
            self.seen["window hits"] += any(
                new.first > 0 and new.row == admission.row
                for admission in step.admissions
                for new in step.new_blocks
            )
            for admission in step.admissions:
                self.seen["salted or adapted loads"] += self.is_private_load(admission)
                assert admission.row not in named, "a row was reused before it had drained"
                self.check_admission(admission)
            self.to_worker.append(step)

    def is_private_load(self, admission):
        request = self.scheduler.planner.by_row[admission.row]
        return bool(request.loaded_tokens and (request.cache_salt or request.adapter))

    def note_transfers(self, transfers):
        self.to_worker += transfers
        for transfer in transfers:
            if isinstance(transfer, Move):
                self.seen["moves"] += 1
            elif isinstance(transfer, Copy):
                self.seen["stores" if transfer.to_host else "loads"] += 1

    def check_admission(self, admission):
        sampling = admission.sampling
        key = FRONTENDS[sampling.seed % len(FRONTENDS)], sampling.seed // len(FRONTENDS)
        assert key in self.unfinished
        assert sampling.grammar is None or sampling.grammar in self.compiled
        assert not (admission.score_prompt and self.received[key]), "scored twice"
        salt = self.submits[key].cache_salt, admission.adapter
        self.seen["adapters"] += admission.adapter is not None
        if admission.kv_length:
            self.seen["hits"] += 1
            self.seen["restored"] += admission.snapshot > 0
            self.seen["embeds hits"] += admission.tokens[0] < 0
            assert salt in self.salts, "a hit on another salt's blocks"
        self.salts.add(salt)

    def receive(self):
        self.send_grammar_work()
        for frontend, outputs in self.scheduler.take_outputs().items():
            for output in outputs:
                self.check_output((frontend, output.id), output)

    def check_output(self, key, output):
        assert key in self.unfinished, "output after the end"
        submit, (tokens, logprobs, prompt_logprobs, reason) = self.submits[key], self.expected[key]
        sampling = submit.sampling
        start, end = output.offset, output.offset + len(output.token_ids)
        assert start == self.received[key]
        assert output.token_ids == tokens[start:end], "wrong token"
        self.received[key] = end
        failing_length, kind = self.worker.failures.get(sampling.seed, (None, None))
        if output.finish_reason is not None:
            self.unfinished.remove(key)
            self.seen[output.finish_reason] += 1
        if output.finish_reason == "error":
            if sampling.grammar == BROKEN_GRAMMAR:
                assert "no such rule" in output.error
            else:
                assert output.error == f"failed with {kind}"
                assert len(submit.prompt) + end == failing_length
            return
        assert failing_length is None or len(submit.prompt) + end <= failing_length
        assert output.finish_reason == (reason if end == len(tokens) else None)
        if output.token_ids:
            assert output.logprobs == (None if sampling.logprobs is None else logprobs[start:end])
        scored = start == 0 and sampling.prompt_logprobs is not None
        assert output.prompt_logprobs == (prompt_logprobs if scored else None)
        assert output.cached_tokens < (len(submit.prompt) if start == 0 and not scored else 1)
        self.seen["scored"] += scored

    def check_nothing_leaked(self):
        planner, stats = self.scheduler.planner, self.scheduler.stats()
        assert (stats.running, stats.waiting, stats.kv_blocks_used) == (0, 0, 0)
        assert stats.failed_requests == self.seen["error"]
        assert not planner.slots.rows and not planner.by_row and not planner.waiting
        assert sorted(planner._free_rows) == list(range(1, self.ready.rows + 1))
        assert not planner._pending_prefixes._producers and not planner._pending_prefixes._waiters
        assert not planner._lora_pool._parked
        assert not self.worker.late_keys and not self.scheduler.grammars.sitting_out
        assert not any(entry.users or entry.claimant for entry in planner._lora_pool._entries)
        self.seen["accepted drafts"] += stats.accepted_tokens
        blocks, host = planner.cache.blocks, planner.cache.host
        assert not host.copies and not host.incoming and not blocks.queues[SAVING]
        in_entries = [unit for entry in host.entries.values() for unit in entry.units]
        assert sorted(in_entries + host._free) == list(range(host.size))
        self.seen["host hits"] += stats.host_cached_tokens > 0
        self.seen["refusals"] += bool(self.ready.host) and host.limit < self.ready.host.units
        for pool, group in enumerate(self.ready.groups):  # Each can take all that it is allowed.
            count = min(group.blocks, self.ready.pages * group.per_page)
            taken = blocks.allocate(pool, count)
            assert len({block.place for block in taken}) == count and not blocks.cached[pool]
            blocks.release(taken)
        self.seen["preemptions"] += stats.preemptions
