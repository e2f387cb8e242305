"""Describes a language model whose folder also makes it a pooling model, such as Qwen3-Reranker.

Its users call the generating routes as well as the pooling ones, so a server of that model alone
has both, on the same weights and KV cache. Nothing about the pooling keeps it from generating.
"""

import logging
from collections.abc import Callable
from pathlib import Path

from msgspec.structs import replace

from headrace.checkpoint.model_config import ModelConfig, read_settings
from headrace.checkpoint.pooling.describe import only_pools
from headrace.checkpoint.pooling.flags import is_named_reranker
from headrace.checkpoint.reading.stored_names import stored_names
from headrace.config.server_config import ServerConfig
from headrace.errors import StartupError

logger = logging.getLogger(__name__)


def has_both_uses(config: ServerConfig, folder: Path, has_modules: bool) -> bool:
    """Returns whether the model is such a one, and no flag has chosen one of its uses."""
    if config.runner != "auto" or config.convert in ("embed", "classify") or config.pooler_config:
        return False
    is_marked = has_modules or is_named_reranker(config)
    return is_marked and not only_pools(read_settings(folder, config.hf_overrides))


def resolve_both_uses(
    config: ServerConfig, resolve: Callable[[ServerConfig], ModelConfig]
) -> ModelConfig:
    """Returns the model with `also_pools` set, or else with the one use that it can have."""
    as_pooling = replace(config, runner="pooling")
    model = resolve(replace(config, runner="generate"))
    if _has_bare_weights(model):
        return resolve(as_pooling)
    try:
        if config.lora_modules or config.allow_runtime_lora_updating:
            raise StartupError("pooling cannot go with LoRA")
        pooler = resolve(as_pooling)
        assert pooler.pooling is not None
        if pooler.pooling.lower_case:  # Both uses have one tokenizer.
            raise StartupError("do_lower_case needs --runner pooling")
    except StartupError as error:
        warn_of_only_generating(error)
        return model
    return replace(model, also_pools=replace(pooler.pooling, max_length=pooler.context_length))


def warn_of_only_generating(cause: StartupError) -> None:
    logger.warning(
        "warning: the model generates text, but gives no embeddings or scores: %s", cause
    )


def _has_bare_weights(model: ModelConfig) -> bool:
    """Qwen3-Embedding calls itself a language model, but has only the decoder inside one."""
    return "embed_tokens.weight" in (stored_names(Path(model.folder)) or ())
