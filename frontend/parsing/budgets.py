"""Holds what every format shares about thinking budgets: their sizes, and what rules one out."""

from headrace.errors import InvalidRequestError
from headrace.ipc.payloads import Sampling

# The thinking budget, in tokens, that stands in for a `reasoning_effort` which the template does
# not support. Higher efforts have no budget.
EFFORT_BUDGETS = {"none": 0, "minimal": 256, "low": 1024, "medium": 4096}


def check_closers(closers: set[int], sampling: Sampling) -> None:
    """Refuses parameters that ban a token which the worker may force to close a think block."""
    if sampling.allowed_token_ids is not None and closers.difference(sampling.allowed_token_ids):
        field = "allowed_token_ids"
    elif any(len(word) == 1 and word[0] in closers for word in sampling.bad_words or ()):
        field = "bad_words"
    else:
        return
    raise InvalidRequestError(
        f"{field} must leave the tokens that end the model's thinking: {sorted(closers)}", field
    )
