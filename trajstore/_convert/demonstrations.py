"""Imports robot demonstrations from HDF5 files: robomimic, LIBERO and ALOHA."""

import json
from contextlib import suppress
from functools import partial
from typing import Any

from trajstore._convert import convention, hdf5
from trajstore._convert.json_fields import Fields
from trajstore._convert.reader import (
    Choices,
    EmptyEpisodeError,
    Leaf,
    OpenFiles,
    Reader,
    SourceRecord,
    files_in,
    natural_key,
    read_errors,
)
from trajstore._display import format_names
from trajstore._storage.location import Location
from trajstore.errors import CorruptionError, Error, MissingFileError


class Robomimic(Reader):
    """Reads robomimic and LIBERO, whose files have a group for each demonstration."""

    options = ("split",)
    has_odd_episodes = True
    ends = "where the group of each demonstration does"

    def __init__(self, location: Location, choices: Choices) -> None:
        super().__init__(location, choices)
        self._demos: list[tuple[Location, str, list[str]]] = []
        if not (files := files_in(location, *hdf5.SUFFIXES)):
            raise MissingFileError(f"{location} has no HDF5 file")
        self._unread: dict[Location, Error] = {}
        for file in files:
            try:
                with read_errors(file), hdf5.open_file(file) as root:
                    self._demos += self._list_demos(file, root)
            except (MissingFileError, CorruptionError) as error:
                if len(self._unread) + 1 == len(files):
                    raise
                # The file counts as one episode, so that it can be skipped like any other.
                self._unread[file] = type(error)(str(error))
                self._demos.append((file, "", []))
        self._names_files, self.count = len(files) > 1, len(self._demos)

    def _list_demos(self, file: Location, root: Any) -> list[tuple[Location, str, list[str]]]:
        """The file, name and masks of each demonstration of the chosen split."""
        demos = sorted(hdf5.member(root, "data"), key=natural_key)
        found = hdf5.arrays(hdf5.member(root, "mask")) if "mask" in root else {}
        masks = {name: set(hdf5.read_all(array, self.choices)) for name, array in found.items()}
        if self.choices.split is not None:
            chosen = masks[self.require_split(masks)]
            if absent := sorted(chosen.difference(demos), key=natural_key):
                self.left_out[f"{format_names(absent)} of {file.name}"] = (
                    f"in the mask {self.choices.split!r}, but not in the file"
                )
            demos = [demo for demo in demos if demo in chosen]
        return [(file, demo, [name for name in masks if demo in masks[name]]) for demo in demos]

    def file(self, number: int) -> Location:
        return self._demos[number][0]

    def record(self, number: int, files: OpenFiles) -> SourceRecord:
        file, name, masks = self._demos[number]
        if error := self._unread.get(file):
            raise type(error)(str(error))
        data = hdf5.member(hdf5.open_shared(files, file), "data")
        found = hdf5.arrays(demo := hdf5.member(data, name))
        lengths = [len(x) for n, x in found.items() if x.shape and n.startswith("action")]
        declared = Fields(f"data/{name} of {file}", convention.to_json(hdf5.attributes(demo)))
        if not lengths and "num_samples" not in declared:
            raise CorruptionError(f"{declared.where} has neither 'actions' nor 'num_samples'")
        length = lengths[0] if lengths else declared.count("num_samples")
        if not length:
            raise EmptyEpisodeError(f"{declared.where} has no steps")
        initial = {n: x for n, x in found.items() if n.startswith("initial_state/")}
        steps, others = hdf5.split_steps(
            {n: x for n, x in found.items() if n not in initial}, length
        )
        leaves = {n: hdf5.leaf(array, self.choices, length) for n, array in steps.items()}

        attrs = {"demo": name} | ({"file": file.name} if self._names_files else {})
        attrs |= {key: x for key, x in hdf5.attributes(data).items() if key != "total"}
        with suppress(KeyError, TypeError, ValueError):  # Only LIBERO has it.
            problem = json.loads(attrs["problem_info"])
            attrs["language_instruction"] = "".join(problem["language_instruction"])
        attrs |= hdf5.attributes(demo) | hdf5.read_small(initial) | others
        with suppress(KeyError, TypeError, ValueError):  # Only RoboCasa has it.
            attrs["language_instruction"] = json.loads(attrs["ep_meta"])["lang"]
        leaves = convention.pair_with_next(leaves, {"obs": "next_obs"})
        return SourceRecord(leaves, {**attrs, "masks": masks} if masks else attrs)


class Aloha(Reader):
    """Reads ALOHA, which has a file for each episode."""

    has_odd_episodes = True
    ends = "where their files do"

    def __init__(self, location: Location, choices: Choices) -> None:
        super().__init__(location, choices)
        self._files = files_in(location, *hdf5.SUFFIXES)
        self.count = len(self._files)
        if not self.count:
            raise MissingFileError(f"{location} has no HDF5 file")

    def file(self, number: int) -> Location:
        return self._files[number]

    def record(self, number: int, files: OpenFiles) -> SourceRecord:
        found = hdf5.arrays(root := hdf5.open_shared(files, self._files[number]))
        # `compress_len` does not say which camera each row is for, and a JPEG marks its own end.
        found.pop("compress_len", None)
        if not (length := len(found["action"])):
            raise EmptyEpisodeError(f"{self._files[number]} has no steps")
        steps, others = hdf5.split_steps(found, length)
        leaves = {}
        for name, array in steps.items():
            leaves[name] = hdf5.leaf(array, self.choices, length)
            if name.startswith("observations/images") and array.ndim <= 2:
                leaves[name] = Leaf(partial(self._frames, name, array), check=leaves[name].check)
        attrs = {"file": self._files[number].name} | hdf5.attributes(root) | others
        return SourceRecord(leaves, attrs, left_out=["compress_len"])

    def _frames(self, name: str, array: Any) -> Any:
        """A camera's JPEG files. OpenCV wrote them, and took the recorder's RGB for BGR."""
        files = [bytes(row).rstrip(b"\0") for row in hdf5.read_all(array, self.choices)]
        return convention.frames(name, files, bgr=True)
