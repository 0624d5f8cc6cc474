"""One frame as a JPEG or PNG file."""

import io
import struct
from functools import cache
from typing import Any

import numpy as np

from trajstore._arrays import Array
from trajstore._columns.codecs import Config
from trajstore._columns.schema import Column
from trajstore.errors import needs_extra

_JPEG, _PNG = b"\xff\xd8\xff", b"\x89PNG\r\n\x1a\n"
_PNG_CHANNELS = {0: 1, 2: 3, 4: 2, 6: 4}  # By colour type. Type 3 has a palette.
_FRAME_MARKERS = set(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}


def is_file(data: bytes) -> bool:
    return data.startswith((_JPEG, _PNG))


def format_of(file: bytes) -> str:
    return "jpeg" if file.startswith(_JPEG) else "png"


def check_column(column: Column, config: Config) -> None:
    """Raises unless the codec can hold the column's frames."""
    channels = column.shape[2] if len(column.shape) == 3 else 1
    is_jpeg = config["id"] == "jpeg"
    most = {"uint8": 4} if is_jpeg else {"uint8": 4, "uint16": 4, "float32": 1}
    fits = 0 < channels <= most.get(str(column.dtype), 0) and not (is_jpeg and channels % 2 == 0)
    if not fits or len(column.shape) not in (2, 3) or 0 in column.shape:
        takes = "uint8 with 1 or 3" if is_jpeg else "uint8 or uint16 with 1 to 4"
        raise ValueError(
            f"holds {column.dtype}{list(column.shape)}, but {config['id'].title()} takes frames "
            f"[height, width] or [height, width, channels] of {takes} channels"
        )


def column_of(file: bytes) -> Column:
    """The column for frames like this one."""
    return Column._checked("image", *_declared(file), False)


def _declared(file: bytes) -> tuple[str, tuple[int, ...]]:
    """The dtype and shape that a file declares. Raises unless it is there to its end."""
    try:
        if file.startswith(_JPEG):
            (height, width, channels), dtype = _jpeg_shape(file), "uint8"
        elif file.startswith(_PNG):
            width, height, bits, colour = struct.unpack_from(">IIBB", file, 16)
            channels = _PNG_CHANNELS.get(colour, 3)
            if colour in (0, 2, 3) and b"tRNS" in file[: file.find(b"IDAT")]:
                channels += 1
            dtype = "uint16" if bits == 16 else "uint8"
            file.rindex(b"IEND", -12)
        else:
            raise TypeError
    except TypeError:
        raise ValueError("has a frame that is neither a JPEG nor a PNG file") from None
    except (ValueError, IndexError, struct.error):
        raise ValueError("has a JPEG or PNG frame that is cut short or damaged") from None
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
    """Raises unless `file` is a whole frame of `column`."""
    found, wanted = _declared(file), _layout(column)
    if found == wanted:
        return
    is_grey_as_colour = file.startswith(_JPEG) and wanted == (found[0], (*found[1], 3))
    if not is_grey_as_colour:
        raise ValueError(
            f"holds {column.dtype}{list(column.shape)}, but has a frame of "
            f"{found[0]}{list(found[1])}"
        )


def _layout(column: Column) -> tuple[str, tuple[int, ...]]:
    """The dtype and shape that a file has. The four bytes of a float32 pose as RGBA."""
    if column.dtype == "float32":
        return "uint8", (*column.shape[:2], 4)
    return str(column.dtype), column.shape[:2] if column.shape[2:] == (1,) else column.shape


def encode(column: Column, config: Config, pixels: Array) -> bytes:
    dtype, shape = _layout(column)
    frame = pixels.reshape(-1).view(dtype).reshape(shape)
    frame = np.ascontiguousarray(frame[..., ::-1]) if column.bgr else frame
    if config["id"] == "jpeg":
        return bytes(_library().jpeg8_encode(frame, level=config["quality"]))
    return bytes(_library().png_encode(frame))


def decode(column: Column, file: bytes, frame: Array) -> None:
    """Decode into a contiguous `frame`, scaled to its size. The GIL is free meanwhile."""
    if frame.shape == column.shape:
        _decode_whole(column, file, frame)
    elif file.startswith(_JPEG):
        _decode_smaller(column, file, frame)
    else:
        whole = np.empty(column.shape, frame.dtype)
        _decode_whole(column, file, whole)
        _scale(whole, frame)


def _decode_whole(column: Column, file: bytes, frame: Array) -> None:
    library, (dtype, shape) = _library(), _layout(column)
    out = frame.reshape(-1).view(dtype).reshape(shape)
    if file.startswith(_JPEG):
        spaces = library.JPEG8.CS
        colours = spaces.EXT_BGR if column.bgr else spaces.RGB
        space = spaces.GRAYSCALE if len(shape) == 2 else colours
        result = library.jpeg8_decode(file, outcolorspace=space, out=out)
    else:
        result = library.png_decode(file, out=out)
        if column.bgr:
            out[:] = out[..., ::-1].copy()
    if result.nbytes != out.nbytes or result.shape[:2] != shape[:2]:
        raise ValueError(f"a frame has the shape {result.shape}, not {shape}")


def _decode_smaller(column: Column, file: bytes, frame: Array) -> None:
    """A JPEG decoder can leave out the finest detail, and so gives a half or a quarter for less."""
    check_file(column, file)
    pillow, size = _pillow(), frame.shape[1::-1]
    mode = "RGB" if column.shape[2:] == (3,) else "L"
    with pillow.open(io.BytesIO(file), formats=["JPEG"]) as picture:
        _, box = picture.draft(mode, size)
        scaled = picture.resize(size, pillow.Resampling.BILINEAR, box).convert(mode)
    pixels = np.asarray(scaled).reshape(frame.shape)
    frame[...] = pixels[..., ::-1] if column.bgr else pixels


def _scale(whole: Array, frame: Array) -> None:
    """Colours are blended. Depth is not: between a near and a far thing there is nothing."""
    if whole.dtype != np.uint8:
        sides = zip(whole.shape[:2], frame.shape[:2], strict=True)
        nearest = [(2 * np.arange(new) + 1) * old // (2 * new) for old, new in sides]
        frame[...] = whole[np.ix_(*nearest)]
        return
    pillow, size = _pillow(), frame.shape[1::-1]
    whole, frame = np.atleast_3d(whole, frame)
    for channel in range(whole.shape[2]):  # One by one, since a fourth need not be opacity.
        plane = pillow.fromarray(whole[..., channel])
        frame[..., channel] = plane.resize(size, pillow.Resampling.BILINEAR)


@cache
def _library() -> Any:
    with needs_extra("images"):
        import imagecodecs
    return imagecodecs


@cache
def _pillow() -> Any:
    with needs_extra("images"):
        from PIL import Image
    return Image
