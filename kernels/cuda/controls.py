"""A request's changes to its logits, and the history that they need.

A draw that asks for none costs a program's start.
"""

import triton
import triton.language as tl
from torch import Tensor

from headrace.kernels.cuda.launching import launch_early, wait_for_inputs
from headrace.kernels.cuda.vocabulary import TILE, tile_grid
from headrace.kernels.state import Rows


@triton.jit
def _mask_logits(
    logits,  # [draws, VOCAB]
    draw_rows,  # [draws]
    draw_masks,  # [draws]
    masks,  # [masks, WORDS]
    restricted,  # [rows]
    allowed,  # [rows, WORDS]
    VOCAB: tl.constexpr,
    EARLY: tl.constexpr,
):
    WORDS: tl.constexpr = (VOCAB + 31) // 32
    draw = tl.program_id(0).to(tl.int64)
    row, mask = tl.load(draw_rows + draw), tl.load(draw_masks + draw)
    by_row = tl.load(restricted + row) != 0
    wait_for_inputs(EARLY)
    if by_row | (mask >= 0):
        word = tl.program_id(1) * (TILE // 32) + tl.arange(0, TILE // 32)[:, None]
        words = tl.load(masks + mask * WORDS + word, word < tl.where(mask >= 0, WORDS, 0), other=-1)
        words &= tl.load(allowed + row * WORDS + word, word < tl.where(by_row, WORDS, 0), other=-1)
        bit = tl.arange(0, 32)[None, :]
        token = word * 32 + bit
        at = logits + draw * VOCAB + token
        scores = tl.load(at, (token < VOCAB) & (words != 0), other=0.0)
        tl.store(at, tl.where((words >> bit) & 1 != 0, scores, float("-inf")), token < VOCAB)


def mask_logits(
    logits: Tensor, rows: Rows, draw_rows: Tensor, masks: Tensor, draw_masks: Tensor
) -> None:
    launch_early(
        _mask_logits, tile_grid(logits), logits, draw_rows, draw_masks, masks, rows.restricted,
        rows.allowed, logits.shape[1],
    )  # fmt: skip


@triton.jit
def _bias_and_ban(
    logits,  # [draws, vocab]
    draw_rows,  # [draws]
    bias_count,  # [rows]
    bias_tokens,  # [rows, max_biases]
    bias_values,  # [rows, max_biases]
    ban_count,  # [rows]
    stop_count,  # [rows]
    min_length,  # [rows]
    ban_bounds,  # [rows, max_bounds]
    ban_tokens,  # [rows, max_ban_tokens]
    kv_length,  # [rows]
    history,  # [rows, max_length]
    vocab,
    max_biases,
    max_bounds,
    max_ban_tokens,
    max_length,
    LANES: tl.constexpr,
    EARLY: tl.constexpr,
):
    draw = tl.program_id(0).to(tl.int64)
    row = tl.load(draw_rows + draw).to(tl.int64)
    biases, bans = tl.load(bias_count + row), tl.load(ban_count + row)
    length = tl.load(kv_length + row)
    first_ban = tl.where(length < tl.load(min_length + row), 0, tl.load(stop_count + row))
    scores, lane = logits + draw * vocab, tl.arange(0, LANES)
    wait_for_inputs(EARLY)

    for start in range(0, biases, LANES):
        at, live = row * max_biases + start + lane, start + lane < biases
        token = tl.load(bias_tokens + at, live, other=0)
        tl.atomic_add(scores + token, tl.load(bias_values + at, live, other=0.0), live, "relaxed")
    tl.debug_barrier()

    words = ban_tokens + row * max_ban_tokens
    for start in range(first_ban, bans, LANES):
        at, live = row * max_bounds + start + lane, start + lane < bans
        last = tl.load(ban_bounds + at + 1, live, other=1) - 1
        before = last - tl.load(ban_bounds + at, live, other=0)
        matched = live & (before <= length)
        for back in range(1, tl.max(tl.where(matched, before, 0)) + 1):
            compared = matched & (back <= before)
            word = tl.load(words + last - back, compared, other=0)
            matched &= ~compared | (word == tl.load(history + row * max_length + length - back))
        tl.store(scores + tl.load(words + last, matched, other=0), float("-inf"), matched)


def bias_and_ban(logits: Tensor, rows: Rows, draw_rows: Tensor) -> None:
    tables = logits, rows.bias_tokens, rows.ban_bounds, rows.ban_tokens, rows.tokens
    launch_early(
        _bias_and_ban, (len(logits),), logits, draw_rows, rows.bias_count, rows.bias_tokens,
        rows.bias_values, rows.ban_count, rows.stop_count, rows.min_length, rows.ban_bounds,
        rows.ban_tokens, rows.kv_length, rows.tokens, *(table.stride(0) for table in tables),
        LANES=256,
    )  # fmt: skip


@triton.jit
def _penalties(penalties, row):
    """The row's repetition, frequency and presence penalties, and whether it has any."""
    repetition = tl.load(penalties[0] + row)
    frequency, presence = tl.load(penalties[1] + row), tl.load(penalties[2] + row)
    return repetition, frequency, presence, (repetition != 1) | (frequency != 0) | (presence != 0)


@triton.jit
def _penalize(
    logits,  # [draws, vocab]
    draw_rows,  # [draws]
    penalties,  # for repetition, frequency and presence, each [rows]
    kv_length,  # [rows]
    history,  # [rows, max_length]
    counts,  # [rows, max_length]
    max_length,
    vocab,
    LANES: tl.constexpr,
    EARLY: tl.constexpr,
):
    draw = tl.program_id(0).to(tl.int64)
    row = tl.load(draw_rows + draw).to(tl.int64)
    repetition, frequency, presence, penalized = _penalties(penalties, row)
    length = tl.where(penalized, tl.load(kv_length + row), 0)
    wait_for_inputs(EARLY)
    for start in range(0, length, LANES):
        position = start + tl.arange(0, LANES)
        count = tl.load(counts + row * max_length + position, position < length, other=0)
        token = tl.load(history + row * max_length + position, position < length, other=0)
        at, uses = logits + draw * vocab + token, count >> 1
        scores = tl.load(at, count > 0, other=0.0)
        scores = tl.where(scores > 0, scores / repetition, scores * repetition)
        tl.store(at, scores - frequency * uses - tl.where(uses > 0, presence, 0.0), count > 0)


def penalize(logits: Tensor, rows: Rows, draw_rows: Tensor) -> None:
    launch_early(
        _penalize, (len(logits),), logits, draw_rows, *_history(rows), logits.shape[1], LANES=1024
    )


@triton.jit
def _append_tokens(
    tokens,  # [draws]
    draw_rows,
    penalties,
    kv_length,
    history,
    counts,
    max_length,
    LANES: tl.constexpr,
    EARLY: tl.constexpr,
):
    draw = tl.program_id(0)
    row = tl.load(draw_rows + draw).to(tl.int64)
    _, _, _, penalized = _penalties(penalties, row)
    length = tl.load(kv_length + row)
    wait_for_inputs(EARLY)
    token = tl.maximum(tl.load(tokens + draw), 0)
    tl.store(history + row * max_length + length, token)
    if penalized:
        first, start = length, 0
        while start < first:
            position = start + tl.arange(0, LANES)
            earlier = tl.load(history + row * max_length + position, position < length, other=-1)
            first = tl.min(tl.where(earlier == token, position, length))
            start += LANES
        tl.store(counts + row * max_length + length, tl.where(first == length, 2, 0))
        tl.atomic_add(counts + row * max_length + first, 2, first < length, sem="relaxed")


def append_tokens(tokens: Tensor, rows: Rows, draw_rows: Tensor) -> None:
    launch_early(_append_tokens, (len(tokens),), tokens, draw_rows, *_history(rows), LANES=2048)


def _history(rows: Rows) -> tuple[object, ...]:
    penalties = rows.repetition_penalty, rows.frequency_penalty, rows.presence_penalty
    return penalties, rows.kv_length, rows.tokens, rows.counts, rows.tokens.stride(0)
