"""Every message between processes. Each is one ZeroMQ frame of msgpack; nothing is pickled.

    client ── ToFrontend ──► frontend ── ToScheduler ──► scheduler ── ToWorker ──► worker
           ◄── ToClient ───           ◄─ FromScheduler ─           ◄─ FromWorker ─

Structs marked `array_like` travel with every step or token, so they leave their field names out.
"""

from typing import Literal

from msgspec import Struct

from headrace.config import Dtype, ServerConfig
from headrace.model_config import ModelConfig
from headrace.params import Prompt, SamplingParams
from headrace.results import Completion, Logprobs

BLOCK_SIZE = 16
MAX_LOGPROBS = 128
MAX_LOGIT_BIAS = 4096
# A request's bad words, plus its stop ids under min_tokens, must fit the worker's row.
MAX_BANS = 1024
MAX_BAN_TOKENS = 4096
THINKING_SPACE = " \t\r\n"  # What may come before the tag that opens a think block.

Role = Literal["launcher", "frontend", "scheduler", "worker"]


class Process(Struct):
    role: Role
    pid: int


# Launcher and children


class Assignment(Struct):
    """All that a child is told; it arrives as one line of JSON on standard input."""

    config: ServerConfig
    model: ModelConfig
    client_address: str
    """The frontend binds a ROUTER here."""
    http_fds: list[int]
    """Bound TCP sockets that the frontend inherits."""
    request_addresses: list[str]
    """Each replica's scheduler binds a ROUTER at its own, for frontends."""
    step_addresses: list[str]
    """Likewise for its first worker."""
    report_address: str
    """The launcher binds a PULL here."""
    draft_model: ModelConfig | None = None
    private_folder: str = ""
    step_key: str | None = None
    """If steps travel over TCP."""
    startup_seconds: float = 600
    replica: int = 0
    rank: int = 0
    """Among its replica's workers, or among the frontends."""
    crew: list[int] = []
    """Their pids."""
    restarts: int = 0
    """How many came before it in its place."""


class Serving(Struct, tag=True):
    """From the frontend: a request sent now to this replica succeeds."""

    engine: "EngineInfo"
    replica: int
    frontend: int


class Failed(Struct, tag=True):
    """From a child about itself, or about another that hangs."""

    role: Role
    replica: int
    restarts: int
    message: str


# Client and frontend. A client numbers its calls, and each reply repeats the number.


class Generate(Struct, tag=True, forbid_unknown_fields=True):
    """Answered by `Pieces` until one is `done`, or by a `Failure`, which ends every choice."""

    call: int
    prompts: list[Prompt]
    params: list[SamplingParams]
    """One for all prompts, or one for each. Choices are numbered through the prompts in order."""
    stream: bool
    """If false, each choice comes whole, as soon as it finishes."""


class Cancel(Struct, tag=True, forbid_unknown_fields=True):
    """Finish the open choices of a `Generate` with the reason "abort". Unknown calls are fine."""

    call: int


class Tokenize(Struct, tag=True, forbid_unknown_fields=True):
    call: int
    prompt: Prompt
    add_special_tokens: bool = True
    truncate_prompt_tokens: int | None = None


class Detokenize(Struct, tag=True, forbid_unknown_fields=True):
    call: int
    token_ids: list[int]
    skip_special_tokens: bool = False


class Ping(Struct, tag=True, forbid_unknown_fields=True):
    call: int


class Pieces(Struct, tag=True):
    call: int
    pieces: list[Completion]
    done: bool


class Tokenized(Struct, tag=True):
    call: int
    token_ids: list[int]


class Detokenized(Struct, tag=True):
    call: int
    text: str


class Pong(Struct, tag=True):
    call: int
    model: str
    ready: bool


class Failure(Struct, tag=True):
    call: int | None
    """None if the frame was too broken to tell."""
    kind: Literal["invalid", "generation", "unavailable"]
    message: str
    param: str | None = None
    code: str | None = None


# Frontend and scheduler


class Thinking(Struct, frozen=True, kw_only=True):
    """A think block that may lead the reply. A grammar binds only what follows it.

    Each table is indexed by how many bytes of the tag the reply so far ends with.
    """

    start: bytes
    """The opening tag, or nothing if the prompt has opened the block."""
    end: bytes
    gap: bytes
    """What is written between the closing tag and an answer that a grammar or the budget begins."""
    tag_tokens: dict[int, bytes]
    """The tags that are tokens of their own."""
    budget: int | None = None
    """After this many tokens inside the block, it is closed."""
    openers: list[list[int]]
    """The tokens that go on with the opening tag."""
    closers: list[int]
    """The token to force next, through the closing tag and the gap."""
    overruns: list[list[int]]
    """The tokens that would end the block and run on into the answer, past its grammar."""


