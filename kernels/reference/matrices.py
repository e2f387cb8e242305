"""Matrices as checkpoints store them, [outputs, inputs]."""

import torch
from torch import Tensor

from headrace.config import Quantization
from headrace.kernels.state import Linear


def new_linear(
    shape: tuple[int, int],
    dtype: torch.dtype,
    device: torch.device,
    biased: bool = False,
    quantization: Quantization | None = None,
) -> Linear:
    assert quantization is None
    weight = torch.empty(shape, dtype=dtype, device=device)
    return Linear(weight, weight.new_empty(shape[0]) if biased else None)


def load_lines(linear: Linear, first: int, lines: Tensor, gated: bool = False) -> None:
    linear.weight[first : first + len(lines)].copy_(lines)
