"""A store as a TorchRL replay buffer, and a TorchRL collector's batches into a store.

TorchRL keeps what a step led to under `next`. A store keeps `reward`, `terminated` and `truncated`
beside the action, and next observations as final values. Needs the `torchrl` extra.
"""

from collections.abc import Iterator, Mapping
from functools import cached_property
from itertools import pairwise
from typing import Any, NoReturn, Self

import numpy as np
import torch

from trajstore._arrays import Array, as_array, integers
from trajstore._columns.schema import flatten, is_under, nest
from trajstore._train.batch import check_fits
from trajstore._write.writer import Writer
from trajstore.errors import ArgumentError, ArgumentTypeError, NotAllowedError, needs_extra
from trajstore.store import Store, View
from trajstore.torch import SliceDataset

with needs_extra("torchrl"):
    from tensordict import NonTensorStack, TensorDict
    from torchrl.data import (
        ImmutableDatasetWriter,
        PrioritizedSampler,
        SamplerWithoutReplacement,
        Storage,
        TensorDictReplayBuffer,
    )

__all__ = ["Recorder", "replay_buffer"]

_OUTCOMES = ("reward", "terminated", "truncated")
_FLAGS = ("done", "terminated", "truncated")
_TRAJECTORY = "collector/traj_ids"
_BLOCK_STEPS = 1 << 18


def replay_buffer(view: View, **options: Any) -> Any:
    """A read-only `TensorDictReplayBuffer` of the steps of a store or view, as they are now.

    Steps are read on demand. `buffer[:]` is a mapping that reads a key when you ask for it.
    TorchRL's slice samplers keep an episode number in memory for each step. A prioritized sampler
    starts with equal priorities, and does not save them in the store.

    A column keeps its name as its key, except that TorchRL overwrites `index`. In addition:

    - A column with final values is also under `("next", key)`.
    - `reward`, `terminated` and `truncated` move under `next`, with a last axis of 1. The flags at
      the root are False.
    - `("next", "done")` is True at the last step of every episode, even an incomplete one.
    - If the store has `done` and `truncated` but no `terminated`, a step is terminated where it is
      done and not truncated. `done` alone makes no step terminal: rename it to `terminated` if it
      should.
    - The episode's id is under `("collector", "traj_ids")` and `"episode"`.

    Args:
        view: A store or a view. Only its columns are read.
        **options: For TorchRL's buffer, such as `sampler`, `transform`, `batch_size` and
            `prefetch`. A prioritized sampler needs a `max_capacity` of at least `view.num_steps`.
    """
    return _ReadOnlyBuffer(
        storage=_StepStorage(view), writer=ImmutableDatasetWriter(), collate_fn=_identity, **options
    )


def _identity(batch: Any) -> Any:
    return batch


class _ReadOnlyBuffer(TensorDictReplayBuffer):  # type: ignore[misc]
    def set_sampler(self, sampler: Any) -> Any:
        """Also set the first priorities, which TorchRL sets only when it writes a step."""
        self._check_capacity(sampler)
        previous = super().set_sampler(sampler)
        if isinstance(sampler, PrioritizedSampler) and sampler._max_priority[0] is None:
            self._initialize_prioritized_sampler()
        return previous

    def _initialize_prioritized_sampler(self) -> None:
        self._check_capacity(self._sampler)
        super()._initialize_prioritized_sampler()

    def _check_capacity(self, sampler: Any) -> None:
        """Refuse a sampler that is too small: TorchRL's trees would write past their end."""
        steps = len(self.storage)
        if isinstance(sampler, PrioritizedSampler) and sampler.max_size < steps:
            raise ArgumentError(
                f"the sampler has room for {sampler.max_size:,} priorities, but there are "
                f"{steps:,} steps: give it max_capacity=view.num_steps"
            )

    def _sample(self, batch_size: int) -> Any:
        """Check the batch's size first, since a sampler allocates indices before any read."""
        size = int(batch_size)
        if isinstance(self.sampler, SamplerWithoutReplacement):
            size = min(size, len(self))
        check_fits(
            size, self.storage._dataset._peak_bytes, "Lower batch_size, or select fewer columns"
        )
        return super()._sample(batch_size)


