"""Checks the Triton norms, matmuls and elementwise ops against the reference backend."""

import pytest
import torch

from headrace.kernels.state import Linear, Norm
from tests.support.twins import ON_GPU, assert_close, cuda, each_dtype, randn, reference

SHAPES = [(70, 72), (38, 1100), (64, 528), (512 if ON_GPU else 40, 8208)] + (
    [(6144, 4096), (9002, 1032), (17008, 1032)] if ON_GPU else []
)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def upcast(linear):
    return Linear(linear.weight.float(), None if linear.bias is None else linear.bias.float())


@each_dtype
@pytest.mark.parametrize("width", [64, 576])
def test_add_rms_norm(dtype, width):
    x, residual, weight = (randn(*shape, width, dtype=dtype) for shape in ([5], [5], []))
    out, expected = torch.full_like(x, torch.nan), torch.empty_like(x).float()
    total = reference.add_rms_norm(x.float(), residual.float(), Norm(weight.float(), 0.1), expected)
    assert_close(cuda.add_rms_norm(x, residual, Norm(weight, 0.1), out), total)
    assert_close(out, expected)


@each_dtype
@pytest.mark.parametrize("tokens", [1, 3, 19, 64, 70, 300] + [4200] * ON_GPU)
@pytest.mark.parametrize(("out_features", "in_features"), SHAPES)
def test_matmuls(dtype, tokens, out_features, in_features):
    x, residual, weight = (
        randn(*shape, in_features, dtype=dtype) for shape in ([tokens], [tokens], [])
    )
    bias = randn(out_features, dtype=dtype) if in_features < 100 else None
    linear = Linear(randn(out_features, in_features, dtype=dtype) / in_features**0.5, bias)
    result = cuda.linear(x, linear)
    # The result may be split-K partial sums, which the norm adds to its residual.
    zeros = torch.zeros(tokens, out_features).to(x)
    summed = cuda.add_rms_norm(result, zeros, Norm(zeros[0].clone(), 0.1), zeros.clone())
    assert_close(summed, reference.linear(x.float(), upcast(linear)))
    logits = cuda.logits(x, Linear(linear.weight))
    assert logits.dtype == torch.float32
    assert_close(logits.to(dtype), reference.logits(x.float(), upcast(linear)))
    for op in ("norm_linear", "norm_gated_linear"):
        args = x.float(), residual.float(), Norm(weight.float(), 0.1), upcast(linear)
        got = getattr(cuda, op)(x.clone(), residual.clone(), Norm(weight, 0.1), linear)
        for tensor, expected in zip(got, getattr(reference, op)(*args), strict=True):
            assert_close(tensor, expected)


@each_dtype
@pytest.mark.parametrize(("large", "small", "width"), [(37, 9, 72), *[(768, 576, 2048)] * ON_GPU])
def test_one_token_times_a_pair_of_matrices(dtype, large, small, width):
    x, residual, weight = (randn(*shape, width, dtype=dtype) for shape in ([1], [1], []))
    pair = [Linear(randn(size, width, dtype=dtype) / width**0.5) for size in (large, small)]
    wide = x.float(), residual.float(), Norm(weight.float(), 0.1), *map(upcast, pair)
    got = cuda.norm_linear_pair(x.clone(), residual.clone(), Norm(weight, 0.1), *pair)
    assert [each.dtype for each in got] == [dtype, torch.float32, dtype]
    for tensor, expected in zip(got, reference.norm_linear_pair(*wide), strict=True):
        assert_close(tensor.to(dtype), expected)


@each_dtype
@pytest.mark.parametrize("tokens", [1, 5])
def test_the_unfused_ops_that_gemma_uses(dtype, tokens):
    x, y = randn(tokens, 1100, dtype=dtype), randn(tokens, 1100, dtype=dtype)
    partials, factor, weight = randn(3, tokens, 1100), randn(1), randn(1100)
    norm, float_norm = Norm(weight, 0.1, dtype), Norm(weight, 0.1)
    assert_close(cuda.rms_norm(partials, norm), reference.rms_norm(partials.sum(0), float_norm))
    assert_close(cuda.add(partials, y, factor), reference.add(partials.sum(0), y.float(), factor))
    for activation, gates in (("gelu", x[:, 3:]), ("sigmoid", x[:, :1]), ("silu", x[:, 3:])):
        expected = reference.gate(gates.float(), y[:, 3:].float(), activation, torch.float32)
        assert_close(cuda.gate(gates, y[:, 3:], activation, dtype), expected)
    linear, before = Linear(randn(38, 1100, dtype=dtype) / 33), x.clone()
    got, residual = cuda.norm_linear(x, None, norm, linear)
    assert torch.equal(residual, before)
    assert_close(got, reference.norm_linear(before.float(), None, float_norm, upcast(linear))[0])


@each_dtype
@pytest.mark.parametrize("tokens", [1, 5])
def test_the_identity_norm_changes_no_bit(dtype, tokens):
    x = randn(tokens, 1100, dtype=dtype)
    x[:, :2] = torch.tensor([6e4, 1e-4])
    norm = Norm.identity(1100, dtype, x.device)
    assert torch.equal(cuda.rms_norm(x, norm), x)
    first_features = Linear(torch.eye(38, 1100).to(x))
    assert torch.equal(cuda.norm_linear(x, None, norm, first_features)[0], x[:, :38])
