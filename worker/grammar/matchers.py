"""Gets each step its grammar masks, and never lets a step wait long for them.

The runner calls `Grammars.fill_masks` before it samples, while the forward pass runs. A mask comes
from the first of these that finishes it in time:

1. One job computes all the step's masks in parallel. This is the usual case.
2. If that overruns, nothing shows whose fault it was. So each grammar gets a job of its own.
3. The masks that are still missing are late. The scheduler discards what is sampled without them,
   and their requests sit out until `SlowMasks` has finished. A request that is known to be slow, or
   whose grammar is stuck there, goes straight to this stage.

A request could also slow every step without ever overrunning. So while steps wait long on average,
each one times a mask that is chosen at random, which soon finds that request.
"""

import random
import time
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field

import numpy as np
from llguidance import LLExecutor

from headrace.ipc.worker_messages import Admission
from headrace.worker.grammar.compiler import LANES, GrammarCompiler
from headrace.worker.grammar.constraint import QUICK_SECONDS, Constraint
from headrace.worker.grammar.mask_job import MaskJob
from headrace.worker.grammar.slow_masks import SlowMasks

# Each of the first two stages may take this long, and this much longer for each mask in the step.
WAIT_SECONDS = 0.03
WAIT_SECONDS_PER_MASK = 0.0005
MAX_REPLAY = 2048  # A request that resumes with more output than this replays it while sitting out.
_MAX_THREADS = 16  # For each of the two stages. A job that has overrun keeps its thread a while.


@dataclass
class FilledMasks:
    """What became of a step's masks. All positions are mask indices."""

    errors: dict[int, str] = field(default_factory=dict)
    late: list[int] = field(default_factory=list)
    """The first mask of each request that has to sit out. Its masks hold rubbish."""
    moved: np.ndarray | None = None
    """If set, the masks are here, and a job that overran may write to the old array at any time."""


class Grammars:
    """Holds the `Constraint` of each row that has one. Only the steps' thread calls it."""

    def __init__(self, compiler: GrammarCompiler) -> None:
        self.slow = SlowMasks(compiler)
        self.wait_seconds = WAIT_SECONDS
        self._compiler = compiler
        self._executor = LLExecutor(LANES)
        self._step_threads = ThreadPoolExecutor(_MAX_THREADS, "masks")
        self._grammar_threads = ThreadPoolExecutor(_MAX_THREADS, "masks-by-grammar")
        self._by_row: dict[int, Constraint] = {}
        self._overrunning: list[Future[dict[int, str]]] = []  # Stopped jobs that may still run.
        self._average_seconds = 0.0  # The first stage's time, over about the last ten steps.

    def admit(self, admission: Admission) -> None:
        """Sets up a row for a new or resumed request, in place of the row's previous state."""
        row, sampling = admission.row, admission.sampling
        self._by_row.pop(row, None)
        if sampling.grammar or sampling.thinking:
            output = admission.tokens[admission.prompt_length :]
            constraint = self.slow.take(admission.key)
            if constraint is None or constraint.output != output:
                constraint = Constraint(admission.key, row, sampling, output)
                constraint.cost.slow = len(output) > MAX_REPLAY
            constraint.row = row
            self._by_row[row] = constraint

    def constraints(self, sample_rows: Sequence[int]) -> dict[int, Constraint]:
        """Returns the constraints of the rows that have one, keyed by index in `sample_rows`."""
        by_row = self._by_row
        return {sample: by_row[row] for sample, row in enumerate(sample_rows) if row in by_row}

    def fill_masks(
        self, constraints: dict[int, Constraint], drafts: dict[int, int], masks: np.ndarray
    ) -> FilledMasks:
        """Fills a step's masks, which are laid out as for a `MaskJob`.

        If any are late or have moved, the rows' constraints have changed, so ask for them again.
        """
        stuck = self.slow.stuck_grammars(self.wait_seconds)  # A mask would wait for their lexers.
        apart = {
            index: each
            for index, each in constraints.items()
            if each.cost.slow or each.mask is not None or (stuck and each.sampling.grammar in stuck)
        }
        if apart:
            constraints = {index: each for index, each in constraints.items() if index not in apart}
        filled = FilledMasks()
        if constraints:
            apart |= self._fill_in_time(constraints, drafts, masks, filled)
        masks = masks if filled.moved is None else filled.moved
        for index, constraint in apart.items():
            if constraint.mask is None:
                filled.late.append(index)
                del self._by_row[constraint.row]
                self.slow.add(constraint, masks.shape[1])
            else:  # The request returns as a prefill, so it has no drafts.
                masks[index], constraint.mask = constraint.mask, None
                if constraint.error is not None:
                    filled.errors[index] = constraint.error
        return filled

    def _fill_in_time(
        self,
        constraints: dict[int, Constraint],
        drafts: dict[int, int],
        masks: np.ndarray,
        filled: FilledMasks,
    ) -> dict[int, Constraint]:
        """Runs the first two stages. Returns the constraints whose masks are still missing."""
        seconds = self.wait_seconds + WAIT_SECONDS_PER_MASK * len(masks)
        job = MaskJob(self._compiler, constraints, drafts, masks, self._executor)
        self._overrunning = [each for each in self._overrunning if not each.done()]
        job.lexers_are_free = self.slow.idle and not self._overrunning
        if self._average_seconds > QUICK_SECONDS:
            job.timed = random.choice(list(constraints))
        start = time.monotonic()
        missing = self._run([job], self._step_threads, seconds, filled)
        self._average_seconds += (time.monotonic() - start - self._average_seconds) / 10
        if not missing:
            return missing
        self._executor = LLExecutor(LANES)  # The old one's threads are still busy.
        filled.moved = masks = np.zeros_like(masks)
        by_grammar: defaultdict[str | None, dict[int, Constraint]] = defaultdict(dict)
        for index, constraint in missing.items():
            by_grammar[constraint.sampling.grammar][index] = constraint
        jobs = [MaskJob(self._compiler, each, drafts, masks) for each in by_grammar.values()]
        return self._run(jobs, self._grammar_threads, seconds, filled)

    def _run(
        self, jobs: list[MaskJob], threads: ThreadPoolExecutor, seconds: float, filled: FilledMasks
    ) -> dict[int, Constraint]:
        """Runs the jobs for up to `seconds`. Returns new constraints for those that overran."""
        futures = [threads.submit(job.run) for job in jobs]
        done, _ = wait(futures, seconds)
        missing = {}
        for job, future in zip(jobs, futures, strict=True):
            if future in done:
                filled.errors |= future.result()
                for constraint in job.unconstrained:
                    if self._by_row.get(constraint.row) is constraint:  # It is not a draft's fork.
                        del self._by_row[constraint.row]
            else:
                job.stop()
                self._overrunning.append(future)
                for index, constraint in job.constraints.items():
                    missing[index] = self._by_row[constraint.row] = constraint.restored()
        return missing