class Sampling(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A request's controls, validated and resolved: no defaults are left to look up."""

    max_tokens: int
    """With the prompt, never more than the context. Zero only when scoring a prompt."""
    seed: int = 0
    """A signed 64-bit integer."""
    temperature: float = 0.0
    top_k: int = 0
    """Zero for no limit."""
    top_p: float = 1.0
    min_p: float = 0.0
    stop_token_ids: tuple[int, ...] = ()
    """Every id that ends the request, the model's EOS ids included."""
    min_tokens: int = 0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: dict[int, float] | None = None
    allowed_token_ids: list[int] | None = None
    bad_words: list[list[int]] | None = None
    grammar: str | None = None
    """In llguidance's form, and known to compile."""
    thinking: Thinking | None = None
    logprobs: int | None = None
    prompt_logprobs: int | None = None


class Embeds(Struct, frozen=True):
    """A prompt's embeddings, row-major. The prompt's token ids are all -1."""

    dtype: Dtype
    data: bytes


class Factor(Struct, frozen=True):
    dtype: Dtype
    data: memoryview


class LoraModule(Struct, frozen=True):
    """Adds `scale * up @ down` to a projection. They are [outputs, rank] and [rank, inputs]."""

    name: str
    rank: int
    scale: float
    down: Factor
    up: Factor


class Adapter(Struct, tag=True, frozen=True):
    """Passed on to the worker, which keeps it until `DropAdapter`. It precedes its requests."""

    digest: str
    """Of all that follows."""
    modules: list[LoraModule]


class DropAdapter(Struct, tag=True):
    """Passed on too. Every request for the adapter has ended or been aborted."""

    digest: str


class Hello(Struct, tag=True):
    """Answered by `EngineInfo` once the worker can take steps."""


class Submit(Struct, tag=True, omit_defaults=True):
    id: int
    """Minted by the frontend, and never used again."""
    prompt: list[int]
    sampling: Sampling
    output: list[int] = []
    """Tokens generated earlier, to resume after. They count towards `max_tokens`."""
    embeds: Embeds | None = None
    priority: int = 0
    """Lower is served first and preempted last."""
    cache_salt: str | None = None
    adapter: str | None = None
    """Its digest."""


class Abort(Struct, tag=True):
    """Not answered. Ids that have already finished are fine."""

    ids: list[int]


class AskStats(Struct, tag=True):
    """Answered by `Stats`, in order."""


class EngineInfo(Struct, tag=True, array_like=True):
    device: str
    dtype: Dtype
    max_model_len: int
    kv_cache_tokens: int
    processes: list[Process]
    restarts: dict[Role, int] = {}


class Output(Struct, array_like=True, omit_defaults=True, gc=False):
    """News of one request.

    One with no tokens and no `finish_reason` tells that the request has entered the batch for the
    first time. It comes once, before any other, and ends the time that counts as queueing.
    """

    id: int
    offset: int
    """How many output tokens precede these."""
    token_ids: list[int]
    finish_reason: Literal["stop", "length", "error"] | None = None
    logprobs: list[Logprobs] | None = None
    cached_tokens: int = 0
    """Only in a request's first output after that of its admission, like `prompt_logprobs`."""
    prompt_logprobs: list[Logprobs] | None = None
    """For each prompt token but the first."""
    error: str | None = None
    own_fault: bool = False
    """Whether the error comes of what the request asked for."""


class Outputs(Struct, tag=True, array_like=True):
    outputs: list[Output]


class Interrupted(Struct, tag=True, array_like=True):
    """The worker is gone. The scheduler forgets everything and hangs up, to start over."""

    suspects: list[int]
    """The requests that the worker was busy with."""


class Slot(Struct):
    row: int
    decoding: bool
    prompt_tokens: int
    computed_tokens: int


class Stats(Struct, tag=True, array_like=True, kw_only=True):
    running: int
    waiting: int
    kv_blocks_used: int
    kv_blocks_total: int
    steps: int
    prompt_tokens: int
    cached_tokens: int
    generated_tokens: int
    preemptions: int
    failed_requests: int
    nan_requests: int
    worker_restarts: int
    scheduler_restarts: int
    drafts: int
    """How often a request brought drafts to a step."""
    draft_tokens: int
    accepted_tokens: int
    slots: list[Slot]


# Scheduler and worker


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_SIZE)


def window_blocks(window: int) -> int:
    """The most blocks that one token's window touches."""
    return blocks_for(window - 1) + 1


class CacheGroup(Struct, frozen=True):
    """Layers that attend alike. Each group has its own pool of blocks."""

    window: int | None
    """How many positions a token attends to, itself included; None for all."""
    blocks: int
    """Ids run from 1 to this; block 0 absorbs the writes of padding."""


