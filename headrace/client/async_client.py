"""Implements `AsyncClient`, the asyncio Python client, and the `AsyncStream` that it returns.

It mirrors `sync_client`. Cancelling a task aborts the generation that the task is waiting for.
"""

import asyncio
import os
import weakref
from collections import deque
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Self, TypeVar, Unpack

from headrace.client import calls, weights
from headrace.client.connection import (
    DEFAULT_TIMEOUT,
    Connection,
    Reply,
    ReplyCallback,
    Request,
    expect,
)
from headrace.client.pooled import RowCollector, best_first, check_top_n, classifications
from headrace.client.progress import batch_progress
from headrace.ipc.client_messages import (
    Detokenized,
    Done,
    Generate,
    PauseMode,
    PauseState,
    Pieces,
    Pool,
    Tokenized,
    WakeTag,
)
from headrace.params import SamplingParams
from headrace.pooling import Classification, Pooled, PoolingTask, Ranked
from headrace.results import Completion

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

R = TypeVar("R")


class AsyncClient:
    """The asyncio form of `Client`, with the same arguments. Any event loop may use it."""

    def __init__(
        self,
        socket: str | os.PathLike[str] | None = None,
        *,
        timeout: float = DEFAULT_TIMEOUT,
        api_key: str | None = None,
    ) -> None:
        self._connection = Connection(socket, timeout, api_key)
        weakref.finalize(self, self._connection.close)

    async def generate(
        self,
        prompts: calls.Prompts,
        params: calls.Params = None,
        *,
        progress: bool = True,
        model: str | None = None,
    ) -> list[Completion]:
        """Generates from one prompt or many, and returns each prompt's `n` choices in order.

        `params` is one `SamplingParams` for all the prompts, or a list with one for each.
        `progress` allows a progress bar on a terminal. `model` names one of several models.
        """
        request = calls.generate(prompts, params, stream=False, model=model)
        completions = []
        async with AsyncStream(self, request) as stream:
            with batch_progress(request, progress) as advance:
                async for completion in stream:
                    completions.append(completion)
                    advance(completion)
        return sorted(completions, key=lambda completion: completion.index)

    def stream(
        self, prompt: calls.Prompts, params: calls.Params = None, *, model: str | None = None
    ) -> "AsyncStream":
        """Starts generating at once, and returns a stream to read with `async for`."""
        return AsyncStream(self, calls.generate(prompt, params, stream=True, model=model))

    async def chat(
        self,
        messages: calls.Messages,
        params: SamplingParams | None = None,
        *,
        model: str | None = None,
        **options: Unpack[calls.ChatOptions],
    ) -> Completion:
        """Returns the assistant's reply to a conversation. The keywords are fields of `Chat`."""
        [reply] = [
            piece async for piece in AsyncStream(self, calls.chat(messages, params, options, model))
        ]
        return reply

    async def embed(
        self, inputs: calls.Prompts, **options: Unpack[calls.PoolingOptions]
    ) -> "NDArray[np.float32]":
        """Returns a matrix with the embedding of each text, list of token ids or `Chat`."""
        return (await self.pool("embed", inputs, **options)).values

    async def rerank(
        self,
        query: str,
        documents: calls.Texts,
        *,
        top_n: int | None = None,
        **options: Unpack[calls.PoolingOptions],
    ) -> list[Ranked]:
        """Returns the documents, or the best `top_n`, from the most relevant to the least."""
        check_top_n(top_n)
        request = calls.pool("rerank", documents, query, False, options)
        return best_first(request, await self._pool(request), top_n)

    async def score(
        self, queries: calls.Texts, documents: calls.Texts, **options: Unpack[calls.PoolingOptions]
    ) -> list[float]:
        """Returns each document's score, against one query for all or against one for each."""
        pooled = await self.pool("score", documents, queries, **options)
        return list(map(float, pooled.values[:, 0]))

    async def classify(
        self, inputs: calls.Prompts, **options: Unpack[calls.PoolingOptions]
    ) -> list[Classification]:
        """Returns the label of each text, list of token ids or `Chat`."""
        return classifications(await self.pool("classify", inputs, **options))

    async def pool(
        self,
        task: PoolingTask,
        inputs: calls.Prompts,
        queries: calls.Texts | None = None,
        *,
        return_token_ids: bool = False,
        **options: Unpack[calls.PoolingOptions],
    ) -> Pooled:
        """Does any of the four tasks above, and returns the inputs' tokens with their numbers."""
        return await self._pool(calls.pool(task, inputs, queries, return_token_ids, options))

    async def tokenize(
        self,
        prompt: calls.PromptLike,
        *,
        add_special_tokens: bool = True,
        truncate_prompt_tokens: int | None = None,
        model: str | None = None,
    ) -> list[int]:
        """Returns the token ids that `generate` would give the model for this prompt."""
        request = calls.tokenize(prompt, add_special_tokens, truncate_prompt_tokens, model)
        return (await self._call(request, Tokenized)).token_ids

    async def detokenize(
        self,
        token_ids: calls.TokenIds,
        *,
        skip_special_tokens: bool = False,
        model: str | None = None,
    ) -> str:
        """Returns the text that these token ids spell."""
        request = calls.detokenize(token_ids, skip_special_tokens, model)
        return (await self._call(request, Detokenized)).text

    async def update_weights(
        self, source: weights.Source, **options: Unpack[weights.UpdateOptions]
    ) -> str:
        """Replaces the model's weights in place, and returns their version.

        `source` is a folder, or a model's `named_parameters()` or `state_dict()`. Open requests
        wait, and then go on with the new weights. The server needs `--enable-control-routes`.
        """
        return await asyncio.to_thread(weights.update_weights, self._connection, source, options)

    async def load_adapter(
        self,
        name: str,
        path: str | os.PathLike[str],
        replace: bool = False,
        *,
        model: str | None = None,
    ) -> None:
        """Serves a LoRA adapter as `name`. The server needs `--allow-runtime-lora-updating`."""
        await self._call(calls.adapter_call(name, os.fspath(path), replace, model), Done)

    async def unload_adapter(self, name: str) -> None:
        """Frees an adapter's name. Requests that are using the adapter keep it until they end."""
        await self._call(calls.adapter_call(name, None, False, None), Done)

    async def reset_prefix_cache(
        self, reset_running_requests: bool = False, *, model: str | None = None
    ) -> None:
        """Empties the prefix cache. With the argument, running requests are computed again too."""
        await self._control(
            "reset_prefix_cache", model, reset_running_requests=reset_running_requests
        )

    async def pause(
        self, mode: PauseMode = "abort", clear_cache: bool = True, *, model: str | None = None
    ) -> None:
        """Stops generating, for `model` or for all. Sleeping and pausing need a server's flag."""
        await self._control("pause", model, mode=mode, clear_cache=clear_cache)

    async def resume(self, *, model: str | None = None) -> None:
        await self._control("resume", model)

    async def is_paused(self, *, model: str | None = None) -> bool:
        return (await self._control("ask", model)).paused

    async def sleep(
        self, level: int = 1, mode: PauseMode = "abort", *, model: str | None = None
    ) -> None:
        """Pauses, and frees the KV cache. Level 1 offloads the weights, and level 2 drops them."""
        await self._control("sleep", model, level=level, mode=mode)

    async def wake_up(
        self, tags: Sequence[WakeTag] | None = None, *, model: str | None = None
    ) -> None:
        """Takes back the memory that `tags` name, or all. Having all of it also ends the pause."""
        await self._control("wake_up", model, tags=tags)

    async def is_sleeping(self, *, model: str | None = None) -> bool:
        return (await self._control("ask", model)).sleeping

    def abort(self) -> None:
        """Aborts this client's generations. Each returns its output so far, ending in "abort"."""
        self._connection.cancel()

    async def close(self) -> None:
        """Aborts any open generations and disconnects."""
        await asyncio.to_thread(self._connection.close)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def _control(self, action: str, model: str | None, **arguments: object) -> PauseState:
        return await self._call(calls.pause_call(action, model, **arguments), PauseState)

    async def _pool(self, request: Pool) -> Pooled:
        """Sends a request to a pooling model, and waits for all of its rows."""
        replies: asyncio.Queue[Reply] = asyncio.Queue()
        call_id, rows = self._connection.start_call(request, _deliver_to(replies)), RowCollector()
        try:
            while (pooled := rows.add(await replies.get())) is None:
                pass
        except BaseException:  # If the wait was interrupted, nobody will read the rest.
            self._connection.cancel(call_id)
            raise
        return pooled

    async def _call(self, request: Request, reply_type: type[R]) -> R:
        """Sends a request that has a single reply, and waits for that reply."""
        replies: asyncio.Queue[Reply] = asyncio.Queue()
        self._connection.start_call(request, _deliver_to(replies))
        return expect(await replies.get(), reply_type)


