"""A request's changes to its logits: masks, biases, bans and penalties."""

import math

import torch
from torch import Tensor

from headrace.kernels.state import Rows


def mask_logits(
    logits: Tensor, rows: Rows, draw_rows: Tensor, masks: Tensor, draw_masks: Tensor
) -> None:
    for scores, row, mask in zip(logits, draw_rows.tolist(), draw_masks.tolist(), strict=True):
        if rows.restricted[row]:
            _keep_only(scores, rows.allowed[row])
        if mask >= 0:
            _keep_only(scores, masks[mask])


def _keep_only(scores: Tensor, words: Tensor) -> None:
    bits = words[:, None] >> torch.arange(32, device=words.device) & 1
    scores.masked_fill_(bits.flatten()[: len(scores)] == 0, -math.inf)


def bias_and_ban(logits: Tensor, rows: Rows, draw_rows: Tensor) -> None:
    for scores, row in zip(logits, draw_rows.tolist(), strict=True):
        if biases := int(rows.bias_count[row]):
            scores[rows.bias_tokens[row, :biases]] += rows.bias_values[row, :biases]
        if bans := int(rows.ban_count[row]):
            length = int(rows.kv_length[row])
            history, words = rows.tokens[row, :length].tolist(), rows.ban_tokens[row].tolist()
            bounds = rows.ban_bounds[row, : bans + 1].tolist()
            first = int(rows.stop_count[row]) if length >= rows.min_length[row] else 0
            for ban in range(first, bans):
                *before, last = words[bounds[ban] : bounds[ban + 1]]
                if not before or history[-len(before) :] == before:
                    scores[last] = -math.inf


def penalize(logits: Tensor, rows: Rows, draw_rows: Tensor) -> None:
    for scores, row in zip(logits, draw_rows.tolist(), strict=True):
        repetition = float(rows.repetition_penalty[row])
        frequency, presence = float(rows.frequency_penalty[row]), float(rows.presence_penalty[row])
        if (repetition, frequency, presence) == (1, 0, 0):
            continue
        seen = rows.counts[row].nonzero()[:, 0]
        values, uses = scores[seen], rows.counts[row, seen] >> 1
        values = torch.where(values > 0, values / repetition, values * repetition)
        scores[seen] = values - frequency * uses - presence * (uses > 0)
