"""Finds the latest sample at or before each wanted time. `native/latest.c` is the fast way."""

from typing import NamedTuple

import numpy as np

from trajstore._arrays import Array, Bools, Ints
from trajstore._format import compiled


class Windows(NamedTuple):
    """The times `origins[b] + offsets[k]`. All are int64 ticks, or all are float64 seconds."""

    origins: Array
    offsets: Array
    max_age: float | None
    """In the same unit: a sample that is older than this is not read."""

    def bounds(self, offsets: Array) -> Array:
        """The latest time, `[B, n]`, that counts as at or before each of some `offsets`, `[n]`.

        In floats 0.3 - 0.1 is under 0.2, so the error of the sum is allowed for.
        """
        origins = self.origins[:, None]
        bounds: Array = origins + offsets
        if bounds.dtype.kind == "f":
            bounds += np.finfo(float).eps * (abs(origins) + abs(offsets)) * (offsets != 0)
        return bounds

    def extremes(self) -> Array:
        """`[B, 2]`: the bounds of the earliest and the latest offset."""
        return self.bounds(np.array([self.offsets.min(), self.offsets.max()]))

    def latest(self, times: Array, spans: Ints) -> tuple[Ints, Bools]:
        """For each time, `[B, K]`: the row of its sample or else 0, and whether there is one.

        Each of `spans`, `[n, 4]`, is (window, first, end, shift). It offers that window the rising
        `times[first:end]`, whose rows are their positions plus the shift. A window's spans come in
        the order of their times.
        """
        rows = np.empty((len(self.origins), len(self.offsets)), np.int64)
        return rows, self.copy_latest(times, spans, None, rows)

    def copy_latest(self, times: Array, spans: Ints, values: Array | None, out: Array) -> Bools:
        """As `latest`, but fill `out`, `[B, K, ...]`, with those rows of `values`, or zeros."""
        present, is_float = np.zeros(out.shape[:2], bool), times.dtype.kind == "f"
        for_good = np.inf if is_float else np.iinfo(np.int64).max
        max_age = np.array(for_good if self.max_age is None else self.max_age, times.dtype)
        if compiled.IN_USE:
            wanted = np.ascontiguousarray(self.origins), self.offsets, max_age
            compiled._native.latest(times, spans, *wanted, is_float, values, out, present)
            return present
        bounds = self.bounds(self.offsets)
        for window, first, end, shift in spans.tolist():
            found = first + times[first:end].searchsorted(bounds[window], "right") - 1
            has_one = found >= first
            found, wanted_times = found[has_one], self.origins[window] + self.offsets[has_one]
            present[window, has_one] = wanted_times - times[found] <= max_age
            out[window, has_one] = found + shift if values is None else values[found + shift]
        out[~present] = 0
        return present
