"""Moves the accepted drafts' updates into their rows' state, for all layers in one kernel.

A row ends up as if each accepted draft had been a decode: its recurrent state holds the tokens up
to a multiple of PENDING, and the later ones are pending. The recurrent state is read and written
only if the accepted drafts reach such a multiple.
"""

import triton
import triton.language as tl
from torch import Tensor

from headrace.kernels import state as constants
from headrace.kernels.cuda.delta.convolution import shift_conv_state
from headrace.kernels.cuda.delta.heads import (
    PENDING,
    apply_update,
    draft_pointer,
    head_shape,
    key_dims,
    load_update,
    pending_pointers,
    state_pointers,
    value_dims,
)
from headrace.kernels.cuda.launching import launch
from headrace.kernels.state import DeltaNetState, RowState

_REJECTED = tl.constexpr(constants.REJECTED)
_BLOCK_K = 64  # rows of a state that are in registers at once


@triton.jit
def _commit_head(
    states, drafts, row, head, first, start, end, SHAPE: tl.constexpr, BLOCK_K: tl.constexpr
):
    """Commits one head's drafts at the positions from `start` to `end`, from slot `first` on."""
    KEY_DIM: tl.constexpr = SHAPE[2]
    VALUE_DIM: tl.constexpr = SHAPE[3]
    # The recurrent state holds this many tokens, before and after.
    old_length, new_length = (start - 1) // PENDING * PENDING, (end - 1) // PENDING * PENDING
    if old_length < new_length:
        v_dim = value_dims(SHAPE)
        for first_key in range(0, SHAPE[4], BLOCK_K):
            k_dim = first_key + tl.arange(0, BLOCK_K)
            state_ptrs, mask = state_pointers(
                states, row, head, k_dim[:, None], v_dim[None, :], SHAPE
            )
            state = tl.load(state_ptrs, mask, other=0.0)
            for i in range(new_length - old_length):
                position = old_length + i
                update = tl.where(
                    position < start,
                    pending_pointers(states, row, head, position % PENDING, SHAPE)[0],
                    draft_pointer(drafts, first + position - start, head, SHAPE),
                )
                k, delta, decay = load_update(update, k_dim, v_dim, True, SHAPE)
                state = apply_update(state * decay, k, delta)
            tl.store(state_ptrs, state, mask)
    tl.debug_barrier()  # Every thread must have read the old updates before they are replaced.
    keys, values = key_dims(SHAPE), value_dims(SHAPE)
    for i in range(end - tl.maximum(start, new_length)):
        position = end - 1 - i
        source = draft_pointer(drafts, first + position - start, head, SHAPE)
        key_ptr, delta_ptr, decay_ptr = pending_pointers(
            states, row, head, position % PENDING, SHAPE
        )
        tl.store(key_ptr + keys, tl.load(source + keys, keys < KEY_DIM), keys < KEY_DIM)
        new_delta = tl.load(source + KEY_DIM + values, values < VALUE_DIM)
        tl.store(delta_ptr + values, new_delta, values < VALUE_DIM)
        tl.store(decay_ptr, tl.load(source + KEY_DIM + VALUE_DIM))


@triton.jit(do_not_specialize=["num_samples"])
def _commit_drafts(
    tokens,  # [num_samples]: REJECTED after a wrong draft
    sample_rows,  # [num_samples]
    depths,  # [num_samples]
    kv_length,  # [rows]: already past the accepted drafts
    conv_state,  # This and the next four are those of a stacked `DeltaNetState`.
    recurrent_state,
    pending_updates,
    draft_inputs,
    draft_updates,
    state_strides,  # from layer to layer, and from row to row
    draft_strides,  # from layer to layer, and from slot to slot
    num_samples,
    SHAPE: tl.constexpr,  # from `head_shape`
    CONV_SIZE: tl.constexpr,
    PADDED_SLOTS: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_C: tl.constexpr,  # channels of the conv state per program
):
    """The grid is (value heads, layers). A program goes through the rows that accepted a draft."""
    head, layer = tl.program_id(0), tl.program_id(1).to(tl.int64)
    state_offset, row_stride = layer * state_strides[0], state_strides[1]
    draft_offset, slot_stride = layer * draft_strides[0], draft_strides[1]
    states = recurrent_state + state_offset, pending_updates + state_offset, row_stride
    drafts = draft_updates + draft_offset, slot_stride

    sample = tl.arange(0, PADDED_SLOTS)
    rows = tl.load(sample_rows + sample, sample < num_samples, other=0)
    accepted = tl.load(depths + sample, sample < num_samples, other=0) > 0
    accepted &= tl.load(tokens + sample, sample < num_samples, other=0) != _REJECTED
    first = tl.min(tl.where(accepted, sample, PADDED_SLOTS))
    while first < PADDED_SLOTS:
        row = tl.load(sample_rows + first)
        count, end = tl.sum((accepted & (rows == row)).to(tl.int32)), tl.load(kv_length + row)
        _commit_head(states, drafts, row, head, first, end - count, end, SHAPE, BLOCK_K)
        shift_conv_state(
            draft_inputs + draft_offset + first.to(tl.int64) * slot_stride, slot_stride, count,
            conv_state + state_offset + row.to(tl.int64) * row_stride, 1, head, SHAPE, CONV_SIZE,
            BLOCK_C,
        )  # fmt: skip
        first = tl.min(tl.where(accepted & (sample >= first + count), sample, PADDED_SLOTS))


def commit_drafts(
    tokens: Tensor, rows: RowState, sample_rows: Tensor, depths: Tensor, layers: DeltaNetState
) -> None:
    """Advances every layer's state past the drafts that `append_tokens` has accepted."""
    inputs, updates = layers.draft_inputs, layers.draft_updates
    assert inputs is not None and updates is not None
    num_layers, _, state_length, channels = layers.conv_state.shape
    shape = head_shape(layers)
    _, value_heads, _, _, padded_key_dim, _ = shape
    launch(
        _commit_drafts, (value_heads, num_layers), tokens, sample_rows, depths, rows.kv_length,
        layers.conv_state, layers.recurrent_state, layers.pending_updates, inputs, updates,
        layers.conv_state.stride()[:2], inputs.stride()[:2], len(tokens), shape, state_length + 1,
        triton.next_power_of_2(inputs.shape[1]), min(padded_key_dim, _BLOCK_K),
        triton.next_power_of_2(triton.cdiv(channels, value_heads)),
    )  # fmt: skip
