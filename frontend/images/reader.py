"""Makes a chat's images ready for the tower, on threads of its own, and keeps the recent ones.

An image that comes again costs one hash of its data URL. Requests that bring the same image at the
same time decode it once. A small file can decode to a large picture, so the pictures of all open
requests have a budget of memory, and a request with a new image waits while that is used up.
"""

import asyncio
import gc
import weakref
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from hashlib import sha256
from typing import NamedTuple, TypeVar

from PIL import Image

from headrace.byte_cache import ByteCache
from headrace.checkpoint.vision_config import VisionConfig
from headrace.config.server_config import ServerConfig
from headrace.errors import OverloadedError
from headrace.frontend.images.decoding import MAX_PIXELS, decode_image, open_image
from headrace.frontend.images.errors import ImageError, naming_image
from headrace.frontend.images.families import Family
from headrace.frontend.images.sources import Fetcher, is_data_url, read_data_url
from headrace.frontend.limits.budget import Budget, Share
from headrace.frontend.limits.intake import PICTURE_BUDGET_BYTES, check_picture_bytes
from headrace.frontend.limits.offload import run_on
from headrace.frontend.limits.sizes import BODY
from headrace.ipc.payloads import Pixels, Span

THREADS = 4
STALLED_SECONDS = 300  # A request stops waiting for memory if none is freed for this long.
_POLL_SECONDS = 0.02
_POLLS_PER_COLLECTION = 50
_SLICE = 1 << 20  # Characters that are encoded at once, since that holds the GIL.

Result = TypeVar("Result")


class ReadyImage(NamedTuple):
    """An image as the model takes it."""

    spans: list[Span]
    """There is one for each picture, and each starts at 0."""
    text: str
    """This is `Resized.text`."""
    size: int
    """The pictures take this many bytes."""


