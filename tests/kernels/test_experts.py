"""Tests the Triton and CPU mixture-of-experts kernels against the reference backend."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from headrace.kernels.state import FP8, ClampedSwiglu, Experts, Linear
from tests.support.twins import (
    DEVICE,
    ON_GPU,
    assert_close,
    cpu,
    cuda,
    each_dtype,
    randn,
    reference,
)

# The number of experts, top_k, the hidden size and each expert's intermediate size.
SHAPES = [(5, 2, 70, 38), (4, 3, 32, 136)]
SHAPES += [(7, 3, 1064, 1208), (128, 8, 2048, 768)] * ON_GPU


def stacks(ops, shape, dtype, storage, biased):
    """Returns a backend's stack of random matrices, and the same weights for the reference."""
    tested = ops.new_linear(shape, dtype, DEVICE, biased, storage)
    baseline = reference.new_linear(shape, dtype, DEVICE, False, storage)
    for index in range(shape[0]):
        weight, scales = randn(*shape[1:], dtype=dtype) / shape[2] ** 0.5, None
        if storage == "fp8_tiles":  # These are only ever loaded from an FP8 checkpoint.
            weight = (64 * weight).to(FP8)
            scales = (0.5 + torch.rand_like(baseline.scales[0])).repeat_interleave(128, 0) / 64
        ops.load_channels(tested.member(index), 0, weight, scales=scales)
        reference.load_channels(baseline.member(index), 0, weight, scales=scales)
    if storage == "fp8_blocks":
        tested.scales.copy_(baseline.scales.mul_(0.5 + torch.rand_like(baseline.scales)))
    bias = tested.bias.copy_(randn(*shape[:2], dtype=dtype)).float() if biased else None
    return tested, replace(baseline if storage else Linear(baseline.weight.float()), bias=bias)


def compare(ops, dtype, count, top_k, hidden, size, storage=None, sizes=(1, 5, 70), clamped=False):
    """With `clamped`, the experts are as gpt-oss's, so they and the router also have biases."""
    torch.manual_seed(0)
    # With FP8 weights, a token is split into two FP8 terms, which hold fewer bits than float16.
    slack = 2 if storage and dtype == torch.float16 else 1
    up = stacks(ops, (count, 2 * size, hidden), dtype, storage, clamped)
    down = stacks(ops, (count, hidden, size), dtype, storage, clamped)
    options = (True, "silu", None) if count % 2 else (False, "gelu", 2 + randn(count).abs())
    if clamped:
        options += (randn(count), ClampedSwiglu(limit=1.5, alpha=1.702))
    tested, baseline = (Experts(*pair, top_k, *options) for pair in zip(up, down, strict=True))
    for tokens in sizes:
        batch = SimpleNamespace(positions=torch.zeros(tokens, dtype=torch.int32, device=DEVICE))
        moe = ops.plan_experts(batch, count)
        for broken in (tokens > 1, False):  # One plan serves every layer, whatever came before.
            x, scores = randn(tokens, hidden, dtype=dtype), (2 * randn(tokens, count)).round()
            scores[:, 1] += 2  # More tokens than a tile holds, and many ties.
            expected = reference.plan_experts(batch, count)(x.float(), scores, baseline)
            if broken:
                x[0], scores[0] = torch.nan, torch.nan
            assert_close(moe(x, scores, tested).to(dtype)[broken:], expected[broken:], slack)


@each_dtype
@pytest.mark.parametrize("shape", SHAPES)
def test_triton_experts(dtype, shape):
    compare(cuda, dtype, *shape, sizes=(1, 37) + (5, 70, 300, 2100) * ON_GPU)


def test_triton_experts_with_biases_and_a_clamp():
    dtype = torch.bfloat16 if ON_GPU else torch.float16
    compare(cuda, dtype, *SHAPES[0], sizes=(1, 5), clamped=True)


@pytest.mark.parametrize("storage", ["fp8", "fp8_blocks"])
def test_triton_experts_in_fp8(storage):
    dtype = torch.bfloat16 if ON_GPU else torch.float16
    compare(cuda, dtype, *SHAPES[-1], storage, sizes=(1, 3) + (300, 2100) * ON_GPU)


def test_triton_experts_in_fp8_tiles():
    dtype = torch.bfloat16 if ON_GPU else torch.float16
    shape = (5, 3, 1536, 512) if ON_GPU else (3, 2, 256, 128)
    compare(cuda, dtype, *shape, "fp8_tiles", sizes=(1,) + (3, 300) * ON_GPU)


@pytest.mark.skipif(ON_GPU, reason="the test's tensors are on the GPU")
@pytest.mark.parametrize(
    ("dtype", "storage"), [(torch.float32, None), (torch.bfloat16, None), (torch.bfloat16, "fp8")]
)
@pytest.mark.parametrize("clamped", [False, True])
def test_cpu_experts(dtype, storage, clamped):
    compare(cpu, dtype, *SHAPES[0], storage, clamped=clamped)
