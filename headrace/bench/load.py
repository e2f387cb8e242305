"""Sends a benchmark's requests from several processes, and records when each chunk arrives.

A reply with the wrong number of tokens is an error, so that every server is timed on the same work.
"""

import asyncio
import multiprocessing
import signal
import sys
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from multiprocessing.pool import Pool

import aiohttp
import msgspec

from headrace.bench.workloads import Body, Conversation
from headrace.client.http_client import HttpClient, Models
from headrace.errors import HeadraceError

# One process cannot read a fast server's streams, and the server needs most of the cores.
READERS = 4
STREAMS_PER_READER = 8


class BenchError(HeadraceError):
    """The server failed a request or answered it wrongly, so the round has no valid figures."""


class Server:
    """The server under test. `timeout` is how many seconds it may stay silent."""

    def __init__(self, client: HttpClient, timeout: float) -> None:
        self.url = client.url
        self._client = client
        self._timeout = timeout

    def session(self) -> aiohttp.ClientSession:
        limits = aiohttp.ClientTimeout(sock_connect=self._timeout, sock_read=self._timeout)
        return self._client.session(limits)


@dataclass(frozen=True)
class Trace:
    """The timing of one request, on the monotonic clock, which all processes share."""

    sent: float
    arrivals: list[float]
    """When each chunk that has choices arrived."""
    tokens: int
    """The number of output tokens, or for embeddings that of the texts' tokens."""
    texts: int = 0
    """The number of texts that were embedded."""


class _Usage(msgspec.Struct):
    completion_tokens: int


class _Chunk(msgspec.Struct):
    choices: list[msgspec.Raw] | None = None
    usage: _Usage | None = None
    error: object = None


class _EmbeddingUsage(msgspec.Struct):
    prompt_tokens: int


class _Embeddings(msgspec.Struct):
    data: list[msgspec.Raw]
    usage: _EmbeddingUsage


_decode_chunk = msgspec.json.Decoder(_Chunk).decode


def served_models(server: Server) -> Models:
    """Returns the server's models, of which there is at least one."""

    async def list_models() -> Models:
        async with server.session() as http, http.get(f"{server.url}/v1/models") as reply:
            await _check_status(reply)
            return msgspec.json.decode(await reply.read(), type=Models)

    with _translate_errors(server):
        models = asyncio.run(list_models())
    if not models.data:
        raise BenchError(f"{server.url} lists no model; name one with --model")
    return models


@contextmanager
def start_readers() -> Iterator[Pool]:
    """Starts the reader processes. Leaving the block ends them and closes their connections."""
    # The readers ignore Ctrl-C, which reaches this process too.
    with multiprocessing.get_context("fork").Pool(
        READERS, initializer=signal.signal, initargs=(signal.SIGINT, signal.SIG_IGN)
    ) as readers:
        # By default SIGTERM would end this process without leaving the block.
        signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
        yield readers


def send_all(
    readers: Pool, server: Server, conversations: list[Conversation], streams: int
) -> list[Trace]:
    """Sends the conversations, `streams` at a time, dividing both between the readers."""
    count = min(max(streams // STREAMS_PER_READER, 1), READERS)
    shares = [
        (server, conversations[i::count], len(range(i, streams, count))) for i in range(count)
    ]
    return [trace for traces in readers.imap_unordered(_send_share, shares) for trace in traces]


def _send_share(share: tuple[Server, list[Conversation], int]) -> list[Trace]:
    """Runs in a reader process, and sends that reader's conversations over its streams."""
    server, conversations, streams = share
    pending = iter([[_sender(server, body) for body in bodies] for bodies in conversations])
    traces: list[Trace] = []

    async def stream(http: aiohttp.ClientSession) -> None:
        for turns in pending:
            for send in turns:
                traces.append(await send(http))

    async def run() -> None:
        async with server.session() as http:
            await asyncio.gather(*(stream(http) for _ in range(streams)))

    with _translate_errors(server):
        asyncio.run(run())
    return traces


def _sender(server: Server, body: Body) -> Callable[[aiohttp.ClientSession], Awaitable[Trace]]:
    """Encodes a request before the timing starts, and returns the function that sends it."""
    encoded = msgspec.json.encode(body)
    if isinstance(texts := body.get("input"), list):
        return partial(_embed, f"{server.url}/v1/embeddings", encoded, len(texts))
    route = "/v1/chat/completions" if "messages" in body else "/v1/completions"
    return partial(_generate, server.url + route, encoded, body["max_tokens"])


async def _embed(url: str, body: bytes, texts: int, http: aiohttp.ClientSession) -> Trace:
    """Times one request for embeddings. The reply must have one for each text."""
    sent = time.monotonic()
    async with http.post(url, data=body) as reply:
        await _check_status(reply)
        embeddings = msgspec.json.decode(await reply.read(), type=_Embeddings)
    if len(embeddings.data) != texts:
        raise BenchError(f"a reply has {len(embeddings.data)} embeddings in place of {texts}")
    return Trace(sent, [time.monotonic()], embeddings.usage.prompt_tokens, texts)


async def _generate(
    url: str, body: bytes, max_tokens: object, http: aiohttp.ClientSession
) -> Trace:
    """Streams one completion and times its chunks. The reply must have exactly `max_tokens`."""
    arrivals = []
    usage = None
    sent = time.monotonic()
    async with http.post(url, data=body) as reply:
        await _check_status(reply)
        async for line in reply.content:
            if not line.startswith(b"data:") or line[5:].strip() == b"[DONE]":
                continue
            chunk = _decode_chunk(line[5:])
            if chunk.error:
                raise BenchError(f"a stream failed: {chunk.error}")
            if chunk.choices:
                arrivals.append(time.monotonic())
            usage = chunk.usage or usage
    if usage is None or not arrivals:
        raise BenchError("a reply was not a stream of tokens that ends with their usage")
    if usage.completion_tokens != max_tokens:
        raise BenchError(
            f"a reply has {usage.completion_tokens} tokens in place of {max_tokens}; "
            "the server must honour ignore_eos and response_format"
        )
    return Trace(sent, arrivals, usage.completion_tokens)


async def _check_status(reply: aiohttp.ClientResponse) -> None:
    if reply.status != 200:
        text = (await reply.text(errors="replace"))[:400]
        raise BenchError(f"{reply.url} answered {reply.status}: {' '.join(text.split())}")


@contextmanager
def _translate_errors(server: Server) -> Iterator[None]:
    """Turns network and decoding errors into a `BenchError` with the cause."""
    try:
        yield
    except aiohttp.InvalidURL:
        raise BenchError(f"{server.url} is not a valid URL") from None
    except (aiohttp.ClientError, TimeoutError, msgspec.DecodeError) as error:
        raise BenchError(f"no usable answer from {server.url}: {error}") from None
