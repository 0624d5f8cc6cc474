"""Episodes and their pieces in order, and the mapping from (episode, step) to (segment, row).

A piece is a run of one episode's steps that lies in one segment. Lay all episodes end to end in the
order of their ids. Step t of an episode then stands at position `offset + t`, and a search among
the positions at which pieces begin finds the piece that holds it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from trajstore._arrays import Bools, Floats, Ints, find, ranges, run_lengths, run_starts
from trajstore._columns.kinds import kind_of
from trajstore._columns.schema import SPARSE, Schema
from trajstore._columns.sparse import SparseForm
from trajstore._format.segment import Parts
from trajstore._format.table import Table

PIECE_COLUMNS = {
    "episode": np.int64,
    "step": np.int64,  # The episode's step at which the piece begins.
    "length": np.int64,
    "segment": np.int64,
    "row": np.int64,
    "slot": np.int64,  # The piece's row in the segment's arrays of final values. See `locate`.
    "done": np.bool_,
    "reward": np.float64,  # The sum over the piece as it was written. NaN if it is not known.
    "begins": np.bool_,  # Whether its first step was made the episode's beginning by a trim.
}
NO_PIECES = Table(**{name: np.empty(0, dtype) for name, dtype in PIECE_COLUMNS.items()})


@dataclass(frozen=True)
class SortedPieces:
    """A table of pieces, and the table of the episodes that they make up."""

    episodes: Table
    """By id: `id`, `start` and `stop` (its steps), `offset`, `complete`, `reward`, and
    `is_cut`: whether it has lost its beginning to an eviction."""
    pieces: Table
    """By episode and step: the `PIECE_COLUMNS`, and `position`."""

    @classmethod
    def of(cls, pieces: Table, position: int = 0) -> Self:
        """Index sorted `pieces`, laying the first at `position`."""
        positions = pieces.length.cumsum() + (position - pieces.length)
        start, stop = pieces.step, pieces.step + pieces.length
        episodes = Table(
            id=pieces.episode,
            start=start,
            stop=stop,
            offset=positions - start,
            complete=pieces.done,
            reward=pieces.reward,
            is_cut=(start > 0) & ~pieces.begins,
        )
        if (continues := pieces.episode[1:] == pieces.episode[:-1]).any():
            if ((stop[:-1] != start[1:]) | pieces.done[:-1])[continues].any():
                raise ValueError("the pieces of an episode do not follow one another")
            firsts = run_starts(pieces.episode)
            lasts = firsts + run_lengths(firsts, len(pieces)) - 1
            with np.errstate(all="ignore"):
                reward = np.add.reduceat(pieces.reward, firsts)
            episodes = episodes.rows(firsts).replace(
                stop=stop[lasts], complete=pieces.done[lasts], reward=reward
            )
        return cls(episodes, pieces.replace(position=positions))

    @property
    def highest(self) -> int:
        """The last episode's id, or -1."""
        return int(self.episodes.id[-1]) if len(self.episodes) else -1

    def positions(self, ids: Ints) -> Ints:
        """The rows of `episodes` for `ids`, which must all be here. Gapless ids need no search."""
        known = self.episodes.id
        is_dense = len(known) and known[-1] - known[0] == len(known) - 1
        return ids - known[0] if is_dense else known.searchsorted(ids)

    def holds(self, ids: Ints, steps: Sequence[Ints], has_finals: bool) -> Bools:
        """Whether each episode, `[B]`, has all its `steps`: arrays `[B, T]`, the earliest first.

        With `has_finals`, the step after an episode's last counts too.
        """
        at, found = find(self.episodes.id, ids)
        if found.any():
            start = self.episodes.start.take(at, mode="clip")
            if start.any():
                found &= steps[0].min(axis=1) >= start
            found &= steps[-1].max(axis=1) < self.episodes.stop.take(at, mode="clip") + has_finals
        return found

    def locate(self, episodes: Ints, steps: Ints) -> tuple[Ints, Ints]:
        """The segment and row of `steps`, `[B, T]`, of the episodes at positions `[B]`.

        The step after an episode's last is its final value, whose row is `~slot`, a negative
        number. A piece whose end was trimmed has a negative slot, so that `~slot` is the ordinary
        row after it. The segments are `[B, 1]` in the usual case that no row of `steps` crosses
        from one piece to another.
        """
        pieces = self.pieces
        stop = self.episodes.stop[episodes][:, None]
        if len(pieces) == len(self.episodes):
            piece = episodes[:, None]
        else:
            positions = np.minimum(steps, stop - 1) + self.episodes.offset[episodes][:, None]
            piece = pieces.position.searchsorted(positions[:, :1], "right") - 1
            # As unsigned, a negative distance is huge, so one comparison checks both ends.
            within = (positions - pieces.position[piece]).view(np.uint64)
            if (outside := within >= pieces.length[piece].view(np.uint64)).any():
                piece = np.repeat(piece, steps.shape[1], axis=1)
                piece[outside] = pieces.position.searchsorted(positions[outside], "right") - 1
        rows = steps + (pieces.row[piece] - pieces.step[piece])
        if (is_final := steps == stop).any():
            rows = np.where(is_final, ~pieces.slot[piece], rows)
        return pieces.segment[piece], rows

    def pieces_of(self, ids: Ints) -> Table:
        """The pieces of the episodes with these rising `ids`."""
        if not len(self.pieces):
            return NO_PIECES
        firsts = self.pieces.episode.searchsorted(ids)
        counts = self.pieces.episode.searchsorted(ids, "right") - firsts
        return self._pieces_at(ranges(firsts, counts)) if counts.any() else NO_PIECES

    def pieces_without(self, ids: Ints, start: int = 0) -> Table:
        """The pieces from row `start` on, except those of the episodes with these rising `ids`."""
        if start == len(self.pieces):
            return NO_PIECES
        pieces = self._pieces_at(slice(start, None))
        return pieces.where(~find(ids, pieces.episode)[1])

    def count_leading(self, ids: Ints) -> int:
        """How many of the first episodes are among the rising `ids`, which must all be here."""
        return int(np.count_nonzero(ids == self.episodes.id[: len(ids)]))

    def replaced(self, removed: Ints, added: Table) -> "SortedPieces":
        """A copy without the episodes `removed`, and with the pieces `added`. Both are sorted.

        Rows are rebuilt from the first episode that changes, so adding to the end costs only the
        rows added. Dropping the first episodes costs nothing.
        """
        kept = self
        if len(removed) and (count := self.count_leading(removed)):
            end = int(self.pieces.episode.searchsorted(removed[count - 1], "right"))
            kept = SortedPieces(self.episodes.window(count), self.pieces.window(end))
            removed = removed[count:]
        if not len(removed) and not len(added):
            return kept
        first = min([*removed[:1], *added.episode[:1]])
        kept_pieces = int(kept.pieces.episode.searchsorted(first))
        kept_episodes = int(kept.episodes.id.searchsorted(first))
        pieces = in_order(kept.pieces_without(removed, kept_pieces).extended(added))
        tail = SortedPieces.of(pieces, kept._position_after(kept_pieces))
        episodes = kept.episodes
        # After a compaction the episodes are equal. Keep their table, so that what readers have
        # derived from it stays valid.
        if not len(removed) or not tail.episodes.equals(episodes.window(kept_episodes)):
            episodes = episodes.window(0, kept_episodes).extended(tail.episodes)
        return SortedPieces(episodes, kept.pieces.window(0, kept_pieces).extended(tail.pieces))

    def _pieces_at(self, rows: Ints | slice) -> Table:
        return Table(**{name: self.pieces.columns[name][rows] for name in PIECE_COLUMNS})

    def _position_after(self, count: int) -> int:
        """The position after the first `count` pieces."""
        if not count:
            return int(self.pieces.position[0]) if self.pieces else 0
        return int(self.pieces.position[count - 1] + self.pieces.length[count - 1])


