"""Chooses between the two scalings of a model with LongRoPE, such as Phi-4-mini.

The model has one scaling for sequences up to its original length, and another for longer ones. Keys
are cached already rotated and requests share them, so a server must keep to one of the two.
"""

import logging

from msgspec.structs import replace

from headrace.checkpoint.model_config import LayerConfig, ModelConfig

logger = logging.getLogger(__name__)


def with_long_rope(model: ModelConfig, max_model_len: int | None) -> ModelConfig:
    """Returns the model with the long scaling if `max_model_len` needs it, or else unchanged."""
    ropes = (group.rope for group in model.groups)
    rope = next((each for each in ropes if each and each.rope_type == "longrope"), None)
    if rope is None:
        return model
    original = rope.original_max_position_embeddings
    longest = round(original * rope.factor)
    if (max_model_len or 0) <= original:
        logger.info(
            "LongRoPE's short scaling serves %d tokens; --max-model-len can ask for up to %d",
            original,
            longest,
        )
        return model
    logger.warning(
        "every request gets LongRoPE's long scaling, which transformers uses only past %d tokens",
        original,
    )
    layers = [_with_long_factors(layer) for layer in model.layers]
    return replace(model, layers=layers, context_length=longest)


def _with_long_factors(layer: LayerConfig) -> LayerConfig:
    if not (layer.attention and (rope := layer.attention.rope)):
        return layer
    rope = replace(rope, short_factor=rope.long_factor)
    return replace(layer, attention=replace(layer.attention, rope=rope))
