"""Loads and stores one head of a Gated DeltaNet, for the kernels in this folder.

Each value head of each row has a recurrent state S, [key_dim, value_dim]. Every token does:

    S *= decay
    delta = beta * (v - k @ S)
    S += outer(k, delta)
    output = rms_norm(q @ S) * silu(z)

Mamba-2 differs in two lines. Its beta is the time step dt, and its norm is left to `gated_norm.py`:

    delta = beta * v
    output = q @ S + skip * v

`LayerArguments` describes the arguments that the kernels share.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from headrace.kernels import state

PENDING = tl.constexpr(state.MAX_PENDING_UPDATES)
_UPDATE_EXTRA = tl.constexpr(state.PENDING_UPDATE_EXTRA)
IS_MAMBA = tl.constexpr(6)  # an index into SHAPE


class LayerArguments(NamedTuple):
    """One layer's tensors, as the kernels take them. A tensor in a pair comes with its stride."""

    qkv: Tensor
    """[tokens, channels]: the convolution's result, with the heads of q, then k, then v."""
    z: tuple[Tensor, int] | None
    """[tokens, value_heads * value_dim]: the output gate. It is None in Mamba-2."""
    ba: tuple[Tensor, int]
    """[tokens, 2 * value_heads]: the inputs of beta and of the decay. Mamba-2 has one for both."""
    layer: tuple[Tensor, Tensor, Tensor, float] | tuple[Tensor, Tensor, Tensor]
    """The decay rates and dt_bias, and then the norm's weight and eps, or Mamba-2's skip."""
    states: tuple[Tensor, Tensor, int]
    """`DeltaNetState.recurrent_state` and `pending_updates`, and their stride from row to row."""
    out: Tensor
    """[tokens, value_heads * value_dim]."""
    shape: tuple[int, ...]
    """SHAPE: the six numbers of `head_shape`, and then whether the layer is a Mamba-2."""


def head_shape(layer: state.DeltaNetState) -> tuple[int, ...]:
    """Returns key_heads, value_heads, key_dim, value_dim, padded key_dim and padded value_dim.

    `layer` is the state of one layer or of a stack of layers.
    """
    *_, value_heads, key_dim, value_dim = layer.recurrent_state.shape
    key_heads = (layer.conv_state.shape[-1] - value_heads * value_dim) // (2 * key_dim)
    padded_dims = (max(triton.next_power_of_2(dim), 16) for dim in (key_dim, value_dim))
    return key_heads, value_heads, key_dim, value_dim, *padded_dims


@triton.jit
def load_head_weights(layer, head, SHAPE: tl.constexpr):
    """Returns one head's decay rate and dt_bias, and the norm's weight [1, value_dim] and eps.

    In Mamba-2, the last two are the head's skip and zero.
    """
    if SHAPE[IS_MAMBA]:
        decay_rates, dt_bias, skip = layer
        weight, eps = tl.load(skip + head), 0.0
    else:
        decay_rates, dt_bias, norm_weight, eps = layer
        v_dim = value_dims(SHAPE)[None, :]
        weight = tl.load(norm_weight + v_dim, v_dim < SHAPE[3], other=0.0).to(tl.float32)
    return tl.load(decay_rates + head), tl.load(dt_bias + head), weight, eps


@triton.jit
def softplus(a):
    """Returns max(a, 0) + log(1 + e). For a tiny e, 1 + e would round, so a series is used."""
    e = tl.exp(-tl.abs(a))
    return tl.maximum(a, 0) + tl.where(e < 1e-3, e - e * e / 2, tl.log(1 + e))


@triton.jit
def load_gates(ba, token, head, head_weights, mask, SHAPE: tl.constexpr):
    """Returns the tokens' beta and the logarithm of their decay. Both are zero where masked."""
    decay_rate, dt_bias, _, _ = head_weights
    ba_ptr, ba_stride = ba
    b = tl.load(ba_ptr + token * ba_stride + head, mask, other=0.0).to(tl.float32)
    if SHAPE[IS_MAMBA]:
        dt = softplus(b + dt_bias)
        beta = dt
    else:
        a = tl.load(ba_ptr + token * ba_stride + SHAPE[1] + head, mask, other=0.0).to(tl.float32)
        dt = softplus(a + dt_bias)
        beta = tl.sigmoid(b)
    return tl.where(mask, beta, 0.0), tl.where(mask, decay_rate * dt, 0.0)