class _StepStorage(Storage):  # type: ignore[misc]
    """A TorchRL storage whose row i is the i-th step of a view's episodes, laid end to end."""

    _is_full = False  # A full storage is a ring, and TorchRL's slices would wrap around it.

    def __init__(self, view: View) -> None:
        self._dataset = self._step_dataset(view)
        self._lazy_columns = _LazyColumns(self)
        self._last_read: tuple[Any, Any] | None = None
        super().__init__(len(self._dataset))

    @staticmethod
    def _step_dataset(view: View) -> SliceDataset:
        schema = view.schema if isinstance(view, View) else {}
        return SliceDataset(view, 1, next=[name for name in schema if schema[name].final])

    def __len__(self) -> int:
        return len(self._dataset)

    @property
    def _len_along_dim0(self) -> int:
        return len(self)

    def get(self, index: Any) -> Any:
        is_from_sampler = isinstance(index, tuple)
        [index] = index if is_from_sampler else [index]
        if isinstance(index, slice) and index == slice(None):
            return self._lazy_columns
        rows = np.arange(*index.indices(len(self))) if isinstance(index, slice) else as_array(index)
        rows = np.flatnonzero(rows) if rows.dtype == bool else rows
        # TorchRL's SliceSampler reads each batch for its flags, and the buffer then reads it again
        # with the same tensor. Equal indices would not do: the user may have changed that batch.
        latest, self._last_read = self._last_read, None
        if latest is not None and latest[0] is index:
            return latest[1]
        batch = _read_tensordict(self._dataset, rows)
        self._last_read = (index, batch) if is_from_sampler else None
        return batch

    def contains(self, item: Any) -> Any:
        return (item >= 0) & (item < len(self))

    def state_dict(self) -> dict[str, Any]:
        return {}  # The store is its own checkpoint.

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        pass

    def dumps(self, path: Any) -> None:
        pass

    def loads(self, path: Any) -> None:
        pass

    def set(self, *_: Any, **__: Any) -> NoReturn:
        raise NotAllowedError("this buffer only reads: write with trajstore.torchrl.Recorder")

    _empty = set


class _LazyColumns(Mapping[Any, Any]):
    """`storage[:]`, for which TorchRL's samplers ask at every draw. Keys are read on demand."""

    def __init__(self, storage: _StepStorage) -> None:
        self._storage = storage
        self._cache: dict[str, Any] = {}

    @cached_property
    def _example(self) -> Any:
        return self._storage.get(slice(0, 1))

    def __getitem__(self, key: Any) -> Any:
        self._example[key]  # Raises the KeyError that TorchRL expects.
        path = key if isinstance(key, str) else "/".join(key)
        if path not in self._cache:
            [selection] = self._storage._dataset._snapshot.selections
            view, own = View(selection), path.removeprefix("next/")
            wanted = [
                n for n in view.schema if is_under(n, own) or is_under(n, path) or n in _FLAGS
            ]
            dataset = _StepStorage._step_dataset(view.select(*wanted or [_narrowest_column(view)]))
            bounds = pairwise([*range(0, len(dataset), _BLOCK_STEPS), len(dataset)])
            self._cache[path] = torch.cat(
                [_read_tensordict(dataset, np.arange(a, b))[key] for a, b in bounds]
            )
        return self._cache[path]

    def __iter__(self) -> Iterator[str]:
        yield from self._example.keys()

    def __len__(self) -> int:
        return len(self._example.keys())


def _narrowest_column(view: View) -> str:
    return min(view.schema, key=lambda name: view.schema[name]._row_bytes)


def _read_tensordict(dataset: SliceDataset, rows: Array) -> Any:
    """The steps `rows` in TorchRL's layout, as a TensorDict with the shape of `rows`."""
    count = rows.size
    batch = flatten(dataset._batch_at(integers("the index", rows.ravel())))
    leaves = {
        name: x[:, 0] if isinstance(x, torch.Tensor) else NonTensorStack(*(row[0] for row in x))
        for name, x in batch.items()
        if not name.startswith("_")
    }
    for name in (*_OUTCOMES, "done"):
        if isinstance(leaves.get(name), torch.Tensor):
            outcome = leaves.pop(name)
            leaves[f"next/{name}"] = outcome[:, None] if outcome.ndim == 1 else outcome
    # Even an episode that was cut off must end with `done`, or a slice could run on into the next.
    done = is_last = (batch["_start"] == batch["_length"] - 1)[:, None]
    # `done` alone may be a time limit, so only `truncated` beside it shows which ends are terminal.
    if "next/done" in leaves and "next/truncated" in leaves:
        is_truncated = leaves["next/truncated"].bool()
        leaves.setdefault("next/terminated", leaves["next/done"].bool() & ~is_truncated)
    for name in _FLAGS:
        flag = leaves.setdefault(f"next/{name}", is_last.new_zeros(count, 1))
        done = done | flag.bool()
        leaves[name] = torch.zeros_like(flag)
    leaves |= {"next/done": done, _TRAJECTORY: batch["_episode"]}
    leaves.setdefault("episode", batch["_episode"].clone())
    steps = TensorDict(nest(leaves), [count])
    if not rows.ndim:
        return steps[0]
    return steps if rows.ndim == 1 else steps.reshape(rows.shape)


