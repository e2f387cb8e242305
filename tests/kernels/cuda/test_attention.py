"""Checks the Triton attention and RoPE kernels against the reference backend."""

import random
from dataclasses import replace

import pytest
import torch

from headrace.config.limits import BLOCK_SIZE
from headrace.kernels.state import LayerCache, Norm, QueryScale
from tests.support.paged import paged_step, random_sinks, two_way_step
from tests.support.twins import (
    DEVICE,
    ON_GPU,
    assert_close,
    cuda,
    each_dtype,
    integers,
    randn,
    reference,
)

invariant = pytest.importorskip("headrace.kernels.cuda.invariant")
find_cascade_groups = cuda.attention.shared_prefix.find_cascade_groups

# Heads, KV heads, head size and window.
MODELS = [(4, 2, 16, None), (7, 1, 24, 100), (2, 2, 128, 7)]
WITH_SINKS = [(6, 2, 16, None)]
if ON_GPU:
    MODELS += [(32, 8, 128, None), (9, 3, 64, None), (28, 4, 128, 300), (8, 2, 256, None)]
    MODELS += [(8, 1, 512, None)]
    WITH_SINKS += [(64, 8, 64, None), (64, 8, 64, 128), (9, 3, 64, None)]


def each_model(models, with_sinks):
    cases = [(*model, False) for model in models] + [(*model, True) for model in with_sinks]
    return pytest.mark.parametrize(("heads", "kv_heads", "head_dim", "window", "has_sinks"), cases)


def compare_attention(heads, window, batch, table, cache, q, has_sinks=False):
    """Asserts that each head of each real token matches the reference in float32."""
    sinks = random_sinks(heads, q.dtype) if has_sinks else None
    tokens = int(batch.slot_ends[-1])
    upcast = LayerCache(cache.keys.float(), cache.values.float())
    expected = reference.plan_attention(batch, table, window, heads, upcast)(
        q.float(), upcast, sinks
    )
    got = cuda.plan_attention(batch, table, window, heads, cache)(q, cache, sinks)
    by_head = (tokens, heads, -1)
    assert_close(got[:tokens].reshape(by_head), expected[:tokens].reshape(by_head))


@each_dtype
@each_model(MODELS, WITH_SINKS)
def test_attention_over_a_cache_full_of_nan(dtype, heads, kv_heads, head_dim, window, has_sinks):
    torch.manual_seed(0)
    rng = random.Random(0)
    # A step is the decodes' sequence lengths, and each prefill's query and sequence lengths.
    steps = [
        ([1], []),
        ([700, 64, 65, 2], []),
        ([], [(70, 70), (0, 0), (1, 1), (40, 333)]),
        ([17, 400], [(1, 129), (3, 3)]),
    ]
    if ON_GPU:
        steps.append(([rng.randint(1, 1500) for _ in range(200)], [(900, 3000), (2, 2)]))
        steps.append(([20000], [(query_len, query_len + 9) for query_len in range(1, 60)]))
    for decodes, prefills in steps:
        batch, table, cache = paged_step(decodes, prefills, kv_heads, head_dim, window, dtype)
        q = randn(len(batch.positions), heads + 3, head_dim, dtype=dtype)[:, :heads]
        compare_attention(heads, window, batch, table, cache, 2 * q, has_sinks)


