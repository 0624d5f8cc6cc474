"""`ReplayBuffer`: a writer and a sampler in one, for a learner that steps its own environments."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NoReturn, Self
from uuid import uuid4

import numpy as np

from trajstore._arrays import Floats, Ints, integer, integers
from trajstore._columns.signals import Seconds
from trajstore._format.fetching import MissingSegmentError
from trajstore._system import THREADS
from trajstore._train.batch import BatchLayout, Leaves, check_fits
from trajstore._train.datasets import SliceDataset, apply_transform
from trajstore._train.mixture import BufferMember
from trajstore._train.n_step import NStep
from trajstore._train.plain_data import from_plain, to_plain
from trajstore._train.priorities import check_exponent
from trajstore._train.replay_contents import ReplayContents
from trajstore._train.replay_index import NONE, ReplayIndex
from trajstore._train.replay_priorities import KeyMasses, Priorities
from trajstore._train.scratch import Scratch
from trajstore._train.shuffling import generator_for
from trajstore._train.slices import StoreColumns
from trajstore._write.reset_rows import Autoreset
from trajstore._write.writer import Writer, env_shape
from trajstore.errors import (
    ArgumentError,
    ArgumentTypeError,
    MissingEpisodeError,
    OutOfRangeError,
    SchemaError,
)
from trajstore.store import Store

_COMMITS_AT_CAPACITY = 16  # This bounds the steps that wait in memory, and that a kill loses.

_ChooseKeys = Callable[[ReplayIndex], tuple[Ints, Floats | None]]
"""Gives the keys of a batch, and their weights if it has any."""


class ReplayBuffer(BufferMember):
    """Takes steps as a `Writer` does, and gives batches as a `SliceDataset` does.

    The buffer holds the newest steps, up to the store's capacity, and starts with those that the
    store has. A step can be drawn as soon as it is added. Commits run in the background, and change
    no draw. In a batch, `_key`, int64 `[B]`, names each slice for `update`, `read` and `write`.

    The buffer's index takes memory for every step. If all columns are tensors of at most 4 kB a
    step in total, and the capacity fits the store's `cache_bytes`, the values stay in memory too.

    Args:
        store: Open to append. Its capacity is the buffer's.
        length, next, offsets, pad, stride, n_step, transform: As for `SliceDataset`. A running
            episode ends at its newest step, so the newest n-step returns cover fewer steps.
        across_episodes: Let slices continue into the same environment's next episodes. `_is_first`,
            `[B, length]`, marks each episode's first step, or the oldest that is not evicted. Steps
            that the buffer found in its store continue into the store's next episode, which may be
            of another environment.
        priorities: A `Priorities`, to draw by the priorities that `update` sets.
        scratch: Names and initial values of extra arrays for each step, such as a recurrent state.
            Batches include them, and `write` sets them. They are kept in a temporary file that may
            exceed RAM, so set `TMPDIR` if your temporary folder is small or in RAM. They go back to
            their initial values after `load_state_dict`, or a Ctrl-C that interrupts the buffer.
        num_envs, flush_seconds, autoreset: As for `Store.writer`.
        seed: With the same seed and the same calls, the batches are the same.
        device, pin_memory: As for `SliceLoader`. In `trajstore.torch` only.
    """

    _dataset_type = SliceDataset

    def __init__(
        self,
        store: Store,
        length: int = 1,
        *,
        next: str | Iterable[str] = (),
        offsets: Mapping[str, Iterable[int] | Seconds] | None = None,
        pad: tuple[int, int] = (0, 0),
        stride: int = 1,
        n_step: NStep | None = None,
        across_episodes: bool = False,
        priorities: Priorities | None = None,
        scratch: Mapping[str, Any] | None = None,
        transform: Callable[[dict[str, Any]], Any] | None = None,
        num_envs: int | Sequence[int] | None = None,
        flush_seconds: float | None = 5,
        autoreset: Autoreset = None,
        seed: int = 0,
        device: Any = None,
        pin_memory: bool | None = None,
    ) -> None:
        self._transfer = self._dataset_type._framework.transfer(device, pin_memory)
        if not isinstance(store, Store):
            raise ArgumentTypeError(
                f"expected a store from trajstore.open(path, 'a'), not {store!r}"
            )
        if not isinstance(priorities, Priorities | None):
            raise ArgumentTypeError(f"priorities must be like Priorities(0.6, 0.4): {priorities!r}")
        # The dataset only checks the arguments, and makes the layouts.
        options: dict[str, Any] = {"next": next, "offsets": offsets, "pad": pad, "stride": stride}
        options |= {"n_step": n_step, "across_episodes": across_episodes, "transform": transform}
        self._dataset = self._dataset_type(store.refresh().filter(ids=[]), length, **options)
        self._is_plain = not (offsets or any(pad) or n_step or across_episodes)
        self._store, self._priorities = store, priorities
        self._scratch = None if scratch is None else Scratch(scratch)
        self._shape = env_shape(num_envs)
        self._new_writer = partial(store._writer, num_envs, flush_seconds, autoreset)
        # A buffer that is opened again does not repeat the draws of its first run.
        self._generator = generator_for(integer("seed", seed) % 2**128, store.num_steps)
        self._masses = None if priorities is None else KeyMasses(priorities)
        self._tag_prefix = _new_tag_prefix()
        self._layout: tuple[Any, Any, BatchLayout] | None = None
        """The latest layout, after the store's state and the writer's columns that it fits."""
        self._contents, self._writer = self._open(first_key=0)
        len(self)  # The store's steps get their keys now.

    def _open(self, first_key: int) -> tuple[ReplayContents, Writer]:
        source, window = self._dataset._source, self._dataset._window
        if self._scratch:
            self._scratch.check_apart_from(source.log.state.schema)
            self._scratch.clear()  # New contents number their steps anew.
        contents = ReplayContents(source, window, math.prod(self._shape), first_key)
        most_rows = max(1, (source.log.state.capacity or math.inf) / _COMMITS_AT_CAPACITY)
        return contents, self._new_writer(contents.plan_commit, most_rows)

    def _intact_contents(self) -> ReplayContents:
        """The contents. If Ctrl-C struck while they changed, they are made again from the store."""
        torn = self._contents
        with torn.lock:
            if not torn.is_torn:
                return torn
        was_closed = self._writer._flusher.is_closed
        self._writer.close()
        self._contents, self._writer = self._open(torn.index.next_key)
        if was_closed:
            self._writer.close()
        return self._contents

    def add(
        self,
        step: Mapping[str, Any],
        *,
        done: Any = None,
        next: Mapping[str, Any] | None = None,
        valid: Any = None,
    ) -> None:
        """Add one step of each environment.

        Adding is fastest when each value is a NumPy array or scalar of its column's dtype.

        Args:
            step, done, next, valid: As for `Writer.add`.
        """
        self._writer.add(step, done=done, next=next, valid=valid)

    def extend(
        self,
        block: Mapping[str, Any],
        *,
        done: Any = None,
        next: Mapping[str, Any] | None = None,
        valid: Any = None,
        time_axis: int | None = None,
    ) -> None:
        """Add several steps of each environment.

        Args:
            block, done, next, valid, time_axis: As for `Writer.extend`.
        """
        self._writer.extend(block, done=done, next=next, valid=valid, time_axis=time_axis)

    def reset(self, where: Any = None, attrs: Any = None) -> None:
        """Begin new episodes.

        Args:
            where, attrs: As for `Writer.reset`.
        """
        self._writer.reset(where, attrs)

    def flush(self) -> None:
        """Return once every step so far is durable."""
        self._writer.flush()

    def close(self) -> None:
        """Flush, and take no more steps. The buffer can still be sampled."""
        self._writer.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __len__(self) -> int:
        """The number of slices."""
        contents = self._intact_contents()
        with contents.lock:
            contents.catch_up(self._writer._flusher)
            return contents.index.num_slices

    def __repr__(self) -> str:
        return f"<ReplayBuffer: {len(self):,} slices of length {self._dataset._window.length}>"

    def __reduce__(self) -> NoReturn:
        raise ArgumentTypeError("a ReplayBuffer cannot be pickled: save its state_dict()")

    def __bool__(self) -> bool:
        return True  # Otherwise `if buffer:` would be false for an empty buffer.

    def sample(self, batch_size: int) -> Any:
        """A batch of random slices: all equally likely, or by their priorities.

        Args:
            batch_size: The number of slices. They may repeat.
        """
        is_valid = type(batch_size) is int and batch_size > 0  # Much faster than `integer`.
        size = batch_size if is_valid else integer("batch_size", batch_size, least=1)
        return self._batch(partial(self._random_keys, size))

    def _random_keys(self, size: int, index: ReplayIndex) -> tuple[Ints, Floats | None]:
        if not index.num_slices:
            raise ArgumentError(
                f"there is no slice of length {index.window.length} yet: add more steps, until "
                "len(buffer) is above 0"
            )
        scratch_bytes = self._scratch.step_bytes * index.window.length if self._scratch else 0
        check_fits(size, self._current_layout().peak_bytes + scratch_bytes)
        if self._masses:
            return self._masses.draw(index, self._generator, size)
        return index.random_keys(self._generator, size), None

    def read(self, keys: Any, *, ahead: Any = 0) -> Any:
        """The batch of some slices, without `_weight`.

        Args:
            keys: A batch's `_key`, `[B]`. An evicted slice raises `OutOfRangeError`.
            ahead: A number of steps, or `[B]`. Read the slices that start that many steps later in
                the same episodes, as for hindsight goals. A missing one raises `OutOfRangeError`.
        """
        wanted = integers("keys", keys).copy()
        steps = integers("ahead", ahead if np.ndim(ahead) else [ahead])
        if len(steps) not in (1, len(wanted)):
            raise ArgumentError(f"got {len(wanted)} keys, but {len(steps)} numbers in ahead")

        def checked_keys(index: ReplayIndex) -> tuple[Ints, None]:
            _check_were_keys(index, wanted)
            for key in wanted[~index.has(wanted)][:1]:
                raise OutOfRangeError(f"the slice with the key {key} was evicted or deleted")
            found = index.keys_ahead(wanted, steps) if steps.any() else wanted
            for row in np.flatnonzero(found == NONE)[:1]:
                raise OutOfRangeError(
                    f"no slice starts {steps[row % len(steps)]} steps after that of the key "
                    f"{wanted[row]}, in its episode"
                )
            return found, None

        return self._batch(checked_keys)

    def _batch(self, choose_keys: _ChooseKeys) -> Any:
        layout, leaves = self._read_leaves(choose_keys)
        batch = apply_transform(self._dataset._transform, layout.to_batch(leaves))
        return self._transfer.receive(self._transfer.send(batch))

    def _mixture_part(self, size: int, is_probe: bool) -> dict[str, Any]:
        def oldest_key(index: ReplayIndex) -> tuple[Ints, None]:
            return index.live_keys()[:1], None

        layout, leaves = self._read_leaves(
            oldest_key if is_probe else partial(self._random_keys, size)
        )
        return layout.to_batch(leaves)

    def _read_leaves(self, choose_keys: _ChooseKeys) -> tuple[BatchLayout, Leaves]:
        """Read a batch. If another handle has meanwhile deleted its steps, choose again."""
        contents, flusher = self._intact_contents(), self._writer._flusher
        index, values = contents.index, contents.values
        empty = self._transfer.empty if self._dataset._needs_no_finish else np.empty
        with contents.lock:
            contents.catch_up(flusher)
            while True:
                keys, weights = choose_keys(index)
                layout, draw, state = self._current_layout(), index.draw(keys), values.state
                try:
                    if self._is_plain and values.keeps_all:
                        leaves = values.read_plain(draw, layout.schema, layout._next, empty)
                    else:
                        leaves = layout.read(values, draw, empty, THREADS)
                    break
                except (MissingSegmentError, MissingEpisodeError):
                    contents.catch_up(flusher)
                    if values.state is state:
                        raise
            leaves["_episode"], leaves["_key"] = index.episodes.public_id.take(draw.episodes), keys
            if weights is not None:
                leaves["_weight"] = weights.astype(np.float32)
            if self._scratch:
                leaves |= self._scratch.read(index.step_numbers(keys))
            return layout, leaves

    def _current_layout(self) -> BatchLayout:
        state, ours = self._contents.values.state, self._contents.own_schema
        if self._layout and self._layout[0] is state and self._layout[1] is ours:
            return self._layout[2]
        stored = state.schema or ours
        is_changed = any(
            x != ours[name] if name in ours and name in stored else not x.optional
            for name, x in {**ours, **stored}.items()  # Either may have gained optional columns.
        )
        if ours and is_changed and not self._writer._flusher.is_closed:
            raise SchemaError(
                "the store's columns were changed while the buffer was open: close a buffer "
                "before such an edit, and make a new one after it"
            )
        schema = stored if is_changed else {**stored, **ours}
        if self._scratch:
            self._scratch.check_apart_from(schema)
        layout = self._dataset._layout_for(StoreColumns(schema, state.read_keys))
        self._layout = state, ours, layout
        return layout

    def write(self, keys: Any, values: Mapping[str, Any]) -> None:
        """Set `scratch` at the steps of some slices. Padding and evicted slices are ignored.

        A value belongs to its step, so every slice that contains the step shows it. If one call has
        a step in several slices, the value at the highest position within its slice wins.

        Args:
            keys: A batch's `_key`, `[B]`.
            values: For some of the names in `scratch`, an array or a tensor on any device, of shape
                `[B, length, ...]`. Floats are rounded to the initial value's dtype, or to float32
                if that is bfloat16. A value that does not fit the dtype is refused.
        """
        if self._scratch is None:
            raise ArgumentError("write needs a buffer with scratch={name: initial_value}")
        wanted, contents = integers("keys", keys), self._intact_contents()
        with contents.lock:
            contents.catch_up(self._writer._flusher)
            index = contents.index
            _check_were_keys(index, wanted)
            numbers, is_live = np.full((len(wanted), index.window.length), -1), index.has(wanted)
            numbers[is_live] = index.step_numbers(wanted[is_live])
            self._scratch.write(numbers, values, index.capacity)

    # Priorities.

    def update(self, keys: Any, priorities: Any) -> None:
        """Set the priorities of slices. Those that were evicted since their draw are ignored.

        Args:
            keys: A batch's `_key`, `[B]`.
            priorities: `[B]` finite numbers of at least 0, such as the sizes of the TD errors. A
                slice of priority 0 is never drawn.
        """
        masses, wanted = self._key_masses("update"), integers("keys", keys)
        contents = self._intact_contents()
        with contents.lock:
            contents.catch_up(self._writer._flusher)
            _check_were_keys(contents.index, wanted)
            masses.update(contents.index, wanted, priorities)

    @property
    def beta(self) -> float:
        """With priorities, the exponent of `_weight`. Set it to anneal."""
        return self._key_masses("beta").beta

    @beta.setter
    def beta(self, beta: float) -> None:
        self._key_masses("beta").beta = check_exponent("beta", beta)

    def _key_masses(self, user: str) -> KeyMasses:
        if self._masses is None:
            raise ArgumentError(f"{user} needs a buffer with priorities=trajstore.Priorities()")
        return self._masses

    # Checkpoints.

    def state_dict(self, keep: int | None = None) -> dict[str, Any]:
        """A checkpoint of the keys, the priorities, the random generator and the running episodes.

        The steps stay in the store. This call flushes and tags the store, so they stay on disk even
        after they are evicted. `torch.load(weights_only=True)` can load the checkpoint.

        Args:
            keep: Keep only this many of the run's newest tags. Older checkpoints then cannot be
                loaded. A buffer that loads no state begins a new run. By default all tags stay.
        """
        kept = math.inf if keep is None else integer("keep", keep, least=1)
        contents, store = self._intact_contents(), self._store
        flusher = self._writer._flusher
        if not flusher.is_closed:
            self.flush()
        tag = f"{self._tag_prefix}{store.refresh()._selection.state.number}"
        store.tag(tag)
        with contents.lock:
            contents.catch_up(flusher)
            saved: dict[str, Any] = {"tag": tag, "tag_prefix": self._tag_prefix}
            saved["identity"] = self._identity()
            saved |= {"contents": contents.save(), "writer": flusher.save()}
            saved["generator"] = self._generator.bit_generator.state
            saved["masses"] = self._masses and self._masses.save()
            state: dict[str, Any] = to_plain(saved)
        tags = [name for name in store.tags if name.startswith(self._tag_prefix)]
        for name in sorted(tags, key=store.tags.__getitem__)[: int(max(len(tags) - kept, 0))]:
            store.untag(name)
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Put the store and the buffer back as they were at `state_dict`. Later steps are dropped.

        The buffer then draws, evicts and continues its episodes as the unbroken run did. If your
        environments start new episodes, call `reset`.

        Args:
            state: Of a buffer on the same store, with the same arguments.
        """
        if not isinstance(state, Mapping) or not {"identity", "contents"} <= state.keys():
            raise ArgumentError("this is not the state_dict() of a ReplayBuffer")
        saved, store = from_plain(state), self._store
        for name, ours in self._identity().items():
            if (theirs := saved["identity"][name]) != ours:
                raise ArgumentError(f"the state is for {name} {theirs}, but this buffer has {ours}")
        if saved["tag"] not in store.refresh().tags:
            raise ArgumentError(
                f"the steps of this state are gone: the store has lost the tag {saved['tag']!r}, "
                "as by state_dict(keep=...) or untag"
            )
        if not self._writer._flusher.is_closed:
            self.reset()  # No version can be restored under running episodes.
            self.flush()
        store.restore(saved["tag"])
        self._writer.close()
        contents, writer = self._open(first_key=0)
        contents.load(saved["contents"], store._selection.state)
        writer._flusher.load(saved["writer"])
        self._contents, self._writer, self._tag_prefix = contents, writer, saved["tag_prefix"]
        self._generator.bit_generator.state = saved["generator"]
        if self._masses:
            self._masses.load(saved["masses"])

    def _identity(self) -> dict[str, Any]:
        """What a buffer must have in common with the one whose state it loads."""
        dataset = self._dataset
        return {
            "the store": dataset._source.log.state.store,
            "slices": str(dataset._window),
            "next": str(sorted(set(dataset._next))),
            "offsets": str(dict(sorted(dataset._offsets.items()))),
            "n_step": str(dataset._n_step),
            "num_envs": str(self._shape),
            "alpha": self._priorities and self._priorities.alpha,
        }


def _new_tag_prefix() -> str:
    return f"replay-{uuid4().hex[:8]}-"


def state_for_copy(state: Mapping[str, Any], copy: Store) -> dict[str, Any]:
    """A buffer's `state_dict`, for a `copy` of the version that it tagged. This tags the copy."""
    prefix, newest = _new_tag_prefix(), copy._selection.state
    copy.tag(tag := f"{prefix}{newest.number}")
    identity = state["identity"] | {"the store": newest.store}
    return {**state, "tag": tag, "tag_prefix": prefix, "identity": identity}


def _check_were_keys(index: ReplayIndex, keys: Ints) -> None:
    if len(keys) and keys.view(np.uint64).max() >= index.next_key:  # So negative ones are huge.
        key = keys[(keys < 0) | (keys >= index.next_key)][0]
        advice = "leave out a Mixture's rows of datasets" if key == -1 else "give a batch's '_key'"
        raise OutOfRangeError(f"no slice has ever had the key {key}: {advice}")
