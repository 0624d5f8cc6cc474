"""The samples of signals on their way through a step writer.

Samples come with any step, sooner or later than their time. So `add` only copies them and checks
their order, and the writer's thread shares them out among the steps when it commits those.
"""

import logging
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from trajstore._arrays import Array, Ints
from trajstore._columns import sparse
from trajstore._columns.kinds import about_column, kind_of
from trajstore._columns.schema import Schema
from trajstore._columns.signals import CLOCK_COLUMN, Aligner, check_near, check_rising
from trajstore._columns.sparse import SampleRun
from trajstore._write.continuity import Columns
from trajstore._write.packing import SegmentRows

LastTimes = Mapping[tuple[int, str], tuple[int, Any]]
"""By environment and column: the number of an episode, and the latest time given in it."""

logger = logging.getLogger("trajstore")


class Arrival(NamedTuple):
    """The samples of one signal that one call has brought for one episode."""

    episode: int
    name: str
    samples: SampleRun


def episode_runs(episode: Ints) -> Iterator[tuple[int, int, list[int]]]:
    """For the numbers `[E, T]`: each episode's environment, number and steps. -1 is left out."""
    for env, numbers in enumerate(episode.tolist()):
        kept = (step for step, number in enumerate(numbers) if number >= 0)
        for number, steps in groupby(kept, numbers.__getitem__):
            yield env, number, list(steps)


def copy_arrivals(
    schema: Schema, steps: Columns, numbers: Ints, episode: Ints, before: LastTimes
) -> tuple[list[Arrival], LastTimes]:
    """A copy of the samples in `steps`, `[E, T]`. Raises if any times run backwards.

    `numbers` has the episode of every row, and `episode` has -1 instead where a row is skipped.
    """
    last_times, arrivals = dict(before), []
    clock = str(schema[CLOCK_COLUMN].dtype)

    def check(env: int, number: int, name: str, times: Any, what: str) -> None:
        last_number, last_time = last_times.get((env, name), (-1, None))
        with about_column(name):
            check_rising(times, clock, what, last_time if last_number == number else None)
        last_times[env, name] = number, times[-1]

    for env, number, rows in episode_runs(episode):
        check(env, number, CLOCK_COLUMN, steps[CLOCK_COLUMN][env, rows], "step")
    names = [name for name, column in schema.items() if column.clock]
    for env, number, rows in episode_runs(numbers):
        for name in names:
            if samples := sparse.given_samples(steps[name][env, rows]):
                check(env, number, name, samples.times, "sample")
                if episode[env, rows[0]] >= 0 and samples.times is not None:
                    with about_column(name):
                        check_near(schema[name], samples.times, steps[CLOCK_COLUMN][env, rows[0]])
                samples.values = kind_of(schema[name]).copy_pixels(samples.values)
                arrivals.append(Arrival(number, name, samples))
    return arrivals, last_times


@dataclass(frozen=True)
class Alignment:
    """The aligners of a writer's episodes. It is immutable, so a commit can be tried again."""

    _aligners: Mapping[tuple[int, str], Aligner] = field(default_factory=dict)
    """By the episode's number and the column."""

    @classmethod
    def resumed(
        cls, schema: Schema, numbers: list[int], last_steps: Columns, envs: int
    ) -> tuple["Alignment", LastTimes]:
        """For episodes that go on after a checkpoint, from the last stored step of each, `[N]`."""
        aligners, last_times = {}, {}
        for row, number in enumerate(numbers):
            time = last_steps[CLOCK_COLUMN][row, None]
            last_times[number % envs, CLOCK_COLUMN] = number, time[0]
            for name in last_steps.keys() - {CLOCK_COLUMN}:
                samples = sparse.pack(last_steps[name][row, None]).samples
                aligner = Aligner(name, schema[name]).with_run(samples)
                _, aligners[number, name] = aligner.take(time, ends=True)
                if samples is not None and samples.times is not None:
                    last_times[number % envs, name] = number, samples.times[-1]
        return cls(aligners), last_times

    def with_arrivals(
        self, schema: Schema, arrivals: Sequence[Arrival], configs: Mapping[str, Any] | None = None
    ) -> "Alignment":
        """With more samples. With `configs`, frames are encoded now, once for all their steps."""
        runs: dict[tuple[int, str], list[SampleRun]] = {}
        for number, name, samples in arrivals:
            runs.setdefault((number, name), []).append(samples)
        aligners = dict(self._aligners)
        for (number, name), parts in runs.items():
            samples = sparse.join(parts)
            if configs is not None:
                kind = kind_of(schema[name])
                samples.values = kind.encode_frames(samples.values, configs.get(name))
            aligner = aligners.get((number, name)) or Aligner(name, schema[name])
            aligners[number, name] = aligner.with_run(samples)
        return Alignment(aligners)

    def of_pieces(
        self, schema: Schema, rows: SegmentRows, continued: Container[int]
    ) -> tuple[SegmentRows, "Alignment"]:
        """`rows` with the signals. The episodes `continued` are sure to get further steps."""
        aligners, steps, finals = dict(self._aligners), dict(rows.steps), dict(rows.finals)
        times = np.split(np.concatenate(steps[CLOCK_COLUMN]), rows.length.cumsum()[:-1])
        for name, column in schema.items():
            if not column.clock:
                continue
            parts, final_parts = [], []
            for piece, number in enumerate(rows.episode.tolist()):
                aligner = aligners.get((number, name)) or Aligner(name, column)
                cells, aligner = aligner.take(times[piece], ends=number not in continued)
                aligners[number, name] = aligner
                parts.append(cells)
                if column.final:
                    final_parts.append(aligner.peek(finals[CLOCK_COLUMN][0][piece, None]))
            steps[name] = parts
            if column.final:
                finals[name] = final_parts
        return rows._replace(steps=steps, finals=finals), Alignment(aligners)

    def of_block(
        self, schema: Schema, steps: Columns, following: Columns, episode: Ints
    ) -> tuple[Columns, Columns, "Alignment"]:
        """`steps` and `following`, `[E, T, ...]`, with the signals as far as they have come."""
        aligners = dict(self._aligners)
        names = [name for name, column in schema.items() if column.clock]
        cells: dict[str, Array] = {name: sparse.absent(episode.shape) for name in names}
        finals = {name: sparse.absent(episode.shape) for name in names if schema[name].final}
        for env, number, rows in episode_runs(episode):
            for name in names:
                aligner = aligners.get((number, name)) or Aligner(name, schema[name])
                if name in finals:
                    finals[name][env, rows] = aligner.peek(following[CLOCK_COLUMN][env, rows])
                times = steps[CLOCK_COLUMN][env, rows]
                cells[name][env, rows], aligners[number, name] = aligner.take(times, ends=False)
        return steps | cells, following | finals, Alignment(aligners)

    def since(self, current: Ints) -> "Alignment":
        """Without the episodes that came before each environment's `current` one."""
        items = self._aligners.items()
        return Alignment({key: x for key, x in items if key[0] >= current[key[0] % len(current)]})

    def warn_of_dropped_samples(self, kept: "Alignment") -> None:
        """Log the samples that are neither stored nor in `kept`."""
        for key, aligner in self._aligners.items():
            if key not in kept._aligners and (count := aligner.num_unstored):
                logger.warning(
                    "%d samples of %r came with skipped steps, and no step followed to keep them.",
                    count,
                    aligner.name,
                )
