"""Writes draft tokens for speculative decoding into a row's history, on the CPU.

Drafts go after the row's newest token and leave `kv_length` alone, so wrong ones need no undoing.
"""

import math

from torch import Tensor

from headrace.config.limits import MAX_DRAFTS
from headrace.kernels.cpu.runtime.compiler import jit
from headrace.kernels.cpu.runtime.launching import ALL_TOKENS, empty, launch
from headrace.kernels.cpu.runtime.vectors import at
from headrace.kernels.state import LONGEST_MATCH, RowState


@jit
def depth_of(depths, sample):
    """Returns `depths[sample]`, or zero if `depths` is None because there is no speculation."""
    if depths is None:
        return 0
    return depths[sample]


def _store_drafts(
    task,
    samples,
    tokens,  # [samples]
    sample_rows,  # [samples]
    depths,  # [samples]
    kv_length,  # [rows]
    history,  # [rows, max_length]
    max_length,
):
    """A single task stores every sample's token as a draft."""
    for sample in range(samples):
        row = sample_rows[sample]
        history[row * max_length + kv_length[row] + depths[sample]] = max(tokens[sample], 0)


def store_drafts(tokens: Tensor, rows: RowState, sample_rows: Tensor, depths: Tensor) -> None:
    launch(
        _store_drafts, len(tokens), 1, ALL_TOKENS, tokens, sample_rows, depths, rows.kv_length,
        rows.tokens, rows.tokens.stride(0),
    )  # fmt: skip


def _match_ngrams(
    sample,
    samples,
    sample_rows,  # [samples]
    depths,  # [samples]
    kv_length,  # [rows]
    history,  # [rows, max_length]
    out,  # [samples]: receives the match's length
    max_length,
    max_drafts,
):
    """One task finds the latest longest match in one sample's history, and drafts from it."""
    history, newest = at(history, sample_rows[sample] * max_length), kv_length[sample_rows[sample]]
    if depths[sample] or not newest:
        return
    longest, best_end = 0, newest - 1
    for end in range(newest - 1, -1, -1):
        length, limit = 0, min(LONGEST_MATCH, end + 1)
        while length < limit and history[end - length] == history[newest - length]:
            length += 1
        if length > longest:
            longest, best_end = length, end
    out[sample] = longest
    # A continuation that runs past the newest token copies the drafts just written, and so repeats.
    for draft in range(min(max_drafts, max_length - newest - 1)):
        history[newest + 1 + draft] = history[best_end + 1 + draft]


def match_ngrams(rows: RowState, sample_rows: Tensor, depths: Tensor, out: Tensor) -> None:
    launch(
        _match_ngrams, len(out), 1, 1, sample_rows, depths, rows.kv_length, rows.tokens, out,
        rows.tokens.stride(0), MAX_DRAFTS,
    )  # fmt: skip


def _spread_logits(
    sample,
    samples,
    logits,  # [samples, draft_vocab]
    columns,  # [vocab]
    out,  # [samples, vocab]
    draft_vocab,
    vocab,
):
    """One task spreads one sample's logits over the target's vocabulary."""
    for token in range(vocab):
        column = columns[token]
        logit = logits[sample * draft_vocab + column] if column >= 0 else -math.inf
        out[sample * vocab + token] = logit


def spread_logits(logits: Tensor, columns: Tensor) -> Tensor:
    out = empty(len(logits), len(columns))
    launch(_spread_logits, len(out), 1, 1, logits, columns, out, logits.shape[1], len(columns))
    return out
