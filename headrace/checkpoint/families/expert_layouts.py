"""Lists the names under which PEFT finds a layer's router and experts, and what each stands for.

transformers 4 has a module for each projection of each expert, which `target_modules` selects.
transformers 5 has two stacked parameters for all of them, which `target_parameters` selects.
"""

from typing import NamedTuple

from headrace.checkpoint.families.projections import expert_shapes, moe_module
from headrace.checkpoint.model_config import ModelConfig


class Projection(NamedTuple):
    """A matrix, or a stack of them, that PEFT can give a pair of LoRA matrices."""

    modules: tuple[str, ...]
    """The worker's name for it, or its names for the gate and the up projection that it fuses."""
    shape: tuple[int, int]
    """The shape of one matrix, `(out_features, in_features)`."""
    expert: int = 0
    """The index of the expert, if the matrix belongs to a single one."""
    stacked: int = 0
    """The number of matrices, if it is a stack."""


def routers(model: ModelConfig) -> dict[str, Projection]:
    """Returns each sparse layer's router by its module's name."""
    return {
        f"model.layers.{index}.{model.layout.router}": Projection(
            (moe_module(index, "router"),), (count, model.hidden_size)
        )
        for index, _, count in _sparse_layers(model)
    }


def separate_experts(model: ModelConfig) -> dict[str, Projection]:
    """Returns each projection of each expert by its module's name."""
    return {
        f"{module}.{expert}.{name}": Projection((moe_module(index, name),), shape, expert)
        for index, module, count in _sparse_layers(model)
        for expert in range(count)
        for name, shape in expert_shapes(model).items()
    }


def stacked_experts(model: ModelConfig) -> dict[str, Projection]:
    """Returns each sparse layer's two stacks by their parameters' names."""
    stacks = {}
    for index, module, count in _sparse_layers(model):
        shapes = expert_shapes(model)
        *fused, down = (moe_module(index, name) for name in shapes)
        hidden, size = shapes["down_proj"]
        first = f"{module}.{'gate_up_proj' if 'gate_proj' in shapes else 'up_proj'}"
        stacks[first] = Projection(tuple(fused), (len(fused) * size, hidden), stacked=count)
        stacks[f"{module}.down_proj"] = Projection((down,), (hidden, size), stacked=count)
    return stacks


def _sparse_layers(model: ModelConfig) -> list[tuple[int, str, int]]:
    """Returns each one's index, the module that holds its experts, and their number."""
    return [
        (index, f"model.layers.{index}.{model.layout.experts}", model.experts.count)
        for index, layer in enumerate(model.layers)
        if layer.sparse and model.experts
    ]
