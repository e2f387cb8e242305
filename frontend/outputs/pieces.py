"""Estimates how long pieces take to format and encode, so that none holds up the event loop."""

from collections.abc import Callable
from typing import TypeVar

from headrace.frontend.limits.offload import offload
from headrace.results import Completion

Written = TypeVar("Written")


def piece_work(piece: Completion) -> int:
    """Returns roughly how many microseconds a piece takes to write, in any API."""
    ids = len(piece.token_ids) + len(piece.prompt_token_ids or ())
    return 4 + len(piece.text) // 64 + ids // 16 + _logprob_count(piece)


async def write_pieces(
    write: Callable[[list[Completion]], Written], pieces: list[Completion]
) -> Written:
    """Returns `write(pieces)`, which runs on a thread if they have very many logprobs."""
    return await offload(write, pieces, size=4 * sum(map(_logprob_count, pieces)))


def _logprob_count(piece: Completion) -> int:
    count = 0
    for entries in (piece.logprobs, piece.prompt_logprobs):
        if entries and (last := entries[-1]):
            count += len(entries) * (1 + len(last.top_token_ids))
    return count
