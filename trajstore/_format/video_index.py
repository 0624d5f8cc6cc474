"""A video array: checksummed chunks, and then a table from which the video index is made.

A chunk is a packet, or a JPEG or PNG file. A row needs the chunks from a keyframe up to its own. So
some chunks may belong to no row, and several rows may share a chunk.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import zstandard

from trajstore._arrays import Array, Ints
from trajstore._checksums import crc32c
from trajstore._columns.codecs import Buffer
from trajstore._columns.malformed import MalformedError, malformed_on
from trajstore._columns.video import MAX_GROUP, Frame, PacketGroup, VideoStream

_FOLLOWS, _FILE = -1, -2
"""The roles of a packet that is no keyframe, and of a file. A keyframe's is its stream's number."""
_MAX_CHUNKS = 1 << 26


@dataclass(frozen=True)
class VideoDescription:
    """What the manifest says of a video array."""

    chunks: int
    table_size: int
    streams: tuple[VideoStream, ...]

    @classmethod
    def parse(cls, record: dict[str, Any], size: int) -> "VideoDescription":
        chunks, table_size = int(record["chunks"]), int(record["table_size"])
        if not 0 < chunks <= min(size, _MAX_CHUNKS) or not 0 < table_size <= size:
            raise MalformedError("its video declares impossible sizes")
        return cls(chunks, table_size, tuple(map(VideoStream.parse, record["streams"])))


@dataclass(frozen=True, eq=False)
class VideoIndex:
    """Finds the chunks that each row of a video array needs."""

    rows: Array
    """`[rows, 3]`: the first chunk that a row needs, its own, and its stream's number."""
    streams: tuple[VideoStream, ...]

    def locate(self, row: int) -> tuple[int, int, VideoStream | None]:
        """The first and last chunk that a row needs, and their stream. A file has none."""
        first, last, stream = self.rows[row].tolist()
        return first, last, None if stream == _FILE else self.streams[stream]


def encode(cells: Sequence[Frame | bytes]) -> tuple[bytes, dict[str, Any]]:
    """A video array's bytes and description. A group is kept up to its last frame in `cells`."""
    needed: dict[PacketGroup, int] = {}
    for cell in cells:
        if isinstance(cell, Frame):
            needed[cell.group] = max(needed.get(cell.group, 0), cell.number + 1)

    chunks: list[bytes] = []
    roles, rows = [], []
    streams: dict[VideoStream, int] = {}
    firsts: dict[PacketGroup, int] = {}
    for cell in cells:
        if not isinstance(cell, Frame):
            rows.append(len(chunks))
            chunks.append(cell)
            roles.append(_FILE)
            continue
        group = cell.group
        if group not in firsts:
            firsts[group] = len(chunks)
            chunks += group.packets[: needed[group]]
            roles.append(streams.setdefault(group.stream, len(streams)))
            roles += [_FOLLOWS] * (needed[group] - 1)
        rows.append(firsts[group] + cell.number)

    sizes = [len(chunk) + 4 for chunk in chunks]
    numbers = np.concatenate([sizes, roles, np.diff(rows, prepend=0)]).astype("<i4")
    table = zstandard.compress(numbers.tobytes())
    parts = []
    for chunk in (*chunks, table):
        parts += [chunk, crc32c(chunk).to_bytes(4, "little")]
    data = b"".join(parts)
    records = [stream.record() for stream in streams]
    return data, {"chunks": len(chunks), "table_size": len(table) + 4, "streams": records}


def parse(
    description: VideoDescription, rows: int, size: int, table: Buffer
) -> tuple[Ints, VideoIndex]:
    """The chunks' bounds in a video array of `size` bytes, and its index, from its `table`."""
    chunks = description.chunks
    with malformed_on(zstandard.ZstdError):
        if zstandard.frame_content_size(table) != 4 * (2 * chunks + rows):
            raise MalformedError("the table of its video declares the wrong size")
        numbers = np.frombuffer(zstandard.decompress(table), "<i4").astype(np.int64)
    sizes, roles, differences = np.split(numbers, [chunks, 2 * chunks])
    offsets, lasts = np.append(0, sizes.cumsum()), differences.cumsum()
    is_laid_out = sizes.min() > 4 and offsets[-1] + description.table_size == size
    are_known = roles.min() >= _FILE and roles.max() < len(description.streams)
    if not is_laid_out or not are_known or lasts.min() < 0 or lasts.max() >= chunks:
        raise MalformedError("the table of its video points outside it")
    firsts = np.maximum.accumulate(np.where(roles == _FOLLOWS, 0, np.arange(chunks)))[lasts]
    max_chunks = np.where(roles[firsts] == _FILE, 1, MAX_GROUP)
    if roles[0] == _FOLLOWS or (lasts - firsts >= max_chunks).any():
        raise MalformedError("a frame of its video has no keyframe")
    places = np.stack([firsts, lasts, roles[firsts]], axis=1).astype(np.int32)
    return offsets, VideoIndex(places, description.streams)
