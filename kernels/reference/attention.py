"""Applies RoPE, writes the paged KV cache, and computes attention over it, in plain torch.

Attention reads only the cache positions that some token of a slot attends to. The others may hold
NaN, which a mask would not cancel.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from headrace.config.limits import BLOCK_SIZE
from headrace.kernels.interface import AttentionFn
from headrace.kernels.reference.layers import rms_norm
from headrace.kernels.state import FP8, FP8_MAX, Batch, LayerCache, Norm


def rope_and_store(
    qkv: Tensor,
    norms: tuple[Norm, ...] | None,
    cos_sin: Tensor,
    batch: Batch,
    block_table: Tensor,
    cache: LayerCache | None,
) -> Tensor:
    kv_heads = cache.keys.shape[1] if cache else 0
    heads = qkv.unflatten(1, (-1, cos_sin.shape[1]))
    q, k, v = heads.split([heads.shape[1] - 2 * kv_heads, kv_heads, kv_heads], dim=1)
    if norms:
        q, k = rms_norm(q, norms[0]), rms_norm(k, norms[1])
        v = rms_norm(v, norms[2]) if len(norms) > 2 else v
    offsets = 0 if batch.rope_offsets is None else batch.rope_offsets
    cos, sin = cos_sin[batch.positions + offsets, None].chunk(2, dim=-1)

    def rotate(x: Tensor) -> Tensor:
        low, high = x.chunk(2, dim=-1)
        return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1).to(x.dtype)

    if cache:
        blocks = block_table[batch.token_rows, batch.positions // BLOCK_SIZE]
        for pool, new in ((cache.keys, rotate(k)), (cache.values, v)):
            new = new.clamp(-FP8_MAX, FP8_MAX) if pool.dtype == FP8 else new
            pool[blocks, :, batch.positions % BLOCK_SIZE] = new.to(pool.dtype)
    return rotate(q)


@dataclass(frozen=True)
class _SlotPlan:
    """One slot's tokens in the batch, and the cache entries that they attend to."""

    tokens: slice
    kv_indices: Tensor  # [kv_heads * context]: indices into a cache viewed as [-1, head_dim]
    mask: Tensor | None  # [query_len * group, context]; None for one token, which sees them all


def plan_attention(
    batch: Batch, block_table: Tensor, window: int | None, heads: int, cache: LayerCache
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
        out = torch.zeros_like(q)
        pools = cache.keys.view(-1, head_dim), cache.values.view(-1, head_dim)
        for plan in plans:
            k, v = (
                pool.index_select(0, plan.kv_indices).view(1, kv_heads, -1, head_dim).to(q.dtype)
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
            attended = scaled_dot_product_attention(folded, k, v, mask)
            out[plan.tokens] = attended.reshape(kv_heads, -1, group, head_dim).transpose(0, 1)
        return out.flatten(1)

    return attend
