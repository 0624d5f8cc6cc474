"""Draws the slices of each batch, and knows how far an epoch has come."""

import itertools
import sys
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from typing import Any, TypeVar, cast

import numpy as np
from numpy.random import PCG64

from trajstore._arrays import Floats, integer
from trajstore._display import format_names
from trajstore._read.selection import digest_of
from trajstore._train import orders
from trajstore._train.base import BatchDataset, Request, Snapshot
from trajstore._train.framework import Framework
from trajstore._train.grouping import Grouping, Plan
from trajstore._train.limits import MAX_WORLD_SIZE, check_fits
from trajstore._train.orders import Picks
from trajstore._train.slices import Whole
from trajstore.errors import ArgumentError, ArgumentTypeError

Batch = TypeVar("Batch")

_ORDERS = orders.ENDLESS + orders.FINITE
_PLAN_BYTES = 200  # For each episode of an epoch, at the peak.

# The first counter of a random stream says what it is for.
_BATCH, _SHUFFLE, _SAMPLE = range(3)


class SliceSampler:
    """Draws whole batches: `DataLoader(dataset, sampler=sampler, batch_size=None)`.

    A batch depends on the seed, the epoch, its position and the rank, and on nothing else. Each
    pass is a new epoch, unless `set_epoch` or `load_state_dict` has just said where to begin.

    Args:
        dataset: A `SliceDataset`, an `EpisodeDataset` or a `Mixture`.
        batch_size: The slices or episodes in a batch of one rank.
        order: "random" is uniform over slices, and "random_episode" draws an episode first; both
            have no end. "shuffled" and "sequential" give each slice once an epoch.
        seed: The same on every rank.
        num_batches: The batches in an epoch, in place of what the order would give.
        follow: Refresh the dataset before each draw or, if the order is finite, each epoch.
        rank: By default, that of `torch.distributed`, or 0.
        world_size: By default, that of `torch.distributed`, or 1.
        batch_steps: Fill each batch with whole episodes up to this many steps, padding included.
            `batch_size` is then a second limit, and may be left out. The order must be finite.
        group_by_length: Put whole episodes of like length in a batch. The order must be finite.
    """

    _can_draw_ahead = True
    _kind = "SliceSampler"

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
    ) -> None:
        if not isinstance(dataset, BatchDataset):
            raise ArgumentTypeError(
                f"expected a SliceDataset or a Mixture, or an EpisodeDataset; not"
                f" a {type(dataset).__name__}"
            )
        if order not in _ORDERS:
            raise ArgumentError(f"the order must be one of {format_names(_ORDERS)}, not {order!r}")
        self._dataset, self._order, self._follow = dataset, order, bool(follow)
        if batch_size is None and batch_steps is None:
            raise ArgumentTypeError("give a batch_size or, for whole episodes, batch_steps")
        size = None if batch_size is None else integer("batch_size", batch_size, least=1)
        self._batch_size = size or 0
        """0 if only steps limit a batch."""
        self._grouping = _grouping(dataset, order, size, batch_steps, bool(group_by_length))
        self._last_plan: tuple[tuple[Snapshot, int, int, int], Plan] | None = None
        self._seed = integer("seed", seed) % 2**128
        self._num_batches = None if num_batches is None else integer("num_batches", num_batches, 0)
        self._rank, self._world_size = ranks(rank, world_size, dataset._framework)
        self._epoch = self._position = self._samples = 0
        self._is_resumed = False
        self._check_fits(dataset._snapshot)

    def __len__(self) -> int:
        length = self._length(self._dataset._snapshot, self._epoch)
        if length is None:
            raise ArgumentTypeError("random draws have no end: pass num_batches for a length")
        return integer("for a length, num_batches", length, most=sys.maxsize)

    def __bool__(self) -> bool:
        return True  # Or `if sampler:` would ask for a length that it may not have.

    def __iter__(self) -> Iterator[Request]:
        return self._pass(lambda requests: requests)

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass that epoch. If it is the one just resumed, it goes on from there.

        Args:
            epoch: Counted from 0.
        """
        epoch = integer("epoch", epoch, least=0)
        if not (self._is_resumed and epoch == self._epoch):
            self._epoch, self._position = epoch, 0

    def state_dict(self) -> dict[str, Any]:
        """Where the draws stand. It is the same on every rank."""
        progress = {"epoch": self._epoch, "position": self._position, "samples": self._samples}
        return {**progress, "seed": self._seed, **self._identity(), "contents": self._contents()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass go on from `state`."""
        for key, mine in self._identity().items():
            if not isinstance(state, Mapping) or key not in state:
                raise ArgumentError("that is not the state of a trajstore sampler or loader")
            if state[key] != mine:
                raise ArgumentError(f"the state is from another {key}: {state[key]}, not {mine}")
        for (then, digest), (now, mine) in zip(state["contents"], self._contents(), strict=True):
            # Random draws go on as well from a store that has changed. An epoch cannot.
            is_free = self._order in orders.ENDLESS or self._follow or not state["position"]
            if digest != mine and not (is_free and then != now):
                raise ArgumentError(
                    "the state is from another dataset: it had other episodes than this one has"
                )
        self._seed, self._samples = state["seed"], state["samples"]
        self._epoch, self._position, self._is_resumed = state["epoch"], state["position"], True

    def _identity(self) -> dict[str, Any]:
        snapshot = self._dataset._snapshot
        members = zip(snapshot.selections, snapshot.population.members, strict=True)
        dataset = [f"store {chosen.state.store} in {slices.window}" for chosen, slices in members]
        return {
            "sampler": type(self)._kind,
            "dataset": f"{', '.join(dataset)}, weights {snapshot.population.weights}",
            "order": self._order if self._grouping is None else f"{self._order}, {self._grouping}",
            "batch_size": self._batch_size,
            "world_size": self._world_size,
        }

    def _contents(self) -> list[list[int]]:
        """For each member, its position in the log and a digest of its episodes."""
        selections = self._dataset._snapshot.selections
        return [[chosen.state.number, digest_of(chosen.episodes)] for chosen in selections]

    def _pass(
        self, load: Callable[[Generator[Request]], Generator[Batch]], most: int = 1
    ) -> Generator[Batch]:
        """One epoch of what `load` makes of the requests. Reading ahead does not count."""
        if self._position and not self._is_resumed:
            self._epoch, self._position = self._epoch + 1, 0
        epoch, first = self._epoch, self._position

        def counted() -> Generator[Batch]:
            self._is_resumed = False
            if self._grouping is None:
                requests = self._requests(epoch, first, most)
            else:
                requests = self._grouped_requests(self._grouping, epoch, first)
            with closing(load(requests)) as batches:
                for delivered, batch in enumerate(batches, first + 1):
                    self._epoch, self._position = epoch, delivered
                    yield batch
            if self._epoch == epoch:
                self._epoch, self._position = epoch + 1, 0

        return counted()

    def _requests(self, epoch: int, position: int, most: int) -> Generator[Request]:
        """Each is for up to `most` batches. They begin with one, so that the first comes soon."""
        snapshot, size, count = self._newest(), self._batch_size, 1
        length, is_endless = self._length(snapshot, epoch), self._order in orders.ENDLESS
        self._check_fits(snapshot)
        generator = orders.generator_for(
            self._seed, _BATCH, self._rank, epoch, skipped=position * size
        )
        bits = cast(PCG64, generator.bit_generator)
        while length is None or position < length:
            count = count if length is None else min(count, length - position)
            if is_endless:
                uniforms = generator.random((count * size, orders.UNIFORMS))
                picks = self._random(snapshot, uniforms)
            else:
                # Only the first slice's uniforms are used, and `size` may be far above the epoch's.
                uniforms = generator.random((1, orders.UNIFORMS))
                bits.advance((count * size - 1) * orders.UNIFORMS)
                picks = self._in_order(snapshot, epoch, position, count)
            request = self._request(snapshot, picks, uniforms)
            yield request._replace(batch_size=size) if count > 1 else request
            position += -(-len(picks.start) // size)
            count = min(2 * count, most)
            if is_endless and position != length:
                snapshot = self._newest()

    def _grouped_requests(self, grouping: Grouping, epoch: int, first: int) -> Generator[Request]:
        """Batches whose sizes vary, so that an epoch is planned as a whole."""
        snapshot = self._newest()
        self._check_fits(snapshot)
        generator = orders.generator_for(self._seed, _BATCH, self._rank, epoch, skipped=first)
        plans = (self._plan(grouping, snapshot, epoch, lap) for lap in itertools.count())
        batches = (plan.numbers[begin:end] for plan in plans for begin, end in plan.bounds)
        positions = range(first, cast(int, self._length(snapshot, epoch)))
        for _, numbers in zip(positions, itertools.islice(batches, first, None), strict=False):
            picks = snapshot.population.numbered(numbers)
            request = self._request(snapshot, picks, generator.random((1, orders.UNIFORMS)))
            draws = {index: replace(x, is_grouped=True) for index, x in request.draws.items()}
            yield request._replace(draws=draws)

    def _plan(self, grouping: Grouping, snapshot: Snapshot, epoch: int, lap: int) -> Plan:
        key, last = (snapshot, self._seed, epoch, lap), self._last_plan
        if last is None or last[0] != key:
            lengths = snapshot.population.lengths(np.arange(snapshot.population.count))
            is_shuffled = self._order == "shuffled"
            shuffler = (
                orders.generator_for(self._seed, _SHUFFLE, epoch, lap) if is_shuffled else None
            )
            plan = grouping.plan(lengths, shuffler, self._rank, self._world_size)
            last = self._last_plan = key, plan
        return last[1]

    def _sample(self, size: int) -> Request:
        """A batch apart from the epochs. A finite order draws it as "random" does."""
        generator = orders.generator_for(self._seed, _SAMPLE, self._rank, self._samples)
        snapshot = self._newest()
        check_fits(size, self._dataset._peak_bytes)
        uniforms = generator.random((size, orders.UNIFORMS))
        request = self._request(snapshot, self._random(snapshot, uniforms), uniforms)
        self._samples += 1
        return request

    def _check_fits(self, snapshot: Snapshot) -> None:
        size = self._batch_size
        if self._order in orders.FINITE:  # A batch holds at most the rank's share of an epoch.
            size = min(size, -(-snapshot.population.count // self._world_size))
        check_fits(size, self._dataset._peak_bytes)
        if self._grouping is not None:
            check_fits(snapshot.population.count, _PLAN_BYTES, "Make the weights less unequal")
            _check_none_is_longer(snapshot, self._grouping.most_steps)

    def _newest(self) -> Snapshot:
        snapshot = (self._dataset.refresh() if self._follow else self._dataset)._snapshot
        snapshot.check_not_empty()
        return snapshot

    def _request(self, snapshot: Snapshot, picks: Picks, uniforms: Floats) -> Request:
        return snapshot.request(picks, int(uniforms[0, 1] * 2**53) if self._follow else None)

    def _random(self, snapshot: Snapshot, uniforms: Floats) -> Picks:
        return snapshot.population.random(uniforms, episode_first=self._order == "random_episode")

    def _in_order(self, snapshot: Snapshot, epoch: int, position: int, most: int) -> Picks:
        """Up to `most` batches. A lap's last may be smaller, so it comes alone."""
        total, size = snapshot.population.count, self._batch_size
        batches = orders.batches_in_epoch(total, size, self._world_size)
        lap, batch = divmod(position, batches)
        chosen = range(batch, max(batch + 1, min(batch + most, batches - 1)))
        numbers = orders.epoch_numbers(total, chosen, size, self._rank, self._world_size)
        if self._order == "shuffled":
            generator = orders.generator_for(self._seed, _SHUFFLE, epoch, lap)
            numbers = orders.permuted(numbers, total, generator)
        return snapshot.population.numbered(numbers)

    def _length(self, snapshot: Snapshot, epoch: int) -> int | None:
        if self._num_batches is not None or self._order in orders.ENDLESS:
            return self._num_batches
        if self._grouping is not None and snapshot.population.count:
            return len(self._plan(self._grouping, snapshot, epoch, 0).bounds)
        return orders.batches_in_epoch(
            snapshot.population.count, self._batch_size or 1, self._world_size
        )


def _grouping(
    dataset: BatchDataset, order: str, size: int | None, steps: int | None, by_length: bool
) -> Grouping | None:
    if steps is None and not by_length:
        return None
    keyword = "group_by_length" if steps is None else "batch_steps"
    whole = dataset._snapshot.population.whole
    if whole is None:
        raise ArgumentError(f"{keyword} is for an EpisodeDataset: slices all have one length")
    if order not in orders.FINITE:
        raise ArgumentError(
            f"{keyword} arranges the episodes of an epoch, so it needs order='shuffled' or "
            "'sequential'. With num_batches, those go round as often as you like"
        )
    steps = None if steps is None else integer("batch_steps", steps, least=1)
    return Grouping(size, steps, by_length, whole.is_packed)


def _check_none_is_longer(snapshot: Snapshot, most_steps: int | None) -> None:
    for slices in snapshot.population.members:
        episodes = slices.episodes
        lengths = cast(Whole, slices.window).lengths(episodes.start, episodes.stop)
        if most_steps is not None and lengths.max(initial=0) > most_steps:
            raise ArgumentError(
                f"episode {episodes.id[lengths.argmax()]} gives {lengths.max():,} steps, more than "
                f"batch_steps={most_steps}. Raise that, or give the dataset a lower max_length"
            )


def ranks(rank: int | None, world_size: int | None, framework: Framework) -> tuple[int, int]:
    group = framework.group()
    own_rank, group_size = group or (0, 1)
    world_size = group_size if world_size is None else world_size
    world_size = integer("world_size", world_size, least=1, most=MAX_WORLD_SIZE)
    if rank is None and world_size > 1 and group is None:
        raise ArgumentError("without torch.distributed, world_size= needs rank= too")
    if rank is None:
        rank = own_rank if world_size > 1 else 0
    if not 0 <= integer("rank", rank) < world_size:
        raise ArgumentError(f"rank must be from 0 to {world_size - 1}, not {rank}")
    return int(rank), world_size
