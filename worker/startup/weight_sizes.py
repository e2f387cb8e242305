"""Estimates the memory of a native model's weights from its configuration, for `headrace check`.

The worker learns which matrices are quantized from their tensors. Here there are none, so this
follows the lists of targets and exclusions in `quantization_config`. Norms and biases are left out.
"""

import fnmatch
import math
import re
from collections.abc import Iterable, Iterator
from typing import Any

from headrace.checkpoint.families.projections import expert_shapes, projections
from headrace.checkpoint.model_config import ModelConfig
from headrace.checkpoint.tensor_names import TEXT_PREFIXES
from headrace.config.server_config import Rounding

_EXCLUSIONS = ("exclude_modules", "ignore", "ignored_layers", "modules_to_not_convert")
_ROUNDED_BITS = {"int4": 4.5, "int8": 8, "fp8": 8, None: math.inf}
_EVERY_MATRIX = "re:(?!lm_head)"

_Settings = dict[str, Any]


class _StoredBits:
    """Says how many bits a quantized checkpoint has for each weight, scales included."""

    def __init__(self, settings: _Settings, keeps_fp8: bool) -> None:
        settings = settings | (settings.get("quantization") or {})
        excluded = [name for key in _EXCLUSIONS for name in settings.get(key) or ()]
        excluded += [f"re:{rule[2:]}" for rule in settings.get("dynamic") or () if rule[:2] == "-:"]
        if settings.get("quant_method") != "compressed-tensors":  # Others exclude children too.
            excluded += [f"{name}.*" for name in excluded if not name.startswith("re:")]
        self._rules = [(_matcher(excluded), math.inf)]
        for targets, bits, is_fp8 in _schemes(settings):
            self._rules.append((_matcher(targets), math.inf if is_fp8 and not keeps_fp8 else bits))

    def of(self, module: str) -> float:
        """Returns infinity for a matrix that is held in the model's dtype."""
        names = [module, *(module.replace("model.", prefix, 1) for prefix in TEXT_PREFIXES)]
        matching = (bits for pattern, bits in self._rules if any(map(pattern.match, names)))
        return next(matching, math.inf)


def weight_bytes(
    model: ModelConfig,
    quantization: _Settings | None,
    itemsize: int,
    rounding: Rounding | None,
    on_gpu: bool,
    keeps_fp8: bool,
) -> int:
    """Returns the memory of the text model's matrices, over all ranks.

    `quantization` is the checkpoint's `quantization_config`, and `itemsize` that of the dtype.
    """
    stored, plain_bits = _StoredBits(quantization or {}, keeps_fp8), 8 * itemsize
    if encoder := model.encoder:
        size, matrices = model.hidden_size, 2 if encoder.kind == "bert" else 3
        tables = (model.vocab_size + encoder.positions + encoder.token_types) * size
        layers = len(encoder.layers) * size * (4 * size + matrices * encoder.intermediate_size)
        bits = tables * plain_bits + layers * min(_ROUNDED_BITS[rounding], plain_bits)
        return int(bits / 8) + _pooling_head_bytes(model)
    bits = sum(
        count * min(stored.of(model.layout.as_stored(name)), _ROUNDED_BITS[rounding], plain_bits)
        for name, count in _matrices(model)
    )
    table_bits = 8 if rounding in ("int4", "int8") and not on_gpu else plain_bits
    per_layer = len(model.layers) * model.per_layer_size
    bits += model.vocab_size * (model.hidden_size + per_layer) * table_bits
    bits += 3 * per_layer * model.hidden_size * plain_bits
    if not (model.tied_embeddings or model.pooling):  # A head stays quantized only with 4 bits.
        head_bits = stored.of("lm_head") if stored.of("lm_head") < 8 else table_bits
        bits += model.vocab_size * model.hidden_size * head_bits
    if model.experts:
        routers = sum(layer.sparse for layer in model.layers)
        bits += routers * model.experts.count * model.hidden_size * plain_bits
    return int(bits / 8) + _pooling_head_bytes(model)


def _pooling_head_bytes(model: ModelConfig) -> int:
    total, size = 0, model.hidden_size
    for dense in model.pooling.head if model.pooling else ():
        total, size = total + 4 * size * dense.out_features, dense.out_features
    return total


def _matrices(model: ModelConfig) -> Iterator[tuple[str, int]]:
    """Yields each matrix's name and number of weights. One expert's name stands for all."""
    for name, shape in projections(model).items():
        yield name, math.prod(shape)
    for index, layer in enumerate(model.layers):
        if layer.sparse and model.experts:
            for name, shape in expert_shapes(model).items():
                module = f"model.layers.{index}.{model.layout.experts}.0.{name}"
                yield module, model.experts.count * math.prod(shape)


def _schemes(settings: _Settings) -> Iterator[tuple[list[str], float, bool]]:
    """Yields each scheme's targets, its bits for a weight, and whether it is FP8."""
    method = str(settings.get("quant_algo") or settings.get("quant_method")).lower()
    if groups := settings.get("config_groups"):
        # A group that names its targets comes before one for all matrices.
        for group in sorted(groups.values(), key=lambda it: "Linear" in it.get("targets", ())):
            if weights := group.get("weights"):
                bits, is_float = weights.get("num_bits", 8), weights.get("type") == "float"
                size = weights.get("group_size") or -1
                scale_bits = (8 if is_float else 16) / size if size > 0 else 0
                names = [_EVERY_MATRIX if it == "Linear" else it for it in group.get("targets", ())]
                yield names, bits + scale_bits, is_float and bits == 8
    elif layers := settings.get("quantized_layers"):
        fp4 = [name for name, layer in layers.items() if "fp4" in layer["quant_algo"].lower()]
        yield fp4, 4.5, False
        yield list(layers), 8, True
    elif "fp8" in method:
        yield [_EVERY_MATRIX], 8, True
    elif "fp4" in method:
        yield [_EVERY_MATRIX], 4.25 if method == "mxfp4" else 4.5, False
    elif settings:  # AWQ, GPTQ and AutoRound have a scale and a zero point for each group.
        size = settings.get("group_size") or settings.get("q_group_size") or 128
        bits = settings.get("bits") or settings.get("w_bit") or 4
        yield [_EVERY_MATRIX], bits + (24 / size if size > 0 else 0), False


def _matcher(targets: Iterable[str]) -> re.Pattern[str]:
    """Compiles regexes that start with "re:", and globs that match the last parts of a name."""

    def as_regex(target: str) -> str:
        if target.startswith("re:"):
            return target.removeprefix("re:")
        return rf"(.*\.)?{fnmatch.translate(target)}"

    return re.compile("|".join(f"(?:{as_regex(target)})" for target in targets) or "(?!)")
