"""`SliceLoader`, which gathers batches ahead on threads of this process."""

import time
from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from typing import Any, TypeVar

import numpy as np

from trajstore._arrays import integer
from trajstore._system import THREADS
from trajstore._train.datasets import BatchDataset
from trajstore._train.framework import NUMPY
from trajstore._train.sampler import SliceSampler
from trajstore._train.slices import Request
from trajstore.errors import ArgumentError, ArgumentTypeError

Item = TypeVar("Item")
Result = TypeVar("Result")

_MIN_PREFETCH_SECONDS = 0.001
"""Shorter work is mostly Python, so a thread would only compete for the GIL."""


class SliceLoader:
    """Iterates over batches, gathering the next ones on threads while the current one is used.

    It needs no worker process and no shared memory, and no thread outlives a loop over it. The
    dataset's transform runs on the caller's thread, in order.

    Args:
        dataset: A `SliceDataset`, an `EpisodeDataset` or a `Mixture`.
        batch_size, order, seed, num_batches, follow: As for `SliceSampler`.
        rank, world_size, batch_steps, group_by_length: As for `SliceSampler`.
        sampler: In their place, a `SliceSampler` or `PrioritizedSampler` of the same dataset.
        device: Where the tensors should be, by default the CPU. They keep their dtype, so frames
            travel as uint8, and "mps" refuses float64. In `trajstore.torch` only.
        pin_memory: Whether to gather into pinned memory. By default, yes if the device is a CUDA
            one. Without CUDA it does nothing. In `trajstore.torch` only.
    """

    _framework = NUMPY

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
        device: Any = None,
        pin_memory: bool | None = None,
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
        if self._framework not in (NUMPY, dataset._framework):
            raise ArgumentTypeError(
                "this dataset is from trajstore.numpy, so it gives no tensors: take the dataset "
                "and the loader from the same module"
            )
        self._dataset, self._sampler = dataset, sampler
        self._transfer = self._framework.transfer(device, pin_memory)

    def __len__(self) -> int:
        return len(self._sampler)

    def __bool__(self) -> bool:
        return True  # Otherwise `if loader:` would call `len`, which may raise.

    def __iter__(self) -> Iterator[Any]:
        sampler, per_request = self._sampler, 1
        if sampler._can_prefetch and not sampler._follow and not self._transfer.pins_memory:
            per_request = self._dataset._batches_per_gather(sampler._batch_size)
        return sampler._run_epoch(self._batches, per_request)

    def sample(self, batch_size: int | None = None) -> Any:
        """Draw and read one random batch of any size. The epoch does not advance.

        Args:
            batch_size: By default, the loader's.
        """
        if batch_size is None and not self._sampler._batch_size:
            raise ArgumentTypeError("this loader has no batch_size, so give sample() one")
        size = self._sampler._batch_size if batch_size is None else batch_size
        request = self._sampler._sample(integer("batch_size", size, least=1))
        return self._finish(request, *self._prepare(request, THREADS))

    def set_epoch(self, epoch: int) -> None:
        """Set the epoch of the next pass. An epoch that was just resumed keeps its position.

        Args:
            epoch: Counted from 0.
        """
        self._sampler.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """The loader's progress. It counts the batches delivered, not those prefetched."""
        return self._sampler.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass go on from `state`."""
        self._sampler.load_state_dict(state)

    def _batches(self, requests: Iterator[Request]) -> Generator[Any]:
        if self._sampler._can_prefetch:
            prepared = _prefetch(self._prepare, requests)
        else:
            prepared = ((request, self._prepare(request, THREADS)) for request in requests)
        try:
            with closing(prepared):
                for request, batches in prepared:
                    for batch in batches:
                        yield self._finish(request, batch)
        finally:
            self._transfer.wait()

    def _prepare(self, request: Request, threads: int) -> list[Any]:
        """Gather the batches of `request` on any thread, and send those that need no transform."""
        dataset, transfer = self._dataset, self._transfer
        if dataset._gathers_final_batch:
            batches = dataset._gather_batches(request, transfer.empty, threads)
            return list(map(transfer.send, batches))
        return dataset._gather_batches(request, np.empty, threads)

    def _finish(self, request: Request, prepared: Any) -> Any:
        """Complete a batch from `_prepare` on the caller's thread."""
        if not self._dataset._gathers_final_batch:
            prepared = self._transfer.send(self._dataset._finish(request, prepared))
        return self._transfer.receive(prepared)


def _prefetch(
    prepare: Callable[[Item, int], Result], items: Iterator[Item]
) -> Generator[tuple[Item, Result]]:
    """Yield each item with `prepare(item, threads)`, in order, working ahead on threads.

    `threads` is how many threads `prepare` may use itself. An error is raised when its item's turn
    comes. No thread outlives the iterator.
    """
    recent_seconds: deque[float] = deque([0.0], maxlen=4)
    ahead: deque[tuple[Item, Future[Result]]] = deque()

    def prepare_and_time(item: Item, threads: int) -> Result:
        began = time.perf_counter()
        result = prepare(item, threads)
        recent_seconds.append(time.perf_counter() - began)
        return result

    def drain(keep: int) -> Iterator[tuple[Item, Result]]:
        while len(ahead) > keep:
            item, future = ahead.popleft()
            yield item, future.result()

    pool = ThreadPoolExecutor(THREADS, "trajstore-loader")
    try:
        for item in items:
            if min(tuple(recent_seconds)) < _MIN_PREFETCH_SECONDS:
                yield from drain(0)
                yield item, prepare_and_time(item, THREADS)
            else:
                ahead.append((item, pool.submit(prepare_and_time, item, 1)))
                yield from drain(THREADS + 1)
        yield from drain(0)
    finally:
        pool.shutdown(cancel_futures=True)
