"""Signals: samples with their own times, and which of them each step reads."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from decimal import Decimal
from itertools import islice
from typing import Any

import numpy as np

from trajstore._arrays import Array, Bools, as_array
from trajstore._columns import numeric, sparse
from trajstore._columns.cells import raw_bytes
from trajstore._columns.kinds import about_column
from trajstore._columns.schema import CLOCKS, TIME_DTYPES, Column, Schema
from trajstore._columns.sparse import SampleRun
from trajstore.errors import ArgumentError, ArgumentTypeError, SchemaError

CLOCK_COLUMN = "time"

_TICKS_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
_LONGEST = 2**63 - 1
_NOT_A_TIME = -(2**63)
_MAX_OFFSETS = 100_000
_MAX_OFFSET_SECONDS = 10**7
_YEAR = 365 * 86_400


@dataclass(frozen=True, eq=False)
class Signal:
    """Samples of a sensor that runs at its own rate, for a column that `signals` declares.

    Each step reads the latest sample at or before its `time`. Of samples with equal times, it reads
    the last. If `time` has a final value, the signal's final value is the sample at that time.

    Every sample is stored once, even one from before the first step or after the last. A trim keeps
    the samples from the one that the first remaining step reads, up to the last step's time.

    In a replay buffer, an uncommitted step reads only the samples that had come when it was added.

    Args:
        times: `[N]`, never falling, on the clock of the column `time`. Times that are over a year
            from the steps are refused.
        values: `[N, ...]`, in any form that a column takes, including a camera's frames.
    """

    times: Any
    values: Any


@dataclass(frozen=True, init=False)
class Seconds:
    """`offsets` by time: each reads the episode's latest sample at or before it, if there is one.

    A plain column's samples are its steps. `_present` is False where there is no sample, or only
    one that is too old. `_masks` is False where the time lies outside the episode.

    Under `next`, the times count from the following step. With a clock of floats, a time that
    misses a sample only by rounding reads that sample. The order "blocks" reads such columns anew
    for each batch, so from a bucket they are fast only once they are in the cache.

    Args:
        offsets: Up to 100,000 numbers of seconds, from the `time` of the slice's first step.
    """

    offsets: tuple[float, ...]

    def __init__(self, offsets: Iterable[float]) -> None:
        is_lazy = isinstance(offsets, Iterable) and not hasattr(offsets, "shape")
        given = as_array(islice(offsets, _MAX_OFFSETS + 1) if is_lazy else offsets)
        if given.ndim != 1 or given.dtype.kind not in "iuf":
            raise ArgumentTypeError(
                f"Seconds takes a flat list of numbers, not {given.dtype} of shape {given.shape}"
            )
        if not 0 < len(given) <= _MAX_OFFSETS:
            raise ArgumentError(f"Seconds takes 1 to {_MAX_OFFSETS:,} offsets")
        seconds = given.astype(str).astype(float)  # The float32 -0.002 means -0.002.
        if len(too_far := seconds[~(abs(seconds) <= _MAX_OFFSET_SECONDS)]):
            raise ArgumentError(
                f"Seconds takes offsets within {_MAX_OFFSET_SECONDS:,} seconds, not {too_far[0]}"
            )
        object.__setattr__(self, "offsets", tuple(seconds.tolist()))

    def __len__(self) -> int:
        return len(self.offsets)


def clock_of(schema: Schema, reason: str = "is a signal") -> str:
    """The dtype of the column `time`. Raises a ValueError unless signals can follow it."""
    column = schema.get(CLOCK_COLUMN)
    if column is None:
        raise ValueError(
            f"{reason}, so the steps need a column {CLOCK_COLUMN!r}: add or select it too"
        )
    if column.kind != "tensor" or column.shape or column.optional or column.dtype not in CLOCKS:
        raise ValueError(
            f"{reason}, so {CLOCK_COLUMN!r} must hold int64 nanoseconds, datetime64, "
            f"timedelta64 or float64 seconds at every step; not {column}"
        )
    return str(column.dtype)


def ticks(seconds: float, clock: str) -> float:
    """`seconds` in the unit of `clock`: the whole ticks at or before it, unless that is float64."""
    if clock == "float64":
        return seconds
    unit = np.datetime_data(np.dtype(clock))[0] if clock in TIME_DTYPES else "ns"
    # Decimal digits, since the float 0.003 is a little more or less than 3,000,000 ns.
    nanoseconds = round(Decimal(repr(float(seconds))) * 10**9)
    return max(-_LONGEST, min(nanoseconds * _TICKS_PER_SECOND[unit] // 10**9, _LONGEST))


def is_fresh(column: Column, times: Array, wanted: Array) -> Bools:
    """Whether samples of these `times` may still be read at the later times `wanted`."""
    if column.max_age is None:
        return np.ones(np.shape(wanted), bool)
    fresh: Bools = wanted - times <= ticks(column.max_age, str(column.clock))
    return fresh


def stored_times(times: Any, clock: str) -> Array:
    """A copy of a user's sample times as `SampleRun.times`. No time may change on the way."""
    numbers = numeric.as_numbers(times)
    if numbers is None or numbers.array.ndim != 1:
        raise ValueError("needs one time for each sample, as numbers or as NumPy's times")
    if not len(numbers.array):
        return np.empty(0, np.float64 if clock == "float64" else np.int64)
    given = "int64" if "int" in numbers.dtype else numbers.dtype.partition("[")[0]
    if given != clock.partition("[")[0]:
        raise ValueError(
            f"has times of {numbers.dtype}, but {CLOCK_COLUMN!r} holds {clock}: they must be on "
            "the same clock"
        )
    stored = numeric.cast(numbers, clock).copy()
    check_rising(stored, clock, "sample")
    return stored


