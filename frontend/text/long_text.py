"""Tokenizes a very long text in a process of its own, which ends with the text or with its client.

The tokenizer needs over 100 bytes of memory and up to a microsecond for each byte of text, and it
cannot be interrupted. Cutting the text into parts could change its tokens.

Run as a program, this module is that process. It reads a `LongText` from stdin, and writes the
token ids to stdout as 32-bit integers.
"""

import asyncio
import sys
from array import array
from contextlib import suppress
from subprocess import PIPE

import msgspec
import tokenizers
from msgspec import Struct

from headrace.bootstrap import python_command
from headrace.errors import GenerationError
from headrace.frontend.text.pieces import Piece, encode_pieces, text_only


class LongText(Struct):
    tokenizer: str
    """The frontend's own tokenizer as JSON, since the files on disk may have changed."""
    encode_special_tokens: bool
    text: str | list[Piece]
    """A text, or the pieces of a `PiecedText`, to which the two settings do not apply."""
    add_special_tokens: bool


async def encode_long_text(request: LongText) -> "array[int]":
    """Returns the text's token ids."""
    process = await asyncio.create_subprocess_exec(
        *python_command(__name__), stdin=PIPE, stdout=PIPE, stderr=PIPE
    )
    try:
        ids, errors = await process.communicate(msgspec.msgpack.encode(request))
    finally:
        with suppress(ProcessLookupError):
            process.kill()
    if process.returncode:
        reason = errors.decode(errors="replace").strip().rpartition("\n")[2]
        raise GenerationError(
            f"the process that tokenizes long texts ended with code {process.returncode}: {reason}"
        )
    return array("I", ids)


def _main() -> None:
    request = msgspec.msgpack.decode(sys.stdin.buffer.read(), type=LongText)
    backend = tokenizers.Tokenizer.from_str(request.tokenizer)
    if isinstance(request.text, str):
        backend.encode_special_tokens = request.encode_special_tokens
        [encoding] = backend.encode_batch_fast(
            [request.text], add_special_tokens=request.add_special_tokens
        )
        ids = encoding.ids
    else:
        ids = encode_pieces(text_only(backend), request.text)
    sys.stdout.buffer.write(array("I", ids))


if __name__ == "__main__":
    _main()
