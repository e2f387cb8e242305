"""Checks each backend's ops for encoders against the reference's."""

from itertools import accumulate

import pytest
import torch

from headrace.kernels.cuda import invariant
from headrace.kernels.cuda.encoder.picture import attend_picture
from headrace.kernels.cuda.launching import gpu
from headrace.kernels.state import Batch, LayerNorm, SlotOrder
from tests.support.twins import DEVICE, ON_GPU, assert_close, cpu, cuda, integers, randn, reference

HALF = torch.bfloat16 if ON_GPU else torch.float16
BACKENDS = [(cuda, HALF), (cuda, torch.float32)] + ([] if ON_GPU else [(cpu, torch.float32)])


def each_of(backends):
    return pytest.mark.parametrize(
        ("ops", "dtype"), backends, ids=lambda each: getattr(each, "__name__", str(each))
    )


def packed(lengths, padding):
    """Returns a batch of whole texts, and then some padding tokens and one empty slot."""
    slots = [slot for slot, length in enumerate(lengths) for _ in range(length)] + [0] * padding
    positions = [position for length in lengths for position in range(length)] + [0] * padding
    lengths = [*lengths, 0]
    order = SlotOrder(integers([0] * len(lengths)), integers(lengths), integers([0]))
    ends = integers(list(accumulate(lengths)))
    return Batch(order, True, ends, integers(slots), integers(positions), integers(slots))


@each_of(BACKENDS)
@pytest.mark.parametrize(("head_dim", "reach"), [(64, None), (26, 0), (32, 37)])
def test_a_text_attends_both_ways_and_only_to_itself(ops, dtype, head_dim, reach):
    lengths, heads = [1, 131, 6, 64, 2] + ([300] if ops is cpu or ON_GPU else []), 2
    batch, count = packed(lengths, padding=3), sum(lengths)
    qkv = randn(count + 3, 3, heads, head_dim, dtype=dtype)
    poisoned = [*range(132, 138), *range(count, count + 3)]  # The third text, and the padding.
    qkv[poisoned] = torch.nan
    got, expected = (
        each.plan_two_way(batch, head_dim, dtype)(*qkv.unbind(1), reach)
        for each in (ops, reference)
    )
    kept = [token for token in range(count) if token not in poisoned]
    assert_close(got[kept], expected[kept])


@pytest.mark.skipif(not gpu().is_hopper, reason="the kernel runs only on a Hopper GPU")
@pytest.mark.parametrize(
    ("head_dim", "patches"), [(72, 4), (72, 128), (72, 204), (72, 1540), (64, 140), (64, 768)]
)
def test_every_patch_of_a_picture_attends_to_all(head_dim, patches):
    qkv = randn(patches + 1, 3, 2, head_dim, dtype=HALF)
    qkv[-1] = torch.nan  # This lies beyond the picture.
    attend = reference.plan_two_way(packed([patches], padding=0), head_dim, HALF)
    expected = attend(*qkv[:-1].unbind(1), None)
    assert_close(attend_picture(qkv[:-1].flatten(1), head_dim), expected)


def test_a_program_takes_several_tiles_if_there_are_many_short_texts():
    batch, qkv = packed([2] * 75, padding=0), randn(150, 3, 1, 16, dtype=HALF)
    got, expected = (
        ops.plan_two_way(batch, 16, HALF)(*qkv.unbind(1), None) for ops in (cuda, reference)
    )
    assert_close(got, expected)


@each_of(BACKENDS)
@pytest.mark.parametrize(
    ("has_residual", "keep_sum"), [(False, False), (True, False), (True, True)]
)
def test_add_layer_norm(ops, dtype, has_residual, keep_sum):
    x, residual = randn(9, 72, dtype=dtype) + 2, randn(9, 72, dtype=dtype) if has_residual else None
    norm = LayerNorm(randn(72), randn(72), 0.1, dtype)
    expected = reference.add_layer_norm(x, residual, norm, keep_sum)
    for got, wanted in zip(ops.add_layer_norm(x, residual, norm, keep_sum), expected, strict=True):
        assert_close(got, wanted)
    if ops is cuda:
        halves = torch.stack([x.float() / 4, x.float() * 3 / 4])
        assert_close(ops.add_layer_norm(halves, residual, norm, keep_sum)[0], expected[0])


@each_of([*BACKENDS, (invariant, HALF)])
@pytest.mark.parametrize("activation", ["identity", "gelu", "geglu"])
@pytest.mark.parametrize("tokens", [3, 130])
def test_activated_linear(ops, dtype, activation, tokens):
    # With so few channels and so many features, the Triton matmul of few tokens is split.
    weight, bias = randn(40, 1024, dtype=dtype) / 16, randn(40, dtype=dtype)
    x, results = randn(tokens, 1024, dtype=dtype), []
    for each in (ops, reference):
        linear = each.new_linear((40, 1024), dtype, DEVICE, biased=True)
        each.load_channels(linear, 0, weight)
        linear.bias.copy_(bias)
        results.append(each.activated_linear(x, linear, activation))
    assert_close(*results)


@each_of([(cuda, HALF), (cuda, torch.float32), (invariant, HALF)])
def test_gelu_is_exact_in_float32_and_in_deterministic_mode(ops, dtype, monkeypatch):
    tanh_calls = []
    monkeypatch.setattr(torch, "_addmm_activation", lambda *args, **_: tanh_calls.append(args))
    linear = ops.new_linear((16, 64), dtype, DEVICE, biased=True)
    ops.load_channels(linear, 0, randn(16, 64, dtype=dtype))
    ops.activated_linear(randn(130, 64, dtype=dtype), linear, "gelu")
    assert bool(tanh_calls) == (ops is cuda and dtype == HALF)
