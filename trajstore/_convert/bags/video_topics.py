"""Topics whose messages are the packets of H.264 or H.265, in the form of Annex B."""

import re
from collections import deque
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from trajstore._arrays import Array, Ints
from trajstore._columns import images
from trajstore._columns.malformed import MalformedError
from trajstore._columns.pyav import Converter, import_av
from trajstore._columns.schema import Column
from trajstore._columns.values import StoredValues
from trajstore._columns.video import MAX_GROUP, MAX_SIDE, Frame, PacketGroup, VideoStream
from trajstore._convert import h264
from trajstore._convert.bags.image_topics import Camera, payload
from trajstore._convert.bags.messages import Decoded, boxed
from trajstore._convert.bags.topics import ColumnConverter, ColumnValues
from trajstore._convert.video_files import MAX_KEPT_GROUP
from trajstore._display import format_count, keyword
from trajstore.errors import CorruptionError, UnsupportedError

_START = b"\0\0\1"
_CODECS = {"h264": re.compile(r"[hx]\.?264|avc"), "hevc": re.compile(r"[hx]\.?265|hevc")}
_SLICES = {"h264": range(1, 6), "hevc": range(32)}
_KEY_SLICES = {"h264": range(5, 6), "hevc": range(16, 22)}
_PARAMETER_SETS = {"h264": range(7, 9), "hevc": range(32, 35)}
_H264_SEQUENCE = 7
_FFMPEG_8 = (62,)  # The version of its libavcodec.
_MAX_DELAY = 17  # The most packets that a decoder takes before it gives the frame of the first.


def codec_in(fields: dict[str, Any]) -> str | None:
    """The codec that a message names, in `format` or, as FFMPEGPacket does, in `encoding`."""
    named = str(fields.get("format", fields.get("encoding", ""))).lower()
    return next((codec for codec, pattern in _CODECS.items() if pattern.search(named)), None)


class _Packet(NamedTuple):
    data: bytes
    codec: str
    first_slice: bytes
    """The beginning of that unit. It is empty if the packet has no frame."""
    is_keyframe: bool
    parameters: dict[int, bytes]
    """Its parameter sets, by their type."""

    def follows_loss(self, losses: h264.LossDetector, parameters: dict[int, bytes]) -> bool:
        """Whether its frame needs a lost packet. In H.265, FFmpeg 8 gives no such frame."""
        sequence = parameters.get(_H264_SEQUENCE, b"").removeprefix(b"\0" + _START)
        return self.codec == "h264" and losses.follows_loss(sequence, self.first_slice)


def _packets(decoded: Decoded) -> Iterator[tuple[int, _Packet]]:
    for row, fields in decoded.each():
        data, codec = payload(fields).tobytes(), codec_in(fields)
        if codec is None or not data.startswith((_START, b"\0" + _START)):
            decoded.unusable[row] = "they are no packets of H.264 or H.265 with start codes"
            continue
        parameters: dict[int, bytes] = {}
        first_slice, kind = b"", -1
        at = data.find(_START) + len(_START)
        while at < len(data):
            kind = data[at] & 31 if codec == "h264" else data[at] >> 1 & 63
            if kind in _SLICES[codec]:
                first_slice = data[at : at + h264.HEAD_BYTES]
                break
            if (end := data.find(_START, at)) < 0:
                end = len(data)
            if kind in _PARAMETER_SETS[codec]:
                parameters[kind] = parameters.get(kind, b"") + b"\0" + _START + data[at:end]
            at = end + len(_START)
        yield row, _Packet(data, codec, first_slice, kind in _KEY_SLICES[codec], parameters)


def _setup(parameters: dict[int, bytes]) -> bytes:
    return b"".join(parameters[kind].rstrip(b"\0") for kind in sorted(parameters))


def _open_decoder(codec: str, setup: bytes) -> Any:
    context = import_av("bags").CodecContext.create(codec, "r")
    context.extradata = setup or None
    context.thread_count = 1
    context.options = {"max_pixels": str(MAX_SIDE**2)}
    return context


