"""Paces the worker: chooses each step's token budget, and how many steps are in flight.

A step of decodes is bound by reading the weights, so a few hundred prompt tokens can be added to it
for half of their usual cost. Spreading a short backlog of prompt tokens over a few such steps
therefore raises throughput, and shortens the pause that running streams see.
"""

from collections import deque

from headrace.ipc.worker_messages import Step, StepResult

SPREAD_STEPS = 3
# A backlog of more tokens than this keeps the matmuls busy anyway, and should not wait.
MAX_SPREAD_TOKENS = 2048
# Matmuls cost about the same from just above one multiple of this many tokens up to the next.
TOKEN_MULTIPLE = 256

USUAL_DEPTH = 2
MAX_DEPTH = 3
_SHORT_STEP_SECONDS = 0.0015
_TIMED_STEPS = 8  # Results can arrive in bursts, so one gap between them says little.


def token_budget(limit: int, decodes: int, backlog: int) -> int:
    """Returns the most tokens for a step, given the `backlog` of prompt tokens that are ready."""
    if not decodes or backlog > MAX_SPREAD_TOKENS:
        return limit
    target = decodes + max(backlog // SPREAD_STEPS, TOKEN_MULTIPLE // 2)
    return min(-(-target // TOKEN_MULTIPLE) * TOKEN_MULTIPLE, limit)


class DraftRoom:
    """Finds room for drafts in steps that also have prefills.

    A GPU's matmuls take as long for a partly filled tile of tokens as for a full one. A tile has
    `drafting_tokens`, and drafts may fill a step's last tile but never add another. So prefills
    leave room for as many drafts as the worker made in its last step without prefills.
    """

    def __init__(self, drafting_tokens: int, limit: int) -> None:
        self._tile, self._limit = drafting_tokens, limit
        self._recent = 0

    def note_result(self, step: Step, result: StepResult) -> None:
        if self._tile and len(step.rows) == step.decodes:
            self._recent = sum(each.drafted for each in result.verified.values())

    def reserved(self, decodes: int) -> int:
        """Returns the tokens to keep free for drafts: at most half of what the decodes leave."""
        most = min(self._tile - decodes, (self._limit - decodes) // 2) if decodes else 0
        return max(min(self._recent, most), 0)

    def budget(self, decodes: int, tokens: int) -> int:
        """Returns how many drafts a step of so many decodes, and tokens in all, may have."""
        if decodes >= self._tile:
            return 0
        return min(self._tile - decodes, -tokens % self._tile, self._limit - tokens)


class Pipeline:
    """Chooses how many steps are in flight, from the times at which their results arrive.

    With one step running and one queued behind it, a result has a whole step's time to reach the
    scheduler and come back as the next step. A small model's step on a GPU can be shorter than
    that, so a third step then waits in the worker's socket. It makes a new request wait one more
    short step.
    """

    def __init__(self, on_gpu: bool) -> None:
        self.depth = USUAL_DEPTH
        self._on_gpu = on_gpu
        self._arrivals: deque[float] = deque(maxlen=_TIMED_STEPS + 1)

    def note_result(self, now: float) -> None:
        self._arrivals.append(now)
        is_short = (
            len(self._arrivals) > _TIMED_STEPS
            and now - self._arrivals[0] < _TIMED_STEPS * _SHORT_STEP_SECONDS
        )
        self.depth = MAX_DEPTH if self._on_gpu and is_short else USUAL_DEPTH
