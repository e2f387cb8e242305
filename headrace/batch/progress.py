"""What a batch tells its user, on standard error: a bar on a terminal, else a line now and then."""

import sys
import time
from typing import Self

from tqdm import tqdm

from headrace.batch.records import Record

_MAX_REPORTS = 50
_LINE_SECONDS = 10


class Progress:
    def __init__(self, source: str, total: int, answered: int) -> None:
        self.answered = answered
        self.failed = 0
        self._source = source
        self._total = total
        self._tokens = 0
        self._started = self._last_line = time.monotonic()
        if answered:
            print(f"Resuming: {answered:,} of {total:,} are already answered.", file=sys.stderr)
        self._bar = tqdm(total=total, initial=answered, unit="line", leave=False, disable=None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.close()
        print(self._summary(), file=sys.stderr)

    def count(self, record: Record) -> None:
        self._tokens += record.tokens
        if record.error is None:
            self.answered += 1
        else:
            self.failed += 1
            self._report(f"{self._source}:{record.line}: {record.error.message}")
        self._bar.set_postfix_str(f"{self._tokens:,} tokens", refresh=False)
        self._bar.update()
        if self._bar.disable and time.monotonic() - self._last_line >= _LINE_SECONDS:
            self._last_line = time.monotonic()
            print(self._summary(), file=sys.stderr)

    def _report(self, failure: str) -> None:
        if self.failed <= _MAX_REPORTS:
            self._bar.write(" ".join(failure.splitlines()), sys.stderr)
        elif self.failed == _MAX_REPORTS + 1:
            self._bar.write("Further failures are listed only in the output file.", sys.stderr)

    def _summary(self) -> str:
        seconds = time.monotonic() - self._started
        return (
            f"{self.answered:,} of {self._total:,} answered, {self.failed:,} failed; "
            f"{self._tokens:,} tokens in {seconds:,.1f} s."
        )
