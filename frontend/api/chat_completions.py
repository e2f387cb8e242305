"""POST /v1/chat/completions. A streamed reply and a whole one are written from the same pieces."""

import random
import time
from typing import Any

from msgspec import Struct
from starlette.types import ASGIApp

from headrace.frontend.api.chat_request import ChatRequest
from headrace.frontend.api.fields import check_model
from headrace.frontend.api.logprobs import chat_tokens
from headrace.frontend.api.replies import json_reply
from headrace.frontend.api.sse import DONE, EventStream, event
from headrace.frontend.intake import Intake
from headrace.frontend.job import Job
from headrace.frontend.vocabulary import Vocabulary
from headrace.results import Completion


class Reply(Struct, omit_defaults=True, gc=False):
    object: str
    id: str
    created: int
    model: str
    choices: list[Any]
    usage: dict[str, Any] | None = None


async def complete_chat(intake: Intake, model_name: str, body: bytes) -> ASGIApp:
    request = ChatRequest(body)
    check_model(request.options.model, model_name)
    jobs = await intake.prepare([request.chat], [request.params], request.grammar_field)
    writer = _Writer(request, jobs[0], model_name, intake.vocabulary)
    if request.options.stream:
        return EventStream(intake, jobs, writer.chunks, writer.last_chunks)
    return json_reply(writer.whole(await intake.run(jobs)))


class _Writer:
    def __init__(self, request: ChatRequest, job: Job, model: str, vocabulary: Vocabulary) -> None:
        self._head = f"chatcmpl-{random.getrandbits(96):024x}", int(time.time()), model
        self._options = request.options
        self._vocabulary = vocabulary
        self._opened = 0
        self._prompt_tokens = len(job.prompt)
        self._cached_tokens = self._completion_tokens = 0

    def whole(self, choices: list[Completion]) -> Reply:
        written = [
            self._choice(each) | {"message": {"role": "assistant", "content": each.text}}
            for each in choices
        ]
        return Reply("chat.completion", *self._head, written, self._usage())

    def chunks(self, piece: Completion) -> bytes:
        opening = b""
        while self._opened <= piece.index:
            delta = {"role": "assistant", "content": ""}
            opening += self._chunk([{"index": self._opened, "delta": delta, "finish_reason": None}])
            self._opened += 1
        return opening + self._chunk([self._choice(piece) | {"delta": {"content": piece.text}}])

    def last_chunks(self) -> bytes:
        return self._chunk([]) + DONE if self._options.stream_options.include_usage else DONE

    def _chunk(self, choices: list[Any]) -> bytes:
        counted = not choices or self._options.stream_options.continuous_usage_stats
        usage = self._usage() if counted else None
        return event(Reply("chat.completion.chunk", *self._head, choices, usage))

    def _choice(self, piece: Completion) -> dict[str, Any]:
        self._completion_tokens += len(piece.token_ids)
        if piece.cached_tokens and piece.index == 0:
            self._cached_tokens = piece.cached_tokens
        as_ids, logprobs = self._options.return_tokens_as_token_ids, None
        if piece.logprobs is not None:
            logprobs = {"content": chat_tokens(piece.logprobs, self._vocabulary, as_ids)}
        return {"index": piece.index, "logprobs": logprobs, "finish_reason": piece.finish_reason}

    def _usage(self) -> dict[str, Any]:
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._completion_tokens,
            "total_tokens": self._prompt_tokens + self._completion_tokens,
            "prompt_tokens_details": {"cached_tokens": self._cached_tokens},
        }
