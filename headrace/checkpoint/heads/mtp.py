"""Describes the multi-token prediction (MTP) head that is part of a model's own checkpoint.

Qwen stores it under "mtp.". DeepSeek and GLM store it as one more layer after the model's last,
and those tensors are read under Qwen's names.
"""

from pathlib import Path

from msgspec.structs import replace

from headrace.checkpoint.model_config import HeadConfig, ModelConfig
from headrace.checkpoint.reading.stored_names import stored_names
from headrace.checkpoint.tensor_names import head_name
from headrace.config.server_config import ServerConfig
from headrace.errors import StartupError

_FIRST_LAYER = "mtp.layers.0."
# What such a layer has besides an ordinary one's modules. Its tables are copies of the model's.
_QWEN_NAMES = {
    "enorm.": "mtp.pre_fc_norm_embedding.",
    "hnorm.": "mtp.pre_fc_norm_hidden.",
    "eh_proj.": "mtp.fc.",
    "shared_head.norm.": "mtp.norm.",
    "shared_head.head.": "lm_head.",
    "embed_tokens.": "embed_tokens.",
}


def describe_own_head(target: ModelConfig) -> ModelConfig:
    """Returns the head's configuration. Its layer is like the target's last with attention."""
    layout = target.layout
    stored = next((stored for stored, known in layout.renames if known == _FIRST_LAYER), None)
    if stored:
        renames = [(stored + name, known) for name, known in _QWEN_NAMES.items()]
        layout = replace(layout, renames=(*renames, (stored, _FIRST_LAYER)))
    elif not (target.native and target.model_type.startswith(("qwen3_5", "qwen3_next"))):
        raise StartupError(
            "--speculative mtp needs a checkpoint of Qwen3.5, Qwen3-Next, GLM or DeepSeek V3 that "
            f"has an MTP head, and this {target.model_type} has none that Headrace runs; for a "
            "head that is published apart from its model, give its name or folder"
        )
    layer = next(layer for layer in reversed(target.layers) if layer.attention)
    head = HeadConfig(kind="mtp", tensor_prefix="mtp.")
    return replace(target, layers=[layer], delta=None, layout=layout, head=head)


def describe_default_head(config: ServerConfig, target: ModelConfig) -> ModelConfig | None:
    """Returns the head that a GPU with room for it uses if there is no `--speculative`.

    Only a dense Qwen3.5 on one rank has one, because the gain is measured for nothing else. Weights
    that are not on this machine yet are taken to include it.
    """
    is_measured = target.native and target.model_type == "qwen3_5_text" and len(target.groups) == 1
    has_ranks = config.tensor_parallel_size > 1 or config.distributed_backend == "nccl"
    if config.speculative or not is_measured or has_ranks or target.pooling or target.also_pools:
        return None
    names = stored_names(Path(target.folder))
    if names is not None and not any(head_name(name, "mtp.") for name in names):
        return None
    return describe_own_head(target)
