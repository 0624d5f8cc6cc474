"""Checks users' values against a schema, and converts them to and from the stored form.

Each column's `Kind` does the converting, and its docstring explains the stored form and `axes`.
The functions here add the column's name to errors.
"""

import logging
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from trajstore._arrays import Array
from trajstore._columns.cells import as_cells, has_gaps, survives_json
from trajstore._columns.encodings import Encodings
from trajstore._columns.kinds import KINDS, DamagedValueError, List, about_column, kind_of
from trajstore._columns.numeric import HAS_ZONE, Numbers, as_numbers
from trajstore._columns.schema import TIME_DTYPES, Column, Schema, check_names, flatten, is_under
from trajstore._display import format_names
from trajstore.errors import CorruptionError, SchemaError

_FLOATS = ("float16", "float32", "float64")

logger = logging.getLogger("trajstore")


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
        """The values as a user gets them. `name` is the column's, for errors."""
        check_usable(name, self.column, trusted=self.trusted)
        kind = kind_of(self.column)
        with about_column(name):
            kind.check_stored(self.rows)
        with damage_in(name):
            return kind.load_stored(self.rows)

    def with_edits(self, name: str, loaded: Any, axes: int) -> "StoredValues":
        """The stored form of `loaded`, a result of `load` that the user may have changed in place.

        Frames that are unchanged keep their files or packets.
        """
        rows = store(name, self.column, loaded, axes, trusted=self.trusted)
        return replace(self, rows=kind_of(self.column).with_originals(rows, self.rows))

    def was_edited(self, name: str, loaded: Any) -> bool:
        """Whether `loaded`, the steps that `load` gave, has since been changed in place."""
        if kind_of(self.column).runs_code:  # Equal objects need not pickle alike.
            return False
        rows = self.with_edits(name, loaded, 1).rows
        if rows.dtype != object:
            return rows.tobytes() != self.rows.tobytes()
        pairs = zip(rows.flat, self.rows.flat, strict=False)
        return not all(
            new is old or (type(new) in (str, bytes) and new == old) for new, old in pairs
        )


@dataclass
class Validator:
    """Checks users' data against a store's schema, or infers the schema from the first data."""

    schema: Schema
    """Empty until data has been seen, if the store has none yet."""
    encodings: Encodings
    trusted: bool

    def validate(
        self,
        steps: Any,
        final: Any,
        axes: tuple[int, int],
        final_name: str,
        lead: tuple[int, ...] | None = None,
    ) -> tuple[Schema, dict[str, Array], dict[str, Array]]:
        """Return the schema, and the stored forms of `steps` and `final`.

        `self.schema` is not set here, since the caller may still refuse the data.

        Args:
            steps: The columns, as nested mappings.
            final: The final values of some columns.
            axes: The numbers of leading axes in `steps` and in `final`.
            final_name: The user's name for the argument `final`, for errors.
            lead: The sizes that the leading axes must have, if they are known.
        """
        # In a table column, a mapping is a value and not a group of columns.
        tables = [name for name, column in self.schema.items() if not column._is_array]
        leaves = flatten(steps, {*self.encodings.kinds, *tables})
        finals = flatten(final, leaves)
        if lead:
            _check_leading_axes(lead, leaves, "")
            _check_leading_axes(lead, finals, f"in {final_name}=, ")
        schema = self.schema or self._infer(leaves, finals, axes[0], final_name)
        if leaves.keys() != schema.keys():
            raise SchemaError(
                f"the columns are not the store's: {_describe_difference(leaves, schema)}"
            )
        expected = {name: column for name, column in schema.items() if column.final}
        if finals.keys() != expected.keys():
            raise SchemaError(
                f"{final_name}= must give the columns that have final values in this store: "
                f"{_describe_difference(finals, expected)}"
            )
        stored = {
            name: store(name, column, leaves[name], axes[0], trusted=self.trusted)
            for name, column in schema.items()
        }
        try:
            stored_finals = {
                name: store(name, column, finals[name], axes[1], trusted=self.trusted)
                for name, column in expected.items()
            }
        except SchemaError as error:
            raise SchemaError(f"in {final_name}=, {error}") from None
        return schema, stored, stored_finals

    def _infer(
        self, leaves: dict[str, Any], finals: dict[str, Any], axes: int, final_name: str
    ) -> Schema:
        check_names(leaves)
        if unknown := finals.keys() - leaves.keys():
            raise SchemaError(
                f"{final_name}= names {format_names(sorted(unknown))}, which is not a column"
            )
        schema = {}
        for name, leaf in leaves.items():
            kind = self.encodings.declared_kind(name)
            column = infer(name, leaf, axes, kind, trusted=self.trusted)
            if kind_of(column).has_files and kind is None and name in self.encodings.codecs:
                # Stored images that were given a codec for tensors become tensors.
                column = Column("tensor", column.dtype, column.shape)
            schema[name] = replace(column, final=name in finals)
        self.encodings.resolve(schema)
        for path in self.encodings.inherited:
            if not any(is_under(name, path) for name in schema):
                logger.warning("The store was given an encoding for %r, which is no column.", path)
        return schema


