"""Moves data into and out of the rows' state on the CPU.

Before the forward pass, these ops apply the staged writes and gather the step's batch. After it,
`select` picks the hidden states to sample from. Even such small jobs are kernels, because a
recorded step replays nothing else.
"""

import torch
from torch import Tensor

from headrace.kernels.cpu.drafts import depth_of
from headrace.kernels.cpu.runtime.launching import ALL_TOKENS, empty, launch
from headrace.kernels.cpu.runtime.vectors import LANES, load, store
from headrace.kernels.state import Batch, RowState, SlotOrder


def _apply_writes(task, count, arena, writes):
    """A single task sets `arena[index] = value` for every pair in `writes` [count, 2]."""
    for index in range(count):
        arena[writes[2 * index]] = writes[2 * index + 1]


def apply_writes(arena: Tensor, writes: Tensor) -> None:
    launch(_apply_writes, len(writes), 1, ALL_TOKENS, arena, writes)


def _prepare_inputs(
    task,
    tokens,
    slot_rows,  # [slots]
    query_lens,  # [slots]
    depths,  # [slots], or None
    kv_length,  # [rows]
    history,  # [rows, max_length]
    slot_ends,  # [slots], output
    token_ids,  # [tokens], output
    positions,  # [tokens], output
    token_rows,  # [tokens], output
    slots,
    max_length,
):
    """A single task advances every row's `kv_length`, and then gathers and pads the batch."""
    for slot in range(slots):
        kv_length[slot_rows[slot]] += 0 if depth_of(depths, slot) else query_lens[slot]
    token = 0
    for slot in range(slots):
        row, depth = slot_rows[slot], depth_of(depths, slot)
        for position in range(kv_length[row] + depth - query_lens[slot], kv_length[row] + depth):
            token_ids[token] = history[row * max_length + position]
            positions[token], token_rows[token] = position, row
            token += 1
        slot_ends[slot] = token
    for padding in range(token, tokens):
        token_ids[padding] = positions[padding] = token_rows[padding] = 0


def prepare_inputs(rows: RowState, order: SlotOrder, tokens: int, has_prefills: bool) -> Batch:
    slots = len(order.rows)
    results = [empty(size, dtype=torch.int32) for size in (slots, tokens, tokens, tokens)]
    launch(
        _prepare_inputs, tokens, 1, ALL_TOKENS, order.rows, order.query_lens, order.depths,
        rows.kv_length, rows.tokens, *results, slots, rows.tokens.stride(0),
    )  # fmt: skip
    return Batch(order, has_prefills, *results)


def _select(
    sample,
    samples,
    hidden,  # [tokens, hidden_size]
    sources,  # [samples]
    out,  # [samples, hidden_size]
    hidden_size,
):
    """One task copies one sample's hidden state."""
    for column in range(hidden_size):
        out[sample * hidden_size + column] = hidden[sources[sample] * hidden_size + column]


def select(hidden: Tensor, sources: Tensor) -> Tensor:
    out = empty(len(sources), hidden.shape[1], dtype=hidden.dtype)
    launch(_select, len(out), 1, 1, hidden, sources, out, out.shape[1])
    return out


def _store_states(
    token,
    tokens,
    x,  # [tokens, size]
    token_rows,  # [tokens]
    positions,  # [tokens]
    kv_length,  # [rows], or None
    out,  # [rows, size]
    size,
):
    """One task copies one token's vector to its row, if that token is to be kept."""
    row, kept = token_rows[token], True
    if kv_length is not None:
        kept = positions[token] == kv_length[row] - 1
    if kept:
        for column in range(0, size, LANES):
            count = size - column
            store(out, row * size + column, count, load(x, token * size + column, count))


def store_states(x: Tensor, batch: Batch, kv_length: Tensor | None, out: Tensor) -> None:
    launch(
        _store_states, len(x), 1, 1, x, batch.token_rows, batch.positions, kv_length, out,
        out.shape[1],
    )  # fmt: skip
