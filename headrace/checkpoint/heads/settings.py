"""Reads the settings that heads in folders of their own share, in either of their two layouts.

The original layout has one flat config.json, like a model's. The layout of the `speculators`
library has the layers' settings in `transformer_layer_config`, and the head's own beside it.
"""

from headrace.checkpoint.families.family import Fields, Settings
from headrace.checkpoint.model_config import ModelConfig
from headrace.errors import StartupError


def flat_settings(config_json: Settings) -> Settings:
    """Returns the head's settings and those of its layers together, whatever the layout."""
    own = {name: value for name, value in config_json.items() if value is not None}
    return own | (config_json.get("transformer_layer_config") or {})


def check_fit(settings: Settings, target: ModelConfig) -> None:
    """Refuses a head whose sizes show that it was trained for another model."""
    hidden_size = settings.get("target_hidden_size") or settings["hidden_size"]
    if hidden_size != target.hidden_size:
        raise StartupError(
            f"it was trained for a hidden size of {hidden_size}, and the model's is "
            f"{target.hidden_size}"
        )
    if settings["vocab_size"] < target.token_count:
        raise StartupError(
            f"it was trained for a vocabulary of {settings['vocab_size']} tokens, and the model "
            f"has {target.token_count}"
        )
    if (activation := settings.get("hidden_act", "silu")) != "silu":
        raise StartupError(f"hidden_act {activation!r} is not supported; only silu is")


def describe_head(kind: str, settings: Settings, taps: list[int], target: ModelConfig) -> Fields:
    """Returns the fields of `HeadConfig` that every head with taps sets in the same way."""
    count = len(target.layers)
    if not all(0 <= tap <= count for tap in taps):
        raise StartupError(f"it reads the inputs of the layers {taps}, and the model has {count}")
    draft_vocab_size = settings.get("draft_vocab_size") or settings["vocab_size"]
    return {"kind": kind, "taps": taps, "draft_vocab_size": draft_vocab_size}
