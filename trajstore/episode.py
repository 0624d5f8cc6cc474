"""One episode, as users give it and get it."""

from collections.abc import Container, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property, reduce
from operator import getitem
from types import MappingProxyType
from typing import Any

import numpy as np

from trajstore import _display
from trajstore._arrays import Bools, integer
from trajstore._columns.absence import Origin, to_stored_form, with_origin
from trajstore._columns.kinds import kind_of
from trajstore._columns.schema import (
    Column,
    Schema,
    ancestors,
    as_mapping,
    expand,
    flatten,
    is_under,
    nest,
)
from trajstore._columns.signals import CLOCK_COLUMN, Signal
from trajstore._columns.sparse import split_present
from trajstore._columns.values import StoredValues
from trajstore._display import format_count, format_names
from trajstore.errors import (
    ArgumentError,
    ArgumentTypeError,
    MissingColumnError,
    OutOfRangeError,
    SchemaError,
)

_MAX_DESCRIPTION = 200


class ColumnGroup(Mapping[str, Any]):
    """The columns of an episode under one path. Each is read when it is first asked for."""

    __eq__, __hash__ = object.__eq__, object.__hash__  # Comparing would read every column.

    def __init__(self, episode: "Episode", prefix: str) -> None:
        self._episode, self._prefix = episode, prefix

    def __getitem__(self, key: str) -> Any:
        path, names = f"{self._prefix}{key}", self._episode._names
        if path in names:
            return self._episode._column(path)
        if key not in self:
            raise MissingColumnError(f"no column {path!r}; the columns are {format_names(names)}")
        return ColumnGroup(self._episode, f"{path}/")

    def __contains__(self, key: object) -> bool:
        return any(is_under(name, f"{self._prefix}{key}") for name in self._episode._names)

    def __iter__(self) -> Iterator[str]:
        below = (name for name in self._episode._names if name.startswith(self._prefix))
        return iter({name[len(self._prefix) :].partition("/")[0]: None for name in below})

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def _items_to_store(self, exclude: Container[str] = ()) -> list[tuple[str, Any]]:
        """The (path, value) of each column in the group, decoded as little as possible."""
        below = (name for name in self._episode._names if name.startswith(self._prefix))
        columns = self._episode._columns_to_store([name for name in below if name not in exclude])
        return [(name.removeprefix(self._prefix), value) for name, value in columns.items()]

    def __repr__(self) -> str:
        return f"<columns {format_names(self)} under {self._prefix[:-1]!r}>"


class _FinalValues(dict[str, Any]):
    """An episode's final values, as nested dicts that also take a path such as `a/b`."""

    def __missing__(self, path: str) -> Any:
        try:
            return reduce(getitem, str(path).split("/"), dict(self))
        except (LookupError, TypeError):
            raise MissingColumnError(f"{path!r} has no final value") from None


