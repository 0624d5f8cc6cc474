"""How the messages of a topic become columns: the interface, and the rule for most messages.

An array of numbers is a tensor, or a list if its length varies. An array of messages adds an axis
to each of their fields, or is JSON if inner arrays differ in length. A time or a duration is int64
nanoseconds. A message without fields is `True`.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from trajstore._arrays import Array, Ints
from trajstore._columns.schema import Column, ancestors, is_under
from trajstore._columns.values import StoredValues
from trajstore._convert import convention
from trajstore._convert.bags.messages import AXES, Alike, Decoded, boxed
from trajstore._convert.bags.sensors import Reports, Sensor

_TIME_FIELDS = ("header/stamp", "header/seq")
_FRAME_ID = "header/frame_id"


class ColumnValues(NamedTuple):
    """The values that some messages have for one column."""

    key: str
    """The column's path under its topic. It is empty if the topic is that column."""
    rows: Ints
    values: Array


class ColumnConverter:
    """Turns the values of one column into the stored form, in the order of one recording."""

    lookahead = 0
    """How many later values it may need."""
    keeps_file_order = False
    """Whether the values come in the order of the file, whatever their times."""

    def __init__(self, name: str, column: Column) -> None:
        self.name, self.column = name, column

    def __call__(self, times: Ints, values: Array) -> tuple[Ints, StoredValues]:
        """The samples at `times`. `values` has one for each, and then any later ones."""
        values = values[: len(times)]
        if self.column.kind == "tensor":
            return times, StoredValues(self.column, values)
        return times, convention.as_column(self.name, self.column, values)

    def sizes(self, values: Array) -> Array:
        """Roughly the bytes that each value takes once it is converted."""
        if values.dtype != object:
            return np.full(len(values), values[:1].nbytes)
        return np.array([getattr(value, "nbytes", 0) + 64 for value in values])


class Topic:
    """A topic of all the recordings. It `learn`s from every message, and then `decide`s.

    This class makes a column of each field. Subclasses know more about some types of message.
    """

    is_camera = False
    has_sensor_per_column = False

    def __init__(self, name: str, type_name: str) -> None:
        self.name, self.type = name, type_name
        self.columns: dict[str, Column] = {}
        self.element_names: dict[str, list[str]] = {}
        self.notes: list[str] = []
        """Sentences for the plan."""
        self.frame_ids: set[str] = set()
        self.reports = Reports()
        self.sensors: list[Sensor] = []
        """The sensors in the `reports`, while the plan is made. Most topics have none."""
        self._forms: dict[str, set[tuple[str, tuple[int, ...]]]] = defaultdict(set)
        self._vectors: set[str] = set()

    def takes(self, type_name: str) -> bool:
        """Whether that is the topic's type, as ROS 1 or ROS 2 spells it."""
        return type_name.replace("/msg/", "/") == self.type.replace("/msg/", "/")

    def learn(self, decoded: Decoded, times: Ints, file: int) -> Collection[int] | None:
        """Learn from messages, and add those that cannot be used to `decoded.unusable`.

        Returns the rows at which a recording can begin, unless it can at any.
        """
        self._vectors |= decoded.vectors
        for group in decoded.groups:
            for key, rows, values in self._split(group):
                if self.has_sensor_per_column:
                    self.reports.add((key,), file, times[rows], times[rows])
                self._forms[key].add((_element_type(values), values.shape[1:]))
                if key == _FRAME_ID and values.dtype == object and len(self.frame_ids) < 2:
                    self.frame_ids.update(map(str, set(values.flat)))
        return None

    def decide(self, recordings: Sequence[Sequence[int]], keeps_stamps: bool) -> None:
        """Choose the `columns`. `recordings` has the numbers of the files of each."""
        dropped = {*_TIME_FIELDS[keeps_stamps:], *[_FRAME_ID] * (len(self.frame_ids) == 1)}
        if self._forms.keys() <= dropped:
            dropped = set()
        for key, forms in self._forms.items():
            # In Protobuf and JSON, an empty array of messages does not show their fields.
            if any(shape == (0,) for x in ancestors(key) for _, shape in self._forms.get(x, ())):
                forms.add(("float64", (0,)))
            if key not in dropped and (column := _column_for(forms)):
                self.columns[key] = column
                if key in self._vectors and column.kind == "tensor" and len(column.shape) == 1:
                    self.element_names[key] = list(AXES[: column.shape[0]])

    def check_gaps(self, count: int) -> None:
        """Raise if the gaps between its messages may spoil the others unnoticed."""

    def max_ages(self) -> dict[str, float]:
        """By column, the seconds after which it is absent, if it comes from the `sensors`."""
        return {key: sensor.max_age for sensor in self.sensors for key in sensor.keys}

    def column_values(self, decoded: Decoded) -> Iterator[ColumnValues]:
        """The values of messages for the `columns`."""
        for group in decoded.groups:
            for key, rows, values in self._for_columns(group):
                column = self.columns[key]
                if column.kind == "tensor":
                    yield ColumnValues(key, rows, values.astype(column.dtype))
                elif column.kind == "list":
                    lists = values if values.size else np.empty((len(rows), 0))
                    yield ColumnValues(key, rows, boxed(list(lists.astype(column.dtype))))
                else:
                    yield ColumnValues(key, rows, boxed(values.tolist()))

    def converter(self, key: str, name: str) -> ColumnConverter:
        return ColumnConverter(name, self.columns[key])

    def _for_columns(self, group: Alike) -> Iterator[ColumnValues]:
        for found in self._split(group):
            if found.key in self.columns:
                yield found
            elif found.values.shape[1:] == (0,):
                under = (key for key in self.columns if is_under(key, found.key))
                yield from (found._replace(key=key) for key in under)

    def _split(self, group: Alike) -> Iterator[ColumnValues]:
        for path, values in group.fields.items():
            yield ColumnValues(path, group.rows, values)
        if not group.fields:  # The message says only that something happened.
            yield ColumnValues("", group.rows, np.ones(len(group.rows), bool))


