"""Reads a signal by time: for each time, the latest sample that its episode has at or before it.

Each piece of an episode has a *span* of a segment's samples: those that its steps own or read. The
final value has a span too. A read picks the spans that its windows touch, and searches their times.
It has those from the sample cache, or else decodes the part of each span that it needs.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from trajstore._arrays import Array, Bools, Ints, ranges
from trajstore._columns import sparse
from trajstore._columns.schema import Column, element_dtype
from trajstore._format.latest import Windows
from trajstore._format.manifest import TIMES
from trajstore._format.sparse_arrays import Read, SparseReader
from trajstore._format.state import State
from trajstore._read.sample_cache import SampleCache
from trajstore._system import on_threads

_MARGIN = 16  # How many samples a guess of a time's position may be off, at no further cost.
_SPAN_BITS = 32
_TASK_TIMES = 1 << 16  # A thread searches for so many at once.


class SpanTable:
    """One signal's spans in one state, each looked up when a read first needs its episode.

    An episode's spans are those of its pieces, and then that of its final value. Threads may fill
    the table at the same time, since they write the same values.
    """

    def __init__(self, state: State, column: Column) -> None:
        self.pieces, self._has_finals = state.index.joined, column.final
        size, dtype = (
            len(self.pieces.pieces) + len(self.pieces.episodes),
            element_dtype(column.clock),
        )
        self.is_known = np.zeros(len(self.pieces.episodes), bool)
        self.spans = np.zeros((size, 4), np.int64)
        """The array, first sample and end of each span, and the number of samples in the array."""
        self.times = np.zeros((size, 2), dtype)
        """Those of each span's first and last sample."""

    def rows_of(self, episodes: Ints) -> tuple[Ints, Ints]:
        """For the episodes at some positions: their first row, and their number of pieces."""
        ids, owners = self.pieces.episodes.id[episodes], self.pieces.pieces.episode
        firsts = owners.searchsorted(ids)
        return firsts + episodes, owners.searchsorted(ids, "right") - firsts

    def look_up(self, episodes: Ints, reader: "SampleReader") -> None:
        """Fill in the spans of the episodes at some distinct positions."""
        first_rows, counts = self.rows_of(episodes)
        pieces = self.pieces.pieces.rows(ranges(first_rows - episodes, counts))
        lasts, size = counts.cumsum() - 1, len(pieces)
        finals = lasts if self._has_finals else lasts[:0]
        segment = np.concatenate([pieces.segment, pieces.segment, pieces.segment[finals]])
        row = np.concatenate([pieces.row, pieces.row + pieces.length - 1, ~pieces.slot[finals]])
        found = reader.read_index(segment, row)
        read, first, end = found.index.T
        spans = np.stack([2 * segment + (row < 0), read, read + (read >= 0), found.counts], axis=1)
        spans[:size, 1] = np.where((read >= 0) & (read < first), read, first)[:size]
        spans[:size, 2] = end[size : 2 * size]
        spans = np.delete(spans, slice(size, 2 * size), axis=0)

        times, is_some = np.zeros((len(spans), 2), self.times.dtype), spans[:, 1] < spans[:, 2]
        times[is_some] = reader.times_at(spans[is_some, :1], spans[is_some, 1:3] - [0, 1])
        # Unless the episode was trimmed or is running, its last step owns the final sample too.
        is_owned = is_some[finals] & (times[finals, 1] >= times[size:, 0])
        spans[size:][is_owned] = 0
        rows = np.append(ranges(first_rows, counts), (first_rows + counts)[: len(finals)])
        self.spans[rows], self.times[rows] = spans, times
        self.is_known[episodes] = True


