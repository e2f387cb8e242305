"""Validates a request's `SamplingParams`, and resolves them into the worker's `Sampling`.

Everything that does not depend on the prompt is checked here, with the cheapest checks first. The
worker uses the result without checking it again.
"""

import asyncio
from typing import NamedTuple

from headrace.checkpoint.model_config import ModelConfig
from headrace.config.limits import MAX_BAN_TOKENS, MAX_BANS, MAX_LOGIT_BIAS
from headrace.config.server_config import LogprobsMode
from headrace.errors import InvalidRequestError
from headrace.frontend.inputs.defaults import Defaults
from headrace.frontend.inputs.ranges import NO_LIMIT, RANGES, check_range, check_token_ids
from headrace.frontend.structured.grammar import build_grammar
from headrace.frontend.text.stops import StopStrings
from headrace.frontend.text.tokenizer import Tokenizer
from headrace.ipc.payloads import Sampling
from headrace.params import SamplingParams

MAX_STOP_STRINGS = 1024  # Each is searched for on the event loop, as tokens arrive.
MAX_LISTED_IDS = 2**20
MAX_STRING = 2**16  # Characters in a stop string or a salt.
_MIN_TEMPERATURE = 1e-5  # A lower temperature means greedy sampling.
_BIAS_RANGE = (-100, 100)


class GrammarField(NamedTuple):
    """Describes the request field that holds the structured output."""

    name: str
    """The field's name in the calling API, which error messages use."""
    strict: bool
    """Whether a schema that cannot be enforced in full is refused, or enforced in part."""


STRUCTURED_OUTPUTS = GrammarField("structured_outputs", strict=True)


async def resolve_sampling(
    params: SamplingParams,
    model: ModelConfig,
    defaults: Defaults,
    tokenizer: Tokenizer,
    logprobs_mode: LogprobsMode,
    grammar_field: GrammarField,
) -> tuple[Sampling, tuple[str, ...]]:
    """Returns the parameters with the model's defaults applied and any grammar built.

    `max_tokens` and `seed` are left at zero, to be set for each prompt. The second result lists the
    schema's keywords that the grammar does not enforce.
    """
    field, strict = grammar_field
    spec = params.structured_outputs
    if spec is not None and not model.eos_token_ids:
        raise InvalidRequestError(
            f"{field} needs an EOS token to end on, and this model has none", field
        )
    # A finished grammar allows nothing but EOS, so under a grammar `ignore_eos` cannot apply.
    eos_ids = [] if params.ignore_eos and spec is None else model.eos_token_ids
    stop_ids = tuple(dict.fromkeys([*eos_ids, *(params.stop_token_ids or ())]))
    allowed = sorted(set(params.allowed_token_ids)) if params.allowed_token_ids else None
    bad_words = await _tokenize_bad_words(params.bad_words or [], tokenizer, model.token_count)
    _check_bans(bad_words, stop_ids if params.min_tokens else (), allowed, model.token_count)
    grammar = None
    if spec is not None:
        grammar = await build_grammar(spec, field, strict=strict)
    temperature, top_k, top_p, min_p = _resolve_temperature_and_filters(
        params, defaults, model.token_count, logprobs_mode
    )
    sampling = Sampling(
        max_tokens=0,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        min_p=min_p,
        stop_token_ids=stop_ids,
        min_tokens=params.min_tokens,
        frequency_penalty=_or_default(params.frequency_penalty, defaults.frequency_penalty),
        presence_penalty=_or_default(params.presence_penalty, defaults.presence_penalty),
        repetition_penalty=params.repetition_penalty or defaults.repetition_penalty,
        logit_bias=params.logit_bias or None,
        allowed_token_ids=allowed,
        bad_words=bad_words or None,
        grammar=grammar.text if grammar else None,
        logprobs=params.logprobs,
        prompt_logprobs=params.prompt_logprobs,
    )
    return sampling, grammar.unenforced if grammar else ()


def check_params(params: SamplingParams, token_count: int) -> StopStrings | None:
    """Validates the parameters, as `resolve_sampling` requires, and returns their stop strings."""
    stops = resolve_stops(params)
    _check_values(params, token_count)
    return stops


def resolve_stops(params: SamplingParams) -> StopStrings | None:
    """Returns the request's validated stop strings, or None if it has none."""
    strings = [params.stop] if isinstance(params.stop, str) else params.stop
    if not strings:
        return None
    if "" in strings:
        raise InvalidRequestError("stop must not hold an empty string", "stop")
    if len(strings) > MAX_STOP_STRINGS:
        raise InvalidRequestError(f"stop may hold at most {MAX_STOP_STRINGS} strings", "stop")
    if max(map(len, strings)) > MAX_STRING:
        raise InvalidRequestError(f"stop strings may have at most {MAX_STRING} characters", "stop")
    return StopStrings(strings, params.include_stop_str_in_output)


def choice_seed(seed: int, choice: int) -> int:
    """Returns the seed of a prompt's `choice`-th choice, wrapped to a signed 64-bit integer."""
    return (seed + choice + 2**63) % 2**64 - 2**63


def _or_default(value: float | None, default: float) -> float:
    return default if value is None else value


