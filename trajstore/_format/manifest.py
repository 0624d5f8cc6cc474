"""What describes a segment: its record in the log, and its own manifest of arrays.

Both may have fields that a later release has added, which are not taken for damage.
"""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any, NamedTuple, Self
from uuid import uuid4

from trajstore._checksums import crc32c
from trajstore._columns.codec_table import codec_of_chain
from trajstore._columns.codecs import Chain, TensorCodec
from trajstore._columns.malformed import JSON_ERRORS, MalformedError, malformed_on
from trajstore._format import video_index

MAX_ROWS = 1 << 22
TARGET_BYTES = 64 << 20
"""The raw size at which writers start a new segment. It bounds their memory."""

FOLDER = "segments"
FILE_NAME = re.compile(r"([0-9a-f]{32})\.zarr\.zip")

_REVISION_MARK = "/_"  # No part of a column's name begins with "_".

# Before an optional column's key, these name its index, its times, and where it is present.
INDEX, TIMES, PRESENCE = "_index.", "_times.", "_present."
MAX_SAMPLES = 2**31 - 1


@dataclass(frozen=True)
class Segment:
    """What the log records of a segment: enough to open it with one read, and to check it."""

    name: str
    size: int
    crc32c: int
    rows: int
    pieces: int
    raw_bytes: int
    manifest_offset: int
    manifest_size: int
    manifest_crc32c: int
    features: tuple[str, ...] = ()
    """The format features that its arrays need, so that they are known without its manifest."""
    joined: tuple["Segment", ...] = ()
    """Further files with the same rows, for the columns that were added or changed later."""
    columns: tuple[str, ...] = ()
    """In a joined file's record, the keys of the columns that the file holds."""
    unknown: Mapping[str, Any] = field(default_factory=dict, compare=False)
    """Fields of a later release, which are written back unchanged."""

    def __post_init__(self) -> None:
        name, *numbers = (getattr(self, key) for key in _REQUIRED_FIELDS)
        if not FILE_NAME.fullmatch(f"{name}.zarr.zip"):
            raise MalformedError(f"{name!r} is not the name of a segment")
        if not _are_natural(*numbers) or not 0 < self.pieces <= self.rows <= MAX_ROWS:
            raise MalformedError(f"segment {name} declares impossible sizes")
        if self.manifest_offset + self.manifest_size > self.size:
            raise MalformedError(f"segment {name} is smaller than its manifest")
        if any((x.rows, x.pieces, x.joined) != (self.rows, self.pieces, ()) for x in self.joined):
            raise MalformedError(f"segment {name} is joined with a file of other rows")

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> Self:
        known = {key: value for key, value in record.items() if key in _REQUIRED_FIELDS}
        unknown = {key: value for key, value in record.items() if key not in _REQUIRED_FIELDS}
        features = tuple(map(str, unknown.pop("features", ())))
        joined = tuple(map(cls.from_record, unknown.pop("joined", ())))
        columns = tuple(map(str, unknown.pop("columns", ())))
        return cls(**known, features=features, joined=joined, columns=columns, unknown=unknown)

    def record(self) -> dict[str, Any]:
        record = {key: getattr(self, key) for key in _REQUIRED_FIELDS} | dict(self.unknown)
        joined = [part.record() for part in self.joined]
        optional = {"features": self.features, "joined": joined, "columns": self.columns}
        return record | {key: value for key, value in optional.items() if value}

    @property
    def parts(self) -> tuple["Segment", ...]:
        """The record of each of its files: its own, and the joined ones."""
        return self, *self.joined

    def part_with(self, key: str) -> "Segment":
        """The record of the file that holds the column with this `key`."""
        for part in self.joined:
            if column_key(file_key(key)) in part.columns:
                return part
        return self

    @cached_property
    def id(self) -> int:
        """60 random bits of the name, by which pieces and addresses refer to the segment."""
        return int(self.name[-15:], 16)

    @cached_property
    def file(self) -> str:
        return file_of(self.name)

    @property
    def manifest_range(self) -> tuple[str, int, int]:
        return self.file, self.manifest_offset, self.manifest_size


_REQUIRED_FIELDS = [recorded.name for recorded in fields(Segment) if recorded.type in (str, int)]


def file_of(name: str) -> str:
    return f"{FOLDER}/{name}.zarr.zip"


def file_key(key: str) -> str:
    """The key under which files hold a column: its key without the revision."""
    return key.partition(_REVISION_MARK)[0]


def column_key(key: str) -> str:
    """The key of the column to which the array with this `key` belongs."""
    return key.partition(".")[2] if key.startswith((INDEX, TIMES, PRESENCE)) else key


def revised_key(key: str) -> str:
    """A key that was never used, for a column of which some values change.

    Snapshots and caches take it for another column, while the files need not change.
    """
    return f"{file_key(key)}{_REVISION_MARK}{uuid4().hex[:12]}"


