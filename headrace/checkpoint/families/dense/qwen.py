"""Describes Qwen2, Qwen3, Qwen3 with experts, and the text models of Qwen3-VL.

Qwen2 is Llama with a bias on the queries, keys and values. Qwen3 normalizes the queries and keys
instead. In all of them, the sliding window applies only under `use_sliding_window`.
"""

from headrace.checkpoint.families import decoder
from headrace.checkpoint.families.family import Family, Fields, Settings


def _describe_qwen2(settings: Settings) -> Fields:
    return _describe_dense(settings) | {"qkv_bias": True}


def _describe_qwen3(settings: Settings) -> Fields:
    return _describe_dense(settings) | decoder.describe_attention_bias(settings) | {"qk_norm": True}


def _describe_qwen3_moe(settings: Settings) -> Fields:
    layers = [
        _describe_layer(settings, layer_type, sparse=has_experts(settings, index))
        for index, layer_type in enumerate(decoder.layer_types_sliding_from(settings, 0))
    ]
    fields = decoder.describe_decoder(settings, layers) | decoder.describe_attention_bias(settings)
    if any(layer["sparse"] for layer in layers):
        normalized = bool(settings.get("norm_topk_prob"))
        fields["experts"] = decoder.describe_experts(settings, normalized=normalized)
    return fields | {"qk_norm": True}


def _describe_qwen3_vl_moe(settings: Settings) -> Fields:
    return _describe_qwen3_moe(settings | {"norm_topk_prob": True})  # Whatever config.json says.


def _describe_dense(settings: Settings) -> Fields:
    layer_types = decoder.layer_types_sliding_from(settings, settings["max_window_layers"])
    layers = [_describe_layer(settings, each) for each in layer_types]
    return decoder.describe_decoder(settings, layers)


def _describe_layer(settings: Settings, layer_type: str, *, sparse: bool = False) -> Fields:
    if not settings.get("use_sliding_window"):
        layer_type = decoder.FULL
    return decoder.describe_layer(settings, layer_type, sparse=sparse)


def has_experts(settings: Settings, index: int) -> bool:
    if index in (settings.get("mlp_only_layers") or ()):
        return False
    return bool((index + 1) % settings["decoder_sparse_step"] == 0)


_DEFAULTS: Settings = {"max_position_embeddings": 32768, "sliding_window": 4096}
_DENSE_DEFAULTS = _DEFAULTS | {"num_key_value_heads": 32, "max_window_layers": 28}
_MOE_DEFAULTS = _DEFAULTS | {"num_key_value_heads": 4, "decoder_sparse_step": 1}
_VL_DEFAULTS: Settings = {"max_position_embeddings": 128000, "rope_theta": 5e5}
FAMILIES = {
    "qwen3_vl_text": Family(
        "Qwen3VL", _DENSE_DEFAULTS | _VL_DEFAULTS | {"head_dim": 128}, _describe_qwen3
    ),
    "qwen3_vl_moe_text": Family(
        "Qwen3VLMoe",
        _MOE_DEFAULTS | _VL_DEFAULTS | {"num_key_value_heads": 16},
        _describe_qwen3_vl_moe,
    ),
    "qwen2": Family("Qwen2", _DENSE_DEFAULTS, _describe_qwen2),
    "qwen3": Family("Qwen3", _DENSE_DEFAULTS | {"head_dim": 128}, _describe_qwen3),
    "qwen3_moe": Family("Qwen3Moe", _MOE_DEFAULTS, _describe_qwen3_moe),
}
