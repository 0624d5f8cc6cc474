"""Tables with a row for each step: reads Arrow and pandas, and exports to Parquet and Ray."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from trajstore._arrays import Array
from trajstore._columns import images
from trajstore._columns.codec_table import codec_of
from trajstore._columns.kinds import DamagedValueError, kind_of
from trajstore._columns.malformed import MalformedError
from trajstore._columns.schema import MAX_DEPTH, Column, Schema, is_under
from trajstore._columns.values import damage_in
from trajstore._convert import convention, export
from trajstore._convert.export import Notices, new_path
from trajstore._display import keyword, progress_bar
from trajstore._read import step_table
from trajstore._read.gaps import Fill, frame_cells
from trajstore._read.selection import Selection, StepBlock, read_block, read_steps, rows_per_block
from trajstore._storage.location import PathLike
from trajstore.errors import UnsupportedError, needs_extra

_PARQUET_DTYPES = {
    ("complex64", "complex128"): "Complex numbers were written as structs of 'real' and 'imag'",
    ("datetime64[s]",): "Times in seconds were written in milliseconds",
}


def leaf_fields(name: str, field: Any, array: Any) -> Iterator[tuple[str, Any, Any]]:
    """The path, field and values of each leaf of a column of structs."""
    if name.count("/") > MAX_DEPTH:
        raise RecursionError
    if pa.types.is_struct(field.type):
        for inner, member in zip(field.type, array.flatten(), strict=True):
            yield from leaf_fields(f"{name}/{inner.name}", inner, member)
    else:
        yield name, field, array


def to_rows(name: str, array: Any) -> Any:
    """An Arrow column as a store takes it.

    Numbers, and lists of numbers of one length, become an array. Text and bytes become a list,
    other lists of numbers a list column, and anything else JSON.
    """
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
            return convention.as_column(name, Column("list", lists[0].dtype.name), lists)
    return convention.as_column(name, Column("json"), convention.to_json(cells))


def from_pandas(frame: Any, may_have_gaps: bool) -> Any:
    """A DataFrame as an Arrow table. The levels of its index that have names become columns."""
    deep = [label for label, cells in frame.items() if _has_several_axes(cells)]
    shallow = frame.copy(deep=False)
    for label in deep:
        if not may_have_gaps and frame[label].hasnans:
            raise UnsupportedError(
                f"some rows have no array in {label!r}: name it in {keyword('optional')}"
            )
        shallow[label] = 0
    found = pa.Table.from_pandas(shallow)
    for label in deep:
        position = found.column_names.index(str(label))
        found = found.set_column(position, str(label), _nested_lists(frame[label]))
    return found


def _has_several_axes(cells: Any) -> bool:
    """Whether a column holds arrays of several axes, such as images. Arrow cannot convert those."""
    cell: Any = next(iter(cells.dropna()), None) if cells.dtype == object else None
    is_array = hasattr(cell, "__array__") or hasattr(cell, "__array_interface__")
    return is_array and np.ndim(cell) > 1


def _nested_lists(cells: Any) -> Any:
    """Arrays that may differ in the length of their first axis, as nested lists with nulls."""
    is_missing = cells.isna().to_numpy()
    arrays = [np.asarray(cell) for cell in cells[~is_missing]]
    joined = np.concatenate(arrays)
    items = pa.array(joined.ravel())
    for size in reversed(joined.shape[1:]):
        items = pa.FixedSizeListArray.from_arrays(items, size)
    lengths = np.zeros(len(cells), np.int64)
    lengths[~is_missing] = list(map(len, arrays))
    offsets = np.append(0, lengths.cumsum())
    return pa.LargeListArray.from_arrays(offsets, items, mask=pa.array(is_missing))


def to_parquet(
    selection: Selection, dest: PathLike, fill: Fill, attrs: str | Iterable[str]
) -> None:
    import pyarrow.parquet

    selection = export.fill_gaps(selection, fill, has_nulls=True)
    schema = step_table.table_schema(selection, list(selection.schema))
    prefix, with_finals = _next_prefix(schema), _with_finals(schema)
    labels = step_table.address_labels(schema) + step_table.arrow_labels(selection, schema)
    labels += [prefix + label for label in step_table.arrow_labels(selection, with_finals)]
    attributes = step_table.StepAttributes(selection, attrs, labels)
    as_files = {
        name: column._as_stored
        for name, column in schema.items()
        if kind_of(column).has_files and not column.bgr and name not in selection.sizes
    }

    def to_arrow(name: str, block: StepBlock) -> list[Any]:
        column, rows = schema[name], block.where_present(name).columns[name]
        with damage_in(name):
            if name not in as_files:
                return kind_of(column).to_arrow(rows)
            cells = frame_cells(column, rows) if column.optional else rows
            return kind_of(column._as_files).to_arrow(_lossless_files(column._required, cells))

    def batch(first: int, size: int) -> Any:
        steps, following = _read_transitions(selection, {**schema, **as_files}, first, size)
        arrays = [steps.episode, steps.step]
        for block, names in ((steps, schema), (following, with_finals)):
            for name in names:
                arrays += step_table.with_nulls(to_arrow(name, block), block.present(name))
        return pa.record_batch(arrays + attributes.to_arrow(steps), labels + attributes.labels)

    size = min(_transitions_per_block(selection), rows_per_block(attributes.row_bytes))
    options = {"compression": "zstd", "write_page_checksum": True}
    with (
        new_path(dest) as path,
        progress_bar(dest, selection.num_steps, "steps") as bar,
        pyarrow.parquet.ParquetWriter(path, batch(0, 0).schema, **options) as writer,
    ):
        for first in range(0, selection.num_steps, size):
            writer.write_batch(written := batch(first, size))
            bar.update(written.num_rows)
    _parquet_notices(selection, attributes.keys).log()


def _lossless_files(column: Column, cells: Array) -> Array:
    """The stored JPEG and PNG files as they are, and a video's frames as PNG files."""
    try:
        return images.encode(column, codec_of(images.LOSSLESS), cells)
    except MalformedError as error:
        raise DamagedValueError(f"has a damaged frame: {error}") from error


