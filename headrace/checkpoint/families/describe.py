"""Finds the family of a config.json, checks the settings that all share, and has it described.

`model_config.py` calls this. For a multimodal checkpoint, only the text model's settings are read.
"""

from headrace.checkpoint.families.family import Fields, Settings
from headrace.checkpoint.families.table import FAMILIES
from headrace.checkpoint.quantization_config import describe_quantization
from headrace.errors import StartupError

# Checkpoints of the multimodal families may carry these settings, which transformers ignores even
# though the model was trained with them. Only the values listed here match what the layers compute.
_FIXED_SETTINGS: dict[str, tuple[object, ...]] = {
    "attn_logit_softcapping": (None,),
    "attn_output_gate": (True,),
    "output_gate_type": ("silu", "swish"),
}


def is_native(config_json: Settings) -> bool:
    """Whether Headrace implements this model. The other functions here require that."""
    family = FAMILIES.get(_model_type(config_json))
    return family is not None and (
        not family.falls_back or family.implements_activation(config_json)
    )


def check_settings(config_json: Settings) -> None:
    """Refuses an unsupported architecture, activation, kind of attention or quantization."""
    model_type = _model_type(config_json)
    family = FAMILIES[model_type]
    settings = _text_settings(config_json)
    multimodal = model_type.endswith("_text")

    supported = [f"{family.architecture}ForCausalLM"]
    if multimodal:
        supported.append(f"{family.architecture}ForConditionalGeneration")
    named = config_json.get("architectures")
    if named and not any(architecture in named for architecture in supported):
        raise StartupError(f"the architecture {named[0]} is not supported; {supported[0]} is")

    if not family.implements_activation(settings):
        name, implemented = family.activation_setting, family.activations[0]
        raise StartupError(f"{name} {settings[name]!r} is not supported; only {implemented} is")
    if settings.get("dual_chunk_attention_config") or settings.get("is_causal") is False:
        raise StartupError("dual_chunk_attention_config and is_causal=false are not supported")
    for name, allowed in _FIXED_SETTINGS.items():
        if multimodal and name in settings and settings[name] not in allowed:
            raise StartupError(f"{name} {settings[name]!r} is not supported for {model_type}")
    if settings.get("use_bidirectional_attention") in (True, "all"):
        raise StartupError("use_bidirectional_attention is not supported")
    describe_quantization(settings.get("quantization_config"))


def describe(config_json: Settings) -> Fields:
    """Returns the fields of `ModelConfig` that describe the model's layers and weights."""
    check_settings(config_json)
    settings = _text_settings(config_json)
    fields = FAMILIES[_model_type(config_json)].describe(settings)
    return fields | {"quantization": describe_quantization(settings.get("quantization_config"))}


def _model_type(config_json: Settings) -> str:
    """Returns the `model_type`, or for a known multimodal model that of its text model."""
    model_type = str(config_json.get("model_type"))
    return f"{model_type}_text" if f"{model_type}_text" in FAMILIES else model_type


def _text_settings(config_json: Settings) -> Settings:
    """Returns the text model's settings, with its family's defaults filled in."""
    model_type = _model_type(config_json)
    settings = config_json
    if model_type != config_json["model_type"]:
        # These two settings apply to the text model, though they are stored outside its section.
        names = ("tie_word_embeddings", "quantization_config")
        outer = {name: config_json[name] for name in names if name in config_json}
        settings = (config_json.get("text_config") or {}) | outer
    types = {"model_type": model_type, "text_model_type": settings.get("model_type")}
    return FAMILIES[model_type].defaults | settings | types
