"""Holds the inner loop of latent attention, which `decode.py` and `prefill.py` both run.

All heads attend to one KV head, whose value is the first part of its key, so a tile of the cache is
loaded once and multiplied twice. The loop works on transposed scores and outputs. Hopper's
tensor-core instructions take 64 rows but any 8 columns, so a few heads then need little padding.
"""

import triton
import triton.language as tl

from headrace.kernels.cuda.attention.paging import BLOCK_SIZE, MIN_SCORE, kv_offset
from headrace.kernels.cuda.launching import gpu, prefetch
from headrace.kernels.state import LayerCache


def largest_tile(cache: LayerCache) -> tuple[int, int]:
    """Returns the most queries and KV positions whose tiles fit in shared memory together."""
    if cache.keys.itemsize > 2 or cache.values.shape[3] > 512:
        return 16, 16
    is_like_hopper = gpu().has_large_shared_memory and not gpu().has_tensor_memory
    return (64, 64) if is_like_hopper else (32, 16)


def choose_warps(cache: LayerCache, block_m: int) -> int:
    """Returns enough warps to keep the outputs, and an FP8 tile's conversion, in registers."""
    return 8 if block_m > 32 or cache.keys.itemsize == 1 else 4


def split_heads(cache: LayerCache, heads: int) -> LayerCache:
    """Returns a view that repeats a latent cache's KV head, until each one's queries fit a tile.

    Any other cache is returned as it is.
    """
    if not cache.rope_dim:
        return cache
    fewest = triton.cdiv(heads, largest_tile(cache)[0])
    copies = next(count for count in range(fewest, heads + 1) if heads % count == 0)
    return LayerCache(*(each.expand(-1, copies, -1, -1) for each in (cache.keys, cache.values)))


@triton.jit
def _tile_blocks(row_blocks, start, end, BLOCK_N: tl.constexpr):
    """Returns the ids of a tile's blocks as scalars, which take fewer registers than a vector."""
    blocks = ()
    for offset in tl.static_range(0, BLOCK_N, BLOCK_SIZE):
        entry = row_blocks + start // BLOCK_SIZE + offset // BLOCK_SIZE
        blocks += (tl.load(entry, start + offset < end, other=0),)  # type: ignore[assignment]
    return blocks


