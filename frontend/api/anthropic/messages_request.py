"""Parses the body of POST /v1/messages and of POST /v1/messages/count_tokens.

The result is a `Chat` and its `SamplingParams`, with the tools in OpenAI's format.
"""

from typing import Literal

import msgspec
from msgspec import Struct

from headrace.errors import InvalidRequestError
from headrace.frontend.api.anthropic.content_blocks import Json, Text
from headrace.frontend.api.anthropic.messages_input import Turn, read_conversation
from headrace.frontend.api.anthropic.messages_tools import (
    ToolChoice,
    convert_tool_choice,
    convert_tools,
)
from headrace.frontend.api.fields import (
    decoders_for,
    pop_struct,
    read_fields,
    require,
    sampling_params,
)
from headrace.frontend.api.openai.shared_fields import Thinking, apply_constraint, apply_thinking
from headrace.frontend.chat.attachments import TEXT_ONLY, Readable
from headrace.frontend.inputs.decoding import convert
from headrace.params import Chat, ReasoningEffort, SamplingParams, StructuredOutputs


class OutputFormat(Struct):
    """The `output_config.format` field: a JSON schema for the reply."""

    type: Literal["json_schema"]
    schema: Json


class OutputConfig(Struct):
    """The `output_config` field."""

    effort: ReasoningEffort | None = None
    format: OutputFormat | None = None


class MessageOptions(Struct):
    """The body's fields, other than those of `SamplingParams`."""

    messages: list[Turn]
    model: str | None = None
    system: str | list[Text] = ""
    stop_sequences: list[str] | None = None
    stream: bool = False
    tools: list[Json] = []
    tool_choice: ToolChoice = msgspec.field(default_factory=ToolChoice)
    thinking: Thinking | None = None
    output_config: OutputConfig = msgspec.field(default_factory=OutputConfig)
    chat_template_kwargs: Json | None = None
    mm_processor_kwargs: Json | None = None
    context_management: Json | None = None
    thread: Json | None = None
    output_format: OutputFormat | None = None
    """The earlier name of `output_config.format`."""


FIELD_NAMES = {"stop": "stop_sequences", "thinking_token_budget": "thinking.budget_tokens"}
"""Maps internal field names to this API's, so that an error names the field that was sent."""

# The `SamplingParams` that this route lacks, or takes under another name.
_UNSUPPORTED_PARAMS = {
    *("n", "logprobs", "prompt_logprobs", "echo", "min_tokens"),
    *("add_special_tokens", "truncate_prompt_tokens", *FIELD_NAMES),
}
_DECODERS = {
    **{
        name: each
        for name, each in decoders_for(SamplingParams).items()
        if name not in _UNSUPPORTED_PARAMS
    },
    **decoders_for(MessageOptions),
}


class MessageRequest:
    """Holds a parsed body. An error about an invalid grammar names the field `grammar_field`."""

    def __init__(self, body: bytes, readable: Readable = TEXT_ONLY, *required: str) -> None:
        """`required` names the fields, besides `messages`, that the route needs."""
        values = read_fields(body, _DECODERS, {"include_reasoning": True})
        require(values, "messages", *required)
        self.options = options = pop_struct(values, MessageOptions)
        if options.thread is not None:
            reason = "this server stores nothing, so send the whole conversation as messages"
            raise InvalidRequestError(f"thread is not supported: {reason}", "thread")
        self.params = params = sampling_params(**values, stop=options.stop_sequences)
        format = options.output_config.format or options.output_format
        constraint = None if format is None else StructuredOutputs(json=format.schema)
        self.grammar_field = apply_constraint(params, constraint, "output_config", strict=False)
        _check_edits(options.context_management or {})
        conversation = read_conversation(options.system, options.messages, readable)
        tools = convert_tools(options.tools, conversation.tool_changes)
        if conversation.attachment and not tools:
            readable.require(conversation.attachment)
        continues = conversation.messages[-1]["role"] == "assistant"  # This is called a prefill.
        self.chat = Chat(
            conversation.messages,
            add_generation_prompt=not continues,
            continue_final_message=continues,
            tools=tools,
            tool_choice=convert_tool_choice(options.tool_choice),
            parallel_tool_calls=not options.tool_choice.disable_parallel_tool_use,
            reasoning_effort=conversation.effort or options.output_config.effort,
            chat_template_kwargs=options.chat_template_kwargs,
            mm_processor_kwargs=options.mm_processor_kwargs,
        )
        if options.thinking is not None:
            apply_thinking(options.thinking, self.chat, params)


def _check_edits(management: Json) -> None:
    """Refuses context edits, except those that keep everything, which Claude Code sends."""
    edits = convert(management.get("edits") or [], list[Json], "context_management")
    if any(edit.get("keep") not in ("all", {"type": "all"}) for edit in edits):
        raise InvalidRequestError(
            'context_management is not supported, unless each edit has "keep": "all"',
            "context_management",
        )
