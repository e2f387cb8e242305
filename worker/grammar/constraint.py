"""Holds the grammar and thinking state of one request.

The state is a function of the request's output alone, so it can always be rebuilt. Only one thread
at a time may advance a `Constraint`. A thread that cannot be waited for is left with its object,
and `restored` makes another.
"""

from dataclasses import dataclass, field, replace

import numpy as np
from llguidance import LLMatcher

from headrace.ipc.payloads import Sampling
from headrace.worker.grammar.thinking import ThinkingConstraint

QUICK_SECONDS = 0.01  # A mask that takes more CPU time than this is slow.


@dataclass(slots=True)
class Cost:
    """What is known of the time that a request's masks take. All copies of its state share this."""

    slow: bool = False
    """Whether the next mask is expected to be slow, so that no step waits for it."""
    seconds: float = 0.0
    """The CPU time of all the masks that were timed."""

    def add(self, seconds: float) -> None:
        self.slow = seconds > QUICK_SECONDS
        self.seconds += seconds


@dataclass(slots=True)
class Constraint:
    """The state of one request that has a grammar, a thinking budget or both."""

    key: int
    """The request's `Admission.key`."""
    row: int
    sampling: Sampling
    output: list[int]
    cost: Cost = field(default_factory=Cost)
    started: bool = False
    """Whether the fields up to `error` have been set up, which the first mask does."""
    num_consumed: int = 0
    """How many tokens of `output` the thinking state, and after it the matcher, has passed."""
    matcher: LLMatcher | None = None
    """The grammar's matcher, or None if the request has only a thinking budget."""
    initial_matcher: LLMatcher | None = None
    """The matcher that `matcher` was copied from. It shares the lexer, and consumes nothing."""
    thinking: ThinkingConstraint | None = None
    """The state of the think block. It is None once the answer has begun."""
    error: str | None = None
    """Why the request cannot go on, if the matcher does not know of it."""
    checkpoint: "Constraint | None" = None
    """A recent copy of the state, without `output`. Nothing ever advances it."""
    mask: np.ndarray | None = None
    """The next mask, if it was computed while the request sat out."""

    def add(self, token: int) -> None:
        """Records a sampled token. Consuming it waits for the next mask, so no result waits."""
        self.output.append(token)

    def fork(self, output: list[int]) -> "Constraint":
        """Returns an independent copy of the state, which is to advance over `output`."""
        matcher = None if self.matcher is None else self.matcher.deep_copy()
        thinking = None if self.thinking is None else self.thinking.fork()
        return replace(self, output=output, matcher=matcher, thinking=thinking, checkpoint=None)

    def restored(self) -> "Constraint":
        """Returns a replacement from the checkpoint, even while a thread is advancing this one."""
        checkpoint, output = self.checkpoint, self.output[:]
        if checkpoint is None:
            return Constraint(self.key, self.row, self.sampling, output, self.cost)
        return replace(checkpoint.fork(output), row=self.row, checkpoint=checkpoint)

    def lexer_failed(self) -> bool:
        """Returns whether the shared lexer has failed, by trying it from the grammar's start.

        The matcher's own error does not tell, because it may blame the token being consumed.
        """
        assert self.initial_matcher is not None
        probe = self.initial_matcher.deep_copy()
        probe.compute_bitmask()
        return probe.is_error()

    def follow_thinking(self) -> None:
        """Advances the thinking state over the new tokens, as far as the start of the answer."""
        while (thinking := self.thinking) is not None and self.num_consumed < len(self.output):
            thinking.consume(self.output[self.num_consumed])
            self.num_consumed += 1
            if thinking.done:
                self.thinking = None
                if not thinking.opened:  # There was no block, so all the output is the answer.
                    self.num_consumed = 0
