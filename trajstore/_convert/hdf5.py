"""Reads the arrays and attributes of HDF5 files, and creates such files safely."""

import io
import math
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from trajstore._columns.schema import MAX_COLUMNS, MAX_DEPTH, nest
from trajstore._convert import convention
from trajstore._convert.reader import HDF5_SUFFIXES, Choices, Leaf, OpenFiles, check_size
from trajstore._display import keyword
from trajstore._storage.location import Location
from trajstore.errors import CorruptionError, UnsupportedError, needs_extra

SUFFIXES = HDF5_SUFFIXES

_MAX_ATTRIBUTE_SIZE = 1024


def open_file(file: Location) -> Any:
    with needs_extra("formats"):
        import h5py
    return h5py.File(file.path if file.is_local else file.open())


def open_shared(files: OpenFiles, file: Location) -> Any:
    """The root of a file, which stays open for the following episodes."""
    return files.get("hdf5", file, partial(open_file, file))


def member(group: Any, key: str) -> Any:
    """`group[key]`. Links to other files are refused, since the user never named those."""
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
    """Raise if part of an array was never written. HDF5 would read it as a fill value."""
    if array.chunks:
        _check_filters(array)
        chunks = math.prod(-(-a // b) for a, b in zip(array.shape, array.chunks, strict=True))
        is_whole = array.id.get_num_chunks() >= chunks
    else:
        is_whole = not array.size or array.id.get_storage_size()
    if not is_whole and not choices.fills:
        raise CorruptionError(
            f"some of {array.name!r} in {array.file.filename} was never written; "
            f"{keyword('missing', 'fill')} reads that as the array's fill value"
        )


def _check_filters(array: Any) -> None:
    """Raise if an array needs a filter that is not installed, which HDF5 reports like damage."""
    import h5py

    settings = array.id.get_create_plist()
    for number, *_ in map(settings.get_filter, range(settings.get_nfilters())):
        if not h5py.h5z.filter_avail(number):
            raise UnsupportedError(
                f"{array.name!r} in {array.file.filename} needs the HDF5 filter {number}: install "
                "the package hdf5plugin, and import it first"
            )


def read(array: Any, rows: slice = slice(None)) -> Any:
    """Some rows: as an array of numbers, a list of texts, or a list of arrays."""
    shape = (len(range(*rows.indices(len(array)))), *array.shape[1:])
    check_size(f"{array.name!r} in {array.file.filename}", shape, array.dtype)
    return convert_rows(array[rows])


def convert_rows(rows: Any) -> Any:
    """Turn HDF5's strings and objects into lists. Numbers stay as they are."""
    if rows.dtype.kind not in "OS":
        return rows
    cells = rows.tolist()
    if rows.ndim > 1:
        return convention.to_json(cells)
    return convention.decode_texts(cells) if cells and isinstance(cells[0], bytes) else cells


def read_all(array: Any, choices: Choices) -> Any:
    check_size(f"{array.name!r} in {array.file.filename}", array.shape, array.dtype)
    check_written(array, choices)
    return read(array)


def leaf(array: Any, choices: Choices, length: int) -> Leaf:
    """An array as a column of an episode of `length` steps. One more row is a final value."""

    def check() -> None:
        if len(array) not in (length, length + 1):
            raise CorruptionError(
                f"{array.name!r} in {array.file.filename} has {len(array)} rows for {length} steps"
            )
        check_written(array, choices)

    load, has_final = partial(read_all, array, choices), len(array) == length + 1
    return Leaf(load, has_final, check=check, row_shape=array.shape[1:])


def split_steps(found: dict[str, Any], length: int) -> tuple[dict[str, Any], dict[str, Any]]:
    """Split arrays into those that may have a row for each step, and the values of the rest."""
    steps, others = {}, {}
    for name, array in found.items():
        if array.shape and (len(array) > 1 or len(array) == length):
            steps[name] = array
        elif not array.shape or array.size:
            check_size(f"{array.name!r} in {array.file.filename}", array.shape or (), array.dtype)
            others[name] = array[()]
    return steps, others


def read_small(found: dict[str, Any]) -> dict[str, Any]:
    """The values of the arrays that are small enough to repeat in every episode's attributes."""
    return {name: x[()] for name, x in found.items() if (x.size or 0) <= _MAX_ATTRIBUTE_SIZE}


def attributes(node: Any) -> dict[str, Any]:
    return {k: x.tobytes() if isinstance(x, np.void) else x for k, x in node.attrs.items()}


def read_tree(group: Any) -> dict[str, Any]:
    """A group of metadata as nested dicts."""
    found = attributes(group) | read_small(arrays(group))
    for path, node in _walk(group):
        if hasattr(node, "keys"):
            found |= {f"{path}/{key}": value for key, value in attributes(node).items()}
    return nest(found)


@contextmanager
def create_file(path: Path) -> Iterator[tuple[Any, Callable[[], None]]]:
    """Create an HDF5 file that can be closed safely after a failed write or Ctrl-C.

    Yields the root group, and a function that raises the failure or the interrupt, if any.
    """
    with needs_extra("formats"):
        import h5py

    with _DeferringFile(path, "w+") as file, _redirect_interrupts(file.interrupt):
        try:
            # From version 1.10 on, HDF5's own structures have checksums.
            with h5py.File(file, "w", libver=("v110", "v110")) as root:
                yield root, file.check
        finally:
            file.check()


@contextmanager
def _redirect_interrupts(handler: Callable[..., None]) -> Iterator[None]:
    """Send Ctrl-C to `handler`.

    h5py writes while it frees its objects, and an exception there is dropped along with the data.
    """
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    signal.signal(signal.SIGINT, handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)


class _DeferringFile(io.FileIO):
    """A file that hides failures until `check`. After seeing one, HDF5 can crash the process."""

    _failure: OSError | None = None
    _is_interrupted = False

    def write(self, data: Any) -> int:
        rest = whole = memoryview(data).cast("B")
        try:
            while rest and self._failure is None:
                rest = rest[super().write(rest) :]
        except OSError as error:
            self._failure = error.with_traceback(None)  # A traceback would pin HDF5's memory.
        return len(whole)

    def truncate(self, size: int | None = None) -> int:
        try:
            return super().truncate(size)
        except OSError as error:
            self._failure = self._failure or error
            return size or 0

    def interrupt(self, *_: object) -> None:
        self._is_interrupted = True

    def check(self) -> None:
        if self._is_interrupted:
            raise KeyboardInterrupt
        if self._failure is not None:
            raise self._failure
