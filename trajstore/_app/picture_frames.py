"""An episode's values at chosen steps, and its cameras as RGB."""

import numpy as np

from trajstore._arrays import Array, Ints
from trajstore._columns.kinds import kind_of
from trajstore._read.quality import is_camera
from trajstore._read.source import allocate
from trajstore._read.stats import channel_axis
from trajstore.store import View


def cameras(view: View) -> list[str]:
    return [name for name, column in sorted(view.schema.items()) if is_camera(column)]


def values_at(view: View, episode_id: int, name: str, steps: Ints) -> Array:
    selection, column = view._selection, view.schema[name]
    out = allocate({name: column}, (1, len(steps)))
    selection.source.gather(selection.state, np.array([episode_id]), [steps[None]], [out])
    return kind_of(column).to_numpy(out[name][0])


def value_range(frames: Array) -> tuple[float, float]:
    """What should be black and white. Depth and floats are stretched."""
    if frames.dtype == np.uint8:
        return 0, 255
    finite = frames[np.isfinite(frames)]
    low, high = (float(finite.min()), float(finite.max())) if finite.size else (0, 1)
    return low, high if high > low else low + 1


def as_rgb(frames: Array, low: float, high: float) -> Array:
    """uint8 `[N, height, width, 3]`. Of a stack of frames, the last is shown."""
    axis = channel_axis(frames.shape[1:])
    frames = frames[..., None] if axis is None else np.moveaxis(frames, axis + 1, -1)
    frames = frames.reshape(len(frames), -1, *frames.shape[-3:])[:, -1]
    is_rgba = frames.shape[-1] == 4 and axis == len(frames.shape) - 2
    channels = [0, 1, 2] if is_rgba else [-1] * 3 if frames.shape[-1] % 3 else [-3, -2, -1]
    if frames.dtype != np.uint8:
        levels = (frames.astype(np.float32) - low) * (255 / (high - low))
        frames = np.nan_to_num(levels, posinf=0).clip(0, 255)
    return frames[..., channels].astype(np.uint8)
