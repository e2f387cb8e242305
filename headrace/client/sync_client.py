"""Implements `Client`, the blocking Python client, and the `Stream` that it returns.

A generation that its caller abandons, by Ctrl-C, `break` or garbage collection, is aborted on the
server. `async_client` mirrors this module for asyncio.
"""

import os
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from queue import SimpleQueue
from typing import TYPE_CHECKING, Self, TypeVar, Unpack

from headrace.client import calls, weights
from headrace.client.connection import DEFAULT_TIMEOUT, Connection, Reply, Request, expect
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


class Client:
    """Talks to a server over ZeroMQ. One client can be shared between threads.

    `socket` is `cluster.socket` or a server's `--socket`; the default finds `headrace serve`.
    `timeout` is how many seconds the server may ignore pings. It does not limit a generation.
    `api_key` is needed for a TCP socket, and defaults to HEADRACE_API_KEY.
    """

    def __init__(
        self,
        socket: str | os.PathLike[str] | None = None,
        *,
        timeout: float = DEFAULT_TIMEOUT,
        api_key: str | None = None,
    ) -> None:
        self._connection = Connection(socket, timeout, api_key)
        weakref.finalize(self, self._connection.close)

    def generate(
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
        with Stream(self, request) as stream, batch_progress(request, progress) as advance:
            for completion in stream:
                completions.append(completion)
                advance(completion)
        return sorted(completions, key=lambda completion: completion.index)

    def stream(
        self, prompt: calls.Prompts, params: calls.Params = None, *, model: str | None = None
    ) -> "Stream":
        """Starts generating at once, and returns an iterator over the pieces of output."""
        return Stream(self, calls.generate(prompt, params, stream=True, model=model))

    def chat(
        self,
        messages: calls.Messages,
        params: SamplingParams | None = None,
        *,
        model: str | None = None,
        **options: Unpack[calls.ChatOptions],
    ) -> Completion:
        """Returns the assistant's reply to a conversation. The keywords are fields of `Chat`."""
        [reply] = Stream(self, calls.chat(messages, params, options, model))
        return reply

    def embed(
        self, inputs: calls.Prompts, **options: Unpack[calls.PoolingOptions]
    ) -> "NDArray[np.float32]":
        """Returns a matrix with the embedding of each text, list of token ids or `Chat`."""
        return self.pool("embed", inputs, **options).values

    def rerank(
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
        return best_first(request, self._pool(request), top_n)

    def score(
        self, queries: calls.Texts, documents: calls.Texts, **options: Unpack[calls.PoolingOptions]
    ) -> list[float]:
        """Returns each document's score, against one query for all or against one for each."""
        pooled = self.pool("score", documents, queries, **options)
        return list(map(float, pooled.values[:, 0]))

    def classify(
        self, inputs: calls.Prompts, **options: Unpack[calls.PoolingOptions]
    ) -> list[Classification]:
        """Returns the label of each text, list of token ids or `Chat`."""
        return classifications(self.pool("classify", inputs, **options))

    def pool(
        self,
        task: PoolingTask,
        inputs: calls.Prompts,
        queries: calls.Texts | None = None,
        *,
        return_token_ids: bool = False,
        **options: Unpack[calls.PoolingOptions],
    ) -> Pooled:
        """Does any of the four tasks above, and returns the inputs' tokens with their numbers."""
        return self._pool(calls.pool(task, inputs, queries, return_token_ids, options))

    def tokenize(
        self,
        prompt: calls.PromptLike,
        *,
        add_special_tokens: bool = True,
        truncate_prompt_tokens: int | None = None,
        model: str | None = None,
    ) -> list[int]:
        """Returns the token ids that `generate` would give the model for this prompt."""
        request = calls.tokenize(prompt, add_special_tokens, truncate_prompt_tokens, model)
        return self._call(request, Tokenized).token_ids

    def detokenize(
        self,
        token_ids: calls.TokenIds,
        *,
        skip_special_tokens: bool = False,
        model: str | None = None,
    ) -> str:
        """Returns the text that these token ids spell."""
        return self._call(calls.detokenize(token_ids, skip_special_tokens, model), Detokenized).text

    def update_weights(
        self, source: weights.Source, **options: Unpack[weights.UpdateOptions]
    ) -> str:
        """Replaces the model's weights in place, and returns their version.

        `source` is a folder, or a model's `named_parameters()` or `state_dict()`. Open requests
        wait, and then go on with the new weights. The server needs `--enable-control-routes`.
        """
        return weights.update_weights(self._connection, source, options)

    def load_adapter(
        self,
        name: str,
        path: str | os.PathLike[str],
        replace: bool = False,
        *,
        model: str | None = None,
    ) -> None:
        """Serves a LoRA adapter as `name`. The server needs `--allow-runtime-lora-updating`."""
        self._call(calls.adapter_call(name, os.fspath(path), replace, model), Done)

    def unload_adapter(self, name: str) -> None:
        """Frees an adapter's name. Requests that are using the adapter keep it until they end."""
        self._call(calls.adapter_call(name, None, False, None), Done)

    def reset_prefix_cache(
        self, reset_running_requests: bool = False, *, model: str | None = None
    ) -> None:
        """Empties the prefix cache. With the argument, running requests are computed again too."""
        self._control("reset_prefix_cache", model, reset_running_requests=reset_running_requests)

    def pause(
        self, mode: PauseMode = "abort", clear_cache: bool = True, *, model: str | None = None
    ) -> None:
        """Stops generating, for `model` or for all. Sleeping and pausing need a server's flag."""
        self._control("pause", model, mode=mode, clear_cache=clear_cache)

    def resume(self, *, model: str | None = None) -> None:
        self._control("resume", model)

    def is_paused(self, *, model: str | None = None) -> bool:
        return self._control("ask", model).paused

    def sleep(self, level: int = 1, mode: PauseMode = "abort", *, model: str | None = None) -> None:
        """Pauses, and frees the KV cache. Level 1 offloads the weights, and level 2 drops them."""
        self._control("sleep", model, level=level, mode=mode)

    def wake_up(self, tags: Sequence[WakeTag] | None = None, *, model: str | None = None) -> None:
        """Takes back the memory that `tags` name, or all. Having all of it also ends the pause."""
        self._control("wake_up", model, tags=tags)

    def is_sleeping(self, *, model: str | None = None) -> bool:
        return self._control("ask", model).sleeping

    def abort(self) -> None:
        """Aborts this client's generations. Each returns its output so far, ending in "abort"."""
        self._connection.cancel()

    def close(self) -> None:
        """Aborts any open generations and disconnects."""
        self._connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _control(self, action: str, model: str | None, **arguments: object) -> PauseState:
        return self._call(calls.pause_call(action, model, **arguments), PauseState)

    def _pool(self, request: Pool) -> Pooled:
        """Sends a request to a pooling model, and waits for all of its rows."""
        replies: SimpleQueue[Reply] = SimpleQueue()
        call_id, rows = self._connection.start_call(request, replies.put), RowCollector()
        try:
            while (pooled := rows.add(replies.get())) is None:
                pass
        except BaseException:  # If the wait was interrupted, nobody will read the rest.
            self._connection.cancel(call_id)
            raise
        return pooled

    def _call(self, request: Request, reply_type: type[R]) -> R:
        """Sends a request that has a single reply, and waits for that reply."""
        replies: SimpleQueue[Reply] = SimpleQueue()
        self._connection.start_call(request, replies.put)
        return expect(replies.get(), reply_type)


class Stream:
    """An iterator over the pieces of one generation, each a `Completion`.

    Leaving a loop or a `with` block over the stream aborts the generation, and so does dropping
    the last reference to the stream.
    """

    def __init__(self, client: Client, request: Generate) -> None:
        self._client = client  # Keeps the client alive; collecting it closes the connection.
        self._replies: SimpleQueue[Reply] = SimpleQueue()
        self._pieces: deque[Completion] = deque()
        self._done = False
        call_id = client._connection.start_call(request, self._replies.put)
        self._cancel = weakref.finalize(self, client._connection.cancel, call_id)

    def abort(self) -> None:
        """Stops generating. The unread pieces can still be read, and end in "abort"."""
        self._cancel()

    def __next__(self) -> Completion:
        while not self._pieces:
            if self._done:
                raise StopIteration
            try:
                reply = self._replies.get()
            except BaseException:  # The wait was interrupted, so nobody will read the rest.
                self.abort()
                raise
            self._done = not isinstance(reply, Pieces) or reply.done
            self._pieces += expect(reply, Pieces).pieces
        return self._pieces.popleft()

    def __iter__(self) -> Iterator[Completion]:
        # A `break` closes this generator, even while the caller still holds the stream.
        with self:
            while (piece := next(self, None)) is not None:
                yield piece

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.abort()
