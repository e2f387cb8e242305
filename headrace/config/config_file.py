"""Reads the YAML file that `--config` names, which maps flags to their values.

A flag's value stays the text that was typed, as it would be on the command line. Otherwise YAML
would turn a key such as 0123 or a name such as 1.10 into another number.
"""

import re
from pathlib import Path
from typing import Any

import yaml

from headrace.config.findings import Findings


def read_config_file(path: str, findings: Findings) -> dict[str, Any]:
    """Returns the value of each key. If the file cannot be read, that is added to `findings`."""
    try:
        # Given a file and not text, the parser quotes no line, which might hold a secret.
        with Path(path).expanduser().open("rb") as file:
            return _read_mapping(yaml.SafeLoader(file))
    except (OSError, ValueError, RecursionError, yaml.YAMLError) as error:
        # It does quote a value that starts with * or !, as a generated key may.
        cause = re.sub(r"(alias|handle) '.*'", r"\1; put the value in quotes", str(error))
        findings.problems.append(f"cannot read --config {path}: {' '.join(cause.split())}")
        return {}


def _read_mapping(loader: Any) -> dict[str, Any]:
    root = loader.get_single_node()
    if not isinstance(root, yaml.MappingNode):
        raise ValueError("it must have lines such as `port: 8000`")
    return _read_flags(loader, root, "models")


def _read_flags(loader: Any, mapping: Any, only_once: str) -> dict[str, Any]:
    """Reads the whole file's flags or one model's. A repeat of `only_once` would drop a model."""
    repeats = [key for key, _ in mapping.value if key.value == only_once][1:]
    if repeats:
        raise ValueError(
            f"line {repeats[0].start_mark.line + 1} repeats `{only_once}`; give one models list, "
            "and start each model in it with a dash"
        )
    loader.flatten_mapping(mapping)  # This expands `<<`.
    flags = {}
    for key, node in mapping.value:
        is_list = str(key.value).lstrip("-") == "models" and isinstance(node, yaml.SequenceNode)
        flags[str(key.value)] = (_read_models if is_list else _read_value)(loader, node)
    return flags


def _read_models(loader: Any, node: Any) -> list[Any]:
    return [
        _read_flags(loader, entry, "model")
        if isinstance(entry, yaml.MappingNode)
        else _read_value(loader, entry)
        for entry in node.value
    ]


def _read_value(loader: Any, node: Any) -> Any:
    if isinstance(node, yaml.SequenceNode):
        return [_read_value(loader, item) for item in node.value]
    if isinstance(node, yaml.MappingNode):  # This stands for a JSON object, so types matter.
        return loader.construct_object(node, deep=True)
    return None if node.tag.endswith(":null") else node.value
