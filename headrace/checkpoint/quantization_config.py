"""Reads how a checkpoint is quantized, and refuses a scheme that the worker has no reader for.

Which matrices are quantized, and in how many bits, is left to their tensors to tell (see
`worker/loading/formats/`). So the lists of targets and exclusions are never matched here, but every
scheme that the config mentions is checked. Activations' settings are not read: a matmul's input is
never rounded more coarsely than the checkpoint expects.
"""

from collections.abc import Callable, Collection
from typing import Any

import msgspec
from msgspec import Struct

from headrace.config.server_config import Positive
from headrace.errors import StartupError

QUANTIZATION_FILES = {
    "hf_quant_config.json": "modelopt",
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
}
"""ModelOpt, AutoGPTQ and AutoAWQ once wrote their settings only here, and not in config.json."""

# A rotation may act on the activations and have no tensor, so only the config can tell of it.
# AutoRound keeps its keys for them under any `quant_method` that it exports.
_ROTATIONS = (
    "hadamard_config", "rotation", "rotation_config", "spinquant_config", "transform_config",
)  # fmt: skip

_Settings = dict[str, Any]


class QuantizationConfig(Struct, frozen=True, kw_only=True):
    """What the worker needs to know of a quantized checkpoint, beyond its tensors."""

    names: list[str]
    """The values of `--quantization` that describe the checkpoint, the usual one first."""
    group_sizes: list[Positive] = []
    """Each integer matrix has groups of one of these sizes, or one group for each channel."""
    fp8_block: tuple[Positive, Positive] | None = None
    """In FP8 matrices that have blocks, this many output and input channels share one scale."""
    symmetric: bool = False
    """Whether GPTQ's zero points are all in the middle of their range, whatever is stored."""
    zeros_minus_one: bool = False
    """Whether GPTQ's zero points are stored less one, as in the first version of its format."""
    activation_order: bool = False
    """Whether GPTQ's groups may be scattered over the input features (`desc_act`)."""


def describe_quantization(settings: object) -> QuantizationConfig | None:
    """Reads a `quantization_config`. The result is None if the checkpoint is not quantized."""
    if not settings:
        return None
    try:
        if not isinstance(settings, dict):
            raise TypeError("it must be a JSON object")
        if _is_modelopt(settings):
            nested = settings.get("quantization") or {}
            settings = settings | nested | {"quant_method": "modelopt"}
        method = _choice(settings, "quant_method", _METHODS)
        _refuse_any(settings, *_ROTATIONS)
        return msgspec.convert(_METHODS[method](settings), QuantizationConfig)
    except (AttributeError, TypeError, ValueError, msgspec.ValidationError) as error:
        raise StartupError(f"quantization_config is not valid: {error}") from None


def from_separate_file(name: str, content: _Settings) -> _Settings:
    """Returns the `quantization_config` that one of the QUANTIZATION_FILES stands for."""
    return {"quant_method": QUANTIZATION_FILES[name]} | content


def _is_modelopt(settings: _Settings) -> bool:
    """ModelOpt's checkpoints may have no `quant_method`, or one such as `modelopt_fp4`."""
    if method := settings.get("quant_method"):
        return str(method).startswith("modelopt")
    return "quant_algo" in (settings.get("quantization") or settings)


def _choice(settings: _Settings, name: str, allowed: Collection[Any], default: Any = None) -> Any:
    """Returns a setting, in lower case if it is text, or refuses it if it is not `allowed`."""
    value = default if settings.get(name) is None else settings[name]
    folded = value.lower() if isinstance(value, str) else value
    if folded not in list(allowed):
        raise StartupError(
            f"{name} {value!r} in quantization_config is not supported; "
            f"it can be {', '.join(map(str, allowed))}"
        )
    return folded


def _refuse_any(settings: _Settings, *names: str) -> None:
    for name in names:
        if settings.get(name):
            raise StartupError(f"{name} in quantization_config is not supported")


def _group_sizes(schemes: list[_Settings]) -> list[int]:
    return sorted({scheme.get("group_size") or -1 for scheme in schemes} - {-1})


def _fp8(settings: _Settings) -> _Settings:
    _choice(settings, "activation_scheme", ("dynamic", "static"), "dynamic")
    return {"names": ["fp8"], "fp8_block": settings.get("weight_block_size")}


