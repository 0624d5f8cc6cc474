"""The video codec, video frames as packets in memory, and their decoding.

Packets can be cut, picked and stored again without being decoded.
"""

import base64
import errno
import os
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from trajstore._arrays import Array
from trajstore._columns.codecs import ImageCodec
from trajstore._columns.malformed import MalformedError
from trajstore._columns.pyav import BT601, LIMITED_RANGE, Converter, import_av
from trajstore._columns.schema import Column
from trajstore._system import THREADS, Lock, keeping_priority
from trajstore.errors import UnsupportedError

DECODERS = {"h264": "h264", "hevc": "hevc", "av1": "libdav1d", "vp9": "vp9", "mpeg4": "mpeg4"}
"""FFmpeg's decoder for each codec. A store cannot make it run any other."""
MAX_SIDE = 8192
MAX_GROUP = 1024
"""The most frames from one keyframe to the next."""


@dataclass(frozen=True)
class VideoStream:
    """All that a decoder needs to know besides the packets."""

    codec: str
    setup: bytes
    """FFmpeg's `extradata`."""
    height: int
    width: int
    """The coded size. A column's frames may be smaller, and are then its top left corner."""
    color_range: int
    colorspace: int
    """FFmpeg's numbers for range and matrix, which some packets leave to their container."""

    @classmethod
    def parse(cls, record: Mapping[str, Any]) -> Self:
        if record["codec"] not in DECODERS:
            raise MalformedError(f"it has a video of the unknown codec {record['codec']!r}")
        numbers = [record[key] for key in ("height", "width", "color_range", "colorspace")]
        if not all(type(number) is int and 0 <= number <= MAX_SIDE for number in numbers):
            raise MalformedError("it has a video of an impossible size or colour")
        return cls(record["codec"], base64.b64decode(record["setup"], validate=True), *numbers)

    def record(self) -> dict[str, Any]:
        return vars(self) | {"setup": base64.b64encode(self.setup).decode()}


@dataclass(frozen=True, eq=False)
class PacketGroup:
    """A keyframe's packet and those that follow it. Each gives one frame, in the same order."""

    stream: VideoStream
    packets: list[bytes]

    @cached_property
    def mean_bytes(self) -> int:
        return sum(map(len, self.packets)) // len(self.packets)

    def frames(self) -> list["Frame"]:
        return [Frame(self, number) for number in range(len(self.packets))]


@dataclass(frozen=True, slots=True, eq=False)
class Frame:
    """One frame of a video. Decoding it takes its group's packets up to its own."""

    group: PacketGroup
    number: int

    def __len__(self) -> int:
        """The frame's share of its group's bytes, so that `len` gives the size of any cell."""
        return self.group.mean_bytes


def pixel_format(column: Column) -> str:
    """FFmpeg's name for the column's frames."""
    if column.shape[2:] != (3,):
        return "gray"
    return "bgr24" if column.bgr else "rgb24"


def _can_hold(column: Column) -> bool:
    """Whether video can hold the column's frames."""
    shape = column.shape
    is_picture = len(shape) >= 2 and shape[2:] in ((), (1,), (3,)) and 0 not in shape
    return column.dtype == "uint8" and is_picture and max(shape) <= MAX_SIDE


MAX_IDLE = 4 * THREADS
"""The most decoders that are kept open for later reads."""

_CODED_MARGIN = 512  # A decoder allocates whole blocks and scratch rows beyond the frame.

_idle: list["_Decoder"] = []
"""Decoders, least recently used first. They have no threads, so a forked child can use them."""
_lock = Lock()


def decode(column: Column, frames: Sequence[Frame], outs: Sequence[Array]) -> None:
    """Decode some `frames` of one group into `outs`, scaling them to fit."""
    group = frames[0].group
    if not _can_hold(column):
        raise MalformedError(f"it has a video for a column of {column}s")
    outs_by_number: dict[int, list[Array]] = {}
    for frame, out in zip(frames, outs, strict=True):
        outs_by_number.setdefault(frame.number, []).append(out)
    decoder = _take_decoder(group.stream)
    for number, picture in enumerate(decoder.pictures(group.packets[: max(outs_by_number) + 1])):
        if number in outs_by_number:
            pixels = decoder.pixels(picture, column, outs_by_number[number][0].shape[:2])
            for out in outs_by_number[number]:
                out[...] = pixels.reshape(out.shape)
    _return_decoder(decoder)  # Not after an error, which may have left it in any state.


