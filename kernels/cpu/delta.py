"""Computes Gated DeltaNet on the CPU, in two kernels: the convolution, then the recurrence.

`reference/delta.py` has the same maths in plain torch. Both kernels update a row's state token by
token, so one task takes all of a row's tokens in order, for its own channels or its own head. Tasks
are launched for every token, and those whose token is not its row's first do nothing.

Drafts go on in a task's own memory. `commit_drafts` repeats the accepted ones' updates with the
same instructions, so a row's state has the same bits with and without drafts.
"""

import math

import torch
from torch import Tensor

from headrace.kernels.cpu.drafts import depth_of
from headrace.kernels.cpu.layers import operand_dtype, silu_gate
from headrace.kernels.cpu.pointwise import sigmoid
from headrace.kernels.cpu.runtime.compiler import jit
from headrace.kernels.cpu.runtime.launching import empty, float_arg, launch
from headrace.kernels.cpu.runtime.vectors import (
    LANES,
    at,
    fma,
    load,
    reduce_sum,
    splat,
    stack_alloc,
    store,
)
from headrace.kernels.interface import DeltaNetFn
from headrace.kernels.state import (
    PENDING_UPDATE_EXTRA,
    REJECTED,
    Batch,
    DeltaNetState,
    DeltaNetWeights,
    RowState,
)

_CHANNELS_PER_TASK = 256


@jit
def _run_end(token, tokens, token_rows):
    """Returns where the row's tokens end if they begin at `token`, and otherwise `token` itself."""
    end = token
    if token == 0 or token_rows[token] != token_rows[token - 1]:
        while end < tokens and token_rows[end] == token_rows[token]:
            end += 1
    return end


