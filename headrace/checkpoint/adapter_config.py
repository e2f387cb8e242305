"""Reads a PEFT adapter_config.json: which projections an adapter changes, at what rank and scale.

Every option is either applied as PEFT applies it, known to change nothing, or refused by name.
A client may name the folder, so no file or pattern in it can take unbounded time or memory.
"""

import math
import re
import stat
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from io import BufferedReader
from pathlib import Path
from typing import Annotated, NamedTuple

import msgspec
from msgspec import Meta, Struct
from safetensors import SafetensorError, safe_open

from headrace.checkpoint.adapter_patterns import first_matches
from headrace.checkpoint.families import expert_layouts
from headrace.checkpoint.families.expert_layouts import Projection
from headrace.checkpoint.families.projections import projections
from headrace.checkpoint.model_config import ModelConfig, read_json
from headrace.checkpoint.tensor_names import TEXT_PREFIXES
from headrace.errors import StartupError

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
PEFT = "base_model.model."  # PEFT puts this before the name of each of an adapter's tensors.
_MAX_JSON_BYTES = 8 << 20  # In the configuration, and in the header of the weights.
_HEADER_BYTES_PER_EXPERT = 1024  # The header may also list six tensors for each expert.

# These change nothing: they are labels, training settings, or details of options that are refused.
_IGNORED = {
    "auto_mapping",
    "base_model_name_or_path",
    "ensure_weight_tying",
    "eva_config",
    "fan_in_fan_out",  # PEFT ignores this for an ordinary linear layer.
    "inference_mode",
    "lora_dropout",
    "megatron_core",
    "peft_version",
    "qalora_group_size",
    "revision",
    "runtime_config",
    "task_type",
}
# These options may have only the values listed. Other initializations change the base weights too.
_ALLOWED: dict[str, tuple[object, ...]] = {
    "peft_type": ("LORA",),
    "bias": ("none",),
    "init_lora_weights": (True, False, "gaussian", "eva", "orthogonal"),
}

_Rank = Annotated[int, Meta(ge=1)]


class StoredTensor(Struct):
    """A tensor's entry in a safetensors header. The offsets count from the end of that header."""

    dtype: str
    shape: list[int]
    data_offsets: tuple[int, int]


class Target(NamedTuple):
    """A projection that an adapter changes."""

    projection: Projection
    rank: int
    scale: float
    transposed: bool = False
    """Whether the adapter was trained on the transpose, so that `lora_a` faces the outputs."""


class _Options(Struct):
    """The options that are applied, with PEFT's names and defaults."""

    target_modules: str | set[str] = msgspec.field(default_factory=lambda: {"q_proj", "v_proj"})
    target_parameters: set[str] = set()
    exclude_modules: str | set[str] = set()
    layers_to_transform: int | set[int] = set()
    layers_pattern: str | list[str] = []
    r: _Rank = 8
    lora_alpha: float = 8
    use_rslora: bool = False
    rank_pattern: dict[str, _Rank] = {}
    alpha_pattern: dict[str, float] = {}

    def targets(self, modules: list[str]) -> list[str]:
        """Returns those of these modules that the adapter changes."""
        targets, layers = self.target_modules, self.layers_to_transform
        if isinstance(targets, str):
            is_all = targets.lower() == "all-linear"
            chosen = set(modules) if is_all else _select("target_modules", targets, modules)
        else:
            layers = {layers} if isinstance(layers, int) else layers
            # A name that is listed in full is always adapted.
            chosen = {
                module
                for module in _select("target_modules", targets, modules)
                if module in targets or not layers or _layer_of(module) in layers
            }
        chosen -= _select("exclude_modules", self.exclude_modules, modules)
        return [module for module in modules if module in chosen]

    def ranks_and_scales(self, modules: list[str]) -> dict[str, tuple[int, float]]:
        ranks = _by_pattern("rank_pattern", self.rank_pattern, modules)
        alphas = _by_pattern("alpha_pattern", self.alpha_pattern, modules)
        results = {}
        for module in modules:
            rank, alpha = int(ranks.get(module, self.r)), alphas.get(module, self.lora_alpha)
            results[module] = rank, alpha / (math.sqrt(rank) if self.use_rslora else rank)
        return results


def read_targets(folder: Path, model: ModelConfig) -> dict[str, Target]:
    """Returns what the adapter in `folder` changes, by the modules that hold its tensors."""
    if _file_size(folder / CONFIG) > _MAX_JSON_BYTES:
        raise StartupError(f"{folder / CONFIG} is larger than {_MAX_JSON_BYTES >> 20} MiB")
    stored = read_json(folder / CONFIG)
    settings = {name: value for name, value in stored.items() if value is not None}
    for name, value in settings.items():
        if name in _IGNORED or name in _Options.__struct_fields__:
            continue
        if value not in _ALLOWED.get(name, (False, [], {})):  # An unknown option must be off.
            shown = msgspec.json.encode(value).decode()[:80]
            raise StartupError(f"{CONFIG} sets {name} to {shown}, which is not supported")
    if settings.get("target_parameters"):
        settings.setdefault("target_modules", [])
    with open_weights(folder, model) as (_, tensors):
        names = " ".join(tensors)
    # The tensors' names have another prefix if the adapter was trained on a multimodal model.
    prefix = next((prefix for prefix in TEXT_PREFIXES if f"{PEFT}{prefix}" in names), "model.")
    modules, parameters = (
        {prefix + name.removeprefix("model."): projection for name, projection in each.items()}
        for each in _candidates(model, names)
    )
    try:
        options = msgspec.convert(settings, _Options)
        chosen = _select("target_parameters", options.target_parameters, list(parameters))
        found = {name: modules[name] for name in options.targets(list(modules))}
        found |= {name: projection for name, projection in parameters.items() if name in chosen}
        ranks_and_scales = options.ranks_and_scales(list(found))
    except (msgspec.ValidationError, OverflowError) as error:
        raise StartupError(f"{CONFIG} is not valid: {error}") from None
    targets = {
        _holder(name, chosen): Target(projection, *ranks_and_scales[name])
        for name, projection in found.items()
    }
    transposed = _has_transposed_stacks(targets, tensors, model, settings.get("peft_version"))
    return {
        f"model.{name.removeprefix(prefix)}": target._replace(
            transposed=transposed and target.projection.stacked > 0
        )
        for name, target in targets.items()
    }


