"""Calls a running server's HTTP API for `headrace chat`, `status`, `batch` and `bench`.

Every failure becomes a `HeadraceError` with a one-line message that a command can print.
"""

import json
from collections.abc import AsyncGenerator, Iterator
from contextlib import contextmanager
from typing import Any, Self, TypeVar

import aiohttp
import msgspec

from headrace.errors import (
    GenerationError,
    HeadraceError,
    InvalidRequestError,
    ServerUnavailableError,
)

T = TypeVar("T")

# A reply may wait in the queue for any time, so only connecting and GETs have timeouts.
_CONNECT_TIMEOUT = aiohttp.ClientTimeout(sock_connect=10)
_GET_TIMEOUT = aiohttp.ClientTimeout(total=15)
# A bad API key, a full queue or a server that is down: any other request would fail as well.
_UNAVAILABLE_STATUSES = (401, 403, 429, 502, 503, 504)


class _Model(msgspec.Struct):
    id: str
    tasks: list[str] = []
    """Other servers than Headrace do not list these."""


class Models(msgspec.Struct):
    """The body of `GET /v1/models`."""

    data: list[_Model]

    def first(self, *tasks: str) -> str:
        """Returns the first model for the first of the tasks that has one, or else the first."""
        fitting = (model for task in tasks for model in self.data if task in model.tasks)
        return next(fitting, self.data[0]).id


class _ErrorDetail(msgspec.Struct):
    message: str
    code: str | int | None = None


class _ErrorBody(msgspec.Struct):
    error: _ErrorDetail


def read_error(body: bytes) -> tuple[str, str | None]:
    """Returns the message and the code in an error response's body.

    A body that is not in OpenAI's shape, such as a proxy's page, gives its start as the message.
    """
    try:
        detail = msgspec.json.decode(body, type=_ErrorBody).error
    except (msgspec.DecodeError, ValueError):
        return " ".join(body[:300].decode(errors="replace").split()), None
    return detail.message, None if detail.code is None else str(detail.code)


class HttpClient:
    """An HTTP client for one server, whose URL may lack `http://` and may end in `/v1`.

    Requests must be made inside `async with`, which can be entered again in another event loop.
    """

    def __init__(self, base_url: str, api_key: str | None) -> None:
        url = base_url if "://" in base_url else f"http://{base_url}"
        self.url = url.rstrip("/").removesuffix("/v1")
        self._headers = {"Content-Type": "application/json"}
        if api_key:
            self._headers["Authorization"] = f"Bearer {api_key.strip()}"

    def session(self, timeout: aiohttp.ClientTimeout) -> aiohttp.ClientSession:
        """Returns a new session that sends the API key and has no limit on connections."""
        return aiohttp.ClientSession(
            headers=self._headers,
            connector=aiohttp.TCPConnector(limit=0),
            timeout=timeout,
            read_bufsize=1 << 22,  # This also bounds the length of a streamed event.
        )

    async def __aenter__(self) -> Self:
        self._session = self.session(_CONNECT_TIMEOUT)
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    async def get(self, path: str, reply_type: type[T]) -> T:
        """Returns the decoded JSON at `path`. Any status but 200 raises an error."""
        with self._translate_errors():
            async with self._session.get(self.url + path, timeout=_GET_TIMEOUT) as reply:
                body = await reply.read()
            if reply.status != 200:
                raise self._unavailable(path, reply.status, body)
            return msgspec.json.decode(body, type=reply_type)

    async def models(self) -> Models:
        """Returns the server's models, of which there is at least one."""
        if not (models := await self.get("/v1/models", Models)).data:
            raise ServerUnavailableError(f"{self.url} lists no model")
        return models

    async def first_model(self) -> str:
        """Returns the name of the server's first model that generates text."""
        return (await self.models()).first("generate")

    async def post(self, path: str, body: bytes) -> tuple[int, bytes]:
        """Posts JSON, and returns the response's status and body even if the request is refused.

        Raises `ServerUnavailableError` if the failure is not this request's fault.
        """
        with self._translate_errors():
            async with self._session.post(
                self.url + path, data=body, allow_redirects=False
            ) as reply:
                response_body = await reply.read()
        if reply.status in _UNAVAILABLE_STATUSES:
            raise self._unavailable(path, reply.status, response_body)
        return reply.status, response_body

    async def stream(
        self, path: str, body: dict[str, Any], reply_type: type[T]
    ) -> AsyncGenerator[T, None]:
        """Yields the events of an OpenAI stream. Closing the iterator aborts the request."""
        with self._translate_errors():
            # Unlike msgspec, json can encode the lone surrogates that a terminal may deliver.
            data = json.dumps(body | {"stream": True})
            async with self._session.post(
                self.url + path, data=data, allow_redirects=False
            ) as reply:
                if reply.status in _UNAVAILABLE_STATUSES:
                    raise self._unavailable(path, reply.status, await reply.read())
                if reply.status != 200:
                    message, code = read_error(await reply.read())
                    raise InvalidRequestError(message or f"status {reply.status}", code=code)
                async for line in reply.content:
                    if not line.startswith(b"data:"):
                        continue
                    if (payload := line.removeprefix(b"data:").strip()) == b"[DONE]":
                        return
                    event = msgspec.json.decode(payload, type=dict[str, Any])
                    if event.get("error"):
                        raise GenerationError(read_error(payload)[0])
                    yield msgspec.convert(event, reply_type)
        raise ServerUnavailableError(f"{self.url} ended its reply early")

    def _unavailable(self, path: str, status: int, body: bytes) -> ServerUnavailableError:
        return ServerUnavailableError(f"{self.url}{path} answered {status}: {read_error(body)[0]}")

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        """Turns network and decoding errors into a `ServerUnavailableError` with the cause."""
        try:
            yield
        except HeadraceError:
            raise
        except (aiohttp.InvalidURL, aiohttp.NonHttpUrlClientError):
            raise ServerUnavailableError(f"{self.url} is not an HTTP address") from None
        except aiohttp.ClientConnectorError as error:
            cause = error.os_error
            why = "" if isinstance(cause, ConnectionRefusedError) else f" ({cause})"
            raise ServerUnavailableError(
                f"cannot connect to {self.url}{why}; "
                "start a server with `headrace serve`, or give its address with --base-url"
            ) from None
        except TimeoutError:
            raise ServerUnavailableError(f"{self.url} does not answer") from None
        except (aiohttp.ClientError, msgspec.DecodeError, ValueError) as error:
            detail = " ".join(str(error).split())
            raise ServerUnavailableError(f"no usable answer from {self.url}: {detail}") from None
