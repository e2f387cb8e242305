"""Fills a latent cache, and takes each head into the space of the latent vectors and out again.

The attention in between is in `attention/latent.py`. No sum here is split, so a token's result
does not depend on its batch.
"""

import triton
import triton.language as tl
from torch import Tensor

from headrace.kernels.cuda.attention.paging import BLOCK_SIZE, kv_offset
from headrace.kernels.cuda.launching import gpu, launch_early, prefetch, wait_for_inputs
from headrace.kernels.cuda.lora.linear import BLOCK_R, LORA_UNIT
from headrace.kernels.state import Batch, LatentWeights, LayerCache, Norm, RowAdapters


@triton.jit
def rotate(x_ptrs, angle_ptrs, out_ptrs, mask, scale, HALF: tl.constexpr):
    """Applies RoPE and `scale`. Each pointer is into the first half of its vector."""
    cos, sin = tl.load(angle_ptrs, mask), tl.load(angle_ptrs + HALF, mask)
    low, high = tl.load(x_ptrs, mask).to(tl.float32), tl.load(x_ptrs + HALF, mask).to(tl.float32)
    # An explicit FMA rounds alike in every variant of a kernel, as batch invariance needs.
    tl.store(out_ptrs, tl.fma(low, cos, -(high * sin)) * scale, mask)
    tl.store(out_ptrs + HALF, tl.fma(high, cos, low * sin) * scale, mask)


