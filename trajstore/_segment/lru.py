"""A cache with a budget in bytes."""

from collections import OrderedDict
from collections.abc import Hashable
from typing import Any

from trajstore._concurrency import Lock


class LRU:
    """Forgets what was used longest ago. Thread-safe."""

    def __init__(self, budget: int) -> None:
        self._budget = budget
        self._used = 0
        self._items: OrderedDict[Hashable, tuple[Any, int]] = OrderedDict()
        self._lock = Lock()

    def get(self, key: Hashable) -> Any:
        """The value, or None."""
        try:
            self._items.move_to_end(key)
            return self._items[key][0]
        except KeyError:
            return None

    def put(self, key: Hashable, value: object, size: int) -> None:
        with self._lock:
            if key not in self._items and size <= self._budget:
                self._items[key] = value, size
                self._used += size
                while self._used > self._budget:
                    self._used -= self._items.popitem(last=False)[1][1]
