"""Steps as a flat table, for pandas and for Arrow."""

import math
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from trajstore._arrays import Array, Bools, Ints, memory_limit, ranges
from trajstore._columns import values
from trajstore._columns.cells import raw_bytes
from trajstore._columns.kinds import kind_of
from trajstore._columns.schema import PRESENT, Schema
from trajstore._display import format_names
from trajstore._read.episode_table import AttributeColumns, AttributeValues, attribute_label
from trajstore._read.selection import Selection, StepBlock, read_block, read_blocks, rows_per_block
from trajstore.errors import (
    ArgumentError,
    ArgumentTypeError,
    SchemaError,
    TooLargeError,
    UnsupportedError,
)

if TYPE_CHECKING:
    import pandas as pd

MAX_LABELS = 100_000
"""The most columns that a table may have."""

_SAMPLED_EPISODES = 16
_OBJECT_BYTES = 64  # A Python object in a cell, without its contents.
_INDEX_BYTES = 32  # A step's share of the MultiIndex, while it is built.
_ARRAY_BYTES = 120  # A NumPy array in a cell.
_MISSING = {"f": np.nan, "c": np.nan, "m": "NaT", "M": "NaT", "O": None}  # By a dtype's kind.


def step_table(
    selection: Selection, paths: str | Iterable[str] | None, attrs: str | Iterable[str]
) -> "pd.DataFrame":
    """The steps as a DataFrame. Raises before reading them if they cannot fit in memory."""
    schema = table_schema(selection, paths)
    attributes = StepAttributes(selection, attrs, _labels(selection, schema))
    steps = selection.num_steps
    array_cells = sum(
        column._is_array and not kind_of(column).is_spread for column in schema.values()
    )
    size = steps * (row_bytes(selection, schema) + _INDEX_BYTES + _ARRAY_BYTES * array_cells)
    size += steps * attributes.row_bytes
    limit = memory_limit()
    if size < 0.8 * limit:
        with suppress(MemoryError):
            return _read_dataframe(selection, schema, attributes)
    raise TooLargeError(
        f"{steps:,} steps of these columns take about {size / 1e9:,.1f} GB, which does not fit in "
        f"this machine's {limit / 1e9:,.1f} GB of memory. Stream them with to_arrow(), or ask for "
        "less with columns= or filter()"
    )


