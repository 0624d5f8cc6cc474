"""Steps as a flat table, for pandas and for Arrow."""

import math
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from trajstore._arrays import memory_limit, ranges
from trajstore._columns import values
from trajstore._columns.cells import raw_bytes
from trajstore._columns.kinds import kind_of
from trajstore._columns.schema import Schema
from trajstore._display import format_names
from trajstore._read.selection import Selection, StepBlock, read_block, read_blocks, rows_per_block
from trajstore.errors import SchemaError, TooLargeError, UnsupportedError

if TYPE_CHECKING:
    import pandas as pd

MAX_LABELS = 100_000
"""The most columns that a table may have."""

_SAMPLED_EPISODES = 16
_OBJECT_BYTES = 64  # A Python object in a cell, without its contents.
_INDEX_BYTES = 32  # A step's share of the MultiIndex, while it is built.
_ARRAY_BYTES = 120  # A NumPy array in a cell.


def step_table(selection: Selection, paths: str | Iterable[str] | None) -> "pd.DataFrame":
    """The steps as a DataFrame. Raises before reading them if they cannot fit in memory."""
    schema = table_schema(selection, paths)
    steps = selection.num_steps
    array_cells = sum(
        column._is_array and not kind_of(column).is_spread for column in schema.values()
    )
    size = steps * (row_bytes(selection, schema) + _INDEX_BYTES + _ARRAY_BYTES * array_cells)
    limit = memory_limit()
    if size < 0.8 * limit:
        with suppress(MemoryError):
            return _read_dataframe(selection, schema)
    raise TooLargeError(
        f"{steps:,} steps of these columns take about {size / 1e9:,.1f} GB, which does not fit in "
        f"this machine's {limit / 1e9:,.1f} GB of memory. Stream them with to_arrow(), or ask for "
        "less with columns= or filter()"
    )


def _read_dataframe(selection: Selection, schema: Schema) -> "pd.DataFrame":
    import pandas as pd  # It is slow to import.

    source, episodes = selection.source, selection.episodes
    stored = source.read_spans(selection.state, schema, episodes.id, episodes.start, episodes.stop)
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
        frames.append(pd.DataFrame(cells, index, labels, dtype, copy=False))
    return pd.concat(frames, axis=1)


def step_stream(selection: Selection, paths: str | Iterable[str] | None) -> Any:
    """The steps as a `pyarrow.RecordBatchReader`, which reads one block at a time."""
    schema = table_schema(selection, paths)
    names = address_labels(schema) + arrow_labels(selection, schema)

    def batch(steps: StepBlock) -> Any:
        arrays = [steps.episode, steps.step]
        for name, column in schema.items():
            with values.damage_in(name):
                arrays += kind_of(column).to_arrow(steps.columns[name])
        return pa.record_batch(arrays, names)

    empty = batch(read_block(selection, schema, 0, 0))
    batches = map(
        batch, read_blocks(selection, schema, rows_per_block(row_bytes(selection, schema)))
    )
    return pa.RecordBatchReader.from_batches(empty.schema, batches)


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
