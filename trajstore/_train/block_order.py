"""The order "blocks": each slice once, at random within a window that moves through the epoch.

The *window* is the decoded steps that are in memory, at most `window_bytes`. It is not the class
`Window`, which is the shape of a slice.

A *block* is a run of slices with consecutive numbers, so its steps lie together in the files. An
epoch lays each member's blocks end to end in a random order. A *group* is some global batches,
which take the next stretch of that: each *lane*, or row of those batches, gets blocks of its own. A
rank decodes only its lanes of a group, so the global batches are the same on any number of ranks.

Each group's batches are dealt out to four *rounds*, and each round is shuffled:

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

from trajstore._arrays import Ints, hash64, ranges, run_lengths, run_starts
from trajstore._train.block_groups import BlockGroup, Reach, SliceRuns, StepSpans
from trajstore._train.global_batch import EpochShares, row_order
from trajstore._train.shuffling import permute
from trajstore._train.slices import DatasetSnapshot, Picks, Request, Slices, rows_by_source

WINDOW_BYTES = 1 << 30

_ROUNDS_OF_GROUP = 4
_BLOCK_LENGTHS = [round(2 ** (half / 2)) for half in range(20, 2, -1)] + [2, 1]
_SHORT_BLOCK = 8  # Shorter blocks save little, so the window rather holds fewer groups.
_ORDER_BYTES = 80  # The memory that it takes to order one slice.

# The first counter of a random generator says what it is for.
_BLOCKS, _DEAL, _ROUND = range(3)

Reaches = Callable[[int, bool], list[Reach]]
"""`BatchLayout.reaches` of a mixture's member, given (the member's index, `sticks_out`)."""


class Geometry(NamedTuple):
    block_slices: int
    group_batches: int
    rounds_of_group: int

    @classmethod
    def of(
        cls, members: Sequence[Slices], reaches: Reaches, batches: int, lane_bytes: float
    ) -> "Geometry":
        """The longest blocks of which a lane's part of the window holds enough."""
        for block in _BLOCK_LENGTHS:
            # In a mixture, and in an epoch of few batches, a lane's stretch of each member begins
            # in the middle of a block.
            is_aligned = len(members) == 1 and block < batches
            run = block if is_aligned else min(block, batches) / (1 + len(members))
            slice_bytes = max(
                _slice_bytes(member, reaches(index, True), run)
                for index, member in enumerate(members)
                if member.count
            )
            fitting = int(lane_bytes / slice_bytes)
            if fitting >= batches:
                return cls(block, max(batches, 1), 1)
            fewest_rounds = _ROUNDS_OF_GROUP if block > _SHORT_BLOCK else 1
            for rounds in range(_ROUNDS_OF_GROUP, fewest_rounds - 1, -1):
                if group := fitting // (rounds + 1) // block * block:
                    return cls(block, group, rounds)
        return cls(1, 1, 1)


def _slice_bytes(slices: Slices, reaches: list[Reach], block: float) -> float:
    """The memory for a slice in blocks of that length, which the ends of episodes cut into runs."""
    run = max(1, block / (1 + block * slices.num_runs / slices.count))
    stride = slices.window.stride
    return _ORDER_BYTES + sum(x.row_bytes * x.rows_for(run, stride) for x in reaches) / run


class _Group(NamedTuple):
    slices: Ints
    """`[batches, batch_size, 3]`: the member, episode's position and start of each, shuffled."""
    steps: dict[int, BlockGroup]
    """The decoded steps that those slices need, for each member of a mixture."""


class _Round(NamedTuple):
    number: int
    first: int
    """The position of its first batch in the lap."""
    slices: Ints
    groups: Ints
    """The group of each batch."""


