"""A TensorDict saved with `memmap`, or a TorchRL replay buffer saved with `dumps`.

Both are read as lanes of steps, `[lanes, time, ...]`: one lane for a flat one, else one for each
environment or stored trajectory.
"""

import json
import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple
from urllib.parse import unquote

import numpy as np

from trajstore._arrays import Array, Bools
from trajstore._errors import ArgumentError, UnsupportedError
from trajstore._importing import convention
from trajstore._importing.formats import flat
from trajstore._importing.reader import Choices, Files, Leaf, Reader, Record, check_size, reading
from trajstore._segment.numeric import to_user
from trajstore._segment.schema import DTYPES, MAX_COLUMNS, MAX_DEPTH, element_dtype, listing
from trajstore._storage.place import Place

_OUTCOMES = ("reward", "terminated", "truncated")
_FLAGS = (
    ("next/done",),
    ("next/terminated", "next/truncated"),
    ("done",),
    ("terminated", "truncated"),
)
_NUMBERS = ("episode", "collector/traj_ids")
_BOOKKEEPING = ("index", "collector/traj_ids", "collector/mask")


class _Entry(NamedTuple):
    file: Place
    """Raw numbers, or the `meta.json` that holds other values."""
    dtype: str | None = None
    shape: tuple[int, ...] = ()


