"""Starts, configures, watches and stops the launcher's child processes on this machine.

A child starts before its configuration is known, so that its interpreter loads meanwhile.
`headrace/ipc/process.py` is the child's side of this.
"""

import os
import signal
import subprocess
import time
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Protocol

import msgspec
from msgspec.structs import replace

from headrace.bootstrap import python_command
from headrace.ipc.launcher_messages import ChildFailed, ProcessConfig
from headrace.ipc.scheduler_messages import Role
from headrace.launcher.frontend_link import HUNG_SECONDS, FrontendLink
from headrace.launcher.stopwatch import Stopwatch

_GRACE_SECONDS = 2.0  # Between SIGTERM and SIGKILL.
_KILL_WAIT_SECONDS = 60.0  # A process inside a hung GPU driver may not die even of SIGKILL.


class Child:
    """One child process. Its methods mean the same as those of `LocalGroup`."""

    def __init__(self, role: Role, fds: Sequence[int] = ()) -> None:
        """Starts the process, which inherits the file descriptors `fds`.

        Call this on the main thread: Linux kills the child when the thread that started it ends.
        """
        self.role = role
        self._frozen: Stopwatch | None = None
        self._link = FrontendLink() if role == "frontend" else None
        self._process = subprocess.Popen(
            python_command(f"headrace.{role}"),
            stdin=subprocess.PIPE,
            pass_fds=[*fds, self._link.frontend_fd] if self._link else fds,
            start_new_session=True,  # Ctrl-C must reach the launcher alone.
        )

    @property
    def pid(self) -> int:
        return self._process.pid

    @property
    def finished(self) -> bool:
        """Whether the process had exited with status 0 when it was last checked."""
        return self._process.returncode == 0

    def signal(self, number: int) -> None:
        self._process.send_signal(number)

    def configure(self, process_config: ProcessConfig) -> None:
        assert self._process.stdin is not None
        if self._link:
            process_config = replace(process_config, launcher_fd=self._link.frontend_fd)
        with suppress(BrokenPipeError):  # The child has died already, which `failure` will report.
            self._process.stdin.write(msgspec.json.encode(process_config) + b"\n")
            self._process.stdin.flush()

    def failure(self, frozen_seconds: float) -> str | None:
        self._poll()
        name = f"the {self.role} (pid {self._process.pid})"
        code = self._process.returncode
        if code == -signal.SIGKILL:
            return f"{name} was killed by SIGKILL, perhaps for lack of memory"
        if code is not None and code < 0:
            return f"{name} was killed by signal {-code} ({signal.strsignal(-code)})"
        if code is not None:
            return f"{name} exited with status {code}"
        if self._frozen and self._frozen.read() > frozen_seconds:
            return f"{name} has been stopped by a signal for {frozen_seconds:g} s"
        if self._link and self._link.is_hung():
            self.signal(signal.SIGUSR2)  # The frontend then logs where its threads are.
            return f"{name} hangs: its event loop has not run for {HUNG_SECONDS} s"
        return None

    def explain_stop(self, reason: str) -> None:
        if self._link:
            self._link.explain_stop(reason)

    def terminate(self) -> None:
        self._process.terminate()
        self._process.send_signal(signal.SIGCONT)  # A frozen process cannot act on SIGTERM.

    def reap(self, deadline: float) -> None:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(max(0, deadline - time.monotonic()))
        # Killing the whole process group also ends any compilers that the child started.
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        with suppress(subprocess.TimeoutExpired):
            self._process.communicate(timeout=_KILL_WAIT_SECONDS)
        if self._link:
            self._link.close()

    def _poll(self) -> None:
        """Does what `Popen.poll` does, and also notes when a signal stops or resumes the child."""
        if self._process.returncode is not None:
            return
        pid, status = os.waitpid(self._process.pid, os.WNOHANG | os.WUNTRACED | os.WCONTINUED)
        if pid == 0:
            return
        self._frozen = Stopwatch() if os.WIFSTOPPED(status) else None
        if os.WIFEXITED(status) or os.WIFSIGNALED(status):
            self._process.returncode = os.waitstatus_to_exitcode(status)


class ChildGroup(Protocol):
    """Processes that start and fail together: a replica's workers, a scheduler, the frontends."""

    def configure(self, process_config: ProcessConfig) -> None:
        """Sends the processes their configuration, for which they have been waiting."""

    def failure(self, frozen_seconds: float) -> str | None:
        """Says what happened, if a process died, hangs or is frozen for `frozen_seconds`."""

    def signal(self, number: int) -> None:
        """Sends a signal to every process."""

    def terminate(self) -> None:
        """Asks the processes to exit, and does not wait for them."""

    def reap(self, deadline: float) -> None:
        """Waits for the processes to exit until `deadline`, and kills any that are left."""


class LocalGroup:
    """A `ChildGroup` of `count` processes on this machine, whose ranks start from 0."""

    def __init__(self, role: Role, count: int = 1, fds: Sequence[int] = ()) -> None:
        self._children = [Child(role, fds) for _ in range(count)]
        self._draining = False

    @property
    def drained(self) -> bool:
        """Whether every process has exited cleanly after `drain`."""
        return self._draining and all(child.finished for child in self._children)

    def configure(self, process_config: ProcessConfig) -> None:
        pids = [child.pid for child in self._children]
        for rank, child in enumerate(self._children):
            child.configure(replace(process_config, rank=rank, peer_pids=pids))

    def drain(self) -> None:
        """Asks the frontends to finish their requests and exit. A clean exit is then no failure."""
        if not self._draining:
            self._draining = True
            self.signal(signal.SIGUSR1)

    def explain_stop(self, reason: str) -> None:
        """Tells the frontends why they are about to be stopped, so that they tell their clients."""
        for child in self._children:
            child.explain_stop(reason)

    def failure(self, frozen_seconds: float) -> str | None:
        failures = []
        for child in self._children:
            failure = child.failure(frozen_seconds)
            if failure and not (self._draining and child.finished):
                failures.append(failure)
        return "; ".join(failures) or None

    def signal(self, number: int) -> None:
        for child in self._children:
            child.signal(number)

    def terminate(self) -> None:
        for child in self._children:
            child.terminate()

    def reap(self, deadline: float) -> None:
        for child in self._children:
            child.reap(deadline)


def choose_cause(report: ChildFailed, failure: str | None) -> str:
    """Picks the more telling of a child's own report and its group's `failure`.

    The report usually says more than an exit status. But when one rank is killed, the others
    report only that they lost their peer, so the kill is the cause.
    """
    return failure if failure and "was killed" in failure else report.message


def stop_all(groups: Collection[ChildGroup]) -> None:
    """Stops the groups and waits until they are gone, so that their memory and sockets are free."""
    for group in groups:
        group.terminate()
    deadline = time.monotonic() + _GRACE_SECONDS
    for group in groups:
        group.reap(deadline)
