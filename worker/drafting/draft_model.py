"""Proposes drafts by running a smaller model, with the target's sampling parameters and noise.

The draft model has KV pools of its own, but each of its blocks is a part of one of the target's, so
the scheduler needs to know nothing of it. It computes nothing for a request until drafts are
wanted, and then catches up on the tokens that it missed. A batch too large to speculate on
therefore pays nothing for it.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import repeat

from msgspec import structs

from headrace.checkpoint.model_config import ModelConfig
from headrace.config.server_config import ServerConfig
from headrace.ipc.worker_messages import Admission, Step
from headrace.worker.models.model import Model
from headrace.worker.state.arena import Arena
from headrace.worker.state.capacity import Capacity
from headrace.worker.state.layout import Layout
from headrace.worker.state.staging import Staging
from headrace.worker.step.forward import ForwardPass
from headrace.worker.step.graphs import BucketedGraphs, bucket_sizes, time_sizes
from headrace.worker.step.pending import PendingStep
from headrace.worker.step.sampler import Sampler

_CATCH_UP_TOKENS = 1024  # The most tokens to catch up on in one step.
# A reply may end before catching up has paid off. So catching up may cost only this fraction of
# the time that the request's steps have taken so far.
_CATCH_UP_FRACTION = 0.25


def largest_window(model: ModelConfig) -> int | None:
    """Returns the model's largest sliding window, or None if any layer has full attention."""
    windows = [group.window for group in model.groups]
    return None if None in windows else max(filter(None, windows))


def fit_to_target(draft: ModelConfig, target: ModelConfig) -> ModelConfig:
    """Limits a draft model to the target's token ids, and to the blocks that the target keeps."""
    layers = draft.layers[:]
    if limit := largest_window(target):
        if draft.head:  # A head's first pass is one position behind the target's next.
            limit = max(limit - 1, 1)
        for index, layer in enumerate(layers):
            assert layer.attention is not None
            window = min(layer.attention.window or limit, limit)
            attention = structs.replace(layer.attention, window=window)
            layers[index] = structs.replace(layer, attention=attention)
    token_count = min(draft.token_count, target.token_count)
    return structs.replace(draft, layers=layers, token_count=token_count)


@dataclass(slots=True)
class _Progress:
    """How far the draft model's KV is behind the target's, for one request."""

    length: int
    """The target's KV length, not counting drafts that are still in flight."""
    lag: int
    """How many of those tokens the draft model may lack. Drafting itself makes up for one."""
    credit: float = 16.0
    """How many tokens of catching up the request can afford. Each of its steps adds some."""


