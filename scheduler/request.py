"""Holds the scheduler's state for one request.

`tokens` and `kv_length` change only when a step's result is committed, so they never contain
placeholders. What the steps in flight will add is counted apart, in `planned_length`.
"""

from dataclasses import dataclass

from headrace.ipc.scheduler_messages import Submit
from headrace.results import Logprobs
from headrace.scheduler.cache.pages import Block


@dataclass(slots=True)
class BlockTable:
    """A request's blocks in one cache group. Entry i covers the positions from i * BLOCK_SIZE."""

    first: int
    """The entry of `blocks[0]`. Earlier entries have left the group's sliding window."""
    blocks: list[Block]
    sent: int = 0
    """The worker knows the places of the entries before this one."""


class Request:
    """A request from its submission until it is done and its row has been released."""

    def __init__(self, frontend: bytes, submit: Submit, arrival: int) -> None:
        self.frontend = frontend
        """The socket identity of the frontend that submitted the request."""
        self.id = submit.id
        self.sampling = submit.sampling
        self.pooling = submit.pooling
        self.spans = submit.spans
        self.longest_unsplit = 1
        """The most tokens that must be computed in one chunk, because they attend both ways."""
        self.cache_salt: str | int | None = submit.cache_salt
        """A request whose blocks no other may use has its `arrival` here."""
        self.adapter = submit.adapter
        self.priority = submit.priority
        self.arrival = arrival
        """The request's number in order of arrival."""
        self.priority_key = (submit.priority, arrival, arrival)
        """A request with a lower key is served first and preempted last. No two keys are equal."""
        self.stop_token_ids = frozenset(submit.sampling.stop_token_ids)
        self.prompt_length = len(submit.prompt)
        self.max_length = self.prompt_length + submit.sampling.max_tokens

        self.tokens = submit.prompt + submit.output
        """The prompt, and then the output that has been committed so far."""
        self.hashes: list[bytes] = []
        """The hashes of the leading full blocks of `tokens`. `hash_blocks` extends them."""
        self.cached_tokens: int | None = None
        """The length of the prefix hit at the first admission, or None before that."""
        self.loaded_tokens = 0
        """How much longer the request's latest load from the host made its hit."""
        self.loads = 0
        """How many loads it has waited for since it was last admitted."""
        self.is_late = False
        """Whether it is a turn of a conversation that returns too late for the host to keep it."""
        # A resumed request has already sent its prompt logprobs, with its first output.
        wants_logprobs = submit.sampling.prompt_logprobs is not None and not submit.output
        self.prompt_logprobs: list[Logprobs] | None = [] if wants_logprobs else None
        """The prompt logprobs gathered so far, or None if none are wanted or they were sent."""
        self.done = False
        """Whether it has finished, failed or been aborted. Results in flight are then discarded."""
        self.mask_is_late = False
        """Whether it sits out until its next admission. That discards results in flight too."""
        self.awaits_mask = False
        """Whether it sits out and has given up its row, but its mask is not ready yet."""

        # The rest describes a running request, and starts over with each admission.
        self.row = 0
        self.tables: list[BlockTable] = []
        """One table for each cache group."""
        self.kv_length = 0
        """The number of tokens whose KV has been computed, as of the last commit."""
        self.planned_length = 0
        """`kv_length` plus the tokens of the steps in flight, which is where the next starts."""
        self.unverified_drafts = 0
        """The drafts counted in `planned_length`. While there are any, that is an upper bound."""
        self.allocated_length = 0
        """The length up to which the request has been given blocks."""
        self.snapshot_lengths: list[int] = []
        """The lengths, ascending, at which its recurrent state is still to be saved."""
        self.saving: list[Block] = []
        """The snapshots that the steps in flight save, oldest first."""
        self.restoring: Block | None = None
        """The snapshot of its prefix hit, while the step that admits it is being planned."""
        self.hit_length = 0
        self.branch_length = 0
        """How far full attention's KV was cached. Later requests are likely to hit there."""

    @property
    def decoding(self) -> bool:
        """Whether the prefill is over, so that only the last sampled token is left to compute."""
        return self.kv_length >= max(self.prompt_length, len(self.tokens) - 1)

    @property
    def score_prompt(self) -> bool:
        """Whether prompt logprobs are still missing, so that the whole prompt must be computed."""
        gathered = self.prompt_logprobs
        return gathered is not None and len(gathered) < self.prompt_length - 1
