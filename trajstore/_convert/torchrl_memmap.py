"""A TensorDict saved with `memmap`, or a TorchRL replay buffer saved with `dumps`."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Self
from urllib.parse import unquote

import numpy as np

from trajstore._arrays import Array, Bools, Ints
from trajstore._columns.numeric import to_user
from trajstore._columns.schema import DTYPES, MAX_COLUMNS, MAX_DEPTH, element_dtype
from trajstore._convert import convention, flat
from trajstore._convert.json_fields import Fields
from trajstore._convert.named import ordering
from trajstore._convert.named.bundle import LazyRows
from trajstore._convert.reader import (
    Choices,
    Leaf,
    OpenFiles,
    Reader,
    SourceRecord,
    check_size,
    read_errors,
)
from trajstore._display import format_names, keyword
from trajstore._storage.location import Location
from trajstore.errors import ArgumentError, UnsupportedError

_OUTCOMES = ("reward", "terminated", "truncated")
_FLAGS = (
    ("next/done",),
    ("next/terminated", "next/truncated"),
    ("done",),
    ("terminated", "truncated"),
)
_NUMBERS = ("episode", "collector/traj_ids")
_MASK = "collector/mask"
_BOOKKEEPING = ("index", "collector/traj_ids", _MASK)


class _MemmapEntry(NamedTuple):
    file: Location
    """Raw numbers, or the `meta.json` that holds other values."""
    dtype: str | None = None
    shape: tuple[int, ...] = ()


class Memmap(Reader):
    options = ("ends",)

    def __init__(self, location: Location, choices: Choices) -> None:
        super().__init__(location, choices)
        if not location.is_local:
            raise UnsupportedError(f"a memmap is read from a disk: download {location} first")
        root = (
            location / "storage"
            if (location / "storage/storage_metadata.json").exists()
            else location
        )
        self._entries = dict(_entries(root, ""))
        if not (batch := tuple(Fields.read(root / "meta.json").integers("shape"))):
            raise UnsupportedError(f"{root} has no batch size, so there is no telling its steps")
        check_size(root, batch, bool)
        self._lanes = Lanes.of_batch(batch)
        if (storage := root / "storage_metadata.json").exists():
            file = root.parent / "writer/metadata.json"
            writer = Fields.read(file) if file.exists() else Fields(str(file), {})
            self._lanes = Lanes.of_buffer(batch, Fields.read(storage).integer("len"), writer)
        if len(batch) == 1 and self._lanes.valid:
            self._lanes = replace(self._lanes, order=self._step_order())
        self._starts, self._stops, self._complete = self._find_episodes()
        self.count = len(self._stops)
        self._blank = [name for name in self._entries if self._has_blank_finals(name)]

    @staticmethod
    def has_tensordict_meta(location: Location) -> bool:
        """Whether a folder's `meta.json` was written by TensorDict."""
        return b'"_type"' in (location / "meta.json").read()

    def _step_order(self) -> Ints | None:
        """The order that separates environments whose steps alternate. None if none do."""
        lanes = self._lanes
        if "collector/traj_ids" in self._entries:
            ids = lanes.arrange(self._array("collector/traj_ids"))
            return ordering.numbered(ids).argsort(kind="stable")
        columns = {
            name: LazyRows(
                name,
                (lanes.valid, *entry.shape[1:]),
                element_dtype(entry.dtype),
                partial(self._steps, name),
            )
            for name, entry in self._entries.items()
            if entry.dtype in DTYPES
        }
        envs = ordering.period(ordering.observation_pair(columns), None) or 1
        return (np.arange(lanes.valid) % envs).argsort(kind="stable") if envs > 1 else None

    def _steps(self, name: str, start: int, stop: int) -> Array:
        return self._lanes.steps(self._array(name), start, stop)

    def _find_episodes(self) -> tuple[Ints, Ints, Bools]:
        known, ends = self._entries, self.choices.ends
        if ends is None:
            flags = next((some for some in _FLAGS if known.keys() & some), ())
            ends = tuple(name for name in (*flags, *_NUMBERS) if name in known)
        names = [end for end in ends if isinstance(end, str)]
        self.ends = f"by {format_names(ends)}" if ends else "with each trajectory"
        if unknown := [name for name in names if name not in known]:
            raise ArgumentError(
                f"{keyword('ends')} names {format_names(unknown)}; there are only "
                f"{format_names(known)}"
            )
        return self._lanes.episodes(
            flags=[self._array(name) for name in names if name not in _NUMBERS],
            numbers=[self._array(name) for name in names if name in _NUMBERS],
            mask=self._array(_MASK) if _MASK in known else None,
            limits=[end for end in ends if isinstance(end, int)],
        )

    def _has_blank_finals(self, name: str) -> bool:
        """Whether a column's final values are placeholders, as the zeros in TorchRL's downloads."""
        twin = self._entries.get(f"next/{name}")
        is_paired = twin and twin.dtype in DTYPES and twin.file.exists()
        if not is_paired or "episode" not in self._entries or name in (*_OUTCOMES, "done"):
            return False
        rows = self._array(f"next/{name}")
        return not any(self._lanes.steps(rows, stop - 1, stop).any() for stop in self._stops)

    def _array(self, name: str) -> Array:
        file, dtype, shape = self._entries[name]
        with read_errors(file):
            if dtype is None:
                return _read_objects(file, self._lanes.batch)
            if dtype not in DTYPES:
                raise UnsupportedError(f"{file} holds {dtype}, which cannot be stored")
            if shape[: len(self._lanes.batch)] != self._lanes.batch:
                raise ValueError(f"its shape {shape} does not begin with {self._lanes.batch}")
            if not math.prod(shape):
                return np.empty(shape, element_dtype(dtype))
            return np.memmap(file.path, element_dtype(dtype), "r", shape=shape)

    def record(self, number: int, files: OpenFiles) -> SourceRecord:
        start, stop = int(self._starts[number]), int(self._stops[number])

        def load(name: str) -> Any:
            file, dtype, shape = self._entries[name]
            if dtype is None:
                cells = files.get(name, None, partial(self._array, name))
                return self._lanes.steps(cells, start, stop).tolist()
            array = self._array(name)  # Mapped anew, or what was read would stay resident.
            check_size(file, (stop - start, *shape[len(self._lanes.batch) :]), array.dtype)
            return to_user(self._lanes.steps(array, start, stop), dtype)

        leaves = {n: Leaf(partial(load, n)) for n in self._entries if n not in _BOOKKEEPING}
        if any(name.startswith("next/") for name in leaves):
            # A step's own reward and flags are under `next`. The root has the previous step's.
            outcomes = {
                n: leaves.pop(f"next/{n}") for n in (*_OUTCOMES, "done") if f"next/{n}" in leaves
            }
            leaves |= outcomes
            if "terminated" in outcomes and "truncated" in outcomes:
                leaves.pop("done", None)
            leaves = convention.pair_with_next(leaves, {"": "next/"})
            leaves |= {n: replace(leaves[n], load_next=None) for n in self._blank if n in leaves}
        is_cut = (
            self._lanes.has_wrapped
            and self._lanes.is_time_first
            and not start % self._lanes.shape[1]
        )
        return SourceRecord(
            leaves, {"lacks_beginning": True} if is_cut else {}, bool(self._complete[number])
        )


