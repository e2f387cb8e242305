"""Updates one model's weights on all its replicas, names their version, and restores them.

No token is ever sampled from a mix of weights. The engine is paused before the first weight
changes, and stays so until every rank of every replica has a whole update. The same holds from the
moment that a worker comes back without the current weights.
"""

import asyncio
import itertools
import logging
import math
import os
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from headrace.checkpoint.model_config import ModelConfig, read_settings
from headrace.checkpoint.model_files import lacks_tower
from headrace.checkpoint.tensor_names import is_buffer, text_name, tower_name
from headrace.config.server_config import ServerConfig
from headrace.errors import ControlError, HeadraceError, InvalidRequestError, StartupError
from headrace.frontend.engine.client import EngineClient
from headrace.frontend.engine.replica import Replica
from headrace.ipc.control_messages import KeepOnlyKv
from headrace.ipc.weight_messages import (
    TENSOR_TYPES,
    CheckFolder,
    CheckTensors,
    CheckWhole,
    Extras,
    Group,
    JoinGroup,
    LeaveGroup,
    LoadFolder,
    ReceiveTensors,
    RestoreWeights,
    TensorInfo,
)
from headrace.updates.folders import check_settings, is_updatable, stamp_weights

logger = logging.getLogger(__name__)

_HOLD = "weights"
_ALL_EXTRAS: Extras = frozenset({"tower", "buffers"})
_UNTIL = "the server is paused until a whole update succeeds"
# A worker is replaced if a broadcast outlasts its group's timeout by this much, and by a second for
# this many weights. That is for a hang which the group's own timeout does not end.
_GRACE_SECONDS = 30
_SLOWEST_WEIGHTS_PER_SECOND = 10e6


class Options(NamedTuple):
    """What a caller may ask of any update."""

    version: str | None = None
    keep_cache: bool | None = None
    """With None, the cache is kept only during a pause whose caller has asked for that."""
    abort: bool = False
    """Whether to end the open requests first."""


@dataclass
class _Update:
    """An update that has begun. One that is broadcast may come in several buckets."""

    number: int
    needs: Extras
    version: str | None = None
    names: set[str] = field(default_factory=set)
    clears_cache: bool = False
    counted: bool = False


