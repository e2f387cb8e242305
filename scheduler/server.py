"""Runs the scheduler process: the socket loop between the frontends, `Scheduler` and the worker.

The loop sleeps until a message, a log line or a deadline is due. After a result it sends the next
step first and the frontends' outputs second, because the GPU may be running out of work meanwhile.
Each worker gets new sockets and a new `Scheduler`, so only the totals outlive a worker.
"""

import gc
import logging
import math
import os
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import msgspec
import zmq

from headrace.ipc.control_messages import Control, RankDone
from headrace.ipc.curve import secure_server
from headrace.ipc.frames import encode_frames, receive_message, send_frames
from headrace.ipc.launcher_messages import ChildFailed, ProcessConfig
from headrace.ipc.payloads import Adapter, DropAdapter
from headrace.ipc.pixel_table import PixelTable
from headrace.ipc.process import keep_alive, make_lossless, report, watch_disconnects
from headrace.ipc.scheduler_messages import (
    Abort,
    AskStats,
    EngineInfo,
    FromScheduler,
    Hello,
    Interrupted,
    Outputs,
    Process,
    Submit,
    ToScheduler,
)
from headrace.ipc.worker_messages import (
    AwaitTower,
    Copied,
    Flush,
    Forwarded,
    FromWorker,
    GrammarCompiled,
    Grown,
    MaskReady,
    StepResult,
    TowerLoaded,
    ToWorker,
    WorkerReady,
)
from headrace.scheduler.pacing import MAX_DEPTH, Pipeline
from headrace.scheduler.scheduler import Scheduler
from headrace.scheduler.stats.logger import StatsLogger, read_interval
from headrace.scheduler.stats.totals import map_totals

logger = logging.getLogger(__name__)

# These are plain integers, since arithmetic on pyzmq's enums costs as much as a socket call.
_POLLIN, _EVENTS = int(zmq.POLLIN), int(zmq.EVENTS)


def serve(process_config: ProcessConfig) -> None:
    """Serves one worker after another, until the launcher stops this process."""
    log_interval = 0 if process_config.config.disable_log_stats else read_interval()
    while True:
        _serve_one_worker(process_config, log_interval)


def _serve_one_worker(process_config: ProcessConfig, log_interval: float) -> None:
    """Binds new sockets, waits for a worker, and schedules its steps until that worker is gone.

    Closing the sockets afterwards is what tells the frontends to submit their requests again.
    """
    with (
        zmq.Context() as context,
        ExitStack() as before_context_closes,
        context.socket(zmq.ROUTER) as frontends,
        context.socket(zmq.ROUTER) as workers,
        watch_disconnects(workers) as disconnects,
    ):
        make_lossless(frontends)
        make_lossless(workers)
        frontends.linger = 1000  # Milliseconds for `Interrupted` to get out after the close.
        if process_config.step_key:
            stop_authenticator = secure_server(workers, process_config.step_key)
            before_context_closes.callback(stop_authenticator)
            keep_alive(workers)
        frontends.bind(process_config.request_addresses[process_config.replica])
        workers.bind(process_config.step_addresses[process_config.replica])
        # This blocks until the worker is ready. What the frontends send waits in their socket.
        server = Server(frontends, workers, process_config)
        gc.collect()
        gc.freeze()  # Otherwise each full collection would walk the pools' lists of blocks.
        server.run(disconnects, log_interval)
        gc.unfreeze()
        workers.disable_monitor()


