"""Runs a real frontend process, whose scheduler and launcher are played by the test.

No model is loaded. The test reads what the frontend submits, and chooses the tokens that come back.
"""

import json
import socket
import subprocess
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import httpx
import msgspec
import zmq
from prometheus_client.parser import text_string_to_metric_families

from headrace.checkpoint.model_config import read_model_config
from headrace.config.server_config import ServerConfig
from headrace.ipc.client_messages import ToClient
from headrace.ipc.frames import receive_message
from headrace.ipc.launcher_messages import ProcessConfig, ReplicaReady, ToLauncher
from headrace.ipc.process import make_lossless
from headrace.ipc.scheduler_messages import (
    AskStats,
    EngineInfo,
    Hello,
    Interrupted,
    Output,
    Outputs,
    Process,
    Stats,
    Submit,
    ToScheduler,
)
from tests.support.paths import ROOT

MAX_MODEL_LEN = 256
RECEIVE_TIMEOUT_MS = 30_000
# Each count has a value of its own, so that a test notices two that are swapped.
STATS = {name: value for value, name in enumerate(Stats.__struct_fields__, 1)} | {"slots": []}


class ScriptedFrontend(ExitStack):
    """The process, with `http` as a client for it. `flags` are fields of `ServerConfig`.

    `vision` is a `VisionConfig` that makes the model take images.
    """

    def __init__(self, folder, vision=None, **flags):
        super().__init__()
        sockets = self.enter_context(tempfile.TemporaryDirectory(prefix="headrace-", dir="/tmp"))
        self._context = zmq.Context()
        self.callback(self._context.destroy, linger=0)
        self._scheduler = self._socket(zmq.ROUTER)
        make_lossless(self._scheduler)
        self._scheduler.bind(f"ipc://{sockets}/requests")
        self._reports = self._socket(zmq.PULL)
        self._reports.bind(f"ipc://{sockets}/reports")
        self.address = f"ipc://{sockets}/clients"
        self.log = Path(sockets, "log")
        with socket.create_server(("127.0.0.1", 0)) as listener, self.log.open("wb") as log:
            self.port = listener.getsockname()[1]
            process_config = ProcessConfig(
                ServerConfig(model="scripted", **flags),
                msgspec.structs.replace(read_model_config(folder), vision=vision),
                self.address,
                [listener.fileno()],
                [f"ipc://{sockets}/requests"],
                [f"ipc://{sockets}/steps"],
                f"ipc://{sockets}/reports",
            )
            self.process = subprocess.Popen(
                [sys.executable, "-m", "headrace.frontend"],
                cwd=ROOT,
                stdin=subprocess.PIPE,
                stderr=log,
                pass_fds=process_config.http_fds,
            )
        self.enter_context(self.process)
        self.callback(self.process.kill)
        self.process.stdin.write(msgspec.json.encode(process_config) + b"\n")
        self.process.stdin.flush()
        self.http = self.enter_context(
            httpx.Client(base_url=f"http://127.0.0.1:{self.port}", timeout=60, trust_env=False)
        )

    def become_ready(self, max_model_len=MAX_MODEL_LEN):
        """Answers the frontend's `Hello`, waits until it reports being ready, and returns self."""
        self.expect(Hello)
        self._announce(max_model_len)
        return self

    def restart_worker(self, max_model_len=MAX_MODEL_LEN):
        """Tells the frontend that the worker has died, and then that a new one is ready."""
        self.send(Interrupted([]))
        self._announce(max_model_len)

    def report(self):
        """Returns the frontend's next message to the launcher."""
        return msgspec.msgpack.decode(self._reports.recv(), type=ToLauncher)

    def pending(self, milliseconds=0):
        """Returns whether a message to the scheduler is waiting, or arrives within this time."""
        return bool(self._scheduler.poll(milliseconds))

    def receive(self):
        """Returns the frontend's next message to the scheduler."""
        self._identity = self._scheduler.recv()
        return receive_message(self._scheduler, msgspec.msgpack.Decoder(ToScheduler).decode)

    def expect(self, kind):
        """Returns the next message to the scheduler, which must be of this type."""
        message = self.receive()
        assert isinstance(message, kind), message
        return message

    def send(self, message):
        """Sends a message to the frontend, as the scheduler."""
        self._scheduler.send_multipart([self._identity, msgspec.msgpack.encode(message)])

    def emit(self, *outputs):
        """Sends these outputs as the result of one step."""
        self.send(Outputs(list(outputs)))

    def answer(self, tokens, finish_reason="length", **fields):
        """Answers the next `Submit` in one output, and returns the `Submit`."""
        request = self.expect(Submit)
        self.emit(Output(request.id, 0, tokens, finish_reason, **fields))
        return request

    def replay(self, tokens, finish_reason="stop", **first):
        """Answers the next `Submit` a token at a time. `first` has the first output's fields."""
        request = self.expect(Submit)
        for offset, token in enumerate(tokens):
            reason = finish_reason if offset == len(tokens) - 1 else None
            self.emit(Output(request.id, offset, [token], reason, **({} if offset else first)))
        return request

    def get_with_stats(self, path):
        """Returns the reply to a GET of /status or /metrics, answering `AskStats` with `STATS`."""
        with ThreadPoolExecutor(1) as pool:
            reply = pool.submit(self.http.get, path)
            self.expect(AskStats)
            self.send(Stats(**STATS))
            return reply.result()

    def finish_counts(self):
        """Returns how many requests have ended for each reason, according to /metrics."""
        families = text_string_to_metric_families(self.get_with_stats("/metrics").text)
        [ended] = [family for family in families if family.name == "vllm:request_success"]
        return Counter({each.labels["finished_reason"]: each.value for each in ended.samples})

    def dial(self, **options):
        """Returns a new client of the frontend's ZeroMQ socket, with these socket options."""
        return RawClient(self._socket(zmq.DEALER), self.address, options)

    def _announce(self, max_model_len):
        processes = [Process("scheduler", 11), Process("worker", 12)]
        self.send(EngineInfo("cpu", "float32", max_model_len, 4096, processes))
        assert isinstance(self.report(), ReplicaReady)

    def _socket(self, kind):
        zmq_socket = self._context.socket(kind)
        zmq_socket.rcvtimeo, zmq_socket.linger = RECEIVE_TIMEOUT_MS, 0
        return zmq_socket


