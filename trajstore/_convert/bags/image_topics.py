"""Topics whose messages are pictures: raw pixels, JPEG and PNG files, and compressed depth."""

import base64
import re
import struct
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from trajstore._arrays import Array, Ints
from trajstore._columns import images, stills
from trajstore._columns.malformed import MalformedError
from trajstore._columns.schema import Column
from trajstore._columns.values import StoredValues
from trajstore._convert.bags.messages import Decoded, boxed
from trajstore._convert.bags.topics import ColumnConverter, ColumnValues, Topic
from trajstore._display import format_names, keyword
from trajstore.errors import SchemaError

_COLOURS = re.compile(r"(mono|rgba?|bgra?|bayer_[rgb]{4})(8|16)")
_MATRIX = re.compile(r"(8|16|32|64)([usf])c([0-9]*)")  # OpenCV's types, such as 16UC1.
_PACKED_YUV = ("yuv422", "uyvy", "yuv422_yuy2", "yuyv")
_DEPTH_HEADER = struct.Struct("<iff")  # An enum, and the two numbers that quantised the depth.


class _Picture(NamedTuple):
    """One message's frame, before any work is spent on it."""

    column: Column
    load: Callable[[], bytes | Array]
    """Gives a file, or the pixels."""
    nbytes: int


class Camera(Topic):
    """A topic that is one column of frames."""

    is_camera = True

    def __init__(self, name: str, type_name: str) -> None:
        super().__init__(name, type_name)
        self._found: dict[int, set[Column]] = {}
        """The kinds of frame in each file."""

    def decide(self, recordings: Sequence[Sequence[int]], keeps_stamps: bool) -> None:
        found = {x for files in recordings for file in files for x in self._found.get(file, ())}
        if len(found) > 1:
            raise SchemaError(
                f"the frames of {self.name} are not all alike: it has "
                f"{format_names(sorted(map(str, found)))}. Import the recordings apart, or leave "
                f"it out with {keyword('exclude', self.name)}"
            )
        self.columns = {"": found.pop()} if found else {}


class Pictures(Camera):
    def learn(self, decoded: Decoded, times: Ints, file: int) -> None:
        self._found.setdefault(file, set()).update(x.column for _, x in self._pictures(decoded))

    def column_values(self, decoded: Decoded) -> Iterator[ColumnValues]:
        if found := dict(self._pictures(decoded)):
            yield ColumnValues("", np.array(list(found)), boxed(list(found.values())))

    def converter(self, key: str, name: str) -> ColumnConverter:
        return _Loader(name, self.columns[key])

    def _pictures(self, decoded: Decoded) -> Iterator[tuple[int, _Picture]]:
        for row, fields in decoded.each():
            try:
                yield row, _compressed(fields) if "format" in fields else self._raw(fields)
            except MalformedError as error:
                decoded.unusable[row] = str(error)

    def _raw(self, fields: dict[str, Any]) -> _Picture:
        encoding, data = fields["encoding"].lower(), payload(fields)
        height, width = int(fields["height"]), int(fields["width"])
        dtype, channels = _pixel_type(encoding)
        row_bytes = width * channels * dtype.itemsize
        step = int(fields["step"])
        if height and step * height != len(data) == row_bytes * height:
            step = row_bytes  # Some drivers state no step, or one in pixels.
        if not height or not width or step < row_bytes or len(data) < step * height:
            raise MalformedError("they have fewer bytes than their pixels need")
        if encoding in _PACKED_YUV or encoding.startswith("bayer"):
            note = f"{self.name} keeps its values as {encoding}: making RGB would change them."
            self.notes += [note] * (note not in self.notes)
        stored = dtype.newbyteorder(">" if fields.get("is_bigendian") else "<")
        pixels = data[: step * height].reshape(height, step)[:, :row_bytes].view(stored)
        shape = (height, width, channels) if channels > 1 else (height, width)
        pixels = pixels.reshape(shape)

        def load() -> Array:
            is_bgr = encoding.startswith("bgr")
            ordered = pixels.take([2, 1, 0, 3][:channels], axis=2) if is_bgr else pixels
            return np.ascontiguousarray(ordered, dtype)

        fits_png = channels <= {"uint8": 4, "uint16": 4, "float32": 1}.get(dtype.name, 0)
        return _Picture(
            Column("image" if fits_png else "tensor", dtype.name, shape), load, len(data)
        )


def payload(fields: dict[str, Any]) -> Array:
    """The bytes of a message's field `data`, which JSON has in base 64."""
    data = fields.get("data", "")
    if not isinstance(data, str):
        return np.asarray(data).astype(np.uint8, copy=False)
    try:
        return np.frombuffer(base64.b64decode(data, validate=True), np.uint8)
    except ValueError:
        raise MalformedError("their data is not valid base 64") from None


def _pixel_type(encoding: str) -> tuple[np.dtype[Any], int]:
    """The dtype and the number of channels of an encoding of `sensor_msgs/Image`."""
    if match := _COLOURS.fullmatch(encoding):
        is_colour = match[1].startswith(("rgb", "bgr"))
        return np.dtype(f"uint{match[2]}"), len(match[1]) if is_colour else 1
    if encoding in _PACKED_YUV:
        return np.dtype(np.uint8), 2
    if (match := _MATRIX.fullmatch(encoding)) and not encoding.startswith("8f"):
        family = {"u": "uint", "s": "int", "f": "float"}[match[2]]
        return np.dtype(family + match[1]), max(int(match[3] or 1), 1)
    raise MalformedError(f"their pixels have the unknown encoding {encoding!r}")


def _compressed(fields: dict[str, Any]) -> _Picture:
    described, file = fields["format"].lower(), payload(fields).tobytes()
    header = b""
    if "compresseddepth" in described and not stills.is_file(file):
        header, file = file[: _DEPTH_HEADER.size], file[_DEPTH_HEADER.size :]
    if not stills.is_file(file):
        raise MalformedError(f"they are neither JPEG nor PNG files, but {fields['format']!r}")
    try:
        column = stills.column_of(file)
    except ValueError:
        raise MalformedError("their files are cut short or damaged") from None
    if header and described.startswith("32f"):
        depth = Column("image", "float32", column.shape)
        return _Picture(depth, partial(_metres, column, file, header), depth._row_bytes)
    # image_transport names the order of the channels that it gave to OpenCV, which expects BGR.
    is_swapped = "compressed rgb" in described and column.shape[2:] == (3,)
    return _Picture(replace(column, bgr=is_swapped), lambda: file, len(file))


def _metres(column: Column, file: bytes, header: bytes) -> Array:
    """Depth from the inverse depth that `compressed_depth_image_transport` keeps. 0 means none."""
    _, scale, offset = _DEPTH_HEADER.unpack(header)
    inverse = images.decode_all(column, boxed([file]))[0].astype(np.float32)
    with np.errstate(all="ignore"):
        return np.where(inverse > 0, np.float32(scale) / (inverse - np.float32(offset)), np.nan)


class _Loader(ColumnConverter):
    def __call__(self, times: Ints, values: Array) -> tuple[Ints, StoredValues]:
        frames = [picture.load() for picture in values[: len(times)]]
        if self.column.kind == "tensor":
            stacked = np.array(frames, self.column.dtype).reshape(-1, *self.column.shape)
            return times, StoredValues(self.column, stacked)
        cells = [x if isinstance(x, bytes) else x.reshape(-1).view(np.uint8) for x in frames]
        return times, StoredValues(self.column, boxed(cells))
