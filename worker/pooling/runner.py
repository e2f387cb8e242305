"""Runs the scheduler's steps of a pooling model, and returns their results in order.

As in `Runner`, the host launches step N + 1 before it waits for step N. Under tensor parallelism
every rank runs each whole step, and only rank 0's results are used.
"""

from collections.abc import Iterator

from headrace.ipc.worker_messages import Move, Step, StepResult
from headrace.worker.pooling.decoder_pass import DecoderPass
from headrace.worker.pooling.encoder_pass import EncoderPass
from headrace.worker.pooling.pooler import PendingVectors, Pooler
from headrace.worker.sleep.sleeper import Sleeper


class PoolingRunner:
    """One rank's runner of a pooling model. `start.start_pooling` creates it and warms it up."""

    def __init__(
        self, forward: EncoderPass | DecoderPass, pooler: Pooler, sleeper: Sleeper | None
    ) -> None:
        self.forward, self.sleeper, self._pooler = forward, sleeper, pooler
        self._pending: PendingVectors | None = None

    def run(self, step: Step) -> Iterator[StepResult]:
        """Launches a step, and yields the previous step's result once the device has new work."""
        for admission in step.admissions:
            self._pooler.admit(admission)
        self.forward.run(step)
        pending = self._pooler.launch(step, self.forward.hidden)
        yield from self.flush()
        self._pending = pending
        if not self.forward.hidden.is_cuda:  # A CPU has already finished the step.
            yield from self.flush()

    def move(self, move: Move) -> None:
        """Moves blocks of a decoder's KV cache."""
        assert isinstance(self.forward, DecoderPass)
        self.forward.memory.move(move)

    def flush(self) -> Iterator[StepResult]:
        """Waits for the pending step, if there is one, and yields its result."""
        if pending := self._pending:
            self._pending = None
            yield pending.add_to(StepResult([]))

    def reset(self) -> None:
        """Discards the pending step of a scheduler that is now gone."""
        list(self.flush())
