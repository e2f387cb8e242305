"""Defines the messages between a frontend and a replica's scheduler.

A frontend opens each connection with `Hello`, and sends nothing else until `EngineInfo` answers it.
The scheduler closes the connection when it loses its worker, and the frontend then starts over.
"""

from typing import Literal

from msgspec import Struct

from headrace.config.server_config import Dtype
from headrace.ipc.control_messages import Control, ControlDone
from headrace.ipc.payloads import Adapter, DropAdapter, Pooling, Sampling, Span
from headrace.results import Logprobs

Role = Literal["launcher", "frontend", "scheduler", "worker"]


class Process(Struct):
    """Identifies one of the server's processes, for `/status`."""

    role: Role
    pid: int


class Hello(Struct, tag=True):
    """From a frontend, first on each connection. `EngineInfo` answers once the worker is ready."""


class Submit(Struct, tag=True, omit_defaults=True):
    """From a frontend: adds one request, or resumes one after a restart. `Outputs` answer it."""

    id: int
    """The frontend gives each request a new id, which it never uses for another."""
    prompt: list[int]
    sampling: Sampling
    output: list[int] = []
    """A resumed request has already generated these tokens. They count towards `max_tokens`."""
    spans: list[Span] = []
    """These are the prompt's pictures in ascending order, or its embeddings."""
    priority: int = 0
    """A request with a lower value is served sooner and preempted later."""
    cache_salt: str | None = None
    """Only requests with the same salt share blocks of the prefix cache."""
    adapter: str | None = None
    """This is the digest of the request's LoRA adapter, if it has one."""
    pooling: Pooling | None = None
    """This is set if the prompt is to be pooled. `max_tokens` is then zero."""


class Abort(Struct, tag=True):
    """From a frontend: drops requests. It has no answer, and ids that have finished are ignored."""

    ids: list[int]


class AskStats(Struct, tag=True):
    """From a frontend: asks for `Stats`. The answers come in the order of the questions."""


class EngineInfo(Struct, tag=True, array_like=True):
    """From the scheduler, in answer to `Hello`: describes the replica, which can now serve."""

    device: str
    dtype: Dtype
    max_model_len: int
    kv_cache_tokens: int
    processes: list[Process]
    """These are the scheduler and then its workers, in order of rank."""
    restarts: dict[Role, int] = {}
    """This holds `ProcessConfig.restarts` of the "worker" and of the "scheduler"."""
    host_cache_tokens: int = 0
    """The tier in host memory holds about this many more tokens."""


class Output(Struct, array_like=True, omit_defaults=True, gc=False):
    """One request's new tokens, or its end, inside `Outputs`.

    An output with no tokens and no `finish_reason` says that the request has entered the batch for
    the first time. It comes once, before any other, and ends the time that counts as queueing.
    """

    id: int
    offset: int
    """This many of the request's output tokens come before `token_ids`."""
    token_ids: list[int]
    finish_reason: Literal["stop", "length", "error"] | None = None
    logprobs: list[Logprobs] | None = None
    """This has an entry for each of `token_ids`, if the request asked for logprobs."""
    cached_tokens: int = 0
    """This many prompt tokens were found in the prefix cache.

    Like `prompt_logprobs`, it is set only in the first output after that of the admission.
    """
    prompt_logprobs: list[Logprobs] | None = None
    """This has an entry for each prompt token but the first."""
    error: str | None = None
    """This is the message that goes with the `finish_reason` "error"."""
    caused_by_request: bool = False
    """Whether the request itself is to blame for the error, and not the server."""
    pooled: bytes | None = None
    """This is a pooling model's result, in little-endian float32. It comes with "stop"."""


class Outputs(Struct, tag=True, array_like=True):
    """From the scheduler, after each turn of its loop that has any: one frontend's new outputs."""

    outputs: list[Output]


class Interrupted(Struct, tag=True, array_like=True):
    """From the scheduler, when its worker is gone, to each frontend that had requests under way.

    The scheduler then forgets all requests and closes the connection.
    """

    suspects: list[int]
    """The worker was busy with these requests, so one of them may have crashed it."""


class Slot(Struct):
    """Describes the request in one slot of the batch, inside `Stats`."""

    row: int
    decoding: bool
    prompt_tokens: int
    computed_tokens: int
    """This many of the request's tokens are in the KV cache."""


class Stats(Struct, tag=True, array_like=True, kw_only=True):
    """From the scheduler, in answer to `AskStats`: its load now, and its totals.

    The totals run from the server's start, through any replacement of the worker or the scheduler.
    """

    running: int
    waiting: int
    kv_blocks_used: int
    kv_blocks_total: int
    steps: int
    prompt_tokens: int
    """This counts the prompt tokens of all admitted requests, `cached_tokens` included."""
    cached_tokens: int
    generated_tokens: int
    preemptions: int
    failed_requests: int
    nan_requests: int
    """This counts the failed requests whose logits held NaN or infinity."""
    worker_restarts: int
    scheduler_restarts: int
    drafts: int
    """This counts how often a request brought draft tokens to a step."""
    draft_tokens: int
    accepted_tokens: int
    slots: list[Slot]
    host_cached_tokens: int = 0
    """This many of `cached_tokens` were loaded from host memory."""
    host_bytes_used: int = 0
    host_bytes_total: int = 0
    """The tier in host memory may grow to this size, over all ranks. It is zero if that is off."""


ToScheduler = Hello | Submit | Abort | AskStats | Adapter | DropAdapter | Control
FromScheduler = EngineInfo | Outputs | Stats | Interrupted | ControlDone
