"""Finds the decodes that share a prefix, so that cascade attention reads the prefix once for many.

Each slot probes its block table at doubling depths. The deepest probed block that another slot also
holds becomes its prefix id. The slots with one id share only the blocks that all of them have,
because another request's block may hold NaN. Those slots are then cut into cascade groups, each of
which fits one query tile and is led by its first slot.
"""

from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor

from headrace.kernels.cuda.attention.paging import BLOCK_SIZE
from headrace.kernels.cuda.launching import launch
from headrace.kernels.state import SlotOrder

# A shorter prefix than this is not worth a partial result. It is also the first probe's depth.
MIN_PREFIX_BLOCKS = tl.constexpr(16)
NUM_PROBES = tl.constexpr(8)


@dataclass(frozen=True)
class CascadeGroups:
    """Each slot's cascade group. A slot that shares nothing has a prefix length of zero."""

    prefix_lens: Tensor  # [padded slots]: how many of a slot's tokens its group reads for it
    leaders: Tensor  # [padded slots]: the first slot of a slot's group
    member_indices: Tensor  # [padded slots]: a slot's index within its group
    members: Tensor  # [padded slots, group_size]: at a leader, its group's slots, padded with -1
    block_n: int  # the positions in a tile of the cascade pass: a multiple of those in a decode's


@triton.jit
def _match_prefixes(
    block_table,  # [rows, table_stride]
    slot_rows,  # [slots]: each slot's row
    num_decodes,  # [1]
    positions,  # [tokens]; decodes come first, so a decode's token has its slot's index
    prefix_ids,  # [PADDED_SLOTS], output: the block that identifies a slot's prefix, or 0
    matched_blocks,  # [PADDED_SLOTS], output: the leading blocks that equal the first holder's
    table_stride,
    PADDED_SLOTS: tl.constexpr,
):
    """Finds each decode's prefix id, and how far it agrees with the first slot to hold that block.

    Each program takes one slot. Only the full blocks before a decode's token are compared.
    """
    slot = tl.program_id(0)
    other = tl.arange(0, PADDED_SLOTS)
    decodes = tl.load(num_decodes)
    prefix_id, matched = 0, 0
    if slot < decodes:
        own_table = block_table + tl.load(slot_rows + slot).to(tl.int64) * table_stride
        other_rows = tl.load(slot_rows + other, other < decodes, 0).to(tl.int64)
        other_tables = block_table + other_rows * table_stride
        own_blocks = tl.load(positions + slot) // BLOCK_SIZE
        other_blocks = tl.load(positions + other, other < decodes, 0) // BLOCK_SIZE
        first_holder = slot
        for probe in tl.static_range(NUM_PROBES):
            depth = MIN_PREFIX_BLOCKS << probe
            if depth <= own_blocks:
                block = tl.load(own_table + depth - 1)
                holds = tl.load(other_tables + depth - 1, depth <= other_blocks, other=0) == block
                if tl.sum(holds.to(tl.int32)) > 1:  # The slot itself is one holder.
                    prefix_id = block
                    first_holder = tl.min(tl.where(holds, other, PADDED_SLOTS))
        if prefix_id != 0:
            # Compare the two tables, 512 entries at a time, up to their first difference.
            first_table = (
                block_table + tl.load(slot_rows + first_holder).to(tl.int64) * table_stride
            )
            matched = tl.minimum(own_blocks, tl.load(positions + first_holder) // BLOCK_SIZE)
            start = 0
            while start < matched:
                index = start + tl.arange(0, 512)
                own_ids = tl.load(own_table + index, index < matched, 0)
                first_ids = tl.load(first_table + index, index < matched, 0)
                matched = tl.min(tl.where(own_ids != first_ids, index, matched))
                start += 512
    tl.store(prefix_ids + slot, prefix_id)
    tl.store(matched_blocks + slot, matched)


@triton.jit
def _form_groups(
    prefix_ids,  # [PADDED_SLOTS], from `_match_prefixes`
    matched_blocks,  # [PADDED_SLOTS], from `_match_prefixes`
    prefix_lens,  # This and the next three are the outputs; see `CascadeGroups`.
    leaders,
    member_indices,
    members,
    PADDED_SLOTS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,  # the most slots in a group
    PADDED_GROUP_SIZE: tl.constexpr,
    BLOCK_N: tl.constexpr,  # KV positions per tile; a prefix is rounded down to whole tiles
):
    """Cuts the slots that have one prefix id into groups, in order. Each program takes one slot."""
    slot = tl.program_id(0)
    other = tl.arange(0, PADDED_SLOTS)
    prefix_id = tl.load(prefix_ids + slot)
    is_peer = (tl.load(prefix_ids + other) == prefix_id).to(tl.int32)
    peer_indices = tl.cumsum(is_peer, 0) - 1
    peer_index = tl.sum(tl.where(other == slot, peer_indices, 0))
    num_peers = tl.sum(is_peer)
    member = peer_index % GROUP_SIZE
    common_blocks = tl.min(tl.where(is_peer != 0, tl.load(matched_blocks + other), 2**31 - 1))
    is_shared = (num_peers > 1) & (common_blocks >= MIN_PREFIX_BLOCKS)
    tl.store(
        prefix_lens + slot, tl.where(is_shared, common_blocks * BLOCK_SIZE // BLOCK_N * BLOCK_N, 0)
    )
    is_leader = (is_peer != 0) & (peer_indices == peer_index - member)
    leader = tl.min(tl.where(is_leader, other, PADDED_SLOTS))
    tl.store(leaders + slot, leader)
    tl.store(member_indices + slot, member)
    # Each member writes its own entry in the list, and the leader pads the rest.
    tl.store(members + leader * GROUP_SIZE + member, slot)
    entry = tl.arange(0, PADDED_GROUP_SIZE)
    unused = (entry >= num_peers - peer_index) & (entry < tl.where(member == 0, GROUP_SIZE, 0))
    tl.store(members + slot * GROUP_SIZE + entry, -1, unused)


def find_cascade_groups(
    order: SlotOrder, positions: Tensor, block_table: Tensor, group_size: int, block_n: int
) -> CascadeGroups:
    """Returns groups of up to `group_size` slots, each sharing a multiple of `block_n` tokens."""
    padded_slots = triton.next_power_of_2(len(order.rows))
    prefix_ids, matched_blocks, prefix_lens, leaders, member_indices = (
        order.rows.new_empty(padded_slots) for _ in range(5)
    )
    members = order.rows.new_empty(padded_slots, group_size)
    launch(
        _match_prefixes, (padded_slots,), block_table, order.rows, order.decodes, positions,
        prefix_ids, matched_blocks, block_table.stride(0), padded_slots,
    )  # fmt: skip
    launch(
        _form_groups, (padded_slots,), prefix_ids, matched_blocks, prefix_lens, leaders,
        member_indices, members, padded_slots, group_size, triton.next_power_of_2(group_size),
        block_n,
    )  # fmt: skip
    return CascadeGroups(prefix_lens, leaders, member_indices, members, block_n)
