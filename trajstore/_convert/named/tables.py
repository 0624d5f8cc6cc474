"""Opens a table as a `Bundle`: Parquet, Arrow, Hugging Face, CSV, JSON Lines or a DataFrame."""

import gzip
import io
import os
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from trajstore._arrays import Bools, Ints
from trajstore._columns.schema import MAX_COLUMNS
from trajstore._convert import arrow_tables, convention, csv_file, flat
from trajstore._convert.json_fields import Fields
from trajstore._convert.named import json_rows, spellings
from trajstore._convert.named.bundle import KEPT_BYTES, Bundle, LazyRows, PresentCells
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
    written: Any = None
    """For a text file: its table before the missing cells were filled."""

    @classmethod
    def of(cls, table: Any, written: Any = None) -> "_Part":
        return cls(len(table), lambda label: lambda a, b: table[label][a:b].chunks, written)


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
        self._parts: dict[str, _Part] = {}
        self._bytes = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return Parsed, ()

    def part(self, file: Location) -> _Part:
        if file.path in self._parts:
            return self._parts[file.path]
        filled, written = _text_tables(file)
        part = _Part.of(filled, written)
        if self._bytes < KEPT_BYTES:
            self._parts[file.path] = part
            self._bytes += sum(x.nbytes for x in written.columns if x.null_count) + filled.nbytes
        return part


