"""The cells of an image column, and how they pass from one form to another.

A cell is a JPEG or PNG file, as bytes, or a video's `Frame`. On its way into a store it may instead
be the frame's pixels as a flat uint8 array, so that a writer can leave the encoding to its thread.
"""

import platform
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from importlib import import_module
from operator import attrgetter
from typing import Any

import numpy as np

from trajstore._arrays import Array
from trajstore._columns import stills, video
from trajstore._columns.codec_table import codec_of
from trajstore._columns.codecs import Codec, Config, ImageCodec
from trajstore._columns.pyav import import_av
from trajstore._columns.schema import Column
from trajstore._columns.video import Frame, PacketGroup
from trajstore._system import in_parallel

LOSSLESS: Config = {"id": stills.PngCodec.id}
TASK_BYTES = 1 << 19
"""The bytes of pixels that a thread encodes or decodes at once."""
_PIXELS_VERSION = 1  # Raise it when `decode` gives other pixels, since users' disks keep the old.

Cells = Sequence[Any] | Array


def is_codec(config: Config | None) -> bool:
    """Whether `config` is that of a codec for images."""
    return isinstance(codec_of(config), ImageCodec)


def pixel_cells(column: Column, frames: Array) -> Array:
    """Frames `[..., *shape]` as cells `[...]` that are yet to be encoded. No pixels are copied."""
    lead = frames.shape[: frames.ndim - len(column.shape)]
    rows = np.ascontiguousarray(frames).reshape(-1).view(np.uint8).reshape(-1, column._row_bytes)
    return np.fromiter(rows, object, len(rows)).reshape(lead)


def copy_pixels(cells: Array) -> Array:
    """`cells` with any pixels copied, so that they share no memory with the user."""
    copies = (cell.copy() if isinstance(cell, np.ndarray) else cell for cell in cells.flat)
    return np.fromiter(copies, object, cells.size).reshape(cells.shape)


def decode_tasks(column: Column, cells: Cells, positions: Iterable[int]) -> list[list[int]]:
    """Divide `positions` into tasks: the frames of one packet group, or a few other cells."""
    groups: dict[PacketGroup, list[int]] = {}
    others = []
    for position in positions:
        if isinstance(cell := cells[position], Frame):
            groups.setdefault(cell.group, []).append(position)
        else:
            others.append(position)
    count = max(1, TASK_BYTES // column._row_bytes)
    return [*groups.values(), *(others[at : at + count] for at in range(0, len(others), count))]


def decode(column: Column, cells: Sequence[Any], frames: Sequence[Array]) -> None:
    """Decode the cells of one task into contiguous `frames`, scaling them to fit."""
    if isinstance(cells[0], Frame):
        video.decode(column, cells, frames)
        return
    for cell, frame in zip(cells, frames, strict=True):
        if isinstance(cell, bytes):
            stills.decode(column, cell, frame)
        else:
            frame.reshape(-1).view(np.uint8)[:] = cell


@cache
def decoder_versions(has_video: bool) -> str:
    """All that decoded and scaled pixels depend on, beside their cells."""
    versions: list[object] = [platform.machine(), _PIXELS_VERSION]
    for library in ("imagecodecs", "PIL"):
        with suppress(ImportError):
            versions.append((library, import_module(library).__version__))
    if has_video:
        av = import_av()
        versions += [av.__version__, av.library_versions]
    return repr(versions)


def decode_flat(column: Column, cells: Sequence[Any]) -> list[Array]:
    """The frames of the cells of one task, each as a flat uint8 array."""
    if all(isinstance(cell, np.ndarray) for cell in cells):
        return list(cells)
    frames = np.empty((len(cells), *column.shape), column._array_dtype)
    decode(column, cells, list(frames))
    return list(pixel_cells(column, frames))


def decode_all(column: Column, cells: Array) -> Array:
    """The frames `[..., *shape]` of cells `[...]`."""
    out = np.empty((cells.size, *column.shape), column._array_dtype)
    flat = cells.ravel()

    def fill(task: list[int]) -> None:
        decode(column, list(flat[task]), [out[position] for position in task])

    in_parallel(fill, decode_tasks(column, flat, range(len(flat))))
    return out.reshape(*cells.shape, *column.shape)


def as_plain_files(column: Column, cells: Sequence[Any]) -> list[bytes]:
    """PNG files from which any decoder gets the pixels of the cells of one task."""
    plain, codec = replace(column, bgr=False), stills.PngCodec(LOSSLESS)
    return [codec.encode_frame(plain, frame) for frame in decode_flat(column, cells)]


def check_decodes(column: Column, cells: Array) -> None:
    """Raise a `MalformedError` unless all `cells` decode. Each thread holds one frame at a time."""

    def check(task: list[int]) -> None:
        some, scratch = list(cells[task]), np.empty(column.shape, column._array_dtype)
        if isinstance(some[0], Frame):  # A group's last frame needs all those before it.
            video.decode(column, [max(some, key=attrgetter("number"))], [scratch])
            return
        for file in (cell for cell in some if isinstance(cell, bytes)):
            stills.check_file(column, file)
            stills.decode(column, file, scratch)

    in_parallel(check, decode_tasks(column, cells, range(len(cells))))


def encode(
    column: Column, codec: Codec | None, cells: Array, firsts: Collection[int] = ()
) -> Array:
    """Encode the `cells` that `codec` does not keep as they are, on threads.

    Without an image codec, only pixels are encoded, as PNG. The cells at the positions `firsts`
    begin an episode, so they must not refer to the frame before them.
    """
    result = cells.flatten()
    if isinstance(codec, ImageCodec):
        encoder = codec
        waiting = [position for position, cell in enumerate(result) if not codec.keeps(cell)]
    else:
        encoder = stills.PngCodec(LOSSLESS)
        waiting = [position for position, cell in enumerate(result) if isinstance(cell, np.ndarray)]
    if not waiting:
        return cells

    def frames_at(positions: list[int]) -> Iterator[Array]:
        for task in decode_tasks(column, result, positions):
            yield from decode_flat(column, list(result[task]))

    def encode_run(groups: list[list[int]]) -> None:
        new = encoder.encode(column, map(frames_at, groups))
        positions = [position for group in groups for position in group]
        result[positions] = np.fromiter(new, object, len(new))

    in_parallel(encode_run, encoder.plan_runs(decode_tasks(column, result, waiting), set(firsts)))
    return result.reshape(cells.shape)


def with_originals(column: Column, cells: Array, originals: Array) -> Array:
    """`cells` of pixels, each replaced by its cell in `originals` if that decodes to the same."""
    old, result = originals.ravel(), cells.flatten()

    def compare(task: list[int]) -> None:
        for position, frame in zip(task, decode_flat(column, list(old[task])), strict=True):
            if np.array_equal(frame, result[position]):
                result[position] = old[position]

    in_parallel(compare, decode_tasks(column, old, range(len(result))))
    return result.reshape(cells.shape)
