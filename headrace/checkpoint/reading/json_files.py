"""Reads the JSON files in a model's folder. Whatever is wrong with one becomes a `StartupError`."""

import json
from codecs import BOM_UTF8
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec

from headrace.errors import StartupError


def read_json(path: Path, *, required: bool = True) -> dict[str, Any]:
    """Reads one of a model's JSON files. A missing file that is not required reads as `{}`."""
    try:
        content = path.read_bytes().removeprefix(BOM_UTF8)
        if path.name == "config.json":
            # transformers 4 saves a bare Infinity, which is read as transformers 5 saves it.
            settings = json.loads(content, parse_constant=lambda name: {"__float__": name})
            return msgspec.convert(settings, dict)
        return msgspec.json.decode(content, type=dict)
    except FileNotFoundError:
        if required:
            raise StartupError(f"{path.parent} has no {path.name}") from None
        return {}
    except (OSError, ValueError, msgspec.DecodeError, RecursionError) as error:
        raise StartupError(f"cannot read {path}: {error}") from None


def read_optional(folder: Path, name: str) -> object:
    """Returns whatever JSON is in one of a model's files, or None if there is no such file."""
    try:
        return msgspec.json.decode((folder / name).read_bytes().removeprefix(BOM_UTF8))
    except FileNotFoundError:
        return None
    except (OSError, ValueError, msgspec.DecodeError, RecursionError) as error:
        raise StartupError(f"cannot read {folder / name}: {error}") from None


@contextmanager
def explain_bad_settings(source: object) -> Iterator[None]:
    """Turns the errors that missing or mistyped settings cause into one that names their source."""
    try:
        yield
    except KeyError as error:
        raise StartupError(f"{source} lacks {error}") from None
    except (
        AttributeError,
        IndexError,
        TypeError,
        ValueError,
        ZeroDivisionError,
        msgspec.ValidationError,
    ) as error:
        raise StartupError(f"{source} is not valid: {error}") from None
