"""Converts between users' values and the stored form, by each column's kind and in its name.

`Kind` says what the stored form is, and what `axes` counts.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from trajstore._arrays import Array
from trajstore._columns import containers
from trajstore._columns.cells import MAX_JSON_DEPTH, as_cells, is_plain, to_json
from trajstore._columns.kinds import KINDS, DamagedValueError, List, kind_of
from trajstore._columns.numeric import HAS_ZONE, Numbers, as_numbers
from trajstore._columns.schema import TIME_DTYPES, Column
from trajstore.errors import CorruptionError, Error, SchemaError

__all__ = ["MAX_JSON_DEPTH", "to_json"]

_FLOATS = ("float16", "float32", "float64")


@dataclass(frozen=True, eq=False)
class StoredValues:
    """Values in the stored form, which pass from an episode to a store without being decoded."""

    column: Column
    rows: Array
    trusted: bool = False
    """Whether they may be unpickled."""

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, steps: Any) -> "StoredValues":
        return replace(self, rows=self.rows[steps, ...])

    def load(self, name: str) -> Any:
        check_usable(name, self.column, trusted=self.trusted)
        kind = kind_of(self.column)
        with about_column(name):
            kind.check_unread(self.rows)
        with damage_in(name):
            return kind.load_unread(self.rows)

    def edited(self, name: str, loaded: Any, axes: int) -> "StoredValues":
        """What `load` gave, which the user may since have changed in place, in the same column."""
        rows = store(name, self.column, loaded, axes, trusted=self.trusted)
        return replace(self, rows=kind_of(self.column).with_originals(rows, self.rows))


def infer(name: str, value: Any, axes: int, kind: str | None, *, trusted: bool) -> Column:
    """The column that holds `value`; of the given `kind`, if the user declared one."""
    if isinstance(value, StoredValues):
        if kind in (None, value.column.kind):
            return value.column
        value = value.load(name)
    with about_column(name):
        return KINDS[kind].infer(value, axes) if kind else _guess(value, axes, trusted)


def _guess(value: Any, axes: int, trusted: bool) -> Column:
    numbers = as_numbers(value)
    if numbers and not _asks_for_cells(value, numbers, axes, trusted):
        return Column._checked("tensor", numbers.dtype, numbers.array.shape[axes:], False)
    cells = as_cells(value, axes).ravel()
    if column := List.column_of(cells):
        return column
    for kind, cell_type in (("text", str), ("bytes", bytes)):
        if all(isinstance(cell, cell_type) for cell in cells):
            return Column(kind)
    if trusted:
        return Column("json" if all(map(is_plain, cells)) else "object")
    if any(getattr(cell, "tzinfo", None) for cell in cells):
        raise ValueError(HAS_ZONE)
    if shapes := {tuple(cell.shape) for cell in cells if getattr(cell, "ndim", 0)}:
        raise ValueError(f"has steps of unlike shapes or types: {sorted(shapes)[:4]}")
    return Column("json")


def _asks_for_cells(value: Any, numbers: Numbers, axes: int, trusted: bool) -> bool:
    """Whether numbers of one shape were given in a way that says that they are no tensor."""
    if trusted and numbers.dtype in TIME_DTYPES:
        return np.asarray(value).dtype == object  # Python's own times come back as they are.
    # An array of objects is NumPy's way to hold lists whose lengths vary.
    is_boxed = isinstance(value, np.ndarray) and value.dtype == object
    return is_boxed and numbers.array.ndim > axes


def store(name: str, column: Column, value: Any, axes: int, *, trusted: bool) -> Array:
    """The stored form of `value`, which may share its memory."""
    if isinstance(value, StoredValues):
        if replace(value.column, final=column.final) == column:
            return value.rows
        value = value.load(name)
    kind = kind_of(column)
    kind.check_usable(name, trusted=trusted)
    with about_column(name):
        try:
            return kind.store(value, axes)
        except ValueError as error:
            if kind.takes_gaps or column.dtype in _FLOATS or not containers.has_gaps(value):
                raise
            raise ValueError(
                f"holds {column}, which cannot have gaps. Fill them, or declare the column of a "
                "new store with encodings={name: 'json'}"
            ) from error


def leading_shape(name: str, value: Any, axes: int) -> tuple[int, ...]:
    """The sizes of the first `axes` axes of `value`, or of as many as it has."""
    if isinstance(value, StoredValues):
        return tuple(value.rows.shape[:axes])
    if isinstance(value, np.ndarray) and value.dtype != object:
        return tuple(value.shape[:axes])
    with about_column(name):
        numbers = as_numbers(value) if hasattr(value, "shape") else None
        return numbers.array.shape[:axes] if numbers else as_cells(value, axes).shape


def load(name: str, column: Column, stored: Array, *, trusted: bool) -> Any:
    """What the user gets for what was read: an array for numbers, else nested lists."""
    check_usable(name, column, trusted=trusted)
    with damage_in(name):
        return kind_of(column).load(stored)


def check_usable(name: str, column: Column, *, trusted: bool) -> None:
    kind_of(column).check_usable(name, trusted=trusted)


@contextmanager
def damage_in(name: str) -> Iterator[None]:
    """A kind says which stored value it cannot decode; this says of which column."""
    try:
        yield
    except DamagedValueError as error:
        raise CorruptionError(f"column {name!r} {error}") from error


@contextmanager
def about_column(name: str) -> Iterator[None]:
    """A kind says what is wrong with users' values; this says of which column."""
    try:
        yield
    except Error:
        raise
    except UnicodeError as error:
        raise SchemaError(f"column {name!r} has text that is not valid Unicode: {error}") from None
    except ValueError as error:
        raise SchemaError(f"column {name!r} {error}") from None
