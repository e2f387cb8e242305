"""Describes GLM-4.5 to 4.7: attention that rotates half of each head, and DeepSeek V3's experts."""

from headrace.checkpoint.families import decoder, routers
from headrace.checkpoint.families.family import Family, Fields, Settings


def _describe(settings: Settings) -> Fields:
    attention = decoder.describe_attention(settings, decoder.FULL, allow_partial_rotary=True)
    layers = [
        {"attention": attention} | routers.describe_mlp(settings, index)
        for index in range(settings["num_hidden_layers"])
    ]
    return decoder.describe_decoder(settings, layers) | {
        "experts": routers.describe_routed(settings),
        "layout": {"renames": routers.mtp_renames(settings)},
        "qkv_bias": bool(settings.get("attention_bias")),
        "qk_norm": bool(settings.get("use_qk_norm")),
    }


_DEFAULTS: Settings = {
    "max_position_embeddings": 131072,
    "num_key_value_heads": 8,
    "partial_rotary_factor": 0.5,
    "rms_norm_eps": 1e-5,
    "first_k_dense_replace": 1,
    "n_shared_experts": 1,
    "norm_topk_prob": True,
    "num_nextn_predict_layers": 1,
}
FAMILIES = {"glm4_moe": Family("Glm4Moe", _DEFAULTS, _describe, falls_back=True)}
