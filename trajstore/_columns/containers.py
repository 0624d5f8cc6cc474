"""The tables and columns of pandas, polars and Arrow, as far as NumPy would misread them."""

import sys
from collections.abc import Iterator, Mapping
from typing import Any

import pyarrow as pa


def is_a(value: Any, library: str, name: str) -> bool:
    """Whoever hands us a library's value has imported it; nobody else should have to."""
    return isinstance(value, getattr(sys.modules.get(library), name, ()))


def is_gap(value: Any) -> bool:
    """Whether it is pandas' marker of a missing value."""
    return value is getattr(sys.modules.get("pandas"), "NA", None)


def has_gaps(value: Any) -> bool:
    """Whether a column has a missing value, other than a float's NaN."""
    if is_a(value, "pandas", "Series"):
        return value.dtype.kind != "f" and bool(value.isna().any())
    rows = value if isinstance(value, list | tuple) else rows_of(value) or ()
    return any(row is None or is_gap(row) for row in rows)


def column_names(value: Any) -> list[Any] | None:
    """Those of a DataFrame or an Arrow table. None for any other value."""
    if isinstance(value, pa.Table | pa.RecordBatch):
        return list(value.column_names)
    if is_a(value, "pandas", "DataFrame") or is_a(value, "polars", "DataFrame"):
        return list(value.columns)
    return None


def rows_of(value: Any) -> list[Any] | None:
    """The values of an Arrow array, a polars Series or pandas' text. None for any other value."""
    if is_a(getattr(value, "dtype", None), "pandas", "StringDtype"):  # It has NaN for a gap.
        return list(value.to_numpy(object, na_value=None))
    array = value.to_arrow() if is_a(value, "polars", "Series") else value
    if not isinstance(array, pa.Array | pa.ChunkedArray):
        return None
    is_list = isinstance(array.type, pa.ListType | pa.LargeListType | pa.FixedSizeListType)
    # A list stays an Arrow array, which knows its dtype.
    return [row.values for row in array] if is_list else list(array.to_pylist())


def has_time_zone(value: Any) -> bool:
    """Whether an Arrow array or a polars Series has a zone, which NumPy drops without a word."""
    array = value.to_arrow() if is_a(value, "polars", "Series") else value
    element = getattr(array, "type", None)
    while hasattr(element, "value_type"):
        element = element.value_type  # type: ignore[union-attr]
    return getattr(element, "tz", None) is not None


def integers_in(value: Any) -> Iterator[int]:
    """Every integer in a table or a column, exactly as that holds it."""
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
