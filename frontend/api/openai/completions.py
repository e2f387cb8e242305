"""Handles POST /v1/completions.

A streamed reply and a whole one are written from the same pieces, so their contents agree.
"""

import time
from collections.abc import Sequence

from msgspec import Raw, Struct

from headrace.frontend.api.openai.completion_request import CompletionRequest
from headrace.frontend.api.openai.logprobs import (
    LogprobsWriter,
    TokenLogprobs,
    ranked_prompt_logprobs,
)
from headrace.frontend.api.replies import Reply, random_id
from headrace.frontend.api.sse import DONE, EventStream, event
from headrace.frontend.api.unenforced import naming_unenforced
from headrace.frontend.api.whole_reply import ReplyBody, WholeReply
from headrace.frontend.input_processor import InputProcessor
from headrace.frontend.inputs.job import Job
from headrace.frontend.limits.offload import offload
from headrace.frontend.text.vocabulary import Vocabulary
from headrace.results import Completion, FinishReason, WeightVersionSpan


class TextChoice(Struct, omit_defaults=True, gc=False):
    """One entry of `choices`. The fields with defaults are vLLM's extensions."""

    index: int
    text: str
    logprobs: TokenLogprobs | None
    finish_reason: FinishReason | None
    stop_reason: str | int | None = None
    token_ids: list[int] | None = None
    prompt_token_ids: list[int] | None = None
    prompt_logprobs: list[Raw | None] | None = None
    weight_versions: tuple[WeightVersionSpan, ...] = ()


class TextCompletion(
    Struct, tag_field="object", tag="text_completion", omit_defaults=True, gc=False
):
    """A whole completion or one chunk of a stream, which have the same shape."""

    id: str
    created: int
    model: str
    choices: list[TextChoice]
    usage: dict[str, object] | None = None


async def create_completion(processor: InputProcessor, body: bytes) -> Reply:
    request = await offload(CompletionRequest, body)
    model_name = processor.catalog.choose(request.options.model, request.params)
    if request.options.suffix:
        await offload(request.apply_suffix, processor.fill_in_middle)
    jobs = await processor.prepare(request.prompts, [request.params], request.grammar_field)
    writer = _CompletionWriter(request, jobs, model_name, processor.vocabulary)
    reply: Reply
    if request.options.stream:
        reply = EventStream(processor, jobs, writer.chunk, writer.last_chunks)
    else:
        reply = WholeReply(processor, writer.whole_reply)
    return naming_unenforced(reply, jobs[0])


class _CompletionWriter:
    """Writes one request's reply, either whole or as chunks, and counts its usage."""

    def __init__(
        self, request: CompletionRequest, jobs: Sequence[Job], model: str, vocabulary: Vocabulary
    ) -> None:
        options = request.options
        self._n = request.params.n
        self._id = random_id("cmpl-")
        self._created = int(time.time())
        self._model = model
        self._vocabulary = vocabulary
        self._return_token_ids = options.return_token_ids
        self._prompt_logprobs = request.prompt_logprobs
        self._include_usage = options.stream_options.include_usage
        self._continuous_usage = options.stream_options.continuous_usage_stats
        self._jobs = jobs
        self._as_ids = options.return_tokens_as_token_ids
        self._logprobs_writers: dict[int, LogprobsWriter] = {}  # For the choices under way.
        self._prompt_tokens = sum(len(job.prompt) for job in jobs)
        self._cached_tokens = self._completion_tokens = 0

    async def whole_reply(self, body: ReplyBody) -> TextCompletion:
        """Runs the jobs, and returns the reply to a request without streaming."""
        return self.reply(await body.choices(self._jobs, self.choice), usage=True)

    def choice(self, piece: Completion) -> TextChoice:
        """Returns a piece's entry in `choices`. Call it once for each piece: it adds the usage."""
        self._completion_tokens += len(piece.token_ids)
        if piece.cached_tokens and piece.index % self._n == 0:  # Count each prompt once.
            self._cached_tokens += piece.cached_tokens
        logprobs = None if piece.logprobs is None else self._logprobs(piece)
        choice = TextChoice(
            piece.index, piece.text, logprobs, piece.finish_reason, piece.stop_reason
        )
        choice.weight_versions = piece.weight_versions
        if self._return_token_ids:
            choice.token_ids, choice.prompt_token_ids = piece.token_ids, piece.prompt_token_ids
        if piece.prompt_logprobs is not None and (top := self._prompt_logprobs) is not None:
            choice.prompt_logprobs = ranked_prompt_logprobs(
                piece.prompt_logprobs, top, self._vocabulary
            )
        return choice

    def reply(self, choices: list[TextChoice], usage: bool) -> TextCompletion:
        counts = self._usage() if usage else None
        return TextCompletion(self._id, self._created, self._model, choices, counts)

    def chunk(self, piece: Completion) -> bytes:
        return event(self.reply([self.choice(piece)], self._continuous_usage))

    def last_chunks(self) -> bytes:
        """Returns the end of the stream: the usage, if it was asked for, and [DONE]."""
        return event(self.reply([], usage=True)) + DONE if self._include_usage else DONE

    def _logprobs(self, piece: Completion) -> TokenLogprobs:
        writer = self._logprobs_writers.pop(piece.index, None) or LogprobsWriter(
            self._jobs[piece.index // self._n], self._vocabulary, self._as_ids
        )
        if piece.finish_reason is None:
            self._logprobs_writers[piece.index] = writer
        return writer.write(piece)

    def _usage(self) -> dict[str, object]:
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._completion_tokens,
            "total_tokens": self._prompt_tokens + self._completion_tokens,
            "prompt_tokens_details": {"cached_tokens": self._cached_tokens},
        }
