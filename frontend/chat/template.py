"""Renders a chat through the model's chat template, in transformers' Jinja sandbox.

The template comes from the model or from `--chat-template`, never from a request. Templates differ
in what they support, such as tools or system messages. Each feature is probed on first need, by
rendering a small conversation. If a template lacks one, the conversation is rewritten so that none
of its content is lost. For gpt-oss, `write_prompt` stands in for the model's own template.
"""

import inspect
import os
import re
from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from jinja2 import TemplateSyntaxError
from transformers import PreTrainedTokenizerBase

from headrace.config.server_config import ServerConfig
from headrace.errors import InvalidRequestError, StartupError
from headrace.frontend.chat import tool_history
from headrace.frontend.chat.messages import (
    IMAGE_MARK,
    Message,
    alternate_roles,
    as_parts,
    fold_system,
    read_message,
)
from headrace.frontend.formats.harmony.calls import Harmony
from headrace.frontend.formats.harmony.prompt import IDENTITY, write_prompt
from headrace.frontend.formats.harmony.tags import Tag
from headrace.frontend.formats.json_based.hermes import Hermes
from headrace.frontend.formats.table import find_format
from headrace.frontend.inputs.decoding import check_json
from headrace.frontend.parsing.call_format import CallFormat, to_json
from headrace.frontend.parsing.toolset import Tool, read_tools, read_toolset, tool_declaration
from headrace.params import Chat

MAX_MESSAGES = 2**16

# Template variables that nobody may set: transformers would take them as arguments of its own, or
# they would replace the validated messages.
_RESERVED_KWARGS = {
    *inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters,
    *("messages", "conversations"),
} - {"documents"}
# The probes' conversations. A template supports a feature if the mark appears in its output.
_PROBE_MARK = "probe_mark"
_PROBE_USER = {"role": "user", "content": "Hello"}
_PROBE_ASSISTANT = {"role": "assistant", "content": "Hi"}
_PROBE_SYSTEM = {"role": "system", "content": _PROBE_MARK}
_PROBE_TOOLS = [tool_declaration(Tool(_PROBE_MARK, "A tool"))]

_ArgumentWriter = Callable[[dict[str, Any]], object]


