"""`SliceSampler`, which picks the slices of each batch, and the arithmetic of its orders.

A batch follows from its position alone, so resuming replays nothing, and an epoch of slices needs
no table. Only a `Grouping` of whole episodes is planned an epoch at a time.
The ranks' batches are parts of a *global batch*, which does not depend on how many ranks there are.
"""

import itertools
import re
import sys
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar, cast

import numpy as np
from numpy.random import PCG64

from trajstore._arrays import Floats, Ints, integer, whole_number
from trajstore._checksums import crc32c
from trajstore._display import format_names
from trajstore._read.selection import Selection
from trajstore._train.batch import check_fits
from trajstore._train.block_order import WINDOW_BYTES, BlockOrder
from trajstore._train.datasets import BatchDataset, ViewDataset
from trajstore._train.fingerprint import has_fingerprint
from trajstore._train.framework import Framework
from trajstore._train.global_batch import EpochShares, mixture_uniforms
from trajstore._train.grouping import EpochPlan, Grouping, grouping_for
from trajstore._train.shuffling import generator_for, permute
from trajstore._train.slices import (
    UNIFORMS_PER_SLICE,
    DatasetSnapshot,
    Picks,
    Request,
    StoreColumns,
    rows_by_source,
)
from trajstore.errors import ArgumentError, ArgumentTypeError

Batch = TypeVar("Batch")

_ENDLESS_ORDERS = ("random", "random_episode")
_FINITE_ORDERS = ("shuffled", "blocks", "sequential")
_ORDERS = _ENDLESS_ORDERS + _FINITE_ORDERS

# The first counter of a random generator says what it is for.
_BATCH, _SHUFFLE, _SAMPLE, _BLOCK_ORDER = range(4)

_STORE_ID = re.compile(r"store (\w+) in ")  # As `_identity` writes it.

_ORDERS_VERSION = 2  # A state has it, so that it never resumes with other batches.

_MAX_WORLD_SIZE = 1 << 31


