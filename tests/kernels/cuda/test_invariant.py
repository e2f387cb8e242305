"""Checks the backend for --deterministic: it is right, and on a GPU it is batch-invariant."""

import pytest
import torch

from headrace.kernels.cuda import invariant
from headrace.kernels.state import Linear, Norm
from tests.support.paged import paged_step, random_sinks
from tests.support.twins import ON_GPU, assert_close, each_dtype, randn, reference

# On a GPU, 296 input features leave the last of four splits empty.
SHAPES = [(4096, 4096), (28672, 4096), (1024, 14336), (576, 1536)] if ON_GPU else [(76, 300)]
SHAPES += [(300, 296)]


@each_dtype
@pytest.mark.parametrize(("out_features", "in_features"), SHAPES)
def test_matmuls(dtype, out_features, in_features):
    torch.manual_seed(0)
    sizes = (2300, 1, 16, 33, 128, 200, 400) if ON_GPU else (140, 1)
    x = randn(sizes[0], in_features, dtype=dtype)
    matrix = randn(out_features, in_features, dtype=dtype) / in_features**0.5
    bias = randn(out_features, dtype=dtype)
    norm = Norm(x[0].clone(), 0.1)
    linear, upcast = Linear(matrix, bias), Linear(matrix.float(), bias.float())
    # Every batch ends in the same token, whose results must equal those from the first batch.
    first = None
    for batch in (x[-tokens:].clone() for tokens in sizes):
        partials = invariant.linear(batch, linear).view(-1, len(batch), out_features)
        gated, _ = invariant.norm_gated_linear(batch.clone(), batch.clone(), norm, linear)
        assert_close(partials.sum(0).to(dtype), reference.linear(batch.float(), upcast))
        args = batch.float(), batch.float(), Norm(norm.weight.float(), 0.1), upcast
        assert_close(gated, reference.norm_gated_linear(*args)[0])
        last = partials[:, -1], gated[-1], invariant.logits(batch, Linear(matrix))[-1]
        first = first or last
        assert not ON_GPU or all(map(torch.equal, first, last))


@each_dtype
@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "window", "has_sinks"),
    [(8, 2, 128, None, False), (3, 1, 64, 90, False), (6, 2, 16, 90, True)]
    + [(64, 8, 64, None, True)] * ON_GPU,
)
def test_attention(dtype, heads, kv_heads, head_dim, window, has_sinks):
    torch.manual_seed(0)
    batch, table, cache = paged_step([333, 1], [(140, 333)], kv_heads, head_dim, window, dtype)
    table[3] = table[1]  # The first decode repeats the prefill's last token.
    q = 2 * randn(len(batch.positions), heads, head_dim, dtype=dtype)
    q[0] = q[141]
    sinks = random_sinks(heads, dtype) if has_sinks else None
    got, expected = (
        ops.plan_attention(batch, table, window, heads, cache)(q, cache, sinks)[:142]
        for ops in (invariant, reference)
    )
    assert_close(got, expected)
    assert not ON_GPU or torch.equal(got[0], got[141])
