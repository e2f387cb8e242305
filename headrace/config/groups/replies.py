"""Defines the flags for how chats are rendered, and how replies are sampled and parsed."""

from typing import Annotated, Any, Literal

from msgspec import Meta, field

from headrace.config.groups.flag import Flag, Group
from headrace.config.groups.memory import MemoryFlags
from headrace.config.reply_formats import ReasoningParser, ToolCallParser

LogprobsMode = Literal["raw_logprobs", "processed_logprobs"]


class ReplyFlags(MemoryFlags, frozen=True, kw_only=True):
    """A part of `ServerConfig`."""

    chat_template: Annotated[
        str | None,
        Flag(
            Group.REPLIES,
            "A Jinja chat template, or a file that holds one.",
            default="the model's template",
        ),
    ] = None
    default_chat_template_kwargs: Annotated[
        dict[str, Any] | None,
        Flag(
            Group.REPLIES,
            'Variables for the chat template, such as `{"enable_thinking": false}`. A request can '
            "override them.",
            accepts="a JSON object",
            metavar="JSON",
        ),
    ] = None
    tool_call_parser: Annotated[
        ToolCallParser,
        Flag(
            Group.REPLIES,
            "The format of the model's tool calls. `auto` reads it from the chat template.",
            docs="tools.md#formats",
        ),
    ] = "auto"
    enable_auto_tool_choice: Annotated[
        bool,
        Flag(
            Group.REPLIES,
            "Changes nothing, and is accepted because vLLM commands have it. Each request's "
            "`tool_choice` decides whether tools are called.",
        ),
    ] = True
    exclude_tools_when_tool_choice_none: Annotated[
        bool,
        Flag(
            Group.REPLIES,
            "Leaves a request's tools out of its prompt when its `tool_choice` is `none`.",
        ),
    ] = False
    reasoning_parser: Annotated[
        ReasoningParser,
        Flag(
            Group.REPLIES,
            "The format of the model's reasoning. `auto` reads it from the chat template, and "
            "`none` leaves reasoning in the reply's text.",
            docs="reasoning.md",
        ),
    ] = "auto"
    generation_config: Annotated[
        str,
        Flag(
            Group.REPLIES,
            "Where the default sampling parameters come from: `auto` for the model's "
            "generation_config.json, `vllm` for none, or a folder that has such a file.",
        ),
    ] = "auto"
    override_generation_config: Annotated[
        dict[str, Any],
        Flag(
            Group.REPLIES,
            'Default sampling parameters that replace those, such as `{"temperature": 0.6}`. '
            "A `max_new_tokens` given here, or in that folder, is also the limit of every reply.",
            accepts="a JSON object",
            metavar="JSON",
        ),
    ] = field(default_factory=dict)
    seed: Annotated[
        Annotated[int, Meta(ge=0, le=2**32 - 1)] | None,
        Flag(
            Group.REPLIES,
            "Seeds the requests that have no `seed` of their own, so that the same requests in "
            "the same order get the same replies after every start.",
            default="random",
            scope="all",
        ),
    ] = None
    logprobs_mode: Annotated[
        LogprobsMode,
        Flag(
            Group.REPLIES,
            "Which logprobs to report. `processed_logprobs` are taken after temperature and "
            "filters such as top-p.",
        ),
    ] = "raw_logprobs"
    deterministic: Annotated[
        bool,
        Flag(
            Group.REPLIES,
            "Makes a request's output the same, bit for bit, whatever else is running.",
            docs="reliability.md#deterministic-output",
            scope="all",
        ),
    ] = False
