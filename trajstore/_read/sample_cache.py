"""The sample cache: it keeps signals' samples and their times decoded, for reads by time.

The decoded cache has a row for each step. This one has a row for each sample, and takes a segment's
array whole. An array is numbered as `Addresses` does it.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from trajstore._arrays import Array, Ints, find
from trajstore._columns.schema import Column
from trajstore._format.fetching import MissingSegmentError
from trajstore._format.state import State
from trajstore._read.cache import FILL_BYTES
from trajstore._system import Lock
from trajstore.errors import CorruptionError

Fill = Callable[[Ints, Ints, Array], None]
"""Decodes the samples at (array, position), each `[N]`, into an array."""

_GROWTH_ROOM = 2  # Rows that are never written take no memory.
_NONE = np.empty(0, np.int64)


class _Held(NamedTuple):
    """One key's arrays, end to end. Only rows from `used` on may change."""

    values: Array
    used: int = 0
    arrays: Ints = _NONE
    """Rising."""
    bases: Ints = _NONE
    """The first row of each of `arrays`."""


class SampleCache:
    """Thread-safe. It keeps a key only if that promises to fit for the whole store."""

    def __init__(self, budget: int) -> None:
        self._budget = budget
        self._held: dict[str, _Held] = {}
        self._damaged: set[str] = set()
        self._lock = Lock()

    def get(
        self, state: State, key: str, column: Column, arrays: Ints, counts: Ints, fill: Fill
    ) -> tuple[Array, Ints] | None:
        """The decoded rows, and where each of `arrays` begins in them; or None if one is lacking.

        A call that misses decodes a few more arrays. `counts` has the samples of each.
        """
        for may_load in (True, False):
            held = self._held.get(key)
            at, is_held = find(held.arrays if held else _NONE, arrays)
            if held and is_held.all():
                return held.values, held.bases[at]
            if not may_load or not self._budget or not len(arrays) or key in self._damaged:
                break
            with self._lock:
                self._load(state, key, column, arrays, counts, fill)
        return None

    def _load(
        self, state: State, key: str, column: Column, arrays: Ints, counts: Ints, fill: Fill
    ) -> None:
        arrays, firsts = np.unique(arrays, return_index=True)
        counts = counts[firsts]
        held = self._with_room(state, key, column, arrays, counts)
        if held is None:
            return
        is_new = ~find(held.arrays, arrays)[1]
        arrays, counts = arrays[is_new], counts[is_new]
        is_due = (counts.cumsum() - counts) * column._row_bytes < FILL_BYTES
        arrays, counts = arrays[is_due], counts[is_due]
        starts, total = counts.cumsum() - counts, int(counts.sum())
        out = held.values[held.used : held.used + total]
        try:
            fill(arrays.repeat(counts), np.arange(total) - starts.repeat(counts), out)
        except MissingSegmentError:
            raise
        except CorruptionError:
            self._damaged.add(key)  # Its sound chunks can still be read one by one.
            return
        arrays, bases = np.append(held.arrays, arrays), np.append(held.bases, held.used + starts)
        order = arrays.argsort()
        self._held[key] = _Held(held.values, held.used + total, arrays[order], bases[order])

    def _with_room(
        self, state: State, key: str, column: Column, arrays: Ints, counts: Ints
    ) -> _Held | None:
        """The key's rows if `arrays` fit beside them, or else new ones. None if none fit."""
        held = self._held.get(key)
        if held and held.used + counts[~find(held.arrays, arrays)[1]].sum() <= len(held.values):
            return held
        steps = sum(state.segments[x].rows for x in set((arrays // 2).tolist()))
        needed = int(counts.sum()) * state.segment_rows // steps
        if held and all(x in state.segments for x in (held.arrays // 2).tolist()):
            needed = max(needed, len(held.values) + 1)  # The last estimate was too low.
        free = self._budget - sum(x.values.nbytes for x in self._held.values() if x is not held)
        fitting = free // column._row_bytes
        if needed > fitting:
            return None
        rows = min(_GROWTH_ROOM * needed, (needed + fitting) // 2)
        held = self._held[key] = _Held(np.empty((rows, *column.shape), column._array_dtype))
        return held
