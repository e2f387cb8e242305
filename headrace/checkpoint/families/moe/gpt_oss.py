"""Describes gpt-oss.

Its layers alternate between sliding and full attention, and each head has an attention sink. Every
MLP is a mixture of experts, which have biases and a clamped SwiGLU.
"""

from headrace.checkpoint.families import decoder
from headrace.checkpoint.families.family import Family, Fields, Settings

# Unlike other families, gpt-oss has this RoPE scaling when config.json names none.
_YARN = {
    "rope_type": "yarn",
    "factor": 32.0,
    "original_max_position_embeddings": 4096,
    "truncate": False,
}


def _describe(settings: Settings) -> Fields:
    settings = settings | {"rope_parameters": settings.get("rope_parameters") or _YARN}
    layer_types = decoder.layer_types_with_period(settings, 2, decoder.SLIDING)
    layers = [decoder.describe_layer(settings, each, sparse=True) for each in layer_types]
    fields = decoder.describe_decoder(settings, layers) | decoder.describe_attention_bias(settings)
    experts = decoder.describe_experts(settings, size_setting="intermediate_size")
    experts["clamped_swiglu"] = settings["swiglu_limit"], settings["swiglu_alpha"]
    experts["biased"] = True
    layout = {"router": "mlp.router", "transposed_stacks": True}
    return fields | {"experts": experts, "attention_sinks": True, "layout": layout}


_DEFAULTS: Settings = {
    "max_position_embeddings": 131072,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "attention_bias": True,
    "sliding_window": 128,
    "rope_theta": 150000.0,
    "rms_norm_eps": 1e-5,
    "num_experts_per_tok": 4,
    "swiglu_limit": 7.0,
    "swiglu_alpha": 1.702,
}
FAMILIES = {"gpt_oss": Family("GptOss", _DEFAULTS, _describe)}