class ModelDrafter:
    """The `Drafter` that runs a draft model autoregressively before the target runs."""

    def __init__(
        self,
        model: Model,
        config: ServerConfig,
        target: ForwardPass,
        arena: Arena,
        capacity: Capacity,
    ) -> None:
        self._arena = arena
        self._window = largest_window(target.model.config)
        self.group = [group.window for group in target.model.config.groups].index(self._window)
        """The index of the target's cache group whose blocks the draft model uses."""
        # The draft model shares the target's rows, except for their KV lengths and block tables.
        tables = arena.draft_tables
        self._rows = replace(arena.rows, kv_length=arena.draft_kv_length, block_tables=tables)
        self._catch_up_budget = min(capacity.step_tokens, _CATCH_UP_TOKENS)
        sizes = bucket_sizes(1, capacity.drafting_tokens, step=32)
        prefill_sizes = bucket_sizes(16, self._catch_up_budget, step=256)
        self.forward = ForwardPass(
            model, config, self._rows, arena.order, sizes, prefill_sizes,
            draft_slots=capacity.drafting_tokens,
        )  # fmt: skip
        self.cache = self.forward.cache
        self._sampler = Sampler(model, arena, self._rows)
        self.sampling = BucketedGraphs(
            lambda count: self._sampler.sample_drafts(self.forward.hidden, count), sizes
        )
        self.graphs = [*self.forward.graphs.values(), self.sampling]
        self._progress: dict[int, _Progress] = {}  # By row.
        self._pass_seconds: list[float] = []  # The time of one pass, by its number of tokens.
        self._credit_per_step = 0.0  # The requests of a step divide this among them.

    def prepare_memory(self) -> None:
        """Allocates any recurrent state. Start-up calls it once the KV cache has its memory."""
        self.forward.states.allocate(len(self._rows.kv_length) - 1)
        # With a window, catching up skips older tokens, and then reads KV that was never written.
        if self._window:
            for pool in self.cache.pools:
                pool.zero_()

    def admit(self, admission: Admission) -> None:
        self._progress.pop(admission.row, None)
        if admission.tokens[0] >= 0:  # The target's embeddings mean nothing to another model.
            length = admission.kv_length
            self._progress[admission.row] = _Progress(length, lag=length)

    def acceptance_bounds(self, row: int, count: int) -> Iterable[float]:
        progress = self._progress.get(row)
        can_catch_up = progress and progress.lag - 1 <= progress.credit
        return repeat(1.0, count if can_catch_up else 0)

    def calibrate(self, step_seconds: float) -> None:
        largest = self.sampling.sizes[-1]
        self._pass_seconds = time_sizes(largest, self.forward.run, self.sampling.run)
        token_seconds = self._pass_seconds[-1] / largest
        self._credit_per_step = _CATCH_UP_FRACTION * step_seconds / token_seconds

    def seconds(self, rows: int, depth: int) -> float:
        return depth * self._pass_seconds[rows]

    def propose(self, step: Step, drafts: dict[int, int], staging: Staging) -> dict[int, int]:
        by_row = self._progress
        counts = {step.rows[slot]: count for slot, count in drafts.items()}
        self._catch_up([row for row in counts if row in by_row], staging)
        ready = {row: n for row, n in counts.items() if row in by_row and by_row[row].lag <= 1}
        if ready:
            self._draft(ready, staging)
        for row, query_len in zip(step.rows, step.query_lens, strict=True):
            if progress := by_row.get(row):
                progress.length += query_len
                progress.credit += self._credit_per_step / len(step.rows)
                # The last draft never passes through the draft model, and it may be accepted.
                progress.lag = 1 if row in ready else progress.lag + query_len
        return {slot: count for slot, count in drafts.items() if step.rows[slot] in ready}

    def observe(self, pending: PendingStep, accepted: dict[int, int]) -> None:
        for row, count in accepted.items():
            self._progress[row].length += count

    def _catch_up(self, rows: list[int], staging: Staging) -> None:
        """Prefills the tokens that the rows lack, but for the last, as far as the budget goes.

        A row that lags had no drafts in the previous step, so its `length` is exact.
        """
        query_lens, budget = {}, self._catch_up_budget
        for row in rows:
            progress = self._progress[row]
            if self._window:  # The target no longer keeps the blocks of older tokens.
                progress.lag = min(progress.lag, self._window - 1)
            query_len = min(progress.lag - 1, budget)
            if query_len > 0:
                self._seek(row, progress.length - progress.lag, staging)
                query_lens[row] = query_len
                progress.lag -= query_len
                progress.credit -= query_len
                budget -= query_len
        if query_lens:
            self._upload(Layout(list(query_lens), list(query_lens.values())), staging)
            self.forward.run(self._catch_up_budget - budget, prefills=True)

    def _seek(self, row: int, length: int, staging: Staging) -> None:
        """Makes the draft model go on after the row's first `length` tokens."""
        staging.write(self._rows.kv_length, row, length)

    def _draft(self, counts: dict[int, int], staging: Staging) -> None:
        """Writes `counts[row]` drafts into each row, with one pass of the model for each depth."""
        self._rows.kv_length.copy_(self._arena.rows.kv_length)
        for depth in range(max(counts.values())):
            drafting = [row for row, count in counts.items() if count > depth]
            # The first pass also computes the token before the newest, whose KV may be missing.
            depths = [depth] if depth else [-1, 0]
            rows = [row for row in drafting for _ in depths]
            layout = Layout(
                rows=rows,
                query_lens=[1] * len(rows),
                decodes=len(rows),
                sample_rows=drafting,
                sources=range(len(depths) - 1, len(rows), len(depths)),  # Each row's last slot.
                depths=depths * len(drafting),
                sample_depths=[depth] * len(drafting),
            )
            self._upload(layout, staging)
            self.forward.run(len(rows))
            self.sampling.run(len(drafting))

    def _upload(self, layout: Layout, staging: Staging) -> None:
        """Applies the layout, and all that has been staged before it, to the arena."""
        staging.write_step(layout)
        self.forward.model.ops.apply_writes(self._arena.words, staging.finish())
