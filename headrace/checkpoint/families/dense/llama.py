"""Describes Llama, whose layers the other families vary."""

from headrace.checkpoint.families import decoder
from headrace.checkpoint.families.family import Family, Fields, Settings


def describe_llama(settings: Settings) -> Fields:
    layer_types = [decoder.FULL] * settings["num_hidden_layers"]  # Whatever `layer_types` says.
    layers = [decoder.describe_layer(settings, each) for each in layer_types]
    fields = decoder.describe_decoder(settings, layers) | decoder.describe_attention_bias(settings)
    return fields | {"mlp_bias": bool(settings.get("mlp_bias"))}


FAMILIES = {"llama": Family("Llama", {"max_position_embeddings": 2048}, describe_llama)}
