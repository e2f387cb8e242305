"""Puts the prompts' spans, which are pictures and prompt embeddings, into a step.

All of it happens outside the graphs. Before the forward pass, a span's embeddings are copied into
the hidden states, where the model keeps them because their token ids are -1. A picture's tokens
have that id only during the pass, so drafts and prompt logprobs see the prompt as it was sent.

With three-axis positions (M-RoPE), a picture advances the position by only its longer side. The
kernels still index the cache by a token's place in its row, and add `rope_offsets` only to look up
its angles. For a picture's token, the offset leads to a spare entry after the end of the RoPE
table, which is filled for each step with the angles of the token's own time, row and column.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from headrace.ipc.payloads import Embeds, Span, spans_between
from headrace.ipc.worker_messages import Admission
from headrace.worker.state.arena import Arena
from headrace.worker.state.layout import Layout
from headrace.worker.state.staging import Staging
from headrace.worker.step.forward import ForwardPass
from headrace.worker.step.prompts import PromptChunk
from headrace.worker.vision.tower import Tower


@dataclass(frozen=True)
class _Run:
    """Adjacent image tokens of one picture, all of which are in this step."""

    span: Span
    row: int
    positions: slice
    """Where the tokens are in their row."""
    tokens: slice
    """Where they are in the batch."""
    outputs: slice
    """Which of the tower's outputs for the picture they take."""
    rope_start: int
    """The three-axis position of the picture's first token."""


