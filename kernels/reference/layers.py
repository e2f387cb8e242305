"""Norms, products and activations, rounded where transformers rounds them."""

import torch
from torch import Tensor
from torch.nn import functional

from headrace.kernels.interface import Adapt
from headrace.kernels.reference.lora import gate
from headrace.kernels.state import Linear, Norm


def rms_norm(x: Tensor, norm: Norm) -> Tensor:
    wide = x.float()
    scale = torch.rsqrt(wide.square().mean(-1, keepdim=True) + norm.eps)
    return (wide * scale).to(x.dtype) * norm.weight


def add_rms_norm(x: Tensor, residual: Tensor, norm: Norm, out: Tensor) -> Tensor:
    residual = residual + x
    out.copy_(rms_norm(residual, norm))
    return residual


def linear(x: Tensor, linear: Linear, adapt: Adapt | None = None, gated: bool = False) -> Tensor:
    out = functional.linear(x, linear.weight, linear.bias)
    if adapt:
        return adapt(x, out, linear, gated)
    return gate(out) if gated else out


def norm_linear(
    x: Tensor,
    residual: Tensor,
    norm: Norm,
    product: Linear,
    adapt: Adapt | None = None,
    gated: bool = False,
) -> tuple[Tensor, Tensor]:
    residual = residual + x
    return linear(rms_norm(residual, norm), product, adapt, gated), residual


def norm_gated_linear(
    x: Tensor, residual: Tensor, norm: Norm, linear: Linear, adapt: Adapt | None = None
) -> tuple[Tensor, Tensor]:
    return norm_linear(x, residual, norm, linear, adapt, gated=True)


def logits(hidden: Tensor, head: Linear) -> Tensor:
    return functional.linear(hidden, head.weight).float()
