"""Wires the frontend together and runs its event loop until SIGTERM.

`Serving` is reported only once both listeners are up and the engine has answered.
"""

import asyncio
import gc
import resource
import signal
import socket
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path

import uvicorn
import uvloop
import zmq
from starlette.types import ASGIApp

from headrace.frontend.api.app import build_app
from headrace.frontend.clients import ClientServer
from headrace.frontend.defaults import Defaults, read_defaults
from headrace.frontend.engine import Engine
from headrace.frontend.intake import Intake
from headrace.frontend.tokenizer import Tokenizer
from headrace.process import report
from headrace.protocol import Assignment, Serving

KEEP_ALIVE_SECONDS = 600  # Above clients' own idle limits, or they send on a closing connection.
BACKLOG = 4096


class HttpServer(uvicorn.Server):
    """uvicorn without its signal handlers, and without the timer that wakes it while idle."""

    def __init__(self, app: ASGIApp, stop: asyncio.Event) -> None:
        config = uvicorn.Config(
            app,
            http="httptools",
            ws="none",
            lifespan="off",
            interface="asgi3",
            log_level="warning",
            access_log=False,
            proxy_headers=False,
            backlog=BACKLOG,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=1,
        )
        super().__init__(config)
        self.listening = asyncio.Event()
        self._stop = stop

    def capture_signals(self) -> AbstractContextManager[None]:  # type: ignore[override]
        return nullcontext()

    async def main_loop(self) -> None:
        self.listening.set()
        await self._stop.wait()


def run(assignment: Assignment) -> None:
    _raise_file_limit()
    folder = Path(assignment.model.folder)
    defaults = read_defaults(folder)
    tokenizer = Tokenizer(folder, assignment.model.vocab_size, assignment.config)
    # A full collection over transformers' objects would pause every stream.
    gc.freeze()
    gc.set_threshold(20_000)
    uvloop.run(_serve(assignment, tokenizer, defaults))


def _raise_file_limit() -> None:
    """Each connection is an open file, and the usual soft limit is 1,024."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):  # Some systems refuse a hard limit of infinity.
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


async def _serve(assignment: Assignment, tokenizer: Tokenizer, defaults: Defaults) -> None:
    context, stop = zmq.Context(), asyncio.Event()
    engine = Engine(context, assignment.request_address)
    intake = Intake(assignment.model, tokenizer, defaults, assignment.config, engine)
    clients = ClientServer(context, assignment.client_address, intake)
    http = HttpServer(build_app(assignment, intake), stop)

    async def announce() -> None:
        await http.listening.wait()
        await engine.started.wait()
        await asyncio.to_thread(report, assignment.report_address, Serving(engine.info))

    def shut_down() -> None:
        engine.fail_all("the server is shutting down")
        stop.set()

    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, shut_down)
    async with asyncio.TaskGroup() as tasks:
        announcing = tasks.create_task(announce())
        await http.serve([socket.socket(fileno=fd) for fd in assignment.http_fds])
        announcing.cancel()
    clients.close()
    engine.close()
    context.term()
