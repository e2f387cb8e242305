"""Reads each flag's type, choices, range and help out of `ServerConfig`'s annotations.

The command line, the error messages and docs/flags.md all describe a flag through its `FlagSpec`,
so they cannot disagree.
"""

from collections.abc import Iterator
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import msgspec
from msgspec import Meta, Struct

from headrace.config.server_config import Flag, Group, Scope, ServerConfig


class FlagSpec(Struct, frozen=True):
    """Everything that one field of `ServerConfig` declares."""

    name: str
    flag: Flag
    default: Any
    value_type: type
    """The type of the value, without None. A flag with choices has `str`."""
    choices: tuple[str, ...]
    bounds: Meta
    """The range of a number. Its limits are None where the field sets none."""

    @property
    def option(self) -> str:
        """The flag as the command line spells it, such as `--max-model-len`."""
        return option_name(self.name)

    @property
    def scope(self) -> Scope:
        return "server" if self.flag.group is Group.NETWORK else self.flag.scope

    @property
    def spellings(self) -> list[str]:
        """The ways to write the flag that the help and the docs show."""
        if self.name == "model":
            return ["MODEL", self.option]
        if self.name in ("enable_prefix_caching", "enable_sleep_mode"):
            return [self.option, option_name(f"no_{self.name}")]
        return [self.option, self.flag.short] if self.flag.short else [self.option]

    @property
    def default_text(self) -> str:
        """The default as a Markdown phrase."""
        if self.flag.default:
            return self.flag.default
        if self.flag.envvars:
            variables = ", or else ".join(f"`${name}`" for name in self.flag.envvars)
            return f"{variables}, which `launch` does not read"
        if self.value_type is bool:
            return "on" if self.default else "off"
        return "none" if self.default in (None, {}, []) else f"`{self.default}`"

    @property
    def accepts(self) -> str | None:
        """The valid values as a Markdown phrase, or None for a switch or for free text."""
        if self.flag.accepts:
            return self.flag.accepts
        if self.choices:
            *others, last = map(self._with_aliases, self.choices)
            return f"{', '.join(others)} or {last}" if others else last
        if self.value_type in (int, float):
            noun = "an integer" if self.value_type is int else "a number"
            return f"{noun} {_describe_range(self.bounds)}".rstrip()
        return None

    def _with_aliases(self, choice: str) -> str:
        aliases = ", ".join(f"`{alias}`" for alias, meant in self.flag.aliases if meant == choice)
        return f"`{choice}` ({aliases})" if aliases else f"`{choice}`"


def flag_specs() -> dict[str, FlagSpec]:
    """Returns every flag by its field's name, in the order of the fields."""
    defaults = ServerConfig()
    specs = {}
    for field in msgspec.structs.fields(ServerConfig):
        parts = list(_flatten(field.type))
        [flag] = [part for part in parts if isinstance(part, Flag)]
        specs[field.name] = FlagSpec(
            name=field.name,
            flag=flag,
            default=getattr(defaults, field.name),
            value_type=next((part for part in parts if isinstance(part, type)), str),
            choices=tuple(part for part in parts if isinstance(part, str)),
            bounds=next((part for part in parts if isinstance(part, Meta)), Meta()),
        )
    return specs


def option_name(field_name: str) -> str:
    return "--" + field_name.replace("_", "-")


def plain_text(markdown: str) -> str:
    """Returns a flag's Markdown text as a terminal should show it."""
    return markdown.replace("`", "")


def _flatten(annotation: Any) -> Iterator[Any]:
    """Yields the classes, literal values and metadata that an annotation is built from."""
    origin = get_origin(annotation)
    if origin in (Annotated, Literal, Union, UnionType):
        for argument in get_args(annotation):
            yield from _flatten(argument)
    elif annotation is not NoneType:
        yield origin or annotation  # The origin of `dict[str, Any]` is `dict`.


def _describe_range(bounds: Meta) -> str:
    if bounds.ge is not None and bounds.le is not None:
        return f"from {bounds.ge} to {bounds.le}"
    limits = {
        "above": bounds.gt,
        "of at least": bounds.ge,
        "below": bounds.lt,
        "at most": bounds.le,
    }
    return " and ".join(f"{words} {limit}" for words, limit in limits.items() if limit is not None)
