"""Validates chat messages, and normalizes them to the shape that chat templates expect.

The input is in the shape of OpenAI's chat completions. Any image that the model reads is already an
`IMAGE_MARK`, and every other attachment becomes a note.
"""

import secrets
from collections.abc import Container
from itertools import groupby
from typing import Any

from msgspec import Struct

from headrace.errors import InvalidRequestError
from headrace.frontend.chat.attachments import ATTACHMENTS, TEXT_ONLY
from headrace.frontend.inputs.decoding import UNDECODABLE, check_json, convert, decode_json

Message = dict[str, Any]

ROLES = ("system", "developer", "user", "assistant", "tool")
IMAGE_MARK = secrets.token_hex(16)
"""Holds an image's place in a message's text while messages are merged and rewritten."""
_MERGED_ROLES = (("user", "user"), ("tool", "user"), ("assistant", "assistant"))
_REASONING_KEYS = ("reasoning", "reasoning_content")
# The types of content parts, in every API, with the key that holds each one's text.
_TEXT_PARTS = {
    **dict.fromkeys(("text", "input_text", "output_text", "summary_text"), "text"),
    "refusal": "refusal",
}
_REASONING_PARTS = ("thinking", "reasoning", "redacted_thinking")


class _Function(Struct):
    name: str
    arguments: str | dict[str, Any] | None = None


class _Call(Struct):
    """An entry of an assistant message's `tool_calls`."""

    function: _Function
    id: str | None = None
    type: str = "function"


def read_message(message: Message, path: str, template_roles: Container[str]) -> Message:
    """Returns a validated copy of a message, ready for a template.

    In the copy, the content is a string, call arguments are objects, and there are no nulls, which
    Jinja would print as "None". `path` locates the message for errors. `template_roles` holds the
    words that the template quotes, and any of them is accepted as a role.
    """
    message = _without_function_call(message, path)
    role, content = message.get("role"), message.get("content")
    if not isinstance(role, str) or not role:
        raise _invalid(f"{path} needs a role")
    if role not in ROLES and role not in template_roles:
        raise _invalid(f"{path} has the role {role!r}; the roles are {', '.join(ROLES)}")
    if role == "developer" and role not in template_roles:
        role = "system"
    if content is None and role in ("assistant", "tool"):
        content = message.get("refusal") or ""
    thoughts = ""
    if isinstance(content, list):
        content, thoughts = _read_parts(content, role, path)
    elif not isinstance(content, str):
        raise _invalid(f"{path}.content must be a string or a list of parts")
    normalized = {key: value for key, value in message.items() if value is not None}
    normalized |= {"role": role, "content": content}
    if "audio" in normalized:
        raise _invalid(f"{path}.audio is not supported")
    if normalized.get("images"):  # This is Ollama's form.
        raise _invalid(f"{path}.images is not supported; send each as an image_url part of content")
    for key in _REASONING_KEYS:
        if not isinstance(normalized.get(key, ""), str):
            raise _invalid(f"{path}.{key} must be a string")
    if thoughts and not any(map(normalized.get, _REASONING_KEYS)):
        normalized |= dict.fromkeys(_REASONING_KEYS, thoughts)
    if "reasoning" in normalized:  # Clients use either name, and templates read the second.
        normalized.setdefault("reasoning_content", normalized["reasoning"])
    if calls := _read_calls(normalized.pop("tool_calls", []), path):
        if role != "assistant":
            raise _invalid(f"{path} has tool_calls, which only the assistant can make")
        normalized["tool_calls"] = calls
    return normalized


def as_parts(text: str) -> list[dict[str, str]]:
    """Returns a message's text as the content parts that a vision model's template takes."""
    parts = []
    for piece in text.split(IMAGE_MARK):
        parts += [{"type": "text", "text": piece}] if piece or not text else []
        parts.append({"type": "image"})
    return parts[:-1]


def read_arguments(text: str) -> dict[str, Any]:
    """Parses a call's arguments. Text that is not a JSON object is kept under "INVALID_JSON".

    A model may have written broken JSON or been cut short, and the conversation must still go on.
    """
    try:
        arguments: dict[str, Any] = decode_json(text.strip().encode() or b"{}", dict[str, Any])
    except UNDECODABLE:
        return {"INVALID_JSON": text}
    return arguments


def fold_system(messages: list[Message], keep_first: bool) -> list[Message]:
    """Turns system messages into user text, for a template that does not take them.

    With `keep_first`, those at the start remain system messages. Each of the others is merged with
    the user messages beside it. It stays in its place, so that earlier turns remain a cached
    prefix.
    """
    turns: list[list[Message]] = []
    after_system = False
    for message in messages:
        last_role = turns[-1][-1]["role"] if turns else None
        is_system = message["role"] == "system"
        if is_system and not (keep_first and last_role in (None, "system")):
            message = message | {"role": "user"}
        if (is_system or after_system) and last_role == message["role"]:
            turns[-1].append(message)
        else:
            turns.append([message])
        after_system = is_system
    return [join_messages(turn, "\n\n") for turn in turns]


