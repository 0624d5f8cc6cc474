"""Which chunks a read needs, and how threads share them. Pure arithmetic, with no loop."""

from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from trajstore._arrays import Ints, run_lengths, run_starts

_CHUNK_BITS = 32  # More than an array has rows.


class Addresses:
    """The rows that a read wants, in order. All columns share one, and what it has computed.

    A row is given as (segment id, row), where a negative row, `~slot`, is the final value of the
    piece with that slot. It is held as (array, row): 2 * segment id, plus 1 for final values.
    """

    def __init__(self, segment: Ints, row: Ints) -> None:
        self.array, self.row = 2 * segment, row
        if len(row) and row.min() < 0:
            is_final = row < 0
            self.array, self.row = self.array + is_final, np.where(is_final, ~row, row)

    @classmethod
    def interleaved(cls, addresses: list[tuple[Ints, Ints]]) -> Self:
        """The first row of each of the K (segment, row) `addresses`, then the second, and so on."""
        segment, row = np.empty((2, *addresses[0][1].shape, len(addresses)), np.int64)
        for k, where in enumerate(addresses):
            segment[..., k], row[..., k] = where
        return cls(segment.ravel(), row.ravel())

    @cached_property
    def runs(self) -> Ints:
        """Where each run begins. In a run, each row repeats or follows the one before."""
        begins = np.ones(len(self.row), dtype=bool)
        begins[1:] = (self.row[1:] - self.row[:-1]).view(np.uint64) > 1  # Also if negative.
        begins[1:] |= self.array[1:] != self.array[:-1]
        return begins.nonzero()[0]

    @cached_property
    def arrays(self) -> tuple[list[int], Ints]:
        """The distinct arrays, and which of them each run is in."""
        keys, which = np.unique(self.array[self.runs], return_inverse=True)
        return keys.tolist(), which


def end_to_end(addresses: list[tuple[Ints, Ints]]) -> tuple[Ints, Ints]:
    """The segments `[N]` and rows `[N]` of several (segment, row) `addresses`, in turn."""
    segment = np.concatenate([np.broadcast_to(x, row.shape).ravel() for x, row in addresses])
    return segment, np.concatenate([row.ravel() for _, row in addresses])


class ReadPlan(NamedTuple):
    """Each task decodes some spans of chunks into one buffer, and fills a range of wanted rows."""

    spans: list[list[int]]
    """For each span: its array's number, first chunk and end. No chunk is in a task twice."""
    place: Ints
    """For each wanted row, where it stands among the decoded rows of its task."""
    tasks: list[list[int]]
    """The first wanted row and first span of each task, and then where the last one ends."""


def plan(wanted: Addresses, chunk_rows: Ints, task_rows: int) -> ReadPlan:
    """Plan tasks of about `task_rows` decoded rows. `chunk_rows` has each array's chunk length."""
    row, runs, which = wanted.row, wanted.runs, wanted.arrays[1]
    lengths = run_lengths(runs, len(row))
    if lengths.max() > task_rows:  # Long runs are cut, so that tasks can share them.
        cut = np.union1d(runs, np.arange(0, len(row), task_rows))
        runs, which = cut, which[runs.searchsorted(cut, "right") - 1]
        lengths = run_lengths(runs, len(row))

    # For each run: its chunks from `first` to `end`, and its task.
    size = chunk_rows[which]
    first, end = row[runs] // size, row[runs + lengths - 1] // size + 1
    decoded = (end - first) * size
    task = (decoded.cumsum() - decoded) // task_rows

    # Runs whose chunks overlap or touch merge into a span. Each (task, array) has its own origin on
    # one number line, so a single sort serves all. A span's `leader` is its first run.
    origin = (task * len(chunk_rows) + which) << _CHUNK_BITS
    order = (origin + first).argsort()
    starts, reach = (origin + first)[order], np.maximum.accumulate((origin + end)[order])
    begins = np.ones(len(runs), dtype=bool)
    np.greater(starts[1:], reach[:-1], out=begins[1:])
    heads = begins.nonzero()[0]
    leader = order[heads]
    chunks = reach[heads + run_lengths(heads, len(runs)) - 1] - starts[heads]

    # A span's `base` is its first row in its task's buffer. A run's `shift` leads from a row of its
    # array to that row in the buffer.
    task_spans = run_starts(task[leader])
    rows = chunks * size[leader]
    bases = rows.cumsum() - rows
    bases -= bases[task_spans].repeat(run_lengths(task_spans, len(heads)))
    shifts = np.empty_like(runs)
    shifts[order] = (bases - first[leader] * size[leader])[begins.cumsum() - 1]

    spans = np.array([which[leader], first[leader], first[leader] + chunks]).T.tolist()
    tasks = np.array([runs[run_starts(task)], task_spans]).T.tolist()
    return ReadPlan(spans, row + shifts.repeat(lengths), [*tasks, [len(row), len(heads)]])
