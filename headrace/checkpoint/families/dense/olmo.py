"""Describes OLMo 2 and OLMo 3, which norm each sublayer's output instead of its input.

They also norm the queries and the keys, over all heads at once. OLMo 3 slides in three layers out
of four, and scales RoPE only in the others.
"""

from headrace.checkpoint.families import decoder
from headrace.checkpoint.families.family import Family, Fields, Settings


def _describe_olmo2(settings: Settings) -> Fields:
    layers = [decoder.describe_layer(settings, decoder.FULL)] * settings["num_hidden_layers"]
    return _describe(settings, layers)


def _describe_olmo3(settings: Settings) -> Fields:
    rope = settings.get("rope_parameters") or {}
    if rope and rope.keys().isdisjoint((decoder.FULL, decoder.SLIDING)):
        # One section for all layers means what `rope_scaling` and `rope_theta` do.
        theta = rope.get("rope_theta", settings["rope_theta"])
        settings = settings | {"rope_parameters": {decoder.FULL: rope}, "rope_theta": theta}
    layers = [
        decoder.describe_layer(decoder.with_rope_of(layer_type, settings), layer_type)
        for layer_type in decoder.layer_types_with_period(settings, 4, decoder.SLIDING)
    ]
    return _describe(settings, layers)


def _describe(settings: Settings, layers: list[Fields]) -> Fields:
    fields = decoder.describe_decoder(settings, layers) | decoder.describe_attention_bias(settings)
    layout = {"mixer_norm": None, "mlp_norm": None}
    return fields | {"layout": layout, "output_norms": True, "joint_qk_norm": True}


_DEFAULTS: Settings = {"max_position_embeddings": 2048, "rms_norm_eps": 1e-5}
_OLMO3_DEFAULTS = _DEFAULTS | {"rope_theta": 5e5, "sliding_window": 4096}
FAMILIES = {
    "olmo2": Family("Olmo2", _DEFAULTS, _describe_olmo2, falls_back=True),
    "olmo3": Family("Olmo3", _OLMO3_DEFAULTS, _describe_olmo3, falls_back=True),
}