def alternate_roles(messages: list[Message]) -> list[Message]:
    """Merges messages, for a template that needs the user and the assistant to take turns.

    Agents send a user's message after another, or after a tool's result. Its text is then added to
    the earlier message.
    """
    turns: list[list[Message]] = []
    for message in messages:
        last = turns[-1][-1] if turns else {}
        roles = last.get("role"), message["role"]
        if roles in _MERGED_ROLES and "tool_calls" not in last:
            turns[-1].append(last | {"content": message["content"]} if "user" in roles else message)
        else:
            turns.append([message])
    return [join_messages(turn, "\n\n") for turn in turns]


def split_parallel_calls(messages: list[Message]) -> list[Message]:
    """Makes each call after a message's first a message of its own, just before its result."""
    adapted: list[Message] = []
    deferred: list[Message] = []  # The calls that were split off and are not yet placed.
    for message in messages:
        if message["role"] != "tool":
            adapted += deferred
            deferred = []
        calls = message.get("tool_calls", ())
        if len(calls) > 1:
            deferred = [
                {"role": "assistant", "content": "", "tool_calls": [call]} for call in calls[1:]
            ]
            message = message | {"tool_calls": calls[:1]}
        elif message["role"] == "tool":
            call_id = message.get("tool_call_id")
            deferred_ids = [each["tool_calls"][0]["id"] for each in deferred]
            count = deferred_ids.index(call_id) + 1 if call_id in deferred_ids else 0
            adapted += deferred[:count]
            del deferred[:count]
        adapted.append(message)
    return adapted + deferred


def join_messages(messages: list[Message], by: str) -> Message:
    """Returns the last message, with the contents of all the messages joined by `by`."""
    return messages[-1] | {"content": join_text(*(each["content"] for each in messages), by=by)}


def join_text(*texts: str, by: str = "\n\n") -> str:
    """Joins the texts that are not empty."""
    return by.join(filter(None, texts))


def _without_function_call(message: Message, path: str) -> Message:
    """Rewrites OpenAI's older `function_call` and `function` role as a tool call and its result.

    They have no ids, so the function's name is what pairs them.
    """
    if message.get("role") == "function":
        return message | {"role": "tool", "tool_call_id": f"call_{message.get('name')}"}
    if (call := message.get("function_call")) is None:
        return message
    name = convert(call, _Function, f"{path}.function_call").name
    # LangChain may keep both forms of the same call.
    calls = message.get("tool_calls") or [{"id": f"call_{name}", "function": call}]
    return message | {"function_call": None, "tool_calls": calls}


def _read_parts(parts: list[Any], role: str, path: str) -> tuple[str, str]:
    """Returns the text and the reasoning in a message's content parts."""
    texts, thoughts = [], []
    for part in parts:
        if role == "assistant" and isinstance(part, dict) and part.get("type") in _REASONING_PARTS:
            thoughts.append(_thought(part, path))
        else:
            texts.append(_part_text(part, path))
    # A line break goes between two texts. What goes around an image is up to the template.
    runs = groupby(texts, IMAGE_MARK.__eq__)
    text = "".join(("" if are_images else "\n").join(run) for are_images, run in runs)
    return text, join_text(*thoughts, by="\n")


def _thought(part: dict[str, Any], path: str) -> str:
    """Returns the text of a reasoning part. Encrypted reasoning has none."""
    thought = part.get(part["type"]) or part.get("text") or part.get("summary") or ""
    if isinstance(thought, list):  # Mistral's thinking and OpenAI's summary hold text parts.
        return "\n".join(_part_text(each, path) for each in thought)
    if not isinstance(thought, str):
        raise _invalid(f"a {part['type']} part of {path}.content must hold text")
    return thought


def _part_text(part: object, path: str) -> str:
    """Returns the text of one content part, or the note that replaces an attachment."""
    if isinstance(part, str):
        return part
    if not isinstance(part, dict) or not isinstance(kind := part.get("type"), str):
        raise _invalid(f"each part of {path}.content must be an object with a type")
    if kind in ATTACHMENTS:
        return TEXT_ONLY.note(kind)
    if kind not in _TEXT_PARTS:
        raise _invalid(f"{path}.content has a part of the unsupported type {kind!r:.80}")
    if not isinstance(text := part.get(_TEXT_PARTS[kind]), str):
        raise _invalid(f"a {kind} part of {path}.content has no {_TEXT_PARTS[kind]}")
    return text


def _read_calls(tool_calls: object, path: str) -> list[dict[str, Any]]:
    """Returns a message's validated tool calls, with their arguments as objects."""
    calls: list[_Call] = convert(tool_calls, list[_Call], f"{path}.tool_calls")
    normalized = []
    for call in calls:
        arguments = call.function.arguments or {}
        arguments = read_arguments(arguments) if isinstance(arguments, str) else arguments
        check_json(arguments, "messages")
        function = {"name": call.function.name, "arguments": arguments}
        normalized.append({"id": call.id or "", "type": "function", "function": function})
    return normalized


def _invalid(message: str) -> InvalidRequestError:
    return InvalidRequestError(message, "messages")
