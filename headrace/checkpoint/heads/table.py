"""Lists the heads that come in folders of their own, and reads one's configuration."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import msgspec

from headrace.checkpoint.families.family import Fields, Settings
from headrace.checkpoint.heads import assistant, dflash, eagle3
from headrace.checkpoint.model_config import ModelConfig, check_shapes, read_json
from headrace.checkpoint.quantization_config import describe_quantization
from headrace.errors import StartupError


class HeadFormat(NamedTuple):
    """How to recognize one kind of head, and how to describe it."""

    matches: Callable[[Settings], bool]
    """Returns whether a config.json is that of such a head."""
    describe: Callable[[Settings, ModelConfig], Fields]
    """Returns the fields of `ModelConfig`, `head` among them, given config.json and the target."""


HEADS = (
    HeadFormat(assistant.matches, assistant.describe),
    HeadFormat(dflash.matches, dflash.describe),
    HeadFormat(eagle3.matches, eagle3.describe),
)


def is_head(folder: Path) -> bool:
    """Returns whether `folder` has the config.json of a head."""
    config_json = read_json(folder / "config.json", required=False)
    return any(head.matches(config_json) for head in HEADS)


def read_head_config(folder: Path, target: ModelConfig) -> ModelConfig | None:
    """Returns the configuration of the head in `folder`, or None if that holds no head."""
    config_json = read_json(folder / "config.json")
    head = next((head for head in HEADS if head.matches(config_json)), None)
    if head is None:
        if kind := config_json.get("speculators_model_type"):
            raise StartupError(f"speculators_model_type {kind!r} is not supported")
        return None
    if not target.native:
        raise StartupError(
            f"a draft head cannot go with {target.model_type}, "
            "which runs through transformers' code"
        )
    fields = {
        "folder": str(folder),
        "tokenizer_folder": target.tokenizer_folder,
        "dtype": target.dtype,
        "token_count": target.token_count,
        "eos_token_ids": target.eos_token_ids,
        "quantization": describe_quantization(config_json.get("quantization_config")),
    }
    try:
        config = msgspec.convert(fields | head.describe(config_json, target), ModelConfig)
    except KeyError as error:
        raise StartupError(f"{folder / 'config.json'} lacks {error}") from None
    except (AttributeError, TypeError, ValueError, ZeroDivisionError) as error:
        raise StartupError(f"{folder / 'config.json'} is not valid: {error}") from None
    return check_shapes(config)
