"""The columns of a table of steps: their names in a store, and their values."""

from collections.abc import Collection
from typing import Any

import numpy as np
import pyarrow as pa

from trajstore._columns import images, stills
from trajstore._columns.schema import Column
from trajstore._convert import arrow_rows, convention
from trajstore._convert.reader import check_not_pointer, check_size, reading
from trajstore._storage.location import Location
from trajstore.errors import CorruptionError, needs_extra

_TIFF = (b"II*\0", b"MM\0*")


def nested(keys: Collection[str]) -> dict[str, str]:
    """Dots under `observation` and `action` become levels, unless one would lie under a column."""
    names = {}
    for key in keys:
        parts = key.split(".")
        depth = len(parts) if parts[0] in ("observation", "action") else 1
        depth = next((n for n in range(1, depth) if ".".join(parts[:n]) in keys), depth)
        names[key] = "/".join([*parts[: depth - 1], ".".join(parts[depth - 1 :])])
    return names


def has_fields(kind: Any, *names: str) -> bool:
    return bool(pa.types.is_struct(kind)) and set(names) <= {field.name for field in kind}


def values(key: str, array: Any, shape: tuple[int, ...], root: Location) -> Any:
    """`shape` is what was declared. Images that are not in the table lie under `root`."""
    if has_fields(array.type, "bytes"):
        files = [_image_file(key, cell, root) for cell in array.to_pylist()]
        return _tiffs(key, files) if files[0].startswith(_TIFF) else convention.frames(key, files)
    rows = arrow_rows.rows(key, array)
    is_flat = isinstance(rows, np.ndarray) and rows.ndim == 2 and len(shape) > 1
    return rows.reshape(-1, *shape) if is_flat and rows.shape[1] == np.prod(shape) else rows


def _image_file(key: str, cell: dict[str, Any] | None, root: Location) -> bytes:
    if not cell or not (cell["bytes"] or cell.get("path")):
        raise CorruptionError(f"a step has no image in {key!r}")
    if cell["bytes"]:
        return bytes(cell["bytes"])
    with reading(file := root / cell["path"]):
        data: bytes = file.read()
    check_not_pointer(file, data)
    return data


def _tiffs(key: str, files: list[bytes]) -> Any:
    """Depth, in millimetres as uint16 or in metres as float32. PNG holds either without loss."""
    with needs_extra("images"):
        from imagecodecs import tiff_decode
    first = np.atleast_3d(tiff_decode(files[0]))

    def pixels(file: bytes) -> Any:
        frame = np.atleast_3d(tiff_decode(file))
        if (frame.shape, frame.dtype) != (first.shape, first.dtype):
            raise CorruptionError(f"the TIFF images of {key!r} differ in their shapes or types")
        return frame

    if first.shape[2:] != (1,) or first.dtype.name not in ("uint16", "float32"):
        check_size(repr(key), (len(files), *first.shape), first.dtype)
        return np.stack([pixels(file) for file in files])
    column = Column("image", first.dtype.name, first.shape)
    encoded = [stills.encode(column, images.LOSSLESS, pixels(file)) for file in files]
    return convention.frames(key, encoded, column)
