"""Checks FP8 in the Triton backend: matmuls, weights, activations and the KV cache."""

from dataclasses import replace

import pytest
import torch

from headrace.kernels.cuda import invariant
from headrace.kernels.cuda.matmul import small_batch
from headrace.kernels.cuda.matmul.small_batch import Tiling
from headrace.kernels.reference import matrices
from headrace.kernels.reference.matrices import dequantize, quantize
from headrace.kernels.state import FP8, LayerCache, Linear, Norm
from tests.support.paged import paged_step
from tests.support.twins import DEVICE, ON_GPU, assert_close, cpu, cuda, randn, reference

fp8 = cuda.matmul.fp8

DTYPE = torch.bfloat16 if ON_GPU else torch.float16


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


SHAPES = [(70, 300)] + [(6144, 4096), (512, 8208), (512, 8320)] * ON_GPU
FORMATS = [(storage, *shape) for storage in ("fp8", "fp8_blocks") for shape in SHAPES]
FORMATS += [("fp8_tiles", 384, 512)]
FORMATS += [
    ("fp8_tiles", 5120, 6144),
    ("fp8_tiles", 17152, 2560),
    ("fp8_tiles", 640, 8704),
] * ON_GPU


def random_linear(storage, out_features, in_features, biased):
    linear = cuda.new_linear((out_features, in_features), DTYPE, DEVICE, biased, storage)
    linear.weight.copy_((100 * randn(out_features, in_features)).clamp(-448, 448))
    linear.scales.uniform_(0.5, 1.5).div_(100 * in_features**0.5)
    return linear


@pytest.mark.parametrize("biased", [True, False] if ON_GPU else [True])
@pytest.mark.parametrize(("storage", "out_features", "in_features"), FORMATS)
def test_matmuls(storage, out_features, in_features, biased):
    linear = random_linear(storage, out_features, in_features, biased)
    upcast = replace(linear, bias=linear.bias.normal_().float() if biased else None)
    norm_weight = randn(in_features)
    for tokens in (1, 19, 40, 130) + (3, 100, 2101) * ON_GPU:
        x, residual = (randn(tokens, in_features, dtype=DTYPE) for _ in range(2))
        # One FP8 term has four significant bits, and two have a few bits fewer than float16.
        slack = 1 if ON_GPU else 2
        if fp8.choose_num_terms(tokens, linear.weight) == 1:
            slack = 5
        got = cuda.add(cuda.linear(x, linear), x.new_zeros(tokens, out_features))
        assert_close(got, reference.linear(x.float(), upcast), slack)
        hidden = (x + residual).float()  # The norm sees the sum in the model's type.
        expected, _ = reference.norm_gated_linear(hidden, None, Norm(norm_weight, 0.1), upcast)
        got, _ = cuda.norm_gated_linear(x, residual, Norm(norm_weight, 0.1, DTYPE), linear)
        assert_close(got, expected, slack)


@pytest.mark.parametrize("tokens", [1, 19, 130])
def test_a_small_matmul_beside_a_large_one(tokens):
    linear = random_linear("fp8_tiles", *((8192, 2560) if ON_GPU else (128, 512)), biased=False)
    width = linear.weight.shape[1]
    small = Linear(randn(22, width, dtype=DTYPE))
    x, residual, norm_weight = randn(tokens, width), randn(tokens, width), randn(width)
    x, residual = x.to(DTYPE), residual.to(DTYPE)
    expected = reference.norm_linear_pair(
        x.float(), residual.float(), Norm(norm_weight, 0.1), linear, Linear(small.weight.float())
    )
    got = cuda.norm_linear_pair(x, residual, Norm(norm_weight, 0.1, DTYPE), linear, small)
    assert_close(got[0], expected[0], 5 if fp8.choose_num_terms(tokens, linear.weight) == 1 else 2)
    assert got[1].dtype == torch.float32
    assert_close(got[1].to(DTYPE), expected[1])
    assert_close(got[2], expected[2])


@pytest.mark.parametrize("tokens", [1, 19, 100])
def test_an_lm_head_in_fp8_gives_float32_logits(tokens):
    head = random_linear("fp8", *((50000, 2560) if ON_GPU else (70, 256)), biased=False)
    x = randn(tokens, head.weight.shape[1], dtype=DTYPE)
    got = cuda.logits(x, head)
    assert got.dtype == torch.float32
    slack = 5 if fp8.choose_num_terms(tokens, head.weight) == 1 else 2
    assert_close(got.to(DTYPE), reference.logits(x.float(), head), slack)


