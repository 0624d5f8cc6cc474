"""Minari, in its HDF5, Arrow and Parquet forms."""

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from trajstore._importing import convention
from trajstore._importing.formats import arrow, flat, hdf5
from trajstore._importing.reader import Choices, Files, Leaf, Reader, Record, naturally, reading
from trajstore._segment.schema import Column, nest
from trajstore._storage.place import Place

_PADDED = ("actions", "rewards", "terminations", "truncations")
_TUPLE_MEMBER = re.compile(r"(?<=/)_index_(?=[0-9]+(/|$))")


class Minari(Reader):
    def __init__(self, place: Place, choices: Choices) -> None:
        super().__init__(place, choices)
        self._main, described = place / "main_data.hdf5", place / "metadata.json"
        with reading(described):
            is_old = not described.exists() and self._main.exists()
            metadata = {} if is_old else json.loads(described.read())
        self._format = metadata.get("data_format", "hdf5")
        self._groups: list[str] = []
        if self._format == "hdf5":
            with reading(self._main), hdf5.opened(self._main) as root:
                metadata = hdf5.attributes(root) | metadata
                self._groups = sorted((x for x in root if x.startswith("episode_")), key=naturally)
        # One that is declared and absent is reported in its turn.
        self.count = max(len(self._groups), int(metadata.get("total_episodes", 0)))
        self._shapes: dict[str, tuple[int, ...]] = {}
        for name, key in (("observations", "observation_space"), ("actions", "action_space")):
            if key in metadata:
                self._shapes |= _shapes(name, json.loads(metadata[key]))

    def file(self, number: int) -> Place:
        is_hdf5 = self._format == "hdf5"
        return self._main if is_hdf5 else self.place / f"{number}/part-0.{self._format}"

    def record(self, number: int, files: Files) -> Record:
        record = (
            self._from_hdf5(number, files) if self._format == "hdf5" else self._from_arrow(number)
        )
        for name, leaf in record.leaves.items():
            record.leaves[name] = replace(leaf, load=partial(self._shaped, name, leaf.load))
        ends = (flat.flags(record.leaves[name].load())[-1:] for name in _PADDED[2:])
        record.complete = bool(np.any(list(ends)))
        return record

    def _from_hdf5(self, number: int, files: Files) -> Record:
        name = self._groups[number] if number < len(self._groups) else f"episode_{number}"
        group = hdf5.member(hdf5.held(files, self._main), name)
        found = {_TUPLE_MEMBER.sub("", path): x for path, x in hdf5.arrays(group).items()}
        length = len(found["rewards"])
        found = {path: x for path, x in found.items() if not path.startswith("options/")}
        steps, others = hdf5.divided(found, length)
        leaves = {path: hdf5.leaf(array, self.choices, length) for path, array in steps.items()}
        attrs = nest(hdf5.attributes(group)) | others
        if "options" in group:
            attrs["options"] = hdf5.tree(hdf5.member(group, "options"))
        return Record(leaves, attrs)

    def _from_arrow(self, number: int) -> Record:
        import pyarrow.parquet

        with self.file(number).open() as file:
            is_arrow = self._format == "arrow"
            table = (
                pa.ipc.open_file(file).read_all() if is_arrow else pyarrow.parquet.read_table(file)
            )
        table.validate(full=True)
        leaves = {}
        for top in table.schema:
            is_padded = top.name in _PADDED
            column = table[top.name].combine_chunks()[: len(table) - is_padded]
            for name, field, array in arrow.fields(top.name, top, column):
                leaves[name] = Leaf(partial(_arrow_rows, name, field, array), not is_padded)
        with reading(described := self.place / f"{number}/metadata.json"):
            return Record(leaves, dict(json.loads(described.read())))

    def _shaped(self, name: str, load: Callable[[], Any]) -> Any:
        """Rows in the shape of their space. Only what is stored tells whether they are JPEG."""
        rows, shape = load(), self._shapes.get(name)
        if shape is None or (isinstance(rows, np.ndarray) and rows.shape[1:] == shape):
            return rows
        if isinstance(rows, np.ndarray) and rows[:1].size == np.prod(shape):
            return rows.reshape(len(rows), *shape)
        is_bytes = isinstance(rows[0], bytes) or getattr(rows[0], "dtype", None) == np.uint8
        if len(shape) > 1 and is_bytes and convention.are_frames([bytes(rows[0])]):
            column = Column._checked("image", "uint8", shape, False)
            return convention.frames(name, list(map(bytes, rows)), column)
        return rows


def _arrow_rows(name: str, field: Any, array: Any) -> Any:
    rows, shape = arrow.rows(name, array), (field.metadata or {}).get(b"shape")
    if shape is None or not isinstance(rows, np.ndarray):
        return rows
    return rows.reshape(len(rows), *(int(size) for size in shape.split(b",") if size))


def _shapes(path: str, space: dict[str, Any]) -> Iterator[tuple[str, tuple[int, ...]]]:
    if (members := space.get("subspaces")) is not None:
        for key, member in members.items() if isinstance(members, dict) else enumerate(members):
            yield from _shapes(f"{path}/{key}", member)
    elif space["type"] == "Box":
        yield path, tuple(space["shape"])
    elif space["type"] == "Discrete":
        yield path, ()
    elif space["type"] == "MultiDiscrete":
        yield path, np.shape(space["nvec"])
    elif space["type"] == "MultiBinary":
        yield path, tuple(np.ravel(space["n"]).tolist())