@each_dtype
@each_model(MODELS, WITH_SINKS)
def test_attention_over_shared_prefixes(dtype, heads, kv_heads, head_dim, window, has_sinks):
    torch.manual_seed(0)
    sharers, longest = (70, 9000) if ON_GPU else (10, 1100)
    decodes = [longest, longest - 30, 300, 290, 5, 600, 640, 700, *range(330, 330 + sharers)]
    batch, table, cache = paged_step(decodes, [(5, 400)], kv_heads, head_dim, None, dtype)
    rows = batch.order.rows.tolist()
    # Slots 0 and 1 share a long prefix. Slot 2, the slots from 8 on and the prefill share a short
    # one. Slots 3, 4 and 7 share nothing, and slots 5 and 6 agree only from their fourth block on.
    shared_blocks = {1: longest // BLOCK_SIZE - 3, 2: 17} | dict.fromkeys(
        range(8, len(decodes) + 1), 20
    )
    for slot, blocks in shared_blocks.items():
        table[rows[slot], :blocks] = table[rows[0], :blocks]
    table[rows[6], 3:35] = table[rows[5], 3:35]
    q = 2 * randn(len(batch.positions), heads, head_dim, dtype=dtype)
    compare_attention(heads, window, batch, table, cache, q, has_sinks)

    groups = find_cascade_groups(batch.order, batch.positions, table, group_size=4, block_n=16)
    long_prefix = shared_blocks[1] * BLOCK_SIZE
    prefix_lens = [long_prefix, long_prefix, 272, 0, 0, 0, 0, 0] + [272] * sharers + [0]
    assert groups.prefix_lens[: len(prefix_lens)].tolist() == prefix_lens
    assert groups.members[[0, 2, 11]].tolist() == [[0, 1, -1, -1], [2, 8, 9, 10], [11, 12, 13, 14]]


@pytest.mark.skipif(not ON_GPU, reason="the Hopper kernel cannot run in the interpreter")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(("heads", "kv_heads", "head_dim"), [(8, 2, 128), (6, 1, 256), (9, 3, 64)])
@pytest.mark.parametrize("has_sinks", [False, True])
def test_short_prefills_after_long_contexts(dtype, heads, kv_heads, head_dim, has_sinks):
    torch.manual_seed(0)
    steps = [
        ([900], [(13, 27001)]),
        ([], [(333, 9111), (70, 70), (1, 1025), (45, 1030), (200, 2100)]),
        ([3], [(2500, 5003)]),
    ]
    for decodes, prefills in steps:
        batch, table, cache = paged_step(decodes, prefills, kv_heads, head_dim, None, dtype)
        q = 2 * randn(len(batch.positions), heads, head_dim, dtype=dtype)
        compare_attention(heads, None, batch, table, cache, q, has_sinks)


@each_dtype
@each_model([*MODELS[:2], *MODELS[3:]], [])
def test_two_way_attention(dtype, heads, kv_heads, head_dim, window, has_sinks):
    torch.manual_seed(0)
    batch, table, cache = two_way_step(kv_heads, head_dim, window, dtype)
    q = 2 * randn(len(batch.positions), heads, head_dim, dtype=dtype)
    compare_attention(heads, window, batch, table, cache, q)


def test_two_way_tiles_can_be_redone_after_a_causal_kernel(monkeypatch):
    """The interpreter cannot run the Hopper kernel, so causal attention stands in for it."""
    torch.manual_seed(0)
    batch, table, cache = two_way_step(1, 16, None, torch.float32)
    causal = reference.plan_attention(replace(batch, lookahead=None), table, None, 2, cache)
    hopper = cuda.attention.hopper
    monkeypatch.setattr(hopper.kernel, "supports", lambda *_: True)
    monkeypatch.setattr(hopper.work, "plan_items", lambda *_: "a plan")
    monkeypatch.setattr(
        hopper.kernel, "attend", lambda q, kv, out, *_: out.copy_(causal(q, kv).view_as(out))
    )
    compare_attention(2, None, batch, table, cache, 2 * randn(len(batch.positions), 2, 16))


def test_more_prefills_than_the_grid_has_room_for():
    batch, table, cache = paged_step([], [(2, 5)] * 40, 1, 16, None, torch.float32)
    compare_attention(1, None, batch, table, cache, randn(len(batch.positions), 1, 16))


