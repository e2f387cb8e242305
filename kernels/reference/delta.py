"""Computes Gated DeltaNet and Mamba-2, one token at a time in plain torch.

A token's q, k and v pass through a short causal convolution. Each head's recurrent state then
decays, is corrected by the delta rule so that k recalls v, and is read with q. The result is normed
and gated by z. Mamba-2 adds each token to the state with no correction, and norms in another op.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional

from headrace.kernels.interface import DeltaNetFn
from headrace.kernels.reference.layers import rms_norm
from headrace.kernels.state import (
    REJECTED,
    Batch,
    DeltaNetState,
    MambaWeights,
    Norm,
    RecurrentWeights,
    RowState,
)


def plan_delta(batch: Batch, dtype: torch.dtype) -> DeltaNetFn:
    unpadded = int(batch.slot_ends[-1])
    rows_and_positions = list(
        zip(batch.token_rows[:unpadded].tolist(), batch.positions.tolist(), strict=False)
    )
    order = batch.order
    depths = [] if order.depths is None else order.depths[: int(order.decodes)].tolist()

    def delta_net(
        qkvz: Tensor, ba: Tensor, weights: RecurrentWeights, state: DeltaNetState
    ) -> Tensor:
        _, heads, _, value_dim = state.recurrent_state.shape
        inputs, z = qkvz.float().tensor_split([weights.conv_weight.shape[1]], 1)
        b, a = ba.float().tensor_split([-heads], 1)
        dt = functional.softplus(a + weights.dt_bias)
        decays = (weights.decay_rates * dt).exp()
        out = z.new_zeros(len(z), heads, value_dim)
        for token, (row, position) in enumerate(rows_and_positions):
            depth = depths[token] if token < len(depths) else 0
            if depth <= 1:
                conv_state, recurrent_state = state.conv_state[row], state.recurrent_state[row]
            if depth == 1:  # The row's drafts go on from here, in a copy.
                conv_state, recurrent_state = conv_state.clone(), recurrent_state.clone()
            if position == 0:
                conv_state.zero_()
                recurrent_state.zero_()
            convolved = (_shift(conv_state, inputs[token]) * weights.conv_weight).sum(0)
            if isinstance(weights, MambaWeights):
                qkv = functional.silu(convolved + weights.conv_bias)
                out[token], update = _mamba_rule(
                    recurrent_state, qkv, decays[token], dt[token], weights.skip
                )
            else:
                out[token], update = _delta_rule(
                    recurrent_state, functional.silu(convolved), decays[token], b[token].sigmoid()
                )
            if depth:
                assert state.draft_inputs is not None and state.draft_updates is not None
                state.draft_inputs[token] = inputs[token]
                state.draft_updates[token, :, : update.shape[1]] = update
        if isinstance(weights, MambaWeights):
            return out.flatten(1).to(dtype)
        return (rms_norm(out, weights.norm).flatten(1) * functional.silu(z)).to(dtype)

    return delta_net


def gated_norm(
    x: Tensor, gates: Tensor, norm: Norm, groups: int, variances: Tensor | None = None
) -> Tensor:
    gated = (x.float() * functional.silu(gates.float())).reshape(len(x), groups, -1)
    variance = gated.square().mean(2) + norm.eps
    if variances is not None:
        variances.copy_(variance)
    return ((gated * variance.rsqrt()[..., None]).flatten(1) * norm.weight).to(norm.dtype)


def commit_drafts(
    tokens: Tensor, rows: RowState, sample_rows: Tensor, depths: Tensor, layers: DeltaNetState
) -> None:
    assert layers.draft_inputs is not None and layers.draft_updates is not None
    for slot in ((depths > 0) & (tokens != REJECTED)).nonzero()[:, 0].tolist():
        row = int(sample_rows[slot])
        for layer in range(len(layers.conv_state)):
            _shift(layers.conv_state[layer, row], layers.draft_inputs[layer, slot])
            _apply_update(layers.recurrent_state[layer, row], layers.draft_updates[layer, slot])


def _shift(conv_state: Tensor, inputs: Tensor) -> Tensor:
    """Appends a token's `inputs` to `conv_state`, and returns the convolution's whole window."""
    window = torch.cat([conv_state, inputs[None]])
    conv_state.copy_(window[1:])
    return window


def _apply_update(state: Tensor, update: Tensor) -> None:
    """Updates `state` [heads, key_dim, value_dim] with each head's k, delta and decay."""
    _, key_dim, value_dim = state.shape
    k, delta, decay = update[:, : key_dim + value_dim + 1].split([key_dim, value_dim, 1], 1)
    state *= decay[:, None]
    state += k[:, :, None] * delta[:, None]


def _delta_rule(state: Tensor, qkv: Tensor, decay: Tensor, beta: Tensor) -> tuple[Tensor, Tensor]:
    """Updates `state` [heads, key_dim, value_dim] with one token.

    Returns the output [heads, value_dim] and the update. `qkv` is [channels], and `decay` and
    `beta` are [heads]. q and k are L2-normalized.
    """
    q, k, v = _split_heads(qkv, state)
    q, k = (each * torch.rsqrt(each.square().sum(1, keepdim=True) + 1e-6) for each in (q, k))
    error = v - (state * decay[:, None, None] * k[..., None]).sum(1)
    update = torch.cat([k, error * beta[:, None], decay[:, None]], 1)
    _apply_update(state, update)
    return torch.sum(state * q[..., None], 1) / math.sqrt(q.shape[1]), update


def _mamba_rule(
    state: Tensor, qkv: Tensor, decay: Tensor, dt: Tensor, skip: Tensor
) -> tuple[Tensor, Tensor]:
    """Does for Mamba-2 what `_delta_rule` does. `dt` and `skip` are [heads]."""
    q, k, v = _split_heads(qkv, state)
    update = torch.cat([k, v * dt[:, None], decay[:, None]], 1)
    _apply_update(state, update)
    return torch.sum(state * q[..., None], 1) + skip[:, None] * v, update


def _split_heads(qkv: Tensor, state: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Returns q, k and v for each head of `state`. Several heads may share one q and one k."""
    heads, key_dim, value_dim = state.shape
    qk, v = qkv[: -heads * value_dim].view(2, -1, key_dim), qkv[-heads * value_dim :]
    q, k = qk.repeat_interleave(heads // qk.shape[1], 1)
    return q, k, v.view(heads, value_dim)