class ChatTemplate:
    """The model's chat template, with what is known about the features that it supports."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, config: ServerConfig) -> None:
        if config.chat_template is not None:
            tokenizer.chat_template = _read_template(config.chat_template)
        # A tokenizer has either one template or a dict of named ones.
        templates = tokenizer.chat_template or {}
        if not isinstance(templates, dict):
            templates = {"default": templates}
        self.source: str = "\n".join(templates.values())
        """The source of all the templates, in which tags and variables are looked for."""
        self.default_source: str | None = templates.get("default") or None
        self._quoted_words = frozenset(re.findall(r"""(?<=['"])\w+(?=['"])""", self.source))
        self._native_format = _choose_format(tokenizer, config, self.source)
        self.call_format = self._native_format or Hermes()
        """The format of the model's tool calls, which is Hermes if it has no known format."""
        # A template that gives the model another identity is a fine-tune's own, and so is run.
        is_stock = config.chat_template is None and (not self.source or IDENTITY in self.source)
        self.is_built_in = isinstance(self.call_format, Harmony) and is_stock
        """Whether Headrace writes the prompt itself, as a `PiecedText`, and `source` is not run."""
        self._apply_template: Callable[..., Any] = tokenizer.apply_chat_template
        if self.is_built_in:
            self._apply_template = partial(write_prompt, tokenizer.added_tokens_encoder)
        self._hides_unusable_tools = config.exclude_tools_when_tool_choice_none
        self._supported_efforts: dict[str, bool] = {}
        self._default_kwargs = config.default_chat_template_kwargs or {}
        if reserved := sorted(_RESERVED_KWARGS & self._default_kwargs.keys()):
            raise StartupError(f"--default-chat-template-kwargs cannot set {reserved[0]}")
        try:
            self.render(Chat([_PROBE_USER]))
        except InvalidRequestError as error:
            # A template may refuse this one conversation, but it has to compile.
            if isinstance(cause := error.__cause__, TemplateSyntaxError):
                raise StartupError(
                    f"the chat template is not valid Jinja: line {cause.lineno}: {cause.message}"
                ) from None

    def render(self, chat: Chat, image: str = "") -> str:
        """Validates the chat, and returns its prompt text.

        If the chat has any `IMAGE_MARK`, `image` is the text that this model has for an image.
        """
        prompt: str = self._apply(chat, image, tokenize=False)
        return prompt

    def tokenize(self, chat: Chat) -> list[int]:
        """Validates the chat, and has transformers render and tokenize it in one call."""
        return list(self._apply(chat, tokenize=True, return_dict=False))

    def variables(self, chat: Chat) -> dict[str, Any]:
        """Returns the template's variables for a chat, other than its messages and tools.

        The chat's `chat_template_kwargs` override what its `reasoning_effort` implies, which in
        turn overrides the server's defaults.
        """
        kwargs = chat.chat_template_kwargs or {}
        if reserved := sorted(_RESERVED_KWARGS & kwargs.keys()):
            field = "chat_template_kwargs"
            raise InvalidRequestError(f"{field} cannot set {reserved[0]}", field)
        implied: dict[str, Any] = {}
        if (effort := chat.reasoning_effort) is not None:
            implied["enable_thinking"] = effort != "none"
            if self.supports_effort(effort):
                implied["reasoning_effort"] = effort
        present = {name: value for name, value in kwargs.items() if value is not None}
        return self._default_kwargs | implied | present

    def supports_effort(self, effort: str) -> bool:
        """Returns whether the template reads `reasoning_effort` and accepts this level of it."""
        if effort not in self._supported_efforts:
            reads = self.is_built_in or "reasoning_effort" in self.source
            options = {"reasoning_effort": effort, "enable_thinking": effort != "none"}
            self._supported_efforts[effort] = reads and bool(self._probe([_PROBE_USER], **options))
        return self._supported_efforts[effort]

    @cached_property
    def thinking_prompt(self) -> str:
        """A short prompt rendered with thinking on, which shows if the template opens the block."""
        return self._probe([_PROBE_USER], enable_thinking=True)

    def _apply(self, chat: Chat, image: str = "", **options: Any) -> Any:
        """Validates the chat, adapts it to the template, and calls `apply_chat_template`."""
        if not (self.source or self.is_built_in):
            raise InvalidRequestError(
                "this model has no chat template; start the server with --chat-template", "messages"
            )
        if not chat.messages:
            raise InvalidRequestError("messages must not be empty", "messages")
        if len(chat.messages) > MAX_MESSAGES:
            raise InvalidRequestError(f"there may be at most {MAX_MESSAGES} messages", "messages")
        if chat.continue_final_message and chat.add_generation_prompt:
            raise InvalidRequestError(
                "continue_final_message needs add_generation_prompt to be false",
                "continue_final_message",
            )
        for field in ("tools", "tool_choice", "chat_template_kwargs"):
            check_json(getattr(chat, field), field)
        options |= self.variables(chat)
        messages = [
            read_message(each, f"messages[{index}]", self._quoted_words)
            for index, each in enumerate(chat.messages)
        ]
        if chat.continue_final_message and "tool_calls" in messages[-1]:
            raise InvalidRequestError(
                "messages ends with a tool call, which cannot be continued; add its result",
                "messages",
            )
        may_call = read_toolset(chat) is not None
        tools = read_tools(chat) if may_call or not self._hides_unusable_tools else []
        has_calls = any(each["role"] == "tool" or "tool_calls" in each for each in messages)
        if has_calls and self._write_arguments is None:
            messages = tool_history.calls_as_text(messages, self.call_format if may_call else None)
        if tools and self.supports_tools:
            options["tools"] = list(map(tool_declaration, tools))
        elif tools and isinstance(self.call_format, Harmony):
            # Harmony's tags are tokens, so a description in words cannot show the model a call.
            message = "this Harmony chat template does not render tools; change --chat-template"
            raise InvalidRequestError(message, "tools")
        elif tools:
            messages = tool_history.describe_tools(messages, tools, self.call_format)
        messages = self._adapt_system(messages)
        if self._needs_alternation:
            messages = alternate_roles(messages)
        if has_calls and self._write_arguments is not None:
            messages = self._adapt_calls(messages, self._write_arguments)
        if image:
            messages = [self._place_images(each, image) for each in messages]
        if self._needs_parts:
            messages = list(map(_with_parts, messages))
        try:
            return self._apply_template(
                messages,
                add_generation_prompt=chat.add_generation_prompt,
                continue_final_message=chat.continue_final_message,
                **options,
            )
        except Exception as error:  # A template is a program, and can raise anything.
            raise InvalidRequestError(
                f"the chat template cannot render these messages: {error}", "messages"
            ) from error

    def _place_images(self, message: Message, image: str) -> Message:
        """Gives a user's images to the template as parts, and writes any others into the text.

        Templates refuse or silently drop the image parts of other roles, such as a tool's.
        """
        if IMAGE_MARK in message["content"] and message["role"] == "user" and self._takes_parts:
            return _with_parts(message)
        return message | {"content": message["content"].replace(IMAGE_MARK, image)}

    def _adapt_calls(self, messages: list[Message], write: _ArgumentWriter) -> list[Message]:
        """Returns the messages with earlier calls in the form that the template renders."""
        return self.call_format.adapt_history(tool_history.rewrite_arguments(messages, write))

    def _adapt_system(self, messages: list[Message]) -> list[Message]:
        """Returns the messages with any system text that would not render turned into user text."""
        indices = [index for index, each in enumerate(messages) if each["role"] == "system"]
        if not indices:
            return messages
        only_first = indices[-1] == 0
        if self._supports_system if only_first else self._supports_late_system:
            return messages
        return fold_system(messages, keep_first=self._supports_system)

    @cached_property
    def supports_tools(self) -> bool:
        """Whether the template renders its `tools` variable, and uses a known call format."""
        if self._native_format is None:
            return False
        return _PROBE_MARK in self._probe([_PROBE_USER], tools=_PROBE_TOOLS)

    @cached_property
    def _write_arguments(self) -> _ArgumentWriter | None:
        """How the template takes a call's arguments, or None if it does not render calls.

        Most templates take an object, and some take its JSON text.
        """
        if self._native_format is None:
            return None
        function = {"name": "probe_call", "arguments": {"probe_key": "probe_value"}}
        call = {"id": "probe_id", "type": "function", "function": function}
        result = {"role": "tool", "tool_call_id": "probe_id", "content": "probe_result"}
        messages: list[Message] = [_PROBE_USER, {**_PROBE_ASSISTANT, "tool_calls": [call]}, result]
        writers: tuple[_ArgumentWriter, ...] = (dict, to_json)
        for write in writers:
            text = self._probe(self._adapt_calls(messages, write), tools=_PROBE_TOOLS)
            if "probe_call" in text and "probe_result" in text:
                # In a Python call, a string without its quotes would teach the model bad syntax.
                return tool_history.quote_strings if "(probe_key=probe_value" in text else write
        return None

    @cached_property
    def _supports_system(self) -> bool:
        """Whether the template renders a system message that comes first."""
        return _PROBE_MARK in self._probe([_PROBE_SYSTEM, _PROBE_USER])

    @cached_property
    def _supports_late_system(self) -> bool:
        """Whether the template renders a later system message in its place.

        A template that moves it to the top does not count, because that spoils the cached prefix.
        """
        prompt = self._probe([_PROBE_USER, _PROBE_ASSISTANT, _PROBE_SYSTEM, _PROBE_USER])
        _, _, after_first_message = prompt.partition(_PROBE_USER["content"])
        return _PROBE_MARK in after_first_message

    @cached_property
    def _needs_alternation(self) -> bool:
        """Whether the template refuses a user's message that follows another."""
        return bool(self._probe([_PROBE_USER])) and not self._probe([_PROBE_USER, _PROBE_USER])

    @cached_property
    def _takes_parts(self) -> bool:
        """Whether the template renders content that is a list of parts, an image among them."""
        text, both = (
            self._render_probe([{"role": "user", "content": as_parts(content)}])
            for content in (_PROBE_MARK, IMAGE_MARK + _PROBE_MARK)
        )
        return _PROBE_MARK in both and both != text and "'type'" not in both

    @cached_property
    def _needs_parts(self) -> bool:
        """Whether the template renders only such content, and would drop a string."""
        prompt = self._render_probe([{"role": "user", "content": _PROBE_MARK}])
        return _PROBE_MARK not in prompt and self._takes_parts

    def _probe(self, messages: list[Any], **options: Any) -> str:
        """Renders a test conversation. Returns an empty string if the template raises an error."""
        adapted = list(map(_with_parts, messages)) if self._needs_parts else messages
        return self._render_probe(adapted, **options)

    def _render_probe(self, messages: list[Any], **options: Any) -> str:
        options |= {"tokenize": False, "add_generation_prompt": True}
        options = self._default_kwargs | options
        try:
            return str(self._apply_template(messages, **options))
        except Exception:
            return ""


