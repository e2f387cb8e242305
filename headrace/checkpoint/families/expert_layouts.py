"""Lists the names under which PEFT finds a layer's router and experts, and what each stands for.

transformers 4 has a module for each projection of each expert, which `target_modules` selects.
transformers 5 has two stacked parameters for all of them, which `target_parameters` selects.
"""

from typing import NamedTuple

from headrace.checkpoint.families.projections import mlp_shapes, moe_module
from headrace.checkpoint.model_config import ModelConfig

MIXTRAL_BLOCK = "block_sparse_moe"
"""In transformers 4, Mixtral has this name for `mlp`."""
MIXTRAL_NAMES = {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}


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


def routers(model: ModelConfig, old_mixtral: bool) -> dict[str, Projection]:
    """Returns each sparse layer's router by its module's name."""
    name = "router" if model.model_type == "gpt_oss" else "gate"
    name = "router.proj" if model.model_type.startswith("gemma") else name
    return {
        f"{block}.{name}": Projection((moe_module(index, "router"),), (count, model.hidden_size))
        for index, block, count, _ in _sparse_layers(model, old_mixtral)
    }


def separate_experts(model: ModelConfig, old_mixtral: bool) -> dict[str, Projection]:
    """Returns each projection of each expert by its module's name."""
    return {
        f"{block}.experts.{expert}.{MIXTRAL_NAMES[name] if old_mixtral else name}": Projection(
            (moe_module(index, name),), shape, expert
        )
        for index, block, count, size in _sparse_layers(model, old_mixtral)
        for expert in range(count)
        for name, shape in mlp_shapes(model.hidden_size, size).items()
    }


def stacked_experts(model: ModelConfig) -> dict[str, Projection]:
    """Returns each sparse layer's two stacks by their parameters' names."""
    hidden, stacks = model.hidden_size, {}
    for index, block, count, size in _sparse_layers(model, old_mixtral=False):
        gate, up, down = (moe_module(index, name) for name in mlp_shapes(hidden, size))
        prefix = f"{block}.experts"
        stacks[f"{prefix}.gate_up_proj"] = Projection((gate, up), (2 * size, hidden), stacked=count)
        stacks[f"{prefix}.down_proj"] = Projection((down,), (hidden, size), stacked=count)
    return stacks


def _sparse_layers(model: ModelConfig, old_mixtral: bool) -> list[tuple[int, str, int, int]]:
    """Returns each one's index, the module that holds its experts, and their number and size."""
    if model.experts is None:
        return []
    block = f".{MIXTRAL_BLOCK}" if old_mixtral else ".mlp"
    block = "" if model.model_type.startswith("gemma") else block
    return [
        (index, f"model.layers.{index}{block}", model.experts.count, model.experts.size)
        for index, layer in enumerate(model.layers)
        if layer.sparse
    ]