def _take_decoder(stream: VideoStream) -> "_Decoder":
    with _lock:
        for position in reversed(range(len(_idle))):
            if _idle[position].stream == stream:
                return _idle.pop(position)
    return _Decoder(stream)


def _return_decoder(decoder: "_Decoder") -> None:
    with _lock:
        _idle.append(decoder)
        del _idle[:-MAX_IDLE]


class _Decoder:
    def __init__(self, stream: VideoStream) -> None:
        self.stream, self._av = stream, import_av()
        if (name := DECODERS[stream.codec]) not in self._av.codecs_available:
            raise UnsupportedError(
                f"this PyAV lacks the decoder {name}: install its wheel with pip"
            )
        self._context = context = self._av.CodecContext.create(name, "r")
        context.thread_count = 1  # Groups are decoded side by side instead.
        context.extradata = stream.setup or None
        context.color_range, context.colorspace = stream.color_range, stream.colorspace
        max_pixels = (stream.height + _CODED_MARGIN) * (stream.width + _CODED_MARGIN)
        context.options = {"max_pixels": str(max_pixels)}
        self._converter, self._scaler = Converter(), Converter()

    def pictures(self, packets: list[bytes]) -> Iterator[Any]:
        """A PyAV frame for each packet. FFmpeg conceals damage, so each frame is checked."""
        count, size = 0, (self.stream.height, self.stream.width)
        try:
            for picture in self._decode_packets(packets):
                if picture.pts != count or picture.is_corrupt:
                    break
                if (picture.height, picture.width) != size:
                    raise MalformedError(f"a frame of its video is not of the size {size}")
                yield picture
                count += 1
                if count == len(packets):
                    return
        except self._av.FFmpegError as error:
            if error.errno == errno.ENOMEM:
                raise MemoryError("there is no memory to decode a video") from error
            raise MalformedError(f"a packet of its video cannot be decoded: {error}") from error
        raise MalformedError("a packet of its video does not decode to a whole frame")

    def _decode_packets(self, packets: list[bytes]) -> Iterator[Any]:
        self._context.flush_buffers()  # So that no frame of another group can show through.
        for number, data in enumerate(packets):
            packet = self._av.Packet(len(data))  # With the padding that decoders read into.
            packet.update(data)
            packet.pts = number
            yield from self._context.decode(packet)
        yield from self._context.decode(None)

    def pixels(self, picture: Any, column: Column, size: tuple[int, ...]) -> Array:
        """`picture` as an array of `size`. Scaling comes before the conversion to RGB."""
        layout, (height, width) = pixel_format(column), column.shape[:2]
        if (picture.height, picture.width) != (height, width):
            padded = self._converter.from_video(picture, layout).to_ndarray()
            picture = self._av.VideoFrame.from_ndarray(padded[:height, :width], layout)
        pixels: Array = self._scaler.from_video(picture, layout, size).to_ndarray()
        return pixels


class Encoder(NamedTuple):
    """One of FFmpeg's encoders, and how it is used."""

    name: str
    options: dict[str, str]
    crfs: range
    min_side: int
    run_frames: int
    """The number of frames for which opening another encoder pays."""


ENCODERS = {
    # Without B-frames, which `zerolatency` rules out, packets come in the order of their frames.
    "h264": Encoder(
        "libx264",
        {"preset": "veryfast", "tune": "zerolatency,fastdecode", "sc_threshold": "0"},
        crfs=range(52),
        min_side=2,
        run_frames=32,
    ),
    "av1": Encoder(
        "libsvtav1",
        {"preset": "10", "svtav1-params": "lp=1:fast-decode=1"},
        crfs=range(1, 64),
        min_side=64,
        run_frames=256,
    ),
}

_RATE = 30  # Frames a second. It affects only the encoder's quality, as frames are found by row.


_PNG_HEADER_BYTES = 33
_MARK = bytes(4) + b"viDe" + zlib.crc32(b"viDe").to_bytes(4)
"""An empty chunk of a PNG file, which decoders skip."""


def mark_as_video(png: bytes) -> bytes:
    """Mark a PNG file as a frame that was video, so that no `VideoCodec` degrades it again."""
    return png[:_PNG_HEADER_BYTES] + _MARK + png[_PNG_HEADER_BYTES:]


