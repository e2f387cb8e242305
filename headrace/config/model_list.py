"""Divides the flags of a server with several models into each model's own flags.

A flag outside the `models` list belongs to the server, is a default for every model, or describes
the first model alone. Adding a model to a command line therefore leaves the first one as it was.
"""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import msgspec

from headrace.config.findings import Findings
from headrace.config.flag_specs import FlagSpec, option_name
from headrace.config.server_config import ServerConfig
from headrace.errors import StartupError

Flags = dict[str, Any]


def read_entries(value: object, findings: Findings) -> list[Flags]:
    """Returns each model's flags, from a list of names and mappings, or that list as JSON."""
    if isinstance(value, str):
        try:
            value = msgspec.json.decode(value)
        except (ValueError, RecursionError, msgspec.DecodeError):
            value = None
    if not isinstance(value, list | tuple) or not value:
        findings.problems.append(
            "models must be a list of one or more models, such as lines of `- model: NAME`"
        )
        return []
    entries = []
    for number, entry in enumerate(value, 1):
        if isinstance(entry, str | os.PathLike):
            entry = {"model": entry}
        if isinstance(entry, Mapping) and entry.get("model") is not None:
            entries.append({str(name).replace("-", "_"): it for name, it in entry.items()})
        else:
            findings.problems.append(f"entry {number} of models needs a line such as `model: NAME`")
    return entries


def inherit(outer: Flags, entry: Flags, is_first: bool, specs: Mapping[str, FlagSpec]) -> Flags:
    """Returns one model's flags: its entry's, and those outside the list that reach it."""
    reaching = {name: outer[name] for name in outer if is_first or specs[name].scope != "first"}
    return reaching | entry


def refuse_server_flags(entry: Flags, specs: Mapping[str, FlagSpec], findings: Findings) -> None:
    for name in entry:
        if name in specs and specs[name].scope == "server":
            findings.problems.append(
                f"{option_name(name)} belongs to the whole server; move it out of the models list"
            )


def check_names(configs: list[ServerConfig], findings: Findings) -> None:
    """Refuses a name that two models or their adapters have, as it could not pick a model."""
    owners: dict[str, int] = {}
    for index, config in enumerate(configs):
        for name in (*config.served_names, *config.lora_modules):
            if owners.setdefault(name, index) != index:
                findings.problems.append(
                    f"two models have the name {name!r}; give each its own served-model-name and "
                    "adapter names in the models list of --config"
                )


@contextmanager
def naming_model(label: str) -> Iterator[None]:
    """Puts a model's name before a start-up error from the block. A lone model has no label."""
    try:
        yield
    except StartupError as error:
        if not label:
            raise
        raise type(error)(f"{label}: {error}") from None
