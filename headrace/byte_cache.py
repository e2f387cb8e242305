"""Defines a cache that is bounded by the size of its values, and not only by their number."""

import threading
from collections import OrderedDict
from typing import Generic, TypeVar

Key = TypeVar("Key")
Value = TypeVar("Value")


class ByteCache(Generic[Key, Value]):
    """A thread-safe cache that drops its least recently used entries to stay within `max_bytes`.

    The newest entry always stays, however large, because whoever made it is about to use it.
    """

    def __init__(self, max_bytes: int) -> None:
        self.bytes = 0
        """The sum of the entries' sizes."""
        self._max_bytes = max_bytes
        self._entries: OrderedDict[Key, tuple[Value, int]] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: Key) -> Value | None:
        with self._lock:
            if key not in self._entries:
                return None
            self._entries.move_to_end(key)
            return self._entries[key][0]

    def put(self, key: Key, value: Value, size: int) -> None:
        """Adds or replaces an entry. `size` is all the memory that it keeps, with its key."""
        with self._lock:
            if key in self._entries:
                self.bytes -= self._entries.pop(key)[1]
            self._entries[key] = value, size
            self.bytes += size
            while self.bytes > self._max_bytes and len(self._entries) > 1:
                self.bytes -= self._entries.popitem(last=False)[1][1]
