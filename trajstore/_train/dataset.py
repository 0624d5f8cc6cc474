"""The slices of a view."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from itertools import starmap
from typing import Any, Self

import numpy as np

from trajstore._arrays import Ints, integer, integers
from trajstore._columns.kinds import kind_of
from trajstore._columns.schema import Schema, flatten
from trajstore._format.header import is_recording
from trajstore._read.selection import Selection
from trajstore._read.source import Allocate
from trajstore._system import Lock
from trajstore._train.base import BatchDataset, Request, Snapshot
from trajstore._train.batch import Columns, Draw, Layout
from trajstore._train.batch_attributes import ChosenAttributes, checked_keys
from trajstore._train.limits import MAX_LENGTH, MAX_NUM_OFFSETS, MAX_OFFSET
from trajstore._train.orders import UNIFORMS, Population
from trajstore._train.slices import LONGEST_STRIDE, Slices, Window
from trajstore.errors import ArgumentError, ArgumentTypeError, MissingEpisodeError, OutOfRangeError
from trajstore.store import View

_MAX_AT_ONCE = 32
_AT_ONCE_BYTES = 30 << 20  # From 32 MiB on, malloc maps fresh pages each time.


class ViewDataset(BatchDataset):
    """What a `Window` cuts from the episodes of one view."""

    def __init__(
        self,
        view: View,
        window: Window,
        next: str | Iterable[str],
        attrs: str | Iterable[str],
        transform: Callable[[dict[str, Any]], Any] | None,
    ) -> None:
        if not isinstance(view, View):
            raise ArgumentTypeError(
                f"expected a store from trajstore.open, or a view; not {view!r}"
            )
        if not isinstance(next, Iterable | None):
            raise ArgumentTypeError(f"next must list columns, as in ['observation']; not {next!r}")
        if not (transform is None or callable(transform)):
            raise ArgumentTypeError(f"transform must be a function of a batch, not {transform!r}")
        self._window, self._transform = window, transform
        self._next = (next,) if isinstance(next, str) else tuple(next or ())
        self._attrs = checked_keys(attrs)
        self._refreshing = Lock()
        selection = view._selection
        self._source = selection.source
        self._source.expect_workers()
        self._layout: Layout | None = None
        self._move_to(selection, None)
        # A store that is being recorded may have its first slice a moment from now.
        is_running = any(starmap(is_recording, selection.state.writers.items()))
        if len(view) and not is_running and not selection.state.capacity:
            self._snapshot.check_not_empty()

    @abstractmethod
    def _new_layout(self, columns: Columns, schema: Schema) -> Layout: ...

    @abstractmethod
    def _check_starts(self, draw: Draw) -> None: ...

    def _draw(self, ids: Ints, starts: Any) -> Draw:
        """The slices at addresses that a user gave."""
        starts, snapshot = integers("starts", starts), self._snapshot
        if len(ids) != len(starts):
            raise ArgumentError(f"got {len(ids)} episode ids but {len(starts)} starts")
        draw = snapshot.draw(0, snapshot.selections[0].positions(ids), starts)
        self._check_starts(draw)
        return draw

    def refresh(self) -> Self:
        """Catch up with the store, applying the view's filters again. Returns itself."""
        with self._refreshing:
            state = self._source.log.refresh()
            [selection] = self._snapshot.selections
            if state.number > selection.state.number:
                self._move_to(selection.at(state), self._snapshot.population.members[0])
        return self

    def _move_to(self, selection: Selection, older: Slices | None) -> None:
        slices = Slices.of(self._window, selection.episodes, older)
        attributes = None
        if self._attrs:
            known = None if older is None else self._snapshot.attributes[0]
            attributes = ChosenAttributes.of(self._attrs, selection, known)
        self._current: Snapshot = Snapshot((selection,), Population((slices,)), (attributes,))
        self._layout_for()

    def _layout_for(self, columns: Columns | None = None) -> Layout:
        """For the columns of some state, by default the snapshot's.

        A worker may learn of a store's first columns before it ever refreshes.
        """
        [selection], layout = self._snapshot.selections, self._layout
        if columns is None:
            state = selection.state if selection.state.schema else self._source.log.state
            columns = Columns.of(state)
        if layout is None or layout.made_for != columns:
            state = replace(selection.state, schema=columns.schema, keys=columns.keys)
            schema = replace(selection, state=state).schema
            self._source.check_readable(state, schema)
            layout = self._layout = self._new_layout(columns, schema)
        return layout

    @property
    def _snapshot(self) -> Snapshot:
        return self._current

    @property
    def _is_final(self) -> bool:
        return self._transform is None

    @property
    def _peak_bytes(self) -> int:
        return self._layout_for().peak_bytes

    def _gather(self, request: Request, empty: Allocate, threads: int) -> dict[str, Any]:
        return self._read(request.draws[0], empty, threads)

    def _read(self, draw: Draw, empty: Allocate, threads: int) -> dict[str, Any]:
        layout, leaves = self._leaves(draw, empty, threads)
        return layout.batch(leaves)

    def _leaves(self, draw: Draw, empty: Allocate, threads: int) -> tuple[Layout, dict[str, Any]]:
        log, state = self._source.log, self._snapshot.selections[0].state
        if draw.store != state.store:
            raise ArgumentError("the sampler is of another dataset")
        if draw.state is None and draw.position == state.number:  # It is from another process.
            draw = replace(draw, state=state)
        elif draw.position > log.state.number:
            log.refresh()
        while True:
            layout = self._layout_for(
                draw.columns if draw.state is None else Columns.of(draw.state)
            )
            try:
                return layout, layout.read(self._source, draw, empty, threads)
            except MissingEpisodeError:
                if draw.spare_seed is None:
                    raise
                draw = self._redrawn(draw)

    def _redrawn(self, draw: Draw) -> Draw:
        """`draw` with other slices in the place of those that are gone.

        The survivors stand in where they can: they keep the sampler's distribution, and a worker
        can pick them without the view's filters, which it may not have.
        """
        state, generator = self._source.log.state, np.random.default_rng(draw.spare_seed)
        is_whole = draw.are_whole_in(state)
        if 2 * is_whole.sum() >= len(is_whole):
            spares = generator.choice(np.flatnonzero(is_whole), len(is_whole))
            rows = np.where(is_whole, np.arange(len(is_whole)), spares)
            return replace(draw.rows(rows), position=state.number, state=state)
        snapshot = self.refresh()._snapshot
        snapshot.check_not_empty()
        picks = snapshot.population.random(generator.random((len(is_whole), UNIFORMS)))
        weights = None if draw.weights is None else np.ones(len(is_whole))
        return snapshot.request(picks._replace(weight=weights), draw.spare_seed).draws[0]

    def _finish(self, request: Request, gathered: dict[str, Any]) -> Any:
        return transformed(self._transform, gathered)