def in_order(pieces: Table) -> Table:
    """`pieces`, sorted by episode and step."""
    episode, step = pieces.episode, pieces.step
    is_next_step = (episode[1:] == episode[:-1]) & (step[1:] > step[:-1])
    if ((episode[1:] > episode[:-1]) | is_next_step).all():
        return pieces
    return pieces.rows(np.lexsort((step, episode)))


def from_steps(pieces: Table, firsts: Ints) -> Table:
    """What is left of `pieces` when each loses the steps before its element of `firsts`."""
    lost = (firsts - pieces.step).clip(0)
    cut = pieces.replace(
        step=pieces.step + lost,
        row=pieces.row + lost,
        length=pieces.length - lost,
        begins=pieces.begins & (lost == 0),
    )
    return cut.rows(cut.length > 0)


def until_steps(pieces: Table, stops: Ints) -> Table:
    """What is left of `pieces` when each loses the steps from its element of `stops` on."""
    length = np.minimum(pieces.length, stops - pieces.step)
    is_cut = length < pieces.length
    slot = np.where(is_cut, ~(pieces.row + length), pieces.slot)
    cut = pieces.replace(length=length, slot=slot, done=pieces.done & ~is_cut)
    return cut.rows(length > 0)


def has_reward(schema: Schema) -> bool:
    """Whether there is a column `reward` with one real number a step."""
    column = schema.get("reward")
    if column is None or column.kind != "tensor":
        return False
    return kind_of(column).is_real and all(size == 1 for size in column.shape)


def reward_sums(schema: Schema, steps: Parts, firsts: Ints) -> Floats:
    """The sum of the scalar `reward` column from each of the rows `firsts` to the next."""
    if not has_reward(schema) or "reward" not in steps:
        return np.zeros(len(firsts))
    column, rows = schema["reward"], np.concatenate(steps["reward"])
    if rows.dtype == SPARSE:
        rows = SparseForm(column).as_read(rows)
    rewards = kind_of(column).to_numpy(rows).reshape(-1)
    with np.errstate(all="ignore"):
        return np.add.reduceat(rewards.astype(np.float64), firsts)