def _candidates(
    model: ModelConfig, tensor_names: str
) -> tuple[dict[str, Projection], dict[str, Projection]]:
    """Returns what `target_modules` and `target_parameters` can select, by PEFT's names.

    Whether routers and experts are modules, and what they are called, depends on the version of
    transformers that the adapter was trained with, which only its tensors' names show.
    """
    layout = model.layout
    known_names = layout.renamed(tensor_names)
    modules = {name: Projection((name,), shape) for name, shape in projections(model).items()}
    routers = expert_layouts.routers(model)
    parameters = {f"{name}.weight": each for name, each in (modules | routers).items()}
    if f".{layout.router}.lora_" in known_names:
        modules |= routers
    if re.search(r"\.experts\.\d", tensor_names):
        modules |= expert_layouts.separate_experts(model)
    else:
        parameters |= expert_layouts.stacked_experts(model)
    if known_names != tensor_names:
        modules, parameters = (
            {layout.as_stored(name): projection for name, projection in each.items()}
            for each in (modules, parameters)
        )
    return modules, parameters


def _holder(name: str, parameters: set[str]) -> str:
    """Returns the module under which PEFT saves the tensors for a module or a parameter.

    PEFT wraps a parameter's module once for each of the targeted `parameters` that it has. The
    first one's wrapper thus becomes the `base_layer` of the second's.
    """
    if name not in parameters:
        return name
    module, _, parameter = name.rpartition(".")
    is_inner = parameter in ("gate_up_proj", "up_proj") and f"{module}.down_proj" in parameters
    return f"{module}.base_layer" if is_inner else module


def _has_transposed_stacks(
    targets: dict[str, Target],
    tensors: dict[str, StoredTensor],
    model: ModelConfig,
    peft_version: object,
) -> bool:
    """Returns whether PEFT took the stacks' output features for their input features.

    Before 0.19 it read every stack as [experts, in_features, out_features], which only gpt-oss's
    are. The tensors' shapes tell, unless every matrix is square.
    """
    for name, target in targets.items():
        out_features, in_features = target.projection.shape
        lora_a = tensors.get(f"{PEFT}{name}.lora_A.weight")
        if target.projection.stacked and lora_a and out_features != in_features:
            return lora_a.shape[1:] == [out_features]
    is_old = peft_version is None or str(peft_version).startswith(("0.17.", "0.18."))
    return is_old and not model.layout.transposed_stacks


@contextmanager
def open_weights(
    folder: Path, model: ModelConfig
) -> Iterator[tuple[BufferedReader, dict[str, StoredTensor]]]:
    """Yields the open file of weights, at the start of its data, and its tensors by name.

    Without torch, the safetensors library can read bfloat16 only by copying a whole file while it
    holds the GIL. So here it only validates the file.
    """
    path = folder / WEIGHTS
    _file_size(path)
    experts = model.experts.count * len(model.layers) if model.experts else 0
    limit = _MAX_JSON_BYTES + experts * _HEADER_BYTES_PER_EXPERT
    try:
        with path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            if length > limit:
                raise OSError(f"it has no safetensors header of {limit >> 20} MiB or less")
            with safe_open(path, "numpy"):
                header = msgspec.json.decode(file.read(length), type=dict)
            header.pop("__metadata__", None)
            yield file, msgspec.convert(header, dict[str, StoredTensor])
    except (OSError, SafetensorError, msgspec.DecodeError) as error:
        raise StartupError(f"cannot read {path}: {error}") from None


def _file_size(path: Path) -> int:
    """Returns a file's size. Refuses a pipe, a device or a kernel's file, which may never end."""
    try:
        status = path.stat()
    except FileNotFoundError:
        hint = "; only safetensors is supported" if path.name == WEIGHTS else ""
        raise StartupError(f"{path.parent} has no {path.name}{hint}") from None
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error}") from None
    if not (stat.S_ISREG(status.st_mode) and status.st_size):  # Files in /proc have size 0.
        raise StartupError(f"cannot read {path}: it is empty, or not a regular file")
    return status.st_size


def _layer_of(module: str) -> int:
    return int(module.partition(".layers.")[2].partition(".")[0])


def _select(option: str, names: str | set[str], modules: list[str]) -> set[str]:
    """Matches as PEFT does: a string is a regular expression, and a list holds name suffixes."""
    if isinstance(names, str):
        return set(_first_matches(option, [names], modules))
    return {
        module
        for module in modules
        if any(module.split(".", dots)[-1] in names for dots in range(module.count(".") + 1))
    }


def _by_pattern(option: str, values: Mapping[str, float], modules: list[str]) -> dict[str, float]:
    """Gives each module the value of the first regular expression that matches its name's end."""
    keys = list(values)
    matches = _first_matches(option, [rf"(.*\.)?({key})" for key in keys], modules)
    return {module: values[keys[index]] for module, index in matches.items()}


def _first_matches(option: str, patterns: list[str], modules: list[str]) -> dict[str, int]:
    try:
        return first_matches(patterns, modules)
    except ValueError as error:
        raise StartupError(f"{option} in {CONFIG} is not valid: {error}") from None
