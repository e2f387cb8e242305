"""Defines the control channel: commands that are answered once a whole replica has done them.

    frontend ── Control ──► scheduler ── RankControl ──► worker, rank 0 ── RankControl ──► others
             ◄─ ControlDone ─         ◄────────────── RankDone, from each rank ──────────────┘

The scheduler does its commands in order, and each while no step or copy is in flight. All outputs
from before a command reach the frontend before its answer. `ConfirmAdapter` alone does not stop the
steps, and may be answered out of turn. Doing a command twice is the same as doing it once.
"""

from typing import Literal

from msgspec import Struct

from headrace.ipc.weight_messages import WeightCommand


class Pause(Struct, tag=True):
    """Plans no more steps. Running requests keep their rows and blocks, and new ones queue."""


class Resume(Struct, tag=True):
    """Undoes `Pause`."""


class ResetCache(Struct, tag=True):
    """Empties the prefix cache, with its snapshots, its tier in host memory and its pictures."""

    recompute: bool = False
    """Whether to preempt running requests. If not, they keep their KV, and share it with none."""


class KeepOnlyKv(Struct, tag=True):
    """Follows a weight update whose caller wants to keep the KV cache.

    It drops the rest of what the old weights computed: the vision tower's outputs, which no cache
    salt keeps apart, and the logprobs of prompts that are not yet fully scored.
    """


class ConfirmAdapter(Struct, tag=True):
    """Waits until every rank has made ready an `Adapter` that was sent before."""

    digest: str


class Residency(Struct, tag=True, frozen=True):
    """Frees memory or takes it back. No step may run until both kinds are on the device again."""

    weights: Literal["device", "host", "discarded"]
    """Weights that were discarded come back as zeros."""
    kv_cache: bool
    """Whether the KV cache has its memory. `ResetCache` must recompute before this is false."""


RankCommand = ConfirmAdapter | Residency | WeightCommand
"""The commands that the scheduler passes on to every rank. `worker/commands.py` does them."""
Command = Pause | Resume | ResetCache | KeepOnlyKv | RankCommand


class Control(Struct, tag=True):
    """From a frontend: a command, which `ControlDone` answers."""

    id: int
    command: Command
    timeout: float | None = None
    """A worker that takes more seconds is replaced. None means as long as it may take to start."""


class Failure(Struct, frozen=True):
    """Says why a rank could not do a command."""

    message: str
    refused: bool
    """Whether the command was at fault, and the rank has changed nothing."""


class ControlDone(Struct, tag=True, array_like=True):
    """From the scheduler, once it and all ranks have done a `Control`, or have failed to."""

    id: int
    failures: dict[int, Failure] = {}
    """This maps each rank that failed to the cause."""


class RankControl(Struct, tag=True, array_like=True):
    """From the scheduler, and on from rank 0 to the other ranks. Each answers with `RankDone`."""

    number: int
    """No other scheduler of this worker uses the same number."""
    command: RankCommand


class RankDone(Struct, tag=True, array_like=True):
    """From each rank, through the socket of its other threads."""

    number: int
    rank: int
    failure: Failure | None = None