@each_dtype
@pytest.mark.parametrize("normed", [False, True])
@pytest.mark.parametrize(("heads", "kv_heads", "head_dim"), [(32, 8, 128), (7, 1, 24)])
def test_rope_and_store(dtype, normed, heads, kv_heads, head_dim):
    torch.manual_seed(0)
    query_len = 3000 if ON_GPU else 18
    batch, table, cache = paged_step(
        [33], [(query_len, query_len + 5)], kv_heads, head_dim, None, dtype
    )
    qkv = randn(len(batch.positions), (heads + 2 * kv_heads) * head_dim, dtype=dtype)
    weights, cos_sin = randn(2, 1024, dtype=dtype)[:, :head_dim], randn(query_len + 40, head_dim)
    if normed:
        batch = replace(batch, rope_offsets=batch.positions.flip(0) - batch.positions)
    results = []
    for ops, ops_dtype in ((reference, torch.float32), (cuda, dtype)):
        norms = tuple(Norm(weight.to(ops_dtype), 0.1) for weight in weights) if normed else None
        caches = torch.ones(2, *cache.keys.shape, dtype=ops_dtype, device=DEVICE)
        scale = QueryScale(0.7, 0.3, 8) if heads == 7 and not normed else None
        q = ops.rope_and_store(
            qkv.to(ops_dtype), norms, cos_sin, batch, table, LayerCache(*caches), scale
        )
        results.append((q, caches[:, 1:]))
    for expected, got in zip(*results, strict=True):
        assert_close(got, expected)


