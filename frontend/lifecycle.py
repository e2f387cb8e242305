"""Tells the launcher that this frontend runs, when a replica comes up, and if a scheduler hangs.

`server.py` runs the coroutines for as long as the frontend serves.
"""

import asyncio
import faulthandler
import os
import signal
from contextlib import closing, suppress

import msgspec
import zmq

from headrace.errors import ServerUnavailableError
from headrace.frontend.engine.channel import Channel
from headrace.frontend.engine.client import EngineClient
from headrace.frontend.engine.replica import Replica
from headrace.ipc.launcher_messages import ChildFailed, Outage, ProcessConfig, ReplicaReady
from headrace.ipc.process import report

SHUTTING_DOWN = "the server is shutting down"
_HEARTBEAT_SECONDS = 2
_QUIET_SECONDS = 15  # A scheduler that has work and is silent for this long gets a probe.
# Probes are counted, not seconds, so that a pause of the frontend is not blamed on the scheduler.
_MAX_MISSED_PROBES = 2


async def send_heartbeats(process_config: ProcessConfig) -> None:
    """Shows the launcher that the event loop is running. Without that, it stops the server."""
    faulthandler.register(signal.SIGUSR2)  # The launcher sends this to a frontend that hangs.
    while process_config.launcher_fd is not None:
        with suppress(OSError):  # The socket fills up while the launcher is stopped by Ctrl-Z.
            os.write(process_config.launcher_fd, b".")
        await asyncio.sleep(_HEARTBEAT_SECONDS)


def stop_reason(process_config: ProcessConfig) -> str:
    """Returns what to tell clients at shutdown, with the cause if the launcher has given up."""
    with suppress(OSError):  # There is nothing to read after an ordinary stop.
        if process_config.launcher_fd is not None:
            cause = os.read(process_config.launcher_fd, 4096).decode()
            return f"{SHUTTING_DOWN} after a failure: {cause}"
    return SHUTTING_DOWN


async def report_when_ready(
    replica: Replica, process_config: ProcessConfig, listening: asyncio.Event
) -> None:
    """Sends `ReplicaReady` each time the replica comes up, but not before HTTP is `listening`."""
    await listening.wait()
    while True:
        await replica.came_up.wait()
        replica.came_up.clear()
        assert replica.info is not None
        ready = ReplicaReady(replica.info, replica.number, process_config.rank)
        await asyncio.to_thread(report, process_config.report_address, ready)


async def follow_outages(
    context: zmq.Context[zmq.Socket[bytes]], engine: EngineClient, process_config: ProcessConfig
) -> None:
    """Tells the engine whenever the launcher lets the server go on without its model."""
    socket = context.socket(zmq.PULL)
    socket.bind(process_config.outage_address(process_config.rank))
    decode = msgspec.msgpack.Decoder(Outage).decode
    with closing(Channel(socket, lambda: engine.set_outage(decode(socket.recv()).reason))):
        await asyncio.Future()


async def watch_scheduler(replica: Replica, process_config: ProcessConfig) -> None:
    """Sends `ChildFailed` if the scheduler keeps requests waiting and does not answer probes.

    Silence alone proves nothing, since a step may be long. But a healthy scheduler still answers
    a request for its stats during a step, so that request serves as the probe.
    """
    missed_probes = 0
    while True:
        heard_before = replica.heard
        open_before = set(replica.open)
        await asyncio.sleep(_QUIET_SECONDS)
        kept_waiting = replica.heard == heard_before and not open_before.isdisjoint(replica.open)
        if kept_waiting:
            with suppress(ServerUnavailableError):
                await replica.stats()
        if kept_waiting and replica.connected and replica.heard == heard_before:
            missed_probes += 1
        else:
            missed_probes = 0
        if missed_probes == _MAX_MISSED_PROBES and replica.info:
            restarts = replica.info.restarts["scheduler"]
            hung = ChildFailed(
                "scheduler", replica.number, restarts, "the scheduler does not answer"
            )
            await asyncio.to_thread(report, process_config.report_address, hung)
