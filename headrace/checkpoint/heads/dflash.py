"""Describes a DFlash head: a few Qwen3 layers that fill in a whole block of masked tokens."""

from headrace.checkpoint.families import decoder
from headrace.checkpoint.families.decoder import SLIDING
from headrace.checkpoint.families.family import Fields, Settings
from headrace.checkpoint.heads.settings import check_fit, describe_head, flat_settings
from headrace.checkpoint.model_config import ModelConfig
from headrace.config.limits import MAX_DRAFTS
from headrace.errors import StartupError

_DEFAULTS: Settings = {"max_position_embeddings": 32768, "block_size": 16}
_UNSUPPORTED = ("attention_sink_bias", "add_swa_attention_sink_bias", "conv_kernel_size")


def matches(config_json: Settings) -> bool:
    if "speculators_model_type" in config_json:
        return bool(config_json["speculators_model_type"] == "dflash")
    return "dflash" in str(config_json.get("architectures")).lower()


def describe(config_json: Settings, target: ModelConfig) -> Fields:
    settings = _DEFAULTS | flat_settings(config_json) | (config_json.get("dflash_config") or {})
    settings["model_type"] = "qwen3"  # The layers are Qwen3's, whatever the target is.
    check_fit(settings, target)
    for name in _UNSUPPORTED:
        if settings.get(name):
            raise StartupError(f"a DFlash head with {name} is not supported")
    if not 0 <= settings["mask_token_id"] < target.vocab_size:
        raise StartupError(f"mask_token_id {settings['mask_token_id']} is not in the vocabulary")

    # `target_layer_ids` names the layers whose outputs are read, and a tap names an input.
    taps = settings.get("aux_hidden_state_layer_ids") or [
        index + 1 for index in settings["target_layer_ids"]
    ]
    from_anchor = bool(settings.get("sample_from_anchor"))
    head = describe_head("dflash", settings, taps, target) | {
        "max_drafts": min(settings["block_size"] - (0 if from_anchor else 1), MAX_DRAFTS),
        "mask_token_id": settings["mask_token_id"],
        "sample_from_anchor": from_anchor,
    }
    if not taps or head["max_drafts"] < 1:
        raise StartupError("it needs target_layer_ids, and a block_size with room for a draft")
    fields = decoder.describe_decoder(settings, _describe_layers(settings))
    if "speculators_model_type" not in config_json:  # That library trains on unscaled embeddings.
        fields["embedding_scale"] = target.embedding_scale
    return fields | decoder.describe_attention_bias(settings) | {"qk_norm": True, "head": head}


def _describe_layers(settings: Settings) -> list[Fields]:
    """Returns the layers. Unless a setting says otherwise, only the sliding ones are causal."""
    layer_types = decoder.layer_types_with_period(settings, 1, SLIDING)
    all_slide = settings.get("use_swa") and SLIDING not in layer_types
    window = settings.get("swa_window_size") or settings.get("sliding_window")
    if (all_slide or SLIDING in layer_types) and not window:
        raise StartupError("its sliding layers need a sliding_window")
    stated = [settings[name] for name in ("is_causal", "causal") if settings.get(name) is not None]
    rope = settings.get("rope_parameters") or {}
    # If RoPE is given for each type of layer, `speculators` trains them all with the sliding one.
    settings = settings | {"sliding_window": window, "rope_parameters": rope.get(SLIDING, rope)}
    layers = []
    for layer_type in layer_types:
        layer = decoder.describe_layer(settings, SLIDING if all_slide else layer_type)
        usual = layer_type == SLIDING and not settings.get("sliding_window_non_causal")
        layer["attention"]["causal"] = bool(stated[0]) if stated else usual
        layers.append(layer)
    return layers
