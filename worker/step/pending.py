"""Tracks a step from its launch until its `StepResult` has been read from the device.

The next step's graphs overwrite the sampler's tensors, possibly before the host has looked at them.
So each step copies its results to `HostBuffers` of its own, and the host reads those only after
waiting for the step's CUDA event.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from headrace.ipc.worker_messages import DraftResult, SampleFailure, Step, StepResult
from headrace.kernels.state import NAN_LOGITS, NO_TOKEN_LEFT, REJECTED
from headrace.results import Logprobs
from headrace.worker.grammar.constraint import Constraint
from headrace.worker.grammar.matchers import Grammars
from headrace.worker.pooling.pooler import PendingVectors
from headrace.worker.state.arena import Arena
from headrace.worker.state.staging import Staging
from headrace.worker.step.logprobs import read_reports
from headrace.worker.step.prompts import PendingPromptLogprobs
from headrace.worker.step.sampler import Sampler

# By the value that the sampler returns in place of a token.
_FAILURES = {
    NAN_LOGITS: SampleFailure("nan", "the model's logits hold NaN or infinity"),
    NO_TOKEN_LEFT: SampleFailure("no_token", "the request's filters and grammar leave no token"),
}


class HostBuffers:
    """The pinned host memory through which one step's inputs and results travel."""

    def __init__(self, arena: Arena, sampler: Sampler) -> None:
        on_gpu = arena.words.is_cuda

        def host_like(tensor: Tensor) -> Tensor:
            return torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=on_gpu)

        self.staging = Staging(arena)
        self.masks = host_like(sampler.masks)
        self.sampled = host_like(sampler.sampled)
        self.tokens, self.match_lengths = self.sampled
        self.reports = host_like(sampler.reports)
        self.decode_tokens = host_like(arena.order.rows)
        """The input token of each decode slot, from which the grammars learn the drafts."""
        self._event = torch.cuda.Event() if on_gpu else None

    def copy_decode_tokens(self, tokens: Tensor) -> None:
        self.decode_tokens.copy_(tokens, non_blocking=True)
        self.record_event()

    def replace_masks(self, first: np.ndarray) -> None:
        """Leaves the memory of `masks` to a thread that still uses it, and starts on new memory."""
        self.masks = torch.empty_like(self.masks, pin_memory=self._event is not None)
        self.masks.numpy()[: len(first)] = first

    def record_event(self) -> None:
        """Marks the work that has been launched so far as the work that `wait` waits for."""
        if self._event:
            self._event.record()

    def wait(self) -> None:
        if self._event:
            self._event.synchronize()


