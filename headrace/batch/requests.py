"""Turns the lines of a batch's input file into HTTP requests.

Each non-blank line becomes exactly one `Request` or one `BadLine`. A request's id is a hash of its
whole content, so a resumed batch reuses a result only for the very same request.
"""

import hashlib
import re
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Literal

import msgspec

from headrace.batch import JSON_ERRORS, BatchError, Format
from headrace.batch.text_files import Line
from headrace.client.http_client import Models
from headrace.pooling import MODEL_TASKS
from headrace.surrogates import replace_half_surrogates

ID_PREFIX = "headrace-"
_CHAT = "/v1/chat/completions"
_COMPLETIONS = "/v1/completions"
_ROUTE_TASKS = {
    **dict.fromkeys((_CHAT, _COMPLETIONS, "/v1/responses", "/v1/messages"), ("generate",)),
    "/v1/embeddings": MODEL_TASKS["embed"],
    **dict.fromkeys(("/v1/rerank", "/v2/rerank", "/v1/score"), MODEL_TASKS["score"]),
    "/classify": MODEL_TASKS["classify"],
}
"""The routes that a line may name, each with the tasks by which a model fits it, best first."""

# A line that opens a JSON object with a `custom_id` or a `body`. The JSON need not be valid.
_OPENAI_LINE = re.compile(r'\s*\{(.*[,\s])?("custom_id"\s*:|"body"\s*:\s*\{)')
# The first line of a JSON or Python document, but not a prompt like `[INST]` or `{name}`.
_JSON_START = re.compile(r'\s*(\{\s*(["\']|$)|\[\s*([{\["\']|$))')
_DOCUMENT_START = re.compile(r"\{\\rtf|%PDF-|<\?xml|<!doctype html", re.IGNORECASE)
_STRUCTURED_SUFFIXES = (".csv", ".tsv", ".json", ".jsonl", ".ndjson", ".yaml", ".yml")


@dataclass(frozen=True, slots=True)
class Request:
    """An input line that is ready to send: `body` is the JSON to post to `route`."""

    id: str
    line: int
    custom_id: str
    route: str
    body: bytes
    prompt: str | None = None
    """The line's text, if the input is a file of plain prompts."""


@dataclass(frozen=True, slots=True)
class BadLine:
    """An input line that cannot be sent, and the reason."""

    line: int
    custom_id: str | None
    message: str


@dataclass(frozen=True)
class PromptOptions:
    """The command's flags that say how a plain prompt becomes a request."""

    raw: bool = False
    """Whether to continue the prompt as it is, and not send it as a chat message."""
    system_prompt: str | None = None
    sampling_params: dict[str, object] = field(default_factory=dict)


class _WithCustomId(msgspec.Struct):
    """Reads only the `custom_id`, so that a line that is otherwise invalid can be named."""

    custom_id: str


class _OpenAiLine(_WithCustomId, forbid_unknown_fields=True):
    """One line of an OpenAI batch file."""

    url: str
    body: dict[str, msgspec.Raw]  # Raw, so that every value reaches the server as it was written.
    method: Literal["POST", "post"] = "POST"


def detect_format(lines: list[Line], name: str) -> Format:
    """Returns the format of the file called `name`, judging by its non-blank lines.

    Any text could pass for prompts, so a file that looks like a third format raises `BatchError`.
    """
    if any(_OPENAI_LINE.match(line.text) for line in lines):
        return Format.openai
    looks_like = None
    if _DOCUMENT_START.match(lines[0].text):
        looks_like = "a formatted document"
    elif _JSON_START.match(lines[0].text) or 2 * sum(map(_is_json, lines)) > len(lines):
        looks_like = "JSON"
    elif (suffix := PurePath(name).suffix.lower()) in _STRUCTURED_SUFFIXES:
        looks_like = f"{suffix[1:].upper()}, by its name"
    if looks_like:
        raise BatchError(
            f"{name} looks like {looks_like}, and not like an OpenAI batch file, which has one "
            "object with custom_id, url and body on each line; "
            "to send each line as a prompt, just as it is, use --format prompts"
        )
    return Format.prompts


