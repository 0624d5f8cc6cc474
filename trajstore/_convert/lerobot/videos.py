"""A camera's packets, copied into mp4 files without being decoded.

LeRobot finds a step's frame at `from_timestamp + step / fps` in the episode's one file. So the
frames of an episode must follow each other there, but others may lie between two episodes.
"""

import shutil
from contextlib import closing
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

from trajstore._columns import values
from trajstore._columns.schema import Column
from trajstore._columns.video import Frame
from trajstore._convert.episode_blocks import Run, runs
from trajstore._convert.lerobot import paths
from trajstore._convert.lerobot.mp4 import Mp4
from trajstore._convert.losses import Notices
from trajstore._read.selection import Selection, rows_per_block

MAX_SECONDS = 1000
"""LeRobot compares times as float32, which from 1,024 s on is coarser than its tolerance."""

_LEAST_SHRINKAGE = 8  # Packets are taken to be this much smaller than pixels, to size a block.


class Copied(NamedTuple):
    info: dict[str, Any]
    places: list[dict[str, float]]
    """The file and the times of each episode."""


class _NotCopyableError(Exception):
    """Says why LeRobot would not get the store's pixels from the packets."""


def copy(
    selection: Selection,
    name: str,
    root: Path,
    key: str,
    rate: Fraction,
    notices: Notices,
    bar: Any,
) -> Copied | None:
    """Returns None, and leaves no file, if the camera has to be written as pictures."""
    column, done = selection.schema[name], 0
    schema = {name: column._as_stored}
    try:
        if name in selection.sizes:
            raise _NotCopyableError("it is resized")
        if column.bgr:
            raise _NotCopyableError("red and blue are swapped in its files")
        with values.damage_in(name), closing(_Camera(column, root, key, rate)) as camera:
            for run in runs(
                selection, schema, rows_per_block(column._row_bytes // _LEAST_SHRINKAGE)
            ):
                camera.add(run, run.columns[name].tolist())
                done += run.stop - run.first
                bar.update(run.stop - run.first)
    except _NotCopyableError as reason:
        if (folder := root / "videos" / key).exists():
            shutil.rmtree(folder)
        bar.update(selection.num_steps - done)
        is_as_stored = not column.bgr and name not in selection.sizes
        if not is_as_stored or _has_video(selection, name):
            notices.add(
                f"{name!r} was decoded and written as PNG, which loses nothing but is large, "
                f"because {reason}."
            )
        return None
    if camera.is_too_long:
        notices.add(
            f"An episode of {name!r} lasts over {MAX_SECONDS:,} s and begins between keyframes: "
            f"give LeRobotDataset tolerance_s={0.25 / float(rate):.2g}."
        )
    return Copied(camera.info, camera.places)


def _has_video(selection: Selection, name: str) -> bool:
    column = selection.schema[name]
    found = runs(selection, {name: column._as_stored}, rows_per_block(column._row_bytes))
    return any(isinstance(cell, Frame) for run in found for cell in run.columns[name])


class _Camera:
    def __init__(self, column: Column, root: Path, key: str, rate: Fraction) -> None:
        self._column, self._root, self._key, self._rate = column, root, key, rate
        self._file: Mp4 | None = None
        self._number = -1
        self.info: dict[str, Any] = {}
        self.places: list[dict[str, float]] = []
        self.is_too_long = False

    def add(self, run: Run, cells: list[Any]) -> None:
        if not all(isinstance(cell, Frame) for cell in cells):
            raise _NotCopyableError("only some of its frames are video")
        file = self._file if run.first and self._file else self._begin(cells[0], run.length)
        for frame in cells:
            if frame.group.stream != file.stream:
                raise _NotCopyableError("its codec or settings change within an episode")
            if not file.can_take(frame):
                raise _NotCopyableError("an episode skips or repeats frames of its video")
            file.add(frame)

    def _begin(self, first: Frame, length: int) -> Mp4:
        file, longest = self._file, MAX_SECONDS * self._rate
        if (
            file is None
            or file.stream != first.group.stream
            # HEVC counts pictures on across keyframes, so two videos cannot simply be joined.
            or file.stream.codec == "hevc"
            or file.size >= paths.VIDEO_FILE_BYTES
            or file.count + first.number + length > longest
        ):
            file = self._next_file(first)
        if not file.can_take(first):
            for earlier in first.group.frames()[: first.number]:
                file.add(earlier)
        # From 0, the time that LeRobot asks for is rounded just as the frame's is.
        self.is_too_long |= file.count > 0 and file.count + length > longest
        start, stop = (float(frames / self._rate) for frames in (file.count, file.count + length))
        times = {"from_timestamp": start, "to_timestamp": stop}
        self.places.append({**paths.address(self._number), **times})
        return file

    def _next_file(self, first: Frame) -> Mp4:
        stream, shape = first.group.stream, self._column.shape
        if shape[2:] != (3,):
            raise _NotCopyableError("it is grey, and LeRobot gives video three channels")
        if (stream.height, stream.width) != shape[:2]:
            raise _NotCopyableError(
                f"its video is padded to {stream.height} x {stream.width}, which LeRobot would show"
            )
        self.close()
        self._number += 1
        path = paths.new_file(self._root, paths.VIDEO_PATH, self._number, self._key)
        self._file = file = Mp4(path, first.group, self._rate)
        self.info = self.info or {
            "video.height": stream.height,
            "video.width": stream.width,
            "video.codec": stream.codec,
            "video.pix_fmt": file.pixel_format,
            "video.is_depth_map": False,
            "video.fps": paths.as_number(self._rate),
            "video.channels": 3,
            "has_audio": False,
        }
        return file

    def close(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            file.close()
