"""The JPEG and PNG codecs, and the checking and decoding of single files."""

import io
import struct
from abc import abstractmethod
from collections.abc import Collection, Iterable
from contextlib import suppress
from functools import cache
from typing import Any, ClassVar

import numpy as np

from trajstore._arrays import Array
from trajstore._columns.codecs import ImageCodec
from trajstore._columns.malformed import MalformedError
from trajstore._columns.schema import Column
from trajstore.errors import needs_extra

_JPEG, _PNG = b"\xff\xd8\xff", b"\x89PNG\r\n\x1a\n"
_PNG_CHANNELS = {0: 1, 2: 3, 4: 2, 6: 4}  # By colour type. Type 3 has a palette.
_FRAME_MARKERS = set(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}


def is_file(data: bytes) -> bool:
    return data.startswith((_JPEG, _PNG))


def format_of(file: bytes) -> str:
    return "jpeg" if file.startswith(_JPEG) else "png"


class FileCodec(ImageCodec):
    """Encodes each frame by itself, as a file."""

    _CHANNELS: ClassVar[dict[str, tuple[int, ...]]]
    """For each dtype that it takes, the possible numbers of channels."""
    _CHANNELS_IN_WORDS: ClassVar[str]

    def check_column(self, column: Column) -> None:
        shape = column.shape
        channels = shape[2] if len(shape) == 3 else 1
        is_picture = len(shape) in (2, 3) and 0 not in shape
        if not is_picture or channels not in self._CHANNELS.get(str(column.dtype), ()):
            raise ValueError(
                f"holds {column.dtype}{list(shape)}, but {self.id.title()} takes frames [height, "
                f"width] or [height, width, channels] of {self._CHANNELS_IN_WORDS} channels"
            )

    def plan_runs(self, tasks: list[list[int]], firsts: Collection[int]) -> list[list[list[int]]]:
        return [[task] for task in tasks]

    def encode(self, column: Column, groups: Iterable[Iterable[Array]]) -> list[Any]:
        return [self.encode_frame(column, pixels) for group in groups for pixels in group]

    def encode_frame(self, column: Column, pixels: Array) -> bytes:
        dtype, shape = _file_layout(column)
        frame = pixels.reshape(-1).view(dtype).reshape(shape)
        if column.bgr:
            frame = np.ascontiguousarray(frame[..., ::-1])
        return bytes(self._compress(frame))

    @abstractmethod
    def _compress(self, frame: Array) -> Any: ...


class JpegCodec(FileCodec):
    id = "jpeg"
    _CHANNELS: ClassVar = {"uint8": (1, 3)}
    _CHANNELS_IN_WORDS = "uint8 with 1 or 3"

    def keeps(self, cell: Any) -> bool:
        return isinstance(cell, bytes) and cell.startswith(_JPEG)

    def _compress(self, frame: Array) -> Any:
        return _imagecodecs().jpeg8_encode(frame, level=self.config["quality"])


class PngCodec(FileCodec):
    id = "png"
    _CHANNELS: ClassVar = {"uint8": (1, 2, 3, 4), "uint16": (1, 2, 3, 4), "float32": (1,)}
    _CHANNELS_IN_WORDS = "uint8 or uint16 with 1 to 4"

    def keeps(self, cell: Any) -> bool:
        """A JPEG file is kept too, since it would only grow as a PNG."""
        return isinstance(cell, bytes)

    def _compress(self, frame: Array) -> Any:
        return _imagecodecs().png_encode(frame)


class CameraPngCodec(PngCodec):
    """For the pixels of a real camera, and no other cells.

    A sensor's noise leaves no repeats to find. Not searching for them is several times as fast.
    """

    def keeps(self, cell: Any) -> bool:
        return not isinstance(cell, np.ndarray)

    def _compress(self, frame: Array) -> Any:
        library = _imagecodecs()
        options = {"filter": library.PNG.FILTER.PAETH, "strategy": library.PNG.STRATEGY.RLE}
        return library.png_encode(frame, level=1, **options)


def column_of(file: bytes) -> Column:
    """The image column whose frames have the dtype and shape of `file`."""
    return Column._validated("image", *_read_header(file), False)


def _read_header(file: bytes) -> tuple[str, tuple[int, ...]]:
    """The dtype and shape that a file declares. Raises if the file is cut short."""
    if not is_file(file):
        raise MalformedError("has a frame that is neither a JPEG nor a PNG file")
    try:
        if file.startswith(_JPEG):
            (height, width, channels), dtype = _jpeg_shape(file), "uint8"
        else:
            width, height, bits, colour = struct.unpack_from(">IIBB", file, 16)
            channels = _PNG_CHANNELS.get(colour, 3)
            if colour in (0, 2, 3) and b"tRNS" in file[: file.find(b"IDAT")]:
                channels += 1
            dtype = "uint16" if bits == 16 else "uint8"
            file.rindex(b"IEND", -12)
    except (ValueError, IndexError, struct.error):
        raise MalformedError("has a JPEG or PNG frame that is cut short or damaged") from None
    return dtype, (height, width) if channels == 1 else (height, width, channels)


