"""Runs one API call in the engine, and merges all choices of all its prompts into one stream.

Both the HTTP routes and the ZeroMQ server read their results from a `Generation`. A piece is a
`Completion` with what one choice has gained since the last read. Tokens are never delayed in order
to batch them: several share a piece only while the reader is behind, and a stream whose reader
falls too far behind fails. A call with many choices is started and read in slices, between which
the event loop serves the others.
"""

import asyncio
from collections.abc import Sequence
from typing import Self

from msgspec.structs import replace

from headrace.errors import GenerationError, HeadraceError, ImpossibleRequestError
from headrace.frontend.engine.client import EngineClient
from headrace.frontend.inputs.job import Job
from headrace.frontend.inputs.sampling import choice_seed
from headrace.frontend.outputs.backlog import Backlog
from headrace.frontend.outputs.choice import Choice
from headrace.frontend.outputs.parsed_choice import ParsedChoice
from headrace.frontend.outputs.pieces import piece_work
from headrace.frontend.text.vocabulary import Vocabulary
from headrace.ipc.scheduler_messages import Output, Submit
from headrace.results import Completion

# A stream fails if its reader is this many tokens behind. Each top logprob counts as a token too.
MAX_UNREAD = 2**21
# Each of these slices is a few milliseconds of work.
_STARTED_CHOICES = 128
_STARTED_BYTES = 4 << 20  # As `Backlog` counts them.
_READ_WORK = 2048  # As `piece_work` counts it.


