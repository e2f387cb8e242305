"""Reads `--runner`, `--convert` and `--pooler-config`, which override a model's folder."""

from pathlib import PurePath
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from headrace.checkpoint.families.family import Fields
from headrace.checkpoint.pooling.config import Task
from headrace.config.server_config import ServerConfig
from headrace.errors import StartupError

_MODES = {"CLS": "cls", "LAST": "lasttoken", "MEAN": "mean"}


class _PoolerConfig(Struct, frozen=True, forbid_unknown_fields=True):
    """The keys of `--pooler-config`. vLLM has had several names for some of them."""

    task: Task | None = None
    pooling_type: Literal["CLS", "LAST", "MEAN"] | None = None
    seq_pooling_type: Literal["CLS", "LAST", "MEAN"] | None = None
    use_activation: bool | None = None
    activation: bool | None = None
    normalize: bool | None = None
    dimensions: Annotated[int, Meta(ge=1)] | None = None
    logit_mean: float | None = None
    logit_bias: float | None = None
    logit_sigma: Annotated[float, Meta(gt=0)] | None = None
    enable_chunked_processing: bool | None = None


class PoolingFlags(Struct, frozen=True):
    """The flags that decide whether and how a model pools. The default leaves all to the folder."""

    pools: bool | None = None
    task: Task | None = None
    pooler: _PoolerConfig = _PoolerConfig()
    max_model_len: int | None = None

    def overrides(self, task: Task) -> Fields:
        """Returns the fields of `PoolingConfig` that `--pooler-config` sets for this task."""
        pooler = self.pooler
        older = pooler.normalize if task == "embed" else pooler.activation
        fields: Fields = {
            "mode": _MODES.get(pooler.pooling_type or pooler.seq_pooling_type or ""),
            "use_activation": older if pooler.use_activation is None else pooler.use_activation,
        }
        if task == "embed":
            fields["dimensions"] = pooler.dimensions
        else:
            fields["logit_mean"] = pooler.logit_mean or pooler.logit_bias
            fields["logit_sigma"] = pooler.logit_sigma
        return {name: value for name, value in fields.items() if value is not None}


def is_named_reranker(config: ServerConfig) -> bool:
    """Early copies of Qwen3-Reranker have nothing but their name to set them apart from Qwen3."""
    return config.convert == "auto" and "qwen3-reranker" in PurePath(config.model).name.lower()


def read_pooling_flags(config: ServerConfig) -> PoolingFlags:
    """Raises StartupError if the flags contradict each other, or ask for what is not supported."""
    given = {name: value for name, value in config.pooler_config.items() if value is not None}
    try:
        pooler = msgspec.convert(given, _PoolerConfig)
    except msgspec.ValidationError as error:
        raise StartupError(
            f"--pooler-config is not supported: {error}. It takes task (embed or classify), "
            "pooling_type (CLS, LAST or MEAN), use_activation, dimensions, logit_mean and "
            "logit_sigma"
        ) from None
    if pooler.enable_chunked_processing:
        raise StartupError(
            "enable_chunked_processing in --pooler-config is not supported; split long texts in "
            "the client, or ask for truncation"
        )
    task = pooler.task
    if config.convert in ("embed", "classify"):
        if task not in (None, config.convert):
            raise StartupError(
                f"--convert is {config.convert}, but --pooler-config has task {task}"
            )
        task = config.convert
    if is_named_reranker(config) and config.runner != "generate":
        task = task or "classify"
    asked = bool(task or given)
    if config.runner == "generate" and asked:
        raise StartupError("--runner generate cannot go with --convert or --pooler-config")
    pools = {"generate": False, "pooling": True}.get(config.runner, asked or None)
    return PoolingFlags(pools, task, pooler, config.max_model_len)
