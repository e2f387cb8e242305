"""Finds LoRA adapters, in folders or on the hub, and chooses the limits that depend on them.

The launcher resolves `--lora-modules` here, and the frontend finds adapters that are loaded later.
"""

import logging
from pathlib import Path

from msgspec.structs import replace

from headrace.checkpoint.adapter_config import CONFIG, WEIGHTS, read_targets
from headrace.checkpoint.families.projections import is_moe_module
from headrace.checkpoint.model_config import ModelConfig
from headrace.checkpoint.model_files import local_folder
from headrace.config.server_config import ServerConfig
from headrace.errors import StartupError

DEFAULT_MAX_LORAS = 8
DEFAULT_RUNTIME_RANK = 64  # Leaves room for adapters that are loaded while serving.

logger = logging.getLogger(__name__)


def find_adapter(source: str, config: ServerConfig) -> Path:
    """Returns the folder of an adapter, which is first downloaded if `source` is a hub name."""
    if folder := local_folder(source, CONFIG):
        return folder
    from headrace.checkpoint.hub import Repository  # Importing the hub's client is slow.

    repository = Repository(source, config, config_file=CONFIG)
    repository.fetch([WEIGHTS])
    return repository.folder


def resolve_adapters(config: ServerConfig, model: ModelConfig) -> ServerConfig:
    """Returns `config` with a local folder for each adapter, and with its LoRA limits chosen.

    `max_loras` and `max_lora_rank` are both set if there can be any adapter, and both unset if not.
    `max_expert_lora_rank` stays unset unless an adapter needs it, since it costs memory and time.
    """
    runtime = config.allow_runtime_lora_updating
    folders = {}
    ranks = [DEFAULT_RUNTIME_RANK if runtime else 1]
    expert_ranks: list[int] = []
    for name, source in config.lora_modules.items():
        try:
            folders[name] = find_adapter(source, config)
            for target in read_targets(folders[name], model).values():
                is_moe = is_moe_module(target.projection.modules[0])
                (expert_ranks if is_moe else ranks).append(target.rank)
        except StartupError as error:
            raise StartupError(f"the adapter {name!r} cannot be loaded: {error}") from None
    if not (folders or runtime):
        limits = config.max_loras, config.max_lora_rank, config.max_expert_lora_rank
        if any(limits) or config.enable_lora:
            logger.warning(
                "--enable-lora, --max-loras, --max-lora-rank and --max-expert-lora-rank have no "
                "effect without --lora-modules or --allow-runtime-lora-updating"
            )
        return replace(config, max_loras=None, max_lora_rank=None, max_expert_lora_rank=None)
    max_loras = config.max_loras or DEFAULT_MAX_LORAS
    return replace(
        config,
        lora_modules={name: str(folder) for name, folder in folders.items()},
        max_loras=max_loras if runtime else min(max_loras, len(folders)),
        max_lora_rank=config.max_lora_rank or max(ranks),
        max_expert_lora_rank=config.max_expert_lora_rank or max(expert_ranks, default=None),
    )
