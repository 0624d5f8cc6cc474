"""The layout of a batch: how a draw is read into one, and how batches are padded and joined.

A *leaf* is one array or list of a batch, named by its path, as in "next/observation". The leaves
that hold steps have one of three shapes:

    slices            [B, length, ...]     `_mask` is False where a slice sticks out of its episode
    padded episodes   [B, longest, ...]    the last step repeats, and there `_mask` is False
    packed episodes   [total steps, ...]   episode i has the rows `_offsets[i]` to `_offsets[i + 1]`

The leaf of an optional column has a twin, "_present/" and its path, with the same leading axes.
"""

from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple, Protocol

import numpy as np

from trajstore._arrays import Array, Ints, memory_limit, ranges, run_starts
from trajstore._columns import values
from trajstore._columns.kinds import kind_of
from trajstore._columns.schema import PRESENT, Column, Schema, ancestors, expand, flatten, nest
from trajstore._columns.signals import Seconds
from trajstore._read.source import Allocate, Options, allocate
from trajstore._train.block_groups import BlockGatherer, Reach
from trajstore._train.framework import NUMPY, Framework
from trajstore._train.n_step import Returns
from trajstore._train.relative import Relative
from trajstore._train.seconds import TimedColumn, TimedRead
from trajstore._train.slices import Draw, StoreColumns, Whole, Window
from trajstore.errors import ArgumentError, TooLargeError

Leaves = dict[str, Any]
Offsets = Mapping[str, tuple[int, ...] | Seconds]

_CELL_BYTES = 100  # A guess at one value of a column that is not a tensor.
# The peak memory of drawing a slice and locating a step. It can exceed that of the columns.
_DRAW_BYTES = 170
_ADDRESS_BYTES = 50
_ALWAYS_FITS = 64 << 20  # Asking for the memory limit would take longer than a small gather.
_EPISODE_ADVICE = "Lower batch_size or max_length, use batch_steps, or select fewer columns"


def check_fits(
    slices: int,
    slice_bytes: int,
    advice: str = "Lower batch_size or length, or select fewer columns",
) -> None:
    """Raise `TooLargeError` if that many slices would not fit in memory."""
    size = slices * slice_bytes
    if size > _ALWAYS_FITS and size > memory_limit():
        raise TooLargeError(
            f"{slices:,} slices of about {slice_bytes:,} bytes each do not fit in this machine's "
            f"{memory_limit() / 1e9:,.1f} GB of memory. {advice}"
        )


class Gatherer(Protocol):
    """The part of `Source` that a layout uses. A replay buffer and blocks have it too."""

    @property
    def options(self) -> Options: ...

    @property
    def gather(self) -> Callable[..., None]: ...


class _Timing(NamedTuple):
    """Which steps of a column are read. Columns with the same timing share one gather."""

    offsets: tuple[int, ...] | None
    has_final: bool
    has_next: bool


