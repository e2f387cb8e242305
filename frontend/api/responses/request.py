"""Parses the body of POST /v1/responses into a `Chat` and its `SamplingParams`.

That takes two steps, because the body may refer to stored items. `ResponseRequest` reads the
fields, and `build_chat` reads the conversation once history.py has made it whole.
"""

from typing import Any, Literal, NamedTuple

import msgspec
from msgspec import Struct

from headrace.errors import InvalidRequestError
from headrace.frontend.api.fields import (
    decoders_for,
    pop_struct,
    read_fields,
    require,
    sampling_params,
)
from headrace.frontend.api.openai.shared_fields import apply_constraint
from headrace.frontend.api.responses.history import Conversation
from headrace.frontend.api.responses.input_items import ConfigurationUpdate, read_items
from headrace.frontend.api.responses.tools import Tools
from headrace.frontend.inputs.decoding import check_json, convert
from headrace.frontend.inputs.sampling import GrammarField
from headrace.params import Chat, ReasoningEffort, SamplingParams, StructuredOutputs, ToolChoice

Json = dict[str, Any]


class TextFormat(Struct, omit_defaults=True):
    """The `text.format` field, which may constrain the reply to JSON."""

    type: Literal["text", "json_object", "json_schema"]
    schema: Json | None = None
    name: str | None = None
    description: str | None = None
    strict: bool | None = None


class Text(Struct):
    """The `text` field."""

    format: TextFormat | None = None


class Reasoning(Struct):
    """The `reasoning` field."""

    effort: ReasoningEffort | None = None


class ResponseOptions(Struct):
    """The body's fields, other than those of `SamplingParams`."""

    input: str | list[Json] = []
    previous_response_id: str | None = None
    store: bool = True
    model: str | None = None
    instructions: str | None = None
    max_output_tokens: int | None = None
    stream: bool = False
    text: Text = msgspec.field(default_factory=Text)
    reasoning: Reasoning = msgspec.field(default_factory=Reasoning)
    include_reasoning: bool = True
    tools: list[Json] = []
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: Json | None = None
    mm_processor_kwargs: Json | None = None
    include: list[str] = []
    top_logprobs: int | None = None
    metadata: Json | None = None


FIELD_NAMES = {"messages": "input", "max_tokens": "max_output_tokens", "logprobs": "top_logprobs"}
"""Maps internal field names to this API's, so that an error names the field that was sent."""

_NEUTRAL_VALUES = {
    "background": False,
    "truncation": "disabled",
    **dict.fromkeys(("context_management", "conversation", "prompt")),
}
# This route lacks these fields of `SamplingParams`, or takes them under another name.
_UNSUPPORTED_PARAMS = {
    "n",
    "max_tokens",
    "logprobs",
    "prompt_logprobs",
    "echo",
    "add_special_tokens",
}
_DECODERS = {
    **{
        name: each
        for name, each in decoders_for(SamplingParams).items()
        if name not in _UNSUPPORTED_PARAMS
    },
    **decoders_for(ResponseOptions),
}


class ResponseRequest:
    """Holds a parsed body. `entries` is its `input` as a list of items."""

    def __init__(self, body: bytes) -> None:
        values = read_fields(body, _DECODERS, _NEUTRAL_VALUES)
        if "previous_response_id" not in values:
            require(values, "input")
        self.options = options = pop_struct(values, ResponseOptions)
        for name in ("input", "metadata", "tools", "tool_choice"):  # These are encoded again.
            check_json(getattr(options, name), name)
        self.params = params = sampling_params(**values, max_tokens=options.max_output_tokens)
        if options.top_logprobs or "message.output_text.logprobs" in options.include:
            params.logprobs = options.top_logprobs or 0
        entries = options.input
        self.entries = (
            [{"role": "user", "content": entries}] if isinstance(entries, str) else entries
        )


class ResponseChat(NamedTuple):
    chat: Chat
    tools: Tools
    grammar_field: GrammarField


def build_chat(request: ResponseRequest, conversation: Conversation) -> ResponseChat:
    """Returns the request's chat, and adds its structured output to `request.params`.

    Blocks while the formats of custom tools are translated.
    """
    options, tools = request.options, Tools()
    tools.add(options.tools, "tools")
    messages, updates = read_items(conversation.earlier, conversation.entries, tools)
    for update in updates:
        _apply_update(update, options)
    system = [{"role": "system", "content": options.instructions}] if options.instructions else []
    chat = Chat(
        system + messages,
        tools=tools.for_chat(),
        tool_choice=tools.choice_for_chat(options.tool_choice),
        parallel_tool_calls=options.parallel_tool_calls,
        reasoning_effort=options.reasoning.effort,
        chat_template_kwargs=options.chat_template_kwargs,
        mm_processor_kwargs=options.mm_processor_kwargs,
    )
    format = options.text.format
    strict = bool(format and format.strict)
    grammar_field = apply_constraint(request.params, _constraint(format), "text", strict=strict)
    return ResponseChat(chat, tools, grammar_field)


def _apply_update(update: ConfigurationUpdate, options: ResponseOptions) -> None:
    if update.tools:
        message = "input has a configuration_update of tools; list the tools in tools instead"
        raise InvalidRequestError(message, "input")
    if update.reasoning:
        options.reasoning = convert(update.reasoning, Reasoning, "input.reasoning")
    if update.text:
        options.text = convert(update.text, Text, "input.text")


def _constraint(format: TextFormat | None) -> StructuredOutputs | None:
    """Returns the structured output that `text.format` asks for, if any."""
    if format is None:
        return None
    if (format.type == "json_schema") != (format.schema is not None):
        raise InvalidRequestError(
            "text.format needs a schema if its type is json_schema, and only then", "text"
        )
    if format.schema is not None:
        return StructuredOutputs(json=format.schema)
    return StructuredOutputs(json_object=True) if format.type == "json_object" else None
