"""Converts one column's values to and from the stored form.

Each column's `Kind` does the converting, and its docstring explains the stored form and `axes`.
The functions here add the column's name to errors.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from trajstore._arrays import Array, Bools
from trajstore._columns import signals, sparse
from trajstore._columns.cells import as_cells, has_gaps, survives_json
from trajstore._columns.kinds import KINDS, DamagedValueError, Kind, List, about_column, kind_of
from trajstore._columns.numeric import HAS_ZONE, Numbers, as_numbers
from trajstore._columns.schema import TIME_DTYPES, Column
from trajstore._columns.signals import Signal
from trajstore._columns.sparse import SampleRun, SparseForm
from trajstore.errors import CorruptionError, SchemaError

_FLOATS = ("float16", "float32", "float64")


def form_of(column: Column) -> Kind | SparseForm:
    """What copies, encodes, checks and loads the column's stored form."""
    return SparseForm(column) if column.optional else kind_of(column)


@dataclass(frozen=True, eq=False)
class StoredValues:
    """Values in the stored form, which pass from an episode to a store without being decoded."""

    column: Column
    rows: Array
    trusted: bool = False
    """Whether they may be unpickled."""
    step_times: Array | None = None
    """For a signal, the times of the steps among which its samples were shared out."""

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, steps: Any) -> "StoredValues":
        times = None if self.step_times is None else self.step_times[steps, ...]
        return replace(self, rows=self.rows[steps, ...], step_times=times)

    @property
    def present(self) -> Bools:
        """Which rows have a value."""
        return self.rows["present"].copy() if self.column.optional else np.ones(len(self), bool)

    def signal(self, name: str, *, decodes: bool = True) -> Signal:
        """All the samples of a signal. Without `decodes`, its values are `StoredValues`."""
        plain, clock = self.column._required, np.dtype(self.column.clock)
        samples = sparse.pack(self.rows.ravel()).samples
        if samples is None or samples.times is None:
            samples = SampleRun(sparse.values_read(self.column, self.rows), np.empty(0, np.int64))
        values = StoredValues(plain, samples.values, self.trusted)
        return Signal(
            np.asarray(samples.times).view(clock), values.load(name) if decodes else values
        )

    def load(self, name: str) -> Any:
        """The values as a user gets them. `name` is the column's, for errors."""
        check_usable(name, self.column, trusted=self.trusted)
        form = form_of(self.column)
        with about_column(name):
            form.check_stored(self.rows)
        with damage_in(name):
            return form.load_stored(self.rows)

    def with_edits(self, name: str, loaded: Any, axes: int) -> "StoredValues":
        """The stored form of `loaded`, a result of `load` that the user may have changed in place.

        Frames that are unchanged keep their files or packets.
        """
        if not self.column.optional:
            rows = store(name, self.column, loaded, axes, trusted=self.trusted)
            return replace(self, rows=kind_of(self.column).with_originals(rows, self.rows))
        if axes and len(loaded) != len(self):
            raise SchemaError(
                f"{name!r} had its length changed in place, so its absent steps are unknown: give "
                "a new list, with None for those"
            )
        old, new = self._present_values(name, loaded, axes)
        present = self.rows["present"]
        if not present.all() and not self._differ(old, new) and self._was_filled(loaded, axes):
            raise SchemaError(
                f"absent steps of {name!r} were filled in place, which leaves them absent: give a "
                "new array from np.where, or a new list"
            )
        if not self.column.clock:
            return replace(self, rows=sparse.of_present(new, present))
        if self._differ(old, new):
            raise SchemaError(
                f"the signal {name!r} was changed in place, where only the samples that steps read "
                f"are seen: give a new Signal, made from episode.signal({name!r})"
            )
        return self

    def _was_filled(self, loaded: Any, axes: int) -> bool:
        """Whether the absent steps of `loaded` are no longer zeros or blanks."""
        kind, is_absent = kind_of(self.column), ~self.rows["present"]
        rows = kind.store(loaded, axes)[is_absent]
        if kind.has_files:
            return any(frame.any() for frame in rows)
        if rows.dtype != object:
            return bool(rows.any())
        return not kind.runs_code and any(cell != kind.blank for cell in rows)

    def _present_values(self, name: str, loaded: Any, axes: int) -> tuple[Array, Array]:
        """An optional column's present values in their stored form: as read, and as in `loaded`."""
        plain, old = self.column._required, sparse.values_read(self.column, self.rows)
        new = store(name, plain, loaded, axes, trusted=self.trusted)[self.rows["present"]]
        return old, kind_of(plain).with_originals(new, old)

    def was_edited(self, name: str, loaded: Any) -> bool:
        """Whether `loaded`, the steps that `load` gave, has since been changed in place."""
        if self.column.optional:
            return self._differ(*self._present_values(name, loaded, 1))
        return self._differ(self.rows, self.with_edits(name, loaded, 1).rows)

    def _differ(self, old: Array, new: Array) -> bool:
        if kind_of(self.column).runs_code:  # Equal objects need not pickle alike.
            return False
        if new.dtype != object:
            return new.tobytes() != old.tobytes()
        pairs = zip(new.flat, old.flat, strict=False)
        return not all(a is b or (type(a) in (str, bytes) and a == b) for a, b in pairs)


