"""The results file, which is also the only record of what is done.

Results are appended as they come, so a kill can cost no more than half a line. A file is changed
only once every line in it is known to be a result of this batch, and an answer is never dropped.
"""

import fcntl
import os
import shutil
import tempfile
from pathlib import Path
from typing import NoReturn, Self

import msgspec

from headrace.batch import UNDECODABLE, BatchError
from headrace.batch.records import OPENING, Record
from headrace.batch.requests import ID_PREFIX, BadLine, Request

_read_record = msgspec.json.Decoder(Record).decode


class Results:
    def __init__(self, path: Path, entries: list[Request | BadLine]) -> None:
        self.answered: set[int] = set()
        """The lines whose answers were in the file already."""
        self._name = path
        self._path = Path(os.path.realpath(path))  # A link stays a link when the file is replaced.
        self._entries = entries
        self._spans: dict[int, tuple[int, int]] = {}  # Each line's record: offset and size.
        self._end = 0
        if path.exists() and not path.is_file():
            raise BatchError(f"{path} is not a regular file, which resuming needs")
        self._descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o666)
        try:
            self._lock()
            self._resume()
        except BaseException:
            os.close(self._descriptor)
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self._descriptor)

    def add(self, record: Record) -> None:
        data = msgspec.json.encode(record) + b"\n"
        self._append(data)
        self._spans[record.line] = self._end - len(data), len(data)

    def tidy(self) -> None:
        """Leave one record for each line that has one, in order. Nothing may be added after."""
        descriptor, temporary = tempfile.mkstemp(".tmp", ".headrace-", self._path.parent)
        try:
            with open(descriptor, "wb") as file:
                for entry in self._entries:
                    if entry.line in self._spans:
                        file.write(self._current(entry) + b"\n")
                file.flush()
                os.fsync(descriptor)
            shutil.copymode(self._path, temporary)
            os.replace(temporary, self._path)
        finally:
            Path(temporary).unlink(missing_ok=True)

    def _current(self, entry: Request | BadLine) -> bytes:
        offset, size = self._spans[entry.line]
        data = os.pread(self._descriptor, size, offset).strip()
        if entry.line not in self.answered:
            return data
        # Its line may have moved since it was answered.
        fields = msgspec.json.decode(data, type=dict[str, msgspec.Raw])
        return msgspec.json.encode(fields | {"line": entry.line, "custom_id": entry.custom_id})

    def _lock(self) -> None:
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # Another run may have replaced the file between our opening it and locking it.
            ours = os.path.samestat(os.fstat(self._descriptor), self._path.stat())
        except BlockingIOError:
            ours = False
        if not ours:
            raise BatchError(f"another batch is writing {self._name}")

    def _resume(self) -> None:
        lines = {each.id: each.line for each in self._entries if isinstance(each, Request)}
        ended = True
        with open(self._descriptor, "rb", closefd=False) as file:
            for number, data in enumerate(file, 1):
                record = _parse(data)
                if record is None and _is_cut_short(data):
                    os.ftruncate(self._descriptor, self._end)
                    break
                if record is None and data.strip():
                    self._refuse(f"its line {number} is not a result of `headrace batch`")
                if record is not None and record.error is None:  # A failure is tried again.
                    self._keep(record, lines.get(record.id), number, len(data))
                self._end += len(data)
                ended = data.endswith(b"\n")
        if not ended:
            self._append(b"\n")

    def _keep(self, record: Record, line: int | None, number: int, size: int) -> None:
        if line is None:
            self._refuse(
                f"its line {number} answers a request ({record.custom_id}) that is not in this "
                "batch, so the input, the flags or the model must have changed"
            )
        if line in self.answered:
            self._refuse(f"its line {number} is a second answer to {record.custom_id}")
        self.answered.add(line)
        self._spans[line] = self._end, size

    def _append(self, data: bytes) -> None:
        written = 0
        try:
            while written < len(data):
                written += os.write(self._descriptor, data[written:])
        except OSError:
            os.ftruncate(self._descriptor, self._end)  # Or the next would follow half a line.
            raise
        self._end += written

    def _refuse(self, reason: str) -> NoReturn:
        raise BatchError(f"{self._name} was left as it is: {reason}; name another output file")


def _parse(data: bytes) -> Record | None:
    try:
        record = _read_record(data)
    except UNDECODABLE:
        return None
    return record if record.id.startswith(ID_PREFIX) else None


def _is_cut_short(data: bytes) -> bool:
    """Whether this is a last line that a kill left half written."""
    return not data.endswith(b"\n") and OPENING.startswith(data[: len(OPENING)])
