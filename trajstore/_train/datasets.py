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
from trajstore._columns.signals import Seconds
from trajstore._display import format_count
from trajstore._format.header import is_recording
from trajstore._format.versions import load_version
from trajstore._read.selection import Selection
from trajstore._read.source import Allocate, retry
from trajstore._system import THREADS, Lock
from trajstore._train.batch import BatchLayout, Gatherer, Leaves, Offsets, check_fits
from trajstore._train.block_groups import BlockGatherer, BlockGroup
from trajstore._train.dataset_stats import dataset_stats
from trajstore._train.framework import NUMPY
from trajstore._train.n_step import NStep, Returns
from trajstore._train.normalize import Normalize
from trajstore._train.relative import Relative, by_column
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
from trajstore._train.where import ChosenSlices
from trajstore.errors import ArgumentError, ArgumentTypeError, MissingEpisodeError, OutOfRangeError
from trajstore.store import View

# Within these limits, no arithmetic on steps overflows int64.
_MAX_LENGTH = 10_000_000
_MAX_NUM_OFFSETS = 1_000_000
_MAX_OFFSET = 1 << 48  # No episode has more steps.
_MAX_EVERY = 10_000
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

    def stats(
        self,
        columns: str | Iterable[str] | None = None,
        quantiles: Iterable[float] = (0.01, 0.5, 0.99),
        *,
        per_step: bool = False,
        max_slices: int | None = 250_000,
    ) -> dict[str, dict[str, Any]]:
        """As `View.stats`, of what an epoch's batches hold before any transform.

        A step counts once for each slice that has it. Padding and absent values are left out. A
        `Mixture` counts each member by its share, and each element in the members that have it.

        A dataset of over `max_slices` is sampled evenly, the same way each time. `sampled` is then
        the fewest slices behind any element, and `min`, `max`, `nans` and `absent` are the
        sample's. `rank_error` grows by `sqrt(2.65 / sampled)`, which holds with 99% confidence if
        all slices have equally many values.

        Args:
            columns, quantiles: As for `View.stats`. Only these columns are read.
            per_step: Give statistics for each step of a slice, `[T, ...]`, up to 16,384 in all.
                `Normalize` then takes only whole slices. Images and whole episodes are refused.
            max_slices: The most slices to read. None reads all.
        """
        self._follow_parent()
        return dataset_stats(
            self._members, self._snapshot, columns, quantiles, per_step, max_slices
        )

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
    _relative: Mapping[str, Relative] = {}
    _n_step: NStep | None = None
    _groups_in_use: Sequence[BlockGroup | None] = ()
    """In a worker, the last draw's groups of blocks, which stay attached for the next draw."""

    def __init__(
        self,
        view: View,
        window: Window,
        next: str | Iterable[str],
        offsets: Offsets,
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
        if isinstance(transform, Normalize):
            transform._check_renamed(selection)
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
        """Catch up with the store, applying the view's filters again. Returns itself.

        `DataLoader` workers follow, also persistent ones. A spawned worker can follow only if the
        view's filters pickle, which a lambda does not.
        """
        with self._refresh_lock:
            log, [selection] = self._source.log, self._snapshot.selections
            older, state = self._snapshot.population.members[0], log.refresh()
            if state.number > selection.state.number:
                retry(  # Steps may be evicted while their `where` is being read.
                    lambda state: self._set_selection(selection.at(state), older),
                    state,
                    lambda state: log.state if log.state.number > state.number else None,
                )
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
        slices = Slices.of(self._window, selection.episodes, older and older.unfiltered)
        if self._window.where:
            slices = ChosenSlices.among(slices, selection, older)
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
            state = selection.state
            state = state if state.schema else selection.with_own_names(self._source.log.state)
            columns = StoreColumns.of(state)
        if layout is None or layout.store_columns != columns:
            state = replace(selection.state, schema=columns.schema, keys=columns.keys)
            selection = replace(selection, state=state)
            schema, relative = selection.schema, self._pair_relative(selection)
            self._source.check_readable(state, schema)
            window, offsets = self._window, self._offsets
            returns = Returns(self._n_step, selection, window.every) if self._n_step else None
            layout = self._layout = BatchLayout(
                columns, schema, window, self._next, offsets, self._framework, relative, returns
            )
        return layout

    def _pair_relative(self, selection: Selection) -> dict[Relative, str]:
        """Each `Relative`, with its state's name among all columns. Its pairs never change."""
        if not selection.schema:
            return {}
        self._relative = {name: x._paired(selection) for name, x in self._relative.items()}
        return {x: selection.find_column(x.to)[0] for x in self._relative.values()}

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

    def _read_leaves(
        self, draw: Draw, empty: Allocate, threads: int, only: Sequence[str] = ()
    ) -> tuple[BatchLayout, Leaves]:
        """Read all columns of `draw`, or `only` some. A `redraw_seed` replaces deleted slices."""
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
            layout = layout.only(only) if only else layout
            return layout, layout.read(self._gatherer(draw), draw, empty, threads)

        return retry(read, draw, self._replacement)

    def _gatherer(self, draw: Draw) -> Gatherer:
        if not draw.groups or draw.group_of_slice is None:
            return self._source
        if is_worker := self._framework.worker() is not None:
            self._groups_in_use = draw.groups
        threads = 1 if is_worker else THREADS
        rows_per_slice = self._window.length if self._window.is_across else 1
        group_of_row = draw.group_of_slice.repeat(rows_per_slice)
        return BlockGatherer(self._source, draw.groups, group_of_row, threads)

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
        state = self._snapshot.selections[0].with_own_names(self._source.log.state)
        generator = np.random.default_rng(draw.redraw_seed)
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
    `_present`, nested as the columns are, is False where an optional column or a signal is absent.
    Padding also precedes the first stored step of a trimmed or evicted episode, so a mask that
    turns True does not prove a reset.

    The dataset is a snapshot until `refresh()`. It is picklable and thread-safe. A dataset with no
    slice is an error at once or, if the store is empty or being recorded, at the first draw.

    Args:
        view: A store or a view. Only its columns are read.
        length: The steps in a slice, up to 10,000,000.
        next: Columns to give one step later too, under `batch["next"]`. They need final values.
        offsets: For some columns, the steps to read in place of `range(length)`, counted from the
            slice's start. `batch["_masks"]` is True for the steps that lie inside the episode. A
            column may have `length` + 100,000 offsets, up to 1,000,000. `Seconds` reads a column
            by time instead.
        pad: How many steps a slice may stick out (before, after) its episode. Such steps repeat
            the first or last value. Each number is less than `length`, and at most 100,000.
        stride: The stored steps from one start to the next.
        every: Use every n-th step from each start, up to 10,000. `length`, `next`, `offsets` and
            `pad` count the used steps, while `_start` and `_length` count stored steps. If an
            episode ends between two used steps, `next` is its final value. An episode of fewer than
            `every` steps gets no padding before it.
        where: A bool column, which the view need not select. Slices start only where it is true,
            and may run on into steps where it is false. An absent value counts as false.
        relative: A `Relative`, or a list: columns to give as differences from the state at the
            slice's start.
        n_step: An `NStep`, for `_return` and `_discount`. `next` is then up to n steps later.
        across_episodes: Let slices run on into the view's next episodes, in the order of their ids.
            `_is_first`, `[B, length]`, marks where each episode begins. `next` and `n_step` stay
            within each step's own episode. `where` and the `[B]` keys are those of the slice's
            first step. It cannot go with `pad`, `offsets` or `relative`.
        attrs: Attributes that every episode has, to give under `batch["_attrs"]`, each `[B]`. Each
            is a bool, int64 or float64 tensor if that holds every episode's value, and else a list.
            A key with a slash nests as a column does.
        transform: Gets each whole batch, on the CPU, and returns what to use instead.
    """

    def __init__(
        self,
        view: View,
        length: int,
        *,
        next: str | Iterable[str] = (),
        offsets: Mapping[str, Iterable[int] | Seconds] | None = None,
        pad: tuple[int, int] = (0, 0),
        stride: int = 1,
        every: int = 1,
        where: str | None = None,
        relative: Relative | Iterable[Relative] | None = None,
        n_step: NStep | None = None,
        across_episodes: bool = False,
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
        self._relative = by_column(relative)
        every = integer("every", every, least=1, most=_MAX_EVERY)
        if not (where is None or (isinstance(where, str) and where)):
            raise ArgumentTypeError(f"where must be the name of a bool column, not {where!r}")
        if not isinstance(n_step, NStep | None):
            raise ArgumentTypeError(f"n_step must be like NStep(3, discount=0.99), not {n_step!r}")
        self._n_step = n_step
        in_one_episode = {"pad": any(padding), "offsets": steps_by_path, "relative": self._relative}
        for keyword, is_given in in_one_episode.items():
            if across_episodes and is_given:
                raise ArgumentError(
                    f"{keyword}= is for slices of one episode, so it cannot go with across_episodes"
                )
        window = Window(length, padding[0], padding[1], stride, every, where, bool(across_episodes))
        super().__init__(view, window, next, steps_by_path, attrs, transform)

    @property
    def relative(self) -> dict[str, Relative]:
        """Each relative column's `Relative`, with its elements paired, to `save` or `inverse`."""
        return dict(self._relative)

    def __repr__(self) -> str:
        slices, window = self._snapshot.population.members[0].unfiltered, self._window
        spans = slices.spans
        every = f" (every={window.every})" if window.every > 1 else ""
        short = int((spans.end == spans.begin).sum())
        remark = f", {short:,} of them too short for one" if short else ""
        if window.is_across:
            remark = ", across their ends"
        if window.where:
            remark += f"; where={window.where!r} leaves out {slices.count - len(self):,}"
        return (
            f"<SliceDataset: {format_count(len(self), 'slice')} of length {window.length}{every} "
            f"from {format_count(len(spans), 'episode')}{remark}>"
        )

    def read(self, episode_ids: Any, starts: Any) -> Any:
        """The batch of the slices that begin at `starts`, `[B]`, in `episode_ids`, `[B]`.

        Any start will do, whatever `stride` and `where` are, if the slice touches its episode or
        the final value. The rest is padding. With `across_episodes`, all its steps must exist. One
        call takes up to 100,000,000 slices.
        """
        self._follow_parent()
        ids = integers("episode_ids", episode_ids)
        return self._batch(Request({0: self._draw_at(ids, starts)}, np.zeros_like(ids)))

    def _check_starts(self, draw: Draw) -> None:
        ids, starts = draw.episodes, draw.starts
        misses = (starts > draw.stops) | (starts <= draw.firsts - self._window.span)
        if draw.chain is not None:
            misses = (starts < draw.firsts) | (starts >= draw.stops)
        if misses.any():
            row = misses.argmax()
            raise OutOfRangeError(
                f"a slice at {starts[row]} misses episode {ids[row]}, which has the steps "
                f"{draw.firsts[row]} to {draw.stops[row]}"
            )
        if draw.chain is not None and (steps := draw.by_step()):
            for row in np.flatnonzero(steps.starts >= steps.stops)[:1] // self._window.length:
                raise OutOfRangeError(
                    f"a slice at {starts[row]} of episode {ids[row]} runs past the view's last step"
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
    `torch.nested.nested_tensor_from_jagged` takes a packed column and `_offsets` as they are.

    `_length` is the step at which the episode ends, which after a trim or with `max_length` is not
    its number of steps in the batch. An incomplete episode gives the steps that it has so far.
    `dataset[i]` is one episode without padding. Give a `DataLoader` this dataset and not the view,
    because a view is indexed by id.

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
        return f"<EpisodeDataset: {format_count(len(self), 'episode')}{spread}{remark}{packed}>"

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


def _check_offsets(
    path: str, steps: Iterable[int] | Seconds, length: int
) -> tuple[int, ...] | Seconds:
    if isinstance(steps, Seconds):
        return steps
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
