"""Answers HTTP from the launcher while the model downloads, when no frontend can serve yet.

/live gets a 200, so that a liveness probe does not end a long download. All else gets a 503.
"""

import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from starlette.types import Receive, Scope, Send

from headrace.config.server_config import ServerConfig

DELAY_SECONDS = 3.0  # A start that downloads nothing is over sooner, and pays nothing for this.
_LOADING = {
    "message": "the model is still loading",
    "type": "server_error",
    "param": None,
    "code": "unavailable",
}


@contextmanager
def answering_probes(listeners: list[socket.socket], config: ServerConfig) -> Iterator[None]:
    """Serves the listening sockets on another thread during the block, and leaves them open."""
    done = threading.Event()
    thread = threading.Timer(DELAY_SECONDS, _serve, (listeners, config, done))
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.cancel()
        thread.join()


def _serve(listeners: list[socket.socket], config: ServerConfig, done: threading.Event) -> None:
    import uvicorn

    class Server(uvicorn.Server):
        async def on_tick(self, counter: int) -> bool:
            return done.is_set()

    settings = uvicorn.Config(
        _answer,
        http="h11",  # Unlike httptools, it limits the size of the headers.
        ws="none",
        lifespan="off",
        log_level="critical",
        timeout_graceful_shutdown=1,
        ssl_certfile=config.ssl_certfile,
        ssl_keyfile=config.ssl_keyfile,
        ssl_ca_certs=config.ssl_ca_certs,
        ssl_cert_reqs=config.ssl_cert_reqs,
        ssl_ciphers=config.ssl_ciphers,
    )
    Server(settings).run([listener.dup() for listener in listeners])  # It closes its sockets.


async def _answer(scope: Scope, receive: Receive, send: Send) -> None:
    from starlette.responses import JSONResponse

    if scope["path"] in ("/live", "/liveness"):
        reply = JSONResponse({"status": "ok"})
    else:  # With Refresh, a browser keeps trying until the console is there.
        reply = JSONResponse({"error": _LOADING}, 503, {"retry-after": "1", "refresh": "5"})
    await reply(scope, receive, send)
