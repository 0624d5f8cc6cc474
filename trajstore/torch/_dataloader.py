"""Lets a plain `DataLoader` take a batch that was gathered whole.

`DataLoader` wants a list of samples to stack. It gets a sequence that makes its samples only on
demand, and a hook in `default_collate` returns the batch behind that sequence, whatever a transform
has made of it. A custom `collate_fn` sees real samples.

The hook is an entry in `default_collate_fn_map`. The docs of `default_collate` offer that registry,
though its module is private, so tests/train/test_collate.py pins what we assume of it.
"""

import sys
from collections import UserList
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NoReturn

import torch
from torch.utils.data import Dataset
from torch.utils.data._utils.collate import collate, default_collate_fn_map

from trajstore._arrays import Ints, integer, integers
from trajstore._columns.schema import flatten, nest
from trajstore._train.batch import join_episodes, take_episode
from trajstore._train.datasets import BatchDataset
from trajstore._train.slices import Request
from trajstore.episode import Episode
from trajstore.errors import ArgumentError, ArgumentTypeError
from trajstore.torch._tensors import TORCH, has_fields, map_fields


class Sample(dict[str, Any]):
    """One slice: a batch without its first axis."""

    list_attrs: Sequence[str] = ()
    """The attributes that a batch has as lists, whatever their values are."""


class EpisodeSample(Sample):
    """One episode, without padding, and what is needed to join it with others."""

    is_packed: bool
    step_paths: list[str]
    """The paths of the leaves that have a row for each step."""


class WholeBatch(dict[str, Any]):
    """A batch of a `SliceStream`. The type lets `default_collate` refuse to stack batches."""


class Samples(UserList[Any]):
    """The slices of a batch, as a list that is made only if it is used."""

    def __init__(self, batch: Any, size: int) -> None:
        self.batch, self._size = batch, size

    @cached_property
    def data(self) -> list[Any]:  # type: ignore[override]
        return [self._sample(index) for index in range(self._size)]

    @property
    def _is_split(self) -> bool:
        """Whether the samples were made. They may then have been changed, and are stacked anew."""
        return "data" in vars(self)

    def __len__(self) -> int:
        return len(self.data) if self._is_split else self._size

    def __getitem__(self, index: Any) -> Any:
        # torch chooses a hook by the type of the first sample, but a transform chooses that type.
        # So torch's `collate`, and no other caller, gets the sequence itself as the first sample.
        if not self._is_split and sys._getframe(1).f_code is collate.__code__:
            return self
        return self.data[index]

    def _sample(self, index: int) -> Any:
        if isinstance(self.batch, list):
            return [self._row(item, index) for item in self.batch]
        sample = self._row(self.batch, index)
        return self._mark_list_attrs(Sample(sample)) if type(sample) is dict else sample

    def _mark_list_attrs(self, sample: Sample) -> Sample:
        if isinstance(attrs := self.batch.get("_attrs"), dict):
            leaves = flatten(attrs).items()
            sample.list_attrs = [key for key, leaf in leaves if isinstance(leaf, list)]
        return sample

    def _row(self, value: Any, index: int) -> Any:
        """Row `index` of every array and list in `value`."""
        if isinstance(value, Mapping) and not hasattr(value, "shape"):
            return {key: self._row(item, index) for key, item in value.items()}
        if isinstance(value, tuple):
            parts = [self._row(item, index) for item in value]
            return type(value)(*parts) if hasattr(value, "_fields") else tuple(parts)
        if not isinstance(value, torch.Tensor) and has_fields(value):
            return map_fields(lambda _, item: self._row(item, index), value)
        if isinstance(value, list):
            is_group = len(value) != self._size or all(map(self._has_rows, value))
            return [self._row(item, index) for item in value] if is_group else value[index]
        if self._has_rows(value):
            return value[index]
        # A transform may have added a number or a vector that holds for all slices.
        if self._size > 1 and len(getattr(value, "shape", ())) > 1:
            raise ArgumentError(
                f"the transform returned a tensor of shape {tuple(value.shape)}, which cannot be "
                f"split into {self._size} samples for a collate_fn: put the batch's axis first, or "
                "do the collate_fn's work in the transform"
            )
        return value

    def _has_rows(self, value: Any) -> bool:
        """Whether `value` is an array with a row for each slice."""
        return tuple(getattr(value, "shape", ())[:1]) == (self._size,)


class EpisodeSamples(Samples):
    """The episodes of a batch, as a list that is made only if it is used."""

    def __init__(self, batch: Any, lengths: Ints, is_packed: bool) -> None:
        super().__init__(batch, len(lengths))
        self._lengths, self._is_packed = lengths, is_packed

    def _sample(self, index: int) -> Any:
        if type(self.batch) is not dict:
            if self._is_packed:
                raise ArgumentTypeError(
                    "to be split into samples, packed episodes need a transform that returns a dict"
                )
            return super()._sample(index)
        leaves = flatten(self.batch)
        leaves.pop("_offsets", None)
        steps = take_episode(leaves, self._lengths, index, self._is_packed)
        for path, leaf in leaves.items():
            leaves[path] = steps[path] if path in steps else self._row(leaf, index)
        sample = EpisodeSample(nest(leaves))
        sample.is_packed, sample.step_paths = self._is_packed, list(steps)
        return self._mark_list_attrs(sample)


