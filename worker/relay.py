"""Passes steps, transfers, adapters and commands from rank 0 to the other ranks, its followers.

Only rank 0 hears the scheduler. Every rank must make the same collective calls in the same
order, so rank 0 relays each step that it runs, together with the number of drafts that it chose.
"""

from collections.abc import Iterator

import msgspec
import zmq

from headrace.ipc.control_messages import RankControl
from headrace.ipc.launcher_messages import ProcessConfig
from headrace.ipc.payloads import Adapter, DropAdapter
from headrace.ipc.process import make_lossless
from headrace.ipc.rank_messages import Relayed, Reset, ToFollower
from headrace.ipc.worker_messages import Forwarded
from headrace.worker.commands import Commands
from headrace.worker.runner import Runner
from headrace.worker.scheduler_link import Answers


class Followers:
    """Rank 0's sockets to the other ranks. Without tensor parallelism there are none."""

    def __init__(
        self, context: zmq.Context[zmq.Socket[bytes]], process_config: ProcessConfig
    ) -> None:
        self._sockets = []
        for rank in range(1, process_config.config.tensor_parallel_size):
            socket = context.socket(zmq.PUSH)
            make_lossless(socket)
            socket.connect(_address(process_config, rank))
            self._sockets.append(socket)

    def send(self, message: ToFollower) -> None:
        if self._sockets:
            frame = msgspec.msgpack.encode(message)
            for socket in self._sockets:
                socket.send(frame)


def relayed_messages(
    context: zmq.Context[zmq.Socket[bytes]], process_config: ProcessConfig
) -> Iterator[ToFollower]:
    """Yields what rank 0 sends to this rank, without end."""
    decode = msgspec.msgpack.Decoder(ToFollower).decode
    socket = context.socket(zmq.PULL)
    make_lossless(socket)
    socket.bind(_address(process_config, process_config.rank))
    while True:
        yield decode(socket.recv())


def follow(
    context: zmq.Context[zmq.Socket[bytes]],
    process_config: ProcessConfig,
    runner: Runner,
    commands: Commands,
) -> None:
    """Runs a follower's loop, which does what rank 0 sends until the process is stopped."""
    answers = Answers(context, process_config)
    for relayed in relayed_messages(context, process_config):
        match relayed:
            case Relayed(step, drafts):
                runner.follow(step, drafts)
            case Forwarded(message):
                update_adapters(message, runner)
            case RankControl() as control:
                commands.run(control, answers.send)
            case Reset():
                runner.reset()
            case transfer:
                runner.transfer(transfer, answers.send)


def update_adapters(message: Adapter | DropAdapter, runner: Runner) -> None:
    """Loads or drops an adapter on this rank."""
    assert runner.adapters is not None
    if isinstance(message, Adapter):
        runner.adapters.load(message)
    else:
        runner.adapters.drop(message.digest)


def _address(process_config: ProcessConfig, rank: int) -> str:
    return f"ipc://{process_config.private_folder}/rank{process_config.replica}.{rank}"
