"""Watches the launcher's children, and replaces workers and schedulers that die or hang.

Each model has a supervisor, and the first model's also watches the frontends. Any failure before a
model is first ready, and any failure of a frontend, stops the server. The surviving processes learn
of a replacement through their sockets, so the supervisor knows nothing of requests.
"""

import logging
import signal
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable
from itertools import product

import msgspec
import zmq
from msgspec.structs import replace

from headrace.config.flags import flag_name
from headrace.errors import StartupError
from headrace.ipc.launcher_messages import (
    ChildFailed,
    Downloading,
    ProcessConfig,
    ReplicaReady,
    ToLauncher,
    WorkerLoaded,
)
from headrace.ipc.scheduler_messages import EngineInfo, Role
from headrace.launcher.children import ChildGroup, choose_cause, stop_all
from headrace.updates.folders import is_updatable, stamp_weights

logger = logging.getLogger(__name__)

RESTART_WINDOW_SECONDS = 600  # --max-restarts counts a replica's restarts within this time.
# The time for a replica to serve again once its new worker has loaded. That takes under a second,
# unless a frontend is stalled by a huge request, which can last tens of seconds.
REJOIN_SECONDS = 60
_REPORT_MILLISECONDS = 200  # For the report of a child that has exited to arrive.
_SCHEDULER_START_SECONDS = 15.0  # Far more than a scheduler needs to start.

GroupId = tuple[Role, int]
"""Names a group of children by its role and replica. The frontends count as replica 0's."""


