"""Tells whether a folder's weight files have changed, and whether its settings are a model's."""

from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from typing import Any

import msgspec

from headrace.checkpoint.families.describe import describe, is_native
from headrace.checkpoint.model_config import ModelConfig, read_settings
from headrace.errors import StartupError

_Settings = dict[str, Any]

# These settings of a config.json say how it was saved, and not what the model computes.
_ABOUT_THE_FILE = {
    "_name_or_path", "architectures", "dtype", "model_type", "torch_dtype", "transformers_version",
    "use_cache", "bos_token_id", "eos_token_id", "pad_token_id",
}  # fmt: skip
_NOT_DESCRIBED: _Settings = {
    "folder": "", "tokenizer_folder": "", "dtype": None, "token_count": 0, "eos_token_ids": [],
}  # fmt: skip


def is_updatable(model: ModelConfig) -> bool:
    """Returns whether a worker can replace this model's weights in place."""
    return model.native and model.pooling is None


def stamp_weights(folder: str) -> str:
    """Returns a digest of the names, sizes and modification times of a folder's weight files."""
    files = []
    for path in sorted(Path(folder).glob("*.safetensors")):
        with suppress(OSError):  # A trainer may be deleting it.
            files.append((path.name, (stat := path.stat()).st_size, stat.st_mtime_ns))
    return sha256(repr(files).encode()).hexdigest()


def check_settings(folder: str, served: _Settings, overrides: _Settings | None) -> None:
    """Raises `StartupError` if the folder has a config.json for another model than `served`.

    Some trainers save only the weights, and their folders pass.
    """
    if not (path := Path(folder, "config.json")).exists():
        return
    new = read_settings(Path(folder), overrides)
    try:
        if is_native(served) and is_native(new):
            # transformers respells settings when it saves them, so compare what they mean.
            different = _differences(_described(served), _described(new))
            different += _differences(_tower(served), _tower(new))
        else:
            different = _differences(served, new)
            different += ["model_type"] * (served.get("model_type") != new.get("model_type"))
    except (AttributeError, LookupError, TypeError, ValueError, ZeroDivisionError) as error:
        raise StartupError(f"{path} is not valid: {error!r}") from None
    if different:
        raise StartupError(
            f"{path} differs from the served model's in {', '.join(different[:5])}; an update can "
            "change only the weights, so restart the server to change the model"
        )


def _described(settings: _Settings) -> _Settings:
    model = msgspec.convert(describe(settings) | _NOT_DESCRIBED, ModelConfig)
    fields: _Settings = msgspec.to_builtins(model)
    del fields["layout"]  # The tensors' names are checked by themselves.
    return fields | {"family": model.model_type}


def _tower(settings: _Settings) -> _Settings:
    return {"vision_config": settings.get("vision_config") or {}}


def _differences(old: Any, new: Any, path: str = "") -> list[str]:
    """Returns the paths of the values that differ, among the keys that both have."""
    if isinstance(old, dict) and isinstance(new, dict):
        keys = [key for key in old if key in new and key not in _ABOUT_THE_FILE]
        return [it for key in keys for it in _differences(old[key], new[key], f"{path}.{key}")]
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        by_item = (_differences(*pair, path) for pair in zip(old, new, strict=True))
        return list(dict.fromkeys(it for each in by_item for it in each))
    return [] if old == new else [path.removeprefix(".")]
