"""Applies RoPE, writes the paged KV cache, and computes attention over it, in plain torch.

Attention reads only the cache positions that some token of a slot attends to. The others may hold
NaN, which a mask would not cancel.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from headrace.config.limits import BLOCK_SIZE
from headrace.kernels.interface import AttentionFn, AverageFn, TwoWayFn
from headrace.kernels.reference.layers import rms_norm
from headrace.kernels.reference.lora import matrix_at
from headrace.kernels.state import (
    FP8,
    FP8_MAX,
    Batch,
    LatentWeights,
    LayerCache,
    Norm,
    QueryScale,
    RowAdapters,
)


def joint_qk_norm(qkv: Tensor, q_norm: Norm, k_norm: Norm, average: AverageFn | None) -> None:
    sizes = [len(q_norm.weight), len(k_norm.weight)]
    parts = qkv[:, : sum(sizes)].split(sizes, 1)
    squares = torch.stack([part.float().square().mean(1) for part in parts], 1)
    squares = average(squares) if average else squares
    for part, norm, mean in zip(parts, (q_norm, k_norm), squares.split(1, 1), strict=True):
        part.copy_(part * torch.rsqrt(mean + norm.eps) * norm.weight)


def rope_and_store(
    qkv: Tensor,
    norms: tuple[Norm, ...] | None,
    cos_sin: Tensor,
    batch: Batch,
    block_table: Tensor,
    cache: LayerCache | None,
    scale: QueryScale | None = None,
) -> Tensor:
    kv_heads = cache.keys.shape[1] if cache else 0
    heads = qkv.unflatten(1, (-1, cos_sin.shape[1]))
    q, k, v = heads.split([heads.shape[1] - 2 * kv_heads, kv_heads, kv_heads], dim=1)
    if norms:
        q, k = rms_norm(q, norms[0]), rms_norm(k, norms[1])
        v = rms_norm(v, norms[2]) if len(norms) > 2 else v
    offsets = 0 if batch.rope_offsets is None else batch.rope_offsets
    angles = cos_sin[batch.positions + offsets]
    if cache:
        _store(_rotate(k, angles), batch, block_table, cache.keys)
        _store(v, batch, block_table, cache.values)
    if scale:
        factors = scale.factor * (1 + scale.growth * (batch.positions // scale.period).log1p())
        angles = angles * factors[:, None]
    return _rotate(q, angles)


def _rotate(x: Tensor, angles: Tensor) -> Tensor:
    """Applies RoPE to `x` [tokens, heads, size], given each token's cosines and then its sines."""
    (low, high), (cos, sin) = x.chunk(2, dim=-1), angles[:, None].chunk(2, dim=-1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1).to(x.dtype)


