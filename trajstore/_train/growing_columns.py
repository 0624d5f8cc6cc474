"""Columns that change in place and grow on demand, for a replay buffer's index and values."""

from typing import TYPE_CHECKING

import numpy as np

from trajstore._arrays import Array, Ints


class GrowingColumns:
    """Named arrays of one length. New rows are 0."""

    def __init__(self, *names: str) -> None:
        """`names` are columns of int64, which are attributes too."""
        self._names, self.size = names, 1
        self.columns: dict[str, Array] = {}
        self.replace({name: np.zeros(1, np.int64) for name in names})

    def replace(self, columns: dict[str, Array]) -> None:
        """Add or replace some columns. If their length is new, they must be all."""
        self.columns = self.columns | columns
        for name, column in columns.items():
            self.size = len(column)
            if name in self._names:
                setattr(self, name, column)

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Ints: ...

    def _empty(self, rows: int) -> dict[str, Array]:
        """New columns, with room for `rows` and some more."""
        size = rows * 5 // 4 + 1
        return {name: np.zeros((size, *x.shape[1:]), x.dtype) for name, x in self.columns.items()}


class RingColumns(GrowingColumns):
    """Rows with rising numbers, of which only the newest are kept. Number n is row `n % size`."""

    def reserve(self, oldest: int, count: int, more: int) -> None:
        """Keep the numbers from `oldest` to `count`, and make room for `more` after them."""
        if count + more - oldest <= self.size:
            return
        grown = self._empty(count + more - oldest)
        for name, new in grown.items():
            old, number = self.columns[name], oldest
            while number < count:
                source, target = number % len(old), number % len(new)
                rows = min(count - number, len(old) - source, len(new) - target)
                new[target : target + rows] = old[source : source + rows]
                number += rows
        self.replace(grown)


class SlotColumns(GrowingColumns):
    """Rows that are claimed, and released in any order."""

    def __init__(self, *names: str) -> None:
        super().__init__(*names)
        self.free = [0]

    def claim(self, count: int) -> Ints:
        if count > len(self.free):
            old_size, grown = self.size, self._empty(self.size + count)
            for name, column in self.columns.items():
                grown[name][:old_size] = column
            self.size = (old_size + count) * 5 // 4 + 1
            self.replace(grown)
            self.free += range(self.size - 1, old_size - 1, -1)
        kept = len(self.free) - count
        slots = np.array(self.free[kept:], np.int64)
        del self.free[kept:]
        return slots

    def release(self, slots: Ints) -> None:
        self.free += slots.tolist()
