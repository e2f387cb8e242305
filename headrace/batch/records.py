"""Defines the record that a batch writes for each input line, and builds it from the reply.

A record has the shape of OpenAI's batch output, plus the number of its input line. Users keep
these files, so a later release must still be able to read every field.
"""

from typing import Any

import msgspec
from msgspec import Struct

from headrace.batch import JSON_ERRORS
from headrace.batch.requests import ID_PREFIX, BadLine, Request
from headrace.client.http_client import read_error

RECORD_PREFIX = f'{{"id":"{ID_PREFIX}'.encode()
"""The bytes with which every encoded record begins."""


class Response(Struct):
    """The server's HTTP response. `body` is None if it was not a JSON object."""

    status_code: int
    request_id: str
    body: Any


class Error(Struct):
    """Why a line failed. The code is `invalid_line` if the line was never sent."""

    code: str
    message: str


class Record(Struct, omit_defaults=True):
    """The result of one input line. `error` is None if the line was answered."""

    id: str
    line: int
    """The number of the input line that this record answers."""
    custom_id: str | None
    response: Response | None
    error: Error | None
    # Only a file of plain prompts has these: the prompt, and the text of its reply.
    prompt: str | None = None
    text: str | None = None

    @property
    def tokens(self) -> int:
        """The tokens that were generated or, on a route that generates none, that were read."""
        match self.response and self.response.body:
            case {"usage": {"completion_tokens": int(count)} | {"output_tokens": int(count)}}:
                return count
            case {"usage": {"prompt_tokens": int(count)}}:
                return count
        return 0


def bad_line_record(bad: BadLine) -> Record:
    """Returns the record for a line that could not be sent."""
    error = Error("invalid_line", bad.message)
    return Record(f"{ID_PREFIX}line-{bad.line}", bad.line, bad.custom_id, None, error)


def reply_record(request: Request, status: int, reply: bytes) -> Record:
    """Returns the record for a request, from the status and the body of the server's reply."""
    try:
        body = msgspec.json.decode(reply, type=dict[str, Any])
    except JSON_ERRORS:
        body = None
    response = Response(status, request.id, body)
    record = Record(request.id, request.line, request.custom_id, response, None, request.prompt)
    if status != 200 or body is None:
        message, code = read_error(reply)
        if code == "model_not_found":
            message += "; --model replaces the name in every line"
        record.error = Error(code or "request_failed", message or f"status {status}")
    elif _was_aborted(body):
        record.error = Error("aborted", "the server aborted this reply, as it does in a pause")
    elif request.prompt is not None:
        match body:
            case {"choices": [{"text": text} | {"message": {"content": text}}, *_]}:
                record.text = text or ""
    return record


def _was_aborted(body: dict[str, Any]) -> bool:
    """Returns whether a control route has cut this reply short, in whichever API it is."""
    match body:
        case {"choices": list(choices)}:
            return any(isinstance(c, dict) and c.get("finish_reason") == "abort" for c in choices)
        case {"status": "cancelled"} | {"stop_reason": "pause_turn"}:
            return True
    return False