@triton.jit
def qk_pointers(qkv, token, head, SHAPE: tl.constexpr):
    """Returns where the q and the k of one value head start. Value heads may share them."""
    KEY_HEADS: tl.constexpr = SHAPE[0]
    VALUE_HEADS: tl.constexpr = SHAPE[1]
    KEY_DIM: tl.constexpr = SHAPE[2]
    VALUE_DIM: tl.constexpr = SHAPE[3]
    token_ptr = qkv + token * (2 * KEY_HEADS * KEY_DIM + VALUE_HEADS * VALUE_DIM)
    q_ptr = token_ptr + head // (VALUE_HEADS // KEY_HEADS) * KEY_DIM
    return q_ptr, q_ptr + KEY_HEADS * KEY_DIM


@triton.jit
def load_qk(qkv, token, head, mask, SHAPE: tl.constexpr):
    """Returns the q and k of one value head. `token` and `mask` are scalars, or [tokens, 1]."""
    q_ptr, k_ptr = qk_pointers(qkv, token, head, SHAPE)
    k_dim = key_dims(SHAPE)
    dim_mask = k_dim < tl.where(mask, SHAPE[2], 0)
    return tl.load(q_ptr + k_dim, dim_mask, 0.0), tl.load(k_ptr + k_dim, dim_mask, 0.0)


@triton.jit
def load_v(qkv, token, head, v_dim, mask, SHAPE: tl.constexpr):
    """Returns dimensions `v_dim` of one head's v, for tokens as in `load_qk`."""
    QK_CHANNELS: tl.constexpr = 2 * SHAPE[0] * SHAPE[2]
    VALUE_HEADS: tl.constexpr = SHAPE[1]
    VALUE_DIM: tl.constexpr = SHAPE[3]
    v_ptrs = qkv + token * (QK_CHANNELS + VALUE_HEADS * VALUE_DIM) + QK_CHANNELS + head * VALUE_DIM
    return tl.load(v_ptrs + v_dim, v_dim < tl.where(mask, VALUE_DIM, 0), other=0.0)


@triton.jit
def key_dims(SHAPE: tl.constexpr):
    """Returns the indices along the padded key dimension."""
    return tl.arange(0, SHAPE[4])


@triton.jit
def value_dims(SHAPE: tl.constexpr):
    """Returns the indices along the padded value dimension."""
    return tl.arange(0, SHAPE[5])


@triton.jit
def state_pointers(states, row, head, k_dim, v_dim, SHAPE: tl.constexpr):
    """Returns pointers into one head's recurrent state, and the mask that leaves out padding."""
    KEY_DIM: tl.constexpr = SHAPE[2]
    VALUE_DIM: tl.constexpr = SHAPE[3]
    recurrent_states, _, row_stride = states
    head_ptr = recurrent_states + row.to(tl.int64) * row_stride + head * (KEY_DIM * VALUE_DIM)
    return head_ptr + k_dim * VALUE_DIM + v_dim, (k_dim < KEY_DIM) & (v_dim < VALUE_DIM)


@triton.jit
def pending_pointers(states, row, head, index, SHAPE: tl.constexpr):
    """Returns where one head's pending update `index` keeps its k, its delta and its log decay."""
    KEY_DIM: tl.constexpr = SHAPE[2]
    VALUE_DIM: tl.constexpr = SHAPE[3]
    _, pending_updates, row_stride = states
    update = pending_updates + row.to(tl.int64) * row_stride
    update += (head * PENDING + index) * (KEY_DIM + VALUE_DIM + _UPDATE_EXTRA)
    return update, update + KEY_DIM, update + KEY_DIM + VALUE_DIM