def _check_leading_axes(lead: tuple[int, ...], leaves: Mapping[str, Any], where: str) -> None:
    for name, leaf in leaves.items():
        shape = _leading_shape(name, leaf, len(lead))
        if shape != lead:
            raise SchemaError(
                f"{where}column {name!r} must begin with the axes {lead}, as num_envs and done= "
                f"say; not with {shape}"
            )


def _describe_difference(given: Mapping[str, Any], expected: Mapping[str, Any]) -> str:
    missing = [name for name in expected if name not in given]
    unknown = [name for name in given if name not in expected]
    sides = (("missing", missing), ("unexpected", unknown))
    return "; ".join(f"{label} {format_names(names)}" for label, names in sides if names)


def common_length(columns: Mapping[str, Array]) -> int:
    """The number of steps in an episode's columns. Raises unless all agree, and it is not 0."""
    lengths = {name: len(rows) for name, rows in columns.items()}
    counts = Counter(lengths.values())
    if len(counts) > 1:
        usual = min(counts) if max(counts) == min(counts) + 1 else counts.most_common(1)[0][0]
        odd = next(name for name, length in lengths.items() if length != usual)
        other = next(name for name, length in lengths.items() if length == usual)
        message = f"column {odd!r} has {lengths[odd]} rows, but {other!r} has {usual}"
        if lengths[odd] == usual + 1:
            message += (
                f". If its last row follows the last step, pass that as final={{{odd!r}: ...}}"
            )
        raise SchemaError(message)
    if 0 in counts:
        raise SchemaError("the episode is empty: it needs at least one step")
    return next(iter(counts))


def infer(name: str, value: Any, axes: int, kind: str | None, *, trusted: bool) -> Column:
    """The column that holds `value`. `kind` is the kind that the user declared, if any."""
    if isinstance(value, StoredValues):
        if kind in (None, value.column.kind):
            return value.column
        value = value.load(name)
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
            if kind.takes_gaps or column.dtype in _FLOATS or not has_gaps(value):
                raise
            raise ValueError(
                f"holds {column}, which cannot have gaps. Fill them, or declare the column of a "
                "new store with encodings={name: 'json'}"
            ) from error


def _leading_shape(name: str, value: Any, axes: int) -> tuple[int, ...]:
    """The sizes of the first `axes` axes of `value`, or of as many as it has."""
    if isinstance(value, StoredValues):
        return tuple(value.rows.shape[:axes])
    if isinstance(value, np.ndarray) and value.dtype != object:
        return tuple(value.shape[:axes])
    with about_column(name):
        numbers = as_numbers(value) if hasattr(value, "shape") else None
        return numbers.array.shape[:axes] if numbers else as_cells(value, axes).shape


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