def check_rising(times: Array, clock: str, what: str, before: Any = None) -> None:
    """Raise a ValueError unless `times`, which follow the time `before`, are known and in order."""
    is_known = np.isfinite(times) if clock == "float64" else times != _NOT_A_TIME
    if np.count_nonzero(is_known) < len(times):
        raise ValueError(f"has a {what} without a time")
    if before is not None and len(times) and times[0] < before:
        times = np.append(before, times)
    if len(falls := (times[1:] < times[:-1]).nonzero()[0]):
        earlier, later = times[falls[0] : falls[0] + 2].view(clock)
        raise ValueError(f"has times that run backwards: a {what} at {later} follows {earlier}")


def check_near(column: Column, times: Array, step_time: Any) -> None:
    """Raise a ValueError if samples are so far from a step that they must be on another clock.

    A value that is held for good may be of any age.
    """
    clock = str(column.clock)
    lead, year = float(times[0]) - float(step_time), ticks(_YEAR, clock)
    is_too_old = column.max_age is not None and float(step_time) - float(times[-1]) > year
    if lead > year or is_too_old:
        raise ValueError(
            f"has a sample at {times[0].view(clock)}, over a year from the step at "
            f"{step_time.view(clock)}: they must be on the same clock"
        )


def unaligned(samples: SampleRun) -> Array:
    """One cell, `[]`, that owns all the `samples` and reads none. An `Aligner` shares them out."""
    cell, count = sparse.absent(()), len(samples.values)
    if count:
        cell["samples"], cell["end"], cell["size"] = samples, count, raw_bytes(samples.values)
    return cell


