"""A TensorDict saved with `memmap`, or a TorchRL replay buffer saved with `dumps`."""

import json
import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple
from urllib.parse import unquote

import numpy as np

from trajstore._arrays import Array, Bools, Ints
from trajstore._columns.numeric import to_user
from trajstore._columns.schema import DTYPES, MAX_COLUMNS, MAX_DEPTH, element_dtype
from trajstore._convert import convention
from trajstore._convert.lanes import Lanes
from trajstore._convert.named import ordering
from trajstore._convert.named.bundle import Rows
from trajstore._convert.reader import Choices, Files, Leaf, Reader, Record, check_size, reading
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


class _Entry(NamedTuple):
    file: Location
    """Raw numbers, or the `meta.json` that holds other values."""
    dtype: str | None = None
    shape: tuple[int, ...] = ()


class Memmap(Reader):
    takes = ("ends",)

    def __init__(self, place: Location, choices: Choices) -> None:
        super().__init__(place, choices)
        if not place.is_local:
            raise UnsupportedError(f"a memmap is read from a disk: download {place} first")
        root = place / "storage" if (place / "storage/storage_metadata.json").exists() else place
        self._entries = dict(_entries(root, ""))
        if not (batch := tuple(_json(root / "meta.json")["shape"])):
            raise UnsupportedError(f"{root} has no batch size, so there is no telling its steps")
        check_size(root, batch, bool)
        self._lanes = Lanes.of_batch(batch)
        if (storage := root / "storage_metadata.json").exists():
            writer = _json(file) if (file := root.parent / "writer/metadata.json").exists() else {}
            self._lanes = Lanes.of_buffer(batch, _json(storage)["len"], writer)
        if len(batch) == 1 and self._lanes.valid:
            self._lanes = replace(self._lanes, order=self._pulled_apart())
        self._starts, self._stops, self._complete = self._episodes()
        self.count = len(self._stops)
        self._blank = [name for name in self._entries if self._has_blank_finals(name)]

    @staticmethod
    def describes(place: Location) -> bool:
        """Whether a folder's `meta.json` is TensorDict's."""
        return b'"_type"' in (place / "meta.json").read()

    def _pulled_apart(self) -> Ints | None:
        """The order of the steps, if those of several environments were flattened together."""
        lanes = self._lanes
        if "collector/traj_ids" in self._entries:
            ids = lanes.whole(self._array("collector/traj_ids"))
            return ordering.numbered(ids).argsort(kind="stable")
        columns = {
            name: Rows(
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

    def _episodes(self) -> tuple[Ints, Ints, Bools]:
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
        """TorchRL's downloads have an `episode` column, and zeros for the finals that they lack."""
        twin = self._entries.get(f"next/{name}")
        is_paired = twin and twin.dtype in DTYPES and twin.file.exists()
        if not is_paired or "episode" not in self._entries or name in (*_OUTCOMES, "done"):
            return False
        rows = self._array(f"next/{name}")
        return not any(self._lanes.steps(rows, stop - 1, stop).any() for stop in self._stops)

    def _array(self, name: str) -> Array:
        file, dtype, shape = self._entries[name]
        with reading(file):
            if dtype is None:
                return _values(file, self._lanes.batch)
            if dtype not in DTYPES:
                raise UnsupportedError(f"{file} holds {dtype}, which cannot be stored")
            if shape[: len(self._lanes.batch)] != self._lanes.batch:
                raise ValueError(f"its shape {shape} does not begin with {self._lanes.batch}")
            if not math.prod(shape):
                return np.empty(shape, element_dtype(dtype))
            return np.memmap(file.path, element_dtype(dtype), "r", shape=shape)

    def record(self, number: int, files: Files) -> Record:
        start, stop = int(self._starts[number]), int(self._stops[number])

        def load(name: str) -> Any:
            file, dtype, shape = self._entries[name]
            if dtype is None:
                cells = files.held(name, None, partial(self._array, name))
                return self._lanes.steps(cells, start, stop).tolist()
            array = self._array(name)  # Mapped anew, or what was read would stay resident.
            check_size(file, (stop - start, *shape[len(self._lanes.batch) :]), array.dtype)
            return to_user(self._lanes.steps(array, start, stop), dtype)

        leaves = {n: Leaf(partial(load, n)) for n in self._entries if n not in _BOOKKEEPING}
        if any(name.startswith("next/") for name in leaves):
            # At the root, these say what led to a step. Under `next`, they say what it led to.
            outcomes = {
                n: leaves.pop(f"next/{n}") for n in (*_OUTCOMES, "done") if f"next/{n}" in leaves
            }
            leaves |= outcomes
            if "terminated" in outcomes and "truncated" in outcomes:
                leaves.pop("done", None)
            leaves = convention.with_next(leaves, {"": "next/"})
            leaves |= {n: replace(leaves[n], load_next=None) for n in self._blank if n in leaves}
        is_cut = (
            self._lanes.has_wrapped
            and self._lanes.is_time_first
            and not start % self._lanes.shape[1]
        )
        return Record(
            leaves, {"lacks_beginning": True} if is_cut else {}, bool(self._complete[number])
        )


def _json(file: Location) -> Any:
    with reading(file):
        return json.loads(file.read())


def _entries(folder: Location, prefix: str) -> Iterator[tuple[str, _Entry]]:
    described = _json(folder / "meta.json")
    if prefix.count("/") > MAX_DEPTH or len(described) > MAX_COLUMNS:
        raise RecursionError
    if "LazyStacked" in str(described.get("_type")):
        raise UnsupportedError(f"{folder} is a lazy stack: save it after .contiguous()")
    names = {unquote(name): name for name in folder.names()} | {x: x for x in folder.names()}
    for key, entry in described.items():
        if not isinstance(entry, dict):
            continue
        if "dtype" in entry:
            dtype = (
                "a nested tensor"
                if entry.get("is_nested")
                else entry["dtype"].removeprefix("torch.")
            )
            file = folder / names.get(f"{key}.memmap", f"{key}.memmap")
            yield prefix + key, _Entry(file, dtype, tuple(entry["shape"]))
        elif "NonTensor" in entry.get("type", ""):
            yield prefix + key, _Entry(folder / names.get(key, key) / "meta.json")
        elif "type" in entry:
            yield from _entries(folder / names.get(key, key), f"{prefix}{key}/")


def _values(file: Location, batch: tuple[int, ...]) -> Array:
    """Text and the like, as an object array of the batch's shape."""
    described = _json(file)
    if "data" not in described or any(x.endswith((".pickle", ".pkl")) for x in file.parent.names()):
        raise UnsupportedError(f"{file.parent} holds a pickle, which can run code")
    cells = [described["data"]]
    if "Stack" not in described["_type"]:
        return np.broadcast_to(np.fromiter(cells, object), batch)
    for size in batch:
        cells = [x for cell in cells for x in (cell if isinstance(cell, list) else [cell] * size)]
    return np.fromiter(cells, object).reshape(batch)
