"""Starts and supervises a server's workers, frontends and schedulers, in the launcher process.

`headrace serve` and `hosted.py` call `serve`. Quick checks come before slow work, so that a mistake
is reported at once. Whether `serve` returns or raises, it stops its children and closes its
sockets.
"""

import os
import signal
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import NoReturn

from msgspec.structs import replace

from headrace.checkpoint.model_config import ModelConfig
from headrace.config.flags import flag_name
from headrace.config.server_config import ServerConfig
from headrace.errors import StartupError
from headrace.ipc.scheduler_messages import EngineInfo
from headrace.launcher import listeners
from headrace.launcher.children import stop_all
from headrace.launcher.early_http import answering_probes
from headrace.launcher.models.memory_plan import share_memory
from headrace.launcher.models.processes import ModelProcesses
from headrace.launcher.models.supervision import Supervision
from headrace.launcher.tls import check_tls

OnReady = Callable[[ServerConfig, list[ModelConfig], list[EngineInfo]], None]

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_TIMEOUT_VARIABLES = ("HEADRACE_STARTUP_TIMEOUT", "VLLM_ENGINE_READY_TIMEOUT_S")


def serve(config: ServerConfig, on_ready: OnReady, *, use_default_socket: bool) -> None:
    """Runs a server until a signal stops it. Raises StartupError on failure, even after start-up.

    `on_ready` is called when the server can take requests. It gets a copy of `config` that holds
    the port and socket in use, and each model and its engine. With `use_default_socket`, the server
    takes the socket that `Client()` looks for, if that is free.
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
    folder = listeners.make_private_folder(stack, len(config.each_model))
    client_address = _claim_client_address(stack, config, folder, use_default_socket)
    port = http_sockets[0].getsockname()[1]
    config = replace(config, port=port, socket=client_address)

    downloads = stack.enter_context(ExitStack())
    downloads.enter_context(answering_probes(http_sockets, config))
    # The children's interpreters start up while the models are being found or downloaded.
    models = [
        ModelProcesses(stack, config, index, folder, startup_seconds)
        for index in range(len(config.each_model))
    ]
    signal.signal(signal.SIGTERM, _stop)  # `ray.init` may have installed a handler of its own.
    stack.callback(lambda: stop_all([group for each in models for group in each.groups.values()]))
    for each in models:
        each.start(http_fds)

    for each in models[1:]:  # A mistake in the last model must not wait for the first's weights.
        each.preview()
    process_configs = [each.resolve(client_address, http_fds) for each in models]
    if config.models:
        process_configs = share_memory(config, process_configs)
    downloads.close()
    for listener in http_sockets:  # The frontends have inherited them.
        listener.close()
    supervision = Supervision(stack, models, process_configs)

    def drain(number: int, frame: object) -> None:
        """Lets open requests finish. A second SIGTERM, or one during start-up, stops at once."""
        if supervision.draining or not supervision.has_served:
            raise KeyboardInterrupt
        supervision.drain()

    signal.signal(signal.SIGTERM, drain)
    supervision.run(partial(on_ready, config, [each.model for each in process_configs]))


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
