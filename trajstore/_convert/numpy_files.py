"""Reads `.npz` and `.npy` files. Headers are checked first, to refuse pickles and huge arrays."""

import zipfile
from contextlib import ExitStack
from typing import IO, Any

import numpy as np

from trajstore._arrays import Array
from trajstore._convert import flat
from trajstore._convert.reader import check_size, read_errors
from trajstore._storage.location import Location
from trajstore.errors import UnsupportedError

_WHOLE_BYTES = 256 << 20


class NpzFile:
    """An open `.npz` file. Small arrays are loaded once, and large ones are read part by part."""

    def __init__(self, location: Location) -> None:
        self._place = location
        self._kept: dict[str, Array] = {}
        self._streams: dict[str, tuple[IO[bytes], int]] = {}
        """The members that are read part by part, and where their values begin."""
        self._checked: set[str] = set()
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.dtypes: dict[str, np.dtype[Any]] = {}
        with read_errors(location), ExitStack() as stack:
            self._zip = stack.enter_context(zipfile.ZipFile(stack.enter_context(location.open())))
            for member in filter(lambda name: name.endswith(".npy"), self._zip.namelist()):
                name, file = member[:-4], stack.enter_context(self._zip.open(member))
                shape, is_fortran, self.dtypes[name] = _header(file)
                # Objects cannot be read, and as columns they can be left out.
                self.shapes[name] = shape or (0,) if self.dtypes[name].hasobject else shape
                if self._zip.getinfo(member).file_size > _WHOLE_BYTES and not is_fortran:
                    self._streams[name] = file, file.tell()
            self.close = stack.pop_all().close

    def array(self, name: str) -> Array:
        with read_errors(self._place):
            _check(f"{name!r} in {self._place}", self.shapes[name], self.dtypes[name])
            if name not in self._kept:
                with self._zip.open(f"{name}.npy") as file:
                    self._kept[name] = np.lib.format.read_array(file, allow_pickle=False)
                    file.read()  # The zip checks its CRC at the end.
        return self._kept[name]

    def rows(self, name: str, start: int, stop: int) -> Any:
        dtype = self.dtypes[name]
        if name not in self._streams or dtype.hasobject:
            rows = self.array(name)[start:stop]
        else:
            with read_errors(self._place):
                rows = self._read_part(name, start, stop)
        return rows.tolist() if dtype.kind in "SU" else rows

    def _read_part(self, name: str, start: int, stop: int) -> Any:
        file, offset = self._streams[name]
        row = np.dtype((self.dtypes[name], self.shapes[name][1:]))
        if name not in self._checked:  # The zip checks a member's CRC only at its end.
            with self._zip.open(f"{name}.npy") as whole:
                while whole.read(flat.BLOCK_BYTES):
                    pass
            self._checked.add(name)

        def read(first: int, end: int) -> Array:
            return np.frombuffer(
                bytearray(file.read((end - first) * row.itemsize)), row, end - first
            )

        file.seek(offset + start * row.itemsize)
        return flat.read_in_blocks(read, start, stop, flat.rows_in_block(row.itemsize))


def load_npy(location: Location) -> Array:
    """The array of a `.npy` file. A local file is memory-mapped, so it may be of any size."""
    with location.open() as file:
        shape, _, dtype = _header(file)
        _check(str(location), () if location.is_local else shape, dtype)
        file.seek(0)
        source = location.path if location.is_local and all(shape) and shape else file
        return np.asarray(np.load(source, None if source is file else "r", allow_pickle=False))


def _header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    if np.lib.format.read_magic(file) == (1, 0):
        return np.lib.format.read_array_header_1_0(file)
    return np.lib.format.read_array_header_2_0(file)


def _check(label: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
    if dtype.hasobject:
        raise UnsupportedError(f"{label} is a pickle, which can run code")
    check_size(label, shape, dtype)