class SpanWriter:
    """A step calls `stage`, and then `before_forward` and `after_forward` around the model."""

    def __init__(self, forward: ForwardPass, arena: Arena, tower: Tower | None) -> None:
        self._forward, self._arena, self._tower = forward, arena, tower
        self._vision = forward.model.config.vision
        self._runs: list[_Run] = []
        # By row, the RoPE offset of the tokens after the last picture. Only M-RoPE has any.
        self._final_offsets = np.zeros(len(arena.rows.tokens), np.int32)
        self._shifted_rows: set[int] = set()
        self._written = 0  # This many of the arena's `PictureInputs` may be other than zero.

    def admit(self, admission: Admission) -> None:
        self._shifted_rows.discard(admission.row)
        self._final_offsets[admission.row] = offset = self._offset_after(admission.spans)
        if offset:
            self._shifted_rows.add(admission.row)

    def stage(self, layout: Layout, chunks: list[PromptChunk], staging: Staging) -> None:
        """Finds the step's image tokens, and stages each token's RoPE offset and lookahead."""
        self._runs = [run for chunk in chunks for run in self._find_runs(chunk)]
        is_shifted = bool(self._shifted_rows) and not self._shifted_rows.isdisjoint(layout.rows)
        if not (self._runs or is_shifted or self._written):
            return
        assert self._vision is not None
        tokens = sum(layout.query_lens) if self._runs or is_shifted else 0
        offsets, lookahead = np.zeros((2, max(tokens, self._written)), np.int32)
        self._written = tokens
        if is_shifted:
            offsets[:tokens] = self._final_offsets[layout.rows].repeat(layout.query_lens)
            for chunk in chunks:
                self._offset_text(chunk, offsets[chunk.offset :][: chunk.end - chunk.start])
        for run in self._runs:
            offsets[run.tokens] = self._spare_entries(run).start - run.positions.start
            positions = np.arange(run.positions.start, run.positions.stop)
            lookahead[run.tokens] = run.span.end - 1 - positions
        if self._vision.mrope_section:
            staging.write_many(self._arena.pictures.rope_offsets, 0, offsets)
        if self._vision.two_way:
            staging.write_many(self._arena.pictures.lookahead, 0, lookahead)

    def before_forward(self, chunks: list[PromptChunk]) -> None:
        """Writes the spans' embeddings, and all else that their tokens need, to the device."""
        forward = self._forward
        for chunk in chunks:
            if chunk.prompt.embeds is not None:
                embeds = chunk.prompt.embeds[chunk.start : chunk.end].to(forward.hidden.dtype)
                forward.hidden[chunk.offset :][: len(embeds)].copy_(embeds, non_blocking=True)
        for run in self._runs:
            assert self._tower is not None and self._vision is not None
            outputs = self._tower.outputs[run.span.digest][:, run.outputs]
            forward.hidden[run.tokens] = outputs[0]
            forward.deepstack[:, run.tokens] = outputs[1:]
            self._arena.rows.tokens[run.row, run.positions].fill_(-1)
            if section := self._vision.mrope_section:
                for table in forward.cos_sin.values():
                    table[self._spare_entries(run)] = _angles(run, table, section)

    def after_forward(self) -> None:
        """Gives the image tokens their ids back, and clears their deepstack features."""
        for run in self._runs:
            assert self._vision is not None
            self._arena.rows.tokens[run.row, run.positions].fill_(self._vision.token_id)
            self._forward.deepstack[:, run.tokens].zero_()

    def _find_runs(self, chunk: PromptChunk) -> Iterator[_Run]:
        admission = chunk.prompt.admission
        if self._vision is None or chunk.prompt.embeds is not None:
            return
        for span in spans_between(admission.spans, chunk.start, chunk.end):
            rope_start = span.start + self._offset_after(admission.spans, span.start)
            end, output = span.start, 0
            for token, repeats in groupby(admission.tokens[span.start : span.end]):
                start, end = end, end + len(list(repeats))
                if token != self._vision.token_id:
                    continue
                positions = slice(max(start, chunk.start), min(end, chunk.end))
                if positions.start < positions.stop:
                    tokens = _moved(positions, chunk.offset - chunk.start)
                    outputs = _moved(positions, output - start)
                    yield _Run(span, admission.row, positions, tokens, outputs, rope_start)
                output += end - start

    def _offset_after(self, spans: list[Span], position: float = np.inf) -> int:
        """Returns the RoPE offset of text that follows the pictures up to `position`."""
        if not (spans and self._vision and self._vision.mrope_section):
            return 0
        return sum(_rope_shift(span) for span in spans if span.end <= position)

    def _offset_text(self, chunk: PromptChunk, offsets: np.ndarray) -> None:
        """Sets the RoPE offsets of a chunk's text, which may lie before or between pictures."""
        spans = chunk.prompt.admission.spans
        offsets[:] = self._offset_after(spans, chunk.start)
        for span in spans_between(spans, chunk.start, chunk.end):
            offsets[span.end - chunk.start :] += _rope_shift(span)

    def _spare_entries(self, run: _Run) -> slice:
        """Returns the entries of the RoPE table that belong to the run's places in the batch."""
        return _moved(run.tokens, self._arena.rows.tokens.shape[1])


def _moved(indices: slice, distance: int) -> slice:
    return slice(indices.start + distance, indices.stop + distance)


def _rope_shift(span: Span) -> int:
    """Returns what a span adds to the RoPE offset of later tokens, which is at most zero."""
    if isinstance(span.data, Embeds):
        return 0
    return max(span.columns, span.length // span.columns) - span.length


def _angles(run: _Run, table: Tensor, section: tuple[int, int, int]) -> Tensor:
    """Returns a run's entries for the RoPE table, with each frequency at its own axis's position.

    The frequencies follow time, the row and the column in turn. Once the row's or the column's
    `section` is used up, time takes its turns.
    """
    index = torch.arange(run.outputs.start, run.outputs.stop, device=table.device)
    by_position = table.view(len(table), 2, -1)[run.rope_start :]  # The cosines, then the sines.
    angles = by_position[0].repeat(len(index), 1, 1)
    for axis, steps in (1, index // run.span.columns), (2, index % run.span.columns):
        frequencies = slice(axis, 3 * section[axis], 3)
        angles[..., frequencies] = by_position[steps, :, frequencies]
    return angles.flatten(1)
