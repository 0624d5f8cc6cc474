"""HDF5 files: their arrays as leaves, and their attributes."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from trajstore._columns.schema import MAX_COLUMNS, MAX_DEPTH, nest
from trajstore._convert import convention
from trajstore._convert.reader import Choices, Files, Leaf, check_size
from trajstore._display import keyword
from trajstore._storage.location import Location
from trajstore.errors import CorruptionError, UnsupportedError, needs_extra

SUFFIXES = (".hdf5", ".h5", ".hdf")

_MAX_ATTRIBUTE_SIZE = 1024


def opened(file: Location) -> Any:
    with needs_extra("formats"):
        import h5py
    return h5py.File(file.path if file.is_local else file.open())


def held(files: Files, file: Location) -> Any:
    return files.held("hdf5", file, partial(opened, file))


def member(group: Any, key: str) -> Any:
    """`group[key]`, unless that would read another file, which the user never named."""
    is_linked = hasattr(group.get(key, getlink=True), "filename")
    if not is_linked and key not in group:
        raise KeyError(f"{group.name.rstrip('/')}/{key}")
    found = None if is_linked else group[key]
    if found is None or getattr(found, "external", None) or getattr(found, "is_virtual", False):
        raise UnsupportedError(f"{key!r} in {group.file.filename} is a link to another file")
    return found


def arrays(group: Any) -> dict[str, Any]:
    """Every array under a group, by path."""
    return {path: node for path, node in _walk(group) if hasattr(node, "shape")}


def _walk(root: Any) -> Iterator[tuple[str, Any]]:
    waiting, count = [("", root)], 0
    while waiting:  # Depth first, so that a loop of links is soon too deep.
        prefix, group = waiting.pop()
        if prefix.count("/") > MAX_DEPTH or (count := count + len(group)) > MAX_COLUMNS:
            raise UnsupportedError(
                f"{root.file.filename} is past the limit of {MAX_DEPTH} levels or "
                f"{MAX_COLUMNS:,} arrays an episode"
            )
        for key in group:
            yield prefix + key, (node := member(group, key))
            if hasattr(node, "keys"):
                waiting.append((f"{prefix}{key}/", node))


def check_written(array: Any, choices: Choices) -> None:
    """HDF5 reads what was never written as a fill value."""
    if array.chunks:
        chunks = math.prod(-(-a // b) for a, b in zip(array.shape, array.chunks, strict=True))
        is_whole = array.id.get_num_chunks() >= chunks
    else:
        is_whole = not array.size or array.id.get_storage_size()
    if not is_whole and not choices.fills:
        raise CorruptionError(
            f"some of {array.name!r} in {array.file.filename} was never written; "
            f"{keyword('missing', 'fill')} reads that as the array's fill value"
        )


def read(array: Any, rows: slice = slice(None)) -> Any:
    """Some rows: as an array of numbers, a list of texts, or a list of arrays."""
    shape = (len(range(*rows.indices(len(array)))), *array.shape[1:])
    check_size(f"{array.name!r} in {array.file.filename}", shape, array.dtype)
    return converted(array[rows])


def converted(rows: Any) -> Any:
    if rows.dtype.kind not in "OS":
        return rows
    cells = rows.tolist()
    if rows.ndim > 1:
        return convention.plain(cells)
    return convention.texts(cells) if cells and isinstance(cells[0], bytes) else cells


def whole(array: Any, choices: Choices) -> Any:
    check_size(f"{array.name!r} in {array.file.filename}", array.shape, array.dtype)
    check_written(array, choices)
    return read(array)


def leaf(array: Any, choices: Choices, length: int) -> Leaf:
    return Leaf(partial(whole, array, choices), has_final=len(array) == length + 1)


def divided(found: dict[str, Any], length: int) -> tuple[dict[str, Any], dict[str, Any]]:
    """The arrays that may have a row a step, and the values of those that cannot."""
    steps, others = {}, {}
    for name, array in found.items():
        if array.shape and (len(array) > 1 or len(array) == length):
            steps[name] = array
        elif not array.shape or array.size:
            check_size(f"{array.name!r} in {array.file.filename}", array.shape or (), array.dtype)
            others[name] = array[()]
    return steps, others


def small(found: dict[str, Any]) -> dict[str, Any]:
    """The values of the arrays that are small enough to repeat in every episode's attributes."""
    return {name: x[()] for name, x in found.items() if (x.size or 0) <= _MAX_ATTRIBUTE_SIZE}


def attributes(node: Any) -> dict[str, Any]:
    return {k: x.tobytes() if isinstance(x, np.void) else x for k, x in node.attrs.items()}


def tree(group: Any) -> dict[str, Any]:
    """A group of metadata as nested dicts."""
    found = attributes(group) | small(arrays(group))
    for path, node in _walk(group):
        if hasattr(node, "keys"):
            found |= {f"{path}/{key}": value for key, value in attributes(node).items()}
    return nest(found)
