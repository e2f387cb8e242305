"""Reads the arguments of `headrace serve`, which are written as those of `vllm serve`.

A flag on the command line comes before the same flag in the `--config` file, and that comes before
an environment variable. Reading goes on after a mistake, so that one error names all of them.
"""

import logging
import os
import re
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec

from headrace.config.config_file import read_config_file
from headrace.config.findings import Findings
from headrace.config.flag_specs import FlagSpec, option_name
from headrace.config.flags import parse_flags
from headrace.config.options import CONFIG, Option, Options
from headrace.config.server_config import KEY_VARIABLES, ServerConfig
from headrace.config.sizes import parse_size
from headrace.config.vllm.translation import translate_variables
from headrace.errors import StartupError

logger = logging.getLogger(__name__)

_ON, _OFF = ("true", "yes", "on"), ("false", "no", "off")


class _Setting(NamedTuple):
    """One use of a flag."""

    name: str
    keys: list[str]
    """The dotted keys after the flag's name, as in `--hf-overrides.rope_scaling.factor`."""
    value: Any


def parse_command_line(words: Sequence[str], environ: Mapping[str, str]) -> ServerConfig:
    """Returns the config for the words after `headrace serve`, or raises StartupError."""
    options, findings = Options(), Findings()
    settings, models = _read_words(words, options, findings)
    flags = _combine(settings)
    if sum(setting.name == CONFIG for setting in settings) > 1:
        findings.problems.append("there can be only one --config file")
    if (path := flags.pop(CONFIG, None)) is not None:
        lines = read_config_file(str(path), findings)
        flags = _combine(_read_lines(lines, str(path), options, findings)) | flags
    if models and flags.get("models") is not None:
        findings.problems.append("name the models either in the models list or outside it")
    elif len(models) > 1:
        if any(setting.name == "model" for setting in settings):
            findings.problems.append("--model cannot go with several models")
        flags.pop("model", None)
        flags["models"] = models
    elif models:
        if any(setting.name == "model" and setting.value != models[0] for setting in settings):
            findings.problems.append("MODEL and --model name different models")
        flags["model"] = models[0]
    elif flags.keys().isdisjoint(("model", "models")):
        _take_model_from_list(settings, flags, options, findings)
    elif _later_keys(settings) and all(setting.name != "model" for setting in settings):
        logger.warning(
            "warning: every word after --api-key is a key, and the model is the one in --config"
        )
    if any(map(_may_be_model, _later_keys(settings))):
        logger.warning(
            "warning: a word after --api-key looks like a model, but is one more key; name all "
            "the models before the flags"
        )
    findings.unreadable = bool(findings.problems)

    for name, spec in options.specs.items():
        if name in flags:
            flags[name] = _from_text(spec, flags[name])
        elif value := next(filter(None, map(environ.get, spec.flag.envvars)), None):
            flags[name] = value
    if "api_key" not in flags and (empty := [name for name in KEY_VARIABLES if name in environ]):
        logger.warning("warning: %s is empty, so the server needs no API key", empty[0])
    return parse_flags(translate_variables(environ, flags, findings) | flags, findings)


def _read_words(
    words: Sequence[str], options: Options, findings: Findings
) -> tuple[list[_Setting], list[str]]:
    """Returns each use of a flag, and the words that belong to no flag."""
    settings: list[_Setting] = []
    models: list[str] = []
    rest = deque(words)
    runs = 0  # Of such words that stand together.
    before = ""  # The flag that the last run follows.
    while rest:
        word = rest.popleft()
        if word == "--":
            runs += bool(rest)
            models += rest
            break
        if word.isspace():  # The shell has then dropped the lines after it, with their flags.
            findings.problems.append("one argument is blank; check for a space after a backslash")
            continue
        if not _is_option(word):
            runs += 1
            before = settings[-1].name if settings else ""
            models.append(word)
            while rest and not (_is_option(rest[0]) or rest[0].isspace()):
                models.append(rest.popleft())
            continue
        if word.startswith("-O") and word[2:3].isalnum():  # vLLM takes -O3 for -O 3.
            word = f"-O={word[2:]}"
        spelling, equals, attached = word.partition("=")
        spelling, *keys = spelling.split(".")
        try:
            option = options.find(spelling)
            value = _take_value(option, attached if equals else None, rest, options)
        except StartupError as error:
            findings.problems.append(str(error))
            while rest and not _is_option(rest[0]):
                rest.popleft()  # These would be its values, and are not the model.
        else:
            settings.append(_Setting(option.name, keys, value))
    # A stray value, which may be a secret, must not be looked up as a model.
    after_secret = before in options.specs and options.specs[before].flag.secret
    if len(models) > 1 and (runs > 1 or after_secret or any(map(_is_no_model, models))):
        findings.problems.append(
            f"{len(models)} words belong to no flag; to serve several models, name them together "
            "before the flags"
        )
    return settings, models


def _is_no_model(word: str) -> bool:
    """Whether a word is a flag that came after `--`, or a value that was meant for a switch."""
    return _is_option(word) or word.lower() in (*_ON, *_OFF)