def _batches_in_epoch(count: int, batch_size: int, world_size: int) -> int:
    return -(-count // (batch_size * world_size))


def epoch_numbers(count: int, batches: range, batch_size: int, rank: int, world_size: int) -> Ints:
    """The positions within an epoch that make up some `batches` of a rank. Ranks take turns.

    A rank that would have nothing for its last batch repeats a position from the beginning.
    """
    first = batches.start * batch_size * world_size + rank
    stop = min(batches.stop * batch_size * world_size, count)
    return np.arange(first, stop, world_size) if first < count else np.array([first % count])


class SliceSampler:
    """Draws whole batches: `DataLoader(dataset, sampler=sampler, batch_size=None)`.

    A batch depends on the seed, the epoch, its position and the rank, and on nothing else. Each
    pass is a new epoch, unless `set_epoch` or `load_state_dict` has just said where to begin.

    In a finite order, each slice goes to one rank, and all ranks get equally many batches. A rank
    with nothing left for its last batch repeats one slice. In a random order, ranks draw
    independently.

    "blocks" decodes runs of up to 1,024 neighbouring slices, and shorter runs if the window is
    small. The rows of a batch seldom share a block. The window holds tensors and frames for at
    least two batches; other columns are read for each batch. If a rank's data all fits, the first
    batch waits until all is decoded. An epoch's first and last batches draw on a quarter of the
    window. A `DataLoader`'s workers share the window on Linux, and elsewhere read each batch from
    the files. For whole episodes, "blocks" means "shuffled".

    `batch_steps` and `group_by_length` need whole episodes and a finite order. The largest batches
    are split until all ranks get equally many. With `follow`, an episode that is deleted before it
    is read is replaced, if possible by one of at most its length.

    Args:
        dataset: A `SliceDataset`, an `EpisodeDataset` or a `Mixture`.
        batch_size: The slices or episodes in a batch of one rank.
        order: "random" is uniform over slices, and "random_episode" draws an episode first; both
            have no end. "shuffled", "blocks" and "sequential" are finite: they give each slice once
            an epoch. "blocks" is random within a window, and decodes each step about once.
        seed: The same on every rank.
        num_batches: The batches in an epoch. A finite order repeats if it must.
        follow: Refresh the dataset before each draw or, if the order is finite, each epoch.
        rank: By default, that of `torch.distributed`, or 0.
        world_size: By default, that of `torch.distributed`, or 1.
        batch_steps: Fill each batch with whole episodes up to this many steps, padding included.
            `batch_size` is then a second limit, and may be left out. A longer episode is an error.
            If shuffled without `group_by_length`, epochs differ in their number of batches.
        group_by_length: Put whole episodes of similar length in a batch. "shuffled" mixes lengths
            within 4% of each other, and "sequential" gives the shortest first. A batch ends before
            its padding exceeds a twentieth of `batch_steps`. Packed batches need no grouping.
        window_bytes: For "blocks", the memory for decoded steps, by default 1 GiB for each rank.
            A larger window mixes better.
    """

    _can_prefetch = True
    """Whether a loader may draw batches before the earlier ones have been used."""
    _name = "SliceSampler"
    """Names the sampler in its saved state, also in a user's subclass."""
    _has_global_batches = True
    """Whether the ranks' batches are parts of a global batch. If not, each rank draws its own."""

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
        if dataset._snapshot.population.buffers:
            if order != "random" or not self._has_global_batches:
                unfit = f"order={order!r}" if order != "random" else f"a {self._name}"
                raise ArgumentError(
                    f"a ReplayBuffer picks its own slices, at random or by its own priorities=, so "
                    f"a Mixture with one cannot have {unfit}"
                )
            self._can_prefetch = False  # A batch that is drawn early would lack the newest steps.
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
        self._grouping = grouping_for(
            dataset._snapshot, order in _FINITE_ORDERS, size, batch_steps, bool(group_by_length)
        )
        if self._grouping is not None:
            self._has_global_batches = False
        self._last_plan: tuple[tuple[DatasetSnapshot, int, int, int], EpochPlan] | None = None
        self._seed = integer("seed", seed) % 2**128
        self._num_batches = None if num_batches is None else integer("num_batches", num_batches, 0)
        self._rank, self._world_size = rank_and_world_size(rank, world_size, dataset._framework)
        self._first_world_size = self._world_size
        """The ranks on which the run began. All ranks share that many times `window_bytes`."""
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
        sizes = {"batch_size": self._batch_size, "world_size": self._world_size}
        sizes["first_world_size"] = self._first_world_size
        draws = {"seed": self._seed, "version": _ORDERS_VERSION}
        options = {"slice_options": [_slice_options(member) for member in self._dataset._members]}
        return {**progress, **draws, **sizes, **options, **self._identity(), **deepcopy(data)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass go on from `state`.

        The keywords that choose and shape the slices must be the same, as must the order, the
        grouping and `window_bytes`. The store may be a copy, with the same columns selected. Its
        episodes may have changed only if the order is random, or `follow` is on, or the state was
        saved between epochs.

        The number of ranks may differ if `batch_size * world_size` is the same, except with
        priorities, `batch_steps` or `group_by_length`. With "blocks", the ranks keep the window
        that they had together, so half as many ranks each take twice `window_bytes`.
        """
        for key, mine in self._identity().items():
            if not isinstance(state, Mapping) or key not in state:
                raise ArgumentError("that is not the state of a trajstore sampler or loader")
            if _STORE_ID.sub("", str(state[key])) != _STORE_ID.sub("", str(mine)):
                raise ArgumentError(f"the state is from another {key}: {state[key]}, not {mine}")
        self._check_same_slice_options(state)
        self._check_same_batches(state)
        stores = _STORE_ID.findall(state["dataset"])
        for index, selection in enumerate(self._dataset._snapshot.selections):
            self._check_same_data(state, index, stores[index], selection)
        self._seed, self._samples = state["seed"], state["samples"]
        self._first_world_size = state.get("first_world_size", state["world_size"])
        self._epoch, self._position, self._is_resumed = state["epoch"], state["position"], True

    def _check_same_slice_options(self, state: Mapping[str, Any]) -> None:
        """Raise unless each member reads its slices as it did. A state of 0.2 does not tell."""
        saved_options = state.get("slice_options", ())
        for saved, member in zip(saved_options, self._dataset._members, strict=False):
            for keyword, checksum in _slice_options(member).items():
                if saved.get(keyword, checksum) != checksum:
                    raise ArgumentError(
                        f"the state is from another dataset: its {keyword}= was not this one's"
                    )

    def _check_same_batches(self, state: Mapping[str, Any]) -> None:
        """Raise unless this sampler's global batches are those of the one that saved `state`."""
        size, ranks = state["batch_size"], state["world_size"]
        if ranks != self._world_size and not self._has_global_batches:
            raise ArgumentError(
                f"the state is from another world_size: {ranks}, not {self._world_size}. That "
                "cannot change, since with priorities, batch_steps or group_by_length, the batches "
                "depend on the number of ranks"
            )
        if size * ranks != self._batch_size * self._world_size:
            key = "batch_size" if ranks == self._world_size else "world_size"
            raise ArgumentError(
                f"the state is from another {key}: it had {ranks} x {size} slices in a global "
                f"batch, not {self._world_size} x {self._batch_size}. Keep world_size * batch_size"
            )
        version = state.get("version", 1)
        if version > _ORDERS_VERSION:
            raise ArgumentError("the state is from a newer trajstore, which draws other batches")
        is_random = self._order in _ENDLESS_ORDERS or state["samples"] > 0
        has_changed = is_random and ranks > 1 and self._has_global_batches
        if len(self._dataset._snapshot.selections) > 1:
            has_changed = is_random or self._grouping is None
        if version < _ORDERS_VERSION and (has_changed or self._order == "blocks"):
            raise ArgumentError(
                "the state is from trajstore 0.2, which drew other batches from a mixture, and at "
                "random on several ranks. To go on with today's batches, from the beginning of its "
                f"epoch, load state | {{'version': {_ORDERS_VERSION}, 'position': 0}}"
            )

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
        slices = self._dataset._snapshot.population.members[member]
        if digest != slices.digest and not (may_differ and may_have_changed):
            where = f", or other values of {slices.window.where!r}," if slices.window.where else ""
            raise ArgumentError(
                f"the state is from another dataset: it had other episodes{where} than this one has"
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
        }

    def _digests(self) -> list[list[int]]:
        """For each member, the number of its commit and a digest of its slices."""
        snapshot = self._dataset._snapshot
        members = zip(snapshot.selections, snapshot.population.members, strict=True)
        return [[selection.state.number, slices.digest] for selection, slices in members]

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
        shares = None if is_endless else EpochShares(snapshot.population, size * self._world_size)
        blocks: dict[int, BlockOrder] = {}
        try:
            while length is None or position < length:
                count = count if length is None else min(count, length - position)
                if shares is None:
                    uniforms = self._uniforms(
                        _BATCH, epoch, range(position, position + count), size
                    )
                    picks = self._pick_random(snapshot, uniforms)
                    request = self._request(snapshot, picks, uniforms)
                else:
                    # Only one slice's uniforms are used. Skip the rest, since `size` may be huge.
                    seed = self._redraw_seed(generator.random((1, UNIFORMS_PER_SLICE)))
                    bits.advance((count * size - 1) * UNIFORMS_PER_SLICE)
                    batches = range(position, position + count)
                    request = self._next_in_order(snapshot, shares, epoch, batches, seed, blocks)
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
        snapshot = self._fresh_snapshot()
        check_fits(size, self._dataset._peak_bytes)
        uniforms = self._uniforms(_SAMPLE, self._samples, range(1), size)
        request = self._request(snapshot, self._pick_random(snapshot, uniforms), uniforms)
        self._samples += 1
        return request

    def _uniforms(self, purpose: int, number: int, batches: range, size: int) -> Floats:
        """The random numbers for this rank's part of some `batches` of an epoch, or of a sample."""
        stream, rank, ranks = 0, self._rank, self._world_size
        if not self._has_global_batches:
            stream, rank, ranks = self._rank, 0, 1
        if len(self._dataset._snapshot.selections) > 1:
            if purpose == _SAMPLE:  # Samples are one run of batches, which spreads the remainders.
                number, batches = 0, range(number, number + 1)
            key = int(generator_for(self._seed, purpose, stream, number).integers(2**62))
            return np.concatenate([mixture_uniforms(key, x, size, rank, ranks) for x in batches])
        skipped = (batches.start * ranks + rank) * size
        generator = generator_for(self._seed, purpose, stream, number, skipped=skipped)
        uniforms = np.empty((len(batches), size, UNIFORMS_PER_SLICE))
        for rows in uniforms:
            generator.random(out=rows)
            cast(PCG64, generator.bit_generator).advance((ranks - 1) * rows.size)
        return uniforms.reshape(-1, UNIFORMS_PER_SLICE)

    def _check_fits(self, snapshot: DatasetSnapshot) -> None:
        size = self._batch_size
        if self._order in _FINITE_ORDERS:  # A batch holds at most the rank's share of an epoch.
            size = min(size, -(-snapshot.population.count // self._world_size))
        check_fits(size, self._dataset._peak_bytes)
        if self._order == "blocks" and self._first_world_size > self._world_size:
            slices = max(snapshot.population.count // self._world_size, 1)
            rank_bytes = self._window_bytes * self._first_world_size // self._world_size
            advice = (
                f"The run keeps the window_bytes of the {self._first_world_size} ranks that it "
                "began on: resume on more ranks"
            )
            check_fits(slices, min(self._dataset._peak_bytes, rank_bytes // slices), advice)
        if self._grouping is not None:
            self._grouping.check_fits(snapshot)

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
        shares: EpochShares,
        epoch: int,
        positions: range,
        redraw_seed: int | None,
        blocks: dict[int, BlockOrder],
    ) -> Request:
        """The first of the batches at `positions` of a finite order, and perhaps more of them.

        The last batch of a lap over the slices may be smaller, so it is requested alone. `blocks`
        keeps the current lap's order of blocks from one call to the next.
        """
        population, size = snapshot.population, self._batch_size
        batches = _batches_in_epoch(population.count, size, self._world_size)
        lap, batch = divmod(positions.start, batches)
        wanted = range(batch, max(batch + 1, min(batch + len(positions), batches - 1)))
        if self._order == "blocks":
            if lap not in blocks:
                if blocks:
                    blocks.popitem()[1].close()
                blocks[lap] = self._block_order(snapshot, shares, epoch, lap)
            if batch < shares.full_batches:
                return blocks[lap].request(wanted, redraw_seed)
        elif len(population.members) == 1:
            numbers = epoch_numbers(population.count, wanted, size, self._rank, self._world_size)
            numbers = self._shuffled(numbers, population.count, epoch, lap)
            return snapshot.request(population.pick(numbers), redraw_seed)
        source, numbers = shares.places(batch, self._rank, self._world_size)
        if not len(source):  # The last batch has nothing for this rank, which repeats a slice.
            repeated = np.array([self._rank % population.count])
            repeated = self._shuffled(repeated, population.count, epoch, lap)
            return snapshot.request(population.pick(repeated), redraw_seed)
        for member, rows in rows_by_source(source):
            if self._order == "blocks":
                numbers[rows] = blocks[lap].numbers_at(member, numbers[rows])
            else:
                count = population.sizes[member]
                numbers[rows] = self._shuffled(numbers[rows], count, epoch, lap, member)
        return snapshot.request(population.pick_in(source, numbers), redraw_seed)

    def _shuffled(self, numbers: Ints, count: int, *counters: int) -> Ints:
        if self._order == "sequential":
            return numbers
        return permute(numbers, count, generator_for(self._seed, _SHUFFLE, *counters))

    def _block_order(
        self, snapshot: DatasetSnapshot, shares: EpochShares, epoch: int, lap: int
    ) -> BlockOrder:
        members = zip(self._dataset._members, snapshot.selections, strict=True)
        layouts = [member._layout_for(StoreColumns.of(view.state)) for member, view in members]
        return BlockOrder(
            snapshot,
            lambda member, sticks_out: layouts[member].reaches(sticks_out),
            partial(generator_for, self._seed, _BLOCK_ORDER, epoch, lap),
            shares,
            self._window_bytes * self._first_world_size,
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


def _slice_options(dataset: ViewDataset) -> dict[str, int]:
    """A checksum of each keyword that shapes a slice, except those that its `Window` holds."""
    options: dict[str, Any] = {"offsets": sorted(dataset._offsets.items())}
    options |= {"next": sorted(set(dataset._next)), "n_step": dataset._n_step}
    if dataset._layout_for().schema:  # Until a store has columns, a `Relative` is not paired.
        options["relative"] = sorted(dataset._relative.items())
    return {keyword: int(crc32c(repr(value).encode())) for keyword, value in options.items()}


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
