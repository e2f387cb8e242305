"""Describes Qwen3.5, with and without experts, and Qwen3-Next, which has the same layers.

It is a hybrid: most layers are Gated DeltaNets, which keep a recurrent state instead of a KV cache.
The other layers have full attention with a gated output, and rotate only part of each head.
"""

from functools import partial

from headrace.checkpoint.families import decoder
from headrace.checkpoint.families.dense.qwen import has_experts
from headrace.checkpoint.families.family import Family, Fields, Settings

_LAYOUT: Fields = {
    "shared_expert": "mlp.shared_expert",
    "shared_expert_gate": "mlp.shared_expert_gate",
}


def _describe(settings: Settings, *, sparse: bool) -> Fields:
    period = settings["full_attention_interval"]
    layer_types = decoder.layer_types_with_period(settings, period, decoder.LINEAR)
    layers = [_describe_layer(settings, each, sparse) for each in layer_types]
    fields = decoder.describe_decoder(settings, layers) | decoder.describe_attention_bias(settings)
    if sparse:
        fields["experts"] = decoder.describe_experts(settings)
    if decoder.LINEAR in layer_types:
        fields["delta"] = {
            "key_heads": settings["linear_num_key_heads"],
            "value_heads": settings["linear_num_value_heads"],
            "key_dim": settings["linear_key_head_dim"],
            "value_dim": settings["linear_value_head_dim"],
            "conv_size": settings["linear_conv_kernel_dim"],
        }
    return fields | {
        "layout": _LAYOUT,
        "zero_centered_norms": True,
        "qk_norm": True,
        "gated_attention": True,
    }


def _describe_next(settings: Settings) -> Fields:
    fields = _describe(settings, sparse=True)
    for index, layer in enumerate(fields["layers"]):
        if not has_experts({"decoder_sparse_step": 1} | settings, index):
            layer |= {"intermediate_size": settings["intermediate_size"], "sparse": False}
    fields["experts"]["normalized"] = bool(settings.get("norm_topk_prob", True))
    return fields | {"layout": _LAYOUT | {"fused_by_key_head": True}}


def _describe_layer(settings: Settings, layer_type: str, sparse: bool) -> Fields:
    # Beside its routed experts, a sparse layer has a shared expert that every token goes through.
    mlp_size = settings["shared_expert_intermediate_size" if sparse else "intermediate_size"]
    layer = {"intermediate_size": mlp_size, "sparse": sparse}
    if layer_type == decoder.LINEAR:
        return layer | {"mixer": "delta_net", "attention": None}
    attention = decoder.describe_attention(settings, layer_type, allow_partial_rotary=True)
    return layer | {"attention": attention}


_DEFAULTS: Settings = {
    "max_position_embeddings": 32768,
    "head_dim": 256,
    "partial_rotary_factor": 0.25,
    "full_attention_interval": 4,
}
FAMILIES = {
    "qwen3_next": Family("Qwen3Next", _DEFAULTS | {"num_key_value_heads": 2}, _describe_next),
    "qwen3_5_text": Family(
        "Qwen3_5", _DEFAULTS | {"num_key_value_heads": 4}, partial(_describe, sparse=False)
    ),
    "qwen3_5_moe_text": Family(
        "Qwen3_5Moe", _DEFAULTS | {"num_key_value_heads": 2}, partial(_describe, sparse=True)
    ),
}
