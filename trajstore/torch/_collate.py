"""Lets a plain `DataLoader` take a batch that was gathered whole.

`DataLoader` wants a list of samples to stack. It gets a sequence that only poses as one, and a hook
in `default_collate` hands over the batch behind it. A custom `collate_fn` sees real samples.

The hook is an entry in `default_collate_fn_map`. The docs of `default_collate` offer that registry,
though its module is private, so tests/train/test_collate.py pins what we assume of it.
"""

from collections import UserList
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NoReturn

import torch
from torch.utils.data._utils.collate import collate, default_collate_fn_map

from trajstore._arrays import Ints
from trajstore._columns.schema import flatten, nest
from trajstore._train import ragged
from trajstore.episode import Episode
from trajstore.errors import ArgumentError
from trajstore.torch._containers import has_fields, map_fields
from trajstore.torch._framework import TORCH


class Sample(dict[str, Any]):
    """One slice: a batch without its first axis."""

    listed: Sequence[str] = ()
    """The attributes that a batch has as lists, whatever their values are."""


class EpisodeSample(Sample):
    """One episode, without padding. It knows how to be joined with others."""

    is_packed: bool
    timed: list[str]
    """The paths of the leaves that have a row for each step."""


class WholeBatch(dict[str, Any]):
    """Lets `default_collate` tell that it is about to stack batches, not slices."""


class Samples(UserList[Any]):
    """The slices of a batch, as a list that is made only if it is used."""

    def __init__(self, batch: Any, size: int) -> None:
        self.batch, self._size = batch, size
        self._first: list[Any] = []

    @cached_property
    def data(self) -> list[Any]:  # type: ignore[override]
        return self._first + [self._sample(i) for i in range(len(self._first), self._size)]

    @property
    def is_untouched(self) -> bool:
        """`default_collate` takes one look at the first sample. More means that they may differ."""
        return "data" not in vars(self)

    def __getitem__(self, index: Any) -> Any:
        if index == 0 and self._size and self.is_untouched and not self._first:
            self._first = [self._sample(0)]
            return self._first[0]
        return self.data[index]

    def _sample(self, index: int) -> Any:
        sample = self._part(self.batch, index)
        return self._marked(Sample(sample)) if type(sample) is dict else sample

    def _marked(self, sample: Sample) -> Sample:
        if isinstance(attrs := self.batch.get("_attrs"), dict):
            sample.listed = [key for key, leaf in flatten(attrs).items() if isinstance(leaf, list)]
        return sample

    def _part(self, value: Any, index: int) -> Any:
        if isinstance(value, Mapping) and not hasattr(value, "shape"):
            return {key: self._part(item, index) for key, item in value.items()}
        if isinstance(value, tuple):
            parts = [self._part(item, index) for item in value]
            return type(value)(*parts) if hasattr(value, "_fields") else tuple(parts)
        if not isinstance(value, torch.Tensor) and has_fields(value):
            return map_fields(lambda _, item: self._part(item, index), value)
        # A transform may have added something that is not per slice.
        rows = (len(value),) if isinstance(value, list) else tuple(getattr(value, "shape", ())[:1])
        return value[index] if rows == (self._size,) else value


class EpisodeSamples(Samples):
    """The same for a batch of whole episodes, which is a dict."""

    def __init__(self, batch: dict[str, Any], lengths: Ints, is_packed: bool) -> None:
        super().__init__(batch, len(lengths))
        self._lengths, self._is_packed = lengths, is_packed

    def _sample(self, index: int) -> Sample:
        lengths, leaves, timed = self._lengths, flatten(self.batch), []
        first, length = int(lengths[:index].sum()), int(lengths[index])
        shape = (lengths.sum(),) if self._is_packed else (self._size, lengths.max())
        leaves.pop("_offsets", None)
        for path, leaf in leaves.items():
            if ragged.may_have_steps(path) and ragged.leading_shape(leaf)[: len(shape)] == shape:
                timed.append(path)
                is_packed = self._is_packed
                leaves[path] = leaf[first : first + length] if is_packed else leaf[index][:length]
            else:
                leaves[path] = self._part(leaf, index)
        sample = EpisodeSample(nest(leaves))
        sample.is_packed, sample.timed = self._is_packed, timed
        return self._marked(sample)


def _joined_episodes(samples: Sequence[EpisodeSample]) -> dict[str, Any]:
    """Padded or packed, as if they had been read together."""
    parts, batch = [flatten(_without_attrs(sample)) for sample in samples], {}
    for path in parts[0]:
        values = [part[path] for part in parts]
        if not all(path in sample.timed for sample in samples):
            batch[path] = _stacked(values)
        elif samples[0].is_packed:
            batch[path] = TORCH.joined_leaf(values)
            batch["_offsets"] = torch.tensor([0, *map(len, values)]).cumsum(0)
        else:
            longest = max(map(len, values))
            rows = [[value] if isinstance(value, list) else value[None] for value in values]
            padded = [ragged.padded_leaf(path, row, longest, TORCH) for row in rows]
            batch[path] = TORCH.joined_leaf(padded)
    return nest(batch)


def _collate(samples: Sequence[Any], **_: Any) -> Any:
    if isinstance(samples, Samples) and samples.is_untouched:
        return samples.batch
    first = samples[0]
    if isinstance(first, EpisodeSample):
        batch = _joined_episodes(samples)
    else:
        batch = _stacked([_without_attrs(sample) for sample in samples])
    if "_attrs" in first:
        attrs = [flatten(sample["_attrs"], whole=first.listed) for sample in samples]
        columns = {key: [one[key] for one in attrs] for key in attrs[0]}
        batch["_attrs"] = nest(
            {key: rows if key in first.listed else _stacked(rows) for key, rows in columns.items()}
        )
    return batch


def _without_attrs(sample: Sample) -> dict[str, Any]:
    return {key: value for key, value in sample.items() if key != "_attrs"}


def _stacked(values: Sequence[Any]) -> Any:
    """As `default_collate`, which would transpose lists of text and refuse None."""
    if isinstance(values[0], dict):
        return {key: _stacked([value[key] for value in values]) for key in values[0]}
    if isinstance(values[0], list | None):
        return list(values)
    return collate(list(values), collate_fn_map=default_collate_fn_map)


def _refuse(*_: Any, **__: Any) -> NoReturn:
    raise ArgumentError(
        "a SliceStream gives whole batches: use DataLoader(dataset, batch_size=None)"
    )


def _collate_stored(episodes: Sequence[Episode], **_: Any) -> Any:
    """What `DataLoader(view)` gives. torch can stack only episodes of one length."""
    if len({episode.length for episode in episodes}) > 1:
        raise ArgumentError(
            "these episodes differ in length, so they cannot be stacked: give the DataLoader a "
            "trajstore.torch.EpisodeDataset(view), which pads or packs them"
        )
    others = {kind: fn for kind, fn in default_collate_fn_map.items() if kind is not Episode}
    return collate(episodes, collate_fn_map=others)


default_collate_fn_map[Sample] = _collate
default_collate_fn_map[EpisodeSample] = _collate
default_collate_fn_map[Episode] = _collate_stored
default_collate_fn_map[WholeBatch] = _refuse
