"""Describes Granite 4.

Its layers have Mamba-2 or attention, and then an MLP with or without experts beside it. The models
whose names have no "h" use attention in every layer. All have Granite 3's multipliers.
"""

from headrace.checkpoint.families import decoder, mamba
from headrace.checkpoint.families.dense.granite import MOE_LAYOUT, describe_multipliers
from headrace.checkpoint.families.family import Family, Fields, Settings


def _describe(settings: Settings) -> Fields:
    named = mamba.present_names(settings.get("layers_block_type") or settings["layer_types"])
    layer_types = decoder.checked_layer_types(settings, named, decoder.LINEAR)
    layers = [_describe_layer(settings, each) for each in layer_types]
    fields = decoder.describe_decoder(settings, layers) | decoder.describe_attention_bias(settings)
    if settings["num_local_experts"]:
        fields["experts"] = decoder.describe_experts(settings, size_setting="intermediate_size")
    if decoder.LINEAR in layer_types:
        mamba.check_settings(settings, "mamba_conv_bias", "mamba_proj_bias")
        heads = settings["mamba_n_heads"]
        fields["delta"] = {
            "key_heads": settings["mamba_n_groups"],
            "value_heads": heads,
            "key_dim": settings["mamba_d_state"],
            "value_dim": settings["mamba_expand"] * settings["hidden_size"] // heads,
            "conv_size": settings["mamba_d_conv"],
        }
    return fields | describe_multipliers(settings) | {"layout": MOE_LAYOUT}


def _describe_layer(settings: Settings, layer_type: str) -> Fields:
    mlp_size, sparse = settings["shared_intermediate_size"], bool(settings["num_local_experts"])
    layer = {"intermediate_size": mlp_size, "sparse": sparse}
    if layer_type == decoder.LINEAR:
        return layer | {"mixer": "mamba", "attention": None}
    attention = decoder.describe_attention(settings, layer_type)
    if settings.get("position_embedding_type") != "rope":
        attention["rope"] = None
    return layer | {"attention": attention}


_DEFAULTS: Settings = {
    "max_position_embeddings": 2048,
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
    "shared_intermediate_size": 1024,
    "mamba_n_heads": 128,
    "mamba_n_groups": 1,
    "mamba_d_state": 256,
    "mamba_d_conv": 4,
    "mamba_expand": 2,
}
FAMILIES = {"granitemoehybrid": Family("GraniteMoeHybrid", _DEFAULTS, _describe, falls_back=True)}
