"""Servers start and stop cleanly, whatever signals or failures they meet on the way."""

import os
import re
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import httpx
import psutil
import pytest

from headrace import Client, SamplingParams, ServerUnavailableError, StartupError, launch
from headrace.bootstrap import python_command
from headrace.config.addresses import default_socket, user_folder
from tests.support.checkpoints import copy_model, short_vocab_checkpoint
from tests.support.http import get
from tests.support.paths import ROOT

pytestmark = pytest.mark.timeout(300)

SERVE = [*python_command("headrace"), "serve"]
SMALL = {"kv_cache_tokens": 32768, "max_num_seqs": 4, "device": "cpu"}
FLAGS = [f"--{name.replace('_', '-')}={value}" for name, value in SMALL.items()]
SHORT = SamplingParams(max_tokens=3, ignore_eos=True)
ENDLESS = SamplingParams(max_tokens=30000, ignore_eos=True)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model") / ("m" * 150)
    return short_vocab_checkpoint(folder, max_position_embeddings=32768)


@pytest.fixture(autouse=True)
def sockets(monkeypatch):
    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        monkeypatch.setenv("HEADRACE_TMPDIR", name)
        yield Path(name)


class Program:
    """A command that starts a server, in a process group of its own as a shell would run it."""

    def __init__(self, command, log, **options):
        self._log, self._seen = log, set()
        with log.open("wb") as file:
            self.process = psutil.Popen(
                command, stdout=file, stderr=file, start_new_session=True, **options
            )

    @property
    def output(self):
        return self._log.read_text()

    def until(self, condition):
        while not (result := condition()):
            assert self.process.poll() is None, self.output
            time.sleep(0.02)
        self._seen |= set(self.process.children(recursive=True))
        return result

    def printed(self, pattern):
        return self.until(lambda: re.search(pattern, self.output))[1]

    def loading(self):
        """Waits until the worker is importing torch, and returns its process."""

        def worker():
            for child in self.process.children(recursive=True):
                with suppress(psutil.Error):
                    if any("libtorch" in part.path for part in child.memory_maps()):
                        return child if "headrace.worker" in child.cmdline() else None
            return None

        return self.until(worker)

    def finish(self):
        """Waits until every process has gone, and returns the command's exit status."""
        status = self.process.wait(60)
        assert_gone(self._seen)
        assert "Traceback" not in self.output, self.output
        return status

    def kill(self):
        for process in (self.process, *self._seen):
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.wait()


@pytest.fixture
def run(tmp_path):
    programs = []

    def start(*command, **options):
        programs.append(Program(command, tmp_path / f"log{len(programs)}", **options))
        return programs[-1]

    yield start
    for program in programs:
        program.kill()


def alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def assert_gone(processes):
    deadline = time.monotonic() + 10
    while any(map(alive, processes)) and time.monotonic() < deadline:
        time.sleep(0.02)
    assert list(filter(alive, processes)) == []


def members(url):
    """Returns the server's processes by role."""
    listed = get(f"{url}/status", headers={"x-api-key": "sesame"}).json()["processes"]
    return {each["role"]: psutil.Process(each["pid"]) for each in listed}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def healthy(url):
    with suppress(httpx.TransportError):
        return get(f"{url}/health").status_code == 200


def test_serve_from_the_first_health_check_to_ctrl_c(model, run, tmp_path):
    long_tmp = tmp_path / ("t" * 150)
    long_tmp.mkdir()
    url = f"http://127.0.0.1:{(port := free_port())}"
    command = [sys.executable, "-m", "headrace", "serve", model, f"--port={port}", *FLAGS]
    server = run(*command, cwd=ROOT, env=os.environ | {"TMPDIR": str(long_tmp)})

    server.until(lambda: healthy(url))
    assert len(Client().generate("Hello", SHORT)[0].token_ids) == 3
    curl = shlex.split(server.printed(r"(curl .*)\n"))
    assert httpx.post(curl[1], content=curl[-1], timeout=60).json()["usage"]["completion_tokens"]

    processes = members(url)
    assert set(processes) == {"launcher", "frontend", "scheduler", "worker"}
    assert {process.pid for process in server.process.children()} == {
        process.pid for role, process in processes.items() if role != "launcher"
    }
    listening = {
        tuple(each.laddr)
        for process in processes.values()
        for each in process.net_connections("inet")
        if each.status == psutil.CONN_LISTEN
    }
    assert listening == {("127.0.0.1", port)}
    [private] = user_folder().glob("cluster-*")
    assert {path.stat().st_mode & 0o777 for path in (private, user_folder())} == {0o700}

    second = run(*SERVE, model, "--port=0", *FLAGS)
    own = second.printed(r"Socket +(\S+)\n")
    assert own != default_socket()
    assert Client(own).tokenize(" cat") == [2644]
    for flag in (f"--port={port}", f"--socket={default_socket()}"):
        refused = run(*SERVE, model, "--port=0", flag)
        assert refused.finish() == 1
        assert f"is in use; choose another {flag.split('=')[0]}" in refused.output
    assert Client().tokenize(" cat") == [2644]

    stream = Client().stream("Hello", ENDLESS)
    next(stream)
    os.killpg(server.process.pid, signal.SIGINT)
    second.process.terminate()
    assert (server.finish(), second.finish()) == (0, 0)
    with pytest.raises(ServerUnavailableError):
        list(stream)
    assert list(user_folder().iterdir()) == []


