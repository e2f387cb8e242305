"""The `input` of POST /v1/responses, as chat messages."""

from typing import Any, Literal

from msgspec import Struct

from headrace.errors import InvalidRequestError
from headrace.frontend.decoding import convert
from headrace.frontend.messages import Message, join_text


class _Text(Struct):
    type: Literal["input_text", "output_text", "reasoning_text", "summary_text", "text"]
    text: str


class _Message(Struct, tag="message"):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[_Text]


class _Reasoning(Struct, tag="reasoning"):
    content: list[_Text] | None = None
    summary: list[_Text] | None = None


class _Call(Struct, tag="function_call"):
    call_id: str
    name: str
    arguments: str


class _Result(Struct, tag="function_call_output"):
    call_id: str
    output: str | list[_Text]


_Item = _Message | _Reasoning | _Call | _Result


def read_input(given: str | list[dict[str, Any]]) -> list[Message]:
    if isinstance(given, str):
        return [{"role": "user", "content": given}]
    if not given:
        raise InvalidRequestError("input must not be empty", "input")
    messages: list[Message] = []
    for index, entry in enumerate(given):
        item: _Item = convert(
            entry | {"type": entry.get("type") or "message"}, _Item, f"input[{index}]"
        )
        if isinstance(item, _Result):
            content = _text(item.output)
            messages.append({"role": "tool", "tool_call_id": item.call_id, "content": content})
        elif isinstance(item, _Message) and item.role != "assistant":
            messages.append({"role": item.role, "content": _text(item.content)})
        else:
            # The items of one reply make one message.
            if not messages or messages[-1]["role"] != "assistant":
                messages.append({"role": "assistant", "content": "", "tool_calls": []})
            _add(messages[-1], item)
    return messages


def _add(turn: Message, item: _Message | _Reasoning | _Call) -> None:
    if isinstance(item, _Message):
        turn["content"] = join_text(turn["content"], _text(item.content), "\n")
    elif isinstance(item, _Call):
        function = {"name": item.name, "arguments": item.arguments}
        turn["tool_calls"].append({"id": item.call_id, "function": function})
    elif reasoning := _text(item.content or item.summary or ""):
        turn["reasoning"] = join_text(turn.get("reasoning", ""), reasoning, "\n")


def _text(content: str | list[_Text]) -> str:
    return content if isinstance(content, str) else "\n".join(part.text for part in content)