@triton.jit
def store_latent(
    token,
    kv,  # [tokens, RANK + ROPE_DIM], float32
    norm_weight,  # [RANK]
    cos_sin,  # [positions, ROPE_DIM]
    positions,  # [tokens]
    token_rows,  # [tokens]: each token's row
    block_table,  # [rows, table_stride]
    k_cache,  # [blocks, 1, BLOCK_SIZE, RANK + ROPE_DIM]
    table_stride,
    eps,
    RANK: tl.constexpr,
    ROPE_DIM: tl.constexpr,
    USE_PDL: tl.constexpr,
):
    """Waits for the inputs, and writes a token's normed latent vector and its rotated key."""
    dim = tl.arange(0, triton.next_power_of_2(RANK))
    pair = tl.arange(0, triton.next_power_of_2(ROPE_DIM // 2))
    position, row = tl.load(positions + token), tl.load(token_rows + token)
    block = tl.load(block_table + row.to(tl.int64) * table_stride + position // BLOCK_SIZE)
    entry = k_cache + kv_offset(block, 0, position, 1, RANK + ROPE_DIM)
    weight = tl.load(norm_weight + dim, dim < RANK).to(tl.float32)
    wait_for_inputs(USE_PDL)

    kv += token * (RANK + ROPE_DIM)
    x = tl.load(kv + dim, dim < RANK, other=0.0)
    # An FP8 cache needs no clamp, because a GPU's conversion to FP8 saturates.
    tl.store(entry + dim, x * tl.rsqrt(tl.sum(x * x) / RANK + eps) * weight, dim < RANK)
    angles = cos_sin + position.to(tl.int64) * ROPE_DIM + pair
    rotate(kv + RANK + pair, angles, entry + RANK + pair, pair < ROPE_DIM // 2, 1.0, ROPE_DIM // 2)


@triton.jit
def _store_latents(
    kv,  # `store_latent` describes the arguments.
    norm_weight,
    cos_sin,
    positions,
    token_rows,
    block_table,
    k_cache,
    table_stride,
    eps,
    RANK: tl.constexpr,
    ROPE_DIM: tl.constexpr,
    USE_PDL: tl.constexpr,
):
    """Stores one token in each program."""
    store_latent(
        tl.program_id(0).to(tl.int64), kv, norm_weight, cos_sin, positions, token_rows,
        block_table, k_cache, table_stride, eps, RANK, ROPE_DIM, USE_PDL,
    )  # fmt: skip


def store_latents(
    kv: Tensor, norm: Norm, cos_sin: Tensor, batch: Batch, block_table: Tensor, cache: LayerCache
) -> None:
    launch_early(
        _store_latents, (len(kv),), kv, norm.weight, cos_sin, batch.positions, batch.token_rows,
        block_table, cache.keys, block_table.stride(0), norm.eps, cache.values.shape[3],
        cache.rope_dim,
    )  # fmt: skip


@triton.jit(do_not_specialize=["num_tokens"])
def _head_matmul(
    x,  # [tokens, heads, IN_SIZE + ROPE_DIM]
    stack,  # [heads, IN_SIZE, OUT_SIZE] for queries, and [heads, OUT_SIZE, IN_SIZE] for values
    out,  # [tokens, heads, OUT_SIZE + ROPE_DIM]
    cos_sin,  # [positions, ROPE_DIM], or None for values
    positions,  # [tokens]
    num_tokens,
    scale,
    HEADS: tl.constexpr,
    IN_SIZE: tl.constexpr,
    OUT_SIZE: tl.constexpr,
    ROPE_DIM: tl.constexpr,  # zero for values
    BLOCK_M: tl.constexpr,  # tokens per program
    BLOCK_N: tl.constexpr,  # output features per program
    BLOCK_K: tl.constexpr,  # input features per iteration
    USE_PDL: tl.constexpr,
):
    """Multiplies each head by its own matrix, rotates its rotary part, and scales both.

    The grid is (tiles of output features, heads, tiles of tokens).
    """
    head, first_column = tl.program_id(1), tl.program_id(0) * BLOCK_N
    token = (tl.program_id(2) * BLOCK_M + tl.arange(0, BLOCK_M)).to(tl.int64)[:, None]
    column = first_column + tl.arange(0, BLOCK_N)[None, :]
    is_token = token < num_tokens
    x += (token * HEADS + head) * (IN_SIZE + ROPE_DIM)
    out += (token * HEADS + head) * (OUT_SIZE + ROPE_DIM)
    stack += head * (IN_SIZE * OUT_SIZE)
    if USE_PDL and BLOCK_M == 16 and IN_SIZE % 8 == 0:
        # A head's programs fetch its matrix between them, in one piece for each warp.
        lane = tl.arange(0, 128)
        start = (first_column + lane // 32 * (BLOCK_N // 4)) * IN_SIZE
        count = tl.minimum(IN_SIZE * OUT_SIZE - start, IN_SIZE * BLOCK_N // 4)
        prefetch(stack + start, tl.where(lane % 32 == 0, count, 0))
    wait_for_inputs(USE_PDL)

    acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for k_start in range(0, IN_SIZE, BLOCK_K):
        k = k_start + tl.arange(0, BLOCK_K)
        x_tile = tl.load(x + k[None, :], is_token & (k[None, :] < IN_SIZE), other=0.0)
        offsets = k[:, None] * OUT_SIZE + column if ROPE_DIM else column * IN_SIZE + k[:, None]
        w_tile = tl.load(stack + offsets, (k[:, None] < IN_SIZE) & (column < OUT_SIZE), other=0.0)
        acc = tl.dot(x_tile, w_tile, acc, input_precision="ieee")
    tl.store(out + column, acc * scale, is_token & (column < OUT_SIZE))
    if ROPE_DIM:  # noqa: SIM102
        if first_column == 0:
            pair = tl.arange(0, triton.next_power_of_2(ROPE_DIM // 2))[None, :]
            angles = cos_sin + tl.load(positions + token, is_token).to(tl.int64) * ROPE_DIM + pair
            mask = is_token & (pair < ROPE_DIM // 2)
            rotate(x + IN_SIZE + pair, angles, out + OUT_SIZE + pair, mask, scale, ROPE_DIM // 2)


@triton.jit(do_not_specialize=["module"])
def _head_lora(
    x,  # This and the next are as in `_head_matmul`, which has written `out`.
    out,
    token_rows,  # [tokens]
    lora_indices,  # [rows]
    weights,  # `LoraWeights.weights`
    table,  # `LoraWeights.table`
    lora_stride,  # the distance between two adapters in `weights`, in LORA_UNITs
    num_modules,
    module,
    scale,
    HEADS: tl.constexpr,
    IN_SIZE: tl.constexpr,
    OUT_SIZE: tl.constexpr,
    ROPE_DIM: tl.constexpr,
    USE_PDL: tl.constexpr,
):
    """Adds the token's adapter to a head of `out`. The grid is (tokens, heads).

    Values go through `lora_a` and then the head's columns of `lora_b`. Queries go the other way.
    """
    token, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    lora_index = tl.load(lora_indices + tl.load(token_rows + token))
    entry = table + 3 * (lora_index * num_modules + module)
    rank, adapter = tl.load(entry), (lora_index - 1).to(tl.int64) * lora_stride
    lora_a = weights + (adapter + tl.load(entry + 1)) * LORA_UNIT
    lora_b = weights + (adapter + tl.load(entry + 2)) * LORA_UNIT
    k = tl.arange(0, triton.next_power_of_2(IN_SIZE))[None, :]
    column = tl.arange(0, triton.next_power_of_2(OUT_SIZE))[None, :]
    x += (token * HEADS + head) * (IN_SIZE + ROPE_DIM) + k
    out += (token * HEADS + head) * (OUT_SIZE + ROPE_DIM) + column
    wait_for_inputs(USE_PDL)

    if rank > 0:
        inputs = tl.load(x, k < IN_SIZE, other=0.0).to(tl.float32) * scale
        acc = tl.load(out, column < OUT_SIZE).to(tl.float32)
        for r_start in range(0, rank, BLOCK_R):
            r = r_start + tl.arange(0, BLOCK_R)[:, None]
            if ROPE_DIM:
                down, up = lora_b + (r * HEADS + head) * IN_SIZE, lora_a + r * OUT_SIZE
            else:
                down, up = lora_a + r * IN_SIZE, lora_b + (r * HEADS + head) * OUT_SIZE
            shrunk = tl.sum(inputs * tl.load(down + k, (r < rank) & (k < IN_SIZE), 0.0), 1)
            up_tile = tl.load(up + column, (r < rank) & (column < OUT_SIZE), 0.0)
            acc += tl.sum(shrunk[:, None] * up_tile, 0)[None, :]
        tl.debug_barrier()  # Several threads may have loaded an element that one of them stores.
        tl.store(out, acc, column < OUT_SIZE)


def _multiply_heads(
    x: Tensor,
    weights: LatentWeights,
    cos_sin: Tensor | None,
    batch: Batch,
    lora: RowAdapters | None,
) -> Tensor:
    """Absorbs queries if it is given `cos_sin`, and otherwise expands values."""
    if cos_sin is None:
        stack, module, scale, rope_dim = weights.values, weights.first_module + 1, 1.0, 0
        heads, out_size, in_size = stack.shape
    else:
        stack, module, scale = weights.keys, weights.first_module, weights.scale
        (heads, in_size, out_size), rope_dim = stack.shape, cos_sin.shape[1]
    num_tokens, sizes = len(x), (heads, in_size, out_size, rope_dim)
    out = x.new_empty(num_tokens, heads, out_size + rope_dim)
    # A few tokens need small tiles, so that there are enough programs to read the matrices.
    # On sm_100, those would compile to older instructions, which may round differently.
    is_small = num_tokens <= 128 and not gpu().has_tensor_memory
    block_m, block_n, block_k = (16, 32, 256) if is_small else (64, 128, 128)
    grid = triton.cdiv(out_size, block_n), heads, triton.cdiv(num_tokens, block_m)
    launch_early(
        _head_matmul, grid, x, stack, out, cos_sin, batch.positions, num_tokens, scale, *sizes,
        block_m, block_n, block_k // x.itemsize, num_stages=4,
    )  # fmt: skip
    if lora:
        matrices, table = lora.adapters.weights, lora.adapters.table
        launch_early(
            _head_lora, (num_tokens, heads), x, out, batch.token_rows, lora.indices, matrices,
            table, matrices.stride(0) // LORA_UNIT.value, table.shape[1], module, scale, *sizes,
        )  # fmt: skip
    return out


def absorb_queries(
    q: Tensor,
    weights: LatentWeights,
    cos_sin: Tensor,
    batch: Batch,
    lora: RowAdapters | None = None,
) -> Tensor:
    return _multiply_heads(q, weights, cos_sin, batch, lora)


def expand_values(
    x: Tensor, weights: LatentWeights, batch: Batch, lora: RowAdapters | None = None
) -> Tensor:
    return _multiply_heads(x, weights, None, batch, lora).flatten(1)
