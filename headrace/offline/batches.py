"""Runs a batch of any size, as calls that each stay within the server's limits.

Two calls are open at a time, so the server has work while the slowest replies of one finish.
Leaving the iteration early, as Ctrl-C does, aborts them.
"""

import re
from collections.abc import Generator, Iterator
from itertools import islice
from queue import SimpleQueue

import msgspec

from headrace.client.connection import Connection, Reply, expect
from headrace.errors import InvalidRequestError
from headrace.ipc.client_messages import Generate, Pieces
from headrace.params import Chat, Prompt
from headrace.results import Completion

MAX_BYTES = 48 << 20
MAX_CHOICES = 2**17
MAX_IMAGES = 256


def run_batch(
    connection: Connection, batch: Generate
) -> Generator[tuple[int, int, Completion], None, None]:
    """Yields each choice as it finishes, after its prompt's index and its number among the `n`."""
    replies: SimpleQueue[tuple[range, list[tuple[int, int]], Reply]] = SimpleQueue()
    params = batch.params * (len(batch.prompts) // len(batch.params))
    parts = _split(batch.prompts, [each.n for each in params])
    open_calls: set[int] = set()

    def start(part: range) -> None:
        choices = [(index, number) for index in part for number in range(params[index].n)]
        cut = slice(part.start, part.stop)
        shared = len(batch.params) == 1
        call = Generate(0, batch.prompts[cut], batch.params if shared else params[cut], False)
        open_calls.add(connection.start_call(call, lambda got: replies.put((part, choices, got))))

    try:
        for part in islice(parts, 2):
            start(part)
        while open_calls:
            part, choices, reply = replies.get()
            if isinstance(reply, InvalidRequestError):
                raise shift_index(reply, part.start)
            pieces = expect(reply, Pieces)
            if pieces.done:
                open_calls.remove(pieces.call)
                for part in islice(parts, 1):
                    start(part)
            yield from ((*choices[piece.index], piece) for piece in pieces.pieces)
    finally:
        for call_id in open_calls:
            connection.cancel(call_id)


def shift_index(error: InvalidRequestError, start: int) -> InvalidRequestError:
    """Makes an error about one call's prompt count from the first prompt of the whole batch."""
    message = re.sub(r"(?<=at index )\d+(?=\)$)", lambda n: str(start + int(n[0])), str(error))
    return InvalidRequestError(message, error.param, error.code)


def _split(prompts: list[Prompt], choice_counts: list[int]) -> Iterator[range]:
    """Cuts the prompts into runs, by the share of a call's limits that each takes."""
    start, filled = 0, 0.0
    for index, (prompt, choices) in enumerate(zip(prompts, choice_counts, strict=True)):
        size = len(msgspec.msgpack.encode(prompt))
        share = max(size / MAX_BYTES, choices / MAX_CHOICES, _image_count(prompt) / MAX_IMAGES)
        if filled + share > 1 and index > start:
            yield range(start, index)
            start, filled = index, 0.0
        filled += share
    yield range(start, len(prompts))


def _image_count(prompt: Prompt) -> int:
    if not isinstance(prompt, Chat):
        return 0
    contents = (message.get("content") for message in prompt.messages)
    parts = (part for content in contents if isinstance(content, list) for part in content)
    return sum(isinstance(part, dict) and "image" in str(part.get("type")) for part in parts)
