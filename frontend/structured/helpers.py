"""Builds grammars in helper processes, with limits on CPU time and memory, and caches the results.

A schema of a few hundred bytes can take gigabytes to compile, and translating a large one takes
seconds of Python. So the frontend does neither itself, and no grammar reaches the worker untried.
Exceeding a limit is the request's fault, and it is refused. Any other death of a helper is the
server's fault, and is reported as such.

Run as a program, this module is the helper. It reads calls from stdin and answers each on stdout.
Both are in `marshal`'s format, which unlike JSON is quick to write and changes no value.
"""

import asyncio
import hashlib
import itertools
import logging
import marshal
import os
import pkgutil
import re
import resource
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from queue import PriorityQueue
from typing import Any, NamedTuple

from headrace.bootstrap import python_command
from headrace.byte_cache import ByteCache
from headrace.errors import GenerationError, InvalidRequestError
from headrace.frontend.limits.offload import offload

logger = logging.getLogger(__name__)

CPU_SECONDS = 10.0
MEMORY_BYTES = 2 << 30
MAX_SOURCE_BYTES = 16 << 20
MAX_GRAMMAR_LENGTH = 4 << 20  # Each choice carries the grammar to the scheduler and the worker.
CACHE_BYTES = 32 << 20
# A small source first gets a short try in a queue of its own, so that it waits for no long work.
QUICK_SOURCE_BYTES = 64 << 10
QUICK_CPU_SECONDS = 0.5
HELPERS_PER_QUEUE = 2

# What Rust and Python print when an allocation fails, just before the process ends.
_OUT_OF_MEMORY = re.compile(r"^(memory allocation of \d+ bytes failed|MemoryError\b)", re.MULTILINE)


class Grammar(NamedTuple):
    """A structured output in the form that the worker enforces."""

    text: str
    unenforced: tuple[str, ...] = ()
    """The JSON pointers of the schema's keywords that the grammar does not enforce."""


_Answer = Grammar | str
"""A grammar, or the message with which the request is refused."""