class PendingStep:
    """A step that has been launched, and whose result has not been collected yet.

    Four kinds of position appear here:

    - A `slot` is a request's position in the scheduler's `Step`.
    - An `index` counts the requests that sample: the decodes, whose index equals their slot, and
      then the finishing prefills.
    - A `sample` counts rows of logits. A request has one, followed by one for each of its drafts.
    - A `mask` counts the samples that have a grammar mask.
    """

    def __init__(
        self,
        buffers: HostBuffers,
        step: Step,
        sample_rows: Sequence[int],
        first_samples: Sequence[int],
        drafts: dict[int, int],
    ) -> None:
        self.buffers = buffers
        self.num_samples = len(sample_rows)
        self.first_samples = first_samples
        """Each request's first sample, by index."""
        self.rows = [sample_rows[sample] for sample in first_samples] if drafts else sample_rows
        """Each request's row, by index."""
        self.num_logprobs: dict[int, int] = {}
        """The number of top tokens to report, by index, for the requests that want logprobs."""
        self.constraints: dict[int, Constraint] = {}
        """The grammar state, by index, of the requests that need a mask."""
        self.prompt_logprobs: list[PendingPromptLogprobs] = []
        self.vectors: PendingVectors | None = None
        self._slots = [*range(step.decodes), *step.finishing]  # By index.
        self._drafts = drafts  # The number of drafts, by index.
        self._masked_samples: list[int] = []  # By mask.
        self._grammar_errors: dict[int, str] = {}  # By sample.
        self._late: list[int] = []  # Indices.

    @property
    def num_drafts(self) -> int:
        """The number of drafts that the step verifies, over all requests."""
        return sum(self._drafts.values())

    def assign_masks(self, constraints: dict[int, Constraint]) -> list[int]:
        """Gives a mask to each sample of the constrained requests. Returns `Layout.masks`."""
        self.constraints = constraints
        if self._drafts:
            self._masked_samples = [
                sample for index in constraints for sample in self._samples_of(index)
            ]
        else:
            self._masked_samples = list(constraints)
        masks = [-1] * self.num_samples if constraints else []
        for mask, sample in enumerate(self._masked_samples):
            masks[sample] = mask
        return masks

    def upload_masks(self, grammars: Grammars, sampler: Sampler) -> None:
        """Computes the grammar masks on the host, and starts copying them to the sampler."""
        count = len(self._masked_samples)
        draft_tokens: dict[int, int] = {}  # By the mask that has to allow the draft.
        if self._drafts:
            self.buffers.wait()
            decode_tokens = self.buffers.decode_tokens.tolist()
            by_first_mask, mask = {}, 0
            for index, constraint in self.constraints.items():
                by_first_mask[mask] = constraint
                samples = self._samples_of(index)
                drafted = decode_tokens[samples.start + 1 : samples.stop]
                draft_tokens |= dict(enumerate(drafted, mask))
                mask += len(samples)
        else:
            by_first_mask = dict(enumerate(self.constraints.values()))
        masks = self.buffers.masks.numpy()[:count]
        filled = grammars.fill_masks(by_first_mask, draft_tokens, masks)
        if filled.moved is not None:
            self.buffers.replace_masks(filled.moved)
        sampler.masks[:count].copy_(self.buffers.masks[:count], non_blocking=True)

        for mask, error in filled.errors.items():
            self._grammar_errors[self._masked_samples[mask]] = error
        if filled.late or filled.moved is not None:
            index_of = dict(zip(by_first_mask, self.constraints, strict=True))
            self._late = [index_of[mask] for mask in filled.late]
            self.constraints = grammars.constraints(self.rows)

    def copy_to_host(self, sampler: Sampler) -> None:
        """Starts copying the sampler's results into this step's buffers."""
        buffers, count = self.buffers, self.num_samples
        buffers.sampled.copy_(sampler.sampled, non_blocking=True)
        if self.num_logprobs:
            buffers.reports[:count].copy_(sampler.reports[:count], non_blocking=True)
        buffers.record_event()

    def collect(self) -> StepResult:
        """Waits for the step, passes its tokens on to the grammars, and returns its result."""
        self.buffers.wait()
        tokens = self.buffers.tokens.numpy()[: self.num_samples].tolist()
        logprobs = self._read_logprobs(tokens)
        failures = self._find_failures(tokens, logprobs)

        # Those three go by sample. A request's first sample is reported whatever its drafts were.
        slots, first = self._slots, self.first_samples
        result = StepResult([tokens[sample] for sample in first] if self._drafts else tokens)
        result.logprobs = {slots[index]: logprobs[first[index]] for index in self.num_logprobs}
        if failures:
            by_slot = zip(slots, map(failures.get, first), strict=True)
            result.failures = {slot: failure for slot, failure in by_slot if failure}
        result.late = [slots[index] for index in self._late]
        for slot in result.late:
            result.failures.pop(slot, None)  # Its mask was rubbish.
        for index, constraint in self.constraints.items():
            token = result.tokens[index]
            constraint.add(token if token > 0 else 0)  # A failed sample adds 0, as on the device.
        for index in self._drafts:
            result.verified[index] = self._read_drafts(index, tokens, logprobs, failures)

        result.prompt_logprobs = {chunk.slot: chunk.read() for chunk in self.prompt_logprobs}
        for slot, prompt_logprobs in result.prompt_logprobs.items():
            # Nothing samples from these logits, so this is the only check of them for NaN.
            if any(math.isnan(entry.logprob) for entry in prompt_logprobs):
                result.failures[slot] = _FAILURES[NAN_LOGITS]
        return self.vectors.add_to(result) if self.vectors else result

    def _samples_of(self, index: int) -> range:
        first = self.first_samples[index]
        return range(first, first + 1 + self._drafts.get(index, 0))

    def _read_logprobs(self, tokens: list[int]) -> dict[int, Logprobs]:
        """Returns the logprobs that were asked for, by sample, except after a rejected draft."""
        by_sample = {
            sample: count
            for index, count in self.num_logprobs.items()
            for sample in self._samples_of(index)
            if tokens[sample] != REJECTED
        }
        if not by_sample:
            return {}
        samples, counts = list(by_sample), list(by_sample.values())
        reports = self.buffers.reports.numpy()[samples, : 1 + max(counts)]
        logprobs = read_reports(reports, [tokens[sample] for sample in samples], counts)
        return dict(zip(samples, logprobs, strict=True))

    def _find_failures(
        self, tokens: list[int], logprobs: dict[int, Logprobs]
    ) -> dict[int, SampleFailure]:
        """Returns the cause of each sample that failed, by sample."""
        # A mask can hide a NaN logit from the sampler, but the NaN still spreads to the logprobs.
        with_nan = (sample for sample, entry in logprobs.items() if math.isnan(entry.logprob))
        failures = dict.fromkeys(with_nan, _FAILURES[NAN_LOGITS])
        if min(tokens, default=0) < 0:
            failures |= {
                sample: _FAILURES[token]
                for sample, token in enumerate(tokens)
                if token in _FAILURES
            }
        for sample, error in self._grammar_errors.items():
            failures[sample] = SampleFailure("grammar", f"the grammar failed: {error}")
        return failures

    def _read_drafts(
        self,
        index: int,
        tokens: list[int],
        logprobs: dict[int, Logprobs],
        failures: dict[int, SampleFailure],
    ) -> DraftResult:
        """Returns the extra tokens of a request: one for each draft that the device accepted."""
        verified = DraftResult(self._drafts[index], [], [] if index in self.num_logprobs else None)
        for sample in self._samples_of(index)[1:]:
            if tokens[sample] == REJECTED:
                break
            if sample in failures:
                verified.failure = failures[sample]
                break
            verified.tokens.append(tokens[sample])
            if verified.logprobs is not None:
                verified.logprobs.append(logprobs[sample])
            if constraint := self.constraints.get(index):
                constraint.add(tokens[sample])
        return verified
