"""One episode's cameras, side by side, as a video."""

from collections.abc import Iterator
from fractions import Fraction
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from trajstore._app.picture_frames import as_rgb, cameras, value_range, values_at
from trajstore._arrays import Array
from trajstore._display import progress_bar
from trajstore.errors import ArgumentError, needs_extra
from trajstore.store import View

SUFFIXES = (".mp4", ".mkv", ".mov")

_BLOCK = 32
_MIN_HEIGHT = 240


def write(view: View, episode_id: int, file: Path, fps: float | None) -> None:
    with needs_extra("plot"):
        import av
    if not cameras(view):
        raise ArgumentError("there is no camera to make a video of: ask for a .png")
    episode = view[episode_id]
    rate = episode.attrs.get("fps", view.metadata.get("fps", 30)) if fps is None else fps
    if not isinstance(rate, int | float) or not 0.1 <= rate <= 1000:
        raise ArgumentError(f"fps must be from 0.1 to 1,000, not {rate!r}")
    steps = np.arange(episode.start, episode.start + episode.length)
    with (
        file.open("wb") as opened,  # FFmpeg would take some names for URLs.
        av.open(opened, "w") as container,
        progress_bar(file, len(steps), "frames") as bar,
    ):
        first = next(frames := _frames(view, episode_id, steps))
        size: dict[str, Any] = {"height": first.shape[0], "width": first.shape[1]}
        stream = container.add_stream(
            "h264", Fraction(rate).limit_denominator(1001), pix_fmt="yuv420p", **size
        )
        for pixels in chain([first], frames):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
            bar.update()
        container.mux(stream.encode())


def _frames(view: View, episode_id: int, steps: Array) -> Iterator[Array]:
    sample = steps[:: -(-len(steps) // _BLOCK)]
    ranges = {
        name: value_range(values_at(view, episode_id, name, sample)) for name in cameras(view)
    }
    for first in range(0, len(steps), _BLOCK):
        some = steps[first : first + _BLOCK]
        parts = [as_rgb(values_at(view, episode_id, n, some), *x) for n, x in ranges.items()]
        height = max(part.shape[1] for part in parts)
        height *= -(-_MIN_HEIGHT // height)
        yield from np.concatenate([_resized(part, height + height % 2) for part in parts], axis=2)


def _resized(frames: Array, height: int) -> Array:
    """By nearest pixels, to an even width, as the codec needs."""
    width = 2 * max(1, round(frames.shape[2] * height / frames.shape[1] / 2))
    for axis, size in ((1, height), (2, width)):
        frames = frames.take(np.arange(size) * frames.shape[axis] // size, axis)
    return frames
