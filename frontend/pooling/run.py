"""Runs one call to a pooling model in the engine, and gives back its rows in order.

Each prompt is one request to the scheduler, so a restart resubmits only those that are unanswered.
Only a window of them is submitted and unread at any time. A huge call therefore neither fills the
queue ahead of other callers nor takes memory for a reader that is slow.
"""

import asyncio
from typing import Self

import numpy as np
from numpy.typing import NDArray

from headrace.errors import GenerationError, HeadraceError, ImpossibleRequestError
from headrace.frontend.engine.client import EngineClient
from headrace.frontend.pooling.job import PoolingJob
from headrace.ipc.payloads import Sampling
from headrace.ipc.scheduler_messages import Output, Submit

Rows = NDArray[np.float32]

# For each replica, the window holds this many prompts whatever their lengths.
_LEAST_PROMPTS, _MOST_PROMPTS = 4, 1024
# Each of these slices is a millisecond or two of work.
_SUBMITTED_PROMPTS = 64
_READ_BYTES = 64 << 10
_READ_PROMPTS = 256
_NO_TOKENS = Sampling(max_tokens=0)


class PoolingRun:
    """A call in progress. Use it in a `with` block, whose exit aborts whatever still runs."""

    def __init__(self, engine: EngineClient, job: PoolingJob, window_tokens: int) -> None:
        """`window_tokens` is how many tokens the call may have in each replica."""
        self._engine, self._job = engine, job
        self._replicas = len(engine.replicas)
        self._room = window_tokens * self._replicas
        self._submitted = self._taken = 0  # These count prompts.
        self._running: dict[int, int] = {}  # The prompts' indexes, by request id.
        self._results: dict[int, bytes] = {}  # By the prompt's index.
        self._held: Rows | None = None  # The query's embedding, for the documents still to come.
        self._error: HeadraceError | None = None
        self._reader: asyncio.Future[None] | None = None

    def __enter__(self) -> Self:
        self._engine.unsent.add(self)
        return self

    def __exit__(self, *_: object) -> None:
        self._abort()
        self._error = None  # Its traceback holds the reader's frames, and they hold this object.

    @property
    def done(self) -> bool:
        """Whether every row has been read."""
        return self._taken == len(self._job.prompts)

    async def read(self) -> Rows:
        """Waits for the next rows, and returns at least one. Call it only while not `done`."""
        while True:
            more = self._error is None and self._submit_slice()
            if more or self._taken in self._results:
                await asyncio.sleep(0)
            elif self._error is None:
                self._reader = asyncio.get_running_loop().create_future()
                await self._reader
            if self._error is not None:
                raise self._error
            if self._taken in self._results:
                rows = self._take_slice()
                if len(rows := self._cosines(rows) if self._job.cosine else rows):
                    return rows

    def cancel(self) -> None:
        self.fail(GenerationError("the call was aborted"))

    def receive(self, output: Output) -> None:
        """Keeps a prompt's result. A prompt that ends without one fails the whole call."""
        if output.finish_reason is None:
            return
        index = self._running.pop(output.id)
        if output.pooled is None:
            error_type = ImpossibleRequestError if output.caused_by_request else GenerationError
            self.fail(error_type(output.error or "the call was aborted"))
            return
        self._results[index] = output.pooled
        if index == self._taken:
            self._wake()

    def fail(self, error: HeadraceError) -> None:
        """Aborts every prompt, and makes `read` raise the error."""
        self._abort()
        self._error = error
        self._wake()

    def _submit_slice(self) -> bool:
        """Submits a slice of what the window has room for. Returns whether it may have more."""
        prompts, params = self._job.prompts, self._job.params
        for _ in range(_SUBMITTED_PROMPTS):
            each = (self._submitted - self._taken) // self._replicas
            is_full = each >= (_MOST_PROMPTS if self._room > 0 else _LEAST_PROMPTS)
            if is_full or self._submitted == len(prompts):
                return False
            prompt = prompts[self._submitted]
            request = Submit(
                self._engine.mint_id(),
                prompt.tokens.tolist(),
                _NO_TOKENS,
                priority=params.priority,
                cache_salt=params.cache_salt,
                pooling=prompt.pooling,
            )
            self._engine.submit(request, self)
            self._running[request.id] = self._submitted
            self._submitted += 1
            self._room -= len(prompt.tokens)
            if self._submitted == len(prompts):
                self._engine.unsent.discard(self)
        return True

    def _take_slice(self) -> Rows:
        """Takes the next results in order, as many as are quick to write."""
        most = min(_READ_BYTES // len(self._results[self._taken]) + 1, _READ_PROMPTS)
        taken: list[bytes] = []
        while len(taken) < most and self._taken in self._results:
            taken.append(self._results.pop(self._taken))
            self._room += len(self._job.prompts[self._taken].tokens)
            self._taken += 1
        rows: Rows = np.frombuffer(b"".join(taken), "<f4").reshape(len(taken), -1)
        return rows

    def _cosines(self, rows: Rows) -> Rows:
        """Returns the cosines that these embeddings complete."""
        rows = rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-12)
        if self._held is not None:
            rows = np.concatenate([self._held, rows])
        if self._job.cosine == "with_first":
            self._held, queries, documents = rows[:1], rows[:1], rows[1:]
        else:
            end = len(rows) - len(rows) % 2
            self._held, queries, documents = rows[end:], rows[:end:2], rows[1:end:2]
        cosines: Rows = (queries * documents).sum(axis=1, keepdims=True)
        return cosines

    def _abort(self) -> None:
        self._engine.unsent.discard(self)
        self._engine.abort(list(self._running))
        self._running.clear()

    def _wake(self) -> None:
        if self._reader is not None and not self._reader.done():
            self._reader.set_result(None)
