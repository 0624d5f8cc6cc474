"""A batch of steps as lanes, `[lanes, time, ...]`: one for each environment or trajectory."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from trajstore._arrays import Array, Bools, Ints
from trajstore._convert import flat


@dataclass(frozen=True)
class Lanes:
    """The first axis of the batch is a ring, of which `valid` rows from the `oldest` on count."""

    batch: tuple[int, ...]
    is_time_first: bool
    """Otherwise time is the last axis, and the ring is one of whole lanes."""
    valid: int
    oldest: int = 0
    has_wrapped: bool = False
    order: Ints | None = None
    """For a single lane in which several environments alternate: its steps, pulled apart."""

    @classmethod
    def of_batch(cls, batch: tuple[int, ...]) -> Self:
        return cls(batch, len(batch) == 1, batch[0])

    @classmethod
    def of_buffer(cls, batch: tuple[int, ...], length: int, writer: dict[str, Any]) -> Self:
        """TorchRL does not save a storage's `ndim`. But with 2, `length` counts steps, not rows."""
        rows, envs = batch[0], math.prod(batch[1:])
        cursor, written = writer.get("cursor", 0), writer.get("write_count", 0)
        if len(batch) > 1 and "cursor" not in writer and length < rows and not length % envs:
            raise ValueError("without writer/metadata.json, there is no telling which axis is time")
        counts_steps = length > rows or (written < rows and length == cursor * envs)
        is_time_first = len(batch) == 1 or counts_steps
        if not 0 <= (valid := length // envs if is_time_first else length) <= rows:
            raise ValueError(f"it declares {length} rows, and has room for {rows}")
        oldest = cursor % rows if valid == rows else 0
        return cls(batch, is_time_first, valid, oldest, bool(oldest) or written > rows)

    @property
    def shape(self) -> tuple[int, int]:
        if self.is_time_first:
            return math.prod(self.batch[1:]), self.valid
        return self.valid * math.prod(self.batch[1:-1]), self.batch[-1]

    def whole(self, array: Array) -> Array:
        """`[lanes, time, values]`."""
        times = np.arange(self.valid) if self.order is None else self.order
        rows = array[(times + self.oldest) % self.batch[0]]
        size = math.prod(array.shape[len(self.batch) :])
        if self.is_time_first:
            return rows.reshape(*self.shape[::-1], size).swapaxes(0, 1)
        return rows.reshape(*self.shape, size)

    def steps(self, array: Array, start: int, stop: int) -> Array:
        """A copy of some steps of one lane, counted through all lanes."""
        lane, first = divmod(start, self.shape[1])
        times = np.arange(first, first + stop - start)
        times = times if self.order is None else self.order[times]
        index: list[Any]
        if self.is_time_first:
            index = [times, *np.unravel_index(lane, self.batch[1:])]
        else:
            index = [*np.unravel_index(lane, (self.valid, *self.batch[1:-1])), times]
        return np.asarray(array[((index[0] + self.oldest) % self.batch[0], *index[1:])])

    def episodes(
        self, flags: list[Array], numbers: list[Array], mask: Array | None, limits: Sequence[int]
    ) -> tuple[Ints, Ints, Bools]:
        """The start, stop and completeness of each, from columns of the whole batch.

        An episode ends where one of the `flags` is set, or after one of the `limits` of steps. It
        is cut off where one of the `numbers` changes, at `mask`'s padding, and at its lane's end.
        """
        is_end, is_cut = (np.zeros(self.shape, dtype=bool) for _ in range(2))
        for column in map(self.whole, flags):
            is_end |= column.any(axis=2)
        for column in map(self.whole, numbers if mask is None else [*numbers, mask]):
            is_cut[:, :-1] |= (column[:, 1:] != column[:, :-1]).any(axis=2)
        if not flags:  # Then only an unnumbered stream of steps is known to be unfinished.
            is_end |= is_cut
            is_end[:, -1:] |= bool(numbers) or not self.is_time_first
        is_cut[:, -1:] = True
        stops, _ = flat.bounds((is_end | is_cut).ravel(), limits)
        starts = np.append(0, stops)[:-1]
        complete = is_end.ravel()[stops - 1] | np.isin(stops - starts, limits)
        kept = slice(None) if mask is None else self.whole(mask).any(axis=2).ravel()[starts]
        return starts[kept], stops[kept], complete[kept]
