"""Batches of slices from a stream of episodes, with nothing saved to disk."""

import logging
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from trajstore._arrays import Ints, integer
from trajstore._columns.encodings import Encodings
from trajstore._columns.kinds import kind_of
from trajstore._columns.schema import flatten
from trajstore._columns.signals import Seconds
from trajstore._convert.fitting import weight
from trajstore._convert.stream import Stream
from trajstore._read.source import Options
from trajstore._storage.memory import MemoryStorage
from trajstore._train.batch import check_fits, join
from trajstore._train.datasets import SliceDataset, apply_transform
from trajstore._train.framework import LoaderWorker
from trajstore._train.sampler import rank_and_world_size
from trajstore._train.shared_integer import SharedInteger
from trajstore._train.shuffling import generator_for
from trajstore._train.slices import check_has_attrs
from trajstore._write.folder import open_source
from trajstore.episode import Episode
from trajstore.errors import ArgumentError, ArgumentTypeError
from trajstore.store import Store

Batch = dict[str, Any]

logger = logging.getLogger("trajstore")

_MAX_EPOCHS = 1 << 40
_NUM_TAGS = 1 << 22


class _ShuffleBuffer(NamedTuple):
    """The episodes that a worker holds in memory at one time."""

    dataset: SliceDataset
    order: Ints
    """The indices of the dataset's slices, in the order in which to give them."""
    positions: Ints
    """By id, each episode's position in the source."""