class Recorder:
    """Writes the `[*envs, T]` batches of a TorchRL collector, or rollouts, to a store.

        with Recorder(store) as recorder:
            for batch in collector:
                recorder.extend(batch)

    An episode that continues in the next batch is stored as one episode. If the collector resets an
    environment before it is done, that episode is stored as incomplete.

    Collect with `split_trajs=False`. A padded batch is accepted only if each row is a whole
    trajectory.

    Args:
        store: The store to write to, open to append.
        flush_seconds: How long a step may wait before its commit begins. With None, time alone
            begins no commit.
    """

    def __init__(self, store: Store, flush_seconds: float | None = 5) -> None:
        if not isinstance(store, Store):
            raise ArgumentTypeError(f"expected a store from trajstore.open, not {store!r}")
        self._store, self._flush_seconds = store, flush_seconds
        self._writer: Writer | None = None
        self._running: Array | int = -1
        """TorchRL's number for the episode that is running in each environment, or -1."""

    def extend(self, batch: Any) -> None:
        """Add the steps of a batch.

        Args:
            batch: A TensorDict of shape `[*envs, T]` that has the key `("next", "done")`.
        """
        leaves = flatten(batch)
        if "next/done" not in leaves or not getattr(batch, "ndim", 0):
            raise ArgumentError("expected a TensorDict of steps with the key ('next', 'done')")
        if "collector/mask" in leaves:
            leaves = flatten(batch := _remove_padding(batch))
        shape = tuple(batch.shape)
        if self._writer is None:
            self._writer = self._store.writer(
                shape[:-1] or None, self._flush_seconds, autoreset="same_step"
            )
        if shape[:-1] != self._writer._shape:
            raise ArgumentError(
                f"the batches have {self._writer._shape} environments, not {shape[:-1]}"
            )
        done = as_array(leaves["next/done"].reshape(*shape, -1).any(-1))

        # A collector may reset an environment that is not done. Only `traj_ids` shows that.
        numbers = as_array(leaves.get(_TRAJECTORY, np.zeros(shape, np.int64))).reshape(shape)
        after = np.where(done, -1, numbers)
        before = np.concatenate(
            [np.broadcast_to(self._running, shape[:-1])[..., None], after[..., :-1]], -1
        )
        is_reset = (before >= 0) & (before != numbers)
        cuts = np.flatnonzero(is_reset.reshape(-1, shape[-1]).any(0)).tolist()
        for start, stop in pairwise(sorted({0, *cuts, shape[-1]})):
            if start in cuts:
                self._writer.reset(is_reset[..., start])
            part = (..., slice(start, stop))
            steps, following = _to_writer_steps(
                flatten(batch[part]) if cuts else leaves, len(shape)
            )
            self._writer.extend(steps, done=done[part], next=following)
            self._running = after[..., stop - 1]

    def flush(self) -> None:
        """Return once every step so far is durable and can be sampled."""
        if self._writer is not None:
            self._writer.flush()

    def close(self) -> None:
        """Flush. Episodes that are still running stay incomplete."""
        if self._writer is not None:
            self._writer.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _remove_padding(batch: Any) -> Any:
    """The real steps of a batch whose rows are padded trajectories, laid end to end."""
    mask = batch["collector", "mask"].reshape(batch.shape)
    done = batch["next", "done"].reshape(*batch.shape, -1).any(-1)
    if not (done & mask).any(-1).all():
        raise ArgumentError(
            "a padded batch must hold whole trajectories, since its rows are not environments: "
            "collect with split_trajs=False"
        )
    return batch[mask]


def _to_writer_steps(leaves: dict[str, Any], axes: int) -> tuple[dict[str, Any], dict[str, Any]]:
    """A batch in TorchRL's layout, as the `block` and `next` of `Writer.extend`."""
    skipped = (*_OUTCOMES, "done", "next", "collector")
    steps = {name: x for name, x in leaves.items() if name.partition("/")[0] not in skipped}
    following = {}
    for path, value in leaves.items():
        if (name := path.removeprefix("next/")) in (path, "done"):
            continue
        if name in _OUTCOMES:
            steps[name] = value.squeeze(-1) if value.ndim == axes + 1 else value
        elif name in steps:
            following[name] = value
        else:
            steps[path] = value
    return steps, following
