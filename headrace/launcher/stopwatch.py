"""Measures how long the launcher has watched a child fail to make progress.

Time in which the launcher itself did not run is left out, since the child may not have run either.
So a suspended machine, a paused container or an overloaded CPU is not blamed on the child.
"""

import time

_MAX_GAP_SECONDS = 0.5  # The launcher checks its children more often than this, if it is running.


class Stopwatch:
    """Starts when it is created, and must be read at each of the launcher's checks."""

    def __init__(self) -> None:
        self._seconds = 0.0
        self._last_read = time.monotonic()

    def read(self) -> float:
        now = time.monotonic()
        self._seconds += min(now - self._last_read, _MAX_GAP_SECONDS)
        self._last_read = now
        return self._seconds
