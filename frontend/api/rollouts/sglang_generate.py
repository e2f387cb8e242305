"""Handles SGLang's POST /generate, which takes text or token ids and returns both.

SGLang takes a token's logprob after the temperature and the penalties, but before top-k, top-p and
min-p. A request for which this server's `--logprobs-mode` would give other numbers is refused.
"""

from functools import partial
from typing import Any

from msgspec import Raw, Struct
from msgspec.json import Decoder, encode

from headrace.errors import InvalidRequestError
from headrace.frontend.api.fields import decoders_for, read_fields, renaming_fields
from headrace.frontend.api.openai.logprobs import MIN_LOGPROB
from headrace.frontend.api.replies import Reply, random_id
from headrace.frontend.api.rollouts.sampling_object import read_sampling_object
from headrace.frontend.api.whole_reply import ReplyBody, WholeReply
from headrace.frontend.input_processor import InputProcessor
from headrace.frontend.inputs.decoding import decode_json
from headrace.frontend.inputs.ranges import NO_LIMIT
from headrace.frontend.inputs.sampling import GrammarField
from headrace.frontend.limits.offload import offload
from headrace.frontend.outputs.pieces import write_pieces
from headrace.frontend.text.vocabulary import Vocabulary
from headrace.ipc.payloads import Sampling
from headrace.params import Prompt, SamplingParams, StructuredOutputs
from headrace.results import Completion, Logprobs

_DEFAULT_MAX_TOKENS = 128


class GenerateRequest(Struct):
    """The body of the request."""

    text: str | list[str] | None = None
    input_ids: list[int | list[int]] | None = None
    sampling_params: Raw = Raw(b"{}")
    model: str | None = None
    rid: str | None = None
    lora_path: str | None = None
    """The name of a loaded adapter."""
    return_logprob: bool = False
    logprob_start_len: int = -1
    """The first position of the prompt that gets a logprob, or -1 for none."""
    top_logprobs_num: int = 0
    return_text_in_logprobs: bool = False
    cache_salt: str | None = None
    extra_key: str | None = None
    """An older name for `cache_salt`."""
    priority: int | None = None
    """This has no effect, as in SGLang by default. Its order is the reverse of Headrace's."""


_DECODERS = decoders_for(GenerateRequest)
_NEUTRAL = dict.fromkeys(
    (
        *("audio_data", "image_data", "input_embeds", "video_data", "session_params", "stream"),
        *("return_entropy", "return_hidden_states", "return_routed_experts", "token_ids_logprob"),
    )
)
# SGLang's name for each of the sampling parameters that it names differently.
_RENAMED = {
    "max_tokens": "max_new_tokens",
    "min_tokens": "min_new_tokens",
    "seed": "sampling_seed",
    "include_stop_str_in_output": "no_stop_trim",
}
_SHARED = (
    *("n", "temperature", "top_k", "top_p", "min_p", "stop", "stop_token_ids", "ignore_eos"),
    *("frequency_penalty", "presence_penalty", "repetition_penalty", "logit_bias"),
    *("skip_special_tokens", "spaces_between_special_tokens"),
)
_GRAMMARS = {"json_schema": "json", "regex": "regex", "ebnf": "grammar"}
_SAMPLING_DECODERS: dict[str, Decoder[Any]] = {
    _RENAMED.get(name, name): decoder
    for name, decoder in decoders_for(SamplingParams).items()
    if name in _RENAMED or name in _SHARED
} | dict.fromkeys(_GRAMMARS, Decoder(str))
_SAMPLING_NEUTRAL = {"custom_params": None}


async def generate(processor: InputProcessor, body: bytes) -> Reply:
    request, prompts, params, grammar_field = await offload(_parse, body)
    processor.catalog.choose(request.model, params)
    if request.lora_path is not None:
        processor.catalog.find(request.lora_path, "lora_path")
        params.adapter = request.lora_path
    names = dict.fromkeys(("logprobs", "prompt_logprobs"), "top_logprobs_num")
    names["prompt"] = "input_ids" if request.text is None else "text"
    with renaming_fields(_RENAMED | names):
        jobs = await processor.prepare(prompts, [params], GrammarField(grammar_field, strict=True))
    if request.return_logprob:
        _check_logprobs(jobs[0].sampling, processor.config.logprobs_mode)
    write = _Writer(request, processor.vocabulary).result
    given = request.input_ids or request.text
    is_batch = isinstance(given, list) and not isinstance(given[0], int)

    async def whole_reply(body: ReplyBody) -> object:
        if is_batch or params.n > 1:
            return await body.choices(jobs, write)
        return await write_pieces(lambda done: write(done[0]), await processor.run(jobs))

    return WholeReply(processor, whole_reply)


