"""Reads a LoRA adapter from a PEFT folder, without torch.

The adapter is refused unless its tensors are exactly those that its config targets in this model,
with the right shapes and finite values. No tensor of the text model is ever silently ignored.
A tensor is read only after its shape is checked, so the memory used is bounded by the rank's limit.
"""

from functools import partial
from hashlib import sha256
from io import BufferedReader
from pathlib import Path

from headrace.checkpoint.adapter_config import (
    CONFIG,
    PEFT,
    StoredTensor,
    open_weights,
    read_targets,
)
from headrace.checkpoint.families.projections import projections
from headrace.checkpoint.model_config import ModelConfig
from headrace.checkpoint.tensor_names import text_name
from headrace.config.flags import flag_name
from headrace.errors import StartupError
from headrace.frontend.inputs.floats import DTYPES, max_magnitude
from headrace.ipc.payloads import Adapter, LoraMatrix, LoraModule

_FLOAT16_MAX = 65504
_NAMES_SHOWN = 4  # In an error message.


def read_adapter(folder: Path, model: ModelConfig, max_rank: int) -> Adapter:
    """Returns the adapter with a digest of its contents. Raises `StartupError` if it is unfit."""
    targets, shapes = read_targets(folder, model), projections(model)
    modules, digest = [], sha256()
    with open_weights(folder) as (file, stored):
        tensors = {name: entry for key, entry in stored.items() if (name := _text_model_name(key))}
        _check_names(tensors, [_tensor_name(module, side) for module in targets for side in "AB"])
        read_matrix = partial(_read_matrix, file, file.tell(), tensors)
        for module, (rank, scale) in targets.items():
            if rank > max_rank:
                raise StartupError(
                    f"{module} has rank {rank}, but {flag_name('max_lora_rank')} is {max_rank}"
                )
            out_features, in_features = shapes[module]
            lora_a = read_matrix(_tensor_name(module, "A"), [rank, in_features])
            lora_b = read_matrix(_tensor_name(module, "B"), [out_features, rank], scale)
            modules.append(LoraModule(module, rank, scale, lora_a, lora_b))
            digest.update(repr((module, rank, scale, lora_a.dtype, lora_b.dtype)).encode())
            digest.update(lora_a.data)
            digest.update(lora_b.data)
    return Adapter(digest.hexdigest(), modules)


def _text_model_name(stored_name: str) -> str | None:
    """Returns a tensor's name within the text model, or None if it belongs to another part."""
    if not stored_name.startswith(PEFT):
        return stored_name
    name = text_name(stored_name.removeprefix(PEFT))
    return name and PEFT + name


def _tensor_name(module: str, side: str) -> str:
    """Returns PEFT's name for one of a module's two matrices. `side` is "A" or "B"."""
    return f"{PEFT}{module}.lora_{side}.weight"


def _check_names(tensors: dict[str, StoredTensor], expected: list[str]) -> None:
    """Refuses an adapter that has unused tensors, lacks some, or targets no module."""
    unused = sorted(tensors.keys() - expected)
    missing = [name for name in expected if name not in tensors]
    problems = []
    for kind, names in (("unused", unused), ("missing", missing)):
        if names:
            more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
            problems.append(f"{kind} tensors: {', '.join(names[:_NAMES_SHOWN])}{more}")
    if problems or not expected:
        raise StartupError(
            f"its tensors must be those of the attention and MLP projections that {CONFIG} "
            f"targets in this model; {'; '.join(problems) or 'it targets none'}"
        )


def _read_matrix(
    file: BufferedReader,
    data_start: int,
    tensors: dict[str, StoredTensor],
    name: str,
    shape: list[int],
    scale: float = 1,
) -> LoraMatrix:
    """Returns one matrix, after checking its shape, its dtype and that it fits float16 scaled."""
    tensor = tensors[name]
    if tensor.shape != shape:
        raise StartupError(
            f"{name} has shape {tensor.shape}, but the model and {CONFIG} imply {shape}"
        )
    if tensor.dtype not in DTYPES:
        raise StartupError(f"{name} is {tensor.dtype}, which is not supported")
    begin, end = tensor.data_offsets
    matrix = LoraMatrix(DTYPES[tensor.dtype], memoryview(bytearray(end - begin)))
    file.seek(data_start + begin)
    if file.readinto(matrix.data) != end - begin:
        raise StartupError(f"the file was cut short while {name} was being read")
    # The comparison is negated so that NaN fails it too.
    if not max_magnitude(matrix.data, matrix.dtype) * abs(scale) <= _FLOAT16_MAX:
        raise StartupError(f"{name} holds NaN or infinity, or once scaled exceeds {_FLOAT16_MAX}")
    return matrix
