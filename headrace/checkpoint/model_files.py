"""Finds the model and any draft model, in a folder or on the hub, and reads their configuration.

From the hub only the files that are needed are downloaded, and the weights come last, so an
unsupported model is refused before the long download.
"""

import logging
import os
import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from headrace.checkpoint.families.long_rope import with_long_rope
from headrace.checkpoint.heads.mtp import describe_default_head, describe_own_head
from headrace.checkpoint.heads.table import is_head, read_head_config
from headrace.checkpoint.model_config import (
    ModelConfig,
    check_architecture,
    read_model_config,
    read_settings,
)
from headrace.checkpoint.pooling.both_uses import has_both_uses, resolve_both_uses
from headrace.checkpoint.pooling.describe import only_pools
from headrace.checkpoint.pooling.flags import read_pooling_flags
from headrace.checkpoint.pooling.modules import MODULES, SETTINGS_FILES, stage_files
from headrace.checkpoint.quantization_config import QUANTIZATION_FILES
from headrace.checkpoint.reading.json_files import explain_bad_settings, read_json, read_optional
from headrace.checkpoint.reading.stored_names import INDEX, WEIGHTS, stored_names
from headrace.checkpoint.tekken import TEKKEN, convert_tekken
from headrace.checkpoint.tensor_names import tower_name
from headrace.config.flags import flag_name
from headrace.config.server_config import ServerConfig
from headrace.errors import StartupError

if TYPE_CHECKING:
    from headrace.checkpoint.hub import Repository

_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
_GENERATION_CONFIG = "generation_config.json"
_PROCESSOR_SETTINGS = ("preprocessor_config.json", "processor_config.json")
_TOKENIZER = "tokenizer.json"
_TOKENIZER_SETTINGS = (
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "special_tokens_map.json",
    "tokenizer_config.json",
)
# vLLM needs these overrides for some pooling models that say as much in their own folders.
_POOLING_OVERRIDES = (
    "architectures",
    "classifier_from_token",
    "is_matryoshka",
    "is_original_qwen3_reranker",
    "method",
)

logger = logging.getLogger(__name__)


def resolve_model(
    config: ServerConfig, scratch: Path | None = None, alone: bool = True
) -> ModelConfig:
    """Returns the configuration of `config.model`, whose files are then all on this machine.

    A tokenizer that has to be converted goes in `scratch`, or else among the temporary files. Only
    a model that is `alone` on its server may both generate and pool.
    """
    folder, repository = _locate_target(config)
    resolve = partial(_resolve_model, folder=folder, repository=repository, scratch=scratch)
    both = alone and has_both_uses(config, folder, _has_modules(folder, repository))
    model = resolve_both_uses(config, resolve) if both else resolve(config)
    if model.vision and lacks_tower(Path(model.folder)):
        logger.warning("warning: the server takes no images, because the weights have no tower")
        return replace(model, vision=None)
    return model


def preview_model(
    config: ServerConfig, scratch: Path, alone: bool = True
) -> tuple[ModelConfig, list[str]]:
    """Does the same without the weights. It also returns what a local folder lacks for serving."""
    folder, repository = _locate_target(config)
    missing = [] if repository or any(folder.glob("*.safetensors")) else ["safetensors weights"]
    has_tokenizer = any((folder / name).exists() for name in (_TOKENIZER, TEKKEN))
    if not (repository or has_tokenizer or _has_separate_tokenizer(config)):
        missing.append(_TOKENIZER)

    def preview(config: ServerConfig) -> ModelConfig:
        if repository:
            return _download_settings(config, repository, scratch)
        if _TOKENIZER not in missing:
            return _read_config(folder, config, scratch)
        # Only its size is read, and the ids of a reranker's two tokens.
        (scratch / _TOKENIZER).write_text('{"model": {"vocab": {"no": 0, "yes": 0}}}')
        model = _read_config(folder, replace(config, tokenizer=str(scratch)), scratch)
        return replace(model, tokenizer_folder=str(folder))

    both = alone and has_both_uses(config, folder, _has_modules(folder, repository))
    return resolve_both_uses(config, preview) if both else preview(config), missing


