"""Validates the flags of `headrace serve` and `launch`, and builds a `ServerConfig` from them.

One `StartupError` names every flag that is unknown, refused or has a bad value, and says what each
accepts. A config that passes can always be encoded and sent to the other processes.
"""

import difflib
import logging
import os
from collections.abc import Mapping
from typing import Any

import msgspec

from headrace.config.addresses import socket_address
from headrace.config.findings import Findings
from headrace.config.flag_specs import FlagSpec, flag_specs, option_name, plain_text
from headrace.config.model_list import check_names, inherit, read_entries, refuse_server_flags
from headrace.config.server_config import ServerConfig
from headrace.config.sizes import parse_size
from headrace.config.vllm.table import FLAG_RULES
from headrace.config.vllm.translation import translate_flags
from headrace.errors import StartupError

logger = logging.getLogger(__name__)


class _LoraModule(msgspec.Struct, forbid_unknown_fields=True):
    """vLLM's JSON form of one `--lora-modules` value."""

    name: str
    path: str
    base_model_name: str | None = None


def parse_flags(flags: Mapping[str, Any], findings: Findings | None = None) -> ServerConfig:
    """Returns the config for `flags`, whose keys are `ServerConfig`'s fields or vLLM's flags.

    `findings` holds what the caller has already found, which is reported with the rest.
    """
    findings = findings or Findings()
    specs = flag_specs()
    if flags.get("models") is None:
        outer = {name: flags[name] for name in flags if name != "models"}
        config = ServerConfig(**_parse_values(outer, specs, findings))
    else:
        config = _parse_models(flags, specs, findings)
    if any(each.model in config.api_keys for each in config.each_model):  # Anyone could guess it.
        findings.problems.append(f"the model's name cannot be a key of {flag_name('api_key')}")
    findings.report()
    return config


def _parse_models(
    flags: Mapping[str, Any], specs: dict[str, FlagSpec], findings: Findings
) -> ServerConfig:
    """Returns the config for flags with a `models` list, or that model's if it has only one."""
    outer = dict(flags)
    entries = read_entries(outer.pop("models"), findings)
    if "model" in outer:
        findings.problems.append("name the models either in the models list or outside it")
    if entries:
        outer["model"] = entries[0]["model"]
    outer = _parse_values(outer, specs, findings)
    configs: list[ServerConfig] = []
    first_only = [name for name in outer if specs[name].scope == "first" and name != "model"]
    for entry in entries:
        own = Findings(ignored=findings.ignored)
        refuse_server_flags(translate_flags(entry, Findings()), specs, own)
        entry.pop("models", None)
        values = _parse_values(entry, specs, own)
        findings.problems += (f"for {entry['model']}, {problem}" for problem in own.problems)
        findings.unreadable |= own.unreadable
        configs.append(ServerConfig(**inherit(outer, values, not configs, specs)))
    if len(configs) < 2:
        return configs[0] if configs else ServerConfig()
    check_names(configs, findings)
    if first_only and not findings.problems:
        logger.info(
            "only the first model, %s, gets %s; a models list in --config gives each its own flags",
            configs[0].served_names[0],
            ", ".join(map(option_name, first_only)),
        )
    return ServerConfig(**outer, models=configs)


def _parse_values(
    flags: Mapping[str, Any], specs: dict[str, FlagSpec], findings: Findings
) -> dict[str, Any]:
    """Returns the fields of `ServerConfig` that the valid flags set."""
    values = {}
    for name, value in translate_flags(flags, findings).items():
        if name not in specs:
            similar = difflib.get_close_matches(name, [*specs, *FLAG_RULES], n=1)
            hint = f"; did you mean {similar[0]}?" if similar else ""
            findings.problems.append(f"there is no flag {name}{hint}")
            continue
        try:
            values[name] = _parse_value(specs[name], value)
        except StartupError as error:
            findings.problems.append(str(error))
            findings.unreadable |= isinstance(value, str) and specs[name].value_type in (int, float)
    return values


def flag_name(name: str) -> str:
    """Returns a flag's name for a message, spelled for both `launch` and the command line."""
    return f"{name} ({option_name(name)})" if "_" in name else option_name(name)


def _parse_value(spec: FlagSpec, value: Any) -> Any:
    """Returns one flag's value in the form that `ServerConfig` holds, or raises StartupError."""
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    try:
        return _convert(spec, value)
    except OverflowError:
        reason = "an integer does not fit in 64 bits"
    except (msgspec.DecodeError, RecursionError, TypeError, ValueError) as error:
        # msgspec ends its message with the field's path, which would only repeat the flag's name.
        cause = str(error).partition(" - at `$")[0]
        reason = f"give {plain_text(spec.accepts)}" if spec.accepts else cause
    if spec.flag.advice:
        reason += f". {spec.flag.advice}"
    shown = "that" if spec.flag.secret else repr(value)
    raise StartupError(f"{flag_name(spec.name)} cannot be {shown}: {reason}")


def _convert(spec: FlagSpec, value: Any) -> Any:
    """Expands the value's other spellings, then checks it against its field's type and range."""
    if spec.name == "lora_modules":
        value = _parse_lora_modules(value)
    elif isinstance(value, str) and spec.value_type in (dict, list):
        value = msgspec.json.decode(value)
    elif isinstance(value, str | int):
        value = dict(spec.flag.aliases).get(value, value)
    if isinstance(value, str) and spec.value_type is int and (size := parse_size(value)):
        value = size

    value = getattr(msgspec.convert({spec.name: value}, ServerConfig), spec.name)
    msgspec.msgpack.encode(value)  # Refuses lone surrogates, and integers over 64 bits.
    if value == "":
        raise ValueError("it is empty")
    if spec.name == "enable_auto_tool_choice" and not value:
        raise ValueError("give true, or leave it out; a request's tool_choice decides")
    if spec.name == "socket" and value is not None:
        return socket_address(value)
    return value


def _parse_lora_modules(value: Any) -> dict[str, str]:
    """Returns each adapter's path by its name, from a mapping, one entry or a list of entries."""
    if isinstance(value, Mapping):
        return {name: os.fspath(path) for name, path in value.items()}
    entries = [value] if isinstance(value, str) else list(value or ())
    paths = dict(map(_parse_lora_entry, entries))
    if len(paths) < len(entries):
        raise ValueError("a name comes twice")
    return paths


def _parse_lora_entry(entry: object) -> tuple[str, str]:
    """Returns the name and the path in `NAME=PATH`, or in vLLM's JSON form as text or a dict."""
    if isinstance(entry, str) and not entry.startswith("{"):
        name, path = entry.split("=", 1)
        return name, path
    fields = msgspec.json.decode(entry) if isinstance(entry, str) else entry
    module = msgspec.convert(fields, _LoraModule)
    return module.name, module.path
