"""Tests the supervisor's deadlines, with fake children, scripted reports and a fake clock."""

from collections import Counter
from types import SimpleNamespace

import msgspec
import pytest

from headrace import StartupError
from headrace.config.server_config import ServerConfig
from headrace.ipc.launcher_messages import Downloading, ProcessConfig, ReplicaReady, WorkerLoaded
from headrace.ipc.scheduler_messages import EngineInfo
from headrace.launcher import supervisor
from headrace.launcher.supervisor import REJOIN_SECONDS, RESTART_WINDOW_SECONDS, Supervisor


class FakeGroup:
    cause = None

    def failure(self, frozen_seconds):
        return self.cause

    def do_nothing(self, *_):
        pass

    configure = signal = terminate = reap = do_nothing


class Server:
    """A supervisor whose replicas have all come up. The test plays its children and its clock."""

    has_peer = False
    """Whether another model is up."""

    def __init__(self, monkeypatch, folder, up=True, **flags):
        self.now, self.restarted, self.warnings = 1000.0, Counter(), []
        monkeypatch.setattr(supervisor, "time", SimpleNamespace(monotonic=lambda: self.now))
        monkeypatch.setattr(
            supervisor.logger, "warning", lambda text, *args: self.warnings.append(text % args)
        )
        config, model = ServerConfig(**flags), SimpleNamespace(folder=folder)
        replicas = range(config.data_parallel_size)
        self.groups = {(role, n): FakeGroup() for role in ("worker", "scheduler") for n in replicas}
        process_config = ProcessConfig(config, model, "", [], [], [], "")
        self.supervisor = Supervisor(self.groups, self.spawn, process_config, lambda: self.has_peer)
        if not up:
            return
        for replica in replicas:
            self.check(WorkerLoaded(replica, 0))
            self.serve(replica)
        assert self.supervisor.has_served

    def spawn(self, group_id):
        self.restarted[group_id] += 1
        return FakeGroup()

    def check(self, report=None):
        reports = SimpleNamespace(
            poll=lambda _: report is not None, recv=lambda: msgspec.msgpack.encode(report)
        )
        self.supervisor.check(reports, on_ready=lambda engine: None)

    def serve(self, replica):
        restarts = {role: self.restarted[role, replica] for role in ("worker", "scheduler")}
        self.check(ReplicaReady(EngineInfo("cuda", "float32", 64, 64, [], restarts), replica, 0))

    def kill(self, role):
        self.groups[role, 0].cause = f"the {role} was killed"
        self.check()

    def wait(self, seconds):
        self.now += seconds
        self.check()


@pytest.fixture
def start(monkeypatch, tmp_path):
    return lambda **flags: Server(monkeypatch, tmp_path, **flags)


@pytest.mark.parametrize("replicas", [1, 2])
def test_a_scheduler_that_never_takes_up_its_new_worker_is_replaced(start, replicas):
    server = start(data_parallel_size=replicas)
    server.kill("worker")
    server.wait(5 * REJOIN_SECONDS)  # The time that the worker takes to load does not count.
    server.check(WorkerLoaded(0, 1))
    server.wait(REJOIN_SECONDS - 1)
    assert server.restarted == {("worker", 0): 1}

    server.wait(2)
    assert server.restarted == {("worker", 0): 1, ("scheduler", 0): 1}
    assert "the scheduler is not serving 60 s after its new worker loaded" in server.warnings[-1]
    server.serve(0)
    server.wait(10_000)
    assert server.restarted.total() == 2


def test_a_replica_that_never_rejoins_stops_the_server_if_no_other_is_up(start):
    server = start()
    server.kill("worker")
    server.check(WorkerLoaded(0, 1))
    server.wait(REJOIN_SECONDS + 1)
    server.wait(60)
    with pytest.raises(StartupError, match="not ready after 600 s"):
        server.wait(601)


@pytest.mark.parametrize("step_timeout", [30, 600])
def test_a_new_worker_that_loads_but_greets_no_scheduler_is_replaced(start, step_timeout):
    server = start(step_timeout=step_timeout)
    server.kill("worker")
    server.check(WorkerLoaded(0, 1))
    server.wait(REJOIN_SECONDS + 1)
    assert server.restarted == {("worker", 0): 1, ("scheduler", 0): 1}

    server.wait(step_timeout + 16)
    assert server.restarted == {("worker", 0): 2, ("scheduler", 0): 1}
    assert "the worker does not answer" in server.warnings[-1]


