"""Checks each backend's latent attention, and the ops around it, against the reference's."""

from dataclasses import replace

import pytest
import torch
import triton.language as tl

from headrace.config.limits import BLOCK_SIZE
from headrace.kernels.cuda import invariant
from headrace.kernels.cuda.attention import decode, one_token
from headrace.kernels.state import (
    FP8,
    LORA_UNIT,
    LatentWeights,
    LayerCache,
    LoraWeights,
    Norm,
    RowAdapters,
)
from tests.support.paged import latent_step, paged_step
from tests.support.twins import DEVICE, ON_GPU, assert_close, cpu, cuda, integers, randn, reference

HALF = torch.bfloat16 if ON_GPU else torch.float16
# Each is a backend, the model's type and the cache's.
BACKENDS = [(cuda, HALF, HALF), (cuda, HALF, FP8)]
if not ON_GPU:
    BACKENDS += [(cuda, torch.float32, torch.float32), (cpu, torch.float32, torch.float32)]
each_backend = pytest.mark.parametrize(
    ("ops", "dtype", "cache_dtype"), BACKENDS, ids=lambda each: getattr(each, "__name__", str(each))
)
# Heads, the latent vector's size and the rotary key's. On a GPU they are GLM-4.7-Flash's.
HEADS, RANK, ROPE_DIM = (20, 512, 64) if ON_GPU else (6, 24, 8)


def converted(cache, dtype):
    keys = cache.keys.to(dtype)
    return LayerCache(keys, keys[..., :RANK])


def attend(ops, batch, table, cache, q):
    out = ops.plan_attention(batch, table, None, q.shape[1], cache)(q, cache)
    return out[: int(batch.slot_ends[-1])].unflatten(1, (q.shape[1], -1))


def compare_attention(ops, heads, dtype, batch, table, cache):
    q = 2 * randn(len(batch.positions), heads, RANK + ROPE_DIM, dtype=dtype)
    expected = attend(reference, batch, table, converted(cache, torch.float32), q.float())
    assert_close(attend(ops, batch, table, cache, q), expected)


@each_backend
def test_attention_over_a_cache_full_of_nan(ops, dtype, cache_dtype):
    torch.manual_seed(0)
    steps = [(HEADS, [150, 64, 65, 1], [(9, 9), (0, 0), (3, 66)])]
    if cache_dtype != FP8:  # With this many heads, one token's queries take several tiles.
        steps.append((128 if ON_GPU else 66, [20], [(2, 3)]))
    if ON_GPU:
        steps.append((HEADS, [9000, 8000, 17, 3001], [(900, 3000), (2, 2)]))
    for heads, decodes, prefills in steps:
        batch, table, cache = latent_step(decodes, prefills, RANK, ROPE_DIM, dtype)
        compare_attention(ops, heads, dtype, batch, table, converted(cache, cache_dtype))


