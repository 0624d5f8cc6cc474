"""Batches from threads of this process."""

from collections.abc import Generator, Iterator, Mapping
from contextlib import closing
from typing import Any

import numpy as np

from trajstore._arrays import Array, integer
from trajstore._system import THREADS
from trajstore._train.base import BatchDataset, Request
from trajstore._train.prefetch import prefetched
from trajstore._train.sampler import SliceSampler
from trajstore.errors import ArgumentError, ArgumentTypeError


class Transfer:
    """The way from the gather to the user. This one leaves a batch where it is."""

    pins = False

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        """Memory to gather into."""
        return np.empty(shape, dtype)

    def send(self, batch: Any) -> Any:
        """Begin the transfer, on any thread."""
        return batch

    def receive(self, sent: Any) -> Any:
        """The batch, safe to use on the calling thread."""
        return sent

    def settle(self) -> None:
        """Wait for the transfers that are under way."""


class SliceLoader:
    """Iterates over batches, gathering the next ones on threads while the current one is used.

    It needs no worker process and no shared memory, and no thread outlives a loop over it. The
    dataset's transform runs on the caller's thread, in order.

    Args:
        dataset: A `SliceDataset`, an `EpisodeDataset` or a `Mixture`.
        batch_size, order, seed, num_batches, follow: As for `SliceSampler`.
        rank, world_size, batch_steps, group_by_length: As for `SliceSampler`.
        sampler: In place of those, a `SliceSampler` or `PrioritizedSampler` of the same dataset.
    """

    _transfer = Transfer()

    def __init__(
        self,
        dataset: BatchDataset,
        batch_size: int | None = None,
        *,
        order: str | None = None,
        seed: int | None = None,
        num_batches: int | None = None,
        follow: bool | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        batch_steps: int | None = None,
        group_by_length: bool | None = None,
        sampler: SliceSampler | None = None,
    ) -> None:
        options: dict[str, Any] = {
            "batch_size": batch_size,
            "order": order,
            "seed": seed,
            "num_batches": num_batches,
            "follow": follow,
            "rank": rank,
            "world_size": world_size,
            "batch_steps": batch_steps,
            "group_by_length": group_by_length,
        }
        given = {name: value for name, value in options.items() if value is not None}
        if sampler is None:
            if batch_size is None and batch_steps is None:
                raise ArgumentTypeError(
                    "a SliceLoader needs a batch_size or a sampler, or batch_steps"
                )
            sampler = SliceSampler(dataset, **given)
        elif not isinstance(sampler, SliceSampler) or sampler._dataset is not dataset:
            raise ArgumentError("the sampler must be a trajstore sampler of this very dataset")
        elif given:
            raise ArgumentError(f"give {', '.join(given)} to the sampler, not to the loader too")
        self._dataset, self._sampler = dataset, sampler

    def __len__(self) -> int:
        return len(self._sampler)

    def __bool__(self) -> bool:
        return True  # Or `if loader:` would ask for a length that it may not have.

    def __iter__(self) -> Iterator[Any]:
        sampler, most = self._sampler, 1
        if sampler._can_draw_ahead and not sampler._follow and not self._transfer.pins:
            most = self._dataset._most_at_once(sampler._batch_size)
        return sampler._pass(self._batches, most)

    def sample(self, batch_size: int | None = None) -> Any:
        """One random batch of any size, now. It does not move an epoch along.

        Args:
            batch_size: By default, the loader's.
        """
        if batch_size is None and not self._sampler._batch_size:
            raise ArgumentTypeError("this loader has no batch_size, so give sample() one")
        size = self._sampler._batch_size if batch_size is None else batch_size
        request = self._sampler._sample(integer("batch_size", size, least=1))
        return self._finish(request, *self._prepare(request, THREADS))

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass that epoch. If it is the one just resumed, it goes on from there.

        Args:
            epoch: Counted from 0.
        """
        self._sampler.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """Where the loader stands: it counts batches delivered, not those prefetched."""
        return self._sampler.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass go on from `state`."""
        self._sampler.load_state_dict(state)

    def _batches(self, requests: Iterator[Request]) -> Generator[Any]:
        if self._sampler._can_draw_ahead:
            prepared = prefetched(self._prepare, requests)
        else:
            prepared = ((request, self._prepare(request, THREADS)) for request in requests)
        try:
            with closing(prepared):
                for request, batches in prepared:
                    for batch in batches:
                        yield self._finish(request, batch)
        finally:
            self._transfer.settle()

    def _prepare(self, request: Request, threads: int) -> list[Any]:
        """All that can be done ahead: up to the device, unless user code comes between."""
        dataset, transfer = self._dataset, self._transfer
        if dataset._is_final:
            return list(map(transfer.send, dataset._gather_each(request, transfer.empty, threads)))
        return dataset._gather_each(request, np.empty, threads)

    def _finish(self, request: Request, prepared: Any) -> Any:
        if not self._dataset._is_final:
            prepared = self._transfer.send(self._dataset._finish(request, prepared))
        return self._transfer.receive(prepared)