@dataclass(frozen=True)
class Aligner:
    """Shares one signal's samples out among the steps of an episode that may come in parts.

    It is immutable: each call gives the aligner for what follows.
    """

    name: str
    column: Column
    _waiting: tuple[SampleRun, ...] = ()
    """The samples that no step owns yet."""
    _latest: tuple[SampleRun, int] | None = None
    """The last sample that a step owns."""
    _num_stored_early: int = 0
    """How many of `_waiting` were stored with an earlier step, in case the episode ended there."""
    _unread_latest: tuple[SampleRun, ...] = ()
    """The samples at `_latest`'s time, if no step has read them since they were too old."""
    _sample_time: Any = None
    _step_time: Any = None

    @property
    def num_unstored(self) -> int:
        """How many samples are in no cell that `take` has given."""
        return sum(len(samples.values) for samples in self._waiting) - self._num_stored_early

    def with_samples(self, cells: Array) -> "Aligner":
        """With the samples that `cells` own."""
        return self.with_run(sparse.given_samples(cells.ravel()))

    def with_run(self, samples: SampleRun | None) -> "Aligner":
        if samples is None or samples.times is None:
            return self
        with about_column(self.name):
            check_rising(samples.times, str(self.column.clock), "sample", self._sample_time)
        waiting, num_stored_early = self._waiting, self._num_stored_early
        if self._unread_latest and not waiting and samples.times[0] == self._sample_time:
            # `sparse.pack` drops unread samples whose time comes again, so store them again.
            waiting, num_stored_early = self._unread_latest, len(self._unread_latest[0].values)
        waiting = *waiting, samples
        return replace(
            self,
            _waiting=waiting,
            _num_stored_early=num_stored_early,
            _sample_time=samples.times[-1],
        )

    def peek(self, times: Array) -> Array:
        """Cells, `[N]`, that own nothing, and read what the next steps would at these `times`."""
        return sparse.without_own(self.take(times, ends=False)[0])

    def take(self, step_times: Array, *, ends: bool) -> tuple[Array, "Aligner"]:
        """The cells of the next steps, `[T]`.

        Samples from after the last of them wait for later steps. If the episode `ends` there, its
        last step owns them, though it never reads them. Should it go on after all, its later steps
        own them again, and `sparse.pack` keeps them once.
        """
        with about_column(CLOCK_COLUMN):
            check_rising(step_times, str(self.column.clock), "step", self._step_time)
        cells = self._holding(step_times)
        following = replace(self, _step_time=step_times[-1])
        if not self._waiting:
            return cells, following
        values = np.concatenate([samples.values for samples in self._waiting])
        times = np.concatenate([samples.times for samples in self._waiting])
        samples, end = SampleRun(values, times), times.searchsorted(step_times, "right")
        read, has_new = end - 1, end > 0
        read[~is_fresh(self.column, times[read], step_times)] = -1
        passed, owner = int(end[-1]), end.searchsorted(end[-1])
        end[-1] = len(times) if ends else max(passed, self._num_stored_early)
        owning = sparse.unpack(samples, np.stack([read, np.append(0, end[:-1]), end], axis=1))
        for field in ("present", "read_from", "read", "read_time"):
            owning[field][~has_new] = cells[field][~has_new]
        if passed:
            tied = samples[times.searchsorted(times[passed - 1]) : passed]
            stale = (tied,) if read[owner] < 0 else ()
            following = replace(following, _latest=(samples, passed - 1), _unread_latest=stale)
        waiting = (samples[passed:],) if passed < len(times) else ()
        return owning, replace(following, _waiting=waiting, _num_stored_early=int(end[-1]) - passed)

    def _holding(self, step_times: Array) -> Array:
        """Cells that own nothing, and read the last sample of earlier steps while it is fresh."""
        cells = sparse.absent(len(step_times))
        if self._latest is not None and (times := self._latest[0].times) is not None:
            cells["read_from"], cells["read"] = self._latest
            time = times[self._latest[1], None]
            cells["read_time"] = time.view(np.int64)
            cells["present"] = is_fresh(self.column, time, step_times)
        return cells


def align_episode(
    name: str, column: Column, cells: Array, step_times: Array, final_time: Array | None
) -> tuple[Array, Array]:
    """A whole episode's cells from those that own its samples, and the cell of its final value."""
    samples = sparse.given_samples(cells.ravel())
    if samples is not None and samples.times is not None:
        with about_column(name):
            check_near(column, samples.times, step_times[0])
    aligner = Aligner(name, column).with_run(samples)
    steps, _ = aligner.take(step_times, ends=True)
    if final_time is None:
        return steps, sparse.absent(())
    if final_time < step_times[-1]:
        raise SchemaError(f"the final {CLOCK_COLUMN!r} is earlier than that of the last step")
    return steps, aligner.peek(final_time[None]).reshape(())