def plain_requests(
    lines: list[Line], model: str, options: PromptOptions
) -> list[Request | BadLine]:
    """Returns a request or a bad line for each line of a file of plain prompts."""
    system = []
    if options.system_prompt is not None:
        system = [{"role": "system", "content": options.system_prompt}]
    route = _COMPLETIONS if options.raw else _CHAT
    occurrences: Counter[str] = Counter()
    entries: list[Request | BadLine] = []
    for line in lines:
        text = line.text
        custom_id = f"line-{line.number}"
        if line.error:
            entries.append(BadLine(line.number, custom_id, line.error))
            continue
        messages = [*system, {"role": "user", "content": text}]
        prompt = {"prompt": text} if options.raw else {"messages": messages}
        body = msgspec.json.encode({"model": model, **prompt, **options.sampling_params})
        # A repeated prompt is identified by its count and not by its line number, so that its id
        # survives when other lines are added or removed.
        occurrences[text] += 1
        request_id = _request_id(occurrences[text], route, body)
        entries.append(Request(request_id, line.number, custom_id, route, body, text))
    return entries


def openai_requests(
    lines: list[Line], models: Models, model_override: str | None
) -> list[Request | BadLine]:
    """Returns a request or a bad line for each line of an OpenAI batch file.

    `model_override` replaces the model in every line. Without it, a line that names no model gets
    the first of `models` that fits its route.
    """
    first_use: dict[str, int] = {}
    entries: list[Request | BadLine] = []
    for line in lines:
        custom_id = None
        with suppress(*JSON_ERRORS):
            custom_id = msgspec.json.decode(_json_of(line), type=_WithCustomId).custom_id
        if custom_id is not None and first_use.setdefault(custom_id, line.number) != line.number:
            # Reported with no custom_id, so that it cannot be taken for the first one's result.
            message = f"custom_id {custom_id!r} is already used on line {first_use[custom_id]}"
            entries.append(BadLine(line.number, None, message))
            continue
        try:
            entries.append(_openai_request(line, models, model_override))
        except ValueError as error:
            entries.append(BadLine(line.number, custom_id, str(error)))
    return entries


def _openai_request(line: Line, models: Models, model_override: str | None) -> Request:
    """Parses one line of an OpenAI batch file, or raises a ValueError that says what is wrong."""
    if line.error:
        raise ValueError(line.error)
    try:
        entry = msgspec.json.decode(_json_of(line), type=_OpenAiLine)
    except JSON_ERRORS as error:
        raise ValueError(f"the line is not a batch request: {error}") from None
    # Azure's batch files leave out the /v1, and so may vLLM's for /rerank and /score.
    route = entry.url if entry.url in _ROUTE_TASKS else f"/v1{entry.url}"
    if route not in _ROUTE_TASKS:
        raise ValueError(f"url must be one of {', '.join(_ROUTE_TASKS)}, not {entry.url!r}")
    if entry.body.get("stream") == msgspec.Raw(b"true"):
        raise ValueError("body.stream cannot be true in a batch")
    fields = {"model": models.first(*_ROUTE_TASKS[route]), **entry.body}
    if model_override:
        fields["model"] = model_override
    body = msgspec.json.encode(fields)
    return Request(
        _request_id(entry.custom_id, route, body), line.number, entry.custom_id, route, body
    )


def _json_of(line: Line) -> bytes:
    """Returns the line's JSON, in which half of an emoji is read as the server reads it."""
    return replace_half_surrogates(line.text.encode())


def _request_id(name: str | int, route: str, body: bytes) -> str:
    """Returns a hash of the request that ignores the spacing of its JSON.

    `name` tells identical requests apart. Stored results hold these ids, so they must not change.
    """
    compact = msgspec.json.format(body, indent=-1)
    return ID_PREFIX + hashlib.sha256(msgspec.json.encode([name, route]) + compact).hexdigest()[:32]


def _is_json(line: Line) -> bool:
    """Returns whether the line is a JSON object, array or string. A bare number is a prompt."""
    if not line.text.lstrip().startswith(("{", "[", '"')):
        return False
    try:
        msgspec.json.decode(line.text, type=msgspec.Raw)
    except JSON_ERRORS:
        return False
    return True