class TableBlock(NamedTuple):
    """A record batch of a table column: rows `first` to `end`, and their place in the file."""

    first: int
    end: int
    offset: int
    size: int
    crc32c: int


class AttachmentCopy(NamedTuple):
    """Where a segment file has the text of a codec's attachment."""

    key: str
    offset: int
    size: int
    sha256: str
    fields: dict[str, Any]


class EncodedArray(NamedTuple):
    """One array, ready to go into a segment."""

    zarr_json: dict[str, Any]
    raw_bytes: int
    key: str | None = None
    """The path of `data` below the array's own. An array without elements has none."""
    data: bytes = b""
    fields: dict[str, Any] = {}  # noqa: RUF012
    """What the manifest says of it besides the place of `data`."""
    codec: TensorCodec | None = None
    """The codec of a tensor array. Any attachment of it is in `zarr_json`."""
    feature: str | None = None
    """A format feature that it needs, and that the store's settings may not imply."""


@dataclass(frozen=True, slots=True)
class Member:
    """Where one array's data lies in a segment: as a shard, as table blocks, or as video."""

    file: str
    array: int
    """2 * segment id, plus 1 for final values."""
    rows: int
    offset: int
    size: int
    chunk_rows: int
    codecs: Chain
    blocks: tuple[TableBlock, ...]
    attachment: AttachmentCopy | None
    video: video_index.VideoDescription | None


@malformed_on(*JSON_ERRORS)
def parse(segment: Segment, owner: int, data: bytes) -> dict[tuple[str, int], Member]:
    """The members in the manifest `data`, by column key and array.

    `segment` is the record of the file, and `owner` the id of the segment that it belongs to.
    """
    if crc32c(data) != segment.manifest_crc32c:
        raise MalformedError("the checksum of its manifest does not match")
    members = {}
    for name, roles in json.loads(data)["attributes"]["trajstore"]["columns"].items():
        for role in ("steps", "final"):
            if "offset" in roles.get(role, ()):
                member = _parse_member(segment, owner, role == "final", roles[role])
                members[name, member.array] = member
    return members


def _parse_member(segment: Segment, owner: int, is_final: bool, entry: dict[str, Any]) -> Member:
    offset, size, chunk_rows = entry["offset"], entry["size"], entry.get("chunk_rows", 0)
    if not _are_natural(offset, size) or offset + size > segment.size:
        raise MalformedError("its manifest points outside it")
    if not _are_natural(chunk_rows):
        raise MalformedError(f"it declares chunks of {chunk_rows} rows")
    codecs = list(entry["codecs"]) if chunk_rows else []
    if not all(isinstance(config["id"], str) for config in codecs):
        raise MalformedError("its manifest has a codec without a name")
    rows = entry.get("rows", segment.pieces if is_final else segment.rows)
    if not _are_natural(rows) or not 0 < rows <= MAX_SAMPLES:
        raise MalformedError(f"it declares an array of {rows} rows")
    blocks = _parse_blocks(entry["blocks"], rows, offset, size) if "blocks" in entry else ()
    array = 2 * owner + is_final
    key = codec_of_chain(codecs).attachment_key
    copy = _parse_attachment(segment, key, entry[key]) if key else None
    video = video_index.VideoDescription.parse(entry["video"], size) if "video" in entry else None
    return Member(segment.file, array, rows, offset, size, chunk_rows, codecs, blocks, copy, video)


def _parse_attachment(segment: Segment, key: str, entry: dict[str, Any]) -> AttachmentCopy:
    offset, size = entry["offset"], entry["size"]
    if not _are_natural(offset, size) or offset + size > segment.size:
        raise MalformedError("its manifest points outside it")
    others = {name: x for name, x in entry.items() if name not in ("offset", "size", "sha256")}
    return AttachmentCopy(key, offset, size, str(entry["sha256"]), others)


def _parse_blocks(
    listed: list[list[int]], rows: int, start: int, table_size: int
) -> tuple[TableBlock, ...]:
    """The blocks of a table of `rows` rows that has `table_size` bytes from `start` on."""
    firsts = [block[0] for block in listed] + [rows]
    if firsts[0] != 0:
        raise MalformedError("a table's first rows are in no block")
    blocks = []
    for (first, offset, size, checksum), end in zip(listed, firsts[1:], strict=True):
        if (
            not _are_natural(first, offset, size)
            or first >= end
            or not 0 < size <= table_size - offset
        ):
            raise MalformedError("a table's blocks are out of order or outside it")
        blocks.append(TableBlock(first, end, start + offset, size, checksum))
    return tuple(blocks)


def _are_natural(*numbers: object) -> bool:
    return all(type(number) is int and 0 <= number < 1 << 48 for number in numbers)
