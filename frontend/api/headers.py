"""uvicorn's HTTP protocol, with the limit on headers that it lacks."""

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

MAX_HEADER_BYTES = 64 << 10


class BoundedHeaders(HttpToolsProtocol):
    _header_bytes: int | None = None
    """So far, while a request's headers are incomplete."""

    def on_message_begin(self) -> None:
        self._header_bytes = 0
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        self._header_bytes = None
        super().on_headers_complete()

    def data_received(self, data: bytes) -> None:
        continued = self._header_bytes is not None  # Otherwise `data` may end another's body.
        super().data_received(data)
        if continued and self._header_bytes is not None and not self.transport.is_closing():
            self._header_bytes += len(data)
            if self._header_bytes > MAX_HEADER_BYTES:
                self.send_400_response(f"The headers exceed {MAX_HEADER_BYTES >> 10} KiB.")
