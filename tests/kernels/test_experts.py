"""Tests the Triton and CPU mixture-of-experts kernels against the reference backend."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from headrace.kernels.state import (
    FP8,
    LORA_UNIT,
    ClampedSwiglu,
    Experts,
    Linear,
    LoraWeights,
    RowAdapters,
)
from tests.support.twins import (
    DEVICE,
    ON_GPU,
    assert_close,
    cpu,
    cuda,
    each_dtype,
    integers,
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


def random_adapters(dtype, count, hidden, size):
    """Returns three adapters with these ranks in gate, up and down, which are modules 1 to 3."""
    ranks = [(2, 19, 1), (0, 3, 17), (16, 0, 0)]
    table = torch.zeros(4, 4, 3, dtype=torch.int32)
    weights = torch.full((3, 4 * LORA_UNIT * count * (hidden + size)), torch.nan, device=DEVICE)
    for index, each in enumerate(ranks):
        start = 0
        for module, features in enumerate([(hidden, size), (hidden, size), (size, hidden)], 1):
            table[index + 1, module, 0] = rank = each[module - 1]
            for column, scale in (1, features[0] ** -0.5), (2, 0.3):
                elements = count * rank * features[column - 1]
                weights[index, start * LORA_UNIT :][:elements] = scale * randn(elements)
                table[index + 1, module, column] = start
                start += elements // LORA_UNIT + 1
    adapters = LoraWeights(weights.to(dtype), table.to(DEVICE), 19, on_experts=True)
    indices, upcast = integers([0, 1, 2, 3, 1]), adapters.weights.float()
    return RowAdapters(indices, adapters), RowAdapters(indices, replace(adapters, weights=upcast))


def compare(
    ops,
    dtype,
    count,
    top_k,
    hidden,
    size,
    storage=None,
    sizes=(1, 5, 70),
    clamped=False,
    adapted=False,
    **fields,
):
    """With `clamped`, the experts are as gpt-oss's, so they and the router also have biases."""
    torch.manual_seed(0)
    # With FP8 weights, a token is split into two FP8 terms, which hold fewer bits than float16.
    slack = 2 if storage and dtype == torch.float16 else 1
    halves = 1 if fields.get("activation") == "relu2" else 2
    held = len(fields.get("held") or range(count))
    up = stacks(ops, (held, halves * size, hidden), dtype, storage, clamped)
    down = stacks(ops, (held, hidden, size), dtype, storage, clamped)
    lora = baseline_lora = None
    if adapted:
        lora, baseline_lora = random_adapters(dtype, held, hidden, size)
        up = [replace(each, first_module=1, output_sizes=(size,) * halves) for each in up]
        down = [replace(each, first_module=3, output_sizes=(hidden,)) for each in down]
    options = (True, "silu", None) if count % 2 else (False, "gelu", 2 + randn(count).abs())
    if clamped:
        options += (randn(count), ClampedSwiglu(limit=1.5, alpha=1.702))
    tested, baseline = (
        replace(Experts(*pair, top_k, *options), **fields) for pair in zip(up, down, strict=True)
    )
    for tokens in sizes:
        rows = integers([(token + 1) % 5 for token in range(tokens)])
        batch = SimpleNamespace(positions=torch.zeros_like(rows), token_rows=rows)
        moe = ops.plan_experts(batch, count, lora)
        for broken in (tokens > 1, False):  # One plan serves every layer, whatever came before.
            x, scores = randn(tokens, hidden, dtype=dtype), (2 * randn(tokens, count)).round()
            scores[:, 1] += 2  # More tokens than a tile holds, and many ties.
            expected = reference.plan_experts(batch, count, baseline_lora)(
                x.float(), scores, baseline
            )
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


@pytest.mark.parametrize(("storage", "clamped"), [(None, False), ("fp8", True)])
def test_triton_experts_with_adapters(storage, clamped):
    dtype = torch.bfloat16 if ON_GPU else torch.float16
    sizes = (1, 3 if storage else 37) + (70, 2100) * ON_GPU
    compare(cuda, dtype, *SHAPES[-1], storage, sizes, clamped, adapted=True)


@pytest.mark.parametrize("storage", ["fp8", "fp8_blocks"])
def test_triton_experts_in_fp8(storage):
    dtype = torch.bfloat16 if ON_GPU else torch.float16
    compare(cuda, dtype, *SHAPES[-1], storage, sizes=(1, 3) + (300, 2100) * ON_GPU)


@pytest.mark.parametrize("ops", [cuda] if ON_GPU else [cuda, cpu])
@pytest.mark.parametrize("adapted", [False, True])
def test_experts_without_a_gate(ops, adapted):
    dtype = torch.bfloat16 if ON_GPU else torch.float32
    shape, sizes = ((16, 6, 2688, 1856), (1, 32, 700)) if ON_GPU else (SHAPES[0], (1, 3))
    compare(ops, dtype, *shape, sizes=sizes, adapted=adapted, activation="relu2")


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
    compare(cpu, dtype, *SHAPES[0], storage, clamped=clamped, adapted=True)


@pytest.mark.parametrize("ops", [cuda] if ON_GPU else [cuda, cpu], ids=lambda ops: ops.__name__)
@pytest.mark.parametrize(
    ("sigmoid", "groups", "normalized"),
    [(True, None, False), (True, (5, 2), True), (False, (3, 2), False)],
)
def test_routers_with_a_sigmoid_or_groups(ops, sigmoid, groups, normalized):
    torch.manual_seed(1)
    router = {"choice_bias": randn(15) / 4 if sigmoid else None, "groups": groups}
    compare(ops, torch.float32, 15, 4, 32, 16, sizes=(1, 3), normalized=normalized, **router)


@pytest.mark.parametrize("ops", [cuda] if ON_GPU else [cuda, cpu], ids=lambda ops: ops.__name__)
def test_a_rank_runs_only_the_experts_that_it_holds(ops):
    compare(ops, torch.float32, 7, 5, 32, 16, sizes=(1, 3), adapted=True, held=range(2, 5))
