"""Runs the launcher's loop, which gives each model's `Supervisor` its turn.

A model that cannot be restarted for now stops the server only if no other model is up. Otherwise
the frontends are told, so that its requests fail and do not wait.
"""

import math
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

import msgspec
import zmq
from msgspec.structs import replace

from headrace.errors import StartupError
from headrace.ipc.launcher_messages import Outage, ProcessConfig
from headrace.ipc.process import make_lossless
from headrace.ipc.scheduler_messages import EngineInfo
from headrace.launcher.children import LocalGroup
from headrace.launcher.models.processes import ModelProcesses
from headrace.launcher.supervisor import Supervisor

_POLL_MILLISECONDS = 200
_EXIT_SECONDS = 3.0  # For the frontends to exit, after --shutdown-timeout has run out.


class Supervision:
    """The supervisors of all models, with the sockets on which their children report."""

    def __init__(
        self, stack: ExitStack, models: list[ModelProcesses], configs: list[ProcessConfig]
    ) -> None:
        """Sends every child its configuration, upon which the models begin to load."""
        frontends = models[0].groups["frontend", 0]
        assert isinstance(frontends, LocalGroup)
        self._frontends = frontends
        self._shutdown_seconds = configs[0].config.shutdown_timeout
        self._stop_deadline = math.inf
        context = stack.enter_context(zmq.Context())
        self._reports = [stack.enter_context(context.socket(zmq.PULL)) for _ in models]
        self._poller = zmq.Poller()
        for reports, config in zip(self._reports, configs, strict=True):
            reports.bind(config.report_address)
            self._poller.register(reports, zmq.POLLIN)
        self._notices = [_OutageNotices(stack, context, config) for config in configs]
        configs = [replace(configs[0], other_models=configs[1:]), *configs[1:]]
        self._supervisors = [
            Supervisor(model.groups, model.spawn, config, partial(self._is_another_up, index))
            for index, (model, config) in enumerate(zip(models, configs, strict=True))
        ]

    @property
    def has_served(self) -> bool:
        """Whether start-up is over for every model."""
        return all(supervisor.has_served for supervisor in self._supervisors)

    @property
    def draining(self) -> bool:
        return self._stop_deadline < math.inf

    def drain(self) -> None:
        """Makes `run` drain the frontends and return. A signal handler may call this."""
        self._stop_deadline = time.monotonic() + self._shutdown_seconds + _EXIT_SECONDS

    def run(self, on_ready: Callable[[list[EngineInfo]], None]) -> None:
        """Supervises until a drain ends, and calls `on_ready` once, when start-up is over.

        Raises StartupError if the server cannot go on. The frontends are then told the cause.
        """
        engines: dict[int, EngineInfo] = {}

        def note_ready(index: int, engine: EngineInfo) -> None:
            engines[index] = engine
            if self.has_served:
                on_ready([engines[each] for each in sorted(engines)])

        try:
            while time.monotonic() < self._stop_deadline and not self._frontends.drained:
                if self.draining:
                    self._frontends.drain()
                self._poller.poll(_POLL_MILLISECONDS)
                for index, supervisor in enumerate(self._supervisors):
                    supervisor.check(self._reports[index], partial(note_ready, index))
                    self._notices[index].update(supervisor.outage)
        except StartupError as error:
            self._frontends.explain_stop(str(error))
            raise

    def _is_another_up(self, index: int) -> bool:
        """Whether start-up is over, and another model serves or is in an ordinary restart."""
        others = self._supervisors[:index] + self._supervisors[index + 1 :]
        return self.has_served and any(other.outage is None for other in others)


class _OutageNotices:
    """Tells every frontend when one model's outage begins and ends."""

    def __init__(
        self, stack: ExitStack, context: zmq.Context[zmq.Socket[bytes]], config: ProcessConfig
    ) -> None:
        self._told: str | None = None
        self._sockets = []
        for frontend in range(config.config.api_server_count if config.label else 0):
            socket = stack.enter_context(context.socket(zmq.PUSH))
            make_lossless(socket)
            socket.connect(config.outage_address(frontend))
            self._sockets.append(socket)

    def update(self, reason: str | None) -> None:
        if reason != self._told:
            self._told = reason
            for socket in self._sockets:
                socket.send(msgspec.msgpack.encode(Outage(reason)))
