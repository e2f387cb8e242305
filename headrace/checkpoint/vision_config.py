"""Describes how a model takes images, from its config.json and its image processor's settings.

The frontend resizes an image into one or more pictures, as the processor would. The worker's vision
tower turns each picture into one embedding for each square of `token_size` pixels.
"""

import math
from collections.abc import Callable
from typing import Any, Literal

from msgspec import Struct

from headrace.checkpoint.families.family import Fields, Settings
from headrace.errors import StartupError

_HALVES = [0.5] * 3


class VisionConfig(Struct, frozen=True, kw_only=True):
    """What the frontend, the scheduler and the worker need to know of a model's images."""

    model_type: str
    """This is the `model_type` of the whole model, not of its text model."""
    processor: dict[str, Any]
    """These are the image processor's settings, with `--mm-processor-kwargs` applied."""
    token_id: int
    """This token stands in the prompt for each of a picture's embeddings."""
    token_size: int
    """One embedding covers a square with this many pixels on a side."""
    max_tokens: int
    """One picture has at most this many embeddings."""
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


def describe_vision(config_json: Settings, processor: Settings, kwargs: Settings) -> Fields | None:
    """Returns the fields of `VisionConfig`, or None unless Headrace runs this model's tower.

    `processor` has the checkpoint's settings for its image processor, and `kwargs` overrides them.
    """
    describe = _FAMILIES.get(config_json.get("model_type", ""))
    if describe is None or not processor or not config_json.get("vision_config"):
        return None
    processor = {name: value for name, value in (processor | kwargs).items() if value is not None}
    fields = describe(config_json, config_json["vision_config"], processor)
    if fields["max_tokens"] < 1:
        raise StartupError("the image processor's size leaves no room for a single image token")
    return {"model_type": config_json["model_type"], "processor": processor} | fields


def _normalization(processor: Settings, mean: list[float], std: list[float]) -> Fields:
    """Folds the processor's rescaling and normalization into one multiplication and addition."""
    factor = processor.get("rescale_factor", 1 / 255) if processor.get("do_rescale", True) else 1
    settings = processor.get("image_mean", mean), processor.get("image_std", std)
    if not processor.get("do_normalize", True):
        settings = 0, 1
    means, stds = (each if isinstance(each, list) else [each] * 3 for each in settings)
    return {
        "pixel_scale": [factor / each for each in stds],
        "pixel_shift": [-each / by for each, by in zip(means, stds, strict=True)],
    }


def _describe_qwen(config_json: Settings, tower: Settings, processor: Settings) -> Fields:
    is_vl = config_json["model_type"].startswith("qwen3_vl")
    size = {"shortest_edge": 56 * 56, "longest_edge": 28 * 28 * 1280} | processor.get("size", {})
    for older_name, name in ("min_pixels", "shortest_edge"), ("max_pixels", "longest_edge"):
        size[name] = processor.pop(older_name, size[name])
    processor["size"] = size
    token_size = tower.get("patch_size", 16) * tower.get("spatial_merge_size", 2)
    text = config_json["text_config"]
    rope = text.get("rope_scaling") or text.get("rope_parameters") or {}
    return _normalization(processor, _CLIP_MEAN, _CLIP_STD) | {
        "token_id": config_json.get("image_token_id", 151655 if is_vl else 248056),
        "token_size": token_size,
        "max_tokens": size["longest_edge"] // token_size**2,
        "mrope_section": rope.get("mrope_section", [24, 20, 20] if is_vl else [11, 11, 10]),
        "deepstack": len(tower.get("deepstack_visual_indexes", [8, 16, 24])) if is_vl else 0,
    }


def _describe_gemma3(config_json: Settings, tower: Settings, processor: Settings) -> Fields:
    tokens = config_json.get("mm_tokens_per_image", 256)
    return _normalization(processor, _HALVES, _HALVES) | {
        "token_id": config_json.get("image_token_index", 262144),
        "token_size": tower.get("image_size", 224) // math.isqrt(tokens),
        "max_tokens": tokens,
        "two_way": "all",
    }


def _describe_gemma4(config_json: Settings, tower: Settings, processor: Settings) -> Fields:
    text = config_json["text_config"]
    return _normalization({"do_normalize": False} | processor, [0.0] * 3, [1.0] * 3) | {
        "token_id": config_json.get("image_token_id", 258880),
        "token_size": tower.get("patch_size", 16) * tower.get("pooling_kernel_size", 3),
        "max_tokens": processor.get("max_soft_tokens", 280),
        "two_way": "sliding" if text.get("use_bidirectional_attention") == "vision" else None,
        "per_layer_token_id": text.get("pad_token_id") or 0,
    }


def _describe_idefics3(config_json: Settings, tower: Settings, processor: Settings) -> Fields:
    token_size = tower.get("patch_size", 32) * config_json.get("scale_factor", 2)
    return _normalization(processor, _HALVES, _HALVES) | {
        "token_id": config_json.get("image_token_id", 128257),
        "token_size": token_size,
        "max_tokens": (tower.get("image_size", 224) // token_size) ** 2,
    }


_CLIP_MEAN = [0.48145466, 0.4578275, 0.40821073]
_CLIP_STD = [0.26862954, 0.26130258, 0.27577711]
_FAMILIES: dict[str, Callable[[Settings, Settings, Settings], Fields]] = {
    "qwen3_5": _describe_qwen,
    "qwen3_5_moe": _describe_qwen,
    "qwen3_vl": _describe_qwen,
    "qwen3_vl_moe": _describe_qwen,
    "gemma3": _describe_gemma3,
    "gemma4": _describe_gemma4,
    "idefics3": _describe_idefics3,
    "smolvlm": _describe_idefics3,
}