class BatchLayout:
    """Knows which steps of which columns a batch holds, and reads them.

    Args:
        store_columns: The store's columns. When they change, the dataset makes a new layout.
        schema: The columns to read.
        window: The shape of a slice, or `Whole` for whole episodes.
        next, offsets: As for `SliceDataset`.
        framework: The library whose arrays the batches hold.
        relative: Each paired `Relative`, with its state's name in `store_columns`.
        returns: For `n_step`.
    """

    def __init__(
        self,
        store_columns: StoreColumns,
        schema: Schema,
        window: Window,
        next: tuple[str, ...],
        offsets: Offsets,
        framework: Framework,
        relative: Mapping[Relative, str] = {},
        returns: Returns | None = None,
    ) -> None:
        self._returns = returns
        self.store_columns, self.schema = store_columns, schema
        self._window, self._framework, self._relative = window, framework, relative
        self._offsets_by_path = offsets
        self._episode_window = window if isinstance(window, Whole) else None
        self._length = 1 if self._episode_window else window.length
        self._every, self._span = window.every, window.span
        self._next = expand(next, schema) if schema else []
        self._check_next()
        self._offsets: dict[str, tuple[int, ...] | Seconds] = {}
        for path in sorted(offsets, key=len) if schema else ():  # The most specific path wins.
            steps = offsets[path]
            if not isinstance(steps, Seconds):
                steps = tuple(step * window.every for step in steps)
            self._offsets |= dict.fromkeys(expand(path, schema), steps)
        self._timed = {
            name: TimedColumn(name, schema[name], seconds, store_columns)
            for name, seconds in self._offsets.items()
            if isinstance(seconds, Seconds)
        }
        bfloat16 = [name for name, x in schema.items() if x.dtype == "bfloat16" and x._is_array]
        self._bfloat16 = [*bfloat16, *(f"next/{name}" for name in bfloat16 if name in self._next)]
        self._timings_inside = self._group_by_timing(sticks_out=False)
        self._timings_sticking_out = self._group_by_timing(sticks_out=True)

    def only(self, names: Sequence[str]) -> "BatchLayout":
        """A layout that reads just the columns `names`, and never packs episodes."""
        schema = {name: self.schema[name] for name in names}
        paths = {*names, *(group for name in names for group in ancestors(name))}
        offsets = {path: x for path, x in self._offsets_by_path.items() if path in paths}
        relative = {x: state for x, state in self._relative.items() if x.column in schema}
        window = self._window
        if isinstance(window, Whole):
            window = replace(window, is_packed=False)
        return BatchLayout(self.store_columns, schema, window, (), offsets, NUMPY, relative)

    @cached_property
    def _states(self) -> Schema:
        """The columns that `Relative` reads at each slice's start."""
        states = {name: self.store_columns.schema[name] for name in self._relative.values()}
        return states | {PRESENT + name: x._presence for name, x in states.items() if x.optional}

    def _check_next(self) -> None:
        schema = self.schema
        if both := [x.column for x in self._relative if x.column in self._next]:
            raise ArgumentError(f"{both[0]!r} cannot be both relative and in next=: use offsets=")
        taken = {*schema, *(group for name in schema for group in ancestors(name))}
        for name in self._next:
            if not schema[name].final:
                offsets = f"{{{name!r}: range({self._length + 1})}}"
                advice = f"Read it one step longer instead, with offsets={offsets}"
                if self._episode_window:
                    advice = "Shift it by one step in a transform instead"
                raise ArgumentError(
                    f"next= needs the value that follows each episode's last step, but {name!r} "
                    f"was stored without final=, or a writer's next=. {advice}"
                )
            path = f"next/{name}"
            if path in taken or any(group in schema for group in ancestors(path)):
                raise ArgumentError(f"next= would hide the store's own column {path!r}: drop that")

    def _group_by_timing(self, sticks_out: bool) -> dict[_Timing, dict[str, Column]]:
        groups: dict[_Timing, dict[str, Column]] = {}
        for name, column in self.schema.items():
            offsets, has_next = self._offsets.get(name), name in self._next
            if isinstance(offsets, Seconds):
                continue
            # A slice that lies inside its episode never reaches the final value by itself.
            has_final = column.final and (sticks_out or has_next or offsets is not None)
            group = groups.setdefault(_Timing(offsets, has_final, has_next), {})
            group[name] = column
            if column.optional:
                group[PRESENT + name] = column._presence
        return groups

    @cached_property
    def slice_bytes(self) -> int:
        """The size of one slice in a batch. For whole episodes, the size of one step."""
        return sum(
            (column._row_bytes if column._is_array else _CELL_BYTES)
            * (len(self._offsets.get(name, ())) or self._length)
            * (1 + (name in self._next))
            for name, column in self.schema.items()
        )

    @cached_property
    def peak_bytes(self) -> int:
        """The memory that it takes to draw and read one slice, or one step of whole episodes."""
        steps = max([self._length, *map(len, self._offsets.values())])
        steps += self._length * len(self._returns.ahead) if self._returns else 0
        steps += self._length * self._window.is_across * 3  # Each step has an address of its own.
        return self.slice_bytes + _DRAW_BYTES + _ADDRESS_BYTES * steps

    @cached_property
    def optional_paths(self) -> list[str]:
        """The leaves that have a twin under `PRESENT`."""
        names = [
            name for name, column in self.schema.items() if column.optional or name in self._timed
        ]
        names += [x.column for x, to in self._relative.items() if self._states[to].optional]
        names = list(dict.fromkeys(names))
        return [*names, *(f"next/{name}" for name in names if name in self._next)]

    def reaches(self, sticks_out: bool) -> list[Reach]:
        """The steps that a slice reads of each column of numbers."""
        found, returns = [], self._returns
        # The columns that are read besides the batch's own, and at which steps.
        extras = [(self._states, np.zeros(1, np.int64))]
        if returns:
            rewarded = np.arange(self._span - 1 + len(returns.ahead))
            extras.append((returns.columns, rewarded))
        timings = self._timings_sticking_out if sticks_out else self._timings_inside
        for timing, columns in timings.items():
            steps = self._slice_steps if timing.offsets is None else np.array(timing.offsets)
            hops = range(1 + timing.has_next * (returns.n if returns else 1))
            parts = [steps + hop * self._every for hop in hops]
            parts += [at for extra, at in extras if not extra.keys().isdisjoint(columns)]
            intervals = _intervals(np.concatenate(parts))
            if numbers := {name: x for name, x in columns.items() if x._is_array and x._row_bytes}:
                found.append(Reach(numbers, intervals, timing.has_final))
        held = {name for reach in found for name in reach.columns}
        if others := {
            name: x for extra, _ in extras for name, x in extra.items() if name not in held
        }:
            steps = np.concatenate([at for _, at in extras])
            found.append(Reach(others, _intervals(steps), has_final=False))
        return found

    @cached_property
    def _slice_steps(self) -> Ints:
        return np.arange(self._length) * self._every

    def read(self, source: Gatherer, draw: Draw, empty: Allocate, threads: int) -> Leaves:
        """The leaves of the batch that `draw` addresses, as NumPy arrays and lists."""
        window = self._episode_window
        if self._window.is_across:
            return self._read_across(source, draw, empty, threads)
        if window is None:
            return self._read_slices(source, draw, empty, threads)
        read = self._read_packed if window.is_packed else self._read_padded
        return read(source, draw, window.lengths(draw.starts, draw.stops), empty, threads)

    def _read_slices(self, source: Gatherer, draw: Draw, empty: Allocate, threads: int) -> Leaves:
        check_fits(len(draw.starts), self.peak_bytes)
        starts, first, stop = draw.starts[:, None], draw.firsts[:, None], draw.stops[:, None]
        steps = starts + self._slice_steps
        is_inside = bool(((starts >= first) & (starts + self._span <= stop)).all())
        leaves = self._gather(source, draw, steps, is_inside, empty, threads)
        _add_origins(leaves, draw)
        mask = np.ones(steps.shape, bool) if is_inside else (steps >= first) & (steps < stop)
        leaves["_mask"] = mask
        if self._returns and not is_inside:
            leaves["_return"][~mask] = leaves["_discount"][~mask] = 0
        return leaves

    def _read_across(self, source: Gatherer, draw: Draw, empty: Allocate, threads: int) -> Leaves:
        """Read each step as a slice of length 1, and then join those."""
        check_fits(len(draw.starts), self.peak_bytes)
        steps, length = draw.by_step(), self._length
        shape = (len(draw.starts), length)
        leaves = self._gather(source, steps, steps.starts[:, None], True, empty, threads)
        for path, leaf in leaves.items():
            if isinstance(leaf, list):
                firsts = range(0, len(leaf), length)
                leaves[path] = [[cell for [cell] in leaf[at : at + length]] for at in firsts]
            else:
                leaves[path] = leaf.reshape(shape + leaf.shape[2:])
        _add_origins(leaves, draw)
        leaves["_mask"] = np.ones(shape, bool)
        leaves["_is_first"] = (steps.starts - steps.firsts < self._every).reshape(shape)
        return leaves

    def _read_padded(
        self, source: Gatherer, draw: Draw, lengths: Ints, empty: Allocate, threads: int
    ) -> Leaves:
        longest = int(lengths.max(initial=1))
        check_fits(len(lengths), longest * self.peak_bytes, _EPISODE_ADVICE)
        counter, lengths = np.arange(longest), lengths[:, None]
        steps = draw.starts[:, None] + np.minimum(counter, lengths - 1)
        leaves = self._gather(source, draw, steps, True, empty, threads)
        _add_origins(leaves, draw)
        leaves["_mask"] = counter < lengths
        return leaves

    def _read_packed(
        self, source: Gatherer, draw: Draw, lengths: Ints, empty: Allocate, threads: int
    ) -> Leaves:
        """Read each step as a slice of length 1, and then drop that axis."""
        offsets = _offsets_of(lengths)
        episode_bytes = int(offsets[-1]) * self.peak_bytes // (len(lengths) or 1)
        check_fits(len(lengths), episode_bytes, _EPISODE_ADVICE)
        steps = ranges(draw.starts, lengths)[:, None]
        by_step = replace(draw, episodes=draw.episodes.repeat(lengths))
        leaves = {
            path: [cell for [cell] in leaf] if isinstance(leaf, list) else leaf[:, 0]
            for path, leaf in self._gather(source, by_step, steps, True, empty, threads).items()
        }
        _add_origins(leaves, draw)
        leaves["_offsets"] = offsets
        return leaves

    def _gather(
        self,
        source: Gatherer,
        draw: Draw,
        steps: Ints,
        is_inside: bool,
        empty: Allocate,
        threads: int,
    ) -> Leaves:
        """Read each column at `steps`, `[B, T]`, or at its own offsets from the first of them.

        `is_inside` says that all of `steps` lie inside their episodes, so none needs clipping.
        """
        leaves: Leaves = dict.fromkeys(self.schema)
        timings = self._timings_inside if is_inside else self._timings_sticking_out
        # The stored steps to `next`: from each step, and from each slice's start.
        hops: Ints | int = self._every
        first_hop = hops
        if self._returns:
            hops = self._add_returns(leaves, self._returns, source, draw, steps, is_inside, threads)
            first_hop = hops[:, :1]
        for timing, columns in timings.items():
            wanted = steps if timing.offsets is None else steps[:, :1] + np.array(timing.offsets)
            reads = [wanted]
            if timing.has_next:
                reads.append(wanted + (hops if timing.offsets is None else first_hop))
            # With `every`, the next step of a slice's last may lie beyond the final value.
            if timing.offsets is not None or not is_inside or self._every > 1:
                first, stop = draw.firsts[:, None], draw.stops[:, None]
                last = stop if timing.has_final else stop - 1
                reads = [np.minimum(np.maximum(read, first), last) for read in reads]
            outs = [allocate(columns, wanted.shape, empty) for _ in reads]
            keys = self.store_columns.keys
            source.gather(
                draw.state, draw.episodes, reads, outs, keys=keys, cache=True, threads=threads
            )
            for prefix, out in zip(("", "next/"), outs, strict=False):
                for name, stored in out.items():
                    if name in self.schema:
                        leaves[prefix + name] = self.load(source, name, stored)
                    else:
                        leaves[PRESENT + prefix + name.removeprefix(PRESENT)] = stored
            for name in columns if timing.offsets is not None else ():
                if name in self.schema:
                    leaves[f"_masks/{name}"] = reads[0] == wanted
        for timed in self._timed.values():
            leaves |= self._read_timed(timed, source, draw, np.ravel(first_hop), empty, threads)
        if self._relative:
            self._make_relative(leaves, source, draw, threads)
        return leaves

    def _add_returns(
        self,
        leaves: Leaves,
        returns: Returns,
        source: Gatherer,
        draw: Draw,
        steps: Ints,
        is_inside: bool,
        threads: int,
    ) -> Ints:
        """Add `_return` and `_discount`. Returns the stored steps from each step to its `next`."""
        stop = draw.stops[:, None]
        left = stop - steps if is_inside else np.maximum(stop - steps, 1)
        ahead = (steps[:, :, None] + returns.ahead).reshape(-1, steps.shape[1] * len(returns.ahead))
        np.minimum(ahead, stop - 1, out=ahead)
        if not is_inside:
            np.maximum(ahead, draw.firsts[:, None], out=ahead)
        if read := allocate(returns.columns, ahead.shape, np.empty):
            keys = self.store_columns.keys
            source.gather(
                draw.state, draw.episodes, [ahead], [read], keys=keys, cache=True, threads=threads
            )
        taken = returns.steps_taken(left)
        leaves |= returns.compute(read, left, taken)
        return taken * self._every

    def _make_relative(self, leaves: Leaves, source: Gatherer, draw: Draw, threads: int) -> None:
        """Subtract the state at each slice's start or, in padding, at the nearest step."""
        starts = draw.starts.clip(draw.firsts, draw.stops - 1)[:, None]
        states, keys = allocate(self._states, starts.shape, np.empty), self.store_columns.keys
        source.gather(
            draw.state, draw.episodes, [starts], [states], keys=keys, cache=True, threads=threads
        )
        for relative, to in self._relative.items():
            actions, path = leaves[relative.column], PRESENT + relative.column
            relative._subtract(actions, states[to])
            if (has_state := states.get(PRESENT + to)) is not None:
                leaves[path] = has_state & leaves.get(path, np.ones(actions.shape[:2], bool))
            if path in leaves:
                actions[~leaves[path]] = 0

    def _read_timed(
        self,
        timed: TimedColumn,
        source: Gatherer,
        draw: Draw,
        hop: Ints,
        empty: Allocate,
        threads: int,
    ) -> Leaves:
        """The leaves of a column with `Seconds`. Blocks, which are of steps, do not hold it."""
        source = source.source if isinstance(source, BlockGatherer) else source
        name, reader = timed.name, TimedRead(timed, source, draw, hop, threads)
        leaves = {f"_masks/{name}": reader.mask()}
        for path in (name, f"next/{name}") if name in self._next else (name,):
            stored, leaves[PRESENT + path] = reader.read(empty, is_next=path != name)
            leaves[path] = self.load(source, name, stored)
        return leaves

    def load(self, source: Gatherer, name: str, stored: Array) -> Any:
        """A column's leaf, from its stored form: an array for tensors, and else nested lists."""
        column = self.schema[name]
        if column._is_array:
            return stored
        is_bfloat16 = column.dtype == "bfloat16" and kind_of(column).holds_arrays
        if is_bfloat16:  # Load the bits, since bfloat16 itself would load as torch's tensors.
            column = replace(column, dtype="uint16")
        cells = values.load(name, column, stored, trusted=source.options.trusted)
        if kind_of(column).holds_arrays:
            cells = [list(map(self._framework.from_numpy, row)) for row in cells]
        if is_bfloat16:
            cells = [list(map(self._framework.as_bfloat16, row)) for row in cells]
        return cells

    def to_batch(self, leaves: Leaves, rows: slice = slice(None)) -> dict[str, Any]:
        """Some `rows` of what `read` gave, as a nested dict of the framework's arrays."""
        from_numpy, batch = self._framework.from_numpy, {}
        for path, leaf in leaves.items():
            batch[path] = leaf[rows] if type(leaf) is list else from_numpy(leaf[rows])
        for path in self._bfloat16:
            batch[path] = self._framework.as_bfloat16(batch[path])
        return nest(batch)


