"""Tests the Triton and CPU Gated DeltaNet and Mamba-2 kernels against the reference."""

import math

import pytest
import torch

from headrace.kernels.state import (
    MAX_PENDING_UPDATES,
    PENDING_UPDATE_EXTRA,
    DeltaNetState,
    DeltaNetWeights,
    MambaWeights,
    Norm,
)
from tests.support.paged import paged_step
from tests.support.twins import (
    BACK_ENDS,
    ON_GPU,
    assert_close,
    cpu,
    cuda,
    each_dtype,
    randn,
    reference,
)

# Key heads, value heads, key_dim, value_dim and conv size.
SHAPES = [(1, 2, 12, 24, 4), (2, 2, 16, 16, 3)] + [(4, 8, 128, 128, 4), (1, 3, 80, 96, 4)] * ON_GPU
MAMBA_SHAPES = [(2, 4, 24, 12, 4)] + [(8, 64, 128, 64, 4), (1, 6, 128, 80, 4)] * ON_GPU
LAYERS = [("delta", shape) for shape in SHAPES] + [("mamba", shape) for shape in MAMBA_SHAPES]
STEPS = [([5, 90], []), ([7], [(70, 70), (0, 0), (1, 1), (2, 9), (65, 100)])]
if ON_GPU:
    STEPS.append(
        (
            [9] * 40,
            [(700, 900), *((query_len, query_len + query_len % 2) for query_len in range(1, 30))],
        )
    )


def new_weights(kind, key_heads, heads, key_dim, value_dim, conv_size):
    channels = 2 * key_heads * key_dim + heads * value_dim
    rates = -torch.logspace(-3, 1, heads).to(randn(1))
    if kind == "mamba":
        conv = randn(conv_size, channels) / 2, randn(channels)
        return MambaWeights(*conv, rates, randn(heads), randn(heads))
    return DeltaNetWeights(
        randn(conv_size, channels), rates, randn(heads), Norm(randn(value_dim), 1e-6)
    )


def split_inputs(x, weights):
    """Returns the op's first two arguments, from a DeltaNet's q, k, v, z, b and a."""
    heads = len(weights.dt_bias)
    if isinstance(weights, MambaWeights):
        return x[:, : len(weights.conv_bias)], x[:, -heads:]
    return x[:, : -2 * heads], x[:, -2 * heads :]


def new_state(pool, key_heads, heads, key_dim, value_dim, conv_size):
    """Returns views of `pool` [rows, anything large enough], as the worker's state pool does."""
    shapes = [
        (conv_size - 1, 2 * key_heads * key_dim + heads * value_dim),
        (heads, key_dim, value_dim),
        (heads, MAX_PENDING_UPDATES, key_dim + value_dim + PENDING_UPDATE_EXTRA),
    ]
    sizes = [math.prod(shape) for shape in shapes]
    parts = pool[:, : sum(sizes)].split(sizes, 1)
    return DeltaNetState(*(part.unflatten(1, s) for part, s in zip(parts, shapes, strict=True)))


def settled(state, batch, decodes):
    """Returns the recurrent state with the pending updates of the step's decodes applied."""
    result = state.recurrent_state.clone()
    *_, key_dim, value_dim = result.shape
    for row, position in zip(batch.token_rows[:decodes], batch.positions, strict=False):
        for index in range(int(position) % MAX_PENDING_UPDATES + 1):
            update = state.pending_updates[row, :, index]
            k, delta, extra = update.split([key_dim, value_dim, PENDING_UPDATE_EXTRA], 1)
            result[row] = result[row] * extra[:, :1, None].exp() + k[..., None] * delta[:, None]
    return result


def compare(ops, dtype, kind, shape, steps, shared_state=False, padding=3):
    """Checks a backend's outputs and the state that it leaves. New rows start with NaN state."""
    torch.manual_seed(0)
    key_heads, heads, key_dim, value_dim, _ = shape
    weights = new_weights(kind, *shape)
    width = weights.conv_weight.shape[1] + heads * value_dim + 2 * heads
    states = None
    for decodes, prefills in steps:
        batch, _, _ = paged_step(decodes, prefills, 1, 16, None, dtype, padding=padding)
        tokens, rows = int(batch.slot_ends[-1]), len(decodes + prefills) + 1
        x = randn(len(batch.positions), width, dtype=dtype)
        x[:, : 2 * key_heads * key_dim] += 2  # Keys that are alike make a chunk's system stiff.
        if not (shared_state and states):
            pool = randn(rows, 8 * heads * key_dim * value_dim)
            new_state(pool, *shape).pending_updates[batch.token_rows[: len(decodes)]] = 0
            pool[batch.token_rows[:tokens][batch.positions[:tokens] == 0]] = torch.nan
            states = new_state(pool, *shape), new_state(pool.clone(), *shape)
        results = []
        for backend, inputs, state in zip((ops, reference), (x, x.float()), states, strict=True):
            delta_net = backend.plan_delta(batch, inputs.dtype)
            out = delta_net(*split_inputs(inputs, weights), weights, state)
            recurrent_state = settled(state, batch, len(decodes) if backend is cuda else 0)
            results.append((out[:tokens], state.conv_state[1:].flatten(1), recurrent_state[1:]))
        for got, expected in zip(*results, strict=True):
            assert_close(got.to(dtype), expected, slack=4)


@each_dtype
@pytest.mark.parametrize(("kind", "shape"), LAYERS)
def test_triton_delta(dtype, kind, shape):
    compare(cuda, dtype, kind, shape, STEPS)


@each_dtype
@pytest.mark.parametrize(("kind", "shape"), [LAYERS[0], *LAYERS[2:]])
def test_decodes_after_prefills_that_end_anywhere_between_two_state_writes(dtype, kind, shape):
    lengths = [1, 2, 3, 4]
    steps = [([], [(length, length) for length in lengths])]
    steps += [([length + step for length in lengths], []) for step in range(1, 7)]
    compare(cuda, dtype, kind, shape, steps, shared_state=True)


@each_dtype
@pytest.mark.parametrize(("kind", "shape"), LAYERS)
def test_a_lone_decode_through_two_writes_of_the_state(dtype, kind, shape):
    steps = [([], [(2, 2)]), *(([length], []) for length in range(3, 10))]
    compare(cuda, dtype, kind, shape, steps, shared_state=True, padding=0)


@pytest.mark.skipif(ON_GPU, reason="the test's tensors are on the GPU")
@pytest.mark.parametrize(("kind", "shape"), LAYERS)
def test_cpu_delta(kind, shape):
    compare(cpu, torch.float32, kind, shape, STEPS)


@each_dtype
@pytest.mark.parametrize(("groups", "size"), [(1, 40), (3, 24)] + [(8, 512), (1, 3072)] * ON_GPU)
def test_gated_norm(dtype, groups, size):
    torch.manual_seed(0)
    # In float16, the product of these would overflow.
    x, gates = 5000 * randn(5, groups * size), 20 * randn(5, 2 * groups * size, dtype=dtype)
    x, gates, norm = x.to(dtype), gates.chunk(2, 1)[1], Norm(randn(groups * size), 1e-5, dtype)
    gated = (x.float() * torch.nn.functional.silu(gates.float())).view(5, groups, size)
    expected = torch.rms_norm(gated, [size], eps=norm.eps).flatten(1) * norm.weight
    for ops in BACK_ENDS if dtype == torch.float32 else (cuda, reference):
        variances = randn(5, groups)
        assert_close(ops.gated_norm(x.clone(), gates, norm, groups, variances), expected)
        assert_close(variances, gated.square().mean(2) + norm.eps)
