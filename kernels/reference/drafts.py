"""Writes draft tokens for speculative decoding into a row's history, in plain torch.

Drafts go after the row's newest token and leave `kv_length` alone, so wrong ones need no undoing.
"""

from torch import Tensor

from headrace.config.limits import MAX_DRAFTS
from headrace.kernels.state import LONGEST_MATCH, RowState


def store_drafts(tokens: Tensor, rows: RowState, sample_rows: Tensor, depths: Tensor) -> None:
    rows.tokens[sample_rows, rows.kv_length[sample_rows] + depths] = tokens.clamp(min=0)


def spread_logits(logits: Tensor, columns: Tensor) -> Tensor:
    return logits[:, columns].masked_fill(columns < 0, float("-inf"))


def match_ngrams(rows: RowState, sample_rows: Tensor, depths: Tensor, out: Tensor) -> None:
    for sample, row in enumerate(sample_rows.tolist()):
        newest = int(rows.kv_length[row])
        if depths[sample] or not newest:
            continue
        history = rows.tokens[row, : newest + 1].tolist()
        out[sample], end = max((_match_length(history, end), end) for end in range(newest))
        # A continuation that runs into the newest token repeats from its start.
        for draft in range(min(MAX_DRAFTS, rows.tokens.shape[1] - newest - 1)):
            rows.tokens[row, newest + 1 + draft] = history[end + 1 + draft % (newest - end)]


def _match_length(history: list[int], end: int) -> int:
    """Returns how many tokens up to and including `end` equal the history's last tokens."""
    length = 0
    while length < min(LONGEST_MATCH, end + 1) and history[end - length] == history[-1 - length]:
        length += 1
    return length
