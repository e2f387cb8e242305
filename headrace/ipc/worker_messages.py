"""Defines the messages between a replica's scheduler and its worker of rank 0.

The worker opens with `WorkerReady`. The scheduler then sends steps, without waiting for each one's
result before it sends the next, and the worker answers them in order.
"""

from typing import Literal

from msgspec import Struct

from headrace.config.server_config import Dtype
from headrace.ipc.control_messages import RankControl, RankDone
from headrace.ipc.payloads import Adapter, DropAdapter, Pooling, Sampling, Span
from headrace.results import Logprobs


class CacheGroup(Struct, frozen=True):
    """Describes the pool of KV blocks of one cache group, a set of layers that attend alike."""

    window: int | None
    """A token attends to this many positions, itself included. None means all positions."""
    blocks: int
    """The pool may have this many blocks at once, if the other pools leave room for them."""
    per_page: int = 1
    """A page holds this many of its blocks. `scheduler/cache/pages.py` explains their places."""


class HostMemory(Struct, frozen=True):
    """Describes each rank's tier in host memory, which is counted in equal units."""

    units: int
    """It may grow to this many units, which are numbered from 0."""
    unit_bytes: int
    block_units: list[int]
    """A block of each pool takes this many. The pools are the cache groups, then any snapshots."""
    min_tokens: int
    """Fewer tokens than this are not worth keeping or loading."""


class TowerLimits(Struct, frozen=True):
    """Describes the worker's vision tower. Its sizes count the tokens of pictures' spans."""

    cache_tokens: int
    """The worker keeps the outputs for this many tokens. Any one picture fits."""
    token_cost: float
    """Encoding a picture takes about as long as prefilling this many tokens for each of its own."""
    two_way: bool = False
    """Whether a picture's tokens attend to each other both ways, so that no chunk may end in one.

    A step then has room for a decode in every other slot and one whole picture, even if that is
    more than `max_num_batched_tokens`.
    """


class PoolingRules(Struct, frozen=True):
    """Says how a pooling model's prompts may be scheduled.

    An encoder has no cache groups. Each of its prompts must be computed in one step, and a step of
    one prompt may have more than `max_num_batched_tokens`.
    """

    reuses_prefixes: bool
    """Whether only a prompt's last token is pooled, so that a prefix hit may skip the others."""
    trailing_pad: int | None = None
    """Any tokens with this id at the end of a prompt are to be left out."""
    generates: bool = False
    """Whether the model also takes requests that do not pool."""


class WorkerReady(Struct, tag=True, array_like=True):
    """From the worker, on each new connection to a scheduler: the limits that steps must keep.

    Any result that arrives before it was meant for the previous scheduler.
    """

    pids: list[int]
    """These are the pids of the replica's workers, in order of rank."""
    device: str
    dtype: Dtype
    max_model_len: int
    """One request of this length fits the blocks of every cache group."""
    max_num_seqs: int
    """A step has at most this many slots. It is never above `max_num_batched_tokens`."""
    max_num_batched_tokens: int
    rows: int
    """Row ids run from 1 to this.

    There are a few more rows than slots, because a request that has left the batch keeps its row
    until the steps in flight have finished.
    """
    groups: list[CacheGroup]
    pages: int
    """All blocks and recurrent state share the pages from 1 to this. Page 0 is for padding."""
    restarts: int = 0
    """This repeats the worker's `ProcessConfig.restarts`."""
    max_loras: int = 0
    """The device holds this many adapters at once. LoRA indices run from 1 to this."""
    max_drafts: int = 0
    """One request has at most this many draft tokens in one step."""
    drafting_tokens: int = 0
    """A step's decodes and drafts are at most so many together. It is zero without speculation."""
    snapshots: int = 0
    """The most snapshots of recurrent state, of a page each. It is zero without such state."""
    tower: TowerLimits | None = None
    host: HostMemory | None = None
    pooling: PoolingRules | None = None
    """This is set if the model pools. Such a request ends with its prefill."""


class Admission(Struct, array_like=True):
    """Puts a request into a row, inside a `Step`. It overwrites the row before that step runs."""

    row: int
    tokens: list[int]
    """These are the prompt's token ids, followed by those of any output so far."""
    prompt_length: int
    kv_length: int
    """The row's blocks already hold the KV of this many tokens, from the prefix cache."""
    sampling: Sampling
    score_prompt: bool = False
    """Whether to return prompt logprobs as the prompt is computed. `kv_length` is then zero."""
    spans: list[Span] = []
    """Pictures come without their pixels here. The step that needs those brings them."""
    adapter: str | None = None
    """This is the digest of the request's LoRA adapter, if it has one."""
    lora_index: int = 0
    """The worker copies the adapter to this index on the device, unless it is there already.

    No other row uses the adapter that this replaces.
    """
    snapshot: int = 0
    """This page holds the recurrent state at `kv_length`. Zero means none to restore."""
    key: int = 0
    """This identifies the request across its admissions. An older request has a lower key."""
    pooling: Pooling | None = None


class NewBlocks(Struct, array_like=True, gc=False):
    """Sets entries of a row's block table for one cache group, inside a `Step`.

    Entry i of a block table is the block that holds the positions from i * BLOCK_SIZE on.
    """

    row: int
    group: int
    first: int
    """The places in `blocks` go into the table from this entry on."""
    blocks: list[int]


