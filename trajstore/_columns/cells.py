"""Values that are not numbers of one shape: as object arrays of cells, and as JSON."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from trajstore._arrays import Array
from trajstore._columns import containers

MAX_JSON_DEPTH = 100

_CELL_BYTES = 8  # A value's Arrow offset.


def cell_sizes(cells: Array) -> Array:
    """Roughly the bytes that each stored value takes."""
    return np.fromiter(map(len, cells.flat), np.int64, cells.size) + _CELL_BYTES


def raw_bytes(stored: Array) -> int:
    return int(cell_sizes(stored).sum()) if stored.dtype == object else stored.nbytes


def as_cells(value: Any, axes: int) -> Array:
    """`value` as an object array of exactly `axes` axes, whatever lies below them."""
    cells, shape = [value], []
    for _ in range(axes):
        rows = []
        for cell in cells:
            if getattr(cell, "is_nested", False):
                cell = cell.unbind()
            elif (foreign := containers.rows_of(cell)) is not None:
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
    """JSON text. Tuples and arrays become lists; what JSON would alter is a ValueError."""
    return json.dumps(_plain(value, 0), separators=(",", ":"))


def _plain(value: Any, depth: int) -> Any:
    if depth > MAX_JSON_DEPTH:
        raise ValueError(f"has a value that is nested more than {MAX_JSON_DEPTH} deep")
    if isinstance(value, str):
        value.encode()  # Neither Arrow nor pandas can hold a lone surrogate.
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, list | tuple):
        return [_plain(item, depth + 1) for item in value]
    if isinstance(value, Mapping):
        for key in value:
            if not isinstance(key, str):
                raise ValueError(f"has the key {key!r}, but the keys of a JSON value must be str")
        return {_plain(key, depth): _plain(item, depth + 1) for key, item in value.items()}
    if containers.is_gap(value):
        return None
    if (rows := containers.rows_of(value)) is not None:
        return _plain(rows, depth)
    element_kind = getattr(getattr(value, "dtype", None), "kind", "f")
    if hasattr(value, "tolist") and element_kind not in "mMV":
        return _plain(value.tolist(), depth + 1)
    raise ValueError(
        f"has a value of type {type(value).__name__}, which JSON cannot hold. A column of any "
        "objects needs trusted=True"
    )


def is_plain(value: Any, depth: int = 0) -> bool:
    """Whether JSON gives `value` back with the very same types."""
    if type(value) is dict and all(type(key) is str for key in value):
        value = list(value.values())
    if type(value) is list:
        return depth < MAX_JSON_DEPTH and all(is_plain(item, depth + 1) for item in value)
    return value is None or type(value) in (str, int, float, bool)
