"""The stored form of optional columns and signals.

Such a column is a series of *samples*, which are values of its kind. Each step *owns* the samples
that came since the step before, and *reads* one sample or none. A step of an optional column reads
the one sample that it owns. A step of a signal may own many, or read one that an earlier step owns.

The stored form has a `SPARSE` cell for each step. Cells only point into `SampleRun`, so they slice
and join like any other column, and an absent value is never made.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from trajstore._arrays import Array, Bools, Ints, ranges, run_starts
from trajstore._columns.cells import as_cells, cell_sizes, is_a, is_gap
from trajstore._columns.codecs import Config
from trajstore._columns.kinds import kind_of
from trajstore._columns.schema import SPARSE, Column


@dataclass(eq=False, slots=True)
class SampleRun:
    values: Array
    """`[N]`, in the stored form of the column's kind."""
    times: Array | None = None
    """`[N]` for a signal: int64 counts of its clock's unit, or float64 seconds."""

    def __getitem__(self, rows: Ints | slice) -> "SampleRun":
        return SampleRun(self.values[rows], None if self.times is None else self.times[rows])

    def bytes_before(self, positions: Ints) -> Ints:
        """Roughly the bytes of the samples before each of the `positions`."""
        time_bytes = 0 if self.times is None else self.times.itemsize
        if self.values.dtype != object:
            return positions * (self.values[:1].nbytes + time_bytes)
        sizes: Ints = np.append(0, (cell_sizes(self.values) + time_bytes).cumsum())[positions]
        return sizes


class Packed(NamedTuple):
    """Cells as a segment holds them."""

    samples: SampleRun | None
    """What the cells own or read, in order. None if that is nothing."""
    row_index: Ints
    """`[N, 3]`: the sample that each cell reads or -1, the first that it owns, and their end."""


def absent(shape: int | tuple[int, ...]) -> Array:
    """Cells that own and read nothing."""
    return np.empty(shape, SPARSE)  # NumPy zeroes an array that holds objects.


def unpack(samples: SampleRun | None, index: Ints) -> Array:
    """The cells `[N]` that `pack` gives these for."""
    cells = absent(len(index))
    if samples is None:
        return cells
    read, first, end = index.T.astype(np.int64)
    cells["samples"] = cells["read_from"] = samples
    cells["first"], cells["end"] = first, end
    cells["size"] = np.diff(samples.bytes_before(np.stack([first, end])), axis=0)[0]
    cells["present"], cells["read"] = read >= 0, read
    if samples.times is not None:
        cells["read_time"] = samples.times.view(np.int64)[read]
    return cells


def of_present(values: Array, present: Bools) -> Array:
    """The cells of an optional column, shaped as `present`, from the `values` that are there."""
    flat = present.ravel()
    end = flat.cumsum()
    index = np.stack([np.where(flat, end - 1, -1), end - flat, end], axis=1)
    return unpack(SampleRun(values) if len(values) else None, index).reshape(present.shape)


def without_own(cells: Array) -> Array:
    """Cells that read what `cells` do, and own nothing."""
    reading = cells.copy()
    reading["first"] = reading["end"] = reading["size"] = 0
    return reading


def pack(cells: Array, firsts: Ints | None = None) -> Packed:
    """Collect the samples of `cells`, `[N]`. Pieces of episodes begin at the rows `firsts`.

    A sample that a cell reads, and that no cell before it in its piece has, is a *lead-in*. It is
    kept before the cell's own, so a piece stands alone, whatever is trimmed or evicted before it.

    A running episode's last step owns the samples after it, and the steps that follow it later own
    those again. Within a piece, only the later steps keep them.
    """
    packed = _collect(cells, firsts)
    if packed.samples is None or (times := packed.samples.times) is None:
        return packed
    read, first, end = packed.row_index.T
    owning = np.flatnonzero(end > first)
    pieces = np.searchsorted([] if firsts is None else firsts, owning, "right")
    overlaps = (times[first[owning[1:]]] <= times[end[owning[:-1]] - 1]) & (np.diff(pieces) == 0)
    if not overlaps.any():
        return packed
    cells = cells.copy()
    for row, later in zip(owning[:-1][overlaps], owning[1:][overlaps], strict=True):
        kept = times[first[row] : end[row]].searchsorted(times[first[later]])
        cells["end"][row] = cells["first"][row] + max(kept, read[row] + 1 - first[row])
    return _collect(cells, firsts)


def given_samples(cells: Array) -> SampleRun | None:
    """The samples of a signal's `cells`, `[N]`. Unaligned cells' samples are only joined."""
    if np.count_nonzero(cells["present"]):
        return pack(cells).samples
    runs = [samples[first:end] for samples, first, end, *_ in cells.tolist() if end > first]
    return join(runs) if runs else None


def join(runs: Sequence[SampleRun]) -> SampleRun:
    times = [run.times for run in runs if run.times is not None]
    values = np.concatenate([run.values for run in runs])
    return SampleRun(values, np.concatenate(times) if times else None)


def _collect(cells: Array, firsts: Ints | None) -> Packed:
    spans, index = _spans(cells, firsts)
    parts = [samples[rows] for samples, rows in _runs(*spans)]
    return Packed(join(parts) if parts else None, index)