class Episode(ColumnGroup):
    """A read-only nested mapping of columns, each with one row a step.

    `episode["a/b"]` is `episode["a"]["b"]`. Numbers come as NumPy arrays (bfloat16 as a torch
    tensor), and all else as lists. The number of steps is `length`; `len()` counts keys.
    A stored episode reads a column when it is first asked for, and then keeps it.

    `episode[20:180]` is an episode of those rows, with the same attributes. Its steps are numbered
    from 0, and its final values are the values that follow its last row. A slice counts rows,
    while `read` takes step numbers. The two differ only if `start` is above 0.

    Args:
        columns: Nested mappings of arrays, tensors or lists; or a DataFrame.
        final: For some columns, the value that follows the last step.
        attrs: JSON values that describe the whole episode.
        complete: False if the episode was cut off before it ended.
    """

    _prefix = ""
    _stride = 1
    """For a result of `map`: how many of the source's steps one step spans, or 0 if unknown."""
    _has_consecutive_steps = False
    """Whether its steps are consecutive steps of a stored episode."""
    _has_own_finals = True
    """Whether the user chose its final values. Otherwise they were carried over."""
    _element_names: Mapping[str, list[str]] = MappingProxyType({})
    """The names that its store or source gives to the elements of some columns, such as joints."""

    def __init__(
        self,
        columns: Mapping[str, Any],
        final: Mapping[str, Any] | None = None,
        attrs: Mapping[str, Any] | None = None,
        *,
        complete: bool = True,
    ) -> None:
        self._columns = as_mapping(columns)
        self._final = {} if final is None else final
        self._attrs = {} if attrs is None else attrs
        self._complete = bool(complete)
        self._loaded: dict[str, Any] = {}

    @property
    def id(self) -> int | None:
        """The id in its store, or None if it was not read from one."""
        return None

    @property
    def start(self) -> int:
        """The number of its first step: 0, unless earlier ones were trimmed or evicted."""
        return 0

    @property
    def length(self) -> int:
        """The number of steps."""
        by_step = (x for x in self._leaves.values() if x is not None and not isinstance(x, Signal))
        return min(map(len, by_step), default=0)

    @property
    def complete(self) -> bool:
        """False if it was cut off before it ended, or is still being recorded."""
        return self._complete

    @cached_property
    def final(self) -> Mapping[str, Any]:
        """For some columns, the value that follows the last step. None where that is absent."""
        return _FinalValues(nest({name: self._final_value(name) for name in self._finals}))

    @property
    def attrs(self) -> Mapping[str, Any]:
        """Its attributes. A stored episode's are read-only: `Store.set_attrs` changes them."""
        return self._attrs

    def read(
        self,
        start: int | None = None,
        stop: int | None = None,
        columns: str | Iterable[str] | None = None,
    ) -> dict[str, Any]:
        """Steps `start` to `stop`, by default all, as a nested dict. Reads nothing else.

        Args:
            start, stop: Steps' numbers, which begin at the episode's own `start`.
            columns: Names, or paths with all that is under them. By default all.
        """
        end = self.start + self.length
        first = self.start if start is None else integer("start", start)
        last = end if stop is None else integer("stop", stop)
        if not self.start <= first <= last <= end:
            raise OutOfRangeError(
                f"cannot read steps {first} to {last}: the episode has steps {self.start} to {end}"
            )
        names = list(self._names) if columns is None else expand(columns, self._names)
        return nest(self._read(names, first, last))

    def present(self, column: str) -> Bools:
        """bool `[T]`: which steps have a value of `column`. The others read as zeros.

        Args:
            column: A name; or a path, for the steps that have all the columns under it.
        """
        present = np.ones(self.length, bool)
        for name in expand(column, self._names):
            present &= self._present(name)
        return present

    def _present(self, column: str) -> Bools:
        value = self._leaves[column]
        if isinstance(value, StoredValues):
            return value.present
        if isinstance(value, Signal):
            raise ArgumentError(f"which steps read {column!r} is known once it is in a store")
        return np.zeros(self.length, bool) if value is None else split_present(value, 1)[1]

    def signal(self, column: str) -> Signal:
        """Every sample of the signal `column`, with its time."""
        self._check_column(column)
        value = self._original_columns([column])[column]
        if isinstance(value, StoredValues) and value.column.clock:
            return value.signal(column)
        if not isinstance(value, Signal):
            raise ArgumentError(f"column {column!r} is not a signal")
        return value

    def _check_column(self, name: str) -> None:
        if name not in self._names:
            raise MissingColumnError(
                f"no column {name!r}; the columns are {format_names(self._names)}"
            )

    def __getitem__(self, key: str | slice) -> Any:
        return self._slice(key) if isinstance(key, slice) else super().__getitem__(key)

    def _slice(self, rows: slice) -> "Episode":
        """`episode[rows]`. Rows count from 0, whatever the number of the first step."""
        first, last, stride = rows.indices(self.length)
        if stride != 1:
            raise OutOfRangeError(
                f"a slice of an episode cannot skip or reverse any of its {self.length} rows; "
                f"slice each column with [::{stride}]"
            )
        if first >= last:
            raise OutOfRangeError(
                f"a slice of an episode keeps a run of at least one of its {self.length} rows; "
                f"not {rows}"
            )
        is_cut = last < self.length
        finals = self._finals_to_store() if is_cut else self._current_finals()
        columns = self._rows_to_store(first, last + is_cut)
        if is_cut:
            finals = {name: _last_row(columns[name]) for name in finals}
        steps = _rows_of(columns, 0, last - first)
        if CLOCK_COLUMN in finals:  # The final values are read from the samples up to their time.
            steps |= {name: x for name, x in columns.items() if isinstance(x, Signal)}
        result = Episode(steps, finals, self.attrs, complete=self.complete)
        result._has_consecutive_steps = self._has_consecutive_steps
        result._element_names = dict(self._element_names)
        return result

    def _rows_to_store(self, first: int, last: int) -> dict[str, Any]:
        """Rows `first` to `last` of every column, in a form that a store takes."""
        return _rows_of(self._columns_to_store(list(self._names)), first, last)

    def __or__(self, columns: Mapping[str, Any]) -> "Episode":
        """The episode with some columns added or replaced. It decodes none of the others.

        A column that is replaced loses its final value.
        """
        new = flatten(columns)
        new_groups = {group for name in new for group in ancestors(name)}
        replaced = set()
        for name in self._names:
            if name in new_groups or any(path in new for path in (name, *ancestors(name))):
                replaced.add(name)
        finals = {
            name: value for name, value in self._current_finals().items() if name not in replaced
        }
        # A column that is replaced keeps its place in the order.
        leaves = dict.fromkeys(name for name in self._names if name not in replaced or name in new)
        leaves |= dict(self._items_to_store(replaced)) | new
        result = Episode(leaves, finals, self.attrs, complete=self.complete)
        keeps_a_column = len(replaced) < len(self._names)
        result._has_consecutive_steps = self._has_consecutive_steps and keeps_a_column
        result._has_own_finals = False
        result._element_names = {n: x for n, x in self._element_names.items() if n not in replaced}
        return result

    def __repr__(self) -> str:
        described = [f"{name}: {column}" for name, column in self._schema.items()]
        columns = (_display.truncate(text, _MAX_DESCRIPTION) for text in described or self._names)
        return f"<{self._title}: {', '.join([self._summary, *columns])}>"

    def _repr_html_(self) -> str:
        columns = html_columns(self._schema) or _display.html_table(["column"], zip(self._names))
        attributes = _display.html_table(["attribute", "value"], self.attrs.items())
        return _display.html_page(self._title, self._summary, columns, attributes)

    @property
    def _title(self) -> str:
        return "Episode" if self.id is None else f"Episode {self.id}"

    @property
    def _summary(self) -> str:
        return format_count(self.length, "step") + ("" if self.complete else ", incomplete")

    @property
    def _episode(self) -> "Episode":  # type: ignore[override]
        return self

    @property
    def _schema(self) -> Schema:
        """The columns' types, where they are known without looking at the values."""
        return {}

    @property
    def _names(self) -> Mapping[str, Any]:
        """A mapping whose keys are the paths of all columns."""
        return self._leaves

    @cached_property
    def _leaves(self) -> dict[str, Any]:
        """The columns as they were given, by path."""
        return {name: to_stored_form(name, value) for name, value in flatten(self._columns).items()}

    @cached_property
    def _finals(self) -> dict[str, Any]:
        """The final values as they were given, by path."""
        finals = flatten(self._final, self._names)
        return {name: to_stored_form(name, value) for name, value in finals.items()}

    def _column(self, name: str) -> Any:
        """A whole column as the user gets it. It is decoded once, and then kept."""
        if name not in self._loaded:
            value = self._leaves[name]
            if isinstance(value, StoredValues) and name in self._finals:
                # The user gets a copy, since `_stale_finals` needs the original.
                value = replace(value, rows=value.rows.copy())
            self._loaded[name] = _decode(name, value)
        return self._loaded[name]

    def _read(self, names: list[str], start: int, stop: int) -> dict[str, Any]:
        rows = _rows_of(self._leaves, start, stop)
        return {name: _decode(name, rows[name]) for name in names}

    def _final_value(self, name: str) -> Any:
        return _decode(name, self._finals[name])

    def _original_columns(self, names: list[str]) -> dict[str, Any]:
        """Some columns, not decoded, and so without the user's changes in place."""
        return {name: self._leaves[name] for name in names}

    def _columns_to_store(self, names: list[str]) -> dict[str, Any]:
        """Some columns in a form that a store takes, with the user's changes in place."""
        leaves = self._original_columns(names)
        for name in self._loaded.keys() & leaves.keys():
            if isinstance(leaves[name], StoredValues):
                leaves[name] = leaves[name].with_edits(name, self._loaded[name], 1)
        return leaves

    def _finals_to_store(self) -> dict[str, Any]:
        """The final values in a form that a store takes, with the user's changes."""
        if "final" not in vars(self):
            return self._finals
        finals = flatten(self.final, self._names)
        for name, value in finals.items():
            origin = self._finals.get(name)
            if not isinstance(origin, StoredValues):
                continue
            if origin.column.optional and (value is None or origin.column.clock):
                finals[name] = origin
            elif not origin.column.optional and _is_frame_of(origin.column, value):
                finals[name] = origin.with_edits(name, value, 0)
        return finals

    def _stale_finals(self) -> list[str]:
        """The columns that the user has changed in place, with no look at their final values."""
        if "final" in vars(self) or not self._loaded:
            return []
        names = [name for name in self._loaded if isinstance(self._finals.get(name), StoredValues)]
        return [
            name
            for name, original in self._original_columns(names).items()
            if isinstance(original, StoredValues) and original.was_edited(name, self._loaded[name])
        ]

    def _current_finals(self) -> dict[str, Any]:
        """As `_finals_to_store`, without the stale ones."""
        stale = self._stale_finals()
        return {name: x for name, x in self._finals_to_store().items() if name not in stale}


