"""Grammar matchers and their masks. A matcher has always consumed its request's whole output.

llguidance reports a failure only through `is_error()`, and then allows nothing but EOS.
"""

import functools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
from llguidance import LLExecutor, LLMatcher, LLParserLimits
from llguidance.numpy import fill_next_token_bitmask_par

from headrace.model_config import ModelConfig
from headrace.protocol import Admission, GrammarCompiled, Sampling
from headrace.worker.grammar_tokenizer import load_tokenizer

CACHED_GRAMMARS = 128


class GrammarCompiler:
    """Compiles on a thread of its own, where llguidance releases the GIL."""

    def __init__(self, model: ModelConfig) -> None:
        self._thread = ThreadPoolExecutor(1, "grammar")
        self._tokenizer = self._thread.submit(load_tokenizer, model)
        self._compile = functools.lru_cache(CACHED_GRAMMARS)(self._compile_now)

    def compile_soon(self, grammar: str, notify: Callable[[GrammarCompiled], None]) -> None:
        def work() -> None:
            try:
                error = self._compile(grammar).get_error() or None
            except Exception as failure:  # Requests wait for this answer, whatever it is.
                error = f"structured output does not work with this tokenizer: {failure}"
            notify(GrammarCompiled(grammar, error))

        self._thread.submit(work)

    def matcher(self, grammar: str) -> LLMatcher:
        return self._compile(grammar).deep_copy()

    def _compile_now(self, grammar: str) -> LLMatcher:
        limits = LLParserLimits(verbose_errors=False)
        return LLMatcher(self._tokenizer.result(), grammar, log_level=0, limits=limits)


@dataclass
class Constraint:
    matcher: LLMatcher
    sampling: Sampling
    generated: int
    unread: int | None = None
    """A token that was drawn and is consumed before the next mask, after its result has left."""

    def add(self, token: int) -> None:
        self.unread = token
        self.generated += 1


class Grammars:
    def __init__(self, compiler: GrammarCompiler) -> None:
        self._compiler = compiler
        # Matchers of one grammar share a lexer and take turns with it, so more threads would wait.
        self._executor = LLExecutor(min(os.cpu_count() or 1, 4))
        self._by_row: dict[int, Constraint] = {}

    def admit(self, admission: Admission) -> None:
        self._by_row.pop(admission.row, None)
        if grammar := admission.sampling.grammar:
            matcher = self._compiler.matcher(grammar)
            output = admission.tokens[admission.prompt_length :]
            matcher.consume_tokens(output)
            self._by_row[admission.row] = Constraint(matcher, admission.sampling, len(output))

    def constraints(self, draw_rows: list[int]) -> dict[int, Constraint]:
        """By draw. A constraint's place among them is the index of its mask."""
        by_row = self._by_row
        return {draw: by_row[row] for draw, row in enumerate(draw_rows) if row in by_row}

    def fill_masks(self, constraints: dict[int, Constraint], masks: np.ndarray) -> dict[int, str]:
        """Returns the errors, by draw."""
        for constraint in constraints.values():
            if constraint.unread is not None:
                constraint.matcher.consume_token(constraint.unread)
                constraint.unread = None
        matchers = [(each.matcher, index) for index, each in enumerate(constraints.values())]
        fill_next_token_bitmask_par(self._executor, matchers, masks)
        errors = {}
        for index, (draw, constraint) in enumerate(constraints.items()):
            if constraint.matcher.is_error():
                errors[draw] = constraint.matcher.get_error().removesuffix("<non-verbose/>").strip()
            elif constraint.generated < constraint.sampling.min_tokens:
                _postpone_stop(masks[index], constraint.sampling.stop_token_ids)
        return errors


def _postpone_stop(mask: np.ndarray, stop_token_ids: tuple[int, ...]) -> None:
    """Apply min_tokens, unless the grammar allows nothing else."""
    narrowed = mask.view(np.uint32).copy()
    for token in stop_token_ids:
        narrowed[token // 32] &= ~np.uint32(1 << token % 32)
    if narrowed.any():
        mask[:] = narrowed.view(np.int32)
