"""Tests that each file format's matrices reach the kernels' layout with every weight unchanged."""

import pytest
import torch

from headrace import StartupError
from headrace.checkpoint.model_config import read_model_config
from headrace.checkpoint.sharding import WHOLE, Shard
from headrace.kernels.reference.matrices import dense
from headrace.worker.loading import copying
from headrace.worker.loading.slices import WeightSlice
from headrace.worker.loading.weights import Weights
from tests.support.checkpoints import short_vocab_checkpoint
from tests.support.oracle import DEVICE
from tests.support.quantized import (
    FORMATS,
    save_copy,
    write_awq,
    write_gptq,
    write_mxfp4,
    write_nvfp4,
    write_packed,
)
from tests.support.twins import cuda, reference

SHAPE = 264, 384  # The channels fill two pieces of 128, and start a third.
GROUPED = [name for name in FORMATS if name != "static-fp8"]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return short_vocab_checkpoint(tmp_path_factory.mktemp("base"))


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setitem(copying._WEIGHTS_AT_ONCE, DEVICE, 1)


@pytest.fixture
def store(base, tmp_path):
    """Saves a random matrix for each writer. Returns the folder's `Weights`, and their values."""

    def save(settings, edit=None, rounding=None, ops=reference, dtype=torch.float32, **writers):
        torch.manual_seed(0)
        tensors, values = {}, {}
        for index, (module, write) in enumerate(writers.items()):
            written, values[module] = write(torch.randn(SHAPE) * 3**index)
            tensors |= {f"{module}.{suffix}": each for suffix, each in written.items()}
        tensors |= edit(tensors) if edit else {}
        tensors = {name: each for name, each in tensors.items() if each is not None}
        model = read_model_config(save_copy(base, tmp_path, tensors, quantization_config=settings))
        device = torch.device(DEVICE)
        return Weights(Shard(model), ops, device, dtype, rounding), values

    return save


def load(weights):
    weights.checkpoint.check()
    with weights.checkpoint.loading(quiet=True):
        pass


def assert_holds(linear, expected):
    identity = torch.eye(expected.shape[1], device=DEVICE)
    torch.testing.assert_close(
        reference.logits(identity, linear).T.cpu(), expected, rtol=1e-6, atol=0
    )


def fuse(weights, values, rows=WHOLE, columns=WHOLE):
    """Returns a fused matrix of all the stored ones, and the weights that it should get."""
    linear = weights.linear(*(WeightSlice(module, SHAPE, rows, columns) for module in values))
    return linear, torch.cat([each[rows][:, columns] for each in values.values()])


@pytest.mark.parametrize("name", FORMATS)
def test_any_slice_of_a_fused_matrix_has_the_stored_weights(name, store):
    write, settings = FORMATS[name]
    weights, values = store(settings, q=write, k=write)
    shuffled = torch.randperm(SHAPE[0])[:150]
    slices = [(), (slice(13, 259),), (slice(3, None, 2),), (shuffled,)]
    slices += [(WHOLE, slice(192, 384)), (shuffled, slice(96, 192))]
    whole_groups = [fuse(weights, values, *each) for each in slices]
    assert bool(weights.dequantized) == (name not in GROUPED)
    odd = fuse(weights, values, WHOLE, slice(5, 105))
    load(weights)
    for linear, expected in *whole_groups, odd:
        assert_holds(linear, expected)
    if name in GROUPED:
        bits = 8 if "8" in name else 4
        assert whole_groups[0][0].weight.nbytes == 2 * SHAPE[0] * SHAPE[1] * bits // 8


@pytest.mark.parametrize("desc_act", [True, False])
def test_a_group_index_of_zeros_means_the_plain_order(desc_act, store):
    write, settings = FORMATS["gptq"]
    unused = {"q.g_idx": torch.zeros(SHAPE[1], dtype=torch.int32)}
    weights, values = store(settings | {"desc_act": desc_act}, lambda _: unused, q=write)
    linear, expected = fuse(weights, values)
    load(weights)
    assert_holds(linear, expected)


def test_a_last_group_may_be_short(store):
    settings = FORMATS["gptq"][1] | {"group_size": 256}
    weights, values = store(settings, q=lambda weight: write_gptq(weight, group_size=256))
    linear, expected = fuse(weights, values)
    load(weights)
    assert linear.format.group_size == 128
    assert_holds(linear, expected)


@pytest.mark.parametrize(
    ("other", "codes"),
    [
        (lambda weight: write_packed(weight, group_size=128), "int4"),
        (lambda weight: write_packed(weight, bits=8), "int8"),
        (lambda weight: write_packed(weight, bits=8, symmetric=False), "int8"),
        (write_awq, "int4"),
        (lambda weight: write_packed(weight, shuffled=True), None),
        (write_nvfp4, None),
        (lambda weight: ({"weight": weight}, weight), None),
    ],
    ids=["larger groups", "8 bits", "zero points", "other scales", "order", "fp4", "unquantized"],
)
def test_the_parts_of_a_fused_matrix_may_differ(other, codes, store):
    settings = FORMATS["gptq"][1] | {"dynamic": {"q": {"group_size": 32}}}
    weights, values = store(settings, q=write_packed, k=other)
    linear, expected = fuse(weights, values)
    load(weights)
    assert_holds(linear, expected)
    assert (linear.format and linear.format.codes) == codes
    assert weights.dequantized == ([] if codes else ["q"])


