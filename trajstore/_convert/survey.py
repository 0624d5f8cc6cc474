"""One pass over a video's packets, which tells whether a store can keep them as they are."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from trajstore._columns.video import DECODERS, MAX_SIDE, VideoStream

MAX_KEPT_GROUP = 32
"""A random frame costs half a group, so longer ones are worth encoding once more."""

_IDR = 5
_EMPTY_FRAME_BYTES = 8  # MPEG-4 can say "no frame here" in a packet as small as that.


class Survey:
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
        seen = [(x.pts, not x.is_discard, x.is_keyframe, self._is_plain(x)) for x in packets]
        stamps, is_shown, is_keyframe, is_plain = np.array(seen, np.int64).reshape(-1, 4).T
        self.stamps, self.is_shown = stamps, is_shown > 0
        """Of each packet, in the file's order."""
        self.keyframes = np.flatnonzero(is_keyframe)
        self.obstacle = self._obstacle(bool(context.has_b_frames), bool(is_plain.all()))

    def _obstacle(self, may_reorder: bool, are_plain: bool) -> str | None:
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

    def _is_plain(self, packet: Any) -> bool:
        """Whether it gives one frame and, if it is marked as a keyframe, needs no earlier one."""
        if self.stream.codec == "mpeg4":
            return bool(packet.size > _EMPTY_FRAME_BYTES)
        if self.stream.codec == "h264" and packet.is_keyframe:
            # Containers also mark frames from which a decoder only recovers by and by.
            return _IDR in _unit_types(self.stream.setup, bytes(packet))
        return True


def _unit_types(setup: bytes, packet: bytes) -> Iterator[int]:
    """Of an H.264 packet's units, which follow either their sizes or start codes."""
    if setup[:1] != b"\x01":
        yield from (unit[0] & 31 for unit in packet.split(b"\0\0\1")[1:] if unit)
        return
    width, at = (setup[4] & 3) + 1, 0
    while at + width < len(packet):
        yield packet[at + width] & 31
        at += width + int.from_bytes(packet[at : at + width])