def resolve_draft_model(
    config: ServerConfig,
    target: ModelConfig,
    scratch: Path | None = None,
    revision: str | None = None,
) -> ModelConfig | None:
    """Does the same for the model or head that `--speculative` names, if it names one."""
    if config.num_speculative_tokens and config.speculative == "none":
        flag = flag_name("num_speculative_tokens")
        raise StartupError(f"{flag} cannot go with --speculative none")
    if config.num_speculative_tokens and not (
        config.speculative or describe_default_head(config, target)
    ):
        raise StartupError(
            f"{flag_name('num_speculative_tokens')} needs --speculative: only a dense Qwen3.5 "
            "with an MTP head drafts by default, and only on one GPU"
        )
    if config.speculative is None or config.speculative in ("none", "ngram"):
        return None
    if config.speculative == "mtp":
        return describe_own_head(target)
    if config.speculative in ("eagle3", "dflash") and not os.path.isdir(config.speculative):
        raise StartupError(
            f"--speculative takes the head's folder or Hugging Face name, not {config.speculative}"
        )
    draft_config = ServerConfig(
        model=config.speculative,
        revision=revision,
        hf_token=config.hf_token,
        download_dir=config.download_dir,
        language_model_only=True,
        runner="generate",
    )
    try:
        folder, repository = _locate(draft_config)
        if head := read_head_config(folder, target):
            if repository:
                _require_weights(config.speculative, repository)
                _fetch_weights(repository)
            else:
                _require_safetensors(config.speculative, [path.name for path in folder.glob("*")])
            return head
        if only_pools(read_settings(folder, None)):
            raise StartupError("a pooling model cannot draft")
        draft = _resolve_model(draft_config, folder, repository, scratch)
        if not draft.native:
            raise StartupError(f"a {draft.model_type} model cannot draft")
        if draft.delta and all(group.window for group in target.groups):
            raise StartupError("a model with recurrent layers needs a target with full attention")
        target_vocab, draft_vocab = (
            read_json(Path(model.tokenizer_folder, _TOKENIZER))["model"]["vocab"]
            for model in (target, draft)
        )
        if target_vocab != draft_vocab:
            raise StartupError(f"its tokenizer is not that of {config.model}")
    except StartupError as error:
        raise StartupError(
            "--speculative takes ngram, mtp, none, a draft head or a draft model, and cannot use "
            f"{config.speculative}: {error}"
        ) from None
    return draft


def hub_commit(name: str, folder: str) -> str | None:
    """Returns the commit that `name` resolved to as `folder`, or None if it is not on the hub."""
    return None if local_folder(name, "config.json") else Path(folder).name


def pin_commits(config: ServerConfig, model: ModelConfig) -> ServerConfig:
    """Returns `config` with the commits that `model` came from in place of branches and tags."""
    tokenizer_commit = None
    if _has_separate_tokenizer(config):
        tokenizer_commit = hub_commit(config.tokenizer or config.model, model.tokenizer_folder)
    commit = hub_commit(config.model, model.folder)
    return replace(config, revision=commit, tokenizer_revision=tokenizer_commit)


def local_folder(name: str, config_file: str) -> Path | None:
    """Returns the folder that `name` refers to, or None if it can only be a name on the hub.

    Raises StartupError if it is neither. `config_file` says what the folder should hold, for
    errors.
    """
    folder = Path(os.path.expanduser(name)).absolute()
    if os.path.isdir(folder):
        return folder
    if os.path.exists(folder):
        raise StartupError(f"{name} is a file; give the folder that holds {config_file}")
    if not _HUB_NAME.fullmatch(name):
        kind = {"config.json": "model", _TOKENIZER: "tokenizer"}.get(config_file, "adapter")
        raise StartupError(f"there is no {kind} folder {name}")
    return None


def _locate_target(config: ServerConfig) -> tuple[Path, "Repository | None"]:
    """Returns what `_locate` does, unless that is a draft head."""
    folder, repository = _locate(config)
    if is_head(folder):
        raise StartupError(
            f"{config.model} is a draft head; serve the model that it was trained for, with "
            f"--speculative {config.model}"
        )
    return folder, repository


def _locate(config: ServerConfig) -> tuple[Path, "Repository | None"]:
    """Returns the folder with the config.json of `config.model`, and any repository on the hub."""
    if folder := local_folder(config.model, "config.json"):
        return folder, None
    from headrace.checkpoint.hub import Repository  # Importing the hub's client is slow.

    repository = Repository(config.model, config, config.revision)
    return repository.folder, repository


def _resolve_model(
    config: ServerConfig, folder: Path, repository: "Repository | None", scratch: Path | None
) -> ModelConfig:
    if repository:
        model = _download_settings(config, repository, scratch)
        repository.fetch(_head_files(model))
        _fetch_weights(repository)
        return model
    if config.revision:
        logger.warning("--revision has no effect, as %s is a folder", config.model)
    model = _read_config(folder, config, scratch)
    _require_safetensors(config.model, [path.name for path in folder.glob("*")])
    for name in _head_files(model):
        if not (folder / name).exists():
            raise StartupError(f"{config.model} has no {name}; only safetensors is supported")
    return model


def _head_files(model: ModelConfig) -> list[str]:
    """Returns the files of the Dense modules that sentence-transformers keeps in subfolders."""
    head = model.pooling.head if model.pooling else ()
    return [f"{dense.folder}/{WEIGHTS}" for dense in head if dense.folder]


def _download_settings(
    config: ServerConfig, repository: "Repository", scratch: Path | None
) -> ModelConfig:
    """Downloads and reads all of a model's files but its weights, which must exist."""
    flags = read_pooling_flags(config)
    first = (*QUANTIZATION_FILES, *(() if flags.pools is False else SETTINGS_FILES))
    repository.fetch([name for name in first if name in repository.files])
    if flags.pools is not False:
        with explain_bad_settings(f"modules.json of {config.model}"):
            stages = stage_files(partial(read_optional, repository.folder))
        repository.fetch(stages)
    check_architecture(repository.folder, config.hf_overrides, flags)
    _require_weights(config.model, repository)
    wanted = [_GENERATION_CONFIG, *(_PROCESSOR_SETTINGS if config.max_images else ())]
    repository.fetch([name for name in wanted if name in repository.files])
    if not _has_separate_tokenizer(config):
        repository.fetch(_tokenizer_files(repository.files, config))
    return _read_config(repository.folder, config, scratch)


