"""Gets an image's file from its URL.

A data URL always works. The server reaches a host or reads a file only where a flag allows it, and
it checks each redirect and each symbolic link against that flag.
"""

import asyncio
import base64
import re
from collections.abc import Callable
from pathlib import Path
from urllib.parse import unquote, unquote_to_bytes

from yarl import URL

from headrace.config.server_config import ServerConfig
from headrace.errors import StartupError
from headrace.frontend.images.errors import ImageError
from headrace.version import VERSION

MAX_FILE_BYTES = 64 << 20  # For a file that the server fetches or reads itself.
FETCH_SECONDS = 10
MAX_REDIRECTS = 5
_REDIRECTS = (301, 302, 303, 307, 308)
_HEADERS = {"User-Agent": f"headrace/{VERSION}", "Accept-Encoding": "identity"}
_DATA_URL = re.compile(r"\s*data:([^,]{0,256}),", re.IGNORECASE)
_FILE_URL = re.compile(r"\s*file:(?://(?:localhost)?)?(?=/)", re.IGNORECASE)
_MAX_URL_LENGTH = 2**14
_SLICE = 1 << 18  # Characters that are decoded at once, since that holds the GIL.
_STANDARD_ALPHABET = bytes.maketrans(b"-_", b"+/")
_TOO_LARGE = f"is larger than {MAX_FILE_BYTES >> 20} MiB"

Charge = Callable[[int], None]
"""Counts this many more bytes against the request's memory, or raises an error."""


def is_data_url(url: str) -> bool:
    return bool(_DATA_URL.match(url))


def read_data_url(url: str) -> bytes:
    """Returns a data URL's bytes. Its base64 may be wrapped, unpadded, URL-safe or escaped."""
    header = _DATA_URL.match(url)
    assert header is not None
    is_base64 = header[1].lower().rstrip().endswith("base64")
    decoded, rest, start = [], b"", header.end()
    try:
        while start < len(url):
            end = start + _SLICE
            if (escape := url.find("%", end - 2, end)) >= 0:
                end = escape
            text, start = unquote_to_bytes(url[start:end]), end
            if is_base64:
                text = rest + text.translate(_STANDARD_ALPHABET, b" \t\r\n=")
                whole = len(text) - len(text) % 4
                text, rest = base64.b64decode(text[:whole], validate=True), text[whole:]
            decoded.append(text)
        decoded.append(base64.b64decode(rest + b"=" * (-len(rest) % 4), validate=True))
    except ValueError:
        raise ImageError("is not valid base64, or is cut short") from None
    return b"".join(decoded)


class Fetcher:
    """Fetches the URLs that `--allowed-media-domains` and `--allowed-local-media-path` allow."""

    def __init__(self, config: ServerConfig) -> None:
        self._hosts = {URL.build(host=host).raw_host for host in config.media_hosts}
        self._folder = None
        if (folder := config.allowed_local_media_path) is not None:
            self._folder = Path(folder).expanduser().resolve()
            if not self._folder.is_dir():
                raise StartupError(f"--allowed-local-media-path {folder} is not a folder")

    async def fetch(self, url: str, charge: Charge) -> bytes:
        """Returns the file at any URL but a data URL."""
        if len(url) <= _MAX_URL_LENGTH:
            if scheme := _FILE_URL.match(url):
                path, size = await asyncio.to_thread(self._find_file, unquote(url[scheme.end() :]))
                charge(size)
                return await asyncio.to_thread(_read_file, path, size)
            if url.lstrip().lower().startswith(("http://", "https://")):
                return await self._download(self._allowed(URL(), url, "is at"), charge)
        raise ImageError(
            f"is not a data, http, https or file URL: {url[:60]!r}. Send it as "
            "data:image/png;base64,... or give the client library a pathlib.Path"
        )

    def _find_file(self, name: str) -> tuple[Path, int]:
        """Returns a file's real path and its size. No error tells what lies outside the folder."""
        if self._folder is None:
            raise ImageError("is a file on the server, which needs --allowed-local-media-path")
        try:
            # Before Python 3.13, `resolve` follows no more links once it has met a loop, as in
            # "loop/../link". The result of that would change if it were resolved again.
            path = Path(name).resolve()
            is_inside = path.is_relative_to(self._folder) and path == path.resolve()
        except (OSError, RuntimeError, ValueError):  # A loop of links, or a null character.
            is_inside = False
        if not is_inside:
            raise ImageError("is a file outside the folder of --allowed-local-media-path")
        try:
            status = path.stat()
        except OSError as error:
            raise ImageError(f"cannot be read: {error.strerror}") from None
        if not path.is_file():  # Opening a pipe would wait for ever.
            raise ImageError("is not a regular file")
        if status.st_size > MAX_FILE_BYTES:
            raise ImageError(_TOO_LARGE)
        return path, status.st_size

    def _allowed(self, base: URL, reference: str, verb: str) -> URL:
        """Returns the URL that `reference` names from the page `base`, if its host is allowed."""
        try:
            url = base.join(URL(reference.strip()))
        except ValueError:
            url = URL()
        if url.scheme not in ("http", "https") or not url.raw_host:
            raise ImageError(f"{verb} {reference!r:.80}, which is not a valid http or https URL")
        if url.raw_host not in self._hosts:
            raise ImageError(
                f"{verb} the host {url.raw_host!r:.80}, which is not in --allowed-media-domains; "
                "add it there, or send the image as a data URL"
            )
        return url

    async def _download(self, url: URL, charge: Charge) -> bytes:
        import aiohttp  # A server that fetches nothing does not pay for this import.

        session = aiohttp.ClientSession(headers=_HEADERS, auto_decompress=False)
        try:
            async with session, asyncio.timeout(FETCH_SECONDS):
                for _ in range(MAX_REDIRECTS + 1):
                    async with session.get(url, allow_redirects=False) as reply:
                        if reply.status in _REDIRECTS and "Location" in reply.headers:
                            url = self._allowed(url, reply.headers["Location"], "redirects to")
                            continue
                        if reply.status != 200:
                            raise ImageError(f"cannot be fetched: the status is {reply.status}")
                        file = bytearray()
                        async for chunk in reply.content.iter_any():
                            file += chunk
                            if max(len(file), reply.content_length or 0) > MAX_FILE_BYTES:
                                raise ImageError(_TOO_LARGE)
                            charge(len(chunk))
                        return bytes(file)
        except TimeoutError:
            raise ImageError(f"did not arrive within {FETCH_SECONDS} s") from None
        except (aiohttp.ClientError, ValueError) as error:
            raise ImageError(f"cannot be fetched: {error}") from None
        raise ImageError(f"cannot be fetched: it redirects more than {MAX_REDIRECTS} times")


def _read_file(path: Path, size: int) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(size)
    except OSError as error:
        raise ImageError(f"cannot be read: {error.strerror}") from None