def _jpeg_shape(file: bytes) -> tuple[int, int, int]:
    at = file.index(b"\xff", 2)
    while file[at + 1] not in _FRAME_MARKERS:
        is_filler = file[at + 1] == 0xFF
        at += 1 if is_filler else 2 + int.from_bytes(file[at + 2 : at + 4])
        at = file.index(b"\xff", at)
    file.rindex(b"\xff\xd9", at)  # A decoder would paint what is missing grey.
    return struct.unpack_from(">HHB", file, at + 5)


def check_file(column: Column, file: bytes) -> None:
    """Raise unless `file` is a whole frame of `column`."""
    found, wanted = _read_header(file), _file_layout(column)
    if found == wanted:
        return
    is_grey_as_colour = file.startswith(_JPEG) and wanted == (found[0], (*found[1], 3))
    if not is_grey_as_colour:
        raise MalformedError(
            f"holds {column.dtype}{list(column.shape)}, but has a frame of "
            f"{found[0]}{list(found[1])}"
        )


def _file_layout(column: Column) -> tuple[str, tuple[int, ...]]:
    """The dtype and shape of the column's files. A float32's four bytes are stored as RGBA."""
    if column.dtype == "float32" and column.shape[2:] in ((), (1,)):
        return "uint8", (*column.shape[:2], 4)
    return str(column.dtype), column.shape[:2] if column.shape[2:] == (1,) else column.shape


def decode(column: Column, file: bytes, frame: Array) -> None:
    """Decode `file` into a contiguous `frame`, scaling it to fit. This releases the GIL."""
    if frame.shape == column.shape:
        _decode_full_size(column, file, frame)
        return
    if file.startswith(_JPEG):
        # If Pillow refuses the file, the full decoder has the last word on whether it is damaged.
        with suppress(OSError):
            _decode_scaled_jpeg(column, file, frame)
            return
    whole = np.empty(column.shape, frame.dtype)
    _decode_full_size(column, file, whole)
    scale(whole, frame)


def _decode_full_size(column: Column, file: bytes, frame: Array) -> None:
    library, (dtype, shape) = _imagecodecs(), _file_layout(column)
    out = frame.reshape(-1).view(dtype).reshape(shape)
    try:
        if file.startswith(_JPEG):
            spaces = library.JPEG8.CS
            colours = spaces.EXT_BGR if column.bgr else spaces.RGB
            space = spaces.GRAYSCALE if len(shape) == 2 else colours
            result = library.jpeg8_decode(file, outcolorspace=space, out=out)
        else:
            result = library.png_decode(file, out=out)
            if column.bgr:
                out[:] = out[..., ::-1].copy()
    except UnicodeDecodeError as error:  # imagecodecs garbles some of libpng's refusals.
        raise MalformedError("a frame cannot be decoded") from error
    except (library.Jpeg8Error, library.PngError) as error:
        raise MalformedError(f"a frame cannot be decoded: {error}") from error
    except ValueError:
        check_file(column, file)  # The file is to blame only if it does not fit `out`.
        raise
    if result.nbytes != out.nbytes or result.shape[:2] != shape[:2]:
        raise MalformedError(f"a frame has the shape {result.shape}, not {shape}")


def _decode_scaled_jpeg(column: Column, file: bytes, frame: Array) -> None:
    """Faster than decoding and then scaling, since libjpeg can skip the finest detail."""
    check_file(column, file)
    pillow, size = _pillow(), frame.shape[1::-1]
    mode = "RGB" if column.shape[2:] == (3,) else "L"
    with pillow.open(io.BytesIO(file), formats=["JPEG"]) as picture:
        _, box = picture.draft(mode, size) or (None, None)
        scaled = picture.resize(size, pillow.Resampling.BILINEAR, box).convert(mode)
    pixels = np.asarray(scaled).reshape(frame.shape)
    frame[...] = pixels[..., ::-1] if column.bgr else pixels


def scale(whole: Array, frame: Array) -> None:
    """Scale uint8 bilinearly. Depth takes the nearest pixel, as blending would invent distances."""
    if whole.dtype != np.uint8:
        sides = zip(whole.shape[:2], frame.shape[:2], strict=True)
        nearest = [(2 * np.arange(new) + 1) * old // (2 * new) for old, new in sides]
        frame[...] = whole[np.ix_(*nearest)]
        return
    pillow, size = _pillow(), frame.shape[1::-1]
    whole, frame = np.atleast_3d(whole, frame)
    for channel in range(whole.shape[2]):  # Pillow would take a fourth channel for opacity.
        plane = pillow.fromarray(whole[..., channel])
        frame[..., channel] = plane.resize(size, pillow.Resampling.BILINEAR)


@cache
def _imagecodecs() -> Any:
    with needs_extra("images"):
        import imagecodecs
    return imagecodecs


@cache
def _pillow() -> Any:
    with needs_extra("images"):
        from PIL import Image
    return Image