def _compressed_tensors(settings: _Settings) -> _Settings:
    _choice(settings.get("sparsity_config") or {}, "format", ("dense",), "dense")
    schemes = []
    for group in (settings.get("config_groups") or {}).values():
        if not (weights := group.get("weights")):
            continue  # The group quantizes only activations, such as those of attention.
        schemes.append(weights)
        integer = _choice(weights, "type", ("int", "float"), "int") == "int"
        bits = _choice(weights, "num_bits", (4, 8), 8)
        formats: tuple[str, ...]
        if integer:
            formats = "pack-quantized", "int-quantized", "naive-quantized"
            _choice(weights, "strategy", ("group", "channel", "tensor"), "group")
        elif bits == 8:
            formats = "float-quantized", "naive-quantized"
            _choice(weights, "strategy", ("channel", "tensor", "block"))
        else:
            formats = "nvfp4-pack-quantized", "mxfp4-pack-quantized"
            _choice(weights, "group_size", (16, 32))
        if not integer:
            _choice(weights, "symmetric", (True,), True)
        if (group.get("format") or settings.get("format")) != "mixed-precision":
            _choice(group, "format", formats, settings.get("format"))
    blocks = {tuple(each["block_structure"]) for each in schemes if each.get("block_structure")}
    if len(blocks) > 1:
        raise StartupError("more than one block_structure in quantization_config is not supported")
    has_fp8 = any((each.get("type"), each.get("num_bits", 8)) == ("float", 8) for each in schemes)
    return {
        "names": ["compressed-tensors", *["fp8"] * has_fp8],
        "group_sizes": _group_sizes([each for each in schemes if each.get("type") != "float"]),
        "fp8_block": next(iter(blocks), None),
    }


def _awq(settings: _Settings) -> _Settings:
    """`zero_point` is not read, because a symmetric checkpoint stores its zero points too."""
    older = {"bits": settings.get("w_bit"), "group_size": settings.get("q_group_size", 128)}
    settings = older | settings
    _choice(settings, "bits", (4,))
    for name in ("version", "format", "checkpoint_format"):
        _choice(settings, name, ("gemm",), "gemm")
    return {"names": ["awq", "moe_wna16"], "group_sizes": _group_sizes([settings])}


def _gptq(settings: _Settings) -> _Settings:
    _refuse_any(settings, "is_marlin_format", "adapter")
    _choice(settings, "pack_dtype", ("int32",), "int32")
    default = settings.get("format") or "gptq"
    version = _choice(settings, "checkpoint_format", ("gptq", "gptq_v2"), default)
    rules = (settings.get("dynamic") or {}).items()
    overrides = [override for pattern, override in rules if not pattern.startswith("-:")]
    return _gptq_layout(settings, overrides, version == "gptq") | {"names": ["gptq", "moe_wna16"]}


def _auto_round(settings: _Settings) -> _Settings:
    zeros_minus_one = {
        "auto_round:auto_gptq": True,
        "auto_round:gptq": True,
        "auto_round:gptqmodel": False,
        "auto_round": False,
        "auto_round:auto_awq": True,  # AWQ's layout has true zero points, whatever this says.
        "auto_round:awq": True,
    }
    packing = _choice(settings, "packing_format", zeros_minus_one, "auto_round:auto_gptq")
    layers = (settings.get("extra_config") or {}).values()
    overrides = [layer for layer in layers if (layer.get("bits") or 0) < 16]
    for scheme in settings, *overrides:
        _choice(scheme, "data_type", ("int", "int_sym", "int_asym"), "int")
    layout = _gptq_layout({"desc_act": False} | settings, overrides, zeros_minus_one[packing])
    return layout | {"names": ["auto-round"]}


def _gptq_layout(settings: _Settings, overrides: list[_Settings], minus_one: bool) -> _Settings:
    """Describes GPTQ's tensors, given the settings and the changes that some layers make."""
    schemes = [{"group_size": 128} | settings | override for override in ({}, *overrides)]
    for scheme in schemes:
        _choice(scheme, "bits", (4, 8))
    return {
        "group_sizes": _group_sizes(schemes),
        "symmetric": all(scheme.get("sym") for scheme in schemes),
        "zeros_minus_one": minus_one,
        "activation_order": any(scheme.get("desc_act", True) for scheme in schemes),
    }


def _modelopt(settings: _Settings) -> _Settings:
    fp8, fp4 = ("fp8", "fp8_per_channel_per_token"), ("nvfp4", "w4a16_nvfp4")
    layers = [settings]
    if _choice(settings, "quant_algo", (*fp8, *fp4, "mixed_precision")) == "mixed_precision":
        layers = list((settings.get("quantized_layers") or {}).values())
    has_fp8 = False
    for layer in layers:
        if _choice(layer, "quant_algo", (*fp8, *fp4)) in fp4:
            _choice(layer, "group_size", (16,), 16)
        else:
            has_fp8 = True
    return {"names": ["modelopt", *["fp8"] * has_fp8]}


def _mxfp4(settings: _Settings) -> _Settings:
    return {"names": ["mxfp4"]}


_METHODS: dict[str, Callable[[_Settings], _Settings]] = {
    "auto-round": _auto_round,
    "awq": _awq,
    "compressed-tensors": _compressed_tensors,
    "fp8": _fp8,
    "gptq": _gptq,
    "modelopt": _modelopt,
    "mxfp4": _mxfp4,
}
