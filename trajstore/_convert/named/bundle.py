"""`Bundle` holds the columns and attributes of one file or group. Its columns are read on demand.

Every kind of file opens as a bundle, so the rest of this package knows no file format.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np

from trajstore._arrays import Bools, Ints
from trajstore._columns.values import StoredValues
from trajstore._convert import flat
from trajstore._convert.named import spellings
from trajstore._convert.reader import check_size

KEPT_BYTES = 256 << 20
"""A column up to this size is kept in memory, where its rows are wanted out of order."""
MAX_ATTRIBUTE_SIZE = 1024


class PresentCells(NamedTuple):
    """A table's column that has missing cells, as an optional column takes it."""

    positions: Ints
    """For each row, its position in `present`, or -1 if its cell is missing."""
    present: "LazyRows | None"
    """The other cells, with the type that they have by themselves. None if there are none."""


@dataclass(eq=False)
class LazyRows:
    """A column of a source. `between(start, stop)` reads some of its rows."""

    label: str
    """What errors call it."""
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    """`object` for anything but numbers of one shape."""
    between: Callable[[int, int], Any]
    inner: Callable[[int], dict[str, "LazyRows"]] | None = None
    """For a table's column of lists: the items in one row, by their paths below its name."""
    is_ragged: bool = False
    is_pickle: bool = False
    _whole: Any = None
    fetch: Callable[[Any], Any] | None = None
    """For a camera, whose rows only name its frames: gives `take` the frames for some rows."""
    check: Callable[[Any], object] | None = None
    """For a camera: raises if the files for some rows are missing or do not fit."""
    gaps: Callable[[], PresentCells | None] = lambda: None
    """Finds the missing cells of a table's column, which `read` gives as NaN, null or no text."""

    @classmethod
    def of(cls, label: str, values: Any) -> Self:
        if isinstance(values, np.ndarray):
            shape, dtype = values.shape, values.dtype
        else:
            shape, dtype = (len(values),), np.dtype(object)
        return cls(label, shape, dtype, lambda start, stop: values[start:stop])

    def __len__(self) -> int:
        return self.shape[0]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def is_scalar(self) -> bool:
        """Whether each row is one number."""
        return self.dtype.kind in "biuf" and math.prod(self.shape[1:]) == 1

    @property
    def is_small(self) -> bool:
        """Whether all of it may be an attribute."""
        return math.prod(self.shape) <= MAX_ATTRIBUTE_SIZE and not self.is_pickle

    def read(self, start: int, stop: int) -> Any:
        check_size(self.label, (stop - start, *self.shape[1:]), self.dtype)
        return self.between(start, stop) if self._whole is None else self._whole[start:stop]

    def whole(self) -> Any:
        if self._whole is None and self.nbytes <= KEPT_BYTES:
            self._whole = self.read(0, len(self))
        return self.read(0, len(self))

    def flags(self, name: str) -> Bools:
        """Which rows are marked, for a flag of that name. An empty cell marks none."""
        values = np.asarray(self.whole())
        if values.dtype.kind == "U":
            values = np.isin(np.char.lower(values), spellings.TRUE_WORDS)
        if spellings.is_inverted(name):
            return flat.any_in_row(values == 0)
        return flat.any_in_row(np.nan_to_num(values))

    def take(self, rows: Ints) -> Any:
        """The values to store for these rows."""
        return self.fetch(self.cells(rows)) if self.fetch else self.cells(rows)

    def cells(self, rows: Ints) -> Any:
        """As `take`, but without opening a camera's files."""
        first, last = int(rows.min()), int(rows.max())
        if (np.diff(rows) == 1).all():
            return self.read(first, last + 1)
        if self.nbytes <= KEPT_BYTES:
            values = self.whole()
        else:
            values, rows = self.read(first, last + 1), rows - first
        if isinstance(values, np.ndarray | StoredValues):
            return values[rows]
        return [values[row] for row in rows.tolist()]


@dataclass
class Bundle:
    """What a file, or a part of one, holds."""

    columns: dict[str, LazyRows] = field(default_factory=dict)
    attrs: dict[str, Any] = field(default_factory=dict)
    groups: dict[str, Callable[[], "Bundle"]] = field(default_factory=dict)
    """If it has a part for each episode: those, in order. Beside `columns`, they may be agents."""
    names: dict[str, list[str]] = field(default_factory=dict)
    """The names of some columns' elements."""
    close: Callable[[], None] = lambda: None
    left_out: dict[str, str] = field(default_factory=dict)
    """For the plan: each file or folder beside it that is not taken, and why."""
    decisions: list[str] = field(default_factory=list)
    """For the plan: a sentence on each choice that was made in opening it."""

    def add(self, name: str, label: str, values: Any) -> None:
        """An array that is in memory already. A single value describes the whole."""
        if values.dtype.names and values.ndim:
            for key in values.dtype.names:
                self.add(key, f"{key!r} in {label}", values[key])
        elif values.ndim:
            rows = values.tolist() if values.dtype.kind in "SU" else values
            self.columns[name] = LazyRows.of(label, rows)
        else:
            self.attrs[name] = values
