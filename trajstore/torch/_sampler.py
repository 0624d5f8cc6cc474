"""Draws the slices of each batch."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import count

import numpy as np
from torch.utils.data import Sampler

from trajstore._errors import ArgumentError, ArgumentTypeError, integer
from trajstore.torch._batch import Draw
from trajstore.torch._dataset import SliceDataset


class SliceSampler(Sampler[Draw]):
    """Draws whole batches: `DataLoader(dataset, sampler=sampler, batch_size=None)`."""

    def __init__(
        self,
        dataset: SliceDataset,
        batch_size: int,
        *,
        order: str = "random",
        seed: int = 0,
        num_batches: int | None = None,
        follow: bool = False,
    ) -> None:
        if order != "random":
            raise ArgumentError(f"the order must be 'random', not {order!r}")
        self._dataset = dataset
        self._batch_size = integer("batch_size", batch_size, least=1)
        self._seed = integer("seed", seed, least=0)
        self._num_batches = None if num_batches is None else integer("num_batches", num_batches, 0)
        self._epoch = -1
        self._follow = follow

    def __len__(self) -> int:
        if self._num_batches is None:
            raise ArgumentTypeError("random draws have no end: pass num_batches for a length")
        return self._num_batches

    def __iter__(self) -> Iterator[Draw]:
        self._epoch = epoch = self._epoch + 1
        for position in count() if self._num_batches is None else range(self._num_batches):
            snapshot = (self._dataset.refresh() if self._follow else self._dataset)._snapshot
            snapshot.check_not_empty()
            generator = np.random.default_rng([self._seed, epoch, position])
            draw = snapshot.draw(generator.integers(snapshot.slices.count, size=self._batch_size))
            yield replace(draw, spare_seed=int(generator.integers(2**63))) if self._follow else draw
