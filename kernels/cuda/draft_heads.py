"""Moves hidden states and logits between a target model and its draft head, on the GPU."""

import triton
import triton.language as tl
from torch import Tensor

from headrace.kernels.cuda.launching import launch_early, wait_for_inputs
from headrace.kernels.state import Batch

_BLOCK_N = 1024  # columns per program


@triton.jit
def _store_states(
    x,  # [tokens, WIDTH]
    token_rows,  # [tokens]
    positions,  # [tokens]
    kv_length,  # [rows], or None to copy every token
    out,  # [rows, WIDTH]
    WIDTH: tl.constexpr,
    BLOCK_N: tl.constexpr,
    USE_PDL: tl.constexpr,
):
    """Copies the kept tokens' vectors to their rows. The grid is (tokens, tiles of columns)."""
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    mask = column < WIDTH
    wait_for_inputs(USE_PDL)
    row = tl.load(token_rows + token).to(tl.int64)
    if kv_length is not None:
        is_kept = tl.load(positions + token) == tl.load(kv_length + row) - 1
        mask = column < tl.where(is_kept, WIDTH, 0)
    tl.store(out + row * WIDTH + column, tl.load(x + token * WIDTH + column, mask), mask)


def store_states(x: Tensor, batch: Batch, kv_length: Tensor | None, out: Tensor) -> None:
    """Copies to each row its token at position `kv_length - 1`, or else its only token."""
    num_tokens, width = x.shape
    launch_early(
        _store_states, (num_tokens, triton.cdiv(width, _BLOCK_N)), x, batch.token_rows,
        batch.positions, kv_length, out, width, _BLOCK_N,
    )  # fmt: skip


@triton.jit
def _spread_logits(
    logits,  # [samples, DRAFT_VOCAB]
    columns,  # [VOCAB]: each token's column in `logits`, or -1
    out,  # [samples, VOCAB]
    DRAFT_VOCAB: tl.constexpr,
    VOCAB: tl.constexpr,
    BLOCK_N: tl.constexpr,
    USE_PDL: tl.constexpr,
):
    """Gathers each token's logit, or -inf. The grid is (samples, tiles of tokens)."""
    sample = tl.program_id(0).to(tl.int64)
    token = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    column = tl.load(columns + token, token < VOCAB, other=-1)
    wait_for_inputs(USE_PDL)
    scores = tl.load(logits + sample * DRAFT_VOCAB + column, column >= 0, other=float("-inf"))
    tl.store(out + sample * VOCAB + token, scores, token < VOCAB)


def spread_logits(logits: Tensor, columns: Tensor) -> Tensor:
    """Returns `logits[:, columns]`, with -inf where a column is -1."""
    (samples, draft_vocab), vocab = logits.shape, len(columns)
    out = logits.new_empty(samples, vocab)
    grid = samples, triton.cdiv(vocab, _BLOCK_N)
    launch_early(_spread_logits, grid, logits, columns, out, draft_vocab, vocab, _BLOCK_N)
    return out
