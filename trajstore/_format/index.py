"""The index of episodes and their pieces, kept so that a commit costs only its own rows.

It has two layers, as a log-structured merge tree does. Most episodes are in the sealed layer, which
grows at its end and shrinks at its beginning without being copied. Running episodes, and any other
that a commit has changed, are in the small unsealed layer, which each commit rebuilds. The two are
joined only for a reader, which needs all episodes in order.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from trajstore._arrays import Bools, Ints, find, run_starts
from trajstore._format.pieces import NO_PIECES, SortedPieces, from_steps, in_order
from trajstore._format.table import Table

_NO_IDS = NO_PIECES.episode
_EMPTY = SortedPieces.of(NO_PIECES)


class Usage(NamedTuple):
    """The live rows of a segment, and bounds on the ids of the episodes that they belong to."""

    rows: int
    lowest: int
    highest: int


class Change(NamedTuple):
    """What an entry does to the index, in the order of these fields."""

    retired: Collection[int] = ()
    """The pieces in these segments are dropped."""
    replaced: Ints = _NO_IDS
    """The pieces of the episodes with these rising ids are dropped."""
    added: Table = NO_PIECES
    removed: Ints = _NO_IDS
    """The episodes with these rising ids are deleted."""
    trimmed: Ints = _NO_IDS.reshape(0, 2)
    """Each (episode, step), rising, loses the steps before that one."""
    running: Collection[int] = ()
    """These episodes will change again, so they are not sealed."""
    seals: bool = True
    """False to seal nothing: if it is not known which episodes are running, or if the new index is
    only a trial. Just one successor of an index can extend its sealed layer without a copy."""

    @property
    def is_empty(self) -> bool:
        """Whether the index stays as it is, as when only attributes, columns or tags change."""
        parts = self.retired, self.replaced, self.added, self.removed, self.trimmed
        return all(len(part) == 0 for part in parts)


@dataclass(frozen=True)
class Index:
    sealed: SortedPieces = _EMPTY
    """The large layer: episodes that are not expected to change."""
    unsealed: SortedPieces = _EMPTY
    """The small layer: running episodes, and those that commits have changed."""
    superseded: Ints = field(default_factory=lambda: _NO_IDS)
    """The sealed episodes that were removed, or that have a later form in `unsealed`. Rising."""
    usage: Mapping[int, Usage] = field(default_factory=dict)
    """By id, for each segment that holds a piece."""
    num_pieces: int = 0
    num_steps: int = 0
    rebuilt_rows: int = 0
    """How many unchanged rows commits have had to copy since the layers were last joined."""

    def __reduce__(self) -> tuple[Any, ...]:
        return Index, tuple(vars(self._all_sealed()).values())

    @cached_property
    def joined(self) -> SortedPieces:
        """Both layers as one. Joining can copy the whole index, so commits avoid it."""
        return self.sealed.replaced(self.superseded, self.unsealed.pieces)

    @property
    def episodes(self) -> Table:
        return self.joined.episodes

    @property
    def pieces(self) -> Table:
        return self.joined.pieces

    @property
    def num_episodes(self) -> int:
        return len(self.sealed.episodes) - len(self.superseded) + len(self.unsealed.episodes)

    @property
    def lowest(self) -> int:
        """No episode has an id below this."""
        firsts = [*self.sealed.episodes.id[:1], *self.unsealed.episodes.id[:1]]
        return int(min(firsts, default=0))

    def contains(self, ids: Ints) -> Bools:
        is_sealed = find(self.sealed.episodes.id, ids)[1] & ~find(self.superseded, ids)[1]
        return is_sealed | find(self.unsealed.episodes.id, ids)[1]

    def oldest(self, count: int) -> Ints:
        """The `count` lowest ids, or all."""
        sealed = self._without_superseded(self.sealed.episodes.id[: count + len(self.superseded)])
        return np.sort(np.concatenate([sealed, self.unsealed.episodes.id[:count]]))[:count]

    def episodes_of(self, ids: Ints) -> Table:
        """The rows of `episodes` for the rising `ids`, without those that are missing."""
        return SortedPieces.of(self.pieces_of(ids)).episodes

    def pieces_of(self, ids: Ints) -> Table:
        """The pieces of the episodes with these rising `ids`, in order."""
        sealed = self.sealed.pieces_of(self._without_superseded(ids))
        return in_order(sealed.extended(self.unsealed.pieces_of(ids)))

    def pieces_in(self, segments: Collection[int]) -> Table:
        """The pieces that lie in some segments, in order."""
        pieces = self.pieces_of(self._episodes_in(segments))
        return pieces.where(np.isin(pieces.segment, list(segments)))

    def apply(self, change: Change) -> tuple["Index", list[int]]:
        """The index after an entry, and the segments that lost their last piece to it."""
        if change.is_empty:
            return self, []
        # Joining costs every row, so it waits until not joining has cost as much.
        if "joined" in vars(self) or self.rebuilt_rows > len(self.sealed.pieces):
            return self._all_sealed()._apply(change)
        return self._apply(change)

    def without_rewards(self) -> "Index":
        """The index with every sum of rewards unknown, for when the column `reward` is replaced."""
        pieces = self.pieces_of(self.episodes.id)
        unknown = pieces.replace(reward=np.full(len(pieces), np.nan))
        return Index().apply(Change(added=unknown))[0]

    def _apply(self, change: Change) -> tuple["Index", list[int]]:
        touched = self._touched_episodes(change)
        before = self.pieces_of(touched) if len(touched) else NO_PIECES
        after = _apply_to_pieces(before, change)
        usage, emptied = _usage_after(self.usage, before, after)

        untouched = self.unsealed.pieces_without(touched)
        can_seal = self._can_seal(after.episode, change)
        unsealed = in_order(untouched.extended(after.where(~can_seal)))
        cut_off, superseded = self._superseded_after(touched)
        index = Index(
            sealed=self.sealed.replaced(cut_off, after.where(can_seal)),
            unsealed=SortedPieces.of(unsealed) if len(unsealed) else _EMPTY,
            superseded=superseded,
            usage=usage,
            num_pieces=self.num_pieces + len(after) - len(before),
            num_steps=self.num_steps + int(after.length.sum() - before.length.sum()),
            rebuilt_rows=self.rebuilt_rows + len(untouched) + len(self.superseded),
        )
        return index, emptied

    def _all_sealed(self) -> "Index":
        return replace(
            self, sealed=self.joined, unsealed=_EMPTY, superseded=_NO_IDS, rebuilt_rows=0
        )

    def _without_superseded(self, ids: Ints) -> Ints:
        return ids[~find(self.superseded, ids)[1]] if len(self.superseded) else ids

    def _touched_episodes(self, change: Change) -> Ints:
        """The rising ids of the existing episodes that a change may affect."""
        added = change.added.episode
        continued = added[added <= max(self.sealed.highest, self.unsealed.highest)]
        named = [change.replaced, change.removed, change.trimmed[:, 0]]
        ids = np.concatenate([continued, *named, self._episodes_in(change.retired)])
        return np.unique(ids) if len(ids) else ids

    def _episodes_in(self, segments: Collection[int]) -> Ints:
        """The ids of the episodes that have, or once had, a piece in these segments. Rising."""
        found = []
        for segment in segments:
            _, lowest, highest = self.usage[segment]
            for pieces in (self.sealed.pieces, self.unsealed.pieces):
                rows = slice(*pieces.episode.searchsorted([lowest, highest + 1]))
                found.append(pieces.episode[rows][pieces.segment[rows] == segment])
        return np.unique(np.concatenate(found)) if found else _NO_IDS

    def _can_seal(self, ids: Ints, change: Change) -> Bools:
        """Which episodes have ended, and can go on the end of the sealed layer."""
        if not change.seals:
            return np.zeros(len(ids), bool)
        is_later = ids > self.sealed.highest
        return is_later & ~np.isin(ids, list(change.running)) if change.running else is_later

    def _superseded_after(self, touched: Ints) -> tuple[Ints, Ints]:
        """The superseded ids: those that can be cut off the sealed layer's start, and the rest."""
        if not len(touched):
            return _NO_IDS, self.superseded
        is_sealed = find(self.sealed.episodes.id, touched)[1]
        superseded = np.union1d(self.superseded, touched[is_sealed])
        count = self.sealed.count_leading(superseded)
        return superseded[:count], superseded[count:]