class _Helper:
    """One helper process. It builds one grammar at a time, and is reused until it dies."""

    def __init__(self) -> None:
        # A file, because a pipe that nobody reads would block the helper once it filled up.
        self._stderr = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        self.process = subprocess.Popen(
            [*python_command(__name__), str(MEMORY_BYTES)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._stderr,
        )

    def call(self, source: bytes, cpu_seconds: float) -> _Answer | None:
        """Returns the helper's answer, or None if the helper died before it had answered."""
        assert self.process.stdin and self.process.stdout
        try:
            self.process.stdin.write(marshal.dumps(cpu_seconds))
            self.process.stdin.write(source)
            self.process.stdin.flush()
            answer = marshal.load(self.process.stdout)
        except (BrokenPipeError, EOFError):
            return None
        return answer if isinstance(answer, str) else Grammar(*answer)

    def close(self) -> tuple[int, str]:
        """Closes the helper's input, waits for it to end, and returns its exit code and stderr."""
        self.process.communicate()
        with self._stderr as stderr:
            stderr.seek(0)
            return self.process.returncode, stderr.read().strip()


@dataclass
class _Call:
    """One try at building a grammar. Its result is None if it ran out of CPU time."""

    source: bytes
    key: bytes
    param: str
    cpu_seconds: float
    result: Future[_Answer | None] = field(default_factory=Future)
    helper: _Helper | None = None
    """The helper that is working on it."""
    abandoned: bool = False


class HelperPool:
    """Runs calls in helper processes, from two queues in which the smallest source goes first."""

    def __init__(self) -> None:
        self.cache = ByteCache[bytes, _Answer](CACHE_BYTES)
        self.idle: list[_Helper] = []
        self._queues = [
            (PriorityQueue[tuple[int, int, _Call]](), ThreadPoolExecutor(HELPERS_PER_QUEUE, name))
            for name in ("quick-grammar", "grammar")
        ]
        self._arrivals = itertools.count()
        self._lock = threading.Lock()  # For each call's `helper` and `abandoned`.

    async def build(self, param: str, function: Callable[..., Grammar], *args: Any) -> Grammar:
        """Returns `function(*args)`, as computed by a helper. Cancelling this kills that helper.

        The arguments must be of built-in types. Raises `InvalidRequestError` for the field `param`
        if the function does or if a limit is exceeded, and `GenerationError` if the helper crashes.
        """
        try:
            # Version 2 gives equal values equal bytes, which the cache's key needs.
            source = marshal.dumps((f"{function.__module__}:{function.__name__}", param, args), 2)
        except ValueError as error:
            problem = "nested too deeply" if "nested" in str(error) else "not JSON"
            raise InvalidRequestError(f"{param}: the schema is {problem}", param) from None
        if len(source) > MAX_SOURCE_BYTES:
            limit = f"{MAX_SOURCE_BYTES / 2**20:g} MiB"
            raise InvalidRequestError(f"{param} is too large to enforce: over {limit}", param)
        key = (await offload(hashlib.sha256, source, size=len(source) // 16)).digest()
        answer = self.cache.get(key)
        if answer is None and len(source) <= QUICK_SOURCE_BYTES:
            answer = await self._try(0, _Call(source, key, param, QUICK_CPU_SECONDS))
        if answer is None:
            answer = await self._try(1, _Call(source, key, param, CPU_SECONDS))
        if answer is None:
            answer = self._store(key, _over_limit(param, f"{CPU_SECONDS:g} s of CPU time"))
        if isinstance(answer, str):
            raise InvalidRequestError(answer, param)
        return answer

    async def _try(self, queue_index: int, call: _Call) -> _Answer | None:
        queue, threads = self._queues[queue_index]
        queue.put((len(call.source), next(self._arrivals), call))
        threads.submit(self._run_next, queue)
        try:
            return await asyncio.wrap_future(call.result)
        finally:
            with self._lock:
                call.abandoned, call.source = True, b""
                if call.helper is not None:
                    call.helper.process.kill()

    def _run_next(self, queue: PriorityQueue[tuple[int, int, _Call]]) -> None:
        *_, call = queue.get()
        if call.result.set_running_or_notify_cancel():
            try:
                # An equal call may have finished while this one waited.
                call.result.set_result(self.cache.get(call.key) or self._run(call))
            except Exception as error:
                call.result.set_exception(error)

    def _run(self, call: _Call) -> _Answer | None:
        helper = self._take_helper()
        with self._lock:
            if call.abandoned:
                self.idle.append(helper)
                return None
            call.helper, source = helper, call.source
        answer = helper.call(source, call.cpu_seconds)
        with self._lock:
            call.helper, killed = None, call.abandoned
        if answer is not None and not killed:
            self.idle.append(helper)
            return self._store(call.key, answer)
        exit_code, stderr = helper.close()
        if killed or exit_code == -signal.SIGPROF:
            return None
        if _OUT_OF_MEMORY.search(stderr):
            limit = f"{MEMORY_BYTES / 2**30:g} GiB of memory"
            return self._store(call.key, _over_limit(call.param, limit))
        raise GenerationError(f"the grammar could not be checked: {_log_crash(exit_code, stderr)}")

    def _store(self, key: bytes, answer: _Answer) -> _Answer:
        texts = [answer] if isinstance(answer, str) else [answer.text, *answer.unenforced]
        self.cache.put(key, answer, 512 + sum(map(sys.getsizeof, texts)))
        return answer

    def _take_helper(self) -> _Helper:
        """Returns an idle helper that is still alive, or else starts one."""
        while True:
            try:
                helper = self.idle.pop()
            except IndexError:
                return _Helper()
            if helper.process.poll() is None:
                return helper
            _log_crash(*helper.close())


pool = HelperPool()
"""The process's helpers. They start when they are first needed, and end when the process does."""


def _over_limit(param: str, limit: str) -> str:
    logger.warning("compiling a request's grammar took more than %s", limit)
    return f"{param} cannot be enforced: compiling it takes more than {limit}"


def _log_crash(exit_code: int, stderr: str) -> str:
    """Logs a crash with all that the helper printed, and returns a summary for the client."""
    if exit_code < 0:
        cause = f"was killed by signal {-exit_code} ({signal.strsignal(-exit_code)})"
    else:
        cause = f"exited with code {exit_code}"
    summary = f"the server's grammar helper process {cause}"
    logger.error("%s", f"{summary}:\n{stderr}" if stderr else summary)
    return summary


def _answer_call(cpu_seconds: float) -> tuple[str, tuple[str, ...]] | str:
    """Reads the rest of a call from stdin, and makes it in this process."""
    name, param, args = marshal.load(sys.stdin.buffer)
    function = pkgutil.resolve_name(name)
    signal.setitimer(signal.ITIMER_PROF, cpu_seconds)  # Its SIGPROF ends the process.
    try:
        text, unenforced = function(*args)
    except InvalidRequestError as error:
        return str(error)
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
    if len(text) > MAX_GRAMMAR_LENGTH:
        limit = f"{MAX_GRAMMAR_LENGTH / 2**20:g} MiB"
        return f"{param} is too large to enforce: its grammar is over {limit}"
    return text, unenforced


def _serve(memory_bytes: int) -> None:
    """Runs the helper's loop until stdin closes."""
    os.nice(5)  # The streams that are running come first.
    with suppress(ValueError, OSError):  # Not every system has this limit.
        resource.setrlimit(resource.RLIMIT_DATA, (memory_bytes, memory_bytes))
    with suppress(EOFError):
        while True:
            marshal.dump(_answer_call(marshal.load(sys.stdin.buffer)), sys.stdout.buffer)
            sys.stdout.buffer.flush()


if __name__ == "__main__":
    _serve(int(sys.argv[1]))