class SliceStream:
    """The batches of a `SliceDataset`, made from a stream of episodes as they are read.

    Loop over it, or over `DataLoader(stream, batch_size=None, num_workers=...)`. An epoch gives
    every slice once. Ranks and workers each read their own part of the source. `_episode` is
    the episode's position in the source.

    Args:
        episodes: From `trajstore.stream`. If the episodes are shuffled, so are the slices.
        length, next, offsets, pad, stride, every, where, transform: As for `SliceDataset`.
        attrs: As for `SliceDataset`. The first episode is checked at once, and the others as they
            are read.
        batch_size: The slices in a batch. Each worker's last batch may be smaller.
        buffer_bytes: Each worker reads this many bytes of episodes, and gives all their slices,
            before it reads on.
        num_batches: The batches in an epoch of each rank, going round again if need be. Ranks
            need this in order to end together.
        rank: By default, that of `torch.distributed`, or 0.
        world_size: By default, that of `torch.distributed`, or 1.
    """

    _dataset_type = SliceDataset

    def __init__(
        self,
        episodes: Stream,
        length: int,
        batch_size: int,
        *,
        next: str | Iterable[str] = (),
        offsets: Mapping[str, Iterable[int] | Seconds] | None = None,
        pad: tuple[int, int] = (0, 0),
        stride: int = 1,
        every: int = 1,
        where: str | None = None,
        attrs: str | Iterable[str] = (),
        transform: Callable[[Batch], Any] | None = None,
        buffer_bytes: int = 1 << 30,
        num_batches: int | None = None,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        if not isinstance(episodes, Stream):
            raise ArgumentTypeError(f"expected what trajstore.stream returns, not {episodes!r}")
        self._episodes, self._length, self._transform = episodes, length, transform
        # A dataset of no episodes checks the arguments.
        probe = SliceDataset(
            _empty_store(),
            length,
            next=next,
            offsets=offsets,
            pad=pad,
            stride=stride,
            every=every,
            where=where,
            attrs=attrs,
            transform=transform,
        )
        # Keep the probe's copies, since an argument may be an iterator that it has used up.
        self._options: dict[str, Any] = {
            "next": probe._next,
            "offsets": probe._offsets,
            "pad": (probe._window.before, probe._window.after),
            "stride": stride,
            "every": every,
            "where": where,
        }
        self._attrs = probe._attrs
        if self._attrs:
            for position, episode in episodes._numbered(episodes._order(0)[:1]):
                check_has_attrs(self._attrs, episode.attrs, position)
                break
        self._batch_size = integer("batch_size", batch_size, least=1)
        self._buffer_bytes = integer("buffer_bytes", buffer_bytes, least=0)
        self._num_batches = None if num_batches is None else integer("num_batches", num_batches, 0)
        if num_batches is not None:  # Otherwise the stream's end bounds the batch.
            check_fits(self._batch_size, probe._peak_bytes)
        self._framework = self._dataset_type._framework
        self._rank, self._world_size = rank_and_world_size(rank, world_size, self._framework)
        self._epoch = 0
        self._choices = SharedInteger(0)
        """How often the epoch was set. By this, workers that are running learn of a change."""
        self._choices_seen: int | None = None
        """In a worker, the parent's `_choices` that `_epoch` goes by."""
        self._launch = SharedInteger(0)
        """`tag * _MAX_EPOCHS + epoch`: the epoch that the workers with that tag began with.

        With the tag 0, no worker has taken the epoch yet. As one number, it needs no lock."""

    def set_epoch(self, epoch: int) -> None:
        """Set the epoch of the next pass. Otherwise each pass is the next epoch, with workers too.

        Args:
            epoch: Counted from 0.
        """
        self._epoch = integer("epoch", epoch, least=0, most=_MAX_EPOCHS - 1)
        if self._framework.worker():
            self._choices_seen = self._choices.cell(of_parent=True)[0]
        else:
            self._launch.cell()[0] = self._epoch
            self._choices.cell()[0] += 1

    def __iter__(self) -> Iterator[Any]:
        worker, epoch = self._framework.worker(), self._epoch
        if worker and self._choices_seen != self._choices.cell(of_parent=True)[0]:
            epoch = self._epoch_from_parent(worker)
        self.set_epoch(epoch + 1)
        number, workers = (worker.number, worker.num_workers) if worker else (0, 1)
        return self._epoch_batches(epoch, number, workers)

    def _epoch_from_parent(self, worker: LoaderWorker) -> int:
        """The epoch that the parent has set, or the next if earlier workers have had that one."""
        launch, tag = self._launch.cell(of_parent=True), 1 + worker.loader_seed % _NUM_TAGS
        last_tag, epoch = divmod(int(launch[0]), _MAX_EPOCHS)
        if last_tag not in (0, tag):
            epoch += 1
        launch[0] = tag * _MAX_EPOCHS + epoch
        return epoch

    def _epoch_batches(self, epoch: int, worker: int, workers: int) -> Iterator[Any]:
        order = self._episodes._order(epoch)
        share = _split(_split(order, self._rank, self._world_size), worker, workers)
        generator = generator_for(self._episodes._seed, epoch, self._rank, worker)
        if self._num_batches is None:
            batches = self._batches(self._buffers(share, generator, len(share) == len(order)))
        else:
            turns = range(worker, self._num_batches, workers)
            endless = self._batches(self._endless_buffers(share, order, generator))
            batches = (batch for _, batch in zip(turns, endless, strict=False))
        for batch in batches:
            yield apply_transform(self._transform, batch)

    def _endless_buffers(
        self, share: Ints, order: Ints, generator: np.random.Generator
    ) -> Iterator[_ShuffleBuffer]:
        """Go round `share` without end. If it has no slices, go round the whole source."""
        while True:
            if not (yield from self._buffers(share, generator, len(share) == len(order))):
                share = order

    def _buffers(
        self, share: Ints, generator: np.random.Generator, is_whole_source: bool
    ) -> Generator[_ShuffleBuffer, None, bool]:
        """Yield the buffers of the episodes `share`. Returns whether they had any slice."""
        numbered, longest, is_empty = self._episodes._numbered(share), 0, True
        optional, has_candidates = self._episodes._source.encodings.optional, False
        store, positions = _empty_store(optional), list[int]()
        while True:
            if any(column.optional for column in store.schema.values()):
                store.delete(store.episode_ids)  # It keeps the columns that later episodes lack.
                store.vacuum()
            else:
                store, positions = _empty_store(optional), []
            dataset = self._dataset_type(store, self._length, attrs=self._attrs, **self._options)
            episodes = _take_episodes(numbered, self._buffer_bytes, self._attrs, positions)
            if not store.extend(episodes):
                break
            size = len(dataset.refresh())
            longest = max(longest, *(episode.length for episode in store))
            check_fits(size, np.int64().itemsize, "Lower pad or buffer_bytes, or raise stride")
            order = generator.permutation(size) if self._episodes._shuffles else np.arange(size)
            is_empty &= not size
            has_candidates |= bool(dataset._snapshot.population.members[0].unfiltered.count)
            yield _ShuffleBuffer(dataset, order, np.array(positions))
        problem = (
            f"no slices of length {self._length}: the longest of the {len(share):,} episodes has "
            f"{longest} steps. Lower length, or use pad=(before, after)"
        )
        if (where := self._options["where"]) and has_candidates:
            problem = f"no slices to draw: {where!r} is false at every start"
        if is_empty and is_whole_source:
            raise ArgumentError(f"there are {problem}")
        if is_empty and len(share):
            logger.warning("A worker's share of the stream has %s.", problem)
        return not is_empty

    def _batches(self, buffers: Iterator[_ShuffleBuffer]) -> Iterator[Batch]:
        """Cut the buffers' slices into batches. A batch may span several buffers."""
        parts, room = list[Batch](), self._batch_size
        for dataset, order, positions in buffers:
            available = self._batch_size - room + len(order)
            largest = self._batch_size if self._num_batches else min(self._batch_size, available)
            check_fits(largest, dataset._peak_bytes)
            while len(order):
                part = flatten(dataset._batch_at(order[:room]))
                part["_episode"] = self._framework.from_numpy(positions)[part["_episode"]]
                parts = [*(self._with_columns_of(part, dataset, x) for x in parts), part]
                order, room = order[room:], room - len(part["_episode"])
                if not room:
                    yield join(parts, self._framework)
                    parts, room = [], self._batch_size
            del dataset  # Free this buffer before the next one fills.
        if parts:
            yield join(parts, self._framework)

    def _with_columns_of(self, later: Batch, dataset: SliceDataset, part: Batch) -> Batch:
        """`part`, in which the optional columns that first came with a `later` part are absent."""
        rows, schema, gained = len(part["_episode"]), dataset._layout_for().schema, {}
        for path in later.keys() - part.keys():
            leaf = later[path]
            if isinstance(leaf, list):
                name = path if path in schema else path.removeprefix("next/")
                blanks = np.empty((rows, len(leaf[0])), object)
                blanks.fill(kind_of(schema[name]).blank)
                gained[path] = dataset._layout_for().load(dataset._source, name, blanks)
            else:
                gained[path] = leaf[self._framework.from_numpy(np.zeros(rows, np.int64))]
                gained[path][...] = 0
        return part | gained


def _split(numbers: Ints, index: int, count: int) -> Ints:
    """`np.array_split(numbers, count)[index]`, without making the other parts."""
    size, longer = divmod(len(numbers), count)
    start = index * size + min(index, longer)
    return numbers[start : start + size + (index < longer)]


def _empty_store(optional: tuple[str, ...] = ()) -> Store:
    source = open_source(MemoryStorage(), Options(cache_bytes=64 << 20), "x")[0]
    return Store(source, Encodings({}, {}, optional=optional))


def _take_episodes(
    numbered: Iterator[tuple[int, Episode]], room: int, attrs: tuple[str, ...], positions: list[int]
) -> Iterator[Episode]:
    """Yield episodes until they fill `room` bytes, and append their places to `positions`."""
    for position, episode in numbered:
        check_has_attrs(attrs, episode.attrs, position)
        positions.append(position)
        yield episode
        room -= weight(episode)
        if room <= 0:
            return