@pytest.mark.parametrize("has_sinks", [False, True])
def test_the_reference_is_plain_causal_attention(has_sinks):
    torch.manual_seed(0)
    batch, table, cache = paged_step([], [(20, 50)], 2, 8, 11, torch.float32)
    q = randn(len(batch.positions), 4, 8)
    sinks = random_sinks(4, q.dtype) if has_sinks else None
    got = reference.plan_attention(batch, table, 11, 4, cache)(q, cache, sinks).view(q.shape)
    for token, position in enumerate(range(30, 50)):
        seen = torch.arange(position - 10, position + 1, device=DEVICE)
        blocks = table[batch.token_rows[0], seen // BLOCK_SIZE]
        for head in range(4):
            k, v = (kv[blocks, head // 2, seen % BLOCK_SIZE] for kv in vars(cache).values())
            weights = (k @ q[token, head] / 8**0.5).exp()
            total = weights.sum() + (sinks[head].exp() if has_sinks else 0)
            assert_close(got[token, head], weights / total @ v)


@each_dtype
@pytest.mark.parametrize("stores", [False, True])
def test_rope_with_normed_values_or_without_any(dtype, stores):
    torch.manual_seed(0)
    batch, table, cache = paged_step([17], [(5, 30)], 2, 24, None, dtype)
    upcast = LayerCache(cache.keys.float().clone(), cache.values.float().clone())
    norms = Norm(randn(24), 0.1), Norm(randn(24), 0.1), Norm(torch.ones(24, device=DEVICE), 0.1)
    qkv = randn(len(batch.positions), 250, dtype=dtype)[:, : (8 if stores else 4) * 24]
    rest = norms, randn(30, 24), batch, table
    expected = reference.rope_and_store(qkv.float(), *rest, upcast if stores else None)
    assert_close(cuda.rope_and_store(qkv, *rest, cache if stores else None), expected)
    for got, expected in ((cache.keys, upcast.keys), (cache.values, upcast.values)):
        assert_close(got[1:].nan_to_num(1), expected[1:].nan_to_num(1))


@each_dtype
@pytest.mark.parametrize("average", [None, lambda squares: squares + 2], ids=["alone", "sharded"])
def test_joint_qk_norm(dtype, average):
    torch.manual_seed(0)
    sizes = (5120, 1024) if ON_GPU else (168, 24)
    qkv = randn(5, sum(sizes) + 40, dtype=dtype)
    norms, expected = [Norm(randn(size, dtype=dtype), 0.1) for size in sizes], qkv.float().clone()
    reference.joint_qk_norm(expected, *norms, average)
    cuda.joint_qk_norm(qkv, *norms, average)
    assert_close(qkv, expected)


@pytest.mark.parametrize("ops", [cuda, invariant], ids=["usual", "invariant"])
def test_capped_scores(ops):
    torch.manual_seed(0)
    dtype, head_dim = (torch.bfloat16, 256) if ON_GPU else (torch.float32, 16)
    for window in (None, 70):
        batch, table, cache = paged_step([140, 3], [(20, 150)], 2, head_dim, window, dtype)
        q = 3 * randn(len(batch.positions), 4, head_dim, dtype=dtype)
        upcast, tokens = LayerCache(cache.keys.float(), cache.values.float()), batch.slot_ends[-1]
        expected = reference.plan_attention(batch, table, window, 4, upcast, 2.0)(q.float(), upcast)
        got = ops.plan_attention(batch, table, window, 4, cache, 2.0)(q, cache)
        assert_close(got[:tokens], expected[:tokens])


HALF = torch.bfloat16 if ON_GPU else torch.float16
# Heads, KV heads, head size, window, the number of norms, and whether there are sinks.
ONE_TOKEN = [(4, 2, 16, None, 2, False), (7, 1, 32, 100, 3, True), (2, 2, 16, 1, 0, False)]
if ON_GPU:
    ONE_TOKEN += [(32, 8, 128, None, 0, False), (24, 4, 256, None, 2, False)]
    ONE_TOKEN += [(64, 8, 64, 128, 0, True), (16, 2, 512, None, 3, False)]


@pytest.mark.parametrize(
    ("dtype", "fp8"), [(torch.float32, False), (HALF, False), (HALF, True)], ids=str
)
@pytest.mark.parametrize("model", ONE_TOKEN, ids=str)
def test_one_token_with_fused_rope(dtype, fp8, model):
    if fp8 and not ON_GPU:
        pytest.skip("the interpreter rounds to FP8 wrongly")
    heads, kv_heads, head_dim, window, num_norms, has_sinks = model
    torch.manual_seed(0)
    weights = [*randn(2, head_dim, dtype=dtype), torch.ones(head_dim, dtype=dtype, device=DEVICE)]
    sinks = random_sinks(heads, dtype) if has_sinks else None
    for length in [1, 2, 65, 129, 900, *([20011] if ON_GPU else [])]:
        batch, table, cache = paged_step([length], [], kv_heads, head_dim, window, dtype, padding=0)
        batch = replace(batch, rope_offsets=integers([3]) if num_norms else None)
        stored = torch.stack([cache.keys, cache.values])
        stored[:, table[1, (length - 1) // BLOCK_SIZE], :, (length - 1) % BLOCK_SIZE] = torch.nan
        stored = stored.to(torch.float8_e4m3fn if fp8 else dtype)
        qkv = randn(1, (heads + 2 * kv_heads) * head_dim, dtype=dtype)
        cos_sin = randn(length + 3, head_dim)
        norms = tuple(Norm(weight, 0.1) for weight in weights[:num_norms])

        wanted = stored.to(torch.float32, copy=True)
        wide_norms = tuple(Norm(norm.weight.float(), norm.eps) for norm in norms)
        q = reference.rope_and_store(
            qkv.float(), wide_norms, cos_sin, batch, table, LayerCache(*wanted)
        )
        got = cuda.attend_one_token(
            qkv, norms, cos_sin, batch, table, LayerCache(*stored), window, sinks
        )
        tolerance = {"rtol": 0.13 if fp8 else 0.01, "atol": 0.01, "equal_nan": True}
        torch.testing.assert_close(stored.float(), wanted, **tolerance)
        q, upcast = q.to(dtype).float(), LayerCache(*stored.float())
        expected = reference.plan_attention(batch, table, window, heads, upcast)(q, upcast, sinks)
        assert_close(got.view(heads, -1), expected.view(heads, -1))