def infer(name: str, value: Any, axes: int, kind: str | None, *, trusted: bool) -> Column:
    """The column that holds `value`. `kind` is the kind that the user declared, if any."""
    if isinstance(value, StoredValues):
        if kind in (None, value.column.kind):
            return value.column
        value = value.load(name)
    _refuse_signal(name, value)
    with about_column(name):
        return KINDS[kind].infer(value, axes) if kind else _infer_undeclared(value, axes, trusted)


def _infer_undeclared(value: Any, axes: int, trusted: bool) -> Column:
    numbers = as_numbers(value)
    if numbers and not _asks_for_cells(value, numbers, axes, trusted):
        return Column._validated("tensor", numbers.dtype, numbers.array.shape[axes:], False)
    cells = as_cells(value, axes).ravel()
    if column := List.column_of(cells):
        return column
    for kind, cell_type in (("text", str), ("bytes", bytes)):
        if all(isinstance(cell, cell_type) for cell in cells):
            return Column(kind)
    if trusted:
        return Column("json" if all(map(survives_json, cells)) else "object")
    if any(getattr(cell, "tzinfo", None) for cell in cells):
        raise ValueError(HAS_ZONE)
    if shapes := {tuple(cell.shape) for cell in cells if getattr(cell, "ndim", 0)}:
        raise ValueError(f"has steps of unlike shapes or types: {sorted(shapes)[:4]}")
    return Column("json")


def _asks_for_cells(value: Any, numbers: Numbers, axes: int, trusted: bool) -> bool:
    """Whether the type of `value` says that its `numbers`, though of one shape, are no tensor."""
    if trusted and numbers.dtype in TIME_DTYPES:
        return np.asarray(value).dtype == object  # Python's own times come back as they are.
    # An array of objects is NumPy's way to hold lists whose lengths vary.
    is_boxed = isinstance(value, np.ndarray) and value.dtype == object
    return is_boxed and numbers.array.ndim > axes


def store(name: str, column: Column, value: Any, axes: int, *, trusted: bool) -> Array:
    """The stored form of `value`, which may share its memory."""
    if column.optional:
        with about_column(name):
            return _store_sparse(name, column, value, axes, trusted)
    if isinstance(value, StoredValues):
        if is_alike(value.column, column):
            return value.rows
        if value.column.optional:
            value = _without_gaps(name, value)
            return store(name, column, value, axes, trusted=trusted)
        value = value.load(name)
    _refuse_signal(name, value)
    kind = kind_of(column)
    kind.check_usable(name, trusted=trusted)
    with about_column(name):
        try:
            return kind.store(value, axes)
        except ValueError as error:
            if kind.takes_gaps or column.dtype in _FLOATS or not has_gaps(value):
                raise
            raise ValueError(
                f"holds {column}, which cannot have gaps. Fill them, or declare the column "
                "with optional=[name]"
            ) from error


def _without_gaps(name: str, given: StoredValues) -> StoredValues:
    """An optional column's values for a required one. Raises if that would lose anything."""
    if given.column.clock or not given.rows["present"].all():
        raise SchemaError(f"column {name!r} needs one value at each step, not a {given.column}")
    values = sparse.values_read(given.column, given.rows)
    rows = values.reshape(*given.rows.shape, *values.shape[1:])
    return StoredValues(given.column._required, rows, given.trusted)


