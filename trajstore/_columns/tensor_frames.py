"""Frames that are stored as plain tensors, and how they are scaled."""

import numpy as np

from trajstore._arrays import Array
from trajstore._columns import stills
from trajstore._columns.kinds import kind_of
from trajstore._columns.schema import Column

_MAX_LAST_CHANNELS, _MAX_FIRST_CHANNELS = 4, 16


def height_axis(column: Column) -> int | None:
    """The axis of a frame's height, which its width follows. None if the column has no frames."""
    kind, shape = kind_of(column), column.shape
    if kind.has_files:
        return 0
    if not kind.is_image or len(shape) > 3:
        return None
    if len(shape) == 2:
        return 0 if shape[1] > _MAX_FIRST_CHANNELS else None  # A narrow one is a list of points.
    if shape[2] <= _MAX_LAST_CHANNELS:
        return 0
    return 1 if shape[0] <= _MAX_FIRST_CHANNELS else None


def shape_at(column: Column, size: tuple[int, int]) -> tuple[int, ...]:
    """The shape of the column's frames at that height and width."""
    axis = height_axis(column)
    return (
        column.shape if axis is None else (*column.shape[:axis], *size, *column.shape[axis + 2 :])
    )


def is_scaled(column: Column, out: Array) -> bool:
    """Whether `out` asks for a tensor column's frames at another size."""
    is_frames = column.kind == "tensor" and len(column.shape) > 1 and not out.dtype.names
    return is_frames and out.shape[-len(column.shape) :] != column.shape


def scale(column: Column, frames: Array, out: Array) -> None:
    """Scale the column's `frames` `[..., *shape]` into `out`, which has the same leading axes."""
    if height_axis(column):
        frames, out = np.moveaxis(frames, -3, -1), np.moveaxis(out, -3, -1)
    for at in np.ndindex(frames.shape[: -len(column.shape)]):
        stills.scale(frames[at], out[at])