def _convolve(
    task,
    tokens,
    x,  # [tokens, channels], with `stride` between tokens
    weight,  # [state_length + 1, channels]
    conv_state,  # [rows, state_length, channels], with row_stride between rows
    out,  # [tokens, channels]
    positions,  # [tokens]
    token_rows,  # [tokens]
    depths,  # [slots], or None
    num_decodes,  # [1]
    draft_inputs,  # [slots, channels], with slot_stride between slots
    slot_stride,
    stride,
    row_stride,
    channels,
    state_length,  # the convolution's size minus one
):
    """One task convolves _CHANNELS_PER_TASK channels of one row's tokens, and applies SiLU."""
    first, channel_group = divmod(task, -(-channels // _CHANNELS_PER_TASK))
    row_state = at(conv_state, token_rows[first] * row_stride)
    for token in range(first, _run_end(first, tokens, token_rows)):
        depth = depth_of(depths, token) if token < num_decodes[0] else 0
        start = channel_group * _CHANNELS_PER_TASK
        for channel in range(start, min(start + _CHANNELS_PER_TASK, channels), LANES):
            count = channels - channel
            later = load(x, token * stride + channel, count)
            sums = later * load(weight, state_length * channels + channel, count)
            if depth:
                store(draft_inputs, token * slot_stride + channel, count, later)
            for index in range(state_length - 1, -1, -1):
                offset, back = index * channels + channel, state_length - index
                if back < depth:  # This input is an earlier draft's.
                    earlier = load(x, (token - back) * stride + channel, count)
                elif depth:
                    earlier = load(row_state, offset + (depth - 1) * channels, count)
                else:
                    # Each input moves one place back in the state as it is read. At position 0 the
                    # state is another request's, so zeros are read instead.
                    earlier = load(row_state, offset, count if positions[token] else 0)
                    store(row_state, offset, count, later)
                    later = earlier
                sums = fma(earlier, load(weight, offset, count), sums)
            store(out, token * channels + channel, count, sums * sigmoid(sums))


@jit
def _sum_of_squares(x, size):
    squares = splat(0)
    for column in range(0, size, LANES):
        part = load(x, column, size - column)
        squares = fma(part, part, squares)
    return reduce_sum(squares)


@jit
def _update_size(key_dim, value_dim):
    """A draft's update holds k, then delta times k's inverse norm, and then the decay."""
    return key_dim + value_dim + PENDING_UPDATE_EXTRA


def _delta_rule(
    task,
    tokens,
    qkv,  # [tokens, channels], from `_convolve`
    z,  # [tokens, heads * value_dim], with z_stride between tokens
    ba,  # [tokens, 2 * heads], with ba_stride between tokens
    decay_rates,  # [heads]
    dt_bias,  # [heads]
    norm_weight,  # [value_dim]
    eps,  # [1]
    recurrent_state,  # [rows, heads, key_dim, value_dim], with row_stride between rows
    out,  # [tokens, heads * value_dim]
    positions,  # [tokens]
    token_rows,  # [tokens]
    depths,  # [slots], or None
    num_decodes,  # [1]
    draft_updates,  # [slots, heads, update], with slot_stride between slots
    slot_stride,
    z_stride,
    ba_stride,
    row_stride,
    channels,
    heads,  # value heads; several may share one key head
    key_dim,
    value_dim,
):
    """One task runs one head's recurrence over one row's tokens, then norms and gates by z."""
    head, first = divmod(task, tokens)
    key_channels, result = (channels - heads * value_dim) // 2, stack_alloc(value_dim)
    state = at(recurrent_state, token_rows[first] * row_stride + head * key_dim * value_dim)
    after_drafts = stack_alloc(key_dim * value_dim)
    for token in range(first, _run_end(first, tokens, token_rows)):
        is_draft = token < num_decodes[0] and depth_of(depths, token) > 0
        new_state = after_drafts if is_draft else state
        update = at(draft_updates, token * slot_stride + head * _update_size(key_dim, value_dim))
        if positions[token] == 0:
            for index in range(key_dim * value_dim):
                state[index] = 0
        q = at(qkv, token * channels + head // (heads * key_dim // key_channels) * key_dim)
        k, v = at(q, key_channels), at(qkv, token * channels + 2 * key_channels + head * value_dim)
        q_scale = splat(1 / math.sqrt((_sum_of_squares(q, key_dim) + 1e-6) * key_dim))
        k_scale = splat(1 / math.sqrt(_sum_of_squares(k, key_dim) + 1e-6))
        a = ba[token * ba_stride + heads + head] + dt_bias[head]
        # The inner sum is softplus(a), in a form that cannot overflow.
        decay = splat(math.exp(decay_rates[head] * (max(a, 0) + math.log1p(math.exp(-abs(a))))))
        beta = sigmoid(splat(ba[token * ba_stride + head]))
        for column in range(0, value_dim, LANES):
            count, recalled, output = value_dim - column, splat(0), splat(0)
            for key in range(key_dim):
                recalled = fma(
                    load(state, key * value_dim + column, count), splat(k[key]), recalled
                )
            correction = (load(v, column, count) - recalled * decay * k_scale) * beta * k_scale
            for key in range(key_dim):
                offset = key * value_dim + column
                updated = fma(correction, splat(k[key]), load(state, offset, count) * decay)
                store(new_state, offset, count, updated)
                output = fma(updated, splat(q[key]), output)
            store(result, column, count, output * q_scale)
            if is_draft:
                store(update, key_dim + column, count, correction)
        if is_draft:
            for key in range(key_dim):
                update[key] = k[key]
            store(update, key_dim + value_dim, 1, decay)
        state = new_state
        scale = splat(1 / math.sqrt(_sum_of_squares(result, value_dim) / value_dim + eps[0]))
        for column in range(0, value_dim, LANES):
            count, offset = value_dim - column, head * value_dim + column
            normed = load(result, column, count) * scale * load(norm_weight, column, count)
            gated = silu_gate(load(z, token * z_stride + offset, count), normed)
            store(out, token * heads * value_dim + offset, count, gated)


def plan_delta(batch: Batch, dtype: torch.dtype) -> DeltaNetFn:
    tokens = len(batch.positions)
    places = batch.positions, batch.token_rows, batch.order.depths, batch.order.decodes

    def delta_net(qkvz: Tensor, ba: Tensor, delta: DeltaNetWeights, state: DeltaNetState) -> Tensor:
        conv_size, channels = delta.conv_weight.shape
        _, heads, key_dim, value_dim = state.recurrent_state.shape
        row_stride = state.recurrent_state.stride(0)
        # Without speculation the kernels touch neither of these, so another tensor stands in.
        inputs = state.conv_state if state.draft_inputs is None else state.draft_inputs
        updates = state.conv_state if state.draft_updates is None else state.draft_updates
        qkv = empty(tokens, channels)
        launch(
            _convolve, tokens, -(-channels // _CHANNELS_PER_TASK), 1, qkvz, delta.conv_weight,
            state.conv_state, qkv, *places, inputs, inputs.stride(0), qkvz.stride(0), row_stride,
            channels, conv_size - 1,
        )  # fmt: skip
        out = empty(tokens, heads * value_dim, dtype=operand_dtype(dtype))
        launch(
            _delta_rule, tokens, heads, 1, qkv, qkvz[:, channels:], ba, delta.decay_rates,
            delta.dt_bias, delta.norm.weight, float_arg(delta.norm.eps), state.recurrent_state, out,
            *places, updates, updates.stride(0), qkvz.stride(0), ba.stride(0), row_stride, channels,
            heads, key_dim, value_dim,
        )  # fmt: skip
        return out

    return delta_net


def _commit_drafts(
    task,
    samples,
    tokens,  # [samples]: REJECTED after a wrong draft
    sample_rows,  # [samples]
    depths,  # [samples]
    conv_state,  # This and the next three are those of a stacked `DeltaNetState`.
    recurrent_state,
    draft_inputs,
    draft_updates,
    layer_stride,
    row_stride,
    draft_layer_stride,
    slot_stride,
    state_length,
    channels,
    heads,
    key_dim,
    value_dim,
):
    """One task commits a row's accepted drafts to one layer: to one head, or to the conv state."""
    layer_and_head, first = divmod(task, samples)
    if depths[first] != 1:
        return
    layer, head = divmod(layer_and_head, heads + 1)
    row_offset = layer * layer_stride + sample_rows[first] * row_stride
    for slot in range(first, samples):
        if depths[slot] == 0 or tokens[slot] == REJECTED:
            break
        slot_offset = layer * draft_layer_stride + slot * slot_stride
        if head == heads:
            window, newest = at(conv_state, row_offset), (state_length - 1) * channels
            for index in range(newest):
                window[index] = window[index + channels]
            for channel in range(channels):
                window[newest + channel] = draft_inputs[slot_offset + channel]
            continue
        state = at(recurrent_state, row_offset + head * key_dim * value_dim)
        update = at(draft_updates, slot_offset + head * _update_size(key_dim, value_dim))
        decay = splat(update[key_dim + value_dim])
        for key in range(key_dim):
            for column in range(0, value_dim, LANES):
                offset, count = key * value_dim + column, value_dim - column
                correction = load(update, key_dim + column, count)
                updated = fma(correction, splat(update[key]), load(state, offset, count) * decay)
                store(state, offset, count, updated)


def commit_drafts(
    tokens: Tensor, rows: RowState, sample_rows: Tensor, depths: Tensor, layers: DeltaNetState
) -> None:
    inputs, conv_state = layers.draft_inputs, layers.conv_state
    assert inputs is not None
    num_layers, _, heads, key_dim, value_dim = layers.recurrent_state.shape
    launch(
        _commit_drafts, len(tokens), num_layers * (heads + 1), 1, tokens, sample_rows, depths,
        conv_state, layers.recurrent_state, inputs, layers.draft_updates, *conv_state.stride()[:2],
        *inputs.stride()[:2], *conv_state.shape[2:], heads, key_dim, value_dim,
    )  # fmt: skip
