"""Builds a response of the Responses API, and the events of its stream.

The same code builds the response with and without streaming, so a whole reply is exactly the
response that the last event of a stream would hold, and that is stored.
"""

import time
from collections.abc import Callable
from typing import Any

from msgspec import Raw

from headrace.frontend.api.blocks import BlockDelta, BlockKind, block_deltas
from headrace.frontend.api.openai.logprobs import chat_logprobs
from headrace.frontend.api.replies import openai_error
from headrace.frontend.api.responses.custom_tools import InputReader
from headrace.frontend.api.responses.request import ResponseOptions
from headrace.frontend.api.responses.shared_store import item_id
from headrace.frontend.api.responses.tools import Tools, is_built_in
from headrace.frontend.api.sse import named_event
from headrace.frontend.api.usage import Usage
from headrace.frontend.chat.messages import read_arguments
from headrace.frontend.inputs.job import Job
from headrace.frontend.text.vocabulary import Vocabulary
from headrace.results import Completion, FinishReason, ToolCall

Json = dict[str, Any]

# For each type of output item, the prefix of its id and the stem of its delta and done events.
_ITEM_TYPES = {
    "reasoning": ("rs", "reasoning_text"),
    "message": ("msg", "output_text"),
    "function_call": ("fc", "function_call_arguments"),
    "custom_tool_call": ("ctc", "custom_tool_call_input"),
    "tool_search_call": ("tsc", None),
}


