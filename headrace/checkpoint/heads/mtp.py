"""Describes the multi-token prediction (MTP) head that is part of a Qwen3.5 checkpoint."""

from msgspec.structs import replace

from headrace.checkpoint.model_config import HeadConfig, ModelConfig
from headrace.errors import StartupError


def describe_own_head(target: ModelConfig) -> ModelConfig:
    """Returns the head's configuration. Its layer is like the target's layers with attention."""
    if not (target.native and target.model_type.startswith("qwen3_5")):
        raise StartupError(
            f"--speculative mtp needs a Qwen3.5 checkpoint, and this is {target.model_type}; for a "
            "head that is published apart from its model, give its name or folder"
        )
    layer = next(layer for layer in target.layers if layer.attention)
    head = HeadConfig(kind="mtp", tensor_prefix="mtp.")
    return replace(target, layers=[layer], delta=None, head=head)