def _entries(folder: Location, prefix: str) -> Iterator[tuple[str, _MemmapEntry]]:
    """The path and description of each array under a TensorDict's folder."""
    described = Fields.read(folder / "meta.json")
    if prefix.count("/") > MAX_DEPTH or len(described.values) > MAX_COLUMNS:
        raise RecursionError
    if "LazyStacked" in described.text("_type", ""):
        raise UnsupportedError(f"{folder} is a lazy stack: save it after .contiguous()")
    names = {unquote(name): name for name in folder.names()} | {x: x for x in folder.names()}
    for key, value in described.values.items():
        if not isinstance(value, dict):
            continue
        entry = described.object(key)
        if "dtype" in entry:
            dtype = entry.text("dtype").removeprefix("torch.")
            file = folder / names.get(f"{key}.memmap", f"{key}.memmap")
            if entry.flag("is_nested"):
                yield prefix + key, _MemmapEntry(file, "a nested tensor")
            else:
                yield prefix + key, _MemmapEntry(file, dtype, tuple(entry.integers("shape")))
        elif "NonTensor" in entry.text("type", ""):
            yield prefix + key, _MemmapEntry(folder / names.get(key, key) / "meta.json")
        elif "type" in entry:
            yield from _entries(folder / names.get(key, key), f"{prefix}{key}/")


def _read_objects(file: Location, batch: tuple[int, ...]) -> Array:
    """A non-tensor entry, such as text, as an object array of the batch's shape."""
    described = Fields.read(file)
    if "data" not in described.values or any(
        x.endswith((".pickle", ".pkl")) for x in file.parent.names()
    ):
        raise UnsupportedError(f"{file.parent} holds a pickle, which can run code")
    cells = [described.values["data"]]
    if "Stack" not in described.text("_type"):
        return np.broadcast_to(np.fromiter(cells, object), batch)
    for size in batch:
        cells = [x for cell in cells for x in (cell if isinstance(cell, list) else [cell] * size)]
    return np.fromiter(cells, object).reshape(batch)


