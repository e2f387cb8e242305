"""A fake worker whose every token is a hash of all the KV that it reads through block tables.

So a wrong block, or a block reused too early, changes the output. The model has one layer in each
cache group, each fed by the one before. `reference` computes the same model one token at a time,
with no blocks at all.
"""

import random
import zlib
from dataclasses import dataclass, field

from headrace.config.limits import BLOCK_SIZE
from headrace.ipc.worker_messages import (
    Admission,
    CacheGroup,
    DraftResult,
    SampleFailure,
    Step,
    StepResult,
    WorkerReady,
)
from headrace.results import Logprobs
from tests.scheduler.fake_memory import FakeMemory

VOCAB_SIZE = 40
EMBED_BYTES = 4
SLOW_GRAMMAR = "slow"


def worker_ready(
    groups=((None, 64),), *, max_model_len=256, seqs=4, tokens=64, spare_rows=2, **more
):
    """Returns a worker's limits. Each of `groups` has a `CacheGroup`'s fields.

    Unless `pages` is given, there are enough that the pools take nothing from each other.
    """
    groups, rows = [CacheGroup(*group) for group in groups], seqs + spare_rows
    state_pages = more["snapshots"] + rows if more.get("snapshots") else 0
    pages = sum(-(-group.blocks // group.per_page) for group in groups) + state_pages
    return WorkerReady(
        device="cpu",
        dtype="float32",
        max_model_len=max_model_len,
        max_num_seqs=seqs,
        max_num_batched_tokens=tokens,
        rows=min(rows, more.get("pages", rows)) if state_pages else rows,
        groups=groups,
        **{"pids": [1234], "pages": pages} | more,
    )


def model_input(tokens, spans, position):
    """Returns a number that stands for the token, or the prompt embedding, at a position."""
    if tokens[position] >= 0:
        return tokens[position]
    return zlib.crc32(spans[0].data.data[position * EMBED_BYTES : (position + 1) * EMBED_BYTES])


def window_start(window, position):
    return 0 if window is None else max(0, position - window + 1)


def sample_token(state, sampling):
    return hash((state, sampling.seed)) % VOCAB_SIZE


def score(state, token):
    return Logprobs(token, -float(state % 997), 1, [], [])


def reference(submit, windows, recurrent=False):
    """Returns a request's output tokens, their logprobs, its prompt logprobs and finish reason."""
    tokens, sampling = list(submit.prompt), submit.sampling
    cells = [[] for _ in windows]
    logprobs, prompt_logprobs, recurrent_state = [], [], 0
    for position in range(len(tokens) + sampling.max_tokens):
        state = hash((model_input(tokens, submit.spans, position), position, submit.adapter or 0))
        if recurrent:
            state = recurrent_state = hash((recurrent_state, state))
        for window, layer in zip(windows, cells, strict=True):
            layer.append(state)
            state = hash(tuple(layer[window_start(window, position) :]))
        if position + 1 < len(submit.prompt):
            prompt_logprobs.append(score(state, tokens[position + 1]))
            continue
        if sampling.max_tokens:
            tokens.append(sample_token(state, sampling))
            logprobs.append(score(state, tokens[-1]))
        stopped = bool(logprobs) and tokens[-1] in sampling.stop_token_ids
        if stopped or len(logprobs) == sampling.max_tokens:
            output = tokens[len(submit.prompt) :]
            return output, logprobs, prompt_logprobs, "stop" if stopped else "length"
    raise AssertionError("unreachable")


@dataclass
class Row:
    admission: Admission
    tokens: list
    kv_length: int
    tables: list = field(default_factory=list)
    late: bool = False


class FakeWorker:
    """Runs steps on a paged cache of hashes, and asserts that each step obeys the protocol.

    `failures` maps a request's seed to the length at which its sampling fails, and the kind.
    Under `SLOW_GRAMMAR` a request's mask is often late, and its tokens are then wrong.
    """

    def __init__(self, ready, failures=None):
        self.ready = ready
        self.failures = failures or {}
        self.rows = {}
        self.memory = FakeMemory(ready)
        self.computed = 0
        self.late_keys = set()
        self.lora_adapters = {0: None}
        self.rng = random.Random(0)

    def run(self, step):
        self.check(step)
        for admission in step.admissions:
            tables = [{} for _ in self.ready.groups]
            row = Row(admission, list(admission.tokens), admission.kv_length, tables)
            self.rows[admission.row] = row
            self.late_keys.discard(admission.key)
            assert (admission.adapter is None) == (admission.lora_index == 0)
            assert admission.lora_index <= self.ready.max_loras
            self.lora_adapters[admission.lora_index] = admission.adapter
            if admission.snapshot:
                self.state(admission.row, True)[0] = self.state(admission.snapshot)[0]
        for new in step.new_blocks:
            self.rows[new.row].tables[new.group].update(enumerate(new.blocks, new.first))

        late = []
        for slot in [*range(step.decodes), *step.finishing]:
            row = self.rows[step.rows[slot]]
            is_slow = row.admission.sampling.grammar == SLOW_GRAMMAR
            if is_slow and not row.late and self.rng.random() < 0.3:
                row.late = True
                late.append(slot)
                self.late_keys.add(row.admission.key)
        result = self.forward(step)
        result.late = late
        for slot in late:
            result.failures.pop(slot, None)
        for slot, snapshot in step.saves.items():
            self.state(snapshot, True)[0] = self.state(step.rows[slot])[0]
        for slot, allowed in enumerate(step.drafts):
            if drafted := self.rng.choice([allowed, self.rng.randint(0, allowed)]):
                result.verified[slot] = self.verify(
                    step.rows[slot], drafted, slot in result.failures
                )
        return result

    def state(self, page, writing=False):
        return self.memory.block(self.memory.state_pool, page, writing)

    def write(self, row, group, start, values):
        cells = None
        for position, value in enumerate(values, start):
            offset = position % BLOCK_SIZE
            if cells is None or offset == 0:
                cells = self.memory.block(group, row.tables[group][position // BLOCK_SIZE], True)
            cells[offset] = value

    def verify(self, number, drafted, failed):
        """Accepts a random number of drafts, each as one more decode. The rest leave bad KV."""
        row = self.rows[number]
        verified = DraftResult(drafted, [], None if row.admission.sampling.logprobs is None else [])
        accepted = 0 if failed else self.rng.choice([drafted, self.rng.randint(0, drafted)])
        end = row.kv_length + drafted
        for _ in range(accepted):
            result = self.forward(Step([number], [1], 1, [], [], []))
            if result.failures:
                verified.failure = result.failures[0]
                break
            verified.tokens += result.tokens
            if result.logprobs:
                verified.logprobs.append(result.logprobs[0])
        for group in range(len(row.tables)):
            self.write(row, group, row.kv_length, ["rubbish"] * (end - row.kv_length))
        return verified

    def forward(self, step):
        # A real layer writes the whole batch's KV before it reads any, so two rows that write one
        # block corrupt each other even within a step.
        chunks, work = [], []
        for slot, (number, query_len) in enumerate(zip(step.rows, step.query_lens, strict=True)):
            if query_len:
                row = self.rows[number]
                start, end = row.kv_length, row.kv_length + query_len
                chunks.append((row, start, end))
                work += [(slot, row, position) for position in range(start, end)]
        states = [
            hash(
                (
                    model_input(row.tokens, row.admission.spans, position),
                    position,
                    self.lora_adapters[row.admission.lora_index] or 0,
                )
            )
            for _, row, position in work
        ]
        for index, (slot, _, position) in enumerate(work if self.ready.snapshots else ()):
            cells = self.state(step.rows[slot], True)
            states[index] = cells[0] = hash((cells[0] if position else 0, states[index]))
        for group in range(len(self.ready.groups)):
            written = 0
            for row, start, end in chunks:
                self.write(row, group, start, states[written : written + end - start])
                written += end - start
            states = []
            for row, start, end in chunks:
                states += self.attend(row, group, start, end)
        self.computed += len(work)
        return self.sample(step, work, states)

    def attend(self, row, group, start, end):
        """Returns, for each position from `start` to `end`, a hash of the cells in its window."""
        window = self.ready.groups[group].window
        first, cells = window_start(window, start) // BLOCK_SIZE, []
        for entry in range(first, (end - 1) // BLOCK_SIZE + 1):
            cells += self.memory.block(group, row.tables[group][entry])
        cells, skipped = tuple(cells), first * BLOCK_SIZE
        return [
            hash(cells[window_start(window, position) - skipped : position + 1 - skipped])
            for position in range(start, end)
        ]

    def sample(self, step, work, states):
        result, last = StepResult([], {}, {}, {}), {}
        for (slot, row, position), state in zip(work, states, strict=True):
            last[slot] = state
            row.kv_length = position + 1
            if row.admission.score_prompt and position + 1 < row.admission.prompt_length:
                entry = score(state, row.tokens[position + 1])
                result.prompt_logprobs.setdefault(slot, []).append(entry)
        for slot in [*range(step.decodes), *step.finishing]:
            row = self.rows[step.rows[slot]]
            sampling = row.admission.sampling
            assert row.kv_length == len(row.tokens), "a sample from the middle of a row"
            assert len(row.tokens) < row.admission.prompt_length + sampling.max_tokens
            token = (sample_token(last[slot], sampling) + row.late) % VOCAB_SIZE
            length, kind = self.failures.get(sampling.seed, (None, None))
            if length == len(row.tokens):
                result.failures[slot] = SampleFailure(kind, f"failed with {kind}")
                token = 0
            row.tokens.append(token)
            result.tokens.append(token)
            if sampling.logprobs is not None:
                result.logprobs[slot] = score(last[slot], token)
        return result

    def check(self, step):
        """Asserts that a step is well formed and within the worker's limits."""
        ready = self.ready
        assert len(set(step.rows)) == len(step.rows) == len(step.query_lens) <= ready.max_num_seqs
        assert all(1 <= row <= ready.rows for row in step.rows)
        assert 0 < sum(step.query_lens) <= ready.max_num_batched_tokens
        assert sum(step.query_lens) + step.draft_budget <= ready.max_num_batched_tokens
        assert not step.draft_budget or step.decodes + step.draft_budget <= ready.drafting_tokens
        assert max(step.drafts, default=0) <= step.draft_budget
        assert step.query_lens[: step.decodes] == [1] * step.decodes
        assert step.finishing == sorted(set(step.finishing))
        assert all(slot >= step.decodes and step.query_lens[slot] for slot in step.finishing)
        admitted = {admission.row for admission in step.admissions}
        for admission in step.admissions:
            slot = step.rows.index(admission.row)
            assert slot >= step.decodes and step.query_lens[slot] > 0
            assert not (admission.score_prompt and admission.kv_length)
        for slot, row in enumerate(step.rows):
            if row not in admitted:
                has_sampled = len(self.rows[row].tokens) > len(self.rows[row].admission.tokens)
                assert has_sampled == (slot < step.decodes), "decodes must come first"
