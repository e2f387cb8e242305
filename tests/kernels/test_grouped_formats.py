"""Checks what the grouped formats mean, on weights that are small enough to work out by hand."""

from dataclasses import replace

import pytest
import torch

from headrace.kernels import reference
from headrace.kernels.state import FP8, GroupedWeights, GroupFormat
from tests.support.grouped import FORMATS, load_twins

CPU = torch.device("cpu")
E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6]


@pytest.mark.parametrize(
    ("codes", "scale", "zero_point", "factor", "expected"),
    [
        ("int4", torch.tensor(-0.5).half(), None, None, [(8 - code) / 2 for code in range(16)]),
        ("int4", torch.tensor(2.0), 3, None, [2 * (code - 3) for code in range(16)]),
        ("int8", torch.tensor(1.0), None, None, [code - 128 for code in range(16)]),
        ("nvfp4", torch.tensor(3.0).to(FP8), None, 0.25, [value * 0.75 for value in E2M1]),
        ("mxfp4", torch.tensor(125).byte(), None, None, [value / 4 for value in E2M1]),
    ],
)
def test_each_code_has_its_value(codes, scale, zero_point, factor, expected):
    storage = GroupFormat(codes, 16, scale.dtype, zero_point is not None)
    lines = GroupedWeights(
        storage,
        torch.arange(16).byte()[None],
        scale.view(1, 1),
        zero_point and torch.tensor([[zero_point]]).byte(),
        factor and torch.tensor([factor]),
    )
    linear = reference.new_grouped((1, 16), torch.float32, CPU, False, storage)
    reference.load_grouped(linear, 0, lines)
    assert reference.logits(torch.eye(16), linear)[:, 0].tolist() == expected


def test_an_order_picks_each_column_s_input():
    [stack] = load_twins([reference], FORMATS["int4-reordered"], (2, 8, 128), torch.float32, CPU)
    matrix, x = stack.member(1), torch.randn(3, 128)
    assert matrix.shape == (8, 128)
    in_order = reference.linear(x[:, stack.order[1]], replace(matrix, order=None))
    torch.testing.assert_close(reference.linear(x, matrix), in_order)
