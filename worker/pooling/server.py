"""Runs the worker process of a pooling model, as `worker/server.py` does for any other."""

import gc
from functools import partial

import torch
import zmq

from headrace.ipc.control_messages import Failure, RankControl, RankDone, Residency
from headrace.ipc.launcher_messages import ProcessConfig, WorkerLoaded
from headrace.ipc.process import report
from headrace.ipc.rank_messages import Relayed
from headrace.ipc.worker_messages import Flush, Move, Step
from headrace.worker.commands import failure_of
from headrace.worker.pooling.runner import PoolingRunner
from headrace.worker.pooling.start import start_pooling
from headrace.worker.ranks import Ranks
from headrace.worker.relay import Followers, relayed_messages
from headrace.worker.scheduler_link import Answers, StepLink

_REFUSAL = Failure("a pooling model cannot have its weights replaced", refused=True)


def serve_pooling(
    context: zmq.Context[zmq.Socket[bytes]],
    process_config: ProcessConfig,
    device: torch.device,
    ranks: Ranks | None,
) -> None:
    """Loads the model, and then runs steps until the launcher stops this process."""
    config, rank, restarts = process_config.config, process_config.rank, process_config.restarts
    runner, ready = start_pooling(config, process_config.model, device, ranks, restarts)
    gc.collect()
    gc.freeze()  # Walking torch's modules in a full collection would stall a step.
    answers = Answers(context, process_config)
    if rank:
        for relayed in relayed_messages(context, process_config):
            match relayed:
                case Relayed(step):
                    list(runner.run(step))
                case Move():
                    runner.move(relayed)
                case RankControl():
                    answers.send(_run_command(relayed, runner, rank))
        return

    followers = Followers(context, process_config)
    report(process_config.report_address, WorkerLoaded(process_config.replica, restarts))
    link = StepLink(context, process_config)
    for message in link.messages(ready, runner.reset):
        match message:
            case Step():
                followers.send(Relayed(message, {}))
                link.send_all(runner.run(message))
            case Flush():
                link.send_all(runner.flush())
            case Move():
                followers.send(message)
                runner.move(message)
            case RankControl():
                followers.send(message)
                answers.send(_run_command(message, runner, rank))


def _run_command(control: RankControl, runner: PoolingRunner, rank: int) -> RankDone:
    failure: Failure | None = _REFUSAL
    if isinstance(control.command, Residency) and runner.sleeper:
        failure = failure_of(partial(runner.sleeper.apply, control.command))
    return RankDone(control.number, rank, failure)
