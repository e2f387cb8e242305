"""Turns the prompts and parameters of vLLM's offline API into those of the client library.

As in vLLM, a `SamplingParams` that the caller gives takes nothing from the model's generation
config. Anything that would change a reply is applied or refused by name.
"""

from collections.abc import Iterable, Mapping, Sequence
from numbers import Number
from typing import Any, NamedTuple, NotRequired, TypedDict, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from headrace.errors import InvalidRequestError
from headrace.params import NEUTRAL_SAMPLING, PromptEmbeds, SamplingParams, sets_max_tokens

DEFAULT_MAX_TOKENS = 16
T = TypeVar("T")


class TextPrompt(TypedDict):
    """A prompt that is text."""

    prompt: str
    cache_salt: NotRequired[str]


class TokensPrompt(TypedDict):
    """A prompt that is token ids. Any `prompt` is only repeated in the result."""

    prompt_token_ids: list[int]
    prompt: NotRequired[str]
    cache_salt: NotRequired[str]


class Input(NamedTuple):
    """One prompt of a call."""

    prompt: Any
    """What the client library takes as a prompt. It checks the type."""
    text: str | None = None
    cache_salt: str | None = None


# The keys of a prompt that are applied, and those that only guide vLLM's caches.
_PROMPT_KEYS = {"prompt", "prompt_token_ids", "prompt_embeds", "cache_salt", "multi_modal_uuids"}
_TOKENIZATION_KEYS = {"add_special_tokens", "truncate_prompt_tokens", "truncation_side"}


def read_prompts(prompts: Any) -> list[Input]:
    """Returns the inputs for one prompt or many. A flat list of numbers is one prompt."""
    if hasattr(prompts, "tolist"):
        prompts = prompts.tolist()
    if not isinstance(prompts, Iterable) or isinstance(prompts, str | bytes | Mapping):
        return [_read_prompt(prompts)]
    batch = list(prompts)
    if batch and isinstance(batch[0], Number):
        return [Input(batch)]
    return list(map(_read_prompt, batch))


def _read_prompt(prompt: Any) -> Input:
    if not isinstance(prompt, Mapping):
        return Input(prompt, prompt if isinstance(prompt, str) else None)
    for key, value in prompt.items():
        if key not in _PROMPT_KEYS and value not in (None, {}):
            advice = "; give images to chat, as parts of a message" * (key == "multi_modal_data")
            raise InvalidRequestError(f"a prompt's {key} is not supported{advice}", key)
    text, ids, embeds = map(prompt.get, ("prompt", "prompt_token_ids", "prompt_embeds"))
    if embeds is None:
        return Input(text if ids is None else ids, text, prompt.get("cache_salt"))
    from safetensors.torch import save  # The caller has imported torch, to make the tensor.

    data = save({"embeds": embeds.detach().cpu().contiguous()})
    return Input(PromptEmbeds(data), text, prompt.get("cache_salt"))


def read_conversations(messages: Iterable[Any]) -> list[Any]:
    """Returns each conversation's messages, for one conversation or many.

    A column that pandas has read from a Parquet file holds numpy arrays in place of lists.
    """
    batch = [messages] if isinstance(messages, str | Mapping) else list(messages)
    if batch and isinstance(batch[0], Mapping):
        return [batch]
    return [each.tolist() if hasattr(each, "tolist") else each for each in batch]


def for_each_prompt(value: T | Sequence[T], count: int, name: str) -> Sequence[T]:
    """Returns one value for each prompt, from an argument that has one for each or one for all."""
    if not isinstance(value, Sequence):
        return [value] * count
    if len(value) != count:
        raise InvalidRequestError(f"{name} has {len(value)} entries for {count} prompts", name)
    return value


def read_tokenization(settings: Mapping[str, Any] | None, params: type[Struct]) -> dict[str, Any]:
    """Returns the fields of `params` that `tokenization_kwargs` sets."""
    fields = {name: value for name, value in (settings or {}).items() if value is not None}
    for name in fields.keys() - (_TOKENIZATION_KEYS & {*params.__struct_fields__}):
        raise InvalidRequestError(f"{name} in tokenization_kwargs is not supported", name)
    return fields


def with_vllm_defaults(params: SamplingParams, **changes: Any) -> SamplingParams:
    """Returns the parameters with vLLM's meaning spelled out, and with `changes` unless None."""
    if not isinstance(params, SamplingParams):
        message = f"sampling_params must be headrace.SamplingParams, not {type(params)}"
        raise InvalidRequestError(message, "sampling_params")
    fields = {name: off for name, off in NEUTRAL_SAMPLING.items() if getattr(params, name) is None}
    if params.max_tokens is None:
        fields["max_tokens"] = -1 if sets_max_tokens(params) else DEFAULT_MAX_TOKENS
    if params.seed == -1:
        fields["seed"] = None
    for name in ("logprobs", "prompt_logprobs"):
        if isinstance(count := getattr(params, name), bool):
            fields[name] = int(count)
    fields |= {name: value for name, value in changes.items() if value is not None}
    return replace(params, **fields)
