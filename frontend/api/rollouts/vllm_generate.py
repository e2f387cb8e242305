"""Handles vLLM's POST /inference/v1/generate, which takes token ids and returns token ids.

Each logprob names its token both as "token_id:N" and by an integer, because vLLM changed from one
to the other and trainers read either.
"""

import time

from msgspec import Raw, Struct, field
from msgspec.json import encode

from headrace.frontend.api.fields import (
    decoders_for,
    read_fields,
    renaming_fields,
    require,
)
from headrace.frontend.api.openai.logprobs import MIN_LOGPROB, ranked_prompt_logprobs
from headrace.frontend.api.openai.shared_fields import StreamOptions
from headrace.frontend.api.replies import Reply, random_id
from headrace.frontend.api.rollouts.sampling_object import read_sampling_object
from headrace.frontend.api.sse import DONE, EventStream, event
from headrace.frontend.api.usage import Usage
from headrace.frontend.api.whole_reply import ReplyBody, WholeReply
from headrace.frontend.input_processor import InputProcessor
from headrace.frontend.inputs.job import Job
from headrace.frontend.inputs.ranges import NO_LIMIT
from headrace.frontend.limits.offload import offload
from headrace.frontend.text.vocabulary import Vocabulary
from headrace.params import SamplingParams
from headrace.results import Completion, Logprobs


class GenerateRequest(Struct):
    """The body of the request."""

    token_ids: list[int]
    sampling_params: Raw = Raw(b"{}")
    model: str | None = None
    request_id: str | None = None
    stream: bool = False
    stream_options: StreamOptions = field(default_factory=StreamOptions)
    return_token_ids: bool = False
    """Whether the reply repeats the prompt's ids."""
    cache_salt: str | None = None
    priority: int | None = None


class TokenLogprob(Struct, omit_defaults=True, gc=False):
    """A sampled token in `logprobs.content`, or one of the likeliest at its position."""

    token: str
    token_id: int
    logprob: float
    rank: int
    top_logprobs: "list[TokenLogprob] | None" = None


_DECODERS = decoders_for(GenerateRequest)
_NEUTRAL = {
    **dict.fromkeys(("content_parts", "features", "ec_transfer_params", "kv_transfer_params")),
    "output_mode": "tokens",
}
_SAMPLING_DECODERS = decoders_for(SamplingParams)
_SAMPLING_NEUTRAL = dict.fromkeys(
    ("extra_args", "prompt_logprob_start", "prompt_logprob_token_ids", "trace_decode_token_ids")
)


async def generate_tokens(processor: InputProcessor, body: bytes) -> Reply:
    request, params = await offload(_parse, body)
    model_name = processor.catalog.choose(request.model, params)
    with renaming_fields({"prompt": "token_ids"}):
        [job] = await processor.prepare([request.token_ids], [params])
    writer = _Writer(request, job, model_name, processor.vocabulary)
    if request.stream:
        return EventStream(processor, [job], writer.chunk, writer.last_chunks)
    return WholeReply(processor, writer.whole_reply)


def _parse(body: bytes) -> tuple[GenerateRequest, SamplingParams]:
    values = read_fields(body, _DECODERS, _NEUTRAL)
    require(values, "token_ids")
    request = GenerateRequest(**values)
    given = read_sampling_object(request.sampling_params, _SAMPLING_DECODERS, _SAMPLING_NEUTRAL)
    given |= {name: values[name] for name in ("cache_salt", "priority") if name in values}
    given.setdefault("max_tokens", NO_LIMIT)
    if given.get("seed") == -1:  # To vLLM, this means no seed.
        del given["seed"]
    return request, SamplingParams(**given)


class _Writer:
    """Writes one request's reply, either whole or as chunks."""

    def __init__(
        self, request: GenerateRequest, job: Job, model: str, vocabulary: Vocabulary
    ) -> None:
        self._job = job
        self._vocabulary = vocabulary
        self._options = request.stream_options
        self._usage = Usage(job)
        self._head: dict[str, object] = {
            "request_id": request.request_id or random_id("generate-tokens-"),
            "model": model,
            "created": int(time.time()),
        }
        # The fields about the prompt, of which a stream sends each only once.
        self._prompt: dict[str, object] = {"prompt_logprobs": None}
        if request.return_token_ids:
            self._prompt["prompt_token_ids"] = job.prompt

    async def whole_reply(self, body: ReplyBody) -> object:
        return self._reply(await body.choices([self._job], self._choice), usage=True)

    def chunk(self, piece: Completion) -> bytes:
        return event(self._reply([self._choice(piece)], self._options.continuous_usage_stats))

    def last_chunks(self) -> bytes:
        return event(self._reply([], usage=True)) + DONE if self._options.include_usage else DONE

    def _choice(self, piece: Completion) -> object:
        self._usage.add(piece)
        if piece.index == 0 and piece.prompt_logprobs is not None:
            self._prompt["prompt_logprobs"] = ranked_prompt_logprobs(
                piece.prompt_logprobs, self._job.params.prompt_logprobs or 0, self._vocabulary
            )
        entries = piece.logprobs
        return {
            "index": piece.index,
            "token_ids": piece.token_ids,
            "logprobs": None if entries is None else {"content": list(map(_encoded, entries))},
            "finish_reason": piece.finish_reason,
            "stop_reason": piece.stop_reason,
            "weight_versions": piece.weight_versions or None,
        }

    def _reply(self, choices: list[object], usage: bool) -> object:
        counts, prompt, self._prompt = self._usage, self._prompt, {}
        totals = {
            "prompt_tokens": counts.prompt,
            "completion_tokens": counts.output,
            "total_tokens": counts.prompt + counts.output,
            "prompt_tokens_details": {"cached_tokens": counts.cached},
        }
        return {**self._head, "choices": choices, **prompt, "usage": totals if usage else None}


def _encoded(entry: Logprobs) -> Raw:
    """Returns a sampled token's entry. Its `top_logprobs` start with the token itself."""

    def logprob(token: int, value: float, rank: int) -> TokenLogprob:
        return TokenLogprob(f"token_id:{token}", token, max(value, MIN_LOGPROB), rank)

    sampled = logprob(entry.token_id, entry.logprob, entry.rank)
    sampled.top_logprobs = [logprob(*each) for each in entry.ranked()]
    return Raw(encode(sampled))
