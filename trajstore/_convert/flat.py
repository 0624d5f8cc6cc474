"""Tools for sources whose arrays hold all episodes end to end."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from trajstore._arrays import Array, Bools, Ints, ranges, run_lengths

_MAX_BLOCK_BYTES = 256 << 20


class ChunkReader:
    """Reads rows of a chunked array, and keeps the last chunk for the next episode."""

    def __init__(self, array: Any, chunk_rows: int, read: Callable[[slice], Array]) -> None:
        size = chunk_rows * int(np.prod(array.shape[1:], dtype=object)) * array.dtype.itemsize
        self._rows, self._read = chunk_rows if size <= _MAX_BLOCK_BYTES else 1, read
        self._start, self._kept = 0, np.empty(0)

    def __call__(self, start: int, stop: int) -> Array:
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
