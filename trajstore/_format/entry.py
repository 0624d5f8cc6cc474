"""One file of the log: an Arrow IPC file of pieces, with a JSON header and a checksum."""

import io
import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from operator import itemgetter
from typing import Any

import numpy as np
import pyarrow as pa

from trajstore._arrays import run_lengths, run_starts
from trajstore._checksums import crc32c
from trajstore._columns.malformed import ARROW_ERRORS, JSON_ERRORS, MalformedError, malformed_on
from trajstore._columns.schema import CLOCKS, TIME_DTYPES, Column, Schema, check_names
from trajstore._columns.signals import clock_of
from trajstore._format.header import (
    ATTRS_FEATURE,
    COLUMNS_FEATURE,
    MAX_NUMBER,
    OPTIONAL_FEATURE,
    SIGNALS_FEATURE,
    TIME_FEATURE,
    TRIM_FEATURE,
    VALUES_FEATURE,
    VERSIONS_FEATURE,
    Header,
    Settings,
    is_max_age,
)
from trajstore._format.manifest import Segment, file_key
from trajstore._format.pieces import NO_PIECES, PIECE_COLUMNS
from trajstore._format.table import Table
from trajstore.errors import SchemaError

_REQUIRED_COLUMNS = {name: dtype for name, dtype in PIECE_COLUMNS.items() if name != "begins"}
ARROW_SCHEMA = pa.schema(
    [pa.field(name, pa.from_numpy_dtype(dtype), False) for name, dtype in _REQUIRED_COLUMNS.items()]
    + [pa.field("attrs", pa.large_string())]
)
_BEGINS = pa.field("begins", pa.bool_(), False)
"""A column that is written only if it is true for some piece."""


@dataclass(frozen=True)
class Entry:
    """A change to a store or, as a checkpoint, the change that builds it from nothing."""

    header: Header = field(default_factory=Header)
    schema: Schema | None = None
    segments: tuple[Segment, ...] = ()
    pieces: Table = NO_PIECES
    """Their `segment` is the id of one of `segments`; in the file, its position among them."""
    attrs: Any = None
    """An Arrow array of JSON texts: null but on the first piece of a new episode."""
    keys: Mapping[str, str] = field(default_factory=dict)
    """Given with `schema`: the key in segments of each column whose key is not its name."""


def features_of(entry: Entry) -> frozenset[str]:
    """The named additions to the format that a reader must know to read `entry` correctly."""
    header, pieces = entry.header, entry.pieces
    parts = [part for segment in entry.segments for part in segment.parts]
    columns = (entry.schema or {}).values()
    uses = {
        TIME_FEATURE: any(x.dtype in TIME_DTYPES for x in columns),
        ATTRS_FEATURE: header.attrs,
        COLUMNS_FEATURE: entry.keys or len(parts) > len(entry.segments),
        OPTIONAL_FEATURE: any(x.optional for x in columns),
        SIGNALS_FEATURE: any(x.clock for x in columns),
        TRIM_FEATURE: header.replaced or pieces.begins.any() or pieces.slot.min(initial=0) < 0,
        VALUES_FEATURE: any(key != file_key(key) for key in entry.keys.values()),
        VERSIONS_FEATURE: header.reset or header.tagged,
    }
    used = {feature for feature, is_used in uses.items() if is_used}
    settings = header.settings or Settings()
    return header.features.union(used, settings.features, *(part.features for part in parts))


def encode(entry: Entry) -> bytes:
    header = entry.header.record()
    if entry.schema:
        header["schema"] = [_column_record(name, entry) for name in entry.schema]
    if entry.segments:
        header["segments"] = [segment.record() for segment in entry.segments]
    ids = np.array([segment.id for segment in entry.segments], dtype=np.int64)
    order = ids.argsort()
    pieces = entry.pieces.replace(segment=order[ids[order].searchsorted(entry.pieces.segment)])
    attrs = pa.nulls(len(pieces), pa.large_string()) if entry.attrs is None else entry.attrs
    columns, fields = [*(pieces.columns[name] for name in _REQUIRED_COLUMNS), attrs], ARROW_SCHEMA
    if pieces.begins.any():
        columns, fields = [*columns, pieces.begins], fields.append(_BEGINS)
    schema = fields.with_metadata({"trajstore": json.dumps(header, separators=(",", ":"))})
    sink = io.BytesIO()
    with pa.ipc.new_file(sink, schema) as file:
        file.write_batch(pa.record_batch(columns, schema))
    return seal(sink)


def _column_record(name: str, entry: Entry) -> dict[str, Any]:
    column = (entry.schema or {})[name]
    record = {"name": name, **asdict(column)}
    if not column.clock:
        del record["clock"], record["max_age"]
    if not column.optional:
        del record["optional"]
    return record | {"key": entry.keys[name]} if name in entry.keys else record


def seal(file: io.BytesIO) -> bytes:
    """Put a checksum before an Arrow file's footer, where Arrow's own readers never look.

    The buffer is changed in place, since a checkpoint may be hundreds of megabytes.
    """
    with file.getbuffer() as data:
        at = _footer_offset(data)
        tail = bytes(data[at:])
        checksum = _checksum(data[:at].toreadonly(), memoryview(tail))
    file.seek(at)
    file.write(checksum + tail)
    return file.getvalue()


