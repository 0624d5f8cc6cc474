"""Batches of slices from a stream, with nothing saved."""

import logging
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from trajstore._arrays import Ints, integer
from trajstore._columns.encodings import Encodings
from trajstore._columns.schema import flatten
from trajstore._convert.stream import Stream, weight
from trajstore._read.source import Options
from trajstore._storage.memory import MemoryStorage
from trajstore._train import orders
from trajstore._train.batch_attributes import check_has
from trajstore._train.dataset import SliceDataset, transformed
from trajstore._train.limits import check_fits
from trajstore._train.sampler import ranks
from trajstore._write.folder import open_source
from trajstore.episode import Episode
from trajstore.errors import ArgumentError, ArgumentTypeError
from trajstore.store import Store

Batch = dict[str, Any]
Buffer = tuple[SliceDataset, Ints, Ints]
"""One buffer's worth: its slices, their order, and its episodes' places in the source."""

logger = logging.getLogger("trajstore")


class SliceStream:
    """The batches of a `SliceDataset`, made from a stream as it goes by.

    Loop over it, or over `DataLoader(dataset, batch_size=None, num_workers=...)`. An epoch gives
    every slice once. Ranks and workers each read their own stretch of the source. `_episode` is
    the episode's position in the source.

    Args:
        episodes: From `trajstore.stream`. If that shuffles, so does this.
        length, next, offsets, pad, stride, transform: As for `SliceDataset`.
        attrs: The same. They are checked for the first episode at once, and for the others as they
            go by.
        batch_size: The slices in a batch. Each worker's last batch may be smaller.
        buffer_bytes: Each worker reads this much of episodes, and gives all their slices, before
            it reads on.
        num_batches: The batches in an epoch of each rank, going round again if need be. Ranks
            need it to end together.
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
        offsets: Mapping[str, Iterable[int]] | None = None,
        pad: tuple[int, int] = (0, 0),
        stride: int = 1,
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
        checked = SliceDataset(
            _empty_store(),
            length,
            next=next,
            offsets=offsets,
            pad=pad,
            stride=stride,
            attrs=attrs,
            transform=transform,
        )
        # Taken from there, since an iterator among the arguments can be read only once.
        self._options: dict[str, Any] = {"next": checked._next, "offsets": checked._offsets}
        self._options |= {"pad": (checked._window.before, checked._window.after), "stride": stride}
        self._attrs = checked._attrs
        if self._attrs:
            for position, episode in episodes._numbered(episodes._order(0)[:1]):
                check_has(self._attrs, episode.attrs, position)
                break
        self._batch_size = integer("batch_size", batch_size, least=1)
        self._buffer_bytes = integer("buffer_bytes", buffer_bytes, least=0)
        self._num_batches = None if num_batches is None else integer("num_batches", num_batches, 0)
        if num_batches is not None:  # Or else a batch ends with the stream.
            check_fits(self._batch_size, checked._peak_bytes)
        self._framework = self._dataset_type._framework
        self._rank, self._world_size = ranks(rank, world_size, self._framework)
        self._epoch = 0

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass that epoch. Workers that start anew for each pass need this.

        Args:
            epoch: Counted from 0.
        """
        self._epoch = integer("epoch", epoch, least=0)

    def __iter__(self) -> Iterator[Any]:
        epoch, self._epoch = self._epoch, self._epoch + 1
        worker, workers = self._framework.worker() or (0, 1)
        order = self._episodes._order(epoch)
        share = _stretch(_stretch(order, self._rank, self._world_size), worker, workers)
        generator = orders.generator_for(self._episodes._seed, epoch, self._rank, worker)
        if self._num_batches is None:
            batches = self._batches(self._buffers(share, generator, len(share) == len(order)))
        else:
            turns = range(worker, self._num_batches, workers)
            endless = self._batches(self._laps(share, order, generator))
            batches = (batch for _, batch in zip(turns, endless, strict=False))
        for batch in batches:
            yield transformed(self._transform, batch)

    def _laps(self, share: Ints, order: Ints, generator: np.random.Generator) -> Iterator[Buffer]:
        """Without end. A share that has no slices gives way to the whole source."""
        while True:
            if not (yield from self._buffers(share, generator, len(share) == len(order))):
                share = order

    def _buffers(
        self, share: Ints, generator: np.random.Generator, is_all: bool
    ) -> Generator[Buffer, None, bool]:
        """Returns whether there was any slice."""
        numbered, longest, is_empty = self._episodes._numbered(share), 0, True
        while True:
            store, positions = _empty_store(), list[int]()
            dataset = self._dataset_type(store, self._length, attrs=self._attrs, **self._options)
            if not store.extend(_filling(numbered, self._buffer_bytes, self._attrs, positions)):
                break
            size = len(dataset.refresh())
            longest = max(longest, *(episode.length for episode in store))
            check_fits(size, np.int64().itemsize, "Lower pad or buffer_bytes, or raise stride")
            order = generator.permutation(size) if self._episodes._shuffles else np.arange(size)
            is_empty &= not size
            yield dataset, order, np.array(positions)
        problem = (
            f"no slices of length {self._length}: the longest of the {len(share):,} episodes has "
            f"{longest} steps. Lower length, or use pad=(before, after)"
        )
        if is_empty and is_all:
            raise ArgumentError(f"there are {problem}")
        if is_empty and len(share):
            logger.warning("A worker's share of the stream has %s.", problem)
        return not is_empty

    def _batches(self, buffers: Iterator[Buffer]) -> Iterator[Batch]:
        parts, room = [], self._batch_size
        for dataset, order, positions in buffers:
            at_hand = self._batch_size - room + len(order)
            largest = self._batch_size if self._num_batches else min(self._batch_size, at_hand)
            check_fits(largest, dataset._peak_bytes)
            while len(order):
                part = flatten(dataset._numbered(order[:room]))
                part["_episode"] = self._framework.from_numpy(positions)[part["_episode"]]
                parts.append(part)
                order, room = order[room:], room - len(part["_episode"])
                if not room:
                    yield self._framework.joined(parts)
                    parts, room = [], self._batch_size
            del dataset  # Before the next buffer fills.
        if parts:
            yield self._framework.joined(parts)


def _stretch(numbers: Ints, index: int, count: int) -> Ints:
    """`np.array_split(numbers, count)[index]`, without making the other stretches."""
    size, longer = divmod(len(numbers), count)
    start = index * size + min(index, longer)
    return numbers[start : start + size + (index < longer)]


def _empty_store() -> Store:
    return Store(
        open_source(MemoryStorage(), Options(cache_bytes=64 << 20), "x")[0], Encodings({}, {})
    )


def _filling(
    numbered: Iterator[tuple[int, Episode]], room: int, attrs: tuple[str, ...], positions: list[int]
) -> Iterator[Episode]:
    for position, episode in numbered:
        check_has(attrs, episode.attrs, position)
        positions.append(position)
        yield episode
        room -= weight(episode)
        if room <= 0:
            return
