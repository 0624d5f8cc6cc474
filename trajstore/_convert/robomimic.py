"""robomimic and LIBERO: HDF5 files with a group for each demonstration."""

import json
import logging
from contextlib import suppress
from typing import Any

from trajstore._convert import convention, hdf5
from trajstore._convert.documents import Fields
from trajstore._convert.reader import Choices, Files, Reader, Record, files_in, naturally, reading
from trajstore._display import keyword
from trajstore._storage.location import Location
from trajstore.errors import CorruptionError, MissingFileError

logger = logging.getLogger("trajstore")


class Robomimic(Reader):
    takes = ("split",)
    ends = "where the group of each demonstration does"

    def __init__(self, place: Location, choices: Choices) -> None:
        super().__init__(place, choices)
        self._demos: list[tuple[Location, str, list[str]]] = []
        if not (files := files_in(place, *hdf5.SUFFIXES)):
            raise MissingFileError(f"{place} has no HDF5 file")
        keys: set[str] = set()
        for file in files:
            with reading(file), hdf5.opened(file) as root:
                self._demos += (demos := self._listed(file, root))
                for _, demo, _ in demos[:1]:
                    keys.update(hdf5.member(hdf5.member(root, "data"), demo))
        is_terminated = convention.standard_names(keys).get("dones") == "terminated"
        if is_terminated and "dones" not in choices.rename:
            logger.warning(
                "robomimic's 'dones' marks success, a demonstration's last step, or both. So as "
                "'terminated' it does not mean a terminal state; %s can call it 'done'.",
                keyword("rename"),
            )
        self._names_files, self.count = len(files) > 1, len(self._demos)

    def _listed(self, file: Location, root: Any) -> list[tuple[Location, str, list[str]]]:
        """Each demonstration, with the masks that have it."""
        demos = sorted(hdf5.member(root, "data"), key=naturally)
        found = hdf5.arrays(hdf5.member(root, "mask")) if "mask" in root else {}
        masks = {name: set(hdf5.whole(array, self.choices)) for name, array in found.items()}
        if self.choices.split is not None:
            chosen = masks[self.chosen_split(masks)]
            if absent := len(chosen.difference(demos)):
                logger.warning("The mask names %d demonstrations that %s lacks.", absent, file)
            demos = [demo for demo in demos if demo in chosen]
        return [(file, demo, [name for name in masks if demo in masks[name]]) for demo in demos]

    def file(self, number: int) -> Location:
        return self._demos[number][0]

    def record(self, number: int, files: Files) -> Record:
        file, name, masks = self._demos[number]
        data = hdf5.member(hdf5.held(files, file), "data")
        found = hdf5.arrays(demo := hdf5.member(data, name))
        lengths = [len(x) for n, x in found.items() if x.shape and n.startswith("action")]
        declared = Fields(f"data/{name} of {file}", convention.plain(hdf5.attributes(demo)))
        if not lengths and "num_samples" not in declared:
            raise CorruptionError(f"{declared.where} has neither 'actions' nor 'num_samples'")
        length = lengths[0] if lengths else declared.count("num_samples")
        initial = {n: x for n, x in found.items() if n.startswith("initial_state/")}
        steps, others = hdf5.divided({n: x for n, x in found.items() if n not in initial}, length)
        leaves = {n: hdf5.leaf(array, self.choices, length) for n, array in steps.items()}

        attrs = {"demo": name} | ({"file": file.name} if self._names_files else {})
        attrs |= {key: x for key, x in hdf5.attributes(data).items() if key != "total"}
        with suppress(KeyError, TypeError, ValueError):  # Only LIBERO has it.
            problem = json.loads(attrs["problem_info"])
            attrs["language_instruction"] = "".join(problem["language_instruction"])
        attrs |= hdf5.attributes(demo) | hdf5.small(initial) | others
        leaves = convention.with_next(leaves, {"obs": "next_obs"})
        return Record(leaves, {**attrs, "masks": masks} if masks else attrs)