class Generation:
    """A call in progress. Use it in a `with` block, whose exit aborts whatever still runs."""

    def __init__(
        self, engine: EngineClient, vocabulary: Vocabulary, jobs: Sequence[Job], stream: bool
    ) -> None:
        """Starts the jobs. Unless `stream` is set, each choice comes whole, when it finishes."""
        self._engine = engine
        self._vocabulary = vocabulary
        self._stream = stream
        self._loop = asyncio.get_running_loop()
        self._running: dict[int, Choice] = {}  # By request id.
        # The choices with news, in order, and what each adds to `_unread_tokens`.
        self._unread: dict[Choice, int] = {}
        self._read_was_cut = False
        self._unread_tokens = 0
        self._error: HeadraceError | None = None
        # What `read` waits on. Its result is True for news and False for a heartbeat.
        self._reader: asyncio.Future[bool] | None = None
        self._heartbeat: asyncio.TimerHandle | None = None
        self._cancelled = False
        self._backlog = Backlog(jobs)
        self._next_start: asyncio.Handle | None = None
        self._start_more()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._abort()
        self._backlog.clear()
        self._error = None  # Its traceback holds the reader's frames, and they hold this object.
        if self._heartbeat is not None:
            self._heartbeat.cancel()

    @property
    def done(self) -> bool:
        """Whether every choice has been read to its end. A failed generation is never done."""
        return not (self._running or self._unread or self._error or self._backlog)

    async def read(self) -> list[Completion]:
        """Waits for the next pieces, at most one for each choice. Call it only while not `done`.

        If the generation has failed, this raises the error once the earlier pieces are read.
        """
        if self._read_was_cut:
            await asyncio.sleep(0)
        while not self._unread:
            if self._error is not None:
                raise self._error
            self._reader = self._loop.create_future()
            if not await self._reader:
                return []
        pieces = self._take_slice()
        if self._backlog:
            for piece in pieces:
                if piece.finish_reason is not None:
                    self._backlog.finish(piece.index)
            self._start_more_soon()
        return pieces

    def heartbeat(self, seconds: float, waiting: asyncio.Future[bool] | None = None) -> None:
        """Makes any `read` that has waited for one to two times `seconds` return an empty list.

        The method is also its own timer callback. `waiting` is then the future that `read` was
        waiting on at the previous tick.
        """
        if waiting is not None and not waiting.done():
            waiting.set_result(False)
        self._heartbeat = self._loop.call_later(seconds, self.heartbeat, seconds, self._reader)

    def cancel(self) -> None:
        """Finishes every unfinished choice with the reason "abort", keeping its text so far."""
        self._cancelled = True
        for choice in self._abort():
            choice.finish("abort")
            self._unread.setdefault(choice, 0)
        self._wake()

    def receive(self, output: Output) -> None:
        """Adds an output from the engine to its choice. An error fails the whole call."""
        if output.finish_reason == "error":
            error_type = ImpossibleRequestError if output.caused_by_request else GenerationError
            self.fail(error_type(output.error or "the request failed"))
            return
        tokens = 0
        if self._stream:
            tokens = 1 + (len(output.logprobs[0].top_token_ids) if output.logprobs else 0)
            # A last output is let through, since the engine has already counted it as a success.
            if self._unread_tokens + tokens > MAX_UNREAD and output.finish_reason is None:
                self._engine.abort(list(self._running), "error")
                self._unread.clear()
                self.fail(GenerationError(f"the client left over {MAX_UNREAD} tokens unread"))
                return
        choice = self._running[output.id]
        if (version := self._engine.weight_version) is None:
            choice.receive(output)
        else:
            choice.receive_from(version, output)
        if choice.finish_reason is not None:
            del self._running[output.id]
            # The engine does not know of stop strings, so it may still be generating.
            self._engine.abort([output.id], "stop")
        elif not (self._stream and output.token_ids):
            return
        self._unread[choice] = self._unread.get(choice, 0) + tokens
        self._unread_tokens += tokens
        self._wake()

    def fail(self, error: HeadraceError) -> None:
        """Aborts every choice, and makes `read` raise the error."""
        self._abort()
        self._backlog.clear()
        self._error = error
        self._wake()

    def _take_slice(self) -> list[Completion]:
        """Takes the oldest unread pieces, as many as are quick to write."""
        if len(self._unread) == 1:  # This runs for every streamed token, so it must be cheap.
            self._unread_tokens, self._read_was_cut = 0, False
            return [self._unread.popitem()[0].take()]
        pieces, work = {}, 0
        for choice in self._unread:
            pieces[choice] = piece = choice.take()
            if (work := work + piece_work(piece)) >= _READ_WORK:
                break
        self._unread_tokens -= sum(map(self._unread.pop, pieces))
        self._read_was_cut = bool(self._unread)
        return list(pieces.values())

    def _start_more(self) -> None:
        """Starts the choices that the backlog allows: one slice now, and any others soon."""
        self._next_start = None
        backlog = self._backlog
        most_bytes = backlog.active_bytes + _STARTED_BYTES
        try:
            for count, (index, job, number) in enumerate(backlog.take(), 1):
                choice_type = Choice if job.markup is None else ParsedChoice
                self._start(choice_type(index, job, self._vocabulary), job, number)
                if count == _STARTED_CHOICES or backlog.active_bytes > most_bytes:
                    self._start_more_soon()
                    break
        except HeadraceError as error:  # The server is shutting down.
            self.fail(error)
        if backlog and not self._cancelled:
            self._engine.unsent.add(self)
        else:
            self._engine.unsent.discard(self)

    def _start_more_soon(self) -> None:
        self._next_start = self._next_start or self._loop.call_soon(self._start_more)

    def _start(self, choice: Choice, job: Job, number: int) -> None:
        """Submits a job's `number`-th choice, or finishes it at once if it needs no engine."""
        params = job.params
        scores_prompt = params.prompt_logprobs is not None and len(job.prompt) > 1
        if self._cancelled or (job.sampling.max_tokens == 0 and not scores_prompt):
            choice.finish("abort" if self._cancelled else "length")
            self._unread[choice] = 0
            self._wake()
            return
        request = Submit(
            id=self._engine.mint_id(),
            prompt=job.prompt,
            sampling=replace(job.sampling, seed=choice_seed(job.sampling.seed, number)),
            spans=job.spans,
            priority=params.priority,
            cache_salt=params.cache_salt,
            adapter=None if job.adapter is None else job.adapter.digest,
        )
        self._engine.submit(request, self, job.adapter)
        self._running[request.id] = choice

    def _abort(self) -> list[Choice]:
        """Aborts the running choices in the engine, and returns them."""
        running = self._running
        self._running = {}
        self._engine.unsent.discard(self)
        self._engine.abort(list(running))
        return list(running.values())

    def _wake(self) -> None:
        if self._reader is not None and not self._reader.done():
            self._reader.set_result(True)
