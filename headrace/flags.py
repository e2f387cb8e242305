"""Turns given flags into a ServerConfig. A flag that is unknown or out of range is named."""

import difflib
import os
from collections.abc import Mapping
from typing import Any, get_args

import msgspec

from headrace.addresses import socket_address
from headrace.config import ReasoningParser, ServerConfig, ToolCallParser
from headrace.errors import StartupError

_DTYPE_ALIASES = {"half": "float16", "float": "float32"}
_CHOICES = {
    "device": "auto, cpu, cuda or cuda:N",
    "dtype": "auto, bfloat16, float16 (half) or float32 (float)",
    "quantization": "int8",
    "logprobs_mode": "raw_logprobs or processed_logprobs",
    "default_chat_template_kwargs": "a JSON object",
    "tool_call_parser": f"one of {', '.join(get_args(ToolCallParser))}",
    "enable_auto_tool_choice": "true, or leave it out; a request's tool_choice decides",
    "reasoning_parser": f"one of {', '.join(get_args(ReasoningParser))}",
}


def parse_flags(flags: Mapping[str, Any]) -> ServerConfig:
    return ServerConfig(**{name: _parse(name, value) for name, value in flags.items()})


def _parse(name: str, value: Any) -> Any:
    known = ServerConfig.__struct_fields__
    if name not in known:
        hints = [f"; did you mean {near}?" for near in difflib.get_close_matches(name, known, 1)]
        raise StartupError(f"there is no flag {name}{''.join(hints)}")
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if name == "dtype" and isinstance(value, str):
        value = _DTYPE_ALIASES.get(value, value)
    try:
        if name == "default_chat_template_kwargs" and isinstance(value, str):
            value = msgspec.json.decode(value)
        value = getattr(msgspec.convert({name: value}, ServerConfig), name)
        msgspec.msgpack.encode(value)  # Refuses lone surrogates, and integers over 64 bits.
        if name == "enable_auto_tool_choice" and not value:
            raise ValueError("it is always on")
        if value == "":
            raise ValueError("it is empty")
        return socket_address(value) if name == "socket" and value else value
    except (msgspec.DecodeError, TypeError, ValueError, OverflowError) as error:
        reason = f"give {_CHOICES[name]}" if name in _CHOICES else str(error).split(" - at `$")[0]
        raise StartupError(f"{spell(name)} cannot be {value!r}: {reason}") from None


def spell(name: str) -> str:
    """A flag as both `launch` and the command line write it."""
    return f"{name} (--{name.replace('_', '-')})" if "_" in name else f"--{name}"
