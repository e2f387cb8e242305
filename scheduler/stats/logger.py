"""Logs a line of throughput and queue statistics every few seconds while the server is busy.

An interval starts when there is work, and ends with its line. Outside an interval no timer is set,
so an idle scheduler sleeps. The line holds only counts, never any of a request's content.
"""

import logging
import math
import os
import time
from collections.abc import Callable
from contextlib import suppress

from headrace.errors import StartupError
from headrace.ipc.scheduler_messages import Stats

logger = logging.getLogger(__name__)

_MAX_SECONDS = 86_400  # One day.
_VARIABLES = ("HEADRACE_LOG_STATS_INTERVAL", "VLLM_LOG_STATS_INTERVAL")


def read_interval() -> float:
    """Returns the seconds between lines, from the environment. Zero turns the lines off."""
    name = next(filter(os.getenv, _VARIABLES), "")
    text = os.getenv(name, "5")
    with suppress(ValueError):
        if 0 <= float(text) <= _MAX_SECONDS:
            return float(text)
    raise StartupError(f"{name} must be from 0 to {_MAX_SECONDS} seconds, not {text!r}")


class StatsLogger:
    """Writes the line. The socket loop calls `log_if_due` before each wait for a message."""

    def __init__(
        self,
        get_stats: Callable[[], Stats],
        interval_seconds: float,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._get_stats = get_stats
        self._interval = interval_seconds
        self._clock = clock
        self._previous = get_stats()  # As of the last line.
        self._started: float | None = None  # When the current interval began, if there is one.

    def log_if_due(self, busy: bool) -> int:
        """Logs the line if it is due. Returns the milliseconds until the next, or -1 for never."""
        if self._started is None and not (busy and self._interval):
            return -1
        now = self._clock()
        if self._started is None:
            self._started = now
        elif now - self._started >= self._interval:
            self._log(now - self._started)
            if not busy:
                self._started = None
                return -1
            self._started = now
        return math.ceil((self._started + self._interval - now) * 1000)

    def _log(self, seconds: float) -> None:
        before, stats = self._previous, self._get_stats()
        self._previous = stats
        prompt = stats.prompt_tokens - before.prompt_tokens
        parts = [
            f"{(stats.generated_tokens - before.generated_tokens) / seconds:,.1f} tokens/s out",
            f"{prompt / seconds:,.1f} in",
            f"{stats.running} running",
            f"{stats.waiting} waiting",
        ]
        if stats.kv_blocks_total:  # An encoder has no cache.
            parts.append(f"KV {stats.kv_blocks_used / stats.kv_blocks_total:.1%}")
        if prompt and stats.kv_blocks_total:
            parts.append(f"prefix hits {(stats.cached_tokens - before.cached_tokens) / prompt:.0%}")
        if drafted := stats.draft_tokens - before.draft_tokens:
            accepted = stats.accepted_tokens - before.accepted_tokens
            parts.append(f"{accepted / drafted:.0%} of {drafted:,} drafts accepted")
        if preempted := stats.preemptions - before.preemptions:
            parts.append(f"{preempted} preempted")
        if failed := stats.failed_requests - before.failed_requests:
            parts.append(f"{failed} failed")
        logger.info(", ".join(parts))
