"""The order "blocks": each slice once, at random within a window that moves through the epoch.

A *block* is a run of slices with consecutive numbers, so its steps lie together in the files. An
epoch lays the blocks end to end in a random order, and gives each rank one stretch of that. A rank
cuts its stretch into *groups*, each of which is decoded at once. It deals each group's slices out
to four *rounds*, and shuffles each round:

    round      0   1   2   3   4   5
    group 0    a   b   c   d
    group 1        a   b   c   d
    group 2            a   b   c   d

So a round draws on four groups while the fifth is decoded, and one group leaves at a time. All of
this follows from the seed, so any position can be computed without those before it.
"""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple
from weakref import WeakSet

import numpy as np

from trajstore._arrays import Ints, run_lengths, run_starts
from trajstore._train.block_groups import BlockGroup, Reach, SliceRuns, StepSpans
from trajstore._train.shuffling import permute
from trajstore._train.slices import DatasetSnapshot, Picks, Request, Slices, rows_by_source

WINDOW_BYTES = 1 << 30

_ROUNDS_OF_GROUP = 4
_BLOCKS_PER_BATCH_ROW = 4  # With so many blocks in the window, few slices of a batch share one.
_BLOCK_LENGTHS = [round(2 ** (half / 2)) for half in range(20, 2, -1)] + [2, 1]
_SHORT_BLOCK = 8  # Shorter blocks save little, so they are used only to give each slice its own.
_ORDER_BYTES = 80  # The memory that it takes to order one slice.

# The first counter of a random generator says what it is for.
_BLOCKS, _DEAL, _ROUND = range(3)

Reaches = Callable[[int, bool], list[Reach]]
"""`BatchLayout.reaches` of a mixture's member, given (the member's index, `sticks_out`)."""


class Geometry(NamedTuple):
    block_slices: int
    group_slices: int

    @classmethod
    def of(
        cls, members: Sequence[Slices], reaches: Reaches, share: int, batch: int, window_bytes: int
    ) -> "Geometry":
        """The longest blocks of which the window holds enough, for a rank's `share` of slices."""
        for block in _BLOCK_LENGTHS:
            slice_bytes = max(
                _slice_bytes(member, reaches(index, True), block)
                for index, member in enumerate(members)
                if member.count
            )
            fitting = int(window_bytes / slice_bytes)
            if fitting >= share:
                return cls(block, share)
            group = fitting // (_ROUNDS_OF_GROUP + 1) // block * block
            blocks = _ROUNDS_OF_GROUP * group // block
            if blocks >= batch * (_BLOCKS_PER_BATCH_ROW if block > _SHORT_BLOCK else 1):
                return cls(block, group)
        return cls(1, batch)


def _slice_bytes(slices: Slices, reaches: list[Reach], block: int) -> float:
    """The memory for a slice in blocks of that length, which the ends of episodes cut into runs."""
    run = max(1, block / (1 + block * len(slices.nonempty) / slices.count))
    stride = slices.window.stride
    return _ORDER_BYTES + sum(x.row_bytes * x.rows_for(run, stride) for x in reaches) / run


class _Group(NamedTuple):
    slices: Ints
    """`[N, 3]`: the member, episode's position and start of each, shuffled."""
    steps: dict[int, BlockGroup]
    """The decoded steps that those slices need, for each member of a mixture."""


class _Round(NamedTuple):
    number: int
    first: int
    """The position of its first slice among those of the rank."""
    slices: Ints
    groups: Ints


