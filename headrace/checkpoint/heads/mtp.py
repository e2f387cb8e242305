"""Describes the multi-token prediction (MTP) head that is part of a model's own checkpoint.

Qwen stores it under "mtp.". DeepSeek and GLM store it as one more layer after the model's last,
and those tensors are read under Qwen's names.
"""

from msgspec.structs import replace

from headrace.checkpoint.model_config import HeadConfig, ModelConfig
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
