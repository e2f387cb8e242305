"""Computes Gated DeltaNet and Mamba-2 on the CPU: first the convolution, then the recurrence.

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
from headrace.kernels.cpu.pointwise import activation_number, gate_token, sigmoid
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
    MambaWeights,
    Norm,
    RecurrentWeights,
    RowState,
)

_CHANNELS_PER_TASK = 256
_SILU = activation_number("silu")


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
    bias,  # [channels], or None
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
            if bias is not None:
                sums = sums + load(bias, channel, count)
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
    """A draft's update holds k, then delta times any factor that norms k, and then the decay."""
    return key_dim + value_dim + PENDING_UPDATE_EXTRA


@jit
def _norm_and_gate(result, z, norm_weight, eps, out, size):
    """Writes `rms_norm(result) * silu(z)` to `out`, all [size]."""
    scale = splat(1 / math.sqrt(_sum_of_squares(result, size) / size + eps))
    for column in range(0, size, LANES):
        count = size - column
        normed = load(result, column, count) * scale * load(norm_weight, column, count)
        store(out, column, count, silu_gate(load(z, column, count), normed))


def _recur(
    task,
    tokens,
    qkv,  # [tokens, channels], from `_convolve`
    z,  # [tokens, heads * value_dim], with z_stride between tokens; None in Mamba-2
    ba,  # [tokens, 2 * heads], or [tokens, heads] in Mamba-2, with ba_stride between tokens
    decay_rates,  # [heads]
    dt_bias,  # [heads]
    output_weight,  # the norm's weight [value_dim], or Mamba-2's skip [heads]
    eps,  # [1]; None in Mamba-2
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
    """One task runs one head's recurrence over one row's tokens, and writes their outputs."""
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
        a = ba[token * ba_stride + (0 if z is None else heads) + head] + dt_bias[head]
        dt = max(a, 0) + math.log1p(math.exp(-abs(a)))  # softplus(a), which cannot overflow
        decay = splat(math.exp(decay_rates[head] * dt))
        if z is not None:
            q_scale = splat(1 / math.sqrt((_sum_of_squares(q, key_dim) + 1e-6) * key_dim))
            k_scale = splat(1 / math.sqrt(_sum_of_squares(k, key_dim) + 1e-6))
            beta = sigmoid(splat(ba[token * ba_stride + head]))
        head_out = at(out, (token * heads + head) * value_dim)
        for column in range(0, value_dim, LANES):
            count, recalled, output = value_dim - column, splat(0), splat(0)
            values = load(v, column, count)
            if z is None:
                correction = values * splat(dt)
            else:
                for key in range(key_dim):
                    recalled = fma(
                        load(state, key * value_dim + column, count), splat(k[key]), recalled
                    )
                correction = (values - recalled * decay * k_scale) * beta * k_scale
            for key in range(key_dim):
                offset = key * value_dim + column
                updated = fma(correction, splat(k[key]), load(state, offset, count) * decay)
                store(new_state, offset, count, updated)
                output = fma(updated, splat(q[key]), output)
            if z is None:
                store(head_out, column, count, fma(values, splat(output_weight[head]), output))
            else:
                store(result, column, count, output * q_scale)
            if is_draft:
                store(update, key_dim + column, count, correction)
        if is_draft:
            for key in range(key_dim):
                update[key] = k[key]
            store(update, key_dim + value_dim, 1, decay)
        state = new_state
        if z is not None:
            gates = at(z, token * z_stride + head * value_dim)
            _norm_and_gate(result, gates, output_weight, eps[0], head_out, value_dim)


def plan_delta(batch: Batch, dtype: torch.dtype) -> DeltaNetFn:
    tokens = len(batch.positions)
    places = batch.positions, batch.token_rows, batch.order.depths, batch.order.decodes

    def delta_net(
        qkvz: Tensor, ba: Tensor, weights: RecurrentWeights, state: DeltaNetState
    ) -> Tensor:
        conv_size, channels = weights.conv_weight.shape
        _, heads, key_dim, value_dim = state.recurrent_state.shape
        row_stride = state.recurrent_state.stride(0)
        # Without speculation the kernels touch neither of these, so another tensor stands in.
        inputs = state.conv_state if state.draft_inputs is None else state.draft_inputs
        updates = state.conv_state if state.draft_updates is None else state.draft_updates
        if isinstance(weights, MambaWeights):
            bias, z, output_weight, eps = weights.conv_bias, None, weights.skip, None
            out = empty(tokens, heads * value_dim)
        else:
            bias, z, output_weight = None, qkvz[:, channels:], weights.norm.weight
            eps = float_arg(weights.norm.eps)
            out = empty(tokens, heads * value_dim, dtype=operand_dtype(dtype))
        qkv = empty(tokens, channels)
        launch(
            _convolve, tokens, -(-channels // _CHANNELS_PER_TASK), 1, qkvz, weights.conv_weight,
            bias, state.conv_state, qkv, *places, inputs, inputs.stride(0), qkvz.stride(0),
            row_stride, channels, conv_size - 1,
        )  # fmt: skip
        launch(
            _recur, tokens, heads, 1, qkv, z, ba, weights.decay_rates, weights.dt_bias,
            output_weight, eps, state.recurrent_state, out, *places, updates, updates.stride(0),
            qkvz.stride(0), ba.stride(0), row_stride, channels, heads, key_dim, value_dim,
        )  # fmt: skip
        return out

    return delta_net


def _gated_norm(
    task,
    tokens,
    x,  # [tokens, groups, size]: overwritten
    gates,  # [tokens, groups * size], with gate_stride between tokens
    weight,  # [groups, size]
    eps,  # [1]
    out,  # [tokens, groups, size]
    variances,  # [tokens, groups], output; or None
    gate_stride,
    groups,
    size,
):
    """One task gates and norms one group of one token."""
    token, group = divmod(task, groups)
    gated, group_gates = at(x, task * size), at(gates, token * gate_stride + group * size)
    gate_token(group_gates, gated, gated, size, _SILU, 0)
    variance = _sum_of_squares(gated, size) / size + eps[0]
    if variances is not None:
        variances[task] = variance
    scale = splat(1 / math.sqrt(variance))
    for column in range(0, size, LANES):
        count = size - column
        normed = load(gated, column, count) * scale * load(weight, group * size + column, count)
        store(out, task * size + column, count, normed)


def gated_norm(
    x: Tensor, gates: Tensor, norm: Norm, groups: int, variances: Tensor | None = None
) -> Tensor:
    out = empty(*x.shape, dtype=operand_dtype(norm.dtype))
    launch(
        _gated_norm, len(x), groups, 1, x, gates, norm.weight, float_arg(norm.eps), out, variances,
        gates.stride(0), groups, x.shape[1] // groups,
    )  # fmt: skip
    return out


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
