"""A step between its launch and its result, and the host memory that it owns meanwhile."""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

from headrace.kernels.state import NAN_LOGITS, NO_TOKEN_LEFT
from headrace.protocol import DrawFailure, StepResult
from headrace.worker.arena import Arena
from headrace.worker.grammar import Constraint
from headrace.worker.prompts import Scores
from headrace.worker.reports import read_reports
from headrace.worker.sampler import Sampler
from headrace.worker.staging import Staging

_FAILURES = {
    NAN_LOGITS: DrawFailure("nan", "the model's logits hold NaN or infinity"),
    NO_TOKEN_LEFT: DrawFailure("no_token", "the request's filters and grammar leave no token"),
}


class Buffers:
    """Pinned twins of the sampler's tensors, which the next step's graph will overwrite."""

    def __init__(self, arena: Arena, sampler: Sampler) -> None:
        on_gpu = arena.words.is_cuda

        def twin(tensor: Tensor) -> Tensor:
            return torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=on_gpu)

        self.staging = Staging(arena)
        self.masks = twin(sampler.masks)
        self.tokens = twin(sampler.tokens)
        self.reports = twin(sampler.reports)
        self.copied = torch.cuda.Event() if on_gpu else None


@dataclass
class Flight:
    buffers: Buffers
    draw_slots: list[int]
    wanted: dict[int, int]
    """By draw, for those that report logprobs: how many top tokens."""
    constraints: dict[int, Constraint]
    scores: list[Scores]
    grammar_errors: dict[int, str] = field(default_factory=dict)

    def copy_out(self, sampler: Sampler) -> None:
        buffers, count = self.buffers, len(self.draw_slots)
        buffers.tokens.copy_(sampler.tokens, non_blocking=True)
        if self.wanted:
            buffers.reports[:count].copy_(sampler.reports[:count], non_blocking=True)
        if buffers.copied:
            buffers.copied.record()

    def collect(self) -> StepResult:
        if self.buffers.copied:
            self.buffers.copied.synchronize()
        slots = self.draw_slots
        tokens = self.buffers.tokens.numpy()[: len(slots)].tolist()
        result = StepResult(tokens)
        if min(tokens, default=0) < 0:
            result.failures = {slots[i]: _FAILURES[t] for i, t in enumerate(tokens) if t < 0}
        for draw, constraint in self.constraints.items():
            constraint.add(max(tokens[draw], 0))
        for draw, error in self.grammar_errors.items():
            result.failures[slots[draw]] = DrawFailure("grammar", f"the grammar failed: {error}")
        if self.wanted:
            draws, wanted = list(self.wanted), list(self.wanted.values())
            reports = self.buffers.reports.numpy()[draws, : 1 + max(wanted)]
            read = read_reports(reports, [tokens[draw] for draw in draws], wanted)
            result.logprobs = {slots[draw]: each for draw, each in zip(draws, read, strict=True)}
        result.prompt_logprobs = {scores.slot: scores.read() for scores in self.scores}
        # A mask can hide NaN from the draw, and a prompt's logits are never drawn from.
        for slot, each in result.logprobs.items():
            if math.isnan(each.logprob):
                result.failures.setdefault(slot, _FAILURES[NAN_LOGITS])
        for slot, scored in result.prompt_logprobs.items():
            if any(math.isnan(each.logprob) for each in scored):
                result.failures[slot] = _FAILURES[NAN_LOGITS]
        return result