def _with_parts(message: Message) -> Message:
    content = message["content"]
    return message | {"content": as_parts(content)} if isinstance(content, str) else message


def _choose_format(
    tokenizer: PreTrainedTokenizerBase, config: ServerConfig, source: str
) -> CallFormat | None:
    """Returns the model's call format. Harmony covers reasoning too, so both flags bear on it."""
    calls, reasoning = config.tool_call_parser, config.reasoning_parser
    names_harmony = reasoning == "openai_gptoss"
    call_format = find_format("openai" if names_harmony and calls == "auto" else calls, source)
    if not isinstance(call_format, Harmony):
        if names_harmony:
            raise StartupError(
                f"--reasoning-parser {reasoning} cannot go with --tool-call-parser {calls}"
            )
    elif reasoning != "auto" and not names_harmony:
        raise StartupError(
            f"--reasoning-parser {reasoning} cannot go with gpt-oss's Harmony format; remove it"
        )
    elif missing := [tag for tag in Tag if tag not in tokenizer.added_tokens_encoder]:
        raise StartupError(
            f"gpt-oss's Harmony format needs the token {missing[0]}, which the tokenizer lacks; "
            "check --tool-call-parser, --reasoning-parser and --chat-template"
        )
    return call_format


def _read_template(path_or_source: str) -> str:
    """Returns the source for `--chat-template`, which is a file's path or the source itself."""
    if os.path.isfile(path_or_source):
        try:
            return Path(path_or_source).read_text(encoding="utf-8-sig")
        except (OSError, UnicodeError) as error:
            raise StartupError(f"cannot read the chat template {path_or_source}: {error}") from None
    if "{{" not in path_or_source and "{%" not in path_or_source:
        raise StartupError(
            f"--chat-template {path_or_source!r} is neither a file nor a Jinja template"
        )
    return path_or_source
