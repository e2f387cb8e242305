"""Chat messages and the template that renders them, always in transformers' Jinja sandbox.

The template comes from the model or the operator, never from a request.
"""

import os
from pathlib import Path
from typing import Any

from jinja2 import TemplateSyntaxError
from transformers import PreTrainedTokenizerBase

from headrace.errors import InvalidRequestError, StartupError
from headrace.params import Chat


class ChatTemplate:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, override: str | None) -> None:
        self._tokenizer = tokenizer
        if override is not None:
            tokenizer.chat_template = _read_template(override)
        try:
            self.render(Chat([{"role": "user", "content": "Hello"}]))
        except InvalidRequestError as error:
            # A template may refuse this one conversation, but it has to compile.
            if isinstance(cause := error.__cause__, TemplateSyntaxError):
                raise StartupError(
                    f"the chat template is not valid Jinja: line {cause.lineno}: {cause.message}"
                ) from None

    def render(self, chat: Chat) -> str:
        return str(self._apply(chat, tokenize=False))

    def tokenize(self, chat: Chat) -> list[int]:
        """Rendering and tokenizing in one, by transformers itself."""
        return list(self._apply(chat, tokenize=True, return_dict=False))

    def _apply(self, chat: Chat, **options: Any) -> Any:
        if not self._tokenizer.chat_template:
            raise InvalidRequestError(
                "this model has no chat template; start the server with --chat-template", "messages"
            )
        if not chat.messages:
            raise InvalidRequestError("messages must not be empty", "messages")
        if chat.continue_final_message and chat.add_generation_prompt:
            raise InvalidRequestError(
                "continue_final_message needs add_generation_prompt to be false",
                "continue_final_message",
            )
        messages = [_normalize(each, f"messages[{i}]") for i, each in enumerate(chat.messages)]
        try:
            return self._tokenizer.apply_chat_template(
                messages,
                add_generation_prompt=chat.add_generation_prompt,
                continue_final_message=chat.continue_final_message,
                **options,
            )
        except Exception as error:  # A template is a program, and can raise anything.
            raise InvalidRequestError(
                f"the chat template cannot render these messages: {error}", "messages"
            ) from error


def _read_template(given: str) -> str:
    if os.path.isfile(given):
        try:
            return Path(given).read_text(encoding="utf-8-sig")
        except (OSError, UnicodeError) as error:
            raise StartupError(f"cannot read the chat template {given}: {error}") from None
    if "{{" not in given and "{%" not in given:
        raise StartupError(f"--chat-template {given!r} is neither a file nor a Jinja template")
    return given


def _normalize(message: dict[str, Any], where: str) -> dict[str, Any]:
    """A message with string content and no nulls, which a template would print as "None"."""
    role, content = message.get("role"), message.get("content")
    if not isinstance(role, str) or not role:
        raise InvalidRequestError(f"{where} needs a role", "messages")
    if content is None and role == "assistant":
        content = ""
    elif isinstance(content, list):
        content = "\n".join(_text_of(part, where) for part in content)
    elif not isinstance(content, str):
        raise InvalidRequestError(
            f"{where}.content must be a string or a list of text parts", "messages"
        )
    present = {key: value for key, value in message.items() if value is not None}
    return present | {"content": content}


def _text_of(part: object, where: str) -> str:
    if not isinstance(part, dict):
        raise InvalidRequestError(f"each part of {where}.content must be an object", "messages")
    if part.get("type") != "text":
        raise InvalidRequestError(
            f"{where}.content has a part of type {part.get('type')!r}; this model takes only text",
            "messages",
        )
    if not isinstance(text := part.get("text"), str):
        raise InvalidRequestError(f"a text part of {where}.content has no text", "messages")
    return text