def _parse(body: bytes) -> tuple[GenerateRequest, list[Prompt], SamplingParams, str]:
    """Returns the body, its prompts and parameters, and the field that holds any grammar."""
    request = GenerateRequest(**read_fields(body, _DECODERS, _NEUTRAL))
    values = read_sampling_object(request.sampling_params, _SAMPLING_DECODERS, _SAMPLING_NEUTRAL)
    values |= {ours: values.pop(name) for ours, name in _RENAMED.items() if name in values}
    grammars = {name: text for name in _GRAMMARS if (text := values.pop(name, None))}
    if len(grammars) > 1:
        raise InvalidRequestError(f"give only one of {', '.join(grammars)}", "sampling_params")
    if "max_tokens" not in values:  # Here, unlike anywhere else, a null is not the same as absent.
        is_null = "max_new_tokens" in decode_json(bytes(request.sampling_params), dict[str, Raw])
        values["max_tokens"] = NO_LIMIT if is_null else _DEFAULT_MAX_TOKENS
    params = SamplingParams(**values)
    for name, text in grammars.items():
        constraint: dict[str, Any] = {_GRAMMARS[name]: text}
        params.structured_outputs = StructuredOutputs(**constraint)
    params.cache_salt = f"{request.cache_salt or ''}{request.extra_key or ''}" or None
    if request.return_logprob:
        params.logprobs = request.top_logprobs_num
        params.prompt_logprobs = params.logprobs if request.logprob_start_len >= 0 else None
    return request, _prompts(request), params, next(iter(grammars), "json_schema")


def _prompts(request: GenerateRequest) -> list[Prompt]:
    if (request.text is None) == (request.input_ids is None):
        raise InvalidRequestError("give either text or input_ids", "input_ids")
    given: Any = request.text if request.input_ids is None else request.input_ids
    if isinstance(given, str):
        return [given]
    kinds = set(map(type, given))
    if int in kinds and len(kinds) > 1:
        raise InvalidRequestError("input_ids mixes token ids with whole prompts", "input_ids")
    return [given] if int in kinds else list(given)


def _check_logprobs(sampling: Sampling, logprobs_mode: str) -> None:
    """Refuses parameters under which this server's logprobs would differ from SGLang's."""
    if logprobs_mode == "raw_logprobs":
        advice = "unless the server runs with --logprobs-mode processed_logprobs"
        in_use = {
            "temperature": sampling.temperature not in (0, 1),
            "frequency_penalty": sampling.frequency_penalty,
            "presence_penalty": sampling.presence_penalty,
            "repetition_penalty": sampling.repetition_penalty != 1,
            "logit_bias": sampling.logit_bias,
            "min_new_tokens": sampling.min_tokens,
            "a grammar": sampling.grammar,
        }
    else:
        advice = "because --logprobs-mode processed_logprobs would take the logprobs after it"
        in_use = {"top_k": sampling.top_k, "top_p": sampling.top_p < 1, "min_p": sampling.min_p}
    if name := next(filter(in_use.get, in_use), None):
        message = f"return_logprob cannot be combined with {name}, {advice}"
        raise InvalidRequestError(message, "return_logprob")


class _Writer:
    """Writes the result of each of one request's choices."""

    def __init__(self, request: GenerateRequest, vocabulary: Vocabulary) -> None:
        self._id = request.rid or random_id("")
        self._start = max(request.logprob_start_len, 0)
        self._has_top = request.top_logprobs_num > 0
        self._entry = partial(_entry, vocabulary if request.return_text_in_logprobs else None)

    def result(self, done: Completion) -> object:
        meta_info = {
            "id": f"{self._id}_{done.index}" if done.index else self._id,
            "finish_reason": _finish_reason(done),
            "prompt_tokens": done.prompt_tokens,
            "completion_tokens": len(done.token_ids),
            "cached_tokens": done.cached_tokens,
        }
        if versions := done.weight_versions:
            meta_info |= {"weight_version": versions[-1].version, "weight_versions": versions}
        if done.logprobs is not None:
            scored = (done.prompt_logprobs or [])[self._start :]
            prompt = (done.prompt_token_ids or [])[self._start :]
            meta_info |= self._logprobs("input", prompt, scored)
            meta_info |= self._logprobs("output", done.token_ids, [*done.logprobs])
        return {"text": done.text, "output_ids": done.token_ids, "meta_info": meta_info}

    def _logprobs(
        self, side: str, tokens: list[int], entries: list[Logprobs | None]
    ) -> dict[str, object]:
        """Returns the fields for the prompt or the reply. A prompt's first token has no entry."""
        values = (entry.logprob if entry else None for entry in entries)
        fields: dict[str, object] = {
            f"{side}_token_logprobs": list(map(self._entry, values, tokens))
        }
        if self._has_top:
            fields[f"{side}_top_logprobs"] = [
                each and Raw(encode(list(map(self._entry, each.top_logprobs, each.top_token_ids))))
                for each in entries
            ]
        return fields


def _entry(vocabulary: Vocabulary | None, logprob: float | None, token: int) -> object:
    text = None if vocabulary is None else vocabulary.names[token]
    return logprob and max(logprob, MIN_LOGPROB), token, text


def _finish_reason(done: Completion) -> object:
    if done.finish_reason == "length":
        return {"type": "length", "length": len(done.token_ids)}
    if done.finish_reason == "abort":
        return {"type": "abort", "message": "the request was aborted"}
    matched = done.token_ids[-1] if done.stop_reason is None else done.stop_reason
    return {"type": "stop", "matched": matched}
