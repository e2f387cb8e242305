"""A grammar compiler for runners that may never see a grammar."""

from functools import cached_property


class LazyCompiler:
    """Makes its `GrammarCompiler` on first use, since that loads and slices a whole vocabulary."""

    def __init__(self, model):
        self._model = model

    @cached_property
    def _compiler(self):
        # This imports the frontend, which `cross_compile` has no other use for.
        from tests.support.shared_tokenizers import grammar_compiler

        return grammar_compiler(self._model)

    def __getattr__(self, name):
        return getattr(self._compiler, name)