class Supervisor:
    """Tracks which replicas are serving, and restarts their processes within `--max-restarts`."""

    def __init__(
        self,
        groups: dict[GroupId, ChildGroup],
        spawn: Callable[[GroupId], ChildGroup],
        process_config: ProcessConfig,
        is_another_model_up: Callable[[], bool] = lambda: False,
    ) -> None:
        """Configures the started `groups`, and keeps that dict up to date as it replaces them."""
        self.outage: str | None = None
        """Why the model is down, if it is for longer than a restart while other models serve."""
        self._is_another_model_up = is_another_model_up
        self._groups = groups
        self._spawn = spawn
        self._process_config = process_config
        self._config = config = process_config.config
        self._weights = stamp_weights(process_config.model.folder)
        self._device = ""
        self._label = f"{process_config.label}: " if process_config.label else ""

        replicas = range(config.data_parallel_size)
        # The (replica, frontend) pairs whose first `ReplicaReady` has yet to come.
        self._never_ready = set(product(replicas, range(config.api_server_count)))
        # Holds exactly the replicas that are down, each with the time by which it must be up.
        self._ready_deadlines = dict.fromkeys(
            replicas, time.monotonic() + process_config.startup_seconds
        )
        self._downloading: set[int] = set()  # The replicas whose Ray nodes are fetching the model.
        # When a replica's worker or scheduler is replaced, the other survives and must reconnect.
        # This holds, by replica, the survivor's role and the time at which it counts as hung. A
        # replica is here only while its worker has loaded.
        self._rejoin_deadlines: dict[int, tuple[Role, float]] = {}

        self._spawn_times: dict[GroupId, float] = {}  # When each stopped group may start again.
        self._restart_times: defaultdict[int, deque[float]] = defaultdict(deque)  # By replica.
        self._restarts: Counter[GroupId] = Counter()
        for group_id in groups:
            self._configure(group_id)

    @property
    def has_served(self) -> bool:
        """Whether start-up is over: every frontend has reached every replica at least once."""
        return not self._never_ready

    def check(self, reports: zmq.Socket[bytes], on_ready: Callable[[EngineInfo], None]) -> None:
        """Checks every group, reads at most one report, and makes the restarts that are due.

        It calls `on_ready` once, when start-up is over, and raises StartupError if the server
        cannot go on.
        """
        failures = {
            group_id: failure
            for group_id, group in self._groups.items()
            if (failure := group.failure(self._config.frozen_seconds))
        }
        # A child reports its error before it exits. Reading the report second therefore finds the
        # cause of an exit that was seen above.
        if reports.poll(_REPORT_MILLISECONDS if failures else 0):
            report: ToLauncher = msgspec.msgpack.decode(reports.recv(), type=ToLauncher)
            if isinstance(report, ChildFailed):
                group_id = report.role, report.replica
                if report.restarts == self._restarts[group_id]:  # Or it was replaced already.
                    failures[group_id] = choose_cause(report, failures.get(group_id))
            elif isinstance(report, Downloading):
                self._note_downloading(report)
            elif isinstance(report, WorkerLoaded):
                self._note_loaded(report)
            else:
                self._note_ready(report, on_ready)
        for group_id, failure in (self._missed_deadlines() | failures).items():
            if group_id in self._groups:
                self._stop_failed(group_id, failure)
        for group_id, spawn_time in list(self._spawn_times.items()):
            if time.monotonic() >= spawn_time:
                self._respawn(group_id)

    def _note_downloading(self, report: Downloading) -> None:
        if report.restarts != self._restarts["worker", report.replica]:
            return
        if not report.done:
            self._downloading.add(report.replica)
            return
        deadline = time.monotonic() + self._process_config.startup_seconds
        for replica, earlier in self._ready_deadlines.items():
            if self._waits_for_download(replica):
                self._ready_deadlines[replica] = max(earlier, deadline)
        self._downloading.discard(report.replica)

    def _waits_for_download(self, replica: int) -> bool:
        """Whether a replica's deadline is on hold. At first, each waits for all the others."""
        return replica in self._downloading if self.has_served else bool(self._downloading)

    def _note_loaded(self, report: WorkerLoaded) -> None:
        replica = report.replica
        is_current = report.restarts == self._restarts["worker", replica]
        # The report can be overtaken by the `ReplicaReady` that it leads to.
        if self.has_served and is_current and replica in self._ready_deadlines:
            # The scheduler may itself be waiting for --max-restarts to let it start.
            start = max(time.monotonic(), self._spawn_times.get(("scheduler", replica), 0))
            self._rejoin_deadlines[replica] = "scheduler", start + REJOIN_SECONDS

    def _note_ready(self, report: ReplicaReady, on_ready: Callable[[EngineInfo], None]) -> None:
        restarts = report.engine.restarts.items()
        if any(count != self._restarts[role, report.replica] for role, count in restarts):
            return  # The report is about a process that has been replaced since.
        self._device = report.engine.device
        self._rejoin_deadlines.pop(report.replica, None)
        if self.has_served:
            if self._ready_deadlines.pop(report.replica, None):
                self.outage = None
                logger.info("%sserving again", self._log_prefix(report.replica))
            return
        self._never_ready.discard((report.replica, report.frontend))
        if self.has_served:
            self._ready_deadlines.clear()
            on_ready(report.engine)

    def _missed_deadlines(self) -> dict[GroupId, str]:
        """Returns the groups that are late, each with the failure to log.

        A replica that is not ready in time stops the server only if nothing else is up. Otherwise
        it keeps trying, since it may be waiting for a Ray node to come back.
        """
        now = time.monotonic()
        failures: dict[GroupId, str] = {}
        for replica, deadline in self._ready_deadlines.items():
            if now > deadline and not self._waits_for_download(replica):
                failure = (
                    f"the server was not ready after {self._process_config.startup_seconds:g} s; "
                    "if the model is just slow to load, raise HEADRACE_STARTUP_TIMEOUT"
                )
                if not self._is_another_up(replica):
                    self._begin_outage(self._label + failure)
                failures["worker", replica] = failure
        for replica, (survivor, deadline) in self._rejoin_deadlines.items():
            if now > deadline and survivor == "worker":
                failures["worker", replica] = "the worker does not answer"
            elif now > deadline:
                failures["scheduler", replica] = (
                    f"the scheduler is not serving {REJOIN_SECONDS} s after its new worker loaded"
                )
        return failures

    def _stop_failed(self, group_id: GroupId, failure: str) -> None:
        """Kills a failed group and schedules its replacement, or raises if the server must stop."""
        role, replica = group_id
        if role == "frontend":
            raise StartupError(failure)
        failure = self._log_prefix(replica) + failure
        if not (self.has_served and self._config.max_restarts):
            return self._give_up(failure)
        delay = self._restart_delay(replica)
        if delay and not self._is_another_up(replica):
            self._begin_outage(
                f"{failure}, and {flag_name('max_restarts')} allows no more than "
                f"{self._config.max_restarts} restarts in {RESTART_WINDOW_SECONDS // 60} minutes"
            )
        if role == "worker" and self._would_load_other_weights():
            return self._give_up(
                f"{failure}, and the weights on disk are no longer those it served"
            )
        logger.warning("%s; starting another%s", failure, f" in {delay:.0f} s" if delay else "")

        spawn_time = time.monotonic() + delay
        self._groups[group_id].signal(signal.SIGKILL)
        stop_all([self._groups.pop(group_id)])
        self._restarts[group_id] += 1
        self._spawn_times[group_id] = spawn_time
        if role == "worker":
            self._downloading.discard(replica)
        was_rejoining = self._rejoin_deadlines.pop(replica, None) is not None
        startup_begins = spawn_time
        if role == "scheduler" and (was_rejoining or replica not in self._ready_deadlines):
            # The worker notices its new scheduler only after the step that it is running.
            startup_begins += self._config.step_seconds(self._device) + _SCHEDULER_START_SECONDS
            self._rejoin_deadlines[replica] = "worker", startup_begins
        self._ready_deadlines[replica] = startup_begins + self._process_config.startup_seconds

    def _begin_outage(self, reason: str) -> None:
        """Lets the server go on while this model is down, or raises if no other model is up."""
        if not (self.has_served and self._is_another_model_up()):
            raise StartupError(reason)
        self.outage = reason.removeprefix(self._label)

    def _give_up(self, reason: str) -> None:
        """Begins an outage that never ends, and stops the model's remaining processes."""
        self._begin_outage(reason)
        logger.error("%s; the server goes on without this model", reason)
        stop_all([self._groups.pop(id) for id in list(self._groups) if id[0] != "frontend"])
        for pending in self._ready_deadlines, self._rejoin_deadlines, self._spawn_times:
            pending.clear()

    def _would_load_other_weights(self) -> bool:
        """Whether a request could resume on other weights than it began on, without saying so."""
        model = self._process_config.model
        if self._config.controllable and is_updatable(model):
            return False  # The frontend checks a new worker's weights, and can replace them.
        return stamp_weights(model.folder) != self._weights

    def _restart_delay(self, replica: int) -> float:
        """Returns the seconds until `--max-restarts` allows the replica another restart."""
        restart_times = self._restart_times[replica]
        window_start = time.monotonic() - RESTART_WINDOW_SECONDS
        while restart_times and restart_times[0] < window_start:
            restart_times.popleft()
        if len(restart_times) < self._config.max_restarts:
            return 0
        return restart_times[0] - window_start

    def _is_another_up(self, replica: int) -> bool:
        return len(self._ready_deadlines.keys() | {replica}) < self._config.data_parallel_size

    def _respawn(self, group_id: GroupId) -> None:
        _, replica = group_id
        del self._spawn_times[group_id]
        self._restart_times[replica].append(time.monotonic())
        self._groups[group_id] = self._spawn(group_id)
        self._configure(group_id)

    def _configure(self, group_id: GroupId) -> None:
        role, replica = group_id
        config = replace(self._process_config, replica=replica, restarts=self._restarts[group_id])
        if role != "frontend":
            config = replace(config, other_models=[])
        self._groups[group_id].configure(config)

    def _log_prefix(self, replica: int) -> str:
        return self._label + (f"replica {replica}: " if self._config.data_parallel_size > 1 else "")