class StepAttributes:
    """Some attributes, as columns that repeat each episode's value at all its steps."""

    def __init__(self, selection: Selection, attrs: str | Iterable[str], labels: list[str]) -> None:
        """`labels` are those of the table's other columns."""
        keys = (
            list(attrs) if isinstance(attrs, Iterable) and not isinstance(attrs, str) else [attrs]
        )
        if not all(isinstance(key, str) for key in keys):
            raise ArgumentTypeError(f"attrs must list keys, as in ['success']; not {attrs!r}")
        self.keys: list[str] = list(dict.fromkeys(keys))
        self._selection = selection
        ids = selection.episodes.id
        found = AttributeColumns().parse(selection.state.attrs, ids) if keys else {}
        if len(ids) and (unknown := [key for key in self.keys if key not in found]):
            raise ArgumentError(
                f"no episode has the attributes {format_names(unknown)}. They have "
                f"{format_names(found) or 'none'}"
            )
        taken, self._columns = {"episode", "step", *labels}, {}
        for key in self.keys:
            label = attribute_label(key, self.keys, taken)
            self._columns[label] = found[key] if len(ids) else AttributeValues.absent(0)
            taken.add(label)
        self.labels = list(self._columns)
        self._arrays = [column.to_arrow() for column in self._columns.values()]
        self.row_bytes = sum(array.nbytes // max(len(ids), 1) for array in self._arrays)

    def to_pandas(self, positions: Ints) -> dict[str, Any]:
        """The columns for steps whose episodes are at `positions` in the selection."""
        return {label: column.to_pandas()[positions] for label, column in self._columns.items()}

    def to_arrow(self, steps: StepBlock) -> list[Any]:
        return [
            x.take(self._selection.episodes.id.searchsorted(steps.episode)) for x in self._arrays
        ]


def _read_dataframe(
    selection: Selection, schema: Schema, attributes: StepAttributes
) -> "pd.DataFrame":
    import pandas as pd  # It is slow to import.

    source, episodes = selection.source, selection.episodes
    spans = episodes.id, episodes.start, episodes.stop
    stored = source.read_spans(selection.state, selection.with_presence(schema), *spans)
    lengths = episodes.stop - episodes.start
    steps = ranges(episodes.start, lengths)
    first, last = (episodes.start.min(), episodes.stop.max()) if len(episodes) else (0, 0)
    index = pd.MultiIndex(
        levels=[pd.Index(episodes.id, copy=True), pd.RangeIndex(first, last)],
        codes=[np.repeat(np.arange(len(lengths)), lengths), steps - first],
        names=["episode", "step"],
        verify_integrity=False,
    )
    frames = [pd.DataFrame(index=index)]
    for name, column in schema.items():
        kind = kind_of(column)
        with values.damage_in(name):
            cells = kind.to_pandas(stored[name])
        dtype = None if kind.is_text else cells.dtype  # pandas has a dtype of its own for text.
        labels = _column_labels(selection, name)
        present = stored.get(PRESENT + name)
        if present is not None and cells.dtype.kind in "biu":
            nullable = dict(zip(labels, _nullable_columns(cells, present), strict=True))
            frames.append(pd.DataFrame(nullable, index, copy=False))
            continue
        if present is not None:
            cells[~present] = _MISSING[cells.dtype.kind]
        frames.append(pd.DataFrame(cells, index, labels, dtype, copy=False))
    frames.append(pd.DataFrame(attributes.to_pandas(index.codes[0]), index, copy=False))
    return pd.concat(frames, axis=1)


def _nullable_columns(cells: Array, present: Bools) -> list[Any]:
    """Integers or bools `[N, width]` as pandas' masked arrays. A NaN would make floats of them."""
    import pandas as pd

    masked = pd.arrays.BooleanArray if cells.dtype == bool else pd.arrays.IntegerArray
    return [masked(np.ascontiguousarray(element), ~present) for element in cells.T]


def with_nulls(arrays: list[Any], present: Bools | None) -> list[Any]:
    """Arrow arrays of the values that are `present`, with a null at each other row."""
    if present is None:
        return arrays
    positions = pa.array(present.cumsum() - 1, mask=~present)
    # Parquet cannot give back a null among lists of a fixed size.
    return [
        (
            x.cast(pa.large_list(x.type.value_type)) if pa.types.is_fixed_size_list(x.type) else x
        ).take(positions)
        for x in arrays
    ]


def step_stream(
    selection: Selection, paths: str | Iterable[str] | None, attrs: str | Iterable[str]
) -> Any:
    """The steps as a `pyarrow.RecordBatchReader`, which reads one block at a time."""
    schema = table_schema(selection, paths)
    names = address_labels(schema) + arrow_labels(selection, schema)
    attributes = StepAttributes(selection, attrs, names)

    def batch(steps: StepBlock) -> Any:
        arrays = [steps.episode, steps.step]
        for name, column in schema.items():
            with values.damage_in(name):
                some = kind_of(column).to_arrow(steps.where_present(name).columns[name])
            arrays += with_nulls(some, steps.present(name))
        return pa.record_batch(arrays + attributes.to_arrow(steps), names + attributes.labels)

    read_as = selection.with_presence(schema)
    size = rows_per_block(row_bytes(selection, schema) + attributes.row_bytes)
    empty = batch(read_block(selection, read_as, 0, 0))
    batches = map(batch, read_blocks(selection, read_as, size))
    return pa.RecordBatchReader.from_batches(empty.schema, batches)


def without_half_floats(reader: Any) -> Any:
    """A `RecordBatchReader` with float32 for float16, since DuckDB refuses a table that has one."""

    def widened(kind: Any) -> Any:
        if pa.types.is_fixed_size_list(kind):
            return pa.list_(widened(kind.value_type), kind.list_size)
        if pa.types.is_large_list(kind):
            return pa.large_list(widened(kind.value_type))
        return pa.float32() if kind == pa.float16() else kind

    schema = pa.schema([field.with_type(widened(field.type)) for field in reader.schema])
    return reader if schema == reader.schema else reader.cast(schema)


def arrow_labels(selection: Selection, schema: Schema) -> list[str]:
    """The labels of some columns in an Arrow table. Raises unless Arrow can hold them."""
    for name, column in schema.items():
        if not kind_of(column).fits_arrow:
            raise UnsupportedError(f"Arrow cannot hold the objects of {name!r}: leave that out")
    return _labels(selection, schema)


def address_labels(schema: Schema) -> list[str]:
    """The labels of the episode and the step. Each gets an underscore if a column has its name."""
    return [f"_{name}" if name in schema else name for name in ("episode", "step")]


def row_bytes(selection: Selection, schema: Schema) -> int:
    """About what one step of these columns takes in memory."""
    size = sum(column._row_bytes * (1 + (column.dtype == "bfloat16")) for column in schema.values())
    tables = {name: column for name, column in schema.items() if not column._is_array}
    episodes = selection.episodes
    if tables and len(episodes):
        spacing = math.ceil(len(episodes) / _SAMPLED_EPISODES)
        some = episodes.rows(np.arange(0, len(episodes), spacing))
        middles = (some.start + some.stop) // 2
        sample = selection.source.read_spans(selection.state, tables, some.id, middles, middles + 1)
        size += sum(raw_bytes(cells) // len(some) + _OBJECT_BYTES for cells in sample.values())
    return size


def table_schema(selection: Selection, paths: str | Iterable[str] | None) -> Schema:
    """The columns that `paths` name. Raises unless they fit in one table."""
    schema = selection.columns_for(paths)
    selection.source.check_readable(selection.state, schema)
    width = sum(kind_of(column).width for column in schema.values())
    if width > MAX_LABELS:
        raise TooLargeError(
            f"the table would have {width:,} columns, one for each element of a short tensor, and "
            f"the limit is {MAX_LABELS:,}: ask for fewer with columns= or select()"
        )
    counts = Counter(_labels(selection, schema))
    if repeated := [label for label, count in counts.items() if count > 1]:
        raise SchemaError(f"two columns would be labelled {format_names(repeated)}: leave one out")
    return schema


def _labels(selection: Selection, schema: Schema) -> list[str]:
    return [label for name in schema for label in _column_labels(selection, name)]


def _column_labels(selection: Selection, name: str) -> list[str]:
    """A column's labels in a table: `action[grip]` if its elements have names, or `action[2]`."""
    kind = kind_of(selection.schema[name])
    if name in selection.names and kind.is_spread and kind.column.shape:
        return [f"{name}[{element}]" for element in selection.names[name]]
    return kind.labels(name)