class BlockOrder:
    """One rank's lap over the slices.

    Args:
        generator_for: The lap's random generator for some counters. It is the same on every rank.
    """

    def __init__(
        self,
        snapshot: DatasetSnapshot,
        reaches: Reaches,
        generator_for: Callable[..., np.random.Generator],
        batch_size: int,
        window_bytes: int,
        rank: int,
        world_size: int,
    ) -> None:
        self._snapshot, self._reaches, self._generator_for = snapshot, reaches, generator_for
        self._rank, self._total = rank, snapshot.population.count
        least, longer = divmod(self._total, world_size)
        self._first = rank * least + min(rank, longer)
        self.count = least + (rank < longer)
        """The rank's number of slices."""
        # Every rank must cut the epoch into the same blocks, so the largest share counts.
        members, largest = snapshot.population.members, least + bool(longer)
        self._geometry = Geometry.of(members, reaches, largest, batch_size, window_bytes)
        self._num_groups = -(-self.count // self._geometry.group_slices)
        self._rounds_of_group = _ROUNDS_OF_GROUP if self._num_groups > 1 else 1
        self._groups: dict[int, _Group] = {}
        self._round: _Round | None = None
        self._in_use: WeakSet[BlockGroup] = WeakSet()
        """Those of `_groups`, and older ones whose batches have yet to be read."""

    def request(self, first: int, stop: int, redraw_seed: int | None) -> Request:
        """The request for the rank's slices from position `first` to `stop`."""
        parts = []
        while first < stop:
            round = self._round_at(first)
            rows = slice(first - round.first, stop - round.first)
            parts.append((round.slices[rows], round.groups[rows]))
            first += len(parts[-1][0])
        slices, group_of_slice = map(np.concatenate, zip(*parts, strict=True))

        # The window has the groups of these slices and of the round, and the next to enter.
        oldest = max(0, min(int(group_of_slice.min()), round.number + 1 - self._rounds_of_group))
        window = range(oldest, min(round.number + 2, self._num_groups))
        self._groups = {number: self._group(number) for number in window}

        request = self._snapshot.request(Picks(*slices.T.copy()), redraw_seed)
        for member, draw in request.draws.items():
            groups = tuple(group.steps.get(member) for group in self._groups.values())
            positions = group_of_slice[request.source == member] - oldest
            request.draws[member] = replace(draw, groups=groups, group_of_slice=positions)
        return request

    def close(self) -> None:
        """End the threads that decode ahead."""
        for steps in list(self._in_use):
            steps.stop()

    def _round_at(self, position: int) -> _Round:
        round = self._round
        if round is None or not round.first <= position < round.first + len(round.slices):
            rounds = range(self._num_groups + self._rounds_of_group - 1)
            number = bisect_right(rounds, position, key=self._slices_before) - 1
            groups = self._groups_in(number)
            hands = [
                self._group(group).slices[
                    self._dealt(group, number) : self._dealt(group, number + 1)
                ]
                for group in groups
            ]
            group_of_slice = np.repeat(groups, [len(hand) for hand in hands])
            order = self._generator_for(_ROUND, self._rank, number).permutation(len(group_of_slice))
            slices = np.concatenate(hands).take(order, axis=0)
            round = _Round(number, self._slices_before(number), slices, group_of_slice[order])
            self._round = round
        return round

    def _groups_in(self, round: int) -> range:
        return range(max(0, round + 1 - self._rounds_of_group), min(round + 1, self._num_groups))

    def _dealt(self, group: int, round: int) -> int:
        """How many slices of `group` are in the rounds before `round`."""
        return (round - group) * self._size(group) // self._rounds_of_group

    def _slices_before(self, round: int) -> int:
        groups = self._groups_in(round)
        finished = groups.start * self._geometry.group_slices
        return finished + sum(self._dealt(group, round) for group in groups)

    def _size(self, group: int) -> int:
        return min(self._geometry.group_slices, self.count - group * self._geometry.group_slices)

    def _group(self, number: int) -> _Group:
        if number not in self._groups:
            first = self._first + number * self._geometry.group_slices
            numbers = self._numbers_at(np.arange(first, first + self._size(number)))
            picks = self._snapshot.population.pick(numbers)
            steps = self._plan(picks)
            self._in_use.update(steps.values())
            order = self._generator_for(_DEAL, self._rank, number).permutation(len(numbers))
            slices = np.stack([picks.source, picks.episode, picks.start], axis=1)
            self._groups[number] = _Group(slices.take(order, axis=0), steps)
        return self._groups[number]

    def _numbers_at(self, positions: Ints) -> Ints:
        """The slices at some consecutive positions, with all blocks laid end to end."""
        length, generator = self._geometry.block_slices, self._generator_for(_BLOCKS)
        rotation = generator.integers(self._total)  # So that each epoch has other blocks.
        places, within = np.divmod(positions, length)
        blocks = np.arange(places[0], places[-1] + 1)
        is_whole = blocks < self._total // length  # The one shorter block stays last.
        blocks[is_whole] = permute(blocks[is_whole], self._total // length, generator)
        numbers: Ints = (rotation + blocks[places - places[0]] * length + within) % self._total
        return numbers

    def _plan(self, picks: Picks) -> dict[int, BlockGroup]:
        """For each member, the steps that some slices need."""
        plans = {}
        for index, rows in rows_by_source(picks.source):
            positions, starts = picks.episode[rows], picks.start[rows]
            begins = run_starts(positions, starts - np.arange(len(starts)))
            slices = self._snapshot.population.members[index]
            episodes = slices.episodes.rows(positions[begins])
            counts = run_lengths(begins, len(starts))
            runs = SliceRuns(episodes.id, starts[begins], counts, episodes.start, episodes.stop)
            ends = runs.starts + counts - 1 + slices.window.length
            sticks_out = bool(((runs.starts < runs.firsts) | (ends > runs.stops)).any())
            if reaches := self._reaches(index, sticks_out):
                plans[index] = BlockGroup([StepSpans.of(reach, runs) for reach in reaches])
        return plans
