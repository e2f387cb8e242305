"""Defines what a caller sends: prompts and sampling parameters.

These types only carry values. The frontend validates them, whichever API they arrive through.
"""

import copy
from operator import attrgetter
from types import MappingProxyType
from typing import Any, Literal, Self, cast

from msgspec import UNSET, Struct

ReasoningEffort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
ToolChoice = Literal["auto", "none", "required"] | dict[str, Any]


class StructuredOutputs(Struct, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    """Constrains the reply to a schema, a pattern, a choice or a grammar. Set exactly one field."""

    json: Any = None
    """A JSON schema, as a dict or as text, or a pydantic model, dataclass or msgspec Struct."""
    json_object: bool | None = None
    """True asks for any JSON object."""
    regex: str | None = None
    choice: list[str] | None = None
    """Texts of which the reply must be exactly one."""
    grammar: str | None = None
    """A grammar in Lark or GBNF."""


class SamplingParams(Struct, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    """The sampling parameters of a request. docs/sampling.md explains them.

    None selects the model's default. If the model has none, the parameter has no effect.
    """

    n: int = 1
    max_tokens: int | None = cast(None, UNSET)
    """If this is left out, it reads as None. Only `LLM` tells the two apart, as vLLM does."""
    min_tokens: int = 0
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None

    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool = False

    frequency_penalty: float | None = 0.0
    presence_penalty: float | None = 0.0
    repetition_penalty: float | None = None
    logit_bias: dict[int, float] | None = None
    allowed_token_ids: list[int] | None = None
    bad_words: list[str] | None = None
    structured_outputs: StructuredOutputs | None = None
    thinking_token_budget: int | None = None

    logprobs: int | None = None
    prompt_logprobs: int | None = None
    echo: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    spaces_between_special_tokens: bool = True
    """vLLM's scripts set this. It has no effect, since no spaces are ever added."""
    detokenize: bool = True
    """If this is false, `LLM` leaves the text of its results empty."""

    add_special_tokens: bool = True
    truncate_prompt_tokens: int | None = None
    priority: int = 0
    cache_salt: str | None = None
    adapter: str | None = None
    """The name of a LoRA adapter that the server has loaded."""

    def clone(self) -> Self:
        """Returns a deep copy."""
        return copy.deepcopy(self)

    def __eq__(self, other: object) -> bool:
        values = attrgetter(*self.__struct_fields__)
        return values(self) == values(other) if type(other) is type(self) else NotImplemented

    __ne__ = object.__ne__

    def __repr__(self) -> str:
        return super().__repr__().replace("max_tokens=UNSET", "max_tokens=None", 1)


# vLLM's scripts rely on both of these: a `max_tokens` that is left out means 16, and None means no
# limit. To everyone else, the two are the same. So the struct stores UNSET, which survives every
# kind of copy, and this property, `__eq__` and `__repr__` show it as None.
_MAX_TOKENS_SLOT = vars(SamplingParams)["max_tokens"]


def sets_max_tokens(params: SamplingParams) -> bool:
    """Returns whether `max_tokens` was given, even as None."""
    return _MAX_TOKENS_SLOT.__get__(params) is not UNSET


cast(Any, SamplingParams).max_tokens = property(
    lambda params: _MAX_TOKENS_SLOT.__get__(params) if sets_max_tokens(params) else None,
    _MAX_TOKENS_SLOT.__set__,
)

NEUTRAL_SAMPLING: MappingProxyType[str, Any] = MappingProxyType(
    {
        "temperature": 1.0,
        "top_k": 0,
        "top_p": 1.0,
        "min_p": 0.0,
        "frequency_penalty": 0.0,
        "presence_penalty": 0.0,
        "repetition_penalty": 1.0,
    }
)
"""For each parameter that a model may have a default for, the value that has no effect."""


class Chat(Struct, tag="chat", omit_defaults=True, forbid_unknown_fields=True):
    """A prompt made by rendering messages through the model's chat template."""

    messages: list[dict[str, Any]]
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    tools: list[dict[str, Any]] | None = None
    """The functions that the model may call. This and `tool_choice` follow OpenAI's chat API."""
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: ReasoningEffort | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    mm_processor_kwargs: dict[str, Any] | None = None
    """Settings for how this chat's images are resized, such as `{"max_pixels": 262144}`."""
    raw_reply: bool = False
    """Whether the reply is plain text, with no reasoning or tool calls enforced or parsed."""


class PromptEmbeds(Struct, tag="embeds", forbid_unknown_fields=True):
    """A prompt given as embeddings: safetensors bytes holding one [tokens, hidden] tensor."""

    data: bytes


Prompt = str | list[int] | Chat | PromptEmbeds
