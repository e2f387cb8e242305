"""Limits how many of one API call's choices are in the engine at once. The rest wait here.

A choice is one of the `n` outputs for a prompt. The scheduler holds a copy of the prompt and the
sampling parameters for each choice, so a small request with a large `n` would otherwise take memory
without bound.
"""

from collections.abc import Iterator, Sequence
from itertools import accumulate

from headrace.frontend.inputs.job import Job
from headrace.ipc.payloads import Embeds

MAX_ACTIVE_BYTES = 512 << 20
MAX_ACTIVE_CHOICES = 2**14
_ID_BYTES = 48  # One token id takes this much memory, as a Python integer and references to it.


class Backlog:
    """Queues the choices that have not started, in order of priority. `len` counts them.

    Each job is one prompt with `n` choices. The choices are indexed from 0 across all the jobs, in
    the order in which the caller gave the jobs, whatever their priorities.
    """

    def __init__(self, jobs: Sequence[Job]) -> None:
        first_indexes = list(accumulate((job.params.n for job in jobs), initial=0))
        priorities = [job.params.priority for job in jobs]
        self._waiting = (
            (first_indexes[position] + number, jobs[position], number)
            for position in sorted(range(len(jobs)), key=priorities.__getitem__)
            for number in range(jobs[position].params.n)
        )
        self._waiting_count = first_indexes[-1]
        self._active: dict[int, int] = {}  # The started choices' sizes in bytes, by index.
        self.active_bytes = 0
        """The estimated memory of the choices that have started and not finished."""

    def __len__(self) -> int:
        return self._waiting_count

    def take(self) -> Iterator[tuple[int, Job, int]]:
        """Yields the choices that may start now, each as (index, job, number within the job)."""
        while (
            self._waiting_count
            and self.active_bytes < MAX_ACTIVE_BYTES
            and len(self._active) < MAX_ACTIVE_CHOICES
        ):
            index, job, number = next(self._waiting)
            self._waiting_count -= 1
            size = _choice_bytes(job)
            self._active[index] = size
            self.active_bytes += size
            yield index, job, number

    def finish(self, index: int) -> None:
        """Records that a started choice has finished, which makes room for others."""
        self.active_bytes -= self._active.pop(index)

    def clear(self) -> None:
        """Discards the choices that have not started."""
        self._waiting_count = 0


def _choice_bytes(job: Job) -> int:
    """Estimates the memory that one choice of this job takes in the scheduler."""
    sampling = job.sampling
    lists = job.prompt, sampling.stop_token_ids, sampling.allowed_token_ids, sampling.logit_bias
    ids = sum(map(len, filter(None, lists))) + sum(map(len, sampling.bad_words or ()))
    if sampling.thinking is not None:
        ids += sum(map(len, sampling.thinking.overruns))
    # The choices share their pictures, but each has its own copy of any prompt embeddings.
    embeds = (span.data.data for span in job.spans if isinstance(span.data, Embeds))
    blobs = sampling.grammar, job.params.cache_salt, *embeds
    return _ID_BYTES * ids + sum(map(len, filter(None, blobs)))
