"""Reads the settings that the families with Mamba-2 layers share."""

import math

from headrace.checkpoint.families import decoder
from headrace.checkpoint.families.family import Settings
from headrace.errors import StartupError

_OLD_LAYER_TYPES = {"mamba": decoder.LINEAR, "attention": decoder.FULL}
# transformers 5 saves infinity as this object, since JSON has no such number.
_INFINITY = {"__float__": "Infinity"}


def present_names(layer_types: list[str]) -> list[str]:
    """Returns the layers' types under the names that transformers now gives them."""
    return [_OLD_LAYER_TYPES.get(each, each) for each in layer_types]


def check_settings(settings: Settings, conv_bias: str, projection_bias: str) -> None:
    """Refuses the variants of Mamba-2 that the layer lacks. The arguments name two settings."""
    if not settings.get(conv_bias, True):
        raise StartupError(f"{conv_bias}=false is not supported")
    if settings.get(projection_bias):
        raise StartupError(f"{projection_bias} is not supported")
    lowest, highest = settings.get("time_step_limit") or (0, math.inf)
    if lowest > 0 or highest not in (math.inf, _INFINITY):
        raise StartupError("time_step_limit is not supported, unless it is [0, Infinity]")
