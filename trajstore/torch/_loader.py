"""Batches from threads of this process."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from trajstore.torch._batch import Draw
from trajstore.torch._dataset import SliceDataset
from trajstore.torch._prefetch import prefetched
from trajstore.torch._sampler import SliceSampler


class SliceLoader:
    """Iterates over batches, gathering the next ones while the current one is used."""

    def __init__(self, dataset: SliceDataset, batch_size: int, **sampling: Any) -> None:
        self._dataset = dataset
        self._sampler = SliceSampler(dataset, batch_size, **sampling)

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> Iterator[Any]:
        def gather(draw: Draw, threads: int) -> dict[str, Any]:
            return self._dataset._gather(draw, np.empty, threads)

        for _, batch in prefetched(gather, iter(self._sampler)):
            yield self._dataset._transformed(batch)