def check_checksum(data: bytes) -> None:
    file, at = memoryview(data), _footer_offset(data) - 8
    if at < 0 or _checksum(file[:at], file[at + 8 :]) != file[at : at + 8]:
        raise MalformedError("its checksum does not match")


def _footer_offset(file: bytes | memoryview) -> int:
    """An Arrow file ends with its footer, the footer's size in 4 bytes, and 6 bytes of magic."""
    return len(file) - 10 - int.from_bytes(file[-10:-6], "little")


def _checksum(head: memoryview, tail: memoryview) -> bytes:
    return crc32c(tail, crc32c(head)).to_bytes(8, "little")


def decode(data: bytes) -> Entry:
    """Parse a file of the log. Raises unless it is intact, and its numbers are within limits."""
    check_checksum(data)
    with malformed_on(*ARROW_ERRORS):
        options = pa.ipc.IpcReadOptions(use_threads=False)
        file = pa.ipc.open_file(pa.py_buffer(data), options=options)
        metadata = file.schema.metadata
    with malformed_on(*JSON_ERRORS):
        record = json.loads(metadata[b"trajstore"])
        header = Header.parse(record)
        segments = tuple(map(Segment.from_record, record.get("segments", ())))
        keys = {x["name"]: str(x["key"]) for x in record.get("schema", ()) if "key" in x}
        schema = _parse_schema(record["schema"]) if "schema" in record else None
    arrays = _read_arrays(file)
    attrs = arrays.pop("attrs")
    if any(array.null_count for array in arrays.values()):
        raise MalformedError("a piece lacks a number")
    columns = {name: array.to_numpy(zero_copy_only=False) for name, array in arrays.items()}
    columns.setdefault("begins", np.zeros(len(attrs), bool))
    return Entry(header, schema, segments, _check_pieces(Table(**columns), segments), attrs, keys)


@malformed_on(*ARROW_ERRORS, KeyError)
def _read_arrays(file: Any) -> dict[str, Any]:
    """The columns of an Arrow file of pieces, by name."""
    if file.num_record_batches != 1:
        raise MalformedError("it does not hold one record batch")
    fields = ARROW_SCHEMA.append(_BEGINS) if "begins" in file.schema.names else ARROW_SCHEMA
    batch = file.get_batch(0).select(fields.names)
    batch.validate(full=True)
    if not batch.schema.equals(fields):
        raise MalformedError("its columns are not those of a table of pieces")
    return dict(zip(fields.names, batch.columns, strict=True))


def _parse_column(record: dict[str, Any]) -> Column:
    column = Column._validated(*itemgetter("kind", "dtype", "shape", "final", "bgr")(record))
    optional, clock, max_age = record.get("optional", False), *map(record.get, ("clock", "max_age"))
    types = type(column.kind), type(column.final), type(column.bgr), type(optional)
    is_sound_signal = optional and clock in CLOCKS and is_max_age(max_age)
    if types != (str, bool, bool, bool) or not (is_sound_signal or clock is max_age is None):
        raise MalformedError("a column's description has a value of the wrong type")
    return replace(column, optional=optional, clock=clock, max_age=max_age)


def _parse_schema(records: list[dict[str, Any]]) -> Schema:
    schema = {record["name"]: _parse_column(record) for record in records}
    clocks = {column.clock for column in schema.values() if column.clock}
    if clocks and clocks != {clock_of(schema)}:
        raise MalformedError("a signal is not on the clock of its steps")
    try:
        check_names(schema)
    except SchemaError as error:
        raise MalformedError(str(error)) from None
    return schema


def _check_pieces(pieces: Table, segments: tuple[Segment, ...]) -> Table:
    """Check that the pieces lie inside their segments. Returns them with the segments' ids."""
    if not len(pieces):
        return pieces
    slot, end_row = pieces.slot, pieces.row + pieces.length
    if slot.min() < 0:  # Such a piece's final values are the row after it.
        is_trimmed = slot == ~end_row
        slot, end_row = np.where(is_trimmed, 0, slot), end_row + is_trimmed
    numbers = [pieces.episode, pieces.step, pieces.length, pieces.segment, pieces.row, slot]
    if max(column.view(np.uint64).max() for column in numbers) >= MAX_NUMBER:
        raise MalformedError("a piece has a number that is negative or too large")
    if pieces.segment.max() >= len(segments):
        raise MalformedError("a piece lies in a segment that is not listed")
    # Pieces of one segment mostly stand together, and are checked together.
    runs = run_starts(pieces.segment)
    records = np.array([(one.id, one.rows, one.pieces) for one in segments], dtype=np.int64)
    ids, rows, slots = records[pieces.segment[runs]].T
    ends, last_slots = (np.maximum.reduceat(x, runs) for x in (end_row, slot))
    if pieces.length.min() < 1 or (ends > rows).any() or (last_slots >= slots).any():
        raise MalformedError("a piece lies outside its segment")
    return pieces.replace(segment=ids.repeat(run_lengths(runs, len(pieces))))
