"""Arrow and Parquet columns as rows."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from trajstore._columns.schema import MAX_DEPTH, Column
from trajstore._convert import convention
from trajstore.errors import UnsupportedError


def fields(name: str, field: Any, array: Any) -> Iterator[tuple[str, Any, Any]]:
    """The path, field and values of each leaf of a column of structs."""
    if name.count("/") > MAX_DEPTH:
        raise RecursionError
    if pa.types.is_struct(field.type):
        for inner, values in zip(field.type, array.flatten(), strict=True):
            yield from fields(f"{name}/{inner.name}", inner, values)
    else:
        yield name, field, array


def rows(name: str, array: Any) -> Any:
    """Numbers in lists of one length as an array; text and bytes as a list; else JSON values."""
    array = array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array
    values, shape = array, [len(array)]
    while not values.null_count:
        values = values.storage if isinstance(values, pa.ExtensionArray) else values
        values = values.dictionary_decode() if pa.types.is_dictionary(values.type) else values
        if not hasattr(values, "value_lengths"):
            break
        if len(lengths := np.unique(values.value_lengths())) > 1:
            break
        values, shape = values.flatten(), [*shape, int(lengths[0]) if len(lengths) else 0]
    kind = values.type
    if pa.types.is_duration(kind) or (pa.types.is_timestamp(kind) and kind.tz is None):
        return values.to_numpy(zero_copy_only=False, writable=True).reshape(shape)  # Null is NaT.
    if pa.types.is_temporal(kind) or pa.types.is_decimal(kind):
        raise UnsupportedError(f"{name!r} holds {kind}, which cannot be stored")
    if pa.types.is_primitive(kind) and not values.null_count:
        return values.to_numpy(zero_copy_only=False, writable=True).reshape(shape)
    cells = array.to_pylist()
    if {type(cell) for cell in cells} in ({str}, {bytes}):
        return cells
    if len(shape) == 1 and hasattr(kind, "value_type") and not array.null_count:
        items = array.flatten()
        if pa.types.is_primitive(items.type) and not items.null_count:
            lists = list(array.to_numpy(zero_copy_only=False))
            return convention.declared(name, Column("list", lists[0].dtype.name), lists)
    return convention.declared(name, Column("json"), convention.plain(cells))
