"""Adapts uvicorn's handling of HTTP headers: reads a request's, and dates each reply.

`HttpServer` installs both classes. They rely on uvicorn's internals, so pyproject.toml caps its
version.
"""

import asyncio
from collections.abc import Iterator
from email.utils import formatdate
from typing import Any

from httptools import HttpParserError, HttpParserUpgrade, HttpRequestParser
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from headrace.errors import InvalidRequestError
from headrace.frontend.api.request_log import client_host
from headrace.frontend.limits.intake import TRANSFER_SECONDS
from headrace.frontend.refusals import Refusals

Header = tuple[bytes, bytes]

MAX_HEADER_BYTES = 64 << 10
MAX_PIPELINED = 64  # Requests that wait behind an unanswered one on their connection.


class DateHeader(list[Header]):
    """Stands in for uvicorn's list of default headers, and reads as a `Date` with the current time.

    uvicorn refreshes its own list from a timer, which `HttpServer` drops so that an idle server
    sleeps. A request keeps the list that it arrived with and may be answered minutes later, so the
    clock is read only when uvicorn writes a reply: it then adds to the list or iterates over it.
    """

    def __iter__(self) -> Iterator[Header]:
        yield b"date", formatdate(usegmt=True).encode()

    def __add__(self, headers: list[Header]) -> list[Header]:  # type: ignore[override]
        return [*self, *headers]


class HttpProtocol(HttpToolsProtocol):
    """uvicorn's HTTP protocol, with a few changes.

    It limits the size of a request's headers, how many requests may be pipelined, and how long a
    connection stays open while no request is being served. It serves a request that offers an
    upgrade, such as Java's offer of HTTP/2, as if there were no offer. And it reports malformed
    requests to `Refusals`, where uvicorn would log every one.
    """

    def __init__(self, refusals: Refusals, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._refusals = refusals
        # The bytes counted so far, or None unless a request's headers are still arriving.
        self._header_bytes: int | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._close_after(self.timeout_keep_alive)

    def connection_lost(self, exc: Exception | None) -> None:
        self._unset_keepalive_if_required()
        super().connection_lost(exc)

    def on_message_begin(self) -> None:
        self._header_bytes = 0
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        self._header_bytes = None
        if len(self.pipeline) >= MAX_PIPELINED:
            raise HttpParserError  # This stops the parser, and the connection is then closed.
        # uvicorn does this for any data, so that a trickle would keep a connection open for good.
        self._unset_keepalive_if_required()
        super().on_headers_complete()

    def on_message_complete(self) -> None:
        super().on_message_complete()
        if self.timeout_keep_alive_task is not None:  # The reply came before the end of the body.
            self._close_after(self.timeout_keep_alive)

    def on_response_complete(self) -> None:
        super().on_response_complete()
        # The rest of an unread body is thrown away. Closing at once could lose the reply.
        if self.timeout_keep_alive_task is not None and self.cycle.more_body:
            self._close_after(TRANSFER_SECONDS)

    def data_received(self, data: bytes) -> None:
        # Only data that lies wholly inside the headers counts. The data in which they begin may
        # also hold the end of the previous request's body.
        continued = self._header_bytes is not None
        try:
            self._parse(memoryview(data))
        except (HttpParserError, HttpParserUpgrade):
            if len(self.pipeline) >= MAX_PIPELINED:
                self._refuse(f"Over {MAX_PIPELINED} requests are pipelined.", "request_too_large")
            else:
                self._refuse("The request is not valid HTTP/1.1.", "malformed_http")
            return
        if continued and self._header_bytes is not None and not self.transport.is_closing():
            self._header_bytes += len(data)
            if self._header_bytes > MAX_HEADER_BYTES:
                message = f"The headers exceed {MAX_HEADER_BYTES >> 10} KiB."
                self._refuse(message, "request_too_large")

    def _close_after(self, seconds: float) -> None:
        """Closes the connection after this time, unless a request's headers are complete first."""
        self._unset_keepalive_if_required()
        self.timeout_keep_alive_task = self.loop.call_later(seconds, self.transport.abort)

    def _should_upgrade(self) -> bool:
        """Keeps uvicorn from starting a request that offers an upgrade, until it is read again."""
        return True

    def _parse(self, data: memoryview) -> None:
        """Feeds the parser, which stops before the body of a request that offers an upgrade.

        A new parser then reads that request's head again, without the offer. Only a CONNECT stops
        that one too, and the error is passed on.
        """
        while True:
            try:
                self.parser.feed_data(data)
                return
            except HttpParserUpgrade as stop:
                data = data[stop.args[0] :]
            version = self.parser.get_http_version().encode()
            lines = [b"%b %b HTTP/%b" % (self.parser.get_method(), self.url, version)]
            lines += [b"%b: %b" % header for header in self.headers if header[0] != b"upgrade"]
            self.parser = HttpRequestParser(self)
            self.parser.feed_data(b"\r\n".join([*lines, b"", b""]))

    def _refuse(self, message: str, code: str) -> None:
        error = InvalidRequestError(message, code=code)
        self._refusals.record(error, f"a request from {client_host(self.client)}")
        self.send_400_response(message)
