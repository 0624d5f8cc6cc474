"""Reads rows of an image column. What several rows need is fetched and decoded once."""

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

_VIDEO_AS_FILES = stills.JpegCodec({"id": stills.JpegCodec.id, "quality": 95})
"""Encodes the frames of a video for a reader that asks for files."""

OutputRow = tuple[Array, int]
"""An out, and a row of it."""


class _DecodeUnit(NamedTuple):
    """Chunks that are decoded together: a group of a video, or one file."""

    shard: Shard
    first: int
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
    """The `outs` tell what is wanted: frames of some size, files, or the cells as they are."""
    column, spans = files.column, _spans(files, wanted, outs)
    ranges = [span.shard.chunk_range(span.first, max(places) + 1) for span, places in spans.items()]
    fetched = list(zip(spans, files.fetch(ranges), strict=True))

    def fill(task: Sequence[tuple[_DecodeUnit, bytes]]) -> None:
        for span, data in task:
            firsts = [places[0] for places in spans[span].values()]
            with files.damage_in(span.shard.file):
                cells = _cells(span, list(spans[span]), data)
                if outs[0].dtype != object:
                    images.decode(column, cells, [out[row] for out, row in firsts])
                else:
                    if span.stream is not None and not wants_cells(outs[0]):
                        frames = images.pixels(column, cells)
                        cells = [_VIDEO_AS_FILES.encode_frame(column, x) for x in frames]
                    for (out, row), cell in zip(firsts, cells, strict=True):
                        out[row] = cell
            for (out, row), *others in spans[span].values():
                for other_out, other_row in others:
                    other_out[other_row] = out[row]

    decodes = outs[0].dtype != object or (
        not wants_cells(outs[0]) and any(span.stream for span in spans)
    )
    count = max(1, images.TASK_BYTES // column._row_bytes) if decodes else len(fetched)
    in_parallel(fill, [fetched[at : at + count] for at in range(0, len(fetched), count)], threads)


def _spans(
    files: Fetcher, wanted: Addresses, outs: Sequence[Array]
) -> dict[_DecodeUnit, dict[int, list[OutputRow]]]:
    """For each span, and each of its chunks that is a wanted frame, the places that want it."""
    arrays = wanted.arrays[0]
    shards = dict(zip(arrays, files.shards(arrays), strict=True))
    spans: dict[_DecodeUnit, dict[int, list[OutputRow]]] = defaultdict(lambda: defaultdict(list))
    addresses = zip(wanted.array.tolist(), wanted.row.tolist(), strict=True)
    for position, (array, row) in enumerate(addresses):
        owner = shards[array]
        first, chunk, stream = (row, row, None) if owner.video is None else owner.video.place(row)
        out_row, out_number = divmod(position, len(outs))
        spans[_DecodeUnit(owner, first, stream)][chunk].append((outs[out_number], out_row))
    return spans


def _cells(span: _DecodeUnit, chunks: list[int], data: bytes) -> list[Any]:
    """The cells of some `chunks` of a span, from its bytes. All of those are checked."""
    if span.shard.video is None:
        return [bytes(shard.file_in(memoryview(data)))]
    bounds, view = span.shard.bounds[span.first : max(chunks) + 2], memoryview(data)
    parts = (view[start - bounds[0] : stop - bounds[0]] for start, stop in pairwise(bounds))
    contents = [bytes(shard.checked(part)) for part in parts]
    if span.stream is None:
        return contents
    group = PacketGroup(span.stream, contents)
    return [Frame(group, chunk - span.first) for chunk in chunks]
