"""Describes Gemma 4's assistant: a few narrow Gemma layers that read their target's KV cache."""

from headrace.checkpoint.families.describe import describe as describe_model
from headrace.checkpoint.families.family import Fields, Settings
from headrace.checkpoint.model_config import ModelConfig
from headrace.errors import StartupError

_MODEL_TYPES = ("gemma4_assistant", "gemma4_unified_assistant")


def matches(config_json: Settings) -> bool:
    return config_json.get("model_type") in _MODEL_TYPES


def describe(config_json: Settings, target: ModelConfig) -> Fields:
    if target.model_type != "gemma4_text":
        raise StartupError(f"it is an assistant for Gemma 4, and the model is {target.model_type}")
    hidden_size = config_json.get("backbone_hidden_size", 1536)
    if hidden_size != target.hidden_size:
        raise StartupError(
            f"it was trained for a hidden size of {hidden_size}, and the model's is "
            f"{target.hidden_size}"
        )
    settings = config_json["text_config"]
    for name in ("hidden_size_per_layer_input", "enable_moe_block", "use_double_wide_mlp"):
        if settings.get(name):
            raise StartupError(f"an assistant with {name} is not supported")
    fields = describe_model(
        settings
        | {
            "model_type": config_json["model_type"].replace("_assistant", "_text"),
            "architectures": None,
            "quantization_config": config_json.get("quantization_config"),
            "hidden_size_per_layer_input": 0,
            "num_kv_shared_layers": 0,  # They are all shared, but with the target's layers.
        }
    )
    if fields["vocab_size"] != target.vocab_size:
        raise StartupError(
            f"it was trained for a vocabulary of {fields['vocab_size']} tokens, and the model has "
            f"{target.vocab_size}"
        )
    for layer in fields["layers"]:
        _read_from_target(layer, target)
    # Each rank holds only some of the target's KV heads, so the assistant must be split likewise.
    return fields | {"tied_embeddings": True, "head": {"kind": "assistant", "sharded": True}}


def _read_from_target(layer: Fields, target: ModelConfig) -> None:
    """Points a layer at the target's last layer of its type that has keys and values of its own."""
    attention = layer["attention"]
    slides = attention["window"] is not None
    sources = [
        (index, each.attention)
        for index, each in enumerate(target.layers)
        if each.attention and each.kv_from is None and (each.attention.window is not None) == slides
    ]
    if not sources or sources[-1][1].head_dim != attention["head_dim"]:
        raise StartupError(
            f"it reads {'sliding' if slides else 'full'} attention's keys of size "
            f"{attention['head_dim']}, and the model has none"
        )
    layer["kv_from"], source = sources[-1]
    attention["kv_heads"] = source.kv_heads
    if source.window:  # The window includes the newest token, whose KV does not exist yet.
        attention["window"] = max(min(attention["window"], source.window) - 1, 1)
