"""A camera's packets, copied into mp4 files without being decoded.

LeRobot finds a step's frame at `from_timestamp + step / fps` in the episode's one file. So the
frames of an episode must follow each other there, but others may lie between two episodes.
"""

import io
import shutil
import struct
from contextlib import closing
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

from trajstore._columns import values
from trajstore._columns.kinds import DamagedValueError
from trajstore._columns.pyav import import_av
from trajstore._columns.schema import Column
from trajstore._columns.video import DECODERS, Frame, PacketGroup
from trajstore._convert.export import EpisodePart, Notices, episode_parts
from trajstore._convert.lerobot import features
from trajstore._read.selection import Selection, rows_per_block

MAX_SECONDS = 1000
"""LeRobot compares times as float32, which from 1,024 s on is coarser than its tolerance."""

_LEAST_SHRINKAGE = 8  # Packets are taken to be this much smaller than pixels, to size a block.
_RAW_FORMATS = {"h264": "h264", "hevc": "hevc", "mpeg4": "m4v"}
_IVF_TAGS = {"av1": b"AV01", "vp9": b"VP90"}


class CopiedVideo(NamedTuple):
    info: dict[str, Any]
    addresses: list[dict[str, float]]
    """The file and the times of each episode."""


class _NotCopyableError(Exception):
    """Says why LeRobot would not get the store's pixels from the packets."""


