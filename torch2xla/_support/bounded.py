"""The one table in which anything compiled or traced is kept."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")

MAX_ENTRIES = 64


class BoundedTable(Generic[K, V]):
    """Drops the least recently used entry when it is full. Threads may share it."""

    def __init__(self, limit: int | None = None) -> None:
        self._limit = limit or MAX_ENTRIES
        self._entries: OrderedDict[K, V] = OrderedDict()
        self._lock = threading.RLock()

    def __len__(self) -> int:
        return len(self._entries)

    def get(self, key: K) -> V | None:
        with self._lock:
            if (value := self._entries.get(key)) is not None and len(self._entries) > 1:
                self._entries.move_to_end(key)
            return value

    def put(self, key: K, value: V) -> V:
        with self._lock:
            self._entries[key] = value
            self._entries.move_to_end(key)
            if len(self._entries) > self._limit:
                self._entries.popitem(last=False)
            return value

    def obtain(self, key: K, make: Callable[[], V]) -> V:
        """The entry, which is made if there is none. Of two that race, the first is kept."""
        if (value := self.get(key)) is not None or key in self._entries:
            return value  # type: ignore[return-value]
        made = make()
        with self._lock:
            return self.put(key, self._entries.get(key, made))

    def items(self) -> list[tuple[K, V]]:
        with self._lock:
            return list(self._entries.items())

    def clear(self) -> None:
        with self._lock:
            self._entries.clear()
