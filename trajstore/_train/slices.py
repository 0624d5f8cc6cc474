"""Numbers the slices of a table of episodes, with memory for each episode and none for a slice."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from trajstore._arrays import Ints
from trajstore._format.table import Table

LONGEST_STRIDE = 1 << 62  # No episode is as long, so any longer one gives the same slices.


@dataclass(frozen=True)
class Window:
    """The shape of a slice, and how far it may stick out of its episode."""

    length: int
    before: int
    after: int
    stride: int

    def starts(self, episodes: Table) -> tuple[Ints, Ints]:
        """The first start in each episode, and the number of starts."""
        # Where the first steps were evicted there is no beginning to pad, so go on to the next
        # start of the same series: the slices that are left keep their addresses.
        following = -(-(episodes.start + self.before) // self.stride) * self.stride
        first = np.where(episodes.is_cut, following, episodes.start) - self.before
        last = episodes.stop - self.length + self.after * episodes.complete
        return first, np.maximum((last - first) // self.stride + 1, 0)


@dataclass(frozen=True)
class Whole(Window):
    """One slice for each episode: all its steps, or the first `length`."""

    before: int = 0
    after: int = 0
    stride: int = LONGEST_STRIDE
    is_packed: bool = False
    """Whether a batch has its episodes end to end."""

    def starts(self, episodes: Table) -> tuple[Ints, Ints]:
        return episodes.start, np.ones(len(episodes), np.int64)

    def lengths(self, starts: Ints, stops: Ints) -> Ints:
        """How many steps are read of episodes that run from `starts` to `stops`."""
        return (stops - starts).clip(max=self.length)


@dataclass(frozen=True, eq=False)
class Slices:
    """The slices of some episodes, ordered by (episode id, start)."""

    window: Window
    episodes: Table
    spans: Table
    """For each episode: its `first` start, and the `begin` and `end` of its slices' numbers.

    These count from an arbitrary origin, so that evicting the oldest episodes renumbers nothing.
    """

    @classmethod
    def of(cls, window: Window, episodes: Table, older: Self | None = None) -> Self:
        """Given the `older` slices of the same view, the cost is that of the episodes added."""
        start, stop = episodes.overlap(older.episodes) if older else (0, 0)
        first, count = window.starts(episodes.window(stop - start))
        end = count.cumsum() + (older.spans.end[stop - 1] if older and stop else 0)
        spans = Table(first=first, begin=end - count, end=end)
        if older and stop:
            spans = older.spans.window(start, stop).extended(spans)
        return cls(window, episodes, spans)

    @cached_property
    def count(self) -> int:
        return int(self.spans.end[-1] - self.spans.begin[0]) if len(self.spans) else 0

    @cached_property
    def nonempty(self) -> Ints:
        """The positions of the episodes that have a slice."""
        return np.flatnonzero(self.spans.end > self.spans.begin)

    def address(self, numbers: Ints) -> tuple[Ints, Ints]:
        """The position of the episode, and the start, of the slices with these `numbers`."""
        spans = self.spans
        numbers = numbers + spans.begin[0]
        order, at = numbers.argsort(), np.empty_like(numbers)  # Searching in order is much faster.
        at[order] = spans.end.searchsorted(numbers[order], "right")
        return at, spans.first[at] + (numbers - spans.begin[at]) * self.window.stride