def _decode(context: Any, data: bytes | None) -> list[Any]:
    """The frames that a packet brings out. None brings out all that are left."""
    av, packet = import_av("bags"), None
    if data is not None:
        packet = av.Packet(len(data))  # With the padding that decoders read into.
        packet.update(data)
    try:
        return list(context.decode(packet))
    except av.FFmpegError as error:
        raise MalformedError(f"a packet cannot be decoded: {error}") from error


class Packets(Camera):
    """Its packets are kept if a store can decode them as they are. Otherwise they are decoded."""

    def __init__(self, name: str, type_name: str) -> None:
        super().__init__(name, type_name)
        self._streams: dict[bytes, VideoStream | None] = {}
        self._parameters: dict[int, bytes] = {}
        self._losses = h264.LossDetector()
        self._is_reordered = False
        self._longest_group = self._group = 0

    def learn(self, decoded: Decoded, times: Ints, file: int) -> Collection[int]:
        keyframes = []
        for row, packet in _packets(decoded):
            self._parameters |= packet.parameters
            if not packet.first_slice:
                decoded.unusable[row] = ""
                continue
            if packet.follows_loss(self._losses, self._parameters):
                decoded.unusable[row] = "they depend on a packet that the recording lacks"
                continue
            self._is_reordered |= packet.codec == "h264" and h264.is_b_slice(packet.first_slice)
            self._group = 1 if packet.is_keyframe else self._group + 1
            self._longest_group = max(self._longest_group, self._group)
            if packet.is_keyframe and (stream := self._probe(packet)):
                keyframes.append(row)
                column = Column("image", "uint8", (stream.height, stream.width, 3))
                self._found.setdefault(file, set()).add(column)
        return keyframes

    def _probe(self, keyframe: _Packet) -> VideoStream | None:
        """What decoding a keyframe shows of its stream. None if it cannot be decoded."""
        setup = _setup(self._parameters)
        if not self._streams.get(setup):
            context = _open_decoder(keyframe.codec, setup)
            try:
                [frame] = _decode(context, keyframe.data) + _decode(context, None)
            except ValueError:
                return None
            self._is_reordered |= keyframe.codec == "hevc" and bool(context.has_b_frames)
            colours = int(frame.color_range), int(frame.colorspace)
            size = frame.height, frame.width
            self._streams[setup] = VideoStream(keyframe.codec, setup, *size, *colours)
        return self._streams[setup]

    @property
    def _is_copied(self) -> bool:
        return not self._is_reordered and self._longest_group <= MAX_GROUP

    def decide(self, recordings: Sequence[Sequence[int]], keeps_stamps: bool) -> None:
        super().decide(recordings, keeps_stamps)
        apart = f"its keyframes are up to {self._longest_group:,} apart"
        if not self._is_copied:
            self.notes.append(
                f"{self.name} is decoded, and kept as PNG unless it is given an encoding, because "
                f"{'its frames are reordered' if self._is_reordered else apart}. That loses "
                "nothing, but is large."
            )
        elif self._longest_group > MAX_KEPT_GROUP:
            self.notes.append(f"{self.name} keeps its packets. Random reads are slow, as {apart}.")

    def check_gaps(self, count: int) -> None:
        is_hevc = any(stream and stream.codec == "hevc" for stream in self._streams.values())
        if count and is_hevc and import_av("bags").library_versions["libavcodec"] < _FFMPEG_8:
            raise UnsupportedError(
                f"{self.name} has {format_count(count, 'gap')} in its H.265, and this FFmpeg would "
                "make up the frames that follow a lost packet. Import it with PyAV 16 or newer, or "
                f"leave it out with {keyword('exclude', self.name)}"
            )

    def column_values(self, decoded: Decoded) -> Iterator[ColumnValues]:
        if found := dict(_packets(decoded)):
            yield ColumnValues("", np.array(list(found)), boxed(list(found.values())))

    def converter(self, key: str, name: str) -> ColumnConverter:
        kind = _PacketKeeper if self._is_copied else _Recoder
        return kind(name, self.columns[key], self._streams)


