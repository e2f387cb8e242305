"""Runs control commands on all replicas, and keeps the state that they set through any restart.

An operation, such as a pause or a weight update, is a coroutine that `serially` runs. Operations
take turns, and none is cancelled when its caller leaves. The engine is paused for as long as it has
a hold, each of which has a reason. A replica that comes back gets no requests until any `restorers`
have run on it, and it has been paused if the others are.
"""

import asyncio
import itertools
import logging
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import suppress
from typing import TypeVar

from headrace.errors import ControlError, HeadraceError, InvalidRequestError, ServerUnavailableError
from headrace.frontend.engine.replica import Replica
from headrace.ipc.control_messages import Command, Control, ControlDone, Pause, Resume

logger = logging.getLogger(__name__)

T = TypeVar("T")

# An operation waits this long for a replica that is being replaced.
REPLICA_WAIT_SECONDS = 120
_POLL_SECONDS = 0.01


class ControlChannel:
    """The frontend's one way to run a command. Its coroutines are for use inside `serially`."""

    def __init__(self, replicas: Sequence[Replica], on_restored: Callable[[Replica], None]) -> None:
        self.holds: dict[str, str] = {}
        """Why the engine is paused, by the name of each hold. Set one only inside an operation.

        The replicas are paused or resumed to match when that operation ends.
        """
        self.restorers: list[Callable[[Replica], Awaitable[None]]] = []
        """These run in order on a replica whose worker, scheduler or both are new.

        One that cannot restore its state must set a hold. If the replica is lost again meanwhile,
        it just lets `ServerUnavailableError` pass.
        """
        self.outage: str | None = None
        """Why no replica will come back soon, if the server goes on without this model."""
        self._replicas = replicas
        self._on_restored = on_restored
        self._lock = asyncio.Lock()
        self._ids = itertools.count(1)
        self._tasks: set[asyncio.Task[object]] = set()  # The event loop holds tasks only weakly.
        self._paused: set[Replica] = set()
        self._frozen = False  # Whether the current operation has called `freeze`.
        self._in_use = False

    async def serially(self, operation: Callable[[], Awaitable[T]]) -> T:
        """Runs an operation in its turn and to its end, even if the caller is cancelled."""
        return await asyncio.shield(self._start(operation))

    async def run(
        self,
        command: Command,
        replicas: Sequence[Replica] | None = None,
        timeout: float | None = None,
    ) -> None:
        """Returns once every rank of these replicas, or of all, has done the command.

        It raises only when none is still at work: `ServerUnavailableError` if a replica is down or
        is lost meanwhile, `InvalidRequestError` if every failure is a refusal, and `ControlError`
        otherwise. The ranks that did not fail have then done the command.
        """
        if replicas is None:
            replicas = self._replicas
            if down := [each for each in replicas if not each.connected or each.restoring]:
                raise self._lost(down[0])
        control = Control(next(self._ids), command, timeout)
        answers = await asyncio.gather(*[replica.control(control) for replica in replicas])
        self._check(dict(zip(replicas, answers, strict=True)))

    async def run_where_up(self, command: Command) -> None:
        """Runs a command that a new scheduler does not need, so that a lost replica is no error."""
        with suppress(ServerUnavailableError):
            await self.run(command, self._up())

    async def freeze(self) -> None:
        """Waits for every replica to be up, and pauses them all until the operation ends."""
        await self.all_up()
        self._frozen = True
        await self._pause(self._replicas)

    async def all_up(self) -> None:
        """Waits until every replica is up and restored, or raises `ServerUnavailableError`."""
        loop = asyncio.get_running_loop()
        deadline = loop.time() + REPLICA_WAIT_SECONDS
        await self.until(
            lambda: self._up() == [*self._replicas] or bool(self.outage) or loop.time() > deadline
        )
        if self.outage:
            raise ServerUnavailableError(self.outage)
        if down := [replica for replica in self._replicas if replica not in self._up()]:
            raise self._lost(down[0])

    async def until(self, condition: Callable[[], bool]) -> None:
        """Waits for a condition. Meanwhile it restores the replicas that come back."""
        while not condition():
            await asyncio.sleep(_POLL_SECONDS)
            await self._restore_all()

    async def restore_again(self, replicas: Iterable[Replica]) -> None:
        """Runs the `restorers` once more on these replicas, for those that had to skip them."""
        for replica in replicas:
            replica.restoring = True
        await self._restore_all()

    async def settle(self) -> None:
        """Pauses or resumes the replicas that are up, as `holds` says. Every operation ends so."""
        with suppress(ServerUnavailableError):  # A lost replica will be restored.
            if self.holds or self._frozen:
                await self._pause(self._up())
            elif paused := [replica for replica in self._up() if replica in self._paused]:
                self._paused.clear()
                await self.run(Resume(), paused)

    def replica_came_up(self, replica: Replica) -> None:
        """Starts restoring a replica whose new scheduler has answered, if it may need that."""
        self._paused.discard(replica)
        is_replacement = replica.info is not None and any(replica.info.restarts.values())
        if self._in_use or (is_replacement and self.restorers):
            replica.restoring = True
            self._start(self._restore_all)

    def _up(self) -> list[Replica]:
        return [each for each in self._replicas if each.connected and not each.restoring]

    def _start(self, operation: Callable[[], Awaitable[T]]) -> asyncio.Task[T]:
        async def in_turn() -> T:
            async with self._lock:
                self._in_use = True
                try:
                    await self._restore_all()
                    return await operation()
                finally:
                    self._frozen = False
                    await self.settle()

        def forget(task: asyncio.Task[T]) -> None:
            self._tasks.discard(task)
            if not task.cancelled() and (error := task.exception()):  # Its caller may have left.
                logger.warning("a control operation has failed: %s", error)

        self._tasks.add(task := asyncio.create_task(in_turn()))
        task.add_done_callback(forget)
        return task

    async def _pause(self, replicas: Sequence[Replica]) -> None:
        running = [replica for replica in replicas if replica not in self._paused]
        self._paused.update(running)
        await self.run(Pause(), running)

    async def _restore_all(self) -> None:
        for replica in self._replicas:
            if replica.connected and replica.restoring:
                with suppress(ServerUnavailableError):  # It will come up again.
                    await self._restore(replica)

    async def _restore(self, replica: Replica) -> None:
        info = replica.info
        for restore in self.restorers:
            await restore(replica)
        if self.holds or self._frozen:
            await self._pause([replica])
        if replica.info is info:  # Or it was replaced again, between two of those commands.
            replica.restoring = False
            self._on_restored(replica)

    def _check(self, answers: dict[Replica, ControlDone | None]) -> None:
        """Raises the error that `run` describes, unless every rank has succeeded."""
        errors: list[HeadraceError] = []
        for replica, answer in answers.items():
            if answer is None:
                raise self._lost(replica)
            for rank, failure in sorted(answer.failures.items()):
                where = f"rank {rank} of replica {replica.number}"
                errors.append(
                    InvalidRequestError(failure.message)
                    if failure.refused
                    else ControlError(f"{where} has failed: {failure.message}")
                )
        if errors:
            raise next((each for each in errors if isinstance(each, ControlError)), errors[0])

    def _lost(self, replica: Replica) -> ServerUnavailableError:
        name = f"replica {replica.number}" if len(self._replicas) > 1 else "the engine"
        return ServerUnavailableError(
            f"{name} has lost its worker or scheduler, so the command was not done everywhere; "
            "send it again"
        )