def _parquet_notices(selection: Selection, held_attrs: list[str]) -> Notices:
    schema = selection.schema
    are_names_labels = all(kind_of(schema[name]).labels(name) != [name] for name in selection.names)
    held_metadata = ["names"] if are_names_labels else []
    notices = _table_notices(selection, "Parquet", held_metadata, held_attrs)
    export.note_conversions(schema, notices)
    for dtypes, change in _PARQUET_DTYPES.items():
        changed = [name for name, column in schema.items() if column.dtype in dtypes]
        notices.add_list(changed, change)
    empty = [name for name, column in schema.items() if not kind_of(column).width]
    notices.add_list(empty, "Columns that have no elements were left out")
    return notices


def to_ray(selection: Selection, fill: Fill) -> Any:
    with needs_extra("ray"):
        import ray.data

    selection = export.fill_gaps(selection, fill, has_nulls=True)
    schema = selection.schema
    selection.source.check_readable(selection.state, schema)
    size, prefix = _transitions_per_block(selection), _next_prefix(schema)
    with_presence = selection.with_presence(schema)

    def read(numbers: dict[str, Any]) -> dict[str, Any]:
        steps, following = _read_transitions(selection, schema, int(numbers["id"][0]) * size, size)
        columns = dict(zip(step_table.address_labels(schema), steps[:2], strict=True))
        for start, stored in (("", steps.columns), (prefix, following.columns)):
            for name, rows in stored.items():
                with damage_in(name):
                    columns[start + name] = kind_of(with_presence[name]).to_numpy(rows)
        return columns

    notices = _table_notices(selection, "A Ray Dataset", [], [])
    export.note_conversions(schema, notices, keeps_json=True)
    notices.log()
    count = -(-selection.num_steps // size)
    return ray.data.range(count, override_num_blocks=max(count, 1)).map_batches(read, batch_size=1)


def _with_finals(schema: Schema) -> Schema:
    return {name: column for name, column in schema.items() if column.final}


def _next_prefix(schema: Schema) -> str:
    """What the labels of next values begin with. No column's name begins with an underscore."""
    return "_next/" if any(is_under(name, "next") for name in schema) else "next/"


def _transitions_per_block(selection: Selection) -> int:
    parts = selection.schema, _with_finals(selection.schema)
    return rows_per_block(sum(step_table.row_bytes(selection, part) for part in parts))


def _read_transitions(
    selection: Selection, schema: Schema, first: int, size: int
) -> tuple[StepBlock, StepBlock]:
    """A block of steps, and the values one step later of the columns that have final values."""
    schema = selection.with_presence(schema)
    steps = read_block(selection, schema, first, size)
    return steps, read_steps(selection, _with_finals(schema), steps.episode, steps.step + 1)


def _table_notices(
    selection: Selection, format: str, held_metadata: list[str], held_attrs: list[str]
) -> Notices:
    schema, notices = selection.schema, Notices()
    copies = [_next_prefix(schema) + name for name in _with_finals(schema)]
    notices.add_list(copies, "The final values are in each episode's last row of")
    export.note_gaps(selection, notices)
    export.note_attributes(selection, format, notices, held_attrs)
    export.note_descriptions(selection, format, notices, held_metadata)
    return notices
