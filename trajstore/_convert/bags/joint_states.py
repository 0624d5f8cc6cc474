"""Joint states, whose joints may come in any order and in several messages."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from trajstore._arrays import Array, Ints
from trajstore._columns.schema import Column
from trajstore._columns.values import StoredValues
from trajstore._convert.bags.messages import Decoded
from trajstore._convert.bags.topics import ColumnConverter, ColumnValues, Topic, rows_by_value
from trajstore._display import format_names

QUANTITIES = ("position", "velocity", "effort")
_LATE_NS = 10**9


class JointStates(Topic):
    """Each quantity is a vector of the joints that all recordings have from start to end.

    Any other joint has columns of its own, so that the vector is not absent for want of it.
    """

    def __init__(self, name: str, type_name: str) -> None:
        super().__init__(name, type_name)
        # By quantity, joint and file: the time of the first value.
        self._firsts: dict[str, dict[str, dict[int, int]]] = {x: {} for x in QUANTITIES}
        self._sets: dict[str, set[frozenset[str]]] = defaultdict(set)

    def learn(self, decoded: Decoded, times: Ints, file: int) -> None:
        stamps = decoded.stamps()
        stamps = times if stamps is None else stamps
        for quantity, joints, rows, _ in sorted(_reports(decoded), key=lambda x: x[2][0]):
            self._sets[quantity].add(frozenset(joints))
            keys = tuple(f"{joint}/{quantity}" for joint in joints)
            self.reports.add(keys, file, times[rows], stamps[rows])
            first = int(times[rows].min())
            for joint in joints:
                firsts = self._firsts[quantity].setdefault(joint, {})
                firsts[file] = min(first, firsts.get(file, first))

    def decide(self, recordings: Sequence[Sequence[int]], keeps_stamps: bool) -> None:
        apart: dict[str, None] = {}
        for quantity, joints in self._firsts.items():
            seen, late = set[str](), set[str]()
            for files in recordings:
                times = {
                    x: [joints[x][file] for file in files if file in joints[x]] for x in joints
                }
                firsts = {joint: min(each) for joint, each in times.items() if each}
                if firsts:
                    limit = min(firsts.values()) + _LATE_NS
                    seen |= firsts.keys()
                    late |= {joint for joint in joints if firsts.get(joint, limit + 1) > limit}
            irregular = late | self._stopping(quantity, seen - late)
            if common := [joint for joint in joints if joint in seen - irregular]:
                self.columns[quantity] = Column("tensor", "float64", (len(common),))
                self.element_names[quantity] = common
            for joint in (joint for joint in joints if joint in seen & irregular):
                self.columns[f"{joint}/{quantity}"] = Column("tensor", "float64")
                apart[joint] = None
        common = self.element_names.get("position", [])
        if any(0 < len(each & set(common)) < len(common) for each in self._sets["position"]):
            self.notes.append(
                f"{self.name} has its joints in several messages. A sample has the latest value of "
                "each joint, and the first sample comes once each has been reported."
            )
        if apart:
            self.notes.append(
                f"The joints {format_names(apart)} of {self.name} have columns of their own, since "
                "a recording lacks them, has them only after its first second, or loses them."
            )

    def _stopping(self, quantity: str, joints: set[str]) -> set[str]:
        """The `joints` that stop reporting while another of them goes on."""
        keys = {f"{joint}/{quantity}": joint for joint in joints}
        sensors = [sensor for sensor in self.sensors if keys.keys() & sensor.keys]
        stopping = [x for x in sensors if any(x.stops_during(y) for y in sensors if y is not x)]
        return {keys[key] for sensor in stopping for key in sensor.keys if key in keys}

    def max_ages(self) -> dict[str, float]:
        ages = super().max_ages()
        for quantity, joints in self.element_names.items():
            ages[quantity] = min(ages[f"{joint}/{quantity}"] for joint in joints)
        return ages

    def column_values(self, decoded: Decoded) -> Iterator[ColumnValues]:
        for quantity, joints, rows, values in _reports(decoded):
            places = {joint: at for at, joint in enumerate(self.element_names.get(quantity, ()))}
            given = [at for at, joint in enumerate(joints) if joint in places]
            if given:
                wanted = [places[joints[at]] for at in given]
                # For each message: the values, and then a 1 for each joint that it has.
                marked = np.zeros((len(rows), 2, len(places)))
                marked[:, 0, wanted], marked[:, 1, wanted] = values[:, given], 1
                yield ColumnValues(quantity, rows, marked)
            for at, joint in enumerate(joints):
                if (key := f"{joint}/{quantity}") in self.columns:
                    yield ColumnValues(key, rows, values[:, at].astype(np.float64))

    def converter(self, key: str, name: str) -> ColumnConverter:
        return (_LatestOfEach if key in QUANTITIES else ColumnConverter)(name, self.columns[key])


def _reports(decoded: Decoded) -> Iterator[tuple[str, Sequence[str], Ints, Array]]:
    """A quantity, some joints, the rows of the messages that have those, and their values."""
    for group in decoded.groups:
        names = group.fields["name"]
        by_joints = rows_by_value(*names.T) if names.shape[1] else {}
        for quantity in QUANTITIES:
            values = group.fields.get(quantity)
            if values is None or not values.size:
                continue
            if values.shape != names.shape:
                why = f"their {quantity} is not taken, as it does not have a value for each name"
                decoded.partly_unusable |= dict.fromkeys(group.rows.tolist(), why)
                continue
            for joints, rows in by_joints.items():
                if len(set(joints)) < len(joints):
                    why = "they name a joint twice"
                    decoded.unusable |= dict.fromkeys(group.rows[rows].tolist(), why)
                else:
                    yield quantity, joints, group.rows[rows], values[rows]


class _LatestOfEach(ColumnConverter):
    """Gives each sample the latest value of the joints that its message lacks."""

    def __init__(self, name: str, column: Column) -> None:
        super().__init__(name, column)
        self._latest = np.zeros((1, 2, *column.shape))

    def __call__(self, times: Ints, values: Array) -> tuple[Ints, StoredValues]:
        marked = np.concatenate([self._latest, values[: len(times)]])
        sources = np.where(marked[:, 1], np.arange(len(marked))[:, None], 0)
        filled = np.take_along_axis(marked, np.maximum.accumulate(sources)[:, None], axis=0)
        self._latest = filled[-1:].copy()
        is_whole = filled[1:, 1].all(axis=1)
        return times[is_whole], StoredValues(self.column, filled[1:, 0][is_whole])
