"""The socket loop around the scheduler. It sleeps until a message or a log line is due.

Between a result and the next step the device may be running dry, so outputs are encoded after.
"""

import gc
import logging
import os

import msgspec
import zmq

from headrace.process import make_lossless
from headrace.protocol import (
    BLOCK_SIZE,
    Abort,
    Adapter,
    AskStats,
    Assignment,
    CompileGrammar,
    DropAdapter,
    EngineInfo,
    Flush,
    Forwarded,
    FromScheduler,
    GrammarCompiled,
    Hello,
    Outputs,
    Process,
    StepResult,
    Submit,
    ToScheduler,
    ToWorker,
    WorkerReady,
)
from headrace.scheduler.pulse import Pulse, read_interval
from headrace.scheduler.scheduler import Scheduler

logger = logging.getLogger(__name__)

# As plain integers: arithmetic on pyzmq's enums costs about as much as the call that takes them.
_POLLIN, _EVENTS, _SNDMORE = int(zmq.POLLIN), int(zmq.EVENTS), int(zmq.SNDMORE)


def serve(assignment: Assignment) -> None:
    log_interval = read_interval()
    with (
        zmq.Context() as context,
        context.socket(zmq.ROUTER) as frontends,
        context.socket(zmq.ROUTER) as workers,
    ):
        make_lossless(frontends)
        make_lossless(workers)
        frontends.bind(assignment.request_address)
        workers.bind(assignment.step_address)
        # Until the worker is ready, whatever the frontends send waits in their socket.
        worker, frame = workers.recv_multipart()
        server = Server(frontends, workers, worker, msgspec.msgpack.decode(frame, type=WorkerReady))
        gc.freeze()  # Or each full collection would walk the pools' lists of blocks.
        server.run(log_interval)


class Server:
    def __init__(
        self,
        frontends: zmq.Socket[bytes],
        workers: zmq.Socket[bytes],
        worker: bytes,
        ready: WorkerReady,
    ) -> None:
        self._frontends = frontends
        self._workers = workers
        self._worker = worker
        self._scheduler = Scheduler(ready)
        self._flushed = False
        self._info = EngineInfo(
            device=ready.device,
            dtype=ready.dtype,
            max_model_len=ready.max_model_len,
            kv_cache_tokens=min(group.blocks for group in ready.groups) * BLOCK_SIZE,
            processes=[Process("scheduler", os.getpid()), Process("worker", ready.pid)],
        )
        self._encode = msgspec.msgpack.Encoder().encode
        self._decode_request = msgspec.msgpack.Decoder(ToScheduler).decode
        self._decode_result = msgspec.msgpack.Decoder(StepResult | GrammarCompiled).decode

    def run(self, log_interval: float) -> None:
        scheduler, pulse = self._scheduler, Pulse(self._scheduler.stats, log_interval)
        sockets = [(self._frontends, _POLLIN), (self._workers, _POLLIN)]
        while True:
            readable = dict(zmq.zmq_poll(sockets, pulse.beat(busy=bool(scheduler.in_flight))))
            if self._workers in readable:
                self._read_worker()
            if self._frontends in readable:
                self._read_frontends()
            self._send_steps()
            for frontend, outputs in scheduler.take_outputs(admissions=True).items():
                self._tell_frontend(frontend, Outputs(outputs))

    def _read_worker(self) -> None:
        self._workers.recv()  # Which of the worker's sockets sent this does not matter.
        message = self._decode_result(self._workers.recv())
        if isinstance(message, StepResult):
            self._scheduler.commit(message)
        else:
            self._scheduler.grammar_compiled(message)

    def _read_frontends(self) -> None:
        """Take every waiting message, so that a burst is planned as one batch."""
        socket, scheduler = self._frontends, self._scheduler
        while socket.get(_EVENTS) & _POLLIN:  # type: ignore[operator]
            frontend = socket.recv()
            match self._decode_request(socket.recv()):
                case Submit() as submit:
                    scheduler.add(frontend, submit)
                case Abort(ids):
                    scheduler.abort(frontend, ids)
                case AskStats():
                    self._tell_frontend(frontend, scheduler.stats())
                case Adapter() | DropAdapter() as message:
                    self._tell_worker(Forwarded(message))
                case Hello():
                    self._tell_frontend(frontend, self._info)
        for grammar in scheduler.grammars.take_unasked():
            self._tell_worker(CompileGrammar(grammar))

    def _send_steps(self) -> None:
        while (step := self._scheduler.plan()) is not None:
            self._tell_worker(step)
            self._flushed = False
        # The worker holds back its newest result until it learns whether a step follows.
        if len(self._scheduler.in_flight) == 1 and not self._flushed:
            self._tell_worker(Flush())
            self._flushed = True

    def _tell_worker(self, message: ToWorker) -> None:
        # Exiting here would race with the launcher, which reports the worker as the cause.
        if not self._send(self._workers, self._worker, message):
            logger.error("the worker has gone; a %s was not delivered", type(message).__name__)

    def _tell_frontend(self, frontend: bytes, message: FromScheduler) -> None:
        if not self._send(self._frontends, frontend, message):
            logger.warning("a frontend has gone; aborting its requests")
            self._scheduler.abort_all(frontend)
            self._send_steps()  # No message may come to put the freed slots to use.

    def _send(self, socket: zmq.Socket[bytes], peer: bytes, message: msgspec.Struct) -> bool:
        """Returns False if the peer is no longer connected."""
        frame = self._encode(message)
        try:
            socket.send(peer, _SNDMORE)
        except zmq.ZMQError as error:
            if error.errno != zmq.EHOSTUNREACH:
                raise
            return False
        socket.send(frame)
        return True
