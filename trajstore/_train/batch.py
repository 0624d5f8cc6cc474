"""The one function that turns slices' addresses into a batch."""

from collections.abc import Callable, Mapping
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Protocol, Self

import numpy as np

from trajstore._arrays import Array, Bools, Floats, Ints, find
from trajstore._columns import values
from trajstore._columns.kinds import kind_of
from trajstore._columns.schema import Column, Schema, ancestors, expand, nest
from trajstore._format.state import State
from trajstore._read.selection import Selection
from trajstore._read.source import Allocate, Options, allocate
from trajstore._train.framework import Framework
from trajstore._train.limits import check_fits
from trajstore.errors import ArgumentError

_CELL_BYTES = 100
# What drawing and locating take at their peak. For narrow columns that outweighs the batch.
_DRAW_BYTES = 170
_ADDRESS_BYTES = 50


class Columns(NamedTuple):
    """These fields of a `State`."""

    schema: Schema
    keys: Mapping[str, str]

    @classmethod
    def of(cls, state: State) -> Self:
        return cls(state.schema, state.keys)


@dataclass(frozen=True, eq=False)
class Draw:
    """The slices of one batch, with all that another process needs to read them. Each is `[B]`."""

    episodes: Ints
    starts: Ints
    firsts: Ints
    stops: Ints
    """With `firsts`, the steps that each episode had when the slices were drawn."""
    store: str
    position: int
    """With `store`, the entry of the log as of which they were drawn."""
    state: State | None
    columns: Columns | None
    """Those of that entry, if they may not be those of every other."""
    weights: Floats | None
    spare_seed: int | None
    """If given, slices that are evicted before they are read are drawn again with this seed."""
    attrs: Mapping[str, Array] | None = None
    """The episodes' attributes as of that entry, by their paths in the batch."""
    is_grouped: bool = False
    """Whether these are whole episodes that were put together for their lengths."""

    @classmethod
    def of(
        cls,
        selection: Selection,
        positions: Ints,
        starts: Ints,
        weights: Floats | None = None,
        spare_seed: int | None = None,
        attrs: Mapping[str, Array] | None = None,
    ) -> Self:
        episodes, state = selection.episodes, selection.state
        slices = episodes.id[positions], starts, episodes.start[positions], episodes.stop[positions]
        columns = Columns.of(state) if state.edited >= 0 else None
        return cls(*slices, state.store, state.number, state, columns, weights, spare_seed, attrs)

    def rows(self, which: Ints) -> Self:
        fields = vars(self).items()
        arrays: dict[str, Any] = {
            name: field[which] for name, field in fields if isinstance(field, np.ndarray)
        }
        attrs = self.attrs and {path: column[which] for path, column in self.attrs.items()}
        return replace(self, **arrays, attrs=attrs)

    def are_whole_in(self, state: State) -> Bools:
        """Whether each episode still has all the steps that it had."""
        positions, is_whole = find(state.index.episodes.id, self.episodes)
        now = state.index.episodes.rows(positions[is_whole])
        has_beginning = now.start == self.firsts[is_whole]
        is_whole[is_whole] = has_beginning & (now.stop >= self.stops[is_whole])
        return is_whole

    def __reduce__(self) -> tuple[Any, ...]:
        return Draw, tuple(vars(replace(self, state=None)).values())


class Gatherer(Protocol):
    """A `Source`, or what stands in for one."""

    @property
    def options(self) -> Options: ...

    @property
    def gather(self) -> Callable[..., None]: ...


class _Timing(NamedTuple):
    """Columns with the same timing are read at the same steps, so these are located once."""

    offsets: tuple[int, ...] | None
    has_final: bool
    has_next: bool


