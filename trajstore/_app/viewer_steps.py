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

from trajstore._app.pictures import (
    as_rgb,
    cameras,
    curve_points,
    gap_picture,
    present_at,
    sound_parts,
    value_range,
    values_at,
)
from trajstore._arrays import Array, Floats, Ints
from trajstore._columns.kinds import kind_of
from trajstore._columns.schema import Column
from trajstore._display import format_float, truncate
from trajstore._read.quality import holds_numbers
from trajstore._system import Lock
from trajstore.errors import ArgumentError, CorruptionError, Error, OutOfRangeError
from trajstore.store import View

MAX_POINTS = 2000
MAX_SAMPLES = 20_000
MAX_LINES = 32
MAX_CAMERAS = 12

_MAX_STEPS = 32
_MAX_TEXTS, _MAX_TEXT_LENGTH = 12, 20_000
_FRAME_SIDE, _THUMBNAIL_SIDE = 960, 160
_LOSSLESS_SIDE = 256  # Small frames are shown enlarged, where JPEG's blocks would show.
_CHART_PARTS = 128  # A chart leaves out those of its parts that meet damage.


def plottable_columns(view: View) -> list[str]:
    return [name for name, column in view.schema.items() if holds_numbers(column)]


def thumbnail(view: View, episode_id: int) -> tuple[str, bytes]:
    """The MIME type and bytes of an episode's middle frame, from a uint8 camera if there is one."""
    episode, names = view[episode_id], cameras(view)
    if not names:
        raise ArgumentError("the store has no camera")
    for name in sorted(names, key=lambda name: view.schema[name].dtype != "uint8"):
        steps = episode.start + np.flatnonzero(episode.present(name))
        if len(steps):
            [frame] = _frames(view, episode_id, name, steps[[len(steps) // 2]], _THUMBNAIL_SIDE)
            return _encode_frame(frame, _THUMBNAIL_SIDE)
    return _encode_frame(gap_picture(_THUMBNAIL_SIDE * 3 // 4, _THUMBNAIL_SIDE), _THUMBNAIL_SIDE)


def read_steps(
    view: View, episode_id: int, wanted: list[int], plotted: Sequence[str]
) -> list[dict[str, Any]]:
    """The frames, texts and `plotted` values of each `wanted` step.

    A value that cannot be read gives None and an entry in its step's "problems".
    One that a step lacks gives None, and its name in "absent".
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
        {"step": step, "frames": [], "texts": [], "values": [], "problems": [], "absent": []}
        for step in wanted
    ]
    for part, read, names in parts:
        for name in names:
            found = _read_column(view, episode_id, name, read, np.array(wanted))
            for result in results:
                value = found[result["step"]]
                if value is None:
                    result["absent"].append(name)
                elif isinstance(value, Error):
                    result["problems"].append(truncate(value, 1000))
                    value = None
                result[part].append([name, value])
    return results


def _read_column(
    view: View, episode_id: int, name: str, read: Callable[..., list[Any]], steps: Ints
) -> dict[int, Any]:
    """By step: what `read` gives, None if the step lacks the column, or the error that it met."""

    def read_present(steps: Ints) -> dict[int, Any]:
        steps = steps[present_at(view, episode_id, name, steps)]
        values = read(view, episode_id, name, steps) if len(steps) else []
        return dict(zip(steps.tolist(), values, strict=True))

    found = dict.fromkeys(steps.tolist())
    try:
        for some, values in sound_parts(read_present, steps):
            found |= dict.fromkeys(some.tolist(), values) if isinstance(values, Error) else values
    except Error as error:
        return dict.fromkeys(found, error)
    return found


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
    texts = map(str, values)
    return [text[:_MAX_TEXT_LENGTH] + "…" * (len(text) > _MAX_TEXT_LENGTH) for text in texts]


def _numbers(view: View, episode_id: int, name: str, steps: Ints) -> list[list[str]]:
    """Each step's numbers as text, since JSON has no NaN and a browser no 64-bit integers."""
    rows = values_at(view, episode_id, name, steps).reshape(len(steps), -1)[:, :MAX_LINES].tolist()
    return [[format_float(x) if isinstance(x, float) else str(x) for x in row] for row in rows]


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
    places, points, problem = _undamaged_points(view, episode_id, name, steps)
    lines = points[:, :MAX_LINES].T
    positions = (str(list(index)) if index else "value" for index in np.ndindex(shape))
    labels = view._selection.names.get(name) or positions
    return {
        "steps": places.tolist(),
        "stride": stride,
        "problem": problem,
        "elements": math.prod(shape),
        "labels": [truncate(label, 40) for label, _ in zip(labels, lines, strict=False)],
        "lines": np.where(np.isfinite(lines), lines, np.array(None)).tolist(),
    }


def _undamaged_points(
    view: View, episode_id: int, name: str, steps: Ints
) -> tuple[Array, Floats, str | None]:
    """`curve_points` with a gap where data is damaged, and what the first damage is."""

    def read(some: Ints) -> tuple[Array, Floats]:
        return curve_points(view, episode_id, name, some, MAX_SAMPLES * len(some) // len(steps))

    parts, problem = [], None
    for some, found in sound_parts(read, steps, math.ceil(len(steps) / _CHART_PARTS)):
        if isinstance(found, CorruptionError):
            problem = problem or truncate(found, 1000)
            parts.append((some, np.full((len(some), math.prod(view.schema[name].shape)), np.nan)))
        else:
            parts.append(found)
    places, points = map(np.concatenate, zip(*parts, strict=True))
    return places, points, problem


def _frames(view: View, episode_id: int, name: str, steps: Ints, side: int) -> Array:
    """RGB frames. Encoded images are scaled down to `side` pixels as they are decoded."""
    column = view.schema[name]
    if kind_of(column).has_files and (longest := max(column.shape[:2])) > side:
        height, width = (max(1, size * side // longest) for size in column.shape[:2])
        view = view.resized({name: (height, width)})
    limits = _cached_value_range(view, episode_id, name)
    return as_rgb(values_at(view, episode_id, name, steps), *limits)


def _episode_range_key(view: View, episode_id: int, name: str) -> object:
    state, episode = view._selection.state, view[episode_id]
    extent = episode_id, episode.start, episode.length
    return state.store, extent, state.key_of(name), view.schema[name].shape


_cached_value_range = cached(LRUCache(1024), _episode_range_key, Lock())(value_range)


def _encode_frame(frame: Array, side: int) -> tuple[str, bytes]:
    """The MIME type and bytes of a frame, scaled down to at most `side` pixels a side."""
    picture, data = Image.fromarray(frame), io.BytesIO()
    picture.thumbnail((side, side))
    if max(picture.size) <= _LOSSLESS_SIDE:
        picture.save(data, "PNG", compress_level=1)
        return "image/png", data.getvalue()
    picture.save(data, "JPEG", quality=90)
    return "image/jpeg", data.getvalue()
