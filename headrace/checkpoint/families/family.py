"""Defines `Family`, the record that each family's file provides."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

Settings = dict[str, Any]
"""The contents of a config.json, or of one of its sections."""
Fields = dict[str, Any]
"""The fields of a `ModelConfig` or of a struct inside it. `read_model_config` checks the types."""


@dataclass(frozen=True)
class Family:
    """Says how to read the config.json of one `model_type`."""

    architecture: str
    """This is the name of the model's class in transformers, without "ForCausalLM"."""
    defaults: Settings
    """These are the values that transformers assumes for settings that config.json leaves out."""
    describe: Callable[[Settings], Fields]
    """This turns the text model's settings, with the defaults filled in, into fields.

    It raises StartupError for a setting that would change the model's output and is not applied.
    It may raise KeyError for a missing setting, which the caller reports by name.
    """
    activation_setting: str = "hidden_act"
    """This setting names the MLP's activation function."""
    activations: tuple[str, ...] = ("silu", "swish")
    """These are the names of the one activation function that the family's layers implement."""
    falls_back: bool = False
    """Whether a model with another activation function goes to the transformers fallback."""

    def implements_activation(self, settings: Settings) -> bool:
        return settings.get(self.activation_setting, self.activations[0]) in self.activations