class Layout:
    """Which steps of which columns a slice holds."""

    def __init__(
        self,
        made_for: Columns,
        schema: Schema,
        length: int,
        next: tuple[str, ...],
        offsets: Mapping[str, tuple[int, ...]],
        framework: Framework,
    ) -> None:
        self.schema, self._framework = schema, framework
        self.made_for, self._length = made_for, length
        self._next = expand(next, schema) if schema else []
        self._offsets: dict[str, tuple[int, ...]] = {}
        for path in sorted(offsets, key=len) if schema else ():  # The most specific path wins.
            self._offsets |= dict.fromkeys(expand(path, schema), offsets[path])
        taken = {*schema, *(group for name in schema for group in ancestors(name))}
        for name in self._next:
            if not schema[name].final:
                raise ArgumentError(
                    f"next= needs the value that follows each episode's last step, but {name!r} "
                    f"was stored without final=. {self._instead_of_next(name)}"
                )
            path = f"next/{name}"
            if path in taken or any(group in schema for group in ancestors(path)):
                raise ArgumentError(f"next= would hide the store's own column {path!r}: drop that")
        halves = [
            name
            for name, column in schema.items()
            if column.dtype == "bfloat16" and column._is_array
        ]
        self._bfloat16 = [*halves, *(f"next/{name}" for name in halves if name in self._next)]
        self._padded = self._grouped(is_padded=True)
        self._inside = self._grouped(is_padded=False)

    def _instead_of_next(self, name: str) -> str:
        offsets = f"{{{name!r}: range({self._length + 1})}}"
        return f"Read it one step longer instead, with offsets={offsets}"

    def _grouped(self, is_padded: bool) -> dict[_Timing, dict[str, Column]]:
        groups: dict[_Timing, dict[str, Column]] = {}
        for name, column in self.schema.items():
            offsets, has_next = self._offsets.get(name), name in self._next
            # A slice that lies inside its episode never reaches the final value by itself.
            has_final = column.final and (is_padded or has_next or offsets is not None)
            groups.setdefault(_Timing(offsets, has_final, has_next), {})[name] = column
        return groups

    @cached_property
    def slice_bytes(self) -> int:
        return sum(
            (column._row_bytes if column._is_array else _CELL_BYTES)
            * (len(timing.offsets) if timing.offsets else self._length)
            * (1 + timing.has_next)
            for timing, columns in self._inside.items()
            for column in columns.values()
        )

    @cached_property
    def peak_bytes(self) -> int:
        """The memory that it takes to draw and read one slice."""
        steps = max([self._length, *map(len, self._offsets.values())])
        return self.slice_bytes + _DRAW_BYTES + _ADDRESS_BYTES * steps

    @cached_property
    def _steps(self) -> Ints:
        return np.arange(self._length)

    def read(self, source: Gatherer, draw: Draw, empty: Allocate, threads: int) -> dict[str, Any]:
        """The leaves of a batch by path, as arrays and lists."""
        check_fits(len(draw.starts), self.peak_bytes)
        starts, first, stop = draw.starts[:, None], draw.firsts[:, None], draw.stops[:, None]
        window = starts + self._steps
        is_inside = bool(((starts >= first) & (starts + self._length <= stop)).all())
        leaves = self._columns(source, draw, window, is_inside, empty, threads)
        mask = np.ones(window.shape, bool) if is_inside else (window >= first) & (window < stop)
        self._described(leaves, draw)["_mask"] = mask
        return leaves

    def _columns(
        self,
        source: Gatherer,
        draw: Draw,
        window: Ints,
        is_inside: bool,
        empty: Allocate,
        threads: int,
    ) -> dict[str, Any]:
        """The leaves that hold the steps `window`, `[B, T]`, or those at a column's offsets."""
        leaves: dict[str, Any] = dict.fromkeys(self.schema)
        for timing, columns in (self._inside if is_inside else self._padded).items():
            times = window if timing.offsets is None else window[:, :1] + np.array(timing.offsets)
            steps = [times, times + 1] if timing.has_next else [times]
            if timing.offsets is not None or not is_inside:
                first, stop = draw.firsts[:, None], draw.stops[:, None]
                last = stop if timing.has_final else stop - 1
                steps = [np.minimum(np.maximum(wanted, first), last) for wanted in steps]
            outs = [allocate(columns, times.shape, empty) for _ in steps]
            keys = self.made_for.keys
            source.gather(
                draw.state, draw.episodes, steps, outs, keys=keys, cache=True, threads=threads
            )
            for prefix, out in zip(("", "next/"), outs, strict=False):
                for name, stored in out.items():
                    leaves[prefix + name] = self._leaf(source, name, stored)
            for name in columns if timing.offsets is not None else ():
                leaves[f"_masks/{name}"] = steps[0] == times
        return leaves

    def _described(self, leaves: dict[str, Any], draw: Draw) -> dict[str, Any]:
        """`leaves`, with those added that have one value a slice."""
        leaves["_episode"], leaves["_start"] = draw.episodes.copy(), draw.starts.copy()
        leaves["_length"] = draw.stops.copy()
        if draw.weights is not None:
            leaves["_weight"] = draw.weights.astype(np.float32)
        for path, column in draw.attrs.items() if draw.attrs else ():
            is_list = column.dtype == object
            leaves[path] = list(map(deepcopy, column)) if is_list else column.copy()
        return leaves

    def batch(self, leaves: dict[str, Any], rows: slice = slice(None)) -> dict[str, Any]:
        """Some slices of what was read, nested, and as the framework's arrays."""
        from_numpy, batch = self._framework.from_numpy, {}
        for name, leaf in leaves.items():
            batch[name] = leaf[rows] if type(leaf) is list else from_numpy(leaf[rows])
        for name in self._bfloat16:
            batch[name] = self._framework.as_bfloat16(batch[name])
        return nest(batch)

    def _leaf(self, source: Gatherer, name: str, stored: Array) -> Any:
        column = self.schema[name]
        if column._is_array:
            return stored
        is_bfloat16 = column.dtype == "bfloat16" and kind_of(column).holds_arrays
        if is_bfloat16:  # As bits, since a store would give torch's tensors.
            column = replace(column, dtype="uint16")
        cells = values.load(name, column, stored, trusted=source.options.trusted)
        if kind_of(column).holds_arrays:
            cells = [list(map(self._framework.from_numpy, row)) for row in cells]
        if is_bfloat16:
            cells = [list(map(self._framework.as_bfloat16, row)) for row in cells]
        return cells
