"""Tables with a row for each step: reads Arrow and pandas, and exports to Parquet and Ray."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from trajstore._columns.kinds import kind_of
from trajstore._columns.schema import MAX_DEPTH, Column
from trajstore._columns.values import damage_in
from trajstore._convert import convention
from trajstore._convert.export import Notices, new_path
from trajstore._display import progress_bar
from trajstore._read import sizes, step_table
from trajstore._read.selection import Selection, read_block, rows_per_block
from trajstore._storage.location import PathLike
from trajstore.errors import UnsupportedError, needs_extra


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


def from_pandas(frame: Any) -> Any:
    """A DataFrame as an Arrow table. The levels of its index that have names become columns."""
    deep = [
        label for label, cells in frame.items() if len(cells) and _has_several_axes(cells.iloc[0])
    ]
    shallow = frame.copy(deep=False)
    for label in deep:
        shallow[label] = 0
    found = pa.Table.from_pandas(shallow)
    for label in deep:
        position = found.column_names.index(str(label))
        found = found.set_column(position, str(label), _nested_lists(frame[label]))
    return found


def _has_several_axes(cell: Any) -> bool:
    """Whether a cell is an array of several axes, such as an image. Arrow cannot convert those."""
    is_array = hasattr(cell, "__array__") or hasattr(cell, "__array_interface__")
    return is_array and np.ndim(cell) > 1


def _nested_lists(cells: Any) -> Any:
    """Arrays that may differ in the length of their first axis, as nested lists."""
    arrays = [np.asarray(cell) for cell in cells]
    joined = np.concatenate(arrays)
    items = pa.array(joined.ravel())
    for size in reversed(joined.shape[1:]):
        items = pa.FixedSizeListArray.from_arrays(items, size)
    return pa.LargeListArray.from_arrays(np.cumsum([0, *map(len, arrays)]), items)


def to_parquet(selection: Selection, dest: PathLike) -> None:
    import pyarrow.parquet

    columns = selection.schema.items()
    files = {name for name, column in columns if kind_of(column).has_files and not column.bgr}
    files.difference_update(selection.sizes)
    notices = Notices()
    notices.add_list(_videos(selection, files), "Videos were written as JPEG files, with some loss")
    selection = replace(selection, undecoded=selection.undecoded | files)
    batches = step_table.step_stream(selection, list(selection.schema))
    with (
        new_path(dest) as path,
        progress_bar(dest, selection.num_steps, "steps") as bar,
        pyarrow.parquet.ParquetWriter(path, batches.schema, compression="zstd") as writer,
    ):
        for batch in batches:
            writer.write_batch(batch)
            bar.update(batch.num_rows)
    notices.log()


def _videos(selection: Selection, names: set[str]) -> list[str]:
    """Which of the image columns `names` hold any video."""
    if not names:
        return []
    found = sizes.sizes(selection)
    return sorted(name for name in names if set(found[name].encodings) - {"jpeg", "png"})


def to_ray(selection: Selection) -> Any:
    with needs_extra("ray"):
        import ray.data

    schema = selection.schema
    selection.source.check_readable(selection.state, schema)
    size = rows_per_block(step_table.row_bytes(selection, schema))

    def read(numbers: dict[str, Any]) -> dict[str, Any]:
        ids, steps, stored = read_block(selection, schema, int(numbers["id"][0]) * size, size)
        columns = dict(zip(step_table.address_labels(schema), (ids, steps), strict=True))
        for name, column in schema.items():
            with damage_in(name):
                columns[name] = kind_of(column).to_numpy(stored[name])
        return columns

    count = -(-selection.num_steps // size)
    return ray.data.range(count, override_num_blocks=max(count, 1)).map_batches(read, batch_size=1)