def _intervals(steps: Ints) -> Ints:
    """`[runs, 2]`: the first and last step of each run of consecutive `steps`."""
    steps = np.unique(steps)
    firsts = run_starts(steps - np.arange(len(steps)))
    return np.stack([steps[firsts], steps[np.append(firsts[1:], 0) - 1]], axis=1)


def _add_origins(leaves: Leaves, draw: Draw) -> None:
    """Add the leaves that have one value for each slice: its address, weight and attributes."""
    leaves["_episode"] = draw.episodes.copy()
    leaves["_start"] = draw.starts.copy()
    leaves["_length"] = draw.stops.copy()
    if draw.weights is not None:
        leaves["_weight"] = draw.weights.astype(np.float32)
    for path, column in draw.attrs.items() if draw.attrs else ():
        is_list = column.dtype == object
        leaves[path] = list(map(deepcopy, column)) if is_list else column.copy()


def _offsets_of(lengths: Ints) -> Ints:
    """The `_offsets` of packed episodes that have these `lengths`."""
    return np.append(0, lengths.cumsum())


def has_steps(path: str, leaf: Any, shape: tuple[int, ...] = ()) -> bool:
    """Whether a leaf has a value for each step, in a batch whose steps have that `shape`.

    A transform may return anything, so the leaf's own leading axes must tell.
    """
    if path.startswith("_") and path != "_mask" and not path.startswith(PRESENT):
        return False
    return leading_axes(leaf)[: len(shape)] == shape


