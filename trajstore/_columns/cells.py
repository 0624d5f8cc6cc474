"""Users' values that are not plain arrays of numbers.

A cell is one step's value in an object array. This module makes arrays of cells and JSON text, and
looks into the tables and columns of pandas, polars and Arrow where NumPy would misread them.
"""

import json
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from trajstore._arrays import Array

MAX_JSON_DEPTH = 100

_CELL_BYTES = 8  # A value's Arrow offset.


class JsonTypeError(ValueError):
    """A value is of a type that JSON cannot hold."""


def cell_sizes(cells: Array) -> Array:
    """Roughly the bytes that each stored value takes."""
    return np.fromiter(map(len, cells.flat), np.int64, cells.size) + _CELL_BYTES


def raw_bytes(stored: Array) -> int:
    """Roughly the bytes that the stored form of a column takes before compression."""
    if stored.dtype.names:  # The cells of an optional column, which know their samples' size.
        return int(stored["size"].sum())
    return int(cell_sizes(stored).sum()) if stored.dtype == object else stored.nbytes


def as_cells(value: Any, axes: int) -> Array:
    """`value` as an object array of exactly `axes` axes, whatever lies below them."""
    cells = [value]
    shape = []
    for _ in range(axes):
        rows = []
        for cell in cells:
            if getattr(cell, "is_nested", False):
                cell = cell.unbind()
            elif (foreign := rows_of(cell)) is not None:
                cell = foreign
            is_sequence = isinstance(cell, Sequence) and not isinstance(cell, str | bytes)
            if not is_sequence and not getattr(cell, "ndim", 0):
                raise ValueError(
                    f"needs one value for each step, but was given a single {type(cell).__name__}."
                    " What holds for a whole episode belongs in attrs="
                )
            rows.append(list(cell))
        lengths = set(map(len, rows))
        if len(lengths) > 1:
            raise ValueError(f"has rows of unequal lengths {sorted(lengths)}")
        shape.append(max(lengths, default=0))
        cells = [item for row in rows for item in row]
    return np.fromiter(cells, object, len(cells)).reshape(shape)


def map_cells(function: Callable[[Any], Any], cells: Array) -> Array:
    return np.fromiter(map(function, cells.flat), object, cells.size).reshape(cells.shape)


def to_json(value: Any) -> str:
    """`value` as JSON text. Tuples and arrays become lists; any other change is a ValueError."""
    return json.dumps(_json_value(value, 0), separators=(",", ":"))


def _json_value(value: Any, depth: int) -> Any:
    if depth > MAX_JSON_DEPTH:
        raise ValueError(f"has a value that is nested more than {MAX_JSON_DEPTH} deep")
    if isinstance(value, str):
        value.encode()  # Neither Arrow nor pandas can hold a lone surrogate.
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, list | tuple):
        return [_json_value(item, depth + 1) for item in value]
    if isinstance(value, Mapping):
        for key in value:
            if not isinstance(key, str):
                raise ValueError(f"has the key {key!r}, but the keys of a JSON value must be str")
        return {
            _json_value(key, depth): _json_value(item, depth + 1) for key, item in value.items()
        }
    if is_gap(value):
        return None
    if (rows := rows_of(value)) is not None:
        return _json_value(rows, depth)
    element_kind = getattr(getattr(value, "dtype", None), "kind", "f")
    if hasattr(value, "tolist") and element_kind not in "mMV":
        return _json_value(value.tolist(), depth + 1)
    raise JsonTypeError(f"has a value of type {type(value).__name__}, which JSON cannot hold")


def survives_json(value: Any, depth: int = 0) -> bool:
    """Whether JSON gives `value` back with the very same types."""
    if type(value) is dict and all(type(key) is str for key in value):
        value = list(value.values())
    if type(value) is list:
        return depth < MAX_JSON_DEPTH and all(survives_json(item, depth + 1) for item in value)
    return value is None or type(value) in (str, int, float, bool)


def is_a(value: Any, library: str, name: str) -> bool:
    """Whether `value` is a `library.name`. Imports nothing: if it is one, the library is loaded."""
    return isinstance(value, getattr(sys.modules.get(library), name, ()))


def is_gap(value: Any) -> bool:
    """Whether `value` is pandas' marker of a missing value."""
    return value is getattr(sys.modules.get("pandas"), "NA", None)


def has_gaps(value: Any) -> bool:
    """Whether a column has a missing value, other than a float's NaN."""
    if is_a(value, "pandas", "Series"):
        return value.dtype.kind != "f" and bool(value.isna().any())
    rows = value if isinstance(value, list | tuple) else rows_of(value) or ()
    return any(row is None or is_gap(row) for row in rows)


def column_names(value: Any) -> list[Any] | None:
    """The column names of a DataFrame or an Arrow table. None for any other value."""
    if isinstance(value, pa.Table | pa.RecordBatch):
        return list(value.column_names)
    if is_a(value, "pandas", "DataFrame") or is_a(value, "polars", "DataFrame"):
        return list(value.columns)
    return None


def rows_of(value: Any) -> list[Any] | None:
    """The values of an Arrow array, a polars Series or pandas' text. None for any other value."""
    if is_a(getattr(value, "dtype", None), "pandas", "StringDtype"):  # Its gaps would be NaN.
        return list(value.to_numpy(object, na_value=None))
    array = value.to_arrow() if is_a(value, "polars", "Series") else value
    if not isinstance(array, pa.Array | pa.ChunkedArray):
        return None
    is_list = isinstance(array.type, pa.ListType | pa.LargeListType | pa.FixedSizeListType)
    # A list stays an Arrow array, which knows its dtype.
    return [row.values for row in array] if is_list else list(array.to_pylist())


def has_time_zone(value: Any) -> bool:
    """Whether an Arrow array or a polars Series has a zone, which NumPy drops silently."""
    array = value.to_arrow() if is_a(value, "polars", "Series") else value
    element = getattr(array, "type", None)
    while hasattr(element, "value_type"):
        element = element.value_type  # type: ignore[union-attr]
    return getattr(element, "tz", None) is not None


def integers_in(value: Any) -> Iterator[int]:
    """Every integer in a table or a column, without rounding it to a float."""
    if isinstance(value, int):
        yield value
    elif isinstance(value, list | Mapping):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from integers_in(item)
    elif is_a(value, "pandas", "DataFrame"):
        yield from integers_in([column for _, column in value.items()])
    elif (names := column_names(value)) is not None:
        yield from integers_in([value[name] for name in names])
    elif (rows := rows_of(value)) is not None:
        yield from integers_in(rows)
    elif hasattr(value, "tolist"):
        yield from integers_in(value.tolist())
