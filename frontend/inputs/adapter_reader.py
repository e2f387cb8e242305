"""Reads a LoRA adapter from a PEFT folder, without torch.

The adapter is refused unless its tensors are exactly those that its config targets in this model,
with the right shapes and finite values. No tensor of the text model is ever silently ignored.
A tensor is read only after its shape is checked, so the memory used is bounded by the rank's limit.
"""

from collections.abc import Callable, Iterator
from functools import partial
from hashlib import sha256
from io import BufferedReader
from pathlib import Path

import numpy as np

from headrace.checkpoint.adapter_config import (
    CONFIG,
    PEFT,
    StoredTensor,
    Target,
    open_weights,
    read_targets,
)
from headrace.checkpoint.families.projections import is_moe_module
from headrace.checkpoint.model_config import ModelConfig
from headrace.checkpoint.tensor_names import text_name, tower_name
from headrace.config.flags import flag_name
from headrace.errors import StartupError
from headrace.frontend.inputs.floats import DTYPES, max_magnitude
from headrace.ipc.payloads import Adapter, LoraMatrix, LoraModule

_FLOAT16_MAX = 65504
_NAMES_SHOWN = 4  # In an error message.


def read_adapter(
    folder: Path, model: ModelConfig, max_rank: int, max_expert_rank: int = 0
) -> Adapter:
    """Returns the adapter with a digest of its contents. Raises `StartupError` if it is unfit."""
    targets, digest = read_targets(folder, model), sha256()
    modules: list[LoraModule] = []
    with open_weights(folder, model) as (file, stored):
        tensors = {name: entry for key, entry in stored.items() if (name := _text_model_name(key))}
        _check_names(tensors, [_tensor_name(module, side) for module in targets for side in "AB"])
        data_start = file.tell()
        read_matrix = partial(_read_matrix, file, data_start, tensors)
        for name, target in targets.items():
            flag, limit = "max_lora_rank", max_rank
            if is_moe_module(target.projection.modules[0]):
                flag, limit = "max_expert_lora_rank", max_expert_rank
            if target.rank > limit:
                raise StartupError(
                    f"{name} has rank {target.rank}, but {flag_name(flag)} is {limit or 'not set'}"
                )
            modules += _read_modules(read_matrix, name, target, model)
        changes_tower = any(_changes_tower(file, data_start, *each) for each in stored.items())
    digest.update(b"tower" if changes_tower else b"")
    for module in modules:
        settings = module.name, module.first_expert, module.rank, module.scale
        digest.update(repr((*settings, module.lora_a.dtype, module.lora_b.dtype)).encode())
        digest.update(module.lora_a.data)
        digest.update(module.lora_b.data)
    return Adapter(digest.hexdigest(), modules, changes_tower)


def _changes_tower(file: BufferedReader, data_start: int, name: str, tensor: StoredTensor) -> bool:
    """Returns whether a tensor changes the vision tower. Training on text leaves a B at zero."""
    if not tower_name(name.removeprefix(PEFT)) or ".lora_A." in name:
        return False
    begin, end = tensor.data_offsets
    file.seek(data_start + begin)
    return bool(file.read(end - begin).strip(b"\0"))


def _read_modules(
    read_matrix: Callable[..., LoraMatrix], name: str, target: Target, model: ModelConfig
) -> Iterator[LoraModule]:
    """Yields a target's module, or the gate and the up projection of a stack that fuses them."""
    projection, rank, scale, transposed = target
    count = projection.stacked or 1
    rows, columns = projection.shape[::-1] if transposed else projection.shape
    # The worker multiplies the matrix that faces the outputs by the scale.
    a_scale, b_scale = (scale, 1) if transposed else (1, scale)
    lora_a = read_matrix(_tensor_name(name, "A"), [count * rank, columns], a_scale)
    lora_b = read_matrix(_tensor_name(name, "B"), [rows, rank * count], b_scale)
    if not projection.stacked:
        yield LoraModule(projection.modules[0], rank, scale, lora_a, lora_b, projection.expert)
        return
    # PEFT's A has one expert after another, but its B has the experts in the last dimension.
    a_bits = _as_bits(lora_a).reshape(count, rank, columns)
    b_bits = _as_bits(lora_b).reshape(rows, rank, count).transpose(2, 0, 1)
    a_dtype, b_dtype = lora_a.dtype, lora_b.dtype
    if transposed:
        a_bits, b_bits = b_bits.swapaxes(1, 2), a_bits.swapaxes(1, 2)
        a_dtype, b_dtype = b_dtype, a_dtype
    lora_a, parts = LoraMatrix(a_dtype, _as_bytes(a_bits)), len(projection.modules)
    b_parts = np.split(b_bits, parts, 1)
    if model.layout.transposed_stacks:  # The channels alternate between the gate and up.
        b_parts = [b_bits[:, part::parts] for part in range(parts)]
    for module, bits in zip(projection.modules, b_parts, strict=True):
        yield LoraModule(module, rank, scale, lora_a, LoraMatrix(b_dtype, _as_bytes(bits)))


def _as_bits(matrix: LoraMatrix) -> np.ndarray:
    """Returns a matrix's elements as integers, since numpy has no bfloat16."""
    return np.frombuffer(matrix.data, "u4" if matrix.dtype == "float32" else "u2")


def _as_bytes(bits: np.ndarray) -> memoryview:
    return np.ascontiguousarray(bits).data.cast("B")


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
            f"its tensors must be those of the projections that {CONFIG} "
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
