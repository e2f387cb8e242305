"""Defines the messages from a replica's worker of rank 0 to its other tensor-parallel ranks.

The other ranks, its followers, never answer it. They tell the scheduler only about their transfers
and control commands.
"""

from msgspec import Struct

from headrace.ipc.control_messages import RankControl
from headrace.ipc.worker_messages import Forwarded, Step, Transfer


class Relayed(Struct, tag=True, array_like=True):
    """From rank 0 to each follower, before every forward pass: the step that all ranks run."""

    step: Step
    drafts: dict[int, int]
    """This maps each slot that has draft tokens to their number, which rank 0 has decided."""


class Reset(Struct, tag=True, array_like=True):
    """From rank 0 to each follower, when it greets a new scheduler: drop the old one's adapters."""


ToFollower = Relayed | Transfer | Forwarded | RankControl | Reset
