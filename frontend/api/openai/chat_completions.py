"""Handles POST /v1/chat/completions.

A streamed reply and a whole one are written from the same pieces, so their contents agree.
"""

import time
from typing import Any, Literal

from msgspec import Struct

from headrace.frontend.api.fields import renaming_fields
from headrace.frontend.api.openai.chat_request import ChatRequest
from headrace.frontend.api.openai.logprobs import chat_logprobs, ranked_prompt_logprobs
from headrace.frontend.api.replies import Reply, random_id
from headrace.frontend.api.sse import DONE, EventStream, event
from headrace.frontend.api.unenforced import naming_unenforced
from headrace.frontend.api.usage import Usage
from headrace.frontend.api.whole_reply import ReplyBody, WholeReply
from headrace.frontend.input_processor import InputProcessor
from headrace.frontend.inputs.job import Job
from headrace.frontend.limits.offload import offload
from headrace.frontend.text.vocabulary import Vocabulary
from headrace.results import Completion, FinishReason, ToolCall, WeightVersionSpan

Json = dict[str, Any]


class ChatChoice(Struct, omit_defaults=True, gc=False):
    """One entry of `choices`. It has `delta` in a stream, and `message` otherwise."""

    index: int
    logprobs: Json | None
    finish_reason: FinishReason | Literal["function_call"] | None
    delta: Json | None = None
    message: Json | None = None
    stop_reason: str | int | None = None
    token_ids: list[int] | None = None
    weight_versions: tuple[WeightVersionSpan, ...] = ()


class ChatReply(Struct, omit_defaults=True, gc=False):
    """A whole chat completion or one chunk of a stream, as `object` says."""

    object: str
    id: str
    created: int
    model: str
    choices: list[ChatChoice]
    usage: Json | None = None
    prompt_token_ids: list[int] | None = None
    prompt_logprobs: list[Any] | None = None


async def create_chat_completion(processor: InputProcessor, body: bytes) -> Reply:
    request = await offload(ChatRequest, body)
    model_name = processor.catalog.choose(request.options.model, request.params)
    with renaming_fields(request.field_names):
        jobs = await processor.prepare([request.chat], [request.params], request.grammar_field)
    writer = _ChatWriter(request, jobs[0], model_name, processor.vocabulary)
    reply: Reply
    if request.options.stream:
        reply = EventStream(processor, jobs, writer.chunks, writer.last_chunks)
    else:
        reply = WholeReply(processor, writer.whole_reply)
    return naming_unenforced(reply, jobs[0])


