"""Describes Gemma 2, which alternates sliding and full attention, and soft-caps their scores."""

from headrace.checkpoint.families import decoder
from headrace.checkpoint.families.dense.gemma import describe_shared, gemma_family
from headrace.checkpoint.families.family import Fields, Settings


def _describe(settings: Settings) -> Fields:
    layer_types = decoder.layer_types_with_period(settings, 2, decoder.SLIDING)
    layers = [decoder.describe_layer(settings, each) for each in layer_types]
    for layer in layers:
        layer["attention"]["score_cap"] = settings["attn_logit_softcapping"]
    fields = decoder.describe_decoder(settings, layers) | describe_shared(settings)
    scale = settings["query_pre_attn_scalar"] ** -0.5
    return fields | {"zero_centered_norms": True, "attention_scale": scale, "qk_norm": False}


_DEFAULTS: Settings = {
    "max_position_embeddings": 8192,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "tie_word_embeddings": True,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "attn_logit_softcapping": 50.0,
    "final_logit_softcapping": 30.0,
}
FAMILIES = {"gemma2": gemma_family("Gemma2", _DEFAULTS, _describe)}
