"""Describes MiniMax-M2: Mixtral with a sigmoid router, and norms on all queries and all keys."""

from headrace.checkpoint.families import decoder
from headrace.checkpoint.families.family import Family, Fields, Settings
from headrace.checkpoint.families.moe.mixtral import RENAMES
from headrace.errors import StartupError

# transformers ignores these settings of the maker's code. Only these values match the layers.
_FIXED_SETTINGS = {
    "use_qk_norm": True,
    "qk_norm_type": "per_layer",
    "scoring_func": "sigmoid",
    "use_routing_bias": True,
    "shared_intermediate_size": 0,
    "sliding_window": None,
}


def _describe(settings: Settings) -> Fields:
    for name, value in _FIXED_SETTINGS.items():
        if settings.get(name, value) != value:
            raise StartupError(f"{name} {settings[name]!r} is not supported for minimax_m2")
    if rotary_dim := settings.get("rotary_dim"):
        settings = {"partial_rotary_factor": rotary_dim / settings["head_dim"]} | settings
    attention = decoder.describe_attention(settings, decoder.FULL, allow_partial_rotary=True)
    layers = [{"attention": attention, "sparse": True}] * settings["num_hidden_layers"]
    experts = decoder.describe_experts(settings, size_setting="intermediate_size")
    return decoder.describe_decoder(settings, layers) | {
        "experts": experts | {"sigmoid": True},
        "layout": {"choice_bias": "mlp.e_score_correction_bias", "renames": RENAMES},
        "joint_qk_norm": True,
    }


_DEFAULTS: Settings = {
    "max_position_embeddings": 196608,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "rope_theta": 5e6,
}
FAMILIES = {"minimax_m2": Family("MiniMaxM2", _DEFAULTS, _describe, falls_back=True)}
