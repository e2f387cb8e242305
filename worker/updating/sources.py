"""Lists the forms in which an update may give each tensor that the model was loaded from.

A checkpoint and a trainer often differ. transformers 5 holds a layer's experts as two stacks, but
may save a matrix for each expert, and it names a tied table either once or twice.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, cast

import torch
from torch import Tensor

from headrace.checkpoint.families.expert_layouts import stacked_experts
from headrace.checkpoint.families.projections import expert_shapes
from headrace.checkpoint.model_config import ModelConfig
from headrace.worker.loading.checkpoint import FLOATS, Header, ReadFn

Shapes = dict[str, tuple[int, ...]]


class Source(NamedTuple):
    """One way to get a tensor from those of an update."""

    inputs: Shapes
    make: Callable[[ReadFn], Tensor]


def list_sources(
    stored: Mapping[str, Header], model: ModelConfig, tied: tuple[str, ...]
) -> dict[str, list[Source]]:
    """Returns each stored tensor's sources, the preferred one first. `tied` names one table."""
    sources = {name: [_renamed(name, header.shape)] for name, header in stored.items()}
    for name in sources.keys() & tied:
        sources[name] += [_renamed(other, stored[name].shape) for other in tied if other != name]
    if not model.layout.transposed_stacks:  # Such experts have only the one form.
        for stack in _stacks(model):
            sources |= stack.sources(stored)
    return sources


def _renamed(name: str, shape: tuple[int, ...]) -> Source:
    return Source({name: shape}, lambda read: read(name))


@dataclass(frozen=True)
class _Stack:
    """One of a layer's two stacks of expert matrices, whether or not it is stored as a stack."""

    name: str
    shape: tuple[int, int, int]
    """[experts, out_features, in_features]."""
    parts: list[str]
    """The projections that each of its matrices fuses."""
    down_shape: tuple[int, int, int]

    def sources(self, stored: Mapping[str, Header]) -> dict[str, list[Source]]:
        """Returns the sources of whichever tensors hold the stack, unless those are quantized."""
        experts, channels, features = self.shape
        part_shape = channels // len(self.parts), features
        separate: Shapes = {name: part_shape for at in range(experts) for name in self._names(at)}
        is_stacked = self.name in stored
        names = [self.name] if is_stacked else separate
        if not all(name in stored and stored[name].dtype in FLOATS for name in names):
            return {}
        stacks = self._stacked_sources()
        if is_stacked:
            down = stored.get(self._down)
            transposed = down is not None and down.shape != self.down_shape
            forms = [_transposed(each) if transposed else each for each in stacks]
            return {self.name: [*forms, Source(separate, partial(self._join, transposed))]}
        return {
            name: [_renamed(name, part_shape)]
            + [_sliced(each, expert, index * part_shape[0], part_shape[0]) for each in stacks]
            for expert in range(experts)
            for index, name in enumerate(self._names(expert))
        }

    @property
    def _down(self) -> str:
        return f"{self.name.rpartition('.')[0]}.down_proj"

    def _names(self, expert: int) -> list[str]:
        return [f"{self.name.rpartition('.')[0]}.{expert}.{part}.weight" for part in self.parts]

    def _stacked_sources(self) -> list[Source]:
        """Returns the stack itself, and the transposed one that Qwen3-VL is published with."""
        inputs: Shapes = {self.name: self.shape}
        if self.down_shape[1] == self.down_shape[2]:  # Loading never takes such to be transposed.
            return [_renamed(self.name, self.shape)]
        if self.shape[1] == self.shape[2]:  # Only the other stack's shape can tell.
            inputs[self._down] = self.down_shape
        flipped: Shapes = {name: (shape[0], shape[2], shape[1]) for name, shape in inputs.items()}
        return [
            Source(inputs, lambda read: read(self.name)),
            Source(flipped, lambda read: read(self.name).mT),
        ]

    def _join(self, transposed: bool, read: ReadFn) -> Tensor:
        def matrix(expert: int) -> Tensor:
            # In a broadcast, only the matrix that came last is still on the device.
            fused = torch.cat([read(name).cpu() for name in self._names(expert)])
            return fused.T if transposed else fused

        return cast(Tensor, _LazyStack(matrix))


class _LazyStack:
    """Stands for a stack to `read_floats`, which only ever takes one of its matrices."""

    def __init__(self, matrix: Callable[[int], Tensor]) -> None:
        self._matrix = matrix

    def __getitem__(self, index: tuple[int]) -> Tensor:
        return self._matrix(*index)


def _transposed(stack: Source) -> Source:
    return Source(stack.inputs, lambda read: stack.make(read).mT)


def _sliced(stack: Source, expert: int, first: int, count: int) -> Source:
    return Source(stack.inputs, lambda read: stack.make(read)[expert, first : first + count])


def _stacks(model: ModelConfig) -> Iterator[_Stack]:
    for name, stack in stacked_experts(model).items():
        shapes = expert_shapes(model)
        *fused, down = shapes
        parts = [down] if name.endswith(down) else fused
        yield _Stack(name, (stack.stacked, *stack.shape), parts, (stack.stacked, *shapes[down]))
