"""Reads the settings that all decoder families share. Each family's file builds on these."""

from headrace.checkpoint.families.family import Fields, Settings
from headrace.checkpoint.families.rope import describe_rope
from headrace.errors import StartupError

# The values of `layer_types`.
FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"


def describe_decoder(settings: Settings, layers: list[Fields]) -> Fields:
    """Returns the fields of `ModelConfig` that every family sets in the same way."""
    attentions = [layer["attention"] for layer in layers if layer["attention"]]
    if not attentions:
        raise StartupError("a model with no attention layer is not supported")
    context_length = settings["max_position_embeddings"]
    for rope in filter(None, (attention["rope"] for attention in attentions)):
        original = rope["original_max_position_embeddings"]
        if rope["rope_type"] == "yarn":  # It often goes beyond what max_position_embeddings says.
            context_length = max(context_length, int(original * float(rope["factor"])))
        elif rope["rope_type"] == "longrope":  # See `long_rope.py` for a longer context.
            context_length = min(context_length, original)
    return {
        "model_type": settings["model_type"],
        "context_length": context_length,
        "vocab_size": settings["vocab_size"],
        "hidden_size": settings["hidden_size"],
        "layers": layers,
        "norm_eps": settings.get("rms_norm_eps", 1e-6),
        "tied_embeddings": bool(settings.get("tie_word_embeddings")),
    }


def describe_attention_bias(settings: Settings) -> Fields:
    """Applies `attention_bias`, which gives all four of attention's projections a bias."""
    biased = bool(settings.get("attention_bias"))
    return {"qkv_bias": biased, "output_bias": biased}


def describe_layer(settings: Settings, layer_type: str, *, sparse: bool = False) -> Fields:
    """Returns a `LayerConfig` with attention, and with an MLP or, if `sparse`, with experts."""
    return {
        "intermediate_size": 0 if sparse else settings["intermediate_size"],
        "attention": describe_attention(settings, layer_type),
        "sparse": sparse,
    }


def describe_attention(
    settings: Settings, layer_type: str, *, allow_partial_rotary: bool = False
) -> Fields:
    """Returns the `Attention` of a full or a sliding layer."""
    heads = settings["num_attention_heads"]
    return {
        "heads": heads,
        "kv_heads": settings.get("num_key_value_heads") or heads,
        "head_dim": settings.get("head_dim") or settings["hidden_size"] // heads,
        "window": settings["sliding_window"] if layer_type == SLIDING else None,
        "rope": describe_rope(settings, allow_partial_rotary),
    }


def describe_experts(
    settings: Settings,
    *,
    top_k_setting: str = "num_experts_per_tok",
    size_setting: str = "moe_intermediate_size",
    normalized: bool = True,
) -> Fields:
    """Returns the `ExpertsConfig`. Families differ in the names of two of its settings."""
    return {
        "count": settings.get("num_local_experts") or settings["num_experts"],
        "top_k": settings[top_k_setting],
        "size": settings[size_setting],
        "normalized": normalized,
    }


def with_rope_of(layer_type: str, settings: Settings) -> Settings:
    """Returns the settings for one type of layer, in a family whose types differ in their RoPE.

    `rope_parameters` has a section for each type. The older `rope_scaling` is for full attention.
    """
    parameters = (settings.get("rope_parameters") or {}).get(layer_type) or {}
    if layer_type == FULL:
        parameters = parameters | (settings.get("rope_scaling") or {})
    return settings | {"rope_parameters": parameters, "rope_scaling": None}


def layer_types_sliding_from(settings: Settings, first_sliding: int) -> list[str]:
    """Returns `layer_types`. Without that setting, the layers from `first_sliding` on slide."""
    layer_types = settings.get("layer_types") or [
        SLIDING if index >= first_sliding else FULL
        for index in range(settings["num_hidden_layers"])
    ]
    return checked_layer_types(settings, layer_types, SLIDING)


def layer_types_with_period(settings: Settings, period: int, other_type: str) -> list[str]:
    """Returns `layer_types`. Without that setting, every `period`-th layer has full attention."""
    layer_types = settings.get("layer_types") or [
        other_type if (index + 1) % period else FULL
        for index in range(settings["num_hidden_layers"])
    ]
    return checked_layer_types(settings, layer_types, other_type)


def checked_layer_types(settings: Settings, layer_types: list[str], other_type: str) -> list[str]:
    """Returns `layer_types`, if it gives each layer full attention or `other_type`."""
    count = settings["num_hidden_layers"]
    if len(layer_types) != count or not set(layer_types) <= {FULL, other_type}:
        raise StartupError(f"layer_types must say {FULL} or {other_type} for each layer")
    return list(layer_types)
