"""Frames of video files, through PyAV: as their packets where those can be kept, else decoded."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, dropwhile, islice
from typing import Any

import numpy as np

from trajstore._arrays import Array, Floats, Ints
from trajstore._columns import images
from trajstore._columns.codecs import Config
from trajstore._columns.schema import Column
from trajstore._columns.values import StoredValues
from trajstore._columns.video import frames_of
from trajstore._convert.reader import check_size, reading
from trajstore._convert.survey import Survey
from trajstore._storage.location import Location
from trajstore.errors import SchemaError, needs_extra

_BLOCK_BYTES = 128 << 20
# Others, such as playlists, can make FFmpeg open files and URLs that the user never named.
_CONTAINERS = "mov,mp4,matroska,webm,avi"


class VideoFile:
    """An open video. `times` are those of its frames, in seconds from the first."""

    def __init__(self, place: Location, is_depth: bool = False) -> None:
        av = _library()
        self.place = place
        with reading(place):
            self._file = place.open()
            try:
                self._container = av.open(self._file, options={"format_whitelist": _CONTAINERS})
                self._stream = stream = self._container.streams.video[0]
                self._survey = survey = Survey(stream, self._packets())
                if (count := len(survey.stamps)) < stream.frames or not count:
                    raise ValueError(f"it is cut short: {count} of {stream.frames} frames")
            except BaseException:
                self._file.close()
                raise
            self._stamps = np.sort(survey.stamps[survey.is_shown])
            self.times: Floats = (self._stamps - self._stamps[0]) * float(stream.time_base)
        self.obstacle = "they hold depth" if is_depth else survey.obstacle
        """Why its packets cannot be kept, if they cannot."""
        codec = stream.codec_context
        codec.thread_type = "AUTO"
        self._converter = av.video.reformatter.VideoReformatter()
        self._format, size = "rgb24", (codec.height, codec.width)
        self.column = Column("image", "uint8", (*size, 3))
        if is_depth and (bits := codec.format.components[0].bits) > 8:
            self._format, self.column = f"gray{bits}le", Column("image", "uint16", (*size, 1))

    def close(self) -> None:
        self._container.close()
        self._file.close()

    def _packets(self) -> Iterator[Any]:
        return (x for x in self._container.demux(self._stream) if x.size and not x.is_corrupt)

    def cells(self, numbers: Ints) -> Array:
        """The frames with these numbers, which must not fall, as packets."""
        stamps, keyframes = self._survey.stamps, self._survey.keyframes
        wanted = stamps.searchsorted(self._stamps[numbers])
        first = keyframes[keyframes.searchsorted(wanted[0], "right") - 1]
        self._container.seek(int(stamps[first]), stream=self._stream)
        following = dropwhile(lambda packet: packet.pts < stamps[first], self._packets())
        packets = list(islice(following, wanted[-1] + 1 - first))
        if [packet.pts for packet in packets] != stamps[first : wanted[-1] + 1].tolist():
            raise ValueError("its index does not lead to its packets")
        frames = frames_of(self._survey.stream, packets)
        return np.fromiter((frames[at] for at in wanted - first), object, len(wanted))

    def frames(self, numbers: Ints) -> Iterator[Array]:
        """The frames with these numbers, which must not fall."""
        wanted = self._stamps[numbers].tolist()
        decoded = self._from(wanted[0])
        frame = next(decoded, None)
        for stamp in wanted:
            while frame is not None and frame.pts < stamp:
                frame = next(decoded, None)
            if frame is None or frame.pts != stamp or frame.is_corrupt:
                raise ValueError(f"its frame at {float(stamp * self._stream.time_base)} s is lost")
            pixels = self._converter.reformat(frame, format=self._format).to_ndarray()
            yield pixels.reshape(self.column.shape)

    def _from(self, stamp: int) -> Iterator[Any]:
        """Frames from `stamp` or before. With open groups of pictures, a seek can land too late."""
        back = 0
        while True:
            self._container.seek(stamp - back, stream=self._stream)
            decoded = self._container.decode(self._stream)
            first = next(decoded, None)
            if (first is not None and first.pts <= stamp) or stamp - back < self._stamps[0]:
                return chain([first], decoded)
            back = 2 * back + int(1 / self._stream.time_base)


def frame_count(place: Location) -> int:
    """As its header gives it, or 0."""
    options = {"format_whitelist": _CONTAINERS}
    with reading(place), place.open() as file, _library().open(file, options=options) as container:
        return int(container.streams.video[0].frames)


def _library() -> Any:
    with needs_extra("formats"):
        import av
    return av


@dataclass(frozen=True)
class Clip:
    """The frames of one episode, yet to be decoded."""

    video: VideoFile
    numbers: Ints

    def kept(self) -> StoredValues:
        """As the source's own packets."""
        with reading(self.video.place):
            return StoredValues(self.video.column, self.video.cells(self.numbers))

    def load(self, name: str, config: Config | None) -> Array | StoredValues:
        """As pixels or, if `config` is one for images, encoded: then a few are raw at a time."""
        column, frames = self.video.column, self.video.frames(self.numbers)
        row = np.dtype((column._array_dtype, column.shape))
        if not config or not images.is_codec(config):
            check_size(self.video.place, (len(self.numbers), *column.shape), column.dtype)
            with reading(self.video.place):
                return np.fromiter(frames, row, len(self.numbers))
        try:
            images.check_column(column, config)
        except ValueError as error:
            raise SchemaError(f"column {name!r} {error}") from None
        group = config.get("keyframe_interval", 1)
        files, count = [], group * max(1, _BLOCK_BYTES // (group * row.itemsize))
        with reading(self.video.place):
            while block := list(islice(frames, count)):
                files.append(
                    images.encoded(column, config, images.pixel_cells(column, np.stack(block)))
                )
        return StoredValues(column, np.concatenate(files))
