"""Reads the config.json of a model for the transformers fallback, which runs transformers' code.

Only transformers can interpret such a configuration, and that imports torch, which is slow. So the
families that Headrace implements never come this way.
"""

import logging
from pathlib import Path
from typing import Any

from headrace.checkpoint.families.decoder import FULL, SLIDING
from headrace.errors import StartupError

logger = logging.getLogger(__name__)


def describe_fallback(folder: Path, config_json: dict[str, Any]) -> dict[str, Any]:
    """Returns the few fields of `ModelConfig` that the fallback needs, or refuses the model."""
    import transformers
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    model_type = config_json.get("model_type")
    class_name = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(str(model_type))
    architectures = config_json.get("architectures") or [class_name]

    def refuse(reason: str) -> StartupError:
        return StartupError(
            f"the architecture {architectures[0] or model_type} (model_type {model_type!r}) "
            f"is not supported: {reason}"
        )

    if class_name is None or class_name not in architectures:
        if "vision_config" in config_json:
            raise refuse("it has a vision tower, which only natively supported families may have")
        raise refuse(f"transformers {transformers.__version__} has no such decoder")
    if not getattr(transformers, class_name).is_backend_compatible():
        raise refuse("its code in transformers cannot take another attention")
    if config_json.get("quantization_config"):
        raise refuse("it runs through transformers' code, which takes no quantization_config")
    try:
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        text_config = config.get_text_config(decoder=True)
        fields = {"vocab_size": text_config.vocab_size, "hidden_size": text_config.hidden_size}
        context = text_config.max_position_embeddings
    except Exception as error:  # Each family checks its settings in its own way.
        raise StartupError(f"{folder / 'config.json'} is not valid: {error}") from None
    if getattr(text_config, "attn_logit_softcapping", None):
        raise refuse("its attention takes softcap (attn_logit_softcapping)")
    if getattr(text_config, "kv_lora_rank", None):
        raise refuse("it has latent attention (kv_lora_rank)")
    if unsupported := set(getattr(text_config, "layer_types", None) or ()) - {FULL, SLIDING}:
        raise refuse(f"it has {min(unsupported)} layers")
    rope = getattr(text_config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        # Once one request passes this length, transformers rescales every token of the batch.
        context = min(context, rope["original_max_position_embeddings"])
        logger.warning("the context is %d tokens, where longrope would change its scaling", context)
    return fields | {"model_type": model_type, "native": False, "context_length": context}