def _check_values(params: SamplingParams, token_count: int) -> None:
    """Checks the ranges, sizes and token ids of the parameters."""
    for name, bounds in RANGES.items():
        check_range(name, getattr(params, name), bounds)
    if len(params.logit_bias or ()) > MAX_LOGIT_BIAS:
        raise InvalidRequestError(
            f"logit_bias may hold at most {MAX_LOGIT_BIAS} tokens", "logit_bias"
        )
    for name in ("stop_token_ids", "allowed_token_ids", "logit_bias"):
        if len(ids := getattr(params, name) or ()) > MAX_LISTED_IDS:
            raise InvalidRequestError(f"{name} may hold at most {MAX_LISTED_IDS} ids", name)
        check_token_ids(name, ids, token_count)
    for bias in (params.logit_bias or {}).values():
        check_range("logit_bias", bias, _BIAS_RANGE)
    if params.max_tokens is not None and NO_LIMIT < params.max_tokens < params.min_tokens:
        raise InvalidRequestError(
            f"min_tokens ({params.min_tokens}) must not exceed max_tokens ({params.max_tokens})",
            "min_tokens",
        )
    if params.allowed_token_ids == []:
        raise InvalidRequestError("allowed_token_ids must not be empty", "allowed_token_ids")
    check_cache_salt(params.cache_salt)


def check_cache_salt(salt: str | None) -> None:
    if len(salt or "") > MAX_STRING:
        raise InvalidRequestError(
            f"cache_salt may have at most {MAX_STRING} characters", "cache_salt"
        )
    if salt == "":
        raise InvalidRequestError("cache_salt must not be empty", "cache_salt")


def _resolve_temperature_and_filters(
    params: SamplingParams, defaults: Defaults, token_count: int, logprobs_mode: LogprobsMode
) -> tuple[float, int, float, float]:
    """Returns (temperature, top_k, top_p, min_p), with greedy sampling in one canonical form."""
    temperature = _or_default(params.temperature, defaults.temperature)
    top_k = defaults.top_k if params.top_k is None else params.top_k
    top_p = _or_default(params.top_p, defaults.top_p)
    min_p = _or_default(params.min_p, defaults.min_p)
    # The top token's probability is at least 1 / token_count, so a smaller top_p keeps only it.
    keeps_one_token = top_k == 1 or top_p * token_count < 1
    # Greedy sampling is cheaper, but it skips the filters, which processed logprobs must reflect.
    if temperature < _MIN_TEMPERATURE or (keeps_one_token and logprobs_mode == "raw_logprobs"):
        return 0.0, 0, 1.0, 0.0
    if keeps_one_token:
        return temperature, 1, 1.0, 0.0
    return temperature, top_k if 0 < top_k < token_count else 0, top_p, min_p


async def _tokenize_bad_words(
    words: list[str], tokenizer: Tokenizer, token_count: int
) -> list[list[int]]:
    """Returns the token sequences to ban: each word with and without a leading space."""
    if not words:
        return []
    if "" in words:
        raise InvalidRequestError("bad_words must not hold an empty string", "bad_words")
    most_characters = MAX_BAN_TOKENS * tokenizer.vocabulary.max_token_bytes
    if len(words) > MAX_BAN_TOKENS or sum(map(len, words)) > most_characters:
        raise _too_many_bans("bad_words")
    stripped = list(dict.fromkeys(word.lstrip(" ") or word for word in words))
    if len(stripped) > MAX_BANS:
        raise _too_many_bans("bad_words")

    async def encode(texts: list[str]) -> list[list[int]]:
        return await asyncio.gather(*(tokenizer.encode(text, False) for text in texts))

    sequences = await encode([*dict.fromkeys(words), *stripped, *(" " + word for word in stripped)])
    # SentencePiece puts a space before any text, so the form without one only shows mid-text.
    newline, *after_newline = await encode(["\n", *("\n" + word for word in stripped)])
    sequences += [ids[len(newline) :] for ids in after_newline if ids[: len(newline)] == newline]
    in_vocabulary = (tuple(ids) for ids in sequences if ids and max(ids) < token_count)
    return [list(ids) for ids in dict.fromkeys(in_vocabulary)]


def _check_bans(
    bad_words: list[list[int]],
    banned_stop_ids: tuple[int, ...],
    allowed: list[int] | None,
    token_count: int,
) -> None:
    """Checks that the bans fit in the worker's row, and leave at least one token to sample.

    `banned_stop_ids` are the stop tokens that are banned until `min_tokens` is reached.
    """
    if (
        len(bad_words) + len(banned_stop_ids) > MAX_BANS
        or sum(map(len, bad_words)) + len(banned_stop_ids) > MAX_BAN_TOKENS
    ):
        raise _too_many_bans("bad_words" if bad_words else "stop_token_ids")
    candidates = allowed or range(token_count)
    among = " of allowed_token_ids" if allowed else ""
    banned = {word[0] for word in bad_words if len(word) == 1}
    if all(token in banned for token in candidates):
        raise InvalidRequestError(f"bad_words bans every token{among}", "bad_words")
    banned.update(banned_stop_ids)
    if all(token in banned for token in candidates):
        raise InvalidRequestError(
            f"min_tokens cannot be reached: every token{among} is banned or ends the reply",
            "min_tokens",
        )


def _too_many_bans(field: str) -> InvalidRequestError:
    return InvalidRequestError(
        f"{field} is too long: bad words (with and without a leading space) and, under min_tokens, "
        f"stop ids may come to {MAX_BANS} sequences and {MAX_BAN_TOKENS} tokens",
        field,
    )
