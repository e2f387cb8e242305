"""Lets a large step run the model's last layer on each slot's last token alone.

No other token is sampled from, so the others need only their keys and values from that layer. The
last tokens then form a batch of decodes, one for each slot. Such a step is called trimmed, and it
saves nearly a layer's work. All shapes here are fixed, so a CUDA graph can hold these ops.
"""

import torch
from torch import Tensor

from headrace.kernels.state import Batch, SlotOrder


def last_token_batch(batch: Batch) -> tuple[Batch, Tensor]:
    """Returns a batch of one decode for each slot's last token, and where those are in `batch`.

    A prefill that got no tokens in this step is left out, wherever its slot is. The padding at the
    end repeats the last real token's index.
    """
    order = batch.order
    num_slots = len(order.rows)
    counts = (order.query_lens > 0).cumsum(0)
    ordinals = torch.arange(1, num_slots + 1, device=counts.device)
    slots = torch.searchsorted(counts, ordinals).clamp(max=num_slots - 1)
    in_use = (ordinals <= counts[-1:]).int()
    # `batch.slot_ends` has these sums, but it is garbage while start-up only compiles the kernels.
    indices = order.query_lens.cumsum(0)[slots] - 1
    rows = order.rows[slots] * in_use
    decodes = Batch(
        order=SlotOrder(rows, in_use, decodes=in_use.sum(0, keepdim=True, dtype=torch.int32)),
        has_prefills=False,
        slot_ends=in_use.cumsum(0, dtype=torch.int32),
        token_ids=batch.token_ids[indices] * in_use,
        positions=batch.positions[indices] * in_use,
        token_rows=rows,
        rope_offsets=None if batch.rope_offsets is None else batch.rope_offsets[indices] * in_use,
    )
    return decodes, indices


def scatter_last_tokens(hidden: Tensor, indices: Tensor) -> None:
    """Moves each slot's hidden state from the front of `hidden` to its last token's index."""
    # A padding slot has the last real slot's index, so it must write that slot's state too.
    hidden[indices] = hidden[torch.searchsorted(indices, indices)]
