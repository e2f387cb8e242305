"""Compiles grammars into llguidance matchers on background threads, and caches them.

llguidance releases the GIL while it compiles, so steps go on meanwhile. Copies of one matcher share
its lexer, and so compute their masks one at a time. To compute them in parallel, rows are divided
among `LANES` lanes, and a grammar that many requests use is compiled once for each lane.
"""

import functools
import os
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from weakref import WeakValueDictionary

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from headrace.byte_cache import ByteCache
from headrace.checkpoint.model_config import ModelConfig
from headrace.ipc.worker_messages import GrammarCompiled
from headrace.worker.grammar.tokenizer import load_tokenizer

LANES = min(os.cpu_count() or 1, 4)  # Also the number of threads that compute masks.
USES_BEFORE_COPYING = 8  # After this many matchers, a grammar is compiled for every lane.
# A grammar that takes longer to compile gets no copies, because other grammars wait for the thread.
MAX_COPY_SECONDS = 0.05
MAX_SHORT_LENGTH = 1 << 16  # Longer grammars have a thread of their own, and delay only each other.

# llguidance does not report a matcher's size. It is estimated from the grammar's length, and from
# the CPU time of compiling and of slow masks, most of which goes into building the lexer.
CACHE_BYTES = 512 << 20
_MIN_BYTES = 4 << 20  # This allows for the lexer's growth in quick masks.
_BYTES_PER_CHARACTER = 16
_BYTES_PER_SECOND = 200 << 20


@dataclass
class _CompiledGrammar:
    """A cached grammar."""

    by_lane: list[LLMatcher]
    """An unused matcher for each lane."""
    seconds: float
    """The CPU time of compiling it, and of the masks that `record_slow_mask` was told of."""
    uses: int = 0


class GrammarCompiler:
    """Owns the compile threads, llguidance's tokenizer and the cache of compiled grammars."""

    def __init__(self, model: ModelConfig) -> None:
        self.cache = ByteCache[str, _CompiledGrammar](CACHE_BYTES)
        self._short_threads = ThreadPoolExecutor(4, "grammar")
        self._long_thread = ThreadPoolExecutor(1, "long-grammar")
        self._tokenizer = self._long_thread.submit(load_tokenizer, model)
        self._queued = WeakValueDictionary[str, Future[None]]()  # The threads hold the futures.

    def compile_soon(self, grammar: str, notify: Callable[[GrammarCompiled], None]) -> None:
        """Queues a grammar for compiling. `notify` gets the result, on a compile thread."""

        def work() -> None:
            try:
                error = self._compiled(grammar).by_lane[0].get_error() or None
            except Exception as failure:  # Requests wait for `notify`, so it must always run.
                error = f"structured output does not work with this tokenizer: {failure}"
            notify(GrammarCompiled(grammar, error))

        threads = self._long_thread if len(grammar) > MAX_SHORT_LENGTH else self._short_threads
        self._queued[grammar] = threads.submit(work)

    def cancel(self, grammar: str) -> None:
        """Takes a grammar out of the queue, unless compiling it has begun."""
        if queued := self._queued.get(grammar):
            queued.cancel()

    def matcher(self, grammar: str, lane: int = 0) -> LLMatcher:
        """Returns a new matcher at the grammar's start, which shares the lane's lexer.

        A grammar that is not in the cache is compiled here, on the caller's thread.
        """
        compiled = self._compiled(grammar)
        compiled.uses += 1
        if compiled.uses == USES_BEFORE_COPYING and compiled.seconds < MAX_COPY_SECONDS:
            self._long_thread.submit(self._compile_other_lanes, grammar, compiled)
        return compiled.by_lane[lane].deep_copy()

    def idle_matcher(self) -> LLMatcher:
        """Returns a matcher that has already failed, so that giving it a token takes no time."""
        return self._failed_matcher.deep_copy()

    def recompile(self, grammar: str, lane: int) -> None:
        """Compiles the grammar again, so that the lane's later matchers get a new lexer."""
        self._compiled(grammar).by_lane[lane] = self._compile(grammar)

    def record_slow_mask(self, grammar: str, seconds: float) -> None:
        """Adds to the grammar's estimated size, for a mask that took this much CPU time."""
        if compiled := self.cache.get(grammar):
            compiled.seconds += seconds
            self._store(grammar, compiled)

    def tokenizer(self) -> LLTokenizer:
        """Returns llguidance's tokenizer once it has loaded, or raises what loading it raised."""
        return self._tokenizer.result()

    @functools.cached_property
    def _failed_matcher(self) -> LLMatcher:
        return self._compile("")

    def _compiled(self, grammar: str) -> _CompiledGrammar:
        """Returns the cache's entry, or makes one in which all lanes share one lexer."""
        if (compiled := self.cache.get(grammar)) is None:
            start = time.thread_time()
            matcher = self._compile(grammar)
            compiled = _CompiledGrammar([matcher] * LANES, time.thread_time() - start)
            self._store(grammar, compiled)
        return compiled

    def _store(self, grammar: str, compiled: _CompiledGrammar) -> None:
        size = _BYTES_PER_CHARACTER * len(grammar) + int(_BYTES_PER_SECOND * compiled.seconds)
        self.cache.put(grammar, compiled, max(size, _MIN_BYTES))

    def _compile_other_lanes(self, grammar: str, compiled: _CompiledGrammar) -> None:
        for lane in range(1, LANES):
            compiled.by_lane[lane] = self._compile(grammar)

    def _compile(self, grammar: str) -> LLMatcher:
        limits = LLParserLimits(verbose_errors=False)
        return LLMatcher(self.tokenizer(), grammar, log_level=0, limits=limits)
