"""Handles Anthropic's POST /v1/messages and POST /v1/messages/count_tokens.

This module writes that API's replies, stream events and errors. A streamed reply and a whole one
are built from the same content blocks.
"""

from typing import Any

from headrace.frontend.api.anthropic.messages_request import FIELD_NAMES, MessageRequest
from headrace.frontend.api.blocks import BlockDelta, BlockKind, block_deltas
from headrace.frontend.api.fields import renaming_fields
from headrace.frontend.api.replies import Reply, json_reply, openai_error, random_id
from headrace.frontend.api.sse import EventStream, named_event
from headrace.frontend.api.unenforced import naming_unenforced
from headrace.frontend.api.usage import Usage
from headrace.frontend.api.whole_reply import ReplyBody, WholeReply
from headrace.frontend.chat.messages import read_arguments
from headrace.frontend.input_processor import InputProcessor
from headrace.frontend.inputs.job import Job
from headrace.frontend.limits.offload import offload
from headrace.results import Completion

Json = dict[str, Any]

_ERROR_TYPES = {
    401: "authentication_error",
    429: "rate_limit_error",
    404: "not_found_error",
    413: "request_too_large",
    500: "api_error",
    503: "api_error",
}
# For each kind of block: the type of its delta events, and the key that holds their text.
_DELTA_FORMATS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}
# Clients keep a thinking block only if it has a signature. The server never checks it.
_SIGNATURE = "unsigned"


def anthropic_error(error: Exception) -> tuple[int, Json]:
    """Returns an error's HTTP status and its body in Anthropic's format."""
    status, body = openai_error(error)
    message = body["error"]["message"]
    if body["error"]["code"] == "context_length_exceeded":
        message = f"prompt is too long: {message}"  # Clients recognize the error by this prefix.
    failure: Json = {"type": _ERROR_TYPES.get(status, "invalid_request_error"), "message": message}
    if body["error"]["param"] == "thread":
        # This code makes the SDK's tool runner try again without a thread.
        failure["details"] = {"error_code": "thread_unsupported_request"}
    return status, {"type": "error", "error": failure}


async def count_tokens(processor: InputProcessor, body: bytes) -> Reply:
    request = await offload(MessageRequest, body, processor.readable)
    processor.catalog.choose(request.options.model, request.params)
    tokens = await processor.tokenize(request.chat, False, None)
    return json_reply({"input_tokens": len(tokens)})


async def create_message(processor: InputProcessor, body: bytes) -> Reply:
    request = await offload(MessageRequest, body, processor.readable, "max_tokens")
    model_name = processor.catalog.choose(request.options.model, request.params)
    with renaming_fields(FIELD_NAMES):
        [job] = await processor.prepare([request.chat], [request.params], request.grammar_field)
    writer = _MessageWriter(request, job, model_name, processor.engine.info.max_model_len)
    if request.options.stream:
        events = writer.piece_events, writer.last_events, _error_event
        return naming_unenforced(EventStream(processor, [job], *events), job)

    async def write(_: ReplyBody) -> Json:
        [piece] = await processor.run([job])
        return writer.whole_message(piece)

    return naming_unenforced(WholeReply(processor, write, anthropic_error), job)


def _error_event(error: Exception) -> bytes:
    return named_event(anthropic_error(error)[1])


