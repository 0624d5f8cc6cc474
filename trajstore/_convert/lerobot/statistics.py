"""`meta/stats.json`, by which LeRobot's policies normalise."""

import math
from typing import Any

import numpy as np

from trajstore._columns.kinds import kind_of
from trajstore._convert.lerobot import features
from trajstore._convert.losses import Notices
from trajstore._read.selection import Selection, block
from trajstore._read.stats import MAX_ELEMENTS, stats

_QUANTILES = {"q01": 0.01, "q10": 0.1, "q50": 0.5, "q90": 0.9, "q99": 0.99}
_SAMPLED_FRAMES = 256
_SAMPLED_SIDE = 150


def statistics(selection: Selection, keys: dict[str, str], notices: Notices) -> dict[str, Any]:
    found = {}
    numeric: list[str] = []
    too_wide: list[str] = []
    for name, key in keys.items():
        column = selection.schema[name]
        if features.is_camera(column):
            found[key] = _of_camera(selection, name)
        elif column._is_array:
            fits = kind_of(column).is_image or math.prod(column.shape) <= MAX_ELEMENTS
            (numeric if fits else too_wide).append(name)
    notices.about(too_wide, f"There are no statistics of columns over {MAX_ELEMENTS:,} wide")
    summaries = stats(selection, numeric, list(_QUANTILES.values())) if numeric else {}
    for name, summary in summaries.items():
        wanted = ("min", "max", "mean", "std", *_QUANTILES)
        found[keys[name]] = {x: np.atleast_1d(summary[x]).tolist() for x in wanted}
        found[keys[name]]["count"] = [selection.num_steps]
    return found


def _of_camera(selection: Selection, name: str) -> dict[str, Any]:
    """By channel, from a sample of the pixels, as LeRobot's own are. It scales uint8 to 0..1."""
    column = selection.schema[name]
    levels, channels = np.iinfo(column._array_dtype).max + 1, [*column.shape, 1][2]
    stride = max(1, max(column.shape[:2]) // _SAMPLED_SIDE)
    frames = min(selection.num_steps, _SAMPLED_FRAMES)
    counts = np.zeros((channels, levels), np.int64)
    for row in np.linspace(0, selection.num_steps - 1, frames).round():
        [frame] = block(selection, {name: column}, int(row), 1).columns[name]
        for channel, pixels in enumerate(frame[::stride, ::stride].reshape(-1, channels).T):
            counts[channel] += np.bincount(pixels, minlength=levels)

    values = np.arange(levels) / (255 if column.dtype == "uint8" else 1)
    total, ranks = counts[0].sum(), counts.cumsum(axis=1)
    mean = counts @ values / total
    variance = (counts * (values - mean[:, None]) ** 2).sum(axis=1) / total
    found = {"mean": mean, "std": np.sqrt(variance)}
    for label, fraction in {"min": 0, "max": 1, **_QUANTILES}.items():
        found[label] = values[(ranks > fraction * (total - 1)).argmax(axis=1)]
    return {label: x.reshape(-1, 1, 1).tolist() for label, x in found.items()} | {"count": [frames]}
