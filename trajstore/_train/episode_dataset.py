"""The whole episodes of a view. To everything that draws, each is one slice of its own length."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from trajstore._arrays import Ints, find, integer, integers, ranges
from trajstore._columns.schema import Schema
from trajstore._read.source import Allocate
from trajstore._train.base import Request
from trajstore._train.batch import Columns, Draw, Gatherer, Layout
from trajstore._train.dataset import ViewDataset
from trajstore._train.framework import Framework
from trajstore._train.limits import MAX_OFFSET, check_fits
from trajstore._train.slices import Whole
from trajstore.errors import OutOfRangeError
from trajstore.store import View

_NEAREST = 10  # A stand-in comes from the longest tenth of the episodes that fit.
_ADVICE = "Lower batch_size or max_length, use batch_steps, or select fewer columns"


class EpisodeDataset(ViewDataset):
    """The episodes of a view, in the order of their ids. It goes wherever a `SliceDataset` goes.

    A batch is that of a `SliceDataset`, as long as its longest episode. The others repeat their
    last step, and there `_mask` is False. A packed batch has no padding: its columns are
    `[total steps, ...]`, and episode i has the rows `_offsets[i]` to `_offsets[i + 1]`.

    The dataset is a snapshot until `refresh()`. It is picklable and thread-safe.

    Args:
        view: A store or a view. Only its columns are read.
        max_length: Of a longer episode, only this many steps are read, from its beginning.
        packed: Lay the episodes of a batch end to end.
        next: With `attrs` and `transform`, as for `SliceDataset`.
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
        most = MAX_OFFSET if max_length is None else integer("max_length", max_length, least=1)
        window = Whole(min(most, MAX_OFFSET), is_packed=bool(packed))
        super().__init__(view, window, next, attrs, transform)

    def __repr__(self) -> str:
        episodes, most = self._snapshot.selections[0].episodes, self._window.length
        lengths = episodes.stop - episodes.start
        spread = f" of {lengths.min():,} to {lengths.max():,} steps" if len(lengths) else ""
        longer = int((lengths > most).sum())
        remark = f", {longer:,} of them cut to {most:,}" if longer else ""
        packed = ", packed" if self._window.is_packed else ""
        return f"<EpisodeDataset: {len(self):,} episodes{spread}{remark}{packed}>"

    def read(self, episode_ids: Any, starts: Any = None) -> Any:
        """The batch of the episodes `episode_ids`, `[B]`: from `starts`, `[B]`, on, if given."""
        ids = integers("episode_ids", episode_ids)
        if starts is None:
            [selection] = self._snapshot.selections
            starts = selection.episodes.start[selection.positions(ids)]
        return self._batch(Request({0: self._draw(ids, starts)}, np.zeros_like(ids)))

    def _check_starts(self, draw: Draw) -> None:
        misses = (draw.starts < draw.firsts) | (draw.starts >= draw.stops)
        if misses.any():
            row = misses.argmax()
            raise OutOfRangeError(
                f"episode {draw.episodes[row]} has no step {draw.starts[row]}, only "
                f"{draw.firsts[row]} to {draw.stops[row] - 1}"
            )

    def _redrawn(self, draw: Draw) -> Draw:
        """In a grouped batch, a stand-in is no longer than the episode that it replaces.

        It is one of the nearest in length. If all are longer, it is the shortest.
        """
        if not draw.is_grouped:
            return super()._redrawn(draw)
        snapshot = self.refresh()._snapshot
        snapshot.check_not_empty()
        episodes = snapshot.selections[0].episodes
        lengths = self._window.lengths(episodes.start, episodes.stop)
        by_length = lengths.argsort(kind="stable")
        allowed = self._window.lengths(draw.starts, draw.stops)
        fitting = lengths[by_length].searchsorted(allowed, "right")
        steps_down = np.random.default_rng(draw.spare_seed).integers(1 + fitting // _NEAREST)
        stand_ins = by_length[(fitting - 1 - steps_down).clip(0)]
        positions, stays = find(episodes.id, draw.episodes)
        stays[stays] = lengths[positions[stays]] <= allowed[stays]
        positions = np.where(stays, positions, stand_ins)
        redrawn = snapshot.draw(0, positions, episodes.start[positions], None, draw.spare_seed)
        return replace(redrawn, is_grouped=True)

    def _new_layout(self, columns: Columns, schema: Schema) -> Layout:
        return _EpisodeLayout(columns, schema, self._window, self._next, self._framework)


class _EpisodeLayout(Layout):
    """Its `peak_bytes` are those of one step."""

    def __init__(
        self,
        made_for: Columns,
        schema: Schema,
        window: Whole,
        next: tuple[str, ...],
        framework: Framework,
    ) -> None:
        self._window = window
        super().__init__(made_for, schema, 1, next, {}, framework)

    def _instead_of_next(self, name: str) -> str:
        return "Shift it by one step in a transform instead"

    def read(self, source: Gatherer, draw: Draw, empty: Allocate, threads: int) -> dict[str, Any]:
        lengths = self._window.lengths(draw.starts, draw.stops)
        read = self._end_to_end if self._window.is_packed else self._side_by_side
        return read(source, draw, lengths, empty, threads)

    def _side_by_side(
        self, source: Gatherer, draw: Draw, lengths: Ints, empty: Allocate, threads: int
    ) -> dict[str, Any]:
        longest = int(lengths.max(initial=1))
        check_fits(len(lengths), longest * self.peak_bytes, _ADVICE)
        steps, lengths = np.arange(longest), lengths[:, None]
        window = draw.starts[:, None] + np.minimum(steps, lengths - 1)
        leaves = self._columns(source, draw, window, True, empty, threads)
        return self._described(leaves, draw) | {"_mask": steps < lengths}

    def _end_to_end(
        self, source: Gatherer, draw: Draw, lengths: Ints, empty: Allocate, threads: int
    ) -> dict[str, Any]:
        """Each step is read as a slice of length 1."""
        offsets = np.append(0, lengths.cumsum())
        check_fits(len(lengths), int(offsets[-1]) * self.peak_bytes // (len(lengths) or 1), _ADVICE)
        window = ranges(draw.starts, lengths)[:, None]
        by_step = replace(draw, episodes=draw.episodes.repeat(lengths))
        leaves = {
            name: [cell for [cell] in leaf] if isinstance(leaf, list) else leaf[:, 0]
            for name, leaf in self._columns(source, by_step, window, True, empty, threads).items()
        }
        return self._described(leaves, draw) | {"_offsets": offsets}
