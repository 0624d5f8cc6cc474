"""`SliceSampler`, which picks the slices of each batch, and the arithmetic of its orders.

A batch follows from its position alone, so resuming replays nothing, and an epoch of slices needs
no table. Only batches of whole episodes that are grouped by length are planned an epoch at a time.
"""

import heapq
import itertools
import re
import sys
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np
from numpy.random import PCG64

from trajstore._arrays import Floats, Ints, integer, whole_number
from trajstore._display import format_names
from trajstore._read.selection import Selection, digest_of
from trajstore._train.batch import check_fits
from trajstore._train.block_order import WINDOW_BYTES, BlockOrder
from trajstore._train.datasets import BatchDataset
from trajstore._train.fingerprint import has_fingerprint
from trajstore._train.framework import Framework
from trajstore._train.shuffling import generator_for, permute
from trajstore._train.slices import (
    UNIFORMS_PER_SLICE,
    DatasetSnapshot,
    Picks,
    Request,
    StoreColumns,
    Whole,
)
from trajstore.errors import ArgumentError, ArgumentTypeError

Batch = TypeVar("Batch")

_ENDLESS_ORDERS = ("random", "random_episode")
_FINITE_ORDERS = ("shuffled", "blocks", "sequential")
_ORDERS = _ENDLESS_ORDERS + _FINITE_ORDERS

# The first counter of a random generator says what it is for.
_BATCH, _SHUFFLE, _SAMPLE, _BLOCK_ORDER = range(4)

_STORE_ID = re.compile(r"store (\w+) in ")  # As `_identity` writes it.

_MAX_WORLD_SIZE = 1 << 31
_PLAN_BYTES = 200  # The peak memory of planning an epoch, for each episode.
_SIMILAR_LENGTHS = 1.04
"""Lengths within this ratio count as equal, so that grouped batches differ from epoch to epoch."""
_MAX_PADDING = 0.05
"""The share of `batch_steps` that a grouped batch may spend on padding before it ends early."""