class Server:
    """Feeds a `Scheduler` from the sockets and sends out its steps and outputs, for one worker."""

    def __init__(
        self,
        frontends: zmq.Socket[bytes],
        workers: zmq.Socket[bytes],
        process_config: ProcessConfig,
    ) -> None:
        """Blocks until a worker says that it is ready."""
        self._frontends = frontends
        self._workers = workers
        self._process_config = process_config
        self._decode_from_worker = msgspec.msgpack.Decoder(FromWorker).decode
        ready = None
        while not isinstance(ready, WorkerReady):  # Other messages were for the previous scheduler.
            self._worker = workers.recv()
            frame = workers.recv(copy=False)
            ready = self._decode_from_worker(frame.buffer)
        self._ready = ready
        self._worker_fd = frame.get(zmq.SRCFD)  # Disconnect events name a connection by this.
        totals = map_totals(Path(process_config.private_folder, f"totals{process_config.replica}"))
        self._scheduler = Scheduler(
            ready,
            MAX_DEPTH,
            restarts=process_config.restarts,
            prefix_caching=process_config.config.enable_prefix_caching,
            totals=totals,
            first_copy=time.monotonic_ns(),
        )
        self._pipeline = Pipeline(on_gpu=ready.device.startswith("cuda"))
        self._step_seconds = process_config.config.step_seconds(ready.device)
        self._deadline = math.inf  # The worker's next result is due by then.
        self._command: Control | None = None  # The command that the deadline is for, if any.
        self._greeted: dict[bytes, PixelTable] = {}  # By each frontend that has said `Hello`.
        self._flushed = False  # Whether a `Flush` has followed the newest step.
        self._info = EngineInfo(
            device=ready.device,
            dtype=ready.dtype,
            max_model_len=ready.max_model_len,
            kv_cache_tokens=self._scheduler.cache.tokens,
            host_cache_tokens=self._scheduler.cache.host.tokens,
            processes=[
                Process("scheduler", os.getpid()),
                *(Process("worker", pid) for pid in ready.pids),
            ],
            restarts={"worker": ready.restarts, "scheduler": process_config.restarts},
        )
        self._decode_from_frontend = msgspec.msgpack.Decoder(ToScheduler).decode
        if ready.tower:
            self._send_to_worker(AwaitTower())

    def run(self, disconnects: zmq.Socket[bytes], log_interval: float) -> None:
        """Serves until the worker is gone, and then tells the frontends what it was busy with."""
        scheduler = self._scheduler
        stats_logger = StatsLogger(scheduler.stats, log_interval)
        sockets = [(self._frontends, _POLLIN), (self._workers, _POLLIN), (disconnects, _POLLIN)]
        while True:
            wait_ms = stats_logger.log_if_due(busy=bool(scheduler.in_flight))
            if self._deadline < math.inf:  # A wait of -1 has no limit.
                left_ms = max(math.ceil(1000 * (self._deadline - time.monotonic())), 0)
                wait_ms = left_ms if wait_ms < 0 else min(wait_ms, left_ms)
            readable = dict(zmq.zmq_poll(sockets, wait_ms))
            if self._workers in readable:
                if not self._read_worker():
                    break
            elif disconnects in readable:
                # Over TCP anyone can connect and hang up, so check whose connection this was.
                # An event is a 2-byte type followed by the connection's file descriptor.
                event, _ = disconnects.recv_multipart()
                if int.from_bytes(event[2:], sys.byteorder) == self._worker_fd:
                    break
            elif time.monotonic() >= self._deadline:
                self._report_overdue()
            if self._frontends in readable:
                self._read_frontends()
            self._send_steps()
            for frontend, outputs in scheduler.take_outputs(admissions=True).items():
                self._send_to_frontend(frontend, Outputs(outputs))
            if scheduler.control.has_work:
                self._advance_commands()
        for frontend, ids in scheduler.suspects().items():
            self._send(self._frontends, frontend, Interrupted(ids))

    def _read_worker(self) -> bool:
        """Handles one message. Returns False if it is a `WorkerReady`, which means a new worker."""
        self._workers.recv()  # Which of the worker's sockets sent this does not matter.
        message = self._decode_from_worker(self._workers.recv())
        if isinstance(message, StepResult):
            self._scheduler.commit(message)
            self._pipeline.note_result(time.monotonic())
            self._deadline = math.inf
        elif isinstance(message, GrammarCompiled):
            self._scheduler.grammar_compiled(message)
        elif isinstance(message, MaskReady):
            self._scheduler.mask_ready(message)
        elif isinstance(message, TowerLoaded):
            self._scheduler.tower_loaded(message)
        elif isinstance(message, Copied | Grown):
            self._scheduler.transfer_done(message)
            if not (self._scheduler.in_flight or self._command):
                self._deadline = math.inf
        elif isinstance(message, RankDone):
            self._scheduler.control.rank_done(message)
        return not isinstance(message, WorkerReady)

    def _advance_commands(self) -> None:
        """Sends the control commands and answers that are due, and any steps that they allow."""
        control = self._scheduler.control
        commands, answers = control.advance()
        for command in commands:
            self._send_to_worker(command)
        if control.running is not self._command:
            self._command, self._deadline = control.running, math.inf
            if self._command:
                self._deadline = time.monotonic() + self._command_seconds(self._command)
        for frontend, answer in answers:
            self._send_to_frontend(frontend, answer)
        self._send_steps()

    def _command_seconds(self, control: Control) -> float:
        return control.timeout or self._process_config.startup_seconds

    def _report_overdue(self) -> None:
        """Asks the launcher to replace a worker whose step or command is past its deadline."""
        pid = self._ready.pids[0]
        work = f"a step in {self._step_seconds:g} s (--step-timeout)"
        if self._command:
            work = f"a control command in {self._command_seconds(self._command):g} s"
        message = f"the worker (pid {pid}) has not finished {work}"
        hung = ChildFailed("worker", self._process_config.replica, self._ready.restarts, message)
        report(self._process_config.report_address, hung)
        self._deadline = math.inf

    def _read_frontends(self) -> None:
        """Handles every waiting message, so that a burst of requests is planned as one batch."""
        socket, scheduler = self._frontends, self._scheduler
        while socket.get(_EVENTS) & _POLLIN:  # type: ignore[operator]
            frontend = socket.recv()
            match receive_message(socket, self._decode_from_frontend):
                case Hello():
                    self._greeted[frontend] = PixelTable()
                    self._send_to_frontend(frontend, self._info)
                case _ if frontend not in self._greeted:
                    pass  # The message was meant for the previous scheduler.
                case Submit() as submit:
                    submit.spans = list(map(self._greeted[frontend].restore, submit.spans))
                    scheduler.add(frontend, submit)
                case Abort(ids):
                    scheduler.abort(frontend, ids)
                case AskStats():
                    self._send_to_frontend(frontend, scheduler.stats())
                case Adapter() | DropAdapter() as message:
                    self._send_to_worker(Forwarded(message))
                case Control() as control:
                    scheduler.control.add(frontend, control)

    def _send_steps(self) -> None:
        """Sends every step that can be planned now, and starts the deadline for the next result."""
        while True:
            has_room = len(self._scheduler.in_flight) < self._pipeline.depth
            step = self._scheduler.plan() if has_room else None
            for transfer in self._scheduler.take_transfers():
                self._send_to_worker(transfer)
            if step is None:
                break
            self._send_to_worker(step)
            self._flushed = False
        is_busy = self._scheduler.in_flight or self._scheduler.cache.host.copies
        if is_busy and self._deadline == math.inf:
            self._deadline = time.monotonic() + self._step_seconds
        # The worker holds back its newest result until it learns whether a step follows.
        if len(self._scheduler.in_flight) == 1 and not self._flushed:
            self._send_to_worker(Flush())
            self._flushed = True
        for message in self._scheduler.grammars.take_messages():
            self._send_to_worker(message)

    def _send_to_worker(self, message: ToWorker) -> None:
        self._send(self._workers, self._worker, message)  # If it is gone, `run` gets an event.

    def _send_to_frontend(self, frontend: bytes, message: FromScheduler) -> None:
        if not self._send(self._frontends, frontend, message):
            logger.warning("a frontend has gone; aborting its requests")
            self._scheduler.abort_all(frontend)
            self._greeted.pop(frontend, None)  # This frees its pictures.
            self._send_steps()  # Use the freed slots now, since no further message may come.

    def _send(self, socket: zmq.Socket[bytes], peer: bytes, message: msgspec.Struct) -> bool:
        """Sends a message through a ROUTER. Returns False if the peer is no longer connected."""
        try:
            send_frames(socket, [peer, *encode_frames(message)])
        except zmq.ZMQError as error:
            if error.errno != zmq.EHOSTUNREACH:
                raise
            return False
        return True
