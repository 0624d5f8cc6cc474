"""A TensorDict saved with `memmap`, or a TorchRL replay buffer saved with `dumps`."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Self
from urllib.parse import unquote

import numpy as np

from trajstore._arrays import Array, Bools, Ints
from trajstore._columns.numeric import to_user
from trajstore._columns.schema import DTYPES, MAX_COLUMNS, MAX_DEPTH, element_dtype, is_under
from trajstore._convert import convention, flat
from trajstore._convert.json_fields import Fields
from trajstore._convert.named import ordering, spellings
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
from trajstore._display import format_names, keyword, python_or_shell
from trajstore._storage.location import Location
from trajstore.errors import ArgumentError, UnsupportedError

_OUTCOMES = ("reward", "terminated", "truncated")
_END_NAMES = " ".join(convention.FLAG_NAMES.values()).split()
_FLAGS = (
    ("next/done",),
    tuple(f"next/{name}" for name in _END_NAMES),
    ("done",),
    tuple(_END_NAMES),
)
"""The end flags. Of these groups, the first that a source has is used."""
_STARTS = ("is_init", "is_first")
_NUMBERS = ("episode", "episode_id", "episode_index", "traj_id", "traj_ids", "collector/traj_ids")
_COUNTER = "step_count"
_OBSERVATIONS = ("observation", "pixels", "state")
"""What TorchRL's own datasets call them."""
_PROBED_STEPS = 16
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
        self._next_paths = _next_paths(self._entries)
        if self._lanes.has_wrapped:
            self.decisions.append(
                f"The buffer is full, and is read from its oldest row, {self._lanes.oldest:,}, "
                "where the writer's cursor is."
            )
        if len(batch) > 1:
            axis = "first" if self._lanes.is_time_first else "last"
            self.decisions.append(f"Time is the {axis} axis of the batch {list(batch)}.")
        elif self._lanes.valid:
            self._lanes = replace(self._lanes, order=self._step_order())
        self._starts, self._stops, self._complete = self._find_episodes()
        self.count = len(self._stops)
        self._blank = [path for path in _OBSERVATIONS if self._has_blank_finals(path)]
        self._dropped = self._dropped_columns()
        self.left_out |= self._dropped

    @staticmethod
    def has_tensordict_meta(location: Location) -> bool:
        """Whether a folder's `meta.json` was written by TensorDict."""
        return b'"_type"' in (location / "meta.json").read()

    def _step_order(self) -> Ints | None:
        """The order that separates environments whose steps alternate. None if none do."""
        lanes = self._lanes
        if "collector/traj_ids" in self._entries:
            ids = lanes.arrange(self._array("collector/traj_ids"))
            numbers = ordering.numbered(ids)
            if (np.diff(numbers) < 0).any():
                self.decisions.append("Steps are put together by their 'collector/traj_ids'.")
            return numbers.argsort(kind="stable")
        if (pair := self._widest_pair()) is None:
            return None
        if (envs := ordering.period(pair, None) or 1) == 1:
            return None
        self.decisions.append(
            f"The rows of {envs} environments alternate, since {pair[1].label!r} equals "
            f"{pair[0].label!r} {envs} rows later. They are pulled apart."
        )
        return (np.arange(lanes.valid) % envs).argsort(kind="stable")

    def _twins(self, path: str) -> dict[str, str]:
        """For each array of numbers under `path`, the one with its next values."""
        known, twins = self._entries, {}
        for name, entry in known.items():
            twin = self._next_paths.get(path, f"next/{path}") + name.removeprefix(path)
            if is_under(name, path) and entry.dtype in DTYPES and twin in known:
                is_alike = (known[twin].dtype, known[twin].shape) == (entry.dtype, entry.shape)
                if is_alike and entry.file.exists() and known[twin].file.exists():
                    twins[name] = twin
        return twins

    def _widest_pair(self) -> tuple[LazyRows, LazyRows] | None:
        """A column and its next values. A narrow one may stay the same from step to step."""
        twins = {name: twin for x in self._next_paths for name, twin in self._twins(x).items()}
        twins.pop(_COUNTER, None)  # Environments that step together have the same count.
        if not twins:
            return None

        def rows(name: str) -> LazyRows:
            _, dtype, shape = self._entries[name]
            shape = self._lanes.valid, *shape[1:]
            return LazyRows(name, shape, element_dtype(str(dtype)), partial(self._steps, name))

        name = max(twins, key=lambda name: math.prod(self._entries[name].shape))
        return rows(name), rows(twins[name])

    def _steps(self, name: str, start: int, stop: int) -> Array:
        return self._lanes.steps(self._array(name), start, stop)

    def _find_episodes(self) -> tuple[Ints, Ints, Bools]:
        known, ends = self._entries, self.choices.ends
        self.ends = "with each trajectory"
        if ends is None:
            flags = next((some for some in _FLAGS if known.keys() & some), ())
            ends = tuple(name for name in (*flags, *_NUMBERS) if name in known)
            ends = ends or tuple(name for name in (*_STARTS, _COUNTER) if name in known)[:1]
            if not ends and self._lanes.is_time_first:
                self.ends = self._ends_without_marks()
        if ends:
            self.ends = " or ".join(map(_describe_end, ends))
        names = [end for end in ends if isinstance(end, str)]
        if unknown := [name for name in names if name not in known]:
            raise ArgumentError(
                f"{keyword('ends')} names {format_names(unknown)}; there are only "
                f"{format_names(known)}"
            )
        if _MASK in known:
            self.decisions.append(f"Steps where {_MASK!r} is false are padding, and are left out.")
        lanes = self._lanes
        columns = {name: lanes.arrange(self._array(name)) for name in names}
        numbers = [columns.pop(name) for name in _NUMBERS if name in columns]
        # A start says that the step before it was an end.
        starts = [columns.pop(name)[:, 1:] for name in _STARTS if name in columns]
        if _COUNTER in columns:
            starts.append(np.diff(columns.pop(_COUNTER).astype(np.int64), axis=1) <= 0)
        return lanes.episodes(
            flags=[*columns.values(), *(np.pad(x, [(0, 0), (0, 1), (0, 0)]) for x in starts)],
            numbers=numbers,
            mask=lanes.arrange(self._array(_MASK)) if _MASK in known else None,
            limits=[end for end in ends if isinstance(end, int)],
        )

    def _ends_without_marks(self) -> str:
        """Where episodes end if no flag, label or counter says. Raises if nothing shows that."""
        for path in self._next_paths:
            for name, twin in self._twins(path).items():
                count = min(self._lanes.shape[1], _PROBED_STEPS)
                differs = convention.find_resets(*(self._steps(x, 0, count) for x in (name, twin)))
                if not (len(differs) and differs.all()):
                    return f"where {twin!r} is not the following row of {name!r}"
        raise ArgumentError(
            f"nothing in {self.location} shows where its episodes end. {keyword('ends')} takes a "
            f"flag among {format_names(self._entries)}, or a number of steps; "
            f"{python_or_shell('ends=[]', '--ends none')} says that nothing cuts"
        )

    def _has_blank_finals(self, path: str) -> bool:
        """Whether the final values under `path` are the zeros that TorchRL's downloads put there.

        Zeros can be a real state, such as a goal. So every episode must end in nothing but zeros,
        and the arrays must be those of Open X, or a time limit must have led there too.
        """
        known, lasts = self._entries, self._stops[self._complete] - 1
        if not (twins := self._twins(path)) or not len(lasts):
            return False

        def is_ever_set(name: str) -> bool:
            rows = self._array(name)
            return any(self._lanes.steps(rows, last, last + 1).any() for last in lasts)

        if any(map(is_ever_set, twins.values())):
            return False
        if {"episode", "is_init"} <= known.keys() and "collector/traj_ids" not in known:
            evidence = "as in TorchRL's copies of Open X, which have these arrays"
        elif "next/truncated" in known and is_ever_set("next/truncated"):
            evidence = "even at a time limit"
        else:
            return False
        self.decisions.append(
            f"Each episode's last next {path!r} is all zeros, {evidence}. So those are "
            "placeholders, and no final values."
        )
        return True

    def _dropped_columns(self) -> dict[str, str]:
        """The arrays that are not taken, and why."""
        known = self._entries
        dropped = {name: "TorchRL's own bookkeeping" for name in _BOOKKEEPING if name in known}
        for name in (*_OUTCOMES, "done"):
            if name in known and f"next/{name}" in known:
                dropped[name] = "it is of the step before, and the step's own is under 'next'"
        if {"next/terminated", "next/truncated"} <= known.keys():
            reason = "'next/terminated' and 'next/truncated' say the same"
            dropped |= {name: reason for name in ("done", "next/done") if name in known}
        return dropped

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

        leaves = {n: Leaf(partial(load, n)) for n in self._entries if n not in self._dropped}
        origins = {n: f"next/{n}" for n in (*_OUTCOMES, "done") if f"next/{n}" in leaves}
        leaves |= {name: leaves.pop(origin) for name, origin in origins.items()}
        leaves = convention.pair_with_next(leaves, self._next_paths)
        for name in leaves:
            if any(is_under(name, path) for path in self._blank):
                leaves[name] = replace(leaves[name], load_next=None)
        is_cut = (
            self._lanes.has_wrapped
            and self._lanes.is_time_first
            and not start % self._lanes.shape[1]
        )
        attrs = {"lacks_beginning": True} if is_cut else {}
        return SourceRecord(leaves, attrs, bool(self._complete[number]), origins, self._dropped)


