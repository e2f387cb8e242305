"""Moves tokens into and out of the rows' state, in plain torch.

Before the forward pass, these ops apply the host's staged writes and gather the step's batch.
After it, they select the hidden states to sample from and append the sampled tokens.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from headrace.kernels.reference.controls import penalties, with_depths
from headrace.kernels.state import REJECTED, Batch, Linear, RowState, SlotOrder


def apply_writes(arena: Tensor, writes: Tensor) -> None:
    indices, values = writes.to(arena.device).unbind(1)
    arena[indices] = values.int()


def prepare_inputs(rows: RowState, order: SlotOrder, tokens: int, has_prefills: bool) -> Batch:
    depths = torch.zeros_like(order.rows) if order.depths is None else order.depths
    rows.kv_length.index_add_(0, order.rows, order.query_lens * (depths == 0))
    slot_ends = order.query_lens.cumsum(0, dtype=torch.int32)
    slots = torch.repeat_interleave(order.query_lens)  # each token's slot
    token_rows = order.rows[slots]
    from_end = slot_ends[slots] - torch.arange(len(slots), dtype=torch.int32, device=slots.device)
    positions = rows.kv_length[token_rows] - from_end + depths[slots]
    columns = rows.tokens[token_rows, positions], positions, token_rows
    padded = (pad(column, (0, tokens - len(slots))) for column in columns)
    return Batch(order, has_prefills, slot_ends, *padded)


def embed(
    token_ids: Tensor, table: Linear, out: Tensor, scale: float = 1.0, default_id: int = -1
) -> None:
    token_ids = token_ids.where(token_ids >= 0, default_id)
    known = token_ids >= 0
    out[known] = table.weight[token_ids[known]] * scale


def select(hidden: Tensor, sources: Tensor) -> Tensor:
    return torch.index_select(hidden, 0, sources)


def append_tokens(
    tokens: Tensor, rows: RowState, sample_rows: Tensor, depths: Tensor | None = None
) -> None:
    draft_was_right = False
    for sample, (row, depth) in enumerate(with_depths(sample_rows, depths)):
        if depth and not draft_was_right:
            tokens[sample] = REJECTED
            continue
        if depth > 0:
            rows.kv_length[row] += 1
        position = int(rows.kv_length[row])
        token = max(int(tokens[sample]), 0)
        # The next sample's draft, if there is one, is in the position about to be overwritten.
        draft_was_right = bool(rows.tokens[row, position] == tokens[sample])
        rows.tokens[row, position] = token
        if penalties(rows, row):
            # One more use in the output adds 2 at the token's first position.
            rows.counts[row, position] = 0
            rows.counts[row, (rows.tokens[row, : position + 1] == token).nonzero()[0]] += 2


def store_states(x: Tensor, batch: Batch, kv_length: Tensor | None, out: Tensor) -> None:
    rows = batch.token_rows
    kept = slice(None) if kv_length is None else batch.positions == kv_length[rows] - 1
    out[rows[kept]] = x[kept].to(out.dtype)