def _store_sparse(name: str, column: Column, value: Any, axes: int, trusted: bool) -> Array:
    def stored(samples: Any) -> Array:
        rows = store(name, column._required, samples, 1, trusted=trusted)
        return rows.copy() if rows.dtype == object else rows  # Frames get encoded in place.

    if isinstance(value, StoredValues) and value.column.optional:
        if is_alike(value.column, column):
            has_files = kind_of(column).has_files
            return SparseForm(column).copy_pixels(value.rows) if has_files else value.rows
        if value.column.clock and not column.clock:
            raise ValueError(f"holds {column}, and would lose the samples between a signal's steps")
    if column.clock:
        if isinstance(value, StoredValues) and value.column.clock:
            value = value.signal(name, decodes=False)
        given = _signals_in(value, axes)
        cells = sparse.absent(given.shape)
        for position, signal in np.ndenumerate(given):
            if signal is not None and len(
                times := signals.stored_times(signal.times, column.clock)
            ):
                samples = SampleRun(stored(signal.values), times)
                if len(samples.values) != len(times):
                    raise ValueError(f"has {len(times):,} times for {len(samples.values):,} values")
                cells[position] = signals.unaligned(samples)
        return cells
    _refuse_signal(name, value)
    if isinstance(value, StoredValues):
        is_sparse = value.column.optional
        present = value.rows["present"] if is_sparse else np.ones(value.rows.shape[:axes], bool)
        values = some_samples(name, value, axes, False)
    else:
        values, present = sparse.split_present(value, axes)
    return (
        sparse.of_present(stored(values), present)
        if present.any()
        else sparse.absent(present.shape)
    )


def some_samples(name: str, leaf: Any, axes: int, is_signal: bool) -> Any:
    """Values `[N]` from which an optional column's type can be told, or None if it has none."""
    if isinstance(leaf, StoredValues) and leaf.column.optional:
        values = sparse.values_read(leaf.column, leaf.rows)
        return StoredValues(leaf.column._required, values, leaf.trusted)
    if leaf is None:
        return None
    if is_signal:
        given = (signal for signal in _signals_in(leaf, axes).flat if signal is not None)
        return next((signal.values for signal in given if np.size(signal.times)), None)
    if isinstance(leaf, StoredValues):
        return replace(leaf, rows=leaf.rows.reshape(-1, *leaf.rows.shape[axes:]))
    _refuse_signal(name, leaf)
    values, present = sparse.split_present(leaf, axes)
    return values if present.any() else None


def _signals_in(value: Any, axes: int) -> Array:
    """An object array of `Signal` or None: one for each step, or one for a whole episode."""
    cells = as_cells(value, 0 if isinstance(value, Signal) else axes)
    if not all(cell is None or isinstance(cell, Signal) for cell in cells.flat):
        raise ValueError("is a signal, so it takes trajstore.Signal(times, values), or None")
    return cells


def _refuse_signal(name: str, value: Any) -> None:
    if isinstance(value, Signal):
        raise SchemaError(
            f"column {name!r} was given a Signal, but is not one. Declare it before its first "
            f"value, with signals={{{name!r}: seconds}}"
        )


def is_alike(given: Column, column: Column) -> bool:
    """Whether the stored form of one column is that of the other."""
    return replace(given, final=column.final) == column


def load(name: str, column: Column, stored: Array, *, trusted: bool) -> Any:
    """Rows that were read, as a user gets them: an array for numbers, or else nested lists."""
    check_usable(name, column, trusted=trusted)
    with damage_in(name):
        return kind_of(column).load(stored)


def check_usable(name: str, column: Column, *, trusted: bool) -> None:
    kind_of(column).check_usable(name, trusted=trusted)


@contextmanager
def damage_in(name: str) -> Iterator[None]:
    """Turn a kind's `DamagedValueError` into a `CorruptionError` that names the column."""
    try:
        yield
    except DamagedValueError as error:
        raise CorruptionError(f"column {name!r} {error}") from error
