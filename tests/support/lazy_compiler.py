"""A grammar compiler for runners that may never see a grammar."""

from functools import cached_property

from headrace.worker.grammar.compiler import GrammarCompiler


class LazyCompiler:
    """Makes its `GrammarCompiler` on first use, since that loads and slices a whole vocabulary."""

    def __init__(self, model):
        self._model = model

    @cached_property
    def _compiler(self):
        return GrammarCompiler(self._model)

    def __getattr__(self, name):
        return getattr(self._compiler, name)
