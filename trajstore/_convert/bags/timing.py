"""Chooses which times to believe, and the times of the steps. It also measures each topic."""

import math
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from trajstore._arrays import Ints
from trajstore._convert.bags.recordings import Recording
from trajstore._convert.bags.sensors import SECOND, Sensor
from trajstore._convert.bags.topics import Topic
from trajstore._display import keyword
from trajstore.errors import ArgumentError

MAX_STEPS = 20_000_000
"""The most steps that a rate may give one recording."""

_GAP_PERIODS = 1.5
_MAX_GAP_SHARE = 0.2
_STEADY_SAMPLES = 10


class TopicTimes(NamedTuple):
    """The times of one topic's usable messages in one recording."""

    logged: Ints
    stamps: Ints | None
    skipped: int
    """How many come before the first keyframe."""

    def chosen(self, uses_headers: bool) -> Ints:
        """The times of the samples, in order."""
        times = self.stamps if uses_headers and self.stamps is not None else self.logged
        return np.sort(times)[self.skipped :]


def take_times(recording: Recording) -> dict[str, TopicTimes]:
    """By topic, the times in a recording. They are removed from its files, to free memory."""
    result = {}
    for path in dict.fromkeys(path for file in recording.files for path in file.times):
        each = [times for file in recording.files for times in file.times.pop(path, ())]
        skipped = 0
        for times in each:
            skipped += len(times.logged) if times.first is None else times.first
            if times.first is not None:
                break
        stamps = [times.stamps for times in each if times.stamps is not None]
        joined = np.concatenate(stamps) if len(stamps) == len(each) else None
        result[path] = TopicTimes(np.concatenate([x.logged for x in each]), joined, skipped)
    return result


def why_not_headers(times: Mapping[str, TopicTimes], topics: Mapping[str, Topic]) -> str | None:
    """Why a recording's header stamps cannot be its times, or None if they can."""
    lags = {}
    for path, (logged, stamps, _) in times.items():
        if stamps is None:
            continue
        name, ordered = topics[path].name, stamps[np.argsort(logged, kind="stable")]
        if not stamps.any():
            return f"the header stamps of {name} are zero"
        if (np.diff(ordered) < 0).any() or (len(ordered) > 1 and ordered[0] == ordered[-1]):
            return f"the header stamps of {name} do not rise"
        lags[name] = int((logged - stamps).min()), int((logged - stamps).max())
    if not lags:
        return None
    early, late = min(lags, key=lambda x: lags[x][0]), max(lags, key=lambda x: lags[x][1])
    least, most = lags[early][0], lags[late][1]
    if most - least > SECOND:
        whose = early if early == late else f"{early} and {late}"
        return f"the header stamps of {whose} differ by {_seconds(most - least)} in their lag"
    bare = [topics[path].name for path, x in times.items() if x.stamps is None]
    if bare and (distance := max(-least, most)) > SECOND:
        return f"header stamps are {_seconds(distance)} from the log's time, and {bare[0]} has none"
    return None


def _seconds(nanoseconds: int) -> str:
    return f"{nanoseconds / SECOND:,.1f} s"


def default_clock(recordings: Sequence[Mapping[str, Ints]], topics: Mapping[str, Topic]) -> str:
    """Of the topics that the most recordings have: the busiest camera, or the busiest of all."""

    def rank(path: str) -> tuple[int, bool, int]:
        counts = [len(times[path]) for times in recordings if path in times]
        return len(counts), topics[path].is_camera, sum(counts)

    return max(sorted({path for times in recordings for path in times}), key=rank)


def steps_at_rate(times: Mapping[str, Ints], rate: float, source: object) -> Ints:
    """Times at `rate` Hz from the first sample of a recording to the last."""
    start = min(int(each[0]) for each in times.values())
    duration = max(int(each[-1]) for each in times.values()) - start
    period = SECOND / Fraction(str(rate))
    if (count := math.floor((duration + 1) / period) + 1) > MAX_STEPS:
        raise ArgumentError(
            f"{source} spans {_seconds(duration)}, which is {count:,} steps at {rate} Hz, and the "
            f"limit is {MAX_STEPS:,}: give {keyword('clock')} a lower rate, or a topic"
        )
    numbers = np.arange(count)
    whole, rest = divmod(period, 1)
    steps: Ints = start + numbers * int(whole) + np.rint(numbers * float(rest)).astype(np.int64)
    return steps


def longest_silence(steps: Ints, times: Mapping[str, Ints]) -> float:
    """The most seconds of a recording that pass without a step."""
    first, last = min(x[0] for x in times.values()), max(x[-1] for x in times.values())
    return int(np.diff(steps, prepend=first, append=last).max()) / SECOND


def measure(recordings: Sequence[tuple[Ints, Ints]]) -> dict[str, Any]:
    """A topic's line in the plan, from the times of its samples and steps in each recording."""
    intervals = np.concatenate([np.diff(times) for times, _ in recordings])
    duration, age = int(intervals.sum()), 0
    for times, steps in recordings:
        reading = steps[steps >= times[0]]
        ages = reading - times[times.searchsorted(reading, "right") - 1]
        age = max(age, int(ages.max(initial=0)))
    period = _usual_interval(intervals) if duration else 0.0
    is_gap = intervals > _GAP_PERIODS * period
    measured: dict[str, Any] = {
        "messages": sum(len(times) for times, _ in recordings),
        "rate": round(SECOND / period, 3) if period else None,
        "gaps": int(is_gap.sum()),
        "longest_gap": int(intervals[is_gap].max(initial=0)) / SECOND,
        "greatest_age": age / SECOND,
        "max_age": None,
    }
    return measured


def measure_sensors(sensors: Sequence[Sensor], steps: Sequence[Ints]) -> dict[str, Any]:
    """For a topic that has several sensors, the worst figures of any."""
    lines = [
        measure([pair for pair in zip(sensor.times, steps, strict=True) if len(pair[0])])
        for sensor in sensors
    ]
    worst = {key: max(x[key] for x in lines) for key in ("gaps", "longest_gap", "greatest_age")}
    return worst | {"max_age": max(sensor.max_age for sensor in sensors)}


def is_sensor(topic: Topic, is_stamped: bool, measured: Mapping[str, Any]) -> bool:
    """Whether a whole topic is a sensor, which steps must not read once it has stopped.

    Any other topic may be a command or a latched message, which holds until the next one.
    """
    has_rate = measured["rate"] and measured["messages"] >= _STEADY_SAMPLES
    return topic.is_camera or bool(is_stamped and has_rate and is_steady(measured))


def is_steady(measured: Mapping[str, Any]) -> bool:
    """Whether few of a topic's messages follow a gap."""
    return bool(measured["gaps"] <= _MAX_GAP_SHARE * measured["messages"])


def _usual_interval(intervals: Ints) -> float:
    """The mean of the intervals that are no gaps. Their median would be off if they jitter."""
    usual = intervals[intervals <= _GAP_PERIODS * np.quantile(intervals, 0.75)]
    return float(usual.mean() or intervals.mean())