class WorkerReady(Struct, tag=True, array_like=True):
    """Sent to each new scheduler. Any result that comes before it was meant for the last one."""

    pids: list[int]
    """By rank."""
    device: str
    dtype: Dtype
    max_model_len: int
    """One request of this length fits every group."""
    max_num_seqs: int
    """The most slots in a step, and no more than `max_num_batched_tokens`."""
    max_num_batched_tokens: int
    rows: int
    """Ids run from 1 to this, a few more than slots for requests that are draining."""
    groups: list[CacheGroup]
    restarts: int = 0
    places: int = 0
    """For adapters. They are numbered from 1."""
    max_drafts: int = 0
    """For one request in one step."""
    drafting_tokens: int = 0
    """Drafts never take a step beyond this many tokens."""
    snapshots: int = 0
    """Of recurrent state, numbered from 1. Zero if the model has no such state."""


class Admission(Struct, array_like=True):
    """Overwrites a whole row, before the step that carries it."""

    row: int
    tokens: list[int]
    """The prompt, then any output so far."""
    prompt_length: int
    kv_length: int
    """Tokens whose KV is already in the row's blocks: the prefix hit."""
    sampling: Sampling
    score_prompt: bool = False
    """Whether to return prompt logprobs as the prompt is computed. `kv_length` is then zero."""
    embeds: Embeds | None = None
    adapter: str | None = None
    place: int = 0
    """Where the adapter goes, unless it lies there already. No other row uses what it replaces."""
    snapshot: int = 0
    """The recurrent state at `kv_length`, if there is one to restore."""


class NewBlocks(Struct, array_like=True, gc=False):
    """Entries of a row's block table. Entry i holds the positions from i * BLOCK_SIZE on."""

    row: int
    group: int
    first: int
    blocks: list[int]


class Step(Struct, tag=True, array_like=True, frozen=True):
    """One forward pass. `rows` and `widths` are the whole slot table, in order."""

    rows: list[int]
    widths: list[int]
    """Tokens to compute for each slot: one for a decode, zero or more for a prefill."""
    decodes: int
    """This many leading slots are decodes, and each draws a token."""
    finishing: list[int]
    """The prefill slots, ascending, that reach their last token here and draw the next."""
    admissions: list[Admission]
    new_blocks: list[NewBlocks]
    drafts: list[int] = []
    """For each decode, or for none: how many drafts it has blocks for. The worker may use fewer."""
    saves: dict[int, int] = {}
    """By slot: the snapshot that takes its recurrent state after this step."""


class Flush(Struct, tag=True, array_like=True):
    """No step follows for now. Without this, a worker may hold its newest step's result."""


class CompileGrammar(Struct, tag=True, array_like=True):
    """Compile beside the step loop and answer `GrammarCompiled`, so that no step waits for it."""

    grammar: str


class Forwarded(Struct, tag=True, array_like=True):
    message: Adapter | DropAdapter


class Relayed(Struct, tag=True, array_like=True):
    """From rank 0 to the others."""

    step: Step
    drafts: dict[int, int]
    """By slot."""


class Reset(Struct, tag=True, array_like=True):
    """From rank 0 to the others: a new scheduler has come."""


class GrammarCompiled(Struct, tag=True, array_like=True):
    """Comes from a second socket of the worker, in no order with step results."""

    grammar: str
    error: str | None


class DrawFailure(Struct, array_like=True, frozen=True):
    kind: Literal["nan", "no_token", "grammar"]
    message: str


class Verified(Struct, array_like=True):
    """What came of a decode's drafts."""

    drafted: int
    tokens: list[int]
    """Those after its first: one for each draft that was right."""
    logprobs: list[Logprobs] | None = None
    failure: DrawFailure | None = None
    """The draw after these tokens failed."""


class StepResult(Struct, tag=True, array_like=True):
    """One for each step, in order. Draws are the step's decodes, then its finishing slots."""

    tokens: list[int]
    """For each draw."""
    logprobs: dict[int, Logprobs] = {}
    """By slot."""
    prompt_logprobs: dict[int, list[Logprobs]] = {}
    """By slot: for the prompt token after each token computed."""
    failures: dict[int, DrawFailure] = {}
    """By slot. The request fails, and its entry in `tokens`, if it has one, means nothing."""
    verified: dict[int, Verified] = {}
    """By slot, for the decodes that had drafts."""


ToLauncher = Serving | Failed
ToFrontend = Generate | Cancel | Tokenize | Detokenize | Ping
ToClient = Pieces | Tokenized | Detokenized | Pong | Failure
ToScheduler = Hello | Submit | Abort | AskStats | Adapter | DropAdapter
FromScheduler = EngineInfo | Outputs | Stats | Interrupted
ToWorker = Step | Flush | CompileGrammar | Forwarded
ToFollower = Relayed | Forwarded | Reset
FromWorker = WorkerReady | StepResult | GrammarCompiled
