"""`SliceLoader`, which gathers batches ahead on threads of this process."""

import threading
import time
from collections import deque
from collections.abc import Generator, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from typing import Any, NamedTuple
from uuid import uuid4

import numpy as np

from trajstore._arrays import integer
from trajstore._format.decoding_slots import use_decoding_slots
from trajstore._read.source import Allocate
from trajstore._system import THREADS, wait_for_threads
from trajstore._train.datasets import BatchDataset
from trajstore._train.framework import NUMPY
from trajstore._train.sampler import SliceSampler
from trajstore._train.slices import Request
from trajstore.errors import ArgumentError, ArgumentTypeError

_MIN_PREFETCH_SECONDS = 0.001
"""Shorter work is mostly Python, so a thread would only compete for the GIL."""

# From a server, more batches are gathered ahead, as far as all three of these limits allow.
_MAX_BATCHES_AHEAD = 16
_MAX_BYTES_AHEAD = 256 << 20
_MAX_SLICES_AHEAD = 256  # At a request or more for each, that keeps every connection busy.


class _Batches(NamedTuple):
    """The batches of one request, on their way to the user."""

    request: Request
    batches: list[Any]


class SliceLoader:
    """Iterates over batches, gathering the next ones on threads while the current one is used.

    It needs no worker process and no shared memory, and no thread outlives a loop over it. The
    dataset's transform runs on the caller's thread, in order, and so does every call to a GPU. So
    you can capture a CUDA graph between two batches. If a batch cannot be read, the error is raised
    when the loop reaches that batch.

    Up to 32 batches, or 30 MiB, are read together, and their memory is freed together. With
    `follow`, each batch is read alone, though a loop may draw a few batches ahead. From a server,
    up to 16 batches or 256 MiB are read ahead, and a loop that ends early waits for the requests
    that have begun.

    After a transform or in a mixture, pinning costs one more copy. A transform may return tensors
    in dicts, lists, tuples, dataclasses, namespaces, TensorDicts and tensorclasses. Tensors inside
    any other object stay on the CPU.

    Args:
        dataset: A `SliceDataset`, an `EpisodeDataset` or a `Mixture`.
        batch_size, order, seed, num_batches, follow: As for `SliceSampler`.
        rank, world_size, batch_steps, group_by_length, window_bytes: As for `SliceSampler`.
        sampler: In their place, a `SliceSampler` or `PrioritizedSampler` of the same dataset.
        device: Where the tensors should be, by default the CPU. They keep their dtype, so frames
            travel as uint8, and "mps" refuses float64. `torch.set_default_device` has no effect on
            batches. In `trajstore.torch` only.
        pin_memory: Whether to gather into pinned memory. By default, yes if the device is a CUDA
            one. Without CUDA it does nothing. You may drop a pinned batch while a non-blocking copy
            of it runs. With neither this nor `device`, the loader never calls CUDA. In
            `trajstore.torch` only.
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
        window_bytes: int | None = None,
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
            "window_bytes": window_bytes,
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
            from_blocks = sampler._order == "blocks"
            per_request = self._dataset._batches_per_gather(sampler._batch_size, from_blocks)
        return sampler._run_epoch(self._batches, per_request)

    def sample(self, batch_size: int | None = None) -> Any:
        """Draw and read one random batch of any size. The epoch does not advance.

        The batch is drawn during the call, so with `follow` it sees the newest steps.

        Args:
            batch_size: By default, the loader's.
        """
        if batch_size is None and not self._sampler._batch_size:
            raise ArgumentTypeError("this loader has no batch_size, so give sample() one")
        size = self._sampler._batch_size if batch_size is None else batch_size
        request = self._sampler._sample(integer("batch_size", size, least=1))
        return self._finish(request, *self._prepare(request).batches)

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
        """Make the next pass go on from `state`, as `SliceSampler.load_state_dict` does."""
        self._sampler.load_state_dict(state)

    def _batches(self, requests: Iterator[Request]) -> Generator[Any]:
        if self._sampler._can_prefetch:
            prepared = self._prefetch(requests)
        else:
            prepared = (self._prepare(request) for request in requests)
        try:
            with closing(prepared):
                for request, batches in prepared:
                    for batch in batches:
                        yield self._finish(request, batch)
        finally:
            self._transfer.wait()

    def _prepare(self, request: Request) -> _Batches:
        """Gather and send the batches of `request` on the caller's thread."""
        empty = self._transfer.empty if self._dataset._needs_no_finish else np.empty
        batches = self._dataset._gather_batches(request, empty, THREADS)
        return self._send(_Batches(request, batches))

    def _send(self, gathered: _Batches) -> _Batches:
        """Begin the transfer, unless the batches have yet to be transformed."""
        if not self._dataset._needs_no_finish:
            return gathered
        return _Batches(gathered.request, list(map(self._transfer.send, gathered.batches)))

    def _finish(self, request: Request, prepared: Any) -> Any:
        """The batch for the user, from one that `_send` returned."""
        if not self._dataset._needs_no_finish:
            prepared = self._transfer.send(self._dataset._finish(request, prepared))
        return self._transfer.receive(prepared)

    def _prefetch(self, requests: Iterator[Request]) -> Generator[_Batches]:
        """`_prepare` each request, in order, while threads gather the later ones.

        An error is raised when its request's turn comes. No thread outlives the iterator.
        """
        recent_seconds: deque[float] = deque([0.0], maxlen=4)
        ahead: deque[Future[_Batches]] = deque()
        sent: deque[_Batches] = deque()

        def gather(request: Request, empty: Allocate, threads: int) -> _Batches:
            began = time.perf_counter()
            batches = self._dataset._gather_batches(request, empty, threads)
            recent_seconds.append(time.perf_counter() - began)
            return _Batches(request, batches)

        def drain(keep: int) -> Iterator[_Batches]:
            while len(sent) + len(ahead) > keep:
                if not sent:
                    sent.append(self._send(ahead.popleft().result()))
                # If the next batch is ready too, it is copied while the user works on this one.
                if ahead and ahead[0].done() and not ahead[0].exception():
                    sent.append(self._send(ahead.popleft().result()))
                yield sent.popleft()

        # From a server, each batch has a thread to wait on, and the threads take turns to decode.
        waits = self._waits_for_server()
        threads = _MAX_BATCHES_AHEAD if waits else THREADS
        slots = threading.Semaphore(THREADS) if waits else None
        name = f"trajstore-loader-{uuid4().hex}"
        pool = ThreadPoolExecutor(threads, name, use_decoding_slots, (slots,))
        try:
            for position, request in enumerate(requests):
                empty = self._transfer.reserve() if self._dataset._needs_no_finish else np.empty
                # The first batch shows how much to reserve for the others.
                if not position or min(tuple(recent_seconds)) < _MIN_PREFETCH_SECONDS:
                    yield from drain(0)
                    yield self._send(gather(request, empty, THREADS))
                else:
                    ahead.append(pool.submit(gather, request, empty, 1))
                    yield from drain(self._batches_ahead(request) if waits else THREADS + 1)
            yield from drain(0)
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
            wait_for_threads(name)

    def _waits_for_server(self) -> bool:
        """Whether each batch makes requests of its own. For blocks, `BlockOrder` makes them."""
        is_remote = any(member._source.storage.is_remote for member in self._dataset._members)
        return is_remote and self._sampler._order != "blocks"

    def _batches_ahead(self, request: Request) -> int:
        """How many batches like that of `request` to gather ahead from a server."""
        if self._sampler._follow:  # Batches that are drawn early would lack the newest episodes.
            return THREADS + 1
        slice_bytes = self._dataset._peak_bytes
        if self._dataset._snapshot.population.episode_window:  # Then those are a step's bytes.
            slice_bytes *= max(int((x.stops - x.firsts).max()) for x in request.draws.values())
        slices = min(_MAX_SLICES_AHEAD, _MAX_BYTES_AHEAD // max(slice_bytes, 1))
        return max(THREADS + 1, min(_MAX_BATCHES_AHEAD, slices // len(request.source)))
