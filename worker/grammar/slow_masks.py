"""Computes the next mask of each request that sits out, on threads of a low priority.

Grammars take turns, one mask at a time, and each uses at most one thread. Among the requests of one
grammar the oldest goes first. A call with many choices therefore costs other grammars no more than
a call with one, and its first choice soon shows whether it fits the budget.
"""

import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import CancelledError, ThreadPoolExecutor
from dataclasses import dataclass, field

import numpy as np

from headrace.worker.grammar.compiler import LANES, GrammarCompiler
from headrace.worker.grammar.constraint import Constraint
from headrace.worker.grammar.mask_job import MaskJob

# A request fails once its timed masks have taken this much CPU time, and this much for each token.
BUDGET_SECONDS = 2.0
BUDGET_SECONDS_PER_TOKEN = 0.05
_NICENESS = 5


@dataclass
class _Entry:
    constraint: Constraint
    job: MaskJob
    masks: np.ndarray
    done: bool = False
    notify: Callable[[], None] | None = None


@dataclass
class _Queue:
    """The work for one grammar, which lasts as long as any of its masks has yet to finish."""

    waiting: dict[int, _Entry] = field(default_factory=dict)
    """The masks that have yet to begin, by key."""
    began: float | None = None
    """When the mask that is being computed began, if there is one."""
    last_was_slow: bool = False


class SlowMasks:
    """Keeps the constraint of each request that sits out, until it returns or is abandoned."""

    def __init__(self, compiler: GrammarCompiler) -> None:
        self._queues: dict[str | None, _Queue] = {}  # By grammar.
        self._compiler = compiler
        self._entries: dict[int, _Entry] = {}  # By key.
        self._lock = threading.Lock()
        # On Linux a priority belongs to one thread.
        priority = (os.PRIO_PROCESS, 0, os.getpriority(os.PRIO_PROCESS, 0) + _NICENESS)
        self._threads = ThreadPoolExecutor(LANES, "slow-masks", os.setpriority, priority)

    def add(self, constraint: Constraint, words: int) -> None:
        """Takes the constraint, and queues its next mask, which has this many words."""
        masks, grammar = np.empty((1, words), np.int32), constraint.sampling.grammar
        entry = _Entry(constraint, MaskJob(self._compiler, {0: constraint}, {}, masks), masks)
        entry.job.timed = 0
        self._entries[constraint.key] = entry
        with self._lock:
            if grammar not in self._queues:
                self._queues[grammar] = _Queue()
                self._threads.submit(self._take_turn, grammar)
            self._queues[grammar].waiting[constraint.key] = entry

    @property
    def idle(self) -> bool:
        return not self._queues

    def stuck_grammars(self, seconds: float) -> set[str]:
        """Returns the grammars whose running mask has taken that long, or follows a slow one."""
        since = time.monotonic() - seconds
        with self._lock:
            return {
                grammar
                for grammar, queue in self._queues.items()
                if grammar and queue.began and (queue.last_was_slow or queue.began < since)
            }

    def when_ready(self, key: int, notify: Callable[[], None]) -> None:
        """Calls `notify`, on any thread, once the request's mask is ready."""
        with self._lock:
            if (entry := self._entries.get(key)) and not entry.done:
                entry.notify = notify
                return
        notify()

    def take(self, key: int) -> Constraint | None:
        """Forgets a request. Returns its constraint if the mask is ready, or else stops on it."""
        if (entry := self._entries.pop(key, None)) is None:
            return None
        with self._lock:
            entry.job.stop()
            entry.notify = None
            if queue := self._queues.get(entry.constraint.sampling.grammar):
                queue.waiting.pop(key, None)
            return entry.constraint if entry.done else None

    def clear(self) -> None:
        for key in list(self._entries):
            self.take(key)

    def _take_turn(self, grammar: str | None) -> None:
        """Computes one of the grammar's masks, and then goes behind the other grammars."""
        with self._lock:
            queue = self._queues[grammar]
            if not queue.waiting:
                del self._queues[grammar]
                return
            entry = queue.waiting.pop(min(queue.waiting))
            queue.began = time.monotonic()
        self._compute(entry)
        with self._lock:
            queue.began, queue.last_was_slow = None, entry.constraint.cost.slow
            if queue.waiting:
                self._threads.submit(self._take_turn, grammar)
            else:
                del self._queues[grammar]
            entry.done = True
        if notify := entry.notify:
            notify()

    def _compute(self, entry: _Entry) -> None:
        """Gives the constraint its mask or an error, and charges it for the time."""
        constraint, seconds_before = entry.constraint, entry.constraint.cost.seconds
        constraint.cost.slow = False  # A mask inside a think block is not timed.
        try:
            constraint.error = entry.job.run().get(0)
        except CancelledError:
            return
        except Exception as failure:  # The request waits for this thread, so it must get an answer.
            constraint.error = repr(failure)
        constraint.mask = entry.masks[0]
        if constraint.cost.slow and (grammar := constraint.sampling.grammar):
            self._compiler.record_slow_mask(grammar, constraint.cost.seconds - seconds_before)
        budget = BUDGET_SECONDS + BUDGET_SECONDS_PER_TOKEN * len(constraint.output)
        if constraint.error is None and constraint.cost.seconds > budget:
            constraint.error = (
                f"its token masks take more CPU time than a reply's budget of {BUDGET_SECONDS:g} s "
                f"and {1000 * BUDGET_SECONDS_PER_TOKEN:g} ms for each token. Make the grammar less "
                "ambiguous, or its repeat counts smaller"
            )
