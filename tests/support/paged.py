"""Builds a step over a shuffled KV cache, in which every entry that must not be read is NaN."""

from dataclasses import replace

import torch

from headrace.config.limits import BLOCK_SIZE
from headrace.kernels.state import LayerCache
from tests.support.twins import DEVICE, integers, make_arena, reference


def paged_step(decodes, prefills, kv_heads, head_dim, window, dtype, first_block=1, padding=3):
    """Returns the batch, the block table and the layer's cache for one step.

    `decodes` holds context lengths, and `prefills` holds (query_len, context length) pairs. A
    context length includes the step's own tokens. The batch ends in `padding` more tokens.
    """
    slots = [(1, length) for length in decodes] + prefills
    longest = max(length for _, length in slots)
    arena = make_arena(max_model_len=longest, slots=300 if len(slots) > 12 else 12)
    rows, order, table = arena.rows, arena.order, arena.rows.block_tables[0]
    counts = [-(-length // BLOCK_SIZE) for _, length in slots]
    shape = (2, first_block + sum(counts), kv_heads, BLOCK_SIZE, head_dim)
    pools = torch.full(shape, torch.nan, dtype=dtype, device=DEVICE)
    blocks_by_slot = (torch.randperm(sum(counts), device=DEVICE) + first_block).split(counts)
    for slot, ((query_len, length), blocks) in enumerate(zip(slots, blocks_by_slot, strict=True)):
        row = len(slots) - slot
        order.rows[slot], order.query_lens[slot], rows.kv_length[row] = (
            row,
            query_len,
            length - query_len,
        )
        table[row, : len(blocks)] = blocks
        first = max(length - query_len + 1 - window, 0) if window else 0
        seen = torch.arange(first, length, device=DEVICE)
        entries = torch.randn(len(seen), 2, kv_heads, head_dim, dtype=dtype, device=DEVICE)
        pools[:, blocks[seen // BLOCK_SIZE], :, seen % BLOCK_SIZE] = entries
    order.decodes.copy_(integers([len(decodes)]))
    tokens = sum(query_len for query_len, _ in slots) + padding
    return reference.prepare_inputs(rows, order, tokens, bool(prefills)), table, LayerCache(*pools)


def two_way_step(kv_heads, head_dim, window, dtype):
    """Returns a step whose prefills have two-way spans, adjacent ones too, among causal tokens."""
    batch, table, cache = paged_step([40], [(200, 330), (5, 5)], kv_heads, head_dim, window, dtype)
    lookahead = torch.zeros_like(batch.positions)
    for start, length in (1, 7), (8, 2), (70, 131), (202, 3):
        lookahead[start : start + length] = torch.arange(length).flip(0)
    return replace(batch, lookahead=lookahead), table, cache


def latent_step(decodes, prefills, rank, rope_dim, dtype):
    """Does what `paged_step` does, with a latent cache."""
    batch, table, cache = paged_step(decodes, prefills, 1, rank + rope_dim, None, dtype)
    return batch, table, LayerCache(cache.keys, cache.keys[..., :rank])


def random_sinks(heads, dtype):
    """Returns attention sinks, from negligible ones to some that outweigh a long context.

    Float16 gets smaller ones, because a short context's output would underflow.
    """
    highest = 4 if dtype == torch.float16 else 14
    return (torch.linspace(-8, 4 * highest, heads).round() / 4)[torch.randperm(heads)].to(DEVICE)
