"""The datasets, which turn a sampler's request, or a user's addresses, into a batch."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import starmap
from typing import Any, Self

import numpy as np

from trajstore._arrays import Ints, find, integer, integers
from trajstore._columns.kinds import kind_of
from trajstore._columns.schema import flatten
from trajstore._format.header import is_recording
from trajstore._format.versions import load_version
from trajstore._read.selection import Selection
from trajstore._read.source import Allocate, retry
from trajstore._system import THREADS, Lock
from trajstore._train.batch import BatchLayout, Gatherer, Leaves, check_fits
from trajstore._train.block_groups import BlockGatherer, BlockGroup
from trajstore._train.framework import NUMPY
from trajstore._train.shared_integer import SharedInteger
from trajstore._train.slices import (
    MAX_STRIDE,
    UNIFORMS_PER_SLICE,
    BatchAttributes,
    DatasetSnapshot,
    Draw,
    Population,
    Request,
    Slices,
    StoreColumns,
    Whole,
    Window,
    check_attr_keys,
)
from trajstore.errors import ArgumentError, ArgumentTypeError, MissingEpisodeError, OutOfRangeError
from trajstore.store import View

# Within these limits, no arithmetic on steps overflows int64.
_MAX_LENGTH = 10_000_000
_MAX_NUM_OFFSETS = 1_000_000
_MAX_OFFSET = 1 << 48  # No episode has more steps.
_MAX_PAD = 100_000  # Padding takes memory that no episode bounds. So do offsets beyond a slice.

_MAX_GATHER_BATCHES = 32
_MAX_GATHER_BYTES = 30 << 20  # From 32 MiB on, malloc maps fresh pages each time.
_MAX_COPY_BYTES = 12 << 20  # Copying from blocks is so quick that fewer fresh pages matter.
_NEAREST_PART = 10  # A replacement comes from the longest tenth of the episodes that fit.


class BatchDataset(ABC):
    """The base of all datasets.

    A batch is made in two stages. `_gather` reads it, and may run on any thread. `_finish` runs the
    user's transform, on the user's thread.
    """

    _framework = NUMPY
    _members: "tuple[ViewDataset, ...]"
    """Those of a mixture, or else the dataset itself."""

    @property
    @abstractmethod
    def _snapshot(self) -> DatasetSnapshot: ...

    @property
    @abstractmethod
    def _needs_no_finish(self) -> bool:
        """Whether `_finish` has nothing to do, so that the user gets the gathered arrays."""

    @property
    @abstractmethod
    def _peak_bytes(self) -> int:
        """The memory that it takes to draw and read one slice."""

    @abstractmethod
    def _gather(self, request: Request, empty: Allocate, threads: int) -> Any:
        """Read a request, on up to `threads` threads, into arrays that `empty` allocates."""

    def _batches_per_gather(self, batch_size: int, from_blocks: bool) -> int:
        """How many batches are best gathered together, to spread Python's overhead."""
        return 1

    def _gather_batches(self, request: Request, empty: Allocate, threads: int) -> list[Any]:
        """As `_gather`, for a request that may cover several batches. Returns each of them."""
        return [self._gather(request, empty, threads)]

    @abstractmethod
    def _finish(self, request: Request, gathered: Any) -> Any:
        """The batch for the user, from what `_gather` returned."""

    @abstractmethod
    def refresh(self) -> Self: ...

    @abstractmethod
    def _follow_parent(self) -> None:
        """In a loader's worker, repeat the refresh that the loader's process has made since.

        Indices and addresses from that process refer to its snapshot. A `Request` needs none.
        """

    def __len__(self) -> int:
        self._follow_parent()
        return self._snapshot.population.count

    def _batch_at(self, indices: Sequence[int] | Ints) -> Any:
        """The batch of the slices with these indices."""
        snapshot, numbers = self._snapshot, integers("indices", indices)
        check_fits(len(numbers), self._peak_bytes)
        count = snapshot.population.count
        is_outside = (numbers < -count) | (numbers >= count)
        if is_outside.any():
            item = "episode at index" if snapshot.population.episode_window else "slice"
            raise OutOfRangeError(f"no {item} {numbers[is_outside][0]}: the dataset has {count:,}")
        picks = snapshot.population.pick(numbers % count)
        return self._batch(snapshot.request(picks))

    def _batch(self, request: Request) -> Any:
        threads = 1 if self._framework.worker() else THREADS  # Workers are parallel already.
        return self._finish(request, self._gather(request, np.empty, threads))


