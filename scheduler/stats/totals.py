"""Holds a replica's running totals, which outlive both its workers and its schedulers.

The scheduler process maps them from a file in the server's private folder. Counting is then a plain
write to memory, and a scheduler that is killed loses nothing that it had counted.
"""

import ctypes
import mmap
from pathlib import Path

_NAMES = (
    "steps",
    "prompt_tokens",
    "cached_tokens",
    "host_cached_tokens",
    "generated_tokens",
    "preemptions",
    "failed_requests",
    "nan_requests",
    "drafts",
    "draft_tokens",
    "accepted_tokens",
)


class Totals(ctypes.Structure):
    """The counters that `Stats` reports under the same names. `Totals()` is kept only in memory."""

    _fields_ = tuple((name, ctypes.c_int64) for name in _NAMES)

    def as_dict(self) -> dict[str, int]:
        return {name: getattr(self, name) for name in _NAMES}


def map_totals(path: Path) -> Totals:
    """Returns the totals that are kept in a file, which starts with zeros if it is new."""
    with path.open("a+b", buffering=0) as file:
        if file.tell() == 0:
            file.write(bytes(Totals()))
        return Totals.from_buffer(mmap.mmap(file.fileno(), 0))
