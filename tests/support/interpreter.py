"""Half of the time of Triton's interpreter goes to work that changes no result."""

from dataclasses import replace
from functools import cache

from triton.runtime import interpreter


def skip_idle_work():
    # Only in debug mode does anything look at these checks' outcome.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=builder.options.debug)

    # It patches the language at every call of a function, where once in a launch will do.
    patch = interpreter._patch_lang = cache(interpreter._patch_lang)
    launch = interpreter.GridExecutor.__call__

    def launch_afresh(*args, **kwargs):
        patch.cache_clear()
        return launch(*args, **kwargs)

    interpreter.GridExecutor.__call__ = launch_afresh