class VideoCodec(ImageCodec):
    """Encodes groups of `keyframe_interval` frames, with one of `ENCODERS`."""

    id = "video"
    feature = "video"

    def check_column(self, column: Column) -> None:
        if not _can_hold(column):
            raise ValueError(
                f"holds {column.dtype}{list(column.shape)}, but Video takes frames [height, width] "
                f"or [height, width, channels] of uint8 with 1 or 3 channels, up to {MAX_SIDE} a "
                "side. Png() keeps depth without loss"
            )
        import_av()

    def keeps(self, cell: Any) -> bool:
        is_marked = isinstance(cell, bytes) and cell.startswith(_MARK, _PNG_HEADER_BYTES)
        return is_marked or isinstance(cell, Frame)

    def plan_runs(self, tasks: list[list[int]], firsts: Collection[int]) -> list[list[list[int]]]:
        """A group holds consecutive frames. A run has enough groups to pay for a new encoder."""
        interval = self.config["keyframe_interval"]
        groups: list[list[int]] = []
        for position in sorted(position for task in tasks for position in task):
            follows = groups and groups[-1][-1] == position - 1 and position not in firsts
            if not follows or len(groups[-1]) == interval:
                groups.append([])
            groups[-1].append(position)

        run_frames = ENCODERS[self.config["codec"]].run_frames
        runs: list[list[list[int]]] = []
        length = run_frames
        for group in groups:
            if length >= run_frames:
                runs.append([])
                length = 0
            runs[-1].append(group)
            length += len(group)
        return runs

    def encode(self, column: Column, groups: Iterable[Iterable[Array]]) -> list[Any]:
        av, context = import_av(), self._open_encoder(column)
        size = context.height, context.width
        converter = Converter()
        packets, count = [], 0
        for group in groups:
            for number, pixels in enumerate(group):
                picture = converter.to_video(_padded_picture(column, pixels, *size))
                picture.pts = count
                count += 1
                if number == 0:
                    picture.pict_type = av.video.frame.PictureType.I
                packets += context.encode(picture)
        packets += context.encode(None)
        if [packet.pts for packet in packets] != list(range(count)):
            raise RuntimeError(f"{context.name} dropped or reordered frames")
        setup = bytes(context.extradata or b"")
        stream = VideoStream(self.config["codec"], setup, *size, LIMITED_RANGE, BT601)
        return frames_of(stream, packets)

    def _open_encoder(self, column: Column) -> Any:
        os.environ.setdefault("SVT_LOG", "1")  # Errors only, or SVT-AV1 prints 20 lines each time.
        av, encoder = import_av(), ENCODERS[self.config["codec"]]
        context = av.CodecContext.create(encoder.name, "w")
        # Colour is kept for blocks of 2 x 2 pixels, so the sides must be even.
        sides = (max(side + side % 2, encoder.min_side) for side in column.shape[:2])
        context.height, context.width = sides
        context.pix_fmt = "yuv420p"
        context.color_range, context.colorspace = LIMITED_RANGE, BT601
        context.time_base, context.framerate = Fraction(1, _RATE), Fraction(_RATE)
        context.gop_size = self.config["keyframe_interval"]
        context.thread_count = 1
        context.flags |= av.codec.context.Flags.global_header
        context.options = encoder.options | {"crf": str(self.config["crf"])}
        with keeping_priority():  # Run as root, SVT-AV1 gives its caller real-time priority.
            context.open()
        return context


def _padded_picture(column: Column, pixels: Array, height: int, width: int) -> Any:
    """A PyAV frame of `height` and `width`, filled by repeating the last row and column."""
    planes = pixels.reshape(*column.shape[:2], -1)
    if planes.shape[:2] != (height, width):
        padding = [(0, height - planes.shape[0]), (0, width - planes.shape[1]), (0, 0)]
        planes = np.pad(planes, padding, "edge")
    layout = pixel_format(column)
    return import_av().VideoFrame.from_ndarray(
        planes[..., 0] if layout == "gray" else planes, layout
    )


def frames_of(stream: VideoStream, packets: Iterable[Any]) -> list[Frame]:
    """The frames of PyAV's `packets`, of which the first is a keyframe."""
    groups: list[PacketGroup] = []
    for packet in packets:
        if packet.is_keyframe:
            groups.append(PacketGroup(stream, []))
        groups[-1].packets.append(bytes(packet))
    return [frame for group in groups for frame in group.frames()]