class RawClient:
    """A ZeroMQ client that sends and receives single messages, without the client library."""

    def __init__(self, dealer, address, options):
        self.socket = dealer
        for name, value in options.items():
            setattr(dealer, name, value)
        dealer.connect(address)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.socket.close()

    def send(self, message):
        self.socket.send(msgspec.msgpack.encode(message))

    def receive(self):
        """Returns the next reply, skipping the empty `Pieces` that probe for a vanished client."""
        while True:
            reply = msgspec.msgpack.decode(self.socket.recv(), type=ToClient)
            if getattr(reply, "pieces", None) != []:
                return reply


def strict_json(text):
    """Parses JSON, refusing the NaN and Infinity that Python's parser would accept."""

    def refuse(constant):
        raise ValueError(f"{constant} is not JSON")

    return json.loads(text, parse_constant=refuse)


def events(text):
    """Returns the JSON events of a whole stream, which must end in [DONE]."""
    *bodies, done, rest = text.split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    bodies = [body for body in bodies if not body.startswith(":")]
    assert all(body.startswith("data: {") for body in bodies)
    return [strict_json(body.removeprefix("data: ")) for body in bodies]


def named_events(text):
    """Returns the JSON events of a stream in which each event must be named by its type."""
    *bodies, rest = text.split("\n\n")
    assert rest == ""
    pairs = [body.split("\ndata: ") for body in bodies if not body.startswith(":")]
    found = [strict_json(data) for _, data in pairs]
    assert [name for name, _ in pairs] == [f"event: {event['type']}" for event in found]
    return found
