"""Describes an EAGLE-3 head: one Llama or Qwen3 layer that reads several layers of its target."""

from headrace.checkpoint.families import decoder
from headrace.checkpoint.families.family import Fields, Settings
from headrace.checkpoint.heads.settings import check_fit, describe_head, flat_settings
from headrace.checkpoint.model_config import ModelConfig
from headrace.errors import StartupError

_SWITCHES = ("norm_before_residual", "norm_before_fc", "fc_norm", "norm_output")
_DEFAULTS: Settings = {"model_type": "llama", "max_position_embeddings": 2048}


def matches(config_json: Settings) -> bool:
    # The first heads that were published name Llama's own architecture.
    if "speculators_model_type" in config_json:
        return bool(config_json["speculators_model_type"] == "eagle3")
    architectures = str(config_json.get("architectures")).lower()
    return "eagle3" in architectures or (
        "draft_vocab_size" in config_json and "llamaforcausallm" in architectures
    )


def describe(config_json: Settings, target: ModelConfig) -> Fields:
    settings = _DEFAULTS | flat_settings(config_json) | (config_json.get("eagle_config") or {})
    in_speculators = "speculators_model_type" in config_json
    settings.setdefault("norm_before_residual", in_speculators)
    check_fit(settings, target)
    if settings.get("num_hidden_layers", 1) != 1:
        raise StartupError("an EAGLE-3 head with num_hidden_layers other than 1 is not supported")
    if not settings.get("use_aux_hidden_state", True):
        raise StartupError("use_aux_hidden_state=false is not supported")
    count = len(target.layers)
    taps = settings.get("eagle_aux_hidden_state_layer_ids") or [2, count // 2, count - 3]
    head = describe_head("eagle3", settings, sorted(taps), target)
    head |= {name: bool(settings.get(name)) for name in _SWITCHES}
    layer_type = (settings.get("layer_types") or [decoder.FULL])[0]
    if by_layer_type := (settings.get("rope_parameters") or {}).get(layer_type):
        settings["rope_parameters"] = by_layer_type
    attention = decoder.describe_attention(settings, layer_type, allow_partial_rotary=True)
    layer = {"attention": attention, "intermediate_size": settings["intermediate_size"]}
    fields = decoder.describe_decoder(settings, [layer])
    fields |= decoder.describe_attention_bias(settings)
    layer_class = settings["model_type"] if in_speculators else settings["architectures"]
    fields["qk_norm"] = "qwen3" in str(layer_class).lower()
    return fields | {"mlp_bias": bool(settings.get("mlp_bias")), "head": head}