def test_signals_leave_no_process_and_a_restart_works(model, run, sockets):
    command = [*SERVE, model, f"--port={free_port()}", f"--socket={sockets}/s", *FLAGS]
    command.append("--max-restarts=0")
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGKILL):
        server = run(*command)
        server.loading()
        os.killpg(server.process.pid, number)
        assert server.finish() == (-number if number == signal.SIGKILL else 0)

    server = run(*command)
    members(server.printed(r"HTTP +(\S+)\n"))["worker"].suspend()
    server.process.kill()
    restarted = run(*command)
    assert server.finish() == -signal.SIGKILL

    url = restarted.printed(r"HTTP +(\S+)\n")
    stream = Client(sockets / "s").stream("Hello", ENDLESS)
    next(stream)
    worker = members(url)["worker"]
    worker.kill()
    with pytest.raises(ServerUnavailableError):
        list(stream)
    assert restarted.finish() == 1
    assert f"the worker (pid {worker.pid}) was killed" in restarted.output
    assert list(user_folder().iterdir()) == []
    assert not (sockets / "s").exists()


def test_a_worker_that_dies_while_loading_ends_the_start(model, run):
    server = run(*SERVE, model, "--port=0", *FLAGS)
    (worker := server.loading()).kill()
    assert server.finish() == 1
    assert f"the worker (pid {worker.pid}) was killed" in server.output


def test_a_worker_that_freezes_while_loading_meets_the_deadline(model, run):
    env = os.environ | {"HEADRACE_STARTUP_TIMEOUT": "2"}
    server = run(*SERVE, model, "--port=0", *FLAGS, env=env)
    server.until(lambda: len(server.process.children()) == 3)
    [worker] = [each for each in server.process.children() if "headrace.worker" in each.cmdline()]
    worker.suspend()
    assert server.finish() == 1
    assert "not ready after 2 s" in server.output


SCRIPT = """
import os, sys, time
sys.path[0] = sys.argv[1]
import headrace

cluster = headrace.launch(sys.argv[2], **{flags})
if (fork := os.fork()) == 0:  # It holds the launcher's pipe open.
    sys.stdin.read()
    os._exit(0)
print("fork", fork, "tokens", headrace.Client(cluster.socket).tokenize(" cat"), flush=True)
time.sleep(600)
"""


@pytest.mark.parametrize("stage", ["loading", "serving"])
def test_a_killed_script_takes_its_cluster_along(model, run, tmp_path, stage):
    """The script has no __main__ guard, and its folder has modules that must not be imported."""
    for name in ("headrace", "zmq", "random", "torch"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('a stray module was imported')")
    (tmp_path / "script.py").write_text(SCRIPT.format(flags=SMALL))
    command = [sys.executable, "script.py", ROOT, os.path.relpath(model, tmp_path)]
    script = run(*command, cwd=tmp_path, stdin=subprocess.PIPE)
    if stage == "loading":
        script.loading()
        fork = None
    else:
        fork = int(script.printed(r"fork (\d+) tokens \[2644\]"))
    cluster = [each for each in script.process.children(recursive=True) if each.pid != fork]
    assert len(cluster) >= 4
    script.process.kill()
    assert_gone(cluster)
    script.process.stdin.close()
    assert script.finish() == -signal.SIGKILL
    assert list(user_folder().iterdir()) == []


def test_clusters_launched_from_threads_coexist_and_fail_alone(model, monkeypatch):
    monkeypatch.setenv("HEADRACE_API_KEY", "sesame")
    with ThreadPoolExecutor(2) as pool:
        starts = [
            pool.submit(launch, model, socket=address, **SMALL, **flags)
            for address, flags in ((None, {}), ("tcp://127.0.0.1:0", {"api_key": "sesame"}))
        ]
    with starts[0].result() as first, starts[1].result() as second:
        assert not Path(default_socket().removeprefix("ipc://")).exists()
        doomed, lasting = members(first.url), members(second.url)
        stream = Client(first.socket).stream("Hello", ENDLESS)
        next(stream)
        doomed["frontend"].kill()
        with pytest.raises(ServerUnavailableError, match="went away"):
            list(stream)
        assert_gone(doomed.values())

        patient = Client(second.socket, timeout=1)
        lasting["frontend"].suspend()
        with pytest.raises(ServerUnavailableError, match="has not answered"):
            patient.generate("Hello", SHORT)
        lasting["frontend"].resume()
        assert len(Client(second.socket).generate("Hello", SHORT)[0].token_ids) == 3
    assert list(filter(alive, lasting.values())) == []
    assert list(user_folder().iterdir()) == []


def test_a_trainer_folder_is_refused_unread(model, tmp_path):
    folder = copy_model(model, tmp_path / "trained")
    (folder / "model.safetensors").unlink()
    for name in ("pytorch_model.bin", "training_args.bin", "optimizer.pt"):
        os.mkfifo(folder / name)  # Opening one would block for ever.
    with pytest.raises(StartupError, match="only safetensors is supported"):
        launch(folder)


def test_a_childs_reason_reaches_the_caller(model, tmp_path):
    before = set(psutil.Process().children(recursive=True))
    deeper = copy_model(model, tmp_path / "deeper", config={"num_hidden_layers": 3})
    with pytest.raises(StartupError, match=r"missing tensors: model\.layers\.2\."):
        launch(deeper, **SMALL)
    assert set(psutil.Process().children(recursive=True)) == before
    assert list(user_folder().iterdir()) == []
