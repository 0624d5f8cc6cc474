"""PyAV, made to behave alike in each release from 15 on."""

import gc
from functools import cache
from typing import Any

from trajstore._system import at_fork
from trajstore.errors import needs_extra

LIMITED_RANGE, FULL_RANGE, BT601 = 1, 2, 6
"""FFmpeg's numbers for two colour ranges and a matrix."""


def import_av(extra: str = "video") -> Any:
    """PyAV, which is imported when it is first needed. An error names the `extra` that has it."""
    with needs_extra(extra):
        import av
    if av.__version__ == "17.0.0":
        _collect_before_forks()
    return av


@cache
def _collect_before_forks() -> None:
    """PyAV 17.0.0 leaves the codecs of closed files, with their threads, to the garbage collector.

    A forked child that collected them would wait for ever for threads that it does not have.
    """
    at_fork(before=gc.collect)


class Converter:
    """Changes the pixel format and size of PyAV's frames. It starts no threads, so it can fork."""

    def __init__(self) -> None:
        av = import_av()
        self._reformatter = av.video.reformatter.VideoReformatter()
        self._is_before_17 = int(av.__version__.split(".")[0]) < 17
        self._options = {} if self._is_before_17 else {"threads": 1}

    def from_video(self, picture: Any, layout: str, size: tuple[int, ...] = ()) -> Any:
        """A decoded frame in the pixel format `layout`, and scaled to `size` if one is given."""
        height, width = size or (picture.height, picture.width)
        options = self._options
        if self._is_before_17 and picture.format.name.startswith("yuv") and "gray" not in layout:
            # These releases heed a frame's matrix and range only if they are asked to change the
            # range. RGB has the full range, whichever is asked for.
            other = LIMITED_RANGE if picture.color_range == FULL_RANGE else FULL_RANGE
            options = {"src_color_range": picture.color_range, "dst_color_range": other}
        return self._reformatter.reformat(picture, width, height, layout, **options)

    def to_video(self, picture: Any) -> Any:
        """A frame of RGB or grey levels, as the YUV that is encoded."""
        return self._reformatter.reformat(
            picture,
            format="yuv420p",
            dst_colorspace="ITU601",
            src_color_range=FULL_RANGE,
            dst_color_range=LIMITED_RANGE,
            **self._options,
        )
