"""Watching the children. Once the server has been up, a worker or scheduler that fails is replaced.

The others notice through their sockets, so nothing here knows of requests.
"""

import logging
import math
import signal
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path

import msgspec
import zmq

from headrace.children import Child, stop_all
from headrace.errors import StartupError
from headrace.flags import spell
from headrace.protocol import Assignment, EngineInfo, Failed, Serving, ToLauncher

logger = logging.getLogger(__name__)

RESTART_WINDOW_SECONDS = 600
FROZEN_SECONDS = 15.0
_CHECK_MILLISECONDS = 200
_EXIT_SECONDS = 3.0


class Supervisor:
    def __init__(self, children: list[Child], assignment: Assignment, timeout: float) -> None:
        """`timeout` is for loading, the first time and every later one."""
        self.has_served = False
        self._children, self._assignment, self._timeout = children, assignment, timeout
        self._weights = _fingerprint(assignment)
        self._ready_by = time.monotonic() + timeout
        self._stop_by = math.inf
        self._recent: deque[float] = deque()
        self._restarts = {"worker": 0, "scheduler": 0}

    @property
    def draining(self) -> bool:
        return self._stop_by < math.inf

    def drain(self) -> None:
        """Have the frontend finish its requests and exit. Safe in a signal handler."""
        self._stop_by = time.monotonic() + self._assignment.config.shutdown_timeout + _EXIT_SECONDS

    def run(self, reports: zmq.Socket[bytes], on_ready: Callable[[EngineInfo], None]) -> None:
        """Returns after a drain. Raises StartupError if the server cannot go on."""
        decoder: msgspec.msgpack.Decoder[ToLauncher] = msgspec.msgpack.Decoder(ToLauncher)
        frozen = min(self._assignment.config.step_timeout or math.inf, FROZEN_SECONDS)
        frontend, told = next(each for each in self._children if each.role == "frontend"), False
        while time.monotonic() < self._stop_by:
            if self.draining and not told:
                frontend.signal(signal.SIGUSR1)
                told = True
            faults = {child: fault for child in self._children if (fault := child.fault(frozen))}
            # Reports are read after the faults, because a child's last words name the cause better.
            report = decoder.decode(reports.recv()) if reports.poll(_CHECK_MILLISECONDS) else None
            by_pid = {child.pid: child for child in self._children}
            if isinstance(report, Failed) and report.pid in by_pid:
                faults[by_pid[report.pid]] = report.message
            if told and frontend.finished:
                return
            for child, fault in faults.items():
                self._replace(child, fault)
            if isinstance(report, Serving):
                self._note_serving(report.engine, on_ready)
            elif time.monotonic() > self._ready_by:
                raise StartupError(
                    f"the server was not ready after {self._timeout:g} s; "
                    "if the model is just slow to load, raise HEADRACE_STARTUP_TIMEOUT"
                )

    def _note_serving(self, engine: EngineInfo, on_ready: Callable[[EngineInfo], None]) -> None:
        if {each.pid for each in engine.processes} <= {child.pid for child in self._children}:
            self._ready_by = math.inf
            if self.has_served:
                logger.info("serving again")
                return
            self.has_served = True
            on_ready(engine)

    def _replace(self, child: Child, fault: str) -> None:
        limit, now = self._assignment.config.max_restarts, time.monotonic()
        if child.role == "frontend" or not (self.has_served and limit):
            raise StartupError(fault)
        while self._recent and self._recent[0] < now - RESTART_WINDOW_SECONDS:
            self._recent.popleft()
        if len(self._recent) == limit:
            raise StartupError(
                f"{fault}, and {spell('max_restarts')} allows no more than {limit} restarts in "
                f"{RESTART_WINDOW_SECONDS // 60} minutes"
            )
        if child.role == "worker" and _fingerprint(self._assignment) != self._weights:
            raise StartupError(f"{fault}, and the weights on disk are no longer those it served")
        logger.warning("%s; starting another", fault)
        child.signal(signal.SIGKILL)
        stop_all([child])
        self._children.remove(child)
        self._children.append(successor := Child(child.role))
        self._recent.append(now)
        self._restarts[child.role] += 1
        successor.assign(
            msgspec.structs.replace(self._assignment, restarts=self._restarts[child.role])
        )
        self._ready_by = time.monotonic() + self._timeout


def _fingerprint(assignment: Assignment) -> dict[Path, tuple[int, int]]:
    """A stream must not resume on other weights than it began on."""
    paths = Path(assignment.model.folder).glob("*.safetensors")
    return {path: (path.stat().st_size, path.stat().st_mtime_ns) for path in paths if path.exists()}