@triton.jit
def clear_pending(states, row, head, SHAPE: tl.constexpr):
    """Zeroes one head's pending updates.

    A decode infers how many are pending from its position, so those from before the prefill's end
    must change nothing.
    """
    k_dim, v_dim = key_dims(SHAPE), value_dims(SHAPE)
    for i in tl.static_range(PENDING):
        k_ptr, delta_ptr, decay_ptr = pending_pointers(states, row, head, i, SHAPE)
        tl.store(k_ptr + k_dim, 0.0, k_dim < SHAPE[2])
        tl.store(delta_ptr + v_dim, 0.0, v_dim < SHAPE[3])
        tl.store(decay_ptr, 0.0)


@triton.jit
def draft_pointer(drafts, slot, head, SHAPE: tl.constexpr):
    """Returns where one head's update for a draft starts. It is laid out as a pending one is."""
    draft_updates, slot_stride = drafts
    update_size = SHAPE[2] + SHAPE[3] + _UPDATE_EXTRA
    return draft_updates + tl.cast(slot, tl.int64) * slot_stride + head * update_size


@triton.jit
def load_update(update, k_dim, v_dim, exists, SHAPE: tl.constexpr):
    """Returns the k, delta and decay at `update`. Unless it `exists`, they change nothing."""
    KEY_DIM: tl.constexpr = SHAPE[2]
    VALUE_DIM: tl.constexpr = SHAPE[3]
    k = tl.load(update + k_dim, k_dim < tl.where(exists, KEY_DIM, 0), other=0.0)
    delta = tl.load(update + KEY_DIM + v_dim, v_dim < tl.where(exists, VALUE_DIM, 0), other=0.0)
    return k, delta, tl.exp(tl.load(update + KEY_DIM + VALUE_DIM, exists, other=0.0))


@triton.jit
def apply_update(decayed, k, delta):
    """Returns `decayed + outer(k, delta)`. An explicit FMA rounds alike in every kernel."""
    k, delta = tl.broadcast(k[:, None], delta[None, :])
    return tl.fma(k, delta, decayed)


@triton.jit
def load_z(z, token, head, token_mask, SHAPE: tl.constexpr):
    """Returns one head's output gate, [tokens, padded value_dim]."""
    z_ptr, z_stride = z
    v_dim = value_dims(SHAPE)[None, :]
    z_ptrs = z_ptr + token * z_stride + head * SHAPE[3] + v_dim
    return tl.load(z_ptrs, v_dim < tl.where(token_mask, SHAPE[3], 0), other=0.0)


@triton.jit
def store_output(output, gate, out, token, head, head_weights, token_mask, SHAPE: tl.constexpr):
    """Stores `rms_norm(output) * silu(gate)`. Both are one head's [tokens, padded value_dim]."""
    VALUE_HEADS: tl.constexpr = SHAPE[1]
    VALUE_DIM: tl.constexpr = SHAPE[3]
    _, _, norm_weight, eps = head_weights
    v_dim = value_dims(SHAPE)[None, :]
    gate = gate.to(tl.float32)
    output *= tl.rsqrt(tl.sum(output * output, 1) / VALUE_DIM + eps)[:, None] * norm_weight
    out_ptrs = out + (token * VALUE_HEADS + head) * VALUE_DIM + v_dim
    tl.store(out_ptrs, output * gate * tl.sigmoid(gate), v_dim < tl.where(token_mask, VALUE_DIM, 0))


@triton.jit
def store_mamba_output(output, v, out, token, head, head_weights, token_mask, SHAPE: tl.constexpr):
    """Stores `output + skip * v`, for tokens as in `store_output`."""
    _, _, skip, _ = head_weights
    v_dim = value_dims(SHAPE)[None, :]
    out_ptrs = out + (token * SHAPE[1] + head) * SHAPE[3] + v_dim
    tl.store(out_ptrs, output + skip * v, v_dim < tl.where(token_mask, SHAPE[3], 0))