def _text_tables(file: Location) -> tuple[Any, Any]:
    """A text file's table with its missing cells filled, and as it is written."""
    name = file.name.lower()
    if name.endswith(".gz"):
        with file.open() as packed, gzip.open(packed) as unpacked:
            data = unpacked.read(MAX_BYTES // _MEMORY_FOR_EACH_BYTE + 1)
    else:
        data = file.read()
    check_size(file, [len(data), _MEMORY_FOR_EACH_BYTE], "u1")
    is_csv = name.endswith(_CSV_SUFFIXES)
    table = (csv_file if is_csv else json_rows).read_table(str(file), data)
    following = spellings.next_paths(table.column_names).values()
    filled = {}
    for label, cells in zip(table.column_names, table.columns, strict=True):
        cells = cells.fill_null("") if is_csv and cells.type == pa.string() else cells
        filled[label] = cells if label in following else _with_nan(cells.combine_chunks())
    return pa.table(filled), table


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
        part = parsed.part(file)
        return part.written.column_names, [part]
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
    kept, is_text = OpenFiles(), all(part.written is not None for part in parts)

    def between(label: str, start: int, stop: int) -> Any:
        """Some rows of a column. The column's last reader is kept for the next episode."""
        pieces = []
        first_part = firsts.searchsorted(start, "right") - 1
        for at in range(first_part, firsts.searchsorted(stop)):
            column = kept.get(label, at, partial(parts[at].column, label))
            first = int(firsts[at])
            pieces += column(max(start - first, 0), min(stop - first, parts[at].length))
        return _promoted(pieces) if is_text else pa.chunked_array(pieces).combine_chunks()

    def written(label: str) -> Any:
        # A shard that has no value in the column has no say in its type.
        shards = (x for part in parts for x in part.written[label].chunks)
        return _promoted([pa.nulls(len(x)) if x.null_count == len(x) else x for x in shards])

    bundle = Bundle()
    for label in labels if parts else ():
        if not label.startswith("__index_level_"):  # A DataFrame's index, which had no name.
            read, unfilled = partial(between, label), partial(written, label) if is_text else None
            bundle.columns |= _columns(source, label, int(firsts[-1]), read, unfilled)
            if zone := getattr(between(label, 0, 1).type, "tz", None):
                bundle.attrs[f"{label.lstrip('_')}_time_zone"] = zone
    _join_elements(bundle)
    if len(bundle.columns) > MAX_COLUMNS:
        raise UnsupportedError(f"{source} has over {MAX_COLUMNS:,} columns")
    return bundle


def _promoted(arrays: list[Any]) -> Any:
    """Joins pieces of text files. A missing cell makes floats of one file's integers."""
    if len({array.type for array in arrays}) > 1:
        tables = [pa.table({"": array}) for array in arrays]
        arrays = pa.concat_tables(tables, promote_options="permissive")[""].chunks
    return pa.chunked_array(arrays).combine_chunks()


def _columns(
    source: str,
    label: str,
    count: int,
    between: Callable[[int, int], Any],
    written: Callable[[], Any] | None = None,
) -> dict[str, LazyRows]:
    """A column for each leaf of an Arrow column. The first rows give its shape and dtype.

    `written` gives the whole column of a text file, before its missing cells were filled.
    """

    def leaves(start: int, stop: int) -> dict[str, Any]:
        return _leaves(label, between(start, stop))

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

    @cache
    def unfilled(name: str) -> Any:
        return written and _leaves(label, written()).get(name, pa.nulls(count))

    def are_valid(name: str, start: int, stop: int) -> Any:
        cells = unfilled(name)[start:stop] if written else last_leaves(start, stop)[name]
        return cells.is_valid().to_numpy(zero_copy_only=False)

    @cache
    def gaps(name: str) -> PresentCells | None:
        is_valid = flat.read_in_blocks(partial(are_valid, name), 0, count, size)
        if len(at := np.flatnonzero(is_valid)) == count:
            return None
        whole: Any = written and _with_nan(_without_nulls(unfilled(name)))

        def present(start: int, stop: int) -> Any:
            if written:
                return whole[start:stop]
            return _without_nulls(leaves(int(at[start]), int(at[stop - 1]) + 1)[name])

        rows = _columns(source, name, len(at), present)[name] if len(at) else None
        return PresentCells(_positions(is_valid), rows)

    def inner(name: str, row: int) -> dict[str, LazyRows]:
        items = leaves(row, row + 1)[name].flatten()

        def own_items() -> Any:
            cell = unfilled(name)[row]
            return cell.values if cell.is_valid else pa.nulls(len(items), items.type)

        return _columns(source, name, len(items), lambda a, b: items[a:b], written and own_items)

    columns = {}
    size = flat.rows_in_block(sum(map(bytes_per_row, heads.values())))
    for name, head in heads.items():
        shape, dtype, is_ragged = _form(head)
        read = partial(flat.read_in_blocks, partial(values, name), size=size)
        rows = LazyRows(f"{name!r} in {source}", (count, *shape), dtype, read)
        if shape:
            rows.inner, rows.is_ragged = partial(inner, name), is_ragged
        rows.gaps = partial(gaps, name)
        columns[name] = rows
    return columns


def _leaves(label: str, array: Any) -> dict[str, Any]:
    if _is_picture(array.type):
        return {label: array.flatten()[array.type.get_field_index("bytes")]}
    fields = arrow_tables.leaf_fields(label, pa.field("", array.type), array)
    return {name: cells for name, _, cells in fields}


def bytes_per_row(rows: Any) -> float:
    """The mean size of a row of an Arrow array or table."""
    try:
        size = rows.nbytes
    except pa.ArrowTypeError:  # pyarrow 20 cannot measure views of text, such as Polars writes.
        size = rows.get_total_buffer_size()
    return float(size / max(len(rows), 1))


def _without_nulls(array: Any) -> Any:
    """As `drop_null`, which Arrow lacks for views of text and bytes, such as Polars writes."""
    plain = {"string_view": pa.large_string(), "binary_view": pa.large_binary()}.get(
        str(array.type)
    )
    return (array.cast(plain) if plain else array).drop_null()


def _positions(is_present: Bools) -> Ints:
    return np.where(is_present, is_present.cumsum() - 1, -1)


def _is_picture(kind: Any) -> bool:
    """Whether an Arrow type is Hugging Face's image."""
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
        joined = _joined(parts, shape)
        joined.gaps = cache(partial(_joined_gaps, parts, shape))
        replacements |= dict.fromkeys(parts, (name, joined))
    bundle.columns = dict(replacements.get(rows, (x, rows)) for x, rows in bundle.columns.items())


def _joined(parts: list[LazyRows], shape: tuple[int, ...]) -> LazyRows:
    dtype = np.result_type(*(part.dtype for part in parts))
    read = partial(_stacked, parts, shape, dtype)
    return LazyRows(parts[0].label, (len(parts[0]), *shape), dtype, read)


def _joined_gaps(parts: list[LazyRows], shape: tuple[int, ...]) -> PresentCells | None:
    """A row is missing if all its elements are. Otherwise a missing element is NaN."""
    found = [gaps for part in parts if (gaps := part.gaps())]
    if len(found) < len(parts):
        return None
    positions = np.stack([gaps.positions for gaps in found])
    if (positions == positions[0]).all():
        present = [gaps.present for gaps in found if gaps.present]
        return PresentCells(positions[0], _joined(present, shape) if present else None)
    rows = np.where((positions >= 0).any(axis=0), np.arange(len(parts[0])), -1)
    return PresentCells(rows, _joined(parts, shape))


def _shape_of(keys: list[str]) -> tuple[int, ...] | None:
    """The shape of an array, if `keys` are all its positions in order."""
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
