"""Lets a plain `DataLoader` take a batch that was gathered whole.

`DataLoader` wants a list of samples to stack. It gets a sequence that only poses as one, and a hook
in `default_collate` hands over the batch behind it. A custom `collate_fn` sees real samples.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from torch.utils.data._utils.collate import collate, default_collate_fn_map


class Sample(dict[str, Any]):
    """One slice: a batch without its first axis."""


class Samples(Sequence[Any]):
    def __init__(self, batch: Any, size: int) -> None:
        self.batch = batch
        self._size = size

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[position] for position in range(self._size)[index]]
        sample = self._part(self.batch, range(self._size)[index])
        return Sample(sample) if type(sample) is dict else sample

    def _part(self, value: Any, index: int) -> Any:
        if isinstance(value, Mapping) and not hasattr(value, "shape"):
            return {key: self._part(item, index) for key, item in value.items()}
        if isinstance(value, tuple):
            return tuple(self._part(item, index) for item in value)
        # A transform may have added something that is not per slice.
        rows = (len(value),) if isinstance(value, list) else tuple(getattr(value, "shape", ())[:1])
        return value[index] if rows == (self._size,) else value


def _collate(samples: Sequence[Sample], **_: Any) -> Any:
    return samples.batch if isinstance(samples, Samples) else _stacked(samples)


def _stacked(values: Sequence[Any]) -> Any:
    """As `default_collate`, which would transpose lists of text and refuse None."""
    if isinstance(values[0], dict):
        return {key: _stacked([value[key] for value in values]) for key in values[0]}
    if isinstance(values[0], list | None):
        return list(values)
    return collate(list(values), collate_fn_map=default_collate_fn_map)


default_collate_fn_map[Sample] = _collate