class SliceDataset(ViewDataset):
    """Every run of `length` steps within an episode, ordered by (episode id, start).

    A batch is a nested dict with a `[B, length, ...]` tensor for each column of numbers and a
    `[B][length]` list for any other. `_episode`, `_start` and `_length` (the episode's), each
    `[B]`, say where the slices are from, and `_mask`, `[B, length]`, is False on padding.

    The dataset is a snapshot until `refresh()`. It is picklable and thread-safe.

    Args:
        view: A store or a view. Only its columns are read.
        length: The steps in a slice.
        next: Columns to give one step later too, under `batch["next"]`. They need final values.
        offsets: For some columns, the steps to read in place of `range(length)`, counted from the
            slice's start. `batch["_masks"]` is True for those that lie inside the episode.
        pad: How many steps a slice may stick out (before, after) its episode. Those repeat the
            first or last value.
        stride: The distance from one start to the next.
        attrs: Attributes that every episode has, to give under `batch["_attrs"]`, each `[B]`.
        transform: Gets each whole batch, on the CPU, and returns what to use instead.
    """

    def __init__(
        self,
        view: View,
        length: int,
        *,
        next: str | Iterable[str] = (),
        offsets: Mapping[str, Iterable[int]] | None = None,
        pad: tuple[int, int] = (0, 0),
        stride: int = 1,
        attrs: str | Iterable[str] = (),
        transform: Callable[[dict[str, Any]], Any] | None = None,
    ) -> None:
        length = integer("length", length, least=1, most=MAX_LENGTH)
        padding = integers("pad", pad, most=2).tolist()
        if len(padding) != 2 or not all(0 <= steps < length for steps in padding):
            raise ArgumentError(f"pad must be (before, after), each from 0 to {length - 1}: {pad}")
        stride = min(integer("stride", stride, least=1), LONGEST_STRIDE)
        self._offsets = {
            path: _checked_offsets(path, steps) for path, steps in flatten(offsets or {}).items()
        }
        window = Window(length, padding[0], padding[1], stride)
        super().__init__(view, window, next, attrs, transform)

    def __repr__(self) -> str:
        spans = self._snapshot.population.members[0].spans
        short = int((spans.end == spans.begin).sum())
        remark = f", {short:,} of them too short for one" if short else ""
        return (
            f"<SliceDataset: {len(self):,} slices of length {self._window.length} from "
            f"{len(spans):,} episodes{remark}>"
        )

    def read(self, episode_ids: Any, starts: Any) -> Any:
        """The batch of the slices that begin at `starts`, `[B]`, of `episode_ids`, `[B]`.

        Any start will do if the slice touches its episode or its final value; the rest is padding.
        """
        ids = integers("episode_ids", episode_ids)
        return self._batch(Request({0: self._draw(ids, starts)}, np.zeros_like(ids)))

    def _check_starts(self, draw: Draw) -> None:
        ids, starts = draw.episodes, draw.starts
        misses = (starts > draw.stops) | (starts <= draw.firsts - self._window.length)
        if misses.any():
            row = misses.argmax()
            raise OutOfRangeError(
                f"a slice at {starts[row]} misses episode {ids[row]}, which has the steps "
                f"{draw.firsts[row]} to {draw.stops[row]}"
            )

    def _new_layout(self, columns: Columns, schema: Schema) -> Layout:
        length = self._window.length
        return Layout(columns, schema, length, self._next, self._offsets, self._framework)

    def _most_at_once(self, batch_size: int) -> int:
        return self._at_once(self._layout_for(), batch_size)

    def _at_once(self, layout: Layout, batch_size: int) -> int:
        """Where decoding frames or waiting for a server takes the time, nothing is shared."""
        has_frames = any(kind_of(column).has_files for column in layout.schema.values())
        if has_frames or self._source.storage.is_remote:
            return 1
        return max(1, min(_MAX_AT_ONCE, _AT_ONCE_BYTES // max(batch_size * layout.slice_bytes, 1)))

    def _gather_each(self, request: Request, empty: Allocate, threads: int) -> list[Any]:
        layout, leaves = self._leaves(request.draws[0], empty, threads)
        size = request.batch_size or len(request.source)
        firsts = range(0, len(request.source), size)
        return [layout.batch(leaves, slice(first, first + size)) for first in firsts]


def _checked_offsets(path: str, steps: Iterable[int]) -> tuple[int, ...]:
    name = f"the offsets of {path!r}"
    offsets = integers(name, steps, MAX_NUM_OFFSETS)
    if not len(offsets):
        raise ArgumentError("offsets must give each column at least one step, or drop() it")
    too_far = offsets[(offsets < -MAX_OFFSET) | (offsets > MAX_OFFSET)]
    if len(too_far):
        raise ArgumentError(f"{name} must be from -2**48 to 2**48, not {too_far[0]:,}")
    return tuple(offsets.tolist())


def transformed(transform: Callable[[dict[str, Any]], Any] | None, batch: dict[str, Any]) -> Any:
    if transform is None:
        return batch
    result = transform(batch)
    if result is None:
        raise ArgumentError("the transform returned None: it must return the batch")
    return result
