"""Reads video files with PyAV: as packets where a store can keep those, or else as pixels."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, dropwhile
from typing import Any, NamedTuple

import numpy as np

from trajstore._arrays import Array, Floats, Ints
from trajstore._columns import images
from trajstore._columns.codec_table import codec_of
from trajstore._columns.codecs import Config
from trajstore._columns.pyav import Converter, import_av
from trajstore._columns.schema import Column
from trajstore._columns.values import StoredValues
from trajstore._columns.video import DECODERS, MAX_SIDE, VideoStream, frames_of
from trajstore._convert import h264
from trajstore._convert.reader import check_size, read_errors
from trajstore._storage.location import Location
from trajstore.errors import SchemaError

_BLOCK_BYTES = 32 << 20
# Other containers, such as playlists, can make FFmpeg open files that the user never named.
_CONTAINERS = "mov,mp4,matroska,webm,avi"

MAX_KEPT_GROUP = 32
"""The most frames between keyframes in a copied video. A random read decodes half as many."""

_EMPTY_FRAME_BYTES = 8  # MPEG-4 can say "no frame here" in a packet as small as that.


class VideoFile:
    """An open video. `times` are those of its frames, in seconds from the first."""

    def __init__(self, location: Location, is_depth: bool = False) -> None:
        import_av("formats")
        self.location = location
        with _video_errors(location):
            self._file = location.open()
            try:
                self._container = _open(self._file)
                self._stream = stream = self._container.streams.video[0]
                if stream.codec_context is None or not stream.time_base:
                    raise ValueError("its video has no known codec, or no unit of time")
                # Frames are turned as players and torchcodec turn them, so an export needs no flag.
                # LeRobot reads depth with PyAV alone, which ignores the rotation flag.
                self._turns = 0 if is_depth else _quarter_turns(location)
                self._index = index = PacketIndex(stream, self._packets())
                if (count := len(index.stamps)) < stream.frames or not count:
                    raise ValueError(f"it is cut short: {count} of {stream.frames} frames")
            except BaseException:
                self._file.close()
                raise
            self._stamps = np.sort(index.stamps[index.is_shown])
            self.times: Floats = (self._stamps - self._stamps[0]) * float(stream.time_base)
        self.why_not_copyable = "they hold depth" if is_depth else index.why_not_copyable
        """Why a store cannot keep the packets, or None if it can."""
        if self._turns:
            self.why_not_copyable = f"their rotation flag turns them by {90 * self._turns} degrees"
        codec = stream.codec_context
        codec.thread_type = "AUTO"
        self._converter, self._format = Converter(), "rgb24"
        size = (codec.width, codec.height) if self._turns % 2 else (codec.height, codec.width)
        self.column = Column("image", "uint8", (*size, 3))
        if is_depth and codec.format and (bits := codec.format.components[0].bits) > 8:
            self._format, self.column = f"gray{bits}le", Column("image", "uint16", (*size, 1))

    @cached_property
    def extent(self) -> "Extent":
        """The length of the video. Its last frame is taken to last as long as most do."""
        period = float(np.median(np.diff(self.times))) if len(self.times) > 1 else 0.0
        return Extent(len(self.times), float(self.times[-1]) + period)

    def close(self) -> None:
        self._container.close()
        self._file.close()

    def _packets(self) -> Iterator[Any]:
        for packet in self._container.demux(self._stream):
            if packet.size and not packet.is_corrupt:
                if packet.pts is None:
                    raise ValueError("a packet of it has no time")
                yield packet

    def cells(self, numbers: Ints) -> Array:
        """The frames with these ascending `numbers`, as packets."""
        stamps, keyframes = self._index.stamps, self._index.keyframes
        wanted = stamps.searchsorted(self._stamps[numbers])
        first = keyframes[keyframes.searchsorted(wanted[0], "right") - 1]
        self._container.seek(int(stamps[first]), stream=self._stream)
        following = dropwhile(lambda packet: packet.pts < stamps[first], self._packets())

        def packets() -> Iterator[Any]:
            for stamp in stamps[first : wanted[-1] + 1].tolist():
                if (packet := next(following, None)) is None or packet.pts != stamp:
                    raise ValueError("its index does not lead to its packets")
                yield packet

        frames = frames_of(self._index.stream, packets())
        return np.fromiter((frames[at] for at in wanted - first), object, len(wanted))

    def frames(self, numbers: Ints) -> Iterator[Array]:
        """The frames with these ascending `numbers`, as upright pixels."""
        wanted = self._stamps[numbers].tolist()
        decoded = self._decode_from(wanted[0])
        frame = next(decoded, None)
        for stamp in wanted:
            while frame is not None and frame.pts < stamp:
                frame = next(decoded, None)
            if frame is None or frame.pts != stamp:
                raise ValueError(f"its frame at {float(stamp * self._stream.time_base)} s is lost")
            pixels = self._converter.from_video(frame, self._format).to_ndarray()
            yield np.rot90(pixels, self._turns).reshape(self.column.shape)

    def _decode_from(self, stamp: int) -> Iterator[Any]:
        """Decode from `stamp` or earlier. With open GOPs a seek can land late, so it backs off."""
        back = 0
        while True:
            self._container.seek(stamp - back, stream=self._stream)
            decoded = self._intact_frames()
            first = next(decoded, None)
            if (first is not None and first.pts <= stamp) or stamp - back < self._stamps[0]:
                return chain([first], decoded)
            back = 2 * back + int(1 / self._stream.time_base)

    def _intact_frames(self) -> Iterator[Any]:
        """The next frames. FFmpeg conceals damage, which then lasts until the next keyframe."""
        is_damaged = False
        for frame in self._container.decode(self._stream):
            is_damaged = frame.is_corrupt or (is_damaged and not frame.key_frame)
            if not is_damaged and frame.pts is not None:
                yield frame


@contextmanager
def _video_errors(location: Location) -> Iterator[None]:
    """As `read_errors`. FFmpeg reports damage with any errno, such as that of a denied access."""
    with read_errors(location):
        try:
            yield
        except import_av("formats").FFmpegError as error:
            if isinstance(error, MemoryError):
                raise
            raise ValueError(error.strerror) from error


class Extent(NamedTuple):
    """How long a video is."""

    frames: int
    seconds: float


def declared_extent(location: Location) -> Extent:
    """The length that a video's header declares. What it does not declare is 0."""
    with _video_errors(location), location.open() as file, _open(file) as container:
        stream = container.streams.video[0]
        return Extent(int(stream.frames), float((stream.duration or 0) * (stream.time_base or 0)))


