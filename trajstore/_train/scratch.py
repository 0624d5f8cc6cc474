"""A replay buffer's `scratch`: values for each step that the learner rewrites.

Steps are numbered in the order of their arrival, and step n has the slot `n % capacity` of a
temporary file. A slot records which step was written to it, so eviction has nothing to clear.
"""

import tempfile
import weakref
from collections.abc import Mapping
from typing import Any

import numpy as np

from trajstore._arrays import Array, Ints, as_array
from trajstore._columns.schema import Schema, check_names, flatten
from trajstore._display import format_names
from trajstore.errors import ArgumentError, ArgumentTypeError, MissingColumnError, storage_errors

_GROWTH_BYTES = 4 << 20
_UNBOUNDED = 1 << 62


class Scratch:
    """The columns of `scratch`. A negative step number stands for no step."""

    def __init__(self, initial: Mapping[str, Any]) -> None:
        leaves = flatten(initial)
        self._columns = {name: _ScratchFile(name, x, 1) for name, x in leaves.items()}
        self.step_bytes = sum(x.initial.nbytes for x in self._columns.values())

    def check_apart_from(self, schema: Schema) -> None:
        """Raise if a scratch name is invalid, or would hide a column in a batch."""
        if self._columns:
            check_names([*schema, *self._columns])
        if taken := [x for x in self._columns if x in schema or x.split("/")[0] == "next"]:
            raise ArgumentError(f"batches have {taken[0]!r} already: rename it in scratch=")

    def read(self, numbers: Ints) -> dict[str, Array]:
        """Each column at the steps `numbers`, `[B, length]`."""
        return {name: column.read(numbers) for name, column in self._columns.items()}

    def write(self, numbers: Ints, values: Mapping[str, Any], capacity: float) -> None:
        """Set some columns at the steps `numbers`, `[B, length]`. After an error, none is set.

        `capacity` is the buffer's, or infinity. It may change from one call to the next.
        """
        checked, slots = {}, int(min(capacity, _UNBOUNDED))
        for name, given in flatten(values).items():
            if name not in self._columns:
                raise MissingColumnError(f"scratch has no {name!r}: {format_names(self._columns)}")
            checked[name] = self._columns[name].check(given, numbers.shape)
            if self._columns[name].capacity < slots:
                self._columns[name] = self._columns[name].with_capacity(slots)
            self._columns[name].make_room(int(numbers.max(initial=-1)))
        for name, rows in checked.items():
            # Of two values for one step, the one later in its slice wins: it has more context.
            self._columns[name].write(numbers.T, rows.swapaxes(0, 1))

    def clear(self) -> None:
        for column in self._columns.values():
            column.clear()


class _ScratchFile:
    """One column. Its file has no name, so the system frees it however the process ends."""

    def __init__(self, name: str, initial: Any, capacity: int) -> None:
        self._name, self.capacity = name, capacity
        self.initial = as_array(initial).copy()
        if self.initial.dtype.kind not in "biuf":
            raise ArgumentTypeError(
                f"scratch {name!r} must be bools, integers or floats, not {self.initial.dtype}"
            )
        value = ("value", self.initial.dtype, self.initial.shape)
        self._slots: Array = np.empty(0, np.dtype([("step", np.int64), value], align=True))
        """`step` is the number of the step that was written, plus 1. So zeros are empty slots."""
        with storage_errors(f"make a temporary file for scratch {name!r}"):
            self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def with_capacity(self, capacity: int) -> "_ScratchFile":
        """A copy in a file with more slots."""
        larger = _ScratchFile(self._name, self.initial, capacity)
        numbers = self._slots["step"] - 1
        larger.make_room(int(numbers.max(initial=-1)))
        # Oldest first, since an evicted step may get the same slot as a later one.
        order = numbers.argsort()
        for rows in np.array_split(order, 1 + self._slots.nbytes // _GROWTH_BYTES):
            larger.write(numbers[rows], self._slots["value"][rows])
        return larger

    def read(self, numbers: Ints) -> Array:
        slots = numbers % self.capacity
        is_written = (numbers >= 0) & (slots < len(self._slots))
        is_written[is_written] = self._slots["step"][slots[is_written]] == numbers[is_written] + 1
        if is_written.all():
            return np.asarray(self._slots["value"][slots])
        values = np.full(numbers.shape + self.initial.shape, self.initial)
        values[is_written] = self._slots["value"][slots[is_written]]
        return values

    def check(self, given: Any, leading: tuple[int, ...]) -> Array:
        """`given` in the declared dtype. Floats may be rounded, and nothing else may change."""
        values, dtype, shape = as_array(given), self.initial.dtype, leading + self.initial.shape
        if values.shape != shape:
            raise ArgumentError(f"scratch {self._name!r} needs shape {shape}, not {values.shape}")
        are_integers = values.dtype.kind in "iu" and dtype.kind in "iu"
        if not (are_integers or np.can_cast(values.dtype, dtype, "same_kind")):
            raise ArgumentTypeError(f"scratch {self._name!r} is {dtype}, and not {values.dtype}")
        try:
            with np.errstate(over="raise", under="ignore"):
                cast = values.astype(dtype, copy=False)
        except FloatingPointError:
            cast = None
        if cast is None or (are_integers and (cast != values).any()):
            raise ArgumentError(f"a value for scratch {self._name!r} does not fit in {dtype}")
        return cast

    def make_room(self, newest: int) -> None:
        """Grow the file to have a slot for every step up to `newest`."""
        count, dtype = min(newest + 1, self.capacity), self._slots.dtype
        if count <= len(self._slots):
            return
        count = min(
            max(count, len(self._slots) * 9 // 8) + _GROWTH_BYTES // dtype.itemsize, self.capacity
        )
        # Real zeros take their room now. With holes, a full disk would kill the process later.
        with storage_errors(f"grow scratch {self._name!r} in {tempfile.gettempdir()} (TMPDIR)"):
            while (missing := count * dtype.itemsize - self._file.seek(0, 2)) > 0:
                self._file.write(bytes(min(missing, _GROWTH_BYTES)))
            self._slots = np.memmap(self._file, dtype, "r+", shape=count).view(np.ndarray)

    def write(self, numbers: Ints, values: Array) -> None:
        is_step = numbers >= 0
        slots = numbers[is_step] % self.capacity
        self._slots["value"][slots] = values[is_step]
        self._slots["step"][slots] = numbers[is_step] + 1

    def clear(self) -> None:
        self._slots["step"] = 0