def _next_paths(names: Collection[str]) -> dict[str, str]:
    """For each column or group, where its next values are: under `next`, or by another name."""
    own = [name for name in names if name not in (*_OUTCOMES, *_END_NAMES)]
    roots = dict.fromkeys(name.partition("/")[0] for name in own if f"next/{name}" in names)
    return spellings.next_paths(names) | {root: f"next/{root}" for root in roots}


def _describe_end(end: str | int) -> str:
    if isinstance(end, int):
        return f"after {end:,} steps"
    if end in (*_STARTS, _COUNTER):
        return f"before {end!r} {'begins again' if end == _COUNTER else 'is set'}"
    return f"where {end!r} {'changes' if end in _NUMBERS else 'is set'}"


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
        """Each episode's start, stop and completeness, from columns that are arranged.

        An episode ends where one of the `flags` is set, or after one of the `limits` of steps. It
        is cut off where one of the `numbers` changes, at `mask`'s padding, and at its lane's end.
        """
        is_end, is_cut = (np.zeros(self.shape, dtype=bool) for _ in range(2))
        for column in flags:
            is_end |= column.any(axis=2)
        for column in numbers if mask is None else [*numbers, mask]:
            is_cut[:, :-1] |= (column[:, 1:] != column[:, :-1]).any(axis=2)
        if not flags:  # Without flags, only the tail of an unnumbered stream is incomplete.
            is_end |= is_cut
            is_end[:, -1:] |= bool(numbers) or not self.is_time_first
        is_cut[:, -1:] = True
        stops, _ = flat.episode_stops((is_end | is_cut).ravel(), limits)
        starts = np.append(0, stops)[:-1]
        complete = is_end.ravel()[stops - 1] | np.isin(stops - starts, limits)
        kept = slice(None) if mask is None else mask.any(axis=2).ravel()[starts]
        return starts[kept], stops[kept], complete[kept]