@dataclass(frozen=True)
class Lanes:
    """Views a batch as `[lanes, time, ...]`, with a lane for each environment or trajectory.

    The batch's first axis is a ring buffer, in which `valid` rows from `oldest` on hold data.
    """

    batch: tuple[int, ...]
    is_time_first: bool
    """If False, time is the last axis, and each row of the ring is a whole lane."""
    valid: int
    oldest: int = 0
    has_wrapped: bool = False
    order: Ints | None = None
    """If environments alternate in a single lane, the order that separates their steps."""

    @classmethod
    def of_batch(cls, batch: tuple[int, ...]) -> Self:
        return cls(batch, len(batch) == 1, batch[0])

    @classmethod
    def of_buffer(cls, batch: tuple[int, ...], length: int, writer: Fields) -> Self:
        """The lanes of a replay buffer's storage.

        TorchRL does not save a storage's `ndim`, but if that is 2, `length` counts steps and not
        rows.
        """
        rows, envs = batch[0], math.prod(batch[1:])
        cursor, written = writer.integer("cursor", 0), writer.integer("write_count", 0)
        if len(batch) > 1 and "cursor" not in writer and length < rows and not length % envs:
            raise ValueError("without writer/metadata.json, there is no telling which axis is time")
        counts_steps = length > rows or (written < rows and length == cursor * envs)
        is_time_first = len(batch) == 1 or counts_steps
        if not 0 <= (valid := length // envs if is_time_first else length) <= rows:
            raise ValueError(f"it declares {length} rows, and has room for {rows}")
        oldest = cursor % rows if valid == rows else 0
        return cls(batch, is_time_first, valid, oldest, bool(oldest) or written > rows)

    @property
    def shape(self) -> tuple[int, int]:
        if self.is_time_first:
            return math.prod(self.batch[1:]), self.valid
        return self.valid * math.prod(self.batch[1:-1]), self.batch[-1]

    def arrange(self, array: Array) -> Array:
        """A whole array of the batch as `[lanes, time, values]`."""
        times = np.arange(self.valid) if self.order is None else self.order
        rows = array[(times + self.oldest) % self.batch[0]]
        size = math.prod(array.shape[len(self.batch) :])
        if self.is_time_first:
            return rows.reshape(*self.shape[::-1], size).swapaxes(0, 1)
        return rows.reshape(*self.shape, size)

    def steps(self, array: Array, start: int, stop: int) -> Array:
        """A copy of some steps of one lane. `start` and `stop` count through all lanes."""
        lane, first = divmod(start, self.shape[1])
        times = np.arange(first, first + stop - start)
        times = times if self.order is None else self.order[times]
        index: list[Any]
        if self.is_time_first:
            index = [times, *np.unravel_index(lane, self.batch[1:])]
        else:
            index = [*np.unravel_index(lane, (self.valid, *self.batch[1:-1])), times]
        return np.asarray(array[((index[0] + self.oldest) % self.batch[0], *index[1:])])

    def episodes(
        self, flags: list[Array], numbers: list[Array], mask: Array | None, limits: Sequence[int]
    ) -> tuple[Ints, Ints, Bools]:
        """Each episode's start, stop and completeness, from columns of the whole batch.

        An episode ends where one of the `flags` is set, or after one of the `limits` of steps. It
        is cut off where one of the `numbers` changes, at `mask`'s padding, and at its lane's end.
        """
        is_end, is_cut = (np.zeros(self.shape, dtype=bool) for _ in range(2))
        for column in map(self.arrange, flags):
            is_end |= column.any(axis=2)
        for column in map(self.arrange, numbers if mask is None else [*numbers, mask]):
            is_cut[:, :-1] |= (column[:, 1:] != column[:, :-1]).any(axis=2)
        if not flags:  # Without flags, only the tail of an unnumbered stream is incomplete.
            is_end |= is_cut
            is_end[:, -1:] |= bool(numbers) or not self.is_time_first
        is_cut[:, -1:] = True
        stops, _ = flat.episode_stops((is_end | is_cut).ravel(), limits)
        starts = np.append(0, stops)[:-1]
        complete = is_end.ravel()[stops - 1] | np.isin(stops - starts, limits)
        kept = slice(None) if mask is None else self.arrange(mask).any(axis=2).ravel()[starts]
        return starts[kept], stops[kept], complete[kept]
