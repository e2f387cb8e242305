"""Prepares a step's inputs on the GPU.

These ops copy the host's staged writes into the rows' state, gather the step's tokens from the
rows into a flat batch, and look up their embeddings.
"""

import triton
import triton.language as tl
from torch import Tensor

from headrace.kernels.cuda.launching import launch
from headrace.kernels.state import Batch, Linear, RowState, SlotOrder


@triton.jit(do_not_specialize=["num_writes"])
def _apply_writes(
    arena,  # [words]: the int32 buffer that holds every row's state
    writes,  # [num_writes, 2]: int64 pairs of an index into the arena and a value
    num_writes,
    BLOCK_M: tl.constexpr,  # writes per program
):
    """Sets `arena[index] = value` for each write. The grid is (tiles of writes,)."""
    write = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    # Each pair comes in one load, because `writes` is pinned host memory, across the PCIe bus.
    pairs = tl.load(
        writes + 2 * write[:, None] + tl.arange(0, 2)[None, :], write[:, None] < num_writes
    )
    index, value = tl.split(pairs)
    tl.store(arena + index, value.to(tl.int32), write < num_writes)


def apply_writes(arena: Tensor, writes: Tensor) -> None:
    """Sets `arena[index] = value` for each pair in `writes` [n, 2]."""
    grid = (triton.cdiv(len(writes), 128),)
    launch(_apply_writes, grid, arena, writes, len(writes), BLOCK_M=128)


@triton.jit
def _advance_slots(
    slot_rows,  # [num_slots]: each slot's row
    query_lens,  # [num_slots]: each slot's number of tokens in this step
    depths,  # [num_slots]: above zero for a draft's slot; None without speculation
    kv_length,  # [rows]: updated in place
    slot_ends,  # [num_slots], output: the running sum of `query_lens`
    num_slots,
    PADDED_SLOTS: tl.constexpr,
):
    """Lays the slots end to end, and adds each one's query length to its row's KV length.

    One program handles all slots. A draft's slot leaves the KV length as it is.
    """
    slot = tl.arange(0, PADDED_SLOTS)
    query_len = tl.load(query_lens + slot, slot < num_slots, other=0)
    row = tl.load(slot_rows + slot, slot < num_slots, other=0)
    tl.store(slot_ends + slot, tl.cumsum(query_len, 0), slot < num_slots)
    if depths is not None:
        query_len = tl.where(tl.load(depths + slot, slot < num_slots, other=0) == 0, query_len, 0)
    # The add is atomic because several threads may hold copies of one slot. With a load and a
    # store, one copy could read the length that another had already advanced.
    tl.atomic_add(kv_length + row, query_len, query_len > 0, sem="relaxed")


@triton.jit(do_not_specialize=["num_tokens"])
def _gather_tokens(
    slot_rows,  # [num_slots]: each slot's row
    slot_ends,  # [num_slots]: where each slot's tokens end in the batch
    depths,  # [num_slots]: how far a draft lies past its row's newest token; or None
    kv_length,  # [rows]: already advanced for this step
    history,  # [rows, max_model_len]: each row's token ids
    token_ids,  # [num_tokens], output
    positions,  # [num_tokens], output
    token_rows,  # [num_tokens], output
    num_slots,
    num_tokens,
    max_model_len,
    PADDED_SLOTS: tl.constexpr,
    BLOCK_M: tl.constexpr,  # tokens per program
):
    """Finds the id, position and row of each token of the batch. The grid is (tiles of tokens,).

    Tokens past the last slot are padding, and become token 0 at position 0 of row 0.
    """
    token = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    all_slots = tl.arange(0, PADDED_SLOTS)
    ends = tl.load(slot_ends + all_slots, all_slots < num_slots, other=2**31 - 1)
    # A token's slot is the number of slots that end at or before the token.
    slot = tl.sum((ends[None, :] <= token[:, None]).to(tl.int32), 1)
    in_slot = slot < num_slots
    row = tl.load(slot_rows + slot, in_slot, other=0)
    from_end = tl.load(slot_ends + slot, in_slot, other=0) - token
    if depths is not None:
        from_end -= tl.load(depths + slot, in_slot, other=0)
    position = tl.where(in_slot, tl.load(kv_length + row) - from_end, 0)
    token_id = tl.load(history + row.to(tl.int64) * max_model_len + position, in_slot, other=0)
    tl.store(token_ids + token, token_id, token < num_tokens)
    tl.store(positions + token, position, token < num_tokens)
    tl.store(token_rows + token, row, token < num_tokens)


def prepare_inputs(rows: RowState, order: SlotOrder, tokens: int, has_prefills: bool) -> Batch:
    """Advances the slots' KV lengths, and returns their tokens as a batch padded to `tokens`."""
    empty, num_slots = order.rows.new_empty, len(order.rows)
    batch = Batch(
        order, has_prefills, empty(num_slots), empty(tokens), empty(tokens), empty(tokens)
    )
    padded_slots = triton.next_power_of_2(num_slots)
    launch(
        _advance_slots, (1,), order.rows, order.query_lens, order.depths, rows.kv_length,
        batch.slot_ends, num_slots, PADDED_SLOTS=padded_slots,
    )  # fmt: skip
    launch(
        _gather_tokens, (triton.cdiv(tokens, 16),), order.rows, batch.slot_ends, order.depths,
        rows.kv_length, rows.tokens, batch.token_ids, batch.positions, batch.token_rows, num_slots,
        tokens, rows.tokens.stride(0), PADDED_SLOTS=padded_slots, BLOCK_M=16,
    )  # fmt: skip
    return batch


@triton.jit
def _embed(
    token_ids,  # [tokens]: -1 where `out` already holds a prompt embedding
    table,  # [vocab, HIDDEN_SIZE]
    out,  # [tokens, HIDDEN_SIZE]
    scale,
    DEFAULT_ID: tl.constexpr,  # what an id of -1 stands for
    HIDDEN_SIZE: tl.constexpr,
    BLOCK_N: tl.constexpr,  # columns per program
):
    """Copies each token's embedding, times `scale`. The grid is (tokens, tiles of columns)."""
    token = tl.program_id(0).to(tl.int64)
    token_id = tl.load(token_ids + token).to(tl.int64)
    if DEFAULT_ID >= 0:
        token_id = tl.where(token_id < 0, DEFAULT_ID, token_id)
    column = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    mask = column < tl.where(token_id >= 0, HIDDEN_SIZE, 0)
    embedding = tl.load(table + token_id * HIDDEN_SIZE + column, mask).to(tl.float32)
    tl.store(out + token * HIDDEN_SIZE + column, embedding * scale, mask)


def embed(
    token_ids: Tensor, table: Linear, out: Tensor, scale: float = 1.0, default_id: int = -1
) -> None:
    """Looks tokens up in `table`. An id of -1 stands for `default_id`, or else is skipped."""
    num_tokens, hidden_size = out.shape
    grid = num_tokens, triton.cdiv(hidden_size, 2048)
    launch(_embed, grid, token_ids, table.weight, out, scale, default_id, hidden_size, BLOCK_N=2048)
