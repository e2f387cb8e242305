"""Tests the Triton kernels for matrices in a `GroupFormat` against the reference backend."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from headrace import StartupError
from headrace.kernels.cuda import invariant
from headrace.kernels.cuda.matmul import packed_gemm
from headrace.kernels.cuda.matmul.hopper.tilings import MAX_TOKENS
from headrace.kernels.reference.matrices import dense
from headrace.kernels.state import Experts, GroupedWeights, Norm
from tests.support.grouped import FORMATS, load_twins, random_lines
from tests.support.twins import DEVICE, ON_GPU, assert_close, cuda, randn, reference

DTYPES = [torch.float16] + [torch.bfloat16] * ON_GPU
DTYPE = DTYPES[-1]
each_format = pytest.mark.parametrize("name", FORMATS)


def twins(name, channels, in_features, stack=(), dtype=DTYPE, biased=True):
    """Returns a matrix for each backend. Its width is `in_features` and one more group."""
    torch.manual_seed(0)
    shape = *stack, channels, in_features + FORMATS[name].group_size
    tested, baseline = load_twins([cuda, reference], FORMATS[name], shape, dtype, DEVICE, biased)
    return tested, replace(baseline, bias=baseline.bias.float() if biased else None)


def summed(partials, tokens):
    return partials.view(-1, tokens, partials.shape[-1]).sum(0).to(DTYPE)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@each_format
def test_every_weight_unpacks_to_its_value(name, dtype):
    tested, baseline = twins(name, 21, 512, dtype=dtype)
    expected = dense(baseline, torch.float32)
    # An integer's scale is rounded to the model's type, and so is the product.
    tolerance = torch.finfo(dtype).eps
    got = packed_gemm.dequantize(tested, dtype).float()
    torch.testing.assert_close(got, expected, rtol=tolerance, atol=1e-7)


@pytest.mark.parametrize(("name", "exponents"), [("mxfp4", range(120, 136)), ("nvfp4", range(127))])
def test_fp4_scales_of_any_size_are_kept_exactly(name, exponents):
    storage = FORMATS[name]
    scales = torch.tensor([exponents], device=DEVICE).byte().view(storage.scale_dtype)
    codes = (torch.arange(scales.numel() * storage.group_size, device=DEVICE) % 16).byte()[None]
    factors = torch.ones(1, device=DEVICE) if name == "nvfp4" else None
    tested, baseline = (
        ops.new_grouped(codes.shape, DTYPE, DEVICE, False, storage) for ops in (cuda, reference)
    )
    cuda.load_grouped(tested, 0, GroupedWeights(storage, codes, scales, None, factors))
    reference.load_grouped(baseline, 0, GroupedWeights(storage, codes, scales, None, factors))
    got, expected = packed_gemm.dequantize(tested, DTYPE), dense(baseline, DTYPE)
    # In bfloat16, a scale of zero becomes 2 ** -30 of the largest.
    torch.testing.assert_close(got, expected, rtol=0, atol=2**-28 * expected.max().item())


@pytest.mark.parametrize(
    ("name", "scale", "message"),
    [("int4", 128, "too large for float16"), ("nvfp4", -1, "negative")],
)
def test_a_scale_that_cannot_be_packed_is_refused(name, scale, message):
    lines = random_lines(FORMATS[name], 2, 128, DEVICE)
    lines.scales[1, 0] = scale
    linear = cuda.new_grouped((2, 128), torch.float16, DEVICE, False, FORMATS[name])
    with pytest.raises(StartupError, match=message):
        cuda.load_grouped(linear, 0, lines)


def test_an_expert_loads_into_its_own_channels_of_the_stack():
    storage, shape = FORMATS["int4-zero-points"], (3, 5, 288)
    lines = [random_lines(storage, *shape[1:], DEVICE) for _ in range(2)]
    stack, alone = (
        cuda.new_grouped(of, DTYPE, DEVICE, False, storage) for of in (shape, shape[1:])
    )
    cuda.load_grouped(stack.member(0), 0, lines[0])
    cuda.load_grouped(stack.joined(), 10, lines[1])
    for index, expected in zip((0, 2), lines, strict=True):
        cuda.load_grouped(alone, 0, expected)
        weights = (packed_gemm.dequantize(each, DTYPE) for each in (stack.member(index), alone))
        assert torch.equal(*weights)
    assert not packed_gemm.dequantize(stack.member(1), DTYPE).any()


def test_an_order_may_repeat_features_of_a_narrower_input():
    order = torch.randint(100, (192,), device=DEVICE).int()
    tested, baseline = (replace(each, order=order) for each in twins("int4-reordered", 22, 128))
    x = randn(3, 200, dtype=DTYPE)[:, :100]
    assert_close(cuda.linear(x, tested), reference.linear(x.float(), baseline))


@each_format
def test_matmuls(name):
    tested, baseline = twins(name, *((4100, 3072) if ON_GPU else (22, 1024)))
    width = tested.shape[1]
    norm = Norm(randn(width, dtype=DTYPE), 0.1)
    for tokens in (1, 3, 20, 50, 300, 3100) if ON_GPU else (1, 70):
        x = randn(tokens, width, dtype=DTYPE)
        assert_close(summed(cuda.linear(x, tested), tokens), reference.linear(x.float(), baseline))
        if name in ("int4", "nvfp4"):
            got, _ = cuda.norm_gated_linear(x.clone(), x.clone(), norm, tested)
            args = x.float(), x.float(), Norm(norm.weight.float(), 0.1), baseline
            assert_close(got, reference.norm_gated_linear(*args)[0])


@pytest.mark.skipif(not ON_GPU, reason="the interpreter would take hours over so many channels")
@pytest.mark.parametrize(("name", "dtype"), [("int4", DTYPE), ("int4-zero-points", DTYPES[0])])
def test_a_wide_gated_matrix_with_every_tiling(name, dtype):
    tested, baseline = twins(name, 34840, 640, dtype=dtype)
    width = tested.shape[1]
    for norm_dtype, sizes in (dtype, (1, 9, 50, 100, 200, 700, 1000)), (torch.float32, (1,)):
        norm = Norm(randn(width, dtype=norm_dtype), 0.1, dtype)
        for tokens in sizes:
            x, residual = randn(tokens, width, dtype=dtype), randn(tokens, width, dtype=dtype)
            got, total = cuda.norm_gated_linear(x.clone(), residual.clone(), norm, tested)
            args = (x + residual).float(), None, Norm(norm.weight.float(), 0.1), baseline
            assert_close(got, reference.norm_gated_linear(*args)[0])
            assert torch.equal(total, x + residual)


@pytest.mark.parametrize("tokens", [1, 9, MAX_TOKENS + 1 if ON_GPU else 513])
@pytest.mark.parametrize("gated", [False, True])
def test_an_adapter_gets_the_input_in_its_own_order_and_the_result_ungated(tokens, gated):
    tested, baseline = twins("int4-reordered", 22, 128)
    x, norm = randn(tokens, 192, dtype=DTYPE), Norm(randn(192, dtype=DTYPE), 0.1)

    def apply_lora(x, out, linear, gated):
        return out + x[:, :22] * (1 + gated)

    op = "norm_gated_linear" if gated else "norm_linear"
    got, _ = getattr(cuda, op)(x.clone(), None, norm, tested, apply_lora)
    args = x.float(), None, Norm(norm.weight.float(), 0.1), baseline, apply_lora
    assert_close(got, getattr(reference, op)(*args)[0])


def test_both_matrices_of_a_pair_give_whole_sums():
    tested, baseline = twins("int4", 22, 896, biased=False)
    x, norm = randn(9, 1024, dtype=DTYPE), Norm(randn(1024, dtype=DTYPE), 0.1)
    assert cuda.linear(x, tested).ndim == 3
    large, small, _ = cuda.norm_linear_pair(x.clone(), None, norm, tested, tested)
    expected, _ = reference.norm_linear(x.float(), None, Norm(norm.weight.float(), 0.1), baseline)
    assert small.dtype == torch.float32
    assert_close(large, expected)
    assert_close(small.to(DTYPE), expected)


@pytest.mark.parametrize("name", ["int4", "mxfp4"])
def test_a_token_has_the_same_bits_in_any_batch(name):
    tested, baseline = twins(name, *((2100, 3072) if ON_GPU else (22, 256)))
    sizes = (2100, 1, 20, 50) if ON_GPU else (20, 1)
    x, last = randn(sizes[0], tested.shape[1], dtype=DTYPE), []
    for batch in (x[-tokens:] for tokens in sizes):
        partials = invariant.linear(batch, tested)
        assert_close(summed(partials, len(batch)), reference.linear(batch.float(), baseline))
        last.append(partials[..., -1, :])
    assert not ON_GPU or all(torch.equal(last[0], other) for other in last)


@pytest.mark.parametrize(
    ("name", "activation"), [("int4-reordered", "silu"), ("mxfp4", "silu"), ("nvfp4", "relu2")]
)
def test_experts(name, activation):
    count, hidden, size = (7, 1152, 1280) if ON_GPU else (3, 64, 0)
    group = FORMATS[name].group_size
    gate_up = twins(name, (1 if activation == "relu2" else 2) * (size + group), hidden, (count,))
    down = twins(name, hidden + group, size, (count,))
    tested, baseline = (
        Experts(*pair, 2, True, activation) for pair in zip(gate_up, down, strict=True)
    )
    for tokens in (1, 9) + (40, 100, 300, 2100) * ON_GPU:
        batch = SimpleNamespace(positions=torch.zeros(tokens, dtype=torch.int32, device=DEVICE))
        x, scores = randn(tokens, hidden + group, dtype=DTYPE), randn(tokens, count)
        expected = reference.plan_experts(batch, count)(x.float(), scores, baseline)
        assert_close(cuda.plan_experts(batch, count)(x, scores, tested), expected)
