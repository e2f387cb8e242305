"""Describes Phi-3 and Phi-4, which are Mistral with fused projections and, in some, LongRoPE."""

from headrace.checkpoint.families import decoder
from headrace.checkpoint.families.family import Family, Fields, Settings

_LAYOUT = {"fused_qkv": "qkv_proj", "mlp_names": {"gate": "gate_up_proj", "up": "gate_up_proj"}}


def _describe(settings: Settings) -> Fields:
    scaling = settings.get("rope_scaling") or settings.get("rope_parameters") or {}
    if scaling.get("rope_type", scaling.get("type")) in ("su", "yarn"):  # LongRoPE's early names.
        settings = settings | {"rope_scaling": scaling | {"rope_type": "longrope"}}
    # Several checkpoints name a window that is longer than their context.
    window = settings.get("sliding_window")
    slides = window and window < settings["max_position_embeddings"]
    attention = decoder.describe_attention(
        settings, decoder.SLIDING if slides else decoder.FULL, allow_partial_rotary=True
    )
    layer = {"attention": attention, "intermediate_size": settings["intermediate_size"]}
    layers = [layer] * settings["num_hidden_layers"]
    return decoder.describe_decoder(settings, layers) | {"layout": _LAYOUT}


_DEFAULTS: Settings = {
    "max_position_embeddings": 4096,
    "original_max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5,
}
FAMILIES = {"phi3": Family("Phi3", _DEFAULTS, _describe, falls_back=True)}
