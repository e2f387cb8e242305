"""Chooses each step's drafts, has a drafter produce them, and learns from how many were accepted.

The runner calls `Speculation` on rank 0. A drafter only writes tokens into the rows, after each
row's newest token; the target's ordinary decode graphs verify them (see `state/layout.py`). No
request gets more drafts than the scheduler has allowed in `Step.drafts`.
"""

from collections.abc import Iterable
from typing import Protocol

from headrace.ipc.worker_messages import Admission, Step, StepResult
from headrace.worker.drafting.policy import AcceptanceHistory, choose_drafts, share_evenly
from headrace.worker.state.capacity import Capacity
from headrace.worker.state.staging import Staging
from headrace.worker.step.pending import PendingStep


class Drafter(Protocol):
    """A source of draft tokens."""

    def admit(self, admission: Admission) -> None:
        """Starts following a new request, and forgets the previous request of its row."""

    def acceptance_bounds(self, row: int, count: int) -> Iterable[float]:
        """Returns, for each of up to `count` drafts, a bound on its chance of being accepted."""

    def calibrate(self, step_seconds: float) -> None:
        """Times the drafter at start-up. `step_seconds` is the target's time for one token."""

    def seconds(self, rows: int, depth: int) -> float:
        """Returns the time that it takes to make `depth` drafts for each of `rows` requests."""

    def propose(self, step: Step, drafts: dict[int, int], staging: Staging) -> dict[int, int]:
        """Writes up to `drafts[slot]` drafts into each slot's row, and returns the actual counts.

        It is called before every step's forward pass, even if `drafts` is empty.
        """

    def observe(self, pending: PendingStep, accepted: dict[int, int]) -> None:
        """Learns from a finished step. `accepted` has a count for each row that had drafts."""


class Speculation:
    """Joins a `Drafter` to the policy, and keeps each request's history of accepted drafts."""

    def __init__(self, drafter: Drafter, capacity: Capacity) -> None:
        self.drafter = drafter
        self.step_seconds: list[float] = []
        """The time of the target's step, by its number of tokens, as measured at start-up.

        With `--num-speculative-tokens` it stays empty, and every allowed draft that fits is made.
        """
        self._capacity = capacity
        self._histories: dict[int, AcceptanceHistory] = {}  # By row.

    def admit(self, admission: Admission) -> None:
        self._histories[admission.row] = AcceptanceHistory()
        self.drafter.admit(admission)

    def draft(self, step: Step, staging: Staging) -> dict[int, int]:
        """Makes the step's drafts, and returns their number for each slot that has any."""
        return self.drafter.propose(step, self._choose(step) if step.drafts else {}, staging)

    def observe(self, pending: PendingStep, result: StepResult) -> None:
        """Records how many of a finished step's drafts were accepted."""
        accepted = {}
        for slot, verified in result.verified.items():
            row = pending.rows[slot]
            accepted[row] = len(verified.tokens)
            self._histories[row].add(verified.drafted, accepted[row])
        self.drafter.observe(pending, accepted)

    def _choose(self, step: Step) -> dict[int, int]:
        """Returns how many drafts to ask the drafter for, by slot."""
        budget = min(step.draft_budget, self._capacity.batch_slots - len(step.rows))
        if not self.step_seconds:
            return share_evenly(dict(enumerate(step.drafts)), budget)

        def probabilities(row: int, count: int) -> Iterable[float]:
            observed = self._histories[row].probability
            return (min(observed, bound) for bound in self.drafter.acceptance_bounds(row, count))

        def cost(drafts: int, depth: int) -> float:
            """Leaves out any prefills, which must be computed with or without drafts."""
            drafting_seconds = self.drafter.seconds(min(drafts, step.decodes), depth)
            return self.step_seconds[step.decodes + drafts] + drafting_seconds

        by_slot = {slot: probabilities(step.rows[slot], n) for slot, n in enumerate(step.drafts)}
        drafts = choose_drafts(by_slot, budget, step.decodes, cost)
        for slot in by_slot.keys() - drafts:  # Let the history of the others decay.
            self._histories[step.rows[slot]].add(0, 0)
        return drafts
