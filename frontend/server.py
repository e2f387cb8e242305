"""Builds the frontend's parts, and runs their event loop: HTTP, the client socket and the engine.

SIGTERM stops the frontend at once, and SIGUSR1 after its open requests have finished. A replica is
reported ready only once both listeners are up and its scheduler has answered.
"""

import asyncio
import gc
import resource
import signal
import socket
import sys
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import uvicorn
import uvloop
import zmq
from msgspec.structs import replace
from starlette.types import ASGIApp

from headrace.config.model_list import naming_model
from headrace.config.server_config import ServerConfig
from headrace.frontend.api.app import build_app
from headrace.frontend.api.headers import DateHeader, HttpProtocol
from headrace.frontend.api.responses.shared_store import SharedStore
from headrace.frontend.engine.client import EngineClient
from headrace.frontend.input_processor import InputProcessor
from headrace.frontend.inputs.defaults import Defaults, read_defaults
from headrace.frontend.lifecycle import (
    SHUTTING_DOWN,
    follow_outages,
    report_when_ready,
    send_heartbeats,
    stop_reason,
    watch_scheduler,
)
from headrace.frontend.limits.offload import SWITCH_SECONDS
from headrace.frontend.refusals import Refusals
from headrace.frontend.rpc.server import ClientServer
from headrace.frontend.served_models import ServedModels
from headrace.frontend.text.tokenizer import Tokenizer
from headrace.ipc.launcher_messages import ProcessConfig

# This must exceed clients' own idle limits, or they may send on a connection that is closing.
KEEP_ALIVE_SECONDS = 600
BACKLOG = 4096  # Connections that may wait to be accepted.


class HttpServer(uvicorn.Server):
    """A uvicorn server that runs until `stop` is set.

    It leaves out uvicorn's signal handlers, and the timer that would wake the process while idle.
    """

    def __init__(
        self, app: ASGIApp, config: ServerConfig, refusals: Refusals, stop: asyncio.Event
    ) -> None:
        settings = uvicorn.Config(
            app,
            http=partial(HttpProtocol, refusals),  # type: ignore[arg-type]
            ws="none",
            lifespan="off",
            interface="asgi3",
            log_level="warning",
            access_log=False,
            proxy_headers=False,
            backlog=BACKLOG,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=1,
            ssl_certfile=config.ssl_certfile,
            ssl_keyfile=config.ssl_keyfile,
            ssl_ca_certs=config.ssl_ca_certs,
            ssl_cert_reqs=config.ssl_cert_reqs,
            ssl_ciphers=config.ssl_ciphers,
        )
        super().__init__(settings)
        self.server_state.default_headers = DateHeader()
        self.listening = asyncio.Event()
        self._stop = stop

    def capture_signals(self) -> AbstractContextManager[None]:  # type: ignore[override]
        return nullcontext()

    async def main_loop(self) -> None:
        self.listening.set()
        await self._stop.wait()


def run(process_config: ProcessConfig) -> None:
    """Loads each tokenizer and sampling defaults, and serves until the frontend is stopped."""
    _raise_file_limit()
    others = [replace(each, rank=process_config.rank) for each in process_config.other_models]
    loaded = [_load(each) for each in (process_config, *others)]
    # A full collection would walk transformers' many objects and pause every stream. So they are
    # left out, and collections are made rarer (Python's default threshold is 700 allocations).
    gc.freeze()
    gc.set_threshold(20_000)
    sys.setswitchinterval(SWITCH_SECONDS)
    uvloop.run(_serve(process_config, loaded))


class _Loaded(NamedTuple):
    """What is read of one model before the event loop starts."""

    process_config: ProcessConfig
    tokenizer: Tokenizer
    defaults: Defaults


def _load(process_config: ProcessConfig) -> _Loaded:
    model, config = process_config.model, process_config.config
    with naming_model(process_config.label):
        defaults = read_defaults(Path(model.folder), config, process_config.rank)
        tokenizer = Tokenizer(Path(model.tokenizer_folder), model.vocab_size, config)
    return _Loaded(process_config, tokenizer, defaults)


def _connect(context: zmq.Context[zmq.Socket[bytes]], loaded: _Loaded) -> InputProcessor:
    process_config, tokenizer, defaults = loaded
    config = process_config.config
    engine = EngineClient(context, process_config.request_addresses, config.max_queued_requests)
    with naming_model(process_config.label):
        return InputProcessor(process_config.model, tokenizer, defaults, config, engine)


def _raise_file_limit() -> None:
    """Raises the limit on open files, usually 1,024, because each connection counts as one."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):  # Some systems refuse a hard limit of infinity.
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


async def _serve(process_config: ProcessConfig, loaded: list[_Loaded]) -> None:
    config = process_config.config
    loop = asyncio.get_running_loop()
    context = zmq.Context()
    stop, draining = asyncio.Event(), asyncio.Event()
    models = ServedModels([_connect(context, each) for each in loaded])
    engines = [processor.engine for processor in models]
    refusals = Refusals()
    clients = None
    if process_config.rank == 0:  # Unlike the HTTP port, a ZeroMQ address cannot be shared.
        address = process_config.client_address
        clients = ClientServer(context, address, models, config.api_keys, refusals)
    store = SharedStore(context, process_config)
    http = HttpServer(build_app(process_config, models, store, refusals), config, refusals, stop)

    def shut_down() -> None:
        reason = stop_reason(process_config)
        for engine in engines:
            engine.fail_all(reason)
        stop.set()

    async def drain() -> None:
        """After SIGUSR1, refuses new requests and gives open ones time to finish."""
        await draining.wait()
        for engine in engines:
            engine.stop_admitting(SHUTTING_DOWN)
        deadline = loop.time() + config.shutdown_timeout
        while (http.server_state.tasks or (clients and clients.busy)) and loop.time() < deadline:
            await asyncio.sleep(0.05)
        shut_down()

    loop.add_signal_handler(signal.SIGTERM, shut_down)
    loop.add_signal_handler(signal.SIGUSR1, draining.set)
    async with asyncio.TaskGroup() as tasks:
        background = [tasks.create_task(drain()), tasks.create_task(store.serve())]
        background.append(tasks.create_task(send_heartbeats(process_config)))
        for engine, (own_config, _, _) in zip(engines, loaded, strict=True):
            if len(engines) > 1:
                background.append(tasks.create_task(follow_outages(context, engine, own_config)))
            for replica in engine.replicas:
                reporter = report_when_ready(replica, own_config, http.listening)
                background.append(tasks.create_task(reporter))
                background.append(tasks.create_task(watch_scheduler(replica, own_config)))
        await http.serve([socket.socket(fileno=fd) for fd in process_config.http_fds])
        for task in background:
            task.cancel()
    if clients:
        clients.close()
    for engine in engines:
        engine.close()
    context.term()
