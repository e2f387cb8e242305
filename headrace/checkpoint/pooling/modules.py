"""Reads the files that sentence-transformers saves beside a model's own.

modules.json lists the stages that a text goes through, each with a subfolder for its settings. A
stage, or a setting of one, is either applied or refused by name.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Any

from headrace.checkpoint.families.family import Fields, Settings
from headrace.errors import StartupError

ReadFn = Callable[[str], Any]
"""`read(name)` returns the contents of a JSON file in the model's folder, or None without one."""

MODULES = "modules.json"
_MODEL_SETTINGS = "config_sentence_transformers.json"
_TRANSFORMER_SETTINGS = tuple(
    f"sentence_{it}_config.json" for it in ("bert", "roberta", "xlm-roberta")
)
SETTINGS_FILES = (MODULES, _MODEL_SETTINGS, *_TRANSFORMER_SETTINGS)

_ORDER = re.compile(r"Transformer( LogitScore| Pooling( Dense)*( Normalize)?)?")
_KINDS = ("Transformer", "Pooling", "Dense", "Normalize", "LogitScore")
_OLD_MODES = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_TRANSFORMER_OPTIONS = (
    *("config_args", "config_kwargs", "processing_kwargs", "processor_kwargs", "tokenizer_args"),
    *("document_length", "query_length", "query_expansion"),
)


@dataclass
class Modules:
    """What a folder's sentence-transformers files say."""

    kinds: list[str]
    """These are the stages' class names, in order. There are none without modules.json."""
    fields: Fields = field(default_factory=dict)
    """These are fields of `PoolingConfig`."""
    cross_encoder: bool = False
    activation: str | None = None
    """This is the class of a cross-encoder's activation, such as "torch.nn.Sigmoid"."""
    max_length: int | None = None
    takes_messages: bool = False
    """Whether sentence-transformers puts each text through the chat template."""


def stage_files(read: ReadFn) -> list[str]:
    """Returns the stages' own settings files that `read_modules` needs."""
    kinds = ("Pooling", "Dense", "LogitScore")
    return [f"{path}/config.json" for kind, path in _stages(read) if kind in kinds]


def read_modules(read: ReadFn) -> Modules:
    """Reads all of the files. Like sentence-transformers, it reads none without modules.json."""
    stages = _stages(read)
    modules = Modules([kind for kind, _ in stages])
    if not stages:
        return modules
    _read_model_settings(read(_MODEL_SETTINGS) or {}, modules)
    _read_transformer(next(filter(None, map(read, _TRANSFORMER_SETTINGS)), {}), modules)
    for kind, path in stages[1:]:
        settings = read(f"{path}/config.json")
        if settings is None and kind != "Normalize":
            raise StartupError(f"{MODULES} has a {kind} module, but {path}/config.json is missing")
        if kind == "Pooling":
            modules.fields |= _read_pooling(settings)
        elif kind == "Dense":
            modules.fields.setdefault("head", []).append(_read_dense(settings, path))
        elif kind == "LogitScore":
            tokens = settings.get("false_token_id"), settings["true_token_id"]
            modules.fields["from_tokens"] = [token for token in tokens if token is not None]
    return modules


def _stages(read: ReadFn) -> list[tuple[str, str]]:
    """Returns each stage's class name and subfolder, if Headrace can run them in this order."""
    stages = []
    for entry in read(MODULES) or ():
        name, path = entry["type"], entry["path"]
        kind = name.rpartition(".")[2]
        if not name.startswith("sentence_transformers.") or kind not in _KINDS:
            raise StartupError(
                f"the module {name} in {MODULES} is not supported; {', '.join(_KINDS)} are"
            )
        inside = not path.startswith("/") and ".." not in PurePosixPath(path).parts
        if not inside or (kind == "Transformer" and path):
            raise StartupError(f"the path {path!r} of {kind} in {MODULES} is not supported")
        stages.append((kind, path))
    order = " ".join(kind for kind, _ in stages)
    if stages and not _ORDER.fullmatch(order):
        raise StartupError(f"the order of the modules in {MODULES} is not supported: {order}")
    return stages


def _read_model_settings(settings: Settings, modules: Modules) -> None:
    kind = settings.get("model_type", "SentenceTransformer")
    if kind not in ("SentenceTransformer", "CrossEncoder"):
        raise StartupError(f"model_type {kind!r} in {_MODEL_SETTINGS} is not supported")
    modules.cross_encoder = kind == "CrossEncoder" or "LogitScore" in modules.kinds
    modules.activation = settings.get("activation_fn")
    prompts = {name: text or "" for name, text in (settings.get("prompts") or {}).items()}
    default = settings.get("default_prompt_name")
    if default is not None and default not in prompts:
        raise StartupError(f"default_prompt_name {default!r} in {_MODEL_SETTINGS} names no prompt")
    modules.fields |= {"prompts": prompts, "default_prompt_name": default}
    modules.fields["dimensions"] = settings.get("truncate_dim")


def _read_transformer(settings: Settings, modules: Modules) -> None:
    for name in filter(settings.get, _TRANSFORMER_OPTIONS):
        raise StartupError(f"{name} in {_TRANSFORMER_SETTINGS[0]} is not supported")
    modules.max_length = settings.get("max_seq_length")
    modules.takes_messages = "message" in (settings.get("modality_config") or ())
    modules.fields["lower_case"] = bool(settings.get("do_lower_case"))


def _read_pooling(settings: Settings) -> Fields:
    old = [mode for name, mode in _OLD_MODES.items() if settings.get(name)]
    modes = settings.get("pooling_mode") or old or "mean"
    modes = [modes] if isinstance(modes, str) else modes
    if len(modes) > 1 or modes[0] not in _OLD_MODES.values():
        raise StartupError(f"the pooling mode {' with '.join(modes)} is not supported")
    return {"mode": modes[0], "include_prompt": settings.get("include_prompt", True)}


def _read_dense(settings: Settings, path: str) -> Fields:
    name = settings.get("activation_function", "torch.nn.Tanh")
    activation = name.rpartition(".")[2].lower()
    if not name.startswith("torch.") or activation not in ("identity", "gelu", "relu", "tanh"):
        raise StartupError(f"activation_function {name} in {path} is not supported")
    if settings.get("use_residual"):
        raise StartupError(f"use_residual in {path} is not supported")
    if (source := settings.get("module_input_name")) not in (None, "sentence_embedding"):
        raise StartupError(f"module_input_name {source} in {path} is not supported")
    return {
        "module": "linear",
        "out_features": settings["out_features"],
        "biased": settings.get("bias", True),
        "activation": activation,
        "folder": path,
    }