@pytest.mark.parametrize("name", ["gptq-desc-act", "awq", "nvfp4"])
def test_the_gpu_backend_packs_several_experts_at_once_as_it_packs_each(name, store, monkeypatch):
    write, settings = FORMATS[name]
    weights, values = store(settings, ops=cuda, dtype=torch.bfloat16, a=write, b=write, c=write)
    stacks = []
    experts = [(WeightSlice(each, SHAPE, slice(9)), WeightSlice(each, SHAPE)) for each in values]
    for count in (0, 2):
        monkeypatch.setitem(copying._STACKED_AT_ONCE, DEVICE, count * (9 + SHAPE[0]) * SHAPE[1])
        stacks.append(weights.linear_stack(experts))
    load(weights)
    for field, expected in vars(stacks[0]).items():
        if isinstance(expected, torch.Tensor):
            assert getattr(stacks[1], field).equal(expected), field


def test_each_expert_has_its_own_activation_order(store):
    write, settings = FORMATS["gptq-desc-act"]
    weights, values = store(settings, first=write, second=write_gptq)
    columns = slice(192, 384)
    stack = weights.linear_stack([(WeightSlice(name, SHAPE, WHOLE, columns),) for name in values])
    load(weights)
    assert stack.format.reordered
    for index, expected in enumerate(values.values()):
        assert_holds(stack.member(index), expected[:, columns])


@pytest.mark.parametrize("quantized", [True, False])
def test_a_stack_of_experts_may_interleave_gate_and_up(quantized, store):
    experts, bias = [write_mxfp4(torch.randn(SHAPE)) for _ in range(3)], torch.randn(3, SHAPE[0])
    values = torch.stack([each for _, each in experts])
    tensors = {"w": values.mT}
    if quantized:
        codes = torch.stack([each["weight_packed"] for each, _ in experts])
        scales = torch.stack([each["weight_scale"] for each, _ in experts])
        tensors = {"w_blocks": codes.unflatten(2, (-1, 16)), "w_scales": scales}
    weights, _ = store({"quant_method": "mxfp4"}, lambda _: tensors | {"w_bias": bias})
    halves = slice(100, 264, 2), slice(101, 264, 2)
    stack = weights.linear_stack(
        [
            tuple(WeightSlice("w", SHAPE, half, WHOLE, (index, 3), True) for half in halves)
            for index in range(3)
        ],
        biased=True,
    )
    load(weights)
    assert bool(stack.grouped) == quantized
    assert stack.bias.cpu().equal(torch.cat([bias[:, half] for half in halves], 1))
    for index, expert in enumerate(values):
        assert_holds(stack.member(index), torch.cat([expert[half] for half in halves]))


@pytest.mark.parametrize("name", ["unquantized", "static-fp8", "w8a16", "nvfp4"])
def test_the_int4_flag_rounds_whatever_has_more_bits(name, store):
    write, settings = FORMATS.get(name, (lambda weight: ({"weight": weight}, weight), None))

    def with_zeros(weight):
        weight[5, :32] = 0
        return write(weight)

    weights, values = store(settings, rounding="int4", q=with_zeros, k=write)
    linear, stored = fuse(weights, values)
    load(weights)
    assert linear.format.bits == 4
    if name == "nvfp4":
        return assert_holds(linear, stored)
    held = dense(linear, torch.float32).cpu()
    assert not held[5, :32].any()
    # Sixteen even steps leave an error of under 9% on normally distributed weights.
    assert (held - stored).norm() < 0.087 * stored.norm()
    assert ((held - stored).norm(dim=1) < 0.11 * stored.norm(dim=1)).all()


@pytest.mark.parametrize(
    ("name", "edit", "message"),
    [
        ("w4a16", lambda t: {"q.weight_scale": None}, "missing tensors: q.weight_scale"),
        ("w4a16", lambda t: {"q.weight_packed": t["q.weight_packed"][:, :36]}, r"\[264, 36\]"),
        ("w4a16", lambda t: {"q.weight_scale": torch.ones(264, 6)}, "q has 6 scales"),
        ("w4a16-actorder", lambda t: {"q.weight_g_idx": t["q.weight_g_idx"] + 1}, "no scale"),
        ("awq", lambda t: {"q.qzeros": None}, "missing tensors: q.qzeros"),
        ("awq", lambda t: {"q.pre_quant_scale": torch.ones(384)}, "unexpected.*pre_quant_scale"),
        ("gptq", lambda t: {"q.g_idx": t["q.g_idx"].flip(0)}, "desc_act is false"),
        ("gptq", lambda t: {"q.bias": torch.ones(264)}, "q.bias is not zero"),
        ("nvfp4", lambda t: {"q.weight_global_scale": None}, "missing.*weight_global_scale"),
        ("nvfp4", lambda t: {"q.weight_scale": t["q.weight_scale"].float()}, "scale is F32"),
    ],
)
def test_a_wrong_tensor_is_named(name, edit, message, store):
    write, settings = FORMATS[name]
    weights, values = store(settings, edit, q=write)
    with pytest.raises(StartupError, match=message):
        fuse(weights, values)
        load(weights)