def _spans(cells: Array, firsts: Ints | None) -> tuple[tuple[Array, Ints, Ints], Ints]:
    """Each cell's lead-in and own samples as spans for `_runs`, and the `Packed.row_index`."""
    present, read, first, end = (cells[field] for field in ("present", "read", "first", "end"))
    reads_own = (cells["read_from"] == cells["samples"]) & (first <= read) & (read < end)
    repeats = present & ~reads_own
    repeats[1:] &= present[:-1] & (cells["read_time"][1:] == cells["read_time"][:-1])
    repeats[slice(1) if firsts is None else firsts] = False
    has_lead_in = present & ~reads_own & ~repeats

    counts = np.stack([has_lead_in, end - first], axis=1).astype(np.int64)
    new_end = counts.sum(axis=1).cumsum()
    new_first = new_end - counts[:, 1]
    new_read = np.where(has_lead_in, new_first - 1, new_first + read - first)
    new_read = new_read[np.maximum.accumulate(np.where(repeats, 0, np.arange(len(cells))))]
    index = np.stack([np.where(present, new_read, -1), new_first, new_end], axis=1)

    sources = np.stack([cells["read_from"], cells["samples"]], axis=1)
    starts = np.stack([read, first], axis=1)
    return (sources.ravel(), starts.ravel(), counts.ravel()), index


def _runs(sources: Array, starts: Ints, counts: Ints) -> Iterator[tuple[SampleRun, Ints]]:
    """The rows of spans, joined wherever neighbours point into the same `SampleRun`."""
    sources, starts, counts = (field[counts > 0] for field in (sources, starts, counts))
    for first, end in pairwise([*run_starts(sources).tolist(), len(sources)]):
        yield sources[first], ranges(starts[first:end], counts[first:end])


def values_read(column: Column, cells: Array) -> Array:
    """The sample that each of the present `cells` reads, `[N]`, in its kind's stored form."""
    reading = cells[cells["present"]]
    runs = _runs(reading["read_from"], reading["read"], np.ones(len(reading), np.int64))
    plain = column._required._as_stored
    nothing = np.empty((0, *plain._array_shape), plain._array_dtype)
    return np.concatenate([nothing, *(samples.values[rows] for samples, rows in runs)])


def spread(column: Column, values: Array, present: Bools) -> Array:
    """`values`, `[N, ...]`, at the places that are `present`, and zeros or blanks elsewhere."""
    rows = np.zeros((*present.shape, *values.shape[1:]), values.dtype)
    if rows.dtype == object:
        rows[...] = kind_of(column).blank
    rows[present] = values
    return rows


def blank_of(column: Column, out: Array) -> Any:
    """What an array that a gather fills holds where `column` is absent."""
    return kind_of(column).blank if out.dtype == object else 0


@contextmanager
def present_rows(column: Column, out: Array, present: Bools) -> Iterator[Array]:
    """Rows `[N, ...]` to fill, which go where `out` is `present`. The rest of it gets blanks."""
    row_shape = out.shape[present.ndim :]
    if present.all():
        yield out.reshape(present.size, *row_shape)
        return
    rows = np.empty((present.sum(), *row_shape), out.dtype)
    yield rows
    out[~present] = blank_of(column, out)
    out[present] = rows


def split_present(value: Any, axes: int) -> tuple[Any, Bools]:
    """Of a user's `value` with that many leading `axes`: the steps that are there, and where."""
    if isinstance(value, np.ma.MaskedArray):
        masked = np.ma.getmaskarray(value).reshape(*value.shape[:axes], -1)
        present = np.asarray(~masked.any(axis=-1))
        if (~present & ~masked.all(axis=-1)).any():
            raise ValueError("is masked in a part of a step: a step is present or absent whole")
        return np.asarray(value)[present], present
    if is_a(value, "pandas", "Series") and value.dtype.kind in "fcmM" and value.hasnans:
        present = value.notna().to_numpy()  # To pandas, NaN and NaT are gaps.
        return value[present], present
    dtype = getattr(value, "dtype", None)
    if isinstance(dtype, np.dtype) and dtype.kind != "O":
        value = np.asarray(value)
    is_array = isinstance(value, np.ndarray) and value.dtype != object
    if (is_array or hasattr(value, "detach")) and value.ndim >= axes:
        present = np.ones(value.shape[:axes], bool)
        return value.reshape(present.size, *value.shape[axes:]), present
    cells = as_cells(value, axes)
    is_there = [cell is not None and not is_gap(cell) for cell in cells.flat]
    present = np.array(is_there, bool).reshape(cells.shape)
    return list(cells[present]), present


class SparseForm:
    """Does for `SPARSE` cells what a `Kind` does for its own stored form."""

    def __init__(self, column: Column) -> None:
        self._column, self._kind = column, kind_of(column)

    def copy_pixels(self, cells: Array) -> Array:
        samples, index = pack(cells.ravel())
        if samples is not None:
            samples.values = self._kind.copy_pixels(samples.values)
        return unpack(samples, index).reshape(cells.shape)

    def encode_frames(self, cells: Array, config: Config | None) -> Array:
        """Encodes the samples in place, so that a later step which holds a frame gets the same."""
        flat = cells.ravel()
        runs = list(_runs(*_spans(flat, None)[0]))
        if runs:
            frames = np.concatenate([samples.values[rows] for samples, rows in runs])
            encoded = self._kind.encode_frames(frames, config)
            ends = np.cumsum([len(rows) for _, rows in runs])
            for (samples, rows), part in zip(runs, np.split(encoded, ends[:-1]), strict=True):
                samples.values[rows] = part
        return unpack(*pack(flat)).reshape(cells.shape)

    def check_stored(self, cells: Array) -> None:
        self._kind.check_stored(values_read(self._column, cells))

    def check_decodes(self, cells: Array) -> None:
        if samples := pack(cells).samples:
            self._kind.check_decodes(samples.values)

    def load_stored(self, cells: Array) -> Any:
        return self._kind.load(self.as_read(cells))

    def as_read(self, cells: Array) -> Array:
        """The value at each step as a gather gives it, with frames decoded."""
        values = values_read(self._column, cells)
        if self._kind.has_files:
            values = self._kind.load_stored(values)
        return spread(self._column, values, cells["present"])