class ResponseWriter:
    """Builds `response` step by step. Each step returns the stream events that announce it."""

    def __init__(
        self,
        id: str,
        options: ResponseOptions,
        tools: Tools,
        job: Job,
        model: str,
        vocabulary: Vocabulary,
        save: Callable[[Json], bool] | None,
    ) -> None:
        """`save` stores the response when it ends, and returns whether it could."""
        self._items: list[Json] = []
        self.response: Json = {
            "id": id,
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "status": "in_progress",
            "output": self._items,
            "error": None,
            "incomplete_details": None,
            "usage": None,
            "instructions": options.instructions,
            "max_output_tokens": options.max_output_tokens,
            "metadata": options.metadata or {},
            "parallel_tool_calls": options.parallel_tool_calls,
            "previous_response_id": options.previous_response_id,
            "reasoning": {"effort": options.reasoning.effort, "summary": None},
            "store": save is not None,
            "temperature": job.sampling.temperature,
            "text": {"format": options.text.format or {"type": "text"}},
            "tool_choice": options.tool_choice,
            "tools": [tool for tool in options.tools if not is_built_in(tool)],
            "top_p": job.sampling.top_p,
        }
        self._tools = tools
        self._shows_reasoning = options.include_reasoning
        self._vocabulary = vocabulary
        self._save = save
        self._usage = Usage(job)
        self._sequence = -1
        self._finish_reason: FinishReason | None = None
        # The state of the open output item.
        self._open_kind: BlockKind | None = None
        self._item_fields: Json = {}  # These identify the item in each of its events.
        self._texts: list[str] = []
        self._input_reader: InputReader | None = None  # Only for a custom tool's call.
        self._logprobs: list[Raw] = []  # The latest text item's, kept after it closes.
        self._pending_logprobs: list[Raw] = []  # Not yet sent with a text delta.

    def begin(self) -> bytes:
        """Returns the events that open the stream."""
        return self._response_event("created") + self._response_event("in_progress")

    def add(self, piece: Completion) -> bytes:
        """Adds a piece to the output, starting a new item whenever a new block begins."""
        self._usage.add(piece)
        self._finish_reason = piece.finish_reason
        if piece.weight_versions:
            self.response["weight_versions"] = piece.weight_versions
        if piece.logprobs:
            self._pending_logprobs += chat_logprobs(piece.logprobs, self._vocabulary, False)
        events = b""
        for part in block_deltas(piece):
            if part.kind == "reasoning" and not self._shows_reasoning:
                continue
            if not part.continues(self._open_kind):
                events += self._close_item("completed") + self._open_item(part)
            text = part.text if self._input_reader is None else self._input_reader.push(part.text)
            self._texts.append(text)
            delta: Json = {"delta": text}
            if part.kind == "text":
                delta["logprobs"] = self._pending_logprobs
                self._pending_logprobs = []
                self._logprobs += delta["logprobs"]
            events += self._content_event("delta", delta)
        return events

    def finish(self) -> bytes:
        """Completes the response. One with no output gets an empty message."""
        status = "incomplete" if self._finish_reason in ("length", "abort") else "completed"
        events = self._open_item(BlockDelta("text", "")) if self._open_kind is None else b""
        events += self._close_item(status)
        # Tool calls that followed the text add their logprobs to it, as they do in a whole reply.
        self._logprobs += self._pending_logprobs
        if self._finish_reason == "length":
            self.response["incomplete_details"] = {"reason": "max_output_tokens"}
        return events + self._end("cancelled" if self._finish_reason == "abort" else status)

    def fail(self, error: Exception) -> bytes:
        """Ends the response as failed, after an error event."""
        error_body = openai_error(error)[1]
        failure = error_body["error"]
        self.response["error"] = {"code": "server_error", "message": failure["message"]}
        events = self._close_item("incomplete")
        # The API's fields are flat, but OpenAI's client raises only on a nested `error`.
        flat = {name: failure[name] for name in ("message", "code", "param")}
        return events + self._event("error", flat | error_body, prefix="") + self._end("failed")

    def cancel(self) -> None:
        """Ends the response where it stands, unless it has ended. Its client has left."""
        if self.response["status"] == "in_progress":
            self._close_item("incomplete")
            self._end("cancelled")

    def _open_item(self, part: BlockDelta) -> bytes:
        """Appends an empty output item for the block that `part` begins."""
        item: Json
        if part.call is not None:
            item = self._call_item(part.call)
        elif part.kind == "text":
            item = {"type": "message", "role": "assistant", "content": []}
            self._logprobs = []
        else:
            item = {"type": "reasoning", "summary": [], "content": []}
        index = len(self._items)
        prefix, _ = _ITEM_TYPES[item["type"]]
        item = {"id": item_id(prefix, self.response["id"], index), **item, "status": "in_progress"}
        self._items.append(item)
        self._input_reader = InputReader() if item["type"] == "custom_tool_call" else None
        self._open_kind = part.kind
        self._texts = []
        self._item_fields = {"item_id": item["id"], "output_index": index}
        events = self._event("output_item.added", {"output_index": index, "item": item})
        if part.call is None:
            self._item_fields["content_index"] = 0
            events += self._event(
                "content_part.added", self._item_fields | {"part": self._content_part()}
            )
        return events

    def _call_item(self, call: ToolCall) -> Json:
        """Returns the fields of a call's item, in the terms in which the client gave the tool."""
        call_type, name, namespace = self._tools.callee(call.name or "")
        item: Json = {"type": call_type, "call_id": call.id}
        if call_type == "tool_search_call":
            return item | {"execution": "client", "arguments": {}}
        item |= {"name": name, "input" if call_type == "custom_tool_call" else "arguments": ""}
        return item | ({"namespace": namespace} if namespace else {})

    def _close_item(self, status: str) -> bytes:
        """Fills in the open item, if there is one, and gives it its final status."""
        if self._open_kind is None:
            return b""
        item, text = self._items[-1], "".join(self._texts)
        if item["type"] == "function_call":
            item["arguments"] = text
            events = self._content_event("done", {"arguments": text, "name": item["name"]})
        elif item["type"] == "custom_tool_call":
            item["input"] = text
            events = self._content_event("done", {"input": text})
        elif item["type"] == "tool_search_call":
            item["arguments"], events = read_arguments(text), b""
        else:
            if self._open_kind == "text":
                self._logprobs += self._pending_logprobs
                self._pending_logprobs = []
            content = self._content_part()
            item["content"] = [content]
            whole: Json = {key: content[key] for key in ("text", "logprobs") if key in content}
            events = self._content_event("done", whole)
            events += self._event("content_part.done", self._item_fields | {"part": content})
        item["status"] = status
        self._open_kind = None
        index = self._item_fields["output_index"]
        return events + self._event("output_item.done", {"output_index": index, "item": item})

    def _content_part(self) -> Json:
        """Returns the content of the open text or reasoning item so far."""
        text = "".join(self._texts)
        if self._open_kind == "reasoning":
            return {"type": "reasoning_text", "text": text}
        return {"type": "output_text", "text": text, "annotations": [], "logprobs": self._logprobs}

    def _content_event(self, stage: str, fields: Json) -> bytes:
        """Returns the "delta" or "done" event of the open item, if its type has such events."""
        _, stem = _ITEM_TYPES[self._items[-1]["type"]]
        return self._event(f"{stem}.{stage}", self._item_fields | fields) if stem else b""

    def _end(self, status: str) -> bytes:
        """Sets the response's final status and usage, stores it, and returns the last event."""
        counts = self._usage
        self.response["status"] = status
        self.response["usage"] = {
            "input_tokens": counts.prompt,
            "input_tokens_details": {"cached_tokens": counts.cached, "cache_write_tokens": 0},
            "output_tokens": counts.output,
            "output_tokens_details": {"reasoning_tokens": counts.reasoning},
            "total_tokens": counts.prompt + counts.output,
        }
        if self._save is not None:
            self.response["store"] = self._save(self.response)
        # The API has no event for a cancelled response.
        return self._response_event("incomplete" if status == "cancelled" else status)

    def _response_event(self, event_type: str) -> bytes:
        """Returns an event that carries the whole response as it stands."""
        return self._event(event_type, {"response": self.response})

    def _event(self, kind: str, fields: Json, prefix: str = "response.") -> bytes:
        """Encodes an event with the next sequence number."""
        self._sequence += 1
        return named_event({"type": prefix + kind, "sequence_number": self._sequence, **fields})
