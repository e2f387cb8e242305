"""Writes a chat as a Harmony prompt, in place of the checkpoint's chat template.

The prompt is the one that OpenAI's `openai-harmony` library renders. The checkpoint's template
differs from it: it drops the descriptions of nested parameters, puts quotes around a tool's result,
and fails on a tool without a description and on a call that has both reasoning and text.
"""

from datetime import date
from typing import Any

import tokenizers

from headrace.frontend.chat.messages import Message, join_text
from headrace.frontend.formats.harmony.calls import call_message
from headrace.frontend.formats.harmony.tags import Tag
from headrace.frontend.formats.harmony.typescript import declare_functions

IDENTITY = "You are ChatGPT, a large language model trained by OpenAI."
# The model knows three levels of reasoning. This is the nearest to each effort.
_LEVELS = {
    **dict.fromkeys(("none", "minimal", "low"), "low"),
    "medium": "medium",
    **dict.fromkeys(("high", "xhigh", "max"), "high"),
}


def apply_harmony(
    backend: tokenizers.Tokenizer,
    messages: list[Message],
    *,
    tokenize: bool,
    add_generation_prompt: bool,
    continue_final_message: bool = False,
    tools: list[dict[str, Any]] | None = None,
    **variables: Any,
) -> str | list[int]:
    """Does what transformers' `apply_chat_template` does. Raises `ValueError` on bad input."""
    pieces = _message("system", _system_text(bool(tools), variables))
    instructions = ""
    if messages[0]["role"] in ("system", "developer"):
        instructions, messages = messages[0]["content"], messages[1:]
    pieces += _developer_message(instructions, tools)
    pieces += _history(messages, continue_final_message)
    if continue_final_message:
        # An answer that has not begun is left to the model, which may then think first.
        is_begun = not messages or messages[-1]["role"] != "assistant" or messages[-1]["content"]
        pieces = pieces[:-1] if is_begun else [*pieces, Tag.START, "assistant"]
    elif add_generation_prompt:
        pieces += Tag.START, "assistant"
    return _encode(backend, pieces) if tokenize else "".join(pieces)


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
    return (
        message["role"] == "assistant" and "tool_calls" not in message and message["content"] != ""
    )


def _message(author: str, text: str, channel: str = "") -> list[str]:
    header = [author, Tag.CHANNEL, channel] if channel else [author]
    return [Tag.START, *header, Tag.MESSAGE, text, Tag.END]


def _encode(backend: tokenizers.Tokenizer, pieces: list[str]) -> list[int]:
    """Encodes each `Tag` as its token, and the rest as plain text even where it spells a tag."""
    texts = [piece for piece in pieces if not isinstance(piece, Tag)]
    previous, backend.encode_special_tokens = backend.encode_special_tokens, True
    try:
        encodings = iter(backend.encode_batch_fast(texts, add_special_tokens=False))
    finally:
        backend.encode_special_tokens = previous
    tags = {tag: [backend.token_to_id(tag)] for tag in Tag}
    tokens: list[int] = []
    for piece in pieces:
        tokens += tags[piece] if isinstance(piece, Tag) else next(encodings).ids
    return tokens
