"""Plans a step's attention once, for all the layers of a cache group.

Each layer then runs the cascade pass over shared prefixes, the pass over each decode's own KV, the
merge of their partial results, and one of the two prefill kernels. Grids depend only on the padded
size of the batch, and the work is counted on the device, so a CUDA graph can replay them.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from headrace.kernels.cuda.attention import decode, latent, prefill
from headrace.kernels.cuda.attention.hopper import kernel as hopper_kernel
from headrace.kernels.cuda.attention.hopper import work as hopper_work
from headrace.kernels.cuda.attention.merge import merge
from headrace.kernels.cuda.attention.shared_prefix import CascadeGroups, find_cascade_groups
from headrace.kernels.cuda.launching import launch
from headrace.kernels.interface import AttentionFn
from headrace.kernels.state import Batch, LayerCache

# With so few tokens, the cascade pass would cost more in launches than it saves in reading.
_MAX_TOKENS_WITHOUT_CASCADE = 4
# A KV tile that is longer than any context. With it, `count_work` counts each decode once.
WHOLE_CONTEXT = 1 << 30


class Work(NamedTuple):
    """A step's attention work. Each tensor has an entry for each slot, padded to a power of two.

    A kernel finds the slot of tile number `n` by counting the running counts that are at most `n`.
    """

    seq_lens: Tensor  # each slot's KV length, with this step's tokens
    decode_ends: Tensor  # the running count of the KV tiles that decodes read on their own
    cascade_ends: Tensor  # the running count of the KV tiles that cascade groups read, if any
    prefill_ends: Tensor  # the running count of the prefills' query tiles


@triton.jit
def _count_work(
    query_lens,  # [num_slots]
    num_decodes,  # [1]
    slot_ends,  # [num_slots]: where each slot's tokens end in the batch
    positions,  # [tokens]
    prefix_lens,  # [PADDED_SLOTS], from `CascadeGroups`; or None
    member_indices,  # [PADDED_SLOTS], from `CascadeGroups`; or None
    seq_lens,  # This and the next three are the outputs; see `Work`.
    decode_ends,
    cascade_ends,
    prefill_ends,
    num_slots,
    PADDED_SLOTS: tl.constexpr,
    QUERIES_PER_KV: tl.constexpr,  # query heads per KV head
    WINDOW: tl.constexpr,  # the sliding window, or 0 for none
    BLOCK_N: tl.constexpr,  # KV positions per tile of a decode
    SHARED_BLOCK_N: tl.constexpr,  # and of the cascade pass
    BLOCK_M: tl.constexpr,  # queries per tile of a prefill
):
    """Counts each slot's tiles, and stores the running counts. One program handles all slots."""
    slot = tl.arange(0, PADDED_SLOTS)
    query_len = tl.load(query_lens + slot, slot < num_slots, other=0)
    last_token = tl.load(slot_ends + slot, slot < num_slots, other=0) - 1
    seq_len = tl.load(positions + last_token, query_len > 0, other=-1) + 1
    is_decode = slot < tl.load(num_decodes)
    # A decode skips the tiles before its window, or those that its cascade group reads for it.
    skipped_tiles = decode.first_visible(seq_len, WINDOW) // BLOCK_N
    if prefix_lens is not None:
        prefix_len = tl.load(prefix_lens + slot)
        skipped_tiles = prefix_len // BLOCK_N
        led_len = tl.where(tl.load(member_indices + slot) == 0, prefix_len, 0)
        tl.store(cascade_ends + slot, tl.cumsum(led_len // SHARED_BLOCK_N, 0))
    tl.store(seq_lens + slot, seq_len)
    kv_tiles = tl.where(is_decode, tl.cdiv(seq_len, BLOCK_N) - skipped_tiles, 0)
    tl.store(decode_ends + slot, tl.cumsum(kv_tiles, 0))
    query_tiles = tl.where(is_decode, 0, tl.cdiv(query_len * QUERIES_PER_KV, BLOCK_M))
    tl.store(prefill_ends + slot, tl.cumsum(query_tiles, 0))


def count_work(
    batch: Batch,
    groups: CascadeGroups | None,
    queries_per_kv: int,
    window: int | None,
    block_n: int,
    block_m: int,
) -> Work:
    """Counts the decodes' tiles of `block_n` positions and the prefills' of `block_m` queries."""
    order = batch.order
    padded_slots = triton.next_power_of_2(len(order.rows))
    work = Work(*(order.rows.new_empty(padded_slots) for _ in Work._fields))
    group_fields = (groups.prefix_lens, groups.member_indices) if groups else (None, None)
    launch(
        _count_work, (1,), order.query_lens, order.decodes, batch.slot_ends, batch.positions,
        *group_fields, *work, len(order.rows), padded_slots, queries_per_kv, window or 0,
        block_n, groups and groups.block_n, block_m,
    )  # fmt: skip
    return work


def plan_attention(
    batch: Batch,
    block_table: Tensor,
    window: int | None,
    heads: int,
    cache: LayerCache,
    cap: float | None = None,
) -> AttentionFn:
    """Finds shared prefixes and counts tiles. Returns the function that attends in one layer."""
    num_tokens = len(batch.positions)
    cache = latent.split_heads(cache, heads)
    queries_per_kv = heads // cache.keys.shape[1]
    decode_tiling = decode.choose_tiling(cache, queries_per_kv)
    cascade_tiling = decode.choose_cascade_tiling(cache, queries_per_kv)
    prefill_tiling = prefill.choose_tiling(cache, num_tokens * heads)

    groups = None
    group_size = cascade_tiling.block_m // queries_per_kv
    if window is None and num_tokens > _MAX_TOKENS_WITHOUT_CASCADE and group_size > 1:
        groups = find_cascade_groups(
            batch.order, batch.positions, block_table, group_size, cascade_tiling.block_n
        )
    use_hopper = batch.has_prefills and not cap and hopper_kernel.supports(cache, window)
    block_m = hopper_work.BLOCK_M.value if use_hopper else prefill_tiling.block_m
    work = count_work(batch, groups, queries_per_kv, window, decode_tiling.block_n, block_m)
    items = None
    if use_hopper:
        items = hopper_work.plan_items(
            batch, work.seq_lens, work.prefill_ends, cache.keys.shape[1], queries_per_kv
        )
    # The Hopper kernel is only causal, so the other one redoes the tiles with two-way tokens.
    redone = None
    if use_hopper and batch.lookahead is not None:
        redone = count_work(
            batch, None, queries_per_kv, None, WHOLE_CONTEXT, prefill_tiling.block_m
        )
    own_schedule = decode.Schedule(decode_tiling, work.seq_lens, work.decode_ends)
    cascade_schedule = None
    if groups:
        cascade_schedule = decode.Schedule(
            cascade_tiling, groups.prefix_lens, work.cascade_ends, groups.members
        )

    def attend(q: Tensor, cache: LayerCache, sinks: Tensor | None = None) -> Tensor:
        cache = latent.split_heads(cache, heads)
        out = q.new_empty(len(q), heads, cache.values.shape[3])
        args = q, cache, out, batch, block_table, window or 0, cap
        shared = decode.attend(*args, cascade_schedule) if cascade_schedule else None
        own = decode.attend(*args, own_schedule, sinks)
        # With one KV head, a few long decodes have so many splits that each head needs a program.
        merge(out, own, shared, groups, sinks, 1 if cache.rope_dim and num_tokens <= 8 else 4)
        if items:
            hopper_kernel.attend(q, cache, out, block_table, items, sinks)
            if redone:
                tiles = redone.seq_lens, redone.prefill_ends, prefill_tiling
                prefill.attend(*args, *tiles, sinks, only_two_way=True)
        elif batch.has_prefills:
            prefill.attend(*args, work.seq_lens, work.prefill_ends, prefill_tiling, sinks)
        return out.flatten(1)

    return attend
