"""The activations that gate."""

from torch import Tensor
from torch.nn import functional

from headrace.kernels.state import Activation


def activate(x: Tensor, activation: Activation) -> Tensor:
    if activation == "gelu":
        return functional.gelu(x, approximate="tanh")
    return functional.silu(x) if activation == "silu" else x.sigmoid()


def gate_halves(both: Tensor, activation: Activation = "silu") -> Tensor:
    gates, values = both.chunk(2, dim=-1)
    return activate(gates, activation) * values