def leading_axes(leaf: Any) -> tuple[int, ...]:
    """The shape of an array, or the first one or two axes of nested lists."""
    if not isinstance(leaf, list):
        return tuple(getattr(leaf, "shape", ()))
    return (len(leaf), len(leaf[0])) if leaf and isinstance(leaf[0], list) else (len(leaf),)


def has_packed_steps(path: str, parts: Sequence[Leaves]) -> bool:
    """Whether the leaf `path` has a row for each step in all of the packed batches `parts`."""
    return all(has_steps(path, part[path], (int(part["_offsets"][-1]),)) for part in parts)


def pad(batch: dict[str, Any], length: int, framework: Framework) -> dict[str, Any]:
    """An untransformed batch of padded episodes, padded further to `length` steps."""
    if batch["_mask"].shape[1] == length:
        return batch
    leaves = flatten(batch)
    for path, leaf in leaves.items():
        if has_steps(path, leaf):
            leaves[path] = _pad_leaf(path, leaf, length, framework)
    return nest(leaves)


def _pad_leaf(path: str, leaf: Any, length: int, framework: Framework) -> Any:
    """`leaf`, `[B, T, ...]`, with its last step repeated up to `length`. A mask gets False."""
    if isinstance(leaf, list):
        return [row + row[-1:] * (length - len(row)) for row in leaf]
    old_length = leaf.shape[1]
    padded = leaf[:, framework.from_numpy(np.minimum(np.arange(length), old_length - 1))]
    if path == "_mask":
        padded[:, old_length:] = False
    return padded


