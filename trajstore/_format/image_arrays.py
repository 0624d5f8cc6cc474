"""Writes and reads an image column. A chunk that several rows need is decoded only once."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from trajstore._arrays import Array, Ints
from trajstore._columns import images, stills
from trajstore._columns.cells import raw_bytes
from trajstore._columns.codecs import Codec
from trajstore._columns.schema import Column, wants_cells
from trajstore._columns.video import Frame, PacketGroup, VideoCodec, VideoStream
from trajstore._format import shard, table_arrays, video_index
from trajstore._format.fetching import Fetcher
from trajstore._format.manifest import EncodedArray, Member
from trajstore._format.plan import Addresses
from trajstore._format.shard import Shard
from trajstore._system import in_parallel

OutputRow = tuple[Array, int]
"""An output array, and the number of a row in it."""


class _DecodeUnit(NamedTuple):
    """Chunks that are decoded together: a group of a video, or one file."""

    shard: Shard
    first: int
    """The number of the first chunk."""
    stream: VideoStream | None


def write(
    column: Column, parts: Sequence[Array], firsts: Ints, codec: Codec | None, exact: bool
) -> EncodedArray:
    """A shard of files, or a video array if any cell is a frame of a video."""
    cells = images.encode(column, None if exact else codec, np.concatenate(parts), firsts.tolist())
    if any(isinstance(cell, Frame) for cell in cells):
        data, description = video_index.encode(list(cells))
        return EncodedArray(
            zarr_json=table_arrays.zarr_json(len(cells)),
            raw_bytes=len(data),
            key="video",
            data=data,
            fields={"video": description},
            feature=VideoCodec.feature,
        )
    return EncodedArray(
        zarr_json=shard.files_json(len(cells)),
        raw_bytes=raw_bytes(cells),
        key="c/0",
        data=shard.encode_files(cells),
        fields={"chunk_rows": 1, "codecs": []},
    )


def encoding_names(files: Fetcher, members: list[Member]) -> set[str]:
    """The manifest does not say whether files are JPEG or PNG, so the first file is looked at."""
    videos = [member.video for member in members if member.video]
    names = {stream.codec for video in videos for stream in video.streams}
    if with_files := [member for member in members if not member.video]:
        [first] = files.shards([with_files[0].array])
        [chunk] = files.fetch([first.chunk_range(0, 1)])
        with files.damage_in(first.file):
            names.add(stills.format_of(bytes(shard.file_in(chunk))))
    return names


def gather(files: Fetcher, wanted: Addresses, outs: Sequence[Array], threads: int) -> None:
    """The dtype and shape of `outs` say what is wanted: frames of some size, files, or cells."""
    column = files.column
    units = _find_units(files, wanted, outs)
    wants_pixels = outs[0].dtype != object
    wants_files = not wants_pixels and not wants_cells(outs[0])
    ranges = [unit.shard.chunk_range(unit.first, max(places) + 1) for unit, places in units.items()]
    fetched = list(zip(units, files.fetch(ranges), strict=True))

    def fill(task: Sequence[tuple[_DecodeUnit, bytes]]) -> None:
        for unit, data in task:
            targets = [places[0] for places in units[unit].values()]
            with files.damage_in(unit.shard.file):
                cells = _cells_of(unit, list(units[unit]), data)
                if wants_pixels:
                    images.decode(column, cells, [out[row] for out, row in targets])
                else:
                    if wants_files and (unit.stream or column.bgr):
                        cells = images.as_plain_files(column, cells)
                    for (out, row), cell in zip(targets, cells, strict=True):
                        out[row] = cell
            # A frame that is wanted more than once is copied from its first place.
            for (out, row), *others in units[unit].values():
                for other_out, other_row in others:
                    other_out[other_row] = out[row]

    decodes = wants_pixels or (wants_files and (column.bgr or any(x.stream for x in units)))
    count = max(1, images.TASK_BYTES // column._row_bytes) if decodes else len(fetched)
    in_parallel(fill, [fetched[at : at + count] for at in range(0, len(fetched), count)], threads)


def _find_units(
    files: Fetcher, wanted: Addresses, outs: Sequence[Array]
) -> dict[_DecodeUnit, dict[int, list[OutputRow]]]:
    """The output rows that want each frame, by its unit and then by its chunk."""
    arrays = wanted.arrays[0]
    shards = dict(zip(arrays, files.shards(arrays), strict=True))
    units: dict[_DecodeUnit, dict[int, list[OutputRow]]] = defaultdict(lambda: defaultdict(list))
    addresses = zip(wanted.array.tolist(), wanted.row.tolist(), strict=True)
    for position, (array, row) in enumerate(addresses):
        owner = shards[array]
        first, chunk, stream = (row, row, None) if owner.video is None else owner.video.locate(row)
        out_row, out_number = divmod(position, len(outs))
        units[_DecodeUnit(owner, first, stream)][chunk].append((outs[out_number], out_row))
    return units


def _cells_of(unit: _DecodeUnit, chunks: list[int], data: bytes) -> list[Any]:
    """The cells for some `chunks` of `unit`. Every chunk in its bytes, `data`, is checked."""
    if unit.shard.video is None:
        return [bytes(shard.file_in(memoryview(data)))]
    bounds, view = unit.shard.bounds[unit.first : max(chunks) + 2], memoryview(data)
    parts = (view[start - bounds[0] : stop - bounds[0]] for start, stop in pairwise(bounds))
    contents = [bytes(shard.strip_checksum(part)) for part in parts]
    if unit.stream is None:
        return contents
    group = PacketGroup(unit.stream, contents)
    return [Frame(group, chunk - unit.first) for chunk in chunks]
