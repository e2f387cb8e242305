"""Describes Mistral, which is Llama with an optional sliding window and no biases.

Ministral slides in only some layers, and Ministral 3 scales its queries up at far positions.
Mistral 3 has one of these as its text model, beside a vision tower. Devstral is Mistral or
Mistral 3.
"""

from headrace.checkpoint.families import decoder
from headrace.checkpoint.families.family import Family, Fields, Settings
from headrace.errors import StartupError

# Ministral 3 has this RoPE scaling when config.json names none.
_YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16.0,
    "original_max_position_embeddings": 16384,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.1,
}


def _describe(settings: Settings) -> Fields:
    layer_types = decoder.layer_types_sliding_from(settings, 0)
    layers = [decoder.describe_layer(settings, each) for each in layer_types]
    return decoder.describe_decoder(settings, layers)


def _describe_ministral3(settings: Settings) -> Fields:
    trained = settings.get("rope_parameters") or settings.get("rope_scaling") or _YARN
    fields = _describe(settings | {"rope_parameters": trained})
    if growth := trained.get("llama_4_scaling_beta"):
        fields["query_growth"] = growth, trained["original_max_position_embeddings"]
    return fields


def _describe_mistral3(settings: Settings) -> Fields:
    text_type = settings["text_model_type"] or "mistral"
    if text_type not in _TEXT_MODELS:
        raise StartupError(f"a mistral3 model whose text_config is {text_type} is not supported")
    family = _TEXT_MODELS[text_type]
    return family.describe(family.defaults | settings)


_DEFAULTS: Settings = {
    "max_position_embeddings": 131072,
    "num_key_value_heads": 8,
    "sliding_window": 4096,
}
_MINISTRAL3_DEFAULTS = _DEFAULTS | {
    "max_position_embeddings": 262144,
    "head_dim": 128,
    "rms_norm_eps": 1e-5,
    "sliding_window": None,
}
_TEXT_MODELS = {
    "mistral": Family("Mistral", _DEFAULTS, _describe),
    "ministral": Family("Ministral", _DEFAULTS, _describe, falls_back=True),
    "ministral3": Family("Ministral3", _MINISTRAL3_DEFAULTS, _describe_ministral3, falls_back=True),
}
FAMILIES = _TEXT_MODELS | {
    "mistral3_text": Family("Mistral3", {"tie_word_embeddings": True}, _describe_mistral3)
}
