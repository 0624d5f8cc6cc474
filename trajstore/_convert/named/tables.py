"""Tables as bundles: Parquet, Arrow, Hugging Face's folders, CSV, JSON Lines and DataFrames."""

import gzip
import io
import os
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from trajstore._columns.schema import MAX_COLUMNS
from trajstore._convert import arrow_tables, convention, csv_file, flat
from trajstore._convert.json_fields import Fields
from trajstore._convert.named import json_rows, spellings
from trajstore._convert.named.bundle import KEPT_BYTES, Bundle, LazyRows
from trajstore._convert.parquet_file import ParquetColumn, ParquetTable
from trajstore._convert.reader import MAX_BYTES, OpenFiles, check_size, read_errors
from trajstore._read.step_table import MAX_LABELS
from trajstore._storage.location import Location
from trajstore.errors import UnsupportedError

_CSV_SUFFIXES = (".csv", ".tsv", ".csv.gz", ".tsv.gz")
JSON_SUFFIXES = (".jsonl", ".ndjson", ".jsonl.gz", ".ndjson.gz")
TEXT_SUFFIXES = (*_CSV_SUFFIXES, *JSON_SUFFIXES)
PLAIN_JSON = (".json", ".json.gz")
"""Such a file may hold rows, or describe the files beside it."""
SUFFIXES = (".parquet", ".arrow", ".feather", *TEXT_SUFFIXES)

_MEMORY_FOR_EACH_BYTE = 8  # Of text, while it is parsed.
_EXACT_IN_FLOAT = 1 << 53
_ELEMENT = re.compile(r"([^\[]+)\[(.+)\]")


class _Part(NamedTuple):
    """The rows of one file. `column(label)(start, stop)` gives some of them as Arrow arrays."""

    length: int
    column: Callable[[str], Callable[[int, int], list[Any]]]

    @classmethod
    def of(cls, table: Any) -> "_Part":
        return cls(len(table), lambda label: lambda start, stop: table[label][start:stop].chunks)


class _ReopenedFile(io.RawIOBase):
    """A local file that is opened for each read. A table may have more than a process can open."""

    def __init__(self, path: str) -> None:
        self._path, self._size, self._position = path, os.path.getsize(path), 0

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def read(self, size: int = -1) -> bytes:
        with open(self._path, "rb") as file:
            file.seek(self._position)
            data = file.read(size)
        self._position += len(data)
        return data


class Parsed:
    """Keeps the tables of text files, so that finding the episodes and reading them parse once."""

    def __init__(self) -> None:
        self._tables: dict[str, Any] = {}
        self._bytes = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return Parsed, ()

    def table(self, file: Location) -> Any:
        if file.path in self._tables:
            return self._tables[file.path]
        table = _text_table(file)
        if self._bytes < KEPT_BYTES:
            self._tables[file.path] = table
            self._bytes += table.nbytes
        return table