def _element_type(values: Array) -> str:
    if values.dtype != object:
        return values.dtype.name
    return "text" if set(map(type, values.flat)) <= {str} else "json"


def _column_for(forms: set[tuple[str, tuple[int, ...]]]) -> Column | None:
    """The column for values of these types and shapes. None if all are empty."""
    filled = {form for form in forms if 0 not in form[1]}
    if not filled:
        return None
    types, shapes = {form[0] for form in filled}, {form[1] for form in forms}
    if types == {"text"} and shapes == {()}:
        return Column("text")
    if types & {"text", "json"} or ("bool" in types and len(types) > 1):
        return Column("json")
    dtype = np.result_type(*types).name
    if len(shapes) == 1:
        return Column("tensor", dtype, shapes.pop())
    items = {shape[1:] for _, shape in filled}
    is_list = len(items) == 1 and all(
        shape and (0 not in shape or not shape[0]) for shape in shapes
    )
    return Column("list", dtype, items.pop()) if is_list else Column("json")


class Transforms(Topic):
    """tf's messages. Each transform is `parent/child/translation` and `parent/child/rotation`."""

    FIELDS = ("transforms/header/frame_id", "transforms/child_frame_id")

    def __init__(self, name: str, type_name: str) -> None:
        super().__init__(name, type_name)
        self.has_sensor_per_column = not name.endswith("_static")

    def _split(self, group: Alike) -> Iterator[ColumnValues]:
        parents, children = (group.fields[path] for path in self.FIELDS)
        for slot in range(parents.shape[1]):
            for (parent, child), rows in rows_by_value(parents[:, slot], children[:, slot]).items():
                for part in ("translation", "rotation"):
                    key = f"{parent.strip('/')}/{child.strip('/')}/{part}"
                    self._vectors.add(key)
                    values = group.fields[f"transforms/transform/{part}"][rows, slot]
                    yield ColumnValues(key, group.rows[rows], values)


def rows_by_value(*columns: Array) -> dict[tuple[Any, ...], Array]:
    """The rows at which each combination of the columns' values occurs."""
    if all((column == column[0]).all() for column in columns):
        return {tuple(column[0] for column in columns): np.arange(len(columns[0]))}
    found = defaultdict(list)
    for row, values in enumerate(zip(*columns, strict=True)):
        found[values].append(row)
    return {values: np.array(rows) for values, rows in found.items()}
