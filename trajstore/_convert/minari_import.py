"""Minari, in its HDF5, Arrow and Parquet forms."""

import logging
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from trajstore._columns.schema import Column, nest
from trajstore._convert import arrow_rows, convention, flat, hdf5
from trajstore._convert.documents import Fields
from trajstore._convert.reader import Choices, Files, Leaf, Reader, Record, reading, visible
from trajstore._storage.location import Location
from trajstore.errors import CorruptionError, MissingFileError, UnsupportedError

MAX_EPISODES = 1 << 24

_FORMATS = ("hdf5", "arrow", "parquet")
_OF_THE_FILES = ("total_episodes", "total_steps", "data_format", "jpeg_encoding", "dataset_size")
_PADDED = ("actions", "rewards", "terminations", "truncations")
_TUPLE_MEMBER = re.compile(r"(?<=/)_index_(?=[0-9]+(/|$))")

logger = logging.getLogger("trajstore")


class Minari(Reader):
    ends = "where Minari stored them apart"

    def __init__(self, place: Location, choices: Choices) -> None:
        super().__init__(place, choices)
        self._main, described = place / "main_data.hdf5", place / "metadata.json"
        is_old = not described.exists() and self._main.exists()
        metadata = Fields(str(self._main), {}) if is_old else Fields.of(described)
        self._format = metadata.text("data_format", "hdf5")
        if self._format not in _FORMATS:
            raise metadata.wrong("data_format", "'hdf5', 'arrow' or 'parquet'")
        if self._format == "hdf5":
            with reading(self._main), hdf5.opened(self._main) as root:
                attributes = convention.plain(hdf5.attributes(root))
                metadata = replace(metadata, values=attributes | dict(metadata.values))
                present = _numbered(list(root), "episode_")
                self._ids = self._checked(metadata, present, partial(_steps_in_group, root))
        else:
            present = _numbered(visible(place), "")
            self._ids = self._checked(metadata, present, self._steps_in_folder)
        self.count = len(self._ids)
        self.metadata = {k: x for k, x in metadata.values.items() if k not in _OF_THE_FILES}
        self._shapes: dict[str, tuple[int, ...]] = {}
        for name, key in (("observations", "observation_space"), ("actions", "action_space")):
            if isinstance(text := metadata.values.get(key), str):
                self._shapes |= _shapes(name, Fields.parsed(f"{key!r} of {metadata.where}", text))
            elif key in metadata:
                self._shapes |= _shapes(name, metadata.object(key))

    def _checked(
        self, metadata: Fields, present: list[int], steps_of: Callable[[int], int]
    ) -> list[int]:
        """The ids of the episodes. One that is declared and absent is reported in its turn."""
        total = metadata.count("total_episodes", len(present))
        if total > MAX_EPISODES:
            raise UnsupportedError(
                f"'total_episodes' in {metadata.where} is {total:,}; the limit is {MAX_EPISODES:,}"
            )
        steps = None
        if self.place.is_local or total > len(present):  # Remotely, it is a request an episode.
            with suppress(MissingFileError, CorruptionError):  # It is reported in its turn.
                steps = sum(map(steps_of, present))
        declared = metadata.count("total_steps", -1)
        if total > len(present) and (steps != declared or not present):
            return sorted({*present, *range(total)})
        wrong = "%r in %s is %d, but the data has %d. All of it is taken."
        if total != len(present):
            logger.warning(wrong, "total_episodes", metadata.where, total, len(present))
        if steps is not None and declared not in (-1, steps):
            logger.warning(wrong, "total_steps", metadata.where, declared, steps)
        return present

    def _steps_in_folder(self, episode: int) -> int:
        """From the table's footer. Its last row only holds the final observation."""
        import pyarrow.parquet

        with reading(place := self._table(episode)), place.open() as file:
            if self._format == "parquet":
                return int(pyarrow.parquet.read_metadata(file).num_rows) - 1
            reader = pa.ipc.open_file(pa.memory_map(place.path) if place.is_local else file)
            return sum(len(reader.get_batch(i)) for i in range(reader.num_record_batches)) - 1

    def _table(self, episode: int) -> Location:
        return self.place / f"{episode}/part-0.{self._format}"

    def file(self, number: int) -> Location:
        return self._main if self._format == "hdf5" else self._table(self._ids[number])

    def record(self, number: int, files: Files) -> Record:
        record = (
            self._from_hdf5(number, files) if self._format == "hdf5" else self._from_arrow(number)
        )
        if lacking := [name for name in _PADDED[2:] if name not in record.leaves]:
            raise CorruptionError(f"{self.file(number)} has no {lacking[0]!r} for the episode")
        for name, leaf in record.leaves.items():
            record.leaves[name] = replace(leaf, load=partial(self._shaped, name, leaf.load))
        ends = (flat.flags(record.leaves[name].load())[-1:] for name in _PADDED[2:])
        record.complete = bool(np.any(list(ends)))
        return record

    def _from_hdf5(self, number: int, files: Files) -> Record:
        root, name = hdf5.held(files, self._main), f"episode_{self._ids[number]}"
        if name not in root:
            raise MissingFileError(f"{self._main} lacks {name!r}, which 'total_episodes' counts")
        group = hdf5.member(root, name)
        found = {_TUPLE_MEMBER.sub("", path): x for path, x in hdf5.arrays(group).items()}
        length = len(hdf5.member(group, "rewards"))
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
            for name, field, array in arrow_rows.fields(top.name, top, column):
                leaves[name] = Leaf(partial(_arrow_rows, name, field, array), not is_padded)
        return Record(leaves, dict(Fields.of(self.file(number).parent / "metadata.json").values))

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


def _numbered(names: list[str], prefix: str) -> list[int]:
    found = (re.fullmatch(f"{prefix}(0|[1-9][0-9]*)", name) for name in names)
    return sorted(int(match[1]) for match in found if match)


def _steps_in_group(root: Any, episode: int) -> int:
    try:
        return len(hdf5.member(hdf5.member(root, f"episode_{episode}"), "rewards"))
    except (KeyError, OSError) as error:
        raise CorruptionError(str(error)) from error


def _arrow_rows(name: str, field: Any, array: Any) -> Any:
    rows, shape = arrow_rows.rows(name, array), (field.metadata or {}).get(b"shape")
    if shape is None or not isinstance(rows, np.ndarray):
        return rows
    return rows.reshape(len(rows), *(int(size) for size in shape.split(b",") if size))


def _shapes(path: str, space: Fields) -> Iterator[tuple[str, tuple[int, ...]]]:
    if isinstance(space.values.get("subspaces"), list):
        for key, member in enumerate(space.objects("subspaces")):
            yield from _shapes(f"{path}/{key}", member)
    elif "subspaces" in space:
        for name, member in space.object("subspaces").members().items():
            yield from _shapes(f"{path}/{name}", member)
    elif (kind := space.text("type")) == "Box":
        yield path, tuple(space.integers("shape"))
    elif kind == "Discrete":
        yield path, ()
    elif kind == "MultiDiscrete":
        yield path, np.shape(space.items("nvec"))
    elif kind == "MultiBinary":
        is_list = isinstance(space.values.get("n"), list)
        yield path, tuple(space.integers("n") if is_list else [space.count("n")])