@triton.jit
def _tile_entries(k_cache, blocks, WIDTH: tl.constexpr):
    """Returns a column of pointers to the cache entries of the positions in `blocks`."""
    index = tl.arange(0, len(blocks) * BLOCK_SIZE)[:, None]
    block = tl.zeros(index.shape, tl.int32)
    for n in tl.static_range(len(blocks)):
        block = tl.where(index // BLOCK_SIZE == n, blocks[n], block)
    return k_cache + kv_offset(block, 0, index, 1, WIDTH)


@triton.jit
def _blocks_ahead(row_blocks, start, end, BLOCK_N: tl.constexpr):
    """Returns the ids of a tile's blocks, one in each warp. All other lanes get 0."""
    lane = tl.arange(0, 128)
    offset = lane // 32 * BLOCK_SIZE
    wanted = (lane % 32 == 0) & (offset < BLOCK_N) & (start + offset < end)
    return tl.load(row_blocks + (start + offset) // BLOCK_SIZE, wanted, other=0)


@triton.jit
def _prefetch_blocks(k_cache, blocks, WIDTH: tl.constexpr):
    """Starts to fetch the blocks from `_blocks_ahead` into L2."""
    size = BLOCK_SIZE * WIDTH
    prefetch(k_cache + blocks.to(tl.int64) * size, tl.where(blocks > 0, size, 0))


@triton.jit
def prefetch_tile(k_cache, row_blocks, start, end, WIDTH: tl.constexpr, BLOCK_N: tl.constexpr):
    """Starts to fetch the tile at position `start` into L2."""
    _prefetch_blocks(k_cache, _blocks_ahead(row_blocks, start, end, BLOCK_N), WIDTH)


@triton.jit
def attend_latents(
    q_ptrs,  # [BLOCK_M]: where each query starts. It has RANK + ROPE_DIM elements.
    q_mask,  # [BLOCK_M]: false for padding
    q_positions,  # [BLOCK_M], each at least `start`
    k_cache,  # [blocks, 1, BLOCK_SIZE, RANK + ROPE_DIM]
    row_blocks,  # the row's block table
    start,  # a multiple of BLOCK_N
    end,  # Positions from this one on are never loaded.
    qk_scale,
    RANK: tl.constexpr,  # the size of the latent vector
    ROPE_DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,  # RANK, padded
    BLOCK_N: tl.constexpr,  # KV positions per iteration
    PREFETCH: tl.constexpr,  # whether to fetch tiles into L2 early, which needs PDL
):
    """Attends to the KV positions from `start` to `end`. Returns the state that `paging` describes.

    A query's result does not depend on its place in the tile, nor on the other queries.
    """
    WIDTH: tl.constexpr = RANK + ROPE_DIM
    BLOCK_R: tl.constexpr = max(triton.next_power_of_2(ROPE_DIM), 16)
    dim, rope_dim = tl.arange(0, BLOCK_D)[None, :], tl.arange(0, BLOCK_R)[None, :]
    if PREFETCH:
        # Shared memory has no room for a tile in flight, so L2 holds the next two instead.
        prefetch_tile(k_cache, row_blocks, start + BLOCK_N, end, WIDTH, BLOCK_N)
        ahead = _blocks_ahead(row_blocks, start + 2 * BLOCK_N, end, BLOCK_N)
    q_ptrs, q_mask = q_ptrs[:, None], q_mask[:, None]
    q_latent = tl.load(q_ptrs + dim, q_mask & (dim < RANK), other=0.0)
    q_rope = tl.load(q_ptrs + RANK + rope_dim, q_mask & (rope_dim < ROPE_DIM), other=0.0)
    if k_cache.dtype.element_ty.is_fp8():
        # A GPU converts FP8 to float16 several times as fast as to bfloat16.
        q_latent, q_rope = q_latent.to(tl.float16), q_rope.to(tl.float16)
    q_latent, q_rope = tl.trans(q_latent), tl.trans(q_rope)
    acc = tl.zeros((BLOCK_D, q_ptrs.shape[0]), tl.float32)
    m_i = tl.full((q_ptrs.shape[0],), MIN_SCORE, tl.float32)
    # A sum over positions crosses warps, so the denominator is added up only after the loop.
    weights = tl.zeros((BLOCK_N, q_ptrs.shape[0]), tl.float32)
    blocks = _tile_blocks(row_blocks, start, end, BLOCK_N)  # loaded early, as in `attend_range`
    index, first_position = tl.arange(0, BLOCK_N)[:, None], tl.min(q_positions)
    for tile_start in range(start, end, BLOCK_N):
        if PREFETCH:
            _prefetch_blocks(k_cache, ahead, WIDTH)
            ahead = _blocks_ahead(row_blocks, tile_start + 3 * BLOCK_N, end, BLOCK_N)
        entries = _tile_entries(k_cache, blocks, WIDTH)
        blocks = _tile_blocks(row_blocks, tile_start + BLOCK_N, end, BLOCK_N)
        # Unwritten and freed positions may hold NaN, which a zero weight would not cancel.
        in_range = index < end - tile_start
        latents = tl.load(entries + dim, in_range & (dim < RANK), other=0.0).to(q_latent.dtype)
        keys = tl.load(entries + RANK + rope_dim, in_range & (rope_dim < ROPE_DIM), other=0.0)
        # If Triton sees one matmul feed another, it gives each of 8 warps 16 positions, and so
        # computes a tile twice. Scaling each product, and masking in a branch, hide that from it.
        scores = tl.dot(keys.to(q_rope.dtype), q_rope, input_precision="ieee") * qk_scale
        scores = tl.fma(tl.dot(latents, q_latent, input_precision="ieee"), qk_scale, scores)
        if tile_start + BLOCK_N > first_position:
            scores = tl.where(tile_start + index <= q_positions[None, :], scores, float("-inf"))
        m_new = tl.maximum(m_i, tl.max(scores, 0))
        p = tl.exp2(scores - m_new[None, :])
        alpha = tl.exp2(m_i - m_new)[None, :]
        weights = weights * alpha + p
        acc = tl.dot(tl.trans(latents), p.to(latents.dtype), acc * alpha, input_precision="ieee")
        m_i = m_new
    return tl.trans(acc), m_i, tl.sum(weights, 0)
