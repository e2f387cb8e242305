"""Describes tools in the TypeScript-like notation that gpt-oss was trained on.

The text is that of OpenAI's `openai-harmony` library, including where that says little: a schema
with neither `type` nor `oneOf`, such as a `$ref`, is `any`. A keyword of the wrong type is skipped.
A function whose schema has no properties takes `()`, as OpenAI's guide and the template have it.
"""

import json
from typing import Any, TypeVar

T = TypeVar("T")
_SCALARS = {"string": "string", "number": "number", "integer": "number", "boolean": "boolean"}


def declare_functions(functions: list[dict[str, Any]]) -> str:
    """Returns the namespace of these functions, which are as `tool_declaration` gives them."""
    lines = ["## functions\n", "namespace functions {\n"]
    for function in functions:
        description = function.get("description", "").replace("\r\n", "\n")
        if description:
            lines += [f"// {line}" for line in description.removesuffix("\n").split("\n")]
        schema = {"type": "object"} | function["parameters"]
        has_arguments = schema.get("properties") or schema.get("oneOf")
        arguments = f"_: {_type(schema, '')}" if has_arguments else ""
        lines.append(f"type {function['name']} = ({arguments}) => any;\n")
    return "\n".join([*lines, "} // namespace functions"])


def _type(schema: object, indent: str) -> str:
    """Returns a schema's type. `indent` begins each of its lines after the first."""
    if (variants := _get(schema, "oneOf", list)) is not None:
        return "".join(
            _variant(each, _get(each, "description", str), indent, json_enums=True)
            for each in variants
        )
    if names := _strings(schema, "type"):
        return " | ".join("number" if name == "integer" else name for name in names)
    kind = _get(schema, "type", str)
    if kind == "object":
        required = set(_strings(schema, "required"))
        members = [
            _property(key if key in required else f"{key}?", each, indent)
            for key, each in (_get(schema, "properties", dict) or {}).items()
        ]
        heading = _comment(_get(schema, "description", str), indent)
        return f"{heading}{{\n{''.join(members)}{indent}}}"
    if kind == "array":
        items = _get(schema, "items", object)
        return "Array<any>" if items is None else f"{_type(items, indent)}[]"
    if kind == "string" and (choices := _strings(schema, "enum")):
        return " | ".join(f'"{choice}"' for choice in choices)
    return _SCALARS.get(kind or "", "any")


def _property(name: str, schema: object, indent: str) -> str:
    """Returns the lines that declare one property of an object."""
    title, description = _get(schema, "title", str), _get(schema, "description", str)
    heading = "" if title is None else f"{indent}// {title}\n{indent}//\n"
    examples = ""
    if _get(schema, "examples", list):
        lines = ["Examples:", *(f'- "{each}"' for each in _strings(schema, "examples"))]
        examples = "".join(_comment(line, indent) for line in lines)
    default = _default(schema, json_enums=False)
    if (variants := _get(schema, "oneOf", list)) is None:
        declared = f"{indent}{name}: {_nullable_type(schema, indent + '    ')},"
        remark = "" if default is None else f" // {default}"
        return f"{heading}{_comment(description, indent)}{examples}{declared}{remark}\n"
    # A description that the property shares with a variant is given once at most.
    notes = [_get(each, "description", str) for each in variants]
    above = None if notes[:1] == [description] else description
    text = f"{heading}{examples}{_comment(above, indent)}{_comment(default, indent)}{indent}{name}:"
    for index, (variant, note) in enumerate(zip(variants, notes, strict=True)):
        hidden = note == description or (index == 0 and above is not None)
        text += _variant(variant, None if hidden else note, indent, json_enums=False)
    return f"{text}\n{indent},\n"


def _variant(schema: object, note: str | None, indent: str, *, json_enums: bool) -> str:
    """Returns a line break, and one alternative of a `oneOf`."""
    remarks = [each for each in (note, _default(schema, json_enums=json_enums)) if each is not None]
    remark = f" // {' '.join(remarks)}" if remarks else ""
    return f"\n{indent} | {_nullable_type(schema, indent + '   ')}{remark}"


def _nullable_type(schema: object, indent: str) -> str:
    text = _type(schema, indent)
    return f"{text} | null" if _get(schema, "nullable", bool) and "null" not in text else text


def _default(schema: object, *, json_enums: bool) -> str | None:
    """Returns the remark on a schema's default. An enum's string is bare, unless `json_enums`."""
    if not isinstance(schema, dict) or "default" not in schema:
        return None
    value, is_enum = schema["default"], bool(_get(schema, "enum", list))
    if isinstance(value, str) and not (is_enum and json_enums):
        return f"default: {value}" if is_enum else f'default: "{value}"'
    return f"default: {json.dumps(value, ensure_ascii=False, separators=(',', ':'))}"


def _comment(text: str | None, indent: str) -> str:
    return "" if text is None else f"{indent}// {text}\n"


def _get(schema: object, keyword: str, kind: type[T]) -> T | None:
    """Returns a keyword's value, or None unless the schema has one of this type."""
    value = schema.get(keyword) if isinstance(schema, dict) else None
    return value if isinstance(value, kind) else None


def _strings(schema: object, keyword: str) -> list[str]:
    """Returns the strings in a keyword's list."""
    return [each for each in _get(schema, keyword, list) or () if isinstance(each, str)]
