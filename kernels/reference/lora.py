"""Adds each token's LoRA adapter to a matmul's result, in plain torch, one adapter at a time."""

from torch import Tensor

from headrace.kernels.interface import LoraFn
from headrace.kernels.reference.activations import gate_halves
from headrace.kernels.state import LORA_UNIT, Batch, Linear, LoraWeights


def plan_lora(batch: Batch, lora_indices: Tensor, adapters: LoraWeights) -> LoraFn:
    return lora_for_tokens(lora_indices[batch.token_rows], adapters)


def lora_for_tokens(token_loras: Tensor, adapters: LoraWeights, expert: int = 0) -> LoraFn:
    """Returns `apply_lora` for tokens with these LoRA indices, and for one expert of a stack."""
    token_masks = {index: token_loras == index for index in token_loras.unique().tolist() if index}

    def apply_lora(x: Tensor, out: Tensor, linear: Linear, gated: bool) -> Tensor:
        module_outputs = out.split(list(linear.output_sizes), 1)
        for lora_index, tokens in token_masks.items():
            weights = adapters.weights[lora_index - 1]
            for module, module_out in enumerate(module_outputs, linear.first_module):
                rank, a_start, b_start = adapters.table[lora_index, module].tolist()
                lora_a = matrix_at(weights, a_start, expert, rank, x.shape[1])
                lora_b = matrix_at(weights, b_start, expert, rank, module_out.shape[1])
                module_out[tokens] += x[tokens] @ lora_a.T @ lora_b
        return gate_halves(out) if gated else out

    return apply_lora


def matrix_at(weights: Tensor, start: int, index: int, rank: int, features: int) -> Tensor:
    """Returns matrix `index`, [rank, features], of those from `start` LORA_UNITs on."""
    return weights[start * LORA_UNIT + index * rank * features :][: rank * features].view(
        -1, features
    )
