"""Describes Granite, which is Llama with four multipliers, and its variants with experts."""

from headrace.checkpoint.families import decoder
from headrace.checkpoint.families.dense.llama import describe_llama
from headrace.checkpoint.families.family import Family, Fields, Settings

MOE_LAYOUT = {
    "router": "block_sparse_moe.router",
    "experts": "block_sparse_moe.experts",
    "mlp": "shared_mlp",
    "shared_expert": "shared_mlp",
    "mlp_names": {"gate": "input_linear", "up": "input_linear", "down": "output_linear"},
    "renames": (
        ("moe.input_linear.weight", "moe.experts.gate_up_proj"),
        ("moe.output_linear.weight", "moe.experts.down_proj"),
        (".router.layer.", ".router."),
    ),
}


def describe_multipliers(settings: Settings) -> Fields:
    return {
        "input_scale": settings.get("embedding_multiplier", 1.0),
        "attention_scale": settings.get("attention_multiplier", 1.0),
        "residual_scale": settings.get("residual_multiplier", 1.0),
        "logit_scale": 1 / settings.get("logits_scaling", 1.0),
    }


def _describe_dense(settings: Settings) -> Fields:
    return describe_llama(settings) | describe_multipliers(settings)


def _describe_moe(settings: Settings) -> Fields:
    layer = decoder.describe_layer(settings, decoder.FULL, sparse=True)
    if settings["model_type"] == "granitemoeshared":
        layer["intermediate_size"] = settings.get("shared_intermediate_size", 0)
    fields = decoder.describe_decoder(settings, [layer] * settings["num_hidden_layers"])
    fields |= decoder.describe_attention_bias(settings) | describe_multipliers(settings)
    experts = decoder.describe_experts(settings, size_setting="intermediate_size")
    return fields | {"experts": experts, "layout": MOE_LAYOUT}


_DEFAULTS: Settings = {"max_position_embeddings": 2048}
FAMILIES = {
    "granite": Family("Granite", _DEFAULTS, _describe_dense, falls_back=True),
    "granitemoe": Family("GraniteMoe", _DEFAULTS, _describe_moe, falls_back=True),
    "granitemoeshared": Family("GraniteMoeShared", _DEFAULTS, _describe_moe, falls_back=True),
}
