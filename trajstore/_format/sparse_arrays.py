"""Writes and reads optional columns and signals, as ordinary arrays with their own lengths.

    KEY          the samples, in the layout of their kind; left out if there are none
    _index.KEY   for each row, which sample it reads and owns; left out if row i reads sample i
    _times.KEY   a signal's sample times

So a read looks up the index first, and then has the same gather read the samples.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from trajstore._arrays import Array, Bools, Ints, ranges
from trajstore._columns import sparse
from trajstore._columns.schema import SPARSE, Column, Schema
from trajstore._columns.sparse import SampleRun
from trajstore._format.fetching import Fetcher
from trajstore._format.manifest import INDEX, TIMES

Read = Callable[[Schema, Ints, Ints, dict[str, Array]], None]
"""Fills arrays `[N, ...]` with the rows of some ordinary arrays, at (segment, row) `[N]`."""
Descriptions = dict[int, tuple[int, bool, bool]]
"""By array: its number of samples, whether it has an index, and whether it has times."""

_SIGNAL_INDEX = Column("tensor", "int32", (3,))  # `Packed.row_index`.
_OPTIONAL_INDEX = Column("tensor", "int32")  # Its first column, from which the others follow.
_POSITION_BITS = 32


class PlainArray(NamedTuple):
    """An array to write."""

    key: str
    column: Column
    parts: Sequence[Array]
    firsts: Ints
    """The rows at which pieces begin."""


def arrays_of(array: PlainArray, is_final: bool) -> Iterator[PlainArray]:
    """The ordinary arrays that hold an array of `SPARSE` cells."""
    key, column, parts, firsts = array
    cells = np.concatenate(parts)
    if is_final and column.clock:
        cells = sparse.without_own(cells)
    samples, index = sparse.pack(cells, firsts)
    if samples is None:
        return
    first_samples = np.append(0, index[:, 2])[firsts]
    first_samples = np.unique(first_samples[first_samples < len(samples.values)])
    yield PlainArray(key, column._required, [samples.values], first_samples)
    if samples.times is not None:
        times = Column("tensor", column.clock)
        yield PlainArray(TIMES + key, times, [samples.times], first_samples)
        yield PlainArray(INDEX + key, _SIGNAL_INDEX, [index.astype(np.int32)], firsts)
    elif not cells["present"].all():
        yield PlainArray(INDEX + key, _OPTIONAL_INDEX, [index[:, 0].astype(np.int32)], firsts)


class SparseReader:
    """Reads one optional column or signal at some addresses, (segment, row) `[N]`.

    As in `Addresses`, the row `~i` is row i of the final values, and an *array* is numbered
    2 * segment id, plus 1 for final values.
    """

    def __init__(
        self, files: Fetcher, known: Descriptions, read: Read, segment: Ints, row: Ints
    ) -> None:
        self._files, self._read = files, read
        self._key, self._column = files.name, files.column
        self._segment, self._is_final = segment, row < 0
        self._arrays, self._which = np.unique(2 * segment + self._is_final, return_inverse=True)
        counts, has_index, has_times = self._describe_arrays(known).T
        self.counts = counts[self._which]
        """For each address, the number of samples in its array."""
        self.index = self._read_index(row, has_index[self._which] > 0, bool(has_times.any()))

    @property
    def present(self) -> Bools:
        present: Bools = self.index[:, 0] >= 0
        return present

    def fill(self, outs: list[Array]) -> None:
        """Fill `outs`, which share the rows evenly, with `SPARSE` cells or with values."""
        first, count = outs[0], len(self.index)
        axes = 0 if first.dtype.hasobject else len(self._column.shape)
        shape = count, *first.shape[first.ndim - axes :]
        if first.dtype == SPARSE:
            rows = self._cells()
        else:
            rows = first.reshape(shape) if len(outs) == 1 else np.empty(shape, first.dtype)
            self._read_values(rows)
        if not np.may_share_memory(rows, first):
            for out, part in zip(outs, np.split(rows, len(outs)), strict=True):
                out[...] = part.reshape(out.shape)

    def _read_values(self, out: Array) -> None:
        """Fill `out`, `[N, ...]`, with the sample that each row reads, or with zeros or a blank."""
        present = self.present
        samples = self.index[present, 0]
        rows = np.where(self._is_final[present], ~samples, samples)
        columns = {self._key: self._column._required}
        with sparse.present_rows(self._column, out, present) as values:
            self._read(columns, self._segment[present], rows, {self._key: values})

    def _cells(self) -> Array:
        """The rows' `SPARSE` cells. Each sample is read once, however many rows need it."""
        # A sample's position counts from its array's origin, so one sort serves all arrays.
        read, first, end = (self.index + (self._which << _POSITION_BITS)[:, None]).T
        present, counts = self.present, end - first
        positions = np.union1d(read[present], ranges(first, counts))
        new_first = positions.searchsorted(first)
        new_read = np.where(present, positions.searchsorted(read), -1)
        index = np.stack([new_read, new_first, new_first + counts], axis=1)
        return sparse.unpack(self._read_samples(positions) if len(positions) else None, index)

    def _read_samples(self, positions: Ints) -> SampleRun:
        arrays, samples = self._arrays[positions >> _POSITION_BITS], positions % 2**_POSITION_BITS
        columns = {self._key: self._column._required}
        if self._column.clock:
            columns[TIMES + self._key] = Column("tensor", self._column.clock)
        outs = {
            key: np.empty((len(samples), *x._as_stored._array_shape), x._as_stored._array_dtype)
            for key, x in columns.items()
        }
        self._read(columns, arrays // 2, np.where(arrays % 2, ~samples, samples), outs)
        return SampleRun(*outs.values())

    def _read_index(self, row: Ints, has_index: Bools, is_signal: bool) -> Ints:
        """`Packed.row_index` at the addresses, whichever way each segment holds the column."""
        counts = self.counts
        read = np.where(counts > 0, np.where(self._is_final, ~row, row), -1)
        index = np.stack([read, np.maximum(read, 0), read + 1], axis=1)
        if has_index.any():
            key, column = INDEX + self._key, _SIGNAL_INDEX if is_signal else _OPTIONAL_INDEX
            stored = np.empty((has_index.sum(), *column.shape), np.int32)
            self._read({key: column}, self._segment[has_index], row[has_index], {key: stored})
            if not is_signal:
                stored = np.stack([stored, np.maximum(stored, 0), stored + 1], axis=1)
            index[has_index] = stored
        read, first, end = index.T
        is_sound = (read >= -1) & (read < counts) & (first >= 0) & (first <= end) & (end <= counts)
        if not is_sound.all():
            segment = self._files.segments[int(self._segment[~is_sound][0])]
            file = segment.part_with(self._key).file
            raise self._files.damage_error(file, "an index points outside its samples")
        return index

    def _describe_arrays(self, known: Descriptions) -> Ints:
        """`[n, 3]`: the description of each distinct array. Adds those that are not `known`."""
        arrays, key = self._arrays.tolist(), self._files.file_key
        unknown = [array for array in arrays if array not in known]
        manifests = self._files.read_manifests({array // 2 for array in unknown}) if unknown else {}
        for array in unknown:
            members = manifests[array // 2]
            samples, times = members.get((key, array)), members.get((TIMES + key, array))
            if samples and self._column.clock and samples.rows != (times and times.rows):
                raise self._files.damage_error(samples.file, "some samples have no time")
            has_index = (INDEX + key, array) in members
            known[array] = samples.rows if samples else 0, has_index, times is not None
        return np.array([known[array] for array in arrays], np.int64)