def _open(file: Any) -> Any:
    return import_av("formats").open(file, options={"format_whitelist": _CONTAINERS})


def _quarter_turns(location: Location) -> int:
    """How often a video's rotation flag says to turn its frames by 90 degrees, anticlockwise.

    PyAV shows the flag only on a decoded frame, so this decodes the first keyframe that is sound.
    """
    with location.open() as file, _open(file) as container:
        stream = container.streams.video[0]
        codec = stream.codec_context
        codec.thread_count = 1
        for packet in container.demux(stream):
            if packet.is_keyframe:
                with suppress(import_av().FFmpegError):  # Reading its episode will report it.
                    for frame in codec.decode(packet) + codec.decode(None):
                        return int(round(frame.rotation / 90) % 4)
                codec.flush_buffers()
    return 0


@dataclass(frozen=True)
class Clip:
    """The frames of one episode, yet to be decoded."""

    video: VideoFile
    numbers: Ints

    def load_packets(self, *, check: bool) -> StoredValues:
        """The frames as the source's own packets. With `check`, it raises unless all decode."""
        with _video_errors(self.video.location):
            frames = StoredValues(self.video.column, self.video.cells(self.numbers))
            if check:
                check_frames(frames)
        return frames

    def load(self, name: str, config: Config | None) -> Array | StoredValues:
        """The frames as pixels or, if `config` is an image codec's, encoded block by block."""
        column, frames = self.video.column, self.video.frames(self.numbers)
        row = np.dtype((column._array_dtype, column.shape))
        if not config or not images.is_codec(config):
            check_size(self.video.location, (len(self.numbers), *column.shape), column.dtype)
            with _video_errors(self.video.location):
                return np.fromiter(frames, row, len(self.numbers))
        try:
            codec_of(config).check_column(column)
        except ValueError as error:
            raise SchemaError(f"column {name!r} {error}") from None
        group = config.get("keyframe_interval", 1)
        files, count = [], group * max(1, _BLOCK_BYTES // (group * row.itemsize))
        for first in range(0, len(self.numbers), count):
            with _video_errors(self.video.location):
                block = np.fromiter(frames, row, min(count, len(self.numbers) - first))
            files.append(images.encode(column, codec_of(config), images.pixel_cells(column, block)))
            del block
        return StoredValues(column, np.concatenate(files))


def check_frames(frames: StoredValues) -> None:
    """Decode files or packets as a read would, on threads. Raises if any is damaged."""
    images.check_decodes(frames.column, frames.rows)


class PacketIndex:
    """The times and keyframes of a video's packets, and whether a store can copy them."""

    def __init__(self, stream: Any, packets: Iterable[Any]) -> None:
        context = stream.codec_context
        self.stream = VideoStream(
            codec=context.codec.canonical_name,
            setup=bytes(context.extradata or b""),
            height=context.height,
            width=context.width,
            color_range=int(context.color_range),
            colorspace=int(context.colorspace),
        )
        self._allows_reordering = bool(context.has_b_frames)
        seen = [
            (x.pts, not x.is_discard, x.is_keyframe, self._is_independent(x), self._may_reorder(x))
            for x in packets
        ]
        table = np.array(seen, np.int64).reshape(-1, 5)
        stamps, is_shown, is_keyframe, is_plain, may_reorder = table.T
        self.stamps, self.is_shown = stamps, is_shown > 0
        """For each packet in the file's order, its time and whether its frame is shown."""
        self.keyframes = np.flatnonzero(is_keyframe)
        self.why_not_copyable = self._why_not_copyable(
            bool(may_reorder.any()), bool(is_plain.all())
        )

    def _why_not_copyable(self, may_reorder: bool, are_plain: bool) -> str | None:
        if self.stream.codec not in DECODERS:
            return f"their codec is {self.stream.codec}"
        if max(self.stream.height, self.stream.width) > MAX_SIDE:
            return f"they are over {MAX_SIDE:,} pixels a side"
        if may_reorder or (np.diff(self.stamps) <= 0).any():
            return "their frames are reordered"
        if not are_plain or 0 not in self.keyframes[:1]:
            return "they cannot be decoded from each keyframe alone"
        longest = np.diff(self.keyframes, append=len(self.stamps)).max()
        return f"their keyframes are {longest} apart" if longest > MAX_KEPT_GROUP else None

    def _is_independent(self, packet: Any) -> bool:
        """Whether a packet gives one frame and, if it is a keyframe, needs no earlier packet."""
        if self.stream.codec == "mpeg4":
            return bool(packet.size > _EMPTY_FRAME_BYTES)
        if self.stream.codec == "h264" and packet.is_keyframe:
            # Containers also mark frames from which a decoder only recovers gradually.
            return any(map(h264.is_idr, h264.unit_heads(self.stream.setup, bytes(packet))))
        return True

    def _may_reorder(self, packet: Any) -> bool:
        """Whether a packet's frame may be shown before an earlier packet's, whatever its time.

        x264 allows reordering in its header even if keyframes are too close for any B-frame, as
        in LeRobot's recordings. So for H.264 the packet itself is asked.
        """
        if not self._allows_reordering or self.stream.codec != "h264":
            return self._allows_reordering
        return any(map(h264.is_b_slice, h264.unit_heads(self.stream.setup, bytes(packet))))
