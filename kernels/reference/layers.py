"""Norms, products and activations, rounded where transformers rounds them."""

import torch
from torch import Tensor
from torch.nn import functional

from headrace.kernels.state import Linear, Norm


def rms_norm(x: Tensor, norm: Norm) -> Tensor:
    wide = x.float()
    scale = torch.rsqrt(wide.square().mean(-1, keepdim=True) + norm.eps)
    return (wide * scale).to(x.dtype) * norm.weight


def add_rms_norm(x: Tensor, residual: Tensor, norm: Norm, out: Tensor) -> Tensor:
    residual = residual + x
    out.copy_(rms_norm(residual, norm))
    return residual


def linear(x: Tensor, linear: Linear) -> Tensor:
    return functional.linear(x, linear.weight, linear.bias)


def norm_linear(x: Tensor, residual: Tensor, norm: Norm, linear: Linear) -> tuple[Tensor, Tensor]:
    residual = residual + x
    return functional.linear(rms_norm(residual, norm), linear.weight, linear.bias), residual


def norm_gated_linear(
    x: Tensor, residual: Tensor, norm: Norm, linear: Linear
) -> tuple[Tensor, Tensor]:
    both, residual = norm_linear(x, residual, norm, linear)
    gate, up = both.chunk(2, dim=-1)
    return functional.silu(gate) * up, residual


def logits(hidden: Tensor, head: Linear) -> Tensor:
    return functional.linear(hidden, head.weight).float()
