"""ALOHA: one HDF5 file an episode."""

from functools import partial
from typing import Any

from trajstore._convert import convention, hdf5
from trajstore._convert.reader import Choices, Files, Leaf, Reader, Record, files_in
from trajstore._storage.location import Location
from trajstore.errors import MissingFileError


class Aloha(Reader):
    ends = "where their files do"

    def __init__(self, place: Location, choices: Choices) -> None:
        super().__init__(place, choices)
        self._files = files_in(place, *hdf5.SUFFIXES)
        self.count = len(self._files)
        if not self.count:
            raise MissingFileError(f"{place} has no HDF5 file")

    def file(self, number: int) -> Location:
        return self._files[number]

    def record(self, number: int, files: Files) -> Record:
        found = hdf5.arrays(root := hdf5.held(files, self._files[number]))
        # It does not say which camera each of its rows is for, and a JPEG marks its own end.
        found.pop("compress_len", None)
        length = len(found["action"])
        steps, others = hdf5.divided(found, length)
        leaves = {}
        for name, array in steps.items():
            leaves[name] = hdf5.leaf(array, self.choices, length)
            if name.startswith("observations/images") and array.ndim <= 2:
                leaves[name] = Leaf(partial(self._frames, name, array))
        return Record(leaves, {"file": self._files[number].name} | hdf5.attributes(root) | others)

    def _frames(self, name: str, array: Any) -> Any:
        """OpenCV encoded them, taking the recorder's RGB for BGR."""
        files = [bytes(row).rstrip(b"\0") for row in hdf5.whole(array, self.choices)]
        return convention.frames(name, files, bgr=True)
