"""The rotary table. Angles are computed in float32, as the models were trained."""

import math

import torch
from torch import Tensor

from headrace.model_config import Rope


def rope_table(rope: Rope, head_dim: int, length: int, device: torch.device) -> Tensor:
    """[length, head_dim]: each position's cosines, then its sines."""
    frequencies = 1 / rope.rope_theta ** (torch.arange(0, head_dim, 2).float() / head_dim)
    kept, gain = _unscaled_share(rope, frequencies), _gain(rope)
    frequencies = frequencies * kept + frequencies / rope.factor * (1 - kept)
    angles = torch.outer(torch.arange(length, device=device).float(), frequencies.to(device))
    return torch.cat([angles.cos(), angles.sin()], dim=1).mul_(gain)


def _unscaled_share(rope: Rope, frequencies: Tensor) -> Tensor:
    """For each frequency, 1 if it is kept, 0 if it is divided by the factor, or in between."""
    trained = rope.original_max_position_embeddings
    if rope.rope_type == "linear":
        return torch.zeros_like(frequencies)
    if rope.rope_type == "llama3":
        turns = trained / (2 * math.pi / frequencies)
        span = rope.high_freq_factor - rope.low_freq_factor
        return ((turns - rope.low_freq_factor) / span).clamp(0, 1)
    if rope.rope_type == "yarn":
        pairs = len(frequencies)
        low, high = (
            pairs * math.log(trained / (2 * math.pi * beta), rope.rope_theta)
            for beta in (rope.beta_fast, rope.beta_slow)
        )
        if rope.truncate:
            low, high = math.floor(low), math.ceil(high)
        low, high = max(low, 0), min(high, 2 * pairs - 1)
        return 1 - ((torch.arange(pairs) - low) / (high - low or 0.001)).clamp(0, 1)
    # Dynamic scaling only begins past max_position_embeddings, which we never serve.
    return torch.ones_like(frequencies)


def _gain(rope: Rope) -> float:
    if rope.rope_type != "yarn":
        return 1.0
    if rope.attention_factor is not None:
        return rope.attention_factor
    growth = 0.1 * math.log(max(rope.factor, 1))
    if rope.mscale and rope.mscale_all_dim:
        return (1 + growth * rope.mscale) / (1 + growth * rope.mscale_all_dim)
    return 1 + growth
