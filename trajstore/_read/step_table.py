"""Steps as a flat table, for pandas and for Arrow."""

import math
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from trajstore._arrays import memory_limit, ranges
from trajstore._columns import values
from trajstore._columns.cells import raw_bytes
from trajstore._columns.kinds import kind_of
from trajstore._columns.schema import Column, Schema
from trajstore._display import format_names
from trajstore._read.selection import Selection, StepBlock, block, blocks, rows_per_block
from trajstore.errors import SchemaError, TooLargeError, UnsupportedError

MAX_LABELS = 100_000

_SAMPLED_EPISODES = 16
_OBJECT_BYTES = 64


def is_image(column: Column) -> bool:
    return kind_of(column).is_image


def labels_of(selection: Selection, name: str) -> list[str]:
    """A column's labels in a table: `action[grip]` if its elements have names, or `action[2]`."""
    kind = kind_of(selection.schema[name])
    if name in selection.names and kind.is_spread and kind.column.shape:
        return [f"{name}[{element}]" for element in selection.names[name]]
    return kind.labels(name)


def _labels(selection: Selection, schema: Schema) -> list[str]:
    return [label for name in schema for label in labels_of(selection, name)]


def chosen(selection: Selection, paths: str | Iterable[str] | None) -> Schema:
    schema = selection.chosen(paths, is_image)
    selection.source.check_readable(selection.state, schema)
    width = sum(kind_of(column).width for column in schema.values())
    if width > MAX_LABELS:
        raise TooLargeError(
            f"the table would have {width:,} columns, one for each element of a short tensor, and "
            f"the limit is {MAX_LABELS:,}: ask for fewer with columns= or select()"
        )
    counts = Counter(_labels(selection, schema))
    if twice := [label for label, count in counts.items() if count > 1]:
        raise SchemaError(f"two columns would be labelled {format_names(twice)}: leave one out")
    return schema


def step_stream(selection: Selection, paths: str | Iterable[str] | None) -> Any:
    schema = chosen(selection, paths)
    for name, column in schema.items():
        if not kind_of(column).fits_arrow:
            raise UnsupportedError(f"Arrow cannot hold the objects of {name!r}: leave that out")
    names = address_labels(schema) + _labels(selection, schema)

    def batch(steps: StepBlock) -> Any:
        arrays = [steps.episode, steps.step]
        for name, column in schema.items():
            arrays += kind_of(column).to_arrow(steps.columns[name])
        return pa.record_batch(arrays, names)

    empty = batch(block(selection, schema, 0, 0))
    batches = map(batch, blocks(selection, schema, rows_per_block(row_bytes(selection, schema))))
    return pa.RecordBatchReader.from_batches(empty.schema, batches)


def address_labels(schema: Schema) -> list[str]:
    """A store's own columns keep their names, and cannot begin with an underscore."""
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


_INDEX_BYTES = 32  # A step's share of the MultiIndex, while it is built.
_ARRAY_BYTES = 120  # A NumPy array in a cell.


def step_table(selection: Selection, paths: str | Iterable[str] | None) -> pd.DataFrame:
    schema = chosen(selection, paths)
    steps = selection.num_steps
    boxed = sum(column._is_array and not kind_of(column).is_spread for column in schema.values())
    size = steps * (row_bytes(selection, schema) + _INDEX_BYTES + _ARRAY_BYTES * boxed)
    limit = memory_limit()
    if size < 0.8 * limit:
        with suppress(MemoryError):
            return _step_table(selection, schema)
    raise TooLargeError(
        f"{steps:,} steps of these columns take about {size / 1e9:,.1f} GB, which does not fit in "
        f"this machine's {limit / 1e9:,.1f} GB of memory. Stream them with to_arrow(), or ask for "
        "less with columns= or filter()"
    )


def _step_table(selection: Selection, schema: Schema) -> pd.DataFrame:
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
        labels = labels_of(selection, name)
        frames.append(pd.DataFrame(cells, index, labels, dtype, copy=False))
    return pd.concat(frames, axis=1)