class _PacketReader(ColumnConverter):
    """Follows the parameter sets. At the start, and after a loss, it waits for a keyframe."""

    keeps_file_order = True

    def __init__(self, name: str, column: Column, streams: dict[bytes, VideoStream | None]) -> None:
        super().__init__(name, column)
        self._streams = streams
        self._parameters: dict[int, bytes] = {}
        self._stream: VideoStream | None = None
        self._losses = h264.LossDetector()

    def _gives_frame(self, packet: _Packet) -> bool:
        self._parameters |= packet.parameters
        if packet.is_keyframe:
            self._stream = self._streams.get(_setup(self._parameters)) or self._stream
        if not packet.first_slice or self._stream is None:
            return False
        return not packet.follows_loss(self._losses, self._parameters)

    def _damage(self, error: object) -> CorruptionError:
        return CorruptionError(
            f"the video of {self.name!r} is damaged: {error}. {keyword('exclude', self.name)} "
            "leaves it out"
        )


class _PacketKeeper(_PacketReader):
    _since_keyframe: Sequence[bytes] = ()

    def __call__(self, times: Ints, values: Array) -> tuple[Ints, StoredValues]:
        rows, frames, group = [], [], None
        for row, packet in enumerate(values[: len(times)]):
            if not self._gives_frame(packet):
                continue
            if packet.is_keyframe or group is None:
                earlier = [] if packet.is_keyframe else list(self._since_keyframe)
                group = PacketGroup(self._stream, earlier)  # type: ignore[arg-type]
                self._since_keyframe = group.packets
            rows.append(row)
            frames.append(Frame(group, len(group.packets)))
            group.packets.append(packet.data)
        try:
            images.check_decodes(self.column, boxed(frames))
        except MalformedError as error:
            raise self._damage(error) from None
        return times[rows], StoredValues(self.column, boxed(frames))

    def sizes(self, values: Array) -> Array:
        return np.array([len(packet.data) for packet in values])


class _Recoder(_PacketReader):
    """The n-th frame that is shown gets the n-th time, whichever packet brought it."""

    lookahead = _MAX_DELAY

    def __init__(self, name: str, column: Column, streams: dict[bytes, VideoStream | None]) -> None:
        super().__init__(name, column, streams)
        self._context: Any = None
        self._converter = Converter()
        self._fed: deque[bool] = deque()  # For each packet that was fed early: has it a frame?
        self._frames: deque[Any] = deque()

    def __call__(self, times: Ints, values: Array) -> tuple[Ints, StoredValues]:
        rows, cells = [], []
        later = iter(values[len(self._fed) :])
        try:
            for row in range(len(times)):
                while not self._fed or (self._fed[0] and not self._frames):
                    self._feed(next(later, None))
                if self._fed.popleft():
                    rows.append(row)
                    cells.append(self._pixels(self._frames.popleft()))
        except MalformedError as error:
            raise self._damage(error) from None
        return times[rows], StoredValues(self.column, boxed(cells))

    def _feed(self, packet: _Packet | None) -> None:
        if packet is None:
            self._drain()
            return
        self._fed.append(self._gives_frame(packet))
        if self._fed[-1] and self._stream:
            self._context = self._context or _open_decoder(self._stream.codec, self._stream.setup)
            self._frames += _decode(self._context, packet.data)
        elif packet.first_slice:  # The next keyframe may lie beyond the lookahead.
            self._drain()

    def _drain(self) -> None:
        """Take the frames that the decoder still holds, and close it."""
        if self._context is not None:
            self._frames += _decode(self._context, None)
            self._context = None
        if len(self._frames) < sum(self._fed):
            raise MalformedError("some of its packets give no frame")

    def _pixels(self, frame: Any) -> Array:
        if frame.is_corrupt or (frame.height, frame.width) != self.column.shape[:2]:
            raise MalformedError("a packet does not decode to a whole frame")
        pixels = self._converter.from_video(frame, "rgb24").to_ndarray()
        return np.ascontiguousarray(pixels).reshape(-1)

    def sizes(self, values: Array) -> Array:
        return np.full(len(values), self.column._row_bytes)
