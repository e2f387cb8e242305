"""Reads the settings of rotary position embeddings (RoPE), in their old and new spellings.

Older checkpoints have `rope_scaling` and `rope_theta`, and newer ones have `rope_parameters`.
"""

from headrace.checkpoint.families.family import Fields, Settings
from headrace.errors import StartupError

ROPE_TYPES = ("default", "linear", "dynamic", "llama3", "yarn", "proportional", "longrope")


def describe_rope(settings: Settings, allow_partial_rotary: bool) -> Fields:
    """Returns a layer's `Rope`.

    Rotating only part of each head needs `allow_partial_rotary`, or the type "proportional".
    """
    section = settings.get("rope_scaling") or settings.get("rope_parameters") or {}
    parameters = {name: value for name, value in dict(section).items() if value is not None}
    rope_type = parameters.get("rope_type", parameters.get("type", "default"))
    if rope_type not in ROPE_TYPES:
        raise StartupError(f"rope_type {rope_type!r} is not supported; these are: {ROPE_TYPES}")
    fraction = parameters.get("partial_rotary_factor", settings.get("partial_rotary_factor") or 1)
    if fraction != 1 and rope_type != "proportional" and not allow_partial_rotary:
        raise StartupError(f"partial_rotary_factor is not supported for {settings['model_type']}")
    if rope_type not in ("default", "proportional", "longrope") and "factor" not in parameters:
        raise StartupError(f"rope_type {rope_type!r} needs a factor")
    if original_length := settings.get("original_max_position_embeddings"):
        parameters["original_max_position_embeddings"] = original_length
    defaults = {
        "rope_theta": settings.get("rope_theta", 10000.0),
        "original_max_position_embeddings": settings["max_position_embeddings"],
    }
    rope = defaults | parameters | {"rope_type": rope_type, "partial_rotary_factor": fraction}
    if rope_type == "longrope":
        original = rope["original_max_position_embeddings"]
        rope.setdefault("factor", settings["max_position_embeddings"] / original)
    return rope
