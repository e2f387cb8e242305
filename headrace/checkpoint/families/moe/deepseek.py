"""Describes DeepSeek V2 and V3 and GLM-4.7-Flash: latent attention, and routed experts."""

import math

from headrace.checkpoint.families import decoder, routers
from headrace.checkpoint.families.family import Family, Fields, Settings
from headrace.checkpoint.families.rope import describe_rope
from headrace.errors import StartupError

_SIZES = ("kv_lora_rank", "q_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")


def _describe_attention(settings: Settings) -> Fields:
    """Returns attention in its absorbed form, where all heads share one KV head."""
    rope, rope_dim = describe_rope(settings, False), settings["qk_rope_head_dim"]
    if rope_dim < 2 or rope_dim % 2:
        raise StartupError(f"qk_rope_head_dim must be a positive even number, not {rope_dim}")
    scale = (settings["qk_nope_head_dim"] + rope_dim) ** -0.5
    if rope["rope_type"] != "default":  # YaRN's factor applies to all of a query and of a key.
        growth = 0.1 * math.log(max(rope.get("factor", 1), 1))
        scale *= (1 + growth * rope.get("mscale_all_dim", 0)) ** 2
    latent = {name: settings[name] for name in _SIZES}
    return {
        "heads": settings["num_attention_heads"],
        "kv_heads": 1,
        "head_dim": settings["kv_lora_rank"] + rope_dim,
        "window": None,
        "rope": rope,
        "latent": latent | {"rope_interleave": bool(settings["rope_interleave"]), "scale": scale},
    }


def _describe(settings: Settings) -> Fields:
    is_v2, count = settings["model_type"] == "deepseek_v2", settings["num_hidden_layers"]
    fixed = {"attention_bias": False, "mlp_bias": False, "moe_layer_freq": 1}
    if is_v2:  # On the first, transformers and DeepSeek's own code disagree.
        fixed |= {"norm_topk_prob": False, "rope_interleave": True}
    for name, value in fixed.items():
        if settings.get(name) not in (None, value):
            raise StartupError(
                f"{name} {settings[name]!r} is not supported for {settings['model_type']}"
            )
    if types := settings.get("mlp_layer_types"):
        dense = types.count("dense")
        if types != ["dense"] * dense + ["sparse"] * (count - dense):
            raise StartupError("mlp_layer_types must list each layer, with the dense ones first")
        settings = settings | {"first_k_dense_replace": dense}
    mixer = {"mixer": "latent_attention", "attention": _describe_attention(settings)}
    layers = [mixer | routers.describe_mlp(settings, index) for index in range(count)]
    return decoder.describe_decoder(settings, layers) | {
        "experts": routers.describe_routed(settings, sigmoid=not is_v2),
        "layout": {"renames": routers.mtp_renames(settings)},
    }


_V2: Settings = {
    "max_position_embeddings": 2048,
    "kv_lora_rank": 512,
    "q_lora_rank": 1536,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "rope_interleave": True,
    "first_k_dense_replace": 0,
    "n_shared_experts": 2,
}
_V3 = _V2 | {
    "max_position_embeddings": 4096,
    "first_k_dense_replace": 3,
    "n_shared_experts": 1,
    "n_group": 8,
    "topk_group": 4,
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
    "num_nextn_predict_layers": 1,
}
_GLM = _V3 | {
    "max_position_embeddings": 202752,
    "q_lora_rank": 768,
    "qk_nope_head_dim": 192,
    "v_head_dim": 256,
    "rms_norm_eps": 1e-5,
    "first_k_dense_replace": 1,
    "n_group": 1,
    "topk_group": 1,
    "routed_scaling_factor": 1.8,
}
FAMILIES = {
    "deepseek_v2": Family("DeepseekV2", _V2, _describe),
    "deepseek_v3": Family("DeepseekV3", _V3, _describe),
    "glm4_moe_lite": Family("Glm4MoeLite", _GLM, _describe),
}
