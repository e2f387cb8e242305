"""Checks that a grammar compiles, which can take any amount of time and memory.

The server therefore gets here only inside one of the helper processes of `helpers.py`.
"""

import json
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

_MAX_PROBLEM_LENGTH = 1000


def join_grammars(bodies: list[dict[str, Any]]) -> str:
    """Returns llguidance's grammar text. The first body is the root, and may refer to others."""
    return json.dumps({"grammars": bodies}, separators=(",", ":"))


def find_problem(grammar: str) -> str:
    """Returns why the grammar cannot be used, or "" if it can."""
    # Unlike `validate_grammar`, a matcher notices a grammar that matches nothing.
    limits = LLParserLimits(verbose_errors=False)
    matcher = LLMatcher(LLTokenizer("byte"), grammar, log_level=0, limits=limits)
    matcher.compute_bitmask()
    error = matcher.get_error().removesuffix("<non-verbose/>").partition("<backtrace>")[0].strip()
    if error.startswith("NoExtension"):
        return "no text matches it"
    if "symbols.len() < u16::MAX" in error:
        return "it is too large"
    return (error or "; ".join(matcher.get_grammar_warnings()))[:_MAX_PROBLEM_LENGTH]