@pytest.mark.parametrize(("storage", "out_features", "in_features"), FORMATS)
def test_deterministic_matmuls(storage, out_features, in_features):
    linear = random_linear(storage, out_features, in_features, biased=True)
    upcast = replace(linear, bias=linear.bias.normal_().float())
    sizes = (2101, 1, 3, 19, 40, 100, 130) if ON_GPU else (130, 1)
    x, norm_weight = randn(sizes[0], in_features, dtype=DTYPE), randn(in_features)
    small = Linear(randn(22, in_features, dtype=DTYPE))
    norm, slack = Norm(norm_weight, 0.1, DTYPE), 5 if fp8.fewest_terms(linear.weight) == 1 else 2
    # Every batch ends in the same token, whose results must equal those from the first batch.
    first = None
    for batch in (x[-tokens:].clone() for tokens in sizes):
        partials = invariant.linear(batch, linear).view(-1, len(batch), out_features)
        assert_close(partials.sum(0).to(DTYPE), reference.linear(batch.float(), upcast), slack)
        gated, _ = invariant.norm_gated_linear(batch, None, norm, linear)
        pair = invariant.norm_linear_pair(batch, None, norm, linear, small)
        args = batch.float(), None, Norm(norm_weight, 0.1), upcast
        assert_close(gated, reference.norm_gated_linear(*args)[0], slack)
        assert_close(pair[0], reference.norm_linear(*args)[0], slack)
        last = partials[:, -1], gated[-1], pair[0][-1], pair[1][-1]
        first = first or last
        assert not ON_GPU or all(map(torch.equal, first, last))


@pytest.mark.parametrize("storage", ["fp8", "fp8_blocks"])
@pytest.mark.parametrize("gated", [False, True])
def test_tiles_that_tma_copies_give_the_same_bits(storage, gated):
    linear = random_linear(storage, 200, 304, biased=True)
    linear.bias.normal_()
    x = randn(70, 304, dtype=DTYPE)
    quantized = fp8.quantize(x, fp8.allocate(x, num_terms=1))
    # Rounding to 16 bits would hide most differences.
    plain, copied = (
        small_batch.matmul(x, linear, tiling, gated, torch.float32, quantized)
        for tiling in (Tiling(32, 64, 256, 1, 3), Tiling(128, 64, 128, 1, 4, tma=True))
    )
    torch.testing.assert_close(copied, plain, **({"rtol": 0, "atol": 0} if ON_GPU else {}))


def test_a_batch_that_fills_the_gpu_is_not_split(monkeypatch):
    h100 = replace(small_batch.gpu(), num_sms=132, is_hopper=True)
    monkeypatch.setattr(small_batch, "gpu", lambda: h100)
    weight = torch.empty(4096, 4096, dtype=FP8, device="meta")
    tilings = [small_batch.choose_fp8_tiling(size, 1, weight, None) for size in (65, 200, 8192)]
    assert [tiling.split_k for tiling in tilings] == [4, 2, 1]


def test_each_block_of_a_token_can_have_its_own_scale():
    sizes = torch.tensor([1e-3, 1, 50]).repeat_interleave(128).to(DEVICE)
    x = (randn(5, 384) * sizes).to(DTYPE)
    x[4, 200] = torch.nan
    values, scales = fp8.quantize(x, fp8.allocate(x, num_terms=1, num_blocks=3))
    assert scales.shape == (3, 8)
    restored = values.float().view(8, 3, 128)[:5] * scales.T[:5, :, None]
    blocks = x.float().view(5, 3, 128)
    errors = (restored - blocks).norm(dim=2) / blocks.norm(dim=2)
    assert errors[:4].max() < 0.04 and restored[4, 1].isnan().all()


