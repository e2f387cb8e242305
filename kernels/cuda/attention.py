"""Planning a step's attention. Grids depend only on the bucket; the work is read on the device."""

import triton
import triton.language as tl
from torch import Tensor

from headrace.kernels.cuda import decode, prefill
from headrace.kernels.cuda.launching import launch
from headrace.kernels.interface import Attend
from headrace.kernels.state import Batch, LayerCache


@triton.jit
def _count_work(
    widths,  # [slots]
    decodes,  # [1]
    slot_ends,  # [slots]
    positions,  # [tokens]
    lengths,  # [SLOTS]: each slot's KV length
    decode_ends,  # [SLOTS]: the running count of the decodes' KV tiles
    prefill_ends,  # [SLOTS]: the running count of the prefills' query tiles
    slots,
    SLOTS: tl.constexpr,
    GROUP: tl.constexpr,
    WINDOW: tl.constexpr,
    KV_TILE: tl.constexpr,
    QUERY_TILE: tl.constexpr,
):
    slot = tl.arange(0, SLOTS)
    width = tl.load(widths + slot, slot < slots, other=0)
    last = tl.load(slot_ends + slot, slot < slots, other=0) - 1
    length = tl.load(positions + last, width > 0, other=-1) + 1
    decoding = slot < tl.load(decodes)
    kv_tiles = tl.cdiv(length, KV_TILE) - decode.first_visible(length, WINDOW) // KV_TILE
    tl.store(lengths + slot, length)
    tl.store(decode_ends + slot, tl.cumsum(tl.where(decoding, kv_tiles, 0), 0))
    query_tiles = tl.where(decoding, 0, tl.cdiv(width * GROUP, QUERY_TILE))
    tl.store(prefill_ends + slot, tl.cumsum(query_tiles, 0))


def plan_attention(
    batch: Batch, block_table: Tensor, window: int | None, heads: int, cache: LayerCache
) -> Attend:
    order, slots = batch.order, len(batch.order.rows)
    padded = triton.next_power_of_2(slots)
    lengths, decode_ends, prefill_ends = (order.rows.new_empty(padded) for _ in range(3))
    decoding, prefilling = decode.tiling(cache), prefill.tiling(cache)
    launch(
        _count_work, (1,), order.widths, order.decodes, batch.slot_ends, batch.positions, lengths,
        decode_ends, prefill_ends, slots, padded, heads // cache.keys.shape[1], window or 0,
        decoding.kv_tile, prefilling.query_tile,
    )  # fmt: skip

    def attend(q: Tensor, cache: LayerCache) -> Tensor:
        out = q.new_empty(q.shape)
        shared = q, cache, out, batch, block_table, window or 0, lengths
        decode.attend(*shared, decode_ends, decoding)
        if batch.has_prefills:
            prefill.attend(*shared, prefill_ends, prefilling)
        return out.flatten(1)

    return attend
