"""The slices of a view, as a map-style dataset."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import starmap
from typing import Any, Self

import numpy as np
from torch.utils.data import Dataset, get_worker_info

from trajstore._arrays import Ints, find, integers
from trajstore._concurrency import THREADS, Lock
from trajstore._errors import (
    ArgumentError,
    ArgumentTypeError,
    MissingEpisodeError,
    OutOfRangeError,
    integer,
)
from trajstore._log.state import State
from trajstore._log.writers import is_recording
from trajstore._sampling.slices import Slices, Window
from trajstore._segment.schema import flatten
from trajstore._store.selection import Selection
from trajstore._store.source import Allocate
from trajstore._store.view import View
from trajstore.torch._batch import Draw, Layout
from trajstore.torch._collate import Samples


@dataclass(frozen=True, eq=False)
class Snapshot:
    """What a dataset is at one moment. `refresh` swaps it whole, so no thread sees a mixture."""

    selection: Selection
    slices: Slices
    layout: Layout

    def draw(self, numbers: Ints) -> Draw:
        return Draw.of(self.selection, *self.slices.address(numbers))

    def check_not_empty(self) -> None:
        if not self.slices.count:
            episodes, window = self.selection.episodes, self.slices.window
            if not len(episodes):
                raise ArgumentError("there are no slices to draw, because there are no episodes")
            raise ArgumentError(
                f"there are no slices of length {window.length}: the longest of the "
                f"{len(episodes):,} episodes has {(episodes.stop - episodes.start).max()} steps. "
                "Lower length, or let slices stick out of episodes with pad=(before, after)"
            )


class SliceDataset(Dataset[Any]):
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
            slice's start. `batch["_masks"]` marks those that lie outside the episode.
        pad: How many steps a slice may stick out (before, after) its episode. Those repeat the
            first or last value.
        stride: The distance from one start to the next.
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
        transform: Callable[[dict[str, Any]], Any] | None = None,
    ) -> None:
        if not isinstance(view, View):
            raise ArgumentTypeError(
                f"expected a store from trajstore.open, or a view; not {view!r}"
            )
        length, padding = integer("length", length, least=1), integers("pad", pad).tolist()
        if len(padding) != 2 or not all(0 <= steps < length for steps in padding):
            raise ArgumentError(f"pad must be (before, after), each from 0 to {length - 1}: {pad}")
        self._window = Window(length, padding[0], padding[1], integer("stride", stride, least=1))
        if not isinstance(next, Iterable | None):
            raise ArgumentTypeError(f"next must list columns, as in ['observation']; not {next!r}")
        if not (transform is None or callable(transform)):
            raise ArgumentTypeError(f"transform must be a function of a batch, not {transform!r}")
        self._next = (next,) if isinstance(next, str) else tuple(next or ())
        self._offsets = {
            path: tuple(integers(f"the offsets of {path!r}", steps).tolist())
            for path, steps in flatten(offsets or {}).items()
        }
        if not all(self._offsets.values()):
            raise ArgumentError("offsets must give each column at least one step, or drop() it")
        self._transform = transform
        self._refreshing = Lock()
        selection = view._selection
        self._source = selection.source
        self._snapshot = self._snapshot_of(selection, None)
        # A store that is being recorded may have its first slice a moment from now.
        is_running = any(starmap(is_recording, selection.state.writers.items()))
        if len(view) and not is_running and not selection.state.capacity:
            self._snapshot.check_not_empty()

    def __len__(self) -> int:
        return self._snapshot.slices.count

    def __repr__(self) -> str:
        spans = self._snapshot.slices.spans
        short = int((spans.end == spans.begin).sum())
        return (
            f"<SliceDataset: {len(self):,} slices of length {self._window.length} from "
            f"{len(spans):,} episodes{f', {short:,} of them too short for one' * bool(short)}>"
        )

    def __getitem__(self, index: int | Draw) -> Any:
        """One slice, without a batch axis; or the batch for what a `SliceSampler` yielded."""
        if isinstance(index, Draw):
            return self._batch(index)
        return self._samples([integer("the index of a slice", index)])[0]

    def __getitems__(self, indices: Sequence[int]) -> Sequence[Any]:
        """The slices of one batch of a `DataLoader`, gathered together."""
        if isinstance(indices, Draw) or (len(indices) and isinstance(indices[0], Draw)):
            raise ArgumentError(
                "a SliceSampler draws whole batches, so pass it as "
                "DataLoader(dataset, sampler=sampler, batch_size=None)"
            )
        if type(self).__getitem__ is not SliceDataset.__getitem__:  # A subclass has its own say.
            return [self[index] for index in indices]
        samples = self._samples(indices)
        return samples if isinstance(samples.batch, Mapping) else list(samples)

    def _samples(self, indices: Sequence[int]) -> Samples:
        snapshot, numbers = self._snapshot, integers("indices", indices)
        count = snapshot.slices.count
        if (outside := (numbers < -count) | (numbers >= count)).any():
            raise OutOfRangeError(f"no slice {numbers[outside][0]}: the dataset has {count:,}")
        return Samples(self._batch(snapshot.draw(numbers % count)), len(numbers))

    def read(self, episode_ids: Any, starts: Any) -> Any:
        """The batch of the slices that begin at `starts`, `[B]`, of `episode_ids`, `[B]`.

        Any start will do if the slice touches its episode or its final value; the rest is padding.
        """
        ids, starts = integers("episode_ids", episode_ids), integers("starts", starts)
        if len(ids) != len(starts):
            raise ArgumentError(f"got {len(ids)} episode ids but {len(starts)} starts")
        selection = self._snapshot.selection
        draw = Draw.of(selection, selection.positions(ids), starts)
        for i in np.flatnonzero(
            (starts > draw.stops) | (starts + self._window.length <= draw.firsts)
        ):
            raise OutOfRangeError(
                f"a slice at {starts[i]} misses episode {ids[i]}, which has the steps "
                f"{draw.firsts[i]} to {draw.stops[i]}"
            )
        return self._batch(draw)

    def refresh(self) -> Self:
        """Catch up with the store, applying the view's filters again. Returns itself."""
        self._move_to(self._source.log.refresh())
        return self

    def _move_to(self, state: State) -> None:
        with self._refreshing:
            older = self._snapshot
            if state.number > older.selection.state.number:
                self._snapshot = self._snapshot_of(older.selection.at(state), older)

    def _snapshot_of(self, selection: Selection, older: Snapshot | None) -> Snapshot:
        slices = Slices.of(self._window, selection.episodes, older.slices if older else None)
        layout = older.layout if older and older.layout.schema else self._layout(selection)
        return Snapshot(selection, slices, layout)

    def _layout(self, selection: Selection) -> Layout:
        self._source.check_readable(selection.state, selection.schema)
        return Layout(selection.schema, self._window.length, self._next, self._offsets)

    def _batch(self, draw: Draw) -> Any:
        threads = 1 if get_worker_info() else THREADS  # Workers are parallel already.
        return self._transformed(self._gather(draw, np.empty, threads))

    def _gather(self, draw: Draw, empty: Allocate, threads: int) -> dict[str, Any]:
        selection, layout = self._snapshot.selection, self._snapshot.layout
        if draw.state is None:  # It comes from another process.
            if draw.position == selection.state.number:
                draw = replace(draw, state=selection.state)
            elif draw.position > self._source.log.state.number:
                self._source.log.refresh()
        if not layout.schema:
            layout = self._layout(replace(selection, state=self._source.log.state))
        while True:
            try:
                return layout.read(self._source, draw, empty, threads)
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
        at, is_whole = find(state.index.episodes.id, draw.episodes)
        is_whole[is_whole] = state.index.episodes.start[at[is_whole]] == draw.firsts[is_whole]
        if 2 * is_whole.sum() >= len(is_whole):
            spares = generator.choice(np.flatnonzero(is_whole), len(is_whole))
            rows = np.where(is_whole, np.arange(len(is_whole)), spares)
            return replace(draw.rows(rows), position=state.number, state=state)
        snapshot = self.refresh()._snapshot
        snapshot.check_not_empty()
        fresh = snapshot.draw(generator.integers(snapshot.slices.count, size=len(is_whole)))
        return replace(fresh, spare_seed=draw.spare_seed)

    def _transformed(self, batch: dict[str, Any]) -> Any:
        if self._transform is None:
            return batch
        if (result := self._transform(batch)) is None:
            raise ArgumentError("the transform returned None: it must return the batch")
        return result
