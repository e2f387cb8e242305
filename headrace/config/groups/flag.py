"""Defines `Flag`, which describes a field of `ServerConfig`, and the types that fields share."""

from enum import StrEnum
from typing import Annotated, Literal

from msgspec import Meta, Struct

Name = Annotated[str, Meta(min_length=1)]
Positive = Annotated[int, Meta(ge=1)]
Scope = Literal["server", "all", "first"]


class Group(StrEnum):
    """The headings under which `--help` and docs/flags.md list the flags, in this order."""

    MODEL = "Model and device"
    NETWORK = "Network and access"
    MEMORY = "Memory and batching"
    REPLIES = "Chat and replies"
    IMAGES = "Images"
    LORA = "LoRA adapters"
    SPECULATION = "Speculative decoding"
    TRAINING = "Training"
    RELIABILITY = "Reliability"
    PARALLELISM = "Parallelism"
    MODELS = "Several models"


class Flag(Struct, frozen=True):
    """Describes a field of `ServerConfig` to users. Each text may hold Markdown `code`."""

    group: Group
    help: str
    default: str | None = None
    """The default in words, for a flag whose default value does not explain itself."""
    accepts: str | None = None
    """The valid values in words, for a flag whose type and range do not tell them."""
    docs: str | None = None
    """The page in docs/ that says more, with an optional anchor."""
    aliases: tuple[tuple[str | int, str | None], ...] = ()
    """Other spellings of some values, as (alias, value) pairs."""
    advice: str | None = None
    """Text that the error for a bad value gives after the flag's accepted values."""
    short: str | None = None
    """A short form of the flag, such as `-tp`."""
    envvars: tuple[str, ...] = ()
    """The variables that stand in for the flag, of which the first wins. `launch` ignores them."""
    metavar: str | None = None
    """What stands for the value in `--help`."""
    several: bool = False
    """Whether several values may follow the flag on the command line."""
    secret: bool = False
    """Whether the value must stay out of messages."""
    scope: Scope = "first"
    """With several models, whether the flag belongs to the server, is a default for all models,
    or reaches only the first. Every flag in the network's group belongs to the server.
    """
