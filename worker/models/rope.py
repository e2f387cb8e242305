"""Builds the table of cosines and sines for rotary position embeddings, with any RoPE scaling.

The kernels know one form of RoPE: dimension i of a head rotates with dimension i + head_dim / 2.
Scaling and partial rotation are expressed through the table and through the order in which the
weights are loaded. Angles are computed in float32, as they were when the models were trained.
"""

import math

import torch
from torch import Tensor

from headrace.checkpoint.model_config import Rope
from headrace.checkpoint.sharding import WHOLE


def rope_table(rope: Rope | None, head_dim: int, length: int, device: torch.device) -> Tensor:
    """Returns [length, head_dim]: for each position, its pairs' cosines and then their sines.

    A pair that does not rotate has cosine 1 and sine 0. Without `rope`, no pair rotates.
    """
    table = torch.zeros(length, 2, head_dim // 2, device=device)
    table[:, 0] = 1
    if rope:
        pairs = _rotary_pairs(rope, head_dim)
        dim = head_dim if rope.rope_type == "proportional" else 2 * pairs
        inv_freq = 1 / rope.rope_theta ** (torch.arange(0, 2 * pairs, 2).float() / dim)
        unscaled = _unscaled_fraction(rope, inv_freq)
        inv_freq = inv_freq * unscaled + inv_freq / rope.factor * (1 - unscaled)
        if rope.rope_type == "longrope":
            inv_freq /= torch.tensor(rope.short_factor)
        angles = torch.outer(torch.arange(length, device=device).float(), inv_freq.to(device))
        factor = _attention_factor(rope)
        table[:, 0, :pairs] = angles.cos().mul_(factor)
        table[:, 1, :pairs] = angles.sin_().mul_(factor)
    return table.flatten(1)


def rotary_order(rope: Rope | None, head_dim: int) -> slice | Tensor:
    """Returns an order of a head's dimensions that puts each rotary pair half a head apart.

    Only partial rotary embeddings need one. Queries and keys are both reordered, so their dot
    products stay the same.
    """
    if rope is None:
        return WHOLE
    pairs = _rotary_pairs(rope, head_dim)
    if 2 * pairs == head_dim or rope.rope_type == "proportional":
        return WHOLE
    rotated, unrotated = torch.arange(head_dim).tensor_split([2 * pairs])
    return torch.cat([rotated.view(2, -1), unrotated.view(2, -1)], 1).flatten()


def _rotary_pairs(rope: Rope, head_dim: int) -> int:
    return int(head_dim * rope.partial_rotary_factor) // 2


def _unscaled_fraction(rope: Rope, inv_freq: Tensor) -> Tensor:
    """Returns for each frequency 1 to keep it, 0 to divide it by `rope.factor`, or a blend."""
    trained_length = rope.original_max_position_embeddings
    if rope.rope_type in ("linear", "proportional"):
        return torch.zeros_like(inv_freq)
    if rope.rope_type == "llama3":
        rotations = trained_length / (2 * math.pi / inv_freq)
        ramp = rope.high_freq_factor - rope.low_freq_factor
        return ((rotations - rope.low_freq_factor) / ramp).clamp(0, 1)
    if rope.rope_type == "yarn":
        # The blend runs between the pairs that rotate beta_fast and beta_slow times in training.
        pairs = len(inv_freq)
        low, high = (
            pairs * math.log(trained_length / (2 * math.pi * beta), rope.rope_theta)
            for beta in (rope.beta_fast, rope.beta_slow)
        )
        if rope.truncate:
            low, high = math.floor(low), math.ceil(high)
        low, high = max(low, 0), min(high, 2 * pairs - 1)
        ramp = high - low or 0.001  # Any small number avoids a division by zero.
        return 1 - ((torch.arange(pairs) - low) / ramp).clamp(0, 1)
    # Dynamic scaling only begins past max_position_embeddings, and no request gets that long.
    return torch.ones_like(inv_freq)


def _attention_factor(rope: Rope) -> float:
    """Returns the number by which YaRN or LongRoPE multiplies the cosines and sines, or 1."""
    if rope.rope_type not in ("yarn", "longrope"):
        return 1.0
    if rope.attention_factor is not None:
        return rope.attention_factor
    if rope.rope_type == "longrope":
        return math.sqrt(1 + math.log(max(rope.factor, 1), rope.original_max_position_embeddings))
    growth = 0.1 * math.log(max(rope.factor, 1))  # The YaRN paper's empirical fit.
    if rope.mscale and rope.mscale_all_dim:
        return (1 + growth * rope.mscale) / (1 + growth * rope.mscale_all_dim)
    return 1 + growth
