"""Tests each backend's matmuls with LoRA against matrices that have the adapters merged in."""

import random
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from headrace.kernels.state import LORA_UNIT, LoraWeights, Norm
from tests.support.twins import BACK_ENDS, DEVICE, ON_GPU, TOLERANCES, cpu, integers, randn

# For each LoRA index from 1 on, the adapter's rank in each of four modules.
RANKS = [(16, 16, 16, 16), (1, 0, 20, 3), (0, 0, 0, 0), (33, 7, 0, 18)]
# in_features, each fused module's out_features, and whether the matmul is gated.
SHAPES = [(1096, (264, 40, 40), False), (70, (77,), False), (72, (300, 300), True)]
SHAPES += [(72, (136, 40, 6, 130), False)]
if ON_GPU:
    SHAPES += [
        (4096, (4096, 1024, 1024), False),
        (14336, (4096,), False),
        (1024, (3072,) * 2, True),
    ]


def make_adapters(in_features, output_sizes, dtype):
    """Returns random adapters, and what each LoRA index adds to the weight matrix."""
    weights = torch.full((len(RANKS), 40 * 3 * (in_features + max(output_sizes))), torch.nan).to(
        DEVICE, dtype
    )
    table = torch.zeros(1 + len(RANKS), 6, 3, dtype=torch.int32)
    changes = [torch.zeros(sum(output_sizes), in_features, device=DEVICE)]
    for lora_index, ranks in enumerate(RANKS, 1):
        start, parts = 0, []
        for module, (out_features, rank) in enumerate(zip(output_sizes, ranks, strict=False), 2):
            lora_a = randn(rank, in_features, dtype=dtype) / in_features**0.5
            lora_b = randn(rank, out_features, dtype=dtype) / 4
            table[lora_index, module, 0] = rank
            for column, matrix in enumerate((lora_a, lora_b), 1):
                weights[lora_index - 1, start * LORA_UNIT :][: matrix.numel()] = matrix.flatten()
                table[lora_index, module, column] = start
                start += matrix.numel() // LORA_UNIT + 1
            parts.append(lora_b.float().T @ lora_a.float())
        changes.append(torch.cat(parts))
    elements = weights.shape[1] // LORA_UNIT * LORA_UNIT
    return LoraWeights(weights[:, :elements].contiguous(), table.to(DEVICE), 33), changes


@pytest.mark.parametrize("half", [False, True])
@pytest.mark.parametrize(("in_features", "output_sizes", "gated"), SHAPES)
@pytest.mark.parametrize("ops", BACK_ENDS)
def test_each_token_gets_its_own_adapter(ops, in_features, output_sizes, gated, half):
    torch.manual_seed(0)
    rng, lora_indices = random.Random(0), integers([0, 1, 2, 3, 4, 4])
    dtype = (torch.bfloat16 if ON_GPU or ops is cpu else torch.float16) if half else torch.float32
    adapters, changes = make_adapters(in_features, output_sizes, dtype)
    weight = randn(sum(output_sizes), in_features, dtype=dtype) / in_features**0.5
    linear = ops.new_linear(weight.shape, dtype, DEVICE)
    ops.load_channels(linear, 0, weight, gated)
    linear = replace(linear, first_module=2, output_sizes=output_sizes)
    norm = Norm(torch.ones(in_features, dtype=dtype, device=DEVICE), 0.0)
    for tokens in (1, 37, 200, 1100) if ON_GPU or in_features == 70 else (1, 37):
        token_rows = integers([2, *rng.choices(range(6), k=tokens - 1)])
        apply_lora = ops.plan_lora(SimpleNamespace(token_rows=token_rows), lora_indices, adapters)
        x = randn(tokens, in_features)
        x = (x / x.square().mean(1, keepdim=True).sqrt()).to(dtype)
        if len(output_sizes) == 1:
            got = ops.linear(x, linear, apply_lora).float().view(-1, tokens, output_sizes[0]).sum(0)
        else:
            op = ops.norm_gated_linear if gated else ops.norm_linear
            got = op(torch.zeros_like(x), x.clone(), norm, linear, apply_lora)[0].float()
        by_adapter = torch.stack([x.float() @ (weight.float() + change).T for change in changes])
        expected = by_adapter[lora_indices[token_rows], torch.arange(tokens)]
        if gated:
            expected = (
                torch.nn.functional.silu(expected[:, : output_sizes[0]])
                * expected[:, output_sizes[0] :]
            )
        assert ((got - expected).norm(dim=1) / expected.norm(dim=1)).max() < TOLERANCES[dtype]
