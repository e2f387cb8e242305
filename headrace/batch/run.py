"""Runs a batch: reads and checks the whole input, then sends the requests that have no answer yet.

When one request fails, the error is that line's result. When the server fails, the batch stops, and
the same command resumes it later.
"""

import asyncio
import resource
import signal
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from headrace.batch import BatchError, Format
from headrace.batch.progress import Progress
from headrace.batch.records import bad_line_record, reply_record
from headrace.batch.requests import (
    BadLine,
    PromptOptions,
    Request,
    detect_format,
    openai_requests,
    plain_requests,
)
from headrace.batch.results import ResultsFile
from headrace.batch.text_files import Line, read_lines
from headrace.client.http_client import HttpClient
from headrace.errors import ServerUnavailableError

_RETRY_SECONDS = (0.25, 1)  # The pause before each retry, if the server is unavailable.
_SPARE_FILES = 32  # File descriptors to keep for uses other than connections.


@dataclass(frozen=True)
class Batch:
    """The arguments of one `headrace batch` command."""

    source: Path
    """The input file, or "-" for standard input."""
    target: Path
    """The results file."""
    format: Format | None
    encoding: str | None
    model: str | None
    prompt_options: PromptOptions
    concurrency: int

    @property
    def name(self) -> str:
        """What messages call the input."""
        return "stdin" if self.source == Path("-") else str(self.source)


def run_batch(batch: Batch, client: HttpClient) -> int:
    """Runs the batch and returns how many lines failed.

    Ctrl-C and SIGTERM both raise KeyboardInterrupt, after the results so far are put in order.
    """
    try:
        lines = _read_input(batch)
        format = batch.format or detect_format(lines, batch.name)
        if format is Format.openai and batch.prompt_options != PromptOptions():
            raise BatchError(
                "--raw, --system-prompt, --max-tokens, --temperature and --seed are for plain "
                f"prompts; in {batch.name}, each line's body has its own"
            )
        return asyncio.run(_run(batch, lines, format, client))
    except asyncio.CancelledError:
        raise KeyboardInterrupt from None
    except OSError as error:
        raise BatchError(f"{error.filename or batch.target}: {error.strerror}") from None


def _read_input(batch: Batch) -> list[Line]:
    """Returns the input's non-blank lines."""
    if batch.source == Path("-"):
        data = sys.stdin.buffer.read()
    elif batch.target.exists() and batch.target.samefile(batch.source):
        raise BatchError(f"{batch.target} is the input; name another output file")
    else:
        data = batch.source.read_bytes()
    advice = "name its encoding with --encoding, such as cp1252 or utf-16-le"
    lines = read_lines(data, batch.name, advice, batch.encoding)
    lines = [line for line in lines if line.error or line.text.strip()]
    if not lines:
        raise BatchError(f"{batch.name} is empty")
    return lines


async def _run(batch: Batch, lines: list[Line], format: Format, client: HttpClient) -> int:
    """Builds the requests, sends those with no answer yet, and puts the results in order."""
    task = asyncio.current_task()
    assert task is not None
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, task.cancel)
    async with client:
        models = await client.models()
        if format is Format.openai:
            entries = openai_requests(lines, models, batch.model)
        else:
            model = batch.model or models.first("generate")
            entries = plain_requests(lines, model, batch.prompt_options)
        with (
            ResultsFile(batch.target, entries) as results,
            Progress(batch.name, len(entries), len(results.answered)) as progress,
        ):
            try:
                await _send_all(entries, batch.concurrency, client, results, progress)
            except BaseException:
                # A failed rewrite, as on a full disk, loses nothing and must not hide this error.
                with suppress(OSError):
                    results.rewrite_in_order()
                raise
            results.rewrite_in_order()
    return progress.failed


async def _send_all(
    entries: list[Request | BadLine],
    concurrency: int,
    client: HttpClient,
    results: ResultsFile,
    progress: Progress,
) -> None:
    """Records the bad lines, then sends the unanswered requests, at most `concurrency` at once."""

    async def send_each(requests: Iterator[Request]) -> None:
        for request in requests:
            record = reply_record(request, *await _post_with_retries(client, request))
            results.add(record)
            progress.count(record)

    requests = []
    for entry in entries:
        if isinstance(entry, BadLine):
            record = bad_line_record(entry)
            results.add(record)
            progress.count(record)
        elif entry.line not in results.answered:
            requests.append(entry)
    pending = iter(requests)  # Shared by the tasks, so that each request is sent once.
    # Each request in flight is an open file.
    max_connections = max(resource.getrlimit(resource.RLIMIT_NOFILE)[0] - _SPARE_FILES, 1)
    try:
        async with asyncio.TaskGroup() as tasks:
            for _ in range(min(concurrency, max_connections, len(requests))):
                tasks.create_task(send_each(pending))
    except ExceptionGroup as group:
        raise group.exceptions[0] from None


async def _post_with_retries(client: HttpClient, request: Request) -> tuple[int, bytes]:
    """Returns the reply's status and body. A server that stays unavailable stops the batch."""
    for seconds in _RETRY_SECONDS:
        with suppress(ServerUnavailableError):
            return await client.post(request.route, request.body)
        await asyncio.sleep(seconds)
    try:
        return await client.post(request.route, request.body)
    except ServerUnavailableError as error:
        raise BatchError(f"{error}. The same command resumes the batch.") from None