class BlockOrder:
    """One rank's lap over the slices.

    Args:
        generator_for: The lap's random generator for some counters. It is the same on every rank.
        window_bytes: Of all ranks together.
    """

    def __init__(
        self,
        snapshot: DatasetSnapshot,
        reaches: Reaches,
        generator_for: Callable[..., np.random.Generator],
        shares: EpochShares,
        window_bytes: int,
        rank: int,
        world_size: int,
    ) -> None:
        self._snapshot, self._reaches, self._generator_for = snapshot, reaches, generator_for
        self._shares, self._count = shares, shares.full_batches
        members, size = snapshot.population.members, shares.lanes // world_size
        self._geometry = Geometry.of(members, reaches, self._count, window_bytes / shares.lanes)
        self._num_groups = -(-self._count // self._geometry.group_batches)
        self._rounds_of_group = self._geometry.rounds_of_group
        # A rank takes neighbouring lanes, which may share a block. But in a mixture, neighbours
        # have the same member, so there it takes every n-th lane to get its share of each.
        first, step = (rank * size, 1) if len(members) == 1 else (rank, world_size)
        self._lanes = range(first, first + size * step, step)
        self._groups: dict[int, _Group] = {}
        self._round: _Round | None = None
        self._in_use: WeakSet[BlockGroup] = WeakSet()
        """Those of `_groups`, and older ones whose batches have yet to be read."""

    def request(self, batches: range, redraw_seed: int | None) -> Request:
        """The request for the rank's part of some full batches."""
        parts, first = [], batches.start
        while first < batches.stop:
            round = self._round_at(first)
            rows = slice(first - round.first, batches.stop - round.first)
            parts.append((round.slices[rows], round.groups[rows]))
            first += len(parts[-1][0])
        slices, group_of_batch = map(np.concatenate, zip(*parts, strict=True))
        if len(self._shares.sizes) > 1:
            slices = slices[:, row_order(len(self._lanes), batches.start)]

        # The window has the groups of these batches and of the round, and the next to enter.
        oldest = max(0, min(int(group_of_batch.min()), round.number + 1 - self._rounds_of_group))
        window = range(oldest, min(round.number + 2, self._num_groups))
        self._groups = {number: self._group(number) for number in window}

        request = self._snapshot.request(Picks(*slices.reshape(-1, 3).T.copy()), redraw_seed)
        group_of_slice = group_of_batch.repeat(len(self._lanes))
        for member, draw in request.draws.items():
            groups = tuple(group.steps.get(member) for group in self._groups.values())
            positions = group_of_slice[request.source == member] - oldest
            request.draws[member] = replace(draw, groups=groups, group_of_slice=positions)
        return request

    def numbers_at(self, member: int, places: Ints) -> Ints:
        """The numbers of the slices at some rising `places` of a member's epoch.

        The slices of the last, smaller batch are in no block, and are spread over the member.
        """
        total, in_blocks = self._shares.sizes[member], self._shares.in_full_batches[member]
        length, generator = self._geometry.block_slices, self._generator_for(_BLOCKS, member)
        rotation = generator.integers(total)  # So that each epoch has other blocks.
        blocks, within = np.divmod(places, length)
        begins = run_starts(blocks)
        blocks = blocks[begins]
        is_whole = blocks < in_blocks // length  # The one shorter block stays last.
        blocks[is_whole] = permute(blocks[is_whole], in_blocks // length, generator)
        numbers = blocks.repeat(run_lengths(begins, len(places))) * length + within
        if spare := total - in_blocks:
            gap = in_blocks // spare
            numbers += np.minimum(numbers // gap + 1, spare) if gap else spare
            numbers = np.where(places < in_blocks, numbers, (places - in_blocks) * (gap + 1))
        rotated: Ints = (rotation + numbers) % total
        return rotated

    def close(self) -> None:
        """End the threads that decode ahead."""
        for steps in list(self._in_use):
            steps.stop()

    def _round_at(self, position: int) -> _Round:
        round = self._round
        if round is None or not round.first <= position < round.first + len(round.slices):
            rounds = range(self._num_groups + self._rounds_of_group - 1)
            number = bisect_right(rounds, position, key=self._batches_before) - 1
            groups = self._groups_in(number)
            hands = [
                self._group(group).slices[
                    self._dealt(group, number) : self._dealt(group, number + 1)
                ]
                for group in groups
            ]
            group_of_batch = np.repeat(groups, [len(hand) for hand in hands])
            order = self._generator_for(_ROUND, number).permutation(len(group_of_batch))
            slices = np.concatenate(hands).take(order, axis=0)
            round = _Round(number, self._batches_before(number), slices, group_of_batch[order])
            self._round = round
        return round

    def _groups_in(self, round: int) -> range:
        return range(max(0, round + 1 - self._rounds_of_group), min(round + 1, self._num_groups))

    def _dealt(self, group: int, round: int) -> int:
        """How many batches of `group` are in the rounds before `round`."""
        return (round - group) * len(self._batches(group)) // self._rounds_of_group

    def _batches_before(self, round: int) -> int:
        groups = self._groups_in(round)
        finished = groups.start * self._geometry.group_batches
        return finished + sum(self._dealt(group, round) for group in groups)

    def _batches(self, group: int) -> range:
        size = self._geometry.group_batches
        return range(group * size, min((group + 1) * size, self._count))

    def _group(self, number: int) -> _Group:
        if number not in self._groups:
            batches, generator = self._batches(number), self._generator_for(_DEAL, number)
            bounds, used = self._shares.bounds(batches), self._shares.used_before(batches.start)
            # Where each of the batches will be in the group, and a key for the lanes' shifts.
            order, key = generator.permutation(len(batches)), int(generator.integers(2**62))
            slices = np.empty((len(batches), len(self._lanes), 3), np.int64)
            steps: dict[int, BlockGroup] = {}
            for member in range(len(used)):
                places, cells = self._stretches(batches, bounds[:, member : member + 2], key)
                if len(places):
                    numbers = self.numbers_at(member, used[member] + places)
                    picks = self._snapshot.population.pick_in(member, numbers)
                    slices[order[cells[0]], cells[1]] = np.stack(picks[:3], axis=1)
                    steps |= self._plan(picks)
            self._in_use.update(steps.values())
            self._groups[number] = _Group(slices, steps)
        return self._groups[number]

    def _stretches(self, batches: range, bounds: Ints, key: int) -> tuple[Ints, tuple[Ints, Ints]]:
        """Which of a member's slices in a group are this rank's, and the batch and row of each.

        In batch b, the member has lane j if `(j + b) % lanes` is within `bounds`, `[batches, 2]`.
        So the members move over the lanes, and each rank gets the shares that `dealt_lanes` gives
        it, while it keeps its lanes and their blocks. Each lane gets one stretch of the member's
        slices, and enters it at a random place, so that lanes do not move in step.
        """
        lanes, low, high = np.array(self._lanes), bounds[:, 0], bounds[:, 1]
        moved_by = np.arange(batches.start, batches.stop) % self._shares.lanes
        wraps, moved = np.divmod(lanes[:, None] + moved_by, self._shares.lanes)
        has_member = (low <= moved) & (moved < high)
        counts = has_member.sum(axis=1)
        # A lane's stretch begins after the member's slices in all lower lanes.
        in_lower_lanes = wraps * (high - low) + moved.clip(low, high) - moved_by.clip(low, high)
        firsts = in_lower_lanes.sum(axis=1)
        places = ranges(firsts, counts)
        shifts = (hash64(lanes + key) >> 2).view(np.int64) - firsts
        shifted = (places + shifts.repeat(counts)) % counts.repeat(counts)
        rows, batch_of_cell = has_member.nonzero()
        return places, (batch_of_cell[(counts.cumsum() - counts).repeat(counts) + shifted], rows)

    def _plan(self, picks: Picks) -> dict[int, BlockGroup]:
        """For each member, the steps that some slices need."""
        plans = {}
        for index, rows in rows_by_source(picks.source):
            positions, starts = picks.episode[rows], picks.start[rows]
            begins = run_starts(positions, starts - np.arange(len(starts)))
            slices = self._snapshot.population.members[index]
            counts = run_lengths(begins, len(starts))
            positions, starts = positions[begins], starts[begins]
            if slices.window.is_across:  # A run is repeated for each later episode that it reaches.
                totals = self._snapshot.selections[index].ends
                origins = totals - slices.episodes.stop
                places = origins[positions] + starts
                last = totals.searchsorted(places + counts + slices.window.span - 2, "right")
                repeats = last + 1 - positions
                positions, counts = ranges(positions, repeats), counts.repeat(repeats)
                starts = places.repeat(repeats) - origins[positions]
            episodes = slices.episodes.rows(positions)
            runs = SliceRuns(episodes.id, starts, counts, episodes.start, episodes.stop)
            ends = runs.starts + counts - 1 + slices.window.span
            sticks_out = bool(((runs.starts < runs.firsts) | (ends > runs.stops)).any())
            if reaches := self._reaches(index, sticks_out):
                plans[index] = BlockGroup([StepSpans.of(reach, runs) for reach in reaches])
        return plans
