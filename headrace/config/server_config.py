"""Defines `ServerConfig`, which has a field for every flag of `headrace serve` and `launch`.

A field's type gives the flag's choices, its `Meta` gives the range, and its `Flag` gives the help.
The command line, the error messages and docs/flags.md are generated from these. To add a flag, add
a field to its group in `groups/`, and run scripts/write_flags_page.py.
"""

from typing import Annotated

from msgspec import field

from headrace.config.groups.flag import Flag, Group, Positive, Scope
from headrace.config.groups.model import DEFAULT_MODEL, Dtype, Rounding
from headrace.config.groups.network import KEY_VARIABLE, KEY_VARIABLES
from headrace.config.groups.processes import ProcessFlags
from headrace.config.groups.replies import LogprobsMode

__all__ = [
    "DEFAULT_MODEL",
    "KEY_VARIABLE",
    "KEY_VARIABLES",
    "Dtype",
    "Flag",
    "Group",
    "LogprobsMode",
    "Positive",
    "Rounding",
    "Scope",
    "ServerConfig",
]


class ServerConfig(ProcessFlags, frozen=True, kw_only=True):
    """The server's flags, which the launcher sends to every process.

    None usually leaves the choice of a value to the process that knows the model and the device.
    """

    models: Annotated[
        list["ServerConfig"],
        Flag(
            Group.MODELS,
            "Several models, each with its own flags, in place of `MODEL`. It is usually a list "
            "in the `--config` file.",
            accepts="a JSON list of names, or of objects with a `model` and its flags",
            metavar="JSON",
            docs="several-models.md",
            scope="server",
        ),
    ] = field(default_factory=list)

    @property
    def each_model(self) -> list["ServerConfig"]:
        """Each model's complete flags. Only the launcher sees a config that has `models`."""
        return self.models or [self]