def _refuse_change(self: Any, *_: Any, **__: Any) -> Any:
    raise ArgumentTypeError(
        f"this is read-only, since a change here would not be stored: {self.advice}. For a copy "
        "that you can change, use copy.deepcopy"
    )


class _ReadOnlyDict(dict[str, Any]):
    advice: str
    __setitem__ = __delitem__ = __ior__ = _refuse_change
    clear = pop = popitem = setdefault = update = _refuse_change

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


class _ReadOnlyList(list[Any]):
    advice: str
    __setitem__ = __delitem__ = __iadd__ = __imul__ = _refuse_change
    append = clear = extend = insert = pop = remove = reverse = sort = _refuse_change

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)


def read_only(values: Mapping[str, Any], advice: str) -> dict[str, Any]:
    """A copy of JSON `values` that refuses changes at every level, and says what to do instead."""

    def frozen(value: Any) -> Any:
        copy: _ReadOnlyDict | _ReadOnlyList
        if isinstance(value, Mapping):
            copy = _ReadOnlyDict({key: frozen(item) for key, item in value.items()})
        elif isinstance(value, list):
            copy = _ReadOnlyList(map(frozen, value))
        else:
            return value
        copy.advice = advice
        return copy

    result: dict[str, Any] = frozen(values)
    return result


