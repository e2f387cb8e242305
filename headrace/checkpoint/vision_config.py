"""Describes how a model takes images, from its config.json and its image processor's settings.

The frontend resizes an image into one or more pictures, as the processor would. The worker's vision
tower turns each picture into one embedding for each square of `token_size` pixels.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from msgspec import Struct

from headrace.checkpoint.families.family import Fields, Settings
from headrace.errors import StartupError


class VisionConfig(Struct, frozen=True, kw_only=True):
    """What the frontend, the scheduler and the worker need to know of a model's images."""

    model_type: str
    """This is the `model_type` of the whole model, not of its text model."""
    config_json: dict[str, Any]
    """transformers builds the tower from this, which has any `--hf-overrides` applied."""
    processor: dict[str, Any]
    """These are the image processor's settings, with `--mm-processor-kwargs` applied."""
    token_id: int
    """This token stands in the prompt for each of a picture's embeddings."""
    token_size: int
    """One embedding covers a square with this many pixels on a side."""
    max_tokens: int
    """One picture has at most this many embeddings."""
    patches_per_token: int
    """The tower works on this many patches for each embedding."""
    values_per_patch: int
    """At its peak, the tower holds at most this many activations for each patch."""
    pixel_scale: list[float]
    pixel_shift: list[float]
    """The tower reads each channel's byte times `pixel_scale` plus `pixel_shift`."""
    mrope_section: tuple[int, int, int] | None = None
    """With three-axis positions, this many RoPE frequencies follow time, the row and the column."""
    deepstack: int = 0
    """The tower has this many more outputs. The j-th is added to a picture's rows after layer j."""
    two_way: Literal["all", "sliding"] | None = None
    """In these layers, a picture's tokens also attend to its later tokens."""
    per_layer_token_id: int = 0
    """Layers that look up embeddings of their own use this token's at a picture's rows."""


@dataclass(frozen=True)
class _Family:
    """Says how to read one family's settings. The defaults are those of transformers."""

    describe: Callable[[Settings, Settings, Settings], Fields]
    """This takes config.json, its `vision_config` and the processor's settings, with defaults."""
    token_id: int
    tower: Settings
    processor: Settings