class _MessageWriter:
    """Writes one reply, either as a whole message or as stream events."""

    def __init__(self, request: MessageRequest, job: Job, model: str, context: int) -> None:
        thinking = request.options.thinking
        self._omits_thinking = thinking is not None and thinking.display == "omitted"
        self._identity = {
            "id": random_id("msg_"),
            "type": "message",
            "role": "assistant",
            "model": model,
        }
        self._max_tokens = job.sampling.max_tokens
        fills_context = len(job.prompt) + self._max_tokens == context
        self._cut_to_context = fills_context and self._max_tokens != request.params.max_tokens
        self._usage = Usage(job)
        self._stop_fields: Json = {}
        self._started = False
        self._open_kind: BlockKind | None = None
        self._block_index = -1

    def whole_message(self, piece: Completion) -> Json:
        """Returns the reply to a request without streaming. It has at least one block."""
        self._usage.add(piece)
        blocks = list(map(_block, self._visible_deltas(piece) or [BlockDelta("text", "")]))
        return self._message(blocks) | self._stop_fields_of(piece)

    def piece_events(self, piece: Completion) -> bytes:
        """Returns a piece's events, which close and open blocks as the kind of content changes."""
        self._usage.add(piece)
        events = b""
        if not self._started:  # Only the first piece tells how much of the prompt was cached.
            self._started = True
            events = named_event({"type": "message_start", "message": self._message([])})
        for delta in self._visible_deltas(piece):
            if not delta.continues(self._open_kind):
                events += self._close_block() + self._open_block(delta)
            kind, key = _DELTA_FORMATS[delta.kind]
            events += self._delta_event({"type": kind, key: delta.text})
        if piece.finish_reason is not None:
            self._stop_fields = self._stop_fields_of(piece)
        return events

    def last_events(self) -> bytes:
        """Returns the events that end the stream. A reply with no blocks gets an empty text."""
        events = self._open_block(BlockDelta("text", "")) if self._open_kind is None else b""
        ending = {"type": "message_delta", "delta": self._stop_fields, "usage": self._usage_json()}
        events += self._close_block()
        return events + named_event(ending) + named_event({"type": "message_stop"})

    def _visible_deltas(self, piece: Completion) -> list[BlockDelta]:
        """Returns a piece's deltas, without the reasoning if the request asked to omit it."""
        omits = self._omits_thinking
        return [delta for delta in block_deltas(piece) if not (omits and delta.kind == "reasoning")]

    def _open_block(self, delta: BlockDelta) -> bytes:
        self._open_kind = delta.kind
        self._block_index += 1
        block = _block(BlockDelta(delta.kind, "", delta.call), signature="")
        start = {"type": "content_block_start", "index": self._block_index, "content_block": block}
        return named_event(start)

    def _delta_event(self, delta: Json) -> bytes:
        return named_event(
            {"type": "content_block_delta", "index": self._block_index, "delta": delta}
        )

    def _close_block(self) -> bytes:
        if self._open_kind is None:
            return b""
        events = named_event({"type": "content_block_stop", "index": self._block_index})
        if self._open_kind == "reasoning":
            return self._delta_event({"type": "signature_delta", "signature": _SIGNATURE}) + events
        return events

    def _message(self, blocks: list[Json]) -> Json:
        """Returns a message with these blocks, and no stop reason yet."""
        unfinished = {"stop_reason": None, "stop_sequence": None}
        return {**self._identity, "content": blocks, **unfinished, "usage": self._usage_json()}

    def _stop_fields_of(self, piece: Completion) -> Json:
        """Translates the last piece's finish reason into `stop_reason` and `stop_sequence`."""
        reason, sequence = "end_turn", None
        if piece.finish_reason == "length":
            # A new worker with a smaller context can also cut a reply short of its max_tokens.
            context_full = self._cut_to_context or self._usage.output < self._max_tokens
            reason = "model_context_window_exceeded" if context_full else "max_tokens"
        elif piece.finish_reason == "tool_calls":
            reason = "tool_use"
        elif piece.finish_reason == "abort":
            reason = "pause_turn"  # The nearest reason that does not call the reply complete.
        elif isinstance(piece.stop_reason, str):
            reason, sequence = "stop_sequence", piece.stop_reason
        versions = {"weight_versions": piece.weight_versions} if piece.weight_versions else {}
        return {"stop_reason": reason, "stop_sequence": sequence, **versions}

    def _usage_json(self) -> Json:
        """Returns the usage. In this API, `input_tokens` leaves out the cached tokens."""
        usage = self._usage
        return {
            "input_tokens": usage.prompt - usage.cached,
            "cache_read_input_tokens": usage.cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.output,
            "output_tokens_details": {"thinking_tokens": usage.reasoning},
        }


def _block(delta: BlockDelta, signature: str = _SIGNATURE) -> Json:
    """Returns the JSON of a content block that holds exactly this delta."""
    if (call := delta.call) is not None:
        values = read_arguments(delta.text)
        return {"type": "tool_use", "id": call.id, "name": call.name, "input": values}
    if delta.kind == "reasoning":
        return {"type": "thinking", "thinking": delta.text, "signature": signature}
    return {"type": "text", "text": delta.text}