class _ChatWriter:
    """Writes one request's reply, either whole or as chunks, and counts its usage."""

    def __init__(self, request: ChatRequest, job: Job, model: str, vocabulary: Vocabulary) -> None:
        self._id = random_id("chatcmpl-")
        self._created = int(time.time())
        self._model = model
        self._options = request.options
        self._job = job
        self._vocabulary = vocabulary
        self._continuous_usage = request.options.stream_options.continuous_usage_stats
        self._usage = Usage(job)
        self._opened = 0  # How many choices have been sent the delta that carries their role.
        self._prompt_logprobs: list[Any] | None = None

    async def whole_reply(self, body: ReplyBody) -> ChatReply:
        """Runs the job, and returns the reply to a request without streaming."""
        choices = await body.choices([self._job], self._whole_choice)
        return self._add_prompt_fields(self._reply("chat.completion", choices, usage=True))

    def chunks(self, piece: Completion) -> bytes:
        """Returns a piece's events. The usual piece, more text for an open choice, has one."""
        if piece.index < self._opened and not (piece.reasoning or piece.tool_calls):
            return event(self._chunk(self._choice(piece, {"content": piece.text})))
        # Some clients read only one thing from a chunk: the reasoning, the text or the first tool
        # call. So each of those gets its own chunk.
        deltas = [self._reasoning(piece), {"content": piece.text} if piece.text else {}]
        deltas += [
            self._call_fields([_tool_call_json(call) | {"index": call.index}])
            for call in piece.tool_calls
        ]
        deltas = [delta for delta in deltas if delta] or [{"content": ""}]
        # OpenAI's client uses a choice's index as a position in its list, so any earlier choices
        # that have not begun are opened first.
        skipped = range(self._opened, piece.index)
        choices = [ChatChoice(i, None, None, {"role": "assistant", "content": ""}) for i in skipped]
        if piece.index >= self._opened:
            deltas[0]["role"] = "assistant"
        choices += [ChatChoice(piece.index, None, None, delta) for delta in deltas[:-1]]
        chunks = list(map(self._chunk, [*choices, self._choice(piece, deltas[-1])]))
        if not self._opened:
            self._keep_prompt_logprobs(piece)
            self._add_prompt_fields(chunks[0])
        self._opened = max(self._opened, piece.index + 1)
        return b"".join(map(event, chunks))

    def last_chunks(self) -> bytes:
        """Returns the end of the stream: the usage, if it was asked for, and [DONE]."""
        if not self._options.stream_options.include_usage:
            return DONE
        return event(self._reply("chat.completion.chunk", [], usage=True)) + DONE

    def _whole_choice(self, piece: Completion) -> ChatChoice:
        message: Json = {"role": "assistant", "content": piece.text, "refusal": None}
        message |= self._reasoning(piece)
        if piece.tool_calls:
            message["content"] = piece.text or None
            message |= self._call_fields(list(map(_tool_call_json, piece.tool_calls)))
        if piece.index == 0:
            self._keep_prompt_logprobs(piece)
        choice = self._choice(piece, None)
        choice.message = message
        return choice

    def _choice(self, piece: Completion, delta: Json | None) -> ChatChoice:
        """Returns a piece's entry in `choices`. Call it once for each piece: it adds the usage."""
        self._usage.add(piece)
        choice = ChatChoice(piece.index, None, piece.finish_reason, delta, None, piece.stop_reason)
        if piece.finish_reason:
            choice.weight_versions = piece.weight_versions
            if piece.finish_reason == "tool_calls" and self._options.functions:
                choice.finish_reason = "function_call"
        if piece.logprobs is not None:
            as_ids = self._options.return_tokens_as_token_ids
            tokens = chat_logprobs(piece.logprobs, self._vocabulary, as_ids)
            choice.logprobs = {"content": tokens, "refusal": None}
        if self._options.return_token_ids:
            choice.token_ids = piece.token_ids
        return choice

    def _call_fields(self, calls: list[Json]) -> Json:
        """Returns the field that carries these calls, in the form that the request used."""
        if self._options.functions:
            return {"function_call": calls[0]["function"]}
        return {"tool_calls": calls}

    def _reasoning(self, piece: Completion) -> Json:
        """Returns the fields that carry a piece's reasoning, if it has any to show."""
        if not (piece.reasoning and self._options.include_reasoning):
            return {}
        # Some clients read one name, and some the other.
        return {"reasoning": piece.reasoning, "reasoning_content": piece.reasoning}

    def _keep_prompt_logprobs(self, piece: Completion) -> None:
        if piece.prompt_logprobs is not None:
            top = self._job.params.prompt_logprobs or 0
            self._prompt_logprobs = ranked_prompt_logprobs(
                piece.prompt_logprobs, top, self._vocabulary
            )

    def _add_prompt_fields(self, reply: ChatReply) -> ChatReply:
        """Adds the prompt's token ids and logprobs to the reply, if they were asked for."""
        if self._options.return_token_ids:
            reply.prompt_token_ids = self._job.prompt
        reply.prompt_logprobs, self._prompt_logprobs = self._prompt_logprobs, None
        return reply

    def _chunk(self, choice: ChatChoice) -> ChatReply:
        return self._reply("chat.completion.chunk", [choice], self._continuous_usage)

    def _reply(self, kind: str, choices: list[ChatChoice], usage: bool) -> ChatReply:
        reply = ChatReply(kind, self._id, self._created, self._model, choices)
        if usage:
            counts = self._usage
            reply.usage = {
                "prompt_tokens": counts.prompt,
                "completion_tokens": counts.output,
                "total_tokens": counts.prompt + counts.output,
                "prompt_tokens_details": {"cached_tokens": counts.cached},
                "completion_tokens_details": {"reasoning_tokens": counts.reasoning},
            }
        return reply


def _tool_call_json(call: ToolCall) -> Json:
    """Returns a tool call's JSON. A fragment that continues a call has only arguments."""
    if call.id is None:
        return {"function": {"arguments": call.arguments}}
    function = {"name": call.name, "arguments": call.arguments}
    return {"id": call.id, "type": "function", "function": function}