class Memmap(Reader):
    takes = ("ends",)

    def __init__(self, place: Place, choices: Choices) -> None:
        super().__init__(place, choices)
        if not place.is_local:
            raise UnsupportedError(f"a memmap is read from a disk: download {place} first")
        root = place / "storage" if (place / "storage/storage_metadata.json").exists() else place
        self._entries = dict(_entries(root, ""))
        self._batch = tuple(_json(root / "meta.json")["shape"])
        if not self._batch:
            raise UnsupportedError(f"{root} has no batch size, so there is no telling its steps")
        check_size(root, self._batch, bool)
        self._is_time_first, self._valid, self._oldest = False, self._batch[0], 0
        self._has_wrapped = False
        if (root / "storage_metadata.json").exists():
            self._measure(root)
        self._find_episodes()
        self._blank = [name for name in self._entries if self._has_blank_finals(name)]

    @staticmethod
    def describes(place: Place) -> bool:
        """Whether a folder's `meta.json` is TensorDict's."""
        return b'"_type"' in (place / "meta.json").read()

    def _measure(self, root: Place) -> None:
        """A buffer is a ring along its first axis: time if `ndim=2`, when `len` counts steps."""
        length = _json(root / "storage_metadata.json")["len"]
        writer = _json(file) if (file := root.parent / "writer/metadata.json").exists() else {}
        (rows, *rest), cursor = self._batch, writer.get("cursor")
        envs = math.prod(rest)
        is_filling = cursor is not None and writer.get("write_count", cursor) < rows
        self._is_time_first = bool(rest) and (
            length > rows or (is_filling and length == (cursor or 0) * envs)
        )
        if rest and cursor is None and length < rows and not length % envs:
            raise UnsupportedError(
                f"without {file}, there is no telling which axis of {root} is time"
            )
        self._valid = length // envs if self._is_time_first else length
        if not 0 <= self._valid <= rows:
            raise ValueError(f"it declares {length} rows, and has room for {rows}")
        self._oldest = (cursor or 0) % rows if self._valid == rows else 0
        self._has_wrapped = bool(self._oldest) or writer.get("write_count", 0) > rows

    @property
    def _is_ring_of_steps(self) -> bool:
        return self._is_time_first or len(self._batch) == 1

    def _find_episodes(self) -> None:
        names, ends = self._entries, self.choices.ends
        if ends is None:
            flags: list[str] = next(
                filter(None, ([x for x in some if x in names] for some in _FLAGS)), []
            )
            ends = (*flags, *(name for name in _NUMBERS if name in names))
        if unknown := [end for end in ends if isinstance(end, str) and end not in names]:
            raise ArgumentError(
                f"ends= names {listing(unknown)}, but there are only {listing(names)}"
            )
        lanes, self._length = self._lanes(np.broadcast_to(False, self._batch)).shape
        if self._is_ring_of_steps:
            self._length = self._valid
        else:
            lanes = lanes // self._batch[0] * self._valid
        is_end, is_break = (np.zeros((lanes, self._length), dtype=bool) for _ in range(2))
        has_flags = False
        for name in (end for end in ends if isinstance(end, str)):
            if name in _NUMBERS:
                numbers = self._whole(name).reshape(*is_end.shape, -1)
                is_break[:, :-1] |= (numbers[:, 1:] != numbers[:, :-1]).any(axis=2)
            else:
                is_end |= self._flags(name, is_end.shape)
                has_flags = True
        is_real = np.ones_like(is_end)
        if "collector/mask" in names:  # Trajectories that were padded to one length.
            is_real = self._flags("collector/mask", is_end.shape)
            is_break[:, :-1] |= is_real[:, 1:] != is_real[:, :-1]
        if not has_flags:  # Then only a lane that was still being written is known to be cut off.
            is_end |= is_break
            is_end[:, -1:] |= not self._is_ring_of_steps or any(x in _NUMBERS for x in ends)
        is_break[:, -1:] = True
        stops, _ = flat.bounds((is_end | is_break).ravel(), ends)
        starts = np.append(0, stops[:-1])[: len(stops)]
        complete = (is_end | ~is_break).ravel()[stops - 1] | np.isin(
            stops - starts, [x for x in ends if isinstance(x, int)]
        )
        kept = is_real.ravel()[starts]
        self._starts, self._stops, self._complete = starts[kept], stops[kept], complete[kept]
        self.count = len(self._stops)

    def _has_blank_finals(self, name: str) -> bool:
        """TorchRL's downloads have an `episode` column, and zeros for the finals that they lack."""
        twin = self._entries.get(f"next/{name}")
        is_seen = name.partition("/")[0] not in (*_OUTCOMES, "done")
        if not (twin and twin.dtype in DTYPES and is_seen and "episode" in self._entries):
            return False
        if len(self._batch) > 1 or not self.count or not twin.file.exists():
            return False
        rows, lasts = self._array(f"next/{name}"), (self._stops - 1 + self._oldest) % self._batch[0]
        return not any(rows[last].any() for last in lasts)

    def _flags(self, name: str, shape: tuple[int, ...]) -> Bools:
        return np.asarray(self._whole(name).reshape(*shape, -1).any(axis=2))

    def _lanes(self, array: Array) -> Array:
        """`[lanes, time, ...]`, in the order of the file."""
        values = array.shape[len(self._batch) :]
        if self._is_ring_of_steps:
            return array.reshape(self._batch[0], math.prod(self._batch[1:]), *values).swapaxes(0, 1)
        return array.reshape(math.prod(self._batch[:-1]), self._batch[-1], *values)

    def _whole(self, name: str) -> Array:
        array, axis = self._lanes(self._array(name)), int(self._is_ring_of_steps)
        check_size(self._entries[name].file, array.shape, array.dtype)
        per_row = array.shape[axis] // self._batch[0]
        rows = np.arange(self._valid * per_row) + self._oldest * per_row
        return np.asarray(array.take(rows, axis, mode="wrap"))

    def _array(self, name: str) -> Array:
        file, dtype, shape = self._entries[name]
        with reading(file):
            if dtype is None:
                return _values(file, self._batch)
            if dtype not in DTYPES:
                raise UnsupportedError(f"{file} holds {dtype}, which cannot be stored")
            if shape[: len(self._batch)] != self._batch:
                raise ValueError(f"its shape {shape} does not begin with {self._batch}")
            if not math.prod(shape):
                return np.empty(shape, element_dtype(dtype))
            return np.memmap(file.path, element_dtype(dtype), "r", shape=shape)

    def record(self, number: int, files: Files) -> Record:
        lane, start = divmod(int(self._starts[number]), self._length)
        length = int(self._stops[number] - self._starts[number])

        def load(name: str) -> Any:
            file, dtype, shape = self._entries[name]
            check_size(file, (length, *shape[len(self._batch) :]), "u1")
            # Numbers are mapped anew each time, or every page that was read would stay resident.
            opened = partial(self._array, name)
            array = self._lanes(opened() if dtype else files.held(name, None, opened))
            if self._is_ring_of_steps:
                rows = array[lane][
                    (np.arange(start, start + length) + self._oldest) % self._batch[0]
                ]
            else:
                first = self._oldest * (len(array) // self._batch[0])
                rows = np.array(array[(lane + first) % len(array), start : start + length])
            return to_user(np.asarray(rows), dtype) if dtype else rows.tolist()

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
        is_cut = self._has_wrapped and self._is_ring_of_steps and not start
        return Record(
            leaves, {"lacks_beginning": True} if is_cut else {}, bool(self._complete[number])
        )


def _json(file: Place) -> Any:
    with reading(file):
        return json.loads(file.read())


def _entries(folder: Place, prefix: str) -> Iterator[tuple[str, _Entry]]:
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


def _values(file: Place, batch: tuple[int, ...]) -> Array:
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