class MapStyleDataset(BatchDataset, Dataset[Any]):
    """Adds the indexing that torch's `DataLoader` expects of a dataset."""

    _framework = TORCH

    def __getitem__(self, index: int | Request) -> Any:
        """One slice or episode, without a batch axis; or the batch for what a sampler yielded."""
        if isinstance(index, Request):
            return self._batch(index)
        return self._samples([integer("the index of a slice", index)])[0]

    def __getitems__(self, indices: Sequence[int]) -> Sequence[Any]:
        """The slices of one batch of a `DataLoader`, gathered together."""
        if isinstance(indices, Request) or (len(indices) and isinstance(indices[0], Request)):
            raise ArgumentError(
                "this sampler draws whole batches, so pass it as "
                "DataLoader(dataset, sampler=sampler, batch_size=None)"
            )
        if type(self).__getitem__ is not MapStyleDataset.__getitem__:  # A subclass overrides it.
            return [self[index] for index in indices]
        return self._samples(indices)

    def _samples(self, indices: Sequence[int]) -> Samples:
        self._follow_parent()
        population, batch = self._snapshot.population, self._batch_at(indices)
        if population.episode_window is None:
            return Samples(batch, len(indices))
        lengths = population.lengths(integers("indices", indices) % (population.count or 1))
        return EpisodeSamples(batch, lengths, population.episode_window.is_packed)


def _collate_episodes(samples: Sequence[EpisodeSample]) -> dict[str, Any]:
    """A padded or packed batch of `samples`, as if they had been read together."""
    parts = [flatten(_without_attrs(sample)) for sample in samples]
    batch: dict[str, Any] = {}
    for path in parts[0]:
        values = [part[path] for part in parts]
        if all(path in sample.step_paths for sample in samples):
            batch |= join_episodes(path, values, samples[0].is_packed, TORCH)
        else:
            batch[path] = _stack(values)
    return nest(batch)


def _collate(samples: Sequence[Any], **_: Any) -> Any:
    """The hook for `Sample`s, which stacks them into a batch."""
    first = samples[0]
    if isinstance(first, EpisodeSample):
        batch = _collate_episodes(samples)
    else:
        batch = _stack([_without_attrs(sample) for sample in samples])
    if "_attrs" in first:
        attrs = [flatten(sample["_attrs"], whole=first.list_attrs) for sample in samples]
        columns = {key: [one[key] for one in attrs] for key in attrs[0]}
        for key in columns.keys() - first.list_attrs:
            columns[key] = _stack(columns[key])
        batch["_attrs"] = nest(columns)
    return batch


def _without_attrs(sample: Sample) -> dict[str, Any]:
    return {key: value for key, value in sample.items() if key != "_attrs"}


def _stack(values: Sequence[Any]) -> Any:
    """As `default_collate`, but without transposing lists of text or refusing None."""
    if isinstance(values[0], dict):
        return {key: _stack([value[key] for value in values]) for key in values[0]}
    if isinstance(values[0], list | None):
        return list(values)
    with torch.device("cpu"):  # torch would put numbers and arrays on the default device.
        return collate(list(values), collate_fn_map=default_collate_fn_map)


def refuse_to_stack(*_: Any, **__: Any) -> NoReturn:
    raise ArgumentError(
        "a SliceStream gives whole batches: use DataLoader(dataset, batch_size=None)"
    )


def _collate_stored_episodes(episodes: Sequence[Episode], **_: Any) -> Any:
    """The hook for `DataLoader(view)`. torch can stack only episodes of one length."""
    if len({episode.length for episode in episodes}) > 1:
        raise ArgumentError(
            "these episodes differ in length, so they cannot be stacked: give the DataLoader a "
            "trajstore.torch.EpisodeDataset(view), which pads or packs them"
        )
    others = {kind: fn for kind, fn in default_collate_fn_map.items() if kind is not Episode}
    with torch.device("cpu"):
        return collate(episodes, collate_fn_map=others)


def _whole_batch(samples: Samples, **_: Any) -> Any:
    """The hook for `Samples` that were never split."""
    return samples.batch


default_collate_fn_map[Samples] = default_collate_fn_map[EpisodeSamples] = _whole_batch
default_collate_fn_map[Sample] = _collate
default_collate_fn_map[EpisodeSample] = _collate
default_collate_fn_map[Episode] = _collate_stored_episodes
default_collate_fn_map[WholeBatch] = refuse_to_stack