class WeightUpdates:
    """Each public coroutine is one control operation, and returns when all ranks have done it."""

    def __init__(self, engine: EngineClient, model: ModelConfig, config: ServerConfig) -> None:
        self.workers = config.data_parallel_size * config.tensor_parallel_size
        self._ranks = config.tensor_parallel_size
        self._engine, self._control, self._model = engine, engine.control, model
        self._settings = read_settings(Path(model.folder), config.hf_overrides)
        self._overrides = config.hf_overrides
        self._first = LoadFolder(model.folder, stamp_weights(model.folder))  # Workers start on it.
        # What a new worker must load to have the current weights. Those of a broadcast are gone.
        self._source: LoadFolder | None = self._first
        self._changed: Extras = frozenset()  # Those that may differ from a new worker's.
        self._restarts = dict.fromkeys(engine.replicas, 0)  # Those of the worker that was restored.
        self._groups: dict[str, Group] = {}
        self._update: _Update | None = None
        self._numbers = itertools.count(1)
        self._count = 0  # The highest number that a version has had.
        if is_updatable(model):
            engine.weight_version = "0"
            engine.control.restorers.insert(0, self._restore)
            engine.pausing.on_weights_discarded = self._reload

    @property
    def version(self) -> str:
        """The version of the last whole update, or of the weights that the server started on."""
        return self._engine.weight_version or ""

    @property
    def problem(self) -> str | None:
        """Why the workers do not all have that version, if they do not."""
        return self._control.holds.get(_HOLD)

    async def from_folder(self, folder: str | None, options: Options) -> str:
        """Loads a folder, or else the one that the server started on. Returns the new version."""
        folder = os.path.abspath(self._model.folder if folder is None else folder)

        async def update() -> str:
            await self._require_awake()
            stamp, extras = await asyncio.to_thread(self._check_folder, folder)
            # A new worker gets only this folder, so it must have all that has ever changed.
            await self._control.run(CheckFolder(folder, stamp, self._changed))
            load, self._update = LoadFolder(folder, stamp), None
            await self._change(partial(self._load, load), options, extras)
            self._source, self._update = load, None
            return self.version

        return await self._control.serially(update)

    async def from_trainer(self, group: Group, tensors: list[TensorInfo], options: Options) -> str:
        """Joins a group for one broadcast of all the weights. Returns the new version."""
        _check_types(tensors)

        async def receive() -> None:
            await self._receive(group, tensors)
            assert self._update is not None  # It may need more, if a worker was replaced meanwhile.
            await self._control.run(CheckWhole(self._update.number, self._update.needs))

        async def update() -> str:
            await self._require_awake()
            await self._control.run(CheckTensors(tensors, whole=True, needs=self._doubtful))
            await self._join(group)
            try:
                await self._change(receive, options, _extras_among(tensors))
            finally:
                self._update = None
                await self._leave(group.name)
            return self.version

        return await self._control.serially(update)

    async def join(self, group: Group) -> None:
        """Joins a trainer's group, through which `from_bucket` can then receive."""
        await self._control.serially(partial(self._join, group))

    async def leave(self, name: str) -> None:
        await self._control.serially(partial(self._leave, name))

    async def from_bucket(self, name: str, tensors: list[TensorInfo], options: Options) -> None:
        """Receives some of an update's tensors. The update takes effect once all have come.

        A bucket begins another update if it repeats a tensor or names another version.
        """
        _check_types(tensors)

        async def update() -> None:
            await self._control.all_up()
            if (group := self._groups.get(name)) is None:
                raise InvalidRequestError(
                    f"there is no group {name!r}. A group ends when a broadcast fails or a worker "
                    "is replaced; make a new one with /init_weights_update_group",
                    "group_name",
                )
            try:
                await self._require_awake()
                await self._control.run(CheckTensors(tensors, whole=False))
            except InvalidRequestError:
                with suppress(HeadraceError):  # The trainer reads the refusal only after sending.
                    await self._receive(group, tensors, discard=True)
                raise
            names = {text_name(tensor.name) or tensor.name for tensor in tensors}
            earlier = self._update
            versions = {earlier and earlier.version, options.version} - {None}
            if earlier and (earlier.names & names or len(versions) > 1):
                self._update = None
            receive = partial(self._receive, group, tensors)
            await self._change(receive, options, _extras_among(tensors), names)

        await self._control.serially(update)

    @property
    def _doubtful(self) -> Extras:
        """What the next update must not leave out, as it may be lost or half written."""
        return self._changed if self.problem else frozenset()

    async def _require_awake(self) -> None:
        await self._require_ready()
        if not self._engine.pausing.weights_awake:
            raise InvalidRequestError("the weights are asleep; call /wake_up?tags=weights first")

    async def _require_ready(self) -> None:
        """Refuses an update that the model cannot take. It waits for a worker that is starting."""
        if not is_updatable(self._model):
            kind = (
                "is a pooling model" if self._model.pooling else "runs through transformers' code"
            )
            raise InvalidRequestError(
                f"{self._model.model_type} {kind}, so its weights cannot be updated in place; "
                "restart the server on the new weights"
            )
        await self._control.all_up()

    def _check_folder(self, folder: str) -> tuple[str, Extras]:
        """Refuses a folder for another model. Returns the stamp of its weights, and its extras."""
        if not os.path.isdir(folder):
            raise InvalidRequestError(f"there is no folder {folder} on the server's machine")
        stamp = stamp_weights(folder)
        try:
            check_settings(folder, self._settings, self._overrides)
            has_tower = self._model.vision and not lacks_tower(Path(folder))
        except StartupError as error:
            raise InvalidRequestError(str(error)) from None
        return stamp, _ALL_EXTRAS if has_tower else _ALL_EXTRAS - {"tower"}

    async def _change(
        self,
        load: Callable[[], Awaitable[None]],
        options: Options,
        extras: Extras,
        bucket: set[str] | None = None,
    ) -> None:
        """Pauses the engine and loads weights. If they complete the update, it takes effect."""
        control, pausing = self._control, self._engine.pausing
        await control.freeze()
        if options.abort:
            pausing.abort_all()
        update = self._update = self._update or _Update(next(self._numbers), self._doubtful)
        update.version = options.version or update.version
        update.names |= bucket or set()
        keeps_cache = pausing.keeps_cache if options.keep_cache is None else options.keep_cache
        update.clears_cache |= not keeps_cache
        self._source = None
        self._changed |= extras
        control.holds[_HOLD] = "a weight update is under way"
        try:
            await load()
            if bucket is not None and (missing := await self._find_missing(update)):
                control.holds[_HOLD] = f"a weight update is under way, with {missing}"
                return
            if update.clears_cache:
                await self._engine.reset_cache(recompute=True)
            else:
                await control.run_where_up(KeepOnlyKv())
        except HeadraceError as error:
            self._update = None
            control.holds[_HOLD] = f"a weight update has failed halfway ({error}); {_UNTIL}"
            raise ControlError(control.holds[_HOLD]) from None
        self._count += not update.counted
        update.counted = True
        if update.version and update.version.isdecimal():  # Or a later update could get its name.
            self._count = max(self._count, int(update.version))
        self._engine.weight_version = update.version or str(self._count)
        del control.holds[_HOLD]
        logger.info("the weights are now at version %s", self.version)

    async def _load(self, folder: LoadFolder, replicas: list[Replica] | None = None) -> None:
        await self._control.run(replace(folder, needs=self._changed), replicas)

    async def _find_missing(self, update: _Update) -> str | None:
        try:
            await self._control.run(CheckWhole(update.number, update.needs))
        except InvalidRequestError as missing:
            return str(missing)
        return None

    async def _join(self, group: Group) -> None:
        await self._require_ready()
        if group.backend == "nccl" and not self._engine.info.device.startswith("cuda"):
            raise InvalidRequestError("this server runs on a CPU; use the backend gloo", "backend")
        if not 0 < group.rank_offset <= group.world_size - self.workers:
            raise InvalidRequestError(
                f"the trainer is rank 0, and the server's {self.workers} workers do not fit "
                f"from rank_offset {group.rank_offset} on into a world_size of {group.world_size}"
            )
        self._update = None  # Another trainer must not complete what an earlier one began.
        self._groups[group.name] = group
        joins = [
            self._control.run(
                JoinGroup(replace(group, rank_offset=group.rank_offset + index * self._ranks)),
                [replica],
                2 * group.timeout + _GRACE_SECONDS,
            )
            for index, replica in enumerate(self._engine.replicas)
        ]
        if errors := list(filter(None, await asyncio.gather(*joins, return_exceptions=True))):
            await self._leave(group.name)
            raise errors[0]

    async def _leave(self, name: str) -> None:
        self._groups.pop(name, None)
        await self._control.run_where_up(LeaveGroup(name))

    async def _receive(
        self, group: Group, tensors: list[TensorInfo], discard: bool = False
    ) -> None:
        number = self._update.number if self._update and not discard else None
        weights = sum(math.prod(tensor.shape) for tensor in tensors)
        timeout = 2 * group.timeout + _GRACE_SECONDS + weights / _SLOWEST_WEIGHTS_PER_SECOND
        try:
            await self._control.run(ReceiveTensors(group.name, number, tensors), timeout=timeout)
        except HeadraceError:
            await self._leave(group.name)
            raise

    async def _restore(self, replica: Replica) -> None:
        """Gives a new worker the current weights, or else pauses the engine."""
        assert replica.info is not None
        restarts = replica.info.restarts.get("worker", 0)
        if restarts == self._restarts[replica]:
            return  # Only the scheduler is new.
        self._update = None
        for name in list(self._groups):
            await self._leave(name)
        if not self._engine.pausing.weights_awake:
            return  # A wake runs this again.
        if await asyncio.to_thread(stamp_weights, self._first.folder) != self._first.stamp:
            self._changed = _ALL_EXTRAS
        cause = None
        if self._source is None:
            cause = "they came by broadcast"
        elif await asyncio.to_thread(stamp_weights, self._source.folder) != self._source.stamp:
            cause = f"{self._source.folder} has been deleted or overwritten"
        elif self._source is not self._first:
            try:
                await self._load(self._source, [replica])
            except (InvalidRequestError, ControlError) as error:
                cause = str(error)
        self._restarts[replica] = restarts
        if cause:
            self._hold_for_lost_weights("a new worker lacks", cause)

    async def _reload(self) -> None:
        """Has the workers load the weights that a sleep has discarded, or pauses the engine."""
        self._update = None
        try:
            await self._control.run(RestoreWeights())
        except (InvalidRequestError, ControlError) as error:
            self._hold_for_lost_weights("a sleep at level 2 has discarded", str(error))

    def _hold_for_lost_weights(self, event: str, cause: str) -> None:
        problem = f"{event} the weights of version {self.version} ({cause}); {_UNTIL}"
        logger.error("%s", self._control.holds.setdefault(_HOLD, problem))


def _extras_among(tensors: list[TensorInfo]) -> Extras:
    extras: Extras = frozenset()
    if any(tower_name(tensor.name) for tensor in tensors):
        extras |= {"tower"}
    if any(is_buffer(tensor.name) for tensor in tensors):
        extras |= {"buffers"}
    return extras


def _check_types(tensors: list[TensorInfo]) -> None:
    for tensor in tensors:
        if tensor.dtype not in TENSOR_TYPES:
            raise InvalidRequestError(
                f"tensor {tensor.name} is {tensor.dtype}, which is not supported"
            )