def _take_value(option: Option, attached: str | None, rest: deque[str], options: Options) -> Any:
    """Returns an option's value: what is `attached` with `=`, or words that it takes off `rest`."""
    flag = option_name(option.name)
    if option.takes == "nothing":
        if attached is not None:
            off = option_name(f"no_{option.name}")
            raise StartupError(f"{flag} takes no value; write {flag} or {off}")
        return option.switches_on
    if attached is None and (not rest or _names_a_flag(rest[0], options)):
        if option.name == "hf_token":  # Alone, it asks for the saved token, which is the default.
            return None
        raise StartupError(f"{flag} needs a value")
    values = [rest.popleft() if attached is None else attached]
    if option.takes == "one":
        return values[0]

    def continues(word: str) -> bool:
        if option.name == "lora_modules":  # An adapter can be told from a model.
            return "=" in word or word.startswith("{")
        return attached is None and not word.isspace()

    while rest and not _is_option(rest[0]) and continues(rest[0]):
        values.append(rest.popleft())
    return values


def _is_option(word: str) -> bool:
    """Whether a word starts with a dash, and is not a negative number.

    A pasted flag may have a space in front, or a typographic dash. It is then refused as unknown,
    where it would otherwise become one more value of the flag before it.
    """
    return bool(re.match(r"\s*[-\u2010-\u2015\u2212](?!\d)", word))


def _names_a_flag(word: str, options: Options) -> bool:
    """Whether a word is a known flag. Any other may be a value, even with a dash in front."""
    with suppress(StartupError):
        return _is_option(word) and bool(options.find(word.partition("=")[0].partition(".")[0]))
    return False


def _read_lines(
    lines: dict[str, Any], place: str, options: Options, findings: Findings
) -> list[_Setting]:
    """Returns the settings of a `--config` file, or of one entry of its models list."""
    settings = []
    for key, value in lines.items():
        spelling, *keys = key.split(".")
        try:
            option = options.find(f"--{spelling.lstrip('-')}")
            if option.name == CONFIG:
                raise StartupError("it cannot name another --config")
            if option.name == "models" and isinstance(value, list):
                value = [_read_entry(entry, place, options, findings) for entry in value]
            # A value that is left empty, as by a template, must not open the server.
            if value is not None or option.name.startswith(("api_key", "ssl_")):
                settings.append(_Setting(option.name, keys, _file_value(option, value)))
        except StartupError as error:
            findings.problems.append(f"in {place}, {error}")
    return settings


def _read_entry(entry: Any, place: str, options: Options, findings: Findings) -> Any:
    if not isinstance(entry, dict):
        return entry
    lines = {str(key): value for key, value in entry.items()}
    flags = _combine(_read_lines(lines, f"the models of {place}", options, findings))
    specs = options.specs
    return {
        name: _from_text(specs[name], it) if name in specs else it for name, it in flags.items()
    }


def _file_value(option: Option, value: Any) -> Any:
    """Returns a value of the `--config` file as `_take_value` would have returned it."""
    flag = option_name(option.name)
    if value is None:
        raise StartupError(f"{flag} needs a value")
    if option.takes == "nothing":
        if (word := str(value).lower()) not in (*_ON, *_OFF):
            raise StartupError(f"{flag} cannot be {value!r}: give true or false")
        return (word in _ON) == option.switches_on
    return [value] if option.takes == "several" and isinstance(value, str) else value


def _combine(settings: list[_Setting]) -> dict[str, Any]:
    """Returns each flag's last value. As in vLLM, its dotted keys replace a whole JSON value."""
    flags: dict[str, Any] = {}
    objects: dict[str, dict[str, Any]] = {}
    for name, keys, value in settings:
        if keys:
            _set_key(objects.setdefault(name, {}), keys, value)
        elif name == "lora_modules" and isinstance(flags.get(name), list):
            flags[name] = [*flags[name], *value]
        else:
            flags[name] = value
    return flags | objects


def _set_key(target: dict[str, Any], keys: list[str], value: Any) -> None:
    """Sets a nested key to `value`, read as JSON if it is that. A final + adds to a list."""
    *parents, last = keys
    for key in parents:
        if not isinstance(target.get(key), dict):
            target[key] = {}
        target = target[key]
    if last.endswith("+"):
        earlier = target.get(last[:-1])
        target[last[:-1]] = (earlier if isinstance(earlier, list) else []) + str(value).split(",")
        return
    if isinstance(value, str):
        with suppress(ValueError, RecursionError, msgspec.DecodeError):
            value = msgspec.json.decode(value) if (size := parse_size(value)) is None else size
    target[last] = value


def _take_model_from_list(
    settings: list[_Setting], flags: dict[str, Any], options: Options, findings: Findings
) -> None:
    """With no other model, reads `--api-key KEY MODEL` as one key and then the model."""
    lists = [
        (name, values)
        for name, _, values in settings
        if isinstance(values, list) and len(values) > 1 and name != "lora_modules"
    ]
    match lists:
        case [(name, [_, model] as values)] if name in options.specs:
            flags["model"] = model
            values.pop()
        case [(name, _), *_]:
            findings.problems.append(
                f"{option_name(name)} has several values, and the last may be the model; "
                "put the model first"
            )


def _later_keys(settings: list[_Setting]) -> list[str]:
    return [key for name, _, values in settings if name == "api_key" for key in values[1:]]


def _may_be_model(word: str) -> bool:
    return os.path.isdir(word) or bool(re.fullmatch(r"[\w.-]+/[\w.-]+", word))


def _from_text(spec: FlagSpec, value: Any) -> Any:
    """Gives a value its flag's type. Text that does not fit is left for `parse_flags` to refuse."""
    if spec.value_type is str and isinstance(value, list) and len(value) == 1:
        return value[0]
    if not isinstance(value, str):
        return value
    is_free_text = spec.value_type is str and not spec.choices
    if value == "None" and spec.default is None and not is_free_text:
        return None
    if spec.value_type in (int, float):
        with suppress(ValueError):
            return spec.value_type(value)
    return value
