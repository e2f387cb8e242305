"""Pauses and resumes an engine, and puts it to sleep and wakes it, for the routes and the library.

A sleep is a pause that also frees memory. The two are separate holds, so that no `resume` can start
steps on memory that is gone. Memory counts as freed from just before the workers are asked to free
it, and as back only once all of them have it, so a failure in between leaves the engine asleep.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping
from typing import Literal

from msgspec.structs import replace

from headrace.config.flags import flag_name
from headrace.config.server_config import ServerConfig
from headrace.errors import ControlError, InvalidRequestError
from headrace.frontend.engine.control import ControlChannel
from headrace.frontend.engine.recovery import Listener, OpenRequest
from headrace.frontend.engine.replica import Replica
from headrace.ipc.client_messages import PauseMode, WakeTag
from headrace.ipc.control_messages import Residency

logger = logging.getLogger(__name__)

State = Literal["running", "paused", "sleeping"]

_AWAKE = Residency("device", kv_cache=True)
_PAUSE, _SLEEP = "pause", "sleep"  # The names of the two holds.


class Pausing:
    """Holds what the callers have asked for. Each public coroutine is one control operation."""

    def __init__(
        self,
        control: ControlChannel,
        open_requests: Mapping[int, OpenRequest],
        unsent: Collection[Listener],
        reset_cache: Callable[[bool], Awaitable[None]],
    ) -> None:
        self.refuses = False
        """Whether the pause refuses new calls. If not, they wait for its end."""
        self.keeps_cache = False
        """Whether a caller has paused, and has asked for the KV cache to be left as it is."""
        self.residency = _AWAKE
        self.on_weights_discarded: Callable[[], Awaitable[None]] | None = None
        """This runs in a wake from level 2. It must load the weights again, or else set a hold.

        Without it, no sleep discards the weights.
        """
        self._control, self._reset_cache = control, reset_cache
        self._open, self._unsent = open_requests, unsent
        self._was_put_to_sleep = False  # At level 0 no memory shows it.
        self._behind: set[Replica] = set()  # Those that came up while the weights were away.

    @property
    def state(self) -> State:
        if self._was_put_to_sleep or self.residency != _AWAKE:
            return "sleeping"
        return "paused" if self._control.holds else "running"

    @property
    def weights_awake(self) -> bool:
        return self.residency.weights == "device"

    @property
    def _is_idle(self) -> bool:
        return not (self._open or self._unsent)

    def abort_all(self) -> None:
        """Ends every open call with its tokens so far, and the finish reason "abort"."""
        for listener in {*self._unsent, *(entry.listener for entry in self._open.values())}:
            listener.cancel()

    async def pause(self, mode: PauseMode, clear_cache: bool, may_refuse: bool = True) -> None:
        """Stops the steps. With `may_refuse`, the modes that end requests also refuse new ones."""
        await self._control.serially(lambda: self._pause(mode, clear_cache, may_refuse))

    async def resume(self) -> None:
        """Ends a pause. An engine that is asleep goes on once it has been woken."""

        async def resume() -> None:
            holds = self._control.holds
            if reasons := [holds[name] for name in holds if name not in (_PAUSE, _SLEEP)]:
                raise InvalidRequestError(
                    f"the server stays paused: {'; '.join(reasons)}", code="cannot_resume"
                )
            self._end_pause()

        await self._control.serially(resume)

    async def reset_cache(self, recompute: bool) -> None:
        await self._control.serially(lambda: self._reset_cache(recompute))

    async def sleep(self, level: int, mode: PauseMode) -> None:
        """Pauses. Level 1 then moves the weights to the host, and level 2 discards them."""

        async def sleep() -> None:
            await self._control.all_up()
            await self._pause(mode, clear_cache=level > 0, may_refuse=True)
            self.keeps_cache = False  # Level 0 leaves the cache, but no caller has asked for that.
            self._was_put_to_sleep = True
            if level:
                await self._release(("weights", "kv_cache"), discard=level == 2)

        await self._control.serially(sleep)

    async def release(self, tags: Collection[WakeTag]) -> None:
        """Frees memory as level 1 does, without ending or refusing any request."""

        async def release() -> None:
            await self._control.freeze()
            await self._release(tags, discard=False)

        await self._control.serially(release)

    async def wake(self, tags: Collection[WakeTag], resume: bool = True) -> None:
        """Takes memory back. With `resume`, having all of it also ends any pause."""

        async def wake() -> None:
            wanted = Residency(
                "device" if "weights" in tags else self.residency.weights,
                self.residency.kv_cache or "kv_cache" in tags,
            )
            if wanted != self.residency:
                await self._reclaim(wanted)
            if self.residency == _AWAKE:
                self._control.holds.pop(_SLEEP, None)
                self._was_put_to_sleep = False
                if resume:
                    self._end_pause()

        await self._control.serially(wake)

    async def _pause(self, mode: PauseMode, clear_cache: bool, may_refuse: bool) -> None:
        control = self._control
        if mode == "wait" and control.holds and not self._is_idle:
            raise InvalidRequestError(
                "the server is paused, so its requests would never finish; resume it first, or "
                "use the mode abort or keep",
                "mode",
            )
        self.refuses = may_refuse and mode != "keep"
        if mode == "wait":
            await control.until(lambda: self._is_idle or bool(control.holds))
        control.holds[_PAUSE] = "a caller has paused it"
        self.keeps_cache = not clear_cache
        await control.settle()  # The steps in flight deliver their tokens before this returns.
        if mode == "abort":
            self.abort_all()
        if clear_cache:
            await self._reset_cache(True)

    def _end_pause(self) -> None:
        self._control.holds.pop(_PAUSE, None)
        self.refuses = self.keeps_cache = self._was_put_to_sleep = False

    async def _release(self, tags: Collection[WakeTag], discard: bool) -> None:
        weights = self.residency.weights
        if "weights" in tags and weights != "discarded":
            weights = "discarded" if discard and self.on_weights_discarded else "host"
        if "kv_cache" in tags:
            await self._reset_cache(True)
        self.residency = Residency(weights, self.residency.kv_cache and "kv_cache" not in tags)
        if self.residency != _AWAKE:
            self._control.holds[_SLEEP] = "it is asleep"
            if self._restore not in self._control.restorers:
                self._control.restorers.append(self._restore)
            await self._control.run(self.residency)

    async def _reclaim(self, wanted: Residency) -> None:
        await self._control.all_up()
        await self._control.run(wanted)
        before, self.residency = self.residency, wanted
        if before.weights == wanted.weights:
            return
        try:
            behind, self._behind = self._behind, set()
            await self._control.restore_again(behind)
            if before.weights == "discarded" and self.on_weights_discarded:
                await self.on_weights_discarded()
        except Exception:
            self.residency = replace(wanted, weights=before.weights)
            raise

    async def _restore(self, replica: Replica) -> None:
        """Puts a replica that has come back to sleep, as a new worker starts awake."""
        if not self.weights_awake:
            self._behind.add(replica)
        if self.residency != _AWAKE:
            try:
                await self._control.run(self.residency, [replica])
            except ControlError as error:  # It only keeps its memory, and can still be woken.
                logger.warning("a new worker could not be put to sleep: %s", error)


def require_sleep_mode(config: ServerConfig) -> None:
    """Refuses a sleep unless the workers have their memory in regions that they can free."""
    if not config.may_sleep:
        flag = flag_name("enable_sleep_mode")
        raise InvalidRequestError(f"sleep needs a server that was started with {flag}")


async def on_all(operations: Iterable[Awaitable[None]]) -> None:
    """Runs several models' operations at once, and raises the first error after all have ended."""
    for outcome in await asyncio.gather(*operations, return_exceptions=True):
        if outcome is not None:
            raise outcome
