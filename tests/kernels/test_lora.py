"""Each back end's products with adapters, against the matrices with their adapters merged in."""

import random
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from headrace.kernels.state import FACTOR_UNIT, Adapters, Norm
from tests.support.twins import BACK_ENDS, DEVICE, ON_GPU, TOLERANCES, cpu, integers, randn

# By place, the rank in each of three modules.
RANKS = [(16, 16, 16), (1, 0, 20), (0, 0, 0), (33, 7, 0)]
SHAPES = [(1096, (264, 40, 40), False), (70, (77,), False), (72, (300, 300), True)]
if ON_GPU:
    SHAPES += [
        (4096, (4096, 1024, 1024), False),
        (14336, (4096,), False),
        (1024, (3072,) * 2, True),
    ]


def make_adapters(inputs, heights, dtype):
    """Also returns each place's change to the matrix."""
    weights = torch.full((len(RANKS), 40 * 3 * (inputs + max(heights))), torch.nan).to(
        DEVICE, dtype
    )
    table = torch.zeros(1 + len(RANKS), 5, 3, dtype=torch.int32)
    changes = [torch.zeros(sum(heights), inputs, device=DEVICE)]
    for place, ranks in enumerate(RANKS, 1):
        start, parts = 0, []
        for module, (height, rank) in enumerate(zip(heights, ranks, strict=False), 2):
            down = randn(rank, inputs, dtype=dtype) / inputs**0.5
            up = randn(rank, height, dtype=dtype) / 4
            table[place, module, 0] = rank
            for column, factor in enumerate((down, up), 1):
                weights[place - 1, start * FACTOR_UNIT :][: factor.numel()] = factor.flatten()
                table[place, module, column] = start
                start += factor.numel() // FACTOR_UNIT + 1
            parts.append(up.float().T @ down.float())
        changes.append(torch.cat(parts))
    width = weights.shape[1] // FACTOR_UNIT * FACTOR_UNIT
    return Adapters(weights[:, :width].contiguous(), table.to(DEVICE), 33), changes


@pytest.mark.parametrize("half", [False, True])
@pytest.mark.parametrize(("inputs", "heights", "gated"), SHAPES)
@pytest.mark.parametrize("ops", BACK_ENDS)
def test_each_token_gets_its_own_adapter(ops, inputs, heights, gated, half):
    torch.manual_seed(0)
    rng, row_places = random.Random(0), integers([0, 1, 2, 3, 4, 4])
    dtype = (torch.bfloat16 if ON_GPU or ops is cpu else torch.float16) if half else torch.float32
    adapters, changes = make_adapters(inputs, heights, dtype)
    weight = randn(sum(heights), inputs, dtype=dtype) / inputs**0.5
    linear = ops.new_linear(weight.shape, dtype, DEVICE)
    ops.load_lines(linear, 0, weight, gated)
    linear = replace(linear, first_module=2, heights=heights)
    norm = Norm(torch.ones(inputs, dtype=dtype, device=DEVICE), 0.0)
    for tokens in (1, 37, 200, 1100) if ON_GPU or inputs == 70 else (1, 37):
        token_rows = integers([2, *rng.choices(range(6), k=tokens - 1)])
        adapt = ops.plan_adapters(SimpleNamespace(token_rows=token_rows), row_places, adapters)
        x = randn(tokens, inputs)
        x = (x / x.square().mean(1, keepdim=True).sqrt()).to(dtype)
        if len(heights) == 1:
            got = ops.linear(x, linear, adapt).float().view(-1, tokens, heights[0]).sum(0)
        else:
            op = ops.norm_gated_linear if gated else ops.norm_linear
            got = op(torch.zeros_like(x), x.clone(), norm, linear, adapt)[0].float()
        every = torch.stack([x.float() @ (weight.float() + change).T for change in changes])
        expected = every[row_places[token_rows], torch.arange(tokens)]
        if gated:
            expected = (
                torch.nn.functional.silu(expected[:, : heights[0]]) * expected[:, heights[0] :]
            )
        assert ((got - expected).norm(dim=1) / expected.norm(dim=1)).max() < TOLERANCES[dtype]
