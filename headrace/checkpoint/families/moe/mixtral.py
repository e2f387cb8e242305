"""Describes Mixtral, which is Mistral with experts in place of every MLP."""

from headrace.checkpoint.families import decoder
from headrace.checkpoint.families.family import Family, Fields, Settings

# These are the names that transformers 4 gave, and that published checkpoints have.
RENAMES = (
    (".block_sparse_moe.", ".mlp."),
    (".w1.", ".gate_proj."),
    (".w3.", ".up_proj."),
    (".w2.", ".down_proj."),
)


def _describe(settings: Settings) -> Fields:
    layer_types = decoder.layer_types_sliding_from(settings, 0)
    layers = [decoder.describe_layer(settings, each, sparse=True) for each in layer_types]
    return decoder.describe_decoder(settings, layers) | {
        "experts": decoder.describe_experts(settings, size_setting="intermediate_size"),
        "layout": {"renames": RENAMES},
    }


_DEFAULTS: Settings = {
    "max_position_embeddings": 131072,
    "num_key_value_heads": 8,
    "sliding_window": None,
    "rope_theta": 1e6,
    "rms_norm_eps": 1e-5,
}
FAMILIES = {"mixtral": Family("Mixtral", _DEFAULTS, _describe)}
