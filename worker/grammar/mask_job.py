"""Computes the masks of some requests, on a thread other than the one that runs the steps.

Whenever a mask is computed, the request's matcher has consumed the whole answer so far. llguidance
raises no exception when a matcher fails: it sets `is_error()` and then allows nothing but EOS.

A mask can take seconds and cannot be interrupted, and meanwhile it locks its lexer. So a call that
may compute one, or wait for one, must release the GIL. A stopped job ends after its current call.
"""

import time
from concurrent.futures import CancelledError
from functools import cached_property
from itertools import chain

import numpy as np
from llguidance import LLExecutor, LLMatcher
from llguidance.numpy import fill_next_token_bitmask, fill_next_token_bitmask_par

from headrace.worker.grammar.bitmask import ALLOW_ALL, forbid_tokens, is_allowed
from headrace.worker.grammar.compiler import LANES, GrammarCompiler
from headrace.worker.grammar.constraint import Constraint
from headrace.worker.grammar.thinking import ThinkingConstraint

REPLAY_CHUNK = 64  # Tokens that a replay consumes between resets of the lexer's limit on work.
CHECKPOINT_TOKENS = 64  # A constraint's checkpoint is renewed after this many tokens.


class MaskJob:
    """Fills `masks`, of shape [masks, vocab_size / 32]. It owns the constraints while it runs.

    A request with k draft tokens owns k + 1 consecutive masks. `constraints` is keyed by the index
    of each request's first mask. `drafts[i]` is the draft token that mask i must allow, and mask
    i + 1 is for the position after that token. Masks that follow a draft which is not allowed are
    left unchanged, because that draft will be rejected.
    """

    def __init__(
        self,
        compiler: GrammarCompiler,
        constraints: dict[int, Constraint],
        drafts: dict[int, int],
        masks: np.ndarray,
        executor: LLExecutor | None = None,
    ) -> None:
        """Without an `executor`, masks are computed one at a time, on the thread of `run`."""
        self.constraints = constraints
        self.unconstrained: list[Constraint] = []
        """Those that have no grammar and have finished thinking, and so need no more masks."""
        self.lexers_are_free = False
        """Set this if no other thread can be using a lexer. Tokens are then consumed while holding
        the GIL, which saves a switch of threads. One token takes a small part of a mask's time."""
        self.timed: int | None = None
        """Set this to have one mask computed alone, and its time added to its request's `cost`.
        That leaves out any compiling and replaying, which are no fault of the request."""
        self._compiler, self._drafts, self._masks = compiler, drafts, masks
        self._executor = executor
        self._stopped = False

    def stop(self) -> None:
        """Makes `run` raise `CancelledError` soon. Any thread may call it."""
        self._stopped, self.lexers_are_free = True, False

    def run(self) -> dict[int, str]:
        """Fills the masks, and returns any errors by mask index."""
        constraints, drafts = self.constraints, self._drafts
        errors = self._fill_with_retries(constraints)
        for index, constraint in constraints.items():
            saved = constraint.checkpoint.num_consumed if constraint.checkpoint else 0
            if constraint.num_consumed >= saved + CHECKPOINT_TOKENS and index not in errors:
                constraint.checkpoint = constraint.fork([])
        forked = False
        # Each round goes one draft deeper, on copies, since the drafts may yet be rejected.
        while drafts and constraints:
            constraints = {
                index + 1: constraint if forked else constraint.fork(constraint.output[:])
                for index, constraint in constraints.items()
                if index in drafts
                and index not in errors
                and is_allowed(self._masks[index], drafts[index])
            }
            forked = True
            for index, constraint in constraints.items():
                constraint.add(drafts[index - 1])
            errors |= self._fill_with_retries(constraints)
        return errors

    def _fill_with_retries(self, constraints: dict[int, Constraint]) -> dict[int, str]:
        """Fills one mask for each constraint, and retries those whose lexer failed.

        A lexer that reaches one of its limits fails every matcher that shares it, permanently. So
        each of those is replayed alone: first on its lane's current lexer, which an earlier retry
        may have replaced, and then on a newly compiled one.
        """
        errors = self._fill(constraints)
        for index in list(errors):
            constraint = constraints[index]
            grammar = constraint.sampling.grammar
            for recompile in (False, True):
                self._check_stopped()
                if not (grammar and index in errors and constraint.lexer_failed()):
                    break
                if recompile:
                    self._compiler.recompile(grammar, constraint.row % LANES)
                self._start(constraint)
                del errors[index]
                errors |= self._fill({index: constraint})
        return errors

    def _fill(self, constraints: dict[int, Constraint]) -> dict[int, str]:
        """Consumes each constraint's new tokens and fills its mask. Returns any errors."""
        masks = self._masks
        lanes: list[list[tuple[LLMatcher, int]]] = [[] for _ in range(LANES)]
        unconsumed: list[tuple[LLMatcher, list[int]]] = []
        for index, constraint in constraints.items():
            if not constraint.started:
                self._start(constraint)
            if constraint.thinking is not None:
                constraint.follow_thinking()
            if (thinking := constraint.thinking) is not None:
                answer = self._answer_mask(constraint) if thinking.undecided else None
                thinking.fill_mask(masks[index], answer)
            elif (matcher := constraint.matcher) is not None:
                tokens = constraint.output[constraint.num_consumed :]
                if self.lexers_are_free and len(tokens) == 1:  # The usual case, inlined for speed.
                    matcher.consume_token(tokens[0])
                else:
                    unconsumed.append((matcher, tokens))
                constraint.num_consumed += len(tokens)
                lanes[constraint.row % LANES].append((matcher, index))
            else:
                masks[index] = ALLOW_ALL
                self.unconstrained.append(constraint)
        self._consume(unconsumed)
        # Each thread takes a contiguous part of the list, so matchers that share a lexer, and
        # would wait for each other, are listed together.
        self._compute(list(chain(*lanes)))
        errors = {}
        for index, constraint in constraints.items():
            if (matcher := constraint.matcher) is None:
                if constraint.error is not None:
                    errors[index] = constraint.error
            elif matcher.is_error():
                errors[index] = matcher.get_error().removesuffix("<non-verbose/>").strip()
            elif len(constraint.output) < constraint.sampling.min_tokens:
                _apply_min_tokens(masks[index], constraint.sampling.stop_token_ids)
        return errors

    def _start(self, constraint: Constraint) -> None:
        """Gives the constraint a new matcher and thinking state, which have consumed nothing."""
        self._check_stopped()
        sampling = constraint.sampling
        if sampling.grammar:
            initial = self._compiler.matcher(sampling.grammar, constraint.row % LANES)
            constraint.initial_matcher = initial
            constraint.matcher = initial.deep_copy()
        if sampling.thinking is not None:
            try:
                constraint.thinking = ThinkingConstraint(
                    sampling.thinking, self._compiler.tokenizer(), bool(sampling.grammar)
                )
            except Exception as failure:  # Without a grammar, this is the tokenizer's first use.
                constraint.error = f"a thinking budget does not work with this tokenizer: {failure}"
        constraint.started, constraint.num_consumed, constraint.checkpoint = True, 0, None

    def _answer_mask(self, constraint: Constraint) -> np.ndarray | None:
        """Returns the grammar's mask if all the output so far were the answer, or None if none."""
        if constraint.matcher is None:
            return None
        trial = constraint.matcher.deep_copy()
        self._consume([(trial, constraint.output)])
        if trial.is_error():
            # It may have refused a token only because its lexer has failed. Computing a mask puts
            # the request's own matcher into the error state that shows this.
            constraint.matcher.compute_bitmask()
            return None
        mask = np.frombuffer(trial.compute_bitmask(), np.int32, self._masks.shape[1])
        if trial.is_error():
            constraint.matcher = trial
        return mask

    def _consume(self, pending: list[tuple[LLMatcher, list[int]]]) -> None:
        """Advances each matcher over its tokens. Each round takes one token of every matcher."""
        position = 0
        while pending := [each for each in pending if position < len(each[1])]:
            if position and not position % REPLAY_CHUNK:
                for matcher, _ in pending:
                    self._check_stopped()
                    matcher.compute_bitmask()  # Only this resets the lexer's limit on work.
            pairs = [(matcher, tokens[position]) for matcher, tokens in pending]
            if self.lexers_are_free:
                for matcher, token in pairs:
                    self._check_stopped()
                    matcher.consume_token(token)
            else:
                self._check_stopped()
                if len(pairs) == 1:  # llguidance releases the GIL only if it is given several.
                    pairs.append((self._compiler.idle_matcher(), 0))
                (self._executor or self._own_executor).consume_token_par(pairs)
            position += 1

    def _compute(self, matchers: list[tuple[LLMatcher, int]]) -> None:
        """Writes each matcher's mask at its index."""
        if self.timed is not None and (timed := [m for m in matchers if m[1] == self.timed]):
            start = time.thread_time()
            self._compute_here(timed)
            self.constraints[self.timed].cost.add(time.thread_time() - start)
            matchers = [each for each in matchers if each[1] != self.timed]
        if self._executor is None:
            self._compute_here(matchers)
        elif matchers:
            self._check_stopped()
            fill_next_token_bitmask_par(self._executor, matchers, self._masks)

    def _compute_here(self, matchers: list[tuple[LLMatcher, int]]) -> None:
        for matcher, index in matchers:
            self._check_stopped()
            fill_next_token_bitmask(matcher, self._masks, index)

    @cached_property
    def _own_executor(self) -> LLExecutor:
        return LLExecutor(1)

    def _check_stopped(self) -> None:
        if self._stopped:
            raise CancelledError


def _apply_min_tokens(mask: np.ndarray, stop_token_ids: tuple[int, ...]) -> None:
    """Forbids the stop tokens, unless the grammar allows nothing else."""
    without_stops = mask.copy()
    forbid_tokens(without_stops, stop_token_ids)
    if without_stops.any():
        mask[:] = without_stops
