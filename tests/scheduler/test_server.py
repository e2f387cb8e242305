"""Runs the real scheduler process over real sockets, between a fake frontend and a fake worker."""

import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack

import msgspec
import pytest
import zmq

from headrace.checkpoint.model_config import read_model_config
from headrace.config.server_config import ServerConfig
from headrace.ipc.control_messages import Control, RankControl, Residency
from headrace.ipc.curve import secure_client
from headrace.ipc.frames import encode_frames, receive_message, send_frames
from headrace.ipc.launcher_messages import ChildFailed, ProcessConfig
from headrace.ipc.payloads import Sampling
from headrace.ipc.process import make_lossless, watch_disconnects
from headrace.ipc.scheduler_messages import (
    Abort,
    AskStats,
    EngineInfo,
    FromScheduler,
    Hello,
    Output,
    Process,
    Stats,
    Submit,
)
from headrace.ipc.worker_messages import CompileGrammar, Flush, GrammarCompiled, Step, ToWorker
from tests.scheduler.fake_worker import FakeWorker, reference, worker_ready
from tests.support.checkpoints import smol_folder

READY = worker_ready([(None, 40), (20, 30)])
WINDOWS = [None, 20]


class Peer:
    """A DEALER socket that sends and receives messages, as a frontend or as a worker."""

    def __init__(self, dealer, address, incoming):
        self.socket, self.incoming = dealer, incoming
        make_lossless(dealer)
        dealer.rcvtimeo = 30_000
        dealer.connect(address)

    def send(self, message):
        send_frames(self.socket, encode_frames(message))

    def receive(self):
        return receive_message(self.socket, msgspec.msgpack.Decoder(self.incoming).decode)


class Cluster:
    """A scheduler process with its fake peers. With a `step_key`, the worker connects over TCP.

    The fake worker holds back its newest result for as long as the protocol lets it.
    """

    def __init__(self, stack, step_key=None):
        folder = stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp"))  # A short ipc path.
        step_address = f"ipc://{folder}/steps"
        if step_key:
            with socket.create_server(("127.0.0.1", 0)) as probe:
                step_address = f"tcp://127.0.0.1:{probe.getsockname()[1]}"
        self.process_config = ProcessConfig(
            ServerConfig(),
            read_model_config(smol_folder()),
            client_address=f"ipc://{folder}/clients",
            http_fds=[],
            request_addresses=[f"ipc://{folder}/requests"],
            step_addresses=[step_address],
            report_address=f"ipc://{folder}/reports",
            private_folder=folder,
            step_key=step_key,
        )
        # pyzmq warns when a context has to close a socket that is still open. That can hang or
        # crash the process, but only now and then, so the warning is made to fail every time.
        command = [sys.executable, "-W", "error::ResourceWarning", "-m", "headrace.scheduler"]
        self.process = stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE))
        self.process.stdin.write(msgspec.json.encode(self.process_config) + b"\n")
        self.process.stdin.flush()
        self.context = zmq.Context()
        stack.callback(self.context.destroy)
        self.frontend = self.connect_frontend()
        self.steps = self.connect_worker()
        self.compiler = self.connect_worker()
        self.worker, self.held = FakeWorker(READY), None

    def connect_frontend(self):
        dealer = self.context.socket(zmq.DEALER)
        return Peer(dealer, self.process_config.request_addresses[0], FromScheduler)

    def connect_worker(self):
        dealer = self.context.socket(zmq.DEALER)
        if self.process_config.step_key:
            secure_client(dealer, self.process_config.step_key)
        return Peer(dealer, self.process_config.step_addresses[0], ToWorker)

    def work(self):
        """Has the fake worker handle one message."""
        message = self.steps.receive()
        if isinstance(message, CompileGrammar):
            self.compiler.send(GrammarCompiled(message.grammar, None))
            return
        if self.held is not None:
            self.steps.send(self.held)
        self.held = self.worker.run(message) if isinstance(message, Step) else None

    def receive(self, frontend):
        """Runs the fake worker until the frontend gets a message, and returns that message."""
        sockets = [(frontend.socket, zmq.POLLIN), (self.steps.socket, zmq.POLLIN)]
        while frontend.socket not in (readable := dict(zmq.zmq_poll(sockets, 30_000))):
            assert readable, "the scheduler has stalled"
            self.work()
        return frontend.receive()

    def collect(self, frontend, count):
        """Returns the tokens by request id, once `count` requests have finished."""
        tokens = {}
        while count:
            for output in self.receive(frontend).outputs:
                tokens.setdefault(output.id, []).extend(output.token_ids)
                count -= output.finish_reason is not None
        return tokens

    def idle_stats(self):
        while True:
            self.frontend.send(AskStats())
            while not isinstance(stats := self.receive(self.frontend), Stats):
                pass
            if not (stats.running or stats.waiting or stats.kv_blocks_used):
                return stats


@pytest.fixture
def cluster():
    with ExitStack() as stack:
        cluster = Cluster(stack)
        cluster.frontend.send(Hello())
        cluster.steps.send(READY)
        cluster.info = cluster.frontend.receive()
        yield cluster


