"""Parses the body of POST /v1/chat/completions into a `Chat` and its `SamplingParams`.

A field that could change the reply is either applied or refused by name, never dropped.
"""

from typing import Any, Literal

from msgspec import Struct

from headrace.errors import InvalidRequestError
from headrace.frontend.api.fields import (
    decoders_for,
    pop_struct,
    read_fields,
    require,
    sampling_params,
)
from headrace.frontend.api.hosted_tools import without_hosted_tools
from headrace.frontend.api.openai.shared_fields import (
    SharedOptions,
    Thinking,
    apply_shared,
    apply_thinking,
    openai_decoders,
)
from headrace.frontend.inputs.ranges import RANGES, check_range
from headrace.params import Chat, ReasoningEffort, SamplingParams


class NamedFunction(Struct):
    """A `function_call` that forces one function."""

    name: str


class Reasoning(Struct):
    """The `reasoning` field of OpenRouter's API."""

    enabled: bool | None = None
    effort: ReasoningEffort | None = None
    max_tokens: int | None = None
    exclude: bool = False


class ChatOptions(SharedOptions):
    """The body's fields, other than those of `Chat` and `SamplingParams`."""

    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = 0
    include_reasoning: bool = True
    # OpenAI's older form of `tools` and `tool_choice`.
    functions: list[dict[str, Any]] | None = None
    function_call: Literal["auto", "none"] | NamedFunction | None = None
    # Other providers' switches for thinking, which clients send according to the model's name.
    enable_thinking: bool | None = None
    thinking: Thinking | None = None
    reasoning: Reasoning | None = None


_NEUTRAL_VALUES = {"add_special_tokens": False, "echo": False, "raw_reply": False}
_DECODERS = {**openai_decoders(ChatOptions), **decoders_for(Chat)}


class ChatRequest:
    """Holds a parsed body. An error about an invalid grammar names the field `grammar_field`."""

    def __init__(self, body: bytes) -> None:
        values = read_fields(body, _DECODERS, _NEUTRAL_VALUES)
        require(values, "messages")
        self.options = options = pop_struct(values, ChatOptions)
        self.chat = pop_struct(values, Chat)
        self.chat.tools = self.chat.tools and without_hosted_tools(self.chat.tools)
        self.params = params = sampling_params(**values)
        self.grammar_field = apply_shared(options, params)
        self.field_names: dict[str, str] = {}
        """Maps internal field names to the ones that this request used, for error messages."""
        if options.max_completion_tokens is not None:
            params.max_tokens = options.max_completion_tokens
            self.field_names["max_tokens"] = "max_completion_tokens"
        if options.functions or options.function_call not in (None, "auto"):
            _apply_functions(options, self.chat)
            self.field_names |= {"tools": "functions", "tool_choice": "function_call"}
        _apply_switches(options, self.chat, params)
        _apply_prefix(self.chat)
        check_range("top_logprobs", options.top_logprobs, RANGES["logprobs"])
        if options.top_logprobs and not options.logprobs:
            raise InvalidRequestError("top_logprobs needs logprobs to be true", "top_logprobs")
        params.logprobs = options.top_logprobs if options.logprobs else None


def _apply_functions(options: ChatOptions, chat: Chat) -> None:
    """Offers `functions` as the chat's tools. A reply in that form can hold only one call."""
    if chat.tools:
        name = "functions" if options.functions else "function_call"
        raise InvalidRequestError(f"{name} cannot be combined with tools", name)
    chat.tools = [{"type": "function", "function": each} for each in options.functions or ()]
    chat.parallel_tool_calls = False
    if isinstance(choice := options.function_call, NamedFunction):
        chat.tool_choice = {"type": "function", "function": {"name": choice.name}}
    elif choice is not None:
        chat.tool_choice = choice


def _apply_switches(options: ChatOptions, chat: Chat, params: SamplingParams) -> None:
    """Applies `thinking`, or else `enable_thinking` or `reasoning`."""
    reasoning = options.reasoning or Reasoning()
    chat.reasoning_effort = chat.reasoning_effort or reasoning.effort
    options.include_reasoning &= not reasoning.exclude
    enabled = reasoning.enabled if options.enable_thinking is None else options.enable_thinking
    thinking = options.thinking
    if thinking is None and (enabled is not None or reasoning.max_tokens is not None):
        thinking = Thinking("disabled" if enabled is False else "enabled", reasoning.max_tokens)
    if thinking is not None:
        apply_thinking(thinking, chat, params)


def _apply_prefix(chat: Chat) -> None:
    """Continues a last message that is marked `prefix` (Mistral, DeepSeek) or `partial` (Kimi)."""
    last = chat.messages[-1] if chat.messages else {}
    if last.get("role") == "assistant" and True in (last.get("prefix"), last.get("partial")):
        chat.continue_final_message, chat.add_generation_prompt = True, False