def test_replacing_such_a_scheduler_counts_towards_max_restarts(start):
    server = start(max_restarts=1)
    server.kill("worker")
    server.check(WorkerLoaded(0, 1))
    with pytest.raises(StartupError, match=r"not serving .* no more than 1 restarts"):
        server.wait(REJOIN_SECONDS + 1)


@pytest.mark.parametrize("overtaken", [False, True])
def test_a_replica_that_rejoins_is_left_alone(start, overtaken):
    server = start()
    server.kill("worker")
    if overtaken:
        server.serve(0)
    server.check(WorkerLoaded(0, 1))
    if not overtaken:
        server.serve(0)
    server.wait(10_000)
    assert server.restarted == {("worker", 0): 1}


def test_a_report_from_a_replaced_worker_sets_no_deadline(start):
    server = start()
    server.kill("worker")
    server.check(WorkerLoaded(0, 0))
    server.wait(REJOIN_SECONDS + 1)
    assert server.restarted == {("worker", 0): 1}


def test_a_scheduler_whose_restart_is_delayed_gets_its_full_time_to_rejoin(start):
    server = start(data_parallel_size=2, max_restarts=1)
    server.kill("worker")
    server.kill("scheduler")
    server.check(WorkerLoaded(0, 1))
    server.wait(RESTART_WINDOW_SECONDS)
    server.wait(REJOIN_SECONDS - 1)
    assert server.restarted == {("worker", 0): 1, ("scheduler", 0): 1}
    assert len(server.warnings) == 2


def test_a_worker_that_never_greets_its_new_scheduler_is_replaced(start):
    server = start(step_timeout=5)
    server.kill("scheduler")
    server.wait(60)
    assert server.restarted == {("scheduler", 0): 1, ("worker", 0): 1}
    assert "the worker does not answer" in server.warnings[-1]


def test_no_replica_is_late_while_another_downloads_at_the_first_start(start):
    server = start(up=False, data_parallel_size=2)
    for replica in (0, 1):
        server.check(Downloading(replica, 0, done=False))
    server.check(Downloading(0, 0, done=True))
    server.serve(0)
    server.wait(10_000)
    server.check(Downloading(1, 0, done=True))
    server.wait(599)
    with pytest.raises(StartupError, match="not ready after 600 s"):
        server.wait(2)


def test_a_download_holds_the_deadline_only_of_the_worker_that_makes_it(start):
    server = start()
    server.kill("worker")
    server.check(Downloading(0, 1, done=False))
    server.wait(10_000)
    server.kill("worker")
    server.check(Downloading(0, 1, done=False))  # This one is from the worker that was replaced.
    with pytest.raises(StartupError, match="not ready after 600 s"):
        server.wait(601)


def test_beside_another_model_a_crash_loop_is_an_outage_that_ends(start):
    server = start(max_restarts=1)
    server.has_peer = True
    server.kill("worker")
    assert server.supervisor.outage is None
    server.kill("worker")
    assert "no more than 1 restarts" in server.supervisor.outage
    server.wait(RESTART_WINDOW_SECONDS)
    assert server.restarted == {("worker", 0): 2} and server.supervisor.outage
    server.serve(0)
    assert server.supervisor.outage is None


def test_beside_another_model_a_late_restart_is_tried_again_until_that_one_is_down(start):
    server = start()
    server.has_peer = True
    server.kill("worker")
    server.wait(601)
    assert server.restarted == {("worker", 0): 2} and "not ready" in server.supervisor.outage
    server.has_peer = False
    with pytest.raises(StartupError, match="not ready after 600 s"):
        server.wait(601)


def test_beside_another_model_one_that_may_not_restart_is_stopped_for_good(start):
    server = start(max_restarts=0)
    server.has_peer = True
    server.kill("worker")
    server.wait(10_000)
    assert server.supervisor.outage == "the worker was killed"
    assert (server.groups, server.restarted) == ({}, {})
