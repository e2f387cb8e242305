"""Decides what happens to a request field that the server does not read, at any depth.

Such a field is ignored and logged once, unless it is known to change the answer. It is then refused
by name, except with the value that leaves its feature off. A null field counts as absent.
"""

import functools
import json
from collections.abc import Mapping
from typing import Any

from msgspec import inspect

from headrace.errors import InvalidRequestError
from headrace.frontend.inputs.log_once import log_each
from headrace.params import SamplingParams

MAX_OBJECTS = 2**16

# Each table maps a field's dotted path to the value that leaves its feature off. None means that
# only false or an empty value does, and `...` that no value does.

CHAT_FIELDS: Mapping[str, object] = {
    **dict.fromkeys(("enable_thinking", "reasoning", "reasoning_effort", "thinking"), ...),
    "add_generation_prompt": True,
    "add_special_tokens": False,
    "continue_final_message": False,
    "parallel_tool_calls": True,
}
"""The fields that would change a chat's prompt or reply, but mean nothing to a plain prompt."""

PROMPT_FIELDS: Mapping[str, object] = {
    **CHAT_FIELDS,
    "chat_template": None,
    "documents": None,
    "functions": None,
    "instructions": None,
    "media_io_kwargs": None,
    "safe_prompt": False,
    "system": None,
    "tools": None,
}
"""The fields that would change the prompt, on a route that does not apply them."""

GENERATION_FIELDS: Mapping[str, object] = {
    # Fields that another of this server's routes applies.
    **{
        name: getattr(SamplingParams(), name)
        for name in SamplingParams.__struct_fields__
        if name not in ("detokenize", "spaces_between_special_tokens")  # They change no reply.
    },
    **PROMPT_FIELDS,
    **dict.fromkeys(("max_completion_tokens", "max_output_tokens", "stop_sequences", "suffix")),
    **dict.fromkeys(("guided_choice", "guided_grammar", "guided_json", "guided_regex")),
    **dict.fromkeys(("output_config", "output_format", "text")),
    **dict.fromkeys(("previous_response_id", "prompt_embeds")),
    "best_of": 1,
    "function_call": None,
    "response_format": {"type": "text"},
    # OpenAI's and Anthropic's.
    **dict.fromkeys(("audio", "compaction", "container", "mcp_servers", "web_search_options")),
    "modalities": ["text"],
    "moderation": None,
    # vLLM's.
    **dict.fromkeys(("guided_whitespace_pattern", "logits_processors", "logprob_token_ids")),
    **dict.fromkeys(("previous_input_messages", "repetition_detection", "structural_tag")),
    **dict.fromkeys(("use_beam_search", "vllm_xargs", "watermarking")),
    "length_penalty": 1.0,
    "truncation_side": "left",
    # Those of llama.cpp, SGLang and Mistral.
    **dict.fromkeys(("ebnf", "grammar", "json_schema", "lora_path", "random_seed", "regex")),
    **dict.fromkeys(("custom_logit_processor", "no_stop_trim", "stop_regex")),
    **dict.fromkeys(("dry_multiplier", "dynatemp_range", "mirostat", "xtc_probability"), 0),
    **dict.fromkeys(("repeat_penalty", "typical_p"), 1.0),
    "n_predict": -1,
}
"""The fields that would change the reply, on a route that generates but does not apply them."""

_NESTED_FIELDS: Mapping[str, object] = {
    "input.tool_calls": None,
    "reasoning.enabled": ...,
    "reasoning.exclude": False,
    "reasoning.max_tokens": ...,
    "structured_outputs.disable_additional_properties": None,
    "structured_outputs.disable_any_whitespace": None,
    "structured_outputs.structural_tag": None,
    "structured_outputs.whitespace_pattern": None,
    "text.format.json_schema": None,
    "tools.function.input_schema": None,
    "tools.input_schema": None,
    "tools.parameters": None,
    "tools.tools.input_schema": None,
}
"""The fields inside objects that would change the reply, where the object does not apply them."""


def require_off(path: str, value: object, off: object) -> None:
    """Refuses an unsupported field, unless its value is `off`, which leaves its feature off."""
    if value == off or (off is None and (value is False or value in ("", [], {}))):
        return
    unless = "" if off in (None, ...) else f", unless it is {json.dumps(off)}"
    raise InvalidRequestError(f"{path} is not supported here{unless}", path.partition(".")[0])


def check_length(path: str, length: int) -> None:
    """Refuses more objects than can be read one by one without holding up other requests."""
    if length > MAX_OBJECTS:
        message = f"{path} may hold at most {MAX_OBJECTS} objects"
        raise InvalidRequestError(message, path.partition(".")[0])


def log_ignored(paths: list[str]) -> None:
    """Logs that these fields of one object have no effect."""
    log_each("ignoring the request field", paths)


def known_fields(value: Any, kind: Any, path: str) -> Any:
    """Returns a JSON value without the nulls and the fields that the structs in `kind` lack.

    `path` is the value's dotted path in the request, with no list indexes.
    """
    return _known_fields(value, _type_info(kind), path) if holds_structs(kind) else value


@functools.cache
def holds_structs(kind: Any) -> bool:
    """Returns whether a type is a struct, or a union or list with one inside."""
    return _holds_structs(_type_info(kind))


_type_info = functools.cache(inspect.type_info)


def _holds_structs(info: inspect.Type) -> bool:
    if isinstance(info, inspect.UnionType):
        return any(map(_holds_structs, info.types))
    if isinstance(info, inspect.ListType):
        return _holds_structs(info.item_type)
    return isinstance(info, inspect.StructType)


def _known_fields(value: Any, info: inspect.Type, path: str) -> Any:
    """Follows the type that matches the value. A value that none matches is returned unchanged."""
    if not isinstance(value, list | dict):
        return value
    for option in info.types if isinstance(info, inspect.UnionType) else (info,):
        if isinstance(value, list):
            if isinstance(option, inspect.ListType) and _holds_structs(option):
                check_length(path, len(value))
                return [_known_fields(item, option.item_type, path) for item in value]
        elif isinstance(option, inspect.StructType) and (
            option.tag_field is None or value.get(option.tag_field) in (None, option.tag)
        ):
            return _struct_fields(value, option, path)
    return value


def _struct_fields(value: dict[str, Any], struct: inspect.StructType, path: str) -> dict[str, Any]:
    types = {field.encode_name: field.type for field in struct.fields}
    known, ignored = {}, []
    for name, member in value.items():
        if member is None:
            continue
        member_path = f"{path}.{name}"
        if name in types:
            known[name] = _known_fields(member, types[name], member_path)
        elif name == struct.tag_field:
            known[name] = member
        elif member_path in _NESTED_FIELDS:
            require_off(member_path, member, _NESTED_FIELDS[member_path])
        else:
            ignored.append(member_path)
    log_ignored(ignored)
    return known
