"""Reads the config.json of an encoder: BERT, RoBERTa, XLM-RoBERTa or ModernBERT."""

from headrace.checkpoint.families.decoder import FULL, SLIDING, checked_layer_types
from headrace.checkpoint.families.family import Fields, Settings
from headrace.checkpoint.pooling.config import Dense
from headrace.errors import StartupError

ENCODERS = {
    "bert": "Bert",
    "modernbert": "ModernBert",
    "roberta": "Roberta",
    "xlm-roberta": "XLMRoberta",
}
"""This maps each `model_type` to what the names of its classes in transformers start with."""


def architecture_of(config_json: Settings) -> str:
    """Returns the name of the model's class, or its `model_type` if config.json names none."""
    names = config_json.get("architectures")
    return str(names[0] if names and isinstance(names, list) else config_json.get("model_type"))


def is_encoder(config_json: Settings) -> bool:
    """These types also have causal language models, which go to the transformers fallback."""
    is_causal = architecture_of(config_json).endswith(("ForCausalLM", "LMHeadModel"))
    return str(config_json.get("model_type")) in ENCODERS and not is_causal


def describe_encoder(settings: Settings) -> Fields:
    """Returns the fields of `ModelConfig` that describe an encoder's layers."""
    for name in ("is_decoder", "add_cross_attention", "quantization_config", "pruned_heads"):
        if settings.get(name):
            raise StartupError(f"{name} is not supported for {settings['model_type']}")
    modern = settings["model_type"] == "modernbert"
    fields = _describe_modernbert(settings) if modern else _describe_bert(settings)
    heads, hidden_size = settings["num_attention_heads"], settings["hidden_size"]
    if heads < 1 or hidden_size % heads:
        raise StartupError("hidden_size must be a multiple of num_attention_heads")
    fields["encoder"] |= {"heads": heads, "intermediate_size": settings["intermediate_size"]}
    return fields | {name: settings[name] for name in ("model_type", "vocab_size", "hidden_size")}


def describe_classifier(settings: Settings, labels: int) -> Fields:
    """Returns the `mode` and the `head` of an encoder's ForSequenceClassification class."""
    size, mode = settings["hidden_size"], "cls"
    if settings["model_type"] == "bert":
        head = Dense("pooler.dense", size, activation="tanh"), Dense("classifier", labels)
    elif settings["model_type"] == "modernbert":
        _require(settings, "classifier_activation", "gelu")
        mode = settings.get("classifier_pooling", mode)
        biased = bool(settings.get("classifier_bias"))
        head = Dense("head.dense", size, biased, "gelu", "head.norm"), Dense("classifier", labels)
    else:
        first = Dense("classifier.dense", size, activation="tanh")
        head = first, Dense("classifier.out_proj", labels)
    return {"mode": mode, "head": head}


def _describe_bert(settings: Settings) -> Fields:
    _require(settings, "position_embedding_type", "absolute")
    _require(settings, "hidden_act", "gelu")
    positions = settings.get("max_position_embeddings", 512)
    pad = None if settings["model_type"] == "bert" else settings.get("pad_token_id", 1)
    return {
        "context_length": positions if pad is None else positions - pad - 1,
        "norm_eps": settings.get("layer_norm_eps", 1e-12),
        "qkv_bias": True,
        "output_bias": True,
        "mlp_bias": True,
        "encoder": {
            "kind": "bert",
            "layers": [{}] * settings["num_hidden_layers"],
            "positions": positions,
            "pad_token_id": pad,
            "token_types": settings.get("type_vocab_size", 2),
        },
    }


def _describe_modernbert(settings: Settings) -> Fields:
    _require(settings, "hidden_activation", "gelu")
    period = settings.get("global_attn_every_n_layers", 3)
    layer_types = settings.get("layer_types") or [
        SLIDING if index % period else FULL for index in range(settings["num_hidden_layers"])
    ]
    layers = {
        FULL: {"rope_theta": _rope_theta(settings, FULL, "global_rope_theta", 160000.0)},
        SLIDING: {
            "rope_theta": _rope_theta(settings, SLIDING, "local_rope_theta", 10000.0),
            "reach": settings.get("local_attention", 128) // 2,
        },
    }
    layer_types = checked_layer_types(settings, layer_types, SLIDING)
    return {
        "context_length": settings.get("max_position_embeddings", 8192),
        "norm_eps": settings.get("norm_eps", 1e-5),
        "qkv_bias": bool(settings.get("attention_bias")),
        "output_bias": bool(settings.get("attention_bias")),
        "mlp_bias": bool(settings.get("mlp_bias")),
        "encoder": {
            "kind": "modernbert",
            "layers": [layers[each] for each in layer_types],
            "norm_bias": bool(settings.get("norm_bias")),
        },
    }


def _rope_theta(settings: Settings, layer_type: str, old_name: str, default: float) -> object:
    rope = (settings.get("rope_parameters") or {}).get(layer_type) or {}
    rope = rope | (settings.get("rope_scaling") or {})
    _require(rope, "rope_type", "default")
    _require(rope, "type", "default")
    return rope.get("rope_theta", settings.get(old_name, default))


def _require(settings: Settings, name: str, supported: str) -> None:
    if settings.get(name, supported) != supported:
        raise StartupError(f"{name} {settings[name]!r} is not supported; only {supported} is")