class Step(Struct, tag=True, array_like=True, frozen=True):
    """From the scheduler: runs one forward pass. The worker answers with a `StepResult`."""

    rows: list[int]
    """This gives the row in each slot, for the whole batch."""
    query_lens: list[int]
    """Each slot computes this many tokens: one for a decode, and zero or more for a prefill."""
    decodes: int
    """This many leading slots are decodes, and each of them samples a token."""
    finishing: list[int]
    """These prefill slots, in ascending order, compute their last token and sample the next."""
    admissions: list[Admission]
    new_blocks: list[NewBlocks]
    drafts: list[int] = []
    """Each decode has blocks for this many draft tokens, though the worker may use fewer.

    The list is empty if the step allows no drafts.
    """
    saves: dict[int, int] = {}
    """This maps a slot to the page that stores its recurrent state after the step."""
    evicted_pictures: list[bytes] = []
    """The worker first drops the vision tower's outputs for these digests."""
    pictures: list[Span] = []
    """It then encodes these pictures, and keeps the outputs until a later step evicts them."""
    draft_budget: int = 0
    """The step may have this many drafts in all."""


class Flush(Struct, tag=True, array_like=True):
    """From the scheduler, when no step follows for now: asks for the newest step's result.

    Without it, the worker may hold that result back until it has launched another step.
    """


class Move(Struct, tag=True, array_like=True):
    """From the scheduler, and on to every rank: moves blocks on the device, between two steps."""

    pool: int
    sources: list[int]
    targets: list[int]
    after_copies: bool = False
    """Whether some of the blocks are in a `Copy` that may still be under way."""


class Copy(Struct, tag=True, array_like=True):
    """From the scheduler, and on to every rank: copies blocks between the device and the host.

    Copies run in order, each after the steps and moves before it, and beside those that follow.
    """

    number: int
    to_host: bool
    pools: list[int]
    """This and the next two have an entry for each block."""
    places: list[int]
    units: list[list[int]]


class Grow(Struct, tag=True, array_like=True):
    """From the scheduler, and on to every rank: asks for this many units of host memory in all."""

    units: int


class Copied(Struct, tag=True, array_like=True):
    """From each rank, through a socket of its own: it has done a `Copy`."""

    number: int


class Grown(Struct, tag=True, array_like=True):
    """From each rank, through that socket too, as often as its host memory grows."""

    rank: int
    units: int
    refused: bool = False
    """Whether the host has refused it any more."""


class CompileGrammar(Struct, tag=True, array_like=True):
    """From the scheduler, before a request with a new grammar is admitted.

    The worker compiles the grammar on another thread, so that no step waits for it, and answers
    with `GrammarCompiled`.
    """

    grammar: str


class AwaitMask(Struct, tag=True, array_like=True):
    """From the scheduler, for a request whose mask was late: asks for `MaskReady`."""

    key: int


class Abandon(Struct, tag=True, array_like=True):
    """From the scheduler: stops work that no request waits for any more."""

    work: str | int
    """This is the grammar of a `CompileGrammar`, or the key of a request whose mask was late."""


class AwaitTower(Struct, tag=True, array_like=True):
    """From the scheduler, at once, if the worker has a vision tower: asks for `TowerLoaded`."""


class Forwarded(Struct, tag=True, array_like=True):
    """From the scheduler, and on from rank 0 to the other ranks: a frontend's adapter message."""

    message: Adapter | DropAdapter


class GrammarCompiled(Struct, tag=True, array_like=True):
    """From the worker, in answer to `CompileGrammar`.

    It comes through a second socket, so it keeps no order with the step results.
    """

    grammar: str
    error: str | None
    """This is None if the grammar has compiled."""


class MaskReady(Struct, tag=True, array_like=True):
    """From the worker, through that socket too: the request can be admitted again."""

    key: int


class TowerLoaded(Struct, tag=True, array_like=True):
    """From the worker, through that socket too: steps may have pictures from now on."""

    error: str | None = None
    """If this is set, the tower could not be loaded, and no step may have any."""


class SampleFailure(Struct, array_like=True, frozen=True):
    """Says why no token could be sampled for a request, inside a `StepResult`."""

    kind: Literal["nan", "no_token", "grammar"]
    """The logits held NaN or infinity, every token was masked, or the grammar's matcher failed."""
    message: str


class DraftResult(Struct, array_like=True):
    """Says how one decode's draft tokens fared, inside a `StepResult`."""

    drafted: int
    """This many draft tokens were verified."""
    tokens: list[int]
    """These follow the decode's entry in `StepResult.tokens`, one for each accepted draft."""
    logprobs: list[Logprobs] | None = None
    failure: SampleFailure | None = None
    """This is set if sampling the token after `tokens` failed."""


class StepResult(Struct, tag=True, array_like=True):
    """From the worker, once for each `Step` and in the same order: what the step sampled."""

    tokens: list[int]
    """This has a token for each of the step's decodes, then for each of its finishing slots."""
    logprobs: dict[int, Logprobs] = {}
    """This maps each slot that asked for logprobs to those of its sampled token."""
    prompt_logprobs: dict[int, list[Logprobs]] = {}
    """This maps a slot to the logprobs of the prompt token after each one that it computed."""
    failures: dict[int, SampleFailure] = {}
    """This maps a slot to the failure that ends its request. Its entry in `tokens` is void."""
    verified: dict[int, DraftResult] = {}
    """This maps each decode slot that had draft tokens to their result."""
    late: list[int] = []
    """These slots were sampled without their grammar masks, which were not ready in time.

    All that their rows sample, in this step and in later ones, is void. The worker goes on with
    each mask, and keeps it until the request is admitted again or abandoned.
    """
    pooled: dict[int, bytes] = {}
    """In a pooling model, this maps each slot whose prompt ends in the step to its result."""


GrammarWork = CompileGrammar | AwaitMask | Abandon
Transfer = Move | Copy | Grow
ToWorker = Step | Flush | Transfer | GrammarWork | AwaitTower | Forwarded | RankControl
FromWorker = (
    WorkerReady | StepResult | GrammarCompiled | MaskReady | TowerLoaded | Copied | Grown | RankDone
)
