"""Reports a batch's progress and its failed lines on standard error.

A terminal gets a progress bar. A log file or a pipe gets a summary line at intervals.
"""

import sys
import time
from typing import Self

from tqdm import tqdm

from headrace.batch.records import Record

_MAX_FAILURE_REPORTS = 50  # Failures after this many are not printed.
_SUMMARY_INTERVAL_SECONDS = 10  # The time between summaries when there is no bar.


class Progress:
    """Counts answered and failed lines, and prints a summary when its `with` block ends."""

    def __init__(self, source: str, total: int, answered: int) -> None:
        self.answered = answered
        self.failed = 0
        self._source = source
        self._total = total
        self._tokens = 0
        self._started = self._last_summary = time.monotonic()
        if answered:
            print(f"Resuming: {answered:,} of {total:,} are already answered.", file=sys.stderr)
        # With `disable=None`, tqdm disables the bar unless standard error is a terminal.
        self._bar = tqdm(total=total, initial=answered, unit="line", leave=False, disable=None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.close()
        print(self._summary(), file=sys.stderr)

    def count(self, record: Record) -> None:
        """Counts one finished line, and reports it if it failed."""
        self._tokens += record.tokens
        if record.error is None:
            self.answered += 1
        else:
            self.failed += 1
            self._report_failure(f"{self._source}:{record.line}: {record.error.message}")
        self._bar.set_postfix_str(f"{self._tokens:,} tokens", refresh=False)
        self._bar.update()
        if self._bar.disable and time.monotonic() - self._last_summary >= _SUMMARY_INTERVAL_SECONDS:
            self._last_summary = time.monotonic()
            print(self._summary(), file=sys.stderr)

    def _report_failure(self, failure: str) -> None:
        if self.failed <= _MAX_FAILURE_REPORTS:
            self._bar.write(" ".join(failure.splitlines()), sys.stderr)
        elif self.failed == _MAX_FAILURE_REPORTS + 1:
            self._bar.write("Further failures are listed only in the output file.", sys.stderr)

    def _summary(self) -> str:
        seconds = time.monotonic() - self._started
        return (
            f"{self.answered:,} of {self._total:,} answered, {self.failed:,} failed; "
            f"{self._tokens:,} tokens in {seconds:,.1f} s."
        )
