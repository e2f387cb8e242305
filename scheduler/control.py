"""Does the frontends' control commands in order, each while no step or copy is in flight.

`Scheduler` owns a `ControlQueue`, and plans no step while it is `halted`. A command that needs the
worker is answered when the last rank has answered.
"""

from collections import deque
from dataclasses import dataclass, field
from itertools import count

from headrace.ipc.control_messages import (
    ConfirmAdapter,
    Control,
    ControlDone,
    Failure,
    KeepOnlyKv,
    Pause,
    RankCommand,
    RankControl,
    RankDone,
    ResetCache,
    Resume,
)
from headrace.scheduler.planner import Planner


@dataclass(slots=True)
class _Sent:
    """A command that some ranks have yet to answer."""

    frontend: bytes
    control: Control
    ranks: int
    failures: dict[int, Failure] = field(default_factory=dict)


class ControlQueue:
    """Holds the commands that are not done, and whether the replica is paused."""

    def __init__(self, planner: Planner, ranks: int, first_number: int) -> None:
        self.halted = False
        """Whether the replica is paused, or some command needs the steps to stop."""
        self._planner, self._ranks, self._numbers = planner, ranks, count(first_number)
        self._paused = False
        self._queue: deque[tuple[bytes, Control]] = deque()
        self._sent: dict[int, _Sent] = {}
        self._running: int | None = None  # The number of the sent command that the queue waits for.
        self._to_worker: list[RankControl] = []
        self._answers: list[tuple[bytes, ControlDone]] = []

    @property
    def has_work(self) -> bool:
        """Whether `advance` may have something to return."""
        return bool(self._queue or self._to_worker or self._answers or self._running is not None)

    @property
    def running(self) -> Control | None:
        """The command that the worker is doing in place of steps, if there is one."""
        return None if self._running is None else self._sent[self._running].control

    def add(self, frontend: bytes, control: Control) -> None:
        if isinstance(control.command, ConfirmAdapter):
            self._send(frontend, control, control.command)
        else:
            self._queue.append((frontend, control))
            self.halted = True

    def rank_done(self, answer: RankDone) -> None:
        if (sent := self._sent.get(answer.number)) is None:
            return  # The previous scheduler asked for it.
        if answer.failure:
            sent.failures[answer.rank] = answer.failure
        sent.ranks -= 1
        if not sent.ranks:
            del self._sent[answer.number]
            self._answers.append((sent.frontend, ControlDone(sent.control.id, sent.failures)))
            if answer.number == self._running:
                self._running = None

    def advance(self) -> tuple[list[RankControl], list[tuple[bytes, ControlDone]]]:
        """Starts the commands that can start. Returns what to send the worker and the frontends."""
        is_quiet = not (self._planner.in_flight or self._planner.cache.host.copies)
        while is_quiet and self._queue and self._running is None:
            self._start(*self._queue.popleft())
        self.halted = self._paused or bool(self._queue) or self._running is not None
        messages = self._to_worker, self._answers
        self._to_worker, self._answers = [], []
        return messages

    def _start(self, frontend: bytes, control: Control) -> None:
        match control.command:
            case Pause():
                self._paused = True
            case Resume():
                self._paused = False
            case ResetCache(recompute):
                self._planner.reset_cache(recompute)
            case KeepOnlyKv():
                self._planner.keep_only_kv()
            case command:
                self._running = self._send(frontend, control, command)
                return
        self._answers.append((frontend, ControlDone(control.id)))

    def _send(self, frontend: bytes, control: Control, command: RankCommand) -> int:
        number = next(self._numbers)
        self._sent[number] = _Sent(frontend, control, self._ranks)
        self._to_worker.append(RankControl(number, command))
        return number
