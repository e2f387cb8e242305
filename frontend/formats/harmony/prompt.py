"""Writes a conversation as a Harmony prompt, token for token as OpenAI's `openai-harmony` does.

The checkpoint's Jinja template would not do. It drops the descriptions of nested parameters, puts
quotes around a tool's result, and fails on a tool without a description and on a call that has both
reasoning and text. Its output also cannot tell a tag from a message that spells one.
"""

from collections.abc import Mapping
from datetime import date
from typing import Any

from headrace.frontend.chat.messages import Message, join_text
from headrace.frontend.formats.harmony.calls import call_message
from headrace.frontend.formats.harmony.tags import Tag
from headrace.frontend.formats.harmony.typescript import declare_functions
from headrace.frontend.text.pieces import PiecedText

IDENTITY = "You are ChatGPT, a large language model trained by OpenAI."
# The model knows three levels of reasoning. This is the nearest to each effort.
_LEVELS = {
    **dict.fromkeys(("none", "minimal", "low"), "low"),
    "medium": "medium",
    **dict.fromkeys(("high", "xhigh", "max"), "high"),
}


def write_prompt(
    token_ids: Mapping[str, int],
    messages: list[Message],
    *,
    add_generation_prompt: bool,
    continue_final_message: bool = False,
    tools: list[dict[str, Any]] | None = None,
    **variables: Any,
) -> PiecedText:
    """Returns the prompt, or raises `ValueError`. `token_ids` has the tags' ids, by their text.

    The other arguments are those of transformers' `apply_chat_template`.
    """
    last = messages[-1]
    instructions = ""
    if messages[0]["role"] in ("system", "developer"):
        instructions, messages = messages[0]["content"], messages[1:]
    pieces = _message("system", _system_text(bool(tools), variables))
    pieces += _developer_message(instructions, tools)
    pieces += _history(messages, continue_final_message)
    if continue_final_message and last["content"]:
        pieces.pop()  # Without its closing tag, the last message stays open.
    elif continue_final_message or add_generation_prompt:
        pieces += Tag.START, "assistant"
    prompt = PiecedText("".join(pieces))
    prompt.pieces = [token_ids[each] if isinstance(each, Tag) else each for each in pieces]
    return prompt


def _system_text(has_tools: bool, variables: dict[str, Any]) -> str:
    if variables.get("builtin_tools"):
        raise ValueError("builtin_tools is not supported; declare the tools as functions")
    effort = variables.get("reasoning_effort", "medium")
    if not isinstance(effort, str) or effort not in _LEVELS:
        raise ValueError(f"reasoning_effort must be one of {', '.join(_LEVELS)}")
    lines = [
        str(variables.get("model_identity", IDENTITY)),
        "Knowledge cutoff: 2024-06",
        f"Current date: {variables.get('current_date') or date.today()}\n",
        f"Reasoning: {_LEVELS[effort]}\n",
        "# Valid channels: analysis, commentary, final. "
        "Channel must be included for every message.",
    ]
    if has_tools:
        lines.append("Calls to these tools must go to the commentary channel: 'functions'.")
    return "\n".join(lines)


def _developer_message(instructions: str, tools: list[dict[str, Any]] | None = None) -> list[str]:
    """Returns the message that holds what other models call the system prompt, if there is any."""
    text = join_text(
        f"# Instructions\n\n{instructions}" if instructions else "",
        f"# Tools\n\n{declare_functions([tool['function'] for tool in tools])}" if tools else "",
    )
    return _message("developer", text) if text else []


def _history(messages: list[Message], continues: bool) -> list[str]:
    """Returns the conversation, without the reasoning that led to an earlier answer."""
    finished = messages[:-1] if continues else messages
    answered = max((index for index, each in enumerate(finished) if _is_answer(each)), default=-1)
    pieces: list[str] = []
    called: dict[str, str] = {}  # The tools' names, by the call's id.
    last_called = None
    for index, message in enumerate(messages):
        role, content = message["role"], message["content"]
        if role in ("system", "developer"):
            pieces += _developer_message(content)
        elif role == "user":
            pieces += _message("user", content)
        elif role == "tool":
            name = called.get(str(message.get("tool_call_id"))) or message.get("name")
            if name := name or last_called:
                pieces += _message(f"functions.{name} to=assistant", content, "commentary")
            else:  # The client has cut the call from its history.
                pieces += _message("user", f"The tool returned: {content}")
        elif role == "assistant":
            if index > answered and (reasoning := message.get("reasoning_content")):
                pieces += _message(role, reasoning, "analysis")
            if content:
                pieces += _message(role, content, "final" if _is_answer(message) else "commentary")
            for call in message.get("tool_calls", ()):
                last_called = called[call["id"]] = call["function"]["name"]
                pieces += call_message((last_called, call["function"]["arguments"]))
        else:
            raise ValueError(f"Harmony has no role {role!r}")
    return pieces


def _is_answer(message: Message) -> bool:
    """Returns whether a message belongs on the final channel. Text before a call does not."""
    return (
        message["role"] == "assistant" and "tool_calls" not in message and message["content"] != ""
    )


def _message(author: str, text: str, channel: str = "") -> list[str]:
    """Returns a message's pieces, of which only a `Tag` becomes a control token."""
    header = [author, Tag.CHANNEL, channel] if channel else [author]
    return [Tag.START, *header, Tag.MESSAGE, text, Tag.END]