def join(
    parts: Sequence[Leaves],
    framework: Framework,
    order: Ints | None = None,
    *,
    is_packed: bool = False,
) -> dict[str, Any]:
    """One batch of the slices or episodes of the batches `parts`: in turn, or in `order`."""
    step_order, leaves = order, {}
    if is_packed:
        lengths = np.concatenate([np.diff(np.asarray(part["_offsets"])) for part in parts])
        if order is not None:
            step_order = ranges(_offsets_of(lengths)[order], lengths[order])
            lengths = lengths[order]
    for path in parts[0]:
        if is_packed and path == "_offsets":
            leaves[path] = framework.from_numpy(_offsets_of(lengths))
        else:
            rows = step_order if is_packed and has_packed_steps(path, parts) else order
            leaves[path] = _join_leaf([part[path] for part in parts], framework, rows)
    return nest(leaves)


def _join_leaf(pieces: list[Any], framework: Framework, order: Ints | None = None) -> Any:
    if any(isinstance(piece, list) for piece in pieces):
        # In a stream, an attribute may be numbers in one buffer and a list in the next.
        rows = list(chain(*(x if isinstance(x, list) else x.tolist() for x in pieces)))
        return rows if order is None else [rows[row] for row in order]
    array = pieces[0] if len(pieces) == 1 else framework.concatenate(pieces)
    return array if order is None else array[framework.from_numpy(order)]


def take_episode(leaves: Leaves, lengths: Ints, index: int, is_packed: bool) -> Leaves:
    """The steps of episode `index`, without padding, from each leaf that has steps.

    `lengths`, `[B]`, are the numbers of steps of the batch's episodes.
    """
    first, length = int(lengths[:index].sum()), int(lengths[index])
    shape = (int(lengths.sum()),) if is_packed else (len(lengths), int(lengths.max()))
    return {
        path: leaf[first : first + length] if is_packed else leaf[index][:length]
        for path, leaf in leaves.items()
        if has_steps(path, leaf, shape)
    }


def join_episodes(path: str, episodes: list[Any], is_packed: bool, framework: Framework) -> Leaves:
    """Undo `take_episode` for the leaf `path`. For a packed batch, `_offsets` comes with it."""
    lengths = np.array([len(steps) for steps in episodes], np.int64)
    if is_packed:
        offsets = framework.from_numpy(_offsets_of(lengths))
        return {path: _join_leaf(episodes, framework), "_offsets": offsets}
    rows = [[steps] if isinstance(steps, list) else steps[None] for steps in episodes]
    padded = [_pad_leaf(path, row, int(lengths.max()), framework) for row in rows]
    return {path: _join_leaf(padded, framework)}