@pytest.mark.parametrize("num_blocks", [1, 35])
def test_a_wide_token_is_quantized_in_pieces(num_blocks):
    x = randn(3, 35 * 128, dtype=DTYPE)
    x[0, 5], x[1, -1], x[2, 4100] = 900, -900, torch.nan
    values, scales = fp8.quantize(x, fp8.allocate(x, num_terms=1, num_blocks=num_blocks))
    blocks, scales = x.float().view(3, num_blocks, -1), scales.T[:3, :, None]
    torch.testing.assert_close(scales, blocks.abs().amax(2, keepdim=True) / 448, equal_nan=True)
    restored = values[:3].float().view_as(blocks) * scales
    torch.testing.assert_close(restored[:2], blocks[:2], rtol=1 / 16, atol=2**-7)


def test_each_channel_is_quantized_at_least_as_well_as_under_the_tightest_scale():
    weight = randn(64, 96) * randn(64, 1).exp()
    weight[0], weight[1] = 0, torch.linspace(-448, 448, 96).to(FP8).float() / 8
    tightest = weight.abs().amax(1, keepdim=True).clamp(min=1e-20) / 448
    tightest_error = ((weight / tightest).to(FP8).float() * tightest - weight).norm(dim=1)
    error = (dequantize(*quantize(weight, FP8)) - weight).norm(dim=1)
    assert (error <= 1.001 * tightest_error).all() and error.sum() < 0.97 * tightest_error.sum()
    assert not error[:2].any()


def test_a_large_matrix_is_quantized_in_parts_as_it_would_be_whole(monkeypatch):
    monkeypatch.setattr(matrices, "_QUANTIZED_AT_ONCE", 1000)
    weight = randn(64, 96) * randn(64, 1).exp()
    linear = cuda.new_linear((70, 96), DTYPE, DEVICE, False, "fp8")
    cuda.load_channels(linear, 6, weight)
    assert torch.equal(
        dequantize(linear.weight[6:], linear.scales[6:]), dequantize(*quantize(weight, FP8))
    )


def test_two_fp8_terms_are_about_as_exact_as_bfloat16():
    x = randn(5, 300, dtype=DTYPE) * torch.tensor([[1], [1e-2], [50], [0], [1]]).to(DEVICE, DTYPE)
    x[4, 7] = torch.nan
    terms, scales = fp8.quantize(x[:, :280], fp8.allocate(x[:, :280], num_terms=2))
    restored = terms.float().sum(1) * scales.T
    assert ((restored - x[:, :280]).norm(dim=1) / x.float().norm(dim=1))[:3].max() < 1e-3
    assert not restored[3].any() and restored[4].isnan().all()


@pytest.mark.parametrize("head_dim", [32] + [128, 256] * ON_GPU)
def test_attention_over_an_fp8_cache(head_dim):
    batch, table, cache = paged_step([130, 3], [(40, 90)], 2, head_dim, None, DTYPE)
    fp8_cache = LayerCache(cache.keys.to(FP8), cache.values.to(FP8))
    q = randn(len(batch.positions), 4, head_dim, dtype=DTYPE)
    expected = reference.plan_attention(batch, table, None, 4, fp8_cache)(q.float(), fp8_cache)
    assert_close(
        cuda.plan_attention(batch, table, None, 4, fp8_cache)(q, fp8_cache)[:42], expected[:42]
    )


@pytest.mark.parametrize("ops", [cuda if ON_GPU else cpu], ids=lambda ops: ops.__name__)
def test_the_cache_rounds_to_the_nearest_and_saturates(ops):
    all_fp8 = torch.arange(127, dtype=torch.uint8).view(FP8).float()
    values = torch.cat([all_fp8, (all_fp8[1:] + all_fp8[:-1]) / 2, torch.tensor([449, 1e4, 1e-9])])
    values = torch.cat([values, -values]).to(DEVICE, DTYPE if ON_GPU else torch.float32)
    batch, table, cache = paged_step([], [(1, 1)], 1, 512, None, torch.float32)
    fp8_cache = LayerCache(cache.keys.to(FP8), cache.values.to(FP8))
    cos_sin = torch.cat([torch.ones(1, 256), torch.zeros(1, 256)], 1).to(DEVICE)
    q = ops.rope_and_store(values.repeat(4, 3), None, cos_sin, batch, table, fp8_cache)
    seen = ops.plan_attention(batch, table, None, 1, fp8_cache)(q, fp8_cache)[0]
    assert torch.equal(seen.float(), values.clamp(-448, 448).to(FP8).float())
