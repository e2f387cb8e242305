"""Starts and supervises a server's workers, frontends and schedulers, in the launcher process.

`headrace serve` and `hosted.py` call `serve`. Quick checks come before slow work, so that a mistake
is reported at once. Whether `serve` returns or raises, it stops its children and closes its
sockets.
"""

import os
import signal
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NoReturn

import msgspec
import zmq

from headrace.checkpoint.adapter_files import resolve_adapters
from headrace.checkpoint.model_files import resolve_draft_model, resolve_model
from headrace.config.flags import flag_name
from headrace.config.server_config import ServerConfig
from headrace.errors import StartupError
from headrace.ipc.launcher_messages import ProcessConfig
from headrace.ipc.scheduler_messages import EngineInfo, Role
from headrace.launcher import listeners
from headrace.launcher.children import ChildGroup, LocalGroup, stop_all
from headrace.launcher.compatibility import check_combinations, check_draft_model
from headrace.launcher.early_http import answering_probes
from headrace.launcher.supervisor import GroupId, Supervisor
from headrace.launcher.tls import check_tls

OnReady = Callable[[ServerConfig, EngineInfo], None]

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_TIMEOUT_VARIABLES = ("HEADRACE_STARTUP_TIMEOUT", "VLLM_ENGINE_READY_TIMEOUT_S")
_REPLICA_ROLES: tuple[Role, ...] = ("worker", "scheduler")


def serve(config: ServerConfig, on_ready: OnReady, *, use_default_socket: bool) -> None:
    """Runs a server until a signal stops it. Raises StartupError on failure, even after start-up.

    `on_ready` is called when the server can take requests. It gets a copy of `config` that holds
    the port and socket in use. With `use_default_socket`, the server takes the socket that
    `Client()` looks for, if that is free.
    """
    with suppress(KeyboardInterrupt), ExitStack() as stack:
        for number in _STOP_SIGNALS:
            under_nohup = number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN
            if not under_nohup:
                signal.signal(number, _stop)
        try:
            _run(stack, config, on_ready, use_default_socket)
        finally:
            for number in _STOP_SIGNALS:  # A second Ctrl-C must not cut the clean-up short.
                signal.signal(number, lambda *_: None)


def _run(
    stack: ExitStack, config: ServerConfig, on_ready: OnReady, use_default_socket: bool
) -> None:
    """Starts the server and supervises it. Every clean-up action is registered on `stack`."""
    startup_seconds = _read_startup_timeout()
    check_tls(config)
    http_sockets = listeners.bind_http(stack, config.host, config.port, bool(config.api_key))
    http_fds = [listener.fileno() for listener in http_sockets]
    folder = listeners.make_private_folder(stack)
    client_address = _claim_client_address(stack, config, folder, use_default_socket)
    port = http_sockets[0].getsockname()[1]
    config = msgspec.structs.replace(config, port=port, socket=client_address)

    downloads = stack.enter_context(ExitStack())
    downloads.enter_context(answering_probes(http_sockets, config))
    ray_cluster = None
    if config.distributed_executor_backend == "ray":
        from headrace.launcher.ray_workers import RayCluster

        ray_cluster = RayCluster(stack, config, startup_seconds)
        signal.signal(signal.SIGTERM, _stop)  # `ray.init` has installed a handler of its own.

    def spawn(group_id: GroupId) -> ChildGroup:
        role, replica = group_id
        if role == "frontend":
            return LocalGroup(role, config.api_server_count, http_fds)
        if role == "scheduler":
            return LocalGroup(role)
        if ray_cluster:
            return ray_cluster.spawn(replica)
        return LocalGroup(role, config.tensor_parallel_size)

    # The children's interpreters start up while the model is being found or downloaded.
    replicas = range(config.data_parallel_size)
    group_ids: list[GroupId] = [(role, replica) for replica in replicas for role in _REPLICA_ROLES]
    group_ids.insert(1, ("frontend", 0))  # Right after the first worker.
    groups: dict[GroupId, ChildGroup] = {}
    stack.callback(stop_all, groups.values())  # A live view, so it includes later replacements.
    for group_id in group_ids:
        groups[group_id] = spawn(group_id)

    model = resolve_model(config, folder)
    check_combinations(config, model)
    local_step_addresses = [f"ipc://{folder}/step{replica}" for replica in replicas]
    process_config = ProcessConfig(
        config=resolve_adapters(config, model),
        model=model,
        client_address=client_address,
        http_fds=http_fds,
        request_addresses=[f"ipc://{folder}/request{replica}" for replica in replicas],
        step_addresses=ray_cluster.step_addresses if ray_cluster else local_step_addresses,
        report_address=f"ipc://{folder}/report.sock",
        draft_model=check_draft_model(config, resolve_draft_model(config, model, folder)),
        private_folder=str(folder),
        step_key=ray_cluster.step_key if ray_cluster else None,
        startup_seconds=startup_seconds,
    )
    downloads.close()
    for listener in http_sockets:  # The frontends have inherited them.
        listener.close()
    context = stack.enter_context(zmq.Context())
    reports = stack.enter_context(context.socket(zmq.PULL))
    reports.bind(process_config.report_address)
    supervisor = Supervisor(groups, spawn, process_config)

    def drain(number: int, frame: object) -> None:
        """Lets open requests finish. A second SIGTERM, or one during start-up, stops at once."""
        if supervisor.draining or not supervisor.has_served:
            raise KeyboardInterrupt
        supervisor.drain()

    signal.signal(signal.SIGTERM, drain)
    supervisor.run(reports, lambda engine: on_ready(config, engine))


def _claim_client_address(
    stack: ExitStack, config: ServerConfig, private_folder: Path, use_default_socket: bool
) -> str:
    """Reserves the ZeroMQ address at which the client library will reach the frontend."""
    if config.socket:
        if config.socket.startswith("tcp://") and not config.api_key:
            raise StartupError(
                f"--socket {config.socket} needs {flag_name('api_key')}, as all TCP does"
            )
        return listeners.claim_socket(stack, config.socket)
    if use_default_socket and (address := listeners.claim_default_socket(stack)):
        return address
    return f"ipc://{private_folder}/client.sock"


def _read_startup_timeout() -> float:
    name = next(filter(os.getenv, _TIMEOUT_VARIABLES), "")
    text = os.getenv(name, "600")
    with suppress(ValueError):
        if float(text) > 0:
            return float(text)
    raise StartupError(f"{name} must be a number of seconds, not {text!r}")


def _stop(number: int, frame: object) -> NoReturn:
    """Makes every stop signal act like Ctrl-C, on which the hub's library cancels a download."""
    raise KeyboardInterrupt
