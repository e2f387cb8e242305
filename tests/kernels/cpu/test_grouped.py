"""Tests the CPU backend's matmuls in the grouped formats against the reference backend."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from headrace.kernels import cpu, reference
from headrace.kernels.cpu.grouped import tiles
from headrace.kernels.reference.grouped import dequantize_groups
from headrace.kernels.state import FP8, GROUP_SIZES, Experts, GroupedWeights, GroupFormat, Norm
from tests.kernels.test_lora import make_adapters
from tests.support.grouped import FORMATS, load_twins, random_lines
from tests.support.twins import DEVICE, ON_GPU, assert_close, integers

pytestmark = pytest.mark.skipif(ON_GPU, reason='needs CUDA_VISIBLE_DEVICES="" beside a GPU')
each_format = pytest.mark.parametrize("storage", FORMATS.values(), ids=FORMATS)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def twins(storage, *shape, **options):
    return load_twins([cpu, reference], storage, shape, torch.float32, DEVICE, **options)


def loaded(lines, dtype=torch.float32):
    matrix = cpu.new_grouped(lines.codes.shape, dtype, DEVICE, False, lines.format)
    cpu.load_grouped(matrix, 0, lines)
    return matrix


@each_format
def test_products_match_and_do_not_depend_on_the_batch(storage):
    tested, baseline = twins(storage, 70, 384, biased=True)
    x = torch.randn(300, 400)[:, :384]
    whole = cpu.linear(x, tested)
    assert_close(whole, reference.linear(x, baseline))
    for tokens in range(1, 10):
        assert torch.equal(cpu.linear(x[tokens : 2 * tokens], tested), whole[tokens : 2 * tokens])


@each_format
def test_products_are_right_for_extreme_codes_scales_and_inputs(storage):
    lines = random_lines(replace(storage, reordered=False), 40, 128)
    lines.codes[:20], lines.codes[20:] = 2**storage.bits - 1, 0 if "int" in storage.codes else 7
    if storage.scale_dtype in (torch.float16, FP8):  # Some become subnormal.
        lines.scales[::2] = torch.finfo(storage.scale_dtype).tiny / 4
    x = torch.tensor([1, -1, 1e-20, 1e20, 0])[:, None].repeat(1, 128)
    weights = dequantize_groups(lines).double()
    error = cpu.logits(x, loaded(lines)) - x.double() @ weights.T
    assert (error.abs() <= 1e-6 * x.double().abs() @ weights.abs().T).all()


def test_the_largest_integer_sums_do_not_overflow():
    storage = GroupFormat("int8", size := max(GROUP_SIZES), torch.float32, zero_points=True)
    extremes = torch.tensor([[255], [0]], dtype=torch.uint8)
    lines = GroupedWeights(storage, extremes.repeat(1, size), torch.ones(2, 1), extremes.flip(0))
    signs = torch.tensor([[1.0], [-1.0]])
    products = cpu.logits(signs.repeat(1, size), loaded(lines, torch.bfloat16))
    assert_close(products, 255 * size * signs * signs.T)


@each_format
def test_a_matrix_takes_no_more_memory_than_its_checkpoint(storage):
    tested, baseline = twins(storage, 64, 256)
    stored = baseline.weight, baseline.scales, baseline.zero_points
    assert tested.weight.nbytes == sum(each.nbytes for each in stored if each is not None)


@pytest.mark.parametrize(("dtype", "steps"), [(torch.bfloat16, 64_000), (torch.float32, 4e6)])
def test_an_outlier_blurs_only_its_own_group_and_by_half_a_step(dtype, steps):
    storage = GroupFormat("int4", 128, torch.bfloat16)
    identity = GroupedWeights(storage, 8 + torch.eye(256).byte(), torch.ones(256, 2).bfloat16())
    x = torch.randn(4, 2, 128)
    x[:, 0, 5] = -3000
    error = cpu.logits(x.flatten(1), loaded(identity, dtype)).view_as(x) - x
    assert (error.abs() <= x.abs().amax(2, keepdim=True) / steps).all()


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_an_input_that_is_not_finite_spoils_its_token_and_no_other(value):
    tested, _ = twins(FORMATS["int4"], 40, 256)
    clean = cpu.linear(x := torch.randn(3, 256), tested)
    x[1, 200] = value
    spoiled = cpu.linear(x, tested)
    assert spoiled[1].isnan().all() and torch.equal(spoiled[::2], clean[::2])


def test_threads_load_one_matrix_at_once():
    storage = FORMATS["int4-zero-points"]
    pieces = [random_lines(storage, 3, 512) for _ in range(50)]
    matrices = [cpu.new_grouped((150, 512), torch.float32, DEVICE, False, storage) for _ in "ab"]
    for matrix, threads in zip(matrices, (1, 8), strict=True):
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(cpu.load_grouped, [matrix] * 50, range(0, 150, 3), pieces, [True] * 50))
    assert torch.equal(matrices[0].weight, matrices[1].weight)


@pytest.mark.parametrize("adapted", [False, True])
@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("name", ["int4-reordered", "nvfp4"])
def test_fused_ops(name, gated, adapted):
    matrices = twins(FORMATS[name], 76, 128, biased=True, gated=gated)
    size, changes = 128, {"first_module": 2, "output_sizes": (38, 38)}
    if FORMATS[name].reordered:  # An order may repeat features, and so be longer than the input.
        size, changes["order"] = 101, torch.randint(101, (128,)).int()
    adapters, _ = make_adapters(size, (38, 38), torch.float32)
    batch = SimpleNamespace(token_rows=torch.arange(19).int() % 5)
    (x, residual), norm = torch.randn(2, 19, size), Norm(torch.randn(size), 0.1)
    results = []
    for ops, matrix in zip((cpu, reference), matrices, strict=True):
        lora = ops.plan_lora(batch, integers([0, 1, 2, 3, 4]), adapters) if adapted else None
        op = ops.norm_gated_linear if gated else ops.norm_linear
        results.append(op(x, residual.clone(), norm, replace(matrix, **changes), lora)[0])
    assert_close(*results)


def test_bfloat16_inputs():
    tested, baseline = twins(FORMATS["int4-reordered"], 40, 128)
    x = torch.randn(3, 128).bfloat16()
    for order in tested.order, None:
        got = cpu.linear(x, replace(tested, order=order))
        assert_close(got, reference.linear(x.float(), replace(baseline, order=order)))


@pytest.mark.parametrize("name", ["int4-reordered", "nvfp4", "mxfp4"])
def test_recorded_experts(name):
    stacks = [twins(FORMATS[name], 5, *shape, biased=True) for shape in [(128, 192), (192, 64)]]
    tested, baseline = (Experts(*pair, 2, True) for pair in zip(*stacks, strict=True))
    x, scores, out = torch.empty(40, 192), torch.empty(40, 5), []
    batch = SimpleNamespace(positions=torch.zeros(40))
    replay = cpu.record(lambda _: out.append(cpu.plan_experts(batch, 5)(x, scores, tested)), 40)
    for tokens in 40, 1, 7:
        x.normal_(), scores.normal_()
        replay(tokens)
        expected = reference.plan_experts(batch, 5)(x[:tokens], scores[:tokens], baseline)
        assert_close(out[0][:tokens], expected)


def test_other_matrices_compile_no_grouped_loop(monkeypatch):
    monkeypatch.delattr(tiles, "compile_kernel")
    matrix = cpu.new_linear((8, 8), torch.float32, DEVICE)
    cpu.load_channels(matrix, 0, torch.eye(8))
    assert torch.equal(cpu.linear(x := torch.randn(2, 8), matrix), x)
