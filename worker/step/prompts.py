"""Follows the prompts that need the host during prefill: those with spans or prompt logprobs.

`spans.py` writes a chunk's spans before the forward pass, and its logprobs are computed here from
the hidden states after it, both outside the graphs. The host follows each prompt's progress by
adding up its query lengths, so it never has to wait for the device to learn a position.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from headrace.config.limits import MAX_LOGPROBS
from headrace.ipc.payloads import Embeds
from headrace.ipc.worker_messages import Admission, Step
from headrace.kernels.state import RowState
from headrace.results import Logprobs
from headrace.worker.models.model import Model
from headrace.worker.step.logprobs import read_reports

# Logits exist for only this many prompt tokens at a time, which bounds the memory that they take.
LOGITS_BATCH_SIZE = 64


@dataclass
class _Prompt:
    admission: Admission
    computed: int
    """The tokens that the steps launched so far cover, with any prefix hit."""
    embeds: Tensor | None


@dataclass(frozen=True)
class PromptChunk:
    """The tokens of a tracked prompt, from `start` to `end`, that one step computes."""

    prompt: _Prompt
    slot: int
    offset: int
    """Where the chunk begins in the batch."""
    start: int
    end: int


@dataclass(frozen=True)
class PendingPromptLogprobs:
    """A chunk's logprobs on their way to the host. They can be read once the step has finished."""

    slot: int
    tokens: list[int]
    num_logprobs: int
    reports: Tensor

    def read(self) -> list[Logprobs]:
        counts = [self.num_logprobs] * len(self.tokens)
        return read_reports(self.reports.numpy(), self.tokens, counts)


class PromptTracker:
    """Follows each prompt that has spans or wants logprobs, until its prefill ends."""

    def __init__(self, model: Model, rows: RowState) -> None:
        self._model, self._rows = model, rows
        self._by_row: dict[int, _Prompt] = {}

    def admit(self, admission: Admission) -> None:
        self._by_row.pop(admission.row, None)
        embeds = None
        payload = admission.spans[0].data if admission.spans else None
        if isinstance(payload, Embeds):
            flat = torch.frombuffer(bytearray(payload.data), dtype=getattr(torch, payload.dtype))
            embeds = flat.view(admission.prompt_length, -1)
        if admission.spans or admission.score_prompt:
            self._by_row[admission.row] = _Prompt(admission, admission.kv_length, embeds)

    def advance(self, step: Step, offset: int) -> list[PromptChunk]:
        """Returns the step's chunks of tracked prompts. Its prefills begin at token `offset`."""
        chunks: list[PromptChunk] = []
        if not self._by_row:
            return chunks
        for slot in range(step.decodes, len(step.rows)):
            if prompt := self._by_row.get(step.rows[slot]):
                start, length = prompt.computed, prompt.admission.prompt_length
                prompt.computed += step.query_lens[slot]
                end = min(prompt.computed, length)  # A resumed request also prefills its output.
                if start < end:
                    chunks.append(PromptChunk(prompt, slot, offset, start, end))
                if prompt.computed >= length:
                    del self._by_row[step.rows[slot]]
            offset += step.query_lens[slot]
        return chunks

    def score(self, chunks: list[PromptChunk], hidden: Tensor) -> list[PendingPromptLogprobs]:
        """Launches the prompt logprobs of the chunks that want them, after the forward pass."""
        pending = []
        for chunk in chunks:
            admission = chunk.prompt.admission
            # A hidden state predicts the next token, so the scored tokens are shifted by one.
            first, end = chunk.start + 1, min(chunk.end + 1, admission.prompt_length)
            if admission.score_prompt and first < end:
                states = hidden[chunk.offset : chunk.offset + end - first]
                num_logprobs = admission.sampling.prompt_logprobs or 0
                reports = self.launch_logprobs(states, admission.row, first, num_logprobs)
                tokens = admission.tokens[first:end]
                pending.append(PendingPromptLogprobs(chunk.slot, tokens, num_logprobs, reports))
        return pending

    def launch_logprobs(self, states: Tensor, row: int, first: int, num_logprobs: int) -> Tensor:
        """Scores a row's tokens from position `first` on, each by the hidden state before it.

        Returns the host tensor to which the reports are being copied.
        """
        model, rows, entries = self._model, self._rows, 1 + num_logprobs
        host = torch.empty(len(states), entries, 2, dtype=torch.int32, pin_memory=states.is_cuda)
        out = rows.tokens.new_empty(LOGITS_BATCH_SIZE, 1 + MAX_LOGPROBS, 2)
        sample_rows = rows.tokens.new_full((LOGITS_BATCH_SIZE,), row)
        for start in range(0, len(states), LOGITS_BATCH_SIZE):
            count = min(LOGITS_BATCH_SIZE, len(states) - start)
            # The slices are cloned, as an unaligned one would make Triton compile another variant.
            tokens = rows.tokens[row, first + start : first + start + count].clone()
            model.ops.logprobs(
                model.logits(states[start : start + count].clone()),
                tokens,
                sample_rows[:count],
                rows.prompt_logprobs,
                model.config.token_count,
                out[:count],
            )
            host[start : start + count].copy_(out[:count, :entries], non_blocking=True)
        return host
