"""Describes the text models of Gemma 3 and Gemma 4.

Both mix sliding and full attention, and give each of the two layer types its own RoPE settings. In
Gemma 4 the full layers also have larger heads, and the last layers may reuse earlier layers' KV.
"""

from functools import partial

from headrace.checkpoint.families import decoder
from headrace.checkpoint.families.decoder import FULL, SLIDING
from headrace.checkpoint.families.family import Family, Fields, Settings
from headrace.errors import StartupError

_GEMMA4_FULL_ROPE = {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}
_LAYOUT = {
    "mlp_norm": "pre_feedforward_layernorm",
    "router": "router.proj",
    "experts": "experts",
    "shared_expert": "mlp",
}


def _describe_gemma3(settings: Settings) -> Fields:
    layers = [
        decoder.describe_layer(_with_rope_of(layer_type, settings), layer_type)
        for layer_type in _layer_types(settings)
    ]
    fields = decoder.describe_decoder(settings, layers) | describe_shared(settings)
    scale = settings["query_pre_attn_scalar"] ** -0.5
    return fields | {"zero_centered_norms": True, "attention_scale": scale}


def _describe_gemma4(settings: Settings) -> Fields:
    # The "unified" variant differs only in its vision and audio parts, so it runs as plain Gemma 4.
    settings = settings | {"model_type": "gemma4_text"}
    layer_types = [*_layer_types(settings)[:-1], FULL]  # The last layer always has full attention.
    layers = [_describe_gemma4_layer(settings, *each) for each in enumerate(layer_types)]
    fields = decoder.describe_decoder(settings, layers)
    if settings.get("enable_moe_block"):
        fields["experts"] = decoder.describe_experts(settings, top_k_setting="top_k_experts")
    fields |= describe_shared(settings)
    per_layer_size = settings["hidden_size_per_layer_input"] or 0
    if per_layer_size and settings["vocab_size_per_layer_input"] != settings["vocab_size"]:
        raise StartupError("a vocab_size_per_layer_input other than vocab_size is not supported")
    _share_kv(settings, layers, layer_types)
    return fields | {
        "attention_scale": 1.0,
        "v_norm": True,
        "per_layer_size": per_layer_size,
        "layer_scalars": True,
    }


def describe_shared(settings: Settings) -> Fields:
    """Returns the fields that the generations of Gemma set alike."""
    return decoder.describe_attention_bias(settings) | {
        "layout": _LAYOUT,
        "output_norms": True,
        "activation": "gelu",
        "qk_norm": True,
        "embedding_scale": settings["hidden_size"] ** 0.5,
        "logit_cap": settings.get("final_logit_softcapping"),
    }


def _layer_types(settings: Settings) -> list[str]:
    return decoder.layer_types_with_period(settings, settings["sliding_window_pattern"], SLIDING)


def _with_rope_of(layer_type: str, settings: Settings) -> Settings:
    layer_settings = decoder.with_rope_of(layer_type, settings)
    if layer_type == SLIDING:
        layer_settings["rope_theta"] = settings["rope_local_base_freq"]
    return layer_settings


def _describe_gemma4_layer(settings: Settings, index: int, layer_type: str) -> Fields:
    overrides = _head_overrides(settings, index, layer_type)
    layer_settings = _with_rope_of(layer_type, settings | overrides | {"rope_scaling": None})
    if layer_type == FULL and not layer_settings["rope_parameters"]:
        layer_settings["rope_parameters"] = _GEMMA4_FULL_ROPE
    return decoder.describe_layer(layer_settings, layer_type) | {
        "sparse": bool(settings.get("enable_moe_block")),  # The experts run beside the MLP.
        "keys_as_values": layer_type == FULL and bool(settings.get("attention_k_eq_v")),
    }


def _head_overrides(settings: Settings, index: int, layer_type: str) -> Settings:
    """Returns the head size and KV head count that a Gemma 4 layer has instead of the model's.

    A config.json lists these in `per_layer_config`, or else gives them once for all full layers.
    """
    if "per_layer_config" in settings:
        by_layer = {int(key): value for key, value in (settings["per_layer_config"] or {}).items()}
        overrides: Settings = by_layer.get(index, {})
        if unknown := overrides.keys() - {"head_dim", "num_key_value_heads"}:
            raise StartupError(f"{min(unknown)} in per_layer_config is not supported")
        return overrides
    if layer_type == SLIDING:
        return {}
    overrides = {"head_dim": settings["global_head_dim"]}
    if settings.get("attention_k_eq_v") and settings.get("num_global_key_value_heads"):
        overrides["num_key_value_heads"] = settings["num_global_key_value_heads"]
    return overrides


def _share_kv(settings: Settings, layers: list[Fields], layer_types: list[str]) -> None:
    """Updates the last `num_kv_shared_layers` layers, which have no keys and values of their own.

    Each reads those of the last layer of its type that has some.
    """
    first_shared = len(layers) - settings.get("num_kv_shared_layers", 0)
    sources: dict[str, int] = {}
    for index, (layer, layer_type) in enumerate(zip(layers, layer_types, strict=True)):
        if index < first_shared:
            sources[layer_type] = index
            continue
        source = sources.get(layer_type)
        if source is None or layers[source]["attention"] != layer["attention"]:
            raise StartupError(f"num_kv_shared_layers leaves layer {index} no layer to read from")
        layer["kv_from"] = source
        if settings.get("use_double_wide_mlp"):
            layer["intermediate_size"] *= 2


_DEFAULTS: Settings = {
    "max_position_embeddings": 131072,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "tie_word_embeddings": True,
    "sliding_window_pattern": 6,
    "rope_local_base_freq": 10000.0,
}
_GEMMA3_DEFAULTS = _DEFAULTS | {
    "vocab_size": 262208,
    "query_pre_attn_scalar": 256,
    "rope_theta": 1e6,
    "sliding_window": 4096,
}
_GEMMA4_DEFAULTS = _DEFAULTS | {
    "global_head_dim": 512,
    "sliding_window": 512,
    "hidden_size_per_layer_input": 256,
    "vocab_size_per_layer_input": 262144,
}
_UNIFIED_DEFAULTS = _GEMMA4_DEFAULTS | {
    "max_position_embeddings": 262144,
    "sliding_window": 1024,
    "hidden_size_per_layer_input": 0,
}
gemma_family = partial(
    Family, activation_setting="hidden_activation", activations=("gelu_pytorch_tanh",)
)
FAMILIES = {
    "gemma3_text": gemma_family("Gemma3", _GEMMA3_DEFAULTS, _describe_gemma3),
    "gemma4_text": gemma_family("Gemma4", _GEMMA4_DEFAULTS, _describe_gemma4),
    "gemma4_unified_text": gemma_family("Gemma4Unified", _UNIFIED_DEFAULTS, _describe_gemma4),
}
