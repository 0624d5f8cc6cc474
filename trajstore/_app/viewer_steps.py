"""The data of the viewer's episode page, ready for a browser: pictures, texts and curves."""

import base64
import io
import json
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from cachetools import LRUCache, cached
from PIL import Image

from trajstore._app.pictures import as_rgb, cameras, values_at
from trajstore._arrays import Array, Ints
from trajstore._columns.kinds import kind_of
from trajstore._columns.schema import Column
from trajstore._display import truncate
from trajstore._read.quality import holds_numbers
from trajstore._system import Lock
from trajstore.errors import ArgumentError, Error, OutOfRangeError
from trajstore.store import View

MAX_POINTS = 2000
MAX_LINES = 32
MAX_CAMERAS = 12

_MAX_STEPS = 32
_MAX_TEXTS, _MAX_TEXT_LENGTH = 12, 2000
_FRAME_SIDE, _THUMBNAIL_SIDE = 960, 160
_LOSSLESS_SIDE = 256  # Small frames are shown enlarged, where JPEG's blocks would show.
_RANGE_FRAMES = 5


def plottable_columns(view: View) -> list[str]:
    return [name for name, column in view.schema.items() if holds_numbers(column)]


def thumbnail(view: View, episode_id: int) -> tuple[str, bytes]:
    """The MIME type and bytes of an episode's middle frame, from a uint8 camera if there is one."""
    episode, names = view[episode_id], cameras(view)
    if not names:
        raise ArgumentError("the store has no camera")
    name = min(names, key=lambda name: view.schema[name].dtype != "uint8")
    middle = np.array([episode.start + episode.length // 2])
    [frame] = _frames(view, episode_id, name, middle, _THUMBNAIL_SIDE)
    return _encode_frame(frame, _THUMBNAIL_SIDE)


def read_steps(
    view: View, episode_id: int, wanted: list[int], plotted: Sequence[str]
) -> list[dict[str, Any]]:
    """The frames, texts and `plotted` values of each `wanted` step.

    A column that cannot be read gives None and an entry in "problems". The others are still read.
    """
    episode = view[episode_id]
    first, last = episode.start, episode.start + episode.length - 1
    if not 0 < len(wanted) <= _MAX_STEPS or min(wanted) < first or max(wanted) > last:
        raise OutOfRangeError(f"ask for 1 to {_MAX_STEPS} of the steps {first} to {last}")
    texts = [name for name, column in view.schema.items() if _is_shown_as_text(column)]
    parts: list[tuple[str, Callable[..., list[Any]], list[str]]] = [
        ("frames", _pictures, cameras(view)[:MAX_CAMERAS]),
        ("texts", _texts, texts[:_MAX_TEXTS]),
        ("values", _numbers, [name for name in plottable_columns(view) if name in plotted]),
    ]
    results: list[dict[str, Any]] = [
        {"step": step, "frames": [], "texts": [], "values": [], "problems": []} for step in wanted
    ]
    for part, read, names in parts:
        for name in names:
            try:
                values = read(view, episode_id, name, np.array(wanted))
            except Error as error:
                values = [None] * len(wanted)
                for step in results:
                    step["problems"].append(truncate(error, 1000))
            for step, value in zip(results, values, strict=True):
                step[part].append([name, value])
    return results


def _is_shown_as_text(column: Column) -> bool:
    kind = kind_of(column)
    is_time = str(column.dtype).startswith(("datetime", "timedelta"))
    return kind.is_text or column.kind == "json" or (is_time and kind.is_chunked)


def _pictures(view: View, episode_id: int, name: str, steps: Ints) -> list[str]:
    frames = _frames(view, episode_id, name, steps, _FRAME_SIDE)
    files = [_encode_frame(frame, _FRAME_SIDE) for frame in frames]
    return [f"data:{mime};base64,{base64.b64encode(data).decode()}" for mime, data in files]


def _texts(view: View, episode_id: int, name: str, steps: Ints) -> list[str]:
    values = list(values_at(view, episode_id, name, steps))
    if view.schema[name].kind == "json":
        values = [json.dumps(value, ensure_ascii=False) for value in values]
    return [str(value)[:_MAX_TEXT_LENGTH] for value in values]


def _numbers(view: View, episode_id: int, name: str, steps: Ints) -> list[list[str]]:
    """Each step's numbers as text, since JSON has no NaN and a browser no 64-bit integers."""
    rows = _first_elements(view, episode_id, name, steps).tolist()
    return [[f"{x:.4g}" if isinstance(x, float) else str(x) for x in row] for row in rows]


def _first_elements(view: View, episode_id: int, name: str, steps: Ints) -> Array:
    """The elements that a chart has lines for, as `[steps, elements]`."""
    return values_at(view, episode_id, name, steps).reshape(len(steps), -1)[:, :MAX_LINES]


def curves(
    view: View, episode_id: int, name: str, start: int | None, stop: int | None
) -> dict[str, Any]:
    """A chart's lines from step `start` to `stop`, thinned to at most `MAX_POINTS` steps."""
    if name not in plottable_columns(view):
        raise ArgumentError(f"{name!r} is no column of numbers")
    episode, shape = view[episode_id], view.schema[name].shape
    end = episode.start + episode.length
    start = episode.start if start is None else min(max(start, episode.start), end - 1)
    stop = end if stop is None else min(max(stop, start + 1), end)
    stride = math.ceil((stop - start) / MAX_POINTS)
    steps = np.arange(start, stop, stride)
    lines = _first_elements(view, episode_id, name, steps).T.astype(np.float64)
    positions = (str(list(index)) if index else "value" for index in np.ndindex(shape))
    labels = view._selection.names.get(name) or positions
    return {
        "steps": steps.tolist(),
        "stride": stride,
        "elements": math.prod(shape),
        "labels": [truncate(label, 40) for label, _ in zip(labels, lines, strict=False)],
        "lines": np.where(np.isfinite(lines), lines, np.array(None)).tolist(),
    }


def _frames(view: View, episode_id: int, name: str, steps: Ints, side: int) -> Array:
    """RGB frames. Encoded images are scaled down to `side` pixels as they are decoded."""
    column = view.schema[name]
    if kind_of(column).has_files and (longest := max(column.shape[:2])) > side:
        height, width = (max(1, size * side // longest) for size in column.shape[:2])
        view = view.resized({name: (height, width)})
    limits = (0, 255) if column.dtype == "uint8" else _episode_value_range(view, episode_id, name)
    return as_rgb(values_at(view, episode_id, name, steps), *limits)


def _episode_range_key(view: View, episode_id: int, name: str) -> object:
    state = view._selection.state
    return state.store, episode_id, state.key_of(name), view.schema[name].shape


@cached(LRUCache(1024), _episode_range_key, Lock())
def _episode_value_range(view: View, episode_id: int, name: str) -> tuple[float, float]:
    """The values to show as black and white throughout an episode, so that depth does not flicker.

    A sensor gives 0 or its largest number where it sees nothing, so those do not count.
    """
    episode = view[episode_id]
    steps = episode.start + np.arange(_RANGE_FRAMES) * episode.length // _RANGE_FRAMES
    values = values_at(view, episode_id, name, steps)
    valid = values[np.isfinite(values) & (values != 0) & (values != 0xFFFF)].astype(np.float64)
    low, high = np.quantile(valid, [0.005, 0.995]).tolist() if valid.size else (0, 1)
    if high == low:
        return min(0, low), max(low, 1)
    return low - (high - low) / 8, high  # The nearest things stay lighter than the holes.


def _encode_frame(frame: Array, side: int) -> tuple[str, bytes]:
    """The MIME type and bytes of a frame, scaled down to at most `side` pixels a side."""
    picture, data = Image.fromarray(frame), io.BytesIO()
    picture.thumbnail((side, side))
    if max(picture.size) <= _LOSSLESS_SIDE:
        picture.save(data, "PNG", compress_level=1)
        return "image/png", data.getvalue()
    picture.save(data, "JPEG", quality=90)
    return "image/jpeg", data.getvalue()
