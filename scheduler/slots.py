"""The order of rows in the batch: always dense, decodes before prefills.

Only row numbers move, at most two for each change, so no change depends on the batch's size.
"""


class SlotTable:
    def __init__(self) -> None:
        self.rows: list[int] = []
        """By slot."""
        self.decodes = 0
        """This many leading slots are decodes."""
        self._slots: dict[int, int] = {}

    def __len__(self) -> int:
        return len(self.rows)

    def __contains__(self, row: int) -> bool:
        return row in self._slots

    def add(self, row: int) -> None:
        """Append a prefill."""
        self._slots[row] = len(self.rows)
        self.rows.append(row)

    def promote(self, row: int) -> None:
        """Turn a prefill into a decode."""
        slot = self._slots[row]
        if slot != self.decodes:
            self._swap(slot, self.decodes)
        self.decodes += 1

    def remove(self, row: int) -> None:
        hole = self._slots.pop(row)
        if hole < self.decodes:
            self.decodes -= 1
            hole = self._condense(hole, self.decodes)
        self._condense(hole, len(self.rows) - 1)
        self.rows.pop()

    def _swap(self, one: int, other: int) -> None:
        rows = self.rows
        rows[one], rows[other] = rows[other], rows[one]
        self._slots[rows[one]], self._slots[rows[other]] = one, other

    def _condense(self, hole: int, last: int) -> int:
        """Fill a hole from the last slot of its kind, and return where the hole is now."""
        if hole != last:
            row = self.rows[hole] = self.rows[last]
            self._slots[row] = hole
        return last
