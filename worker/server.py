"""The worker's socket loop. Steps run, and are answered, in the order they came."""

import gc
import os

import msgspec
import torch
import zmq

from headrace.process import make_lossless
from headrace.protocol import (
    Assignment,
    CompileGrammar,
    Flush,
    GrammarCompiled,
    Step,
    ToWorker,
    WorkerReady,
)
from headrace.worker.grammar import GrammarCompiler
from headrace.worker.startup import start_runner


@torch.inference_mode()
def serve(assignment: Assignment) -> None:
    context = zmq.Context()
    # A socket belongs to one thread, so the grammar compiler's thread answers through its own.
    steps, notices = context.socket(zmq.DEALER), context.socket(zmq.DEALER)
    for socket in (steps, notices):
        make_lossless(socket)
        socket.connect(assignment.step_address)

    def notify(compiled: GrammarCompiled) -> None:
        notices.send(msgspec.msgpack.encode(compiled))

    compiler = GrammarCompiler(assignment.model)
    runner, capacity = start_runner(assignment.config, assignment.model, compiler)
    gc.collect()
    gc.freeze()  # Walking torch's modules in a full collection would stall a step.

    encode, decode = msgspec.msgpack.Encoder().encode, msgspec.msgpack.Decoder(ToWorker).decode
    ready = WorkerReady(
        pid=os.getpid(),
        device=str(runner.model.device),
        dtype=capacity.dtype,
        max_model_len=capacity.max_model_len,
        max_num_seqs=capacity.slots,
        max_num_batched_tokens=capacity.step_tokens,
        rows=capacity.rows,
        groups=runner.cache.groups,
    )
    steps.send(encode(ready))
    while True:
        match decode(steps.recv()):
            case Step() as step:
                for result in runner.run(step):
                    steps.send(encode(result))
            case Flush():
                for result in runner.flush():
                    steps.send(encode(result))
            case CompileGrammar(grammar):
                compiler.compile_soon(grammar, notify)
