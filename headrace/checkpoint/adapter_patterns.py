"""Matches the regular expressions of an adapter's configuration against module names.

PEFT uses Python's `re`, so this does too. But `re` can backtrack for years, and it stops every
other thread meanwhile. So this file runs as a program of its own, with limits on time and memory.
It imports only the standard library, to start quickly.
"""

import json
import re
import resource
import signal
import subprocess
import sys
from contextlib import suppress

CPU_SECONDS = 5.0  # A pattern for each module of a 126-layer model takes a fraction of this.
_MEMORY_BYTES = 256 << 20


def first_matches(patterns: list[str], names: list[str]) -> dict[str, int]:
    """Returns the index of the first pattern that matches each name in full, if any does.

    Raises ValueError if a pattern is invalid, or if matching passes the limits.
    """
    if not patterns:
        return {}
    command = [sys.executable, "-I", "-S", __file__, str(CPU_SECONDS)]
    done = subprocess.run(
        command, input=json.dumps([patterns, names]), capture_output=True, text=True
    )
    if done.returncode == -signal.SIGPROF:
        raise ValueError(f"matching takes more than {CPU_SECONDS:g} s; list the modules by name")
    if done.returncode:
        raise ValueError(done.stderr.strip().rpartition("\n")[2] or "matching was interrupted")
    matches: dict[str, int] = json.loads(done.stdout)
    return matches


def _match(patterns: list[str], names: list[str]) -> dict[str, int]:
    matches: dict[str, int] = {}
    for index, pattern in enumerate(patterns):
        unmatched = (name for name in names if name not in matches)
        matches |= dict.fromkeys(filter(re.compile(pattern).fullmatch, unmatched), index)
    return matches


if __name__ == "__main__":
    with suppress(ValueError, OSError):  # Not every system has this limit.
        resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES, _MEMORY_BYTES))
    signal.setitimer(signal.ITIMER_PROF, float(sys.argv[1]))  # Its SIGPROF ends the process.
    json.dump(_match(*json.load(sys.stdin)), sys.stdout)