def _apply_to_pieces(pieces: Table, change: Change) -> Table:
    if change.retired:
        pieces = pieces.where(~np.isin(pieces.segment, list(change.retired)))
    if len(change.replaced):
        pieces = pieces.where(~find(change.replaced, pieces.episode)[1])
    pieces = in_order(pieces.extended(change.added))
    if len(change.removed):
        pieces = pieces.where(~find(change.removed, pieces.episode)[1])
    if len(change.trimmed):
        ids, firsts = change.trimmed.T
        at, is_trimmed = find(ids, pieces.episode)
        pieces = from_steps(pieces, np.where(is_trimmed, firsts.take(at, mode="clip"), 0))
    return pieces


def _usage_after(
    old: Mapping[int, Usage], before: Table, after: Table
) -> tuple[dict[int, Usage], list[int]]:
    """The usage once the pieces `before` have become `after`, and the segments left with none."""
    usage, emptied = dict(old), []
    for segment, (rows, lowest, highest) in _usage_of(after).items():
        known = usage.get(segment, Usage(0, lowest, highest))
        lowest, highest = min(lowest, known.lowest), max(highest, known.highest)
        usage[segment] = Usage(known.rows + rows, lowest, highest)
    for segment, lost in _usage_of(before).items():
        known = usage.pop(segment)
        if known.rows > lost.rows:
            usage[segment] = known._replace(rows=known.rows - lost.rows)
        else:
            emptied.append(segment)
    return usage, emptied


def _usage_of(pieces: Table) -> dict[int, Usage]:
    """The usage of each segment by sorted `pieces`. It is summed by runs within a segment."""
    if not len(pieces):
        return {}
    runs = run_starts(pieces.segment)
    if len(runs) == 1:  # As for most commits.
        lowest, highest = pieces.episode[[0, -1]].tolist()
        return {int(pieces.segment[0]): Usage(int(pieces.length.sum()), lowest, highest)}
    order = pieces.segment[runs].argsort(kind="stable")
    segments = pieces.segment[runs][order]
    groups = run_starts(segments)

    def per_segment(operation: np.ufunc, column: Ints) -> Any:
        return operation.reduceat(operation.reduceat(column, runs)[order], groups).tolist()

    rows = per_segment(np.add, pieces.length)
    lowest = per_segment(np.minimum, pieces.episode)
    highest = per_segment(np.maximum, pieces.episode)
    return dict(zip(segments[groups].tolist(), map(Usage, rows, lowest, highest), strict=True))