def lacks_tower(folder: Path) -> bool:
    """A text-only fine-tune may keep a vision model's settings, but not its tower's tensors."""
    names = stored_names(folder)
    return names is not None and not any(map(tower_name, names))


def _has_modules(folder: Path, repository: "Repository | None") -> bool:
    return MODULES in repository.files if repository else (folder / MODULES).exists()


def _require_weights(name: str, repository: "Repository") -> None:
    if {WEIGHTS, INDEX}.isdisjoint(repository.files):
        repository.require_online(WEIGHTS)  # The list may be that of an unfinished download.
    if {WEIGHTS, INDEX}.isdisjoint(repository.files):
        _require_safetensors(name, repository.files)
        raise StartupError(f"{name} has neither {WEIGHTS} nor {INDEX}")


def _fetch_weights(repository: "Repository") -> None:
    if WEIGHTS in repository.files:
        repository.fetch([WEIGHTS])
    else:
        repository.fetch([INDEX])
        repository.fetch(_shard_files(repository.folder / INDEX))


def _read_config(folder: Path, config: ServerConfig, scratch: Path | None) -> ModelConfig:
    tokenizer = _find_tokenizer(config) if _has_separate_tokenizer(config) else folder
    if not (tokenizer / _TOKENIZER).exists() and (tokenizer / TEKKEN).exists():
        tokenizer = convert_tekken(tokenizer, scratch)
    processor_kwargs = (config.mm_processor_kwargs or {}) if config.max_images else None
    flags = read_pooling_flags(config)
    read = partial(
        read_model_config, folder, tokenizer, processor_kwargs=processor_kwargs, flags=flags
    )
    model = read(config.hf_overrides)
    _warn_of_idle_overrides(model, config.hf_overrides, read)
    model = with_long_rope(model, config.max_model_len)
    if config.max_model_len and config.max_model_len > model.context_length:
        raise StartupError(
            f"{flag_name('max_model_len')} is {config.max_model_len}, above the model's context "
            f"length of {model.context_length}; lower it, or extend that with --hf-overrides"
        )
    return model


def _warn_of_idle_overrides(
    model: ModelConfig, overrides: dict[str, Any], read: Callable[[dict[str, Any]], ModelConfig]
) -> None:
    """Names the overrides without which the model is the same, as it is for a misspelt one."""
    for name in overrides:
        if model.pooling and name in _POOLING_OVERRIDES:
            continue
        others = {other: value for other, value in overrides.items() if other != name}
        with suppress(StartupError):  # Then the model needs this override.
            if read(others) == model:
                logger.warning("warning: %r in --hf-overrides changes nothing in this model", name)


def _has_separate_tokenizer(config: ServerConfig) -> bool:
    same_revision = config.tokenizer_revision in (None, config.revision)
    return not (config.tokenizer in (None, config.model) and same_revision)


def _find_tokenizer(config: ServerConfig) -> Path:
    """Returns the folder that `--tokenizer` and `--tokenizer-revision` name."""
    name = config.tokenizer or config.model
    try:
        if folder := local_folder(name, _TOKENIZER):
            return folder
        from headrace.checkpoint.hub import Repository

        repository = Repository(name, config, config.tokenizer_revision, _TOKENIZER)
        repository.fetch(_tokenizer_files(repository.files, config))
    except StartupError as error:
        raise StartupError(f"--tokenizer cannot be loaded: {error}") from None
    return repository.folder


def _tokenizer_files(files: list[str], config: ServerConfig) -> list[str]:
    """Returns those of a repository's files that its tokenizer and chat template need."""
    wanted = {*_TOKENIZER_SETTINGS, _TOKENIZER if _TOKENIZER in files else TEKKEN}
    return [
        name
        for name in files
        if name in wanted or (config.trust_remote_code and name.endswith(".py"))
    ]


def _require_safetensors(model: str, files: list[str]) -> None:
    if not any(name.endswith(".safetensors") for name in files):
        others = sorted(name for name in files if name.endswith((".bin", ".gguf", ".pt", ".pth")))
        found = f" (it has {', '.join(others[:3])})" if others else ""
        raise StartupError(
            f"{model} has no .safetensors weights{found}; only safetensors is supported"
        )


def _shard_files(index: Path) -> list[str]:
    """Returns the weight files that a sharded checkpoint's index lists."""
    tensors = read_json(index).get("weight_map")
    names = {str(name) for name in tensors.values()} if isinstance(tensors, dict) else set()
    if not names or any("/" in name or not name.endswith(".safetensors") for name in names):
        raise StartupError(f"the weight_map of {index} must name .safetensors files beside it")
    return sorted(names)