def _text_table(file: Location) -> Any:
    name = file.name.lower()
    if name.endswith(".gz"):
        with file.open() as packed, gzip.open(packed) as unpacked:
            data = unpacked.read(MAX_BYTES // _MEMORY_FOR_EACH_BYTE + 1)
    else:
        data = file.read()
    check_size(file, [len(data), _MEMORY_FOR_EACH_BYTE], "u1")
    read = csv_file.read_table if name.endswith(_CSV_SUFFIXES) else json_rows.read_table
    table = read(str(file), data)
    following = spellings.next_paths(table.column_names).values()
    return pa.table(
        {
            label: cells if label in following else _with_nan(cells.combine_chunks())
            for label, cells in zip(table.column_names, table.columns, strict=True)
        }
    )


def _with_nan(array: Any) -> Any:
    """The array with NaN for each number that is null, and for each of a vector that is null."""
    if pa.types.is_struct(array.type) and array.type.num_fields:
        members = [_with_nan(member) for member in array.flatten()]
        return pa.StructArray.from_arrays(members, [field.name for field in array.type])
    if pa.types.is_list(array.type):
        items, widths = array.flatten(), array.value_lengths().drop_null().unique().to_pylist()
        if array.null_count and len(widths) == 1 and _fits_float(items):
            array = array.fill_null(pa.scalar([None] * widths[0], array.type))
        offsets = np.append(0, array.value_lengths().fill_null(0).to_numpy().cumsum())
        return pa.ListArray.from_arrays(offsets, _with_nan(array.flatten()), mask=array.is_null())
    if array.null_count and _fits_float(array):
        return array.cast(pa.float64()).fill_null(np.nan)
    return array


def _fits_float(array: Any) -> bool:
    if not pa.types.is_integer(array.type):
        return bool(pa.types.is_floating(array.type))
    values = array.drop_null().to_numpy()
    return bool(((values >= -_EXACT_IN_FLOAT) & (values <= _EXACT_IN_FLOAT)).all())


def shards_in(folder: Location) -> list[Location]:
    """The files of what Hugging Face's `save_to_disk` wrote, if it is that."""
    if not (file := folder / "state.json").exists():
        return []
    with read_errors(file):
        state = Fields.read(file)
        shards = state.objects("_data_files") if "_data_files" in state else []
        return [folder / shard.text("filename") for shard in shards]


def opened(files: Sequence[Location], parsed: Parsed) -> Bundle:
    """One table of the rows of all the `files`."""
    parts: list[_Part] = []
    labels: list[list[str]] = []
    with ExitStack() as stack:
        for file in files:
            with read_errors(file):
                found, more = _parts(file, stack, parsed)
            labels.append(found)
            parts += more
            if set(found) != set(labels[0]):
                raise UnsupportedError(f"{file} has other columns than {files[0]}")
        bundle = _bundle(str(files[0]), labels[0], parts)
        bundle.close = stack.pop_all().close
    return bundle


def of_table(label: str, table: Any) -> Bundle:
    return _bundle(label, table.column_names, [_Part.of(table)])


def _parts(file: Location, stack: ExitStack, parsed: Parsed) -> tuple[list[str], list[_Part]]:
    if file.name.lower().endswith(".parquet"):
        source: Any = _ReopenedFile(file.path) if file.is_local else file.open()
        parquet = ParquetTable(file, stack.enter_context(source))
        return parquet.schema.names, [_Part(len(parquet), partial(ParquetColumn, parquet))]
    if file.name.lower().endswith(TEXT_SUFFIXES + PLAIN_JSON):
        table = parsed.table(file)
    else:
        if file.is_local:
            buffer = stack.enter_context(pa.memory_map(file.path)).read_buffer()
        else:
            buffer = pa.py_buffer(file.read())
        has_footer = buffer[:6].to_pybytes() == b"ARROW1"
        reader = pa.ipc.open_file(buffer) if has_footer else pa.ipc.open_stream(buffer)
        table = reader.read_all()
        table.validate(full=True)
    return table.column_names, [_Part.of(table)]


def _bundle(source: str, labels: list[str], parts: list[_Part]) -> Bundle:
    if len(labels) > MAX_LABELS or len(set(labels)) < len(labels):
        raise UnsupportedError(f"{source} has two columns of one name, or over {MAX_LABELS:,}")
    parts = [part for part in parts if part.length]
    firsts = np.cumsum([0, *(part.length for part in parts)])
    kept = OpenFiles()

    def between(label: str, start: int, stop: int) -> Any:
        """It keeps the last reader of each column, which the next episode shares."""
        pieces = []
        first_part = firsts.searchsorted(start, "right") - 1
        for at in range(first_part, firsts.searchsorted(stop)):
            column = kept.get(label, at, partial(parts[at].column, label))
            first = int(firsts[at])
            pieces += column(max(start - first, 0), min(stop - first, parts[at].length))
        return pa.chunked_array(pieces).combine_chunks()

    bundle = Bundle()
    for label in labels if parts else ():
        if not label.startswith("__index_level_"):  # A DataFrame's index, which had no name.
            bundle.columns |= _columns(source, label, int(firsts[-1]), partial(between, label))
            if zone := getattr(between(label, 0, 1).type, "tz", None):
                bundle.attrs[f"{label.lstrip('_')}_time_zone"] = zone
    _join_elements(bundle)
    if len(bundle.columns) > MAX_COLUMNS:
        raise UnsupportedError(f"{source} has over {MAX_COLUMNS:,} columns")
    return bundle


def _columns(
    source: str, label: str, count: int, between: Callable[[int, int], Any]
) -> dict[str, LazyRows]:
    """One for each leaf of an Arrow column, whose first rows tell what it holds."""

    def leaves(start: int, stop: int) -> dict[str, Any]:
        array = between(start, stop)
        if _is_picture(array.type):
            return {label: array.field("bytes")}
        return {
            name: x
            for name, _, x in arrow_tables.leaf_fields(label, pa.field("", array.type), array)
        }

    heads = leaves(0, min(count, 64))
    last_leaves = lru_cache(int(len(heads) > 1))(leaves)  # A struct's members share one read.

    def values(name: str, start: int, stop: int) -> Any:
        array = last_leaves(start, stop)[name]
        if pa.types.is_floating(array.type) and array.null_count:  # As pandas saves NaN.
            array = array.fill_null(pa.scalar(np.nan, array.type))
        if pa.types.is_timestamp(array.type):  # Arrow holds a time with a zone as one in UTC.
            array = array.cast(pa.timestamp(array.type.unit))
        rows = arrow_tables.to_rows(name, array)
        are_frames = isinstance(rows, list) and convention.are_frames(rows)
        return convention.frames(name, rows) if are_frames else rows

    def inner(name: str, row: int) -> dict[str, LazyRows]:
        items = leaves(row, row + 1)[name].flatten()
        return _columns(source, name, len(items), lambda start, stop: items[start:stop])

    columns = {}
    size = flat.rows_in_block(sum(head.nbytes / max(len(head), 1) for head in heads.values()))
    for name, head in heads.items():
        shape, dtype, is_ragged = _form(head)
        read = partial(flat.read_in_blocks, partial(values, name), size=size)
        rows = LazyRows(f"{name!r} in {source}", (count, *shape), dtype, read)
        if shape:
            rows.inner, rows.is_ragged = partial(inner, name), is_ragged
        columns[name] = rows
    return columns


def _is_picture(kind: Any) -> bool:
    """As Hugging Face keeps an image."""
    return pa.types.is_struct(kind) and {field.name for field in kind} == {"bytes", "path"}


def _form(array: Any) -> tuple[tuple[int, ...], np.dtype[Any], bool]:
    """The shape and dtype of the first row, and whether other rows have other lengths."""
    array = array.storage if isinstance(array, pa.ExtensionArray) else array
    if not hasattr(array, "value_lengths"):
        kind = array.type
        is_number = pa.types.is_integer(kind) or pa.types.is_floating(kind) or kind == pa.bool_()
        return (), np.dtype(kind.to_pandas_dtype() if is_number else object), False
    lengths = array.value_lengths().fill_null(0).to_numpy()
    shape, dtype, _ = _form(array[:1].flatten())
    first_length = int(lengths[0]) if len(lengths) else 0
    is_ragged = len(set(lengths)) > 1
    return (first_length, *shape), dtype, is_ragged


def _join_elements(bundle: Bundle) -> None:
    """Columns such as `pose[0,1]` or `action[grip]`, as our own tables have, become one again."""
    spread: dict[str, dict[str, LazyRows]] = defaultdict(dict)
    for label, rows in bundle.columns.items():
        element = _ELEMENT.fullmatch(label)
        if element and len(rows.shape) == 1 and rows.is_scalar:
            name, key = element.groups()
            spread[name][key] = rows
    replacements: dict[LazyRows, tuple[str, LazyRows]] = {}
    for name, elements in spread.items():
        if name in bundle.columns:
            continue
        keys, shape = list(elements), _shape_of(list(elements))
        if shape is None and (len(keys) == 1 or keys[0][:1].isdigit()):
            continue  # A unit, as in `mass[kg]`; or elements that are missing or out of order.
        if shape is None:
            shape, bundle.names[name] = (len(keys),), keys
        parts = list(elements.values())
        dtype = np.result_type(*(part.dtype for part in parts))
        whole_shape = (len(parts[0]), *shape)
        joined = LazyRows(
            parts[0].label, whole_shape, dtype, partial(_stacked, parts, shape, dtype)
        )
        replacements |= dict.fromkeys(parts, (name, joined))
    bundle.columns = dict(replacements.get(rows, (x, rows)) for x, rows in bundle.columns.items())


def _shape_of(keys: list[str]) -> tuple[int, ...] | None:
    """If they are all the positions in an array, in order."""
    if not re.fullmatch(r"[0-9]{1,5}(,[0-9]{1,5}){0,15}", keys[-1]):
        return None
    shape = tuple(int(position) + 1 for position in keys[-1].split(","))
    if np.prod(shape, dtype=object) != len(keys):
        return None
    return shape if keys == [",".join(map(str, index)) for index in np.ndindex(shape)] else None


def _stacked(
    parts: list[LazyRows], shape: tuple[int, ...], dtype: np.dtype[Any], start: int, stop: int
) -> Any:
    def read(first: int, end: int) -> Any:
        return np.stack([part.read(first, end) for part in parts], axis=1).reshape(-1, *shape)

    return flat.read_in_blocks(read, start, stop, flat.rows_in_block(len(parts) * dtype.itemsize))