class AsyncStream:
    """An iterator over the pieces of one generation, each a `Completion`.

    Leaving a loop or a `with` block over the stream aborts the generation, and so does dropping
    the last reference to the stream.
    """

    def __init__(self, client: AsyncClient, request: Generate) -> None:
        self._client = client  # Keeps the client alive; collecting it closes the connection.
        self._replies: asyncio.Queue[Reply] = asyncio.Queue()
        self._pieces: deque[Completion] = deque()
        self._done = False
        call_id = client._connection.start_call(request, _deliver_to(self._replies))
        self._cancel = weakref.finalize(self, client._connection.cancel, call_id)

    def abort(self) -> None:
        """Stops generating. The unread pieces can still be read, and end in "abort"."""
        self._cancel()

    async def __anext__(self) -> Completion:
        while not self._pieces:
            if self._done:
                raise StopAsyncIteration
            try:
                reply = await self._replies.get()
            except BaseException:  # The wait was interrupted, so nobody will read the rest.
                self.abort()
                raise
            self._done = not isinstance(reply, Pieces) or reply.done
            self._pieces += expect(reply, Pieces).pieces
        return self._pieces.popleft()

    async def __aiter__(self) -> AsyncIterator[Completion]:
        # After a `break`, asyncio closes this generator, even if the caller keeps the stream.
        async with self:
            while (piece := await anext(self, None)) is not None:
                yield piece

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        self.abort()


def _deliver_to(replies: asyncio.Queue[Reply]) -> ReplyCallback:
    """Returns a callback that puts replies on this event loop's queue from another thread."""
    loop = asyncio.get_running_loop()

    def deliver(reply: Reply) -> None:
        with suppress(RuntimeError):  # The loop has closed, so nobody is waiting for the reply.
            loop.call_soon_threadsafe(replies.put_nowait, reply)

    return deliver
