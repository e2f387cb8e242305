"""Builds a request's token masks until its answer begins.

The masks close the think block when its token budget is spent, and keep a grammar from applying
before the answer. `ThinkScanner`, which the frontend also uses, finds the block. The state is a
function of the output tokens alone, so replaying them rebuilds it after a preemption.
"""

import copy

import numpy as np
from llguidance import LLTokenizer

from headrace.ipc.payloads import Thinking
from headrace.thinking import Stage, ThinkScanner
from headrace.worker.grammar.bitmask import ALLOW_ALL, allow_tokens, forbid_tokens


class ThinkingConstraint:
    """Follows one request's output from its first token to the start of its answer."""

    def __init__(self, rules: Thinking, tokenizer: LLTokenizer, has_grammar: bool) -> None:
        self.done = False
        """Whether the answer has begun, after which this object is not used."""
        self._rules = rules
        self._tokenizer = tokenizer
        self._has_grammar = has_grammar
        self._scanner = ThinkScanner(rules.start, rules.end, rules.gap)
        self._thinking_tokens = 0

    @property
    def opened(self) -> bool:
        """Whether there is a block. If there is none, the answer began with the first token."""
        return self._scanner.opened

    @property
    def undecided(self) -> bool:
        """Whether the output so far may begin either a block or the answer."""
        return self._scanner.stage is Stage.UNDECIDED

    def fork(self) -> "ThinkingConstraint":
        """Returns an independent copy."""
        forked = copy.copy(self)
        forked._scanner = copy.copy(self._scanner)
        return forked

    def consume(self, token: int) -> None:
        """Advances over one output token."""
        scanner = self._scanner
        self._thinking_tokens += scanner.opened
        scanner.feed(self._rules.tag_tokens.get(token) or self._tokenizer.decode_bytes([token]))
        if scanner.stage is Stage.GAP:
            # The gap is forced only after a forced closing tag, or before a grammar's answer.
            self.done = not self._has_grammar and not self._budget_spent
        else:
            self.done = scanner.stage is Stage.ANSWERING

    def fill_mask(self, mask: np.ndarray, answer_mask: np.ndarray | None) -> None:
        """Writes the bitmask of the tokens that may come next.

        While `undecided`, `answer_mask` is the grammar's mask, if it accepts the output so far.
        """
        rules, stage, matched = self._rules, self._scanner.stage, self._scanner.matched
        if stage is Stage.GAP:
            _force_token(mask, rules.closers[len(rules.end) + matched])
        elif stage is Stage.THINKING and self._budget_spent:
            _force_token(mask, rules.closers[matched])
        elif not self._has_grammar:
            mask[:] = ALLOW_ALL
        elif stage is Stage.THINKING:
            # The reply must not end, or run on into the answer, before the grammar applies.
            mask[:] = ALLOW_ALL
            forbid_tokens(mask, self._tokenizer.eos_tokens + rules.overruns[matched])
        else:  # The model may start its answer or open a block.
            mask[:] = 0 if answer_mask is None else answer_mask
            allow_tokens(mask, rules.openers[matched])

    @property
    def _budget_spent(self) -> bool:
        return self._rules.budget is not None and self._thinking_tokens >= self._rules.budget


def _force_token(mask: np.ndarray, token: int) -> None:
    mask[:] = 0
    allow_tokens(mask, [token])
