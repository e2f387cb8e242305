"""Describes Mistral, which is Llama with an optional sliding window and no biases."""

from headrace.checkpoint.families import decoder
from headrace.checkpoint.families.family import Family, Fields, Settings


def _describe(settings: Settings) -> Fields:
    layer_types = decoder.layer_types_sliding_from(settings, 0)
    layers = [decoder.describe_layer(settings, each) for each in layer_types]
    return decoder.describe_decoder(settings, layers)


_DEFAULTS: Settings = {
    "max_position_embeddings": 131072,
    "num_key_value_heads": 8,
    "sliding_window": 4096,
}
FAMILIES = {"mistral": Family("Mistral", _DEFAULTS, _describe)}