class ImageReader:
    """Fetches, decodes and resizes the images of one frontend."""

    def __init__(self, vision: VisionConfig, config: ServerConfig, bodies: Budget) -> None:
        """A file that is fetched counts against `bodies`, as if it had come in its request."""
        self._vision = vision
        self._fetcher = Fetcher(config)
        self._bodies = bodies
        self._cache_bytes = int(config.mm_processor_cache_gb * 2**30)
        self._cache: ByteCache[bytes, ReadyImage] = ByteCache(self._cache_bytes)
        # An image that is in the cache must not wait for a thread that decodes another.
        self._hasher = ThreadPoolExecutor(1, "image-hashes")
        self._threads = ThreadPoolExecutor(THREADS, "images")
        self._decoding_chats = asyncio.Semaphore(THREADS)
        self._decoding_pixels = Budget(MAX_PIXELS)
        self._locks = weakref.WeakValueDictionary[bytes, asyncio.Lock]()
        self._picture_bytes = 0  # Of all the pictures that the cache or any request still holds.

    async def read(
        self,
        sources: Sequence[str | bytes],
        family: Family,
        cache_salt: str | None,
        check_tokens: Callable[[int], None],
    ) -> list[ReadyImage]:
        """Returns the image of each URL or file. Only requests with one salt share an image.

        `check_tokens` gets the images' tokens so far, and raises an error if they are too many.
        """
        count, scope = len(sources), sha256(repr((family, cache_salt)).encode()).digest()
        tokens = size = 0

        def counted(image: ReadyImage) -> ReadyImage:
            nonlocal tokens, size
            check_tokens(tokens := tokens + sum(span.length for span in image.spans))
            check_picture_bytes(size := size + image.size)
            return image

        with Share(self._bodies) as share:
            files = await _each(count, lambda index: self._fetch(sources[index], share))
            keys = await run_on(self._hasher, lambda: [_hash(scope, file) for file in files])
            cached = [(image := self._cache.get(key)) and counted(image) for key in keys]
            if all(cached):
                return list(filter(None, cached))

            async def finish(index: int) -> ReadyImage:
                return cached[index] or counted(
                    await self._read_once(keys[index], files[index], family, scope)
                )

            # A chat waits for memory only before its first image, so none waits while holding any.
            async with self._decoding_chats:
                await self._wait_for_memory()
                return await _each(count, finish)

    async def _fetch(self, source: str | bytes, share: Share) -> str | bytes:
        """Returns an image's file, or its data URL. Other URLs can change, so each is fetched."""
        if isinstance(source, bytes) or is_data_url(source):
            return source
        return await self._fetcher.fetch(source, partial(_charge, share))

    async def _wait_for_memory(self) -> None:
        """Polls, because a picture is freed on whichever thread happens to drop it last."""
        idle_polls = 0
        while (held := self._picture_bytes) > self._cache_bytes + PICTURE_BUDGET_BYTES:
            await asyncio.sleep(_POLL_SECONDS)
            idle_polls = 0 if self._picture_bytes < held else idle_polls + 1
            if idle_polls and idle_polls % _POLLS_PER_COLLECTION == 0:
                gc.collect()  # The traceback of a refused request may hold pictures in a cycle.
            if idle_polls * _POLL_SECONDS > STALLED_SECONDS:
                raise OverloadedError("other requests' images leave no room for this; try again")

    async def _read_once(
        self, key: bytes, source: str | bytes, family: Family, scope: bytes
    ) -> ReadyImage:
        async with self._locks.setdefault(key, asyncio.Lock()):
            if (ready := self._cache.get(key)) is not None:
                return ready
            image, digest = await run_on(self._threads, _open, source, scope)
            with Share(self._decoding_pixels) as share:
                await share.reserve(image.width * image.height)
                ready = await run_on(self._threads, self._make_ready, image, digest, family)
            self._picture_bytes += ready.size
            for span in ready.spans:
                assert isinstance(span.data, Pixels)
                weakref.finalize(span.data, self._freed, len(span.data.data))
            if self._cache_bytes:
                self._cache.put(key, ready, ready.size)
            return ready

    def _freed(self, size: int) -> None:
        self._picture_bytes -= size

    def _make_ready(self, image: Image.Image, digest: bytes, family: Family) -> ReadyImage:
        try:
            pictures, text = family.resize(decode_image(image), self._vision)
        except ValueError as error:
            raise ImageError(f"cannot be resized for this model: {error}") from None
        spans = []
        for number, picture in enumerate(pictures):
            rows, columns = (
                side // self._vision.token_size for side in (picture.height, picture.width)
            )
            length = rows * columns + (rows - 1 if family.row_end else 0)
            spans.append(Span(0, length, _hash(digest, str(number)), picture, columns))
        return ReadyImage(spans, text, sum(len(picture.data) for picture in pictures))


async def _each(count: int, call: Callable[[int], Awaitable[Result]]) -> list[Result]:
    """Calls `call` with each image's index, a few at a time. An error cancels the other calls."""
    indexes, results = iter(range(count)), {}

    async def work() -> None:
        for index in indexes:
            with naming_image(index, count):
                results[index] = await call(index)

    try:
        async with asyncio.TaskGroup() as tasks:
            for _ in range(min(count, THREADS)):
                tasks.create_task(work())
    except ExceptionGroup as group:
        raise group.exceptions[0] from None
    return [results[index] for index in range(count)]


def _charge(share: Share, size: int) -> None:
    share.resize(share.size + size)
    if share.size > BODY.size:
        raise ImageError(f"takes the files that one chat fetches over {BODY.size >> 20} MiB")
    if share.budget.free < 0:
        raise OverloadedError("other requests leave no room for this one's images; try again")


def _open(source: str | bytes, scope: bytes) -> tuple[Image.Image, bytes]:
    """Returns the undecoded image, and a digest that is the same however its file was sent."""
    file = read_data_url(source) if isinstance(source, str) else source
    return open_image(file), _hash(scope, file)


def _hash(scope: bytes, data: str | bytes) -> bytes:
    if isinstance(data, bytes):
        hashed = sha256(scope + b"bytes")
        hashed.update(data)
    else:
        hashed = sha256(scope + b"text")
        for start in range(0, len(data), _SLICE):
            hashed.update(data[start : start + _SLICE].encode())
    return hashed.digest()