@dataclass
class SampleReader:
    """Reads the signal under `key` in one state."""

    state: State
    key: str
    table: SpanTable
    cache: SampleCache
    read_index: Callable[[Ints, Ints], SparseReader]
    read: Read
    threads: int

    def gather(self, ids: Ints, windows: Windows, out: Array) -> Bools:
        """Fill `out`, `[B, K, ...]`, from the episodes `ids`. Returns where there was a sample."""
        column, extremes = self.state.stored[self.key]._required, windows.extremes()
        window, rows = self._spans_touched(ids, extremes)
        arrays, first, end, counts = self.table.spans[rows].T
        is_tensor = column.kind == "tensor" and column._row_bytes > 0

        cached_times = self._cached(TIMES + self.key, self._time_column, arrays, counts)
        cached = self._cached(self.key, column, arrays, counts) if is_tensor else None
        if cached_times:
            times, time_bases = cached_times
        else:
            first, end = self._narrowed(
                arrays, first, end, self.table.times[rows], extremes[window]
            )
            lengths = end - first
            wanted = {TIMES + self.key: self._time_column}
            # If most of the samples are wanted, one read of all is quicker than picking them.
            if not cached and is_tensor and lengths.sum() <= 2 * out.shape[0] * out.shape[1]:
                wanted[self.key] = column
            times, *values = self._read_spans(wanted, arrays, first, lengths)
            time_bases = lengths.cumsum() - end
            cached = (values[0], time_bases) if values else cached

        bases = cached[1] if cached else np.arange(len(arrays)) << _SPAN_BITS
        spans = np.stack([window, time_bases + first, time_bases + end, bases - time_bases], axis=1)
        if cached:
            return self._copy_latest(windows, times, spans, cached[0], out)
        found, present = windows.latest(times, spans)
        span, positions = found[present] >> _SPAN_BITS, found[present] % 2**_SPAN_BITS
        with sparse.present_rows(column, out, present) as samples:
            self._fill(self.key, column, arrays[span], positions, samples)
        return present

    def _copy_latest(
        self, windows: Windows, times: Array, spans: Ints, values: Array, out: Array
    ) -> Bools:
        """Search and copy from decoded `values`. Threads share the work."""
        present = np.empty(out.shape[:2], bool)
        count = max(1, _TASK_TIMES // out.shape[1])

        def copy(first: int) -> None:
            part = slice(first, first + count)
            own_spans = spans[slice(*spans[:, 0].searchsorted([part.start, part.stop]))]
            own_windows = windows._replace(origins=windows.origins[part])
            own_spans = own_spans - np.array([first, 0, 0, 0])
            present[part] = own_windows.copy_latest(times, own_spans, values, out[part])

        firsts = range(0, len(out), count)
        on_threads(copy, firsts, min(self.threads, len(firsts)))
        return present

    def _spans_touched(self, ids: Ints, extremes: Array) -> tuple[Ints, Ints]:
        """Each (window, row of the table) such that the window may read a sample of that span."""
        table = self.table
        episodes = table.pieces.positions(ids)
        if len(unknown := episodes[~table.is_known[episodes]]):
            table.look_up(np.unique(unknown), self)
        firsts, counts = table.rows_of(episodes)
        window, rows = np.arange(len(ids)).repeat(counts + 1), ranges(firsts, counts + 1)
        is_begun = table.times[rows, 0] <= extremes[window, 1]
        is_kept = is_begun & (table.spans[rows, 1] < table.spans[rows, 2])
        window, rows = window[is_kept], rows[is_kept]
        # A span is of no use if the next has begun by the window's earliest time.
        is_kept = np.ones(len(rows), bool)
        is_kept[:-1] = (window[1:] != window[:-1]) | (
            table.times[rows[1:], 0] > extremes[window[1:], 0]
        )
        return window[is_kept], rows[is_kept]

    def _narrowed(
        self, arrays: Ints, first: Ints, end: Ints, end_times: Array, extremes: Array
    ) -> tuple[Ints, Ints]:
        """Of each span, little more than the samples that are read between its `extremes`.

        This is an interpolation search for both extremes. A sample at `low` is at or before its
        goal, and one at `high` after it, unless they are the span's ends.
        """
        arrays, goals = arrays.repeat(2), extremes.ravel()
        low, high = first.repeat(2), end.repeat(2) - 1
        low_time, high_time = end_times.repeat(2, axis=0).T.copy()
        low = np.where(goals >= high_time, high, low)
        high = np.where(goals < low_time, low, high)
        is_first_round = True
        while len(at := np.flatnonzero(high - low > 2 * _MARGIN)):
            share = (goals[at] - low_time[at]) / (high_time[at] - low_time[at])
            guess = low[at] + (share.clip(0, 1) * (high - low)[at]).astype(np.int64)
            probes = [guess - _MARGIN, guess + _MARGIN]
            if not is_first_round:  # Halving bounds the rounds, however uneven the rate is.
                probes.append((low + high)[at] // 2)
            positions = np.stack(probes, axis=1).clip(low[at, None], high[at, None])
            times = self.times_at(arrays[at, None], positions)
            for position, time in zip(positions.T, times.T, strict=True):
                is_inside, is_after = (low[at] < position) & (position < high[at]), time > goals[at]
                for bound, bound_time, moves in (
                    (low, low_time, is_inside & ~is_after),
                    (high, high_time, is_inside & is_after),
                ):
                    bound[at[moves]], bound_time[at[moves]] = position[moves], time[moves]
            is_first_round = False
        return low[::2], np.maximum(high[1::2], low[::2]) + 1

    @property
    def _time_column(self) -> Column:
        return Column("tensor", self.state.stored[self.key].clock)

    def times_at(self, arrays: Ints, positions: Ints) -> Array:
        """The times of the samples at `positions`, `[n, m]`, of `arrays`, `[n, 1]`."""
        times = np.empty(positions.shape, self.table.times.dtype)
        addresses = arrays.repeat(positions.shape[1]), positions.ravel()
        self._fill(TIMES + self.key, self._time_column, *addresses, times.reshape(-1))
        return times

    def _read_spans(
        self, columns: dict[str, Column], arrays: Ints, first: Ints, lengths: Ints
    ) -> list[Array]:
        """For each of `columns`: the samples of some spans, end to end."""
        rows = ranges(first, lengths)
        if (is_final := arrays % 2 == 1).any():
            rows = np.where(is_final.repeat(lengths), ~rows, rows)
        outs = {key: np.empty((len(rows), *x.shape), x._array_dtype) for key, x in columns.items()}
        self.read(columns, (arrays // 2).repeat(lengths), rows, outs)
        return list(outs.values())

    def _cached(
        self, key: str, column: Column, arrays: Ints, counts: Ints
    ) -> tuple[Array, Ints] | None:
        fill = partial(self._fill, key, column)
        return self.cache.get(self.state, key, column, arrays, counts, fill)

    def _fill(self, key: str, column: Column, arrays: Ints, positions: Ints, out: Array) -> None:
        rows = np.where(arrays & 1, ~positions, positions)
        self.read({key: column}, arrays >> 1, rows, {key: out})
