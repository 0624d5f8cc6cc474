"""Finds when a sensor's latest sample is too old to be read, and the sensors within one topic."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from trajstore._arrays import Ints

SECOND = 10**9

_LONG_QUANTILE = 0.9
_LONG_INTERVALS = 5
_LEAST_SECONDS = 0.25
_SECONDS_WITHOUT_INTERVAL = 1.0


def max_age_for(recordings: Sequence[Ints]) -> float:
    """The seconds after which a sensor is absent, from its sorted times in each recording."""
    intervals = np.concatenate([np.diff(times) for times in recordings])
    if not intervals.any():
        return _SECONDS_WITHOUT_INTERVAL
    long = np.quantile(intervals[intervals > 0], _LONG_QUANTILE, method="lower") / SECOND
    return float(f"{max(_LONG_INTERVALS * long, _LEAST_SECONDS):.2g}")


class Sensor(NamedTuple):
    """Joints or transforms that always come in the same messages."""

    keys: list[str]
    """Their paths under the topic, such as `elbow/position`."""
    times: list[Ints]
    """For each recording, in order."""
    max_age: float

    def stops_during(self, other: "Sensor") -> bool:
        """Whether `other` has a sample that is over `max_age` from any of this sensor's."""
        limit = self.max_age * SECOND
        for own, others in zip(self.times, other.times, strict=True):
            if len(own):
                before = own.searchsorted(others - int(limit))
                after = own.searchsorted(others + int(limit), "right")
                if ((before == after) & (before > 0)).any():
                    return True
        return False


class Reports:
    """When each joint or transform of a topic was reported."""

    def __init__(self) -> None:
        # By the keys that came together, and by file: times in the log, and header stamps.
        self._times: dict[tuple[str, ...], dict[int, list[tuple[Ints, Ints]]]] = {}

    def add(self, keys: tuple[str, ...], file: int, logged: Ints, stamps: Ints) -> None:
        self._times.setdefault(keys, {}).setdefault(file, []).append((logged, stamps))

    def take_sensors(self, recordings: Sequence[Sequence[int]], uses_headers: bool) -> list[Sensor]:
        """The sensors in the files of `recordings`. This clears the reports."""
        reported, self._times = self._times, {}
        key_sets_of = defaultdict(list)
        for keys in reported:
            for key in keys:
                key_sets_of[key].append(keys)
        together = defaultdict(list)
        for key, key_sets in key_sets_of.items():
            together[tuple(key_sets)].append(key)
        sensors = []
        for shared, members in together.items():
            times = []
            for files in recordings:
                pairs = [x for keys in shared for n in files for x in reported[keys].get(n, ())]
                chosen = [stamps if uses_headers else logged for logged, stamps in pairs]
                times.append(np.sort(np.concatenate([np.empty(0, np.int64), *chosen])))
            if any(map(len, times)):
                sensors.append(Sensor(members, times, max_age_for(times)))
        return sensors