def test_attention_over_a_shared_prefix():
    torch.manual_seed(0)
    batch, table, cache = latent_step([340, 330, 5, 321, 400], [], RANK, ROPE_DIM, HALF)
    first, second, _, *others = batch.order.rows[:5].tolist()
    table[[second, *others], : 320 // BLOCK_SIZE] = table[first, : 320 // BLOCK_SIZE].clone()
    compare_attention(cuda, HEADS, HALF, batch, table, cache)


@pytest.mark.skipif(ON_GPU, reason="on Hopper, the test above has these tiles")
def test_the_cascade_pass_may_have_longer_tiles_than_a_decode(monkeypatch):
    torch.manual_seed(0)
    hopper = replace(decode.gpu(), is_hopper=True)
    monkeypatch.setattr(decode, "gpu", lambda: hopper)
    heads, shared_blocks = 20, 19  # The shared blocks end within a tile of the cascade pass.
    batch, table, cache = latent_step([340, 305, 5, 321, 400], [], RANK, ROPE_DIM, HALF)
    own, shared = decode.choose_tiling(cache, heads), decode.choose_cascade_tiling(cache, heads)
    assert own.block_n < shared.block_n
    first, second, _, *others = batch.order.rows[:5].tolist()
    table[[second, *others], :shared_blocks] = table[first, :shared_blocks].clone()
    compare_attention(cuda, heads, HALF, batch, table, cache)


@pytest.mark.parametrize("ops", [invariant] if ON_GPU else [invariant, cpu])
def test_a_decode_has_the_bits_of_a_prefill_in_deterministic_mode(ops):
    torch.manual_seed(0)
    dtype = torch.float32 if ops is cpu else HALF
    batch, table, cache = latent_step([126], [(9, 131)], RANK, ROPE_DIM, dtype)
    decode_row, prefill_row = batch.order.rows[:2].tolist()
    table[decode_row] = table[prefill_row]
    q = randn(len(batch.positions), HEADS, RANK + ROPE_DIM, dtype=dtype)
    q[0] = q[4]
    assert batch.positions[0] == batch.positions[4]
    out = attend(ops, batch, table, cache, q)
    if ON_GPU or ops is cpu:  # In the interpreter, a matmul rounds by the column.
        assert torch.equal(out[0], out[4])
    compare_attention(ops, HEADS, dtype, batch, table, cache)


@each_backend
def test_storing_latents(ops, dtype, cache_dtype):
    if cache_dtype == FP8 and not ON_GPU:
        pytest.skip("the interpreter rounds to FP8 wrongly just below a power of two")
    torch.manual_seed(0)
    batch, table, cache = latent_step([17], [(5, 34)], RANK, ROPE_DIM, dtype)
    args = randn(len(batch.positions), RANK + ROPE_DIM), Norm(randn(RANK, dtype=dtype), 1e-6)
    args += randn(34, ROPE_DIM), batch, table
    got, expected = (
        converted(LayerCache(cache.keys.nan_to_num(1), None), cache_dtype) for _ in "ab"
    )
    ops.store_latents(*args, got)
    reference.store_latents(*args, expected)
    # Block 0 takes the padding. FP8 may round a number the other way.
    got, expected = (each.keys[1:].to(dtype) for each in (got, expected))
    torch.testing.assert_close(got, expected, rtol=0.13 if cache_dtype == FP8 else 2e-2, atol=2e-2)


def random_adapters(dtype, sizes):
    """Returns adapters of ranks 3 and 20, on modules 1 and 2 with these `out_features`."""
    table, start = torch.zeros(3, 3, 3, dtype=torch.int32), 0
    for lora_index, rank in (1, 3), (2, 20):
        for module, size in enumerate(sizes, 1):
            b_start = start + -(-rank * RANK // LORA_UNIT)
            table[lora_index, module] = torch.tensor([rank, start, b_start])
            start = b_start + -(-rank * size // LORA_UNIT)
    weights = randn(2, start * LORA_UNIT, dtype=dtype) / 4
    return RowAdapters(integers([0, 2, 0, 1]), LoraWeights(weights, table.to(DEVICE), 20))


@pytest.mark.parametrize(("ops", "dtype"), [each[:2] for each in BACKENDS if each[2] != FP8])
@pytest.mark.parametrize(("tokens", "adapted"), [(3, True), (140, False)])
def test_absorbing_queries_and_expanding_values(ops, dtype, tokens, adapted):
    torch.manual_seed(0)
    heads, nope_dim, value_dim = (20, 192, 256) if ON_GPU else (2, 40, 36)
    batch, _, _ = latent_step([17, 4], [(tokens, 150)], RANK, ROPE_DIM, dtype)
    keys, values = (randn(heads, size, RANK, dtype=dtype) for size in (nope_dim, value_dim))
    weights, cos_sin = LatentWeights(keys, values, 1.7, first_module=1), randn(150, ROPE_DIM)
    upcast = replace(weights, keys=keys.float(), values=values.float())
    lora = upcast_lora = None
    if adapted:
        lora = random_adapters(dtype, (heads * nope_dim, heads * value_dim))
        upcast_lora = lora._replace(
            adapters=replace(lora.adapters, weights=lora.adapters.weights.float())
        )
    q = randn(len(batch.positions), heads * (nope_dim + ROPE_DIM), dtype=dtype)
    assert_close(
        ops.absorb_queries(q, weights, cos_sin, batch, lora),
        reference.absorb_queries(q.float(), upcast, cos_sin, batch, upcast_lora),
    )
    x = randn(len(batch.positions), heads * RANK, dtype=dtype)
    assert_close(
        ops.expand_values(x, weights, batch, lora),
        reference.expand_values(x.float(), upcast, batch, upcast_lora),
    )


@pytest.mark.parametrize(("dtype", "cache_dtype"), [b[1:] for b in BACKENDS if b[0] is cuda])
def test_the_fused_kernels_for_one_token(dtype, cache_dtype, monkeypatch):
    torch.manual_seed(0)
    nope_dim, value_dim = (192, 256) if ON_GPU else (40, 36)
    steps = [(HEADS, 1), (HEADS, 65), (HEADS, 20011), (128, 900)]
    if not ON_GPU:  # The interpreter's GPU is so small that one iteration would merge all splits.
        monkeypatch.setattr(one_token, "_MERGED_SPLITS", tl.constexpr(2))
        steps = [(2, 1), (2, 330), *[(17, 20)] * (dtype == torch.float32)]
    for heads, length in steps:
        batch, table, cache = paged_step([length], [], 1, RANK + ROPE_DIM, None, dtype, padding=0)
        cache.keys[table[1, (length - 1) // BLOCK_SIZE], :, (length - 1) % BLOCK_SIZE] = torch.nan
        cache = converted(cache, cache_dtype)
        keys, values = (randn(heads, size, RANK, dtype=dtype) for size in (nope_dim, value_dim))
        weights = LatentWeights(keys / nope_dim**0.5, values, 1.7)
        upcast = replace(weights, keys=weights.keys.float(), values=values.float())
        q, cos_sin = randn(1, heads * (nope_dim + ROPE_DIM), dtype=dtype), randn(length, ROPE_DIM)
        kv, norm = randn(1, RANK + ROPE_DIM), Norm(randn(RANK, dtype=dtype), 1e-6)

        wanted = converted(LayerCache(cache.keys.clone(), None), torch.float32)
        reference.store_latents(kv, norm, cos_sin, batch, table, wanted)
        got = cuda.attend_one_latent(q, kv, norm, weights, cos_sin, batch, table, cache)
        stored = converted(cache, torch.float32)
        if cache_dtype != FP8 or ON_GPU:  # The interpreter rounds to FP8 wrongly.
            tolerance = {"rtol": 0.13 if cache_dtype == FP8 else 0.01, "atol": 0.01}
            torch.testing.assert_close(stored.keys, wanted.keys, equal_nan=True, **tolerance)
        q = reference.absorb_queries(q.float(), upcast, cos_sin, batch)
        x = attend(reference, batch, table, stored, q).flatten(1)
        expected = reference.expand_values(x, upcast, batch)
        assert_close(got.view(heads, -1), expected.view(heads, -1))
