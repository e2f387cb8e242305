"""Tests the CPU backend's layer kernels against the reference backend, and its recorded launches.

The CPU's sampling kernels are tested together with Triton's, in the folder above.
"""

import os
import random
import subprocess
import sys

import pytest
import torch

from headrace.kernels import cpu, reference
from headrace.kernels.cpu.layers import operand_dtype
from headrace.kernels.cpu.runtime import launching, target
from headrace.kernels.state import LayerCache, Linear, Norm
from tests.support.paged import paged_step, random_sinks, two_way_step
from tests.support.twins import DEVICE, ON_GPU, TOLERANCES, integers

pytestmark = pytest.mark.skipif(ON_GPU, reason='needs CUDA_VISIBLE_DEVICES="" beside a GPU')
each_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
each_matrix = pytest.mark.parametrize(
    ("dtype", "quantization"),
    [(torch.float32, None), (torch.bfloat16, None), (torch.bfloat16, "int8")],
    ids=str,
)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="module", autouse=True)
def _more_threads_than_cores():
    cpu.use_threads(5)
    yield
    cpu.use_threads(1)


def assert_close(got, expected, dtype):
    assert got.shape == expected.shape
    error = (got.float() - expected).norm(dim=-1) / expected.norm(dim=-1)
    assert error.max() < TOLERANCES[dtype]


def matrices(out_features, in_features, dtype, quantization=None, gated=False):
    """Returns a packed matrix, loaded in two parts, and the float32 matrix that it should equal."""
    weight = (
        torch.randn(out_features, in_features) * torch.rand(out_features, 1) / in_features**0.5
    ).to(dtype)
    packed = cpu.new_linear(weight.shape, dtype, DEVICE, True, quantization)
    for first, channels in ((7, weight[7:]), (0, weight[:7])):
        cpu.load_channels(packed, first, channels, gated)
    weight = weight.float()
    if quantization:
        scales = weight.abs().amax(1, keepdim=True) / 127
        weight = (weight / scales).round() * scales
    return packed, Linear(weight, packed.bias.normal_(std=0.1))


@each_matrix
@pytest.mark.parametrize(
    ("out_features", "in_features"), [(70, 72), (38, 1101), (64, 528), (202, 10)]
)
def test_matmuls(dtype, quantization, out_features, in_features):
    norm_weight = torch.randn(in_features).to(dtype)
    plain, gated = (
        matrices(out_features, in_features, dtype, quantization, each) for each in (False, True)
    )
    for tokens in (*range(1, 10), 19, 300):
        x, residual = torch.randn(2, tokens, in_features).to(dtype)
        assert_close(cpu.linear(x, plain[0]), reference.linear(x.float(), plain[1]), dtype)
        for op, (packed, upcast) in ("norm_linear", plain), ("norm_gated_linear", gated):
            got = getattr(cpu, op)(x, residual, Norm(norm_weight, 0.1), packed)
            reference_result = getattr(reference, op)(
                x.float(), residual.float(), Norm(norm_weight.float(), 0.1), upcast
            )
            for tensor, expected in zip(got, reference_result, strict=True):
                assert_close(tensor, expected, dtype)


@each_matrix
def test_embed_reads_the_packed_table(dtype, quantization):
    (table, upcast), embeddings = (
        matrices(41, 70, dtype, quantization),
        torch.randn(4, 70).to(dtype),
    )
    out = embeddings.clone()
    cpu.embed(integers([40, -1, 0, 31]), table, out)
    expected = torch.stack(
        [upcast.weight[40], embeddings[1].float(), upcast.weight[0], upcast.weight[31]]
    )
    assert torch.equal(out, expected.to(dtype))


def transposed(keys):
    """Returns the keys in the CPU backend's layout, with each block transposed."""
    return keys.mT.contiguous().view(keys.shape)


@each_dtype
@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "window"),
    [
        (4, 2, 16, None),
        (7, 1, 24, 100),
        (2, 2, 128, 7),
        (9, 3, 64, None),
        (5, 1, 6, 1),
        (4, 4, 80, 300),
    ],
)
@pytest.mark.parametrize("has_sinks", [False, True])
def test_attention_over_a_pool_full_of_nan(dtype, heads, kv_heads, head_dim, window, has_sinks):
    rng, sinks = random.Random(0), random_sinks(heads, dtype) if has_sinks else None
    steps = [
        ([1], []),
        ([700, 64, 65, 2], []),
        ([], [(70, 70), (0, 0), (1, 1), (40, 333)]),
        ([rng.randint(1, 400) for _ in range(20)], [(1, 129), (3, 3), (300, 517)]),
    ]
    shape = kv_heads, head_dim, window, dtype
    two_way = [] if has_sinks else [two_way_step(*shape)]
    for batch, table, cache in [*(paged_step(*step, *shape) for step in steps), *two_way]:
        q = 2 * torch.randn(len(batch.positions), heads + 3, head_dim)[:, :heads]
        upcast = LayerCache(cache.keys.float(), cache.values.float())
        expected = reference.plan_attention(batch, table, window, heads, upcast)(q, upcast, sinks)
        cache = LayerCache(transposed(cache.keys), cache.values)
        got = cpu.plan_attention(batch, table, window, heads, cache)(q, cache, sinks)
        assert got.dtype == operand_dtype(dtype)
        by_head = (tokens := int(batch.slot_ends[-1]), heads, -1)
        assert_close(got[:tokens].view(by_head), expected[:tokens].view(by_head), got.dtype)