def _batches_in_epoch(count: int, batch_size: int, world_size: int) -> int:
    return -(-count // (batch_size * world_size))


def epoch_numbers(count: int, batches: range, batch_size: int, rank: int, world_size: int) -> Ints:
    """The positions within an epoch that make up some `batches` of a rank. Ranks take turns.

    A rank that would have nothing for its last batch repeats a position from the beginning.
    """
    first = batches.start * batch_size * world_size + rank
    stop = min(batches.stop * batch_size * world_size, count)
    return np.arange(first, stop, world_size) if first < count else np.array([first % count])


class EpochPlan(NamedTuple):
    """One rank's batches of whole episodes, for one epoch."""

    numbers: Ints
    """The numbers of all episodes, in the epoch's order."""
    bounds: Ints
    """`[batches, 2]`: where each batch begins and ends in `numbers`."""


@dataclass(frozen=True)
class Grouping:
    """How to cut an epoch of whole episodes into batches. Every rank computes the same cuts.

    The repr is part of a sampler's saved state.
    """

    most_episodes: int | None
    most_steps: int | None
    by_length: bool
    is_packed: bool
    """Whether batches are packed. If they are not, padding counts towards `most_steps`."""

    def plan(
        self, lengths: Ints, shuffler: np.random.Generator | None, rank: int, world_size: int
    ) -> EpochPlan:
        """Plan an epoch of episodes that have these `lengths`, none above `most_steps`."""
        count = len(lengths)
        numbers = np.arange(count) if shuffler is None else shuffler.permutation(count)
        if self.by_length:
            lengths = lengths if shuffler is None else _round_up_lengths(lengths)
            numbers = numbers[lengths[numbers].argsort(kind="stable")]
        bounds = _split_for_ranks(self._cuts(lengths[numbers]), world_size)
        # Ranks take batches in turn, so at each step their lengths are similar and none waits long.
        turns = np.arange(-(-len(bounds) // world_size))
        if shuffler is not None and self.by_length:
            shuffler.shuffle(turns)
        return EpochPlan(numbers, bounds[(turns * world_size + rank) % len(bounds)])

    def _cuts(self, lengths: Ints) -> list[int]:
        """Where each batch begins, and the last one ends. A batch takes episodes while they fit."""
        most_episodes = self.most_episodes or len(lengths)
        if self.most_steps is None:
            return [*range(0, len(lengths), most_episodes), len(lengths)]
        most_padding = self.most_steps * (_MAX_PADDING if self.by_length else 1)
        cuts, total, longest = [0], 0, 0
        for at, length in enumerate(lengths.tolist()):
            size = at + 1 - cuts[-1]
            total += length
            longest = max(longest, length)
            steps = total if self.is_packed else size * longest
            if size > most_episodes or steps > self.most_steps or steps - total > most_padding:
                cuts.append(at)
                total = longest = length
        return [*cuts, len(lengths)]


def _round_up_lengths(lengths: Ints) -> Ints:
    """Each length, rounded up to the longest of the lengths that are similar to it.

    Once sorted, the results are the same in every epoch, and so is the number of batches.
    """
    classes = (np.log(lengths) / np.log(_SIMILAR_LENGTHS)).astype(np.int64)
    longest = np.zeros(classes.max() + 1, np.int64)
    np.maximum.at(longest, classes, lengths)
    rounded: Ints = longest[classes]
    return rounded


def _split_for_ranks(cuts: list[int], world_size: int) -> Ints:
    """The bounds of the batches, after halving the largest until all ranks get equally many.

    The halving stops early if every batch has only one episode.
    """
    largest_first = [(begin - end, begin, end) for begin, end in pairwise(cuts)]
    heapq.heapify(largest_first)
    while len(largest_first) % world_size and len(largest_first) < cuts[-1]:
        _, begin, end = heapq.heappop(largest_first)
        middle = (begin + end) // 2
        heapq.heappush(largest_first, (begin - middle, begin, middle))
        heapq.heappush(largest_first, (middle - end, middle, end))
    return np.array(sorted((begin, end) for _, begin, end in largest_first))


class SliceSampler:
    """Draws whole batches: `DataLoader(dataset, sampler=sampler, batch_size=None)`.

    A batch depends on the seed, the epoch, its position and the rank, and on nothing else. Each
    pass is a new epoch, unless `set_epoch` or `load_state_dict` has just said where to begin.

    Args:
        dataset: A `SliceDataset`, an `EpisodeDataset` or a `Mixture`.
        batch_size: The slices or episodes in a batch of one rank.
        order: "random" is uniform over slices, and "random_episode" draws an episode first; both
            have no end. "shuffled", "blocks" and "sequential" give each slice once an epoch.
            "blocks" is random within a window, and fetches and decodes each step about once.
        seed: The same on every rank.
        num_batches: The batches in an epoch, in place of what the order would give.
        follow: Refresh the dataset before each draw or, if the order is finite, each epoch.
        rank: By default, that of `torch.distributed`, or 0.
        world_size: By default, that of `torch.distributed`, or 1.
        batch_steps: Fill each batch with whole episodes up to this many steps, padding included.
            `batch_size` is then a second limit, and may be left out. The order must be finite.
        group_by_length: Put whole episodes of similar length in a batch. The order must be finite.
        window_bytes: For "blocks", the memory for decoded steps, by default 1 GiB for each rank.
            A larger window mixes better.
    """

    _can_prefetch = True
    """Whether a loader may draw batches before the earlier ones have been used."""
    _name = "SliceSampler"
    """Names the sampler in its saved state, also in a user's subclass."""

    def __init__(
        self,
        dataset: BatchDataset,
        batch_size: int | None = None,
        *,
        order: str = "random",
        seed: int = 0,
        num_batches: int | None = None,
        follow: bool = False,
        rank: int | None = None,
        world_size: int | None = None,
        batch_steps: int | None = None,
        group_by_length: bool = False,
        window_bytes: int | None = None,
    ) -> None:
        if not isinstance(dataset, BatchDataset):
            raise ArgumentTypeError(
                f"expected a SliceDataset or a Mixture, or an EpisodeDataset; not"
                f" a {type(dataset).__name__}"
            )
        if order not in _ORDERS:
            raise ArgumentError(f"the order must be one of {format_names(_ORDERS)}, not {order!r}")
        if window_bytes is not None and order != "blocks":
            raise ArgumentError(f"window_bytes is for order='blocks', not {order!r}")
        window_bytes = WINDOW_BYTES if window_bytes is None else window_bytes
        self._window_bytes = whole_number("window_bytes", window_bytes, least=1)
        if order == "blocks" and dataset._snapshot.population.episode_window:
            order = "shuffled"  # A whole episode is a block already.
        self._dataset, self._order, self._follow = dataset, order, bool(follow)
        if batch_size is None and batch_steps is None:
            raise ArgumentTypeError("give a batch_size or, for whole episodes, batch_steps")
        size = None if batch_size is None else integer("batch_size", batch_size, least=1)
        self._batch_size = size or 0
        """It is 0 if only `batch_steps` limits a batch."""
        self._grouping = _grouping_for(dataset, order, size, batch_steps, bool(group_by_length))
        self._last_plan: tuple[tuple[DatasetSnapshot, int, int, int], EpochPlan] | None = None
        self._seed = integer("seed", seed) % 2**128
        self._num_batches = None if num_batches is None else integer("num_batches", num_batches, 0)
        self._rank, self._world_size = rank_and_world_size(rank, world_size, dataset._framework)
        self._epoch = self._position = self._samples = 0
        self._is_resumed = False
        self._check_fits(dataset._snapshot)

    def __len__(self) -> int:
        length = self._epoch_length(self._dataset._snapshot, self._epoch)
        if length is None:
            raise ArgumentTypeError("random draws have no end: pass num_batches for a length")
        return integer("for a length, num_batches", length, most=sys.maxsize)

    def __bool__(self) -> bool:
        return True  # Otherwise `if sampler:` would call `len`, which may raise.

    def __iter__(self) -> Iterator[Request]:
        return self._run_epoch(lambda requests: requests)

    def set_epoch(self, epoch: int) -> None:
        """Set the epoch of the next pass. An epoch that was just resumed keeps its position.

        Args:
            epoch: Counted from 0.
        """
        epoch = integer("epoch", epoch, least=0)
        if not (self._is_resumed and epoch == self._epoch):
            self._epoch, self._position = epoch, 0

    def state_dict(self) -> dict[str, Any]:
        """The sampler's progress, for `load_state_dict`. It is the same on every rank."""
        progress = {"epoch": self._epoch, "position": self._position, "samples": self._samples}
        data = {"contents": self._digests(), "fingerprints": self._dataset._snapshot.fingerprints}
        return {**progress, "seed": self._seed, **self._identity(), **deepcopy(data)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass go on from `state`. The store may be a copy of the one that it had."""
        for key, mine in self._identity().items():
            if not isinstance(state, Mapping) or key not in state:
                raise ArgumentError("that is not the state of a trajstore sampler or loader")
            if _STORE_ID.sub("", str(state[key])) != _STORE_ID.sub("", str(mine)):
                raise ArgumentError(f"the state is from another {key}: {state[key]}, not {mine}")
        stores = _STORE_ID.findall(state["dataset"])
        for index, selection in enumerate(self._dataset._snapshot.selections):
            self._check_same_data(state, index, stores[index], selection)
        self._seed, self._samples = state["seed"], state["samples"]
        self._epoch, self._position, self._is_resumed = state["epoch"], state["position"], True

    def _check_same_data(
        self, state: Mapping[str, Any], member: int, store: str, selection: Selection
    ) -> None:
        """Raise unless `selection` has the data that a `member` had in the store with that id."""
        is_same_store = store == selection.state.store
        saved = state["fingerprints"][member] if "fingerprints" in state else []
        if not is_same_store and not has_fingerprint(selection, saved):
            raise ArgumentError(
                f"the state is from another dataset: {selection.source.storage.url} is neither its "
                "store nor a copy of it, with the same columns selected"
            )
        commit, digest = state["contents"][member]
        may_have_changed = not is_same_store or commit != selection.state.number
        # Random draws can go on from a store that has changed. A half-done epoch cannot.
        may_differ = self._order in _ENDLESS_ORDERS or self._follow or not state["position"]
        if digest != digest_of(selection.episodes) and not (may_differ and may_have_changed):
            raise ArgumentError(
                "the state is from another dataset: it had other episodes than this one has"
            )

    def _identity(self) -> dict[str, Any]:
        """The settings that a saved state must share with this sampler."""
        snapshot = self._dataset._snapshot
        members = zip(snapshot.selections, snapshot.population.members, strict=True)
        dataset = [f"store {view.state.store} in {slices.window}" for view, slices in members]
        order = self._order if self._grouping is None else f"{self._order}, {self._grouping}"
        if order == "blocks":  # The size of a slice decides that of a block.
            sizes = [member._layout_for().slice_bytes for member in self._dataset._members]
            order = f"blocks (window_bytes={self._window_bytes}, bytes a slice {sizes})"
        return {
            "sampler": type(self)._name,
            "dataset": f"{', '.join(dataset)}, weights {snapshot.population.weights}",
            "order": order,
            "batch_size": self._batch_size,
            "world_size": self._world_size,
        }

    def _digests(self) -> list[list[int]]:
        """For each member, the number of its commit and a digest of its episodes."""
        selections = self._dataset._snapshot.selections
        return [[selection.state.number, digest_of(selection.episodes)] for selection in selections]

    def _run_epoch(
        self, load: Callable[[Generator[Request]], Generator[Batch]], per_request: int = 1
    ) -> Generator[Batch]:
        """Yield one epoch of the batches that `load` makes of the requests, and count them.

        `load` may read ahead, since only the batches that are yielded advance the position. A
        request covers up to `per_request` batches.
        """
        if self._position and not self._is_resumed:
            self._epoch, self._position = self._epoch + 1, 0
        epoch, first = self._epoch, self._position

        def count_batches() -> Generator[Batch]:
            self._is_resumed = False
            if self._grouping is None:
                requests = self._requests(epoch, first, per_request)
            else:
                requests = self._grouped_requests(self._grouping, epoch, first)
            with closing(requests), closing(load(requests)) as batches:
                for delivered, batch in enumerate(batches, first + 1):
                    self._epoch, self._position = epoch, delivered
                    yield batch
            if self._epoch == epoch:
                self._epoch, self._position = epoch + 1, 0

        return count_batches()

    def _requests(self, epoch: int, position: int, per_request: int) -> Generator[Request]:
        """The requests of an epoch, from batch `position` on.

        The first covers one batch, so that it arrives soon. Later ones double, up to `per_request`.
        """
        snapshot, size, count = self._fresh_snapshot(), self._batch_size, 1
        length, is_endless = self._epoch_length(snapshot, epoch), self._order in _ENDLESS_ORDERS
        self._check_fits(snapshot)
        generator = generator_for(self._seed, _BATCH, self._rank, epoch, skipped=position * size)
        bits = cast(PCG64, generator.bit_generator)
        blocks: dict[int, BlockOrder] = {}
        try:
            while length is None or position < length:
                count = count if length is None else min(count, length - position)
                if is_endless:
                    uniforms = generator.random((count * size, UNIFORMS_PER_SLICE))
                    request = self._request(
                        snapshot, self._pick_random(snapshot, uniforms), uniforms
                    )
                else:
                    # Only one slice's uniforms are used. Skip the rest, since `size` may be huge.
                    seed = self._redraw_seed(generator.random((1, UNIFORMS_PER_SLICE)))
                    bits.advance((count * size - 1) * UNIFORMS_PER_SLICE)
                    request = self._next_in_order(snapshot, epoch, position, count, seed, blocks)
                yield request._replace(batch_size=size) if count > 1 else request
                position += -(-len(request.source) // size)
                count = min(2 * count, per_request)
                if is_endless and position != length:
                    snapshot = self._fresh_snapshot()
        finally:
            for order in blocks.values():
                order.close()

    def _grouped_requests(self, grouping: Grouping, epoch: int, first: int) -> Generator[Request]:
        """The requests of an epoch whose batches vary in size, from batch `first` on."""
        snapshot = self._fresh_snapshot()
        self._check_fits(snapshot)
        generator = generator_for(self._seed, _BATCH, self._rank, epoch, skipped=first)
        plans = (self._plan(grouping, snapshot, epoch, lap) for lap in itertools.count())
        batches = (plan.numbers[begin:end] for plan in plans for begin, end in plan.bounds)
        positions = range(first, cast(int, self._epoch_length(snapshot, epoch)))
        for _, numbers in zip(positions, itertools.islice(batches, first, None), strict=False):
            picks = snapshot.population.pick(numbers)
            request = self._request(snapshot, picks, generator.random((1, UNIFORMS_PER_SLICE)))
            draws = {index: replace(x, is_grouped=True) for index, x in request.draws.items()}
            yield request._replace(draws=draws)

    def _plan(
        self, grouping: Grouping, snapshot: DatasetSnapshot, epoch: int, lap: int
    ) -> EpochPlan:
        """The plan of one lap over the episodes. With `num_batches`, an epoch may take several."""
        key, last = (snapshot, self._seed, epoch, lap), self._last_plan
        if last is None or last[0] != key:
            lengths = snapshot.population.lengths(np.arange(snapshot.population.count))
            is_shuffled = self._order == "shuffled"
            shuffler = generator_for(self._seed, _SHUFFLE, epoch, lap) if is_shuffled else None
            plan = grouping.plan(lengths, shuffler, self._rank, self._world_size)
            last = self._last_plan = key, plan
        return last[1]

    def _sample(self, size: int) -> Request:
        """A request for one random batch, outside the epochs, whatever the sampler's order."""
        generator = generator_for(self._seed, _SAMPLE, self._rank, self._samples)
        snapshot = self._fresh_snapshot()
        check_fits(size, self._dataset._peak_bytes)
        uniforms = generator.random((size, UNIFORMS_PER_SLICE))
        request = self._request(snapshot, self._pick_random(snapshot, uniforms), uniforms)
        self._samples += 1
        return request

    def _check_fits(self, snapshot: DatasetSnapshot) -> None:
        size = self._batch_size
        if self._order in _FINITE_ORDERS:  # A batch holds at most the rank's share of an epoch.
            size = min(size, -(-snapshot.population.count // self._world_size))
        check_fits(size, self._dataset._peak_bytes)
        if self._grouping is not None:
            check_fits(snapshot.population.count, _PLAN_BYTES, "Make the weights less unequal")
            _check_episodes_fit(snapshot, self._grouping.most_steps)

    def _fresh_snapshot(self) -> DatasetSnapshot:
        """The dataset's snapshot, which must have slices. With `follow`, it is refreshed first."""
        snapshot = (self._dataset.refresh() if self._follow else self._dataset)._snapshot
        snapshot.check_not_empty()
        return snapshot

    def _request(self, snapshot: DatasetSnapshot, picks: Picks, uniforms: Floats) -> Request:
        return snapshot.request(picks, self._redraw_seed(uniforms))

    def _redraw_seed(self, uniforms: Floats) -> int | None:
        return int(uniforms[0, 1] * 2**53) if self._follow else None

    def _pick_random(self, snapshot: DatasetSnapshot, uniforms: Floats) -> Picks:
        episode_first = self._order == "random_episode"
        return snapshot.population.pick_random(uniforms, episode_first=episode_first)

    def _next_in_order(
        self,
        snapshot: DatasetSnapshot,
        epoch: int,
        position: int,
        most: int,
        redraw_seed: int | None,
        blocks: dict[int, BlockOrder],
    ) -> Request:
        """Up to `most` batches of a finite order, from batch `position` on.

        The last batch of a lap over the slices may be smaller, so it is requested alone. `blocks`
        keeps the current lap's order of blocks from one call to the next.
        """
        total, size = snapshot.population.count, self._batch_size
        batches = _batches_in_epoch(total, size, self._world_size)
        lap, batch = divmod(position, batches)
        wanted = range(batch, max(batch + 1, min(batch + most, batches - 1)))
        if self._order == "blocks":
            if lap not in blocks:
                if blocks:
                    blocks.popitem()[1].close()
                blocks[lap] = self._block_order(snapshot, epoch, lap)
            first, stop = wanted.start * size, min(wanted.stop * size, blocks[lap].count)
            if first < stop:
                return blocks[lap].request(first, stop, redraw_seed)
        numbers = epoch_numbers(total, wanted, size, self._rank, self._world_size)
        if self._order != "sequential":
            generator = generator_for(self._seed, _SHUFFLE, epoch, lap)
            numbers = permute(numbers, total, generator)
        return snapshot.request(snapshot.population.pick(numbers), redraw_seed)

    def _block_order(self, snapshot: DatasetSnapshot, epoch: int, lap: int) -> BlockOrder:
        members = zip(self._dataset._members, snapshot.selections, strict=True)
        layouts = [member._layout_for(StoreColumns.of(view.state)) for member, view in members]
        return BlockOrder(
            snapshot,
            lambda member, sticks_out: layouts[member].reaches(sticks_out),
            partial(generator_for, self._seed, _BLOCK_ORDER, epoch, lap),
            self._batch_size,
            self._window_bytes,
            self._rank,
            self._world_size,
        )

    def _epoch_length(self, snapshot: DatasetSnapshot, epoch: int) -> int | None:
        """The number of batches in `epoch`, or None if it has no end."""
        if self._num_batches is not None or self._order in _ENDLESS_ORDERS:
            return self._num_batches
        if self._grouping is not None and snapshot.population.count:
            return len(self._plan(self._grouping, snapshot, epoch, 0).bounds)
        return _batches_in_epoch(snapshot.population.count, self._batch_size or 1, self._world_size)


def _grouping_for(
    dataset: BatchDataset, order: str, size: int | None, steps: int | None, by_length: bool
) -> Grouping | None:
    """The grouping that `batch_steps` and `group_by_length` ask for, if any."""
    if steps is None and not by_length:
        return None
    keyword = "group_by_length" if steps is None else "batch_steps"
    window = dataset._snapshot.population.episode_window
    if window is None:
        raise ArgumentError(f"{keyword} is for an EpisodeDataset: slices all have one length")
    if order not in _FINITE_ORDERS:
        raise ArgumentError(
            f"{keyword} arranges the episodes of an epoch, so it needs order='shuffled' or "
            "'sequential'. With num_batches, those go round as often as you like"
        )
    steps = None if steps is None else integer("batch_steps", steps, least=1)
    return Grouping(size, steps, by_length, window.is_packed)


def _check_episodes_fit(snapshot: DatasetSnapshot, most_steps: int | None) -> None:
    for slices in snapshot.population.members:
        episodes = slices.episodes
        lengths = cast(Whole, slices.window).lengths(episodes.start, episodes.stop)
        if most_steps is not None and lengths.max(initial=0) > most_steps:
            raise ArgumentError(
                f"episode {episodes.id[lengths.argmax()]} gives {lengths.max():,} steps, more than "
                f"batch_steps={most_steps}. Raise that, or give the dataset a lower max_length"
            )


def rank_and_world_size(
    rank: int | None, world_size: int | None, framework: Framework
) -> tuple[int, int]:
    """Check the two arguments. The framework's process group supplies the defaults."""
    group = framework.process_group()
    own_rank, group_size = group or (0, 1)
    world_size = group_size if world_size is None else world_size
    world_size = integer("world_size", world_size, least=1, most=_MAX_WORLD_SIZE)
    if rank is None and world_size > 1 and group is None:
        raise ArgumentError("without torch.distributed, world_size= needs rank= too")
    if rank is None:
        rank = own_rank if world_size > 1 else 0
    if not 0 <= integer("rank", rank) < world_size:
        raise ArgumentError(f"rank must be from 0 to {world_size - 1}, not {rank}")
    return int(rank), world_size
