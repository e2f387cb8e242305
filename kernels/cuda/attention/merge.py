"""Merges the partial results of decode attention, weighting each by its log-sum-exp.

A slot's partial results are always added in the same order: the splits of its own KV, then those of
its shared prefix.
"""

import triton
import triton.language as tl
from torch import Tensor

from headrace.kernels.cuda.attention.decode import Partials
from headrace.kernels.cuda.attention.paging import MIN_SCORE, add_sinks, empty_state
from headrace.kernels.cuda.attention.shared_prefix import CascadeGroups
from headrace.kernels.cuda.launching import launch_early, wait_for_inputs

_PARTIALS_AT_ONCE = tl.constexpr(32)  # the heads of a program times the splits of an iteration


@triton.jit
def _split_range(segment, partials, PADDED_SLOTS: tl.constexpr):
    """Returns the first and the last split that cover some of a segment."""
    _, _, tile_ends, num_splits, _ = partials
    tiles_per_split = tl.maximum(tl.cdiv(tl.load(tile_ends + PADDED_SLOTS - 1), num_splits), 1)
    first = tl.load(tile_ends + segment - 1, segment > 0, other=0) // tiles_per_split
    return first, (tl.load(tile_ends + segment) - 1) // tiles_per_split


@triton.jit
def _add_partials(
    state, partials, first, last, member, NUM_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr
):
    """Adds this program's partial results, from split `first` to `last`, to a softmax state."""
    acc, m_i, l_i = state
    outputs, lse, _, _, group_size = partials
    BLOCK_H: tl.constexpr = acc.shape[0]
    BLOCK_S: tl.constexpr = _PARTIALS_AT_ONCE // BLOCK_H
    head = tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H)[:, None]
    dim = tl.arange(0, acc.shape[1])
    for start in range(first, last + 1, BLOCK_S):
        split = start + tl.arange(0, BLOCK_S)[None, :]
        # `Partials` explains the index. Axis 0 of the grid is the slots.
        later_entry = tl.num_programs(0) + split * group_size + member
        index = tl.where(split == first, tl.program_id(0), later_entry) * NUM_HEADS + head
        mask = (split <= last) & (head < NUM_HEADS)
        split_lse = tl.load(lse + index, mask, other=MIN_SCORE)
        output_mask = mask[:, :, None] & (dim < HEAD_DIM)
        split_outputs = tl.load(outputs + index[:, :, None] * acc.shape[1] + dim, output_mask, 0.0)
        m_new = tl.maximum(m_i, tl.max(split_lse, 1))
        alpha = tl.exp2(m_i - m_new)
        weights = tl.exp2(split_lse - m_new[:, None])
        acc = acc * alpha[:, None] + tl.sum(split_outputs * weights[:, :, None], 1)
        l_i = l_i * alpha + tl.sum(weights, 1)
        m_i = m_new
    return acc, m_i, l_i


@triton.jit
def _merge(
    out,  # [tokens, NUM_HEADS, HEAD_DIM]
    own,  # the fields of `Partials`, from the pass over each slot's own KV
    shared,  # the fields of `Partials`, from the cascade pass; or None
    groups,  # the `prefix_lens`, `leaders` and `member_indices` of `CascadeGroups`; or None
    sinks,  # [NUM_HEADS], or None
    PADDED_SLOTS: tl.constexpr,
    NUM_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_H: tl.constexpr,  # heads per program
    BLOCK_D: tl.constexpr,  # HEAD_DIM, padded
    USE_PDL: tl.constexpr,
):
    """Writes the output of each decode that has partial results.

    The grid is (slots, tiles of heads). A program does nothing if its slot lay within one split and
    has no shared prefix, because `_decode` has then written the output already.
    """
    slot = tl.program_id(0)
    first, last = _split_range(slot, own, PADDED_SLOTS)
    needs_merge = first < last
    if shared is not None:
        prefix_lens, leaders, member_indices = groups
        has_prefix = tl.load(prefix_lens + slot) > 0
        member = tl.load(member_indices + slot)
        shared_first, shared_last = _split_range(tl.load(leaders + slot), shared, PADDED_SLOTS)
        shared_last = tl.where(has_prefix, shared_last, -1)
        needs_merge |= has_prefix
    if sinks is not None:
        sink_head = tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H)
        head_sinks = tl.load(sinks + sink_head, sink_head < NUM_HEADS, other=MIN_SCORE)
    wait_for_inputs(USE_PDL)

    if needs_merge:
        state = empty_state(BLOCK_H, BLOCK_D)
        state = _add_partials(state, own, first, last, 0, NUM_HEADS, HEAD_DIM)
        if shared is not None:
            state = _add_partials(
                state, shared, shared_first, shared_last, member, NUM_HEADS, HEAD_DIM
            )
        acc, m_i, l_i = state
        if sinks is not None:
            l_i = add_sinks(l_i, m_i, head_sinks)
        head = tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H)[:, None]
        dim = tl.arange(0, BLOCK_D)[None, :]
        out_ptrs = out + (slot * NUM_HEADS + head) * HEAD_DIM + dim
        tl.store(out_ptrs, acc / l_i[:, None], (head < NUM_HEADS) & (dim < HEAD_DIM))


def merge(
    out: Tensor,
    own: Partials,
    shared: Partials | None,
    groups: CascadeGroups | None,
    sinks: Tensor | None,
    block_h: int,
) -> None:
    """Completes `out` from the decodes' own partial results, and any from the cascade pass.

    Each program takes `block_h` heads.
    """
    num_partials, num_heads, block_d = own.outputs.shape
    num_slots = num_partials - own.num_splits
    shared_fields = tuple(shared) if shared else None
    group_fields = (groups.prefix_lens, groups.leaders, groups.member_indices) if groups else None
    launch_early(
        _merge, (num_slots, triton.cdiv(num_heads, block_h)), out, tuple(own), shared_fields,
        group_fields, sinks, len(own.tile_ends), num_heads, out.shape[2], block_h, block_d,
    )  # fmt: skip
