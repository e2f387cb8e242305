"""Drafts with a model that has recurrent state, such as a small Qwen3.5.

Such a model cannot undo a token, so only tokens that the target has accepted may advance its state.
A round of drafting starts with a prefill of those that it lacks. Each later pass then computes all
of the round's drafts so far again, which leaves the state alone, and costs little at these sizes.
"""

import torch

from headrace.config.server_config import ServerConfig
from headrace.ipc.worker_messages import Admission
from headrace.worker.drafting.draft_model import ModelDrafter
from headrace.worker.models.model import Model
from headrace.worker.state.arena import Arena
from headrace.worker.state.capacity import Capacity
from headrace.worker.state.layout import Layout
from headrace.worker.state.staging import Staging
from headrace.worker.step.forward import ForwardPass


class RecurrentDrafter(ModelDrafter):
    """A `ModelDrafter` whose KV lengths on the device always say how far its state has come."""

    def __init__(
        self,
        model: Model,
        config: ServerConfig,
        target: ForwardPass,
        arena: Arena,
        capacity: Capacity,
    ) -> None:
        super().__init__(model, config, target, arena, capacity)
        self._new_rows: set[int] = set()  # Their KV length is still the previous request's.
        self._last_counts: dict[int, int] = {}  # The drafts of each row's latest round.

    def admit(self, admission: Admission) -> None:
        super().admit(admission)
        self._new_rows.add(admission.row)
        self._last_counts[admission.row] = 1

    def _catch_up(self, rows: list[int], staging: Staging) -> None:
        for row in self._new_rows.intersection(rows):
            staging.write(self._rows.kv_length, row, 0)
        self._new_rows.difference_update(rows)
        super()._catch_up(rows, staging)

    def _seek(self, row: int, length: int, staging: Staging) -> None:
        """Does nothing, because recurrent state can only go on from where it is.

        The state may lack a few accepted drafts before `length`. `_draft_first` makes up for those.
        """

    def _draft(self, counts: dict[int, int], staging: Staging) -> None:
        """Writes `counts[row]` drafts into each row: one from a prefill, the rest from decodes."""
        # A row lacks its newest token, and at most as many more as its latest round had drafts.
        limits: dict[int, int] = {}
        for row in counts:
            limit = 1 + self._last_counts[row]
            if sum(limits.values()) + limit > self._catch_up_budget:
                self._draft_first(limits, staging)
                limits = {}
            limits[row] = limit
        self._draft_first(limits, staging)
        self._last_counts |= counts

        for depth in range(1, max(counts.values())):
            drafting = [row for row, count in counts.items() if count > depth]
            rows = [row for row in drafting for _ in range(depth)]
            layout = Layout(
                rows=rows,
                query_lens=[1] * len(rows),
                decodes=len(rows),
                sample_rows=drafting,
                sources=range(depth - 1, len(rows), depth),  # Each row's last slot.
                depths=[*range(1, depth + 1)] * len(drafting),
                sample_depths=[depth] * len(drafting),
            )
            self._upload(layout, staging)
            self.forward.run(len(rows))
            self.sampling.run(len(drafting))

    def _draft_first(self, limits: dict[int, int], staging: Staging) -> None:
        """Prefills the up to `limits[row]` tokens that each row lacks, and samples its first draft.

        The host may not know yet how many drafts were accepted, so the device sets the lengths.
        """
        arena, rows = self._arena, list(limits)
        self._upload(Layout(rows, sample_rows=rows), staging)
        query_lens, sources = (
            arena.order.query_lens[: len(rows)],
            arena.samples.sources[: len(rows)],
        )
        behind = arena.rows.kv_length - self._rows.kv_length
        torch.add(behind.index_select(0, arena.order.rows[: len(rows)]), 1, out=query_lens)
        torch.sub(query_lens.cumsum(0, dtype=torch.int32), 1, out=sources)
        self.forward.run(sum(limits.values()), prefills=True)
        self.sampling.run(len(rows))