def _store(new: Tensor, batch: Batch, block_table: Tensor, pool: Tensor) -> None:
    """Writes the tokens' keys or values, [tokens, kv_heads, head_dim], to their cache positions."""
    blocks = block_table[batch.token_rows, batch.positions // BLOCK_SIZE]
    new = new.clamp(-FP8_MAX, FP8_MAX) if pool.dtype == FP8 else new
    pool[blocks, :, batch.positions % BLOCK_SIZE] = new.to(pool.dtype)


@dataclass(frozen=True)
class _SlotPlan:
    """One slot's tokens in the batch, and the cache entries that they attend to."""

    tokens: slice
    kv_indices: Tensor  # [kv_heads * context]: indices into a cache viewed as [-1, head_dim]
    mask: Tensor | None  # [query_len * group, context]; None for one token, which sees them all


def plan_attention(
    batch: Batch,
    block_table: Tensor,
    window: int | None,
    heads: int,
    cache: LayerCache,
    cap: float | None = None,
) -> AttentionFn:
    _, kv_heads, block_size, head_dim = cache.keys.shape
    group = heads // kv_heads
    device = block_table.device
    kv_head_ids = torch.arange(kv_heads, device=device)[:, None]
    plans = []
    slots = batch.order.rows.tolist(), batch.order.query_lens.tolist(), batch.slot_ends.tolist()
    for row, query_len, end in zip(*slots, strict=True):
        if not query_len:
            continue
        positions = batch.positions[end - query_len : end]
        first = max(int(positions[0]) + 1 - window, 0) if window else 0
        context = torch.arange(first, int(positions[-1]) + 1, device=device)
        blocks = block_table[row, context // block_size].long()
        kv_indices = (blocks * kv_heads + kv_head_ids) * block_size + context % block_size
        distance = positions.repeat_interleave(group)[:, None] - context
        mask = distance >= 0
        if batch.lookahead is not None:
            lookahead = batch.lookahead[end - query_len : end]
            mask = distance >= -lookahead.repeat_interleave(group)[:, None]
        if window:
            mask &= distance < window
        plans.append(
            _SlotPlan(
                slice(end - query_len, end), kv_indices.flatten(), mask if query_len > 1 else None
            )
        )

    def attend(q: Tensor, cache: LayerCache, sinks: Tensor | None = None) -> Tensor:
        # A KV head's query heads are folded into the query length, so KV is never repeated.
        q = q.unflatten(1, (kv_heads, group))
        out = q.new_zeros(*q.shape[:3], cache.values.shape[3])
        pools = cache.keys.flatten(0, 2), cache.values.flatten(0, 2)
        for plan in plans:
            k, v = (
                pool.index_select(0, plan.kv_indices).unflatten(0, (1, kv_heads, -1)).to(q.dtype)
                for pool in pools
            )
            folded = q[plan.tokens].transpose(0, 1).reshape(1, kv_heads, -1, head_dim)
            mask = plan.mask
            if sinks is not None:
                # A sink is a position of zeros, whose whole score comes from an additive mask.
                k, v = pad(k, (0, 0, 0, 1)), pad(v, (0, 0, 0, 1))
                mask = folded.new_zeros(*folded.shape[:3], k.shape[2])
                mask[..., -1] = sinks.view(kv_heads, group).repeat(1, folded.shape[2] // group)
                if plan.mask is not None:
                    mask[..., :-1].masked_fill_(~plan.mask, -torch.inf)
            if cap:
                mask = _capping_mask(folded, k, cap, mask)
            attended = scaled_dot_product_attention(folded, k, v, mask)
            out[plan.tokens] = attended[0].unflatten(1, (-1, group)).transpose(0, 1)
        return out.flatten(1)

    return attend


def _capping_mask(q: Tensor, k: Tensor, cap: float, mask: Tensor | None) -> Tensor:
    """Returns an additive mask that applies `mask`, and turns each score into its capped value."""
    scores = q.float() @ k.float().mT / q.shape[-1] ** 0.5
    change: Tensor = (cap * (scores / cap).tanh() - scores).to(q.dtype)
    if mask is None:
        return change
    return change.masked_fill(~mask, -torch.inf) if mask.dtype == torch.bool else change + mask


# The steps before and after latent attention.


def store_latents(
    kv: Tensor, norm: Norm, cos_sin: Tensor, batch: Batch, block_table: Tensor, cache: LayerCache
) -> None:
    latents, keys = kv[:, None].tensor_split([-cache.rope_dim], -1)
    entries = torch.cat([rms_norm(latents, norm), _rotate(keys, cos_sin[batch.positions])], -1)
    _store(entries, batch, block_table, cache.keys)


def absorb_queries(
    q: Tensor,
    weights: LatentWeights,
    cos_sin: Tensor,
    batch: Batch,
    lora: RowAdapters | None = None,
) -> Tensor:
    heads, nope_dim, _ = weights.keys.shape
    nope, rope = q.unflatten(1, (heads, -1)).tensor_split([nope_dim], -1)
    absorbed = torch.einsum("thd,hdr->thr", nope, weights.keys)
    for tokens, change in _adapter_changes(weights.keys, weights.first_module, batch, lora):
        absorbed[tokens] += torch.einsum("thd,hdr->thr", nope[tokens], change)
    return torch.cat([absorbed, _rotate(rope, cos_sin[batch.positions])], -1) * weights.scale


def expand_values(
    x: Tensor, weights: LatentWeights, batch: Batch, lora: RowAdapters | None = None
) -> Tensor:
    x = x.unflatten(1, (len(weights.values), -1))
    out = torch.einsum("thr,hdr->thd", x, weights.values)
    for tokens, change in _adapter_changes(weights.values, weights.first_module + 1, batch, lora):
        out[tokens] += torch.einsum("thr,hdr->thd", x[tokens], change)
    return out.flatten(1)


def _adapter_changes(
    stack: Tensor, module: int, batch: Batch, lora: RowAdapters | None
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yields a mask of each adapter's tokens, and what that adapter adds to `stack`."""
    if lora is None:
        return
    heads, size, latent_size = stack.shape
    token_loras = lora.indices[batch.token_rows]
    for lora_index in filter(None, token_loras.unique().tolist()):
        rank, a_start, b_start = lora.adapters.table[lora_index, module].tolist()
        lora_a = matrix_at(lora.adapters.weights[lora_index - 1], a_start, 0, rank, latent_size)
        lora_b = matrix_at(lora.adapters.weights[lora_index - 1], b_start, 0, rank, heads * size)
        yield token_loras == lora_index, (lora_b.T @ lora_a).view_as(stack)


def plan_two_way(batch: Batch, head_dim: int, dtype: torch.dtype) -> TwoWayFn:
    bounds = zip(batch.slot_ends.tolist(), batch.order.query_lens.tolist(), strict=True)
    texts = [slice(end - length, end) for end, length in bounds if length]

    def attend(q: Tensor, k: Tensor, v: Tensor, reach: int | None) -> Tensor:
        out = torch.zeros_like(q, memory_format=torch.contiguous_format)
        for text in texts:
            positions = batch.positions[text]
            mask = None if reach is None else (positions[:, None] - positions).abs() <= reach
            queries, keys, values = (each[text].transpose(0, 1).float() for each in (q, k, v))
            out[text] = scaled_dot_product_attention(queries, keys, values, mask).transpose(0, 1)
        return out.flatten(1)

    return attend