class ViewDataset(BatchDataset):
    """A dataset of the slices that a `Window` cuts from the episodes of one view."""

    _current: DatasetSnapshot
    _groups_in_use: Sequence[BlockGroup | None] = ()
    """In a worker, the last draw's groups of blocks, which stay attached for the next draw."""

    def __init__(
        self,
        view: View,
        window: Window,
        next: str | Iterable[str],
        offsets: Mapping[str, tuple[int, ...]],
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
        self._window, self._offsets, self._transform = window, offsets, transform
        self._next = (next,) if isinstance(next, str) else tuple(next or ())
        self._attrs = check_attr_keys(attrs)
        self._refresh_lock = Lock()
        selection = view._selection
        self._source = selection.source
        self._source.expect_workers()
        self._layout: BatchLayout | None = None
        self._commit = SharedInteger(-1)
        """The number of the snapshot's commit, for workers to follow."""
        self._set_selection(selection, None)
        # A store that is being recorded may have its first slice a moment from now.
        is_being_recorded = any(starmap(is_recording, selection.state.writers.items()))
        if len(view) and not is_being_recorded and not selection.state.capacity:
            self._snapshot.check_not_empty()

    @abstractmethod
    def _check_starts(self, draw: Draw) -> None:
        """Raise `OutOfRangeError` for a start that this dataset cannot read."""

    def _draw_at(self, ids: Ints, starts: Any) -> Draw:
        """The draw for episode `ids` and `starts` that a user gave."""
        starts, snapshot = integers("starts", starts), self._snapshot
        if len(ids) != len(starts):
            raise ArgumentError(f"got {len(ids)} episode ids but {len(starts)} starts")
        draw = snapshot.draw(0, snapshot.selections[0].positions(ids), starts)
        self._check_starts(draw)
        return draw

    def refresh(self) -> Self:
        """Catch up with the store, applying the view's filters again. Returns itself."""
        with self._refresh_lock:
            state = self._source.log.refresh()
            [selection] = self._snapshot.selections
            if state.number > selection.state.number:
                self._set_selection(selection.at(state), self._snapshot.population.members[0])
        return self

    def _follow_parent(self) -> None:
        if self._framework.worker() is None:
            return
        with self._refresh_lock:
            commit, log = self._commit.cell(of_parent=True)[0], self._source.log
            [selection] = self._snapshot.selections
            if commit <= selection.state.number:
                return
            try:
                state = load_version(log.files, log.refresh(), commit)
            except ArgumentError as error:
                raise MissingEpisodeError(
                    f"{self._source.storage.url} has changed too much since the dataset's last "
                    "refresh: call refresh(), or sample with follow=True"
                ) from error
            self._set_selection(selection.at(state), self._snapshot.population.members[0])

    def _set_selection(self, selection: Selection, older: Slices | None) -> None:
        """Take a new snapshot. The `older` slices of the same view save work."""
        slices = Slices.of(self._window, selection.episodes, older)
        attributes = None
        if self._attrs:
            known = None if older is None else self._snapshot.attributes[0]
            attributes = BatchAttributes.of(self._attrs, selection, known)
        self._current = DatasetSnapshot((selection,), Population((slices,)), (attributes,))
        self._commit.cell()[0] = selection.state.number
        self._layout_for()

    def _layout_for(self, columns: StoreColumns | None = None) -> BatchLayout:
        """The layout for `columns`, by default those of the snapshot.

        A draw names its own columns, since a worker may get one that is newer than its snapshot.
        """
        [selection], layout = self._snapshot.selections, self._layout
        if columns is None:
            state = selection.state if selection.state.schema else self._source.log.state
            columns = StoreColumns.of(state)
        if layout is None or layout.store_columns != columns:
            state = replace(selection.state, schema=columns.schema, keys=columns.keys)
            schema = replace(selection, state=state).schema
            self._source.check_readable(state, schema)
            layout = self._layout = BatchLayout(
                columns, schema, self._window, self._next, self._offsets, self._framework
            )
        return layout

    @property
    def _snapshot(self) -> DatasetSnapshot:
        return self._current

    @property
    def _members(self) -> "tuple[ViewDataset, ...]":  # type: ignore[override]
        return (self,)

    @property
    def _needs_no_finish(self) -> bool:
        return self._transform is None

    @property
    def _peak_bytes(self) -> int:
        return self._layout_for().peak_bytes

    def _gather(self, request: Request, empty: Allocate, threads: int) -> dict[str, Any]:
        return self._read(request.draws[0], empty, threads)

    def _read(self, draw: Draw, empty: Allocate, threads: int) -> dict[str, Any]:
        """The batch of `draw`, before the transform."""
        layout, leaves = self._read_leaves(draw, empty, threads)
        return layout.to_batch(leaves)

    def _read_leaves(self, draw: Draw, empty: Allocate, threads: int) -> tuple[BatchLayout, Leaves]:
        """Read `draw`. If it has a `redraw_seed`, slices that have been deleted are replaced."""
        log, state = self._source.log, self._snapshot.selections[0].state
        if draw.store != state.store:
            raise ArgumentError("the sampler is of another dataset")
        if draw.state is None and draw.commit == state.number:  # It was drawn in another process.
            draw = replace(draw, state=state)
        elif draw.commit > log.state.number:
            log.refresh()

        def read(draw: Draw) -> tuple[BatchLayout, Leaves]:
            columns = draw.columns if draw.state is None else StoreColumns.of(draw.state)
            layout = self._layout_for(columns)
            return layout, layout.read(self._gatherer(draw), draw, empty, threads)

        return retry(read, draw, self._replacement)

    def _gatherer(self, draw: Draw) -> Gatherer:
        if not draw.groups or draw.group_of_slice is None:
            return self._source
        if is_worker := self._framework.worker() is not None:
            self._groups_in_use = draw.groups
        threads = 1 if is_worker else THREADS
        return BlockGatherer(self._source, draw.groups, draw.group_of_slice, threads)

    def _replacement(self, draw: Draw) -> Draw | None:
        """The draw to try after `draw` has failed, if a later commit may be the cause."""
        if draw.redraw_seed is None or draw.commit >= self._source.log.state.number:
            return None
        return self._redraw(draw)

    def _redraw(self, draw: Draw) -> Draw:
        """`draw`, with other slices in the place of those that were deleted.

        If at least half are left, copies of them fill the gaps. That keeps the sampler's
        distribution, and needs none of the view's filters, which a worker may not have.
        """
        state, generator = self._source.log.state, np.random.default_rng(draw.redraw_seed)
        is_intact = draw.are_intact_in(state)
        if 2 * is_intact.sum() >= len(is_intact):
            survivors = generator.choice(np.flatnonzero(is_intact), len(is_intact))
            rows = np.where(is_intact, np.arange(len(is_intact)), survivors)
            return replace(draw.take(rows), commit=state.number, state=state, groups=())
        snapshot = self.refresh()._snapshot
        snapshot.check_not_empty()
        uniforms = generator.random((len(is_intact), UNIFORMS_PER_SLICE))
        picks = snapshot.population.pick_random(uniforms)
        weights = None if draw.weights is None else np.ones(len(is_intact))
        return snapshot.request(picks._replace(weight=weights), draw.redraw_seed).draws[0]

    def _finish(self, request: Request, gathered: dict[str, Any]) -> Any:
        return apply_transform(self._transform, gathered)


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
            slice's start. `batch["_masks"]` is True for the steps that lie inside the episode.
        pad: How many steps a slice may stick out (before, after) its episode. Such steps
            repeat the first or last value.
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
        length = integer("length", length, least=1, most=_MAX_LENGTH)
        padding = integers("pad", pad, most=2).tolist()
        if len(padding) != 2 or not all(0 <= steps < length for steps in padding):
            raise ArgumentError(f"pad must be (before, after), each from 0 to {length - 1}: {pad}")
        integer("pad", max(padding), most=_MAX_PAD)
        stride = min(integer("stride", stride, least=1), MAX_STRIDE)
        steps_by_path = {
            path: _check_offsets(path, steps, length)
            for path, steps in flatten(offsets or {}).items()
        }
        window = Window(length, padding[0], padding[1], stride)
        super().__init__(view, window, next, steps_by_path, attrs, transform)

    def __repr__(self) -> str:
        spans = self._snapshot.population.members[0].spans
        short = int((spans.end == spans.begin).sum())
        remark = f", {short:,} of them too short for one" if short else ""
        return (
            f"<SliceDataset: {len(self):,} slices of length {self._window.length} from "
            f"{len(spans):,} episodes{remark}>"
        )

    def read(self, episode_ids: Any, starts: Any) -> Any:
        """The batch of the slices that begin at `starts`, `[B]`, in `episode_ids`, `[B]`.

        Any start will do if the slice touches its episode or its final value; the rest is padding.
        """
        self._follow_parent()
        ids = integers("episode_ids", episode_ids)
        return self._batch(Request({0: self._draw_at(ids, starts)}, np.zeros_like(ids)))

    def _check_starts(self, draw: Draw) -> None:
        ids, starts = draw.episodes, draw.starts
        misses = (starts > draw.stops) | (starts <= draw.firsts - self._window.length)
        if misses.any():
            row = misses.argmax()
            raise OutOfRangeError(
                f"a slice at {starts[row]} misses episode {ids[row]}, which has the steps "
                f"{draw.firsts[row]} to {draw.stops[row]}"
            )

    def _batches_per_gather(self, batch_size: int, from_blocks: bool) -> int:
        return self._batches_per_gather_of(self._layout_for(), batch_size, from_blocks)

    def _batches_per_gather_of(
        self, layout: BatchLayout, batch_size: int, from_blocks: bool = False
    ) -> int:
        """`_batches_per_gather` for a layout. Frames and remote files gain nothing from more."""
        has_frames = any(kind_of(column).has_files for column in layout.schema.values())
        if has_frames or (self._source.storage.is_remote and not from_blocks):
            return 1
        batch_bytes = max(batch_size * layout.slice_bytes, 1)
        most_bytes = _MAX_COPY_BYTES if from_blocks else _MAX_GATHER_BYTES
        return max(1, min(_MAX_GATHER_BATCHES, most_bytes // batch_bytes))

    def _gather_batches(self, request: Request, empty: Allocate, threads: int) -> list[Any]:
        layout, leaves = self._read_leaves(request.draws[0], empty, threads)
        size = request.batch_size or len(request.source)
        firsts = range(0, len(request.source), size)
        return [layout.to_batch(leaves, slice(first, first + size)) for first in firsts]


class EpisodeDataset(ViewDataset):
    """The episodes of a view, in the order of their ids. It goes wherever a `SliceDataset` goes.

    A batch has the keys of a `SliceDataset`'s, and is as long as its longest episode. Shorter ones
    repeat their last step, with `_mask` False. A packed batch has no padding: its columns are
    `[total steps, ...]`, and episode i has the rows `_offsets[i]` to `_offsets[i + 1]`.

    The dataset is a snapshot until `refresh()`. It is picklable and thread-safe.

    Args:
        view: A store or a view. Only its columns are read.
        max_length: A longer episode gives only its first `max_length` steps.
        packed: Lay the episodes of a batch end to end.
        next, attrs, transform: As for `SliceDataset`.
    """

    _window: Whole

    def __init__(
        self,
        view: View,
        max_length: int | None = None,
        *,
        packed: bool = False,
        next: str | Iterable[str] = (),
        attrs: str | Iterable[str] = (),
        transform: Callable[[dict[str, Any]], Any] | None = None,
    ) -> None:
        most = _MAX_OFFSET if max_length is None else integer("max_length", max_length, least=1)
        window = Whole(min(most, _MAX_OFFSET), is_packed=bool(packed))
        super().__init__(view, window, next, {}, attrs, transform)

    def __repr__(self) -> str:
        episodes, most = self._snapshot.selections[0].episodes, self._window.length
        lengths = episodes.stop - episodes.start
        spread = f" of {lengths.min():,} to {lengths.max():,} steps" if len(lengths) else ""
        longer = int((lengths > most).sum())
        remark = f", {longer:,} of them cut to {most:,}" if longer else ""
        packed = ", packed" if self._window.is_packed else ""
        return f"<EpisodeDataset: {len(self):,} episodes{spread}{remark}{packed}>"

    def read(self, episode_ids: Any, starts: Any = None) -> Any:
        """The batch of the episodes `episode_ids`, `[B]`.

        Each is read from its beginning or, if `starts`, `[B]`, is given, from that step on.
        """
        self._follow_parent()
        ids = integers("episode_ids", episode_ids)
        if starts is None:
            [selection] = self._snapshot.selections
            starts = selection.episodes.start[selection.positions(ids)]
        return self._batch(Request({0: self._draw_at(ids, starts)}, np.zeros_like(ids)))

    def _check_starts(self, draw: Draw) -> None:
        misses = (draw.starts < draw.firsts) | (draw.starts >= draw.stops)
        if misses.any():
            row = misses.argmax()
            raise OutOfRangeError(
                f"episode {draw.episodes[row]} has no step {draw.starts[row]}, only "
                f"{draw.firsts[row]} to {draw.stops[row] - 1}"
            )

    def _redraw(self, draw: Draw) -> Draw:
        """In a grouped batch, replace each deleted episode by one of at most its length.

        The replacement is among the nearest in length. If all are longer, it is the shortest.
        """
        if not draw.is_grouped:
            return super()._redraw(draw)
        snapshot = self.refresh()._snapshot
        snapshot.check_not_empty()
        episodes = snapshot.selections[0].episodes
        lengths = self._window.lengths(episodes.start, episodes.stop)
        by_length = lengths.argsort(kind="stable")
        max_lengths = self._window.lengths(draw.starts, draw.stops)
        fitting = lengths[by_length].searchsorted(max_lengths, "right")
        steps_down = np.random.default_rng(draw.redraw_seed).integers(1 + fitting // _NEAREST_PART)
        replacements = by_length[(fitting - 1 - steps_down).clip(0)]
        positions, stays = find(episodes.id, draw.episodes)
        stays[stays] = lengths[positions[stays]] <= max_lengths[stays]
        positions = np.where(stays, positions, replacements)
        redrawn = snapshot.draw(0, positions, episodes.start[positions], None, draw.redraw_seed)
        return replace(redrawn, is_grouped=True)


def _check_offsets(path: str, steps: Iterable[int], length: int) -> tuple[int, ...]:
    name = f"the offsets of {path!r}"
    offsets = integers(name, steps, min(length + _MAX_PAD, _MAX_NUM_OFFSETS))
    if not len(offsets):
        raise ArgumentError("offsets must give each column at least one step, or drop() it")
    too_far = offsets[(offsets < -_MAX_OFFSET) | (offsets > _MAX_OFFSET)]
    if len(too_far):
        raise ArgumentError(f"{name} must be from -2**48 to 2**48, not {too_far[0]:,}")
    return tuple(offsets.tolist())


def apply_transform(
    transform: Callable[[dict[str, Any]], Any] | None, batch: dict[str, Any]
) -> Any:
    if transform is None:
        return batch
    result = transform(batch)
    if result is None:
        raise ArgumentError("the transform returned None: it must return the batch")
    return result