@each_dtype
@pytest.mark.parametrize("normed", [False, True])
@pytest.mark.parametrize(("heads", "kv_heads", "head_dim"), [(8, 2, 128), (7, 1, 24), (3, 3, 6)])
def test_rope_and_store(dtype, normed, heads, kv_heads, head_dim):
    batch, table, cache = paged_step([33], [(18, 23)], kv_heads, head_dim, None, dtype)
    qkv = torch.randn(len(batch.positions), (heads + 2 * kv_heads) * head_dim)
    norm_weights, cos_sin = torch.randn(2, head_dim).to(dtype), torch.randn(60, head_dim)
    results = []
    for ops, kind in ((reference, torch.float32), (cpu, dtype)):
        norms = (
            tuple(Norm(norm_weight.to(kind), 0.1) for norm_weight in norm_weights)
            if normed
            else None
        )
        pools = torch.ones(2, *cache.keys.shape, dtype=kind)
        q = ops.rope_and_store(qkv.clone(), norms, cos_sin, batch, table, LayerCache(*pools))
        results.append(
            (q, (transposed(pools[0]) if ops is reference else pools[0])[1:], pools[1, 1:])
        )
    for expected, got in zip(*results, strict=True):
        assert_close(got, expected, got.dtype)


def test_a_recording_replays_every_size_as_eager_ops_run_and_reuses_its_buffers():
    layers = [(matrices(192, 64, torch.float32, gated=True)[0], matrices(64, 96, torch.float32)[0])]
    norm, hidden, buffers = Norm(torch.ones(64), 0.1), torch.empty(150, 64), set()

    def forward(tokens):
        x, residual = torch.zeros(tokens, 64), hidden[:tokens]
        for gate_up, down in layers * 12:
            x, residual = cpu.norm_gated_linear(x, residual, norm, gate_up)
            x = cpu.linear(x, down)
            buffers.add(x.data_ptr())
        cpu.add_rms_norm(x, residual, norm, hidden[:tokens])

    replay, rng = launching.record(forward, 150), random.Random(0)
    assert len(buffers) <= 4
    for _ in range(300):
        tokens = rng.choice([1, 2, 9, rng.randint(1, 150)])
        start = torch.randn(150, 64)
        outcomes = []
        for run in (forward, replay):
            hidden.copy_(start)
            run(tokens)
            outcomes.append(hidden.clone())
        assert torch.equal(*outcomes)


AVX2 = "+avx2,+avx,+fma,+bmi,+bmi2,+sse4.2,+popcnt"
TARGETS = {
    "AVX-512": ("skylake-avx512", f"+avx512f,+avx512bw,+avx512dq,+avx512vl,{AVX2}"),
    "AVX2": ("haswell", AVX2),
    "portable vector code": ("generic", ""),
}


@pytest.mark.parametrize("name", TARGETS)
def test_another_target(name):
    """Runs some of this folder's tests in a process that compiles for an older instruction set."""
    cpu_name, features = TARGETS[name]
    if name == target.NAME:
        pytest.skip("the other tests run on this one")
    if not target.X86 or not set(filter(None, features.split(","))) <= set(target.FEATURES):
        pytest.skip(f"this CPU cannot run {name}")
    environment = os.environ | {"NUMBA_CPU_NAME": cpu_name, "NUMBA_CPU_FEATURES": features}
    grouped = "test_products and (int4-zero-points or nvfp4)"
    arguments = [__file__, __file__.replace("test_layers", "test_grouped"), "-q", "-k"]
    arguments.append(f"((matmuls or attention or rope) and bfloat16) or ({grouped})")
    code = (
        "import sys, pytest; from headrace.kernels.cpu.runtime import target; "
        f"assert target.NAME == {name!r}; sys.exit(pytest.main({arguments}))"
    )
    done = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True)
    assert done.returncode == 0, (done.stdout + done.stderr).decode()
