"""Computes the activations of gated MLPs, for the dense layers, the experts and LoRA alike."""

from torch import Tensor
from torch.nn import functional

from headrace.kernels.state import Activation, ClampedSwiglu


def activate(x: Tensor, activation: Activation) -> Tensor:
    if activation == "gelu":
        return functional.gelu(x, approximate="tanh")
    if activation == "relu2":
        return x.relu()
    return functional.silu(x) if activation == "silu" else x.sigmoid()


def gate_halves(gate_up: Tensor, activation: Activation = "silu") -> Tensor:
    """Returns the activation of the first half of the last dimension times the second half."""
    gates, values = (gate_up, gate_up) if activation == "relu2" else gate_up.chunk(2, dim=-1)
    return activate(gates, activation) * values


def gate_clamped_halves(gate_up: Tensor, clamped: ClampedSwiglu) -> Tensor:
    """Like `gate_halves`, with a clamped SwiGLU."""
    gates, values = gate_up.chunk(2, dim=-1)
    gates, values = gates.clamp(max=clamped.limit), values.clamp(-clamped.limit, clamped.limit)
    return gates * (gates * clamped.alpha).sigmoid() * (values + 1)
