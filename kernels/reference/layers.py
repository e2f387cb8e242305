"""Computes norms, matmuls and gates in plain torch.

Intermediate results are rounded to the model's type at the same points as in transformers.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from headrace.kernels.interface import LoraFn, Main, Side
from headrace.kernels.reference.activations import activate, gate_halves
from headrace.kernels.reference.matrices import dense
from headrace.kernels.state import Activation, EncoderActivation, LayerNorm, Linear, Norm


def in_parallel(
    num_tokens: int, main: Callable[[], Main], side: Callable[[], Side]
) -> tuple[Main, Side]:
    return main(), side()


def rms_norm(x: Tensor, norm: Norm) -> Tensor:
    upcast = x.float()
    scale = torch.rsqrt(upcast.square().mean(-1, keepdim=True) + norm.eps)
    return ((upcast * scale).to(norm.weight.dtype) * norm.weight).to(norm.dtype)


def add_rms_norm(x: Tensor, residual: Tensor | None, norm: Norm, out: Tensor) -> Tensor:
    normed, residual = normed_sum(x, residual, norm)
    out.copy_(normed)
    return residual


def normed_sum(x: Tensor, residual: Tensor | None, norm: Norm) -> tuple[Tensor, Tensor]:
    residual = x if residual is None else residual + x
    return rms_norm(residual, norm), residual


def add_layer_norm(
    x: Tensor, residual: Tensor | None, norm: LayerNorm, keep_sum: bool = False
) -> tuple[Tensor, Tensor]:
    total = x if residual is None else residual + x
    normed = functional.layer_norm(
        total.float(), norm.weight.shape, norm.weight, norm.bias, norm.eps
    )
    normed = normed.to(norm.dtype)
    return normed, total if keep_sum else normed


def add(x: Tensor, y: Tensor, factor: Tensor | None = None) -> Tensor:
    return x + y if factor is None else ((x + y) * factor).to(y.dtype)


def copy_sum(x: Tensor, y: Tensor | None, out: Tensor, factor: Tensor | None = None) -> None:
    total = x if y is None else x + y
    out.copy_(total if factor is None else total * factor)


def gate(gates: Tensor, values: Tensor, activation: Activation, dtype: torch.dtype) -> Tensor:
    return (activate(gates, activation) * values).to(dtype)


def _multiply(x: Tensor, linear: Linear, bias: Tensor | None = None) -> Tensor:
    in_order = x if linear.order is None else x[:, linear.order]
    return functional.linear(in_order, dense(linear, x.dtype), bias)


def linear(
    x: Tensor, linear: Linear, apply_lora: LoraFn | None = None, gated: bool = False
) -> Tensor:
    out = _multiply(x, linear, linear.bias)
    if apply_lora:
        return apply_lora(x, out, linear, gated)
    return gate_halves(out) if gated else out


def activated_linear(x: Tensor, matrix: Linear, activation: EncoderActivation) -> Tensor:
    out = linear(x, matrix)
    if activation == "geglu":
        gates, values = out.chunk(2, dim=1)
        return functional.gelu(gates) * values
    return functional.gelu(out) if activation == "gelu" else out


def norm_linear(
    x: Tensor,
    residual: Tensor | None,
    norm: Norm,
    matrix: Linear,
    apply_lora: LoraFn | None = None,
    gated: bool = False,
) -> tuple[Tensor, Tensor]:
    normed, residual = normed_sum(x, residual, norm)
    return linear(normed, matrix, apply_lora, gated), residual


def norm_linear_pair(
    x: Tensor,
    residual: Tensor | None,
    norm: Norm,
    matrix: Linear,
    small: Linear,
    apply_lora: LoraFn | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    normed, residual = normed_sum(x, residual, norm)
    return linear(normed, matrix, apply_lora), linear(normed, small, apply_lora).float(), residual


def norm_gated_linear(
    x: Tensor, residual: Tensor | None, norm: Norm, linear: Linear, apply_lora: LoraFn | None = None
) -> tuple[Tensor, Tensor]:
    return norm_linear(x, residual, norm, linear, apply_lora, gated=True)


def logits(hidden: Tensor, head: Linear) -> Tensor:
    return _multiply(hidden, head).float()


def cap_logits(logits: Tensor, cap: float) -> None:
    logits.div_(cap).tanh_().mul_(cap)
