"""Describes Nemotron-H, the architecture of Nemotron 3.

Each layer is a single sublayer: Mamba-2, attention without RoPE, an MLP or a mixture of experts.
The MLPs and the experts have no gate, and square the ReLU of their up projection.
"""

from headrace.checkpoint.families import decoder, mamba, routers
from headrace.checkpoint.families.family import Family, Fields, Settings
from headrace.errors import StartupError

_LAYOUT = {
    "mixer_norm": "norm",
    "attention": "mixer",
    "mamba": "mixer",
    "mlp_norm": "norm",
    "mlp": "mixer",
    "mlp_names": {"gate": None},
    "router": "mixer.gate",
    "choice_bias": "mixer.gate.e_score_correction_bias",
    "experts": "mixer.experts",
    "shared_expert": "mixer.shared_experts",
    "renames": [(".embeddings.", ".embed_tokens."), (".norm_f.", ".norm.")],
}
# The letters of `hybrid_override_pattern`, which transformers 5 saves as `layers_block_type`.
_LETTERS = {"M": decoder.LINEAR, "*": decoder.FULL, "-": "mlp", "E": "moe"}
# transformers reads these older names in place of the present ones.
_OLD_NAMES = {
    "mamba_n_groups": "n_groups",
    "mamba_d_conv": "conv_kernel",
    "mamba_conv_bias": "use_conv_bias",
    "mamba_dt_limit": "time_step_limit",
}


def _describe(settings: Settings) -> Fields:
    settings = settings | {new: settings[old] for old, new in _OLD_NAMES.items() if old in settings}
    if settings["mamba_hidden_act"] not in ("silu", "swish"):
        raise StartupError(f"mamba_hidden_act {settings['mamba_hidden_act']!r} is not supported")
    if settings.get("mlp_bias"):
        raise StartupError("mlp_bias is not supported for nemotron_h")
    layer_types = settings.get("layers_block_type") or settings.get("layer_types")
    layer_types = layer_types or [_LETTERS.get(c, c) for c in settings["hybrid_override_pattern"]]
    layers = [_describe_layer(settings, each) for each in mamba.present_names(layer_types)]
    fields = decoder.describe_decoder(settings, layers)
    if any(layer["mixer"] == "mamba" for layer in layers):
        mamba.check_settings(settings, "use_conv_bias", "use_bias")
        fields["delta"] = {
            "key_heads": settings["n_groups"],
            "value_heads": settings["mamba_num_heads"],
            "key_dim": settings["ssm_state_size"],
            "value_dim": settings["mamba_head_dim"],
            "conv_size": settings["conv_kernel"],
        }
    if "moe" in layer_types:
        latent = {"latent_size": settings.get("moe_latent_size")}
        fields["experts"] = routers.describe_routed(settings) | latent
    norm_eps = settings["layer_norm_epsilon"]
    return fields | {"layout": _LAYOUT, "activation": "relu2", "norm_eps": norm_eps}


def _describe_layer(settings: Settings, layer_type: str) -> Fields:
    if layer_type == decoder.FULL:
        attention = decoder.describe_attention(settings, layer_type) | {"rope": None}
        return {"mixer": "attention", "attention": attention}
    if layer_type == decoder.LINEAR:
        return {"mixer": "mamba", "attention": None}
    if layer_type not in ("mlp", "moe"):
        raise StartupError(f"nemotron_h has no layer of type {layer_type!r}")
    sparse = layer_type == "moe"
    size = settings["moe_shared_expert_intermediate_size" if sparse else "intermediate_size"]
    return {"mixer": None, "attention": None, "intermediate_size": size, "sparse": sparse}


_DEFAULTS: Settings = {
    "max_position_embeddings": 4096,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "layer_norm_epsilon": 1e-5,
    "mamba_hidden_act": "silu",
    "n_groups": 8,
    "conv_kernel": 4,
    "norm_topk_prob": True,
}
FAMILIES = {"nemotron_h": Family("NemotronH", _DEFAULTS, _describe, "mlp_hidden_act", ("relu2",))}
