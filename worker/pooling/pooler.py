"""Pools each text's final hidden states into one vector, and brings the results to the host.

A decoder may compute a text in several chunks. What the earlier ones gave is then kept on the
device, until the row's last chunk or its next admission.
"""

from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from headrace.checkpoint.pooling.config import PoolingConfig
from headrace.ipc.payloads import Pooling
from headrace.ipc.worker_messages import Admission, SampleFailure, Step, StepResult
from headrace.worker.pooling.head import Head, finish

_NOT_FINITE = SampleFailure("nan", "the model's result holds NaN or infinity")


@dataclass(slots=True)
class _Text:
    """The text in a row. Its positions from `first` to `end` are pooled."""

    request: Pooling
    length: int
    first: int
    end: int
    computed: int
    partial: Tensor | None = None
    """What has been pooled so far."""


class PendingVectors:
    """The results of a step that has been launched, on their way to the host."""

    def __init__(
        self, config: PoolingConfig, requests: dict[int, Pooling], vectors: Tensor
    ) -> None:
        """`requests` has the slot of each text that ends in the step, in the order of `vectors`."""
        self._config, self._requests = config, requests
        self._vectors = vectors.to("cpu", non_blocking=True)
        self._event = torch.cuda.Event() if vectors.is_cuda else None
        if self._event:
            self._event.record()

    def add_to(self, result: StepResult) -> StepResult:
        """Waits for the step, and returns `result` with its vectors and failures."""
        if self._event:
            self._event.synchronize()
        vectors = self._vectors.numpy()
        finite = np.isfinite(vectors).all(1).tolist()
        for index, (slot, request) in enumerate(self._requests.items()):
            if finite[index]:
                result.pooled[slot] = finish(vectors[index], self._config, request)
            else:
                result.failures[slot] = _NOT_FINITE
        return result


class Pooler:
    """Follows the text in each row, and pools what each step has computed of it."""

    def __init__(self, config: PoolingConfig, head: Head, deterministic: bool) -> None:
        self._config, self._head, self._deterministic = config, head, deterministic
        self._texts: dict[int, _Text] = {}  # By row.
        self.all_tokens = config.mode != "lasttoken"
        """Whether it needs the hidden states of other tokens than each text's last."""

    def admit(self, admission: Admission) -> None:
        """Starts following a row's new text, or forgets the row if its request does not pool."""
        request, length, mode = admission.pooling, len(admission.tokens), self._config.mode
        if request is None:
            self._texts.pop(admission.row, None)
            return
        first = length - 1 if mode == "lasttoken" else min(request.skip, length - 1)
        end = first + 1 if mode == "cls" else length
        assert admission.kv_length <= first, "a prefix hit must skip no token that is pooled"
        self._texts[admission.row] = _Text(request, length, first, end, admission.kv_length)

    def has_texts(self, step: Step) -> bool:
        return not self._texts.keys().isdisjoint(step.rows[step.decodes :])

    def launch(self, step: Step, hidden: Tensor) -> PendingVectors:
        """Starts pooling `hidden`, which the step's forward pass is to fill first.

        It begins with the first token of the step's prefills.
        """
        pooled: list[_Text] = []
        ranges: list[tuple[int, int, int]] = []  # The first token, its position, and the count.
        ending: dict[int, _Text] = {}  # By slot.
        lengths = step.query_lens[step.decodes :]
        for slot, token in enumerate(accumulate(lengths[:-1], initial=0), step.decodes):
            query_len, text = step.query_lens[slot], self._texts.get(step.rows[slot])
            if not (query_len and text):
                continue
            start, end = max(text.first, text.computed), min(text.end, text.computed + query_len)
            if start < end:
                pooled.append(text)
                ranges.append((token + start - text.computed, start, end - start))
            text.computed += query_len
            if text.computed == text.length:
                ending[slot] = self._texts.pop(step.rows[slot])

        vectors = hidden.new_empty(0, hidden.shape[1], dtype=torch.float32)
        if ranges:
            vectors = self._reduce(hidden, np.array(ranges), pooled)
        is_whole = all(text.partial is None and text.computed == text.length for text in pooled)
        if not (is_whole and len(pooled) == len(ending)):
            vectors = self._join_chunks(vectors, pooled, list(ending.values()))
        if self._deterministic:  # A matmul's sums may depend on the size of its batch.
            vectors = torch.cat([self._head(each.clone()) for each in vectors.split(1)])
        else:
            vectors = self._head(vectors)
        requests = {slot: text.request for slot, text in ending.items()}
        return PendingVectors(self._config, requests, vectors)

    def _reduce(self, hidden: Tensor, ranges: np.ndarray, texts: list[_Text]) -> Tensor:
        """Returns the maximum or the weighted sum of each range of `hidden`, in float32."""
        mode, device = self._config.mode, hidden.device
        first_tokens, first_positions, counts = ranges.T
        if mode in ("cls", "lasttoken"):
            return hidden.index_select(0, _upload(first_tokens, device)).float()
        offsets = np.concatenate([[0], counts.cumsum()])
        in_range = np.arange(offsets[-1]) - offsets[:-1].repeat(counts)
        tokens = _upload(first_tokens.repeat(counts) + in_range, device)
        bounds = _upload(offsets, device)
        # Each text is reduced alone and in order, so the others cannot change its result.
        if mode == "max":  # The maximum of `embedding_bag` could hide a NaN.
            states = hidden.index_select(0, tokens).float()
            return torch.segment_reduce(states, "max", offsets=bounds, unsafe=True)
        firsts, ends = np.array([(text.first, text.end) for text in texts]).T
        if mode == "weightedmean":  # A token's weight is its position, counted from one.
            totals = (ends * (ends + 1) - firsts * (firsts + 1)) / 2
            weights = (first_positions.repeat(counts) + in_range + 1) / totals.repeat(counts)
        else:
            weights = ((ends - firsts) ** (-1.0 if mode == "mean" else -0.5)).repeat(counts)
        return functional.embedding_bag(
            tokens, hidden[: first_tokens[-1] + counts[-1]].float(), bounds[:-1], mode="sum",
            per_sample_weights=_upload(weights.astype(np.float32), device),
        )  # fmt: skip

    def _join_chunks(self, vectors: Tensor, texts: list[_Text], ending: list[_Text]) -> Tensor:
        """Adds `vectors` to what their `texts` have so far. Returns all of that for `ending`."""
        combine = torch.maximum if self._config.mode == "max" else torch.add
        for text, vector in zip(texts, vectors, strict=True):
            text.partial = vector if text.partial is None else combine(text.partial, vector)
        complete = [text.partial for text in ending if text.partial is not None]
        return torch.stack(complete) if complete else vectors[:0]


def _upload(values: np.ndarray, device: torch.device) -> Tensor:
    """Copies numbers to the device, without waiting for the work that it has queued."""
    tensor = torch.from_numpy(values.copy())
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor
