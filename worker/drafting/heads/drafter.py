"""Runs a draft head between the target's steps, without the host reading anything from the device.

After every step, the head stores its keys and values for that step's tokens, and each row keeps the
state of its last accepted token. Before a step with drafts, the head runs once for each depth.

The head's KV is a part of the target's blocks, so a prefix hit in the target is one in the head.
The head's entry at position i depends on token i + 1. The last entry of a hit may therefore have
been computed with another request's next token, which can cost a draft but never changes a reply.
"""

from collections.abc import Iterable
from dataclasses import replace
from itertools import repeat

import torch

from headrace.config.server_config import ServerConfig
from headrace.ipc.worker_messages import Admission, Step
from headrace.kernels.state import FP8, Batch
from headrace.worker.drafting.draft_model import largest_window
from headrace.worker.drafting.heads.head import DraftHead
from headrace.worker.models.model import ForwardContext
from headrace.worker.models.rope import rope_table
from headrace.worker.state.arena import Arena
from headrace.worker.state.capacity import Capacity
from headrace.worker.state.kv_cache import KvCache, layer_cache
from headrace.worker.state.layout import Layout
from headrace.worker.state.staging import Staging
from headrace.worker.step.forward import ForwardPass
from headrace.worker.step.graphs import BucketedGraphs, bucket_sizes, time_sizes
from headrace.worker.step.pending import PendingStep
from headrace.worker.step.sampler import Sampler


class HeadDrafter:
    """The `Drafter` for a head that drafts one token after another."""

    def __init__(
        self,
        head: DraftHead,
        config: ServerConfig,
        target: ForwardPass,
        arena: Arena,
        capacity: Capacity,
    ) -> None:
        self.head, self.target, self.arena = head, target, arena
        window = largest_window(target.model.config)
        self.group = [group.window for group in target.model.config.groups].index(window)
        """The index of the target's cache group whose blocks the head uses."""
        tokens = arena.rows.tokens
        kv_dtype = head.dtype if config.kv_cache_dtype == "auto" else FP8
        self.cos_sin = {
            group: rope_table(group.rope, group.rope_dim, tokens.shape[1], head.device)
            for group in head.config.groups
        }
        self.cache = KvCache(head.config, head.device, kv_dtype)
        self.states = head.empty(len(tokens), head.state_size).zero_()
        """For each row, the state from which the head makes its next draft."""

        # The head's passes see each row's tokens shifted by one, and have KV lengths of their own.
        next_tokens = tokens.as_strided(tokens.shape, tokens.stride(), tokens.storage_offset() + 1)
        self.rows = replace(arena.rows, tokens=next_tokens, kv_length=arena.draft_kv_length)
        # Drafts are sampled as the target will sample, once it has computed the newest token.
        self.sampling_rows = replace(arena.rows, kv_length=torch.zeros_like(arena.draft_kv_length))
        self.sampler = Sampler(head, arena, self.sampling_rows)

        self.extending = BucketedGraphs(self._extend, bucket_sizes(1, len(target.hidden), step=128))
        most_rows = min(capacity.slots, capacity.drafting_tokens)
        self.drafting = BucketedGraphs(self._pass, bucket_sizes(1, most_rows, step=16))
        self.graphs = [self.extending, self.drafting]
        self._max_drafts: dict[int, int] = {}  # By row.
        self.pass_seconds: list[float] = []  # The time of one pass, by its number of rows.

    def admit(self, admission: Admission) -> None:
        # The head needs the embedding of each token of the prompt, and so its id.
        limit = self.head.settings.max_drafts if admission.tokens[0] >= 0 else 0
        self._max_drafts[admission.row] = limit

    def acceptance_bounds(self, row: int, count: int) -> Iterable[float]:
        return repeat(1.0, min(count, self._max_drafts[row]))

    def calibrate(self, step_seconds: float) -> None:
        self.pass_seconds = time_sizes(self.drafting.sizes[-1], self.drafting.run)

    def seconds(self, rows: int, depth: int) -> float:
        return depth * self.pass_seconds[rows]

    def propose(self, step: Step, drafts: dict[int, int], staging: Staging) -> dict[int, int]:
        """Only settles the counts. The runner calls `draft` once all ranks have been told them."""
        limits = {slot: self._max_drafts[step.rows[slot]] for slot in drafts}
        return {slot: min(count, limits[slot]) for slot, count in drafts.items() if limits[slot]}

    def draft(self, step: Step, drafts: dict[int, int], staging: Staging) -> None:
        """Writes `drafts[slot]` drafts into each slot's row."""
        torch.add(self.arena.rows.kv_length, 1, out=self.sampling_rows.kv_length)
        self._draft({step.rows[slot]: count for slot, count in drafts.items()}, staging)

    def observe(self, pending: PendingStep, accepted: dict[int, int]) -> None:
        pass

    def before_forward(self) -> None:
        """Notes where the step's tokens start, so that `extending` can gather the same batch."""
        self.rows.kv_length.copy_(self.arena.rows.kv_length)

    def context(self, batch: Batch, attends: bool = True) -> ForwardContext:
        """Plans a pass of the head. Unless it `attends`, the pass can only store its KV."""
        ops, config = self.head.ops, self.head.config
        tables = dict(zip(config.groups, self.arena.draft_tables, strict=True))
        attend = {
            group: ops.plan_attention(
                batch, tables[group], group.window, group.heads, layer_cache(group, pool[0])
            )
            for group, pool in zip(config.groups, self.cache.pools, strict=True)
            if attends
        }
        experts = config.experts if attends else None
        return ForwardContext(
            ops=ops,
            batch=batch,
            block_tables=tables,
            cos_sin=self.cos_sin,
            attend=attend,
            cache=self.cache,
            states=self.target.states,
            apply_lora=None,
            moe=ops.plan_experts(batch, experts.count) if experts else None,
            delta_net=None,
        )

    def upload(self, layout: Layout, staging: Staging) -> None:
        """Applies the layout, and all that has been staged before it, to the arena."""
        staging.write_step(layout)
        self.head.ops.apply_writes(self.arena.words, staging.finish())

    def _extend(self, tokens: int) -> None:
        """Follows a step of the target. It runs after sampling, so each token's next is known."""
        ops = self.head.ops
        batch = ops.prepare_inputs(self.rows, self.arena.order, tokens, True)
        states = self.head.extend(self.context(batch, attends=False), self.target.features[:tokens])
        if states is not None:
            ops.store_states(states, batch, self.arena.rows.kv_length, self.states)

    def _draft(self, counts: dict[int, int], staging: Staging) -> None:
        """Writes `counts[row]` drafts into each row, with one pass of the head for each depth."""
        # The first pass is at the target's last computed position, whose next token is the newest.
        torch.sub(self.arena.rows.kv_length, 1, out=self.rows.kv_length)
        for depth in range(max(counts.values())):
            rows = [row for row, count in counts.items() if count > depth]
            count, depths = len(rows), [depth] * len(rows)
            layout = Layout(rows, [1] * count, count, rows, range(count), (), depths, depths)
            self.upload(layout, staging)
            self.drafting.run(count)

    def _pass(self, count: int) -> None:
        """Makes one draft for each of the first `count` slots."""
        ops, order = self.head.ops, self.arena.order
        batch = ops.prepare_inputs(self.rows, order, count, False)
        # `batch.token_rows` is the same, but is garbage while start-up only compiles the kernels.
        states = ops.select(self.states, order.rows[:count])
        hidden, states = self.head.step(self.context(batch), states)
        ops.store_states(states, batch, None, self.states)
        self.sampler.sample_drafts(hidden, count)