def test_hello_describes_the_engine(cluster):
    processes = [
        Process("scheduler", cluster.process.pid),
        Process("worker", READY.pids[0]),
    ]
    restarts = {"worker": 0, "scheduler": 0}
    assert cluster.info == EngineInfo("cpu", "float32", 256, 40 * 16, processes, restarts)


def test_two_frontends_get_their_own_tokens(cluster):
    frontends, expected = [cluster.frontend, cluster.connect_frontend()], [{}, {}]
    frontends[1].send(Hello())
    assert frontends[1].receive() == cluster.info
    for seed in range(12):
        sampling = Sampling(max_tokens=1 + 3 * seed, seed=seed, grammar="g" if seed % 3 else None)
        submit = Submit(seed // 2, list(range(5 + 7 * seed)), sampling)
        frontends[seed % 2].send(submit)
        expected[seed % 2][submit.id] = reference(submit, WINDOWS)[0]
    assert [cluster.collect(frontend, 6) for frontend in frontends] == expected
    assert cluster.idle_stats().generated_tokens == sum(1 + 3 * seed for seed in range(12))


def test_a_flush_follows_only_the_last_step(cluster):
    cluster.frontend.send(Submit(0, [1, 2, 3], Sampling(max_tokens=3)))
    first, second = cluster.steps.receive(), cluster.steps.receive()
    cluster.steps.send(cluster.worker.run(first))
    third = cluster.steps.receive()
    assert [step.query_lens for step in (first, second, third)] == [[3], [1], [1]]
    cluster.steps.send(cluster.worker.run(second))
    assert cluster.steps.receive() == Flush()

    cluster.frontend.send(AskStats())  # Waking the loop must not repeat the flush.
    while not isinstance(cluster.frontend.receive(), Stats):
        pass
    cluster.frontend.send(Submit(1, [4, 5], Sampling(max_tokens=3)))
    assert cluster.steps.receive().query_lens == [2]


def test_an_abort_frees_everything(cluster):
    cluster.frontend.send(Submit(0, [1, 2, 3], Sampling(max_tokens=250)))
    assert cluster.receive(cluster.frontend).outputs[0].offset == 0
    cluster.frontend.send(Abort([0, 99]))
    assert cluster.idle_stats().generated_tokens < 250


def test_the_requests_of_a_vanished_frontend_are_aborted_and_it_is_forgotten(cluster):
    with zmq.Context() as context, context.socket(zmq.DEALER) as dealer:
        dealer.routing_id = b"other"
        other = Peer(dealer, cluster.process_config.request_addresses[0], FromScheduler)
        other.send(Hello())
        assert other.receive() == cluster.info
        for number in range(20):
            other.send(Submit(number, [1, 2, 3], Sampling(max_tokens=250)))
        cluster.receive(other)
    assert cluster.idle_stats().generated_tokens < 20 * 250

    # The scheduler ignores all but `Hello` from a frontend for which it has no table of pictures.
    dealer = cluster.context.socket(zmq.DEALER)
    dealer.routing_id = b"other"
    other = Peer(dealer, cluster.process_config.request_addresses[0], FromScheduler)
    other.send(AskStats())
    other.send(Hello())
    assert other.receive() == cluster.info


def test_the_scheduler_accepts_each_replacement_of_a_worker_that_connects_over_tcp():
    with ExitStack() as stack:
        cluster = Cluster(stack, step_key="a key")
        for restarts in range(3):
            cluster.frontend.send(Hello())
            cluster.steps.send(msgspec.structs.replace(READY, restarts=restarts))
            assert cluster.frontend.receive().restarts == {"worker": restarts, "scheduler": 0}

            with watch_disconnects(cluster.frontend.socket) as disconnects:
                cluster.steps.socket.close()
                assert disconnects.poll(30_000), "the scheduler has not noticed the worker's death"
                cluster.frontend.socket.disable_monitor()
            cluster.frontend.socket.close()
            cluster.frontend = cluster.connect_frontend()
            cluster.steps = cluster.connect_worker()


def test_the_scheduler_imports_no_tensor_library():
    code = "import sys, headrace.scheduler.__main__; print({'torch', 'numpy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_an_empty_output_tells_of_an_admission_before_any_step_has_run(cluster):
    cluster.frontend.send(Submit(7, [1, 2, 3], Sampling(max_tokens=2)))
    assert cluster.frontend.receive().outputs == [Output(7, 0, [])]
    assert len(cluster.receive(cluster.frontend).outputs[0].token_ids) == 1


def test_a_worker_that_hangs_in_a_command_is_reported(cluster):
    with cluster.context.socket(zmq.PULL) as reports:
        reports.rcvtimeo = 30_000
        reports.bind(cluster.process_config.report_address)
        cluster.frontend.send(Control(1, Residency("host", False), timeout=0.05))
        assert isinstance(cluster.steps.receive(), RankControl)
        failed = msgspec.msgpack.decode(reports.recv(), type=ChildFailed)
    assert failed.role == "worker" and "a control command in 0.05 s" in failed.message
