"""Immutable columns that are cheap to append to."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from trajstore._arrays import Array
from trajstore._system import Lock

_claim_lock = Lock()


@dataclass(eq=False)
class _Buffer:
    columns: dict[str, Array]
    used: int
    """How many rows some table has claimed. The rest are spare."""


class Table:
    """Named arrays of one length, read as attributes.

    A table is a window on a buffer whose rows are written once. Appending to the newest window
    fills spare rows, so it costs the rows added, and every older window stays a valid snapshot.
    """

    def __init__(self, **columns: Array) -> None:
        self.columns = columns
        self._buffer = _Buffer(columns, len(next(iter(columns.values()))))
        self._start, self._stop = 0, self._buffer.used

    def __len__(self) -> int:
        return self._stop - self._start

    def __getattr__(self, name: str) -> Array:
        try:
            return self.columns[name]
        except KeyError:
            raise AttributeError(name) from None

    def __reduce__(self) -> tuple[Any, ...]:
        return _table_of, (self.columns,)

    def rows(self, which: Array) -> "Table":
        """The rows at some positions, or where a mask is true."""
        return Table(**{name: column[which] for name, column in self.columns.items()})

    def where(self, mask: Array) -> "Table":
        """As `rows`, with no copy if all are kept."""
        return self if mask.all() else self.rows(mask)

    def window(self, start: int, stop: int | None = None) -> "Table":
        """Rows `start` to `stop`, without a copy."""
        end = self._stop if stop is None else self._start + stop
        return _window(self._buffer, self._start + start, end)

    def replace(self, **columns: Array) -> "Table":
        """The table with some columns added or replaced."""
        return Table(**self.columns | columns)

    def extended(self, other: "Table") -> "Table":
        """This table's rows, followed by those of `other`."""
        if not len(other) or not len(self):
            return other if len(other) else self
        buffer, start, stop = self._buffer, self._start, self._stop
        room = len(next(iter(buffer.columns.values()))) - stop
        with _claim_lock:
            if has_room := buffer.used == stop and room >= len(other):
                buffer.used += len(other)
        if not has_room:
            start, stop, used = 0, len(self), len(self) + len(other)
            grown = {name: np.empty(used * 3 // 2, x.dtype) for name, x in self.columns.items()}
            buffer = _Buffer(grown, used)
            for name, column in self.columns.items():
                grown[name][:stop] = column
        for name, column in buffer.columns.items():
            column[stop : stop + len(other)] = other.columns[name]
        return _window(buffer, start, stop + len(other))

    def equals(self, other: "Table") -> bool:
        return len(self) == len(other) and all(
            column.tobytes() == other.columns[name].tobytes()
            for name, column in self.columns.items()
        )

    def overlap(self, older: "Table") -> tuple[int, int]:
        """The rows (start, stop) of `older` with which this table begins, if that is known."""
        if self._buffer is not older._buffer or not older._start <= self._start < older._stop:
            return 0, 0
        return self._start - older._start, min(self._stop, older._stop) - older._start


def _window(buffer: _Buffer, start: int, stop: int) -> Table:
    table = Table(**{name: column[start:stop] for name, column in buffer.columns.items()})
    table._buffer, table._start, table._stop = buffer, start, stop
    return table


def _table_of(columns: dict[str, Array]) -> Table:
    return Table(**columns)
