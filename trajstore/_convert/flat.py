"""For arrays that hold all episodes end to end: reading in blocks, and finding the stops."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from trajstore._arrays import Array, Bools, Ints, ranges, run_lengths
from trajstore._columns.values import StoredValues

BLOCK_BYTES = 4 << 20
"""About how much of a column is read or converted at a time."""
_MAX_CHUNK_BYTES = 256 << 20


def read_in_blocks(read: Callable[[int, int], Any], start: int, stop: int, size: int) -> Any:
    """`read(start, stop)`, done `size` rows at a time so that its temporary copies stay small."""
    if stop - start <= size:
        return read(start, stop)
    first = read(start, start + size)
    form = _form(first)
    model = first.rows if isinstance(first, StoredValues) else first
    joined: Any
    if isinstance(model, list):
        joined = [None] * (stop - start)
    else:
        joined = np.empty((stop - start, *model.shape[1:]), model.dtype)
    for at in range(start, stop, size):
        block = first if at == start else read(at, min(at + size, stop))
        if _form(block) != form:  # Such as lists of varying length. Only all the rows can tell.
            del joined
            return read(start, stop)
        rows = block.rows if isinstance(block, StoredValues) else block
        joined[at - start : at - start + len(rows)] = rows
    return replace(first, rows=joined) if isinstance(first, StoredValues) else joined


def _form(rows: Any) -> Any:
    """What blocks must share to be joined."""
    if isinstance(rows, np.ndarray):
        return rows.shape[1:], rows.dtype
    return rows.column if isinstance(rows, StoredValues) else type(rows[0])


def rows_in_block(row_bytes: float) -> int:
    return max(1, int(BLOCK_BYTES // max(row_bytes, 1)))


class ChunkReader:
    """Reads rows of a chunked array, and keeps the last chunk for the next episode."""

    def __init__(self, array: Any, chunk_rows: int, read: Callable[[slice], Array]) -> None:
        row_bytes = int(np.prod(array.shape[1:], dtype=object)) * array.dtype.itemsize
        self._rows = chunk_rows if chunk_rows * row_bytes <= _MAX_CHUNK_BYTES else 1
        self._block_rows = self._rows * rows_in_block(self._rows * row_bytes)
        self._read = read
        self._start, self._kept = 0, np.empty(0)

    def __call__(self, start: int, stop: int) -> Array:
        rows: Array = read_in_blocks(self._read_block, start, stop, self._block_rows)
        return rows

    def _read_block(self, start: int, stop: int) -> Array:
        parts, last = [], (stop - 1) // self._rows * self._rows
        if 0 <= start - self._start < len(self._kept):
            parts.append(self._kept[start - self._start : stop - self._start])
            start += len(parts[0])
        if start < last:
            parts.append(self._read(slice(start, last)))
        if start < stop:
            self._kept, self._start = self._read(slice(last, last + self._rows)), last
            parts.append(self._kept[max(start - last, 0) : stop - last])
        return np.concatenate(parts)


def episode_stops(is_end: Bools, ends: Iterable[str | int]) -> tuple[Ints, Bools]:
    """The row at which each episode stops, and whether the episode is complete.

    An episode ends where `is_end` is set, or at the least step limit among `ends`.
    """
    is_end = is_end.copy()
    if limit := min((end for end in ends if isinstance(end, int)), default=0):
        starts = np.flatnonzero(np.append(True, is_end[:-1]))
        cuts = run_lengths(starts, len(is_end)) // limit
        is_end[starts.repeat(cuts) + ranges(np.ones_like(cuts), cuts) * limit - 1] = True
    stops = np.flatnonzero(np.append(is_end[:-1], True)[: len(is_end)]) + 1
    return stops, is_end[stops - 1]


def any_in_row(rows: Any) -> Bools:
    """Whether anything in each row is set."""
    array = np.asarray(rows) != 0
    return np.asarray(array.any(axis=tuple(range(1, array.ndim))))