def _rows_of(columns: Mapping[str, Any], first: int, last: int) -> dict[str, Any]:
    """Rows `first` to `last` of each column. A `Signal` keeps the samples of those steps."""

    def rows(value: Any) -> Any:
        if not isinstance(value, Signal):
            return None if value is None else value[first:last]
        if CLOCK_COLUMN not in columns:
            raise SchemaError(f"the steps need a column {CLOCK_COLUMN!r} to cut a signal")
        steps = np.asarray(_decode(CLOCK_COLUMN, columns[CLOCK_COLUMN]))
        ends = np.searchsorted(np.asarray(value.times), steps, "right")
        start = max(ends[first] - 1, 0) if 0 < first < len(steps) else 0
        stop = ends[last - 1] if last < len(steps) else None
        kept = slice(start, stop) if first < last else slice(0)
        return Signal(value.times[kept], value.values[kept])

    return {name: rows(value) for name, value in columns.items()}


def _last_row(rows: Any) -> Any:
    """`rows[-1]`, also for a pandas Series, which would take the -1 for a label."""
    if rows is None or isinstance(rows, Signal):
        return None
    return rows[-1] if isinstance(rows, StoredValues) else next(iter(rows[len(rows) - 1 :]))


def _is_frame_of(column: Column, value: Any) -> bool:
    """Whether `column` is an image column, and `value` has the form of one of its frames."""
    if not kind_of(column).has_files or not isinstance(value, np.ndarray):
        return False
    return (value.shape, value.dtype) == (column.shape, column._array_dtype)


def _decode(name: str, value: Any) -> Any:
    """A value as the user gets it."""
    if not isinstance(value, StoredValues):
        return value
    loaded = value.load(name)
    loaded = loaded[()] if isinstance(loaded, np.ndarray) else loaded
    if not value.column.optional:
        return loaded
    if value.rows.ndim:
        return with_origin(loaded, Origin(name, range(len(value)), lambda a, b: value[a:b]))
    if not value.rows["present"]:
        return None
    return with_origin(loaded, Origin(name, 0, lambda *_: value[None]))


def html_columns(schema: Schema) -> str:
    """A schema as a table for notebooks."""
    rows = ([name, column, "yes" if column.final else ""] for name, column in schema.items())
    return _display.html_table(["column", "holds", "final"], rows)
