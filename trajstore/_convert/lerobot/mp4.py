"""An mp4 file at a constant rate, made of packets that are encoded already."""

import io
from fractions import Fraction
from pathlib import Path

from trajstore._columns.kinds import DamagedValueError
from trajstore._columns.video import DECODERS, Frame, PacketGroup, library


class Mp4:
    def __init__(self, path: Path, first: PacketGroup, rate: Fraction) -> None:
        self._av = av = library()
        self.stream, self.pixel_format = first.stream, _pixel_format(first)
        self.count = self.size = 0
        """The frames and bytes so far."""
        self._tick = 1 / rate
        self._since_keyframe: list[bytes] = []
        # Some codecs leave it to the container to say how colours are coded.
        self._container = av.open(str(path.absolute()), "w", "mp4", {"movflags": "write_colr"})
        # PyAV starts an encoder for a new stream, which would put in its own set-up bytes. It
        # starts none for a copy of a stream.
        with av.open(io.BytesIO(), "w", "mp4") as unused:
            template = unused.add_stream(self.stream.codec, rate)
            self._track = self._container.add_stream_from_template(template, opaque=True)
        self._track.time_base = self._tick
        context = self._track.codec_context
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


def _pixel_format(group: PacketGroup) -> str:
    """Only a decoder can tell it, and a VP9 file must state it."""
    av = library()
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
