"""The cells of an image column, and how they pass from one form to another.

A cell is a JPEG or PNG file, as bytes, or a video's `Frame`. On its way into a store it may instead
be the frame's pixels as a flat uint8 array, so that a writer can leave the encoding to its thread.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from trajstore._arrays import Array
from trajstore._columns import stills, video
from trajstore._columns.codecs import Config
from trajstore._columns.schema import Column
from trajstore._columns.video import Frame, PacketGroup
from trajstore._system import THREADS, in_parallel

LOSSLESS: Config = {"id": "png"}
STAND_IN: Config = {"id": "jpeg", "quality": 95}
"""How a video's frame is given to those who ask for a file."""
TASK_BYTES = 1 << 19
"""The pixels that a thread codes at once."""

Cells = Sequence[Any] | Array


def is_codec(config: Config | None) -> bool:
    return config is not None and config["id"] in ("jpeg", "png", video.CODEC)


def check_column(column: Column, config: Config) -> None:
    """Raises unless the codec can hold the column's frames."""
    if config["id"] == video.CODEC:
        video.check_column(column)
    else:
        stills.check_column(column, config)


def form_of(cell: Any) -> str:
    """The id of the encoding that it has, or "pixels"."""
    if isinstance(cell, bytes):
        return stills.format_of(cell)
    return video.CODEC if isinstance(cell, Frame) else "pixels"


def pixel_cells(column: Column, frames: Array) -> Array:
    """Frames `[..., *shape]` as cells `[...]` that are yet to be encoded. They share its memory."""
    lead = frames.shape[: frames.ndim - len(column.shape)]
    rows = np.ascontiguousarray(frames).reshape(-1).view(np.uint8).reshape(-1, column._row_bytes)
    return np.fromiter(rows, object, len(rows)).reshape(lead)


def detached(cells: Array) -> Array:
    """The same cells, sharing no memory with the user."""
    copies = (cell.copy() if isinstance(cell, np.ndarray) else cell for cell in cells.flat)
    return np.fromiter(copies, object, cells.size).reshape(cells.shape)


def tasks(column: Column, cells: Cells, positions: Iterable[int]) -> list[list[int]]:
    """The `positions` that are best decoded together: those of one group, or a few others."""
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
    """Decode the cells of one task into contiguous `frames`, scaled to the size of those."""
    if isinstance(cells[0], Frame):
        video.decode(column, cells, frames)
        return
    for cell, frame in zip(cells, frames, strict=True):
        if isinstance(cell, bytes):
            stills.decode(column, cell, frame)
        else:
            frame.reshape(-1).view(np.uint8)[:] = cell


def pixels(column: Column, cells: Sequence[Any]) -> list[Array]:
    """The frames of the cells of one task, each as a flat uint8 array."""
    if all(isinstance(cell, np.ndarray) for cell in cells):
        return list(cells)
    frames = np.empty((len(cells), *column.shape), column._array_dtype)
    decode(column, cells, list(frames))
    return list(pixel_cells(column, frames))


def decoded(column: Column, cells: Array) -> Array:
    """The frames `[..., *shape]` of cells `[...]`."""
    out = np.empty((cells.size, *column.shape), column._array_dtype)
    flat = cells.ravel()

    def fill(task: list[int]) -> None:
        decode(column, list(flat[task]), [out[position] for position in task])

    in_parallel(fill, tasks(column, flat, range(len(flat))))
    return out.reshape(*cells.shape, *column.shape)


def encoded(
    column: Column, config: Config | None, cells: Array, firsts: Collection[int] = ()
) -> Array:
    """Cells that can be stored. In a video, the cells at `firsts` follow nothing before them."""
    kept = _kept_under(config)
    result = cells.flatten()
    waiting = [position for position, cell in enumerate(result) if form_of(cell) not in kept]
    if not waiting:
        return cells
    chosen = config or LOSSLESS
    if chosen["id"] == video.CODEC:
        _encode_video(column, chosen, result, waiting, set(firsts))
    else:

        def encode(position: int, frame: Array) -> None:
            result[position] = stills.encode(column, chosen, frame)

        _for_pixels(column, result, waiting, encode)
    return result.reshape(cells.shape)


def _kept_under(config: Config | None) -> tuple[str, ...]:
    """The forms that are not encoded again. A JPEG would only grow as a PNG."""
    if config is None:
        return "jpeg", "png", video.CODEC
    return ("jpeg", "png") if config["id"] == "png" else (config["id"],)


def _encode_video(
    column: Column, config: Config, cells: Array, waiting: list[int], firsts: set[int]
) -> None:
    """Replace the `waiting` cells. Runs of whole groups go to encoders side by side."""
    interval, run = config["keyframe_interval"], video.ENCODERS[config["codec"]].run
    runs: list[list[int]] = []
    begins, previous, length = set(), -1, interval
    for position in waiting:
        if length == interval or position in firsts or position != previous + 1:
            if not runs or len(runs[-1]) >= run:
                runs.append([])
            begins.add(position)
            length = 0
        runs[-1].append(position)
        previous, length = position, length + 1

    def frames(positions: list[int]) -> Iterator[tuple[Array, bool]]:
        for position in positions:
            yield pixels(column, [cells[position]])[0], position in begins

    def encode(positions: list[int]) -> None:
        made = video.encode(column, config, frames(positions))
        cells[positions] = np.fromiter(made, object, len(made))

    in_parallel(encode, runs, THREADS)


def with_originals(column: Column, cells: Array, originals: Array) -> Array:
    """Cells of pixels, with the cell from `originals` in each place where it decodes to those."""
    old, result = originals.ravel(), cells.flatten()

    def compare(position: int, frame: Array) -> None:
        if np.array_equal(frame, result[position]):
            result[position] = old[position]

    _for_pixels(column, old, range(len(result)), compare)
    return result.reshape(cells.shape)


def _for_pixels(
    column: Column, cells: Array, positions: Iterable[int], use: Callable[[int, Array], None]
) -> None:
    """Call `use` with each position and its cell's pixels, on threads."""

    def run(task: list[int]) -> None:
        for position, frame in zip(task, pixels(column, list(cells[task])), strict=True):
            use(position, frame)

    in_parallel(run, tasks(column, cells, positions))