def describe_vision(config_json: Settings, processor: Settings, kwargs: Settings) -> Fields | None:
    """Returns the fields of `VisionConfig`, or None unless Headrace runs this model's tower.

    `processor` has the checkpoint's settings for its image processor, and `kwargs` overrides them.
    """
    family = _FAMILIES.get(config_json["model_type"])
    if family is None or not processor or not config_json.get("vision_config"):
        return None
    tower = family.tower | config_json["vision_config"]
    processor = _override(processor, kwargs)
    fields = family.describe(config_json, tower, processor)
    if fields["max_tokens"] < 1:
        raise StartupError("the image processor's size leaves no room for a single image token")
    token_id = config_json.get("image_token_id", config_json.get("image_token_index"))
    # The peak is in the MLP, or else where attention rotates queries and keys in float32.
    hidden, mlp = tower["hidden_size"], tower["intermediate_size"]
    values_per_patch = max(3 * mlp + 6 * hidden, 20 * hidden) + fields.pop("mask_size", 0)
    fields |= _normalization(family.processor | processor)
    return fields | {
        "model_type": config_json["model_type"],
        "config_json": config_json,
        "processor": processor,
        "token_id": family.token_id if token_id is None else token_id,
        "patches_per_token": (fields["token_size"] // tower["patch_size"]) ** 2,
        "values_per_patch": values_per_patch,
    }


def _override(processor: Settings, kwargs: Settings) -> Settings:
    """Applies `kwargs`. Their `size` replaces just the bounds that it has, under either name."""
    if isinstance(size := kwargs.get("size"), dict):
        replaced = {older_name: None for older_name, name in _OLDER_NAMES.items() if name in size}
        kwargs = replaced | kwargs | {"size": (processor.get("size") or {}) | size}
    return {name: value for name, value in (processor | kwargs).items() if value is not None}


def _normalization(processor: Settings) -> Fields:
    """Folds the processor's rescaling and normalization into one multiplication and addition."""
    factor = processor.get("rescale_factor", 1 / 255) if processor.get("do_rescale", True) else 1
    settings = processor["image_mean"], processor["image_std"]
    if not processor.get("do_normalize", True):
        settings = 0, 1
    means, stds = (each if isinstance(each, list) else [each] * 3 for each in settings)
    return {
        "pixel_scale": [factor / std for std in stds],
        "pixel_shift": [-mean / std for mean, std in zip(means, stds, strict=True)],
    }


def _describe_qwen3_5(config_json: Settings, tower: Settings, processor: Settings) -> Fields:
    size = {"shortest_edge": 56 * 56, "longest_edge": 28 * 28 * 1280} | processor.get("size", {})
    for older_name, name in _OLDER_NAMES.items():
        size[name] = processor.pop(older_name, size[name])
    processor["size"] = size  # In spite of their names, the two count pixels.
    token_size = tower["patch_size"] * tower["spatial_merge_size"]
    # A small image is enlarged and both its sides are rounded up. One may be 200 times the other.
    fewest = size["shortest_edge"] / token_size**2
    enlarged = math.ceil(fewest + 15 * math.sqrt(fewest) + 1)
    text = config_json["text_config"]
    rope = text.get("rope_scaling") or text.get("rope_parameters") or {}
    return {
        "token_size": token_size,
        "max_tokens": max(size["longest_edge"] // token_size**2, enlarged),
        "mrope_section": rope.get("mrope_section", tower["mrope_section"]),
    }


def _describe_qwen3_vl(config_json: Settings, tower: Settings, processor: Settings) -> Fields:
    deepstack = len(tower.get("deepstack_visual_indexes", (8, 16, 24)))
    return _describe_qwen3_5(config_json, tower, processor) | {"deepstack": deepstack}


def _describe_gemma3(config_json: Settings, tower: Settings, processor: Settings) -> Fields:
    tokens = config_json.get("mm_tokens_per_image", 256)
    token_size = tower["image_size"] // math.isqrt(tokens)
    return {"token_size": token_size, "max_tokens": tokens, "two_way": "all"}


def _describe_gemma4(config_json: Settings, tower: Settings, processor: Settings) -> Fields:
    text = config_json["text_config"]
    # The unified model attends both ways by default, and in its full layers too.
    unified = config_json["model_type"] == "gemma4_unified"
    setting = text.get("use_bidirectional_attention", "vision" if unified else None)
    return {
        "token_size": tower["patch_size"] * tower["pooling_kernel_size"],
        "max_tokens": processor.get("max_soft_tokens", 280),
        "two_way": None if setting != "vision" else "all" if unified else "sliding",
        "per_layer_token_id": text.get("pad_token_id") or 0,
    }


def _describe_idefics3(config_json: Settings, tower: Settings, processor: Settings) -> Fields:
    token_size = tower["patch_size"] * config_json.get("scale_factor", 2)
    return {"token_size": token_size, "max_tokens": (tower["image_size"] // token_size) ** 2}


def _describe_mistral3(config_json: Settings, tower: Settings, processor: Settings) -> Fields:
    merge = config_json.get("spatial_merge_size", 2)
    token_size = tower["patch_size"] * merge
    side = math.ceil(processor.get("size", {}).get("longest_edge", 1024) / token_size)
    # This tower's attention takes a mask, in which each patch has an entry for every other.
    return {"token_size": token_size, "max_tokens": side**2, "mask_size": 2 * (side * merge) ** 2}


_OLDER_NAMES = {"min_pixels": "shortest_edge", "max_pixels": "longest_edge"}
_HALVES = {"image_mean": 0.5, "image_std": 0.5}
_UNCHANGED = {"image_mean": 0, "image_std": 1, "do_normalize": False}
_CLIP = {
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
}
_BASE = {"hidden_size": 768, "intermediate_size": 3072, "patch_size": 16, "image_size": 224}
_QWEN = _BASE | {"hidden_size": 1152, "intermediate_size": 4304, "spatial_merge_size": 2}
_GEMMA4 = _Family(_describe_gemma4, 258880, _BASE | {"pooling_kernel_size": 3}, _UNCHANGED)
_QWEN3_5 = _Family(_describe_qwen3_5, 248056, _QWEN | {"mrope_section": (11, 11, 10)}, _CLIP)
_QWEN3_VL = _Family(_describe_qwen3_vl, 151655, _QWEN | {"mrope_section": (24, 20, 20)}, _CLIP)
_IDEFICS3 = _Family(
    _describe_idefics3, 128257, _BASE | {"hidden_size": 1152, "patch_size": 32}, _HALVES
)
_FAMILIES = {
    "qwen3_5": _QWEN3_5,
    "qwen3_5_moe": _QWEN3_5,
    "qwen3_vl": _QWEN3_VL,
    "qwen3_vl_moe": _QWEN3_VL,
    "gemma3": _Family(_describe_gemma3, 262144, _BASE, _HALVES),
    "gemma4": _GEMMA4,
    "gemma4_unified": _GEMMA4,
    "idefics3": _IDEFICS3,
    "smolvlm": _IDEFICS3,
    "mistral3": _Family(
        _describe_mistral3, 10, _BASE | {"hidden_size": 1024, "intermediate_size": 4096}, _CLIP
    ),
}
