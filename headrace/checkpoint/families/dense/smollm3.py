"""Describes SmolLM3, which is Llama without RoPE in every fourth layer."""

from headrace.checkpoint.families import decoder
from headrace.checkpoint.families.family import Family, Fields, Settings


def _describe(settings: Settings) -> Fields:
    layers = []
    for index in range(settings["num_hidden_layers"]):
        if listed := settings.get("no_rope_layers"):
            rotates = listed[index]  # Despite the setting's name, 1 stands for a layer with RoPE.
        else:
            rotates = (index + 1) % settings["no_rope_layer_interval"]
        if layer_types := settings.get("layer_types"):
            slides = layer_types[index] == decoder.SLIDING
        else:
            slides = settings.get("use_sliding_window") and not rotates
        layers.append(decoder.describe_layer(settings, decoder.SLIDING if slides else decoder.FULL))
        if not rotates:
            layers[-1]["attention"]["rope"] = None
    fields = decoder.describe_decoder(settings, layers) | decoder.describe_attention_bias(settings)
    return fields | {"mlp_bias": bool(settings.get("mlp_bias"))}


_DEFAULTS: Settings = {
    "max_position_embeddings": 32768,
    "num_key_value_heads": 4,
    "rope_theta": 2e6,
    "no_rope_layer_interval": 4,
    "sliding_window": None,
    "tie_word_embeddings": True,
}
FAMILIES = {"smollm3": Family("SmolLM3", _DEFAULTS, _describe, falls_back=True)}