def copy_camera(
    selection: Selection,
    name: str,
    root: Path,
    layout: features.Layout,
    key: str,
    rate: Fraction,
    notices: Notices,
    bar: Any,
) -> CopiedVideo | None:
    """Copy a camera's packets. Returns None, and leaves no file, if it must become pictures."""
    column, done = selection.schema[name], 0
    schema = {name: column._as_stored}
    camera = _CameraWriter(column, root, layout, key, rate)
    try:
        if name in selection.sizes:
            raise _NotCopyableError("it is resized")
        if column.bgr:
            raise _NotCopyableError("red and blue are swapped in its files")
        with values.damage_in(name), closing(camera):
            for part in episode_parts(
                selection, schema, rows_per_block(column._row_bytes // _LEAST_SHRINKAGE)
            ):
                camera.add(part, part.columns[name].tolist())
                done += part.stop - part.first
                bar.update(part.stop - part.first)
    except _NotCopyableError as reason:
        for folder in camera.folders:
            shutil.rmtree(folder)
        bar.update(selection.num_steps - done)
        is_as_stored = not column.bgr and name not in selection.sizes
        if not is_as_stored or _has_video(selection, name):
            notices.add(
                f"{name!r} was decoded and written as PNG, which loses nothing but is large, "
                f"because {reason}."
            )
        return None
    if camera.lead_in_frames:
        notices.add(
            f"The videos of {name!r} also hold {camera.lead_in_frames:,} frames from before their "
            "episodes, which begin between keyframes. To leave out trimmed frames, compact() first."
        )
    if camera.is_too_long:
        notices.add(
            f"An episode of {name!r} lasts over {MAX_SECONDS:,} s and begins between keyframes: "
            f"give LeRobotDataset tolerance_s={0.25 / float(rate):.2g}."
        )
    return CopiedVideo(camera.info, camera.addresses)


def _has_video(selection: Selection, name: str) -> bool:
    column = selection.schema[name]
    found = episode_parts(selection, {name: column._as_stored}, rows_per_block(column._row_bytes))
    return any(isinstance(cell, Frame) for part in found for cell in part.columns[name])


class _CameraWriter:
    """Appends each episode's packets to a camera's mp4 files, and notes where they went."""

    def __init__(
        self, column: Column, root: Path, layout: features.Layout, key: str, rate: Fraction
    ) -> None:
        self._layout = layout
        self.folders: set[Path] = set()
        self._column, self._root, self._key, self._rate = column, root, key, rate
        self._file: Mp4 | None = None
        self._number = -1
        self.info: dict[str, Any] = {}
        self.addresses: list[dict[str, float]] = []
        self.is_too_long = False
        self.lead_in_frames = 0
        """How many frames were written only because an episode begins between keyframes."""

    def add(self, part: EpisodePart, cells: list[Any]) -> None:
        if not all(isinstance(cell, Frame) for cell in cells):
            raise _NotCopyableError("only some of its frames are video")
        file = self._file if part.first and self._file else self._begin(cells[0], part.length)
        for frame in cells:
            if frame.group.stream != file.stream:
                raise _NotCopyableError("its codec or settings change within an episode")
            if not file.can_take(frame):
                raise _NotCopyableError("an episode skips or repeats frames of its video")
            file.add(frame)

    def _begin(self, first: Frame, length: int) -> "Mp4":
        file, longest = self._file, MAX_SECONDS * self._rate
        if self._layout.is_v21 and first.number:
            raise _NotCopyableError("an episode begins between keyframes, which v2.1 cannot say")
        if (
            file is None
            or self._layout.is_v21
            or file.stream != first.group.stream
            # HEVC counts pictures on across keyframes, so two videos cannot simply be joined.
            or file.stream.codec == "hevc"
            or file.size >= features.VIDEO_FILE_BYTES
            or file.count + first.number + length > longest
        ):
            file = self._next_file(first)
        if not file.can_take(first):
            self.lead_in_frames += first.number
            for earlier in first.group.frames()[: first.number]:
                file.add(earlier)
        # From 0, the time that LeRobot asks for is rounded just as the frame's is.
        self.is_too_long |= file.count > 0 and file.count + length > longest
        start, stop = (float(frames / self._rate) for frames in (file.count, file.count + length))
        times = {"from_timestamp": start, "to_timestamp": stop}
        self.addresses.append({**features.address(self._number), **times})
        return file

    def _next_file(self, first: Frame) -> "Mp4":
        stream, shape = first.group.stream, self._column.shape
        if shape[2:] != (3,):
            raise _NotCopyableError("it is grey, and LeRobot gives video three channels")
        if (stream.height, stream.width) != shape[:2]:
            raise _NotCopyableError(
                f"its video is padded to {stream.height} x {stream.width}, which LeRobot would show"
            )
        self.close()
        self._number += 1
        path = features.new_file(self._root, self._layout.video_path, self._number, self._key)
        self.folders.add(path.parent)
        self._file = file = Mp4(path, first.group, self._rate)
        self.info = self.info or video_info(first.group, self._rate)
        return file

    def close(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            file.close()


class Mp4:
    """An mp4 file at a constant rate, written from packets that are encoded already."""

    def __init__(self, path: Path, first: PacketGroup, rate: Fraction) -> None:
        self._av = av = import_av()
        self.stream, self.pixel_format = first.stream, _pixel_format(first)
        self.count = self.size = 0
        """The frames and bytes so far."""
        self._tick = 1 / rate
        self._since_keyframe: list[bytes] = []
        # Some codecs leave it to the container to say how colours are coded.
        self._container = av.open(str(path.absolute()), "w", "mp4", {"movflags": "write_colr"})
        # PyAV starts an encoder for a new stream, which would put in its own set-up bytes. It
        # starts none for a copy of a stream that is being read.
        with _open_empty_video(self.stream.codec) as empty:
            self._track = self._container.add_stream_from_template(empty.streams[0], opaque=True)
        self._track.time_base = self._tick
        context = self._track.codec_context
        context.thread_count = 1
        context.height, context.width = self.stream.height, self.stream.width
        context.pix_fmt, context.extradata = self.pixel_format, self.stream.setup or None
        context.color_range, context.colorspace = self.stream.color_range, self.stream.colorspace

    def can_take(self, frame: Frame) -> bool:
        """Whether the file ends in just the packets that `frame` needs before its own."""
        return not frame.number or frame.group.packets[: frame.number] == self._since_keyframe

    def add(self, frame: Frame) -> None:
        data = frame.group.packets[frame.number]
        packet = self._av.Packet(len(data))  # With the padding that parsers read into.
        packet.update(data)
        packet.stream, packet.time_base = self._track, self._tick
        packet.pts, packet.dts, packet.duration = self.count, self.count, 1
        packet.is_keyframe = not frame.number
        self._container.mux(packet)
        self._since_keyframe[frame.number :] = [data]
        self.count, self.size = self.count + 1, self.size + len(data)

    def close(self) -> None:
        self._container.close()


def _open_empty_video(codec: str) -> Any:
    """A video of this codec that has no frames: an empty file, or the header of an IVF file."""
    if codec in _RAW_FORMATS:
        return import_av().open(io.BytesIO(), "r", _RAW_FORMATS[codec])
    version, size, side, rate = 0, 32, 16, (30, 1)
    header = struct.pack(
        "<4sHH4sHHII8x", b"DKIF", version, size, _IVF_TAGS[codec], side, side, *rate
    )
    return import_av().open(io.BytesIO(header), "r", "ivf")


def video_info(first: PacketGroup, rate: Fraction) -> dict[str, Any]:
    """The `info` of a camera's entry in `meta/info.json`."""
    return {
        "video.height": first.stream.height,
        "video.width": first.stream.width,
        "video.codec": first.stream.codec,
        "video.pix_fmt": _pixel_format(first),
        "video.is_depth_map": False,
        "video.fps": features.as_number(rate),
        "video.channels": 3,
        "has_audio": False,
    }


def _pixel_format(group: PacketGroup) -> str:
    """The pixel format, which a VP9 file must state and only a decoder can tell."""
    av = import_av()
    context = av.CodecContext.create(DECODERS[group.stream.codec], "r")
    context.thread_count, context.extradata = 1, group.stream.setup or None
    packet = av.Packet(len(group.packets[0]))
    packet.update(group.packets[0])
    try:
        pictures = context.decode(packet) + context.decode(None)
    except av.FFmpegError as error:
        raise DamagedValueError(f"has a keyframe that cannot be decoded: {error}") from error
    if not pictures:
        raise DamagedValueError("has a keyframe that gives no picture")
    return str(pictures[0].format.name)
